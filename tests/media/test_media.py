import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps

from stt_lib.media.images import UnreadableError, load_image
from stt_lib.types import Item

pillow_heif.register_heif_opener()  # to write them

RED, BLUE = (200, 30, 30), (30, 30, 200)


def make_halves():
    """Red on the left, blue on the right, 64 by 32."""
    image = Image.new("RGB", (64, 32), RED)
    image.paste(BLUE, (32, 0, 64, 32))
    return image


def load_pixels(path, **more):
    image = load_image(Item("", path, **more))
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def assert_halves(pixels):
    assert pixels.shape == (32, 64, 3)
    np.testing.assert_allclose([pixels[16, 8], pixels[16, 56]], [RED, BLUE], atol=8)


@pytest.mark.portable
@pytest.mark.parametrize("suffix", ["jpg", "JPEG", "png", "webp", "avif", "tiff", "gif", "heic", "bmp"])
def test_each_format(tmp_path, suffix):
    make_halves().save(tmp_path / f"a.{suffix}")
    assert_halves(load_pixels(tmp_path / f"a.{suffix}"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic", "avif"])
@pytest.mark.parametrize(("orientation", "stored"), [(6, "ROTATE_90"), (8, "ROTATE_270"), (2, "FLIP_LEFT_RIGHT")])
def test_exif_rotation(tmp_path, suffix, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    make_halves().transpose(Image.Transpose[stored]).save(tmp_path / f"a.{suffix}", exif=exif.tobytes())
    assert_halves(load_pixels(tmp_path / f"a.{suffix}"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_as_pillow_reads_it(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.effect_noise((6, 4), 60).convert("RGB").save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(
        load_pixels(tmp_path / "a.png"), ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    )


def test_a_mistyped_tag_beside_the_orientation(tmp_path):
    tags = struct.pack("<HHHII", 2, 0x0112, 3, 1, 6) + struct.pack("<HHI4sI", 0x011A, 2, 3, b"72", 0)  # dpi as text
    make_halves().transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    assert_halves(load_pixels(tmp_path / "a.jpg"))


@pytest.mark.parametrize("name", ["cmyk.jpg", "cmyk.tif", "palette.png"])
def test_other_colour_modes(tmp_path, name):
    (make_halves().convert("CMYK") if "cmyk" in name else make_halves().quantize(2)).save(tmp_path / name)
    assert_halves(load_pixels(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("8.png", np.uint8(100)),
        ("16.png", np.uint16(25700)),
        ("16.tif", np.uint16(25700)),
        ("f.tif", np.float32(100 / 255)),
    ],
)
def test_greys_of_every_depth(tmp_path, name, values):
    Image.fromarray(np.full((4, 4), values)).save(tmp_path / name)
    assert (load_pixels(tmp_path / name) == 100).all()


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("LA", "a.png"), ("RGBA", "a.webp"), ("RGBA", "a.gif")])
def test_transparency_is_white(tmp_path, mode, name):
    image = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    image.paste((0, 0, 0, 255), (16, 0, 32, 32))
    image.convert(mode).save(tmp_path / name, lossless=True)
    assert load_pixels(tmp_path / name)[0, [0, 31]].tolist() == [[255] * 3, [0] * 3]


def test_a_colour_profile_is_applied_and_a_broken_one_ignored(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    make_halves().transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "a.png", icc_profile=swapped)
    make_halves().save(tmp_path / "b.png", icc_profile=b"nonsense")
    assert_halves(load_pixels(tmp_path / "a.png"))
    assert_halves(load_pixels(tmp_path / "b.png"))


def test_a_200_megapixel_photo_passes(tmp_path):
    Image.new("L", (16320, 12240), 90).save(tmp_path / "big.jpg")
    pixels = load_pixels(tmp_path / "big.jpg")
    assert pixels.shape == (1536, 2048, 3) and (pixels == 90).all()


@pytest.mark.parametrize("side", [20_000, 100_000])
def test_more_pixels_are_refused_from_the_header(tmp_path, side):
    def make_chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = make_chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + make_chunk(b"IDAT"))
    with pytest.raises(UnreadableError, match="300 megapixels"):
        load_pixels(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "heic", "gif", "tiff"])
@pytest.mark.parametrize("fraction", [0, 0.6])
def test_truncated_and_empty_files_are_named(tmp_path, suffix, fraction):
    path = tmp_path / f"cut.{suffix}"
    Image.effect_noise((128, 128), 60).convert("RGB").save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UnreadableError, match=f"cut.{suffix}"):
        load_pixels(path)


def test_the_genecis_crop_is_asymmetric_and_centred_on_black(tmp_path):
    x, y = np.meshgrid(np.arange(100), np.arange(100))
    Image.fromarray(np.dstack([x, y, 0 * x + 255]).astype(np.uint8)).save(tmp_path / "a.png")
    pixels = load_pixels(tmp_path / "a.png", box=(50, 40, 20, 10))  # left 36, top 33, 34 wide and 17 high
    assert pixels.shape == (34, 34, 3)
    assert pixels[[7, 8, 24, 25], [0, 0, 33, 33]].tolist() == [[0, 0, 0], [36, 33, 255], [69, 49, 255], [0, 0, 0]]
