"""Quantization to int8, against float32."""

import json
from functools import partial

import pytest
import torch
from torch.nn.functional import cosine_similarity

from stt_lib import Models, configure
from stt_lib.errors import SttError
from stt_lib.models import int8, tensor_cache
from stt_lib.models.encoders import get_encoder, get_sentence_encoder
from stt_lib.models.encoders.openclip import OpenClipEncoder
from stt_lib.models.hardware import Hardware, select_hardware
from stt_lib.models.mllms.base import PromptImage
from stt_lib.models.mllms.local import LocalMllm
from stt_lib.support.staleness import hash_file
from tests.models.oracles import create_images, embed_with_encoder, embed_with_library

FLOAT32, INT8 = Hardware("cpu", "float32"), Hardware("cpu", "int8")


def assert_quantized_and_close(actual, expected, float32_parts=()):
    for part in expected:
        assert cosine_similarity(actual[part], expected[part], dim=-1).min() > 0.995
        assert ((actual[part] - expected[part]).abs().max() < 1e-4) == (part in float32_parts), part


@pytest.mark.parametrize("architecture", ["Siglip", "CLIP", "open_clip", "open_siglip"])
@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"], indirect=True)
def test_int8_is_close_to_the_library_in_float32(perturbed_model, architecture, runtime):
    name, images = perturbed_model(architecture), create_images()
    actual = embed_with_encoder(get_encoder(name, INT8, "none"), images)
    assert_quantized_and_close(
        actual, embed_with_library(name, images), ["texts"] if "clip" in architecture.lower() else []
    )


def test_the_adapter_for_other_open_clip_models_quantizes_too(perturbed_model):
    name, images = perturbed_model("open_clip"), create_images()
    actual = embed_with_encoder(OpenClipEncoder(name, INT8, "none"), images)
    assert_quantized_and_close(actual, embed_with_library(name, images))


