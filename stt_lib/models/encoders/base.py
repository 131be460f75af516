"""The interface of every encoder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from stt_lib.errors import SttError
from stt_lib.media.images import pad_to_ratio
from stt_lib.models.hardware import Hardware
from stt_lib.views import GRID_SIZE, render_view, sample_view

PADDED_RATIO = 1.25  # "targetpad": black bars bring the aspect ratio within this, so that a centre crop loses less
_MAX_PADDING = 0.25  # the fraction of a patch that may be padding if the patch is to be part of a region


class TextEncoder(ABC):
    """Construction is cheap, and weights load on first use. Embeddings are not normalized."""

    hardware: Hardware

    @abstractmethod
    def get_identity(self) -> dict[str, str]:
        """Return the checkpoint and the precision, as cache keys and run records name them."""

    def get_identity_for_precision(self, precision: str) -> dict[str, str]:
        """Return the identity that the same model has in another `precision`."""
        return self.get_identity() | {"precision": precision}

    @abstractmethod
    def load_text(self) -> None: ...

    @abstractmethod
    def embed_texts(self, texts: Sequence[str]) -> Tensor: ...

    @abstractmethod
    def is_truncated(self, text: str) -> bool:
        """Return whether `text` is longer than the model's context."""


class Encoder(TextEncoder):
    """A dual encoder, which embeds images in the space of its texts. Its attributes need no weights."""

    targetpad: bool
    """Whether whole images are padded to `PADDED_RATIO`."""
    crops_center = True
    """Whether preprocessing crops an image to a square. Otherwise it stretches the image."""
    has_regions = True
    has_texts = True
    """False for an encoder of images alone, and for a joint encoder without `embed_texts`."""
    is_joint = False
    """Whether the encoder has `embed_queries`."""
    width: int | None = None
    """The embedding dimension, d."""
    clip_frames = 0
    """The number of frames that a video encoder reads together. It is 0 for an image encoder."""

    @property
    def regions_version(self) -> int:
        """Part of the cache key of regions, unless it is 0. From version 1, regions exclude the padding."""
        return int(self.targetpad)

    @abstractmethod
    def load_vision(self) -> None: ...

    @property
    @abstractmethod
    def side(self) -> int:
        """The side of the vision tower's square input, in pixels."""

    @abstractmethod
    def preprocess(self, images: Sequence[Image.Image]) -> Tensor:
        """Return the vision tower's input, [B, 3, side, side]."""

    @abstractmethod
    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Map the result of `preprocess` to embeddings [B, d]."""

    def prepare_views(self, image: Image.Image, digest: str, indices: Sequence[int]) -> Sequence[Any]:
        """Return the input of `embed_views` for each view in `indices`. Many threads may call this at once."""
        return [self.preprocess([self._render_view(image, digest, index)])[0] for index in indices]

    def embed_views(self, views: Sequence[Any]) -> Tensor:
        return self.embed_pixels(self._collate_views(views))

    def embed_clip(self, frames: Sequence[Any]) -> Tensor:
        """Map the prepared frames of one clip, in order of time, to embeddings [frames, d]."""
        return self.embed_views(frames)

    @torch.inference_mode()
    def embed_patches(self, pixels: Tensor) -> Tensor:
        """Map the result of `preprocess` to an embedding of each patch, [B, patches, d]."""
        self.require_regions()
        return self._embed_with_tokens(pixels, lambda patches: patches)[1]

    @torch.inference_mode()
    def embed_regions(self, views: Sequence[Any], image_sizes: Sequence[tuple[int, int]]) -> Tensor:
        """Embed each whole image and then its regions row by row, in one pass: [B, 1 + GRID_SIZE², d].

        `views` are the prepared views 0, and `image_sizes` the width and height of each image before padding.
        """
        self.require_regions()
        fractions = [self._get_content_fractions(*size) for size in image_sizes]
        images, regions = self._embed_with_tokens(
            self._collate_views(views), lambda patches: pool_regions(patches, fractions)
        )
        return torch.cat([images[:, None], regions], 1)

    def require_regions(self) -> None:
        if not self.has_regions:
            raise SttError(
                f"The encoder {self.get_identity()['model']} has no regions, which this method and heat maps need. "
                "Choose a method that needs none, such as stt, or a SigLIP or CLIP ViT for the encoder."
            )

    def _embed_with_tokens(self, pixels: Tensor, pool: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Return the image embeddings [B, d], and an embedding [B, T, d] of each token that `pool` returns.

        `pool` maps the patch tokens [B, patches, width] to [B, T, width]. The model's own pooling then reads each of
        these as a sequence of one token, which puts it in the space of the texts.
        """
        raise NotImplementedError

    def _get_content_fractions(self, width: int, height: int) -> tuple[float, float]:
        """Return the fractions of the input square's width and height that the image fills. The rest is padding."""
        if not self.targetpad:
            return 1, 1
        padded_width, padded_height = max(width, height / PADDED_RATIO), max(height, width / PADDED_RATIO)
        if self.crops_center:
            padded_width = padded_height = min(padded_width, padded_height)
        return min(1, width / padded_width), min(1, height / padded_height)

    def _render_view(self, image: Image.Image, digest: str, index: int) -> Image.Image:
        if index:
            return render_view(image, sample_view(image.size, digest, index), self.side)
        return pad_to_ratio(image, PADDED_RATIO) if self.targetpad else image

    def _collate_views(self, views: Sequence[Any]) -> Tensor:
        return torch.stack(list(views))

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.hardware.device, self.hardware.dtype)


def pool_regions(patches: Tensor, content_fractions: Sequence[tuple[float, float]]) -> Tensor:
    """Average `patches` [B, side², width] over a grid on each image's content, giving [B, GRID_SIZE², width]."""
    side = math.isqrt(patches.shape[1])
    matrices = [
        _build_pooling_matrix(side, _count_padded_patches(side, vertical), _count_padded_patches(side, horizontal))
        for horizontal, vertical in content_fractions
    ]
    return (torch.stack(matrices).to(patches.device) @ patches.float()).to(patches.dtype)


def _count_padded_patches(side: int, content_fraction: float) -> int:
    """Return how many of the `side` patches at each end of an axis are more than `_MAX_PADDING` padding."""
    return min(math.ceil(side * (1 - content_fraction) / 2 - _MAX_PADDING), (side - 1) // 2)


@cache
def _build_pooling_matrix(side: int, top: int, left: int) -> Tensor:
    """Return the matrix [GRID_SIZE², side²] of adaptive average pooling within the margins `top` and `left`."""
    one_hot_grids = torch.eye(side**2, dtype=torch.float32).view(-1, side, side)
    return adaptive_avg_pool2d(one_hot_grids[:, top : side - top, left : side - left], GRID_SIZE).flatten(1).T
