"""Score predictions from the annotations alone."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from stt_lib.datasets.benchmarks.submissions import Predictions, read_predictions
from stt_lib.datasets.names import NameResolver, normalize_name, redact_paths
from stt_lib.datasets.tables import Columns, GallerySource
from stt_lib.errors import SttError, format_names
from stt_lib.evaluation import loading
from stt_lib.evaluation.metrics import MIN_DEPTH, SEMANTIC, TREC, find_truncated_metrics
from stt_lib.evaluation.redaction import redact_queries
from stt_lib.evaluation.runs import Run, load_run
from stt_lib.evaluation.summaries import RANKING_HASH, compute_fingerprints, compute_values, hash_rankings
from stt_lib.evaluation.trec import is_trec_file, read_trec_run
from stt_lib.types import Benchmark, Ranking, escape_surrogates

log = logging.getLogger(__name__)


class Scores(dict[str, float]):
    """Percentages by metric. `per_query` has the values of each query, for `summarize`."""

    per_query: pd.DataFrame


def score(
    benchmark: Any,
    predictions: str | Path | Run,
    *,
    data_root: str | Path | None = None,
    gallery: GallerySource | None = None,
    columns: Columns | None = None,
) -> Scores:
    """Compute the metrics of a run, a run's directory, a TREC run, or a JSON file in the CIRCO or CIRR server's format.

    `benchmark` is anything that `load_benchmark` takes. One that has no server takes CIRCO's format.
    """
    run = score_predictions(benchmark, predictions, data_root, gallery, columns)
    scores = Scores(run.metrics)
    scores.per_query = run.values
    return scores


def score_predictions(
    source: Any,
    predictions: str | Path | Run,
    data_root: str | Path | None = None,
    gallery: GallerySource | None = None,
    columns: Columns | None = None,
) -> Run:
    """As `score`, but return a run, whose record has only the `method` and the `depth`."""
    benchmark = loading.load_unchecked(source, loading.DEFAULT_SETTINGS, data_root, gallery, columns, labels_only=True)
    if not benchmark.gallery:
        benchmark = loading.merge_copies(benchmark, _find_alternative_spellings(benchmark))
    metrics = [metric for metric in (*benchmark.metrics, *TREC) if not metric.startswith(SEMANTIC)]  # need a model
    path = None if isinstance(predictions, Run) else Path(predictions).expanduser()
    if path is None or path.is_dir():
        run = predictions if isinstance(predictions, Run) else load_run(predictions)
        benchmark, rankings, copies = _align_run(benchmark, run)
        system, depth = path.resolve().name if path else run.record["method"], run.depth
    else:
        content, lists = _read_lists(benchmark, path, loading.has_fixed_protocol(source))
        rankings = {query_id: Ranking(tuple(ids), subset=tuple(ids)) for query_id, ids in lists.items()}
        metrics = [metric for metric in metrics if metric.startswith("Rsubset") == (content == "recall_subset")]
        system, depth, copies = path.stem, max(MIN_DEPTH, *map(len, lists.values())), benchmark.copies
    if not benchmark.labelled:
        raise SttError(f"The file is valid, but only the server has the labels of {benchmark.name}. Upload it there.")
    benchmark = replace(benchmark, metrics=tuple(metrics))
    if benchmark.gallery and not benchmark.coverage and not loading.has_fixed_protocol(source):
        benchmark = _deduplicate_images(benchmark, copies)
        copies = benchmark.copies
    else:  # there are no images, or the protocol keeps copies, or `load_benchmark` has dealt with them
        benchmark = loading.merge_copies(benchmark, copies)
    ordered_rankings = [rankings[query.id] for query in benchmark.queries]
    if truncated := find_truncated_metrics(benchmark, ordered_rankings, depth):
        log.warning("%s is left out, since %s has only %d results per query.", ", ".join(truncated), system, depth)
    ordered_rankings = _apply_exclusions(benchmark, ordered_rankings, copies)
    values = compute_values(benchmark, ordered_rankings).drop(columns=[*truncated, *set(TREC) - set(metrics)])
    values = values.assign(method=escape_surrogates(system), fingerprint=compute_fingerprints(benchmark, {}))
    values[RANKING_HASH] = hash_rankings(ordered_rankings)
    return Run(benchmark, ordered_rankings, values, [], {"method": system, "depth": depth})


def _deduplicate_images(benchmark: Benchmark, stored_copies: Mapping[str, str]) -> Benchmark:
    """Merge copies and exclude those of the references, as `load_benchmark` does, but allow missing images."""
    file_metadata = loading.open_file_metadata()
    benchmark = replace(benchmark, contents=loading.inspect_images(benchmark, file_metadata)[0])
    benchmark = loading.merge_copies(benchmark, loading.find_copies(benchmark, file_metadata) or stored_copies)
    return loading.exclude_reference_copies(benchmark, loading.find_reference_copies(benchmark, file_metadata))


def _read_lists(benchmark: Benchmark, path: Path, is_named: bool) -> tuple[str, Predictions]:
    """Return the ranking that a file holds ("recall" or "recall_subset"), and its ids by query."""
    if is_trec_file(path):
        known_ids = {*(item.id for item in benchmark.gallery), *_list_annotated_ids(benchmark)}
        return "recall", _resolve_lists(benchmark, read_trec_run(path, benchmark, known_ids))
    has_server = is_named and benchmark.name.startswith(("circo/", "cirr/"))  # which fixes the spelling of ids
    return read_predictions(benchmark, path, dict if has_server else partial(_resolve_lists, benchmark))


def _apply_exclusions(benchmark: Benchmark, rankings: list[Ranking], copies: Mapping[str, str]) -> list[Ranking]:
    """Merge the copies in each ranking, and remove what its query excludes."""

    def filter_ids(ids: Iterable[str], exclude: Iterable[str]) -> tuple[str, ...]:
        unique_ids = dict.fromkeys(copies.get(item_id, item_id) for item_id in ids)
        for item_id in exclude:
            unique_ids.pop(item_id, None)
        return tuple(unique_ids)

    return [
        Ranking(filter_ids(ranking.ids, query.exclude), subset=filter_ids(ranking.subset, query.exclude))
        for query, ranking in zip(benchmark.queries, rankings, strict=True)
    ]


def _align_run(benchmark: Benchmark, run: Run) -> tuple[Benchmark, dict[str, Ranking], dict[str, str]]:
    """Restrict `benchmark` to the run's queries, and return the run's rankings and copies under the benchmark's ids."""
    rankings = {query.id: ranking for query, ranking in zip(run.benchmark.queries, run.rankings, strict=True)}
    all_queries = redact_queries(benchmark) if run.record.get("redacted") else benchmark.queries
    queries = tuple(query for query in all_queries if query.id in rankings)
    subset = replace(benchmark, queries=queries, caveats=run.benchmark.caveats)
    texts = {query.id: query.text for query in subset.queries}
    if unknown := [query.id for query in run.benchmark.queries if texts.get(query.id) != query.text]:
        raise SttError(f"{benchmark.name} lacks the run's queries {format_names(unknown)}. Name {run.benchmark.name}.")
    if len(queries) < len(benchmark.queries):
        log.warning("Scored on the run's %s queries only, of %s.", f"{len(queries):,}", f"{len(benchmark.queries):,}")
    if run.record.get("redacted"):  # hashes have one spelling
        return subset, rankings, {}
    names = [name for ranking in run.rankings for name in (*ranking.ids, *ranking.subset)]
    copies = run.benchmark.copies
    ids = _resolve_names(subset, [*names, *_list_annotated_ids(run.benchmark), *copies, *copies.values()])
    rankings = {
        query_id: Ranking(tuple(ids[name] for name in ranking.ids), subset=tuple(ids[name] for name in ranking.subset))
        for query_id, ranking in rankings.items()
    }
    return subset, rankings, {ids[copy]: ids[original] for copy, original in copies.items()}


