"""Decode an image file. Pillow reads most, and other libraries read what it refuses or misreads."""

import hashlib
import io
import re
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import pillow_heif
from PIL import ExifTags, Image, TiffImagePlugin

from stt_lib.media import animations
from stt_lib.media.colour import LINEAR, SRGB, UNSPECIFIED, ColourSpace
from stt_lib.media.decoder_warnings import suppress_decoder_warnings
from stt_lib.media.tone_mapping import COLOUR_SPACE, REVISION, convert_samples, convert_to_srgb

ANIMATED = "stt.animated"
"""Key in `Image.info`: whether the image is the poster frame of an animation that Pillow reads."""
MAX_PIXELS = 300_000_000
MAX_CONCURRENT_PIXELS = 100_000_000  # being decoded by all threads together; a larger image is decoded alone
RAW_SUFFIXES = frozenset(
    """.3fr .arw .cr2 .cr3 .crw .dcr .dng .erf .fff .iiq .k25 .kdc .mef .mos .mrw .nef .nrw .orf .pef .raf .raw .rw2
    .rwl .sr2 .srf .srw .x3f""".split()
)
JPEG_XL_MAGIC, TIFF_MAGIC = (b"\xff\x0a", b"\0\0\0\x0cJXL "), (b"II", b"MM")
_TRANSPOSITIONS = dict(
    enumerate("FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90".split(), 2)
)
_RAW_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # the EXIF orientation for each of LibRaw's
_JPEG_END = b"\xff\xd9"
_JPEG_FILLER = b"".join(bytes(range(1, 255)) + bytes([255, restart]) for restart in range(0xD0, 0xD8))
_MAX_PROFILE_BYTES = 16_000_000

_reserved_pixels: dict[int, int] = {}  # by thread id
_memory_released = threading.Condition()
_size_limit_lock = threading.Lock()

type StoredImage = tuple[Image.Image, int]
"""An image as the file stores it, and its EXIF orientation."""


def decode_image(path: Path, side: int | None, apply_profile: bool = True) -> Image.Image:
    """Return the main image, upright and in sRGB. Call it inside `reserve_memory()`.

    With `side`, a decoder may skip the detail that a long side of that many pixels does not need.
    """
    with path.open("rb") as file:
        is_raw = path.suffix.lower() in RAW_SUFFIXES
        image, orientation = _decode_raw(file, side) if is_raw else decode_by_magic(file, side)
    if not apply_profile:
        image.info.pop("icc_profile", None)
    rendered = render_image(image, orientation)
    rendered.info |= {key: image.info.get(key) for key in (ANIMATED, animations.TRUNCATED)}
    return rendered


def iterate_frames_at(path: Path, times: Iterable[float]) -> Iterator[Image.Image]:
    """Yield an animation's frames at `times`, in ascending seconds. Advance it inside `reserve_memory()`."""
    with open_image(path) as image:
        spans, end = animations.seek_frames(image), 0.0
        for time in times:
            while end <= time:
                _, end = next(spans)
            yield render_image(image.copy(), _get_orientation(image))


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Yield an image of which only the header has been read. Call it inside `reserve_memory()`."""
    with path.open("rb") as file:
        image = open_with_pillow(file)
        _reserve_pixels(image.width * image.height)
        yield image


@contextmanager
def reserve_memory() -> Iterator[None]:
    """A block in which this thread's full-size image counts against MAX_CONCURRENT_PIXELS."""
    try:
        with suppress_decoder_warnings():
            yield
    finally:
        with _memory_released:
            _reserved_pixels.pop(threading.get_ident(), None)
            _memory_released.notify_all()


def _reserve_pixels(count: int) -> None:
    if count > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS // 10**6} megapixels")
    with _memory_released:
        _reserved_pixels.pop(threading.get_ident(), None)
        _memory_released.notify_all()
        _memory_released.wait_for(
            lambda: not _reserved_pixels or sum(_reserved_pixels.values()) + count <= MAX_CONCURRENT_PIXELS
        )
        _reserved_pixels[threading.get_ident()] = count


def render_image(image: Image.Image, orientation: int = 1) -> Image.Image:
    image = convert_to_srgb(image)
    return image.transpose(Image.Transpose[_TRANSPOSITIONS[orientation]]) if orientation in _TRANSPOSITIONS else image


