import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from stt_lib.errors import SttError
from stt_lib.inference.models import Models
from stt_lib.media.directories import scan_directory
from stt_lib.storage.store import Cache, make_key
from stt_lib.support.usage import record_usage
from tests.miniatures import write_image

INDEX_SCRIPT = """
import json, os, resource, signal, sys
from stt_lib import SttError
from stt_lib import configure
from stt_lib.media.directories import scan_directory
from stt_lib.inference.models import Models

directory, settings, fault = sys.argv[1:]
models = Models(configure(**json.loads(settings), batch_size=8))
models.features.encoder.load_vision()
if fault == "race":
    print("ready", flush=True)
    input()
try:
    for completed, total in models.features.index_views(scan_directory(directory), 100):
        if completed >= 80 and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if completed == 80 and fault == "full":  # from here on, no file can grow
            size = models.cache.path.stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
except SttError as error:
    sys.exit(str(error))
"""


def embed_and_count(settings, items, m=4):
    with record_usage() as usage:
        views = Models(settings).features.embed_views(items, m)
    return views, usage.counts["views embedded"]


def test_only_new_or_changed_content_is_embedded(settings, image_directory):
    first, count = embed_and_count(settings, scan_directory(image_directory))
    assert count == 32 and first.dtype == torch.float16
    (image_directory / "deep").mkdir()
    (image_directory / "0.png").rename(image_directory / "deep" / "moved.png")
    shutil.copy(image_directory / "1.png", image_directory / "copy.png")
    second, count = embed_and_count(settings, scan_directory(image_directory))
    assert count == 0 and torch.equal(second[-2:], first[:2].flip(0))  # copy.png, and then deep/moved.png
    write_image(image_directory / "2.png", seed=1)
    assert embed_and_count(settings, scan_directory(image_directory))[1] == 4


def test_an_edit_that_keeps_size_and_time_is_noticed(settings, tmp_path):
    path = write_image(tmp_path / "p" / "a.bmp", seed=1)
    status, (before, _) = path.stat(), embed_and_count(settings, scan_directory(path.parent))
    os.utime(write_image(path, seed=2), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not torch.equal(embed_and_count(settings, scan_directory(path.parent))[0], before)


def test_one_pass_stores_an_image_and_its_regions_if_asked(settings, items):
    features = Models(settings, store_regions=True).features
    with record_usage() as usage:
        views = features.embed_views(items, 2)
        features.embed_regions(items)
    assert usage.counts["views embedded"] == 2 * len(items)
    expected = Models(settings, Cache(features._cache.path.parent / "other")).features.embed_views(items, 2)
    torch.testing.assert_close(views, expected, atol=1e-3, rtol=0)


def test_more_views_extend_fewer(settings, items):
    few, _ = embed_and_count(settings, items, 2)
    many, count = embed_and_count(settings, items, 5)
    assert count == 3 * len(items) and torch.equal(many[:, :2], few)
    assert not torch.equal(many[:, 1], many[:, 2])


@pytest.mark.parametrize(
    ("change", "is_embedded_again"),
    [
        ({"precision": "bfloat16"}, True),
        ({"padding": "targetpad"}, True),
        ({"alpha": 1, "seed": 3, "batch_size": 2}, False),
    ],
)
def test_a_key_holds_what_changes_the_value_and_nothing_else(settings, items, change, is_embedded_again):
    embed_and_count(settings, items)
    assert bool(embed_and_count(settings.but(**change), items)[1]) == is_embedded_again


def test_truncated_texts_are_counted_on_a_cached_run_too(settings):
    for _ in range(2):
        with record_usage() as usage:
            Models(settings).features.embed_texts(["short", "long " * 40])
        assert usage.truncated_texts == {"long " * 40}


@pytest.mark.parametrize("fault", ["kill", "full", "race"])
def test_an_interrupted_index_resumes_to_the_same_embeddings(
    tiny_settings, settings, image_directory, items, tmp_path, fault
):
    # -B, since the limit on file size would truncate any bytecode that it wrote.
    command = [sys.executable, "-B", "-c", INDEX_SCRIPT, image_directory, json.dumps(tiny_settings), fault]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    runs = [subprocess.Popen(command, text=True, **pipes) for _ in range(1 + (fault == "race"))]
    if fault == "race":
        assert [run.stdout.readline() for run in runs] == ["ready\n"] * 2
        for run in runs:
            print(file=run.stdin, flush=True)
    errors = [run.communicate()[1] for run in runs]
    assert {run.returncode for run in runs} == {{"kill": -signal.SIGKILL, "full": 1, "race": 0}[fault]}, errors
    assert ("Free some disk space" in errors[0]) == (fault == "full")

    resumed, count = embed_and_count(settings, items, 100)
    assert count == {"kill": 720, "race": 0}[fault] if fault != "full" else 0 < count <= 720
    torch.testing.assert_close(
        resumed, Models(settings, Cache(tmp_path / "uninterrupted")).features.embed_views(items, 100), atol=1e-3, rtol=0
    )


def test_a_write_killed_half_way_leaves_nothing_of_itself(cache):
    Cache(cache).write([(b"kept", 0, b"1")])
    script = """
import os, sys, pathlib
from stt_lib.storage.store import Cache
with Cache(pathlib.Path(sys.argv[1])).transaction() as db:
    db.executemany("INSERT INTO entries VALUES (?, ?, ?, 0, 0)", [(b"lost", i, bytes(9000)) for i in range(900)])
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, cache]).returncode == -signal.SIGKILL
    assert list(Cache(cache).read([b"kept", b"lost"], 900)) == [{0: b"1"}, {}]


def test_format_1_opens_and_a_newer_one_is_left_alone(cache):
    cache.mkdir()
    key = "d0113bf3325ad73e3a4bb1c228b4425e4264912c0f9571195f4f791ce08f2c62"
    with closing(sqlite3.connect(cache / "cache.sqlite", isolation_level=None)) as database:
        database.execute(
            "CREATE TABLE entries (key BLOB, position INTEGER, value BLOB NOT NULL, PRIMARY KEY (key, position))"
        )
        database.execute("INSERT INTO entries VALUES (?, 0, x'01')", [bytes.fromhex(key)])
        database.execute("PRAGMA user_version = 1")
        assert list(Cache(cache).read([make_key("text", {"b": 1, "a": "é"})])) == [{0: b"\x01"}]
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(SttError, match="newer release"):
        Cache(cache)
