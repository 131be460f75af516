"""Which files `stt run` may overwrite, and how it exits. Most of these tests start no kernel."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbconvert import HTMLExporter

from stt_lib.cli.workbook import notebooks
from stt_lib.support.files import UNMEASURED, export_folder
from tests.workbook.test_notebooks import write_notebook


@pytest.fixture
def run_notebook(stt, tmp_path, monkeypatch):
    """Runs a notebook that exports `word`.csv, fails if n is 0, and has no data if n is 2."""

    def fake_execute(name, source, executed, values):
        notebook, values = nbformat.read(source, 4), {"n": 1, "word": "a"} | values
        if values["n"] == 2:
            output_data = {"text/html": f"{UNMEASURED}<p><b>Nothing was measured</b>: no &lt;data&gt;.</p></div>"}
            notebook.cells[1].outputs = [nbformat.v4.new_output("display_data", output_data)]
        nbformat.write(notebook, executed)
        if not values["n"]:
            raise notebooks.SttError("It failed.")
        export_folder().mkdir()
        (export_folder() / f"{values['word']}.csv").write_text(str(values["n"]))

    monkeypatch.setattr(notebooks, "_execute", fake_execute)
    monkeypatch.setattr(HTMLExporter, "from_notebook_node", lambda *_: ("page", {}))
    notebook = write_notebook(tmp_path / "toy.ipynb", "pass")
    return lambda *extra_arguments, target=notebook: stt("run", target, "--out", tmp_path / "out", *extra_arguments)


def edit_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".ipynb" and path.exists():
        notebook = nbformat.read(path, 4)
        notebook.cells.append(nbformat.v4.new_markdown_cell("my notes"))
        nbformat.write(notebook, path)
    else:
        path.write_text("my notes")


@pytest.mark.parametrize("name", ["toy.ipynb", "toy.html", "toy/a.csv"])
@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_an_edited_or_foreign_file_is_never_overwritten(run_notebook, tmp_path, name, has_earlier_run):
    assert not has_earlier_run or run_notebook().code == 0
    edit_file(path := tmp_path / "out" / name)
    assert (result := run_notebook()).code == 1 and name in result.err and "my notes" in path.read_text()
    path.unlink()
    assert run_notebook().code == 0 and not list(tmp_path.rglob("*.failed.ipynb"))


def test_edited_files_are_not_deleted_and_saving_is_not_an_edit(run_notebook, tmp_path):
    output_directory = tmp_path / "out"
    assert (run_notebook().code, run_notebook("-p", "n", 0).code) == (0, 1)
    edit_file(output_directory / "toy/a.csv"), edit_file(output_directory / "toy.failed.ipynb")
    (output_directory / "toy.ipynb").write_text(json.dumps(json.loads((output_directory / "toy.ipynb").read_text())))
    assert "toy.2.failed.ipynb" in run_notebook("-p", "n", 0).err and run_notebook("-p", "word", "b").code == 0
    assert {path.name for path in output_directory.rglob("[!.]*.*")} == {
        "toy.ipynb",
        "toy.html",
        "a.csv",
        "b.csv",
        "toy.failed.ipynb",
    }


@pytest.mark.parametrize("edited", [False, True])
def test_a_result_without_its_manifest_is_backed_up_before_it_is_replaced(run_notebook, tmp_path, edited):
    output_directory = tmp_path / "out"
    run_notebook(), (output_directory / ".toy.files.json").unlink()
    if edited:
        edit_file(output_directory / "toy.ipynb")
    assert run_notebook("-p", "word", "b").code == 0 and os.listdir(output_directory / "toy") == ["b.csv"]
    assert (output_directory / "earlier/toy/a.csv").read_text() == "1"
    assert ["my notes" in path.read_text() for path in output_directory.glob("earlier/*.ipynb")] == (
        [True] if edited else []
    )


def test_a_failed_page_keeps_the_executed_notebook(run_notebook, tmp_path, monkeypatch):
    run_notebook()
    monkeypatch.setattr(HTMLExporter, "from_notebook_node", lambda *_: 1 / 0)
    assert (result := run_notebook("-p", "n", 3)).code == 1 and "HTML page could not be made" in result.err
    output_directory = tmp_path / "out"
    assert (
        (output_directory / "toy.ipynb").exists()
        and (output_directory / "toy/a.csv").read_text() == "3"
        and not (output_directory / "toy.html").exists()
    )


def test_missing_data_is_reported_and_fails_with_require_data(run_notebook, tmp_path):
    assert (result := run_notebook("-p", "n", 2)).code == 0 and "Nothing was measured: no <data>." in result.err
    (tmp_path / "p.toml").write_text(f"[mine.notebooks]\n'{tmp_path}/toy.ipynb' = {{ n = 2 }}")
    plan = ["--plan", tmp_path / "p.toml"]
    assert (result := run_notebook(*plan, target="all")).code == 0 and "nothing was measured" in result.out
    assert (
        run_notebook(*plan, "--require-data", target="all").code
        == run_notebook("-p", "n", 2, "--require-data").code
        == 1
    )
    assert run_notebook("--require-data").code == 0


def test_editing_a_methods_file_makes_a_notebook_stale(run_notebook, tmp_path):
    (tmp_path / "p.toml").write_text(f"[mine.notebooks]\n'{tmp_path}/toy.ipynb' = {{ word = 'stt, mine.py:product' }}")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        statuses = [
            Path("mine.py").write_text(code) and run_notebook("--plan", "p.toml", target="all").out
            for code in ("1", "22")
        ]
        assert (
            all("done" in status for status in statuses)
            and "up to date" in run_notebook("--plan", "p.toml", target="all").out
        )


@pytest.mark.parametrize(
    "nested_value", ["word = " + "[" * 3000 + "]" * 3000, "word" + ".a" * 600 + " = 1"], ids=["lists", "keys"]
)
def test_a_deeply_nested_plan_is_refused(run_notebook, tmp_path, nested_value):
    (tmp_path / "p.toml").write_text(f"[mine.notebooks.'{tmp_path}/toy.ipynb']\n{nested_value}")
    assert (
        result := run_notebook("--plan", tmp_path / "p.toml", target="all")
    ).code == 1 and "nested too deeply" in result.err


@pytest.mark.portable
def test_names_and_texts_that_are_not_utf8(stt, tmp_path):
    latin_1_name = os.fsdecode(b"caf\xe9")
    notebook, output_directory = write_notebook(tmp_path / f"{latin_1_name}.ipynb", "print(n)"), tmp_path / latin_1_name
    assert "not valid UTF-8" in stt("run", notebook, "-p", "word", latin_1_name, "--out", output_directory).err
    assert notebooks.run_notebook(notebook, {}, output_directory).with_suffix(".html").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_or_killed_run_leaves_nothing_behind(tmp_path, signal_number):
    notebook = write_notebook(
        tmp_path / "toy.ipynb", "import sys, time\nprint('begun', file=sys.stderr, flush=True)\ntime.sleep(99)"
    )
    command = [sys.executable, "-m", "stt_lib", "run", notebook, "--out", tmp_path / "out"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        next(line for line in process.stderr if "begun" in line)
        process.send_signal(signal_number)
        stderr = process.stderr.read()  # ends when the kernel has gone too
    assert not list((tmp_path / "out").iterdir())
    assert signal_number == signal.SIGKILL or (process.returncode == 130 and "Traceback" not in stderr), stderr


def test_line_endings_changed_by_git_are_not_an_edit(run_notebook, tmp_path, monkeypatch):
    monkeypatch.setattr(HTMLExporter, "from_notebook_node", lambda *_: ("two\nlines", {}))
    run_notebook()
    (tmp_path / "out/toy.html").write_bytes(b"two\r\nlines")
    assert run_notebook().code == 0


def test_warnings_appear_in_their_cell_and_the_page_needs_no_network(stt, tmp_path):
    code = """
import logging, sys, warnings
for _ in range(3):
    logging.getLogger("stt_lib.evaluation").warning("2 <texts> of /home/ada/my photos/q.csv were cut.")
warnings.warn("My own doubt.")
print("a progress bar", file=sys.stderr)
"""
    notebook = nbformat.read(path := write_notebook(tmp_path / "toy.ipynb", code), 4)
    notebook.cells.append(nbformat.v4.new_markdown_cell(r"Both $\alpha < 1$ and $\nosuch$, and $$\frac{1}{K}$$"))
    nbformat.write(notebook, path)
    result = stt("run", path, "--out", tmp_path / "out")
    warnings = [output.data["text/plain"] for output in nbformat.read(tmp_path / "out/toy.ipynb", 4).cells[1].outputs]
    assert warnings == ["Warning: 2 <texts> of q.csv were cut.", "Warning: My own doubt."] and "were cut" in result.err
    page = (tmp_path / "out/toy.html").read_text()
    assert "2 &lt;texts&gt; of q.csv" in page and "<mfrac>" in page and r"<code>\nosuch</code>" in page
    assert "<script" not in page and not re.search(r"""(src=|<link[^>]*href=|url\(|@import )["']?(https?:)?//""", page)
