"""What feeds an accelerator: the input pipeline alone, and indexing against the bare forward pass."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from stt_lib import Item, configure
from stt_lib.inference.image_batches import EmbeddingJob, embed_jobs
from stt_lib.models.encoders.openclip import OpenClipEncoder
from stt_lib.models.encoders.openclip_vit import OpenClipVitEncoder
from stt_lib.models.hardware import Hardware, select_hardware
from stt_lib.support.staleness import hash_file
from tools.bench.measurement import Job, Row, measure_seconds
from tools.bench.random_models import save_random_clip

VIEW_COUNT = 10


class NullEncoder(OpenClipVitEncoder):
    """CLIP's preprocessing for an accelerator, with no model behind it."""

    def __init__(self) -> None:
        super().__init__("openai-l14", Hardware("null", "float32"), "auto")

    def embed_views(self, views: Sequence[np.ndarray]) -> torch.Tensor:
        return torch.ones(len(np.stack(views)), 1)


class ViewDataset(Dataset):
    """The same views in uint8, from a plain `Image.open`."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._items, self._encoder = items, NullEncoder()

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self._items[index].path).convert("RGB")
        return np.stack(self._encoder.prepare_views(image, str(index), range(VIEW_COUNT)))


def measure_pipeline(job: Job) -> Iterator[Row]:
    """Restrict the process to 1, 2, 4... cores, which needs Linux. The baseline has a worker process for each."""
    cores = sorted(os.sched_getaffinity(0))
    try:
        for core_count in sorted({2**power for power in range(len(cores).bit_length())} | {len(cores)}):
            os.sched_setaffinity(0, cores[:core_count])
            yield _measure_pipeline(job, core_count)
    finally:
        os.sched_setaffinity(0, cores)


def _measure_pipeline(job: Job, core_count: int) -> Row:
    items = job.copy_images(job.scale_count(128) * core_count)
    jobs = [EmbeddingJob(b"", item, hash_file(item.path), list(range(VIEW_COUNT))) for item in items]
    # A fork of this multi-threaded process can crash, and a fork server would keep the first affinity.
    # The spawned workers persist, so the second repeat does not include their imports.
    loader = DataLoader(
        ViewDataset(items), 8, num_workers=core_count, multiprocessing_context="spawn", persistent_workers=True
    )
    encoder, settings = NullEncoder(), configure(batch_size=256)
    seconds = measure_seconds(
        lambda: sum(map(len, loader)), lambda: list(embed_jobs(jobs, encoder, settings)), repeats=2
    )
    baseline, ours = (1000 * value / len(items) / VIEW_COUNT for value in seconds)
    return Row(f"The input pipeline against DataLoader, cores: {core_count}", baseline, ours, "ms a view")


def measure_indexing(job: Job) -> Iterator[Row]:
    """From files to the cache. The baseline is open_clip's forward pass on one batch that is on the device already."""
    name = (
        save_random_clip(job.temporary_directory / "clip")
        if job.random_weights
        else (job.encoders or ["openai-l14"])[0]
    )
    hardware = select_hardware()
    baseline = OpenClipEncoder(name, hardware, "auto")
    pixels = torch.randn(hardware.batch_size, 3, baseline.side, baseline.side).to(hardware.device, hardware.dtype)
    batch_count = job.scale_count(20)
    measure_seconds(lambda: baseline.embed_pixels(pixels))
    [forward_seconds] = measure_seconds(lambda: [baseline.embed_pixels(pixels) for _ in range(batch_count)])
    forward_time = 1000 * forward_seconds / batch_count / len(pixels)

    def index_images(items: Sequence[Item], view_count: int) -> float:
        features = job.create_models(encoder=name).features
        return measure_seconds(lambda: list(features.index_views(items, view_count)))[0]

    items = job.copy_images(batch_count * hardware.batch_size // 2)
    index_images(items[: hardware.batch_size], 1)
    for view_count in (VIEW_COUNT, 1):
        ours = 1000 * index_images(items, view_count) / len(items) / view_count
        measure = f"Indexing {len(items):,} images at m={view_count}, against the forward pass in {hardware.precision}"
        yield Row(measure, forward_time, ours, "ms a view", 0.8 if view_count == VIEW_COUNT else None)
