"""Child processes that are killed while they write to the cache.

A fork of pytest's process would inherit thread pools without their threads, and could crash. So the children come from
a fork server, which has only imported this module, and they run only its functions, none of which uses torch.
"""

import multiprocessing
import os
import signal
import sqlite3
import sys
import tempfile
from itertools import count
from unittest.mock import patch

import numpy as np

from stt_lib.storage import matrices
from stt_lib.storage.maintenance import prune_cache
from stt_lib.storage.store import Cache

FILE_EVENTS = {"open", "os.remove", "os.rename", "os.symlink", "os.chmod", "sqlite3.connect", "shutil.copyfile"}

fork_server = multiprocessing.get_context("forkserver")
fork_server.set_forkserver_preload(["__main__", __name__])


def run_until_killed(function, *arguments):
    """Run `function(*arguments)` in a child process. Returns True if that was killed, and False if it finished."""
    child = fork_server.Process(target=function, args=arguments, daemon=True)
    child.start()
    child.join(timeout=120)
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


def make_kill_countdown(fatal_step):
    """Return a function that kills this process when it has already been called `fatal_step` times."""
    steps = count()
    return lambda: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == fatal_step else None


def kill_before_file_operation(fatal_step):
    count_step = make_kill_countdown(fatal_step)
    sys.addaudithook(lambda event, _arguments: count_step() if event in FILE_EVENTS else None)


def kill_while_opening(cache_directory, fatal_step):
    kill_before_file_operation(fatal_step)
    Cache(cache_directory)


def kill_while_pruning(cache_directory, temporary_directory, is_disk_full, fatal_step):
    connect = sqlite3.connect

    def connect_on_full_disk(path, **options):
        db = connect(path, **options)
        if is_disk_full and "cache.sqlite-new" in str(path):
            db.execute("PRAGMA max_page_count = 1")
        return db

    sqlite3.connect, tempfile.tempdir = connect_on_full_disk, str(temporary_directory)
    kill_before_file_operation(fatal_step)
    prune_cache(cache_directory, ["pruned"])


def kill_while_writing_matrix(cache_directory):
    def generate_rows(_start):
        yield np.ones((1, 1, 2))
        Cache(cache_directory)  # must spare the scratch file of a live process
        assert any((cache_directory / "matrices-v1").iterdir())
        os.kill(os.getpid(), signal.SIGKILL)

    matrices.MIN_MAPPED_BYTES = 0
    matrices.MatrixStore(Cache(cache_directory)).get_matrix([b"a", b"b"], 1, generate_rows)


def kill_while_replaying(cache_directory, writes, matrix_files, fatal_step):
    replay_writes(cache_directory, writes, matrix_files, make_kill_countdown(fatal_step))


def replay_writes(cache_directory, writes, matrix_files, count_step):
    """Call `count_step` every few instructions of SQLite, and before each row of a matrix."""
    connect = sqlite3.connect

    def connect_with_progress_handler(*arguments, **options):
        db = connect(*arguments, **options)
        db.execute("PRAGMA cache_size = 1")  # so that half a transaction reaches the file
        db.set_progress_handler(count_step, 10)
        return db

    with patch.object(sqlite3, "connect", connect_with_progress_handler):
        store = Cache(cache_directory)
        for write in writes:
            store.execute_many(*write)
        for name, matrix in matrix_files.items():
            rows = (count_step() or row for row in matrix)
            matrices.write_matrix(cache_directory / "matrices-v1" / name, matrix.shape, rows)
