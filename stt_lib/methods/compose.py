"""compose: one method for every task, with no MLLM. docs/methods.md#compose explains each term.

score = subject + edit + change + keep + twin

The first two terms, on whole images, rank the gallery. The other three, on regions, re-rank a shortlist.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cosine_similarity, logsigmoid, normalize

from stt_lib.errors import SttError
from stt_lib.index.requirements import Requirements
from stt_lib.methods import intents
from stt_lib.methods.compose_clips import score_clips
from stt_lib.methods.data import Data
from stt_lib.methods.method import Scored, Weight, register_method
from stt_lib.methods.parsing import split_modification
from stt_lib.methods.queries import NEGATIVE_WEIGHT, embed_text_pairs, override_texts, parse_queries, split_intent
from stt_lib.methods.ranking import rescore, standardise_by_sample, standardised
from stt_lib.methods.regions import (
    IMAGES_ONLY,
    ChangeWeight,
    KeepWeight,
    RemovalWeight,
    RerankDepth,
    compute_alignment,
    match_reference,
    match_text,
)
from stt_lib.methods.subjects import NAMES, compute_presence, embed_subjects
from stt_lib.methods.words import embed_mean_noun
from stt_lib.settings import Settings
from stt_lib.types import ParsedQuery, are_all_clips

SAME_OBJECT_COSINE = 0.5  # from this centered cosine on, the negative text names the subject itself
REGION_EVIDENCE, GALLERY_EVIDENCE = 0.4, 0.6  # their weights in the log probability of a candidate subject
MAX_SUPPORT_GAP = 2  # limits the gallery's evidence, so that a rare subject does not lose to a common one
MIN_ALIGNMENT, MAX_ALIGNMENT = 0.2, 0.6  # unrelated photos stay below the first
COPY_ALIGNMENT = 0.9  # above this, an image is a copy of the reference and not a modification of it


class QueryEmbeddings(NamedTuple):
    """Centered embeddings [Q, d] of the parts of each parsed query. A missing part is zero."""

    subject: Tensor
    positive: Tensor
    negative: Tensor
    intent: Tensor
    retention: Tensor
    """[Q, 1]: 1 if the subject must stay, down to 0 if the negative text names it."""


def _get_requirements(settings: Settings, only_clips: bool) -> Requirements:
    return Requirements(images=True, reference_embedding=True, regions=not only_clips, views=only_clips)


@register_method("compose", _get_requirements)
def compose(
    data: Data,
    subject_weight: Annotated[Weight, Field(description="How much the subject must stay", **IMAGES_ONLY)] = 1.8,
    change_weight: ChangeWeight = 5,
    keep_weight: KeepWeight = 2,
    twin_weight: Annotated[Weight, Field(description="The bonus for a near-duplicate", **IMAGES_ONLY)] = 2,
    intent_weight: Annotated[Weight, Field(description="The weight of the text's intent", **IMAGES_ONLY)] = 1,
    removal_weight: RemovalWeight = NEGATIVE_WEIGHT,
    checked: RerankDepth = 200,
    steady_weight: Annotated[
        Weight, Field(description="How much a clip must look like the reference", json_schema_extra={"only": "clips"})
    ] = 1,
    subject: str = "",
    positive_text: str | None = None,
    negative_text: str | None = None,
) -> Scored:
    if are_all_clips(data.gallery):
        if subject:
            raise SttError(f"compose takes no subject for clips. Put {subject!r} in the text.")
        pairs = [split_modification(query.text) for query in data.queries]
        parsed = [override_texts({}, pair, positive_text, negative_text) for pair in pairs]
        return score_clips(data, parsed, removal_weight, steady_weight)

    data.load_regions()
    parsed = parse_queries(data, subject, positive_text, negative_text, detect_intents=intent_weight > 0)
    query = embed_parsed_queries(data, parsed, detect_intents=intent_weight > 0)
    has_intent = query.intent.any(1, keepdim=True)
    texts = query.positive - removal_weight * query.negative
    likeness = compute_z_scores(data, data.references - data.typical.mean(0))
    edit_term = compute_edit_term(data, query, likeness, removal_weight, intent_weight)
    subject_term, parsed = compute_subject_term(data, parsed, edit_term)
    subject_term *= subject_weight * query.retention
    # How much better each image matches the texts than the reference does, in standard deviations.
    gains = compute_z_scores(data, texts) - compute_z_scores(data, texts, data.references)

    def compute_terms(shortlist: Data, row: int, columns: Tensor) -> dict[str, Tensor]:
        terms = {"subject": subject_term[row, columns], "edit": edit_term[row, columns]}
        if has_intent[row]:  # an intent asks for another view or other people, so the scene does not stay
            return terms
        reference, regions = shortlist.reference_regions[0].to(data.device), shortlist.regions.to(data.device)
        twin = compute_twin_term(reference, regions, likeness[row, columns], gains[row, columns], query.retention[row])
        return terms | {
            "change": change_weight * compute_change_term(texts[row], regions),
            "keep": keep_weight * compute_keep_term(reference, regions),
            "twin": twin_weight * twin,
        }

    # Likeness stands in for the terms on regions, so that near-duplicates reach the shortlist.
    scored = rescore(data, subject_term + edit_term + ~has_intent * likeness, checked, compute_terms)
    # No region shows an intent, so the heat map of such a query shows its subject.
    heat_map_embeddings = normalize(query.subject.where(has_intent, texts), dim=-1)
    return replace(scored, query_embeddings=heat_map_embeddings, parsed_queries=parsed)


def embed_parsed_queries(data: Data, parsed: Sequence[ParsedQuery], detect_intents: bool = True) -> QueryEmbeddings:
    """Embed the parts of each parsed query. Its texts are centered on the mean modification text."""
    splits = [
        split_intent(query) if detect_intents else ("", (query.positive_text, query.negative_text)) for query in parsed
    ]
    center = data.once(intents.embed_modifications).mean(0)
    positive, negative = embed_text_pairs(data, [texts for _, texts in splits], center).unbind(1)
    directions = data.once(intents.embed_intents)
    intent = torch.stack([directions.get(name, torch.zeros_like(center)) for name, _ in splits])
    subject = torch.stack(
        [torch.tensor(list(query.subjects.values())) @ embed_subjects(data, list(query.subjects)) for query in parsed]
    )
    negative_noun = negative + center - data.once(embed_mean_noun)
    removal = (cosine_similarity(subject, negative_noun) / SAME_OBJECT_COSINE).clamp(0, 1) * negative.any(1)
    return QueryEmbeddings(subject, positive, negative, intent, 1 - removal[:, None])


def compute_edit_term(
    data: Data, query: QueryEmbeddings, likeness: Tensor, removal_weight: float, intent_weight: float
) -> Tensor:
    """edit(y) = z(positive) - removal_weight z(negative); or, with an intent, half of that + intent_weight z(intent)

    A query that only removes asks for the rest of the reference, so `likeness` replaces z(positive) there.
    """
    positive = compute_z_scores(data, query.positive)
    negative = removal_weight * compute_z_scores(data, query.negative)
    without_intent = positive.where(query.positive.any(1, keepdim=True), likeness) - negative
    with_intent = (positive - negative) / 2 + intent_weight * compute_z_scores(data, query.intent)
    return with_intent.where(query.intent.any(1, keepdim=True), without_intent)


def compute_subject_term(data: Data, parsed: Sequence[ParsedQuery], edit: Tensor) -> tuple[Tensor, list[ParsedQuery]]:
    """subject(y) = log of the sum over the candidates s of P(s) P(y shows s)

    P(s) is the parsed probability, raised where the reference's 3 best regions show s, and where the gallery's 5 best
    images show both s and the modification. The parsed queries are returned with these probabilities.
    """
    all_names = sorted({name for query in parsed for name in query.subjects})
    presence = dict(zip(all_names, compute_presence(data, embed_subjects(data, all_names)), strict=True))
    is_excluded = data.candidates & ~data.allowed
    rows, updated = [], []
    for query, regions, edit_row, excluded in zip(parsed, data.reference_regions, edit, is_excluded, strict=True):
        names, logits = list(query.subjects), torch.tensor(list(query.subjects.values())).log()
        log_presence = torch.stack([presence[name] for name in names])
        if len(names) > 1:
            region_scores = standardised((regions @ data.once(embed_subjects).T).topk(3, dim=0).values.mean(0)[None])[0]
            joint = (2 * log_presence + edit_row).masked_fill(excluded, -100)
            support = joint.topk(min(5, len(edit_row))).values.mean(1)
            support = support.clamp_min(support.max() - MAX_SUPPORT_GAP)
            logits += REGION_EVIDENCE * region_scores[list(map(NAMES.index, names))] + GALLERY_EVIDENCE * support
        rows.append((logits.log_softmax(0)[:, None] + log_presence).logsumexp(0))
        ranked = sorted(zip(names, logits.softmax(0).tolist(), strict=True), key=lambda pair: -pair[1])
        updated.append(replace(query, subjects=dict(ranked)))
    return torch.stack(rows), updated


def compute_change_term(text: Tensor, regions: Tensor) -> Tensor:
    """change(y) = log sigmoid z(mean of the 4 highest cosines of the text with the regions of y)"""
    return logsigmoid(standardised(match_text(text, regions, 4)[None])[0])


def compute_keep_term(reference: Tensor, regions: Tensor) -> Tensor:
    """keep(y) = log sigmoid (2 + 3 z(mean over the reference's regions of the best cosine with a region of y))"""
    return logsigmoid(2 + 3 * standardised(match_reference(reference, regions)[None])[0])


def compute_twin_term(reference: Tensor, regions: Tensor, likeness: Tensor, gain: Tensor, retention: Tensor) -> Tensor:
    """twin(y) = (alignment above 0.2, up to 0.6) (5 + likeness) (retention + sigmoid(gain - 1)), or 0 for a copy"""
    alignment = compute_alignment(reference, regions)
    is_modified = ((1 - alignment) / (1 - COPY_ALIGNMENT)).clamp(0, 1)
    excess = alignment.clamp(MIN_ALIGNMENT, MAX_ALIGNMENT) - MIN_ALIGNMENT
    return is_modified * excess * (5 + likeness) * (retention + (gain - 1).sigmoid())


def compute_z_scores(data: Data, embeddings: Tensor, images: Tensor | None = None) -> Tensor:
    """Return the cosines of `embeddings` with the gallery, or row by row with `images`, as z-scores of the gallery."""
    cosines = data.cosine(embeddings) if images is None else cosine_similarity(embeddings, images)[:, None]
    return standardise_by_sample(cosines, normalize(embeddings, dim=-1) @ data.typical.T)
