"""The sample's photographs, small, and helpers that save them as devices do."""

import av
import numpy as np
from PIL import Image
from skimage import data

from stt_lib.media.images import load_image
from stt_lib.types import Item

SIZE = (96, 64)
CAT, COFFEE, ROCKET, ASTRONAUT = (
    np.asarray(Image.fromarray(photo()).resize(SIZE))
    for photo in (data.chelsea, data.coffee, data.rocket, data.astronaut)
)


def make_item(path):
    return Item(path.name, path)


def measure_difference(decoded, expected):
    """Return the mean difference in levels at 24 x 24. `decoded` is an image, an item or a path."""
    if not isinstance(decoded, Image.Image):
        decoded = load_image(decoded if isinstance(decoded, Item) else Item("", decoded))
    first, second = (np.asarray(image.resize((24, 24)), int) for image in (decoded, Image.fromarray(expected)))
    return np.abs(first - second).mean()


def write_clip(path, frames, rate=5, matrix=None, colours=None, options=None, times=None):
    """Write an H.264 clip. With `colours`, as (primaries, transfer), the frames are 16-bit and are stored in 10."""
    with av.open(str(path), "w") as container:
        height, width = frames[0].shape[:2]
        options = {"crf": "12", "preset": "veryfast"} | (options or {})
        stream = container.add_stream("libx264", rate, options, width=width, height=height)
        if matrix:
            a, b, c, d = (65536 * value for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        if colours:
            codec = stream.codec_context
            codec.pix_fmt = "yuv420p10le"
            codec.color_primaries, codec.color_trc, codec.colorspace = *colours, 9
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb48le" if colours else "rgb24")
            if colours:
                frame = frame.reformat(format="yuv420p10le", dst_colorspace=9, dst_color_range=1)
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_animation(path, frames, milliseconds=100):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, duration=milliseconds, quality=95, speed=10)
    return path
