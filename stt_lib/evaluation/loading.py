"""Load and validate a benchmark: apply the missing-image rule, the protocol settings and the seeded subset.

The caveats written here are part of the label by which stored values are matched, so their wording is fixed.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from stt_lib.datasets.benchmarks.external import is_mbeir_query_file, read_external_benchmark
from stt_lib.datasets.benchmarks.manifests import find_manifest
from stt_lib.datasets.benchmarks.registry import is_registered, read_benchmark
from stt_lib.datasets.spreadsheet import SUFFIXES
from stt_lib.datasets.tables import METRICS, Columns, GallerySource, read_table
from stt_lib.errors import DataError, NoDataError, SttError, format_names
from stt_lib.evaluation.metrics import parse_metric
from stt_lib.evaluation.provenance import describe_data
from stt_lib.media.directories import scan_directory
from stt_lib.media.duplicates import find_neighbours
from stt_lib.media.images import UnreadableError
from stt_lib.settings import PRESETS, Settings, data_folder, get_cache_directory
from stt_lib.storage.file_metadata import FileMetadata
from stt_lib.storage.store import Cache
from stt_lib.types import Benchmark, Ids, Item, Query, make_shuffle_key

log = logging.getLogger(__name__)

DEFAULT_SETTINGS = Settings.from_values(dict(PRESETS["laptop"]))
"""Sufficient to read a benchmark, which does not depend on the method."""


def load_benchmark(
    name: Any,
    *,
    settings: Settings | None = None,
    data_root: str | Path | None = None,
    gallery: GallerySource | None = None,
    missing: str = "refuse",
    limit: int | Mapping[str, int] | None = None,
    columns: Columns | None = None,
) -> Benchmark:
    """Load a benchmark, and check every image before any model loads.

    `name` is one of:
    - the name of a built-in benchmark, whose files are under `data_root`;
    - a directory in MTEB's or M-BEIR's layout, or the name of such a data set on Hugging Face;
    - a query table (a file, a DataFrame or a list of dicts), whose image names are relative to `gallery` and whose
      headings `columns` maps to their roles;
    - a list of `Query` objects, or a `Benchmark`.

    In the last two, images with the same pixels are merged. `missing` is "refuse" or "drop". `limit` is the size of
    a seeded subset of the queries, or a size for each of some tasks, as in {"shoes": 600}.
    """
    if missing not in ("refuse", "drop"):
        raise SttError(f"missing is {missing!r}. Choose 'refuse' or 'drop'.")
    if limit is not None and min(limit.values() if isinstance(limit, Mapping) else [limit], default=1) < 1:
        raise SttError(f"The limit is {limit}. Choose 1 or more, or leave it out to run every query.")
    if isinstance(name, Benchmark) and name.coverage:  # already loaded
        return sample_queries(name, limit) if limit else name
    settings = settings or DEFAULT_SETTINGS
    file_metadata = open_file_metadata(readonly=settings.dry)
    benchmark = load_unchecked(name, settings, data_root, gallery, columns)
    benchmark = _apply_missing_rule(benchmark, file_metadata, settings, missing, is_registered(name))
    if not has_fixed_protocol(name):
        benchmark = merge_copies(benchmark, find_copies(benchmark, file_metadata))
    if settings.reference == "remove":
        benchmark = _exclude_references(benchmark)
    reference_copies = {} if is_registered(name) else find_reference_copies(benchmark, file_metadata)
    benchmark = exclude_reference_copies(benchmark, reference_copies)
    if has_fixed_protocol(name) and settings.reference != "remove" and any(reference_copies.values()):  # MTEB or M-BEIR
        log.warning("The protocol of %s ranks copies of a reference. Set reference=remove to exclude them.", name)
        benchmark = replace(benchmark, caveats=(*benchmark.caveats, "the reference stays in the gallery"))
    if settings.gallery_limit and settings.gallery_limit < len(benchmark.gallery):
        benchmark = _sample_gallery(benchmark, settings.gallery_limit)
    protocol = settings.model_dump(include={"reference", "fashioniq_gallery", "fashioniq_join", "gallery_limit"})
    benchmark = replace(benchmark.only(benchmark.queries), protocol=protocol)
    return sample_queries(benchmark, limit) if limit else benchmark


def open_file_metadata(readonly: bool = False) -> FileMetadata:
    return FileMetadata(Cache(get_cache_directory(), readonly=readonly))


def has_fixed_protocol(name: Any) -> bool:
    """Whether `name` is a built-in, MTEB or M-BEIR benchmark, whose protocol is fixed, and not a user's queries."""
    if not isinstance(name, str | Path):
        return False
    return Path(name).suffix.lower() not in SUFFIXES or is_mbeir_query_file(Path(name))


