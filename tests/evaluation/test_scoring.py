import json
import shutil
import unicodedata

import pytest

from stt_lib import configure, evaluate, load_benchmark, score
from stt_lib.datasets.benchmarks import submissions
from stt_lib.datasets.benchmarks.registry import read_benchmark
from stt_lib.errors import SttError
from stt_lib.evaluation.runs import make_run
from stt_lib.types import Ranking
from tests.conftest import SHARED
from tests.evaluation.helpers import make_run_from
from tests.miniatures import write_image, write_json, write_photo_and_resized_copy


@pytest.mark.shared
def test_it_matches_circos_official_script(stt):
    result = stt("score", "circo/val", SHARED / "expected/circo-val-predictions.json", "--data-root", SHARED / "data")
    expected = json.loads((SHARED / "expected/circo-val-metrics.json").read_text())
    metrics = json.loads(result.out)
    assert metrics.pop("MRR@10") > 0 and metrics.pop("nDCG@10") > 0 and metrics == pytest.approx(expected, abs=0.001)


@pytest.mark.shared
def test_a_full_cirr_submission_fits_its_server(monkeypatch):
    benchmark = read_benchmark("cirr/test1", SHARED / "data", configure())
    longest = sorted((item.id for item in benchmark.gallery), key=len)[-51:]
    rankings = [Ranking([name for name in longest if name not in q.exclude], (), q.subset) for q in benchmark.queries]
    assert 4_000_000 < len(submissions.format_submissions(benchmark, rankings)["submission_recall.json"]) <= 5_000_000
    monkeypatch.setattr(submissions, "CIRR_MAX_BYTES", 1000)
    with pytest.raises(SttError, match="server accepts"):
        submissions.format_submissions(benchmark, rankings)


@pytest.mark.parametrize("name", ["circo/val", "cirr/val"])
def test_our_submissions_score_as_the_run_did(settings, root, tmp_path, name):
    run = evaluate(load_benchmark(name, data_root=root), "image+text", settings)
    run.save(tmp_path / "out")
    for image in [*root.rglob("*.png"), *root.rglob("*.jpg"), *root.rglob("image_info*")]:
        image.unlink()
    scores = [score(name, path, data_root=root) for path in (tmp_path / "out").glob("submission*")]
    assert {metric: value for part in scores for metric, value in part.items()} == run.metrics


def test_a_subset_of_a_test_split_writes_no_submission_and_removes_a_stale_one(settings, root, tmp_path):
    for limit in (None, 2):
        evaluate(load_benchmark("circo/test", data_root=root, limit=limit), "text", settings).save(tmp_path / "out")
        assert (tmp_path / "out" / "submission.json").exists() == (limit is None)


VALID_LISTS = {str(query): list(range(1, 51)) for query in range(4)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("circo/val", {"0": VALID_LISTS["0"]}, "lack 3 queries"),
        ("circo/val", VALID_LISTS | {"9": []}, "no queries 9"),
        ("circo/val", VALID_LISTS | {"1": [7] * 50}, "twice"),
        ("circo/val", VALID_LISTS | {"1": [1.5]}, "list of ids"),
        ("circo/val", VALID_LISTS | {"1": ["1.jpg"]}, "whole numbers"),
        ("circo/val", [], "one JSON object"),
        ("circo/test", VALID_LISTS, "only the server"),
        ("cirr/val", {"metric": "precision"}, "does not have"),
        (
            "cirr/val",
            {"metric": "recall_subset"} | {str(100 + i): ["dev-50-0-img0"] for i in (0, 6, 12, 18)},
            "not rank",
        ),
    ],
)
def test_bad_predictions_are_refused(root, tmp_path, name, content, message):
    write_json(tmp_path / "p.json", content)
    with pytest.raises(SttError, match=message):
        score(name, tmp_path / "p.json", data_root=root)


NAMES = ["ref.jpg", "a.jpg", "sub/Café.jpg", "x.jpg"]
SPELLINGS = {
    "as they are": lambda name: name,
    "in a directory": lambda name: f"images/{name}",
    "from Windows": lambda name: "D:\\data\\" + name.replace("/", "\\"),
    "a full path": lambda name: f"/mnt/data/{name}",
    "upper case": str.upper,
    "decomposed": lambda name: unicodedata.normalize("NFD", name),
    "no suffix": lambda name: name.removesuffix(".jpg"),
}


