import json

import pytest
import torch

from stt_lib import Study, evaluate, load_benchmark
from stt_lib.errors import DataError, SttError
from stt_lib.evaluation import runs
from stt_lib.methods.method import Method
from stt_lib.methods.registry import METHODS
from stt_lib.models import encoders, mllms
from stt_lib.support.files import EXPORT_VARIABLE


def test_the_files_of_a_run(stt, flags, root, tmp_path):
    result = stt("evaluate", "genecis/object", "--data-root", root, "--out", tmp_path / "out", *flags)
    metrics, record = (json.loads((tmp_path / "out" / name).read_text()) for name in ("metrics.json", "run.json"))
    rows = [json.loads(line) for line in (tmp_path / "out" / "rankings.jsonl").read_text().splitlines()]
    assert result.code == 0 and "reduced" in result.out
    assert metrics["R@2"] == 100 * sum(row["targets"][0] in row["ranking"][:2] for row in rows) / 8
    assert {"R@1", "R@3", "R@1/focus_object"} <= metrics.keys()
    assert record["settings"]["alpha"] == 0.45 and record["hardware"]["precision"] == "float32"
    assert record["checkpoints"].keys() == {"encoder", "mllm"} and record["coverage"]["queries"] == 8
    assert record["counts"]["captions generated"] == 6 * 3, "the repeated queries are captioned once"
    assert record["version"] == 2 and record["timings"]["captions"] > 0
    assert record["intervals"] == {}, "there are too few references"


def test_a_cached_rerun_and_a_sweep_load_no_weights(settings, adapter, root, monkeypatch):
    benchmark = load_benchmark("genecis/object", data_root=root)
    first = evaluate(benchmark, "stt", settings)
    encoders.get_pretrained_encoder.cache_clear()
    mllms._get_local_mllm.cache_clear()
    for owner, name in ((adapter, "_load_weights"), (adapter, "load_text"), (mllms.LocalMllm, "load_weights")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("weights were loaded"))
    assert evaluate(benchmark, "stt", settings).rankings == first.rankings
    assert evaluate(benchmark, "stt", settings.but(alpha=0.9, tau=0.1, k=2, m=2)).rankings != first.rankings


@pytest.mark.parametrize("name", ["genecis", "sample", "circo/val", "cirr/val"])
def test_constant_scores_score_nothing(settings, root, monkeypatch, name):
    constant = Method("constant", lambda data: torch.zeros(data.allowed.shape))
    monkeypatch.setitem(METHODS, "constant", constant)
    benchmark = load_benchmark(name, data_root=root)
    metrics = evaluate(benchmark, "constant", settings).metrics
    assert metrics[benchmark.metrics[0]] == metrics.get("Rsubset@3", 0) == 0


def test_missing_images_are_refused_or_dropped(root):
    photos = root / "coco" / "val2017"
    (photos / "000000000005.jpg").unlink()  # a target
    (photos / "000000000009.jpg").write_bytes((photos / "000000000009.jpg").read_bytes()[:-200])  # a distractor
    with pytest.raises(DataError, match="lacks 2 of its 10 images: 000000000005.jpg .*000000000009.jpg"):
        load_benchmark("genecis/focus_object", data_root=root)
    benchmark = load_benchmark("genecis/focus_object", data_root=root, missing="drop")
    assert [len(query.candidates) for query in benchmark.queries] == [4, 4, 4]
    assert "reduced: 3 of 1,960 queries, 8 of 10" in benchmark.label


def test_a_limit_is_a_labelled_subset_of_any_larger_one():
    smaller, larger = (load_benchmark("sample", limit=limit) for limit in (3, 8))
    assert len(smaller.queries) == 3 and set(smaller.queries) < set(larger.queries) and "subset of 3" in smaller.label


def test_cirr_sets_slerp_unless_the_user_does(settings, root):
    benchmark = load_benchmark("cirr/val", data_root=root)
    used = [
        evaluate(benchmark, "slerp", variant).record["settings"]["slerp"]
        for variant in (settings, settings.but(slerp=0.8))
    ]
    assert used == [0.9, 0.8]