def load_unchecked(
    name: Any,
    settings: Settings,
    data_root: str | Path | None = None,
    gallery: GallerySource | None = None,
    columns: Columns | None = None,
    labels_only: bool = False,
) -> Benchmark:
    """Read a benchmark and validate its annotations, but not its images. With `labels_only`, these may be absent."""
    if has_fixed_protocol(name):
        if columns:
            raise SttError(f"columns applies to a table only, and {name} does not end in {', '.join(SUFFIXES)}.")
        read = read_benchmark if is_registered(name) else read_external_benchmark
        benchmark = read(str(name), data_folder(data_root), settings, labels_only)
    elif isinstance(name, str | Path):
        path = Path(os.path.expanduser(name))
        benchmark = read_table(path, gallery or path.parent, settings.media, columns, labels_only)
    elif isinstance(name, Benchmark):
        benchmark = name
    elif gallery is None and not labels_only and isinstance(name, Iterable):
        raise SttError("These queries have no gallery. Pass gallery=DIRECTORY, or a list of items.")
    else:
        benchmark = _read_records(name, () if gallery is None else gallery, settings.media, columns, labels_only)
    _validate_benchmark(benchmark)
    if not isinstance(name, str | Path | Benchmark):  # different queries must not share a label
        benchmark = replace(benchmark, name=f"own queries {describe_data(benchmark)['sha256'][:6]}")
    return benchmark


def _read_records(
    table: Any, gallery: GallerySource, media: str, columns: Columns | None, labels_only: bool
) -> Benchmark:
    """Read a DataFrame, a list of dicts or a list of `Query` objects."""
    if isinstance(table, pd.DataFrame):
        frame = table.reset_index() if table.index.name and table.index.name not in table else table
        if frame.columns.has_duplicates:
            raise SttError(f"The table has two columns called {frame.columns[frame.columns.duplicated()][0]!r}.")
        table = frame.astype(object).to_dict("records")
    if isinstance(table, dict) or not isinstance(table, Iterable):
        raise SttError("A benchmark is a name, a path, a DataFrame, a list of dicts or queries, or a Benchmark.")
    records = list(table)
    if not records or not all(isinstance(record, Query) for record in records):
        return read_table(records, gallery, media, columns, labels_only)
    if isinstance(gallery, str | Path):
        gallery = scan_directory(os.path.abspath(os.path.expanduser(gallery)), media)
    return Benchmark(queries=tuple(records), gallery=tuple(gallery), metrics=METRICS)


def _validate_benchmark(benchmark: Benchmark) -> None:
    if not benchmark.queries or not benchmark.metrics:
        raise SttError(f"{benchmark.name} has no queries or no metrics. Give at least one of each.")
    if benchmark.kinds and (tasks := sorted({query.task for query in benchmark.queries} - benchmark.kinds.keys())):
        raise SttError(f"The tasks {format_names(tasks)} are not among the kinds. Give each task its metric there.")
    for metric in benchmark.metrics:
        parse_metric(benchmark.get_metric_name(benchmark.queries[0], metric))
    if not all(isinstance(item, Item) for item in benchmark.gallery):
        raise SttError("A gallery is made of items. Give Item(id, path) for each image.")
    id_counts = Counter(item.id for item in benchmark.gallery)
    if duplicates := [item_id for item_id, id_count in id_counts.items() if id_count > 1]:
        raise SttError(f"The gallery lists {format_names(duplicates)} twice. Give each item a unique id.")
    candidate_lists = {query.candidates or () for query in benchmark.queries}
    if id_counts and (unknown := sorted(set().union(*candidate_lists) - id_counts.keys())):
        raise SttError(f"The candidates {format_names(unknown)} are not ids of the gallery. Add them to it.")
    unlabelled = [query.id for query in benchmark.queries if not query.targets]
    if 0 < len(unlabelled) < len(benchmark.queries):
        raise SttError(f"The queries {format_names(unlabelled)} have no targets, and the others do. Give all targets.")


