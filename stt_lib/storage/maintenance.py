"""Measure and prune the cache. Nothing here changes a file that cannot be recomputed."""

import logging
import shutil
import sqlite3
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from stt_lib.errors import SttError
from stt_lib.storage.database import connect, is_corruption, replace_database
from stt_lib.storage.store import MATRIX_DIRECTORY, Cache
from stt_lib.support.staleness import retry_if_stale

log = logging.getLogger(__name__)

UNLABELLED = "unlabelled"
"""The model name of format 1 entries that have not been read since the migration."""
_MODEL_NAME = f"CAST(coalesce(model, '{UNLABELLED}') AS TEXT)"
_MAX_ROWS_PER_DELETE = 1024


@retry_if_stale
def measure_entries(cache: Cache) -> dict[str, tuple[int, int]]:
    """For each model, the number of its entries and their size in bytes, largest first."""
    with cache.transaction() as db:
        columns = f"{_MODEL_NAME}, count(*), total(length(key) + length(value))"
        rows = db.execute(f"SELECT {columns} FROM {cache.table} GROUP BY 1 ORDER BY 3 DESC")
        return {model: (count, int(size)) for model, count, size in rows}


def measure_files(directory: Path) -> dict[str, int]:
    """The size in bytes of each file and subdirectory of `directory`."""
    sizes = {}
    for child in sorted(directory.glob("*")):
        with suppress(OSError):  # another process may delete a file at any moment
            sizes[child.name] = sum(path.stat().st_size for path in (child, *child.rglob("*")) if path.is_file())
    return sizes


@retry_if_stale
def prune_cache(directory: Path, models: Sequence[str]) -> None:
    """Delete the entries of `models` and free their disk space. Every matrix is deleted too, as it copies entries."""
    cache = Cache(directory)
    known_names = [*measure_entries(cache), MATRIX_DIRECTORY]
    if unknown := [model for model in models if model not in known_names]:
        raise SttError(f"The cache has nothing under {unknown[0]!r}. Choose from: {', '.join(known_names)}.")
    if not cache.writable:
        raise SttError(f"The cache at {directory} is read-only, so it cannot be pruned.")
    shutil.rmtree(directory / MATRIX_DIRECTORY, ignore_errors=True)  # first, since that frees space for the copy
    if set(models) == {MATRIX_DIRECTORY}:
        return
    condition = f"{_MODEL_NAME} IN ({', '.join('?' * len(models))})"
    with cache.lock_exclusively():
        for use_temporary_directory in (False, True):  # copying is fastest, but needs space for the retained rows
            try:
                with closing(_read_retained_rows(cache.path, condition, models)) as rows:  # releases its read lock
                    return replace_database(cache.path, rows, use_temporary_directory)
            except (OSError, sqlite3.Error) as error:
                if is_corruption(error):
                    raise
        _delete_in_batches(cache.path, condition, models)


def _read_retained_rows(path: Path, condition: str, models: Sequence[str]) -> Generator[Sequence[object]]:
    with connect(path) as db:
        yield from db.execute(f"SELECT * FROM entries WHERE NOT {condition} ORDER BY rowid", models)


def _delete_in_batches(path: Path, condition: str, models: Sequence[str]) -> None:
    """A batch needs disk space only for the pages that it changes, and is made smaller until it fits."""
    with connect(path) as db:
        db.execute("PRAGMA secure_delete = FAST")  # or every deleted page may be copied to the journal
        row_ids = [row[0] for row in db.execute(f"SELECT rowid FROM entries WHERE {condition} ORDER BY 1", models)]
        batch_size = _MAX_ROWS_PER_DELETE
        while row_ids:
            try:
                bounds = row_ids[-batch_size:][0], row_ids[-1]
                db.execute(f"DELETE FROM entries WHERE rowid BETWEEN ? AND ? AND {condition}", [*bounds, *models])
                del row_ids[-batch_size:]
                batch_size = min(2 * batch_size, _MAX_ROWS_PER_DELETE)
            except sqlite3.Error as error:
                if batch_size == 1 or is_corruption(error):
                    raise
                batch_size = max(batch_size // 4, 1)
        if db.execute("PRAGMA freelist_count").fetchone()[0]:  # an earlier release's file has no auto_vacuum
            log.warning("There was no disk space to shrink %s. New entries will reuse its free pages.", path)
