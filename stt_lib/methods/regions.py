"""Region similarities, by which `compose` and `stt-plus` re-rank a shortlist, and their shared parameters."""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.methods.method import Weight
from stt_lib.support.tiling import multiply_matrices

IMAGES_ONLY: dict[str, Any] = {"json_schema_extra": {"only": "regions"}}
"""Marks a parameter that has no effect on clips, so that the explorer hides it there."""
RemovalWeight = Annotated[float, Field(ge=0, lt=1, description="The weight of the negative text")]
RerankDepth = Annotated[int, Field(ge=2, le=10_000, description="How many images are re-ranked", **IMAGES_ONLY)]
ChangeWeight = Annotated[Weight, Field(description="How much some region must show the text", **IMAGES_ONLY)]
KeepWeight = Annotated[Weight, Field(description="How much of the reference's scene must remain", **IMAGES_ONLY)]


def match_text(text: Tensor, regions: Tensor, region_count: int) -> Tensor:
    """Return the mean of the `region_count` highest dot products of `text` [d] with `regions` [n, R, d]: [n]."""
    return _multiply_regions(regions, text[None])[..., 0].topk(region_count, dim=1).values.mean(1).cpu()


def match_reference(reference: Tensor, regions: Tensor) -> Tensor:
    """Return the mean over the `reference` regions [R, d] of the best cosine in each image: Eq. 7 at tau = 0."""
    return _multiply_regions(regions, _center_regions(reference)).amax(1).mean(1).cpu()


def compute_alignment(reference: Tensor, regions: Tensor) -> Tensor:
    """Return the mean cosine of centered regions at equal positions: [n]. Only the same scene or object nears 1."""
    # The cosine is expanded, so that no array as large as `regions` is allocated.
    centered, means = _center_regions(reference), regions.mean(1)
    dot_products = (centered[:, None] @ regions.permute(1, 2, 0))[:, 0].T - means @ centered.T
    squared_norms = 1 - 2 * (means[:, None] @ regions.mT)[:, 0] + means.square().sum(1, keepdim=True)
    return (dot_products / squared_norms.clamp_min(1e-3).sqrt()).mean(1).cpu()


def _center_regions(regions: Tensor) -> Tensor:
    return normalize(regions - regions.mean(-2, keepdim=True), dim=-1)


def _multiply_regions(regions: Tensor, embeddings: Tensor) -> Tensor:
    return multiply_matrices(regions.flatten(0, 1), embeddings.to(regions.device)).unflatten(0, regions.shape[:2])
