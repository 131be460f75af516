"""What a killed process was writing is deleted when the cache is next opened."""

import os
import time
from itertools import count
from pathlib import Path

import pytest

from stt_lib.storage.store import Cache
from stt_lib.support import scratch
from tests.storage.kills import kill_while_opening, kill_while_pruning, kill_while_writing_matrix, run_until_killed


def list_files(*directories):
    return {path.name for directory in directories for path in directory.rglob("*") if not path.is_dir()}


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_a_killed_prune_leaves_no_scratch_file_and_loses_nothing(cache, tmp_path, is_disk_full):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    Cache(cache).write([(b"retained", 0, b"1")], "retained")
    files_seen = set()
    for fatal_step in count():
        Cache(cache).write([(b"pruned", 0, b"2")], "pruned")
        if not run_until_killed(kill_while_pruning, cache, temporary_directory, is_disk_full, fatal_step):
            break
        files_seen |= list_files(temporary_directory)
        assert list(Cache(cache).read([b"retained"])) == [{0: b"1"}]
        assert list_files(cache, temporary_directory) == {"cache.sqlite", "cache.lock"}, fatal_step
        assert not (cache / "cache.sqlite").is_symlink()
    assert fatal_step > 5 and bool(files_seen) == is_disk_full


def test_a_killed_repair_is_resumed_and_loses_nothing(cache):
    Cache(cache).write([(b"retained", 0, b"1")])
    path = cache / "cache.sqlite"
    corrupt_content = bytes(100) + path.read_bytes()[100:]
    for fatal_step in count():
        path.write_bytes(corrupt_content)
        if not run_until_killed(kill_while_opening, cache, fatal_step):
            break
        assert list(Cache(cache).read([b"retained"])) == [{0: b"1"}]
        assert list_files(cache) == {"cache.sqlite", "cache.lock"}
    assert fatal_step > 5


def test_a_killed_matrix_write_leaves_no_scratch_file(cache):
    assert run_until_killed(kill_while_writing_matrix, cache)
    assert len(list_files(cache / "matrices-v1")) == 1
    Cache(cache)
    assert not list_files(cache / "matrices-v1")


def test_another_hosts_scratch_file_is_deleted_after_a_day(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(scratch, "_HOST", "0" * 8)
        patch.setattr(os, "getpid", lambda: 999_999_999)
        scratch_path = scratch.make_scratch_path(tmp_path / "matrix.npy")
    scratch_path.touch()
    Path(tmp_path, ".stt-files.json").touch()
    scratch.delete_orphaned_scratch_files(tmp_path)
    assert scratch_path.exists()
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    scratch.delete_orphaned_scratch_files(tmp_path)
    assert list_files(tmp_path) == {".stt-files.json"}
