"""From per-query values to means with intervals.

A DataFrame of values has a row for each query, system and seed, and a column of percentages for each metric.
"""

import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import pandas as pd

from stt_lib.datasets.names import normalize_name, redact_paths
from stt_lib.errors import SttError, format_names
from stt_lib.evaluation.intervals import Estimate, compute_macro_mean, estimate_mean
from stt_lib.evaluation.metrics import TREC, compute_metric, is_macro_averaged, parse_metric
from stt_lib.evaluation.provenance import hash_json
from stt_lib.evaluation.redaction import redact_queries
from stt_lib.types import Benchmark, Query, Ranking, escape_surrogates

MEAN = "mean"
GAIN_COLUMNS = ("gain", "gain_low", "gain_high")
STATISTIC_COLUMNS = ("metric", *Estimate._fields, "baseline", *GAIN_COLUMNS, "queries", "groups")
KEY_COLUMNS = ["query", "group", "task"]
SCORED_BY = "scored by"  # in a suite's values: the headline metric of each query's task
FINGERPRINT = "fingerprint"  # distinguishes two benchmarks with the same label
RANKING_HASH = "ranking hash"  # distinguishes identical systems from systems that tie
_RUN_COLUMNS = ("seed", "run", FINGERPRINT, RANKING_HASH)
_RESERVED_COLUMNS = {*KEY_COLUMNS, *_RUN_COLUMNS, "benchmark", "text", "method", "system", SCORED_BY}


def get_extra_columns(query: Query) -> dict[str, object]:
    """Return `query.extra`, renaming any column that would be taken for a metric or a reserved column."""
    columns = {escape_surrogates(name).replace("@", " at "): value for name, value in query.extra.items()}
    return {f"{name}_" if name in _RESERVED_COLUMNS else name: value for name, value in columns.items()}


def describe_query(benchmark: Benchmark, query: Query) -> dict[str, object]:
    """Return the columns that describe `query` in a DataFrame of values."""
    columns = {"benchmark": benchmark.label, "query": query.id, "group": redact_paths(query.group), "task": query.task}
    columns |= {"text": query.text} | get_extra_columns(query)
    return columns | {SCORED_BY: benchmark.kinds[query.task]} if benchmark.kinds else columns


def compute_values(benchmark: Benchmark, rankings: Sequence[Ranking]) -> pd.DataFrame:
    """Return a row for each query, with the benchmark's metrics and those of `TREC` in percent."""
    metrics = dict.fromkeys((*benchmark.metrics, *TREC)) if benchmark.labelled else {}
    rows = []
    for query, ranking in zip(benchmark.queries, rankings, strict=True):
        row = describe_query(benchmark, query)
        for metric in metrics:
            query_metric = benchmark.get_metric_name(query, metric)
            row[metric] = 100 * compute_metric(query_metric, query, ranking, benchmark.main_target_only)
        rows.append(row)
    return pd.DataFrame(rows)


def compute_fingerprints(benchmark: Benchmark, data: Mapping[str, Any]) -> list[str]:
    """For each query: a hash of its annotations, then the size and the two hashes of `data` (as in run.json)."""
    data_parts = [str(data.get(key) or "")[:10] for key in ("queries", "sha256", "pictures")]
    fingerprints = []
    for query in redact_queries(benchmark):  # so that a redacted run has the fingerprints of its original
        ids = [query.reference.id if query.reference else "", *query.targets]
        reference, *targets = (posixpath.splitext(normalize_name(redact_paths(item_id)))[0] for item_id in ids)
        fingerprints.append("/".join([hash_json([reference, query.text, sorted(targets)])[:10], *data_parts]))
    return fingerprints


def hash_rankings(rankings: Sequence[Ranking]) -> list[str]:
    redact = cache(redact_paths)  # as a saved run spells its ids
    return [hash_json(list(map(redact, ranking.ids)))[:10] for ranking in rankings]


def list_metrics(values: pd.DataFrame) -> list[str]:
    return [column for column in values if "@" in str(column)]


def compute_mean(values: pd.DataFrame, metric: str) -> float:
    """Return the mean of `metric` over one system's `values`."""
    if is_macro_averaged(metric):
        return compute_macro_mean(values[metric], values["task"])
    return float(values[metric].mean())


