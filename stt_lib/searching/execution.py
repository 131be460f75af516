"""From a request and an index to hits. Python, the command line and the explorer all call `execute_request`."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from stt_lib.datasets.caption_files import CaptionKey
from stt_lib.errors import SttError
from stt_lib.index.gallery import Gallery
from stt_lib.index.index import Index
from stt_lib.inference.models import Models
from stt_lib.media.parts import Part, get_parent_file
from stt_lib.methods import feedback
from stt_lib.methods.data import Data
from stt_lib.methods.method import Method, Scored
from stt_lib.methods.ranking import check_no_nan, rescore, score_queries
from stt_lib.methods.registry import METHODS, find_method
from stt_lib.methods.reranking import Reranked
from stt_lib.searching.hits import Hit, Hits
from stt_lib.searching.request import Request
from stt_lib.searching.weak_matches import find_weak_texts
from stt_lib.settings import Settings
from stt_lib.types import Item, Query, are_all_clips

PLACEHOLDER_TEXT = "the same"  # a `Query` needs a text, even for a method that reads none
SHORTLIST_SIZE = 50  # the number of images of which a search by stt embeds every view
EMPTY_REQUEST = "The text is empty, and there is no reference. Say what to look for, or give an image."


def select_default_method(request: Request, items: Sequence[Item], models: Models) -> tuple[Method, str]:
    """The method for `request`, and the reason if that is not the usual one."""
    if not (request.texts and request.references):
        return METHODS["text+not" if request.texts else "image"], ""
    if models.features.encoder.is_joint:
        return METHODS["joint"], ""
    compose, stt = METHODS["compose"], METHODS["stt"]
    uses_regions = compose.get_requirements(models.settings, are_all_clips(items)).regions
    if uses_regions and not models.features.encoder.has_regions:
        return stt, "This encoder gives no regions, so the method is stt and not compose."
    if stt_only := sorted(models.settings.parameters.keys() & stt.setting_names - compose.setting_names):
        return stt, f"The method is stt, since compose has no {' or '.join(stt_only)}."
    return compose, ""


def execute_request(
    request: Request,
    gallery: Gallery,
    index: Index,
    method: Method,
    settings: Settings,
    top: int,
    offset: int = 0,
    edited_captions: Mapping[CaptionKey, list[str]] | None = None,
) -> Hits:
    """The best `top` files after the first `offset`. `index` is that of `gallery.items`.

    A score is the mean over every pair of a text and a reference, adjusted by `avoid` and by relevance feedback.
    """
    _check_request(request, method, settings)
    method, settings = apply_corrections(request, method, settings)
    listed_files = _find_listed_files(request, gallery, method, index.models)
    hidden_ids = [file_id for file_id, files in listed_files.items() if not files]
    excluded = [column for file_id in hidden_ids for column in gallery.columns.get(file_id, ())]
    excluded_ids = tuple(gallery.items[column].id for column in excluded)
    pairs = product(list[Item | None](request.references) or [None], request.texts or [PLACEHOLDER_TEXT])
    queries = [Query(text=text, reference=reference, exclude=excluded_ids) for reference, text in pairs]
    data = Data(queries, index, settings, edited_captions)

    hits, terms = Hits(), dict[str, Tensor]()
    scores = torch.zeros(len(gallery.items), dtype=torch.float64)
    if request.texts or request.references:
        blocks = [scored for _, scored in score_queries(_limit_views_to_shortlist(method, data), data)]
        hits.query, hits.scored = queries[0], blocks[0]
        scores = torch.cat([block.scores for block in blocks]).double().mean(0)
        terms = {name: term[0] for name, term in blocks[0].terms.items() if len(queries) == 1}
    check_no_nan(scores)

    # Feedback may bring in an image that the method found no match at all, unless it ruled that image out.
    is_listed = scores > (-math.inf if request.like else method.no_match_score)
    is_listed[excluded] = False
    data = data.only([0])
    if request.avoid:
        penalty = feedback.compute_avoid_penalty(data, scores, request.avoid, is_listed)
        scores, terms = scores - penalty, (terms or {method.name: scores}) | {"avoided": -penalty}
    if request.like or request.unlike:
        embeddings, is_liked = _embed_feedback(request, gallery, index, scores)
        new_terms = feedback.apply_feedback(data, scores[None], [embeddings], [is_liked])
        terms = {name: term[0] for name, term in new_terms.items()}
        scores = sum(terms.values(), torch.zeros(())).double()

    columns = _rank_files(gallery, scores.numpy(), is_listed.numpy())
    hits += [_make_hit(gallery, column, listed_files, scores, terms) for column in columns[offset:][:top].tolist()]
    hits.total = len(columns)
    if method.no_match_score > -math.inf and not hits.total and len(excluded) < len(gallery.items):
        hits.warnings = ["No caption has any word of the text. Try other words, or the method caption-sbert."]
    elif (unmatched := find_weak_texts(request, hits.scored, data)) is not None:
        hits.weak = bool(unmatched)
        hits.warnings = [
            f'Nothing here looks much like "{text}". These are only the nearest.' for text in unmatched[:1]
        ]
    return hits


def apply_corrections(request: Request, method: Method, settings: Settings) -> tuple[Method, Settings]:
    """Pass the request's subject, positive text and negative text to `method`."""
    corrections, accepted_names = request.corrections, method.get_accepted_names(settings)
    setting_changes = {name: value for name, value in corrections.items() if name in accepted_names}
    return method.bind(corrections), settings.but(**setting_changes) if setting_changes else settings


