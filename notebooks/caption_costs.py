"""The latency, throughput and memory of a search by text. Each system is measured in its own process."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from typing import Any

import pandas as pd
import psutil
import torch

from stt_lib import Benchmark, Index, Item, Models, Query, SttError, record_usage
from stt_lib.report import Settings, find_method, sample_queries
from timing import memoize_measurement, profile_ranking, select_timed_images, use_empty_cache

WITH_VISION = "text, vision tower loaded"
"""The dual encoder as the paper measures it. A text query never uses the vision tower."""


def footprints(
    benchmark: Benchmark, systems: Sequence[str], settings: Settings, count: int, afresh: bool = False
) -> pd.DataFrame:
    """A row for each system and each of `count` queries, with its latency `ms` and the system's throughput and memory.

    The gallery's index is in memory and every query is new. Memory is the peak resident size of the process.
    """
    queries, models, rows = sample_queries(benchmark, count).queries, Models(settings), []
    for system in systems:
        profile_ranking(system.partition(",")[0], queries[:1], Index(benchmark.gallery, models))  # fills the cache
        key = ["footprint", system, [query.text for query in queries], len(benchmark.gallery)]
        measure = partial(_measure_in_subprocess, system, queries, benchmark.gallery, settings)
        measurement = memoize_measurement(key, models, measure, afresh)
        labels = {"benchmark": benchmark.label, "system": system, "task": "", "hardware": models.hardware.describe()}
        for query, milliseconds in zip(queries, measurement["ms"], strict=True):
            rows.append(labels | measurement | {"query": query.id, "group": query.group, "ms": milliseconds})
    return pd.DataFrame(rows)


def indexing_costs(benchmark: Benchmark, methods: Sequence[str], settings: Settings) -> pd.Series:
    """The seconds that it takes to index one new image, by method. The captioning is timed once, for all methods."""
    items, costs = select_timed_images(benchmark), {}
    settings = settings.but(captions=None)  # replayed captions would cost nothing
    caption_methods = [name for name in methods if find_method(name).get_requirements(settings).gallery_captions]
    with use_empty_cache(Index(items, Models(settings))) as captioned_index:
        with record_usage() as captioning:
            if caption_methods:
                captioned_index.models.querying.gallery_captions(items)
        for method in methods:
            with use_empty_cache(Index(items, Models(settings))) as index:
                index.models.cache.merge_from(captioned_index.models.cache)
                seconds, _ = profile_ranking(method, benchmark.queries[:1], index)
            caption_seconds = captioning.seconds["captions"] if method in caption_methods else 0
            costs[method] = (caption_seconds + seconds["gallery"] + seconds["texts"]) / len(items)
    return pd.Series(costs)


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """Return the result, and the peak resident MB of the process.

    The memory is sampled 20 times a second, because a child's own peak counter starts from its parent's.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        try:
            process = psutil.Process(executor.submit(os.getpid).result())
            future, peak_bytes = executor.submit(function, *arguments), 0
            while not future.done():
                peak_bytes = max(peak_bytes, process.memory_info().rss)
                time.sleep(0.05)
            return future.result(), peak_bytes / 1e6
        except BrokenExecutor, psutil.NoSuchProcess:
            raise SttError("The measuring process was killed. Is there enough memory?") from None


def _measure_in_subprocess(*arguments: Any) -> dict[str, Any]:
    measurement, peak_megabytes = run_in_subprocess(_measure_system, *arguments)
    return measurement | {"peak MB": peak_megabytes}


def _measure_system(
    system: str, queries: Sequence[Query], gallery: Sequence[Item], settings: Settings
) -> dict[str, Any]:
    measurement: dict[str, Any] = {"imports MB": psutil.Process().memory_info().rss / 1e6}
    index, method = Index(gallery, Models(settings)), system.partition(",")[0]
    if system == WITH_VISION:  # memory-mapped weights become resident only when they are used
        with use_empty_cache(Index(gallery[:1], index.models)) as image_index:
            image_index.get_views(1)
    profile_ranking(method, queries[:1], index)

    def time_batch(batch: Sequence[Query]) -> float:
        with use_empty_cache(index) as cold_index:
            return sum(profile_ranking(method, batch, cold_index)[0].values())

    time_batch(queries[:3])  # a model's first forward pass is slower than the rest
    measurement["ms"] = [1000 * time_batch([query]) for query in queries]
    measurement["queries a second"] = len(queries) / time_batch(queries)
    if index.models.hardware.device.startswith("cuda"):
        measurement["GPU MB"] = torch.cuda.max_memory_allocated() / 1e6
    return measurement
