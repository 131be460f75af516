"""Evaluate one method on one benchmark."""

import logging
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from stt_lib.errors import NoReferenceError, SttError
from stt_lib.evaluation.loading import load_benchmark
from stt_lib.evaluation.metrics import get_ranking_depth
from stt_lib.evaluation.preflight import check_models
from stt_lib.evaluation.runs import Run, make_run
from stt_lib.index.index import Index
from stt_lib.inference.cached_mllm import get_rejected_settings
from stt_lib.inference.models import Models
from stt_lib.methods.data import Data
from stt_lib.methods.method import MODEL_VALIDATORS, Method
from stt_lib.methods.ranking import rank_queries
from stt_lib.methods.registry import METHODS, MethodSpec, bind_method, configure, dump_settings, find_method
from stt_lib.settings import Settings
from stt_lib.support.usage import record_usage
from stt_lib.types import Benchmark, Ranking, are_all_clips

log = logging.getLogger(__name__)

_FALLBACK_METHOD = "text+not"  # for a query with no reference, as in a search
_E5_PREFIX = "query: "  # E5 models expect it on both sides of a symmetric comparison
_LOADING_ARGUMENTS = {"data_root", "gallery", "columns", "missing", "limit"}


def evaluate(benchmark: Any, method: MethodSpec = "stt", settings: Settings | None = None, **changes: Any) -> Run:
    """Rank every query of a benchmark, and compute its metrics. `changes` are settings, or the method's arguments.

    In place of a `Benchmark`, give what `load_benchmark` takes, with its `gallery`, `columns` and other arguments.
    """
    method, is_object = find_method(method), isinstance(benchmark, Benchmark)
    loading_names = set() if is_object else (_LOADING_ARGUMENTS - method.bound_names) & changes.keys()
    loading_arguments = {name: changes.pop(name) for name in loading_names}
    method, settings = bind_method(method, settings or configure(), changes)
    if not (is_object and benchmark.coverage):  # only `load_benchmark` sets the coverage
        benchmark = load_benchmark(benchmark, settings=settings, **loading_arguments)
    settings = apply_protocol(benchmark, settings)
    return evaluate_method(benchmark, method, build_indexes(benchmark, Models(settings)), settings)


def apply_protocol(benchmark: Benchmark, settings: Settings) -> Settings:
    """`settings`, over the benchmark's defaults. One that contradicts how the benchmark was loaded is refused."""
    explicit = settings.explicit_values
    for name, value in benchmark.protocol.items():
        if explicit.get(name, value) != value:
            raise SttError(f"{name}={explicit[name]} changes the benchmark itself. Give it to load_benchmark or Study.")
    return settings.model_copy(update=benchmark.defaults | benchmark.protocol | explicit)


def build_indexes(benchmark: Benchmark, models: Models) -> list[Index]:
    """An index for each of `benchmark.parts`, since a method may use the statistics of its gallery."""
    return [Index(part.gallery, models) for part in benchmark.parts]


