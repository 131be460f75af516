"""The further images in one file: pages of a TIFF, images of a HEIC or AVIF, and scenes of an animated JPEG XL."""

import io
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from stt_lib.media import decoders
from stt_lib.media.animations import make_thumbnail
from stt_lib.media.parts import detect_scenes

type PageDecoders = dict[int, Callable[[], Image.Image]]
"""By page number, counted from 1, a function that returns the page upright and in sRGB."""


@contextmanager
def open_pages(path: Path) -> Iterator[PageDecoders]:
    """Yield the pages that `decode_image` does not return. Call it and the decoders inside `reserve_memory()`."""
    with path.open("rb") as file:
        header = file.read(4096)
        if path.suffix.lower() in decoders.RAW_SUFFIXES:
            yield {}
        elif header.startswith(decoders.TIFF_MAGIC):
            yield _find_tiff_pages(file)
        elif header.startswith(decoders.JPEG_XL_MAGIC):
            yield _find_jpeg_xl_scenes(decoders.read_bytes(file))
        elif header[4:8] == b"ftyp":
            yield _find_avif_images(decoders.read_bytes(file)) if decoders.is_avif(header) else _find_heic_images(file)
        else:
            yield {}


def _find_tiff_pages(file: BinaryIO) -> PageDecoders:
    pages, open_once = decoders.list_tiff_pages(file), cache(partial(decoders.open_with_pillow, file))

    def decode_page(index: int) -> Image.Image:
        if deep := decoders.decode_deep_tiff(pages[index]):
            return decoders.render_image(*deep)
        return _decode_frame(open_once(), index)

    if not pages:
        return {}
    indices = [index for index, page in enumerate(pages) if index and not (page.is_reduced or page.is_mask)]
    file.seek(pages.next_page_offset)
    if any(file.read(pages.parent.tiff.offsetsize)):  # a truncated file points to a further page, which fails to decode
        indices.append(len(pages))
    return {index + 1: partial(decode_page, index) for index in indices}


def _find_heic_images(file: BinaryIO) -> PageDecoders:
    image = decoders.open_with_pillow(file)
    indices = [index for index in range(getattr(image, "n_frames", 1)) if index != image.tell()]
    return {index + 1: partial(_decode_frame, image, index) for index in indices}


def _decode_frame(image: Image.Image, index: int) -> Image.Image:
    image.seek(index)
    frame, orientation = decoders.load_current_frame(image)
    return decoders.render_image(frame.copy(), orientation)


def _find_avif_images(data: bytes) -> PageDecoders:
    """libavif decodes only the primary item, so each other image is decoded from a copy that names it as primary."""
    metadata = data.partition(b"mdat")[0]
    if not (primary := re.search(rb"pitm\0...(..)", metadata, re.DOTALL)):
        return {}
    item_ids = re.findall(rb"infe\x02..\0(..)..(?:av01|grid)", metadata, re.DOTALL)  # those that are not hidden
    excluded = set(re.findall(rb"(?:thmb|auxl)(..)", metadata, re.DOTALL))  # thumbnails, alpha planes and depth maps
    for box in re.finditer(rb"dimg..(..)", metadata, re.DOTALL):  # tiles and gain maps
        excluded.update(struct.unpack_from("2s" * int.from_bytes(box[1]), metadata, box.end()))

    def decode_item(item_id: bytes) -> Image.Image:
        copy = io.BytesIO(data[: primary.start(1)] + item_id + data[primary.end(1) :])
        return decoders.render_image(*decoders.decode_by_magic(copy, None))

    images = enumerate((item_id for item_id in item_ids if item_id == primary[1] or item_id not in excluded), 1)
    return {page: partial(decode_item, item_id) for page, item_id in images if item_id != primary[1]}


def _find_jpeg_xl_scenes(data: bytes) -> PageDecoders:
    """The decoder reports no frame times, so a scene is identified by the number of its middle frame."""
    import imagecodecs

    if imagecodecs.jpegxl_info(data)["frames"] == 1:
        return {}
    frames = decoders.decode_jpeg_xl(data)
    thumbnails = ((index, index + 1, make_thumbnail(frame)) for index, frame in enumerate(frames))
    indices = [int(start + end) // 2 for start, end in detect_scenes(thumbnails, len(frames), min_duration=1)]
    return {index + 1: partial(decoders.render_image, frames[index]) for index in indices}
