"""Seconds by stage, measured on the same calls that a run makes. Run timings on an idle machine."""

import hashlib
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from stt_lib import Benchmark, Data, Index, Item, Models, Query, record_usage
from stt_lib.report import (
    Cache,
    MethodSpec,
    Settings,
    find_method,
    get_cache_directory,
    get_package_versions,
    hash_source_code,
    make_shuffle_key,
    rank_queries,
    write_atomically,
)

STAGES = ["captions", "judging", "texts", "references", "gallery", "ranking"]
"""All stages except the loading of models."""
MODEL_CALL_COUNTS = ("captions generated", "texts embedded", "views embedded", "choices made")
RANKING_DEPTH = 50
MAX_TIMED_IMAGES = 6
MAX_QUERIES_PER_GROUP = 4  # a large group would hide the cost of its reference


def time_queries(
    benchmark: Benchmark, methods: Sequence[MethodSpec], settings: Settings, groups: int = 4, afresh: bool = False
) -> pd.DataFrame:
    """Seconds by stage for the first queries of `groups` groups, in the `state` "cold" and "cached".

    Cold is a new query on an indexed gallery, with the models loaded. A group's queries run as one batch and share its
    time equally. Unless `afresh`, an earlier measurement under the same conditions is reused.
    """
    queries_by_group = defaultdict(list)
    for query in benchmark.queries:
        queries_by_group[query.group].append(query)
    selected_groups = sorted(queries_by_group, key=make_shuffle_key)[:groups]
    subsets = [benchmark.only(queries_by_group[group][:MAX_QUERIES_PER_GROUP]) for group in selected_groups]
    workload = [(len(s.gallery), [(q.id, q.group, q.instruction) for q in s.queries]) for s in subsets]
    models, rows = Models(settings), []

    def time_method(method: MethodSpec, warm_up: bool) -> list[dict[str, Any]]:
        if warm_up:  # a model's first forward pass is slower than the rest
            _time_group(subsets[0].only(subsets[0].queries[:1]), method, models)
        return [row for subset in subsets for row in _time_group(subset, method, models)]

    for position, method in enumerate(map(find_method, methods)):
        key = [method.name, method.source_hash, repr(method.get_arguments(settings)), workload]
        rows += memoize_measurement(key, models, partial(time_method, method, warm_up=position == 0), afresh)
    timings = pd.DataFrame(rows).assign(benchmark=benchmark.label, task="", hardware=models.hardware.describe())
    return timings.assign(seconds=timings[STAGES].sum(axis=1))


def time_indexing(benchmark: Benchmark, settings: Settings) -> float:
    """The seconds that it takes to embed the M views of one new image."""
    items = select_timed_images(benchmark)
    with use_empty_cache(Index(items, Models(settings))) as index, record_usage() as usage:
        index.get_views(settings.m)
    return sum(usage.seconds[stage] for stage in STAGES) / len(items)


def select_timed_images(benchmark: Benchmark) -> tuple[Item, ...]:
    """The images on which indexing is timed. A small gallery gives fewer, so that a demonstration stays short."""
    return benchmark.gallery[: min(MAX_TIMED_IMAGES, 1 + len(benchmark.gallery) // 20)]


@contextmanager
def use_empty_cache(index: Index) -> Iterator[Index]:
    """A copy of `index` on an empty cache. The models stay loaded, and the embeddings in memory stay there."""
    with tempfile.TemporaryDirectory() as directory:
        cold_index = copy(index)
        cold_index.models = replace(index.models, cache=Cache(Path(directory)))
        yield cold_index


def profile_ranking(method: MethodSpec, queries: Sequence[Query], index: Index) -> tuple[dict[str, float], int]:
    """Rank `queries`, and return the seconds of each stage and the number of model calls."""
    with record_usage() as usage:
        rank_queries(find_method(method), Data(queries, index), RANKING_DEPTH)
    return {stage: usage.seconds[stage] for stage in STAGES}, sum(usage.counts[name] for name in MODEL_CALL_COUNTS)


def memoize_measurement(key: object, models: Models, measure: Callable[[], Any], afresh: bool) -> Any:
    """The result of `measure()`, which is stored under `key` and the settings, hardware, packages and code."""
    settings = models.settings
    conditions = [
        settings.model_dump(mode="json", exclude={"seed"}),
        settings.prompts and Path(settings.prompts).expanduser().read_text(encoding="utf-8"),
        models.features.encoder.get_identity(),
        models.hardware.describe(),
        {name: version for name, version in get_package_versions().items() if name != "commit"},
        hash_source_code(),
        [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))],
    ]
    digest = hashlib.sha256(json.dumps([key, conditions], default=str).encode()).hexdigest()
    path = get_cache_directory() / "timings-v1" / f"{digest[:32]}.json"
    if afresh or not path.exists():
        measurement = measure()
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(measurement))
    return json.loads(path.read_text())


def _time_group(subset: Benchmark, method: MethodSpec, models: Models) -> list[dict[str, Any]]:
    index, rows = Index(subset.gallery, models), []
    _load_gallery(method, subset.queries[0], index)
    with use_empty_cache(index) as cold_index:
        for state in ("cold", "cached"):
            seconds, call_count = profile_ranking(method, subset.queries, cold_index)
            row = {stage: total / len(subset.queries) for stage, total in seconds.items()}
            row |= {"system": find_method(method).name, "state": state, "model calls": call_count}
            rows += [row | {"query": query.id, "group": query.group} for query in subset.queries]
    return rows


def _load_gallery(method: MethodSpec, query: Query, index: Index) -> None:
    """Load the gallery's embeddings and the models, which are not part of a query's cost."""
    settings = index.models.settings
    requirements = find_method(method).get_requirements(settings, all(item.is_clip for item in index.items))
    if requirements.regions:
        index.get_regions()
    if requirements.views:
        index.get_views(settings.m)
    profile_ranking(method, [query], index)
    if requirements.mllm and not settings.captions:
        index.models.querying.mllm.clear_image_cache()
