"""Caption search: the gallery is captioned once, and a query is matched with the captions. A reference is ignored."""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.captions.t5_tuning import check_held_out, find_t5
from stt_lib.index.requirements import Requirements
from stt_lib.methods.data import Data
from stt_lib.methods.method import MODEL_VALIDATORS, Fraction, Weight, register_method
from stt_lib.methods.ranking import standardised
from stt_lib.settings import Settings

RANK_OFFSET = 60  # the standard constant of reciprocal rank fusion
SBERT = "sentence-transformers/all-MiniLM-L6-v2"
ModelName = Annotated[str, Field(min_length=1, description="The sentence encoder")]
RidgePenalty = Annotated[float, Field(ge=1e-3, le=1000, description="The ridge penalty of the caption correction")]
Bm25Weight = Annotated[Weight, Field(description="The weight of BM25")]

MODEL_VALIDATORS["t5"] = check_held_out


def _require_t5(settings: Settings, only_clips: bool) -> Requirements:
    return Requirements(gallery_captions=True, sentence_encoders=(("t5", find_t5(settings.t5)),))


def _require_sbert(settings: Settings, only_clips: bool) -> Requirements:
    return Requirements(gallery_captions=True, sentence_encoders=(("sbert", settings.sbert),))


def _require_sbert_and_images(settings: Settings, only_clips: bool) -> Requirements:
    return Requirements(images=True, gallery_captions=True, sentence_encoders=(("sbert", settings.sbert),))


@register_method("caption-t5", _require_t5)
def score_t5(data: Data, t5: Annotated[str | None, Field(description="The tuned T5")] = None) -> Tensor:
    return _score_dense(data, "t5", find_t5(t5))


@register_method("caption-sbert", _require_sbert)
def score_sbert(data: Data, sbert: ModelName = SBERT) -> Tensor:
    return _score_dense(data, "sbert", sbert)


@register_method("caption-bm25", Requirements(gallery_captions=True), no_match_score=0)
def score_bm25(data: Data) -> Tensor:
    """An image's captions are one document. A query that shares no term with any document scores 0 everywhere."""
    index, scores = data.once(_build_bm25_index), np.zeros((len(data.queries), len(data.gallery)), np.float32)
    for row, terms in enumerate(_tokenize([query.text for query in data.queries])):
        if known_terms := [term for term in terms if term in index.vocab_dict]:
            scores[row] = index.get_scores(known_terms)
    return torch.from_numpy(scores)


@register_method("caption-hybrid", _require_sbert_and_images)
def score_hybrid(
    data: Data,
    sbert: ModelName = SBERT,
    fusion: Annotated[Literal["scores", "ranks"], Field(description="What is fused")] = "scores",
    caption_weight: Annotated[Fraction, Field(description="The weight of SBERT and BM25 together")] = 0.25,
) -> Tensor:
    """Fuse three rankings. SBERT and BM25 each have half of `caption_weight`, and the dual encoder has the rest."""
    rescale = standardised if fusion == "scores" else _compute_reciprocal_ranks
    visual = rescale(data.cosine(data.edits), data.candidates)
    semantic = rescale(_score_dense(data, "sbert", sbert), data.candidates)
    lexical = rescale(score_bm25(data), data.candidates)
    return (1 - caption_weight) * visual + caption_weight / 2 * (semantic + lexical)


@register_method("caption-plus", _require_sbert_and_images)
def score_caption_plus(
    data: Data, sbert: ModelName = SBERT, ridge: RidgePenalty = 0.15, words_weight: Bm25Weight = 0.1
) -> Tensor:
    """Match the query with corrected caption embeddings, and add BM25. See `_correct_captions`."""
    semantic = _embed_queries(data, "sbert", sbert) @ data.once(_correct_captions, sbert, ridge).T
    return standardised(semantic, data.allowed) + words_weight * standardised(score_bm25(data), data.allowed)


@register_method("hybrid-plus", _require_sbert_and_images)
def score_hybrid_plus(
    data: Data,
    sbert: ModelName = SBERT,
    ridge: RidgePenalty = 0.15,
    words_weight: Bm25Weight = 0.1,
    plus_weight: Annotated[Weight, Field(description="The weight of caption-plus; the dual encoder has 1")] = 0.3,
) -> Tensor:
    caption_scores = score_caption_plus.function(data, sbert, ridge, words_weight)
    return standardised(data.cosine(data.edits), data.allowed) + plus_weight * caption_scores


def _correct_captions(data: Data, sbert: str, ridge: float) -> Tensor:
    """The fitted values [N, c] of a ridge regression of the caption embeddings on the image embeddings.

    Similar images thereby correct the errors in each other's captions. An isolated image keeps its own captions.
    """
    captions = data.once(_embed_mean_captions, "sbert", sbert)
    x, mean_caption = data.pictures - data.pictures.mean(0), captions.mean(0)
    gram = (x.T @ x).double() + ridge * torch.eye(x.shape[1])
    weights = torch.linalg.solve(gram, (x.T @ (captions - mean_caption)).double())
    return normalize(x @ weights.float() + mean_caption, dim=-1)


def _score_dense(data: Data, role: str, model: str) -> Tensor:
    """The cosine with an image's mean caption. Queries are embedded first, so that a wrong `model` fails early."""
    return _embed_queries(data, role, model) @ data.once(_embed_mean_captions, role, model).T


def _embed_queries(data: Data, role: str, model: str) -> Tensor:
    return data.embed([query.text for query in data.queries], model=model, role=role)


def _get_captions(data: Data) -> list[list[str]]:
    return data.mllm.gallery_captions(data.gallery)


def _embed_mean_captions(data: Data, role: str, model: str) -> Tensor:
    caption_lists = data.once(_get_captions)
    embeddings = data.embed([caption for captions in caption_lists for caption in captions], model=model, role=role)
    return normalize(torch.stack([rows.mean(0) for rows in embeddings.split(list(map(len, caption_lists)))]), dim=-1)


def _build_bm25_index(data: Data) -> Any:
    import bm25s

    index = bm25s.BM25()
    index.index(_tokenize([" ".join(captions) for captions in data.once(_get_captions)]), show_progress=False)
    return index


def _tokenize(texts: list[str]) -> list[list[str]]:
    """Stem every word. The defaults of bm25s would drop "no", "not" and single digits."""
    import bm25s
    import snowballstemmer

    options = {"token_pattern": r"\w+", "stopwords": [], "stemmer": snowballstemmer.stemmer("english")}
    return bm25s.tokenize(texts, **options, return_ids=False, show_progress=False)


def _compute_reciprocal_ranks(scores: Tensor, candidates: Tensor) -> Tensor:
    """Tied scores all get the worst of their ranks."""
    ascending = scores.masked_fill(~candidates, -torch.inf).sort().values
    return 1 / (RANK_OFFSET + scores.shape[1] - torch.searchsorted(ascending, scores.contiguous()))
