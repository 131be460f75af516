"""compose on clips, whose frames replace an image's regions. docs/video.md explains both terms.

score = log sigmoid z(text, in the best third of the frames) + log sigmoid z(likeness, with motion discounted)
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from stt_lib.methods.data import Data, sample_columns
from stt_lib.methods.method import Scored
from stt_lib.methods.queries import embed_text_pairs
from stt_lib.methods.ranking import standardise_by_sample
from stt_lib.methods.words import embed_mean_noun
from stt_lib.settings import MAX_VIEW_COUNT
from stt_lib.support.tiling import compute_set_distance
from stt_lib.types import ParsedQuery

_SAMPLE_SIZE = 1024  # clips, from which the gallery's statistics are estimated
_DAMPING = 3  # a direction whose variance within clips is below this multiple of the mean is hardly discounted
_BATCH_SIZE = 4096


class _StaticSpace(NamedTuple):
    """A projection that discounts what varies within clips, such as a pose."""

    center: Tensor
    basis: Tensor

    def project(self, clips: Tensor) -> Tensor:
        return torch.cat([normalize((batch - self.center) @ self.basis, dim=-1) for batch in clips.split(_BATCH_SIZE)])


def score_clips(data: Data, parsed: Sequence[ParsedQuery], removal_weight: float, steady_weight: float) -> Scored:
    pairs = [(query.positive_text, query.negative_text) for query in parsed]
    positive, negative = embed_text_pairs(data, pairs, data.once(embed_mean_noun)).unbind(1)
    texts = (positive - removal_weight * negative)[:, None]
    best_frame_count = math.ceil(data.frames / 3)
    data = data.under(m=min(1 + data.frames, MAX_VIEW_COUNT))
    sample, sample_views, space, gallery = data.once(_fit_static_space)

    def compute_cost(cosines: Tensor) -> Tensor:
        return -cosines[0, :, 1:].topk(best_frame_count, dim=1).values.mean(1)  # view 0 is the mean of the frames

    frame_scores = -data.match(texts, compute_cost)
    edit = logsigmoid(standardise_by_sample(frame_scores, -compute_set_distance(texts, sample_views, compute_cost)))
    cosines = space.project(data.references) @ gallery.T
    likeness = steady_weight * logsigmoid(standardise_by_sample(cosines, cosines[:, sample]))
    return Scored(edit + likeness, {"edit": edit, "likeness": likeness}, texts[:, 0], parsed)


def _fit_static_space(data: Data) -> tuple[list[int], Tensor, _StaticSpace, Tensor]:
    """Return the columns of a sample of clips, their views, the space, and the whole gallery projected into it."""
    sample = sample_columns(data.gallery, _SAMPLE_SIZE)
    views = data.only(columns=sample).views
    motion = (views[:, 1:] - views[:, 1:].mean(1, keepdim=True)).flatten(0, 1)
    variances, directions = torch.linalg.eigh(motion.T @ motion)
    scale = (1 + variances.clamp_min(0) / (_DAMPING * variances.mean()).clamp_min(1e-9)).rsqrt()
    space = _StaticSpace(views[:, 0].mean(0), directions * scale)
    return sample, views, space, space.project(data.pictures)