def hash_image(image: Image.Image) -> bytes:
    digest = hashlib.sha256(str(image.size).encode())
    for top in range(0, image.height, 256):
        digest.update(image.crop((0, top, image.width, top + 256)).tobytes())
    return digest.digest()


def read_bytes(file: BinaryIO, count: int = -1) -> bytes:
    """Read from the start of `file`."""
    file.seek(0)
    return file.read(count)


def decode_by_magic(file: BinaryIO, side: int | None) -> StoredImage:
    header = read_bytes(file, 12)
    if header.startswith(JPEG_XL_MAGIC):
        frames = decode_jpeg_xl(read_bytes(file))
        if len(frames) == 1:
            return frames[0], 1
        poster = render_image(frames[animations.select_poster_frame(map(animations.make_thumbnail, frames))])
        poster.info = {REVISION: 3}
        return poster, 1
    if header.startswith(b"\xff\xd8"):
        return _decode_jpeg(file, side)
    if header.startswith(TIFF_MAGIC) and (pages := list_tiff_pages(file)) and (deep := decode_deep_tiff(pages[0])):
        return deep
    if header.startswith(b"\x89PNG"):
        with suppress(ValueError, SyntaxError, Image.UnidentifiedImageError):
            return _decode_with_pillow(file, side)
        stripped, profile = _strip_png_metadata(read_bytes(file))
        image, orientation = _decode_with_pillow(stripped, side)
        image.info["icc_profile"] = profile
        return image, orientation
    if header[4:] == b"ftypavif":
        with suppress(ValueError, RuntimeError, Image.UnidentifiedImageError):  # as when its EXIF block is invalid
            return _decode_with_pillow(file, side)
        file = io.BytesIO(read_bytes(file).replace(b"\0\0Exif", b"\0\0skip", 1))  # the type of that item
    return _decode_with_pillow(file, side)


def open_with_pillow(file: BinaryIO) -> Image.Image:
    """As `Image.open`, with HEIC and with MAX_PIXELS in place of Pillow's size limit."""
    header = read_bytes(file, 4096)
    if pillow_heif.is_supported(header) and not is_avif(header):
        file.seek(0)
        with suppress(SyntaxError):
            return pillow_heif.HeifImageFile(file)
    try:
        image: Image.Image = Image.open(file)
    except Image.DecompressionBombError:  # as for a phone's photo of 200 megapixels
        image = _open_large_image(file)
    if image.format == "AVIF" and (box := re.search(rb"colrnclx\0(.)\0(.)", header, re.DOTALL)):
        image.info[COLOUR_SPACE] = ColourSpace(ord(box[1]), ord(box[2]))  # Pillow does not expose it
    return image


def _open_large_image(file: BinaryIO) -> Image.Image:
    """Pillow's size limit is a global, so it is raised to ours only while this one header is read."""
    with _size_limit_lock:
        user_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2  # Pillow refuses twice the limit
        try:
            return Image.open(file)
        except Image.DecompressionBombError:
            raise ValueError(f"it has more than {MAX_PIXELS // 10**6} megapixels") from None
        finally:
            Image.MAX_IMAGE_PIXELS = user_limit


def is_avif(header: bytes) -> bool:
    """Whether the brands of an ISO media file include avif or avis."""
    return b"avi" in header[8 : int.from_bytes(header[:4])]


def _decode_with_pillow(file: BinaryIO, side: int | None) -> StoredImage:
    image = open_with_pillow(file)
    if not animations.is_animation(image):
        return load_current_frame(image, side)
    _reserve_pixels(image.width * image.height)
    index = animations.select_poster_frame(thumbnail for *_, thumbnail in animations.iterate_thumbnails(image))
    info = {ANIMATED: True, animations.TRUNCATED: image.info[animations.TRUNCATED], REVISION: 2 if index else None}
    image = open_with_pillow(file)
    image.seek(index)
    image.load()
    image.info.update(info.items())
    return image, _get_orientation(image)


