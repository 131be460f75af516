"""Decode images and clips and run them through the encoder, in this process or on a cluster, as rows for the cache."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import batched, chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from stt_lib.inference.text_features import pack_embeddings
from stt_lib.media.images import MAX_DECODED_SIDE, load_frames, load_image, load_parts
from stt_lib.media.parts import Part
from stt_lib.models.cluster import check_model_identity, map_on_cluster
from stt_lib.models.encoders import get_encoder
from stt_lib.models.encoders.base import Encoder
from stt_lib.models.encoders.vit import VitEncoder
from stt_lib.models.hardware import Hardware
from stt_lib.settings import Settings
from stt_lib.support.batching import AdaptiveBatchSize, prefetch_map
from stt_lib.support.staleness import StaleError, check_unchanged, get_file_stamp
from stt_lib.types import Item

_FRAME_SIDE = 1024  # frames are never cropped
_SCENES_PER_TASK = 6  # of one clip, decoded together; a few such tasks wait in memory for the encoder
_SHORT_SCENE_SECONDS = 3
_MAX_DECODER_THREADS = 16  # Pillow releases the GIL for about seven eighths of the work, so more would only contend
_verified_stamps: dict[tuple[Path, str], object] = {}  # by path and digest, the stamp at which a file had that digest

type CacheRows = list[tuple[bytes, int, bytes]]
type Frames = list[Image.Image]


class EmbeddingJob(NamedTuple):
    key: bytes
    item: Item
    digest: str
    views: list[int]
    regions: bytes = b""
    """The cache key of the item's regions, if the job computes them."""


def embed_jobs(jobs: Sequence[EmbeddingJob], encoder: Encoder, settings: Settings) -> Iterator[CacheRows]:
    """Yield the cache rows of one batch at a time. Either all of `jobs` compute regions, or none does."""
    if settings.ray:
        embed_shard = partial(_embed_shard, encoder.get_identity())
        return (rows for _, rows in map_on_cluster(embed_shard, jobs, settings, encoder.hardware))
    batch_size = AdaptiveBatchSize(settings.batch_size or encoder.hardware.batch_size)
    if jobs[0].regions:
        return _embed_regions(jobs, encoder, batch_size)
    if not encoder.clip_frames:
        return _embed_views(jobs, encoder, batch_size, settings.frames)
    clips, images = [job for job in jobs if job.item.is_clip], [job for job in jobs if not job.item.is_clip]
    return chain(_embed_clips(clips, encoder), _embed_views(images, encoder, batch_size, 0))


def _embed_shard(
    identity: dict[str, str], settings: Settings, hardware: Hardware, jobs: list[EmbeddingJob]
) -> CacheRows:
    """Run on a worker of the cluster."""
    encoder = get_encoder(settings.encoder, hardware, settings.padding, settings.trust_remote_code)
    check_model_identity(identity, encoder.get_identity())
    encoder.load_vision()
    return [row for rows in embed_jobs(jobs, encoder, settings) for row in rows]


def _prepare_frames(encoder: Encoder, job: EmbeddingJob, frames: Frames) -> list[Any]:
    return [encoder.prepare_views(frame, job.digest, [0])[0] for frame in frames]


def _embed_clips(jobs: Sequence[EmbeddingJob], encoder: Encoder) -> Iterator[CacheRows]:
    """For a video encoder, in which each frame's embedding depends on the other frames."""

    def prepare(job: EmbeddingJob, frames: Frames) -> list[tuple[EmbeddingJob, list[Any]]]:
        return [(job, _prepare_frames(encoder, job, frames))]

    for job, frames in _decode_and_prepare(jobs, lambda _: encoder.clip_frames, prepare, encoder, _FRAME_SIDE):
        embeddings = pack_embeddings(encoder.embed_clip(frames))
        yield [(job.key, index, embeddings[index]) for index in job.views]