def test_a_protocol_is_recorded_as_loaded_and_cannot_be_changed_after(settings, root):
    benchmark = load_benchmark("circo/val", data_root=root, settings=settings.but(reference="remove"))
    assert evaluate(benchmark, "image", settings).record["settings"]["reference"] == "remove"
    with pytest.raises(SttError, match="changes the benchmark itself"):
        evaluate(benchmark, "image", settings.but(reference="official"))


def test_a_failed_save_keeps_the_earlier_run(settings, tmp_path, monkeypatch):
    benchmark, out = load_benchmark("sample", limit=2), tmp_path / "out"
    evaluate(benchmark, "text", settings).save(out)
    before, second = {path: path.read_bytes() for path in out.iterdir()}, evaluate(benchmark, "image", settings)
    monkeypatch.setattr(runs, "dump_captions", lambda _: "\ud800")  # fails as it is written, after the rankings
    with pytest.raises(UnicodeError):
        second.save(out)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


MIXED_ROWS = [
    {"id": "a", "reference": "0.png", "edit": "red", "targets": "1.png", "kind": "x"},
    {"id": "b", "reference": "", "edit": "blue", "targets": "2.png", "kind": "y"},
    {"id": "c", "reference": "3.png", "edit": "big", "targets": "4.png", "kind": "y"},
]


def test_queries_with_no_reference_are_ranked_by_text_and_the_run_says_so(settings, image_directory):
    def evaluate_rows(rows, method):
        return evaluate(rows, method, settings, gallery=image_directory, columns={"text": "edit"})

    mixed, text, composed = (
        evaluate_rows(MIXED_ROWS, "slerp"),
        evaluate_rows(MIXED_ROWS, "text+not"),
        evaluate_rows(MIXED_ROWS[::2], "slerp"),
    )
    assert [ranking.ids for ranking in mixed.rankings] == [
        composed.rankings[0].ids,
        text.rankings[1].ids,
        composed.rankings[1].ids,
    ]
    assert mixed.record["fallback"] == {"method": "text+not", "queries": ["b"]} and text.record["fallback"] is None
    assert mixed.record["label"] == text.record["label"] and "1 with no reference" in mixed.record["label"]
    with pytest.raises(SttError, match="choose the method 'text'"):
        evaluate_rows(MIXED_ROWS[1:2], "slerp")


def test_a_swept_argument_never_replaces_a_column(tiny_settings, image_directory):
    def weighted(data, text=1.0, kind=1):
        return text * data.edits @ data.pictures.T

    study = Study(MIXED_ROWS, gallery=image_directory, columns="text=edit", settings=tiny_settings)
    values = study.sweep(weighted, text=[1, -1], kind=[2])
    assert values["text"].tolist() == ["red", "blue", "big"] * 2 and values["kind"].tolist() == list("xyyxyy")
    assert values["text_"].tolist() == [1, 1, 1, -1, -1, -1] and set(values["kind_"]) == {2}


def test_a_notebooks_runs_hold_no_path_to_the_images(tiny_settings, tmp_path, monkeypatch):
    monkeypatch.setenv(EXPORT_VARIABLE, str(tmp_path / "out"))
    study = Study("sample", limit=2, settings=tiny_settings)
    study.record("text")
    texts = [path.read_text() for path in (tmp_path / "out/text-seed0").iterdir()]
    assert texts and not any(str(study.benchmark.gallery[0].path.parent) in text for text in texts)


def test_the_command_takes_column_names_and_checks_its_directory_before_any_model(
    stt, flags, image_directory, tmp_path
):
    (image_directory / "q.json").write_text(json.dumps(MIXED_ROWS))
    command = (
        "evaluate",
        image_directory / "q.json",
        "--column",
        "text=edit",
        "--method",
        "slerp",
        "--out",
        tmp_path / "out",
    )
    assert "1 with no reference" in stt(*command, *flags).out
    (tmp_path / "out/metrics.json").write_text("mine")
    assert "metrics.json has been changed" in stt(*command, "--set", f"encoder={tmp_path / 'absent'}").err
