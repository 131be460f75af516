"""A run, and the directory that stores it. The directory is meant to be shared, so it holds no absolute path."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from stt_lib.datasets.benchmarks.submissions import FILE_NAMES, format_submissions
from stt_lib.datasets.caption_files import CaptionRow, dump_captions, read_captions, redact_caption_row
from stt_lib.datasets.names import redact_paths
from stt_lib.errors import SttError
from stt_lib.evaluation import provenance, summaries
from stt_lib.evaluation.metrics import MIN_DEPTH, compute_metric, find_truncated_metrics, get_ranking_depth
from stt_lib.evaluation.provenance import hash_json
from stt_lib.evaluation.redaction import find_restricted_queries, redact_ids, redact_name, redact_queries
from stt_lib.settings import get_cache_directory
from stt_lib.storage.migrations import migrate_run, resolve_migrated_path
from stt_lib.support.files import write_atomically
from stt_lib.support.outputs import check_writable, write_files
from stt_lib.types import Benchmark, Item, Query, Ranking, escape_surrogates

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
DISPLAYED_RESULT_COUNT = 5  # the images of each ranking that `stt compare` shows
_FILE_NAMES = ("rankings.jsonl", "captions.jsonl", "run.json", "metrics.json")
_UNKNOWN_PATH = Path()
_JUDGEMENTS_FILE = "judgements.jsonl"
_LEGACY_PATHS_FILE = "pictures.json"  # where earlier releases stored the images' paths


@dataclass(frozen=True)
class Run:
    benchmark: Benchmark
    rankings: list[Ranking] = field(repr=False)
    values: pd.DataFrame = field(repr=False)
    """A row for each query, and a column of percentages for each metric."""
    captions: list[CaptionRow] = field(repr=False)
    record: dict[str, Any] = field(repr=False)
    """The content of run.json: settings, checkpoints, versions, coverage and timings."""
    judgements: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The candidate judge's outputs, each with a `prompt`, `reference`, `text`, `candidate` and `probability`."""

    @property
    def metrics(self) -> dict[str, float]:
        return summaries.compute_means(self.values)

    @property
    def intervals(self) -> dict[str, list[float]]:
        """The 95% interval of each metric that has one. A loaded run has those that it stored."""
        if "intervals" in self.record or not self.benchmark.labelled:
            return self.record.get("intervals", {})
        rows = summaries.summarize(self.values).dropna().itertuples()
        return {row.metric: [round(row.low, 4), round(row.high, 4)] for row in rows}

    @property
    def depth(self) -> int:
        """The length at which the rankings were cut."""
        return int(self.record.get("depth", MIN_DEPTH))

    def save(self, folder: str | Path, *, redact: bool = False) -> None:
        """Write the run's files to the directory `folder`. They may replace an earlier run's, and nothing else.

        With `redact`, annotations that may not be republished are stored as hashes.
        """
        directory, run = Path(folder).expanduser(), redact_run(self) if redact else self
        check_output_directory(directory, self.benchmark, self.record["settings"].get("captions"))
        files = ({} if self.record.get("redacted") else _format_submissions(self)) | _format_files(run)
        stale_names = [*FILE_NAMES, _JUDGEMENTS_FILE, _LEGACY_PATHS_FILE]
        write_files(directory, files, stale_names, _list_run_files(directory))
        _cache_image_paths(run)


def make_run(
    benchmark: Benchmark,
    rankings: list[Ranking],
    captions: list[CaptionRow],
    record: dict[str, Any],
    judgements: Sequence[dict[str, Any]] = (),
) -> Run:
    """Compute the metrics of `rankings`, and add the date, the data and the versions to the method's `record`."""
    header = {"version": FORMAT_VERSION, "benchmark": benchmark.name, "label": benchmark.label}
    header |= {"date": datetime.now(UTC).isoformat(timespec="seconds"), **provenance.describe_provenance(benchmark)}
    record = header | record | {"metrics": benchmark.metrics, "kinds": benchmark.kinds, "copies": benchmark.copies}
    record |= {"coverage": benchmark.coverage, "depth": get_ranking_depth(benchmark)}
    record |= {"versions": provenance.get_package_versions()}
    record = json.loads(json.dumps(record))  # as `load_run` will return it
    values = _add_run_columns(summaries.compute_values(benchmark, rankings), benchmark, rankings, record)
    return Run(benchmark, rankings, values, captions, record, list(judgements))


