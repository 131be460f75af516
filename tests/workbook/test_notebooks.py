import json
import os
import re
import subprocess
import sys
import zipfile

import nbformat
import papermill
import pytest

from stt_lib.cli.workbook import notebooks
from stt_lib.cli.workbook.notebooks import find_notebook, read_default_parameters, run_notebook, validate_parameters
from stt_lib.cli.workbook.plans import read_plan
from stt_lib.errors import SttError
from stt_lib.support.files import shipped

NOTEBOOKS = sorted(shipped("notebooks").glob("*.ipynb"))


def read_outputs(path):
    return json.dumps([cell.get("outputs") for cell in nbformat.read(path, 4).cells])


def write_notebook(path, code, parameters="n = 1\nword = 'a'"):
    cells = [
        nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(code),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_without_outputs_with_literal_parameters_and_checks(path):
    code = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert read_default_parameters(path) and not any(cell.outputs for cell in code)
    assert any("assert " in cell.source for cell in code)


def test_the_full_plan_has_every_notebook_and_the_quick_one_only_the_sample():
    assert sorted(path for path, _ in read_plan("full", {})) == NOTEBOOKS
    assert all(
        validate_parameters(path, parameters).keys() == parameters.keys() for path, parameters in read_plan("full", {})
    )
    assert all(
        (read_default_parameters(path) | parameters).get("benchmark", "sample").startswith("sample")
        for path, parameters in read_plan("quick", {})
    )


def test_a_name_finds_its_notebook_under_any_number_and_as_a_section(tmp_path):
    names = ["25_compose", "ct_and_ot", "sensitivity"]
    assert [find_notebook(name).stem for name in names] == ["15_compose", "08_ablation", "10_sweeps"]
    (tmp_path / "p.toml").write_text("[p.notebooks]\ncaptions_and_views = {views = [1]}\nsensitivity = {taus = [1]}")
    assert read_plan(str(tmp_path / "p.toml"), {}) == [(find_notebook("sweeps"), {"views": [1], "taus": [1]})]


def test_a_failed_run_never_replaces_a_good_one(stt, tmp_path):
    code = """
import sys
from stt_lib.errors import SttError
from stt_lib.support.files import export_folder
from stt_lib.support.files import make_folder
(make_folder(export_folder()) / "table.csv").write_text(word)
print("a progress bar", file=sys.stderr)
display({"application/vnd.jupyter.widget-view+json": {"model_id": "0"}, "text/plain": "progress again"}, raw=True)
print(repr(word), 6 // n)
"""
    notebook, out = write_notebook(tmp_path / "toy.ipynb", code), tmp_path / "out {n}"
    assert stt("run", notebook, "-p", "n", "2", "-p", "word", "no", "--out", out).code == 0
    assert "'no' 3" in read_outputs(out / "toy.ipynb") and "progress" not in read_outputs(out / "toy.ipynb")
    good = {path: path.read_bytes() for path in out.rglob("[!.]*.*")}
    failed = stt("run", notebook, "-p", "n", "0", "--out", out)
    assert failed.code == 1 and "ZeroDivisionError" in failed.err and "Traceback" not in failed.err
    assert len(good) == 3 and all(path.read_bytes() == content for path, content in good.items())


def test_every_error_of_the_library_is_shown_without_its_cell_and_type():
    def list_error_names(error_class):
        return {error_class.__name__}.union(*map(list_error_names, error_class.__subclasses__()))

    assert list_error_names(SttError) <= notebooks._LIBRARY_ERRORS


def test_a_plan_continues_after_a_failure_and_skips_what_is_up_to_date(stt, tmp_path):
    bad, good = (
        write_notebook(tmp_path / "bad.ipynb", "assert n == 2"),
        write_notebook(tmp_path / "good.ipynb", "print(n)"),
    )
    (tmp_path / "input.txt").write_text("1")
    (tmp_path / "p.toml").write_text(
        f"[mine.notebooks]\n'{bad}' = {{}}\n'{good}' = {{ word = '{tmp_path}/input.txt' }}"
    )

    def run_plan(*arguments):
        result = stt("run", "all", "--plan", tmp_path / "p.toml", "--out", tmp_path / "out", *arguments)
        return result.code, [line.split()[1] for line in result.out.splitlines()[1:]]

    assert run_plan() == (1, ["failed", "done"])
    assert run_plan("-p", "n", "2") == (0, ["done", "done"])
    assert run_plan("-p", "n", "2") == (0, ["up", "up"])
    (tmp_path / "input.txt").write_text("22")
    assert run_plan("-p", "n", "2") == (0, ["up", "done"])


@pytest.mark.parametrize(
    ("notebook", "benchmark", "lengths"),
    [
        ("genecis", "genecis", {}),
        ("circo", "circo/test", {"submission.json": 50}),
        ("cirr", "cirr/val", {"submission_recall.json": 50, "submission_recall_subset.json": 3}),
        ("fashioniq", "fashioniq", {}),
    ],
)
def test_each_benchmark_notebook_on_a_miniature(tiny_settings, root, tmp_path, notebook, benchmark, lengths):
    parameters = {"benchmark": benchmark, "data_root": str(root), "settings": tiny_settings, "methods": "stt,text"}
    result = run_notebook(find_notebook(notebook), parameters, tmp_path / "out")
    assert "reduced" in read_outputs(result) and "Published, not measured" in read_outputs(result)
    assert ("Measured on" in read_outputs(result)) == ("test" not in benchmark)
    written = {path.name: json.loads(path.read_text()) for path in result.with_suffix("").glob("stt-seed0/submission*")}
    lists = {name: [ids for ids in content.values() if isinstance(ids, list)] for name, content in written.items()}
    assert {name: list(map(len, ids)) for name, ids in lists.items()} == {name: [n] * 4 for name, n in lengths.items()}


def test_the_video_notebook_on_a_miniature(tiny_settings, root, tmp_path):
    parameters = {
        "benchmark": "egocvr/local",
        "data_root": str(root),
        "settings": tiny_settings | {"pool": 2},
        "methods": "more,text",
    }
    outputs = read_outputs(run_notebook(find_notebook("video_benchmarks"), parameters, tmp_path / "out"))
    assert re.search("Measured on (<a [^>]*>)?egocvr/local", outputs)
    assert "Rpool@2" in outputs and "Published, not measured" in outputs


def test_a_rerun_leaves_no_stale_files_and_missing_data_replaces_nothing(tiny_settings, root, tmp_path):
    notebook, out = find_notebook("circo"), tmp_path / "out"
    parameters = {"data_root": str(root), "settings": tiny_settings, "methods": "text"}
    assert "mAP@10/negation" in read_outputs(run_notebook(notebook, parameters, out))
    assert list(out.rglob("submission.json"))
    result = run_notebook(notebook, parameters | {"limit": 2}, out)
    assert list(out.rglob("run.json")) and not list(out.rglob("submission.json"))
    with pytest.raises(SttError, match="was kept"):
        run_notebook(notebook, {}, out)
    assert "subset of 2" in read_outputs(result)


def test_plain_papermill_takes_a_query_table_for_a_benchmark(tiny_settings, image_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("STT_EXPORT", str(tmp_path / "exports"))
    (tmp_path / "mine.csv").write_text("reference,text,targets\n0.png,red,1.png\n2.png,<b>,3.png|4.png\n")
    parameters = {
        "benchmark": str(tmp_path / "mine.csv"),
        "gallery": str(image_directory),
        "seeds": "[0,1]",
        "settings": str(tiny_settings),
    }
    notebook = find_notebook("errors")
    papermill.execute_notebook(notebook, tmp_path / "out.ipynb", parameters, progress_bar=False, cwd=tmp_path)
    assert "mine.csv, seeds 0, 1" in read_outputs(tmp_path / "out.ipynb")


@pytest.mark.real_models
def test_a_wheel_runs_the_quickstart_outside_the_checkout(tmp_path):
    checkout = shipped("notebooks").parent
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=checkout, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/stt_lib/data_manifests/published/stt-table-01.csv").exists()
    command = [sys.executable, "-m", "stt_lib", "run", "quickstart", "-p", "limit", "2"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert "an installed package" in (tmp_path / "runs" / "01_quickstart.html").read_text()
