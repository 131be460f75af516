"""Selecting hardware, and running out of memory, simulated on any device. test_cuda.py really runs out of it."""

import gc
import warnings
import weakref
from functools import partial

import pytest
import torch

from stt_lib import Models, Query
from stt_lib.errors import SttError
from stt_lib.methods.registry import retrieve
from stt_lib.models import hardware, kernels
from stt_lib.models.hardware import Hardware, select_hardware
from stt_lib.models.mllms.shared_kv_cache import SharedKvCache
from stt_lib.storage.store import Cache
from stt_lib.support import tiling
from stt_lib.transport import compute_ct_cost

MPS_ERROR = RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB, other allocations: 464.00 KiB)")


def limit_batch_size(monkeypatch, encoder_class, method_name, max_size, error):
    """Make the method raise `error` on a batch above `max_size`. Return the list of the sizes that failed."""
    method, failed_sizes = getattr(encoder_class, method_name), []

    def call_method(self, batch):
        if len(batch) > max_size:
            failed_sizes.append(len(batch))
            raise error
        return method(self, batch)

    monkeypatch.setattr(encoder_class, method_name, call_method)
    return failed_sizes


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MPS_ERROR])
def test_the_encoders_batches_shrink_once_and_stay_small(settings, items, tmp_path, monkeypatch, error):
    texts, settings = [f"text {index}" for index in range(40)], settings.but(batch_size=16)
    unlimited = Models(settings, Cache(tmp_path / "unlimited")).features
    expected = unlimited.embed_views(items, 4), unlimited.embed_texts(texts)
    encoder_class = type(unlimited.encoder)
    failed = [limit_batch_size(monkeypatch, encoder_class, name, 5, error) for name in ("embed_pixels", "embed_texts")]
    limited = Models(settings).features
    torch.testing.assert_close((limited.embed_views(items, 4), limited.embed_texts(texts)), expected, atol=2e-3, rtol=0)
    assert failed == [[16, 8], [32, 16, 8]]


def test_the_sampler_continues_with_the_same_answers(settings, items, tmp_path, monkeypatch, restart):
    queries = [Query(text=f"edit {item.id}", reference=item) for item in items]
    run_forward, calls = SharedKvCache.run, []

    def run_with_failure(cache_name, failing_call, action):
        def run_or_fail(*arguments):
            calls.append(None)
            if len(calls) == failing_call:
                raise torch.OutOfMemoryError
            return run_forward(*arguments)

        calls.clear()
        monkeypatch.setattr(SharedKvCache, "run", run_or_fail)
        return action(Models(settings, Cache(tmp_path / cache_name)).querying)

    def sample_captions(generator):
        return generator.captions("target", queries, 3)

    def score_choices(generator):
        return torch.tensor(generator.choose("target", "AB", image=items, text=["x"] * 8))

    choices = run_with_failure("unlimited", None, score_choices)
    captions = run_with_failure("unlimited", None, sample_captions)
    # Just before the last call, some answers are finished and some are not.
    assert run_with_failure("limited", len(calls) - 1, sample_captions) == captions
    torch.testing.assert_close(run_with_failure("limited", 2, score_choices), choices, atol=1e-4, rtol=0)
    assert len(calls) > 2


def test_transport_shrinks_its_tiles():
    def compute_cost_or_fail(cosines):
        if cosines.shape[-1] > 20:
            raise torch.OutOfMemoryError
        return compute_ct_cost(cosines, 0.01)

    compute_distance = partial(tiling.compute_set_distance, torch.randn(3, 5, 8), torch.randn(150, 10, 8))
    torch.testing.assert_close(
        compute_distance(compute_cost_or_fail), compute_distance(partial(compute_ct_cost, tau=0.01))
    )


def test_no_memory_for_a_batch_of_one_is_a_clear_error(settings, items, monkeypatch):
    models = Models(settings)
    limit_batch_size(monkeypatch, type(models.features.encoder), "embed_pixels", 0, MPS_ERROR)
    with pytest.raises(SttError, match="for a batch of one"):
        retrieve("text", [Query(text="x")], items, models, 3)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), MPS_ERROR])