def _check_request(request: Request, method: Method, settings: Settings) -> None:
    if not request:
        raise SttError(EMPTY_REQUEST)
    if request.references and not request.texts and method.name != "image" and not method.source_hash:
        raise SttError(f"The method {method.name} needs a text. Give one, or leave out the method to search by image.")
    if request.subject and not (request.references and request.texts):
        raise SttError("subject says what the reference shows. Give a reference and a text with it.")
    if names := sorted(request.corrections.keys() - method.parameters.keys() - method.get_accepted_names(settings)):
        raise SttError(f"The method {method.name} takes no {names[0]}. Leave it out, or choose the method compose.")


def _find_listed_files(request: Request, gallery: Gallery, method: Method, models: Models) -> dict[str, list[Item]]:
    """For each gallery image that the request names, by id, the files of it that may still be results.

    Only a search by image alone lists any: the reference's copies.
    """
    is_composed = bool(request.avoid or (request.texts and method.name != "image"))
    listed: dict[str, list[Item]] = {}
    for reference in request.references:
        file_id, copies = gallery.find_group(reference, models.file_metadata)
        copies = [file for file in copies if os.path.realpath(file.path) != os.path.realpath(reference.path)]
        listed[file_id] = [] if is_composed else [file for file in copies if file in listed.get(file_id, copies)]
        if is_composed:
            listed |= {copy_id: [] for copy_id in gallery.find_resaved_copies(reference, models.file_metadata)}
    return listed | {gallery.find_group(item, models.file_metadata)[0]: [] for item in (*request.like, *request.unlike)}


def _limit_views_to_shortlist(method: Method, data: Data) -> Method:
    """Rank by one view, and re-rank the best by all views, so that a search need not embed every view of every image.

    This applies even if all views are cached, so that a ranking never depends on what was run before.
    """
    settings = data.settings
    if "m" in settings.model_fields_set or len(data.gallery) <= SHORTLIST_SIZE or are_all_clips(data.gallery):
        return method
    if isinstance(method, Reranked):
        return replace(method, first=_limit_views_to_shortlist(method.first, data))
    if "first_stage" in method.setting_names:  # so that its second stage runs once
        first_stage = _limit_views_to_shortlist(find_method(settings.first_stage), data)
        return replace(method, bound_arguments={"first_stage": first_stage})
    if not method.get_requirements(settings).views:
        return method

    def score_in_two_stages(data: Data) -> Scored:
        return rescore(data, method(data.under(m=1)), SHORTLIST_SIZE, lambda shortlist, *_: method(shortlist)[0])

    return Method(method.name, score_in_two_stages)


def _embed_feedback(request: Request, gallery: Gallery, index: Index, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The embeddings [L, d] of the liked and unliked images, and which of them are liked [L]."""
    judgements: dict[int | Item, bool] = {}  # by column, or by item for an image outside the gallery
    for item, is_liked in [*product(request.like, [True]), *product(request.unlike, [False])]:
        columns = gallery.columns.get(gallery.find_group(item, index.models.file_metadata)[0], [])
        # For a file with several parts, use the part that was named, or else the one that matches best.
        named_columns = [column for column in columns if isinstance(item, Part) and gallery.items[column].id == item.id]
        key = max(named_columns or columns, key=scores.__getitem__, default=item)
        if judgements.setdefault(key, is_liked) != is_liked:
            raise SttError(f"{item.path.name} is in both like and unlike. Keep it in one of them.")
    images, features = index.get_views(1).vectors[:, 0], index.models.features
    rows = [images[key].float() if isinstance(key, int) else features.embed_images([key])[0] for key in judgements]
    return torch.nn.functional.normalize(torch.stack(rows), dim=-1), torch.tensor(list(judgements.values()))


def _rank_files(gallery: Gallery, scores: np.ndarray, is_listed: np.ndarray) -> np.ndarray:
    """The best column of each file, best first. Names break ties, since the gallery's order depends on its history."""
    order = np.lexsort((gallery.owners, -scores))
    order = order[is_listed[order]]
    return order[np.sort(np.unique(gallery.owners[order], return_index=True)[1])]


def _make_hit(
    gallery: Gallery, column: int, listed_files: dict[str, list[Item]], scores: Tensor, terms: dict[str, Tensor]
) -> Hit:
    item = gallery.items[column]
    file_id = get_parent_file(item).id
    file, *copies = listed_files.get(file_id) or gallery.files[file_id]
    hit = Hit(file.path, scores[column].item())
    hit.item = replace(item, path=file.path, file=file) if isinstance(item, Part) else file
    hit.copies = tuple(copy.path for copy in copies)
    term_values = {name: term[column].item() for name, term in terms.items()}
    hit.terms = {} if any(map(math.isnan, term_values.values())) else term_values
    return hit
