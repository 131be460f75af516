"""Compare saved runs of one benchmark."""

import filecmp
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from stt_lib.errors import SttError
from stt_lib.evaluation.metrics import TREC, find_truncated_metrics
from stt_lib.evaluation.provenance import describe_data_mismatch
from stt_lib.evaluation.runs import Run, load_run, redact_run
from stt_lib.evaluation.scoring import score_predictions
from stt_lib.evaluation.summaries import (
    RANKING_HASH,
    compute_fingerprints,
    compute_values,
    hash_rankings,
    list_metrics,
    summarize,
)
from stt_lib.types import escape_surrogates


def load_comparable_runs(sources: Sequence[str | Path], benchmark: Any = None, **options: Any) -> dict[str, Run]:
    """Load runs of one benchmark, each named by the shortest suffix of its path that is unique.

    A file of predictions is scored on `benchmark`, with the `options` of `score`, or else on a saved run's queries.
    """
    paths = [Path(os.path.abspath(os.path.expanduser(source))) for source in sources]
    if len(set(paths)) < max(2, len(paths)):
        raise SttError("Give two or more runs, each once. The first is the baseline.")
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(paths):
        length += 1
    loaded = {path: load_run(path) for path in paths if not path.is_file()}
    # An earlier release did not store each query's exclusions, and a redacted run has them only as hashes.
    complete_runs = [run for run in loaded.values() if "depth" in run.record and not run.record.get("redacted")]
    for path in filter(Path.is_file, paths):
        if not benchmark and not complete_runs:
            raise SttError(f"Say which benchmark or table {path.name} is to be scored on, with --benchmark.")
        source = benchmark or replace(complete_runs[0].benchmark, gallery=())
        loaded[path] = score_predictions(source, path, **options)
    runs = {escape_surrogates(Path(*path.parts[-length:]).as_posix()): loaded[path] for path in paths}
    if any(run.record.get("redacted") for run in runs.values()):
        runs = {name: redact_run(run) for name, run in runs.items()}
    (baseline_name, baseline), *other_runs = runs.items()
    if not baseline.benchmark.labelled:
        raise SttError(f"{baseline.benchmark.name} has no public labels to compare on. Use its validation split.")
    for name, run in other_runs:
        if mismatch := _describe_mismatch(baseline, run):
            sizes = (f"{len(side.rankings):,} queries of {side.benchmark.label}" for side in (baseline, run))
            raise SttError(
                f"{baseline_name} and {name} differ in their {mismatch}: {' against '.join(sizes)}. "
                "Evaluate both on the same benchmark and images, with the same --limit."
            )
    return runs


def compare_runs(runs: Mapping[str, Run], by: Sequence[str] = ()) -> pd.DataFrame:
    """Summarize `runs` against the first, in the metrics that all have. `by` names columns of categories."""
    # A run of format version 1 has no extra columns, so it takes those of the other runs.
    extras = {query.id: query.extra for run in runs.values() for query in run.benchmark.queries if query.extra}
    baseline_name, baseline = next(iter(runs.items()))
    frames = []
    for name, run in runs.items():
        queries = tuple(replace(query, extra=extras.get(query.id, {})) for query in run.benchmark.queries)
        values = compute_values(replace(run.benchmark, queries=queries, metrics=(), kinds={}), run.rankings)
        values[RANKING_HASH] = hash_rankings(run.rankings)
        truncated = find_truncated_metrics(run.benchmark, run.rankings, run.depth)
        stored_values = {metric: run.values[metric] for metric in list_metrics(run.values) if metric not in truncated}
        frames.append(values.assign(**stored_values, benchmark=baseline.benchmark.label, system=name))
    values = pd.concat(frames, join="inner", ignore_index=True)
    metrics = [metric for metric in dict.fromkeys((*baseline.benchmark.metrics, *TREC)) if metric in values]
    ignored = (*list_metrics(values), "benchmark", "system", RANKING_HASH)
    columns = {str(name).lower(): name for name in values if name not in ignored}
    if unknown := [name for name in by if name.lower() not in columns]:
        raise SttError(f"These runs have no column {unknown[0]!r}. Choose from: {', '.join(columns.values())}.")
    categories = list(dict.fromkeys(columns[name.lower()] for name in by))
    return summarize(values, [*categories, "system"], metrics=metrics, baseline=baseline_name)


def _describe_mismatch(first: Run, second: Run) -> str:
    """Say how the data of two runs differ. Where a run stores no data hashes, its label and files are compared."""
    first_data, second_data = (run.record.get("data", {}) for run in (first, second))
    labels_differ = not (first_data and second_data) and first.benchmark.label != second.benchmark.label
    if labels_differ or _hash_queries(first) != _hash_queries(second):
        return "queries, targets or gallery"
    if not (first_data.get("pictures") and second_data.get("pictures")):
        first_paths, second_paths = _find_image_files(first), _find_image_files(second)
        if not all(filecmp.cmp(path, second_paths.get(item_id, path)) for item_id, path in first_paths.items()):
            return "images, under the same names"
    return describe_data_mismatch(first_data, second_data)


def _hash_queries(run: Run) -> dict[str, str]:
    return dict(zip(run.values["query"], compute_fingerprints(run.benchmark, {}), strict=True))


def _find_image_files(run: Run) -> dict[str, Path]:
    return {item.id: item.path for item in run.benchmark.gallery if item.path.is_file()}
