import itertools

import ir_measures
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stt_lib.evaluation.metrics import average_precision, compute_metric
from stt_lib.evaluation.summaries import compute_random_baseline
from stt_lib.types import Benchmark, Item, Query, Ranking

NAMES = [f"d{number}" for number in range(12)]
CASES = (st.permutations(NAMES), st.sets(st.sampled_from(NAMES), min_size=1, max_size=6), st.integers(1, 15))


def compute_with_ir_measures(metric, ranked, targets):
    run = {"q": {name: -float(rank) for rank, name in enumerate(ranked)}}
    return ir_measures.calc_aggregate([metric], {"q": dict.fromkeys(targets, 1)}, run)[metric]


@given(*CASES)
def test_recall_is_success_in_ir_measures(ranked, targets, k):
    actual = compute_metric(f"R@{k}", Query(text="x", targets=tuple(targets)), Ranking(tuple(ranked)))
    assert actual == compute_with_ir_measures(ir_measures.Success @ k, ranked, targets)


@given(*CASES)
def test_average_precision_is_trec_evals_with_circos_divisor(ranked, targets, k):
    trec_ap = compute_with_ir_measures(ir_measures.AP @ k, ranked, targets)
    assert average_precision(ranked, targets, k) == pytest.approx(trec_ap * len(targets) / min(k, len(targets)))


@given(*CASES)
def test_reciprocal_rank_and_gain_are_those_of_ir_measures(ranked, targets, k):
    for name, measure in (("MRR", ir_measures.RR), ("nDCG", ir_measures.nDCG)):
        actual = compute_metric(f"{name}@{k}", Query(text="x", targets=tuple(targets)), Ranking(tuple(ranked)))
        assert actual == pytest.approx(compute_with_ir_measures(measure @ k, ranked, targets))


@pytest.mark.parametrize("metric", ["R@1", "R@3", "mAP@1", "mAP@3", "mAP@10", "MRR@3", "MRR@10", "nDCG@1", "nDCG@10"])
def test_the_random_baseline_is_the_mean_over_every_order(metric):
    query = Query(text="x", targets=("a", "b"), exclude=("f",))
    benchmark = Benchmark(name="", queries=(query,), gallery=tuple(Item(name, None) for name in "abcdef"))
    orders = [compute_metric(metric, query, Ranking(order)) for order in itertools.permutations("abcde")]
    assert compute_random_baseline(benchmark, metric) == pytest.approx(100 * np.mean(orders))