def compute_means(values: pd.DataFrame) -> dict[str, float]:
    """Return the content of metrics.json: each metric's mean and, if there are several tasks, `METRIC/TASK`."""
    means = {metric: compute_mean(values, metric) for metric in list_metrics(values)}
    if values["task"].nunique() > 1:
        for task, rows in values.groupby("task", sort=False):
            means |= {f"{metric}/{task}": float(rows[metric].mean()) for metric in list_metrics(values)}
    return {name: round(mean, 4) for name, mean in means.items() if not math.isnan(mean)}


def summarize(
    values: pd.DataFrame,
    by: str | Sequence[str] | None = None,
    *,
    metrics: Sequence[str] | None = None,
    baseline: Any = None,
) -> pd.DataFrame:
    """Return a row for each system and metric: `value`, `low`, `high`, and the numbers of `queries` and `groups`.

    `by` names the columns that identify a row: by default `system`, or else `method`. Seeds are averaged within each
    query. With a `baseline`, `gain`, `gain_low` and `gain_high` give the paired difference from that system. If it
    names only some columns of `by`, the others are categories, and each category has its own baseline.
    """
    by = [by] if isinstance(by, str) else list(by or ["system" if "system" in values else "method"])
    metrics = [metrics] if isinstance(metrics, str) else list(metrics or list_metrics(values))
    values = _validate_values(values, by, metrics)
    systems = group_by_labels(values, by)
    means = {key: _average_seeds(rows, metrics, by) for key, rows in systems.items()}
    baseline_labels = {} if baseline is None else _find_baseline(baseline, list(systems))
    metrics = [metric for metric in metrics if values[metric].notna().any()] or metrics  # a tag may have no query
    label_columns = [f"{name}_" if name in STATISTIC_COLUMNS else name for name in by]
    summary = []
    for key, rows in systems.items():
        baseline_key = tuple(baseline_labels.get(index, label) for index, label in enumerate(key))
        if baseline_key not in systems:
            raise SttError(f"The baseline {baseline!r} has no values to pair with {_join(key)}. Run it there too.")
        if baseline_key != key:
            _check_paired(rows, systems[baseline_key], metrics, f"{_join(key)} and the baseline {_join(baseline_key)}")
        baseline_means = _align_queries(means[baseline_key], means[key])
        labels = {"benchmark": rows["benchmark"].iloc[0], **dict(zip(label_columns, key, strict=True))}
        for metric in metrics:
            estimate, index = _estimate_metric(means[key][metric]), means[key][metric].dropna().index
            row = labels | {"metric": metric} | estimate._asdict()
            if baseline_labels:
                gain = _make_zero_gain(estimate)
                if baseline_key != key:
                    gain = _estimate_gain(means[key][metric], baseline_means[metric], rows, systems[baseline_key])
                row |= {"baseline": _join(baseline_labels.values()), **dict(zip(GAIN_COLUMNS, gain, strict=True))}
            summary.append(row | {"queries": len(index), "groups": len(index.unique("group"))})
    return pd.DataFrame(summary)


def difference(first: pd.DataFrame, second: pd.DataFrame, metric: str) -> Estimate:
    """Estimate the paired difference of two systems, `first` minus `second`, on the queries that both have."""
    _check_same_benchmark(pd.concat([first, second]))
    means = _average_seeds(first, [metric])
    return _estimate_gain(means[metric], _align_queries(_average_seeds(second, [metric]), means)[metric], first, second)


def level(values: pd.DataFrame, metric: str) -> Estimate:
    """Estimate one system's mean."""
    return _estimate_metric(_average_seeds(values, [metric])[metric])


def group_by_labels(values: pd.DataFrame, columns: Sequence[str]) -> dict[tuple[Any, ...], pd.DataFrame]:
    """Group rows by `columns`, in order of appearance. In a key, a missing label is None and a list is text."""
    groups = values.groupby([_make_hashable(values[name]) for name in columns], sort=False, dropna=False)
    return {tuple(None if pd.isna(label) else label for label in key): rows for key, rows in groups}