def list_items(benchmark: Benchmark) -> list[Item]:
    """Return the gallery items and the references, without duplicates."""
    items = [*benchmark.gallery, *(query.reference for query in benchmark.queries if query.reference)]
    return list({item.id: item for item in items}.values())


def inspect_images(benchmark: Benchmark, file_metadata: FileMetadata) -> tuple[dict[str, str], dict[str, str]]:
    """Return two dicts by id: the hash of each readable image, and the name and error of each missing one."""
    items = readable = list_items(benchmark)
    reasons: dict[str, str] = {}
    try:
        digests = file_metadata.get_digests(items)
    except UnreadableError:
        reasons = file_metadata.find_unreadable(items)
        readable = [item for item in items if item.id not in reasons]
        digests = file_metadata.get_digests(readable)
    # The suffix after a file's SHA-256 depends on the release, and would make equal runs differ.
    contents = {item.id: f"{digest[:64]}{item.box or ''}" for item, digest in zip(readable, digests, strict=True)}
    errors = {}
    for item in items:
        if item.id in reasons:
            origin = f"{benchmark.origins[item.id]}, " if item.id in benchmark.origins else ""
            name = item.path.name if item.path.suffix and not item.id.endswith(item.path.name) else item.id
            errors[item.id] = f"{name} ({origin}{reasons[item.id]})"
    return contents, errors | _find_unlisted_targets(benchmark)


def _find_unlisted_targets(benchmark: Benchmark) -> dict[str, str]:
    targets = {target for query in benchmark.queries for target in query.targets}
    unlisted = sorted(targets - {item.id for item in benchmark.gallery})
    return {target: f"{target} (a target that the gallery does not list)" for target in unlisted}


def _apply_missing_rule(
    listed: Benchmark, file_metadata: FileMetadata, settings: Settings, missing: str, is_builtin: bool
) -> Benchmark:
    """Refuse or drop the missing images, and set `contents` and `coverage`."""
    contents, errors = inspect_images(listed, file_metadata)
    is_precomputed = isinstance(settings.encoder, str) and settings.encoder.lower().endswith(".npz")
    if is_precomputed and (missing == "refuse" or not contents):  # no pixels are read, so no file is required
        errors = _find_unlisted_targets(listed)
    image_count = len(list_items(listed))
    if all(item.id in errors for item in listed.gallery):
        raise NoDataError(
            f"{listed.name} lacks all {len(listed.gallery):,} of its gallery's images: "
            f"{format_names(list(errors.values()), 2)}. Check the data root; `stt data fetch` says how to get them."
        )
    if errors and missing == "refuse":
        raise DataError(
            f"{listed.name} lacks {len(errors):,} of its {image_count:,} images: "
            f"{format_names(list(errors.values()))}. Restore them, or run on the rest with `--missing drop` "
            "(`-p missing drop` for a notebook), which labels the result reduced."
        )
    if truncated := file_metadata.find_truncated([item for item in list_items(listed) if item.id in contents]):
        log.warning("These files are truncated, and only their readable part is ranked: %s.", format_names(truncated))
    benchmark = _drop_images(listed, errors) if errors else listed
    if not benchmark.queries:
        raise DataError(f"No query of {listed.name} has its images. Check the data root or the gallery directory.")
    coverage = {
        "queries": len(benchmark.queries),
        "queries_listed": len(listed.queries),
        "queries_expected": len(listed.queries),
        "pictures": image_count - len(errors),
        "pictures_expected": image_count,
    }
    manifest = find_manifest(listed.name) if is_builtin else None
    if manifest and (official := manifest.counts.get(listed.name)):  # shorter annotation files also reduce it
        coverage["queries_expected"] = max(len(listed.queries), official.queries)
        if official.gallery and not listed.caveats:
            coverage["pictures_expected"] += max(0, official.gallery - len(listed.gallery))
    caveats = benchmark.caveats
    if coverage["queries"] < coverage["queries_expected"] or coverage["pictures"] < coverage["pictures_expected"]:
        counts = "{queries:,} of {queries_expected:,} queries, {pictures:,} of {pictures_expected:,} listed pictures"
        caveats = (*caveats, f"reduced: {counts.format(**coverage)}")
    return replace(benchmark, contents=contents, coverage=coverage, caveats=caveats)


