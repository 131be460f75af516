"""`stt cache`, and who may read and write the cache."""

import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

from stt_lib.errors import SttError
from stt_lib.storage import matrices
from stt_lib.storage.maintenance import prune_cache
from stt_lib.storage.store import Cache
from stt_lib.storage.user_data import create_user_data_directory
from tests.miniatures import write_image


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_sizes_are_shown_and_one_model_is_pruned(stt, cache):
    assert stt("cache").code == 0 and not cache.exists()
    Cache(cache).write([(b"big", index, bytes(10_000)) for index in range(200)], "a/big")
    Cache(cache).write([(b"small", 0, b"kept")], "a/small")
    upload, matrix = write_image(create_user_data_directory("uploads") / "mine.png"), cache / "matrices-v1" / "x-1.npy"
    matrix.parent.mkdir(), matrix.touch()
    output = stt("cache").out
    assert "2.0 MB      a/big (200 entries)" in output and "uploads" in output
    before = read_files(cache)
    for arguments in (["prune"], ["prune", "uploads"], ["prune", "a/small", "a/bgi"], ["show", "a/big"]):
        assert stt("cache", *arguments).code == 1 and read_files(cache) == before
    assert "Freed" in stt("cache", "prune", "a/big").out
    assert list(Cache(cache).read([b"big", b"small"])) == [{}, {0: b"kept"}]
    assert (cache / "cache.sqlite").stat().st_size < 100_000 and not matrix.exists()
    assert upload.exists()


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_cache_opened_read_only_serves_and_changes_nothing(cache, is_warm):
    if is_warm:
        Cache(cache).write([(b"a", 0, b"1")])
    before, readonly_cache = read_files(cache), Cache(cache, readonly=True)
    assert list(readonly_cache.find_missing([b"a", b"b"])) == [[] if is_warm else [0], [0]]
    with pytest.raises(SttError, match="read-only"):
        readonly_cache.write([(b"b", 0, b"2")])
    assert read_files(cache) == before and cache.exists() == is_warm


def get_modes(*paths):
    return [stat.S_IMODE(path.stat().st_mode) for path in paths]


def test_no_other_user_can_read_a_new_cache_or_an_old_one(cache):
    Cache(cache).write([(b"a", 0, b"a private caption")])
    assert get_modes(cache, cache / "cache.sqlite") == [0o700, 0o600]
    cache.chmod(0o755), (cache / "cache.sqlite").chmod(0o644)
    Cache(cache)
    assert get_modes(cache, cache / "cache.sqlite") == [0o700, 0o600]


def test_a_directory_with_other_files_or_a_group_keeps_its_permissions(cache, monkeypatch):
    monkeypatch.setattr(matrices, "MIN_MAPPED_BYTES", 0)
    write_image(cache / "holiday.png"), cache.chmod(0o755)
    matrices.MatrixStore(Cache(cache)).get_matrix([b"a"], 1, lambda _: iter([np.ones((1, 1, 2))]))
    assert get_modes(cache, cache / "cache.sqlite", cache / "matrices-v1") == [0o755, 0o600, 0o700]
    (cache / "holiday.png").unlink(), cache.chmod(0o2775), (cache / "cache.sqlite").chmod(0o664)
    Cache(cache)
    assert get_modes(cache, cache / "cache.sqlite") == [0o2770, 0o660]


@pytest.mark.parametrize("full_disks", ["the cache's disk", "every disk"])
@pytest.mark.parametrize("is_released_format", [False, True])
def test_a_prune_needs_no_disk_space_for_a_copy(stt, cache, monkeypatch, full_disks, is_released_format):
    if is_released_format:  # its file has no auto_vacuum
        cache.mkdir(), shutil.copy(Path(__file__).parents[1] / "released/f4aff8e/cache.sqlite", cache)
    for start in range(0, 400, 50):
        for name in ("pruned", "retained"):
            Cache(cache).write([(name.encode(), start + index, bytes(5000)) for index in range(50)], name)
    path, connect = cache / "cache.sqlite", sqlite3.connect

    def connect_on_full_disk(database, **options):
        db = connect(database, **options)
        opened = Path(unquote(urlsplit(database).path))
        if opened != path and (opened.parent == cache or full_disks == "every disk"):
            db.execute("PRAGMA max_page_count = 8")
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_on_full_disk)
    monkeypatch.setattr(tempfile, "tempdir", str(cache.parent))
    size = path.stat().st_size
    assert stt("cache", "prune", "pruned").code == 0
    assert [len(series) for series in Cache(cache).read([b"pruned", b"retained"], 400)] == [0, 400]
    assert (size - path.stat().st_size > 1_500_000) == (full_disks != "every disk" or not is_released_format)
    assert get_modes(path) == [0o600] and not path.is_symlink() and not list(cache.parent.glob("*.sqlite"))


def test_prunes_lose_nothing_that_another_process_writes_meanwhile(cache):
    script = """
import pathlib, sys
from stt_lib.storage.store import Cache
for index in range(150):
    Cache(pathlib.Path(sys.argv[1])).write([(b"kept", index, bytes(3000))], "retained")
"""
    with subprocess.Popen([sys.executable, "-c", script, cache]) as writer:
        while writer.poll() is None:
            Cache(cache).write([(b"pruned", 0, b"x")], "pruned")
            prune_cache(cache, ["pruned"])
            time.sleep(0.02)
    assert writer.returncode == 0 and len(next(Cache(cache).read([b"kept"], 150))) == 150


def test_a_matrix_that_is_pruned_while_being_written_is_rebuilt(cache, monkeypatch):
    monkeypatch.setattr(matrices, "MIN_MAPPED_BYTES", 0)
    pending_prunes = [lambda: prune_cache(cache, ["matrices-v1"])]

    def read_rows(_):
        yield np.ones((1, 1, 2))
        while pending_prunes:
            pending_prunes.pop()()
        yield np.zeros((1, 1, 2))

    assert matrices.MatrixStore(Cache(cache)).get_matrix([b"a", b"b"], 1, read_rows).tolist() == [[[1, 1]], [[0, 0]]]
