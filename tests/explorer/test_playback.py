import base64
import io

import av
import numpy as np
import pytest

from stt_lib.explorer.playback import transcode_segment
from stt_lib.media.images import UnreadableError
from tests.miniatures import write_clip


def decode_frames(segment, **stream):
    with av.open(io.BytesIO(base64.b64decode(segment.data_url.partition(",")[2]))) as container:
        return list(container.decode(**stream))


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "mpeg4"), ("a.avi", "mpeg4"), ("a.mts", "mpeg2video")])
@pytest.mark.parametrize(("start", "seconds", "next_start"), [(0, 20, 20), (13, 17, None)])
def test_a_segment_has_the_frames_of_its_time_span(tmp_path, name, codec, start, seconds, next_start):
    timecoded = np.stack([np.full((32, 48, 3), 8 * (frame // 25), np.uint8) for frame in range(25 * 30)])
    segment = transcode_segment(write_clip(tmp_path / name, timecoded, codec=codec, rate=25), start)
    frames = decode_frames(segment, video=0)
    assert (segment.next_start, len(frames)) == (next_start, 25 * seconds)
    for frame in frames[12::25]:
        assert round(frame.to_ndarray(format="rgb24").mean() / 8) == start + int(frame.time)


def test_a_rotated_clip_plays_upright(tmp_path):
    [first, *_] = decode_frames(
        transcode_segment(write_clip(tmp_path / "a.mp4", np.zeros((4, 32, 64, 3), np.uint8), rotation=90), 0), video=0
    )
    assert (first.width, first.height) == (32, 64)


def test_the_audio_is_transcoded_too(tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(2 * 44100) / 44100).astype(np.float32)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        video = container.add_stream("mpeg4", rate=10, width=32, height=32)
        audio = container.add_stream("aac", rate=44100, layout="mono")
        for _ in range(20):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        audio_frame = av.AudioFrame.from_ndarray(tone[None], format="fltp", layout="mono")
        audio_frame.rate, audio_frame.pts = 44100, 0
        container.mux([*audio.encode(audio_frame), *audio.encode(), *video.encode()])
    samples = np.concatenate(
        [frame.to_ndarray()[0] for frame in decode_frames(transcode_segment(tmp_path / "a.mp4", 1), audio=0)]
    )
    assert len(samples) / 48000 == pytest.approx(1, abs=0.1)
    assert np.fft.rfftfreq(len(samples), 1 / 48000)[abs(np.fft.rfft(samples)).argmax()] == pytest.approx(440, abs=3)


def test_a_damaged_clip_is_named(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"junk")
    with pytest.raises(UnreadableError, match="a.mp4: it is empty"):
        transcode_segment(tmp_path / "a.mp4", 0)
