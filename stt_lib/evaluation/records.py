"""A record: a notebook's per-query values with their provenance, from which its tables and charts can be redrawn."""

import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from stt_lib.datasets.names import redact_paths
from stt_lib.datasets.spreadsheet import unescape_cell, write_csv
from stt_lib.errors import SttError
from stt_lib.evaluation import provenance
from stt_lib.evaluation.evaluator import apply_protocol
from stt_lib.evaluation.redaction import find_restricted_queries, redact_name
from stt_lib.evaluation.study import Study
from stt_lib.evaluation.summaries import (
    KEY_COLUMNS,
    MEAN,
    RANKING_HASH,
    SCORED_BY,
    compute_random_baseline,
    group_by_labels,
    list_metrics,
)
from stt_lib.methods.registry import dump_settings
from stt_lib.models.hardware import select_hardware
from stt_lib.settings import Settings
from stt_lib.storage.migrations import migrate_record
from stt_lib.support.files import export_folder, make_export_link, results_folder, write_atomically
from stt_lib.types import Benchmark

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Record:
    name: str
    values: pd.DataFrame = field(repr=False)
    about: dict[str, Any] = field(repr=False)
    """The content of NAME.settings.json."""
    notebook: str = ""
    """The notebook that wrote it. Empty for the running notebook."""

    @property
    def metric(self) -> str:
        return str(self.about["metrics"][0])

    @property
    def kinds(self) -> dict[str, str]:
        """The headline metric of each task, if `metric` is a suite's mean of those. Otherwise empty."""
        return dict(self.about.get(SCORED_BY, {}))

    @property
    def links(self) -> dict[str, str]:
        suffixes = {"per-query values": "values.csv", "settings": "settings.json"}
        return {title: make_export_link(f"{self.name}.{suffix}", self.notebook) for title, suffix in suffixes.items()}

    def select(self, where: Mapping[str, Any] | None) -> pd.DataFrame:
        """Return the rows that match `where`, which maps a column to a value or to a list of values."""
        values = self.values
        for column, expected in (where or {}).items():
            values = values[values[column].isin(expected if isinstance(expected, list) else [expected])]
        return values

    def find(self, method: str = "stt", **changes: Any) -> dict[str, Any]:
        """Return the labels of the system that ran `method` with exactly these changes to the settings, or {}."""
        settings = self.about["settings"]
        changes = {name: value for name, value in redact_paths(changes).items() if settings[name] != value}
        for system in self.about["systems"]:
            if (system.get("method"), system.get("changes")) == (method, changes):
                return {name: system["labels"][name] for name in self.about["by"]}
        return {}


def keep(
    name: str,
    values: pd.DataFrame,
    study: Study,
    by: str | Sequence[str] = "system",
    metrics: Sequence[str] | None = None,
    columns: Sequence[str] = (),
) -> Record:
    """Write NAME.values.csv, with a row for each query and a column for each system, and NAME.settings.json.

    `by` names the columns that identify a system, and `columns` further ones that describe a query. Texts are omitted,
    and other annotations that may not be republished are hashed.
    """
    by, benchmark = [by] if isinstance(by, str) else list(by), study.benchmark
    metrics = list(metrics or _select_default_metrics(values, benchmark))
    values = _redact_values(values, benchmark, columns)
    json_columns = [column for column in columns if pd.api.types.infer_dtype(values[column]) != "string"]
    for column in json_columns:  # so that numbers and lists are read back as such
        values[column] = values[column].astype(object).map(partial(json.dumps, default=str), na_action="ignore")
    label_columns = list(dict.fromkeys([*by, "seed"])) if "seed" in values else by
    title_columns = label_columns if "seed" in values and values["seed"].nunique() > 1 else by
    conditions, systems, frames = _describe_conditions(study), [], []
    for key, rows in group_by_labels(values, label_columns).items():
        labels = dict(zip(label_columns, key, strict=True))
        title = ", ".join(_format_label(column, labels[column]) for column in title_columns)
        headings = [f"{title}: {metric}" for metric in metrics] if len(metrics) > 1 else [title]
        systems.append({"columns": headings, "labels": labels} | _describe_system(rows, study, conditions["settings"]))
        systems[-1]["rankings"] = _hash_system_rankings(rows)
        frames.append(rows.set_index([*KEY_COLUMNS, *columns])[metrics].astype(float).set_axis(headings, axis=1))
    table = pd.concat(frames, axis=1).round(6).reset_index()
    path = export_folder() / f"{name}.values.csv"
    write_csv(path, [list(table), *(list(map(_format_cell, row)) for row in table.itertuples(index=False))])

    metadata = {"version": FORMAT_VERSION, "benchmark": values["benchmark"].iloc[0]}
    metadata |= {"commit": provenance.get_package_versions()["commit"], **conditions}
    metadata |= {
        "by": by,
        "columns": list(columns),
        "json columns": json_columns,
        "metrics": metrics,
        "systems": systems,
    }
    metadata["sha256"] = provenance.hash_text_file(path)
    query_ids, tasks = set(table["query"]), set(table["task"])
    queries = [query for query in benchmark.queries if query.id in query_ids]
    if queries and metrics[0] in benchmark.metrics:
        metadata["chance"] = _compute_random_baselines(benchmark.only(queries), metrics[0])
    if benchmark.kinds and metrics[0] == benchmark.metrics[0]:
        metadata[SCORED_BY] = {task: metric for task, metric in benchmark.kinds.items() if task in tasks}
    with write_atomically(export_folder() / f"{name}.settings.json") as scratch:
        scratch.write_text(json.dumps(metadata, indent=1, default=lambda number: number.item()) + "\n", "utf-8")
    return read_record(export_folder(), name)