def evaluate_method(benchmark: Benchmark, method: Method, indexes: list[Index], settings: Settings) -> Run:
    """One run on a loaded benchmark. The runs of a sweep share `indexes`."""
    models = indexes[0].models.with_settings(settings)
    requirements = method.get_requirements(settings, are_all_clips(benchmark.gallery))
    _validate_models(list(requirements.sentence_encoders), benchmark)
    if not method.source_hash:
        check_models(requirements, benchmark.queries, benchmark.gallery, models, bool(benchmark.descriptions))
    if "pool" in method.setting_names:  # the pool leads the ranking
        benchmark = replace(benchmark, metrics=(*benchmark.metrics, f"Rpool@{settings.pool}"))
    with record_usage() as usage:
        rankings, fallback_ids = _rank_benchmark(benchmark, method, indexes, settings)
    _validate_models([(use.role, use.setting) for use in usage.models.values()], benchmark)
    checkpoints = usage.describe_models(settings.encoder)

    if 0 < (count := sum(not query.reference for query in benchmark.queries)) < len(benchmark.queries):
        caveat = f"{count:,} with no reference, ranked by the text alone"  # for every method, so they share a label
        benchmark = replace(benchmark, caveats=tuple(dict.fromkeys((*benchmark.caveats, caveat))))
    if benchmark.descriptions:
        with record_usage() as labelling:  # which is no cost of the method's
            benchmark = add_semantic_labels(benchmark, models)
        checkpoints |= labelling.describe_models()
    if truncated_count := len(usage.truncated_texts):
        log.warning("%d texts were longer than the encoder reads, and were cut.", truncated_count)
    record = {
        "method": method.name,
        "parameters": _convert_to_json(method.get_arguments(settings)),
        "source": method.source_hash or None,
        "calls": _convert_to_json(usage.method_calls),
        "fallback": {"method": _FALLBACK_METHOD, "queries": fallback_ids} if fallback_ids else None,
        "settings": dump_settings(settings) | get_rejected_settings(checkpoints),
        "checkpoints": checkpoints,
        "prompts": dict(sorted(usage.prompts.items())),
        "hardware": {**asdict(models.hardware), "name": models.hardware.describe()},
        "counts": {**usage.counts, "texts truncated": truncated_count},
        "timings": {stage: round(seconds, 3) for stage, seconds in usage.seconds.items()},
    }
    return make_run(benchmark, rankings, list(usage.captions.values()), record, list(usage.judgements.values()))


def _rank_benchmark(
    benchmark: Benchmark, method: Method, indexes: list[Index], settings: Settings
) -> tuple[list[Ranking], list[str]]:
    """Each query's ranking, and the ids of the queries that fell back on their text for lack of a reference."""
    rankings: dict[str, Ranking] = {}
    fallback_ids, depth = [], get_ranking_depth(benchmark)
    for part, index in zip(benchmark.parts, indexes, strict=True):
        composed_queries = [query for query in part.queries if query.reference]
        text_queries = [query for query in part.queries if not query.reference]
        for queries in filter(None, (composed_queries, text_queries)):
            data, query_ids = Data(queries, index, settings), [query.id for query in queries]
            try:
                results = rank_queries(method, data, depth, method.no_match_score)
            except NoReferenceError:
                if not composed_queries:
                    raise
                results = rank_queries(METHODS[_FALLBACK_METHOD], data, depth)
                fallback_ids += query_ids
            rankings.update(zip(query_ids, results, strict=True))
    return [rankings[query.id] for query in benchmark.queries], fallback_ids


def _validate_models(models: list[tuple[str, Any]], benchmark: Benchmark) -> None:
    for role, name in models:
        if role in MODEL_VALIDATORS:
            MODEL_VALIDATORS[role](name, benchmark)


def _convert_to_json(arguments: dict[str, Any]) -> dict[str, Any]:
    return to_jsonable_python(arguments, fallback=repr, inf_nan_mode="strings")


def add_semantic_labels(benchmark: Benchmark, models: Models) -> Benchmark:
    """Model-made labels: an image is related to a query if its mean human caption reaches `judge_threshold` with it."""
    judge, threshold = models.get_sentence_features("judge", models.settings.judge), models.settings.judge_threshold
    ids = np.array([item.id for item in benchmark.gallery], object)
    images = judge.embed_text_means([[_E5_PREFIX + text for text in benchmark.descriptions[name]] for name in ids])
    texts = judge.embed_texts([_E5_PREFIX + query.text for query in benchmark.queries])
    masks = (mask for block in texts.split(1024) for mask in (block @ images.T >= threshold).numpy())
    queries = (replace(query, related=tuple(ids[mask])) for query, mask in zip(benchmark.queries, masks, strict=True))
    return replace(benchmark, queries=tuple(queries))
