"""The encoder is given what a viewer shows: colours, mirroring, transparency, and the poster frame."""

import subprocess
import sys
import warnings

import av
import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw

from stt_lib.media import animations
from stt_lib.media.decoder_warnings import suppress_decoder_warnings
from stt_lib.media.images import UnreadableError, load_image
from stt_lib.media.tone_mapping import REVISION
from stt_lib.types import Item
from tests.conftest import SHARED
from tests.media.photos import CAT, COFFEE, measure_difference, write_animation, write_clip

LINEAR, SRGB, PQ, HLG = 8, 13, 16, 18
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # ITU-R BT.2087


def encode_bt2020(photo, transfer):
    """16-bit samples, by the encoding curves of BT.2100, with white at 203 cd/m²."""
    signal = photo / 255
    light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4) @ TO_BT2020.T
    if transfer == PQ:
        power = (light * 203 / 10_000) ** (2610 / 16384)
        light = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    elif transfer == HLG:
        display_light = light * 0.203
        scene = display_light * (display_light @ [0.2627, 0.678, 0.0593] + 1e-9)[..., None] ** (-1 / 6)
        high = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        light = np.where(scene <= 1 / 12, np.sqrt(3 * scene), high)
    elif transfer == SRGB:
        light = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.uint16(65535 * light.clip(0, 1))


def save_jxl(path, samples, primaries, transfer):
    path.write_bytes(imagecodecs.jpegxl_encode(samples, effort=1, primaries=primaries, transfer=transfer))


def save_in_colour_space(path, samples, transfer):
    if path.suffix == ".mov":
        write_clip(path, [samples] * 3, colours=(9, transfer))
    elif path.suffix == ".heic":
        heic = pillow_heif.from_bytes("RGB;16", samples.shape[1::-1], samples.tobytes())
        heic.save(path, quality=90, color_primaries=9, transfer_characteristics=transfer, matrix_coefficients=9)
    elif path.suffix == ".avif":
        options = {"bitspersample": 10, "primaries": 9, "transfer": transfer, "matrix": 9, "speed": 10}
        path.write_bytes(imagecodecs.avif_encode(samples >> 6, 90, **options))
    else:
        save_jxl(path, samples, 9, transfer)
    return path


@pytest.mark.portable
@pytest.mark.parametrize("suffix", ["mov", "heic", "avif", "jxl"])
@pytest.mark.parametrize("transfer", [HLG, PQ, SRGB])
def test_hdr_and_wide_gamut_convert_to_the_original_colours(tmp_path, suffix, transfer):
    decoded = load_image(
        Item("", save_in_colour_space(tmp_path / f"a.{suffix}", encode_bt2020(COFFEE, transfer), transfer))
    )
    assert measure_difference(decoded, COFFEE) < 4 and decoded.info[REVISION] == 2


def test_highlights_above_white_keep_their_order(tmp_path):
    ramp = np.broadcast_to(np.uint16(65535 * np.array([0.5, 0.56, 0.6, 0.7])).repeat(16)[:, None], (16, 64, 3))
    decoded = np.asarray(load_image(Item("", save_in_colour_space(tmp_path / "a.jxl", ramp.copy(), PQ))), int)[
        8, 8::16, 0
    ]
    assert (np.diff(decoded) > 1).all() and decoded[-1] > 250


