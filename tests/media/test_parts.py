"""Scenes, pages and tiles: how files are split for a search, and what that costs."""

import av
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stt_lib.inference.models import Models
from stt_lib.media import clips
from stt_lib.media.images import UnreadableError, load_frames, load_image, load_parts
from stt_lib.media.parts import compute_tiles
from stt_lib.support import staleness
from stt_lib.support.staleness import hash_file
from tests import miniatures
from tests.media.photos import (
    ASTRONAUT,
    CAT,
    COFFEE,
    ROCKET,
    make_item,
    measure_difference,
    write_animation,
    write_clip,
)


def find_closest(parts, photo):
    """Return the part that is closest to `photo`, and their difference in levels."""
    return min(((part, measure_difference(part, photo)) for part in parts), key=lambda pair: pair[1])


@pytest.mark.parametrize("start", [0, 0.2, 0.8, 7.4, 18])
@pytest.mark.parametrize("rate", [5, 25])
def test_a_scene_of_two_seconds_is_found_anywhere(tmp_path, file_metadata, start, rate):
    frames = [COFFEE] * 10 * rate + [ROCKET] * 10 * rate
    frames[round(start * rate) : round((start + 2) * rate)] = [CAT] * 2 * rate
    parts = file_metadata.split_into_parts([make_item(write_clip(tmp_path / "a.mp4", frames, rate))])
    part, levels = find_closest(parts, CAT)
    assert levels < 3 and len(parts) <= 4 and start < np.mean(part.span) < start + 2


@pytest.mark.parametrize(
    ("name", "container_format", "codec"), [("a.MTS", "mpegts", "libx264"), ("a.webm", None, "libvpx")]
)
def test_scenes_are_timed_from_the_first_frame(tmp_path, file_metadata, name, container_format, codec):
    frames, options = (
        [COFFEE] * 120 + [CAT] * 20 + [ROCKET] * 60,
        {"output_ts_offset": "500"} if container_format else None,
    )
    parts = file_metadata.split_into_parts(
        [make_item(miniatures.write_clip(tmp_path / name, frames, codec=codec, form=container_format, options=options))]
    )
    assert [part.span for part in parts] == [(0, 12), (12, 14), (14, 20)] and measure_difference(parts[1], CAT) < 4


def test_a_phones_large_clip_is_split_by_its_key_frames(tmp_path, file_metadata):
    coffee, cat = (np.asarray(Image.fromarray(photo).resize((1440, 720))) for photo in (COFFEE, CAT))
    options = {"g": "5", "sc_threshold": "0", "preset": "ultrafast"}
    path = write_clip(tmp_path / "a.mp4", [coffee] * 7 + [cat] * 10 + [coffee] * 8, options=options)
    parts = file_metadata.split_into_parts([make_item(path)])
    assert [part.span for part in parts] == [(0, 2), (2, 4), (4, 5)] and measure_difference(parts[1], CAT) < 3


def test_a_slow_pan_is_split_though_it_has_no_cut(tmp_path, file_metadata):
    wall = np.hstack([COFFEE, ROCKET, CAT, ASTRONAUT])
    parts = file_metadata.split_into_parts(
        [make_item(write_clip(tmp_path / "a.mp4", [wall[:, x : x + 96] for x in range(0, 288, 2)]))]
    )
    middles = np.array([np.mean(part.span) for part in parts]) * 10  # the left edge of the view, in pixels
    assert all(np.abs(middles - edge).min() <= 24 for edge in (0, 96, 192, 286)) and len(parts) < 24


