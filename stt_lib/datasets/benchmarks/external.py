"""Read a benchmark in MTEB's or M-BEIR's layout, from a directory or from the Hugging Face hub."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stt_lib.datasets.benchmarks.sample import get_temporary_directory
from stt_lib.datasets.spreadsheet import SUFFIXES
from stt_lib.errors import DataError, SttError, format_names, summarize_error
from stt_lib.settings import Settings, get_cache_directory
from stt_lib.support.files import write_atomically
from stt_lib.support.progress import make_progress_bar
from stt_lib.support.staleness import get_file_stamp, hash_file
from stt_lib.types import Benchmark, Item, Query

METRICS = ("R@10", "R@1", "R@5", "R@50", "mAP@5", "mAP@10")
_TABLE_NAMES = {"corpus": "corpus", "queries": "query|queries", "qrels": "qrels|data", "top_ranked": "top_ranked"}
_HUB_PATTERNS = [f"{name}*.parquet" for names in _TABLE_NAMES.values() for name in names.split("|")]
_HUB_PATTERNS += [f"{directory}/*_task7_*" for directory in ("query", "qrels", "cand_pool/local")]
_LAYOUTS = "MTEB's layout (corpus/, query/ and qrels/, as parquet) or M-BEIR's (query/, cand_pool/ and qrels/)"

type QueryFields = dict[str, dict[str, Any]]
"""By query id: the arguments of `Query`, but for the id and the targets."""
type Qrel = tuple[Any, Any, Any]
"""A query id, a gallery id and a relevance score."""


def is_mbeir_query_file(path: Path) -> bool:
    return Path(os.path.abspath(path)).match("query/*/mbeir_*.jsonl")


def read_external_benchmark(source: str, root: Path, settings: Settings, labels_only: bool = False) -> Benchmark:
    """`source` is a directory or a data set's name, then optionally `:SPLIT` (MTEB) or `:TASK` (M-BEIR)."""
    location, selector = source, ""
    if not os.path.exists(os.path.expanduser(source)) and (match := re.fullmatch(r"(.+):(\w+)", source)):
        location, selector = match.groups()
    directory = image_root = Path(os.path.abspath(os.path.expanduser(location)))
    name = directory.name
    if is_mbeir_query_file(directory):
        selector = directory.stem.removeprefix("mbeir_")
        directory = image_root = directory.parents[2]
    elif directory.is_file():
        raise SttError(
            f"{source} is in an unsupported format ({directory.suffix or 'no suffix'}). Give a query table "
            f"({', '.join(SUFFIXES)}), or a directory in {_LAYOUTS}."
        )
    elif not directory.is_dir():
        directory, image_root = _download_dataset(location, settings.dry), root
    try:
        if any(directory.glob("query/*/mbeir_*.jsonl")):
            return _read_mbeir(directory, selector, image_root)
        image_cache = (get_temporary_directory() if settings.dry else get_cache_directory()) / "mteb-v1"
        return _read_mteb(directory, name, selector, image_cache, labels_only)
    except SttError as error:
        raise DataError(f"Cannot read the benchmark {source}. {error}") from None
    except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{type(error).__name__}: {summarize_error(error)}"
        raise DataError(f"{source} is damaged ({cause}). It must have {_LAYOUTS}.") from None


def _download_dataset(name: str, offline: bool) -> Path:
    import huggingface_hub

    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or re.search(r"\.[a-zA-Z]+$", name):
        raise SttError(f"There is no file or directory {name}. Give a query table, or a directory in {_LAYOUTS}.")
    try:
        options: dict[str, Any] = {"allow_patterns": _HUB_PATTERNS, "local_files_only": offline}
        return Path(huggingface_hub.snapshot_download(name, repo_type="dataset", **options))
    except Exception as error:  # the errors of the hub and of its HTTP client share no base class
        cause = "a dry run downloads nothing" if offline else summarize_error(error).rstrip(".")
        raise DataError(
            f"{name} is not a built-in benchmark or a directory, and cannot be downloaded from Hugging Face: {cause}."
        ) from None


