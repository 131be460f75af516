"""What a notebook exports holds no annotations of a benchmark that may not be republished."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from stt_lib import Study, load_run, score, summarize
from stt_lib.datasets.caption_files import CaptionRow
from stt_lib.evaluation.records import keep
from stt_lib.evaluation.runs import make_run
from stt_lib.evaluation.summaries import difference
from tests.evaluation.helpers import make_random_run


def read_all(directory, pattern="[!.]*"):
    return "".join(path.read_text() for path in directory.rglob(pattern) if path.is_file())


def list_annotations(queries):
    return {json.dumps(value) for query in queries for value in (query.text, query.reference.id, *query.targets)}


@pytest.mark.parametrize("name", ["genecis/object", "shoes/test"])
def test_exported_runs_and_records_hold_no_annotations_but_still_open(
    stt, tiny_settings, root, export_directory, tmp_path, name
):
    study = Study(name, data_root=root, settings=tiny_settings)
    values = study.record(["stt", "text"])
    record = keep("mine", values.assign(condition="about " + values["text"]), study, columns=["condition"])
    annotations, exported_text = list_annotations(study.benchmark.queries), read_all(export_directory)
    assert not [annotation for annotation in annotations if annotation in exported_text]
    assert set(record.values["group"]).isdisjoint(values["group"])
    assert not set(record.values["condition"]) & set("about " + values["text"])

    run, exported = study.run("stt"), load_run(export_directory / "stt-seed0")
    assert exported.metrics == run.metrics == score(name, export_directory / "stt-seed0", data_root=root)
    assert exported.values["MRR@10"].equals(run.values["MRR@10"])
    assert exported.rankings[0].scores == pytest.approx(run.rankings[0].scores, abs=1e-6)
    assert record.values["group"].nunique() == exported.values["group"].nunique() == values["group"].nunique()
    replayed = study.run("stt", captions=export_directory / "stt-seed0/captions.jsonl", mllm="none/none")
    assert replayed.rankings == run.rankings

    run.save(tmp_path / "mine")
    assert all(annotation in read_all(tmp_path / "mine") for annotation in annotations), "a user's run is complete"
    result = stt("compare", export_directory / "text-seed0", tmp_path / "mine", "--json", "--out", tmp_path / "out")
    expected = summarize(values, baseline="text").set_index(["system", "metric"])["gain"]["stt"].to_dict()
    assert {row["metric"]: row["gain"] for row in json.loads(result.out) if row["system"] == "mine"} == expected
    assert "lacks" not in result.err
    both = pd.concat([exported.values.assign(system="stt"), study.compare("text")])
    assert summarize(both, baseline="text").set_index(["system", "metric"])["gain"]["stt"].to_dict() == expected
    assert difference(record.select({"system": "stt"}), study.compare("text"), "R@1").value == expected["R@1"]


def test_only_the_restricted_tasks_of_the_suite_are_redacted_and_so_are_their_judgements(tmp_path):
    benchmark = Study("sample").benchmark
    restricted, public = replace(benchmark.queries[0], task="shoes"), replace(benchmark.queries[-1], task="styles")
    run = make_random_run(replace(benchmark, name="suite", queries=(restricted, public)))
    judgements = [
        {"prompt": "p", "reference": query.reference.id, "text": query.text, "candidate": query.targets[0]}
        | {"probability": 0.5}
        for query in (restricted, public)
    ]
    make_run(run.benchmark, run.rankings, [], run.record, judgements).save(tmp_path / "out", redact=True)
    loaded = load_run(tmp_path / "out")
    assert loaded.rankings[1] == run.rankings[1] and loaded.benchmark.queries[1].text == public.text
    assert set(loaded.rankings[0].ids).isdisjoint(run.rankings[0].ids)
    assert loaded.judgements[1] == judgements[1] and loaded.judgements[0].items() & judgements[0].items() == {
        ("prompt", "p"),
        ("probability", 0.5),
    }
    loaded.save(tmp_path / "again", redact=True)
    assert read_all(tmp_path / "again", "rankings.jsonl") == read_all(tmp_path / "out", "rankings.jsonl")


def test_an_exported_run_keeps_its_submission(tiny_settings, root, export_directory, tmp_path):
    study = Study("circo/test", data_root=root, settings=tiny_settings)
    study.record("text"), study.run("text").save(tmp_path / "mine")
    assert read_all(export_directory, "submission.json") == read_all(tmp_path / "mine", "submission.json") != ""
    load_run(export_directory / "text-seed0").save(tmp_path / "copy")
    assert not (tmp_path / "copy/submission.json").exists()


def test_queries_that_share_a_reference_across_tasks_stay_in_one_group(export_directory, tmp_path):
    study = Study("sample")
    queries = [replace(query, task=("shoes", "styles")[n % 2]) for n, query in enumerate(study.benchmark.queries)]
    study.benchmark = replace(study.benchmark, name="suite", queries=queries)
    run = make_random_run(study.benchmark)
    run.save(tmp_path / "out", redact=True)
    expected = summarize(run.values, metrics="R@5")[["value", "low", "high", "groups"]]
    for values in (load_run(tmp_path / "out").values, keep("mine", run.values, study, "method").values):
        pd.testing.assert_frame_equal(summarize(values, metrics="R@5")[list(expected)], expected)


def test_a_loaded_run_is_redacted_although_it_lacks_the_instructions(root, tmp_path):
    run = make_random_run(Study("genecis/object", data_root=root).benchmark)
    query = run.benchmark.queries[0]
    row = CaptionRow(reference=query.reference.id, instruction=query.instruction, captions=["a caption"])
    replace(run, captions=[row]).save(tmp_path / "complete")
    load_run(tmp_path / "complete").save(tmp_path / "out", redact=True)
    assert query.instruction != query.text and query.instruction not in read_all(tmp_path / "out")
