"""Adjust any method's scores by relevance feedback, and by texts to avoid."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.inference import text_bank
from stt_lib.methods import subjects
from stt_lib.methods.data import Data
from stt_lib.methods.ranking import standardised

_NAMING_TEMPERATURE = 0.55
_MIN_PROBABILITY = 1e-4  # of a shared name, so that a misnamed image can still rise


def apply_feedback(
    data: Data,
    scores: Tensor,
    embeddings: Sequence[Tensor],
    is_liked: Sequence[Tensor],
    weight: float = 7,
    unlike: float = 0.45,
    subject: float = 0.25,
) -> dict[str, Tensor]:
    """Return the terms [Q, N] of the new scores, from each query's judged `embeddings` [L, d] and `is_liked` [L].

    They are Rocchio's update, times `weight`, and the log probability that an image has the subject of the liked
    images, times `subject`. Without the second, an image that shares only their lighting or layout would rise too.
    """
    center = data.typical.mean(0)
    judgements = list(zip(embeddings, is_liked, strict=True))
    # Unliked results also match the query, so the full weight with no liked image to offset it would lose the query.
    directions = torch.stack(
        [
            compute_rocchio_direction(images - center, liked, unlike / (1 if liked.any() else 3))
            for images, liked in judgements
        ]
    )
    projections = directions.norm(dim=1, keepdim=True) * data.cosine(directions) - (directions @ center)[:, None]
    terms = {"first ranking": compute_normal_scores(scores), "marks": weight * projections / data.once(_compute_radii)}
    # Another encoder would have to embed the names, and feedback must cost no model time.
    if subject and any(map(torch.any, is_liked)) and text_bank.contains_texts(data.encoder["model"], subjects.CAPTIONS):
        names = torch.stack([_classify_images(data, images[liked]).mean(0) for images, liked in judgements])
        terms["same subject"] = subject * (names @ data.once(_classify_gallery).T + _MIN_PROBABILITY).log().nan_to_num()
    return terms


def compute_rocchio_direction(embeddings: Tensor, is_liked: Tensor, unlike: float) -> Tensor:
    """Return the mean of the liked centered `embeddings` [L, d], minus `unlike` times the mean of the others."""
    embeddings = normalize(embeddings, dim=-1)
    return embeddings[is_liked].mean(0).nan_to_num() - unlike * embeddings[~is_liked].mean(0).nan_to_num()


def compute_normal_scores(scores: Tensor) -> Tensor:
    """Return each row's ranks as standard normal quantiles, which gives every method one scale. Ties stay ties.

    >>> compute_normal_scores(torch.tensor([[-900.0, 0.1, 0.1, 0.2]])).round(decimals=2)
    tensor([[-1.1500,  0.0000,  0.0000,  1.1500]])
    """
    ordered = scores.sort().values
    ranks = (torch.searchsorted(ordered, scores) + torch.searchsorted(ordered, scores, right=True)) / 2
    return torch.special.ndtri(ranks / scores.shape[1])


def compute_avoid_penalty(data: Data, scores: Tensor, texts: Sequence[str], is_listed: Tensor) -> Tensor:
    """Return the penalty [N] for matching one of `texts` better than the mean of the `is_listed` images does.

    A poor match earns no bonus, or else images that fit no part of the query would rise.
    """
    excess = standardised(data.cosine(data.embed(texts)), is_listed[None]).clamp(min=0).amax(0)
    deviation = scores[is_listed].std() if is_listed.sum() > 1 else 0
    return (deviation or 1) * excess


def _compute_radii(data: Data) -> Tensor:
    """Return each image's distance from the gallery's mean: [N]."""
    center = data.typical.mean(0)
    return (1 - 2 * center.norm() * data.cosine(center[None])[0] + center @ center).clamp_min(1e-4).sqrt()


def _classify_images(data: Data, images: Tensor) -> Tensor:
    return (subjects.score_names(data, images) / _NAMING_TEMPERATURE).softmax(1)


def _classify_gallery(data: Data) -> Tensor:
    return torch.cat([_classify_images(data, images) for images in subjects.iterate_images(data)])