@pytest.mark.parametrize("variant", ["dim", "between bars", "a visitor"])
def test_a_faint_or_partial_change_is_a_scene(tmp_path, file_metadata, variant):
    visited = COFFEE.copy()
    visited[32:, :48] = ROCKET[::2, ::2]
    background, other, seconds = {
        "dim": (COFFEE // 4, CAT // 4, 3),
        "between bars": (*(np.pad(photo, ((0, 0), (96, 96), (0, 0))) for photo in (COFFEE, CAT)), 3),
        "a visitor": (COFFEE, visited, 10),
    }[variant]
    path = write_clip(tmp_path / "a.mp4", [background] * 5 * seconds + [other] * 10 + [background] * 5 * seconds)
    assert file_metadata.split_into_parts([make_item(path)])[1].span == (seconds, seconds + 2)


def test_ordinary_files_are_not_split_and_keep_their_digests(tmp_path, file_metadata):
    shakes = np.random.default_rng(0).integers(0, 7, (150, 2))
    write_clip(tmp_path / "shaky.mp4", [CAT[y : y + 56, x : x + 88] for x, y in shakes])
    Image.fromarray(CAT).save(tmp_path / "photo.jpg")
    Image.fromarray(CAT).resize((90, 200)).save(tmp_path / "screen.png")
    write_animation(tmp_path / "loop.gif", [CAT, np.roll(CAT, 1, 0)])
    items = [make_item(tmp_path / name) for name in ("shaky.mp4", "photo.jpg", "screen.png", "loop.gif")]
    assert file_metadata.split_into_parts(items) == items
    assert file_metadata.get_digests(items) == [hash_file(file.path) for file in items]


def test_a_damaged_packet_loses_no_other_scene(tmp_path, file_metadata):
    path = write_clip(tmp_path / "a.mp4", [COFFEE] * 200 + [CAT] * 10 + [ROCKET] * 90, options={"g": "5"})
    with av.open(str(path)) as container:
        start = [packet.pos for packet in container.demux()][100]
    content = bytearray(path.read_bytes())
    content[start : start + 40] = b"\xff" * 40
    path.write_bytes(content)
    assert find_closest(file_metadata.split_into_parts([make_item(path)]), CAT)[1] < 3


def test_a_clip_past_the_limit_is_refused_by_its_header(tmp_path, monkeypatch):
    path = miniatures.write_clip(tmp_path / "a.mkv", [CAT] * 2, times=[0, 13 * 3600], codec="libvpx", rate=1)
    monkeypatch.delattr(clips, "_get_timestamp")  # so that no packet can be read
    with pytest.raises(UnreadableError, match="longer than 12 hours"):
        load_frames(make_item(path), 1, 64)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png", "avif"])
def test_each_image_of_an_animation_is_a_part(tmp_path, file_metadata, suffix):
    photos = [COFFEE, CAT, ROCKET]
    parts = file_metadata.split_into_parts(
        [make_item(write_animation(tmp_path / f"a.{suffix}", photos, [500, 100, 400]))]
    )
    assert [part.span for part in parts] == [(0, 0.5), (0.5, 0.6), (0.6, 1)]
    assert max(map(measure_difference, parts, photos, strict=False)) < 3


@pytest.mark.parametrize("stored", ["wide", "tall", "turned"])
def test_a_long_image_is_followed_by_its_tiles(tmp_path, file_metadata, stored):
    squares = [photo[:, :64] for photo in (COFFEE, ROCKET, ASTRONAUT, CAT, COFFEE)]
    image, exif = (np.vstack if stored == "tall" else np.hstack)(squares), Image.Exif()
    if stored == "turned":
        image, exif[0x0112] = np.rot90(image), 6
    Image.fromarray(image).save(tmp_path / "a.jpg", exif=exif, quality=95)
    whole, *parts = file_metadata.split_into_parts([make_item(tmp_path / "a.jpg")])
    part, levels = find_closest(parts, squares[3])
    assert whole == part.file and levels < 2
    assert part.where == f"192 to 256 pixels from the {'top' if stored == 'tall' else 'left'}"
    assert len(set(file_metadata.get_digests([whole, *parts]))) == 10


@given(st.integers(32, 3000), st.floats(2.51, 2000))
def test_tiles_cover_an_image_with_overlap(height, ratio):
    areas = compute_tiles(width := int(height * ratio) + 1, height)
    starts, length = [x for x, *_ in areas], areas[0][2]
    assert (starts[0], starts[-1] + length) == (0, width) and len(areas) <= 200
    assert np.diff(starts).max() <= length / 2 + 1


def test_scenes_are_found_once_for_a_content(tmp_path, file_metadata, monkeypatch):
    path = write_clip(tmp_path / "a.mp4", [COFFEE] * 10 + [CAT] * 10)
    digests = file_metadata.get_digests(file_metadata.split_into_parts([make_item(path)]))
    monkeypatch.delattr("stt_lib.storage.file_metadata.find_parts")
    parts = file_metadata.split_into_parts([make_item(path.rename(tmp_path / "b.mp4"))])
    assert [part.id for part in parts] == ["b.mp4#t=0.0,2.0", "b.mp4#t=2.0,4.0"] and file_metadata.get_digests(
        parts
    ) == digests


def test_a_part_is_embedded_as_its_image_is_and_costs_few_frames(tmp_path, settings, adapter, monkeypatch):
    path = write_clip(tmp_path / "a.mp4", ([COFFEE] * 10 + [CAT] * 10) * 13 + [ROCKET] * 50)
    Image.fromarray(np.hstack([CAT, COFFEE])).save(tmp_path / "b.png")
    models, passes, hashes = Models(settings.but(frames=9)), [], []
    parts = models.file_metadata.split_into_parts([make_item(path), make_item(tmp_path / "b.png")])
    encode = adapter.embed_views
    monkeypatch.setattr(adapter, "embed_views", lambda self, rows: passes.append(len(rows)) or encode(self, rows))
    monkeypatch.setattr(staleness, "hash_file", lambda path: hashes.append(path) or hash_file(path))
    embedded = models.features.embed_images(parts)
    assert sum(passes) == 26 + 3 + 1 + 5 and hashes.count(path) == 1
    for index, part in enumerate(parts):
        load_image(part).save(tmp_path / f"still{index}.png")
    stills = [make_item(tmp_path / f"still{index}.png") for index in range(len(parts))]
    np.testing.assert_allclose(embedded, models.features.embed_images(stills), atol=5e-3)
    np.testing.assert_allclose(models.features.embed_regions(parts), models.features.embed_regions(stills), atol=5e-3)


@pytest.mark.parametrize("delay", [1, 12])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("is_key_frame", [False, True])
def test_a_held_frame_that_closely_follows_another_is_a_scene(tmp_path, file_metadata, delay, suffix, is_key_frame):
    """A screen recording: a burst of frames, a transition, one frame for ten seconds, and the first view again."""
    times = [*range(300), 300, 300 + delay, *range(600 + delay, 900)]
    frames = [COFFEE] * 300 + [ROCKET, CAT] + [COFFEE] * (300 - delay)
    options = {} if is_key_frame else {"x264-params": "scenecut=0:b-adapt=0"}
    path = write_clip(tmp_path / f"a.{suffix}", frames, 30, options=options, times=times)
    part, levels = find_closest(file_metadata.split_into_parts([make_item(path)]), CAT)
    assert levels < 3 and part.span[1] - part.span[0] > 8


def write_pages(path, photos):
    first, *rest = map(Image.fromarray, photos)
    if path.suffix == ".heic":
        heic = pillow_heif.from_pillow(first)
        for image in rest:
            heic.add_from_pillow(image)
        heic.save(path, quality=90, primary_index=1)
    elif path.suffix == ".jxl":
        path.write_bytes(imagecodecs.jpegxl_encode(np.repeat(photos, 3, axis=0), effort=1))
    elif path.suffix == ".tiff":
        with tifffile.TiffWriter(path, bigtiff=True) as tiff:
            for photo in photos:
                tiff.write(np.float32(photo / 255), photometric="rgb")
    else:
        first.save(path, save_all=True, append_images=rest, compression="tiff_lzw")
    return path


@pytest.mark.parametrize("suffix", ["tif", "tiff", "heic", "jxl"])
def test_every_page_is_a_part(tmp_path, file_metadata, suffix):
    photos = [COFFEE, CAT, ROCKET if suffix == "jxl" else np.ascontiguousarray(ROCKET[:, :64])]
    parts = file_metadata.split_into_parts([make_item(write_pages(tmp_path / f"a.{suffix}", photos))])
    assert all(find_closest(parts, photo)[1] < 3 for photo in photos) and len(parts) <= 4
    assert find_closest(parts, photos[2])[0].as_json() == {"page": 8 if suffix == "jxl" else 3}
    assert len(set(file_metadata.get_digests(parts))) == len(parts)


def test_every_image_of_an_avif_is_a_part_but_not_its_alpha_plane(tmp_path, file_metadata):
    grey = np.asarray(Image.fromarray(CAT).convert("L"))
    Image.fromarray(np.dstack([COFFEE, grey])).save(path := tmp_path / "a.avif", quality=90, speed=10)
    assert file_metadata.split_into_parts([make_item(path)]) == [make_item(path)]
    # Without the reference that makes it an alpha plane, the second item is an image in its own right.
    path.write_bytes(path.read_bytes().replace(b"auxl", b"free", 1))
    whole, second = file_metadata.split_into_parts([make_item(path)])
    assert measure_difference(whole, COFFEE) < 3 and measure_difference(second, np.dstack([grey] * 3)) < 3


def test_a_long_page_has_tiles_and_a_thumbnail_is_no_page(tmp_path, file_metadata):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
        tiff.write(COFFEE)
        tiff.write(COFFEE[::2, ::2], subfiletype=1)
        tiff.write(np.hstack([ROCKET, CAT]))
    parts = file_metadata.split_into_parts([make_item(path)])
    assert [part.id for part in parts[:3]] == ["a.tif", "a.tif#page=3", "a.tif#page=3&xywh=0,0,64,64"]
    assert measure_difference(parts[-1], CAT[:, 32:]) < 1


@pytest.mark.parametrize("suffix", ["gif", "png"])
def test_the_parts_of_a_file_are_embedded_from_one_decoding(tmp_path, settings, monkeypatch, suffix):
    path = tmp_path / f"a.{suffix}"
    if suffix == "gif":
        write_animation(path, [COFFEE, CAT] * 20, milliseconds=1000)
    else:
        Image.fromarray(np.vstack([COFFEE, CAT] * 15)).save(path)
    models, decoded, make_decoder = Models(settings), [], Image._getdecoder
    parts = models.file_metadata.split_into_parts([make_item(path)])
    monkeypatch.setattr(Image, "_getdecoder", lambda *args: decoded.append(args[1]) or make_decoder(*args))
    models.features.embed_images(parts)
    assert len(parts) == 40 and decoded.count("gif" if suffix == "gif" else "zip") == (40 if suffix == "gif" else 2)


def test_parts_load_in_any_order(tmp_path, file_metadata):
    photos = [COFFEE, CAT, ROCKET]
    parts = file_metadata.split_into_parts([make_item(write_animation(tmp_path / "a.png", photos))])
    order = [2, 0, 2, 1]
    loaded = load_parts([parts[index] for index in order], [1] * 4, 96)
    assert all(np.array_equal(frame, photos[index]) for [frame], index in zip(loaded, order, strict=True))
