"""STT, section 3 of the paper: querying, transition, transport."""

from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from stt_lib import transport as costs
from stt_lib.index.requirements import Requirements
from stt_lib.methods.baselines import score_by_cosine
from stt_lib.methods.data import Data
from stt_lib.methods.method import Fraction, Scored, register_method
from stt_lib.methods.ranking import rescore
from stt_lib.settings import Settings
from stt_lib.support.fused import compile_ct_cost
from stt_lib.support.tiling import Cost
from stt_lib.transition import transition as shift_captions

ALPHA = 0.45
BFLOAT16_RERANK_DEPTH = 64  # items that are scored again in float32
Alpha = Annotated[Fraction, Field(description="From 0, the captions alone, to 1, the modification text alone")]
TransitionFlag = Annotated[bool, Field(description="Whether the captions are shifted toward the modification text")]


def _get_requirements(settings: Settings, only_clips: bool) -> Requirements:
    return Requirements(images=True, views=settings.transport != "none" and settings.m > 1, target_captions=True)


@register_method("stt", _get_requirements)
def score_stt(
    data: Data,
    transition: TransitionFlag = True,
    alpha: Alpha = ALPHA,
    transport: Annotated[
        Literal["ct", "forward", "backward", "ot", "none"], Field(description="How captions are matched with views")
    ] = "ct",
    tau: Annotated[float, Field(ge=1e-9, description="Low matches each caption with its best view alone")] = 0.001,
    reduction: Annotated[Literal["mean", "sum"], Field(description="How the two directions are added")] = "mean",
    epsilon: Annotated[float, Field(ge=1e-4, description="The entropy weight of optimal transport")] = 0.01,
    products: Annotated[Literal["float32", "bfloat16"], Field(description="The precision of a first pass")] = "float32",
    shortlist: Annotated[PositiveInt | None, Field(description="How many images are scored exactly")] = None,
) -> Scored:
    """The score is minus the distance of Eq. 6, which orders the gallery as Eq. 9 does."""
    captions = shift_captions(data.captions, data.edits, alpha) if transition else data.captions  # Eq. 2-4
    if transport == "none":
        return score_by_cosine(data, captions.mean(1))
    cosine_count = sum(_count_candidates(data)) * captions.shape[1] * data.settings.m
    cost: Cost
    if transport == "ot":
        cost = partial(costs.compute_ot_cost, epsilon=epsilon, counts=data.counts)
    elif transport != "ct":
        cost = partial(costs.compute_forward_cost if transport == "forward" else costs.compute_backward_cost, tau=tau)
    elif reduction == "sum":
        cost = partial(costs.compute_summed_ct_cost, tau=tau)
    else:
        cost = compile_ct_cost(costs.compute_ct_cost, tau, cosine_count)
    if shortlist or products == "bfloat16":
        return score_in_two_stages(data, captions, cost, shortlist)
    return Scored(-data.match(captions, cost))  # Eq. 5-8


def score_in_two_stages(data: Data, captions: Tensor, cost: Cost, shortlist: int | None) -> Scored:
    """For a large gallery: an approximate score for every item, and the exact score for the best few.

    With a `shortlist`, the approximation is the cosine of the means, which is K x M times less work. Without one, it
    is `cost` on bfloat16 products.
    """
    if (depth := shortlist or BFLOAT16_RERANK_DEPTH) >= max(_count_candidates(data)):
        return Scored(-data.match(captions, cost))
    if shortlist:
        data.counts["queries shortlisted"] += len(captions)
        approximate = data.compute_mean_view_cosines(captions.mean(1))
    else:
        data.counts["queries matched in bfloat16"] += len(captions)
        approximate = -data.match(captions, cost, torch.bfloat16)
    return rescore(data, approximate, depth, lambda subset, row, _: -subset.match(captions[row, None], cost)[0])


def _count_candidates(data: Data) -> list[int]:
    return [len(data.gallery) if columns is None else len(columns) for columns in data.candidate_columns]


@register_method("mean-caption", Requirements(images=True, target_captions=True))
def score_mean_caption(data: Data) -> Scored:
    """The mean of STT's captions, with no transition and no transport."""
    return score_by_cosine(data, data.captions.mean(1))


def compute_shifted_captions(data: Data) -> Tensor:
    """Eq. 3-4 as `stt` would apply them under `data.settings`: [Q, K, d]."""
    arguments = score_stt.get_arguments(data.settings)
    return shift_captions(data.captions, data.edits, arguments["alpha"] if arguments["transition"] else 0)
