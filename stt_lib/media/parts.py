"""The parts by which a file is searched: scenes of a clip or animation, pages, and tiles of a long image."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

from stt_lib.types import Item

LONG_ASPECT_RATIO = 2.5  # a phone's screen and a cinema's stay below it
_MAX_TILE_COUNT = 200
_MIN_TILE_SIDE = 32  # pixels; a thinner image is a rule or a border

THUMBNAIL_SIDE = 32
MIN_SCENE_SECONDS = 0.9  # under half of 2, so that a scene of 2 seconds always contains a whole span
_MAX_SHAKE = 4  # pixels of a thumbnail by which the camera may move within a scene
_SHORT_CLIP_SECONDS = 15

type Span = tuple[float, float]
"""The start and the end, in seconds."""
type Area = tuple[int, int, int, int]
"""x, y, width and height, in pixels of the upright image."""
type TimedFrame = tuple[float, float, Image.Image]
"""A frame's start and end in seconds, and its square thumbnail of THUMBNAIL_SIDE pixels."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Part(Item):
    """A span, an area or a page (counted from 1) of `file`. It is embedded, ranked and displayed like any item."""

    file: Item
    span: Span | None = None
    area: Area | None = None
    page: int | None = None

    @classmethod
    def of(cls, file: Item, span: Any = None, area: Any = None, page: int | None = None) -> Part:
        """Create a part whose id is the file's id followed by a W3C media fragment.

        >>> Part.of(Item("a.mp4", "a.mp4"), span=(61.0, 64.5)).id, Part.of(Item("a.tif", "a.tif"), page=3).id
        ('a.mp4#t=61.0,64.5', 'a.tif#page=3')
        """
        fields = {"page": page and [page], "t": span, "xywh": area}
        fragment = "&".join(f"{name}={','.join(map(str, values))}" for name, values in fields.items() if values)
        span, area = span and tuple(span), area and tuple(area)  # JSON gives lists
        return cls(f"{file.id}#{fragment}", file.path, file=file, span=span, area=area, page=page)

    @property
    def fragment(self) -> str:
        return self.id.removeprefix(self.file.id)

    @property
    def where(self) -> str:
        """The location in words.

        >>> file = Item("a", "a")
        >>> Part.of(file, span=(61.0, 64.5)).where, Part.of(file, area=(0, 512, 256, 256), page=2).where
        ('1:01 to 1:04.5', 'page 2, 512 to 768 pixels from the top')
        """
        phrases = [f"page {self.page:,}"] if self.page else []
        if self.span:
            phrases.append(" to ".join(map(_format_time, self.span)))
        if self.area:
            x, y, width, height = self.area
            start, length, edge = (x, width, "left") if x else (y, height, "top")
            offsets = f"{start:,} to {start + length:,} pixels from the {edge}"
            phrases.append(offsets if start else f"the first {max(width, height):,} pixels")
        return ", ".join(phrases)

    def as_json(self) -> dict[str, Any]:
        """
        >>> Part.of(Item("a", "a"), span=(61.0, 64.5)).as_json()
        {'start': 61.0, 'end': 64.5}
        """
        names = ("start", "end") if self.span else ("x", "y", "width", "height")
        location: dict[str, Any] = {"page": self.page} if self.page else {}
        return location | dict(zip(names, self.span or self.area or (), strict=False))


def get_parent_file(item: Item) -> Item:
    """Return the file that `item` is a part of, or else `item` itself."""
    return item.file if isinstance(item, Part) else item


def encode_part(item: Item) -> dict[str, Any]:
    """Return the arguments of `Part.of` as JSON data. A whole file has none."""
    return {"span": item.span, "area": item.area, "page": item.page} if isinstance(item, Part) else {}


def decode_parts(file: Item, records: Iterable[dict[str, Any]]) -> list[Item]:
    """The inverse of `encode_part`."""
    return [Part.of(file, **record) if record else file for record in records]


def compute_tiles(width: int, height: int) -> list[Area]:
    """Return squares that overlap by half or more, so that an object cut by one tile's edge lies inside the next.

    >>> compute_tiles(100, 250), compute_tiles(100, 220)
    ([(0, 0, 100, 100), (0, 50, 100, 100), (0, 100, 100, 100), (0, 150, 100, 100)], [])
    """
    short, long = sorted((width, height))
    if long < LONG_ASPECT_RATIO * short or short < _MIN_TILE_SIDE:
        return []
    length = max(short, math.ceil(2 * long / (_MAX_TILE_COUNT + 1)))
    starts = np.linspace(0, long - length, math.ceil(2 * long / length) - 1).round().astype(int).tolist()
    return [(start, 0, length, short) if width > height else (0, start, short, length) for start in starts]


def detect_scenes(frames: Iterable[TimedFrame], duration: float, min_duration: float) -> list[Span]:
    """Split `duration` seconds into scenes of at least `min_duration`, wherever the view has changed.

    Each frame is compared with the first of its scene, and not with the previous one as in FFmpeg's scdet. So a slow
    pan or a dissolve ends a scene, as a cut does.
    """
    # In a short clip, motion before a static background is the clip's one action. In a long one it is an event to find.
    min_fraction = 0.35 if duration <= _SHORT_CLIP_SECONDS else 0.12
    starts, first_view = [0.0], None
    for start, end, thumbnail in frames:
        view = np.asarray(thumbnail.filter(ImageFilter.BoxBlur(1)), np.float32).transpose(2, 0, 1).copy()
        is_too_early = start < starts[-1] + min_duration
        if first_view is None or (is_too_early and end - start > min_duration):  # a held frame takes over its scene
            first_view = view
        elif not is_too_early and start < duration and _has_changed(first_view, view, min_fraction):
            starts.append(start)
            first_view = view
    return list(pairwise(round(time, 3) for time in (*starts, duration)))


def _has_changed(first_view: np.ndarray, view: np.ndarray, min_fraction: float) -> bool:
    """Whether `min_fraction` of the pixels differ between two views [3, side, side] at each shift up to _MAX_SHAKE."""
    contrast = min(pixels.std(axis=(1, 2)).mean() for pixels in (first_view, view))
    threshold = max(8, 0.4 * contrast)  # in levels; a dim scene changes by few
    min_fraction *= max(0.25, np.mean(np.maximum(first_view, view).max(0) > 8))  # black bars do not count
    if (np.abs(first_view - view) > threshold).any(0).mean() < min_fraction:
        return False
    # A subpixel shift leaves each level within the range of four neighbours. Pixels that enter at the edge are NaN.
    padded = np.pad(first_view, ((0, 0), (_MAX_SHAKE,) * 2, (_MAX_SHAKE,) * 2), constant_values=np.nan)
    neighbours = [padded[:, 1:, 1:], padded[:, 1:, :-1], padded[:, :-1, 1:], padded[:, :-1, :-1]]
    lows, highs = (sliding_window_view(bound(neighbours, 0), view.shape) for bound in (np.min, np.max))
    is_changed = (lows > view + threshold) | (highs < view - threshold)
    return is_changed.any(-3).mean((-2, -1)).min() >= min_fraction


def _format_time(seconds: float) -> str:
    """
    >>> _format_time(5), _format_time(59.96), _format_time(3723.5)
    ('0:05', '1:00', '1:02:03.5')
    """
    minutes, tenths = divmod(round(10 * seconds), 600)
    prefix = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{prefix}:{tenths / 10:04.1f}".removesuffix(".0")