def read_record(folder: str | Path, name: str) -> Record:
    """Read the record `name` from the directory `folder`. No images or models are needed."""
    path, remedy = Path(folder).expanduser() / f"{name}.values.csv", "run its notebook again"
    metadata_path = path.with_name(f"{name}.settings.json")
    with provenance.read_metadata(metadata_path, FORMAT_VERSION, f"the record {path}", remedy) as stored_metadata:
        metadata = migrate_record(stored_metadata)
        if metadata["sha256"] != provenance.hash_text_file(path):
            raise SttError(f"It has been changed since it was written. Restore it, or {remedy}.")
        with path.open(encoding="utf-8", newline="") as file:
            table = pd.DataFrame(list(csv.reader(file))[1:])
        query_columns, metrics = [*KEY_COLUMNS, *metadata["columns"]], metadata["metrics"]
        queries = table.iloc[:, : len(query_columns)].map(unescape_cell).set_axis(query_columns, axis=1)
        for column in metadata.get("json columns", ()):
            queries[column] = queries[column].map(lambda cell: json.loads(cell or "null"))
        frames = []
        for index, system in enumerate(metadata["systems"]):
            start = len(query_columns) + index * len(metrics)
            cells = table.iloc[:, start : start + len(metrics)].set_axis(metrics, axis=1)
            rows = queries.join(cells.mask(cells == "").astype(float).dropna(how="all"), how="inner")
            # Where an earlier release stored no hash, only the same run counts as the same rankings.
            rows[RANKING_HASH] = system.get("rankings", system.get("run", f"{name}/{index}"))
            frames.append(rows.assign(**system["labels"], benchmark=metadata["benchmark"]))
        values = pd.concat(frames, ignore_index=True)
        if SCORED_BY in metadata:
            values[SCORED_BY] = values["task"].map(metadata[SCORED_BY])
        return Record(name, values, metadata)


def quoted(pattern: str, study: Study, any_data: bool = False) -> Record | None:
    """Find another notebook's record of the study's benchmark. `pattern` is a glob such as "08_ablation/ablation".

    A stale record, made under other conditions than the study's, is refused.
    """
    for path in sorted(results_folder().glob(f"{pattern}.settings.json")):
        record = replace(read_record(path.parent, pattern.partition("/")[2]), notebook=path.parent.name)
        if any_data or record.about["benchmark"] == study.benchmark.label:
            if changes := _list_changed_conditions(record.about, _describe_conditions(study), any_data):
                raise SttError(
                    f"The record {record.notebook}/{record.name} is stale: it differs in {', '.join(changes)}. "
                    "Run its notebook again with these data and settings, or set quote to False."
                )
            for system in record.about["systems"]:
                study.add_checkpoints(system.get("checkpoints", {}))
            return record
    return None


def check_agreement(records: Sequence[Record]) -> None:
    """Refuse records that give different values for the same system, seed and query."""
    seen: dict[str, tuple[Record, pd.Series]] = {}
    for record in records:
        source = redact_paths(record.about["data"]["source"])
        for system in (system for system in record.about["systems"] if "run" in system):
            values = record.select(system["labels"]).set_index("query")[record.metric]
            key = repr([system["run"], system["labels"].get("seed"), record.metric, source])
            first_record, known_values = seen.setdefault(key, (record, values))
            if mismatch_count := int(((values - known_values).abs() > 1e-4).sum()):
                names = " and ".join(f"{side.notebook}/{side.name}" for side in (first_record, record))
                raise SttError(
                    f"{names} disagree on {mismatch_count:,} queries of {system['columns'][0]}, so their captions or "
                    "weights differ. Run both again, on one machine and with one cache."
                )
            seen[key] = first_record, known_values.combine_first(values)


