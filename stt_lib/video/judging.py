"""MoRe's last stage: the MLLM judges the clips of a pool in pairs, or one by one."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from stt_lib.methods.data import Data
from stt_lib.models.mllms.base import IMAGE_CACHE_SIZE
from stt_lib.types import Item, Query, get_references
from stt_lib.video.narration import get_narrations
from stt_lib.video.tournament import VERDICTS, Tournament


class Comparison(NamedTuple):
    """Two candidates for a query, in the order in which the judge sees them."""

    query: Query
    narration: str
    first: Item
    second: Item

    def swap(self) -> Comparison:
        return self._replace(first=self.second, second=self.first)


def score_pools(
    data: Data, pools: Sequence[Sequence[Item]], tournament: str, orders: str, position_bias: float
) -> list[np.ndarray]:
    """The judge's score, from -1 to 1, of each clip in each query's pool."""
    narrations, settings = get_narrations(data), data.settings

    def make_comparison(row: int, first: int, second: int) -> Comparison:
        return Comparison(data.queries[row], narrations[row], pools[row][first], pools[row][second])

    if tournament == "one-by-one":
        comparisons = [make_comparison(row, clip, clip) for row, pool in enumerate(pools) for clip in range(len(pool))]
        return np.split(judge_pointwise(comparisons, data), np.cumsum(list(map(len, pools)))[:-1])
    tournaments = [Tournament(len(pool), is_swiss=tournament == "swiss") for pool in pools]
    # A batch has only as many pools as fit in the MLLM's cache of encoded images.
    images_per_pool = (max(map(len, pools)) + 1) * (1 if settings.clip_layout == "grid" else settings.mllm_frames)
    for rows in batched(range(len(pools)), max(1, IMAGE_CACHE_SIZE // images_per_pool)):
        while games := [(row, pair) for row in rows for pair in tournaments[row].start_round()]:
            comparisons = [make_comparison(row, *pair) for row, pair in games]
            verdicts = judge_comparisons(comparisons, data, orders, position_bias)
            for (row, pair), verdict in zip(games, verdicts.tolist(), strict=True):
                tournaments[row].record_verdict(pair, verdict)
    return [finished.compute_scores() for finished in tournaments]


def judge_comparisons(
    comparisons: Sequence[Comparison], data: Data, orders: str = "both", position_bias: float = 0
) -> np.ndarray:
    """The probabilities of `VERDICTS`, [comparisons, 4]. Averaging both orders cancels a bias for one position.

    `position_bias` is a known bias, as log odds for the first position, and is subtracted from each answer.
    """
    swapped = [comparison.swap() for comparison in comparisons] if orders == "both" else []
    probabilities = get_verdict_probabilities([*comparisons, *swapped], data)
    margins = probabilities[:, 0] - probabilities[:, 1]
    data.counts["judgements"] += len(probabilities)
    data.counts["judgements for the first"] += int((margins > 0).sum())
    data.counts["judgements for the second"] += int((margins < 0).sum())
    data.counts["judgements unreadable"] += int((probabilities.sum(1) == 0).sum())
    if position_bias:
        debiased = probabilities[:, :2] * [np.exp(-position_bias), 1]
        probabilities[:, :2] = debiased * (probabilities[:, :2].sum(1) / debiased.sum(1).clip(min=1e-30))[:, None]
    if not swapped:
        return probabilities
    return (probabilities[: len(comparisons)] + probabilities[len(comparisons) :, [1, 0, 2, 3]]) / 2


def get_verdict_probabilities(comparisons: Sequence[Comparison], data: Data) -> np.ndarray:
    """The judge's answer to each comparison in the given order: [comparisons, 4]."""
    probabilities = data.mllm.choose("judge", VERDICTS, **make_prompt_fields(comparisons))
    return np.array(probabilities, float).reshape(-1, len(VERDICTS))


def judge_pointwise(comparisons: Sequence[Comparison], data: Data) -> np.ndarray:
    """P(yes) - P(no) that the `first` clip of each comparison is the target."""
    fields = make_prompt_fields(comparisons)
    del fields["second"]
    return np.array(data.mllm.choose("judge_one", ("yes", "no"), **fields), float).reshape(-1, 2) @ [1, -1]


def make_prompt_fields(comparisons: Sequence[Comparison]) -> dict[str, Sequence[str] | Sequence[Item]]:
    return {
        "image": get_references([comparison.query for comparison in comparisons]),
        "narration": [comparison.narration for comparison in comparisons],
        "text": [comparison.query.instruction for comparison in comparisons],
        "first": [comparison.first for comparison in comparisons],
        "second": [comparison.second for comparison in comparisons],
    }
