"""The shell recipes of docs/scale.md, run with stubs for every program that they start. Ray is never started."""

import os
import re
import subprocess
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "scale.md").read_text()
RECIPES = [block for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) if "ray start" in block]
STUB_SCRIPT = """#!/bin/sh
echo "${0##*/} $* | cache=$STT_CACHE | config=$(cat ~/ray_bootstrap_config.yaml)" >> ~/calls
"""


def record_calls(recipe, home, program):
    (home / "bin").mkdir()
    for name in ("ray", "srun", "stt", "rsync"):
        (home / "bin" / name).write_text(STUB_SCRIPT), (home / "bin" / name).chmod(0o755)
    variables = {"HOME": str(home), "PATH": f"{home}/bin:{os.defpath}"}
    subprocess.run(["bash", "-c", recipe + "wait"], env=variables, check=True)
    return [line for line in (home / "calls").read_text().splitlines() if line.startswith(program)]


@pytest.mark.parametrize("recipe_index", [0, 1], ids=["one machine", "SLURM"])
@pytest.mark.parametrize("existing_config", [None, "max_workers: 2"])
def test_a_head_node_finds_the_file_that_keeps_it_from_the_metadata_addresses(tmp_path, recipe_index, existing_config):
    if existing_config:
        (tmp_path / "ray_bootstrap_config.yaml").write_text(existing_config)
    [head] = record_calls(RECIPES[recipe_index], tmp_path, "ray start --head")
    assert head.endswith(f"config={existing_config or '{}'}")


def test_a_job_that_is_killed_has_its_work_in_the_home_directory(tmp_path):
    [run] = record_calls(RECIPES[1], tmp_path, "stt evaluate")
    assert f"cache={tmp_path}/" in run
