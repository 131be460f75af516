"""Saved runs: reading them loaded, comparing and scoring them, and what saving may replace."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from stt_lib import evaluate, load_benchmark, score, summarize
from stt_lib.errors import SttError
from stt_lib.evaluation import provenance
from stt_lib.evaluation.runs import check_output_directory, load_run, make_run
from stt_lib.types import Ranking
from tests.evaluation.helpers import IMAGE_NAMES, make_random_run
from tests.miniatures import write_image

REPOSITORY = Path(__file__).parents[2]
RELEASED = REPOSITORY / "tests/released/f4aff8e/run"


def test_a_run_loads_complete_without_its_data(saved_runs, table, tmp_path):
    shutil.rmtree(table.parent)
    run, loaded = saved_runs[0], load_run(tmp_path / "a")
    pd.testing.assert_frame_equal(loaded.values, run.values)
    assert (loaded.rankings, loaded.intervals, loaded.benchmark.label) == (run.rankings, run.intervals, "q.json")
    assert loaded.intervals["R@1"][0] < loaded.metrics["R@1"] < loaded.intervals["R@1"][1]
    assert loaded.record["date"].endswith("+00:00") and loaded.record["data"]["source"].endswith("/q.json")
    assert summarize(loaded.values, "task", metrics="R@1").set_index("task")["queries"].to_dict() == {"x": 14, "y": 6}
    loaded.save(tmp_path / "copy")
    assert all(path.read_bytes() == (tmp_path / "copy" / path.name).read_bytes() for path in (tmp_path / "a").iterdir())


@pytest.mark.parametrize(
    "directory", [RELEASED, *sorted(REPOSITORY.glob("results/*/stt-seed0"))], ids=lambda path: path.parent.name
)
def test_a_released_run_has_the_metrics_and_intervals_that_it_stored(directory):
    run = load_run(directory)
    assert run.metrics == json.loads((directory / "metrics.json").read_text()) and run.captions
    assert run.intervals == json.loads((directory / "run.json").read_text())["intervals"]
    assert run.benchmark.label == run.record["label"]


@pytest.mark.parametrize(
    "name", ["sample", "sample/clips", "genecis/focus_object", "fashioniq", "circo/val", "cirr/val"]
)
def test_version_1_gets_its_tasks_back_and_pairs_with_a_later_run(stt, root, tmp_path, name):
    run = make_random_run(load_benchmark(name, data_root=root))
    old, new = tmp_path / "old", tmp_path / "new"
    run.save(old), run.save(new)
    lines = [json.loads(line) for line in (old / "rankings.jsonl").read_text().splitlines()]
    for line in lines:
        line.pop("task", None), line.pop("tags", None)
        line["metrics"] = {metric: round(value, 4) for metric, value in line["metrics"].items()}
    (old / "rankings.jsonl").write_text("\n".join(map(json.dumps, lines)))
    record = {key: value for key, value in run.record.items() if key not in ("data", "metrics")}
    (old / "run.json").write_text(json.dumps(record | {"version": 1}))
    assert load_run(old).metrics == run.metrics and load_run(old).values["task"].equals(run.values["task"])
    assert {row["gain"] for row in json.loads(stt("compare", old, new, "--json").out)} == {0}
    assert score(name, old, data_root=root) == run.metrics


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("run.json", lambda text: text.replace('"version": 2', '"version": 3'), "Upgrade"),
        ("run.json", lambda text: "[]", "damaged"),
        ("rankings.jsonl", lambda text: text[:-40], "damaged"),
        ("rankings.jsonl", lambda text: text.partition("\n")[2], "damaged"),
        ("rankings.jsonl", lambda text: "[" * 100_000, "damaged"),
        ("metrics.json", lambda text: '{"R@1": 99}', "damaged"),
    ],
)
def test_a_damaged_run_is_refused(saved_runs, tmp_path, name, change, message):
    (tmp_path / "a" / name).write_text(change((tmp_path / "a" / name).read_text()))
    with pytest.raises(SttError, match=message):
        load_run(tmp_path / "a")


def test_compare_prints_paired_gains_and_writes_its_files(stt, saved_runs, tmp_path):
    result = stt("compare", tmp_path / "a", tmp_path / "b", "--by", "kind", "--json", "--out", tmp_path / "out")
    rows = {(row["Kind"], row["system"], row["metric"]): row for row in json.loads(result.out)}
    a, b = (run.values["mAP@5"] for run in saved_runs)
    actual = rows["=[a]", "b", "mAP@5"]
    assert actual["gain"] == pytest.approx((b - a)[:12].mean()) and (actual["queries"], actual["groups"]) == (12, 12)
    lines = list(csv.DictReader((tmp_path / "out/comparison.csv").read_text().splitlines()))
    assert len(lines) == len(rows) == 2 * 2 * 9 and lines[0]["Kind"] == "'=[a]"
    assert r"=[a] & nDCG@10 & b & " in (tmp_path / "out/comparison.tex").read_text().replace(r"\raggedright{}", "")
    page = (tmp_path / "out/differences.html").read_text()
    for query, first, second in zip(
        saved_runs[0].benchmark.queries, *(run.rankings for run in saved_runs), strict=True
    ):
        differ = [name in query.targets for name in first.ids] != [name in query.targets for name in second.ids]
        assert (f"query {query.id};" in page) == differ
    assert "<script>" not in page and page.count("data:image/jpeg") == len(IMAGE_NAMES) and "lacks" not in result.err
    assert "minus a" in stt("compare", tmp_path / "a", tmp_path / "b").out


def test_the_page_finds_images_that_have_moved(stt, saved_runs, table, tmp_path):
    table.parent.rename(tmp_path / "moved")
    command = ("compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "out")
    assert "lacks 12 images" in stt(*command).err and "lacks" not in stt(*command, "--gallery", tmp_path / "moved").err


def test_runs_that_cannot_be_compared_are_refused(stt, saved_runs, table, tmp_path):
    a = tmp_path / "a"
    make_random_run(load_benchmark(table, limit=5)).save(tmp_path / "part")
    write_image(table.parent / "one more.png")
    make_random_run(load_benchmark(table)).save(tmp_path / "larger")
    for arguments, message in [
        ([tmp_path / "part"], "20 queries of q.json against 5 queries"),
        ([tmp_path / "larger"], "differ in their queries, targets or gallery"),
        ([a], "each once"),
        ([tmp_path], "Give a directory"),
        ([tmp_path / "b", "--by", "sort"], "no column 'sort'"),
    ]:
        result = stt("compare", a, *arguments)
        assert result.code == 1 and message in result.err


def test_a_table_is_scored_without_its_images(stt, saved_runs, table, tmp_path):
    run, table_without_images = saved_runs[0], shutil.copy(table, tmp_path / "b")
    lists = {query.id: ranking.ids for query, ranking in zip(run.benchmark.queries, run.rankings, strict=True)}
    (tmp_path / "mine.json").write_text(json.dumps(lists))
    assert (
        score(table_without_images, tmp_path / "mine.json")
        == score(table, tmp_path / "a")
        == score(table, run)
        == run.metrics
    )
    assert (
        score(pd.DataFrame(json.loads(table.read_text()), dtype=object), tmp_path / "a")
        .per_query["R@5"]
        .equals(run.values["R@5"])
    )
    rows = json.loads(stt("score", table_without_images, tmp_path / "mine.json", "--per-query").out)
    assert [(row["query"], row["Kind"], row["method"]) for row in rows[:1]] == [("edit 0", "=[a]", "mine")]
    with pytest.raises(SttError, match="lacks the run's queries"):
        score("sample", tmp_path / "a")


@pytest.mark.parametrize("name", ["metrics.json", "captions.jsonl", "run.json", "comparison.csv", "qrels.txt"])
@pytest.mark.parametrize("edited", [False, True])
def test_a_file_of_the_users_is_never_overwritten(stt, saved_runs, tmp_path, name, edited):
    out = tmp_path / "out"

    def write_all():
        saved_runs[0].save(out)
        compared = stt("compare", tmp_path / "a", tmp_path / "b", "--out", out)
        if errors := [result.err for result in (compared, stt("export", tmp_path / "a", "--trec", out)) if result.code]:
            raise SttError(errors)

    out.mkdir()
    for _ in range(2 * edited):  # our own files are replaced freely
        write_all()
    (out / name).write_text("mine")
    with pytest.raises(SttError, match=f"{name} (is not|has been changed)"):
        write_all()
    assert (out / name).read_text() == "mine"


def test_a_released_run_is_replaced_but_a_submission_beside_it_is_kept(saved_runs, tmp_path):
    out = shutil.copytree(RELEASED, tmp_path / "out")
    (out / "submission.json").write_text("mine")
    saved_runs[0].save(out)
    assert load_run(out).metrics == saved_runs[0].metrics and (out / "submission.json").read_text() == "mine"
    assert all((out / "earlier" / path.name).read_bytes() == path.read_bytes() for path in RELEASED.iterdir())


def test_the_captions_being_replayed_are_never_overwritten(saved_runs, tmp_path):
    benchmark, out = saved_runs[0].benchmark, shutil.copytree(RELEASED, tmp_path / "out")
    (tmp_path / "link").symlink_to(out)
    with pytest.raises(SttError, match="being replayed"):
        check_output_directory(out, benchmark, tmp_path / "link/captions.jsonl")
    with pytest.raises(SttError, match="being replayed"):
        make_random_run(benchmark, captions=str(out / "captions.jsonl")).save(out)
    assert (out / "captions.jsonl").read_bytes() == (RELEASED / "captions.jsonl").read_bytes()


def test_rankings_too_short_for_a_server_are_still_saved(root, tmp_path, caplog):
    run = make_random_run(load_benchmark("circo/val", data_root=root))
    make_run(run.benchmark, [Ranking(())] * len(run.rankings), [], run.record).save(tmp_path / "out")
    assert load_run(tmp_path / "out").metrics["MRR@10"] == 0 and "No submission file" in caplog.text


def test_an_install_from_git_records_its_commit(monkeypatch, tmp_path):
    origin = json.dumps({"url": "https://example.org/stt.git", "vcs_info": {"vcs": "git", "commit_id": "ab12" * 10}})
    monkeypatch.setattr(provenance, "__file__", str(tmp_path / "stt_lib/evaluation/provenance.py"))
    monkeypatch.setattr(metadata, "distribution", lambda _: SimpleNamespace(read_text={"direct_url.json": origin}.get))
    assert provenance.get_package_versions.__wrapped__()["commit"] == "ab12" * 10


def test_runs_on_other_images_of_the_same_names_are_never_paired(stt, saved_runs, table, tmp_path):
    moved = shutil.copytree(table.parent, tmp_path / "moved")
    same = make_random_run(load_benchmark(moved / "q.json"), 2)
    write_image(moved / IMAGE_NAMES[3], seed=99)
    other = make_random_run(load_benchmark(moved / "q.json"), 2)
    same.save(tmp_path / "same"), other.save(tmp_path / "other")
    assert stt("compare", tmp_path / "a", tmp_path / "same").code == 0
    assert "differ in their images, under the same names" in stt("compare", tmp_path / "a", tmp_path / "other").err
    assert len(summarize_pair(saved_runs[0].values, same.values)) == 2
    with pytest.raises(SttError, match="labelled 'q.json', but are of different images"):
        summarize_pair(load_run(tmp_path / "a").values, other.values)


def summarize_pair(first, second):
    return summarize(pd.concat([first.assign(system="a"), second.assign(system="b")]), metrics="R@1", baseline="a")


def test_summarize_never_pairs_a_table_on_other_galleries_or_targets(saved_runs, table, tmp_path):
    values = saved_runs[0].values
    part = make_random_run(load_benchmark(table, limit=5)).values
    assert len(summarize_pair(values[values["query"].isin(part["query"])], part.assign(benchmark="q.json"))) == 2
    assert len(summarize_pair(values, score(table, saved_runs[1]).per_query)) == 2
    write_image(table.parent / "one more.png")
    with pytest.raises(SttError, match="different galleries"):
        summarize_pair(values, make_random_run(load_benchmark(table)).values)
    rows = json.loads(table.read_text())
    table.write_text(json.dumps([rows[0] | {"targets": IMAGE_NAMES[5]}, *rows[1:]]))
    for other_values in (make_random_run(load_benchmark(table)).values, score(table, saved_runs[1]).per_query):
        with pytest.raises(SttError, match="different queries or targets"):
            summarize_pair(values, other_values)


def test_a_run_holds_no_path_and_still_replays_scores_and_shows_its_images(stt, settings, image_directory, tmp_path):
    outside = [write_image(tmp_path / "far" / name) for name in ("reference.png", "target.png")]
    table = tmp_path / "q.csv"
    table.write_text(f"reference,text,targets\n{outside[0]},red,1.png\n2.png,blue,{outside[1]}\n")
    benchmark = load_benchmark(table, gallery=image_directory)
    run = evaluate(benchmark, "stt", settings)
    run.save(tmp_path / "a")
    replayed = evaluate(benchmark, "stt", settings.but(captions=tmp_path / "a/captions.jsonl", mllm="none/none"))
    replayed.save(tmp_path / "b")
    assert replayed.rankings == run.rankings and score(table, tmp_path / "a", gallery=image_directory) == run.metrics
    assert load_run(tmp_path / "a").values.equals(run.values)
    for path in [*(tmp_path / "a").iterdir(), *(tmp_path / "b").iterdir()]:
        assert str(tmp_path.parent) not in path.read_text() and tmp_path.name not in path.read_text(), path.name
    backwards = [Ranking(ranking.ids[::-1][:1], (0.0,)) for ranking in run.rankings]
    make_run(benchmark, backwards, [], {"method": "m", "settings": {"seed": 0}}).save(tmp_path / "c")
    result = stt("compare", tmp_path / "a", tmp_path / "c", "--out", tmp_path / "out")
    page = (tmp_path / "out/differences.html").read_text()
    assert "lacks" not in result.err and "data:image/jpeg" in page and tmp_path.name not in page


def test_saves_that_race_all_succeed_and_leave_one_whole_run(table, tmp_path):
    runs = [make_random_run(load_benchmark(table), seed) for seed in range(4)]
    with ThreadPoolExecutor(len(runs)) as pool:  # the lock is the file system's, so threads contend as processes do
        list(pool.map(lambda run: run.save(tmp_path / "out"), runs * 8))
    loaded = load_run(tmp_path / "out")
    assert loaded.rankings == runs[loaded.record["settings"]["seed"]].rankings
    runs[0].save(tmp_path / "out")
    assert not (tmp_path / "out/earlier").exists()


def test_judgements_are_saved_only_when_there_are_some(saved_runs, tmp_path):
    run, directory = saved_runs[0], tmp_path / "a"
    assert not (directory / "judgements.jsonl").exists() and load_run(directory).judgements == []
    judgement = {"prompt": "verify", "reference": None, "text": "/x/ é", "candidate": "a.png", "probability": 0.25}
    make_run(run.benchmark, run.rankings, [], run.record, [judgement]).save(directory)
    assert load_run(directory).judgements == [judgement]
    run.save(directory)
    assert not (directory / "judgements.jsonl").exists()
