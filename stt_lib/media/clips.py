"""Decode frames of a clip as a player displays them. Memory does not depend on the clip's length."""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from stt_lib.media.colour import UNSPECIFIED, ColourSpace, make_srgb_lut
from stt_lib.media.parts import MIN_SCENE_SECONDS, THUMBNAIL_SIDE, TimedFrame
from stt_lib.media.tone_mapping import REVISION
from stt_lib.support.staleness import get_file_stamp

MAX_HOURS = 12
_INDEXED_FORMATS = "mov,mp4,matroska,webm,avi"  # a seek in these lands on a key frame
_FORMATS = f"{_INDEXED_FORMATS},mpegts,mpeg,mpegvideo,asf,flv,ogg,dv"  # no playlists, which could name other files
_FIXED_PACKET_SIZES = {"mpegts": (188, 192, 204), "dv": (120_000, 144_000)}  # bytes; these store no duration
_OGG_HEADER_SIZE, _MAX_OGG_PAGE_SIZE = 27, 65_307  # bytes, by RFC 3533
_MIN_SEEK_SECONDS = 5  # nearer frames are reached by decoding forward
_MIN_THUMBNAIL_INTERVAL = 0.19  # seconds


class Timing(NamedTuple):
    start: int
    end: int
    """`start` and `end` are in units of the video stream's time base. `duration` and the intervals are in seconds."""
    duration: float
    max_key_frame_interval: float
    max_frame_interval: float
    is_truncated: bool


def read_frames(path: Path, count: int, side: int) -> list[Image.Image]:
    """Return the frames on screen at the midpoints of `count` equal spans of time. A short clip repeats some."""
    start, end = get_timing(path)[:2]
    with open_clip_file(path) as (container, stream):
        timestamps = [start + (end - start) * Fraction(2 * index + 1, 2 * count) for index in range(count)]
        return list(_render_frames_at(container, stream, timestamps, start, side, skip_errors=False))


def iterate_frames_at(path: Path, times: Iterable[float], side: int) -> Iterator[Image.Image]:
    """Yield the frames at `times`, in ascending seconds after the first frame, as `iterate_thumbnails` sees them."""
    with _open_with_frame_skipping(path) as (container, stream):
        start = _get_timestamp(next(_decode_frames(container, stream, skip_errors=True)))
    with _open_with_frame_skipping(path) as (container, stream):
        timestamps = (start + Fraction(time) / stream.time_base for time in times)
        yield from _render_frames_at(container, stream, timestamps, start, side, skip_errors=True)


def iterate_thumbnails(path: Path) -> Iterator[TimedFrame]:
    """Yield up to five frames a second, and every frame that stays on screen as long as a scene."""
    duration = get_timing(path).duration
    with _open_with_frame_skipping(path) as (container, stream):
        origin, next_time, tick = None, 0.0, float(stream.time_base)
        frames: Iterator[Any] = chain(_decode_frames(container, stream, skip_errors=True), [None])
        for frame, next_frame in pairwise(frames):
            origin = _get_timestamp(frame) if origin is None else origin
            start = (_get_timestamp(frame) - origin) * tick
            end = duration if next_frame is None else (_get_timestamp(next_frame) - origin) * tick
            if start >= next_time or end - start > MIN_SCENE_SECONDS:
                next_time = start + _MIN_THUMBNAIL_INTERVAL
                yield start, end, frame.to_image(width=THUMBNAIL_SIDE, height=THUMBNAIL_SIDE, interpolation="AREA")


