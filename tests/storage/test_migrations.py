"""What earlier releases stored must still open, and what this one stores must keep their keys and formats."""

import hashlib
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import tifffile

from stt_lib import configure
from stt_lib.captions import t5_tuning
from stt_lib.inference.models import Models
from stt_lib.media.directories import scan_directory
from stt_lib.models.checkpoints import resolve_checkpoint
from stt_lib.models.mllms.model_cards import identify_served_model
from stt_lib.storage import matrices
from stt_lib.storage.maintenance import measure_entries
from stt_lib.storage.store import Cache, make_key
from stt_lib.storage.user_data import get_user_data_directory
from stt_lib.types import Item, Query
from tests.miniatures import write_clip, write_image, write_raw_file
from tests.storage.test_maintenance import read_files


def create_format_1_cache(cache, rows):
    cache.mkdir(exist_ok=True)
    with closing(sqlite3.connect(cache / "cache.sqlite")) as db, db:
        columns = "key BLOB, position INTEGER, value BLOB NOT NULL, PRIMARY KEY (key, position)"
        db.executescript(f"CREATE TABLE entries ({columns}); PRAGMA user_version = 1")
        db.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows)


def test_entries_of_format_1_get_their_model_when_they_are_read(stt, cache):
    create_format_1_cache(cache, [(b"used", 0, b"0"), (b"used", 1, b"1"), (b"unused", 0, b"2")])
    before = read_files(cache)
    assert "unlabelled (3 entries)" in stt("cache").out and read_files(cache) == before
    assert list(Cache(cache).read([b"used"], 1, "a/model")) == [{0: b"0"}]
    assert stt("cache", "prune", "unlabelled").code == 0
    assert list(Cache(cache).read([b"used", b"unused"], 2)) == [{0: b"0", 1: b"1"}, {}]
    assert list(measure_entries(Cache(cache))) == ["a/model"]


def test_format_1_embeddings_are_reused_only_if_the_file_decodes_the_same(settings, cache, tmp_path):
    pillow_heif.register_heif_opener()  # to write one
    directory, ramp = tmp_path / "photos", np.linspace(0, 1, 48 * 64, dtype=np.float32).reshape(48, 64)
    for suffix in ("jpg", "png", "webp", "tif", "heic", "gif"):
        write_image(directory / f"same.{suffix}")
    write_clip(directory / "same.mp4")
    ramp_16_bit = (65535 * ramp).astype(np.uint16)
    for name, samples in {
        "same-16": ramp_16_bit,
        "same-1": ramp,
        "same-255": 255 * ramp,
        "other-bright": 1.2 * ramp,
    }.items():
        tifffile.imwrite(directory / f"{name}.tif", samples)
    tifffile.imwrite(directory / "other-negative.tif", ramp_16_bit, photometric="miniswhite")
    for name, samples in {"other-8": (ramp_16_bit >> 8).astype(np.uint8), "other-16": ramp_16_bit}.items():
        tifffile.imwrite(directory / f"{name}-sideways.tif", samples, extratags=[(274, "H", 1, 6)])
    write_raw_file(directory / "other.dng", np.zeros((48, 64, 3)))
    items, features = scan_directory(directory, "both"), Models(settings, Cache(tmp_path / "empty-cache")).features

    namespace, rows = make_key(features.encoder.get_identity(), features.encoder.targetpad, 1, 1).hex(), []
    sentinel = np.eye(features.embed_texts(["a"]).shape[1], dtype="<f2")[0]
    for item in items:  # under the keys of the first release
        digest = hashlib.sha256(item.path.read_bytes()).hexdigest()
        key = make_key("frames", namespace, digest, 3) if item.is_clip else make_key("views", namespace, digest)
        rows += [(key, position, sentinel.tobytes()) for position in range(3)]
    create_format_1_cache(cache, rows)
    is_reused = (Models(settings).features.embed_views(items, 1)[:, 0].numpy() == sentinel).all(1)
    assert [
        item.id for item, reused in zip(items, is_reused, strict=True) if reused != item.id.startswith("same")
    ] == []


class MeanColour:
    """The encoder that the released cache was written with. It must never be called."""

    name = "mean-colour"

    def embed_images(self, _):
        pytest.fail("the cache did not serve")

    embed_texts = embed_images


@pytest.fixture
def upload(cache):
    """A cache that 421026d wrote, and the path of the reference that was uploaded to it."""
    shutil.copytree(Path(__file__).parents[1] / "released" / "421026d-cache", cache)
    [path] = (cache / "uploads").iterdir()
    return path


