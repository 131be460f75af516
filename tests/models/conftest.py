import functools
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from stt_lib.models import encoders, layers, mllms
from tests.servers import Hub, run_http_server


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A mock of the model hub, and an empty download directory."""
    mock = Hub()
    with run_http_server(mock) as address:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield mock


@pytest.fixture
def restart():
    """A function that releases the loaded models, as a new process would."""

    def release_models():
        for factory in (encoders.get_pretrained_encoder, encoders.get_sentence_encoder, mllms._get_local_mllm):
            factory.cache_clear()

    release_models()
    yield release_models
    release_models()


@pytest.fixture
def runtime(request, restart, monkeypatch):
    """Run the transformer layers in "onnxruntime" or in "torch", as `request.param` says."""
    if request.param == "torch":
        monkeypatch.setattr(layers, "find_spec", lambda _: None)
    else:
        pytest.importorskip("onnxruntime")


@pytest.fixture(scope="session")
def perturbed_model(model, tmp_path_factory):
    """As `model`, with noise on every weight. New biases are all 0 and norms all 1, which would hide a mix-up."""

    @functools.cache
    def build_model(architecture):
        directory = shutil.copytree(model(architecture), tmp_path_factory.mktemp("perturbed") / architecture)
        [path], generator = directory.glob("*.safetensors"), torch.Generator().manual_seed(0)
        weights = sorted(load_file(path).items())
        noisy = {name: weight + 0.1 * torch.randn(weight.shape, generator=generator) for name, weight in weights}
        save_file(noisy, path, {"format": "pt"})
        return str(directory)

    return build_model