@pytest.mark.parametrize("architecture", ["Siglip", "XCLIP"])
def test_running_out_of_memory_while_loading_is_a_clear_error(
    settings, model, restart, monkeypatch, architecture, error
):
    def raise_error(*_):
        raise error

    features = Models(settings.but(encoder=model(architecture))).features
    monkeypatch.setattr(torch.nn.Module, "_apply", raise_error)
    monkeypatch.setattr("stt_lib.models.encoders.towers.build_layers", raise_error)
    with pytest.raises(SttError, match="out of memory while loading"):
        features.embed_texts(["a"])


def test_a_replaced_mllm_is_freed_without_the_garbage_collector(settings, model, items, restart, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    retrieve("stt", [Query(text="red", reference=items[0])], items, Models(settings), 1)
    first_mllm = weakref.ref(Models(settings).querying.mllm)
    assert "model" in vars(first_mllm())
    assert Models(settings.but(mllm=model("Qwen2VL"))).querying.mllm and first_mllm() is None


def test_mps_takes_smaller_batches_than_cuda():
    assert Hardware("mps", "float32").batch_size < Hardware("cuda:1", "float16").batch_size == 256


@pytest.mark.parametrize(
    ("capabilities", "precision"), [({"avx512_bf16": True}, "bfloat16"), ({"avx2": True}, "float32")]
)
def test_bfloat16_is_selected_only_where_it_is_native(monkeypatch, capabilities, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert select_hardware("cpu").precision == precision
    assert select_hardware("cpu", "float16").precision == "float16"


@pytest.fixture
def simulate_gpu(monkeypatch):
    """A function that patches what torch reports about a GPU."""

    def patch_torch(capability=(8, 0), has_recent_driver=True):
        def is_available():
            if not has_recent_driver:
                warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
            return has_recent_driver

        hardware._warn_once.cache_clear()
        monkeypatch.setattr(torch.version, "cuda", "13.2")
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])

    return patch_torch


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [({"has_recent_driver": False}, "too old.* driver 580"), ({"capability": (7, 0)}, "7.0, .* needs 7.5")],
)
def test_an_unusable_gpu_is_reported_once_with_the_remedy(simulate_gpu, caplog, gpu, cause):
    simulate_gpu(**gpu)
    assert select_hardware("cpu").on_cpu and not caplog.text
    assert select_hardware().on_cpu and select_hardware().on_cpu and caplog.text.count("base_url") == 1
    with pytest.raises(SttError, match=cause):
        select_hardware("cuda:0")


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "float16"), ((9, 0), "bfloat16")])
def test_a_gpu_defaults_to_half_precision(simulate_gpu, capability, precision):
    simulate_gpu(capability)
    assert select_hardware() == Hardware("cuda", precision)


def test_the_sampler_disables_cudnn_attention(settings, items, monkeypatch):
    attend, states = SharedKvCache.compute_attention, set()
    monkeypatch.setattr(
        SharedKvCache,
        "compute_attention",
        lambda *args: states.add(torch.backends.cuda.cudnn_sdp_enabled()) or attend(*args),
    )
    Models(settings).querying.captions("target", [Query(text="red", reference=items[0])], 1)
    assert states == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.portable
@pytest.mark.parametrize("missing_operator", ["_linear_pointwise", "_reorder_linear_weight", "none"])
def test_public_operators_replace_a_missing_private_one(monkeypatch, request, missing_operator):
    request.addfinalizer(tiling.has_onednn.cache_clear)
    tiling.has_onednn.cache_clear()
    monkeypatch.setattr(torch.ops.mkldnn, missing_operator, None, raising=False)
    layers, rows = torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.randn(3, 8)
    expected = layers(rows).detach()
    kernels.optimize_linear_layers(layers, Hardware("cpu", "float32"))
    torch.testing.assert_close((layers(rows), tiling.multiply_matrices(rows, rows)), (expected, rows @ rows.T))
