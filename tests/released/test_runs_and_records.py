"""421026d/ holds runs and records as that release wrote them, on tiny random models and generated images."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from stt_lib import evaluate, load_benchmark, load_run, summarize
from stt_lib.evaluation.records import read_record
from stt_lib.evaluation.summaries import split_by_task
from tests.miniatures import write_image

RELEASE = Path(__file__).parent / "421026d"
KINDS = {"objects": "R@1", "styles": "mAP@10", "colours": "R@1", "sentences": "R@1"}


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("name", ["run", "suite"])
def test_a_run_opens_whole_and_can_be_saved_again(name, tmp_path):
    directory = RELEASE / name
    run, stored = load_run(directory), read_lines(directory / "rankings.jsonl")
    assert run.metrics == json.loads((directory / "metrics.json").read_bytes())
    assert json.loads((directory / "run.json").read_bytes()).items() <= run.record.items()
    for query, ranking, line in zip(run.benchmark.queries, run.rankings, stored, strict=True):
        assert (query.id, query.reference.id, query.text) == (line["query"], line["reference"], line["text"])
        assert [*map(list, (query.targets, ranking.ids, ranking.scores))] == [
            line["targets"],
            line["ranking"],
            line["scores"],
        ]
    assert run.values[list(stored[0]["extra"])].to_dict("records") == [line["extra"] for line in stored]
    assert [row.captions for row in run.captions] == [
        line["captions"] for line in read_lines(directory / "captions.jsonl")
    ]
    run.save(tmp_path / "again")
    assert load_run(tmp_path / "again").values.equals(run.values)
    assert not any("/tmp/" in path.read_text(encoding="utf-8") for path in (tmp_path / "again").iterdir())


def test_the_suite_of_four_tasks_is_a_group_and_can_be_compared(stt, tmp_path):
    run = load_run(RELEASE / "suite")
    assert run.benchmark.kinds == KINDS and [part.metrics[0] for part in run.benchmark.parts] == list(KINDS.values())
    result = stt(
        "compare", RELEASE / "suite", shutil.copytree(RELEASE / "suite", tmp_path / "b"), "--by", "kind", "--json"
    )
    actual = {row["kind"]: row["value"] for row in json.loads(result.out) if row["metric"] == "Score@kind"}
    assert actual == pytest.approx({kind: run.metrics[f"Score@kind/{kind}"] for kind in KINDS}, abs=1e-3)


def test_its_images_are_found_and_its_captions_replay_and_pair_with_a_new_run(stt, settings, tmp_path):
    old = shutil.copytree(RELEASE / "run", tmp_path / "old")
    for name in ("pictures.json", "rankings.jsonl", "captions.jsonl"):
        (old / name).write_bytes((old / name).read_bytes().replace(b"/tmp/released", tmp_path.as_posix().encode()))
    record = json.loads((old / "run.json").read_bytes())
    del record["data"]["sha256"]  # it covers the path that was just changed
    (old / "run.json").write_text(json.dumps(record))
    for name in (*(f"photos/{number}.png" for number in range(7)), "uploads/cat.png"):
        write_image(tmp_path / name)
    assert all(query.reference.path.is_file() for query in load_run(old).benchmark.queries)
    rows = [line | {"id": line["query"]} for line in read_lines(old / "rankings.jsonl")]
    rows = [{name: row[name] for name in ("id", "reference", "text", "targets")} for row in rows]
    (tmp_path / "queries.json").write_text(json.dumps(rows))

    def compare_with_new_run(gallery):
        benchmark = load_benchmark(tmp_path / "queries.json", gallery=gallery)
        evaluate(benchmark, "stt", settings.but(k=2, captions=old / "captions.jsonl")).save(tmp_path / "new")
        return stt("compare", old, tmp_path / "new")

    assert compare_with_new_run(tmp_path / "photos").code == 0
    write_image(shutil.copytree(tmp_path / "photos", tmp_path / "other") / "1.png", seed=1)
    assert "differ in their" in compare_with_new_run(tmp_path / "other").err


@pytest.mark.parametrize("name", ["suite", "named"])
def test_a_record_opens_whole(name):
    record = read_record(RELEASE / "records", name)
    with (RELEASE / f"records/{name}.values.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    stored = {(system, row["query"]): float(row[system]) for row in rows for system in ("slerp", "text")}
    assert record.values.set_index(["system", "query"])["Score@kind"].to_dict() == stored
    assert record.kinds == KINDS and list(split_by_task(record.values)) == [*KINDS, "mean"]
    expected = json.loads((RELEASE / "suite/metrics.json").read_bytes())["Score@kind"]
    assert summarize(record.values)["value"][0] == pytest.approx(expected, abs=1e-3)
