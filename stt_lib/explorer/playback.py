"""A segment of a clip as WebM. A browser can neither reach the file nor play most of what cameras write."""

import base64
import io
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
from PIL import Image

from stt_lib.errors import summarize_error
from stt_lib.media.clips import open_clip_file, render_frame
from stt_lib.media.images import UnreadableError

SEGMENT_SECONDS = 20
_MAX_SIDE = 854
_MILLISECOND = Fraction(1, 1000)
_MIN_FRAME_MILLISECONDS = 25  # frames of a faster clip are dropped
_SEEK_MARGIN_SECONDS = 2  # in a container with no index, a seek may land after a key frame
_REALTIME_OPTIONS = {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "2M"}


class Segment(NamedTuple):
    data_url: str
    start: float
    next_start: float | None
    """None at the end of the clip."""


def transcode_segment(path: Path, start: float) -> Segment:
    """Up to `SEGMENT_SECONDS` of video and audio, from `start` seconds."""
    buffer = io.BytesIO()
    try:
        with open_clip_file(path) as (source, video):
            size = _render_frame(next(source.decode(video)), video).size
        with open_clip_file(path) as (source, video), av.open(buffer, "w", "webm") as output:
            has_more = _transcode_frames(source, video, output, size, start)
    except Exception as error:  # decoders fail in many ways
        raise UnreadableError(path, getattr(error, "strerror", None) or summarize_error(error)) from None
    data_url = f"data:video/webm;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return Segment(data_url, start, start + SEGMENT_SECONDS if has_more else None)


def _transcode_frames(source: Any, video: Any, output: Any, size: tuple[int, int], start: float) -> bool:
    """Returns whether the clip continues after the segment."""
    video.codec_context.thread_type = "AUTO"
    origin = float((video.start_time or 0) * video.time_base) + start
    if start > _SEEK_MARGIN_SECONDS:
        source.seek(int((origin - _SEEK_MARGIN_SECONDS) / video.time_base), stream=video)
    audio_streams = [stream for stream in source.streams.audio if stream.codec_context][:1]
    video_output = output.add_stream("libvpx", width=size[0], height=size[1], options=_REALTIME_OPTIONS)
    video_output.codec_context.time_base = _MILLISECOND
    audio_output: Any = output.add_stream("libopus", rate=48000, layout="stereo") if audio_streams else None
    next_frame_time, has_more = 0, False
    for frame in source.decode(video, *audio_streams):
        if frame.time is None or (milliseconds := round(1000 * (frame.time - origin))) < 0:
            continue
        if isinstance(frame, av.AudioFrame):
            frame.pts, frame.time_base = round(milliseconds * frame.rate / 1000), Fraction(1, frame.rate)
            output.mux(audio_output.encode(frame))
        elif milliseconds >= 1000 * SEGMENT_SECONDS:
            has_more = True
            break
        elif milliseconds >= next_frame_time:
            output_frame = av.VideoFrame.from_image(_render_frame(frame, video))
            output_frame.pts, output_frame.time_base = milliseconds, _MILLISECOND
            output.mux(video_output.encode(output_frame))
            next_frame_time = milliseconds + _MIN_FRAME_MILLISECONDS
    if not next_frame_time:
        raise ValueError(f"it has no frames after {start:g} seconds")
    for stream in output.streams:
        output.mux(stream.encode())
    return has_more


def _render_frame(frame: Any, video: Any) -> Image.Image:
    return render_frame(frame, video.sample_aspect_ratio or 1, _MAX_SIDE)
