"""Convert any bit depth, colour space and transparency to opaque 8-bit sRGB, in strips so that copies stay small."""

import io
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms, ImageFilter

from stt_lib.media.colour import ColourSpace, encode_srgb, make_srgb_lut

REVISION = "stt.revision"
"""Key in `Image.info`: the last revision of the decoders (1 to 3) that changed this file's pixels, if any did.

It becomes a suffix of the file's digest, so that values cached for the old pixels are not used.
"""
COLOUR_SPACE = "stt.colour_space"
"""Key in `Image.info`: the `ColourSpace`, if the file specifies one."""
_STRIP_PIXELS = 4_000_000
_WHITE, _GREY, _BLACK = "white", "#808080", "black"


def convert_to_srgb(image: Image.Image) -> Image.Image:
    profile, colour_space = image.info.get("icc_profile"), _get_nonstandard_colour_space(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _convert_deep_grey(image)
    if image.mode == "RGB" and not profile and not colour_space and not image.has_transparency_data:
        return image
    background = _select_background(image) if image.has_transparency_data else _WHITE

    def convert_strip(top: int, bottom: int) -> Image.Image:
        strip = image.crop((0, top, image.width, bottom))
        if colour_space:
            strip = strip.convert("RGBA" if strip.has_transparency_data else "RGB").filter(make_srgb_lut(colour_space))
        return _convert_to_rgb(strip, None if colour_space else profile, background)

    converted = _join_strips(image.size, convert_strip)
    converted.info[REVISION] = 2 if colour_space or background != _WHITE else image.info.get(REVISION)
    return converted


def convert_samples(
    samples: np.ndarray, bits: int | None = None, white_is_zero: bool = False, is_linear: bool = False
) -> Image.Image:
    """Make an 8-bit image from `samples` [height, width, channels] of any dtype: grey or RGB, with optional alpha.

    With `is_linear`, sRGB's transfer function is applied, since 8 bits of linear light would lose the shadows.
    """
    samples = np.atleast_3d(samples)
    colour_count = 1 if samples.shape[2] < 3 else 3
    if samples.dtype in (np.uint8, np.uint16):
        black, white = 0.0, 2.0 ** (bits or 8 * samples.itemsize) - 1
    else:
        black, white = _estimate_range(samples[..., :colour_count])

    def convert_strip(top: int, bottom: int) -> Image.Image:
        values = np.nan_to_num(samples[top:bottom].astype(np.float32), nan=black, posinf=white, neginf=black)
        levels = (values.clip(black, white) - black) * (255 / (white - black))
        if white_is_zero:
            levels[..., :colour_count] = 255 - levels[..., :colour_count]
        if is_linear:
            levels[..., :colour_count] = 255 * encode_srgb(levels[..., :colour_count] / 255)
        return Image.fromarray((levels[..., 0] if samples.shape[2] == 1 else levels).round().astype(np.uint8))

    image = _join_strips((samples.shape[1], samples.shape[0]), convert_strip)
    unrevised_white = 65535 if samples.dtype.kind != "f" else 1 if samples.max() <= 1 else 255
    image.info[REVISION] = white_is_zero or (black, white) != (0, unrevised_white)
    return image


def _estimate_range(samples: np.ndarray) -> tuple[float, float]:
    """Return black and white for floats and wide integers: a conventional range if one fits, or else that of the data.

    >>> [_estimate_range(np.linspace(low, high, 1001)[None]) for low, high in [(0, 1.2), (0, 200), (-1000, 3000)]]
    [(0, 1), (0, 255), (-996.0, 2996.0)]
    """
    subsample = samples[:: 1 + samples.shape[0] // 1024, :: 1 + samples.shape[1] // 1024].astype(np.float64)
    finite = subsample[np.isfinite(subsample)]
    low, high = np.quantile(finite, [0.001, 0.999]).tolist() if finite.size else (0, 1)
    for min_high, white in ((0, 1), (32, 255), (8192, 65535)):
        if low >= -0.1 * white and min_high <= high <= 1.5 * white:
            return 0, white
    return low, high if high > low else low + 1


def _convert_deep_grey(image: Image.Image) -> Image.Image:
    """Reduce a greyscale image of more than 8 bits, which Pillow's own conversion clips to white."""
    samples = np.asarray(image)
    grey = convert_samples(samples)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(samples != image.info["transparency"]))
        grey.info[REVISION] = 2
    return grey


def _get_nonstandard_colour_space(image: Image.Image) -> ColourSpace | None:
    """An ICC profile takes precedence, except for HDR, which it can only describe by its `cicp` tag."""
    colour_space, profile = image.info.get(COLOUR_SPACE), image.info.get("icc_profile")
    if isinstance(profile, bytes) and len(codes := profile.partition(b"cicp\0\0\0\0")[2][:2]) == 2:
        colour_space = ColourSpace(*codes)
    if colour_space and (colour_space.is_hdr or not (profile or colour_space.is_standard)):
        return colour_space
    return None


def _select_background(image: Image.Image) -> str:
    """Return white, black if the outline of the opaque area is white, or grey if it is both white and black."""
    size = min(image.width, 256), min(image.height, 256)
    thumbnail = image.resize(size, Image.Resampling.NEAREST).convert("RGBA")
    alpha = thumbnail.getchannel("A")
    if np.asarray(alpha).mean() > 250:  # no more than rounded corners
        return _WHITE
    outline = np.asarray(alpha, float) * (255 - np.asarray(alpha.filter(ImageFilter.MinFilter(3))))
    levels = np.asarray(thumbnail)[..., :3]
    if outline[levels.min(-1) >= 200].sum() <= 0.2 * outline.sum():
        return _WHITE
    return _GREY if outline[levels.max(-1) <= 55].sum() > 0.1 * outline.sum() else _BLACK


def _convert_to_rgb(image: Image.Image, profile: bytes | None, background: str) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(OSError, ImageCms.PyCMSError):  # viewers ignore an invalid profile too
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image.convert("RGB")


def _join_strips(size: tuple[int, int], make_strip: Callable[[int, int], Image.Image]) -> Image.Image:
    height, strip_height = size[1], max(1, _STRIP_PIXELS // size[0])
    first_strip = make_strip(0, min(strip_height, height))
    image = Image.new(first_strip.mode, size, None)
    image.paste(first_strip)
    for top in range(strip_height, height, strip_height):
        image.paste(make_strip(top, min(top + strip_height, height)), (0, top))
    return image
