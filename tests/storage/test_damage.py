"""After corruption, a kill or a file change, the next run gives the right result or an error with a remedy."""

import os
import random
import shutil
import sqlite3
import tempfile
import time
import zlib
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch

from stt_lib import configure
from stt_lib.datasets.benchmarks import sample
from stt_lib.errors import SttError
from stt_lib.inference.models import Models
from stt_lib.media import images
from stt_lib.media.directories import scan_directory
from stt_lib.methods.registry import retrieve
from stt_lib.models.mllms.base import Answer, PromptImage
from stt_lib.storage import file_metadata, matrices
from stt_lib.storage.store import Cache
from stt_lib.support.staleness import retry_if_stale
from stt_lib.support.usage import record_usage
from stt_lib.types import Query
from tests.miniatures import write_clip, write_image
from tests.storage.kills import kill_while_replaying, replay_writes, run_until_killed


@pytest.fixture(autouse=True)
def map_every_matrix(monkeypatch):
    monkeypatch.setattr(matrices, "MIN_MAPPED_BYTES", 0)


def make_models(settings, cache_directory):
    return Models(settings, Cache(cache_directory) if cache_directory else None)


def compute_rankings(settings, items, cache=None):
    queries = [Query(id=text, text=text, reference=items[0]) for text in ("at night", "add a dog")]
    rankings = retrieve("stt", queries, items, make_models(settings, cache), len(items))
    return [dict(zip(ranking.ids, ranking.scores, strict=True)) for ranking in rankings]


def assert_same_rankings(actual, expected):
    """An embedding that is recomputed in a batch of another size can differ in its last bit."""
    assert [list(ranking) for ranking in actual] == [list(ranking) for ranking in expected]
    assert actual == [pytest.approx(ranking, abs=1e-3) for ranking in expected]


def corrupt_file(path, rng):
    content, corruption = bytearray(path.read_bytes()), rng.choice(["truncate", "flip", "flip", "zero", "noise"])
    nonzero_offsets = [index for index, byte in enumerate(content) if byte]  # most of a small database is empty
    offset, length = rng.choice(nonzero_offsets), rng.choice([4, 100, 4096])
    if corruption == "truncate":
        del content[offset:]
    elif corruption == "flip":
        for index in rng.sample(nonzero_offsets, rng.choice([1, 3, 30])):
            content[index] ^= 1 << rng.randrange(8)
    else:
        content[offset : offset + length] = bytes(length) if corruption == "zero" else rng.randbytes(length)
    path.write_bytes(content)


def test_random_corruption_never_changes_a_ranking(settings, items, cache, tmp_path):
    expected, outcomes = compute_rankings(settings, items), []
    for seed in range(int(os.environ.get("STT_TRIALS", 60))):
        rng, cache_copy = random.Random(seed), shutil.copytree(cache, tmp_path / "copy")
        database, matrix_files = cache_copy / "cache.sqlite", sorted(cache_copy.glob("*/*.npy"))
        for path in rng.choice([[database], matrix_files, [database, *matrix_files], [database, *matrix_files]]):
            corrupt_file(path, rng)
        try:
            actual = compute_rankings(settings, items, cache_copy)
            outcomes.append("repaired")
        except SttError as error:
            assert "\n" not in str(error) and "set STT_CACHE" in str(error), seed  # the version field was hit
            database.unlink()
            actual = compute_rankings(settings, items, cache_copy)
            outcomes.append("raised")
        assert_same_rankings(actual, expected)
        shutil.rmtree(cache_copy)
    assert outcomes.count("repaired") > 0.9 * len(outcomes)


@pytest.mark.parametrize("corruption", ["zeros", "noise", "cut"])
def test_a_bad_page_costs_only_the_entries_that_lie_on_it(cache, corruption):
    rng, page_size = random.Random(0), 16384
    values = {rng.randbytes(32): rng.randbytes(rng.choice([40, 1536, 1536, 1536, 40_000])) for _ in range(30)}
    Cache(cache).write([(key, 0, value) for key, value in values.items()], "a/model")
    original = (path := cache / "cache.sqlite").read_bytes()
    for start in range(0, len(original), page_size):
        replacement = {"zeros": bytes(page_size), "noise": rng.randbytes(page_size), "cut": b""}[corruption]
        path.write_bytes(original[:start] + replacement + (original[start + page_size :] if replacement else b""))
        actual = retry_if_stale(lambda: list(Cache(cache).read(list(values))))()
        for (key, value), series in zip(values.items(), actual, strict=True):
            assert series in ({}, {0: value})
            # A page split can leave a stale copy in the root page, which comes before the leaves.
            fits_one_page, value_offset = len(value) < page_size, original.rfind(value)
            if fits_one_page and (value_offset < start or (replacement and value_offset >= start + page_size)):
                assert series, (start, key)
        assert not replacement or sum(not series for series in actual) <= 12
        Cache(cache).write([(b"new", 0, b"1")])