def load_current_frame(image: Image.Image, side: int | None = None) -> StoredImage:
    pixel_count = image.width * image.height
    if side and pixel_count <= MAX_PIXELS:
        scale = side / max(image.size)
        image.draft(None, (max(1, int(image.width * scale)), max(1, int(image.height * scale))))
        pixel_count = pixel_count if image.info.get("progressive") else image.width * image.height
    _reserve_pixels(pixel_count)
    if nclx := image.info.get("nclx_profile"):
        image.info[COLOUR_SPACE] = ColourSpace(nclx["color_primaries"], nclx["transfer_characteristics"])
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode in ("L", "P", "RGBA", "CMYK"):
        image.info[REVISION] = _had_sides_swapped(image.tag_v2.get(259, 1), len(image.tile), image.tag_v2.get(274))
    image.load()  # Pillow applies a TIFF's orientation here
    return image, _get_orientation(image)


def _get_orientation(image: Image.Image) -> int:
    try:  # ImageOps.exif_transpose also rewrites the other tags, and fails on the malformed ones that cameras write
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers ignore an EXIF block that they cannot parse
        return 1


def _decode_jpeg(file: BinaryIO, side: int | None) -> StoredImage:
    """A JPEG needs no end marker. It is complete if its pixels do not depend on what follows its last byte."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - 64))
    ends_in_zeros = not any(file.read())  # as after a failed copy
    with suppress(OSError):
        stored = _decode_with_pillow(file, side)
        # If the data ends early, at an end marker, the decoder fills the rest with this grey.
        if not ends_in_zeros and stored[0].getpixel((-1, -1)) not in (128, (128, 128, 128)):
            return stored
        del stored
    body = read_bytes(file).rstrip(b"\0" if ends_in_zeros else b"").removesuffix(_JPEG_END)
    with suppress(OSError):
        variants = (io.BytesIO(body + filler + _JPEG_END) for filler in (b"", _JPEG_FILLER))
        if len({hash_image(_decode_with_pillow(variant, None)[0]) for variant in variants}) == 1:
            return _decode_with_pillow(io.BytesIO(body + _JPEG_END), side)
    raise ValueError("it is truncated or damaged, and part of its image is lost")


def _strip_png_metadata(data: bytes) -> tuple[BinaryIO, bytes | None]:
    """Return the chunks that affect the image, and the ICC profile. The other chunks may be huge or damaged."""
    stripped, offset, profile = io.BytesIO(), 8, None
    stripped.write(data[:offset])
    while chunk := data[offset : offset + 12 + int.from_bytes(data[offset : offset + 4])]:
        chunk_type, is_intact = chunk[4:8], zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if not chunk_type[:1].islower() or (is_intact and chunk_type in (b"tRNS", b"eXIf", b"acTL", b"fcTL", b"fdAT")):
            stripped.write(chunk)
        elif is_intact and chunk_type == b"iCCP":
            with suppress(zlib.error):
                profile = zlib.decompressobj().decompress(chunk[8:-4].partition(b"\0\0")[2], _MAX_PROFILE_BYTES)
        offset += len(chunk)
    return stripped, profile


def list_tiff_pages(file: BinaryIO) -> Any:
    """Return tifffile's lazy sequence of pages, or () if it cannot parse the file. Pillow may still be able to."""
    import tifffile

    try:
        return tifffile.TiffFile(file, offset=0).pages
    except Exception:
        return ()


