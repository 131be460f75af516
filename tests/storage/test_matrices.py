"""Memory-mapped matrices of embeddings."""

import os

import numpy as np
import pytest
import torch

from stt_lib import SttError, search
from stt_lib.inference.models import Models
from stt_lib.media.directories import scan_directory
from stt_lib.storage import matrices
from stt_lib.storage.store import Cache
from stt_lib.support.usage import record_usage
from stt_lib.views import sample_view
from tests.miniatures import write_image


@pytest.fixture
def enable_memory_mapping(monkeypatch, cache):
    """A function that makes every later matrix a file, and returns their directory."""

    def enable_mapping():
        monkeypatch.setattr(matrices, "MIN_MAPPED_BYTES", 0)
        return cache / "matrices-v1"

    return enable_mapping


def test_a_mapped_matrix_is_equal_and_serves_fewer_views_without_the_database(
    settings, items, enable_memory_mapping, monkeypatch
):
    expected, matrix_directory = Models(settings).features.embed_views(items, 4), enable_memory_mapping()
    assert not matrix_directory.exists()
    assert torch.equal(Models(settings).features.embed_views(items, 4), expected)
    [file] = matrix_directory.iterdir()
    assert np.array_equal(np.load(file), expected) and np.load(file).dtype == np.float16
    monkeypatch.setattr(Cache, "find_missing", None)
    assert torch.equal(Models(settings).features.embed_views(items, 2), expected[:, :2])
    for m in (4, 2, 2):
        means = torch.nn.functional.normalize(expected[:, :m].float().mean(1, keepdim=True), dim=-1)
        features = Models(settings).features
        torch.testing.assert_close(
            features.compute_mean_views(features.read_views(items, m)).float(), means, atol=1e-3, rtol=0
        )


def test_a_changed_image_or_a_corrupt_file_is_never_served(settings, image_directory, enable_memory_mapping):
    matrix_directory = enable_memory_mapping()
    before = Models(settings).features.embed_views(scan_directory(image_directory), 4).clone()
    [file] = matrix_directory.iterdir()
    os.truncate(file, 200)
    assert torch.equal(Models(settings).features.embed_views(scan_directory(image_directory), 4), before)
    write_image(image_directory / "0.png", seed=1)
    after = Models(settings).features.embed_views(scan_directory(image_directory), 4)
    assert torch.equal(after[1:], before[1:]) and not torch.equal(after[0], before[0])


def test_the_least_recently_used_files_are_evicted(cache, enable_memory_mapping):
    matrix_directory, store, files = enable_memory_mapping(), matrices.MatrixStore(Cache(cache)), []
    for index in range(9):
        store.get_matrix([bytes([index])], 1, lambda _: iter([np.ones((1, 1, 2))]))
        files += set(matrix_directory.iterdir()) - set(files)
        os.utime(files[-1], (index + 1, index + 1))
        assert store.get_matrix([bytes([0])], 1, None).shape == (1, 1, 2)
    assert sorted(map(files.index, matrix_directory.iterdir())) == [0, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("failure", [None, "damage", "interruption"])
def test_new_rows_extend_the_file_in_place(cache, enable_memory_mapping, failure):
    matrix_directory, store, starts = enable_memory_mapping(), matrices.MatrixStore(Cache(cache)), []
    keys, values = [bytes([index]) for index in range(12)], np.arange(72, dtype="f2").reshape(12, 2, 3)

    def get_matrix(count):
        return store.get_matrix(keys[:count], 2, lambda start: starts.append(start) or iter(values[start:count, None]))

    def read_rows_then_interrupt(start):
        yield values[start, None]
        raise KeyboardInterrupt

    before = get_matrix(9)
    [file] = matrix_directory.iterdir()
    if failure == "damage":
        file.write_bytes(file.read_bytes()[:130] + b"?" + file.read_bytes()[131:])
    if failure == "interruption":
        with pytest.raises(KeyboardInterrupt):
            store.get_matrix(keys, 2, read_rows_then_interrupt)
    assert np.array_equal(get_matrix(12), values) and np.array_equal(get_matrix(12), values)
    assert starts == [0, 0 if failure else 9]
    assert failure == "damage" or (np.array_equal(before, values[:9]) and not file.exists())


def test_a_search_after_adding_an_image_rewrites_no_matrix(
    tiny_settings, image_directory, enable_memory_mapping, monkeypatch, tmp_path
):
    enable_memory_mapping()
    search(image_directory, "red", image_directory / "3.png", **tiny_settings)
    write_image(image_directory / "00.png", seed=7)
    with monkeypatch.context() as patch:
        patch.setattr(matrices, "write_matrix", lambda _, shape, __: pytest.fail(f"{shape} was written"))
        extended_hits = search(image_directory, "red", image_directory / "3.png", **tiny_settings)
    monkeypatch.setenv("STT_CACHE", str(tmp_path / "empty-cache"))
    assert len(extended_hits) == 8 and dict(extended_hits) == pytest.approx(
        dict(search(image_directory, "red", image_directory / "3.png", **tiny_settings)), abs=0.02
    )


def test_pooled_crops_cost_one_pass_and_are_means_of_what_they_cover(settings, items, clips, enable_memory_mapping):
    enable_memory_mapping()
    encoding_models, pooling_models = Models(settings), Models(settings.but(crops="pooled"))
    with record_usage() as usage:
        views = pooling_models.features.embed_views(items, 4)
    assert usage.counts["views embedded"] == len(items) and not any(
        pooling_models.features.find_missing_views(items, 10)
    )
    left, top, right, bottom = sample_view((700, 700), pooling_models.file_metadata.get_digests(items)[2], 3).box
    grid = encoding_models.features.embed_regions(items)[2].float().view(7, 7, -1)
    mean = grid[np.arange(top, bottom) // 100].mean(0)[np.arange(left, right) // 100].mean(0)
    torch.testing.assert_close(views[2, 3].float(), mean / mean.norm(), atol=1e-3, rtol=0)
    encoded_views = encoding_models.features.embed_views(items, 4)
    assert torch.equal(views[:, 0], encoded_views[:, 0]) and not torch.equal(views, encoded_views)
    with pytest.raises(SttError, match="is for images"):
        pooling_models.features.embed_views(clips, 4)
