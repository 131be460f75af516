"""Migrations from the formats that earlier releases stored."""

import logging
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path
from typing import Any

from stt_lib.errors import SttError
from stt_lib.storage.database import CREATE_TABLE, FORMAT_VERSION
from stt_lib.storage.user_data import (
    TUNED_MODELS_DIRECTORY,
    UPLOADS_DIRECTORY,
    create_user_data_directory,
    get_user_data_directory,
)

log = logging.getLogger(__name__)

# The cache's database. Format 1 had no model and no checksum, so an entry gets both when it is next read.

IS_FORMAT_1_ROW = "model IS NULL AND checksum IS NULL"
FORMAT_1_SUBQUERY = "(SELECT *, NULL model, NULL checksum FROM entries)"
"""A read-only table of format 1, with the columns of format 2."""


def migrate_database(db: sqlite3.Connection, has_table: bool) -> None:
    """Bring a database of format 1, or an empty one, to the current format."""
    if has_table:
        db.execute("ALTER TABLE entries ADD model TEXT")
        db.execute("ALTER TABLE entries ADD checksum INTEGER")
    else:
        db.execute(CREATE_TABLE)
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


# Uploads and tuned encoders, which earlier releases kept in the cache directory.


def move_user_data(cache_directory: Path) -> None:
    """Move tuned encoders to the user data directory. Uploads are copied, since their old paths may be in use."""
    for subdirectory in (UPLOADS_DIRECTORY, TUNED_MODELS_DIRECTORY):
        for source in list(cache_directory.glob(f"{subdirectory}/[!.]*")):
            destination = get_user_data_directory(subdirectory) / source.name
            if os.path.exists(destination):  # names are content hashes, so this is a copy
                continue
            try:
                with tempfile.TemporaryDirectory(dir=create_user_data_directory(subdirectory)) as scratch:
                    source.copy_into(scratch, preserve_metadata=True).rename(destination)
            except (OSError, SttError) as error:
                log.warning("Cannot move %s out of the cache, so do not clear that yet: %s", source, error)
                return
            if source.is_dir():
                shutil.rmtree(source, ignore_errors=True)


def resolve_migrated_path(path: Path) -> Path:
    """The current location of an upload or tuned encoder that was at `path` in a cache. Other paths are unchanged."""
    if path.parent.name in (UPLOADS_DIRECTORY, TUNED_MODELS_DIRECTORY) and not os.path.exists(path):
        migrated_path = get_user_data_directory(path.parent.name) / path.name
        if os.path.exists(migrated_path):
            return migrated_path
    return path


# Runs and records, as parsed JSON. The stored key "kind" means task.

_FIRST_SUITE_METRICS = {"objects": "R@1", "styles": "mAP@10", "colours": "R@1", "sentences": "R@1"}


def migrate_run(record: dict[str, Any], lines: list[dict[str, Any]]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Convert the content of run.json and rankings.jsonl to the current format."""
    if record["version"] == 1:
        lines = [_migrate_ranking_line(record["benchmark"], line) for line in lines]
        record = {"metrics": list(dict.fromkeys(name for line in lines for name in line["metrics"]))} | record
    if "kinds" not in record and record["metrics"][:1] == ["Score@kind"]:  # each query stored its task's metric
        record = record | {"kinds": {line["task"]: line["extra"]["scored by"] for line in lines}}
        lines = [line | {"extra": {"kind": line["task"]}} for line in lines]
    return record, lines


def migrate_record(metadata: dict[str, Any]) -> dict[str, Any]:
    """Convert the content of NAME.settings.json. Early records of the suite can lack the metric of each task."""
    return {"scored by": _FIRST_SUITE_METRICS} | metadata if metadata["metrics"][0] == "Score@kind" else metadata


def _migrate_ranking_line(benchmark: str, line: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored rounded metric values and no task. The task follows from the query's id."""
    query_id, task = line["query"], ""
    if benchmark.partition("/")[0] in ("genecis", "fashioniq"):
        task = query_id.partition("/")[0]
    elif benchmark == "sample/clips":
        task = ("new entity", "new action", "new scene")[(int(query_id) + int(query_id) // 6) % 3]
    elif benchmark == "sample":
        task = query_id.partition("/")[2]
    return {"task": task} | line | {"rounded": True}