def _embed_views(
    jobs: Sequence[EmbeddingJob], encoder: Encoder, batch_size: AdaptiveBatchSize, frame_count: int
) -> Iterator[CacheRows]:
    def count_frames(job: EmbeddingJob) -> int:
        """The frames of a scene are alike, so one or three are embedded, and each is stored at several indices."""
        if isinstance(job.item, Part) and job.item.span:
            start, end = job.item.span
            return 1 if end - start < _SHORT_SCENE_SECONDS else min(3, frame_count)
        return frame_count

    def prepare(job: EmbeddingJob, frames: Frames) -> list[tuple[bytes, list[int], Any]]:
        """Return the cache key, the indices to store at, and the encoder's input, for each view."""
        if not job.item.is_clip:
            views = encoder.prepare_views(frames[0], job.digest, job.views)
            return [(job.key, [index], view) for index, view in zip(job.views, views, strict=True)]
        views = _prepare_frames(encoder, job, frames)
        indices_by_frame = groupby(job.views, lambda index: index * len(frames) // frame_count)
        return [(job.key, list(indices), views[frame]) for frame, indices in indices_by_frame]

    def embed(batch: Sequence[tuple[bytes, list[int], Any]]) -> list[CacheRows]:
        keys, index_lists, views = zip(*batch, strict=True)
        results = zip(keys, index_lists, pack_embeddings(encoder.embed_views(views)), strict=True)
        return [[(key, index, embedding) for index in indices] for key, indices, embedding in results]

    inputs = _decode_and_prepare(jobs, count_frames, prepare, encoder, _FRAME_SIDE)
    return _map_batches(embed, inputs, encoder, batch_size)


def _embed_regions(
    jobs: Sequence[EmbeddingJob], encoder: Encoder, batch_size: AdaptiveBatchSize
) -> Iterator[CacheRows]:
    """A clip's regions are those of its middle frame. The pass on an image also gives its view 0, which is stored."""

    def prepare(job: EmbeddingJob, frames: Frames) -> list[tuple[EmbeddingJob, Any, tuple[int, int]]]:
        return [(job, _prepare_frames(encoder, job, frames)[0], frames[0].size)]

    def embed(batch: Sequence[tuple[EmbeddingJob, Any, tuple[int, int]]]) -> list[CacheRows]:
        batch_jobs, views, image_sizes = zip(*batch, strict=True)
        embeddings, results = encoder.embed_regions(views, image_sizes), []
        packed = batched(pack_embeddings(embeddings.flatten(0, 1)), embeddings.shape[1])
        for job, (image, *regions) in zip(batch_jobs, packed, strict=True):
            results.append([(job.regions, 0, b"".join(regions))] + ([] if job.item.is_clip else [(job.key, 0, image)]))
        return results

    inputs = _decode_and_prepare(jobs, lambda _: 1, prepare, encoder, MAX_DECODED_SIDE)
    return _map_batches(embed, inputs, encoder, batch_size)


def _map_batches[T](
    embed: Callable[[Sequence[T]], list[CacheRows]], inputs: Iterable[T], encoder: Encoder, size: AdaptiveBatchSize
) -> Iterator[CacheRows]:
    """On an accelerator, a ViT runs in its own thread, so that it does not wait while the caller stores a batch."""

    def embed_batch(batch: Sequence[T]) -> CacheRows:
        return list(chain.from_iterable(size.map(embed, batch)))

    batches = batched(inputs, size.size)
    if encoder.hardware.on_cpu or not isinstance(encoder, VitEncoder):
        return map(embed_batch, batches)
    return prefetch_map(embed_batch, batches, 1)


def _decode_and_prepare[T](
    jobs: Sequence[EmbeddingJob],
    count_frames: Callable[[EmbeddingJob], int],
    prepare: Callable[[EmbeddingJob, Frames], list[T]],
    encoder: Encoder,
    frame_side: int,
) -> Iterator[T]:
    """Chain the results of `prepare` on each job's image or frames. Threads run ahead of the encoder."""

    def decode(group: Sequence[EmbeddingJob]) -> Iterator[tuple[EmbeddingJob, Frames]]:
        """Decode one whole file, or some parts of one file."""
        item, digest = group[0].item, group[0].digest
        side = frame_side if item.is_clip else MAX_DECODED_SIDE
        frame_counts = [count_frames(job) if item.is_clip else 1 for job in group]
        if not isinstance(item, Part):
            with check_unchanged(item.path, digest):
                frames = load_frames(item, frame_counts[0], side) if item.is_clip else [load_image(item, side)]
            yield group[0], frames
            return
        parts = None
        for job in group:
            with _check_unchanged_cached(item.path, digest):
                parts = parts or iter(load_parts([job.item for job in group], frame_counts, side))  # type: ignore[misc]
                frames = next(parts)
            yield job, frames

    def create_tasks() -> Iterator[Iterable[tuple[EmbeddingJob, Frames]]]:
        for path, file_jobs in groupby(jobs, lambda job: job.item.path if isinstance(job.item, Part) else None):
            group = list(file_jobs)
            if path and not group[0].item.is_clip:  # an image cannot seek, so its parts stream from one decoding
                yield from ([decoded] for decoded in decode(group))
            else:  # `decode` is lazy, and runs in the worker thread
                yield from map(decode, batched(group, _SCENES_PER_TASK if path else 1))

    def run_task(task: Iterable[tuple[EmbeddingJob, Frames]]) -> list[T]:
        return [prepared for job, frames in task for prepared in prepare(job, frames)]

    thread_count = 1 if encoder.hardware.on_cpu else min(os.process_cpu_count() or 1, _MAX_DECODER_THREADS)
    return chain.from_iterable(prefetch_map(run_task, create_tasks(), thread_count))


@contextmanager
def _check_unchanged_cached(path: Path, digest: str) -> Iterator[None]:
    """As `check_unchanged`, but a file is hashed once and not again for each of its parts."""
    key, stamp = (path, digest.partition("#")[0]), _read_stamp(path)
    if stamp and _verified_stamps.get(key) == stamp:
        yield
        if _read_stamp(path) != stamp:
            error = StaleError(f"{path} changed while it was being read. Run again once it has stopped changing.")
            error.path = path
            raise error
    else:
        with check_unchanged(path, digest):
            yield
        _verified_stamps[key] = stamp


def _read_stamp(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        return get_file_stamp(path.stat())
    return None