def _resolve_lists(benchmark: Benchmark, lists: Predictions) -> Predictions:
    """Replace each predicted name by its id. If the benchmark has a gallery, every name must be in it."""
    ids = _resolve_names(benchmark, (name for names in lists.values() for name in names))
    known_ids = {item.id for item in loading.list_items(benchmark)}
    if benchmark.gallery and (unknown := [name for name in ids if ids[name] not in known_ids]):
        advice = "Name the gallery's images, and check --gallery."
        raise _make_mismatch_error(benchmark, unknown[0], benchmark.gallery[0].id, advice)
    return {query_id: [ids[name] for name in names] for query_id, names in lists.items()}


def _resolve_names(benchmark: Benchmark, predicted_names: Iterable[str]) -> dict[str, str]:
    """Map each predicted name to the benchmark's id for it, or to itself if there is none.

    Without a gallery most names are unknown. It is an error if all are, or if an unknown name could be a target.
    """
    names = list(dict.fromkeys(predicted_names))
    known_ids = [*(item.id for item in benchmark.gallery), *_list_annotated_ids(benchmark)]
    known_ids = [item_id for item_id in known_ids if item_id not in benchmark.copies]
    saved_ids = {redact_paths(item_id): item_id for item_id in known_ids}  # as a run's directory spells them
    ids = NameResolver(known_ids).find_all(names) | {name: saved_ids[name] for name in names if name in saved_ids}
    if not benchmark.gallery:  # either side may omit a suffix or add a directory
        ids = {name: item_id for item_id, name in NameResolver(names).find_all(known_ids).items()} | ids
    advice = "Spell them alike or, if they are different images, give the images' directory with --gallery."
    if names and not ids:
        example = benchmark.queries[0].targets[0] if benchmark.labelled else known_ids[0]
        raise _make_mismatch_error(benchmark, names[0], example, advice)
    if not benchmark.gallery:
        unmatched_targets = defaultdict(list)
        for target in sorted({target for query in benchmark.queries for target in query.targets} - set(ids.values())):
            unmatched_targets[posixpath.basename(_get_stem(target))].append(target)
        for name in (name for name in names if name not in ids):
            for target in unmatched_targets.get(posixpath.basename(_get_stem(name)), ()):
                if _get_stem(name).endswith(_get_stem(target)) or _get_stem(target).endswith(_get_stem(name)):
                    raise _make_mismatch_error(benchmark, name, target, advice)
    return {name: ids.get(name, name) for name in names}


def _make_mismatch_error(benchmark: Benchmark, name: str, item_id: str, advice: str) -> SttError:
    examples = f"the predictions have {name!r}, and {benchmark.name} has {item_id!r}"
    return SttError(f"The names do not match: {examples}. {advice}")


def _list_annotated_ids(benchmark: Benchmark) -> list[str]:
    """List the ids of the targets, references and candidates, each once."""
    ids: list[str] = []
    for query in benchmark.queries:
        ids += [*query.targets, query.reference.id] if query.reference else query.targets
    pools = {id(query.candidates): query.candidates or () for query in benchmark.queries}  # a shared list is read once
    return list(dict.fromkeys([*ids, *(item_id for pool in pools.values() for item_id in pool)]))


def _find_alternative_spellings(benchmark: Benchmark) -> dict[str, str]:
    """Map each later spelling of an id in a table to its first spelling."""
    first_spellings: dict[str, str] = {}
    ids = {name: first_spellings.setdefault(normalize_name(name), name) for name in _list_annotated_ids(benchmark)}
    return {name: item_id for name, item_id in ids.items() if name != item_id}


def _get_stem(name: str) -> str:
    return "/" + posixpath.splitext(normalize_name(name))[0].lstrip("/")
