"""The directories that ship with the package or receive a notebook's exports, and atomic writes."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from urllib.parse import quote

from stt_lib.errors import SttError
from stt_lib.support.scratch import delete_orphaned_scratch_files, make_scratch_path

# By these, `stt run` tells a notebook where to export, and the notebook tells it that there was no data to measure.
EXPORT_VARIABLE = "STT_EXPORT"
RESULTS_VARIABLE = "STT_RESULTS"
NOTEBOOK_VARIABLE = "STT_NOTEBOOK"
UNMEASURED = '<div class="stt-unmeasured">'
_PACKAGE = Path(__file__).parents[1]


def export_folder() -> Path:
    """The directory for a notebook's tables and runs. `stt run` sets it to the result's own directory."""
    return Path(os.environ.get(EXPORT_VARIABLE) or "runs/exports")


def results_folder() -> Path:
    """The directory of the other notebooks' results. `stt run` sets it to --out."""
    return Path(os.environ.get(RESULTS_VARIABLE) or "runs")


def make_export_link(file_name: str, notebook: str = "") -> str:
    """The URL, relative to the running notebook, of a file that it or another `notebook` exported."""
    if running_notebook := os.environ.get(NOTEBOOK_VARIABLE):  # its exports are moved beside it when it ends
        directory = Path(notebook or running_notebook)
    else:
        directory = results_folder() / notebook if notebook else export_folder()
    return quote((directory / file_name).as_posix(), errors="surrogateescape")


def rewrite_notebook_links(markup: str) -> str:
    """HTML in which the links to notebooks lead to their rendered pages."""
    return re.sub(r'(href="[\w./-]+)\.ipynb(?=["#])', r"\1.html", markup)


def shipped(name: str) -> Path:
    """A directory such as `notebooks`, which is inside the package in a wheel, and beside it in a checkout."""
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


def import_companions(module: str) -> list[ModuleType]:
    """Import `module` from the package of each companion paper. Either package may have been deleted."""
    packages = [name for name in ("captions", "video") if (_PACKAGE / name / "__init__.py").exists()]
    return [import_module(f"stt_lib.{package}.{module}") for package in packages]


def make_folder(folder: str | Path) -> Path:
    """Create an output directory, so that a bad path fails before the work and not after it."""
    path = Path(os.path.expanduser(folder))
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        raise SttError(f"Cannot write to the directory {path}: {error.strerror}. Choose another.") from None
    return path


@contextmanager
def set_environment(variables: Mapping[str, object]) -> Iterator[None]:
    original = dict(os.environ)
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block succeeds."""
    delete_orphaned_scratch_files(make_folder(path.parent))
    temporary_path = make_scratch_path(path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise SttError(f"Cannot write {path}: {error.strerror or error}. Free some space or choose another.") from None
    finally:
        temporary_path.unlink(missing_ok=True)
