"""Other training-free methods, on STT's encoder and MLLM and with our own prompts."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from stt_lib.index.requirements import Requirements
from stt_lib.methods.baselines import score_by_cosine
from stt_lib.methods.data import Data
from stt_lib.methods.method import Scored, register_method

LDRE_TEMPERATURE, LDRE_TOP_COUNT = 0.04, 5
SEIZE_GAIN_WEIGHT, SEIZE_LOSS_WEIGHT = 0.13, 2.1
RewriteCount = Annotated[int, Field(ge=1, le=100, description="How many captions of the reference are rewritten")]
_USES_PROMPTS = Requirements(images=True, prompts=True)


@register_method("cirevl", _USES_PROMPTS)
def score_cirevl(data: Data) -> Scored:
    """Caption the reference, and then rewrite that caption by the modification text."""
    return score_by_cosine(data, _embed_rewrites(data, 1, greedy=True)[:, 0])


@register_method("osrcir", _USES_PROMPTS)
def score_osrcir(data: Data) -> Scored:
    """One call that reasons, reflects and ends with a description of the target."""
    return score_by_cosine(data, data.embed(data.mllm.captions("osrcir", data.queries, 1, greedy=True))[:, 0])


@register_method("ldre", _USES_PROMPTS)
def score_ldre(data: Data, rewrites: RewriteCount = 15) -> Scored:
    """An ensemble of rewritten captions, weighted by how much each rewrite lowered its top gallery cosines.

    This is an adaptation: the authors' code pools the weights over all test queries, and here each query has its own.
    """
    captions, rewritten = _embed_descriptions(data, rewrites), _embed_rewrites(data, rewrites)

    def sum_largest_drops(index: int) -> Tensor:
        drops = (data.cosine(captions[:, index]) - data.cosine(rewritten[:, index])).clamp_min(0) * data.allowed
        return drops.topk(min(LDRE_TOP_COUNT, drops.shape[1])).values.sum(1)

    drops = torch.stack([sum_largest_drops(index) for index in range(rewrites)], dim=1)
    weights = torch.softmax(drops / drops.amax(1, keepdim=True).clamp_min(1e-12) / LDRE_TEMPERATURE, dim=1)
    return score_by_cosine(data, (weights[..., None] * rewritten).sum(1))


@register_method("seize", _USES_PROMPTS)
def score_seize(data: Data, rewrites: RewriteCount = 15) -> Scored:
    """cos(e, y) + 0.13 max(D, 0) + 2.1 min(D, 0), where D = cos(e, y) - cos(c, y).

    c is the mean caption of the reference, and e the mean of their rewrites.
    """
    captions, rewritten = _embed_descriptions(data, rewrites).mean(1), _embed_rewrites(data, rewrites).mean(1)
    cosines = data.cosine(rewritten)
    difference = cosines - data.cosine(captions)
    scores = cosines + SEIZE_GAIN_WEIGHT * difference.clamp_min(0) + SEIZE_LOSS_WEIGHT * difference.clamp_max(0)
    return Scored(scores, query_embeddings=rewritten)


def _embed_descriptions(data: Data, count: int) -> Tensor:
    return data.embed(data.mllm.captions("describe", data.queries, count))


def _embed_rewrites(data: Data, count: int, greedy: bool = False) -> Tensor:
    captions = data.mllm.captions("describe", data.queries, count, greedy)
    return data.embed(data.mllm.rewrites("rewrite", data.queries, captions))
