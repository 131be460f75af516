"""Write and read the prediction files of the CIRCO and CIRR servers, with one validation for both."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stt_lib.datasets.benchmarks.annotations import read_json
from stt_lib.errors import SttError, format_names
from stt_lib.types import Benchmark, Ranking

log = logging.getLogger(__name__)

LENGTHS = {"recall": 50, "recall_subset": 3}
CIRR_MAX_BYTES = 5_000_000
FILE_NAMES = ("submission.json", "submission_recall.json", "submission_recall_subset.json")

Predictions = dict[str, list[str]]


def format_submissions(benchmark: Benchmark, rankings: Sequence[Ranking]) -> dict[str, str]:
    """Return the text of each file that the benchmark's server accepts, by file name."""
    family, files = benchmark.name.rpartition("/")[0], {}
    for metric in {"circo": ["recall"], "cirr": list(LENGTHS)}.get(family, []):
        predictions = {
            query.id: list(ranking.ids if metric == "recall" else ranking.subset)[: LENGTHS[metric]]
            for query, ranking in zip(benchmark.queries, rankings, strict=True)
        }
        _raise_violations("The submission", list(_find_violations(benchmark, predictions, metric, strict=True)))
        if family == "circo":
            return {"submission.json": _dump_json({query: list(map(int, ids)) for query, ids in predictions.items()})}
        text = files[f"submission_{metric}.json"] = _dump_json({"version": "rc2", "metric": metric} | predictions)
        if len(text) > CIRR_MAX_BYTES:
            raise SttError(f"The {metric} file has {len(text):,} bytes; CIRR's server accepts {CIRR_MAX_BYTES:,}.")
    return files


def read_predictions(
    benchmark: Benchmark, path: Path, resolve_ids: Callable[[Predictions], Predictions] = dict
) -> tuple[str, Predictions]:
    """Return the ranking that a file holds ("recall" or "recall_subset"), and its ids by query.

    A file for a test split must follow all the rules of its server, and the error names each violated rule.
    `resolve_ids` maps the file's names to the benchmark's ids.
    """
    key_counts: Counter[str] = Counter()

    def count_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        key_counts.update(key for key, _ in pairs)
        return dict(pairs)

    content = read_json(path, object_pairs_hook=count_keys)
    if not isinstance(content, dict):
        raise SttError(f"{path} must hold one JSON object that maps each query's id to its ranked ids.")
    strict, is_circo, violations = not benchmark.labelled, benchmark.name.startswith("circo/"), []
    if duplicates := [key for key in content if key_counts[key] > 1]:
        violations.append(f"It gives {len(duplicates):,} keys twice: {format_names(duplicates)}.")
    if strict and not is_circo and (size := path.stat().st_size) > CIRR_MAX_BYTES:
        violations.append(f"It has {size:,} bytes, and the server accepts {CIRR_MAX_BYTES / 1e6:g} MB. Omit spaces.")
    metric = "recall_subset" if content.get("metric") == "recall_subset" and benchmark.queries[0].subset else "recall"
    if not (strict and is_circo):  # CIRCO's server accepts no header
        violations += _pop_header(content, benchmark, strict)
    lists = {query: ids for query, ids in content.items() if type(ids) is list and {*map(type, ids)} <= {int, str}}
    if malformed := [query for query in content if query not in lists]:
        violations.append(f"Each query must have a list of ids, best first. These do not: {format_names(malformed)}.")
    strings = (name for ids in lists.values() for name in ids if type(name) is str)
    if is_circo and (invalid := [repr(name) for name in strings if strict or not name.isdigit()]):
        violations.append(f"CIRCO's ids are whole numbers, not {format_names(invalid, 2)}.")
    padding = "0" if is_circo else ""
    predictions = resolve_ids({query: [str(name).lstrip(padding) for name in ids] for query, ids in lists.items()})
    violations += _find_violations(benchmark, dict.fromkeys(malformed) | predictions, metric, strict)
    _raise_violations(str(path), violations)
    return metric, predictions


def _pop_header(content: dict[str, Any], benchmark: Benchmark, strict: bool) -> Iterator[str]:
    """Remove the keys "version" and "metric" from `content`, and yield their violations."""
    header = {"version": ("rc2",), "metric": tuple(LENGTHS) if benchmark.queries[0].subset else ("recall",)}
    for key, allowed in header.items():
        choices = " or ".join(map(json.dumps, allowed))
        if strict and key not in content:
            yield f'It has no "{key}", which must be {choices}.'
        elif (value := content.pop(key, allowed[0])) not in allowed:
            yield f"It has the {key} {value!r:.40}, which {benchmark.name} does not have. Write {choices}."


def _find_violations(
    benchmark: Benchmark, predictions: Mapping[str, list[str] | None], metric: str, strict: bool
) -> Iterator[str]:
    """Check queries, ids, duplicates and lengths. Unless `strict`, a list may be long, and a short one only warns."""
    queries, gallery_ids = {query.id: query for query in benchmark.queries}, {item.id for item in benchmark.gallery}
    if absent := [query_id for query_id in queries if query_id not in predictions]:
        yield f"The predictions lack {len(absent):,} queries of {benchmark.name}: {format_names(absent)}."
    if extra := [query_id for query_id in predictions if query_id not in queries]:
        yield f"{benchmark.name} has no queries {format_names(extra)}. Are these for another split?"
    length, violators = LENGTHS[metric], defaultdict(list)
    for query_id, query in queries.items():
        if (ids := predictions.get(query_id)) is None:
            continue
        pool = set(query.subset) if metric == "recall_subset" else gallery_ids
        if len(set(ids)) < len(ids):
            violators["list an id twice"].append(query_id)
        if pool and (unknown := [name for name in ids if name not in pool and name not in query.exclude]):
            violators["list ids that they do not rank"].append(f"{query_id} ({unknown[0]})")
        available = len(pool) - sum(name in pool for name in query.exclude) if pool else length
        if len(ids) < min(length, available, len(query.candidates or ()) or available):
            violators[f"list fewer than {length} ids"].append(query_id)
        if strict and len(ids) > length:
            violators[f"list more than {length} ids"].append(query_id)
    for rule, query_ids in violators.items():
        violation = f"{len(query_ids):,} queries {rule}: {format_names(query_ids)}."
        if strict or "fewer" not in rule:
            yield violation
        else:
            log.warning("%s The rest of each list counts as wrong.", violation)


def _raise_violations(source: str, violations: list[str]) -> None:
    if violations:
        raise SttError("\n  ".join([f"{source} breaks the rules of its format:", *violations]))


def _dump_json(content: dict[str, Any]) -> str:
    return json.dumps(content, separators=(",", ":"))