def split_by_task(values: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return a suite's values by task, and all of them under `MEAN`. Any other benchmark has only `MEAN`."""
    tasks = {str(task): rows for task, rows in values.groupby("task", sort=False)} if SCORED_BY in values else {}
    return (tasks if len(tasks) > 1 else {}) | {MEAN: values}


def compute_random_baseline(benchmark: Benchmark, metric: str) -> float:
    """Return the expected value of `metric` for a random ranking, in percent."""
    gallery_ids, expectations = {item.id for item in benchmark.gallery}, []
    for query in benchmark.queries:
        measure, k, _ = parse_metric(benchmark.get_metric_name(query, metric))
        pool = query.subset if measure == "Rsubset" else query.candidates or gallery_ids
        n, target_count = len(pool) - sum(item_id in pool for item_id in set(query.exclude)), len(query.targets)
        ranks = range(1, min(k, n) + 1)
        if measure == "mAP":  # P(a target at this rank) times the expected precision given that
            precisions = ((1 + (rank - 1) * (target_count - 1) / max(n - 1, 1)) / rank for rank in ranks)
            expectations.append(target_count / n * sum(precisions) / min(k, target_count))
        elif measure == "nDCG":
            discounts = [1 / math.log2(rank + 1) for rank in ranks]
            expectations.append(target_count / n * sum(discounts) / sum(discounts[:target_count]))
        elif measure == "MRR":  # the first target is at this rank, and the others follow it
            total = sum(math.comb(n - rank, target_count - 1) / rank for rank in ranks)
            expectations.append(total / math.comb(n, target_count))
        else:
            miss_count = n - (1 if benchmark.main_target_only else target_count)
            expectations.append(1 - math.comb(miss_count, len(ranks)) / math.comb(n, len(ranks)))
    tasks = [query.task if is_macro_averaged(metric) else "" for query in benchmark.queries]
    return 100 * compute_macro_mean(expectations, tasks)


def _validate_values(values: pd.DataFrame, by: list[str], metrics: list[str]) -> pd.DataFrame:
    """Return a copy of `values` with the labels in `by` filled in. Refuse absent columns and mixed benchmarks."""
    if values.empty or not metrics:
        raise SttError("There is nothing to summarize. Give the values of runs on a benchmark that has targets.")
    if absent := [name for name in (*by, *metrics) if name not in values]:
        raise SttError(f"There is no column {absent[0]!r}. Choose from: {_join(values)}.")
    values = values.reset_index(drop=True)
    if "system" in by and "method" in values:  # `run.values` has no system
        values["system"] = values["system"].astype(object).fillna(values["method"])
    if "task" in by and "task_" in values and not values["task"].any():  # a table's extra column of that name
        values["task"] = values["task_"]
    if "benchmark" not in by and len(labels := values["benchmark"].unique()) > 1:
        raise SttError(
            f"These values are from different benchmarks: {format_names(list(map(repr, labels)), 3)}. "
            f"Run every system on the same queries, or pass by={['benchmark', *by]} for rows of each."
        )
    _check_same_benchmark(values)
    return values


def _check_same_benchmark(values: pd.DataFrame) -> None:
    """Refuse values that share a label if their fingerprints show different queries, targets or images."""
    if FINGERPRINT not in values:
        return
    rows = values[["benchmark", "query", FINGERPRINT]].dropna().drop_duplicates()
    rows = rows[rows.duplicated(["benchmark", "query"], keep=False)]
    if rows.empty:
        return
    parts = rows[FINGERPRINT].str.split("/", expand=True)
    rows[["queries or targets", "size", "galleries", "images"]] = parts.mask(parts == "").to_numpy()
    # A subset of the queries has other data hashes than the full set, so those are compared at equal size only.
    for subject, scope in {"queries or targets": "query", "galleries": "size", "images": "size"}.items():
        if (is_mixed := rows.groupby(["benchmark", scope])[subject].nunique() > 1).any():
            raise SttError(
                f"These values are all labelled {is_mixed.idxmax()[0]!r}, but are of different {subject}. Run every "
                "system on the same data, or give each data set its own `benchmark` label and add that to `by`."
            )


def _make_hashable(column: pd.Series) -> pd.Series:
    """Convert non-scalar cells, such as the lists of a sweep, to text."""
    is_scalar = pd.api.types.is_scalar
    return column.map(lambda cell: cell if is_scalar(cell) else str(cell)) if column.dtype == object else column


def _find_baseline(baseline: Any, keys: list[tuple[Any, ...]]) -> dict[int, Any]:
    """Return the baseline's labels by their index in `by`, for the rightmost match among `keys`."""
    for labels in (baseline if isinstance(baseline, tuple) else (baseline,), (str(baseline),)):
        for start in reversed(range(len(keys[0]) - len(labels) + 1)):
            if any(key[start : start + len(labels)] == labels for key in keys):
                return dict(enumerate(labels, start))
    names = format_names(list(map(_join, keys)))
    raise SttError(f"The baseline {baseline!r} is not among the systems compared: {names}. Add it, or choose another.")


def _check_paired(first: pd.DataFrame, second: pd.DataFrame, metrics: list[str], subject: str) -> None:
    # A fingerprint covers the text, which a redacted run has only as a hash.
    text_columns = [] if FINGERPRINT in first and second[FINGERPRINT].notna().all() else ["text"]
    columns = [name for name in ("query", "task", "benchmark", *text_columns) if name in first]
    tables = [(rows[columns].fillna("").to_numpy(), rows[metrics].notna()) for rows in (first, second)]
    for metric in metrics:
        first_keys, second_keys = (set(map(tuple, keys[has_value[metric]])) for keys, has_value in tables)
        if first_keys and second_keys and first_keys != second_keys:
            raise SttError(
                f"{subject} have {metric} on different queries: {len(first_keys):,} and {len(second_keys):,}, with "
                f"{len(first_keys & second_keys):,} in common. Run both on the same queries, or pass no baseline."
            )


def _average_seeds(values: pd.DataFrame, metrics: list[str], by: Sequence[str] = ()) -> pd.DataFrame:
    """Return each query's mean over seeds. Refuse rows of one query that differ in more than the seed."""
    if values.duplicated("query").any():
        values = values.reset_index(drop=True).apply(_make_hashable).drop_duplicates()
        varies = values.groupby(["query", "task"], dropna=False).nunique(dropna=False).max() > 1
        is_repeated = values.duplicated([name for name in ("query", "task", "seed") if name in values]).any()
        if is_repeated or any(varies.get(name) for name in ("run", "method", "system")):
            ignored = {*metrics, *list_metrics(values), *_RUN_COLUMNS, "text", "group"}
            columns = [name for name in varies.index[varies] if name not in ignored]
            hint = f"Pass by={[*by, *columns]}" if by else "Select one system"
            raise SttError(
                f"Several runs would be averaged as one: they differ in {_join(columns)}. {hint}."
                if columns
                else "Several runs would be averaged as one. Name each, as in run.values.assign(system='mine')."
            )
    return values.astype(dict.fromkeys(metrics, float)).groupby(KEY_COLUMNS, dropna=False)[metrics].mean()


def _align_queries(means: pd.DataFrame, like: pd.DataFrame) -> pd.DataFrame:
    """Reindex `means` as `like`, by query and task. The groups are ignored, since either side's may be redacted."""
    by_query = means.groupby(level=["query", "task"], dropna=False).mean()
    return by_query.reindex(like.index.droplevel("group")).set_axis(like.index)


def _estimate_gain(means: pd.Series, baseline_means: pd.Series, *systems: pd.DataFrame) -> Estimate:
    """Estimate a paired difference. It is exactly 0 if both `systems` have the same rankings and metric values.

    Different systems that tie on every query keep their interval, since other queries might separate them.
    """
    if (means - baseline_means).abs().max() < 1e-9:
        columns = list(dict.fromkeys(["query", RANKING_HASH, means.name, *list_metrics(systems[0])]))
        query_ids = set.intersection(*(set(rows["query"]) for rows in systems))
        tables = [
            rows[rows["query"].isin(query_ids)].reindex(columns=columns).to_numpy(object, na_value="")
            for rows in systems
        ]
        if set(map(tuple, tables[0])) == set(map(tuple, tables[1])):
            return _make_zero_gain(_estimate_metric(means))
    return _estimate_metric(means, baseline_means)


def _make_zero_gain(estimate: Estimate) -> Estimate:
    return Estimate(*(number - number for number in estimate))  # NaN where `estimate` has no interval


def _estimate_metric(values: pd.Series, baseline: pd.Series | None = None) -> Estimate:
    """Estimate the mean of `values`, or of `values - baseline`, within the limits that their range implies."""
    metric, observed = str(values.name), pd.concat([values, baseline])
    is_percentage = observed.max() <= 100 + 1e-9 and ("@" in metric or "%" in metric or observed.max() == 100)
    low, high = (-math.inf, math.inf) if observed.min() < 0 else (0, 100 if is_percentage else math.inf)
    if baseline is not None:
        values, low = values - baseline, -high
    groups, tasks = (values.index.get_level_values(name) for name in ("group", "task"))
    return estimate_mean(values, groups, tasks if is_macro_averaged(metric) else [""] * len(values), (low, high))


def _join(labels: Iterable[Any]) -> str:
    return ", ".join(map(str, labels))