def load_run(folder: str | Path) -> Run:
    """Read the run saved in the directory `folder`. No images, annotations or models are needed.

    Its benchmark has the queries with their targets, and as its gallery only the items that the files name.
    """
    directory = Path(folder).expanduser()
    subject = f"the run in {directory}"
    with provenance.read_metadata(directory / "run.json", FORMAT_VERSION, subject, "evaluate again") as record:
        lines = _read_json_lines(directory / "rankings.jsonl")
        run = _parse_run(directory, *migrate_run(record, lines))
        means, stored_means = run.metrics, json.loads((directory / "metrics.json").read_bytes())
        query_count = record.get("data", record["coverage"]).get("queries", len(lines))
        if len(lines) != query_count or not all(abs(means[name] - mean) < 1e-3 for name, mean in stored_means.items()):
            raise ValueError("rankings.jsonl does not match the run's query count and metrics")
        if metrics := find_truncated_metrics(run.benchmark, run.rankings, run.depth):
            message = "%s stored %s from only %d results per query, which is too low a value. Evaluate it again."
            log.warning(message, directory, ", ".join(metrics), run.depth)
        return run


def redact_run(run: Run) -> Run:
    """Hash the texts and ids of the queries that may not be republished. The scores and `values` are unchanged."""
    restricted = find_restricted_queries(run.benchmark)
    if not restricted or run.record.get("redacted"):
        return run
    gallery, rankings = {item.id: item for item in run.benchmark.gallery}, []
    for query, ranking in zip(run.benchmark.queries, run.rankings, strict=True):
        if query.id in restricted:
            for item_id in gallery.keys() & {*query.targets, *ranking.ids[:DISPLAYED_RESULT_COUNT]}:
                gallery[redact_name(item_id, query)] = replace(gallery[item_id], id=redact_name(item_id, query))
            ranking = Ranking(redact_ids(ranking.ids, query), ranking.scores, redact_ids(ranking.subset, query))
        rankings.append(ranking)
    queries_by_input = {(query.reference and query.reference.id, query.text): query for query in restricted.values()}
    judgements = []
    for row in run.judgements:
        if source := queries_by_input.get((row["reference"] or None, row["text"])):
            row = row | {key: row[key] and redact_name(row[key], source) for key in ("reference", "text", "candidate")}
        judgements.append(row)
    benchmark = replace(run.benchmark, queries=redact_queries(run.benchmark), gallery=tuple(gallery.values()))
    # A loaded run lacks the instructions that identify its captions, so they are matched by their references.
    references = {redact_paths(query.reference.id) if query.reference else "" for query in restricted.values()}
    captions = [
        redact_caption_row(row) if row.instruction and row.reference in references else row for row in run.captions
    ]
    return Run(benchmark, rankings, run.values, captions, run.record | {"redacted": True}, judgements)


def check_output_directory(path: str | Path, benchmark: Benchmark, captions_path: str | Path | None = None) -> None:
    """Refuse a directory in which saving a run would overwrite a user's file, or the captions being replayed."""
    directory = Path(path).expanduser()
    names = [*_FILE_NAMES, *_list_submission_files(benchmark.name, benchmark.coverage)]
    for name in names:
        with suppress(OSError):
            if captions_path and (directory / name).samefile(Path(captions_path).expanduser()):
                raise SttError(f"Saving would overwrite {captions_path}, the captions being replayed. Save elsewhere.")
    check_writable(directory, names, _list_run_files(directory))


