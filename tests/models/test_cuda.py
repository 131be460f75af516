"""Tests for an NVIDIA GPU. Each also runs on the CPU, so that it cannot break unnoticed on machines without one."""

import pytest
import torch
from torch.nn.functional import cosine_similarity

from stt_lib import Models, Query
from stt_lib.inference.image_batches import EmbeddingJob, embed_jobs
from stt_lib.methods.registry import retrieve
from stt_lib.models.encoders import get_encoder
from stt_lib.models.hardware import Hardware, select_hardware
from stt_lib.support.staleness import hash_file
from stt_lib.transport import compute_ct_cost, compute_ot_cost, ct_distance, ot_distance
from tests.models.oracles import create_images, embed_with_encoder, embed_with_library


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def compute_cosines(captions, views):
    return cosine_similarity(
        captions.double().transpose(0, 1)[:, :, None, None], views.double().transpose(0, 1), dim=-1
    )


def test_distances_equal_float64_with_the_gallery_in_main_memory(device):
    captions, views = torch.randn(4, 5, 32), torch.randn(300, 10, 32).half()
    cosines = compute_cosines(captions, views)
    actual = ct_distance(captions.to(device), views, 0.001), ot_distance(captions.to(device), views, 0.1)
    for distances, expected in zip(
        actual, (compute_ct_cost(cosines, 0.001), compute_ot_cost(cosines, 0.1)), strict=True
    ):
        assert distances.device.type == device
        torch.testing.assert_close(distances.cpu().double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["Siglip", "CLIP", "open_clip"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_every_precision_is_close_to_the_library_on_the_cpu(perturbed_model, device, architecture, precision):
    name, images = perturbed_model(architecture), create_images()
    actual = embed_with_encoder(get_encoder(name, Hardware(device, precision), "none"), images)
    for part, expected in embed_with_library(name, images).items():
        assert actual[part].device.type == device
        assert cosine_similarity(actual[part].cpu().float(), expected, dim=-1).min() > 0.995


@pytest.mark.parametrize("regions_key", [b"", b"regions"])
def test_the_threaded_pipeline_gives_the_rows_of_the_sequential_one(settings, items, device, regions_key, monkeypatch):
    encoder, settings = get_encoder(settings.encoder, Hardware(device, "float32")), settings.but(batch_size=3)
    encoder.load_vision()
    jobs = [EmbeddingJob(item.id.encode(), item, hash_file(item.path), [0, 1, 2], regions_key) for item in items]
    results = []
    for on_cpu in (True, False):
        monkeypatch.setattr(Hardware, "on_cpu", on_cpu)
        results.append(list(embed_jobs(jobs, encoder, settings)))
    assert results[0] == results[1] and len(results[0]) == (3 if regions_key else 8)


@pytest.mark.parametrize("method", ["stt", "stt-plus", "compose"])
def test_a_method_ranks_in_the_automatic_precision(settings, items, device, method):
    models = Models(settings.but(device=device, precision="auto"))
    [ranking] = retrieve(method, [Query(text="red", reference=items[0])], items, models, 5)
    assert models.features.encoder.hardware.device == device
    assert len(set(ranking.ids)) == 5 and torch.tensor(ranking.scores).isfinite().all()


@pytest.mark.parametrize("approximation", [{"shortlist": 4}, {"products": "bfloat16"}])
def test_an_approximate_first_stage_ends_with_exact_scores(settings, items, device, approximation, monkeypatch):
    monkeypatch.setattr("stt_lib.methods.stt.BFLOAT16_RERANK_DEPTH", 4)
    queries, settings = [Query(text="red", reference=items[0])], settings.but(device=device)
    [exact] = retrieve("stt", queries, items, Models(settings), 8)
    [approximate] = retrieve("stt", queries, items, Models(settings.but(**approximation)), 8)
    assert approximate.scores[0] == pytest.approx(exact.scores[exact.ids.index(approximate.ids[0])], abs=1e-4)


@pytest.mark.cuda
def test_the_automatic_device_is_the_gpu():
    assert select_hardware().device == "cuda"


@pytest.mark.cuda
def test_running_out_of_gpu_memory_shrinks_the_tiles(request, caplog):
    """test_hardware.py simulates this on the CPU."""
    captions, views = torch.randn(1000, 5, 64), torch.randn(2000, 10, 64).half()
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + 300e6
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.get_device_properties(0).total_memory)
    distances = ct_distance(captions.cuda(), views, 0.001).cpu()
    assert "ran out of memory" in caplog.text
    torch.testing.assert_close(distances, ct_distance(captions, views, 0.001), atol=1e-4, rtol=0)
