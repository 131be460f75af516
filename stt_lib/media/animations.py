"""The frames of an animated GIF, PNG, WebP or AVIF. Each function takes the image as Pillow has opened it."""

from collections.abc import Iterable, Iterator
from itertools import count

import numpy as np
from PIL import Image

from stt_lib.media.parts import THUMBNAIL_SIDE, TimedFrame
from stt_lib.media.tone_mapping import convert_to_srgb

MAX_FRAMES = 20_000
MAX_PIXELS = 20 * 10**9  # of all frames together
TRUNCATED = "stt.truncated"
"""Key in `Image.info`: whether a later frame of the animation does not decode."""


def is_animation(image: Image.Image) -> bool:
    """Pillow also sets `is_animated` for the previews in a JPEG and the pages of a HEIC or TIFF."""
    return image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False)


def seek_frames(image: Image.Image) -> Iterator[tuple[float, float]]:
    """Seek `image` to each frame in turn, and yield that frame's start and end in seconds."""
    start = 0.0
    for index in count():
        try:
            image.seek(index)
            image.load()
        except Exception as error:  # the end of the file, or damage, at which a browser stops too
            if not index:
                raise
            image.info[TRUNCATED] = not isinstance(error, EOFError)
            return
        milliseconds = image.info.get("duration") or 0
        end = start + (milliseconds if milliseconds > 10 else 100) / 1000  # browsers show such frames for 100 ms
        yield start, end
        start = end


def iterate_thumbnails(image: Image.Image) -> Iterator[TimedFrame]:
    try:
        frame_count = getattr(image, "n_frames", 1)
    except Exception:  # the frames of a truncated GIF cannot be counted
        frame_count = 1
    if frame_count > MAX_FRAMES or frame_count * image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_FRAMES:,} frames, or {MAX_PIXELS // 10**9} gigapixels in all")
    for start, end in seek_frames(image):
        yield start, end, make_thumbnail(image)


def make_thumbnail(frame: Image.Image) -> Image.Image:
    return convert_to_srgb(frame.resize((4 * THUMBNAIL_SIDE,) * 2, Image.Resampling.NEAREST)).reduce(4)


def select_poster_frame(thumbnails: Iterable[Image.Image]) -> int:
    """Return the index of the first frame with 90% of the highest contrast. Many animations begin with a blank one."""
    contrasts = [np.std(np.asarray(thumbnail), axis=(0, 1)).mean() for thumbnail in thumbnails]
    threshold = 0.9 * max(contrasts)
    return next(index for index, contrast in enumerate(contrasts) if contrast >= threshold)