def test_a_released_cache_serves_its_captions_and_vectors(upload, tmp_path):
    item = Item("red.png", shutil.copy(upload, tmp_path / "red.png"))
    models = Models(configure(mllm="server:gpt-4o-mini", encoder=MeanColour(), precision="float32"))  # it has no key
    [captions] = models.querying.captions("target", [Query(text="at night", reference=item)], 2)
    assert captions == [f"A red square at night, number {number}." for number in range(2)]
    image, text = models.features.embed_views([item], 1), models.features.embed_texts(["at night"])
    for actual, expected in ((image, [200, 30, 40]), (text, [8, 1, 2])):
        assert actual.flatten().tolist() == pytest.approx(np.array(expected) / np.linalg.norm(expected), abs=1e-3)


def test_a_table_finds_its_upload_after_the_cache_is_cleared(upload, cache, image_directory, stt, flags, tmp_path):
    (table := image_directory / "queries.csv").write_text(f"reference,text,targets\n{upload},at night,1.png\n")
    content = upload.read_bytes()
    for name in ("before", "after"):
        assert stt("evaluate", table, "--method", "image", "--out", tmp_path / name, *flags).code == 0
        shutil.rmtree(cache)
    assert (tmp_path / "before/metrics.json").read_text() == (tmp_path / "after/metrics.json").read_text()
    assert (get_user_data_directory("uploads") / upload.name).read_bytes() == content


def test_a_tuned_encoder_outlives_the_cache_and_keeps_its_revision(upload, cache, model):
    photos = [[f"{word} one", f"{word} two"] for word in ("cat", "dog", "bus")]
    t5_tuning.make_default_t5(tuned := t5_tuning.train_t5(photos, t5_tuning.Recipe(base=model("T5")), "cpu"))
    shutil.rmtree(tuned / ".tuning")
    old_path = tuned.parent.rename(cache / "t5-v1") / tuned.name  # as 421026d left it
    revision = resolve_checkpoint(str(old_path)).revision
    assert t5_tuning.find_t5(None) == str(old_path)
    Cache(cache), shutil.rmtree(cache)
    assert {t5_tuning.find_t5(name) for name in (None, old_path.name, str(old_path))} == {str(tuned)}
    assert resolve_checkpoint(str(tuned)).revision == revision


def test_user_data_that_cannot_be_moved_stays_in_the_cache(upload, cache, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch(), monkeypatch.setenv("STT_HOME", str(tmp_path / "file"))
    Cache(cache)
    assert upload.exists() and "do not clear that yet" in caplog.text


def test_keys_checksums_and_matrix_files_are_those_of_the_release(cache, monkeypatch):
    """The expected values were computed by 29897e7."""
    key = make_key("views", {"b": "é", "a": 1.5}, None)
    assert key.hex() == "1e5dfd756ec4bb9a126b0b50c6314fd4feaf0dd8cc2bfe95c3f3504816d7fbd4"
    Cache(cache).write([(b"key", 3, b"value")])
    with Cache(cache).transaction() as db:
        assert db.execute("SELECT checksum FROM entries").fetchall() == [(2155866842,)]
    monkeypatch.setattr(matrices, "MIN_MAPPED_BYTES", 0)
    matrices.MatrixStore(Cache(cache)).get_matrix(
        [b"a", b"b"], 1, lambda _: iter([np.arange(4).reshape(2, 1, 2)]), ".pooled"
    )
    path = cache / "matrices-v1/fb8e20fc2e4c3f248c60c39bd652f3c1347298bb977b8b4d5903b85055620603.pooled-2-1.npy"
    assert path.read_bytes()[-4:].hex() == "9231e445"


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (
            {"id": "mock", "owned_by": "vllm", "root": "a/b"},
            {"server": "vllm", "model": "a/b", "weights": "1693b0cfc4da"},
        ),
        ({"id": "mock:latest", "owned_by": "library", "created": 1}, {"model": "mock", "weights": "6738aeb3c0be"}),
        ({"id": "m.gguf", "meta": {"n_params": 2, "size": 4}}, {"model": "m.gguf", "weights": "f6f69bbe24b5"}),
    ],
    ids=["vllm", "ollama", "llama.cpp"],
)
def test_a_served_models_identity_is_that_of_the_release(card, expected):
    """The expected values were computed by 29897e7."""
    assert identify_served_model("mock", {"data": [card]}) == expected | {"served as": "mock"}
