"""Retry work during which a file or a stored value turned out to have changed."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path

from stt_lib.errors import SttError

_RETRY_COUNT = 2


class StaleError(SttError):
    path: Path | None = None
    """The file that changed, if one did."""


def retry_if_stale[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def call_with_retries(*arguments: P.args, **keywords: P.kwargs) -> T:
        for _ in range(_RETRY_COUNT):
            with suppress(StaleError):
                return function(*arguments, **keywords)
        return function(*arguments, **keywords)

    return call_with_retries


def resume_if_stale[T](make_steps: Callable[[], Iterator[T]]) -> Iterator[T]:
    """As `retry_if_stale`, for a generator."""
    for _ in range(_RETRY_COUNT):
        with suppress(StaleError):
            return (yield from make_steps())
    yield from make_steps()


def get_file_stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Size, mtime and ctime. The ctime reveals an edit that keeps the size and restores the mtime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def check_unchanged(path: Path, digest: str) -> Iterator[None]:
    """Raise `StaleError` unless, throughout the block, the file has the SHA-256 with which `digest` begins."""
    initial_stamp, is_unchanged = None, False
    with suppress(OSError):  # the decoder reports the cause
        initial_stamp = get_file_stamp(path.stat())
    yield
    with suppress(OSError):
        is_unchanged = digest.startswith(hash_file(path)) and get_file_stamp(path.stat()) == initial_stamp
    if not is_unchanged:
        error = StaleError(f"{path} changed while it was being read. Run again when nothing is writing to it.")
        error.path = path
        raise error
