"""`stt run all`: run the notebooks of a plan in order, skipping those that are up to date."""

import hashlib
import logging
import os
import re
import time
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from stt_lib.cli.workbook import notebooks
from stt_lib.errors import SttError, summarize_error
from stt_lib.evaluation.provenance import hash_source_code
from stt_lib.media.directories import IMAGE_SUFFIXES, walk_files
from stt_lib.settings import data_folder
from stt_lib.storage.store import make_key
from stt_lib.support.files import shipped
from stt_lib.types import CLIP_SUFFIXES

log = logging.getLogger(__name__)

_MAX_NESTING = 20  # levels in a parameter's value
_INPUT_SUFFIXES = IMAGE_SUFFIXES | CLIP_SUFFIXES | {".json", ".jsonl", ".parquet", ".safetensors"}


def run_plan(
    plan: str, overrides: Mapping[str, Any], directory: str | Path, force: bool, require_data: bool
) -> pd.DataFrame:
    """Return a row for each notebook, with its status and seconds. A failure does not stop the later notebooks."""
    rows = []
    for path, parameters in read_plan(plan, overrides):
        start, status, note = time.perf_counter(), "up to date", ""
        stamp, result_path = _compute_stamp(path, parameters), Path(directory).expanduser() / path.name
        if force or stamp != notebooks.read_result_metadata(result_path).get("stamp"):
            log.info("Running %s", path.stem)
            try:
                notebooks.run_notebook(path, parameters, directory, stamp)
                status = "done"
            except SttError as error:
                log.error("%s", error)
                status, note = "failed", summarize_error(error)[:100]
        if status != "failed" and notebooks.read_result_metadata(result_path).get("measured") is False:
            status, note = "failed" if require_data else status, "nothing was measured: the data is missing"
        rows.append((path.stem, status, round(time.perf_counter() - start), note))
    return pd.DataFrame(rows, columns=["notebook", "status", "seconds", "note"])


def read_plan(plan: str, overrides: Mapping[str, Any]) -> list[tuple[Path, dict[str, Any]]]:
    """Return each notebook with its parameters. Shared ones and `overrides` go to every notebook that has them."""
    stem, _, name = f"{plan}:".partition(".toml:") if plan.endswith(".toml") else plan.rpartition(".toml:")
    file = Path(f"{stem}.toml") if stem else shipped("notebooks") / "plans.toml"
    try:
        plans = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        name = name or next(iter(plans), "")
        if name not in plans:
            raise SttError(f"Unknown plan {name!r}. {file.name} has: {', '.join(plans)}.")
        shared = dict(plans[name].get("shared", {}))
        steps: dict[Path, dict[str, Any]] = {}
        for key, values in plans[name]["notebooks"].items():  # two sections of one notebook make one run
            steps.setdefault(notebooks.find_notebook(key), {}).update(values)
        _list_possible_paths([shared, *steps.values()])  # checks the nesting
    except RecursionError:
        raise SttError(f"The plan in {file} is nested too deeply. See docs/workbook.md for the format.") from None
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise SttError(f"Cannot read the plan in {file} ({error!r}). See docs/workbook.md for the format.") from None
    defaults = {path: notebooks.read_default_parameters(path) for path in steps}
    for parameter in [*shared, *overrides]:
        if not any(parameter in names for names in defaults.values()):
            raise SttError(f"No notebook of the plan {name!r} has a parameter {parameter!r}. Check its spelling.")

    def merge_parameters(path: Path, values: dict[str, Any]) -> dict[str, Any]:
        merged = shared | values | dict(overrides)
        return {key: value for key, value in merged.items() if key in defaults[path] or key in values}

    return [(path, notebooks.validate_parameters(path, merge_parameters(path, steps[path]))) for path in steps]


def _compute_stamp(path: Path, parameters: Mapping[str, Any]) -> str:
    """Hash the notebook, the modules beside it, its parameters, the library, and the files that it may read."""
    sources = [path, *path.parent.glob("*.py"), *shipped("notebooks").glob("*.py")]
    sources += [module for init in path.parent.glob("*/__init__.py") for module in init.parent.rglob("*.py")]
    sources += shipped("data_manifests").rglob("*")
    source_hash = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(sources) if file.is_file())).hexdigest()
    values = notebooks.read_default_parameters(path) | dict(parameters)
    names = [os.path.expanduser(name) for value in values.values() for name in _list_possible_paths(value)]
    inputs = [Path(name) for name in names if os.path.exists(name)]
    benchmark = os.path.expanduser(values.get("benchmark", "sample"))
    if os.path.isfile(benchmark) and not values.get("gallery"):
        inputs.append(Path(benchmark).parent)
    root = data_folder(values.get("data_root"))
    if root.is_dir() and any(name.endswith("benchmark") and _uses_data_root(value) for name, value in values.items()):
        inputs += [root, *(root / name for name in walk_files(root) if name.endswith(".csv"))]
    return make_key(source_hash, hash_source_code(), repr(sorted(values.items())), list(map(_stat_files, inputs))).hex()


def _uses_data_root(benchmark: Any) -> bool:
    name = str(benchmark)  # a directory of that name may be a coincidence, so only a file rules the data root out
    return name.partition("/")[0] not in ("sample", "None") and not os.path.isfile(name)


def _list_possible_paths(value: Any, depth: int = 0) -> list[str]:
    """List the strings in a parameter that could be paths, such as the file in `stt,mine.py:product`."""
    if depth > _MAX_NESTING:
        raise RecursionError
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return [name for child in children for name in _list_possible_paths(child, depth + 1)]
    if not isinstance(value, str):
        return []
    tokens = [value, *(token.strip("{}[],'\"") for token in value.split() if value.startswith(("{", "[")))]
    modules = [file.strip(" '\"") for file in re.findall(r"(?i)(?:^|[,\[])([^,\[]+\.py):", value)]
    prefixes = [token.rpartition(":")[0] for token in tokens]  # of DIRECTORY:SPLIT, or an encoder's FILE.py:NAME
    return [*tokens, *modules, *prefixes, *(token.split(":", 2)[-1] for token in tokens if "open_clip:" in token)]


def _stat_files(path: Path) -> list[tuple[str, int, int]]:
    """Return the name, size and modification time of a file, or of each input file in a directory."""
    files = [path]
    if path.is_dir():
        files = [path / name for name in walk_files(path) if Path(name).suffix.lower() in _INPUT_SUFFIXES]
    return sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists())
