"""Files that viewers open, and Pillow alone refuses or misreads."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin
from skimage import data

from stt_lib.media import decoders, images, tone_mapping
from stt_lib.media.images import UnreadableError, load_image
from stt_lib.types import Item
from tests.miniatures import write_image, write_raw_file

pillow_heif.register_heif_opener()  # to write them

CAT = np.ascontiguousarray(data.chelsea()[::2, :448:2])
GREY = np.asarray(Image.fromarray(CAT).convert("L"))


def load_pixels(path, side=2048):
    return np.asarray(load_image(Item("", path), side)).astype(int)


def assert_shows(path, expected, tolerance):
    assert np.abs(load_pixels(path) - np.atleast_3d(expected)).mean() <= tolerance


def encode_jpeg(pixels=CAT, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", **options)
    return buffer.getvalue()


JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"optimize": True, "subsampling": 0}]


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("pixels", [CAT, GREY, np.pad(GREY, (0, 40), constant_values=128)], ids=["rgb", "l", "grey"])
@pytest.mark.parametrize("end", [b"", b"\xff", bytes(4096), b"\xff\xd9" + bytes(99)], ids=len)
def test_a_jpeg_needs_no_end_marker(tmp_path, options, pixels, end):
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(pixels, **options)[:-2] + end)
    assert_shows(tmp_path / "a.jpg", Image.open(io.BytesIO(encode_jpeg(pixels, **options))), 0)


@pytest.mark.parametrize(
    ("options", "end"),
    [*product(JPEG_OPTIONS, [b"", bytes(50_000)]), ({}, b"\xff\xd9"), (JPEG_OPTIONS[2], b"\xff\xd9")],
    ids=len,
)
def test_a_jpeg_that_has_lost_part_of_its_image_is_named(tmp_path, options, end):
    whole = encode_jpeg(**options)
    for cut in [*range(700, len(whole) - 60, 401), len(whole) - 60]:
        (tmp_path / "cut.jpg").write_bytes(whole[:cut] + end)
        for side in (64, 2048):
            with pytest.raises(UnreadableError, match="cut.jpg: .*part of its image is lost"):
                load_pixels(tmp_path / "cut.jpg", side)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic"])
@pytest.mark.parametrize("damage", [b"not TIFF", b"MM\0*\xff\xff\xff\xff", b"MM\0*\0\0\0\x08\xff\xff", b"MM\0+"])
def test_a_bad_exif_block_is_ignored(tmp_path, suffix, damage):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x010F] = "A camera's maker"
    Image.fromarray(CAT).save(path, exif=exif.tobytes())
    before, header = load_pixels(path), exif.tobytes()[6 : 6 + len(damage)]
    assert header in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(header, damage))
    assert_shows(path, before, 0)


@pytest.mark.parametrize("variant", ["zTXt", "iTXt", "many", "profile"])
def test_a_png_with_large_metadata_keeps_its_orientation(tmp_path, variant):
    info, exif = PngImagePlugin.PngInfo(), Image.Exif()
    exif[0x0112] = 3
    for index in range({"many": 80, "profile": 0}.get(variant, 1)):
        add = info.add_itxt if variant == "iTXt" else info.add_text
        add(f"history{index}", "x" * (900_000 if variant == "many" else 20_000_000), zip=True)
    profile = bytes(2_000_000) if variant == "profile" else None
    Image.fromarray(CAT[::-1, ::-1]).save(tmp_path / "a.png", pnginfo=info, exif=exif, icc_profile=profile)
    assert_shows(tmp_path / "a.png", CAT, 0)


def insert_outliers(values, value):
    values = values.copy()
    values[0, :3] = value
    return values


UNIT = (GREY / 255).astype(np.float32)
DEEP = GREY.astype(np.uint16) * 257
LIGHT = np.uint16(65535 * UNIT**2.2)
TIFFS = {
    "white is zero": (65535 - DEEP, {"photometric": "miniswhite"}, GREY),
    "white is zero, big-endian": (65535 - DEEP, {"photometric": "miniswhite", "byteorder": ">"}, GREY),
    "white is zero, floats": (1 - UNIT, {"photometric": "miniswhite", "compression": "lzw"}, GREY),
    "12 bits": (DEEP >> 4, {"bitspersample": 12}, GREY),
    "floats with highlights": (insert_outliers(UNIT, 3), {}, GREY),
    "floats with gaps": (insert_outliers(UNIT, [np.nan, np.inf, -np.inf]), {}, GREY),
    "floats to 65535": (UNIT * 65535, {}, GREY),
    "floats, big-endian": (UNIT, {"byteorder": ">", "compression": "zlib"}, GREY),
    "doubles": (GREY / 255, {"predictor": True, "compression": "zlib"}, GREY),
    "colour floats": ((CAT / 255).astype(np.float32), {"photometric": "rgb", "tile": (64, 64)}, CAT),
    "colour halves": ((CAT / 255).astype(np.float16), {"photometric": "rgb"}, CAT),
    "planes": (CAT.transpose(2, 0, 1) * np.uint16(257), {"photometric": "rgb", "planarconfig": "separate"}, CAT),
    "turned": (UNIT[::-1, ::-1], {"extratags": [(274, "H", 1, 3)]}, GREY),
    "sideways": (np.rot90(GREY), {"extratags": [(274, "H", 1, 6)]}, GREY),
    "clear": (np.dstack([DEEP, 0 * DEEP]), {"photometric": "minisblack", "extrasamples": [2]}, 0 * GREY + 255),
}


@pytest.mark.parametrize("variant", TIFFS)
def test_deep_tiffs(tmp_path, variant):
    samples, options, expected = TIFFS[variant]
    tifffile.imwrite(path := tmp_path / "a.tif", samples, **options)
    assert_shows(path, expected, 0.1)
    assert load_image(Item("", path)).info[tone_mapping.REVISION] or variant in ("doubles", "turned", "clear")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UnreadableError, match="a.tif"):
        load_pixels(path)


@pytest.mark.parametrize("samples", [UNIT * 9000 - 4000, UNIT * 8, (GREY * 2.0**24).astype(np.uint32)])
def test_samples_in_no_conventional_range_are_stretched(tmp_path, samples):
    tifffile.imwrite(tmp_path / "a.tif", samples)
    decoded = load_pixels(tmp_path / "a.tif")[..., 0]
    assert (decoded.min(), decoded.max()) == (0, 255) and np.corrcoef(decoded.ravel(), GREY.ravel())[0, 1] > 0.999


@pytest.mark.portable
@pytest.mark.parametrize(
    ("encode", "expected"),
    [
        (lambda: imagecodecs.jpegxl_encode(CAT, effort=1, distance=1), CAT),
        (lambda: imagecodecs.jpegxl_encode(LIGHT, effort=1, transfer=8, usecontainer=True), GREY),
        (lambda: imagecodecs.jpegxl_encode(LIGHT >> 6, effort=1, transfer=8, bitspersample=10), GREY),
        (lambda: imagecodecs.jpegxl_encode(np.float32(LIGHT / 65535), effort=1), GREY),
        (lambda: imagecodecs.jpegxl_encode(np.dstack([CAT, 0 * GREY]), effort=1), 0 * GREY + 255),
        (lambda: imagecodecs.jpegxl_encode(np.stack([0 * CAT, CAT]), effort=1), CAT),
        (lambda: imagecodecs.jpegxl_encode_jpeg(encode_jpeg(quality=95)), CAT),
    ],
    ids=["lossy", "16 bits", "10 bits", "floats", "clear", "animation", "from a JPEG"],
)
def test_jpeg_xl(tmp_path, encode, expected):
    (path := tmp_path / "a.jxl").write_bytes(encode())
    assert_shows(path, expected, 4)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.raises(UnreadableError, match="a.jxl"):
        load_pixels(path)


@pytest.mark.parametrize("shape", [(600, 900), (2000, 2000, 3)])
def test_a_jpeg_xl_past_the_limit_is_refused(tmp_path, monkeypatch, shape):
    path = tmp_path / os.fsdecode(b"caf\xe9.jxl")
    path.write_bytes(imagecodecs.jpegxl_encode(np.zeros(shape, np.uint8), effort=1))
    monkeypatch.setattr(decoders, "MAX_PIXELS", shape[0] * shape[1])
    assert not load_pixels(path).any()
    monkeypatch.setattr(decoders, "MAX_PIXELS", 600 * 900 - 1)
    with pytest.raises(UnreadableError, match="more than .* megapixels"):
        load_pixels(path)


@pytest.mark.portable
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_raw_is_developed_upright(tmp_path, orientation, quarter_turns):
    developed = load_pixels(write_raw_file(tmp_path / "a.DNG", np.rot90(CAT, quarter_turns), None, orientation))
    assert np.corrcoef(developed.ravel(), CAT.ravel())[0, 1] > 0.95


PREVIEWS = {"black": 0 * CAT, "tiny": CAT[::10, ::10], "another frame": CAT[::-1], "half": CAT[:75]}


@pytest.mark.parametrize("variant", PREVIEWS)
def test_raw_is_read_by_its_sensor_data_whatever_its_preview(tmp_path, variant):
    developed = load_pixels(write_raw_file(tmp_path / "a.dng", CAT, Image.fromarray(PREVIEWS[variant])))
    assert developed.shape == CAT.shape and np.corrcoef(developed.ravel(), CAT.ravel())[0, 1] > 0.95


def test_raw_with_an_unsupported_compression_is_read_by_its_preview(tmp_path):
    path = write_raw_file(tmp_path / "a.dng", CAT[::-1], Image.fromarray(CAT))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].pages[0].tags["Compression"].overwrite(52546)  # JPEG XL, as in DNG 1.7
    assert_shows(path, CAT, 4)


@pytest.mark.parametrize("preview", [None, Image.fromarray(0 * CAT)], ids=["no preview", "black preview"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_truncated_raw_file_is_named(tmp_path, fraction, preview):
    path = write_raw_file(tmp_path / "a.dng", CAT, preview)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UnreadableError, match="a.dng"):
        load_pixels(path)


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16", "CMYK"])
def test_strips_join_without_a_seam(tmp_path, monkeypatch, mode):
    image = (
        Image.fromarray(DEEP)
        if mode == "I;16"
        else Image.fromarray(CAT if mode == "P" else np.dstack([CAT, GREY])).convert(mode)
    )
    image.save(tmp_path / "a.tif", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    whole = load_pixels(tmp_path / "a.tif")
    monkeypatch.setattr(tone_mapping, "_STRIP_PIXELS", 1600)
    assert_shows(tmp_path / "a.tif", whole, 0)


@pytest.mark.parametrize(("budget", "concurrency"), [(1, 1), (2 * 48 * 36, 2)])
def test_threads_share_one_budget_of_pixels(tmp_path, monkeypatch, budget, concurrency):
    """Each thread holds its image until `concurrency` threads do, and then briefly, so that an excess would show."""
    item, barrier, in_progress, concurrent_counts = (
        Item("", write_image(tmp_path / "a.png")),
        threading.Barrier(concurrency),
        [],
        [],
    )

    def decode_and_hold(path, side):
        image = decoders.decode_image(path, side)
        in_progress.append(path)
        barrier.wait(60)
        threading.Event().wait(0.02)
        concurrent_counts.append(len(in_progress))
        in_progress.pop()
        return image

    monkeypatch.setattr(decoders, "MAX_CONCURRENT_PIXELS", budget)
    monkeypatch.setattr(images, "decode_image", decode_and_hold)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(load_image, [item] * 6))
    assert max(concurrent_counts) == concurrency