@pytest.fixture
def score_lists(tmp_path):
    """Scores lists of names against a table whose targets are a.jpg and sub/Café.jpg."""

    def compute_recalls(first, second, spell=str, images=()):
        reference, first_target, second_target, _ = map(spell, NAMES)
        (tmp_path / "q.csv").write_text(
            f"reference,text,targets\n{reference},red,{first_target}\n{reference},big,{second_target}\n"
        )
        write_json(tmp_path / "p.json", {"0": first, "1": second})
        for name in images:
            if not (tmp_path / "photos" / name).exists():
                write_image(tmp_path / "photos" / name, seed=len(name) + ord(name[0]))
        metrics = score(tmp_path / "q.csv", tmp_path / "p.json", gallery=tmp_path / "photos" if images else None)
        return metrics["R@1"], metrics["R@2"]

    return compute_recalls


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("side", ["predictions", "predictions, with images", "table"])
def test_names_are_matched_however_they_are_spelled(score_lists, spelling, side):
    reference, first_target, second_target, wrong = NAMES if side == "table" else map(SPELLINGS[spelling], NAMES)
    spell, images = SPELLINGS[spelling] if side == "table" else str, NAMES if "images" in side else ()
    assert score_lists([reference, first_target, wrong], [wrong, second_target], spell, images) == (50, 100)


@pytest.mark.parametrize("images", [(), NAMES])
def test_names_that_cannot_be_matched_stop_with_one_of_each(score_lists, images):
    with pytest.raises(SttError, match="the predictions have '17', and q.csv has 'a.jpg'"):
        score_lists([17, 3], [4, 17], images=images)


def test_a_file_of_the_same_name_in_another_directory_is_never_taken_for_the_target(score_lists):
    lists = ["2019/a.jpg", "x.jpg"], ["sub/Café.jpg"]
    with pytest.raises(SttError, match="have '2019/a.jpg', and q.csv has 'a.jpg'"):
        score_lists(*lists)
    assert score_lists(["2019/a.jpg", "a.jpg"], lists[1]) == (50, 100)
    assert score_lists(*lists, images=[*NAMES, "2019/a.jpg"]) == (50, 50)


def test_copies_are_one_image_in_predictions_too(score_lists, tmp_path):
    for name, copy in {"ref.jpg": "r.jpg", "a.jpg": "0.jpg"}.items():
        shutil.copy(write_image(tmp_path / "photos" / name), tmp_path / "photos" / copy)
    assert score_lists(["r.jpg", "0.jpg", "a.jpg"], ["0.jpg", "a.jpg", "sub/Café.jpg"], images=NAMES) == (50, 100)


def test_a_run_remembers_its_copies_for_a_table_without_images(image_directory, tmp_path):
    shutil.copy(image_directory / "1.png", image_directory / "copy.png")
    (tmp_path / "far").mkdir()
    (table := tmp_path / "far/q.csv").write_text("reference,text,targets\n0.png,red,1.png\n2.png,big,copy.png\n")
    benchmark = load_benchmark(table, gallery=image_directory)
    run = make_run(benchmark, [Ranking(("1.png",), (1.0,))] * 2, [], {"method": "m", "settings": {"seed": 0}})
    run.save(tmp_path / "run")
    assert score(table, tmp_path / "run")["R@1"] == run.metrics["R@1"] == 100


def test_a_resized_copy_of_the_reference_is_excluded_from_predictions_as_from_a_run(tmp_path):
    directory = tmp_path / "gallery"
    write_image(directory / "target.png")
    write_photo_and_resized_copy(directory)
    rows = [{"reference": "cat.png", "text": "x", "targets": "target.png"}]
    write_json(path := tmp_path / "predictions.json", {"0": ["small.jpg", "target.png"]})
    assert score(rows, path, gallery=directory)["R@1"] == 100


def test_a_loaded_published_benchmark_gives_no_credit_for_a_copy_of_the_target(root):
    listed = load_benchmark("cirr/val", data_root=root)
    query, paths = listed.queries[0], {item.id: item.path for item in listed.gallery}
    copy_id = min(paths.keys() - {query.reference.id, *query.targets})
    shutil.copy(paths[query.targets[0]], paths[copy_id])
    benchmark = load_benchmark("cirr/val", data_root=root).only([query])
    run = make_run_from(benchmark, [Ranking((copy_id, *query.targets))])
    assert score(benchmark, run)["R@1"] == run.metrics["R@1"] == 0
