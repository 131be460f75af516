"""Read the surviving rows of a corrupt database.

SQLite reaches a row only through the first page and the B-tree above the row's leaf, so one bad page can hide every
row. Here each leaf is declared to be the root of the table in turn, and SQLite reads it on its own.
"""

import sqlite3
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path

from stt_lib.storage.database import PAGE_SIZE, open_connection

# From sqlite.org/fileformat.html
_PAGE_SIZE_FIELD = slice(16, 18)
_PAGE_COUNT_FIELD = slice(28, 32)
_TABLE_LEAF_TYPE = b"\x0d"


def read_surviving_rows(path: Path) -> Generator[tuple]:
    """Yield rows in page order. A row may itself be corrupt, so verify its checksum.

    The file's first page is overwritten until the generator ends or is closed.
    """
    with path.open("r+b", buffering=0) as file:
        original_first_page = file.read(PAGE_SIZE)
        page_size = 4096 if int.from_bytes(original_first_page[_PAGE_SIZE_FIELD]) == 4096 else PAGE_SIZE
        file.seek(page_size)
        pages = iter(lambda: file.read(page_size), b"")
        leaves = [number for number, page in enumerate(pages, start=2) if page.startswith(_TABLE_LEAF_TYPE)]
        try:
            file.seek(0)
            file.write(_make_first_page(page_size))
            yield from _read_leaves(path, leaves)
        finally:
            file.seek(0)
            file.write(original_first_page)


def _read_leaves(path: Path, page_numbers: list[int]) -> Iterator[tuple]:
    with closing(open_connection(path)) as db:
        db.text_factory = lambda text: text.decode(errors="replace")
        db.executescript("PRAGMA writable_schema = ON; PRAGMA journal_mode = MEMORY")
        for page_number in page_numbers:
            db.execute("BEGIN")
            db.execute("UPDATE sqlite_schema SET rootpage = ?", (page_number,))
            db.execute("PRAGMA writable_schema = RESET")  # reloads the schema
            db.execute("PRAGMA writable_schema = ON")
            [(row_count,)] = _try_select(db, "SELECT count(*) FROM entries") or [(0,)]
            for offset in range(row_count):  # one at a time, since a bad row ends a scan
                yield from _try_select(db, "SELECT * FROM entries LIMIT 1 OFFSET ?", offset)
            db.rollback()


def _try_select(db: sqlite3.Connection, statement: str, *parameters: int) -> list[tuple]:
    with suppress(sqlite3.DatabaseError):
        return db.execute(statement, parameters).fetchall()
    return []


def _make_first_page(page_size: int) -> bytearray:
    """A header and a schema. The root page is invalid, so the file still counts as corrupt if the repair is killed."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(
            f"PRAGMA page_size = {page_size}; CREATE TABLE entries (key, position, value, model, checksum);"
            f"PRAGMA writable_schema = ON; UPDATE sqlite_schema SET rootpage = {2**31 - 1}"
        )
        page = bytearray(db.serialize()[:page_size])
    page[_PAGE_COUNT_FIELD] = bytes(4)  # SQLite then uses the size of the file
    return page