def _build_benchmark(name: str, gallery: Sequence[Item], fields: QueryFields, qrels: Iterable[Qrel]) -> Benchmark:
    """A target is an image with a positive score. Queries without qrels are omitted, as MTEB omits them."""
    scores: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for query_id, item_id, score in qrels:
        scores[str(query_id)][str(item_id)] = float(score)
    if unknown := [query_id for query_id in scores if query_id not in fields]:
        raise SttError(f"The qrels name queries that it does not have: {format_names(unknown)}.")
    queries = []
    for query_id, arguments in fields.items():
        if targets := tuple(item_id for item_id, score in scores.get(query_id, {}).items() if score > 0):
            try:
                queries.append(Query(id=query_id, targets=targets, **arguments))
            except SttError as error:
                raise SttError(f"Query {query_id}: {error}") from None
    caveats = [f"{len(scores) - len(queries):,} with no target left out"] if len(queries) < len(scores) else []
    if len({score for by_id in scores.values() for score in by_id.values() if score > 0}) > 1:
        caveats.append("graded relevance read as binary")
    return Benchmark(name=name, queries=tuple(queries), gallery=tuple(gallery), metrics=METRICS, caveats=tuple(caveats))


def _add_query(fields: QueryFields, query_id: object, text: str, reference: Item | None) -> None:
    if str(query_id) in fields:
        raise SttError(f"Two queries have the id {query_id!r}.")
    fields[str(query_id)] = {"text": text, "reference": reference}


def _read_mteb(directory: Path, name: str, split: str, image_cache: Path, labels_only: bool) -> Benchmark:
    shards = {table: _find_shards(directory, table, split) for table in _TABLE_NAMES}
    if absent := [table for table in ("corpus", "queries", "qrels") if not shards[table]]:
        raise SttError(f"It has no parquet files of {' or '.join(absent)}. Give a directory in {_LAYOUTS}.")
    gallery = []
    for shard in shards["corpus"]:
        ids = _read_columns(shard, "id")
        paths = [shard] * len(ids) if labels_only else _extract_images(shard, image_cache)
        gallery += [Item(str(item_id), path) for (item_id,), path in zip(ids, paths, strict=True)]
    fields: QueryFields = {}
    references: dict[str, Item] = {}  # by content hash, so that the queries of one image form one group
    for shard in shards["queries"]:
        paths = _extract_images(shard, image_cache, required=False)
        for (query_id, text), path in zip(_read_columns(shard, "id", "text"), paths, strict=True):
            reference = None
            if path.exists():
                reference = references.setdefault(hash_file(path), Item(f"query/{query_id}", path))
            _add_query(fields, query_id, text, reference)
    for shard in shards["top_ranked"]:
        for query_id, candidates in _read_columns(shard, "query-id", "corpus-ids"):
            fields[str(query_id)]["candidates"] = sorted(map(str, candidates))
    qrels = (row for shard in shards["qrels"] for row in _read_columns(shard, "query-id", "corpus-id", "score"))
    # The colon keeps a run's benchmark name from being read as a name on the hub.
    return _build_benchmark(f"mteb:{name}/{split}".removesuffix("/"), gallery, fields, qrels)


def _find_shards(directory: Path, table: str, split: str) -> list[Path]:
    """Return a table's parquet files for `split`, by default "test". A table with one split serves every split."""
    splits = defaultdict(list)
    for path in sorted(directory.rglob("*.parquet", recurse_symlinks=True)):
        if match := re.match(rf"(?:{_TABLE_NAMES[table]})[/.-](.*)", path.relative_to(directory).as_posix()):
            split_name = re.search(r"train|val(?:idation)?|dev|test", match[1])
            splits[split_name[0] if split_name else ""].append(path)
    if (split or "test") in splits:
        return splits[split or "test"]
    if len(splits) > 1 or (split and splits and table == "qrels"):
        raise SttError(f"Its {table} have no split {split or 'test'!r}. Append :SPLIT, one of {sorted(splits)}.")
    return next(iter(splits.values()), [])


def _read_columns(shard: Path, *columns: str) -> list[tuple[Any, ...]]:
    import pyarrow.parquet as pq

    available = pq.read_schema(shard).names
    names = ["_id" if column == "id" and "_id" in available else column for column in columns]
    if absent := [name for name in names if name not in available]:
        raise SttError(f"{shard} has no column {absent[0]!r}; it has {', '.join(available)}.")
    table = pq.read_table(shard, columns=names)
    return list(zip(*(table[name].to_pylist() for name in names), strict=True))


