"""Why an image matched: the terms of its score, the transport plan, and heat maps."""

import math
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

from stt_lib.index.index import Index
from stt_lib.inference.models import Models
from stt_lib.media.images import compute_grid_boxes, load_frames, load_image, make_frame_grid
from stt_lib.methods.data import Data
from stt_lib.methods.method import Method
from stt_lib.methods.stt import compute_shifted_captions
from stt_lib.methods.words import load_words
from stt_lib.transport import CAPTION_AXIS, VIEW_AXIS, compute_transport_plan
from stt_lib.types import Item, Query
from stt_lib.views import View, order_frames, render_view, sample_view

_TERM_DESCRIPTIONS = {
    "match": "matching the shifted captions",
    "edit": "showing the modification",
    "change": "a region that shows the modification",
    "keep": "keeping the reference's regions",
    "subject": "showing the reference's subject",
    "likeness": "looking like the reference",
    "twin": "being a near-duplicate of the reference that shows the modification",
}
_FRAME_SIDE = 320


@dataclass(frozen=True)
class Match:
    """STT's matching of one query with one image, or with a clip whose frames are laid out in a grid."""

    item: Item
    picture: Image.Image
    captions: list[str]
    views: list[View]
    cosines: Tensor
    """[K, M], after the transition."""
    forward: Tensor
    """[K, M], Eq. 7: each row sums to 1."""
    backward: Tensor
    """[K, M], Eq. 8: each column sums to 1."""

    @property
    def best(self) -> tuple[int, int]:
        """The indices of the closest caption and view."""
        return divmod(int(self.cosines.argmax()), len(self.views))

    def crops(self, side: int = 160) -> list[Image.Image]:
        return [render_view(self.picture, view, side) for view in self.views]


@dataclass(frozen=True)
class Explanation:
    summary: str
    terms: dict[str, float]
    """The terms of a score that is a sum."""
    match: Match | None
    heat_map: Tensor | None


def match(query: Query, item: Item, models: Models) -> Match:
    """STT's captions, views and transport plans for one query and one item."""
    return _match_views(Data([query], Index([item], models)))


def explain_match(method: Method, data: Data, item: Item) -> Explanation:
    """Why `method` gave `item` its rank in the gallery of `data`, which holds one query."""
    scored, column = method.run(data.only()), data.columns[item.id]
    scores, allowed = scored.scores[0], data.allowed[0]
    rank = 1 + int((allowed & (scores > scores[column])).sum())
    summary, terms = f"{method.name} scores it {scores[column]:.3f}, which is rank {rank:,}.", {}
    if scored.terms:
        is_shortlisted = allowed & ~torch.stack([term[0] for term in scored.terms.values()]).isnan().any(0)
        if is_shortlisted[column]:
            terms = {name: float(term[0, column]) for name, term in scored.terms.items()}
            highest, lowest = (_describe_term(select(terms, key=terms.__getitem__), terms) for select in (max, min))
            summary += f" The score is the sum of its terms. The highest is {highest}. The lowest is {lowest}."
        else:
            summary += f" It was not among the {int(is_shortlisted.sum()):,} images that were re-ranked."
    embeddings, view_match, heat_map = scored.query_embeddings, None, None
    if "transport" in method.setting_names:
        view_match = _match_views(data.only(columns=[column]))
        summary += f" Its closest caption is “{view_match.captions[view_match.best[0]]}”"
        embeddings = compute_shifted_captions(data)[0] - _compute_mean_text(data.models)
    if embeddings is not None and data.models.features.encoder.has_regions:
        heat_map = normalize_heat_map(compute_patch_map(embeddings, item, data.models))
    return Explanation(summary, terms, view_match, heat_map)


def compute_patch_map(embeddings: Tensor, item: Item, models: Models) -> Tensor:
    """Each patch's mean cosine with `embeddings` [K, d], averaged with its 3 x 3 neighbourhood's, as a square."""
    patches = normalize(models.features.embed_patches(item), dim=-1)
    cosines = (patches @ embeddings.mean(0)).view(1, math.isqrt(len(patches)), -1)
    return (cosines + avg_pool2d(cosines, 3, stride=1, padding=1, count_include_pad=False))[0] / 2


def compute_heat_maps(query: Query, item: Item, models: Models) -> tuple[Tensor, Tensor]:
    """The patch maps of the query's captions, before and after the transition."""
    data, mean_text = Data([query], Index([item], models)), _compute_mean_text(models)
    before, after = data.captions[0] - mean_text, compute_shifted_captions(data)[0] - mean_text
    return compute_patch_map(before, item, models), compute_patch_map(after, item, models)


def normalize_heat_map(cosines: Tensor) -> Tensor:
    """max(0, c - (median + maximum) / 2) for each patch's cosine c, scaled to sum to 1."""
    excess = (cosines - (cosines.median() + cosines.max()) / 2).clamp_min(0)
    return excess / excess.sum().clamp_min(torch.finfo(excess.dtype).tiny)


def _match_views(data: Data) -> Match:
    settings, [item] = data.settings, data.gallery
    m = 1 if settings.transport == "none" else settings.m
    cosines = compute_shifted_captions(data)[0] @ data.under(m=m).views[0].T
    forward, backward = (
        compute_transport_plan(cosines[:, None, :, None], settings.tau, axis)[:, 0, :, 0]
        for axis in (VIEW_AXIS, CAPTION_AXIS)
    )
    [captions] = data.mllm.captions("target", data.queries, settings.k)
    image, views = _load_views(item, m, data.models)
    return Match(item, image, captions, views, cosines, forward, backward)


def _load_views(item: Item, m: int, models: Models) -> tuple[Image.Image, list[View]]:
    if not item.is_clip:
        image, [digest] = load_image(item), models.file_metadata.get_digests([item])
        return image, [sample_view(image.size, digest, index) for index in range(m)]
    frames = load_frames(item, models.features.frames, _FRAME_SIDE)
    column_count = math.ceil(math.sqrt(len(frames)))
    grid, boxes = make_frame_grid(frames, column_count), compute_grid_boxes(frames[0].size, len(frames), column_count)
    frame_indices = islice(cycle(order_frames(len(frames))), m - 1)
    return grid, [View((0, 0, *grid.size)), *(View(boxes[index]) for index in frame_indices)]


def _describe_term(name: str, terms: dict[str, float]) -> str:
    return f"{name} ({terms[name]:.3f})" + (f", for {_TERM_DESCRIPTIONS[name]}" if name in _TERM_DESCRIPTIONS else "")


def _compute_mean_text(models: Models) -> Tensor:
    """The component that all texts share, which would highlight the same patches for any caption."""
    return models.features.embed_texts(load_words("subjects")[::8]).mean(0)