def test_a_repair_that_runs_out_of_disk_space_changes_nothing(cache, monkeypatch):
    Cache(cache).write([(b"key", 0, b"caption"), (b"intact", 0, b"1")])
    path = cache / "cache.sqlite"
    path.write_bytes(content := path.read_bytes().replace(b"caption", b"CAPTION"))

    def fail_after_first_row(_path, rows):
        next(rows)
        raise OSError("No space left on device")

    monkeypatch.setattr("stt_lib.storage.database.replace_database", fail_after_first_row)
    with pytest.raises(SttError, match="its repair failed: No space"):
        list(Cache(cache).read([b"key"]))
    assert path.read_bytes() == content


def test_a_kill_at_a_random_step_never_changes_a_ranking(settings, items, cache, tmp_path, monkeypatch):
    """A child process replays the writes of a real run, and dies at a random step of SQLite's or of a matrix's."""
    writes, execute_many = [], Cache.execute_many
    with monkeypatch.context() as patch:
        patch.setattr(Cache, "execute_many", lambda self, *write: writes.append(write) or execute_many(self, *write))
        expected = compute_rankings(settings, items)
    matrix_files = {path.name: matrices.read_matrix(path).numpy() for path in cache.glob("*/*.npy")}

    steps = []
    replay_writes(tmp_path / "counted", writes, matrix_files, lambda: steps.append(None))
    for fatal_step in [*random.Random(0).sample(range(len(steps) - 1), 14), len(steps) - 1]:
        assert run_until_killed(kill_while_replaying, tmp_path / str(fatal_step), writes, matrix_files, fatal_step)
        assert_same_rankings(compute_rankings(settings, items, tmp_path / str(fatal_step)), expected)


def test_only_a_corrupt_value_is_recomputed(settings, items, cache):
    expected = Models(settings).features.embed_views(items, 4).clone()
    shutil.rmtree(cache / "matrices-v1")
    with closing(sqlite3.connect(cache / "cache.sqlite")) as db, db:
        db.execute("UPDATE entries SET value = zeroblob(length(value)) WHERE position = 3")
    models = Models(settings)
    with record_usage() as usage:
        torch.testing.assert_close(models.features.embed_views(items, 4), expected, atol=1e-3, rtol=0)
    assert usage.counts["views embedded"] == len(items)


def test_a_corrupt_sample_image_is_rendered_again():
    content = (path := sample.get_sample_image("cat", "grey").path).read_bytes()
    corrupt_file(path, random.Random(0))
    assert sample.get_sample_image("cat", "grey").path.read_bytes() == content


