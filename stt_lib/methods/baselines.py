"""Baselines that need no MLLM. Each ranks by cosines with the reference's embedding v and the text's embedding t."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import softplus

from stt_lib.index.requirements import Requirements
from stt_lib.methods.data import Data
from stt_lib.methods.method import Fraction, Scored, register_method

USES_REFERENCE = Requirements(images=True, reference_embedding=True)


def score_by_cosine(data: Data, query_embeddings: Tensor) -> Scored:
    """Score the gallery by its cosine with one embedding for each query."""
    return Scored(data.cosine(query_embeddings), query_embeddings=query_embeddings)


@register_method("image", USES_REFERENCE)
def score_image(data: Data) -> Scored:
    return score_by_cosine(data, data.references)


@register_method("text", Requirements(images=True))
def score_text(data: Data) -> Scored:
    return score_by_cosine(data, data.edits)


@register_method("image+text", USES_REFERENCE)
def score_sum(data: Data) -> Scored:
    return score_by_cosine(data, data.references + data.edits)


@register_method("joint", USES_REFERENCE)
def score_joint(data: Data) -> Scored:
    """The cosine with a joint encoder's embedding of the reference and the text together."""
    return score_by_cosine(data, data.joint_embeddings)


@register_method("slerp", USES_REFERENCE)
def score_slerp(
    data: Data, slerp: Annotated[Fraction, Field(description="How far to go from the reference to the text")] = 0.8
) -> Scored:
    """Spherical interpolation from v to t."""
    v, t = data.references, data.edits
    angle = (v * t).sum(-1, keepdim=True).clamp(-1 + 1e-6, 1 - 1e-6).acos()
    return score_by_cosine(data, torch.sin((1 - slerp) * angle) * v + torch.sin(slerp * angle) * t)


@register_method("product", USES_REFERENCE)
def score_product(data: Data) -> Scored:
    """max(cos(v, y), 0) max(cos(t, y), 0), with a softplus for each max, which would tie half of the gallery."""
    image_scores, text_scores = (softplus(data.cosine(query), beta=1000) for query in (data.references, data.edits))
    return Scored(image_scores * text_scores, query_embeddings=data.edits)