def _add_run_columns(
    values: pd.DataFrame, benchmark: Benchmark, rankings: list[Ranking], record: Mapping[str, Any]
) -> pd.DataFrame:
    """Add `method`, `seed`, the hashes of the data and the rankings, and `run`: a hash of the system."""
    settings = provenance.select_scoring_settings(record["settings"])
    settings.pop("captions", None)  # a caption file is a replicate, like a seed
    system_hash = hash_json(redact_paths([record["method"], record.get("source"), record.get("parameters"), settings]))
    values = values.assign(method=record["method"], seed=record["settings"]["seed"], run=system_hash[:12])
    values[summaries.RANKING_HASH] = summaries.hash_rankings(rankings)
    return values.assign(fingerprint=summaries.compute_fingerprints(benchmark, record.get("data", {})))


def _format_files(run: Run) -> dict[str, str]:
    record = {key: value if key == "prompts" else redact_paths(value) for key, value in run.record.items()}
    metric_rows = run.values[summaries.list_metrics(run.values)].to_dict("index").values()
    ranking_lines = map(_format_ranking, run.benchmark.queries, run.rankings, metric_rows, strict=True)
    files = {
        "rankings.jsonl": "".join(map(_dump_json_line, ranking_lines)),
        "captions.jsonl": dump_captions(run.captions),
        "run.json": json.dumps(record | {"intervals": run.intervals}, indent=2) + "\n",
        "metrics.json": json.dumps(run.metrics, indent=2) + "\n",
    }
    if run.judgements:
        rows = (row | {key: redact_paths(row[key]) for key in ("reference", "candidate")} for row in run.judgements)
        files[_JUDGEMENTS_FILE] = "".join(map(_dump_json_line, rows))
    return files


def _format_ranking(query: Query, ranking: Ranking, metrics: Mapping[str, float]) -> dict[str, Any]:
    optional = {"subset": redact_paths(ranking.subset), "task": query.task, "tags": query.tags}
    optional |= {"exclude": redact_paths(query.exclude), "extra": dict(query.extra)}
    return {
        "query": query.id,
        "reference": redact_paths(query.reference.id) if query.reference else None,
        "text": query.text,
        "group": redact_paths(query.group),
        "targets": redact_paths(query.targets),
        "ranking": redact_paths(ranking.ids),
        "scores": [round(score, 6) for score in ranking.scores],
        **{key: value for key, value in optional.items() if value},
        "metrics": {name: value for name, value in metrics.items() if pd.notna(value)},
    }


def _format_submissions(run: Run) -> dict[str, str]:
    benchmark = run.benchmark
    try:
        if _list_submission_files(benchmark.name, benchmark.coverage):
            return format_submissions(benchmark, run.rankings)
        if not benchmark.labelled and len(run.rankings) < benchmark.coverage.get("queries_listed", 0):
            raise SttError("The server needs every query, and this run has a subset.")
    except SttError as error:  # the run is still worth saving
        log.warning("No submission file was written. %s", error)
    return {}


