"""Scratch files are named after the process that writes them, so that those of a killed process can be deleted."""

import os
import platform
import re
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

_HOST = f"{zlib.crc32(platform.node().encode()):08x}"
_SCRATCH_NAME = re.compile(r"\.stt-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{32}")
_MAX_AGE_SECONDS = 24 * 3600  # whether a process on another host is alive cannot be checked


def make_scratch_path(path: Path) -> Path:
    """A unique hidden path beside `path`, with the same suffix."""
    return path.with_name(f".stt-{_HOST}-{os.getpid()}-{uuid.uuid4().hex}{path.suffix}")


def delete_orphaned_scratch_files(directory: Path) -> None:
    """Delete the scratch files in `directory` whose process has ended, or that have not changed for a day."""
    for path in directory.glob(".stt-*"):
        if match := _SCRATCH_NAME.match(path.name):
            import psutil

            has_ended = match["host"] == _HOST and not psutil.pid_exists(int(match["pid"]))
            with suppress(OSError):  # it may be gone already, or belong to another user
                if has_ended or time.time() - path.stat().st_ctime > _MAX_AGE_SECONDS:
                    path.unlink()
