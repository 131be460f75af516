"""Draw the tables and charts of scores again, from the records alone."""

import json
import runpy
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stt_lib.errors import SttError, summarize_error
from stt_lib.evaluation.records import read_record
from stt_lib.report import scores
from stt_lib.report.drawings import FILE_NAME, FORMAT_VERSION
from stt_lib.support.files import EXPORT_VARIABLE, NOTEBOOK_VARIABLE, set_environment, shipped

_LIBRARY_DRAWINGS = ("table", "chart", "curves", "stacks")
_NOTEBOOK_DRAWINGS = {
    "claims_table": "verdict_report",
    "sizes_table": "verdict_report",
    "outcomes": "error_report",
    "costs": "cost_report",
}


def redraw_results(results: Path) -> dict[str, dict[str, bytes]]:
    """Return the redrawn files, by notebook and file name. `results` may also be one notebook's directory."""
    if not (paths := sorted([*results.glob(FILE_NAME), *results.glob(f"*/{FILE_NAME}")])):
        raise SttError(f"{results} holds no {FILE_NAME}. Give the --out of `stt run`, such as results.")
    with tempfile.TemporaryDirectory() as output_directory:
        for path in paths:
            try:
                _repeat_calls(path.resolve(), Path(output_directory))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise SttError(f"Cannot follow {path} ({summarize_error(error)}). Run its notebook again.") from None
        notebooks = Path(output_directory).iterdir()
        return {notebook.name: {file.name: file.read_bytes() for file in notebook.iterdir()} for notebook in notebooks}


def _repeat_calls(path: Path, output_directory: Path) -> None:
    log, notebook = json.loads(path.read_bytes(), object_hook=partial(_decode_argument, path.parent)), path.parent.name
    if log["version"] != FORMAT_VERSION:
        raise SttError(f"{path} is of version {log['version']}, which this release cannot read.")
    with set_environment({EXPORT_VARIABLE: output_directory / notebook, NOTEBOOK_VARIABLE: notebook}):
        for call, arguments in log["calls"].items():
            if Path(name := arguments.get("name", "")).name != name:
                raise ValueError(f"{name!r} is not a file's name")
            _find_function(call.partition(" ")[0])(**arguments)


def _find_function(name: str) -> Callable[..., Any]:
    """A log selects among these shipped functions only, so a downloaded one cannot run other code."""
    if name in _LIBRARY_DRAWINGS:
        return getattr(scores, name)
    return runpy.run_path(str(shipped("notebooks") / f"{_NOTEBOOK_DRAWINGS[name]}.py"))[name]


def _decode_argument(directory: Path, value: dict[str, Any]) -> Any:
    if value.keys() != {"record of", "called"}:
        return value
    notebook, name = value["record of"], Path(value["called"]).name
    return replace(read_record(directory.with_name(notebook) if notebook else directory, name), notebook=notebook)
