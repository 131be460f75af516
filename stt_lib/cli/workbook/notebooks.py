"""Run one notebook through papermill, with its parameters checked and its result replaced only on success."""

import ast
import html
import json
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from stt_lib.cli.workbook import kernel
from stt_lib.errors import SttError, summarize_error
from stt_lib.storage.store import replace_surrogates
from stt_lib.support import files
from stt_lib.support.outputs import LOCK, check_writable, is_replaceable, read_manifest, write_files
from stt_lib.support.parameters import parse_parameter

log = logging.getLogger(__name__)

_LIBRARY_ERRORS = {"SttError", "DataError", "NoDataError", "NoReferenceError", "UnreadableError", "StaleError"}
_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"  # such as the hub's download bars
_SECTIONS = {"ct_and_ot": "ablation", "captions_and_views": "sweeps", "sensitivity": "sweeps"}  # and their notebooks


def find_notebook(name: str) -> Path:
    """Find a notebook by its path, or a shipped one by its name or that of a section, whatever its number."""
    if name.endswith(".ipynb") and Path(name).is_file():
        return Path(name)
    paths = {path.stem.partition("_")[2]: path for path in sorted(files.shipped("notebooks").glob("*.ipynb"))}
    short_name = re.sub(r"^\d+_", "", Path(name).name.removesuffix(".ipynb").lower().replace("-", "_"))
    short_name = _SECTIONS.get(short_name, short_name)
    if short_name not in paths:
        raise SttError(f"Unknown notebook {name!r}. Give a path, or one of: all, {', '.join(paths)}.")
    return paths[short_name]


