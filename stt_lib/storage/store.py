"""The cache: a content-addressed key-value store in one SQLite file.

A key identifies a series, such as the views of an image or the samples of a prompt, and a position identifies one
value in it, so a request for fewer values reuses the first ones. Each write is one transaction.
"""

import hashlib
import json
import logging
import math
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import batched
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any

from stt_lib.errors import SttError
from stt_lib.storage import database
from stt_lib.storage.migrations import FORMAT_1_SUBQUERY, IS_FORMAT_1_ROW, migrate_database, move_user_data
from stt_lib.storage.permissions import restrict_permissions
from stt_lib.storage.recovery import read_surviving_rows
from stt_lib.support.locks import make_lock
from stt_lib.support.scratch import delete_orphaned_scratch_files
from stt_lib.support.staleness import StaleError, retry_if_stale

log = logging.getLogger(__name__)

MATRIX_DIRECTORY = "matrices-v1"
_KEYS_PER_READ = 1000  # a reader blocks other processes, so it releases the lock often
_EMPTY_SUBQUERY = "(SELECT 0 key, 0 position, 0 value, 0 model, 0 checksum WHERE 0)"


def make_key(*parts: object) -> bytes:
    """The cache key of a value, from all the `parts` that determine it.

    Every string in `parts`, dict keys included, is part of the stored format: rewording one discards cached values.
    """
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