def _group_duplicates(benchmark: Benchmark, file_metadata: FileMetadata) -> dict[str, list[str]]:
    """For each readable image, by id: the gallery ids of the same image, targets first and then the shortest."""
    items = [item for item in list_items(benchmark) if item.id in benchmark.contents]
    keys = dict(zip((item.id for item in items), file_metadata.get_duplicate_keys(items), strict=True))
    targets = {target for query in benchmark.queries for target in query.targets}
    groups = defaultdict(list)
    for item in sorted(benchmark.gallery, key=lambda item: (item.id not in targets, len(item.id), item.id)):
        groups[keys.get(item.id)].append(item.id)
    return {item_id: groups[key] for item_id, key in keys.items()}


def find_copies(benchmark: Benchmark, file_metadata: FileMetadata) -> dict[str, str]:
    """Map the id of each copy of a gallery image to the id that represents it: a target's, or else the shortest."""
    groups = _group_duplicates(benchmark, file_metadata)
    return {item_id: group[0] for item_id, group in groups.items() if group and group[0] != item_id}


def merge_copies(benchmark: Benchmark, copies: Mapping[str, str]) -> Benchmark:
    """Remove the `copies` from the gallery, and replace each by its representative wherever a query names it."""
    if not copies:
        return benchmark

    @cache  # queries may share one long list of candidates
    def merge_ids(ids: tuple[str, ...]) -> Ids:
        return Ids(dict.fromkeys(copies.get(item_id, item_id) for item_id in ids))

    queries = []
    for query in benchmark.queries:
        exclude = merge_ids(query.exclude)
        for target in query.targets:
            if target not in query.exclude and copies.get(target, target) in exclude:
                raise SttError(
                    f"The target {target} of the query {query.id} is a copy of its reference, or of another image "
                    "that is excluded from its ranking. Name another target."
                )
        merged = replace(
            query,
            targets=merge_ids(query.targets),
            exclude=exclude,
            candidates=merge_ids(query.candidates) if query.candidates else None,
            subset=merge_ids(query.subset),
            group=copies.get(query.group, query.group),
        )
        queries.append(merged)
    gallery = tuple(item for item in benchmark.gallery if item.id not in copies)
    if copy_count := len(benchmark.gallery) - len(gallery):
        log.info("Copies count as one image, which makes the gallery smaller by %s.", f"{copy_count:,}")
    return replace(benchmark, queries=tuple(queries), gallery=gallery, copies=dict(copies))


def find_reference_copies(benchmark: Benchmark, file_metadata: FileMetadata) -> dict[str, set[str]]:
    """For each reference, by id: the gallery ids of the same image at any size, quality or format."""
    duplicates = _group_duplicates(benchmark, file_metadata)
    files = [item for item in benchmark.gallery if item.id in benchmark.contents and not item.box]
    fingerprints = file_metadata.get_fingerprints(files)
    references = [item for item in {query.reference for query in benchmark.queries} if item and not item.box]
    references = [item for item in references if item.id in benchmark.contents]
    copies = {reference.id: set(duplicates[reference.id]) for reference in references}
    neighbours = find_neighbours(file_metadata.get_fingerprints(references), fingerprints)
    for reference, rows in zip(references, neighbours, strict=True):
        if rows := [row for row in rows if files[row].id not in copies[reference.id]]:
            resaved = file_metadata.find_resaved_copies(reference, [files[row] for row in rows], fingerprints[rows])
            copies[reference.id].update(item.id for item in resaved)
    return copies


def _exclude_references(benchmark: Benchmark) -> Benchmark:
    """Apply the setting reference=remove."""
    queries = []
    for query in benchmark.queries:
        added_ids = [benchmark.copies.get(query.reference.id, query.reference.id)] if query.reference else []
        queries.append(replace(query, exclude=(*query.exclude, *added_ids)))
    return replace(benchmark, queries=tuple(queries), caveats=(*benchmark.caveats, "reference removed"))