@contextmanager
def open_clip_file(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield PyAV's container and its video stream."""
    import av

    with path.open("rb") as file:
        try:
            container = av.open(file, container_options={"format_whitelist": _FORMATS})
        except av.FFmpegError, OSError:
            raise ValueError("it is empty, truncated or not a video") from None
        with container:
            if (stream := container.streams.best("video")) is None:
                raise ValueError("it has no video track")
            yield container, stream


@contextmanager
def _open_with_frame_skipping(path: Path) -> Iterator[tuple[Any, Any]]:
    """As `open_clip_file`, with a decoder that skips the frames that scene detection does not need."""
    timing = get_timing(path)
    with open_clip_file(path) as (container, stream):
        codec = stream.codec_context
        codec.thread_type = "AUTO"
        if timing.max_frame_interval < 1.05:  # otherwise a skipped frame could be a whole scene
            if codec.width * codec.height > 1280 * 720 and timing.max_key_frame_interval < 1.05:
                codec.skip_frame = "NONKEY"  # as phones record, and their 4K is slow to decode in full
            elif (stream.average_rate or 0) >= 20:
                codec.skip_frame = "NONREF"
        yield container, stream


def _decode_frames(container: Any, stream: Any, skip_errors: bool) -> Iterator[Any]:
    """With `skip_errors`, a damaged packet is skipped, as in a player, so that the other scenes are still found."""
    import av

    for packet in container.demux(stream):
        with suppress(*([av.FFmpegError] if skip_errors else [])):
            yield from (frame for frame in packet.decode() if not skip_errors or _get_timestamp(frame) is not None)


def _render_frames_at(
    container: Any, stream: Any, timestamps: Iterable[Fraction], start: int, side: int, skip_errors: bool
) -> Iterator[Image.Image]:
    frames = _decode_frames(container, stream, skip_errors)
    frame, next_frame = next(frames, None), next(frames, None)
    for timestamp in timestamps:
        if next_frame is not None and (timestamp - _get_timestamp(next_frame)) * stream.time_base > _MIN_SEEK_SECONDS:
            next_frame, frames = _seek_key_frame(container, stream, int(timestamp), start, skip_errors)
        while next_frame is not None and _get_timestamp(next_frame) <= timestamp:
            frame, next_frame = next_frame, next(frames, None)
        if frame is None:
            raise ValueError("none of its frames can be decoded")
        yield render_frame(frame, stream.sample_aspect_ratio or 1, side)


def _seek_key_frame(container: Any, stream: Any, timestamp: int, start: int, skip_errors: bool) -> tuple[Any, Any]:
    """Return a key frame at or before `timestamp`, and an iterator over the frames after it.

    A seek can land too late: in a format without an index, or where frames are decoded long before they are displayed.
    """
    is_indexed = container.format.name.split(",")[0] in _INDEXED_FORMATS.split(",")
    target, backoff = timestamp, int(1 / stream.time_base)
    while True:
        container.seek(max(target, min(start, 0)), stream=stream)
        frames = _decode_frames(container, stream, skip_errors)
        key_frame = next((frame for frame in frames if is_indexed or frame.key_frame), None)
        if target < start or (key_frame is not None and _get_timestamp(key_frame) <= timestamp):
            return key_frame, frames
        target, backoff = timestamp - backoff, 2 * backoff + 1


def get_timing(path: Path) -> Timing:
    return _measure_timing(path, get_file_stamp(path.stat()))


@lru_cache(maxsize=64)  # a long clip is opened again for every few scenes
def _measure_timing(path: Path, stamp: tuple[int, ...]) -> Timing:
    """Read every packet's timestamp, since headers often lack the timing or describe data that has been cut off."""
    with open_clip_file(path) as (container, stream):
        header_seconds = (container.duration or 0) / 1e6
        _check_duration(header_seconds)
        start: int | None = None
        end = last_key = key_interval = frame_interval = end_seconds = 0
        is_truncated = container.format.name == "asf" and not header_seconds  # FFmpeg discards a wrong duration
        for packet in container.demux():
            if not packet.size or packet.is_discard or (time := _get_timestamp(packet)) is None:
                continue
            packet_end = time + (packet.duration or 0)
            is_truncated |= packet.is_corrupt
            end_seconds = max(end_seconds, packet_end * packet.time_base)
            if packet.stream is stream:
                if start is None:
                    start = end = last_key = time
                frame_interval = max(frame_interval, packet_end - end)
                start, end, key_interval = min(start, time), max(end, packet_end), max(key_interval, time - last_key)
                if packet.is_keyframe:
                    last_key = time
                    _check_duration((time - start) * stream.time_base)
        if start is None:
            raise ValueError("it has no frames")
        if container.format.name == "avi":  # FFmpeg scales a truncated AVI's duration, but not its frame count
            header_seconds = stream.frames * stream.time_base
        if container.format.name == "ogg":
            is_truncated |= _ends_inside_ogg_page(path)
        if packet_sizes := _FIXED_PACKET_SIZES.get(container.format.name):
            is_truncated |= all(container.size % packet_size for packet_size in packet_sizes)
        # Timestamps are negative until a broadcast's clock wraps around.
        lost_seconds = header_seconds - (end_seconds - min(start, 0) * stream.time_base)
        if lost_seconds > 0.1 * header_seconds + 0.2:
            raise ValueError(f"it is truncated, and lacks {float(lost_seconds):.1f} s")
        tick, is_truncated = float(stream.time_base), is_truncated or lost_seconds > 0.3
        return Timing(start, end, (end - start) * tick, key_interval * tick, frame_interval * tick, is_truncated)


def _ends_inside_ogg_page(path: Path) -> bool:
    """Ogg stores no duration. A page's header ends in its number of segments, and is followed by their sizes."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_OGG_PAGE_SIZE))
        tail = file.read()
    if (page_start := tail.rfind(b"OggS\0")) < 0:
        return True  # as when a failed copy ends in zeros
    header_end = page_start + _OGG_HEADER_SIZE
    segment_count = int.from_bytes(tail[header_end - 1 : header_end])
    return header_end + segment_count + sum(tail[header_end:][:segment_count]) > len(tail)


def _check_duration(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise ValueError(f"it is longer than {MAX_HOURS} hours, and must be split")


def _get_timestamp(frame_or_packet: Any) -> Any:
    return frame_or_packet.dts if frame_or_packet.pts is None else frame_or_packet.pts


def render_frame(frame: Any, pixel_aspect: Fraction | int, side: int) -> Image.Image:
    """Convert a decoded frame to sRGB, scaled to at most `side`, and stretched, mirrored and rotated as tagged."""
    width = frame.width * pixel_aspect
    scale = min(1, side / max(width, frame.height))
    size = max(1, round(width * scale)), max(1, round(frame.height * scale))
    # FFmpeg converts every untagged frame as BT.601. Players do so only below HD.
    is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
    is_untagged_hd = is_hd and frame.colorspace == UNSPECIFIED and not frame.format.is_rgb
    image = frame.to_image(src_colorspace="ITU709" if is_untagged_hd else None)
    image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    colour_space, is_mirrored = ColourSpace(frame.color_primaries, frame.color_trc), _is_mirrored(frame)
    if not colour_space.is_standard:
        image = image.filter(make_srgb_lut(colour_space))
    if is_mirrored:  # FFmpeg's angle is that of the top edge, whose direction this flip preserves
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    image = image.rotate(frame.rotation, expand=True)
    image.info[REVISION] = 3 if is_untagged_hd else 2 if is_mirrored or not colour_space.is_standard else None
    return image


def _is_mirrored(frame: Any) -> bool:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return a * d < b * c