def _parse_run(directory: Path, record: dict[str, Any], lines: list[dict[str, Any]]) -> Run:
    paths = _read_image_paths(directory / _LEGACY_PATHS_FILE) or _read_image_paths(_locate_image_paths(record))

    def make_item(item_id: str) -> Item:
        if item_id not in paths:
            return Item(item_id, _UNKNOWN_PATH)
        path, box = paths[item_id]
        return Item(item_id, resolve_migrated_path(Path(path)), box and tuple(box))

    queries, rankings, item_ids = [], [], set[str]()
    escape_id = cache(escape_surrogates)  # which also makes the rankings share their strings
    for line in lines:
        subset = tuple(line.get("subset", ()))
        fields: dict[str, Any] = {key: line[key] for key in ("task", "tags", "exclude", "extra") if key in line}
        fields |= {"id": line["query"], "text": escape_surrogates(line["text"]), "subset": tuple(sorted(subset))}
        reference = make_item(line["reference"]) if line["reference"] else None
        queries.append(Query(reference=reference, targets=line["targets"], group=line["group"], **fields))
        rankings.append(Ranking(tuple(map(escape_id, line["ranking"])), tuple(line["scores"]), subset))
        item_ids.update(queries[-1].targets, rankings[-1].ids, subset)
    caveats = escape_surrogates(record["label"][len(record["benchmark"]) + 2 : -1])  # the label is "NAME (CAVEATS)"
    benchmark = Benchmark(
        name=record["benchmark"],
        queries=tuple(queries),
        gallery=tuple(map(make_item, sorted(item_ids))),
        metrics=tuple(record["metrics"]),
        kinds=record.get("kinds", {}),
        main_target_only=record["benchmark"].startswith("circo/"),
        caveats=(caveats,) if caveats else (),
        coverage=record["coverage"],
        copies=record.get("copies", {}),
    )
    values = pd.DataFrame(
        summaries.describe_query(benchmark, query) | _parse_metrics(line, query, ranking)
        for line, query, ranking in zip(lines, queries, rankings, strict=True)
    )
    captions_path, judgements_path = directory / "captions.jsonl", directory / _JUDGEMENTS_FILE
    captions = list(read_captions(captions_path).values()) if captions_path.exists() else []
    judgements = _read_json_lines(judgements_path) if judgements_path.exists() else []
    return Run(benchmark, rankings, _add_run_columns(values, benchmark, rankings, record), captions, record, judgements)


def _parse_metrics(line: Mapping[str, Any], query: Query, ranking: Ranking) -> dict[str, float]:
    """Return the line's metrics. Format version 1 rounded them, so they are recomputed from the ranking."""
    if "rounded" not in line:
        return line["metrics"]
    exact = {name: 100 * compute_metric(name.partition("/")[0], query, ranking) for name in line["metrics"]}
    return {name: exact[name] if abs(exact[name] - value) < 1e-4 else value for name, value in line["metrics"].items()}


def _cache_image_paths(run: Run) -> None:
    """Store the paths of the images that `stt compare` may show in the cache, which is private."""
    displayed_ids = set[str]()
    for query, ranking in zip(run.benchmark.queries, run.rankings, strict=True):
        displayed_ids.update(query.targets[:DISPLAYED_RESULT_COUNT], ranking.ids[:DISPLAYED_RESULT_COUNT])
    items = [item for item in run.benchmark.gallery if item.id in displayed_ids]
    items += [query.reference for query in run.benchmark.queries if query.reference]
    paths = {redact_paths(item.id): [os.path.abspath(item.path), item.box] for item in items if item.path.name}
    cache_path = _locate_image_paths(run.record)
    with suppress(SttError), write_atomically(cache_path) as scratch:  # --gallery or --data-root finds them otherwise
        scratch.write_text(_dump_json_line(_read_image_paths(cache_path) | paths))


def _locate_image_paths(record: Mapping[str, Any]) -> Path:
    data = record.get("data", {})
    return get_cache_directory() / "places-v1" / f"{hash_json([data.get('sha256'), data.get('pictures')])[:32]}.json"


def _read_image_paths(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _list_run_files(directory: Path) -> Sequence[str]:
    """List the files of the run in `directory` by its run.json, for when the output manifest is lost."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        record = json.loads((directory / "run.json").read_bytes())
        if {"label", "method", "settings", "checkpoints"} <= record.keys():
            submission_names = _list_submission_files(record["benchmark"], record["coverage"])
            return [*_FILE_NAMES, _JUDGEMENTS_FILE, _LEGACY_PATHS_FILE, *submission_names]
    return []


def _list_submission_files(benchmark_name: str, coverage: dict[str, int]) -> Sequence[str]:
    if coverage.get("queries") != coverage.get("queries_listed"):
        return ()
    return {"circo": FILE_NAMES[:1], "cirr": FILE_NAMES[1:]}.get(benchmark_name.partition("/")[0], ())


def _read_json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def _dump_json_line(content: Mapping[str, Any]) -> str:
    def convert(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's numbers stay numbers

    return json.dumps(content, separators=(",", ":"), default=convert) + "\n"