def exclude_reference_copies(benchmark: Benchmark, copies: Mapping[str, set[str]]) -> Benchmark:
    """Make each query that excludes its reference also exclude the reference's `copies`, unless they are targets."""
    queries = []
    for query in benchmark.queries:
        if query.reference and benchmark.copies.get(query.reference.id, query.reference.id) in query.exclude:
            added_ids = copies.get(query.reference.id, set()) - {*query.exclude, *query.targets}
            query = replace(query, exclude=(*query.exclude, *sorted(added_ids)))
        queries.append(query)
    return replace(benchmark, queries=tuple(queries))


def _drop_images(benchmark: Benchmark, dropped: Collection[str]) -> Benchmark:
    """Remove the ids in `dropped`, and the queries that lose their reference or their targets."""

    @cache  # queries may share one long list of candidates
    def filter_ids(ids: tuple[str, ...]) -> Ids:
        return Ids(item_id for item_id in ids if item_id not in dropped)

    queries = []
    for query in benchmark.queries:
        required = query.targets[:1] if benchmark.main_target_only else query.targets
        if (query.reference and query.reference.id in dropped) or (required and not filter_ids(required)):
            continue
        candidates = filter_ids(query.candidates) if query.candidates else None
        targets, subset = filter_ids(query.targets), filter_ids(query.subset)
        queries.append(replace(query, targets=targets, candidates=candidates, subset=subset))
    gallery = tuple(item for item in benchmark.gallery if item.id not in dropped)
    outside = tuple(captions for item_id, captions in benchmark.descriptions.items() if item_id in dropped)
    return replace(benchmark, queries=tuple(queries), gallery=gallery, outside=(*benchmark.outside, *outside))


def _sample_gallery(benchmark: Benchmark, size: int) -> Benchmark:
    shuffled = sorted((item.id for item in benchmark.gallery), key=make_shuffle_key)
    subset = _drop_images(benchmark, set(shuffled[size:]))
    if not subset.queries:
        raise SttError(f"No query has its reference and target among {size:,} images. Raise gallery_limit.")
    caveat = f"seeded subset of {len(subset.gallery):,} gallery pictures, with {len(subset.queries):,} queries"
    coverage = subset.coverage | {"queries": len(subset.queries)}
    # The dropped images do not become training data, so that one tuned model serves every size.
    return replace(subset, outside=benchmark.outside, caveats=(*subset.caveats, caveat), coverage=coverage)


def sample_queries(benchmark: Benchmark, limit: int | Mapping[str, int]) -> Benchmark:
    """Take whole groups in a fixed shuffled order, so that a smaller `limit` gives a subset of a larger one.

    In a suite, tasks are interleaved, as are the groups within each. Tasks that a mapping omits stay whole.
    """
    shuffled = sorted(benchmark.queries, key=lambda query: (make_shuffle_key(query.group), make_shuffle_key(query.id)))
    if benchmark.kinds or not isinstance(limit, int):
        shuffled = _interleave_queries(shuffled, lambda query: (query.task, query.group))
        shuffled = _interleave_queries(shuffled, lambda query: query.task)
    if isinstance(limit, int):
        selected = shuffled[:limit]
    else:
        tasks = sorted({query.task for query in shuffled})
        if unknown := limit.keys() - tasks:
            raise SttError(f"{benchmark.name} has no task {min(unknown)!r}. Give limits for: {', '.join(tasks)}.")
        selected = []
        for task in tasks:
            selected += [query for query in shuffled if query.task == task][: limit.get(task)]
    if len(selected) == len(benchmark.queries):
        return benchmark
    selected_ids = {query.id for query in selected}
    subset = benchmark.only(query for query in benchmark.queries if query.id in selected_ids)
    caveats = (*benchmark.caveats, f"seeded subset of {len(selected):,} queries")
    return replace(subset, caveats=caveats, coverage=benchmark.coverage | {"queries": len(selected)})


def _interleave_queries(queries: list[Query], key: Callable[[Query], Hashable]) -> list[Query]:
    """Order by round robin: the first query of every key, then the second of every key, and so on."""
    counters: defaultdict[Hashable, Iterator[int]] = defaultdict(count)
    return sorted(queries, key=lambda query: next(counters[key(query)]))