def _extract_images(shard: Path, image_cache: Path, required: bool = True) -> list[Path]:
    """Stream the column `image` into files, and return a path for each row. A row without an image has no file.

    The files are named by row number, since an id is not safe as a file name. A directory holds 100 of them, since
    each atomic write lists its directory.
    """
    import pyarrow.parquet as pq

    key = repr((str(shard.resolve()), get_file_stamp(shard.stat())))
    directory = image_cache / hashlib.sha256(key.encode()).hexdigest()[:32]
    with pq.ParquetFile(shard, buffer_size=2**20, pre_buffer=False) as file:
        paths = [directory / str(row // 100) / str(row) for row in range(file.metadata.num_rows)]
        has_images = "image" in file.schema_arrow.names
        if required and not has_images:
            raise SttError(f"{shard} has no column 'image'. Only a corpus of images can be ranked.")
        if not has_images or all(path.exists() for path in paths):
            return paths
        cells = (cell for batch in file.iter_batches(16, columns=["image"]) for cell in batch["image"].to_pylist())
        with make_progress_bar("Extracting images", len(paths), "images") as bar:
            for path, cell in zip(paths, cells, strict=True):
                content = cell["bytes"] if isinstance(cell, Mapping) else cell
                if not isinstance(content, bytes) and isinstance(cell, Mapping) and cell.get("path"):
                    raise SttError(f"{shard} names the image {cell['path']!r}, but does not contain its bytes.")
                if content is not None and not path.exists():
                    with write_atomically(path) as temporary_path:
                        temporary_path.write_bytes(content)
                bar.update()
    return paths


def _read_mbeir(directory: Path, selector: str, image_root: Path) -> Benchmark:
    """Read the one query file whose name contains `selector`, preferring the test split, with its local pool."""
    files = {path.stem.removeprefix("mbeir_"): path for path in sorted(directory.glob("query/*/mbeir_*.jsonl"))}
    matches = [name for name in files if selector in name]
    matches = [name for name in matches if name.endswith("_test")] or matches
    if len(matches) != 1:
        raise SttError(f"Choose its task by appending :TASK, one of {', '.join(matches or files)}.")
    [name] = matches
    pools = [directory / f"cand_pool/local/mbeir_{stem}_cand_pool.jsonl" for stem in (name, name.rpartition("_")[0])]

    def make_item(item_id: str, image_path: str | None) -> Item:
        if not image_path or Path(image_path).anchor or ".." in Path(image_path).parts:
            raise SttError(f"The image path of {item_id} is {image_path!r}. It must be a path inside the data set.")
        return Item(item_id, image_root / image_path)

    pool_records = _read_json_lines(pools[0] if pools[0].exists() else pools[1])
    gallery = [make_item(record["did"], record["img_path"]) for record in pool_records]
    gallery_by_path = {item.path: item for item in gallery}
    fields: QueryFields = {}
    qrels: list[Qrel] = []
    for record in _read_json_lines(files[name]):
        reference = make_item(path, path) if (path := record.get("query_img_path")) else None
        reference = reference and gallery_by_path.get(reference.path, reference)
        _add_query(fields, record["qid"], record["query_txt"], reference)
        qrels += [(record["qid"], item_id, 1) for item_id in record.get("pos_cand_list", ())]
    qrels_path = directory / "qrels" / files[name].parent.name / f"mbeir_{name}_qrels.txt"
    if qrels_path.exists():  # M-BEIR scores by this file, whose lines are QUERY_ID 0 GALLERY_ID SCORE TASK
        lines = map(str.split, qrels_path.read_text(encoding="utf-8-sig").splitlines())
        qrels = [(cells[0], cells[2], cells[3]) for cells in lines if cells]
    return _build_benchmark(f"m-beir:{name}", gallery, fields, qrels)


def _read_json_lines(path: Path) -> Iterator[Any]:
    with path.open(encoding="utf-8-sig") as file:
        yield from (json.loads(line) for line in file if line.strip())
