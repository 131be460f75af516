import csv
import json
import os
import shutil
from collections import Counter

import pytest

import stt_lib
from stt_lib.datasets.benchmarks.registry import read_benchmark
from stt_lib.datasets.benchmarks.suite import TABLES
from stt_lib.support.files import shipped
from tests import miniatures
from tests.conftest import SHARED

TASKS = {"objects": "genecis/object", **{name: name for name in TABLES}, "shoes": "shoes/test"}
REAL_DATA = {"data_root": SHARED / "data", "missing": "drop"}


def make_suite_data(root):
    """Generate the images of the first rows of each table, and return the arguments that load them."""
    miniatures.create_genecis(root)
    miniatures.create_shoes(root)
    for table, directory, _ in TABLES.values():
        with (shipped("data_manifests") / "edits" / table).open() as file:
            rows = list(csv.DictReader(file))
        for row in rows[:4]:
            for name in (row["reference"], *row["targets"].split("|")[:2]):
                miniatures.write_image(root / directory / name)
    return {"data_root": root, "missing": "drop"}


@pytest.fixture
def data(tmp_path):
    return make_suite_data(tmp_path / "data")


def count_tasks(benchmark):
    return Counter(query.task for query in benchmark.queries)


def test_each_task_scores_in_the_suite_as_it_does_alone(data, settings, tmp_path):
    suite_run = stt_lib.evaluate("suite", "compose", settings, **data)
    task_runs = {task: stt_lib.evaluate(name, "compose", settings, **data) for task, name in TASKS.items()}
    expected = {task: run.values[run.benchmark.metrics[0]].mean() for task, run in task_runs.items()}
    assert {task: suite_run.metrics[f"Score@kind/{task}"] for task in TASKS} == pytest.approx(expected, abs=1e-3)
    assert suite_run.metrics["Score@kind"] == pytest.approx(sum(expected.values()) / 7, abs=1e-3)
    task_rankings = [ranking for run in task_runs.values() for ranking in run.rankings]
    for ranking, task_ranking in zip(suite_run.rankings, task_rankings, strict=True):
        assert ranking.scores == pytest.approx(task_ranking.scores, abs=1e-2)
    suite_run.save(tmp_path / "run")
    assert stt_lib.load_run(tmp_path / "run").metrics == suite_run.metrics
    assert "model-labelled" in suite_run.benchmark.label
    stored = json.loads((tmp_path / "run/metrics.json").read_text())
    assert stored["mAP@10/changes"] == suite_run.metrics["Score@kind/changes"]


def test_a_subset_is_spread_over_the_tasks(data, tiny_settings):
    study = stt_lib.Study("suite", settings=tiny_settings, **data)
    assert count_tasks(study.split(14)[1].benchmark) == dict.fromkeys(TASKS, 2)
    before, after = (count_tasks(part.benchmark) for part in study.split("{styles: 1}"))
    assert after == {**before, "styles": 1}
    assert count_tasks(stt_lib.load_benchmark("suite", limit={"styles": 1}, **data)) == after
    with pytest.raises(stt_lib.SttError, match="no task 'style'"):
        study.split({"style": 1})


@pytest.mark.parametrize("name", ["suite", "suite/small", *TABLES])
def test_the_error_for_missing_images_names_the_fetch_command(name, tmp_path):
    with pytest.raises(stt_lib.SttError, match="stt data fetch"):
        stt_lib.load_benchmark(name, data_root=tmp_path)


@pytest.mark.shared
def test_the_real_suite_has_its_counts_and_the_small_suite_cuts_only_shoes():
    suite = stt_lib.load_benchmark("suite", **REAL_DATA)
    assert suite.coverage["queries_listed"] == 1123 + 336 + 300 + 199 + 240 + 382 + 1761
    subset = stt_lib.load_benchmark(suite, limit=700)
    assert count_tasks(subset) == dict.fromkeys(TASKS, 100)
    assert len({query.group for query in subset.queries}) > 600

    *other_parts, shoes = stt_lib.load_benchmark("suite/small", **REAL_DATA).parts
    *expected_parts, limited_shoes = stt_lib.load_benchmark(suite, limit={"shoes": 300}).parts
    for part, expected in zip(other_parts, expected_parts, strict=True):
        assert (part.queries, part.gallery) == (expected.queries, expected.gallery)
    assert {query.id for query in shoes.queries} == {query.id for query in limited_shoes.queries}
    assert {item.id for item in shoes.gallery} == {query.targets[0] for query in shoes.queries}
    assert f"300 seeded shoes queries among their {len(shoes.gallery)} targets" in shoes.label


@pytest.mark.shared
def test_changes_has_the_same_gallery_from_the_thumbnails_and_from_coco(tmp_path):
    thumbnails = SHARED / "data" / "thumbnails"
    (tmp_path / "genecis").symlink_to(thumbnails / "genecis")
    shutil.copytree(thumbnails / "coco/val2017", tmp_path / "coco/val2017", copy_function=os.symlink)
    (tmp_path / "coco/val2017").chmod(0o755)
    miniatures.write_image(tmp_path / "coco/val2017/000000999999.jpg")  # one of COCO's other images
    for root in (SHARED / "data", thumbnails, tmp_path):
        benchmark = read_benchmark("changes", root, stt_lib.configure())
        assert [item.id for item in benchmark.gallery] == sorted(os.listdir(thumbnails / "coco/val2017"))
        assert (benchmark.label, benchmark.metrics[0]) == ("changes (model-labelled changes)", "mAP@10")


def test_another_gallery_of_changes_is_labelled(data):
    assert "changes among" in stt_lib.load_benchmark("changes", **data).label
