import hashlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from stt_lib.errors import SttError
from stt_lib.models.checkpoints import resolve_checkpoint
from stt_lib.models.encoders import get_encoder, get_sentence_encoder
from stt_lib.models.hardware import Hardware
from stt_lib.models.mllms.local import LocalMllm

CPU = Hardware("cpu", "float32")


@pytest.mark.portable
@pytest.mark.parametrize(
    ("architecture", "load_model"),
    [
        ("Siglip", lambda: get_encoder("some/model", CPU).embed_texts(["a"])),
        ("open_clip", lambda: get_encoder("hf-hub:some/model", CPU).embed_texts(["a"])),
        ("Bert", lambda: get_sentence_encoder("some/model", CPU).embed_texts(["a"])),
        ("Qwen2VL", lambda: LocalMllm("some/model", CPU).load()),
    ],
)
def test_a_downloaded_model_makes_no_request(hub, model, restart, architecture, load_model):
    hub.publish("some/model", model(architecture), {"pytorch_model.bin": b"other weights", "onnx/config.json": b"{}"})
    load_model()
    assert hub.requests and not [path for path in hub.requests if path.endswith((".bin", "onnx/config.json"))]
    restart(), hub.requests.clear()
    load_model()
    assert not hub.requests


def test_an_mllm_is_an_encoder_only_if_it_has_a_modules_file(hub, model, restart):
    hub.publish("some/mllm", model("Qwen2VL"))
    with pytest.raises(SttError, match="not an image-text encoder .* lacks the modules.json"):
        get_encoder("some/mllm", CPU)
    hub.publish("some/encoder", model("Qwen2VL"), {"modules.json": b"[]"})
    assert get_encoder("some/encoder", CPU).is_joint
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_an_interrupted_download_is_completed(hub, model, restart):
    hub.publish("some/model", model("Siglip"))
    directory = resolve_checkpoint("some/model").fetch()
    for name in ("model.safetensors", "preprocessor_config.json"):
        (directory / name).unlink()
        assert (
            resolve_checkpoint("some/model").missing_files
            and (resolve_checkpoint("some/model").fetch() / name).exists()
        )


def test_every_shard_is_needed(model, tmp_path):
    from transformers import AutoModel

    AutoModel.from_pretrained(model("Siglip")).save_pretrained(tmp_path, max_shard_size="100KB")
    assert not resolve_checkpoint(str(tmp_path)).missing_files
    (last := max(tmp_path.glob("*.safetensors"))).write_bytes(last.read_bytes()[:-1])
    assert resolve_checkpoint(str(tmp_path)).missing_files == f"a readable {last.name}"
    last.unlink()
    assert resolve_checkpoint(str(tmp_path)).missing_files == last.name


def test_a_hub_that_is_down_gets_one_request(hub):
    hub.down = True
    with pytest.raises(SttError, match="stt models fetch"):
        resolve_checkpoint("some/model")
    assert len([path for path in hub.requests if "some/model" in path]) == 1


def test_an_open_clip_model_is_loaded_at_the_revision_recorded(hub, model, restart, tmp_path):
    first = hub.publish("some/model", model("open_clip"))
    expected = get_encoder(model("open_clip"), CPU).embed_texts(["a"])
    encoder = get_encoder("hf-hub:some/model", CPU)
    [weights] = shutil.copytree(model("open_clip"), tmp_path / "newer").glob("*.safetensors")
    save_file({name: -tensor for name, tensor in load_file(weights).items()}, weights)
    second = hub.publish("some/model", tmp_path / "newer")
    assert encoder.get_identity()["revision"] == first and torch.equal(encoder.embed_texts(["a"]), expected)
    pinned = get_encoder(f"hf-hub:some/model@{second}", CPU)
    assert pinned.get_identity()["revision"] == second and not torch.allclose(pinned.embed_texts(["a"]), expected)


def test_a_directorys_revision_covers_subdirectories_and_a_flat_one_keeps_its_released_revision(tmp_path):
    for name in ("b.bin", ".hidden", os.fsdecode(b"caf\xe9.txt")):
        (tmp_path / name).write_text("1")
    released = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(tmp_path.iterdir())]
    revisions = [hashlib.sha1(repr(released).encode()).hexdigest()]
    for name, text in ((".git/index", "1"), ("1_Pooling/config.json", "1"), ("1_Pooling/config.json", "22")):
        Path(tmp_path, name).parent.mkdir(exist_ok=True)
        Path(tmp_path, name).write_text(text)
        revisions.append(resolve_checkpoint(str(tmp_path)).revision)
    assert revisions[0] == revisions[1] and len(set(revisions)) == 3


def test_resolving_a_model_writes_nothing(hub, model, restart, tmp_path):
    commit = hub.publish("some/model", model("Siglip"))
    assert get_encoder("some/model", CPU).get_identity()["revision"] == commit
    assert resolve_checkpoint("some/model").missing_files and not list(tmp_path.iterdir())


@pytest.mark.parametrize("downloaded_by", ["us", "another program"])
def test_a_revision_stays_when_another_program_downloads_a_newer_one(hub, model, downloaded_by):
    first = hub.publish("some/model", model("Siglip"))
    if downloaded_by == "another program":
        snapshot_download("some/model")
    resolve_checkpoint("some/model").fetch()
    second = hub.publish("some/model", model("CLIP"))
    assert Path(snapshot_download("some/model")).name == second
    assert resolve_checkpoint("some/model").fetch().name == first
    assert (
        resolve_checkpoint(f"some/model@{second}").fetch().name == second
        and resolve_checkpoint("some/model").revision == first
    )
