"""Modules beside a notebook: importing them, shipping them, and hashing them."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from stt_lib.evaluation import provenance
from stt_lib.support import files
from tests.workbook.test_notebooks import write_notebook


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A stand-in for the checkout, whose shipped notebooks have the module `experiment`."""
    root, real_root = tmp_path / "checkout", files.shipped("notebooks").parent
    for name in ("notebooks", "stt_lib", "data_manifests", "tools"):
        (root / name).mkdir(parents=True)
    for name in ("pyproject.toml", "README.md", "tools/wheel_hook.py", "stt_lib/__init__.py"):
        shutil.copy(real_root / name, root / name)
    (root / "notebooks/experiment.py").write_text("ORIGIN = 'shipped'")
    monkeypatch.setattr(files, "_PACKAGE", root / "stt_lib")
    return root


def test_a_notebook_imports_the_modules_beside_it_and_a_plan_reruns_when_they_change(
    stt, checkout, tmp_path, monkeypatch
):
    for name in ("user", "cwd"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper.py").write_text(f"ORIGIN = '{name}'")
    write_notebook(
        tmp_path / "user/copy.ipynb", "import experiment, helper\nprint(helper.ORIGIN + '+' + experiment.ORIGIN)"
    )
    (tmp_path / "cwd/plan.toml").write_text("[mine.notebooks]\n'../user/copy.ipynb' = {}")
    monkeypatch.chdir(tmp_path / "cwd")

    def run_plan():
        status = stt("run", "all", "--plan", "plan.toml").out.splitlines()[1].split()[1]
        return status, (tmp_path / "cwd/runs/copy.ipynb").read_text()

    assert "user+shipped" in run_plan()[1] and run_plan()[0] == "up"
    (checkout / "notebooks/experiment.py").write_text("ORIGIN = 'upgraded'")
    assert "user+upgraded" in run_plan()[1]
    (tmp_path / "user/experiment.py").write_text("ORIGIN = 'edited'")
    assert "user+edited" in run_plan()[1]


def test_the_code_hash_covers_the_modules_that_make_scores(checkout, tmp_path, monkeypatch):
    hash_code = provenance.hash_scoring_code.__wrapped__
    monkeypatch.setenv("STT_NOTEBOOK_DIRECTORY", str(tmp_path))
    original = hash_code()
    (checkout / "notebooks/experiment_report.py").write_text("TITLE = 'a chart'")
    (tmp_path / "unrelated.py").write_text("")
    shutil.copy(checkout / "notebooks/experiment.py", tmp_path)
    assert hash_code() == original
    (tmp_path / "experiment.py").write_text("ORIGIN = 'edited'")
    edited = hash_code()
    (tmp_path / "experiment.py").unlink()
    (checkout / "notebooks/experiment.py").write_text("ORIGIN = 'upgraded'")
    assert len({original, edited, hash_code()}) == 3


def test_the_wheel_has_the_modules(checkout):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=checkout, check=True)
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        assert "stt_lib/notebooks/experiment.py" in wheel.namelist()
