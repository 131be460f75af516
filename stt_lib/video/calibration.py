"""Calibrate the judge without labels: asked for a clip unchanged, it must prefer that clip to another."""

import math
from typing import NamedTuple

import numpy as np

from stt_lib.methods.data import Data
from stt_lib.types import Query, make_shuffle_key
from stt_lib.video.judging import Comparison, get_verdict_probabilities, judge_pointwise

UNCHANGED_TEXT = "keep everything exactly as it is"
_CLIP_COUNT, _DISTRACTOR_COUNT = 12, 2
_FULL_WEIGHT_SCORE = 0.95


class Calibration(NamedTuple):
    pair_count: int
    accuracy: float
    """The fraction of pairs in which the judge picks the reference."""
    consistency: float
    """The fraction of pairs in which both orders give the same answer, once `position_bias` is subtracted."""
    position_bias: float
    """The judge's mean log odds for the first position."""

    @property
    def weight(self) -> float:
        """The judge's weight in a score: 0 unless both fractions are two standard errors above 0.5, and 1 from 0.95.

        >>> [round(Calibration(25, accuracy, 1, 0).weight, 2) for accuracy in (0.5, 0.7, 0.8, 0.96)]
        [0.0, 0.0, 0.4, 1.0]
        """
        threshold = min(0.9, 0.5 + 1 / math.sqrt(max(self.pair_count, 1)))
        score = min(self.accuracy, self.consistency)
        return float(np.clip((score - threshold) / (_FULL_WEIGHT_SCORE - threshold), 0, 1))


def calibrate_judge(data: Data, pairwise: bool = True) -> Calibration:
    """The clips are sampled by id, so the result does not depend on the queries, and the answers stay cached."""
    clips = sorted(data.gallery, key=lambda item: make_shuffle_key(item.id))[:_CLIP_COUNT]
    comparisons = [
        Comparison(Query(text=UNCHANGED_TEXT, reference=clip), "", clip, clips[(index + offset) % len(clips)])
        for index, clip in enumerate(clips)
        for offset in range(1, min(1 + _DISTRACTOR_COUNT, len(clips)))
    ]
    if not comparisons:
        return Calibration(0, 0, 0, 0)
    both_orders = [*comparisons, *(comparison.swap() for comparison in comparisons)]
    if not pairwise:  # a prompt has one candidate, so there is no position bias
        reference_scores, distractor_scores = judge_pointwise(both_orders, data).reshape(2, -1)
        return Calibration(len(comparisons), float((reference_scores > distractor_scores).mean()), 1, 0)
    log_probabilities = np.log(get_verdict_probabilities(both_orders, data).clip(min=1e-6))
    log_odds = log_probabilities[:, 0] - log_probabilities[:, 1]
    reference_first, reference_second = (log_odds - log_odds.mean()).round(6).reshape(2, -1)
    accuracy, consistency = (reference_first > reference_second).mean(), (reference_first * reference_second < 0).mean()
    return Calibration(len(comparisons), float(accuracy), float(consistency), float(log_odds.mean()))


def report_calibration(calibration: Calibration, data: Data, pairwise: bool) -> None:
    """Add it to the run's counts, and warn if the judge's weight is below 1."""
    pair_count, accuracy, consistency, _ = calibration
    for key, fraction in {"right": accuracy, "consistent": consistency, "weight": calibration.weight}.items():
        data.counts[f"judge's exam: {key}, percent"] = round(100 * fraction)  # these keys are stored in run.json
    if calibration.weight < 1:
        outcome = f"has a weight of {calibration.weight:.0%}" if calibration.weight else "is not used"
        orders = f", and gave one answer in both orders {consistency:.0%}" if pairwise else ""
        data.warn(
            f"The judge {outcome}. In {pair_count} pairs it picked the reference itself {accuracy:.0%} of the time"
            f"{orders}. Guessing gives 50%. Try a larger mllm, or set trust=full to use this one regardless."
        )