@pytest.mark.parametrize("architecture", ["Siglip", "CLIP"])
@pytest.mark.parametrize("hardware", [FLOAT32, INT8], ids=["float32", "int8"])
def test_a_large_batch_on_two_threads_equals_one_text_at_a_time(
    perturbed_model, architecture, hardware, restart, request
):
    """The first texts run before the weights are packed, and the batch after."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    encoder, texts = get_encoder(perturbed_model(architecture), hardware), ["ab" * length for length in range(1, 30)]
    expected = torch.cat([encoder.embed_texts([text]) for text in texts])
    torch.testing.assert_close(encoder.embed_texts(texts), expected, atol=1e-4, rtol=0)


@pytest.mark.portable
@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_layer_tolerates_outliers_and_weights_that_would_overflow_avx2(monkeypatch, has_kernel):
    if not has_kernel:
        monkeypatch.setattr(int8, "has_int8_kernel", lambda: False)
    layer, rows = torch.nn.Linear(64, 8), torch.randn(4, 64)
    rows[0, 3], rows[1] = 2000, 0
    layer.weight.data[0] = rows[2] = int8.rotate_channels(torch.ones(64))  # every product then has the maximum value
    actual, expected = int8.Int8Linear(*int8.quantize_weight(layer.weight), layer.bias)(rows), layer(rows)
    assert ((actual - expected).norm(dim=1) <= 0.05 * expected.norm(dim=1)).all()


DAMAGE = {
    "none": lambda content: content,
    "values": lambda content: content[:-1000] + b"????" + content[-996:],
    "a name": lambda content: content.replace(b'"w.scale"', b'"w.scalf"'),
    "the length": lambda content: content[:-50],
    "everything": lambda content: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_weights_are_quantized_once_and_again_if_the_file_is_damaged(cache, monkeypatch, damage):
    weights, calls, quantize_weight = {"w": torch.randn(64, 64)}, [], int8.quantize_weight
    monkeypatch.setattr(int8, "quantize_weight", lambda weight: calls.append(weight) or quantize_weight(weight))
    expected = int8.load_quantized_weights(weights, "a checkpoint")
    [path] = (cache / tensor_cache.DIRECTORY_NAME).iterdir()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    torch.testing.assert_close(int8.load_quantized_weights(weights, "a checkpoint"), expected)
    assert len(calls) == (1 if damage == "none" else 2)
    calls.clear()
    int8.load_quantized_weights(weights, "another checkpoint")
    assert len(calls) == 1


def test_an_encoder_works_if_its_graph_cannot_be_cached(perturbed_model, cache, restart):
    cache.mkdir()
    (cache / tensor_cache.DIRECTORY_NAME).write_text("not a directory")
    name, images = perturbed_model("CLIP"), create_images()
    actual = embed_with_encoder(get_encoder(name, INT8, "none"), images)
    assert_quantized_and_close(actual, embed_with_library(name, images), ["texts"])


@pytest.mark.parametrize("architecture", ["SmolVLM", "Qwen2VL"])
@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"], indirect=True)
def test_an_mllm_keeps_its_logits(model, items, architecture, runtime):
    @torch.inference_mode()
    def compute_logits(hardware, optimized=True):
        mllm = LocalMllm(model(architecture), hardware)
        inputs = mllm.process_prompt(("see ", PromptImage(hash_file(items[0].path), items[0]), "red"))
        return (mllm.model if optimized else mllm.load_weights())(**inputs).logits[:, -1]

    expected = compute_logits(FLOAT32, optimized=False)
    torch.testing.assert_close(compute_logits(FLOAT32), expected, atol=1e-3, rtol=0)
    assert 0.98 < cosine_similarity(compute_logits(INT8), expected) < 0.999999


def test_int8_has_its_own_cache_keys_and_is_recorded(stt, flags, settings, items, model, tmp_path):
    Models(settings).features.embed_views(items, 1)
    for models in Models(settings.but(precision="int8")), Models(settings.but(encoder_precision="int8")):
        assert all(models.features.find_missing_views(items, 1))
    assert models.querying.mllm.get_identity()["precision"] == "float32"
    assert get_sentence_encoder(model("Bert"), INT8).get_identity()["precision"] == "float32", "it has no int8 form"
    assert stt("evaluate", "sample", "--limit=2", "--out", tmp_path / "run", *flags, "--set=precision=int8").code == 0
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert {entry["precision"] for entry in (record["hardware"], *record["checkpoints"].values())} == {"int8"}


@pytest.mark.parametrize(
    ("capabilities", "precision"),
    [({"avx2": True}, "int8"), ({"avx2": True, "amx_bf16": True}, "bfloat16"), ({}, "float32")],
)
def test_the_fastest_precision_depends_on_the_cpu(monkeypatch, capabilities, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert select_hardware("cpu", "fastest").precision == precision
    with pytest.raises(SttError, match="runs on a CPU"):
        select_hardware("cuda", "int8")


@pytest.mark.parametrize("architecture", ["Siglip", "CLIP"])
@pytest.mark.parametrize(
    ("indexed", "expected"), [(None, "int8"), ("int8", "int8"), ("float32", "float32"), ("bfloat16", "bfloat16")]
)
def test_a_new_directory_gets_int8_and_an_indexed_one_keeps_its_precision(
    stt, model, items, monkeypatch, architecture, indexed, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    directory, settings = items[0].path.parent, configure(encoder=model(architecture), device="cpu")
    options = [f"--set=encoder={model(architecture)}", "--set=device=cpu"]
    if indexed:
        Models(settings.but(precision=indexed)).features.embed_views(items[5:7], 1)
    assert stt("index", directory, *options, "--set=m=2").code == 0
    assert stt("search", directory, *options, "--text=red").code == 0
    counts = {name: Models(settings).features.count_indexed(items, name) for name in ("int8", "float32", "bfloat16")}
    assert counts == dict.fromkeys(counts, 0) | {expected: len(items)}
    assert Models(settings.but(precision="float16")).match_index_precision(items).settings.encoder_precision is None