@pytest.mark.parametrize("photo", [COFFEE, COFFEE // 8], ids=["bright", "dark"])
def test_a_jpeg_xl_in_linear_light(tmp_path, photo):
    assert measure_difference(save_in_colour_space(tmp_path / "a.jxl", encode_bt2020(photo, LINEAR), LINEAR), photo) < 1


def test_a_dark_jpeg_xl_of_16_bits_stays_dark(tmp_path):
    save_jxl(tmp_path / "a.jxl", np.uint16(CAT // 5) * 257, 1, SRGB)
    assert measure_difference(tmp_path / "a.jxl", CAT // 5) < 1


@pytest.mark.portable
@pytest.mark.parametrize("flip", [1, -1])
@pytest.mark.parametrize("rotation", [(1, 0, 0, 1), (0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0)])
def test_every_display_matrix(tmp_path, rotation, flip):
    """By ISO/IEC 14496-12, the pixel stored at (x, y) is shown at (ax + cy, bx + dy)."""
    a, b, c, d = flip * rotation[0], flip * rotation[1], *rotation[2:]
    y, x = np.indices(CAT.shape[:2])
    across, down = a * x + c * y, b * x + d * y
    expected = np.zeros((np.ptp(down) + 1, np.ptp(across) + 1, 3), np.uint8)
    expected[down - down.min(), across - across.min()] = CAT
    decoded = load_image(Item("", write_clip(tmp_path / "a.mp4", [CAT] * 2, matrix=(a, b, c, d))))
    assert measure_difference(decoded, expected) < 3 and bool(decoded.info[REVISION]) == (flip == -1)


def draw_logo(*levels):
    """Return an LA image with a disc of each level, on a transparent background of the first level."""
    drawing = Image.new("LA", (128, 64), (levels[0], 0))
    for index, tone in enumerate(levels):
        ImageDraw.Draw(drawing).circle((32 + 64 * index, 32), 20, (tone, 255))
    return drawing


def save_transparent(directory, drawing, variant):
    path, (levels, alpha) = directory / "logo.png", np.asarray(drawing).transpose(2, 0, 1)
    if variant == "palette":
        indexed = Image.fromarray(np.uint8(np.where(alpha, levels > 0, 2)))
        indexed.putpalette([0] * 3 + [255] * 6)
        indexed.save(path, transparency=2)
    elif variant == "16-bit key":
        Image.fromarray(np.uint16(np.where(alpha, levels * np.uint16(257), 65000))).save(path, transparency=65000)
    elif variant.startswith("16-bit"):
        path.write_bytes(imagecodecs.png_encode(np.asarray(drawing.convert(variant.split()[1])) * np.uint16(257)))
    elif variant in ("LA", "RGBA"):
        drawing.convert(variant).save(path)
    else:
        drawing.convert("RGBA").save(path := path.with_suffix(variant), lossless=True)
    return path


@pytest.mark.parametrize(
    "variant", ["RGBA", "LA", "palette", "16-bit LA", "16-bit RGBA", "16-bit key", ".gif", ".webp", ".tif"]
)
@pytest.mark.parametrize(("levels", "background"), [((255,), 0), ((0,), 255), ((255, 0), 128)])
def test_the_background_contrasts_with_the_opaque_area(tmp_path, variant, levels, background):
    decoded = np.asarray(load_image(Item("", save_transparent(tmp_path, draw_logo(*levels), variant))))[..., 0]
    assert [decoded[0, 0], *decoded[32, 32::64][: len(levels)]] == [background, *levels]


def test_a_cut_out_and_an_outlined_white_shape_stay_on_white(tmp_path):
    cut_out, outlined = Image.fromarray(CAT), draw_logo(255)
    cut_out.putalpha(outlined.getchannel("A").resize(cut_out.size))
    ImageDraw.Draw(outlined).circle((32, 32), 21, outline=(0, 255), width=3)
    for image in (cut_out, outlined):
        image.save(tmp_path / "a.png")
        decoded = load_image(Item("", tmp_path / "a.png"))
        assert decoded.getpixel((0, 0)) == (255, 255, 255) and not decoded.info[REVISION]


@pytest.mark.portable
@pytest.mark.parametrize("suffix", ["gif", "webp", "png", "avif"])
def test_an_animation_has_a_poster_frame_that_is_not_blank(tmp_path, suffix):
    fading_in = load_image(Item("", write_animation(tmp_path / f"a.{suffix}", [0 * CAT, CAT // 3, CAT, 0 * CAT + 255])))
    assert measure_difference(fading_in, CAT) < 3 and fading_in.info[REVISION]
    fading_out = load_image(Item("", write_animation(tmp_path / f"b.{suffix}", [CAT, CAT // 3])))
    assert measure_difference(fading_out, CAT) < 3 and not fading_out.info[REVISION]


def test_a_truncated_animation_is_decoded_up_to_the_damage(tmp_path):
    path = write_animation(tmp_path / "a.gif", [0 * CAT, CAT, COFFEE])
    path.write_bytes(path.read_bytes()[:-1000])
    assert measure_difference(path, CAT) < 3


def test_an_animation_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(animations, "MAX_FRAMES", 1)
    with pytest.raises(UnreadableError, match="more than 1 frames"):
        load_image(Item("", write_animation(tmp_path / "a.gif", [CAT, COFFEE])))


def test_pillow_settings_are_unchanged(tmp_path):
    pillow_heif.from_pillow(Image.fromarray(CAT)).save(tmp_path / "a.heic")
    program = """if True:
        import sys
        from PIL import Image, ImageFile, PngImagePlugin

        def dump_settings():
            modules = (Image, ImageFile, PngImagePlugin)
            return repr([(name, value) for m in modules for name, value in vars(m).items() if name.isupper()])

        Image.init()
        before = dump_settings()
        import stt_lib.index.gallery
        from stt_lib.media.images import load_image
        from stt_lib.types import Item
        load_image(Item("", sys.argv[1]))
        assert dump_settings() == before
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.heic"], check=True)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp"])
@pytest.mark.parametrize("limit", [1000, 4000], ids=["Pillow refuses", "Pillow warns"])
def test_the_size_limit_is_independent_of_pillows(tmp_path, monkeypatch, recwarn, suffix, limit):
    Image.fromarray(CAT).save(path := tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    assert measure_difference(path, CAT) < 2 and not recwarn


def test_only_the_decoders_warnings_are_silenced(recwarn):
    with suppress_decoder_warnings():
        warnings.warn("a decoder's", stacklevel=1)
    warnings.warn("the user's", stacklevel=1)
    assert [str(warning.message) for warning in recwarn] == ["the user's"]


@pytest.mark.shared
@pytest.mark.parametrize(
    ("case", "tolerance"), [("mirrored-clip", 6), ("hdr-clip", 11), ("wide-gamut", 14), ("dark-deep", 4)]
)
def test_the_reported_files(case, tolerance):
    [path] = set((directory := SHARED / "data" / "reports" / case).iterdir()) - {directory / "expected.png"}
    assert measure_difference(path, np.asarray(Image.open(directory / "expected.png"))) < tolerance


@pytest.mark.parametrize(
    ("size", "matrix", "is_tagged"),
    [
        ((1280, 720), 1, False),
        ((720, 1280), 1, False),
        ((720, 576), 5, False),
        ((1280, 720), 5, True),
        ((480, 320), 1, True),
    ],
)
def test_an_untagged_clip_is_bt709_in_hd_and_bt601_below(tmp_path, size, matrix, is_tagged):
    """The planes are computed here, from the luma weights of the two standards."""
    photo = np.asarray(Image.fromarray(COFFEE).resize(size))
    red, blue = {1: (0.2126, 0.0722), 5: (0.299, 0.114)}[matrix]
    luma = photo @ [red, 1 - red - blue, blue]
    chroma = [
        (photo[::2, ::2, channel] - luma[::2, ::2]) / (2 - 2 * weight) for channel, weight in ((2, blue), (0, red))
    ]
    planes = np.concatenate([16 + luma.ravel() * 219 / 255, 128 + np.ravel(chroma) * 224 / 255]).round()
    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 5, {"crf": "5", "preset": "ultrafast"}, width=size[0], height=size[1])
        stream.codec_context.colorspace = matrix if is_tagged else 2
        frame = av.VideoFrame.from_ndarray(np.uint8(planes).reshape(-1, size[0]), "yuv420p")
        container.mux([*stream.encode(frame), *stream.encode()])
    decoded = load_image(Item("", path))
    assert measure_difference(decoded, photo) < 2
    assert decoded.info[REVISION] == (3 if matrix == 1 and not is_tagged else None)
