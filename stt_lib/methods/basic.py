"""BASIC (Psomas et al., NeurIPS 2025): centre, project, and multiply. docs/methods.md says what was adapted."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.methods.baselines import USES_REFERENCE
from stt_lib.methods.data import Data
from stt_lib.methods.method import Scored, register_method
from stt_lib.methods.words import load_words

STYLE_WEIGHT, COMPONENT_COUNT, EXPANSION_SCALE, HARRIS_WEIGHT = 0.2, 250, 0.1, 0.1


@register_method("basic", USES_REFERENCE)
def score_basic(
    data: Data,
    contexts: Annotated[int, Field(ge=0, le=200, description="How many subject words are put beside the text")] = 0,
    expansion: Annotated[int, Field(ge=0, le=1000, description="How many near images join the reference")] = 0,
) -> Scored:
    projection, gallery_mean = data.once(_compute_projection), data.typical.mean(0)
    references = (data.references - gallery_mean) @ projection
    if expansion:
        references = _expand_queries(references, (data.typical - gallery_mean) @ projection, expansion)
    texts = _contextualize_texts(data, contexts)
    image_scores, text_scores = _normalize_scores(data, references @ projection.T), _normalize_scores(data, texts)
    return Scored(
        image_scores * text_scores - HARRIS_WEIGHT * (image_scores + text_scores) ** 2, query_embeddings=texts
    )


def _embed_words(data: Data, category: str) -> Tensor:
    return data.embed(load_words(category))


def _compute_projection(data: Data) -> Tensor:
    """The directions in which subject words vary and style words do not: [d, at most COMPONENT_COUNT]."""
    mean = data.once(_embed_words, "subjects").mean(0)
    subjects, styles = (data.once(_embed_words, category) - mean for category in ("subjects", "styles"))
    subject_covariance = (1 - STYLE_WEIGHT) * subjects.T @ subjects / len(subjects)
    style_covariance = STYLE_WEIGHT * styles.T @ styles / len(styles)
    eigenvalues, eigenvectors = torch.linalg.eigh((subject_covariance - style_covariance).double())
    return eigenvectors[:, eigenvalues > 1e-6 * eigenvalues.max()][:, -COMPONENT_COUNT:].float()


def _expand_queries(references: Tensor, images: Tensor, neighbour_count: int) -> Tensor:
    """Each reference, averaged with its nearest `images` under softmax weights."""
    neighbours = (references @ images.T).topk(min(neighbour_count, len(images)))
    similarities = torch.cat([references.square().sum(1, keepdim=True), neighbours.values], 1)
    weights = (EXPANSION_SCALE * similarities).softmax(1)
    return (weights[..., None] * torch.cat([references[:, None], images[neighbours.indices]], 1)).sum(1)


def _contextualize_texts(data: Data, count: int) -> Tensor:
    """Each text's centred embedding, averaged over `count` phrases with a subject word before or after it."""
    subjects = load_words("subjects")
    words = [subjects[(2 * index + 1) * len(subjects) // (2 * count)] for index in range(count)]
    phrases = [
        [f"{query.text} {word}" if index % 2 else f"{word} {query.text}" for index, word in enumerate(words)]
        or [query.text]
        for query in data.queries
    ]
    return data.embed(phrases).mean(1) - data.once(_embed_words, "subjects").mean(0)


def _normalize_scores(data: Data, query_embeddings: Tensor) -> Tensor:
    """Cosines [Q, N], scaled so that the gallery sample's minimum is 0 and its mean is 1."""
    sample_scores = normalize(query_embeddings, dim=-1) @ data.typical.T
    minimum, mean = sample_scores.amin(1, keepdim=True), sample_scores.mean(1, keepdim=True)
    return ((data.cosine(query_embeddings) - minimum) / (mean - minimum).clamp_min(1e-6)).clamp_min(0)