def decode_deep_tiff(page: Any) -> StoredImage | None:
    """Decode what Pillow refuses or misreads: floats, deep greyscale and deep planar colour. Otherwise return None."""
    is_grey, is_rgb = page.photometric in (0, 1), page.photometric == 2
    is_deep = page.dtype is not None and page.dtype not in ("bool", "uint8")
    if not is_deep or not (is_grey or is_rgb) or (is_rgb and page.dtype == "uint16" and page.planarconfig == 1):
        return None
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > page.parent.filehandle.size:
        raise ValueError("it is truncated, and part of its image is lost")  # tifffile would fill in zeros
    _reserve_pixels(page.size // page.samplesperpixel)
    samples = page.asarray(squeeze=False, maxworkers=1)  # [planes, depth, height, width, samples]
    samples = samples[0, 0] if len(samples) == 1 else samples[:, 0, :, :, 0].transpose(1, 2, 0)
    channel_count = (1 if is_grey else 3) + (page.extrasamples[:1] in ((1,), (2,)))
    image = convert_samples(samples[..., :channel_count], page.bitspersample, white_is_zero=page.photometric == 0)
    orientation = page.tags.valueof("Orientation", 1)
    if samples.dtype == "uint16":
        was_misread = _had_sides_swapped(page.compression, len(page.dataoffsets), orientation)
    else:  # Pillow swapped the bytes twice
        was_misread = page.parent.byteorder == ">" and page.compression != 1
    image.info[REVISION] |= was_misread or is_rgb
    image.info["icc_profile"] = page.iccprofile
    return image, orientation


def _had_sides_swapped(compression: int, strip_count: int, orientation: int | None) -> bool:
    """Before revision 1 Pillow was given a path, from which it memory-maps such a TIFF with its sides swapped."""
    return compression == 1 and strip_count == 1 and orientation in (5, 6, 7, 8)


def decode_jpeg_xl(data: bytes) -> list[Image.Image]:
    """Return every frame, upright."""
    import imagecodecs

    try:
        info = imagecodecs.jpegxl_info(data)
        height, width = info["shape"][info["frames"] > 1 :][:2]
        _reserve_pixels(info["frames"] * height * width)
        stack = imagecodecs.jpegxl_decode(data, numthreads=0).reshape(info["frames"], height, width, -1)
    except RuntimeError:
        raise ValueError("it is truncated or damaged") from None
    channel_count = stack.shape[3] - len(info["extrachannels"])
    channel_count += info["extrachannels"][:1] == (imagecodecs.JPEGXL.CHANNEL.ALPHA,)
    colour_space = ColourSpace(info["primaries"] or 1, info["transfer"] or UNSPECIFIED)
    has_primaries = colour_space.primaries != UNSPECIFIED
    is_linear = colour_space.transfer == LINEAR and has_primaries
    frame_info: dict[str, Any] = {"icc_profile": info["iccprofile"], REVISION: 2}
    if is_linear:
        frame_info = {COLOUR_SPACE: colour_space._replace(transfer=SRGB), REVISION: 2}
    elif colour_space.is_hdr or (colour_space.transfer == SRGB and has_primaries):
        frame_info = {COLOUR_SPACE: colour_space, REVISION: 1 if stack.dtype == "uint8" else 2}
    stack = stack.clip(0, 1) if stack.dtype.kind == "f" else stack
    frames = [
        convert_samples(frame[..., :channel_count], info["bitspersample"], is_linear=is_linear) for frame in stack
    ]
    for frame in frames:
        frame.info.update(frame_info)
    return frames


def _decode_raw(file: BinaryIO, side: int | None) -> StoredImage:
    """Develop the sensor data. The embedded preview may show something else, so it is only a last resort."""
    import rawpy

    try:
        raw = rawpy.imread(file)
    except rawpy.LibRawError:
        if read_bytes(file, 2) in TIFF_MAGIC:  # Pillow would return the thumbnail
            raise ValueError("it is truncated, or its RAW format is not supported") from None
        return decode_by_magic(file, side)
    with raw:
        _reserve_pixels(raw.sizes.raw_width * raw.sizes.raw_height)
        half_size = raw.sizes.width >= min(4096, 2 * (side or 4096))
        try:
            image = Image.fromarray(
                raw.postprocess(use_camera_wb=True, half_size=half_size, gamma=(2.4, 12.92)).squeeze()
            )
        except rawpy.LibRawFileUnsupportedError, rawpy.NotSupportedError:  # such as a compression that LibRaw lacks
            return _decode_raw_preview(file, side)
        except rawpy.LibRawError:
            raise ValueError("its sensor data is truncated or damaged") from None
    image.info[REVISION] = 3
    return image, 1


def _decode_raw_preview(file: BinaryIO, side: int | None) -> StoredImage:
    import rawpy

    with rawpy.imread(io.BytesIO(read_bytes(file))) as raw:  # a LibRaw object is unusable after a fatal error
        preview, flip = raw.extract_thumb().data, raw.sizes.flip
    image, orientation = (
        _decode_jpeg(io.BytesIO(preview), side) if isinstance(preview, bytes) else (Image.fromarray(preview), 1)
    )
    image.info[REVISION] = 1
    return image, orientation if orientation in _TRANSPOSITIONS else _RAW_ORIENTATIONS[flip]
