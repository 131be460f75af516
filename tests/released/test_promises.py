"""The two promises. Each directory here holds what that release stored, and the last one what it made public."""

import inspect
import json
import shutil
from pathlib import Path

import pytest

import stt_lib
from stt_lib import cli
from stt_lib.cli.workbook.notebooks import find_notebook, read_default_parameters
from stt_lib.methods.data import Data
from stt_lib.methods.registry import METHODS, dump_settings

RELEASE = Path(__file__).parent / "f4aff8e"
RANKINGS = json.loads((RELEASE / "rankings.json").read_bytes())
INTERFACE = json.loads((RELEASE.parent / "29897e7" / "interface.json").read_bytes())
CHANGELOG = (RELEASE.parents[2] / "CHANGELOG.md").read_text(encoding="utf-8")
MODEL_WORK = {"captions generated", "views embedded", "texts embedded", "choices made"}


def list_undocumented(names):
    return [name for name in names if f"`{name}`" not in CHANGELOG]


def test_every_setting_keeps_its_name_and_default_or_has_an_upgrade_step():
    current = dump_settings(stt_lib.configure()).items()
    assert not list_undocumented(name for name, value in INTERFACE["settings"].items() if (name, value) not in current)


def test_every_method_remains():
    assert set(INTERFACE["methods"]) <= METHODS.keys()


def test_every_name_of_the_report_remains_or_has_an_upgrade_step():
    assert not list_undocumented(set(INTERFACE["report"]) - set(stt_lib.report.__all__))


@pytest.mark.parametrize("name", INTERFACE["arguments"])
def test_every_argument_keeps_its_name_and_position(name):
    parameters = inspect.signature(getattr(stt_lib, name)).parameters.values()
    current = [[parameter.name, parameter.kind.name] for parameter in parameters]
    for position, argument in enumerate(INTERFACE["arguments"][name]):
        assert argument == current[position] if argument[1].startswith("POSITIONAL") else argument in current


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_every_flag_remains(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([*command.split(), "--help"])
    assert set(INTERFACE["flags"][command]) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.parametrize("name", INTERFACE["notebooks"])
def test_every_notebook_keeps_its_parameters_or_has_an_upgrade_step(name):
    assert not list_undocumented(INTERFACE["notebooks"][name] - read_default_parameters(find_notebook(name)).keys())


@pytest.mark.real_models
@pytest.mark.parametrize("method", RANKINGS["methods"])
def test_a_released_cache_serves_every_method_which_ranks_as_it_did(method, tmp_path, monkeypatch):
    monkeypatch.setenv("STT_CACHE", str(tmp_path))
    shutil.copy(RELEASE / "cache.sqlite", tmp_path)
    shutil.copytree(RELEASE / "sample-v1", tmp_path / "sample-v1")  # another Pillow would encode them as other bytes
    settings = stt_lib.configure(**RANKINGS["settings"])
    if method == "more":  # its judge used to be taken at its word
        settings = settings.but(trust="full")
    if method == "ldre":  # its weights used to count the excluded reference
        monkeypatch.setattr(Data, "allowed", True)
    run = stt_lib.evaluate(stt_lib.load_benchmark("sample", settings=settings), method, settings)
    assert not run.record["counts"].keys() & MODEL_WORK
    for current, released in zip(run.rankings, RANKINGS["methods"][method], strict=True):
        match_count = sum(
            score > METHODS[method].no_match_score for score in released["scores"]
        )  # BM25 listed what matched nothing
        assert list(current.ids) == released["ids"][:match_count]
        if method not in ("more", "tfr-cvr"):  # whose pools were lifted by a constant
            assert current.scores == pytest.approx(released["scores"][:match_count], abs=5e-3)


def test_released_captions_replay_with_no_mllm(tiny_settings):
    settings = stt_lib.configure(
        **tiny_settings | {"k": 2, "gallery_limit": 9, "captions": RELEASE / "run/captions.jsonl"}
    )
    run = stt_lib.evaluate(stt_lib.load_benchmark("sample", settings=settings), "stt", settings.but(mllm="none/none"))
    stored = [json.loads(line)["captions"] for line in (RELEASE / "run/captions.jsonl").read_text().splitlines()]
    assert [row.captions for row in run.captions] == stored
