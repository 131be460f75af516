"""Composed video retrieval in two stages: select a small pool of clips, and then re-rank it."""

import re
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from stt_lib.index.requirements import Requirements, combine_requirements
from stt_lib.methods.data import Data
from stt_lib.methods.method import METHODS, Scored, register_method
from stt_lib.methods.ranking import merge_reranked, rescore, standardised
from stt_lib.settings import Settings
from stt_lib.types import get_references
from stt_lib.video.calibration import calibrate_judge, report_calibration
from stt_lib.video.judging import score_pools
from stt_lib.video.narration import get_narrations, narrate_targets
from stt_lib.video.pareto import select_rovcs_pool

SIMILARITIES = ("reference", "narration", "both")
ASPECTS = ("scene", "action", "entity")
PoolSize = Annotated[int, Field(ge=1, le=50, description="How many clips are re-ranked")]
_REQUIREMENTS = Requirements(images=True, reference_embedding=True, prompts=True)


def _normalize_aspects(text: str) -> str:
    names = set(re.findall(r"\w+", text.lower()))
    if not names or not names <= set(ASPECTS):
        raise ValueError(f"join one or more of {', '.join(ASPECTS)} with +")
    return "+".join(aspect for aspect in ASPECTS if aspect in names)


Aspects = Annotated[str, AfterValidator(_normalize_aspects), Field(description="What is narrated")]


def _get_requirements(settings: Settings, only_clips: bool) -> Requirements:
    if settings.selection == "compose":
        return combine_requirements(_REQUIREMENTS, METHODS["compose"].get_requirements(settings, only_clips))
    return _REQUIREMENTS


@register_method("more", _get_requirements, get_delegates=lambda settings: ["compose"])
def score_more(
    data: Data,
    aspects: Aspects = "scene+action+entity",
    selection: Annotated[Literal["rovcs", "weights", "compose"], Field(description="How the pool is chosen")] = "rovcs",
    pool: PoolSize = 15,
    tournament: Annotated[
        Literal["round-robin", "swiss", "one-by-one", "none"], Field(description="How the pool is judged")
    ] = "round-robin",
    orders: Annotated[Literal["both", "one"], Field(description="In how many orders a pair is judged")] = "both",
    trust: Annotated[Literal["measured", "full"], Field(description="Whether the judge is calibrated")] = "measured",
) -> Tensor:
    """A pool's scores are w * judge + (1 - w) * prior, where the prior falls from 1 to -1 in the first stage's order.

    w is the judge's calibrated weight. The clips outside the pool follow it, in the first stage's order.
    """
    first_scores, pools = _select_pools(data, aspects, selection, pool)
    weight, position_bias = float(tournament != "none"), 0.0
    if weight and trust == "measured" and pool > 1:
        pairwise = tournament != "one-by-one"
        calibration = data.once(calibrate_judge, pairwise)
        report_calibration(calibration, data, pairwise)
        weight, position_bias = calibration.weight, calibration.position_bias
    pool_scores = [(1 - weight) * np.linspace(1, -1, len(columns)) for columns in pools]
    if weight:
        clips = [[data.gallery[column] for column in columns] for columns in pools]
        for row, judge_scores in enumerate(score_pools(data, clips, tournament, orders, position_bias)):
            pool_scores[row] += weight * judge_scores
    return merge_reranked(data, first_scores, [*map(torch.from_numpy, pools)], [*map(torch.from_numpy, pool_scores)])


@register_method("tfr-cvr", _REQUIREMENTS)
def score_tfr_cvr(data: Data, pool: PoolSize = 15) -> Scored:
    """The clips that are closest to the reference, re-ranked by their cosine with its rewritten narration."""
    rewrites = data.mllm.rewrites("rewrite", data.queries, [[narration] for narration in get_narrations(data)])
    targets = data.embed([rewrite for [rewrite] in rewrites], whole=True)
    first_scores = data.cosine(data.references)
    return rescore(data, first_scores, pool, lambda shortlist, row, _: shortlist.cosine(targets[row, None])[0])


def compute_similarities(data: Data, aspects: str) -> Tensor:
    """`SIMILARITIES` as [Q, N, 3]. They are z-scores, since cosines between clips vary far more than with a text."""
    targets = data.embed([narrations.target for narrations in narrate_targets(data, aspects)], whole=True)
    text_scores = standardised(data.cosine(targets), data.allowed)
    clip_scores = standardised(data.cosine(data.references), data.allowed)
    return torch.stack([clip_scores, text_scores, (clip_scores + text_scores) / 2], dim=-1)


def _select_pools(data: Data, aspects: str, selection: str, size: int) -> tuple[Tensor, list[np.ndarray]]:
    """The first stage's scores [Q, N], and the columns of each query's pool, best first."""
    candidates = [np.flatnonzero(is_allowed) for is_allowed in data.allowed.numpy()]
    if selection == "compose":
        scores = data.scores("compose")
    elif selection == "weights":
        scores = (compute_similarities(data, aspects) * _get_similarity_weights(data)[:, None]).sum(-1)
    else:
        similarities = compute_similarities(data, aspects)
        scores = similarities[..., 2]
        for row, columns in enumerate(candidates):
            candidates[row] = columns[select_rovcs_pool(similarities[row].numpy()[columns], size)]
    rows = zip(scores.numpy(), candidates, strict=True)
    return scores, [columns[np.argsort(-row_scores[columns], kind="stable")[:size]] for row_scores, columns in rows]


def _get_similarity_weights(data: Data) -> Tensor:
    """The MLLM's probability that each similarity matters most, [Q, 3]. An unreadable answer gives equal weights."""
    references, texts = get_references(data.queries), [query.instruction for query in data.queries]
    answers = data.mllm.choose("weigh", SIMILARITIES, image=references, narration=get_narrations(data), text=texts)
    weights = torch.tensor(answers)
    return weights + (weights.sum(1, keepdim=True) == 0) / len(SIMILARITIES)
