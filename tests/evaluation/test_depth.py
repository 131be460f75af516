"""Metrics that are deeper than the 50 results of a submission."""

import json
from dataclasses import replace

import pytest
import torch

from stt_lib import Benchmark, Item, Query, evaluate, load_benchmark, load_run, score
from stt_lib.evaluation.runs import make_run
from tests.evaluation.helpers import make_random_run, make_run_from
from tests.miniatures import write_image


def rank_in_gallery_order(data):
    return -torch.tensor([[float(item.id) for item in data.gallery]] * len(data.queries))


@pytest.fixture
def deep_run(tmp_path, settings):
    """One query, whose target is at rank 70 of 120."""
    gallery = [Item(str(rank), write_image(tmp_path / f"{rank}.png", seed=rank)) for rank in range(1, 121)]
    benchmark = Benchmark(queries=[Query(text="x", targets="70")], gallery=gallery, metrics=("R@100", "R@50"))
    return evaluate(benchmark, rank_in_gallery_order, settings)


def save_as_released(run, directory):
    """Save `run` as the release did, which measured every metric on 50 results and stored no depth."""
    rankings = [replace(ranking, ids=ranking.ids[:50], scores=ranking.scores[:50]) for ranking in run.rankings]
    truncated = make_run(run.benchmark, rankings, [], run.record)
    truncated.record.pop("depth", None)
    truncated.save(directory)


def test_stored_rankings_and_trec_files_reach_the_deepest_metric(stt, deep_run, tmp_path, caplog):
    deep_run.save(tmp_path / "a"), deep_run.save(tmp_path / "b")
    assert stt("export", tmp_path / "a", "--trec", tmp_path / "trec").code == 0
    assert len((tmp_path / "trec/run.txt").read_text().splitlines()) == 100
    rows = json.loads(stt("compare", tmp_path / "a", tmp_path / "b", "--json").out)
    results = [load_run(tmp_path / "a").metrics, {row["metric"]: row["value"] for row in rows}]
    results += [score(deep_run.benchmark, tmp_path / name) for name in ("a", "trec/run.txt")]
    assert [(metrics["R@100"], metrics["R@50"]) for metrics in results] == [(100, 0)] * 4
    assert "R@100" not in caplog.text


def test_a_metric_deeper_than_the_predictions_is_left_out(deep_run, tmp_path, caplog):
    save_as_released(deep_run, tmp_path / "old")
    (tmp_path / "p.json").write_text(json.dumps({deep_run.benchmark.queries[0].id: deep_run.rankings[0].ids[:50]}))
    for name in ("old", "p.json"):
        caplog.clear()
        assert list(score(deep_run.benchmark, tmp_path / name)) == ["R@50", "MRR@10", "nDCG@10"]
        assert "R@100" in caplog.text
    deeper = replace(deep_run.benchmark, metrics=("R@110",))
    assert score(deeper, deep_run)["R@110"] == 100, "every target is within the stored ranking"


def test_a_released_runs_wrong_metric_is_flagged_and_never_compared(stt, deep_run, tmp_path, caplog):
    save_as_released(deep_run, tmp_path / "old"), deep_run.save(tmp_path / "new")
    assert load_run(tmp_path / "old").metrics["R@100"] == 0 and "R@100" in caplog.text
    rows = json.loads(stt("compare", tmp_path / "old", tmp_path / "new", "--json").out)
    assert {row["metric"] for row in rows} == {"R@50", "MRR@10", "nDCG@10"}


def test_a_submission_keeps_50_results_of_a_deeper_ranking(root, tmp_path):
    benchmark = load_benchmark("circo/val", data_root=root)
    all_ids = tuple(item.id for item in benchmark.gallery)
    rankings = [replace(ranking, ids=all_ids) for ranking in make_random_run(benchmark).rankings]
    make_run_from(replace(benchmark, metrics=("R@100",)), rankings).save(tmp_path / "out")
    assert len(all_ids) > 50 and {*map(len, json.loads((tmp_path / "out/submission.json").read_text()).values())} == {
        50
    }