@contextmanager
def make_read_only(directory):
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o555)
    if is_root := os.geteuid() == 0:  # permissions do not apply to root
        os.setresuid(65534, 65534, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
        for path in (directory, *directory.rglob("*")):
            path.chmod(0o755)


@pytest.mark.parametrize("state", ["complete", "no matrices", "touched images", "format 1"])
def test_a_read_only_cache_serves_its_entries(tiny_settings, image_directory, state):
    with tempfile.TemporaryDirectory() as name:  # another user cannot enter pytest's
        directory = Path(name)
        model_paths = {
            role: str(shutil.copytree(tiny_settings[role], directory / role)) for role in ("encoder", "mllm")
        }
        settings, items = (
            configure(**tiny_settings | model_paths),
            scan_directory(shutil.copytree(image_directory, directory / "photos")),
        )
        for path in directory.rglob("*"):
            path.chmod(0o555)
        expected = compute_rankings(settings, items, directory / "cache")
        if state != "complete":
            shutil.rmtree(directory / "cache" / "matrices-v1")
        if state == "format 1":
            with closing(sqlite3.connect(directory / "cache" / "cache.sqlite")) as db:
                db.executescript("ALTER TABLE entries DROP model; ALTER TABLE entries DROP checksum")
                db.execute("PRAGMA user_version = 1")
        directory.chmod(0o755)
        with make_read_only(directory if state == "touched images" else directory / "cache"):
            assert compute_rankings(settings, items, directory / "cache") == expected
            with pytest.raises(SttError, match="read-only. Set STT_CACHE"):
                make_models(settings, directory / "cache").features.embed_texts(["something new"])


@pytest.fixture
def replace_once(monkeypatch):
    """A function that overwrites a file just before it is next decoded, and optionally restores it just after."""

    def schedule_replacement(path, content, is_restored=False):
        pending, original = [content], path.read_bytes()

        def wrap_reader(read):
            def read_after_replacing(name, *arguments):
                if name != path or not pending:
                    return read(name, *arguments)
                time.sleep(0.02)  # a tick of the file system's clock
                path.write_bytes(pending.pop())
                actual = read(name, *arguments)
                if is_restored:
                    path.write_bytes(original)
                return actual

            return read_after_replacing

        for reader in ("decode_image", "read_frames"):
            monkeypatch.setattr(images, reader, wrap_reader(getattr(images, reader)))

    return schedule_replacement


@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize("stage", ["views", "regions", "index", "frames"])
def test_a_replaced_file_is_never_stored_under_its_old_content(settings, tmp_path, replace_once, stage, is_restored):
    create_file, suffix = (write_clip, "mp4") if stage == "frames" else (write_image, "png")
    old, new = (create_file(tmp_path / "f" / f"{name}.{suffix}") for name in ("old", "new"))
    path = Path(shutil.copy(old, tmp_path / "f" / f"moving.{suffix}"))
    changing_item, new_item, old_item = scan_directory(tmp_path / "f")

    def embed_item(item, cache=None):
        features = make_models(settings, cache).features
        list(features.index_views([item], 2) if stage == "index" else ())
        return features.embed_regions([item]) if stage == "regions" else features.embed_views([item], 2)

    Models(settings).file_metadata.get_digests([changing_item])
    replace_once(path, new.read_bytes(), is_restored)
    assert torch.equal(
        embed_item(changing_item), embed_item(old_item if is_restored else new_item, tmp_path / "empty-cache")
    )
    assert torch.equal(embed_item(old_item), embed_item(old_item, tmp_path / "empty-cache"))


@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize("layout", ["image", "grid", "frames"])
def test_a_replaced_files_caption_is_never_stored_under_its_old_content(
    settings, tmp_path, replace_once, monkeypatch, layout, is_restored
):
    create_file, suffix = (write_image, "png") if layout == "image" else (write_clip, "mp4")
    old, new = (create_file(tmp_path / "f" / f"{name}.{suffix}") for name in ("old", "new"))
    path = Path(shutil.copy(old, tmp_path / "f" / f"moving.{suffix}"))
    changing_item, new_item, old_item = scan_directory(tmp_path / "f")
    settings = settings.but(clip_layout="frames" if layout == "frames" else "grid")

    def answer_with_pixel_hash(self, requests, sampling):
        for index, request in enumerate(requests):
            pixels = b"".join(part.load().tobytes() for part in request.prompt if isinstance(part, PromptImage))
            yield [Answer(index, 0, str(zlib.crc32(pixels)))]

    def generate_caption(item, cache=None):
        return make_models(settings, cache).querying.captions("target", [Query(text="at night", reference=item)], 1)

    monkeypatch.setattr(type(Models(settings).querying.mllm), "generate", answer_with_pixel_hash)
    Models(settings).file_metadata.get_digests([changing_item])
    replace_once(path, new.read_bytes(), is_restored)
    assert generate_caption(changing_item) == generate_caption(
        old_item if is_restored else new_item, tmp_path / "empty-cache"
    )
    assert (
        generate_caption(old_item) == generate_caption(old_item, tmp_path / "empty-cache") != generate_caption(new_item)
    )


def test_a_change_that_keeps_the_timestamps_is_detected(settings, items, tmp_path, monkeypatch):
    monkeypatch.setattr(file_metadata, "get_file_stamp", lambda status: 0)
    Models(settings).file_metadata.get_digests(items)
    write_image(items[0].path, seed=1)
    actual, expected = (
        make_models(settings, cache).features.embed_views(items[:1], 1) for cache in (None, tmp_path / "empty-cache")
    )
    assert torch.equal(actual, expected)


def test_a_file_replaced_during_hashing_leaves_no_entry(settings, items, replace_once, cache):
    replace_once(items[0].path, items[1].path.read_bytes())
    Models(settings).file_metadata.get_digests(items[:1])
    with Cache(cache).transaction() as db:
        assert db.execute("SELECT count(*) FROM entries").fetchone() == (0,)