def read_default_parameters(path: Path) -> dict[str, Any]:
    """Return the literal assignments in the cell tagged `parameters`."""
    try:
        notebook = json.loads(path.read_bytes())  # nbformat takes a second to import
        if notebook["nbformat"] != 4:
            raise ValueError("nbformat is not 4")
        cells = [cell for cell in notebook["cells"] if "parameters" in cell["metadata"].get("tags", [])]
        defaults = {}
        for statement in (statement for cell in cells for statement in ast.parse("".join(cell["source"])).body):
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
                defaults[ast.unparse(target)] = ast.literal_eval(statement.value)
        return defaults
    except (ValueError, SyntaxError, KeyError, TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise SttError(f"Cannot read {path} ({summarize_error(error)}). It needs literal parameters.") from None


def validate_parameters(path: Path, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse unknown names, for which papermill only warns, and convert text to the type of its default."""
    defaults, values = read_default_parameters(path), dict(parameters)
    for name, value in parameters.items():
        if name not in defaults:
            raise SttError(f"{path.stem} has no parameter {name!r}. It has: {', '.join(defaults) or 'none'}.")
        if replace_surrogates(str(value)) != str(value):
            raise SttError(f"The parameter {name} is not valid UTF-8, as a notebook must be. Rename or retype it.")
        if isinstance(defaults[name], bool | int | float):
            limit_type = int | dict[str, int] | None if name in ("limit", "costly_limit") else int | None
            values[name] = parse_parameter(name, value, limit_type if name.endswith("limit") else type(defaults[name]))
    return values


def read_result_metadata(result_path: Path) -> dict[str, Any]:
    """Return the `stt` metadata of an executed notebook, or {} if there is none."""
    try:
        return dict(json.loads(result_path.read_bytes())["metadata"]["stt"])
    except OSError, ValueError, KeyError, TypeError, RecursionError:
        return {}


def check_result_paths(path: Path, directory: Path) -> tuple[list[str], str]:
    """Refuse a directory in which the notebook's result would overwrite a user's file.

    Return the files of an earlier result that has lost its output manifest, and the name of that manifest.
    """
    if (directory / path.name).resolve() == path.resolve():
        raise SttError(f"The result would overwrite {path}. Choose another --out.")
    names, manifest = [path.name, f"{path.stem}.html"], f".{path.stem}.files.json"
    metadata = {} if path.name in read_manifest(directory, manifest) else read_result_metadata(directory / path.name)
    unlisted_names = [*names, *(f"{path.stem}/{name}" for name in metadata.get("exports", []))] if metadata else []
    check_writable(directory, names, unlisted_names, manifest)
    return unlisted_names, manifest


def run_notebook(path: Path, parameters: Mapping[str, Any], output_directory: str | Path, stamp: str = "") -> Path:
    """Write NAME.ipynb, NAME.html and the exports in NAME/ to `output_directory`. Return the path of the first."""
    import nbformat

    values, directory = validate_parameters(path, parameters), files.make_folder(output_directory)
    (unlisted_names, manifest), result_path = check_result_paths(path, directory), directory / path.name
    with tempfile.TemporaryDirectory(prefix="stt-run-") as temporary_directory:
        source, executed, exports = (Path(temporary_directory, name) for name in ("in.ipynb", "out.ipynb", "exports"))
        shutil.copyfile(path, source)  # papermill stores a path as UTF-8, and formats its {braces}
        environment = {
            files.EXPORT_VARIABLE: exports,
            files.RESULTS_VARIABLE: directory.resolve(),
            files.NOTEBOOK_VARIABLE: path.stem,
            kernel.NOTEBOOK_DIRECTORY_VARIABLE: path.parent.resolve(),
            kernel.SHIPPED_DIRECTORY_VARIABLE: files.shipped("notebooks"),
        }
        try:
            with files.set_environment(environment):
                _execute(path.stem, source, executed, values)
            notebook = _strip_outputs(nbformat.read(executed, 4))
            no_data_message, (page, page_error) = _find_no_data_message(notebook), _try_render_page(notebook, path.stem)
            export_paths = (file for file in exports.rglob("*") if file.is_file() and file.name != LOCK)
            names = sorted(file.relative_to(exports).as_posix() for file in export_paths)
            stamp = "" if page_error else stamp  # so that a plan runs it again
            notebook.metadata["stt"] = {"version": 1, "stamp": stamp, "measured": not no_data_message, "exports": names}
            nbformat.write(notebook, executed)
            contents = {f"{path.stem}/{name}": (exports / name).read_bytes() for name in names}
            contents |= ({} if page_error else {f"{path.stem}.html": page}) | {path.name: executed.read_bytes()}
            if not (keeps_earlier_result := no_data_message and read_result_metadata(result_path).get("measured")):
                stale_names = [*read_manifest(directory, manifest), *unlisted_names]
                write_files(directory, contents, stale_names, unlisted_names, manifest)
        except SttError as error:
            if not executed.exists():
                raise
            candidates = (f"{path.stem}{f'.{number}' if number > 1 else ''}.failed.ipynb" for number in count(1))
            failed_name = next(name for name in candidates if is_replaceable(directory, name, manifest))
            write_files(directory, {failed_name: executed.read_bytes()}, (), (), manifest)
            raise SttError(f"{error} (What was run is in {directory / failed_name}.)") from None
    if keeps_earlier_result:
        raise SttError(f"The data is missing, so the measured {result_path} was kept. Set STT_DATA, or another --out.")
    if page_error:
        raise SttError(f"The executed notebook is in {result_path}, but its HTML page could not be made: {page_error}")
    if no_data_message:
        log.warning("%s: %s See `stt data fetch`.", path.stem, no_data_message)
    return result_path


def _find_no_data_message(notebook: Any) -> str:
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if markup := output.get("data", {}).get("text/html", "").partition(files.UNMEASURED)[2]:
            return html.unescape(re.sub("<.*?>", "", markup.partition("</p>")[0])) or "Nothing was measured."
    return ""


def _try_render_page(notebook: Any, name: str) -> tuple[bytes, str]:
    """Return the page, or else an error message, so that the executed notebook is saved either way."""
    from stt_lib.cli.workbook.page import render_page  # nbconvert is slow to import

    try:
        return render_page(notebook, name).encode(errors="replace"), ""
    except Exception as error:  # templates, highlighters and parsers share no base class
        return b"", summarize_error(error)


def _execute(name: str, source: Path, executed: Path, values: dict[str, Any]) -> None:
    import papermill
    from nbclient.exceptions import DeadKernelError

    logging.getLogger("papermill").setLevel(logging.ERROR)
    try:
        papermill.execute_notebook(
            source,
            executed,
            values,
            kernel_name="python3",
            progress_bar=sys.stderr.isatty(),
            log_output=True,
            stderr_file=sys.stderr,  # the library's progress bars and warnings reach the terminal
            extra_arguments=["--log-level=CRITICAL", f"--ext={kernel.__name__}"],  # an interrupt would log a traceback
        )
    except papermill.PapermillExecutionError as error:
        if error.ename in _LIBRARY_ERRORS:
            raise SttError(error.evalue) from None
        raise SttError(f"{name} failed in cell {error.exec_count}: {error.ename}: {error.evalue}") from None
    except DeadKernelError:
        raise SttError(f"The kernel of {name} died, perhaps for lack of memory. Run it again.") from None


def _strip_outputs(notebook: Any) -> Any:
    """Remove standard error, widgets, repeated warnings, and papermill's times and paths."""
    has_overrides = any("injected-parameters" in cell.metadata.get("tags", []) for cell in notebook.cells)
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        if has_overrides and "parameters" in cell.metadata.get("tags", []):  # the defaults are not what was run
            cell.metadata["jupyter"] = {"source_hidden": True}
        if cell.cell_type == "code":
            outputs, cell.outputs = cell.outputs, []
            for output in outputs:
                is_repeat = kernel.WARNING_KEY in output.get("metadata", {}) and output in cell.outputs
                if output.get("name") != "stderr" and _WIDGET_MIME_TYPE not in output.get("data", {}) and not is_repeat:
                    cell.outputs.append(output)
    notebook.metadata.pop("papermill", None)
    notebook.metadata.pop("widgets", None)
    return notebook