def _redact_values(values: pd.DataFrame, benchmark: Benchmark, columns: Sequence[str]) -> pd.DataFrame:
    """If any query is restricted, hash every group, and each cell of `columns` that quotes a restricted annotation."""
    restricted = find_restricted_queries(benchmark)

    def redact_cell(query_id: str, cell: Any) -> Any:
        if not (query := restricted.get(query_id)):
            return cell
        annotations = (query.text, *query.targets, *([query.reference.id] if query.reference else []))
        is_annotation = any(f" {annotation} " in f" {cell} " for annotation in annotations)
        return redact_name(str(cell)) if is_annotation else cell

    values = values.assign(group=values["group"].astype(str).map(redact_name) if restricted else values["group"])
    for column in columns if restricted else ():
        values[column] = list(map(redact_cell, values["query"], values[column], strict=True))
    return values


def _hash_system_rankings(rows: pd.DataFrame) -> str:
    pairs = rows.reindex(columns=["query", RANKING_HASH]).dropna().to_numpy().tolist()
    return provenance.hash_json(sorted(pairs))[:12]


def _select_default_metrics(values: pd.DataFrame, benchmark: Benchmark) -> list[str]:
    if benchmark.kinds and benchmark.metrics[0] in values:
        return [benchmark.metrics[0]]
    return [metric for metric in list_metrics(values) if metric in benchmark.metrics or "pool" in metric]


def _describe_conditions(study: Study) -> dict[str, Any]:
    settings = apply_protocol(study.benchmark, study.settings)
    conditions = provenance.describe_provenance(study.benchmark)
    conditions["precision"] = select_hardware(settings.device, settings.precision).precision
    return dict(redact_paths(conditions | {"settings": dump_settings(settings)}))


def _list_changed_conditions(stored: Mapping[str, Any], current: Mapping[str, Any], any_data: bool) -> list[str]:
    """Name what differs between a record and a study, among the conditions that the record's systems depend on."""
    changes = [name for name in ("code", "precision") if stored[name] != current[name]]
    if not any_data and provenance.describe_data_mismatch(stored["data"], current["data"]):
        changes.append("data")
    used_names = set(Settings.model_fields)
    for system in stored["systems"]:
        used_names.update(system.get("parameters", ()), *system.get("calls", {}).values())
    used_names.discard("precision")  # the resolved precision was compared above
    before, after = (provenance.select_scoring_settings(side["settings"]) for side in (stored, current))
    return changes + sorted(name for name in used_names if before.get(name) != after.get(name))


def _describe_system(rows: pd.DataFrame, study: Study, base_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the runs behind one system's `rows`. A cross-validated system has several, and a timing has none."""
    keys = dict.fromkeys(zip(rows["run"], rows["seed"], strict=True)) if "run" in rows else {}
    runs = [redact_paths(study.runs[key]) for key in keys if key in study.runs]
    if not runs:
        return {}
    changes = [
        {name: value for name, value in run["settings"].items() if name != "seed" and base_settings.get(name) != value}
        for run in runs
    ]
    description = {key: runs[0][key] for key in ("method", "checkpoints", "calls")}
    is_table_column = "fold" in study.benchmark.queries[0].extra and len(runs) == 1  # and not that of `out_of_fold`
    if "fold" in rows and rows["fold"].notna().all() and not is_table_column:
        return description | {"changes in the folds": changes}
    return description | {"changes": changes[0], "parameters": runs[0]["parameters"], "run": rows["run"].iloc[0]}


def _compute_random_baselines(benchmark: Benchmark, metric: str) -> dict[str, float]:
    parts = benchmark.parts if benchmark.kinds and metric == benchmark.metrics[0] else ()
    baselines = {part.name: compute_random_baseline(part, part.metrics[0]) for part in parts}
    baselines[MEAN] = compute_random_baseline(benchmark, metric)
    return {task: round(value, 4) for task, value in baselines.items()}


def _format_label(column: str, label: Any) -> str:
    return str(label) if column in ("system", "method") else f"{column}={label}"


def _format_cell(cell: Any) -> Any:
    if pd.isna(cell):
        return ""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
