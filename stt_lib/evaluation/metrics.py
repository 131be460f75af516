"""Per-query retrieval metrics, named like `R@5`, `Rsubset@1`, `mAP@10/negation`, `nDCG@10`, `SAR@5` and `SmAP@50`."""

import math
import re
from collections.abc import Collection, Sequence

from stt_lib.errors import SttError
from stt_lib.types import Benchmark, Query, Ranking

MIN_DEPTH = 50  # the length of a submission
SEMANTIC = ("SAR@", "SmAP@")  # these count `query.related` as targets too
TREC = ("MRR@10", "nDCG@10")  # every run has these
_MEASURES = ("R", "Rsubset", "Rpool", "mAP", "MRR", "nDCG", "SAR", "SmAP")
_METRIC_PATTERN = re.compile(rf"({'|'.join(_MEASURES)})@([1-9]\d*)(?:/(.+))?")


def parse_metric(metric: str) -> tuple[str, int, str]:
    """Split a metric's name into its measure, its depth and its tag.

    >>> parse_metric("mAP@10/negation")
    ('mAP', 10, 'negation')
    """
    if not (match := _METRIC_PATTERN.fullmatch(metric)):
        raise SttError(f"Unknown metric {metric!r}. Write MEASURE@DEPTH, with a measure of {', '.join(_MEASURES)}.")
    return match[1], int(match[2]), match[3] or ""


def get_ranking_depth(benchmark: Benchmark) -> int:
    """Return the length of a ranking that covers the deepest metric of `benchmark`."""
    metrics = " ".join((*benchmark.metrics, *benchmark.kinds.values()))
    return max([MIN_DEPTH, *map(int, re.findall(r"@(\d+)", metrics))])


def find_truncated_metrics(benchmark: Benchmark, rankings: Sequence[Ranking], depth: int) -> list[str]:
    """List the metrics that `rankings` cannot give, because they were cut at `depth` above a target."""
    if get_ranking_depth(benchmark) <= depth:
        return []
    pairs = zip(benchmark.queries, rankings, strict=True)
    queries = [query for query, ranking in pairs if len(ranking.ids) >= depth and {*query.targets} - {*ranking.ids}]
    return [
        metric
        for metric in benchmark.metrics
        if any(parse_metric(benchmark.get_metric_name(query, metric))[1] > depth for query in queries)
    ]


def is_macro_averaged(metric: str) -> bool:
    """Whether tasks weigh equally in the mean. In MRR and nDCG queries do, as in trec_eval."""
    return not metric.startswith(("MRR@", "nDCG@"))


def find_target_ranks(ranked_ids: Sequence[str], targets: Collection[str]) -> list[int]:
    """Return the 1-based ranks of the `targets` that are in `ranked_ids`, in ascending order."""
    return [rank for rank, item_id in enumerate(ranked_ids, 1) if item_id in targets]


def average_precision(ranked_ids: Sequence[str], targets: Collection[str], k: int) -> float:
    """CIRCO's AP@k. It divides by min(k, number of targets), where trec_eval divides by the number of targets.

    >>> average_precision(["a", "x", "b"], {"a", "b"}, k=5)  # (1/1 + 2/3) / 2
    0.8333333333333333
    """
    ranks = find_target_ranks(ranked_ids[:k], targets)
    return sum(hit_count / rank for hit_count, rank in enumerate(ranks, 1)) / min(k, len(targets))


def compute_metric(metric: str, query: Query, ranking: Ranking, main_target_only: bool = False) -> float:
    """Return one query's value in [0, 1], or NaN if the metric has a tag that the query lacks."""
    measure, k, tag = parse_metric(metric)
    if tag and tag not in query.tags:
        return math.nan
    targets = {*query.targets, *query.related} if metric.startswith(SEMANTIC) else set(query.targets)
    if measure in ("mAP", "SmAP"):
        return average_precision(ranking.ids, targets, k)
    if measure.startswith("R"):  # recall in this field's sense: 1 if any target is retrieved (Success@k in ir_measures)
        ranked_ids = ranking.subset if measure == "Rsubset" else ranking.ids
        return float(bool(find_target_ranks(ranked_ids[:k], query.targets[:1] if main_target_only else targets)))
    ranks, ideal_ranks = find_target_ranks(ranking.ids[:k], targets), range(1, min(k, len(targets)) + 1)
    if measure == "nDCG":
        return sum(1 / math.log2(1 + rank) for rank in ranks) / sum(1 / math.log2(1 + rank) for rank in ideal_ranks)
    return len(ranks) / len(ideal_ranks) if measure == "SAR" else 1 / min(ranks, default=math.inf)
