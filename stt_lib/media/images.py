"""Load an image, a clip or a part of one as a viewer displays it: upright, opaque and in sRGB."""

import base64
import hashlib
import io
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

from stt_lib.errors import SttError, summarize_error
from stt_lib.media import animations, clips, decoders
from stt_lib.media.clips import read_frames
from stt_lib.media.decoders import ANIMATED, decode_image, hash_image, reserve_memory
from stt_lib.media.pages import open_pages
from stt_lib.media.parts import LONG_ASPECT_RATIO, MIN_SCENE_SECONDS, Part, Span, compute_tiles, detect_scenes
from stt_lib.media.tone_mapping import REVISION
from stt_lib.types import Item

DECODING_VERSION = 1  # part of every cache key; increase it when decoding changes the pixels of most files
MAX_DECODED_SIDE = 2048  # enough for the smallest crop at any encoder's resolution


class UnreadableError(SttError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot read {path}: {reason}. Check the path, or replace the file.")
        self.path, self.reason = path, reason

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return type(self), (self.path, self.reason)


class Inspection(NamedTuple):
    frames: list[Image.Image]
    """The main image, or nine evenly spaced frames of a clip."""
    duration: float
    """In seconds. It is 0 for anything but a clip."""
    is_multi_frame: bool
    is_truncated: bool
    """Whether the file is readable, but some of its frames or pages are lost."""

    @property
    def may_have_parts(self) -> bool:
        size = self.frames[0].size
        return self.is_multi_frame or max(size) >= LONG_ASPECT_RATIO * (min(size) - 1)  # the sides have been rounded


def inspect_file(path: Path, side: int = 128) -> Inspection:
    """Check that a file decodes, with frames of at most `side` pixels. It raises UnreadableError otherwise."""
    item = Item("", path)
    with _translate_errors(path):
        if not path.stat().st_size:
            raise ValueError("it is empty, or a placeholder for a file that is not on this disk")
        if item.is_clip:
            frames, timing = read_frames(path, 9, side), clips.get_timing(path)
            return Inspection(frames, timing.duration, True, timing.is_truncated)
    image = load_image(item, side)
    page_sizes = _measure_pages(path)
    is_truncated = image.info[animations.TRUNCATED] or None in page_sizes.values()
    return Inspection([image], 0, bool(image.info[ANIMATED] or page_sizes), is_truncated)


def load_image(item: Item, side: int = MAX_DECODED_SIDE) -> Image.Image:
    """Return `item` in RGB, with its long side at most `side`. For a clip, return the middle frame."""
    if item.is_clip or isinstance(item, Part):
        return load_frames(item, 1, side)[0]
    with _translate_errors(item.path), reserve_memory():
        image = decode_image(item.path, None if item.box else side)
        info = image.info
        if item.box is not None:
            image = _crop_object(image, item.box)
        image.thumbnail((side, side))
        image = image.copy()  # without its decoder
    image.info = {key: info.get(key) for key in (REVISION, ANIMATED, animations.TRUNCATED)}
    return image


def load_frames(item: Item, count: int, side: int) -> list[Image.Image]:
    """Return `count` frames of a clip or a scene, evenly spaced in time."""
    if isinstance(item, Part):
        [frames] = load_parts([item], [count], side)
        return frames
    with _translate_errors(item.path):
        return read_frames(item.path, count, side)


def load_parts(parts: Sequence[Part], counts: Sequence[int], side: int) -> Iterator[list[Image.Image]]:
    """Yield `counts[i]` frames of each `parts[i]`, from one pass over their common file. A tile or page is one frame.

    If `parts` are in the file's order, no frame is kept after it has been yielded.
    """
    part_locations = [_list_locations(part, count) for part, count in zip(parts, counts, strict=True)]
    use_counts = Counter(chain.from_iterable(part_locations))
    frames: dict[Any, Image.Image] = {}
    with closing(_decode_locations(parts[0], sorted(use_counts), side)) as decoded:
        for locations in part_locations:
            while not frames.keys() >= set(locations):
                with _translate_errors(parts[0].path), reserve_memory():
                    location, frame = next(decoded)
                    frame.thumbnail((side, side))
                    frames[location] = frame
            yield [frames[location] for location in locations]
            use_counts.subtract(locations)
            frames = {location: frame for location, frame in frames.items() if use_counts[location]}


def _list_locations(part: Part, count: int) -> list[Any]:
    """Return the time of each of `count` frames, or else one (page, area), where page 0 is the main image."""
    if not part.span:
        return [(part.page or 0, part.area or ())]
    start, end = part.span
    return [start + (end - start) * (index + 0.5) / count for index in range(count)]


def _decode_locations(part: Part, locations: list[Any], side: int) -> Generator[tuple[Any, Image.Image]]:
    if part.is_clip:
        yield from zip(locations, clips.iterate_frames_at(part.path, locations, side), strict=True)
    elif part.span:
        yield from zip(locations, decoders.iterate_frames_at(part.path, locations), strict=True)
    else:
        with open_pages(part.path) as pages:
            for page, page_locations in groupby(locations, itemgetter(0)):
                image = pages[page]() if page else decode_image(part.path, None)
                for _, area in page_locations:
                    x, y, width, height = area or (0, 0, *image.size)
                    yield (page, area), image.crop((x, y, x + width, y + height))


def find_parts(file: Item) -> list[Item]:
    """Return the scenes of `file` if it has several, or else `file`, its further pages, and the tiles of long ones."""
    with _translate_errors(file.path), reserve_memory():
        if file.is_clip:
            duration = clips.get_timing(file.path).duration
            spans = detect_scenes(clips.iterate_thumbnails(file.path), duration, MIN_SCENE_SECONDS)
            return [Part.of(file, span=span) for span in spans] if len(spans) > 1 else [file]
        image = decode_image(file.path, None)
        if image.info[ANIMATED] and len(spans := _detect_animation_scenes(file.path)) > 1:
            return [Part.of(file, span=span) for span in spans]
    parts = [file, *(Part.of(file, area=area) for area in compute_tiles(*image.size))]
    del image
    for page, size in _measure_pages(file.path).items():
        if size:
            parts += [Part.of(file, page=page, area=area) for area in [None, *compute_tiles(*size)]]
    return parts


def _detect_animation_scenes(path: Path) -> list[Span]:
    """A short animation may show another image in every frame, so its scenes may be as short as one frame."""
    with decoders.open_image(path) as image:
        frames = list(animations.iterate_thumbnails(image))
    duration = frames[-1][1]
    return detect_scenes(frames, duration, min(MIN_SCENE_SECONDS, duration / 32))


def _measure_pages(path: Path) -> dict[int, tuple[int, int] | None]:
    """Return the size of each further page by its number, or None for one that does not decode."""
    with _translate_errors(path), reserve_memory(), open_pages(path) as pages:
        sizes = dict.fromkeys(pages)
        for page, decode_page in pages.items():
            with suppress(Exception):
                sizes[page] = decode_page().size
        return sizes


def hash_pixels(file: Item) -> bytes:
    """Hash the pixels of `file` and of all its parts, whatever its format and metadata."""
    if file.is_clip:
        hashes = [hash_image(frame) for frame in load_frames(file, 9, MAX_DECODED_SIDE)]
    else:
        with _translate_errors(file.path), reserve_memory():
            hashes = [hash_image(decode_image(file.path, None, apply_profile=False))]
    if inspect_file(file.path).is_multi_frame and (parts := [p for p in find_parts(file) if isinstance(p, Part)]):
        hashes += [hash_image(frame) for [frame] in load_parts(parts, [1] * len(parts), MAX_DECODED_SIDE)]
    return hashlib.sha256(b"".join(hashes)).digest()


def make_frame_grid(frames: Sequence[Image.Image], columns: int) -> Image.Image:
    """Arrange `frames` in reading order, with white lines between them."""
    boxes = compute_grid_boxes(frames[0].size, columns * -(-len(frames) // columns), columns)
    grid = Image.new("RGB", boxes[-1][2:], "white")
    for frame, box in zip(frames, boxes, strict=False):
        grid.paste(frame.resize(frames[0].size), box)
    return grid


def compute_grid_boxes(size: tuple[int, int], count: int, columns: int) -> list[tuple[int, int, int, int]]:
    """Return the (left, top, right, bottom) at which `make_frame_grid` puts each of `count` frames of `size`."""
    (width, height), gap = size, max(1, max(size) // 50)
    corners = ((index % columns * (width + gap), index // columns * (height + gap)) for index in range(count))
    return [(left, top, left + width, top + height) for left, top in corners]


def make_preview(item: Item, side: int) -> Image.Image:
    """Return what a figure shows for `item`: the image, or a 2 x 2 grid of a clip's frames."""
    return make_frame_grid(load_frames(item, 4, side // 2), 2) if item.is_clip else load_image(item, side)


def encode_data_url(image: Image.Image, quality: int) -> str:
    """Encode `image` as a JPEG data URL."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def pad_to_ratio(image: Image.Image, ratio: float = 1.25) -> Image.Image:
    """Add black bars until the aspect ratio is at most `ratio`, so that CLIP's centre crop loses less.

    >>> pad_to_ratio(Image.new("RGB", (500, 100))).size
    (500, 400)
    """
    side = max(image.size) / ratio
    border = (max(0, int((side - image.width) / 2)), max(0, int((side - image.height) / 2)))
    return ImageOps.expand(image, border)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Raise UnreadableError for any exception. Decoders fail in many ways, and one bad file must not end a search."""
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableError(path, "it is empty or not an image") from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or summarize_error(error)
        raise UnreadableError(path, reason[:1].lower() + reason[1:]) from None


def _crop_object(image: Image.Image, box: tuple[float, float, float, float]) -> Image.Image:
    """GeneCIS's crop. The margin is only on the left and at the top, as in the official code."""
    x, y, width, height = box
    left, top = max(0, x - 0.7 * width), max(0, y - 0.7 * height)
    crop = image.crop((left, top, min(image.width, left + 1.7 * width), min(image.height, top + 1.7 * height)))
    side = max(*crop.size, 1)
    square = Image.new("RGB", (side, side))
    square.paste(crop, ((side - crop.width) // 2, (side - crop.height) // 2))
    return square
