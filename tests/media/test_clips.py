import os

import av
import numpy as np
import pytest

from stt_lib.inference.models import Models
from stt_lib.media.images import UnreadableError, load_frames
from stt_lib.types import Item
from tests.miniatures import write_clip


def make_numbered_frames(count):
    """Return frames whose black and white stripes encode their index."""
    bits = (np.arange(count)[:, None] >> np.arange(10)) & 1
    return np.ascontiguousarray(
        np.broadcast_to((255 * bits).astype(np.uint8).repeat(16, 1)[:, None, :, None], (count, 16, 160, 3))
    )


def read_frame_numbers(path, count):
    stripes = (np.asarray(frame)[8, 8::16, 0] > 127 for frame in load_frames(Item("", path), count, 160))
    return [int(bits @ 2 ** np.arange(10)) for bits in stripes]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.MOV", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4")]
)
@pytest.mark.parametrize(
    ("length", "expected"), [(20, [2, 7, 12, 17]), (604, [75, 226, 377, 528]), (2, [0, 0, 1, 1]), (1, [0] * 4)]
)
def test_frames_are_evenly_spaced_in_long_and_short_clips(tmp_path, name, codec, length, expected):
    assert read_frame_numbers(write_clip(tmp_path / name, make_numbered_frames(length), codec=codec), 4) == expected


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mpeg4"), ("a.webm", "libvpx")])
def test_a_variable_frame_rate_is_sampled_by_time(tmp_path, name, codec):
    path = write_clip(tmp_path / name, make_numbered_frames(10), times=[0, 1, 2, 3, 4, 6, 20, 30, 38, 39], codec=codec)
    assert read_frame_numbers(path, 4) == [4, 5, 6, 7]


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_phone_clip_is_turned_upright(tmp_path, degrees):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :16] = 255
    [frame] = load_frames(Item("", write_clip(tmp_path / "a.mov", [stored] * 3, rotation=degrees)), 1, 64)
    assert np.abs(np.asarray(frame, int) - np.rot90(stored, degrees // 90)).mean() < 5  # FFmpeg counts anticlockwise


def test_a_long_clip_is_not_decoded_whole(tmp_path, monkeypatch):
    path, decoded = write_clip(tmp_path / "a.mp4", make_numbered_frames(1000)), set()

    def get_timestamp(frame_or_packet):
        if isinstance(frame_or_packet, av.VideoFrame):
            decoded.add(frame_or_packet.pts)
        return frame_or_packet.pts

    monkeypatch.setattr("stt_lib.media.clips._get_timestamp", get_timestamp)
    assert read_frame_numbers(path, 2) == [250, 750] and len(decoded) < 50


@pytest.mark.parametrize("name", ["a.mp4", "streamed.mp4", "a.webm", "a.avi"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_corrupt_clip_is_named(tmp_path, name, fraction):
    noise = np.random.default_rng(0).integers(0, 256, (60, 32, 32, 3), np.uint8)
    options = {"movflags": "faststart"} if name == "streamed.mp4" else None
    path = write_clip(tmp_path / name, noise, codec="libvpx" if "webm" in name else "mpeg4", options=options)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UnreadableError, match=f"{name}: it is .*truncated"):
        load_frames(Item("", path), 4, 64)


def test_a_playlist_under_a_clips_name_is_not_followed(tmp_path):
    write_clip(tmp_path / "other.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UnreadableError, match="not a video"):
        load_frames(Item("", tmp_path / "a.mp4"), 1, 64)


@pytest.mark.parametrize("variant", ["Siglip", "CLIP", "open_clip"])
def test_a_clips_views_are_its_mean_frame_and_then_its_frames(settings, model, clips, items, tmp_path, variant):
    features = Models(settings.but(encoder=model(variant))).features
    for index, frame in enumerate(load_frames(clips[0], 3, 1024)):
        frame.save(tmp_path / f"frame{index}.png")
    frames = features.embed_images([Item("", tmp_path / f"frame{index}.png") for index in range(3)]).numpy()
    mixed = features.embed_views([items[0], clips[0]], 5).float().numpy()
    expected = np.vstack([frames.mean(0) / np.linalg.norm(frames.mean(0)), frames[[1, 0, 2, 1]]])
    np.testing.assert_allclose(mixed[1], expected, atol=2e-3)
    np.testing.assert_array_equal(mixed[0], features.embed_views(items[:1], 5)[0].float())


@pytest.mark.portable
@pytest.mark.parametrize(
    ("name", "container_format", "codec"),
    [
        ("00001.MTS", "mpegts", "libx264"),
        ("a.m2ts", "mpegts", "mpeg2video"),
        ("a.MPG", "mpeg", "mpeg1video"),
        ("a.vob", "vob", "mpeg2video"),
        ("a.3gp", "3gp", "mpeg4"),
        ("a.3g2", "3g2", "libx264"),
        ("a.wmv", "asf", "wmv2"),
        ("a.flv", "flv", "flv"),
        ("a.ogv", "ogg", "libvpx"),
        ("a.mp4", "mp4", "libx264"),
    ],
)
@pytest.mark.parametrize(("length", "expected"), [(20, [2, 7, 12, 17]), (1004, [125, 376, 627, 878])])
def test_camcorders_and_old_phones_clips(tmp_path, name, container_format, codec, length, expected):
    path = write_clip(tmp_path / name, make_numbered_frames(length), codec=codec, rate=25, form=container_format)
    assert read_frame_numbers(path, 4) == pytest.approx(
        expected, abs=container_format in ("asf", "flv", "mpeg")
    )  # these leave out times


@pytest.mark.parametrize("seconds", [40_000, 95_430])
def test_a_recording_may_start_at_any_time_and_its_clock_may_wrap(tmp_path, seconds):
    options = {"output_ts_offset": str(seconds)}  # 33 bits at 90 kHz last 95,444 seconds
    path = write_clip(
        tmp_path / "a.m2t", make_numbered_frames(1004), codec="mpeg2video", options=options, rate=25, form="mpegts"
    )
    assert read_frame_numbers(path, 4) == [125, 376, 627, 878]


@pytest.mark.portable
def test_a_title_and_a_name_in_latin_1_are_read(tmp_path):
    content = write_clip(tmp_path / "a.avi", make_numbered_frames(20)).read_bytes()
    assert b"Lavf" in content
    (path := tmp_path / os.fsdecode(b"caf\xe9.avi")).write_bytes(content.replace(b"Lavf", b"caf\xe9"))
    assert read_frame_numbers(path, 2) == [5, 15]
