"""The cache's SQLite file: its schema, connections to it, and its atomic replacement by a rewritten copy."""

import logging
import os
import shutil
import sqlite3
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from stt_lib.support.locks import supports_locking

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
PAGE_SIZE = 16384  # wastes less space around a vector than SQLite's default of 4096
CREATE_TABLE = """CREATE TABLE entries (
    key BLOB, position INTEGER, value BLOB NOT NULL, model TEXT, checksum INTEGER, PRIMARY KEY (key, position))"""
INSERT_ROW = "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?)"
_ENVIRONMENT_ERRORS = ("BUSY", "CANTOPEN", "FULL", "IOERR", "LOCKED", "NOMEM", "PERM", "READONLY")
_TEMPORARY_PREFIX = "stt-pruned-cache-"


def open_connection(path: Path) -> sqlite3.Connection:
    """Where the file system has no locks, SQLite takes none, so the caller must hold the cache's lock.

    A `path` that does not exist gives an empty database in memory.
    """
    if not os.path.exists(path):
        return sqlite3.connect(":memory:", isolation_level=None)
    uri = f"file:{quote(os.fsencode(path), safe='')}?nolock={int(not supports_locking(path, 'lockf'))}"
    return sqlite3.connect(uri, uri=True, timeout=120, isolation_level=None)


@contextmanager
def connect(path: Path) -> Iterator[sqlite3.Connection]:
    """`open_connection` with the cache's pragmas, closed at the end of the block."""
    with closing(open_connection(path)) as db:
        db.execute("PRAGMA cache_size = -32000")  # in KB; a transaction that outgrows it syncs twice
        if not db.execute("PRAGMA page_count").fetchone()[0]:  # these apply only to a new file
            db.execute(f"PRAGMA page_size = {PAGE_SIZE}")
            db.execute("PRAGMA auto_vacuum = FULL")  # deleting then shrinks the file, without space for a copy
        yield db


def is_corruption(error: Exception) -> bool:
    """Whether `error` is due to the file's content, rather than to disk space, permissions or locks."""
    error_name = getattr(error, "sqlite_errorname", "")
    return not isinstance(error, OSError) and not any(cause in error_name for cause in _ENVIRONMENT_ERRORS)


def replace_database(path: Path, rows: Iterable[Sequence[object]], use_temporary_directory: bool = False) -> None:
    """Atomically replace the database at `path` by one with these `rows`. The caller must hold the cache's lock.

    With `use_temporary_directory`, the copy is written there and `path` becomes a link to it, which frees the old
    file before the copy moves back. So `path` names a complete database at every moment.
    """
    scratch, link = _get_scratch_paths(path)
    try:
        if use_temporary_directory:
            scratch = Path(tempfile.gettempdir(), f"{_TEMPORARY_PREFIX}{uuid.uuid4().hex}.sqlite")
            link.symlink_to(scratch)  # first, so that finish_replacement finds the copy after a kill
        scratch.touch(0o600)
        with connect(scratch) as db:
            db.executescript(f"PRAGMA journal_mode = OFF; PRAGMA user_version = {FORMAT_VERSION}; {CREATE_TABLE}")
            db.execute("BEGIN")
            db.executemany(INSERT_ROW, rows)
            db.commit()
        scratch.chmod(path.stat().st_mode)
        (link if use_temporary_directory else scratch).replace(path)
    finally:
        finish_replacement(path)


def finish_replacement(path: Path) -> None:
    """Complete or undo a `replace_database` that stopped at any step. The caller must hold the cache's lock."""
    scratch, link = _get_scratch_paths(path)
    if temporary := _resolve_temporary_copy(path):
        try:
            shutil.copy(temporary, scratch)
            link.unlink(missing_ok=True)
            link.symlink_to(temporary)
            scratch.replace(path)
        except OSError as error:
            log.warning("The pruned cache stays in %s until there is space for it at %s: %s", temporary, path, error)
    if (temporary := _resolve_temporary_copy(link)) and not _resolve_temporary_copy(path):
        temporary.unlink(missing_ok=True)
    link.unlink(missing_ok=True)
    scratch.unlink(missing_ok=True)


def _get_scratch_paths(path: Path) -> tuple[Path, Path]:
    return path.with_name(f"{path.name}-new"), path.with_name(f"{path.name}-link")


def _resolve_temporary_copy(path: Path) -> Path | None:
    """The target of `path`, if it is a link that `replace_database` made."""
    is_temporary_link = path.is_symlink() and path.readlink().name.startswith(_TEMPORARY_PREFIX)
    return path.readlink() if is_temporary_link else None
