import functools
import shutil
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest
import torch

from stt_lib import cli, configure
from stt_lib.inference.models import Models
from stt_lib.media.directories import scan_directory
from tests import miniatures, tiny

SHARED = Path(__file__).parents[2] / "shared"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not (SHARED / "data").is_dir():
        pytest.skip("there is no ../shared directory with the real annotations")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    if item.get_closest_marker("latex") and not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("pdflatex or pdftotext is not on the PATH")


@pytest.fixture(autouse=True)
def cache(request, tmp_path, monkeypatch):
    """An empty cache for each test. Those on real models share the notebooks', to embed the sample once."""
    if not request.node.get_closest_marker("real_models"):
        monkeypatch.setenv("STT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("STT_HOME", str(tmp_path / "home"))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def seed_torch():
    """A test draws the same numbers whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A function from an architecture to the directory of a tiny random model."""
    directory = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: str(tiny.save_model(name, directory / name)))


@pytest.fixture(scope="session")
def tiny_settings(model):
    """Settings, as a dict, for runs that take a moment."""
    return {
        "encoder": model("Siglip"),
        "mllm": model("SmolVLM"),
        "sbert": model("Bert"),
        "judge": model("Bert"),
        "frames": 3,
        "precision": "float32",
        "max_tokens": 8,
        "k": 3,
        "m": 4,
    }


@pytest.fixture
def settings(tiny_settings):
    return configure(**tiny_settings)


@pytest.fixture
def adapter(settings):
    """The class that runs the small encoder, which depends on the machine."""
    return type(Models(settings).features.encoder)


@pytest.fixture
def flags(tiny_settings):
    return [word for name, value in tiny_settings.items() for word in ("--set", f"{name}={value}")]


@pytest.fixture
def image_directory(tmp_path):
    for index in range(8):
        miniatures.write_image(tmp_path / "photos" / f"{index}.png")
    return tmp_path / "photos"


@pytest.fixture
def items(image_directory):
    return scan_directory(image_directory)


@pytest.fixture
def clips(tmp_path):
    for index in range(7):
        miniatures.write_clip(tmp_path / "clips" / f"{index}.mp4")
    return scan_directory(tmp_path / "clips")


@pytest.fixture
def root(tmp_path):
    return miniatures.create_benchmarks(tmp_path / "data")


@pytest.fixture
def stt(capsys):
    """Runs the command in this process. What a user would see as a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        code = cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
