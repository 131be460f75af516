"""Indexing a long clip, against decoding every frame of it once."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

import av
from PIL import Image

from stt_lib import Item
from tools.bench.measurement import Job, Row, measure_seconds

WIDTH, HEIGHT, FRAME_RATE = 1280, 720, 30
SCENE_SECONDS = 10
PAN_OFFSETS = [*range(0, 40, 2), *range(40, 0, -2)]  # in pixels, so that no frame repeats the previous one


def measure_clips(job: Job) -> Iterator[Row]:
    """Ours finds the scenes and embeds each in int8. Loading the encoder is not timed."""
    for scene_count in sorted({job.scale_count(6), job.scale_count(24)}):
        yield _measure_clip(job, scene_count)


def _measure_clip(job: Job, scene_count: int) -> Row:
    path = job.temporary_directory / f"{scene_count}-scenes.mp4"
    _write_clip(path, job.copy_images(scene_count))
    models = job.create_models(precision="int8", **job.encoder_settings)
    models.features.embed_images(job.copy_images(1))

    def decode_frames() -> None:
        with av.open(path) as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            deque(container.decode(video=0), maxlen=0)

    def index_clip() -> None:
        list(models.features.index_views(models.file_metadata.split_into_parts([Item(path.name, path)]), 1))

    baseline, ours = measure_seconds(decode_frames, index_clip)
    measure = f"Indexing a 720p clip of {scene_count * SCENE_SECONDS} s with {scene_count} scenes"
    return Row(measure, baseline, ours, "s")


def _write_clip(path: Path, images: list[Item]) -> None:
    """Write H.264 in which each of `images` is one scene, under a panning camera."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "superfast"}, width=WIDTH, height=HEIGHT)
        for scene_index, item in enumerate(images):
            scene = Image.open(item.path).convert("RGB").resize((WIDTH + max(PAN_OFFSETS), HEIGHT))
            crops = (scene.crop((offset, 0, offset + WIDTH, HEIGHT)) for offset in PAN_OFFSETS)
            frames = [av.VideoFrame.from_image(crop).reformat(format="yuv420p") for crop in crops]
            for frame_index in range(SCENE_SECONDS * FRAME_RATE):
                frame = frames[frame_index % len(frames)]
                frame.pts = scene_index * SCENE_SECONDS * FRAME_RATE + frame_index
                container.mux(stream.encode(frame))
        container.mux(stream.encode())