def make_keys(series: str, namespace: str, names: Iterable[str]) -> list[bytes]:
    """`make_key(series, namespace, name)` for each name, several times as fast.

    >>> make_keys("views", "a", ['é"']) == [make_key("views", "a", 'é"')]
    True
    """
    prefix = json.dumps([series, namespace]).removesuffix("]")
    return [hashlib.sha256(f"{prefix}, {encode_basestring_ascii(name)}]".encode()).digest() for name in names]


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate, as a truncated emoji leaves, by "?". Tokenizers and SQLite refuse them."""
    return text.encode(errors="replace").decode()


class Cache:
    @retry_if_stale
    def __init__(self, directory: Path, readonly: bool = False) -> None:
        """With `readonly`, nothing is created or changed, and a cache that does not exist is empty."""
        self.path = directory / "cache.sqlite"
        self._lock_path = directory / "cache.lock"
        self.table = "entries"
        """What to select from: the table, or an equivalent subquery if it cannot be created or migrated."""
        existing_paths = filter(os.path.exists, (directory, self.path))
        self.writable = not readonly and all(os.access(path, os.W_OK) for path in existing_paths)
        if self.writable:
            with self.lock_exclusively():
                database.finish_replacement(self.path)
            for subdirectory in directory.glob("*-v1"):
                delete_orphaned_scratch_files(subdirectory)
        with self.transaction() as db:
            if db.execute("PRAGMA user_version").fetchone()[0] > database.FORMAT_VERSION:
                raise SttError(f"{self.path} was written by a newer release. Upgrade, or set STT_CACHE elsewhere.")
            if self.writable:
                restrict_permissions(directory)
                move_user_data(directory)
            column_count = len(db.execute("PRAGMA table_info(entries)").fetchall())
            if column_count < 5 and self.writable:
                migrate_database(db, has_table=bool(column_count))
            elif column_count < 5:
                self.table = FORMAT_1_SUBQUERY if column_count else _EMPTY_SUBQUERY

    def read(self, keys: Sequence[bytes], count: int = 1, model: str = "") -> Iterator[dict[int, bytes]]:
        """For each key, its values at positions below `count`. A corrupt value is deleted, and raises StaleError.

        Values of format 1 have no checksum and no model. Reading gives them a checksum and the name `model`.
        """
        for key_batch, row_lists in self._select(f"position, value, checksum, {IS_FORMAT_1_ROW}", keys, count):
            format_1_keys = set()
            for key, rows in zip(key_batch, row_lists, strict=True):
                for position, value, checksum, is_format_1 in rows:
                    if is_format_1 and isinstance(value, bytes):
                        format_1_keys.add(key)
                    elif checksum != _compute_checksum(key, position, value):
                        raise self._repair("an entry fails its checksum")
            if model and self.writable:
                update = "UPDATE entries SET model = ?, checksum = compute_checksum(key, position, value)"
                parameters = [(replace_surrogates(model), key) for key in format_1_keys]
                self.execute_many(f"{update} WHERE key = ? AND {IS_FORMAT_1_ROW}", parameters)
            yield from (_Series(self, rows) for rows in row_lists)

    def find_missing(self, keys: Sequence[bytes], count: int = 1) -> Iterator[list[int]]:
        """For each key, the positions below `count` that have no value."""
        for _, row_lists in self._select("position", keys, count):
            for rows in row_lists:
                yield [] if len(rows) == count else sorted(set(range(count)) - {row[0] for row in rows})

    def get_insertion_order(self, keys: Sequence[bytes]) -> Iterator[float]:
        """For each key, a number that is larger if it was written later, and infinite if it is missing."""
        for _, row_lists in self._select("rowid" if self.table == "entries" else "0", keys, 1):
            yield from (rows[0][0] if rows else math.inf for rows in row_lists)

    def write(self, entries: Iterable[tuple[bytes, int, bytes]], model: str = "unnamed") -> None:
        """Store (key, position, value) `entries`. The first writer wins, so all processes see one value."""
        model = replace_surrogates(model)
        self.execute_many(database.INSERT_ROW, [(*entry, model, _compute_checksum(*entry)) for entry in entries])

    def merge_from(self, other: Cache) -> None:
        """Copy the entries of `other` into this cache."""
        with other.transaction() as db:
            for rows in batched(db.execute(f"SELECT * FROM {other.table}"), 10 * _KEYS_PER_READ):
                self.execute_many(database.INSERT_ROW, rows)

    @retry_if_stale
    def execute_many(self, statement: str, rows: Sequence[tuple]) -> None:
        """Execute `statement` once for each of `rows`, in one transaction."""
        if not rows:
            return
        if not self.writable:
            raise SttError(
                f"This needs to write to the cache at {self.path.parent}, which is read-only. "
                "Set STT_CACHE to a directory that you can write to, such as a copy of it."
            )
        with self.transaction("IMMEDIATE") as db:
            db.create_function("compute_checksum", 3, _compute_checksum)
            db.executemany(statement, rows)

    @contextmanager
    def transaction(self, mode: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        """If the file turns out to be corrupt, it is repaired and StaleError is raised."""
        # A connection per transaction is cheap, is safe across threads and forks, and lets the file be replaced.
        with self.lock_exclusively(), database.connect(self.path) as db:
            db.execute(f"BEGIN {mode}")
            yield db
            db.commit()

    @contextmanager
    def lock_exclusively(self) -> Iterator[None]:
        """A block in which no other process that may write has the database open. Errors become SttError."""
        try:
            if self.writable:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # A reader locks too if it may, since SQLite's own locks cannot be relied on across hosts.
            can_lock = self.writable or all(os.access(path, os.W_OK) for path in (self.path.parent, self._lock_path))
            with make_lock(self._lock_path) if can_lock else nullcontext():
                if self.writable and not os.path.exists(self.path):
                    self.path.touch(0o644)
                yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:  # SQLite's message may quote corrupt bytes
            if database.is_corruption(error):
                raise self._repair(repr(str(error))[1:-1][:100]) from None
            raise SttError(
                f"Cannot use the cache at {self.path}: {error}. Free some disk space or set STT_CACHE to "
                "another directory, then run again. Finished work is kept."
            ) from None

    def diagnose_missing_entry(self) -> SttError:
        """The error to raise for an entry that has just disappeared. A corrupt index can hide one."""
        with self.transaction() as db:
            [status] = db.execute("PRAGMA integrity_check(1)").fetchone()
        if status != "ok":
            return self._repair("its index does not match its entries")
        return StaleError("Another process pruned entries of the cache that this one was using. Run again.")

    def _select(self, columns: str, keys: Sequence[bytes], count: int) -> Iterator[tuple[Sequence[bytes], list[list]]]:
        """Yield batches of keys, with each key's rows at positions below `count`."""
        statement = f"SELECT {columns} FROM {self.table} WHERE key = ? AND position < ?"

        @retry_if_stale
        def select_batch(key_batch: Sequence[bytes]) -> list[list]:
            with self.transaction() as db:
                return [db.execute(statement, (key, count)).fetchall() for key in key_batch]

        for key_batch in batched(keys, _KEYS_PER_READ):
            yield key_batch, select_batch(key_batch)

    def _repair(self, cause: str) -> SttError:
        """Copy every intact entry to a new file. Returns the error to raise, which is StaleError on success."""
        message = f"{self.path} is damaged ({cause})"
        if not self.writable:
            return SttError(f"{message}. A run that may write to it, or to a copy, repairs it.")
        try:
            with make_lock(self._lock_path), closing(read_surviving_rows(self.path)) as rows:
                database.replace_database(self.path, (row for row in rows if _is_intact(row)))
        except (sqlite3.Error, OSError) as error:
            return SttError(f"{message}, and its repair failed: {error}. Free as much disk space as the file takes.")
        log.warning("%s. It was repaired, and every intact entry is kept.", message)
        return StaleError(f"{message}. It was repaired, so run again. If this recurs, check the disk.")


class _Series(dict[int, bytes]):
    """The values of one key, by position. A missing position raises SttError rather than KeyError."""

    def __init__(self, cache: Cache, rows: Iterable[Sequence[Any]]) -> None:
        super().__init__((row[0], row[1]) for row in rows)
        self._cache = cache

    def __missing__(self, position: int) -> bytes:
        raise self._cache.diagnose_missing_entry()


def _is_intact(row: tuple) -> bool:
    """A row of format 1 has no checksum, so it is trusted only if it is short enough to lie within one page."""
    key, position, value, model, checksum = row
    expected = _compute_checksum(key, position, value)
    is_format_1 = model is None and checksum is None
    return expected >= 0 and (checksum == expected or (is_format_1 and len(value) < database.PAGE_SIZE // 2))


def _compute_checksum(key: object, position: object, value: object) -> int:
    """The CRC-32 of all three, or -1 if corruption has changed the type of one."""
    if isinstance(key, bytes) and isinstance(position, int) and isinstance(value, bytes):
        return zlib.crc32(value, zlib.crc32(b"%b%d" % (key, position)))
    return -1
