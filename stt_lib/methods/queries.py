"""Parse each query into candidate subjects, a positive text and a negative text, and embed those texts."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.methods import intents
from stt_lib.methods.parsing import requests_replacement, split_description, split_modification
from stt_lib.methods.subjects import propose_subjects
from stt_lib.methods.words import load_words
from stt_lib.types import ParsedQuery

if TYPE_CHECKING:
    from stt_lib.methods.data import Data

NEGATIVE_WEIGHT = 0.4
"""The default weight of the negative text, relative to the positive text."""
_LONG_TEXT_SENTENCES = 3  # a text of this many sentences is embedded sentence by sentence
_VISUAL_COSINE, _VISUAL_SOFTNESS = 0.5, 0.05  # of a sentence with its nearest word or example


def parse_queries(
    data: Data,
    subject: str = "",
    positive_text: str | None = None,
    negative_text: str | None = None,
    detect_intents: bool = True,
) -> list[ParsedQuery]:
    """Return one `ParsedQuery` for each query. `subject`, and each text that is not None, replace what is parsed."""
    if not all(query.reference for query in data.queries):
        return [
            override_texts({}, split_description(query.text), positive_text, negative_text) for query in data.queries
        ]
    candidates = [{subject: 1.0}] * len(data.queries) if subject else propose_subjects(data)
    query_intents = intents.classify_intents(data) if detect_intents else [""] * len(data.queries)
    parsed_queries = []
    for query, subjects, intent in zip(data.queries, candidates, query_intents, strict=True):
        text = "; ".join([intent, *intents.extract_details(query.text, intent)]) if intent else query.text
        positive, negative = split_modification(text)
        if positive and not (intent or negative) and requests_replacement(text) and _names_object(data, positive):
            negative = next(iter(subjects))
        parsed_queries.append(override_texts(subjects, (positive, negative), positive_text, negative_text))
    return parsed_queries


def override_texts(
    subjects: dict[str, float], texts: tuple[str, str], positive_text: str | None, negative_text: str | None
) -> ParsedQuery:
    """Build a `ParsedQuery` from the parsed `texts`, except where `positive_text` or `negative_text` is given."""
    positive = texts[0] if positive_text is None else positive_text.strip()
    negative = texts[1] if negative_text is None else negative_text.strip()
    return ParsedQuery(subjects, positive, negative)


def split_intent(parsed: ParsedQuery) -> tuple[str, tuple[str, str]]:
    """Return the intent with which a parsed query starts, or "", and its positive and negative text without it."""
    first_clause, _, details = parsed.positive_text.partition("; ")
    if first_clause in intents.INTENTS:
        return first_clause, (details, parsed.negative_text)
    first_phrase, _, others = parsed.negative_text.partition(" and ")
    if f"no {first_phrase}" in intents.INTENTS:
        return f"no {first_phrase}", (parsed.positive_text, others)
    return "", (parsed.positive_text, parsed.negative_text)


def embed_text_pairs(data: Data, pairs: Sequence[tuple[str, str]], center: Tensor | float = 0.0) -> Tensor:
    """Return the embeddings [Q, 2, d] of positive and negative texts, minus `center`. An empty text gives zeros."""
    texts = list(dict.fromkeys(text for pair in pairs for text in pair if text)) or [data.queries[0].text]
    embeddings = dict(zip(texts, _embed_texts(data, texts) - center, strict=True))
    embeddings[""] = torch.zeros_like(embeddings[texts[0]])
    return torch.stack([torch.stack([embeddings[text] for text in pair]) for pair in pairs])


def _embed_texts(data: Data, texts: Sequence[str]) -> Tensor:
    """As `data.embed`, but a long text is the mean of its sentences, weighted by how visual each one is."""
    embeddings = data.embed(texts)
    for row, text in enumerate(texts):
        sentences = re.split(r"(?<=[.!?])\s+", text.strip())
        if len(sentences) >= _LONG_TEXT_SENTENCES:
            sentence_embeddings = data.embed(sentences)
            banks = data.once(_embed_vocabulary), data.once(intents.embed_modifications)
            cosines = torch.cat([_compute_centered_cosines(sentence_embeddings, bank) for bank in banks], dim=1)
            weights = ((cosines.amax(1) - _VISUAL_COSINE) / _VISUAL_SOFTNESS).sigmoid()
            embeddings[row] = normalize(weights @ sentence_embeddings, dim=0)
    return embeddings


def _names_object(data: Data, text: str) -> bool:
    """Return whether the nearest listed word is an object, as in "a cat instead", and not a style such as "sketch"."""
    nearest = _compute_centered_cosines(data.embed(text), data.once(_embed_vocabulary)).argmax()
    return int(nearest) < len(load_words("subjects"))


def _embed_vocabulary(data: Data) -> Tensor:
    return data.embed_bank(load_words("subjects") + load_words("styles"))


def _compute_centered_cosines(embeddings: Tensor, bank: Tensor) -> Tensor:
    return normalize(embeddings - bank.mean(0), dim=-1) @ normalize(bank - bank.mean(0), dim=-1).T
