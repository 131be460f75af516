"""Embeddings of images and clips, computed once and then read from the cache.

An image's views are the whole image and then its crops. A clip's are the mean of its frames and then those frames.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.inference.image_batches import EmbeddingJob, embed_jobs
from stt_lib.inference.text_features import TextFeatures, pack_embeddings, unpack_embedding
from stt_lib.media.images import DECODING_VERSION, load_image
from stt_lib.models.encoders import get_encoder
from stt_lib.models.encoders.base import Encoder
from stt_lib.models.hardware import Hardware
from stt_lib.settings import Settings
from stt_lib.storage.file_metadata import FileMetadata
from stt_lib.storage.matrices import MatrixStore, compute_mean_rows
from stt_lib.storage.store import Cache, make_key, make_keys
from stt_lib.support.progress import run_with_progress
from stt_lib.support.staleness import StaleError, check_unchanged, resume_if_stale, retry_if_stale
from stt_lib.support.usage import get_usage
from stt_lib.types import Item, Query, get_references
from stt_lib.views import GRID_SIZE, VIEWS_VERSION, order_frames

type Steps = Iterator[tuple[int, int]]
"""Work that yields (completed, total) after each batch is stored, and may be stopped at any time."""
type Digests = Sequence[str] | None
"""The content digest of each item, if the caller knows them."""


class Views(NamedTuple):
    vectors: Tensor
    """Read-only unit vectors [N, m, d] in float16."""
    keys: Sequence[bytes] = ()
    """The cache key of each row. With `variant`, they name the stored matrix."""
    variant: str = ""

    @property
    def m(self) -> int:
        return self.vectors.shape[1]

    def take_first(self, m: int) -> Views:
        return self._replace(vectors=self.vectors[:, :m])


class Features(TextFeatures[Encoder]):
    """The image-text encoder behind the cache.

    With `store_regions`, the forward pass that embeds a new image also stores its regions, for a later query.
    """

    def __init__(self, settings: Settings, hardware: Hardware, cache: Cache, store_regions: bool = False) -> None:
        create_encoder = partial(get_encoder, settings.encoder, hardware, settings.padding, settings.trust_remote_code)
        super().__init__("encoder", settings.encoder, create_encoder, cache, settings.batch_size or hardware.batch_size)
        self._settings, self._store_regions = settings, store_regions
        self._file_metadata, self._matrices = FileMetadata(cache), MatrixStore(cache)

    @property
    def frames(self) -> int:
        """The number of frames of a clip that are embedded. A video encoder fixes its own number."""
        return self.encoder.clip_frames or self._settings.frames

    # Embeddings. Any that the cache lacks are computed first.

    def embed_images(self, items: Sequence[Item]) -> Tensor:
        """Unit vectors [N, d] of whole images, in float32, for the references of queries."""
        with get_usage().time_stage("references"):
            return self._read_views(items, 1).vectors[:, 0].float()

    @retry_if_stale
    def embed_queries(self, queries: Sequence[Query]) -> Tensor:
        """Unit vectors [Q, d] by a joint encoder, of each query's reference and text together."""
        if not self.encoder.is_joint:
            raise SttError(
                f"The encoder {self._model_name} has no embed_queries, which the method joint needs. Choose a joint "
                "encoder, or a method such as image+text."
            )
        self._report_encoder()
        with get_usage().time_stage("references"), self._file_metadata.invalidate_if_changed():
            references = get_references(queries)
            digests = self._file_metadata.get_digests(references)
            view_keys = self.make_view_keys(references, digests)
            keys = [make_key("query", key.hex(), query.text) for key, query in zip(view_keys, queries, strict=True)]
            inputs = dict(zip(keys, zip(queries, references, digests, strict=True), strict=True))
            if missing_keys := list(compress(inputs, self._cache.find_missing(list(inputs)))):
                self._store_queries({key: inputs[key] for key in missing_keys})
            entries = self._cache.read(keys, 1, self._model_name)
            return torch.from_numpy(np.stack([unpack_embedding(entry[0]) for entry in entries])).float()

    def embed_views(self, items: Sequence[Item], m: int) -> Tensor:
        """Read-only unit vectors [N, m, d] in float16."""
        return self.read_views(items, m).vectors

    def read_views(self, items: Sequence[Item], m: int, digests: Digests = None) -> Views:
        with get_usage().time_stage("gallery"):
            return self._read_views(items, m, digests)

    def compute_mean_views(self, views: Views) -> Tensor:
        """The normalized mean of each item's views, as [N, 1, d]."""
        variant = f"{views.variant}.mean{views.m}"
        return self._matrices.get_matrix(views.keys, 1, lambda start: compute_mean_rows(views.vectors[start:]), variant)

    def embed_regions(self, items: Sequence[Item], stage: str = "gallery", digests: Digests = None) -> Tensor:
        """Read-only unit vectors [N, GRID_SIZE ** 2, d] in float16. The time counts for `stage`."""
        self._report_encoder()
        with get_usage().time_stage(stage):
            return self._read_with_digests(partial(self._read_region_matrix, items), items, digests)

    def embed_patches(self, item: Item) -> Tensor:
        """[patches, d] of the image resized to a square, so that the grid covers all of it. This is not cached."""
        self._report_encoder()
        self._load_vision()
        square = load_image(item).resize((self.encoder.side, self.encoder.side))
        return self.encoder.embed_patches(self.encoder.preprocess([square]))[0].float().cpu()

    # Incremental indexing, and cache misses

    def index_views(self, items: Sequence[Item], m: int) -> Steps:
        """Embed those of each item's first `m` views that the cache lacks. The steps count views."""

        def make_steps() -> Steps:
            digests = self._file_metadata.get_digests(items)
            return self._run_view_jobs(items, digests, self.make_view_keys(items, digests), m)

        return resume_if_stale(make_steps)

    def index_regions(self, items: Sequence[Item]) -> Steps:
        """Embed the regions that the cache lacks. The steps count images."""
        return resume_if_stale(lambda: self._run_region_jobs(self._make_region_jobs(items)))

    def find_missing_views(self, items: Sequence[Item], m: int) -> list[list[int]]:
        """For each item, the indices of those of its first `m` views that the cache lacks."""
        keys = self.make_view_keys(items, self._file_metadata.get_digests(items))
        pairs = zip(items, self._find_missing_positions(items, keys, m), strict=True)
        return [list(range(m)) if item.is_clip and missing else missing for item, missing in pairs]

    def find_missing_regions(self, items: Sequence[Item]) -> list[bool]:
        """For each item, whether the cache lacks its regions."""
        return list(map(bool, self._cache.find_missing([job.regions for job in self._make_region_jobs(items)])))

    def count_indexed(self, items: Sequence[Item], precision: str) -> int:
        """The number of items that have an embedding in `precision`."""
        keys = self.make_view_keys(items, self._file_metadata.get_digests(items), precision=precision)
        return sum(not missing for missing in self._cache.find_missing(keys))

    # Cache keys. Their strings must not change, or released caches would stop serving.

    def make_view_keys(self, items: Sequence[Item], digests: Sequence[str], precision: str = "") -> list[bytes]:
        """The cache key of each item's views, in `precision` or else in the encoder's own."""
        identity = self.encoder.get_identity_for_precision(precision) if precision else self.encoder.get_identity()
        namespace = make_key(identity, self.encoder.targetpad, DECODING_VERSION, VIEWS_VERSION).hex()
        frame_count = self.frames
        keys = make_keys("views", namespace, digests)
        for row in (row for row, item in enumerate(items) if item.is_clip):
            keys[row] = make_key("frames", namespace, digests[row], frame_count)
        return keys

    def _make_region_key(self, view_key: bytes) -> bytes:
        version = self.encoder.regions_version
        return make_key("regions", view_key.hex(), GRID_SIZE, *([version] if version else []))

    # Reading matrices, and running jobs

    def _read_with_digests[T](self, read: Callable[[Sequence[str]], T], items: Sequence[Item], digests: Digests) -> T:
        """`read(digests)`. If they are unknown, or a file has changed since, they are read from the files."""
        if digests is not None:
            with suppress(StaleError):
                return read(digests)
        return retry_if_stale(lambda: read(self._file_metadata.get_digests(items)))()

    def _read_region_matrix(self, items: Sequence[Item], digests: Sequence[str]) -> Tensor:
        keys = list(map(self._make_region_key, self.make_view_keys(items, digests)))

        def read_rows(start: int) -> Iterator[np.ndarray]:
            jobs = self._make_region_jobs(items[start:], digests[start:])
            run_with_progress(self._run_region_jobs(jobs), "Embedding regions", "images")
            for entry in self._cache.read(keys[start:], 1, self._model_name):
                yield unpack_embedding(entry[0]).reshape(1, GRID_SIZE**2, -1)

        return self._matrices.get_matrix(keys, GRID_SIZE**2, read_rows)

    def _read_views(self, items: Sequence[Item], m: int, digests: Digests = None) -> Views:
        self._report_encoder()
        return self._read_with_digests(partial(self._read_view_matrix, items, m), items, digests)

    def _read_view_matrix(self, items: Sequence[Item], m: int, digests: Sequence[str]) -> Views:
        keys, frame_count = self.make_view_keys(items, digests), self.frames

        def read_rows(start: int) -> Iterator[np.ndarray]:
            new_items = items[start:]
            steps = self._run_view_jobs(new_items, digests[start:], keys[start:], m)
            run_with_progress(steps, "Embedding images", "views")
            counts = [frame_count if item.is_clip else m for item in new_items]
            frame_indices = np.resize(order_frames(frame_count), m - 1)
            entries = self._cache.read(keys[start:], max(counts), self._model_name)
            for item, count, entry in zip(new_items, counts, entries, strict=True):
                vectors = unpack_embedding(b"".join(entry[position] for position in range(count))).reshape(count, -1)
                if item.is_clip:
                    mean = vectors.mean(0, dtype=np.float32)
                    vectors = np.vstack([mean / np.linalg.norm(mean), vectors[frame_indices]])
                yield vectors[None]

        return Views(self._matrices.get_matrix(keys, m, read_rows), keys)

    def _find_missing_positions(self, items: Sequence[Item], keys: Sequence[bytes], m: int) -> Iterator[list[int]]:
        """A clip's `m` views are computed from all of its frames, so its positions are those of the frames."""
        counts = [self.frames if item.is_clip else m for item in items]
        for count, missing in zip(counts, self._cache.find_missing(keys, max(counts, default=1)), strict=True):
            yield [position for position in missing if position < count]

    def _run_view_jobs(self, items: Sequence[Item], digests: Sequence[str], keys: list[bytes], m: int) -> Steps:
        rows = zip(keys, items, digests, self._find_missing_positions(items, keys, m), strict=True)
        jobs = {key: EmbeddingJob(key, item, digest, missing) for key, item, digest, missing in rows if missing}
        region_jobs = []
        if jobs and self._store_regions and self.encoder.has_regions:
            for key, job in jobs.items():
                if job.views[0] == 0 and not job.item.is_clip:
                    region_jobs.append(job._replace(views=[0], regions=self._make_region_key(key)))
                    jobs[key] = job._replace(views=job.views[1:])
        return self._run_jobs(region_jobs, [job for job in jobs.values() if job.views])

    def _make_region_jobs(self, items: Sequence[Item], digests: Digests = None) -> list[EmbeddingJob]:
        digests = digests or self._file_metadata.get_digests(items)
        rows = zip(self.make_view_keys(items, digests), items, digests, strict=True)
        return [EmbeddingJob(key, item, digest, [0], self._make_region_key(key)) for key, item, digest in rows]

    def _run_region_jobs(self, jobs: Sequence[EmbeddingJob]) -> Steps:
        pairs = zip(jobs, self._cache.find_missing([job.regions for job in jobs]), strict=True)
        return self._run_jobs(list({job.regions: job for job, missing in pairs if missing}.values()))

    def _run_jobs(self, *job_lists: Sequence[EmbeddingJob]) -> Steps:
        """Embed and store. In each list, either every job has a region key or none has."""
        completed, total = 0, sum(len(job.views) for jobs in job_lists for job in jobs)
        if not total:
            return
        if not self._settings.ray:
            self._load_vision()
        yield completed, total
        for jobs in filter(None, job_lists):
            counted_keys = {job.regions or job.key for job in jobs}
            with self._file_metadata.invalidate_if_changed():
                for entries in embed_jobs(jobs, self.encoder, self._settings):
                    self._write_entries(entries)
                    view_count = sum(key in counted_keys for key, _, _ in entries)
                    get_usage().counts["views embedded"] += view_count
                    completed += view_count
                    yield completed, total

    def _store_queries(self, inputs: dict[bytes, tuple[Query, Item, str]]) -> None:
        """Embed each (query, reference, digest) jointly, and store it under its key."""
        self._load_vision()
        encoder: Any = self.encoder

        def embed_batch(keys: Sequence[bytes]) -> list[list[bytes]]:
            images, texts = [], []
            for query, reference, digest in map(inputs.__getitem__, keys):
                with check_unchanged(reference.path, digest):
                    images += encoder.prepare_views(load_image(reference), digest, [0])
                texts.append(query.text)
            return [[embedding] for embedding in pack_embeddings(encoder.embed_queries(images, texts))]

        self._store_batches("queries", list(inputs), embed_batch, self._batch_size)

    def _load_vision(self) -> None:
        with get_usage().time_stage("loading"):
            self.encoder.load_vision()
