"""docs/reproduce.md, with tiny substitutes for the paper's models on a mock hub."""

import json
import re
import shlex
from pathlib import Path

import pytest

from stt_lib.inference.models import Models
from stt_lib.models.hardware import Hardware
from stt_lib.models.mllms.local import LocalMllm
from tests import tiny

PAGE = Path(__file__).parents[2] / "docs" / "reproduce.md"
CLIP, QWEN = "timm/vit_large_patch14_clip_224.openai", "Qwen/Qwen2-VL-7B-Instruct"
WORK_COUNTERS = ("views embedded", "captions generated")


@pytest.fixture
def paper(hub, model, restart, monkeypatch):
    import open_clip

    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-L-14-quickgelu", tiny.OPEN_CLIP)
    hub.publish(CLIP, model("open_clip")), hub.publish(QWEN, model("Qwen2VL"))


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.mark.portable
def test_the_documented_sequence(paper, hub, restart, stt, root, tmp_path, monkeypatch):
    monkeypatch.setenv("STT_DATA", str(root))
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^stt ((?:models fetch|evaluate circo/test) [^#\n]*)", PAGE.read_text(), re.MULTILINE)
    fetch, dry, run = ([*shlex.split(line), "--set", "max_tokens=4", "--set", "m=2"] for line in lines[:3])
    dry, run = ([word.replace("=cuda", "=cpu") for word in words] for words in (dry, run))

    before = get_modification_times(tmp_path)
    first_forecast = json.loads(stt(*dry, "--json").out)
    assert [(entry["repository"], entry["downloaded"]) for entry in first_forecast["models"]] == [
        (CLIP, False),
        (QWEN, False),
    ]
    assert (
        first_forecast["ready"]
        and first_forecast["estimates"]["disk"] > sum(entry["bytes"] for entry in first_forecast["models"]) > 1e6
    )
    assert get_modification_times(tmp_path) == before and not [
        path for path in hub.requests if path.endswith("safetensors")
    ]

    assert stt(*fetch).code == 0
    hub.down = True
    restart(), hub.requests.clear()
    before, forecast = get_modification_times(tmp_path), json.loads(stt(*dry, "--json").out)
    assert all(entry["downloaded"] for entry in forecast["models"]) and get_modification_times(tmp_path) == before
    assert stt(*run).code == 0 and not hub.requests

    out = Path(run[run.index("--out") + 1])
    recorded = json.loads((out / "run.json").read_text())["counts"]
    assert all(
        forecast["counts"][name] == first_forecast["counts"][name] == recorded[name] > 0 for name in WORK_COUNTERS
    )
    assert recorded["texts embedded"] <= forecast["counts"]["texts embedded"]
    assert [len(ids) for ids in json.loads((out / "submission.json").read_text()).values()] == [50] * 4
    after = json.loads(stt(*dry, "--json").out)
    assert not any(after["counts"].values()) and after["cached"] == {name: recorded[name] for name in after["cached"]}


@pytest.mark.parametrize("method", ["stt", "stt-plus", "compose", "basic", "slerp", "text", "caption-hybrid"])
def test_the_counts_equal_the_runs_on_a_cache_that_is_partly_filled(stt, flags, root, tmp_path, method):
    command = ["evaluate", "genecis/object", "--data-root", root, "--method", method, "--out", tmp_path / "out", *flags]
    assert stt(*command, "--limit", 1, "--set", "m=2", "--set", "k=2", "--set", "gallery_captions=1").code == 0
    forecast = json.loads(stt(*command, "--dry-run", "--json").out)
    assert stt(*command).code == 0 and any(forecast["cached"].values())
    recorded = json.loads((tmp_path / "out/run.json").read_text())["counts"]
    assert (
        [forecast["counts"].get(name, 0) for name in WORK_COUNTERS]
        == [recorded.get(name, 0) for name in WORK_COUNTERS]
        != [0, 0]
    )


def test_a_dry_run_names_every_problem_and_fails(hub, restart, stt, tmp_path):
    hub.down = True
    (tmp_path / "file").touch()
    result = stt(
        "evaluate",
        "circo/val",
        "--preset",
        "paper",
        "--out",
        tmp_path / "file/out",
        "--dry-run",
        "--set",
        "device=cuda:99",
    )
    assert "cuda:99" in result.out or "GPU" in result.out
    assert result.code == 1 and "circo/val: not usable" in result.out and "Cannot write to the directory" in result.out
    assert (
        f"{CLIP}, size unknown, not downloaded" in result.out and f"{QWEN}, size unknown, not downloaded" in result.out
    )


@pytest.mark.portable
def test_a_dry_run_fails_without_enough_memory_and_writes_no_sample(stt, flags, tmp_path, monkeypatch):
    command = ["evaluate", "sample", "--out", tmp_path / "out", "--dry-run", *flags]
    assert stt(*command).code == 0 and not list(tmp_path.iterdir())
    monkeypatch.setattr(Hardware, "memory", 1000)
    assert (result := stt(*command)).code == 1 and "Choose a larger device" in result.out


def test_the_dry_run_of_an_index_and_of_a_notebook(stt, tiny_settings, flags, image_directory, root, tmp_path):
    def count_pending_views():
        return json.loads(stt("index", image_directory, *flags, "--dry-run", "--json").out)["counts"]["views embedded"]

    assert (
        count_pending_views() == 32
        and "32 views were new" in stt("index", image_directory, *flags).out
        and count_pending_views() == 0
    )
    command = [
        "run",
        "circo",
        "-p",
        "settings",
        tiny_settings,
        "-p",
        "seeds",
        "0,1",
        "--out",
        tmp_path / "out",
        "--dry-run",
    ]
    forecast = json.loads(stt(*command, "-p", "data_root", root, "--json").out)
    assert forecast["counts"]["captions generated"] == 2 * tiny_settings["k"] * forecast["data"]["queries"]
    assert stt(*command, "-p", "data_root", root, "-p", "limit", "{shoes: 1}").out.count("has no task 'shoes'") == 1
    assert stt(*command).code == 1 and not (tmp_path / "out").exists()


def test_every_model_is_checked_before_any_work_unless_all_is_cached(paper, hub, restart, stt, tmp_path, monkeypatch):
    command = ["evaluate", "sample", "--preset", "paper", "--limit", 1, "--out", tmp_path / "out"]
    command += ["--set", "max_tokens=2", "--set", "m=1"]
    assert stt(*command).code == 0
    for weights in (tmp_path / "hub").glob("*openai/snapshots/*/*.safetensors"):
        weights.unlink()
    hub.down = True
    restart()
    monkeypatch.setattr(LocalMllm, "load", lambda _: pytest.fail("captions were sampled"))
    assert stt(*command).code == stt(*command, "--dry-run").code == 0
    assert (result := stt(*command, "--set", "seed=1")).code == 1 and CLIP in result.err


def test_an_index_holds_what_the_methods_read(stt, flags, image_directory, items, settings):
    features = Models(settings).features
    assert "8 views were new" in stt("index", image_directory, *flags, "--method", "text").out
    assert not any(features.find_missing_regions(items)) and features.find_missing_views(items, 2) == [[1]] * 8
    assert "24 views were new" in stt("index", image_directory, *flags, "--method", "stt").out
    assert not any(features.find_missing_views(items, 4))


def test_a_method_from_a_file_takes_its_arguments_and_a_table_its_columns(stt, flags, image_directory, tmp_path):
    (tmp_path / "mine.py").write_text("def mine(data, sign=1):\n    return sign * data.references @ data.pictures.T")
    (image_directory / "table.csv").write_text("from,text,targets\n0.png,red,1.png\n")
    command = [
        "evaluate",
        image_directory / "table.csv",
        "--column",
        "reference=from",
        "--method",
        f"{tmp_path}/mine.py:mine",
    ]
    for sign in (1, -1):
        assert stt(*command, *flags, "--set", f"sign={sign}", "--out", tmp_path / str(sign)).code == 0
    up, down = (json.loads((tmp_path / name / "rankings.jsonl").read_text())["ranking"] for name in ("1", "-1"))
    assert up == down[::-1] and len(up) == 7
