"""Hashes and versions of the data and the code behind a result, as run.json and a record both store them."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from stt_lib.errors import SttError, summarize_error
from stt_lib.support.files import shipped
from stt_lib.types import Benchmark

NOTEBOOK_DIRECTORY_VARIABLE = "STT_NOTEBOOK_DIRECTORY"  # set by `stt run`
_PACKAGES = "stt-workbook torch transformers open_clip_torch sentence-transformers av pillow numpy".split()
_NON_SCORING_SETTINGS = ("seed", "batch_size", "device", "ray", "concurrency", "retries")  # seeds are replicates
_NON_SCORING_DIRECTORIES = ("cli", "explorer", "report", "notebooks", "data_manifests")  # the last two: in a wheel


def describe_provenance(benchmark: Benchmark) -> dict[str, Any]:
    return {"data": describe_data(benchmark), "code": hash_scoring_code()}


def select_scoring_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that distinguish one system from another."""
    return {name: value for name, value in settings.items() if name not in _NON_SCORING_SETTINGS}


def describe_data_mismatch(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """Say what differs between two `data` entries of run.json. A hash that either lacks is not compared."""
    for key, subject in (("sha256", "queries, targets or gallery"), ("pictures", "images, under the same names")):
        if first.get(key) and second.get(key) and first[key] != second[key]:
            return subject
    return ""


@contextmanager
def read_metadata(path: Path, max_version: int, subject: str, remedy: str) -> Iterator[dict[str, Any]]:
    """Yield the JSON at `path`. An error in reading it, or in the block that uses it, becomes one `SttError`."""
    try:
        content = json.loads(path.read_bytes())
        if content["version"] > max_version:
            raise SttError(f"It has version {content['version']} of the format. Upgrade the workbook to read it.")
        yield content
        return
    except OSError as error:
        cause = f"{Path(error.filename or '').name}: {error.strerror}. Give a directory that the workbook wrote."
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"It is damaged ({summarize_error(error)}). Restore its files, or {remedy}."
    except SttError as error:
        cause = str(error)
    raise SttError(f"Cannot read {subject}. {cause}")


@cache
def get_package_versions() -> dict[str, str]:
    installed = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **installed, "commit": _get_commit()}


@cache
def hash_scoring_code() -> str:
    """Hash all the code that can change a score: the library without its front ends, and the notebooks' modules.

    A module named `*_report.py` only presents results. A user's copy beside the running notebook replaces its original.
    """
    package = Path(__file__).parents[1]
    hashes = [hash_source_code(*(path.name for path in package.iterdir() if path.name not in _NON_SCORING_DIRECTORIES))]
    for module in sorted(shipped("notebooks").glob("*.py")):
        if not module.stem.endswith("_report"):
            user_copy = Path(os.environ.get(NOTEBOOK_DIRECTORY_VARIABLE, ""), module.name)
            hashes.append(hash_text_file(user_copy if user_copy.is_file() else module))
    return hash_json(hashes)


def hash_source_code(*parts: str) -> str:
    """Hash the named files and directories of the library, or by default all of it."""
    package, hashes = Path(__file__).parents[1], {}
    for path in (path for part in parts or [""] for path in [package / part, *(package / part).rglob("*")]):
        relative_path = path.relative_to(package)
        if path.is_file() and not any(name.startswith((".", "__pycache__")) for name in relative_path.parts):
            hashes[relative_path.as_posix()] = hash_text_file(path)
    return hash_json(hashes)


def hash_text_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()  # git may convert line endings


def hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def describe_data(benchmark: Benchmark) -> dict[str, Any]:
    """Return the `data` entry of run.json. `sha256` covers the annotations and ids, and `pictures` the images."""
    hash_ids = cache(lambda ids: ids and hash_json(sorted(ids)))  # queries may share one long list of candidates
    annotations = {}
    for query in benchmark.queries:
        inputs = [query.reference and query.reference.id, query.text, query.narration]
        annotations[query.id] = [*inputs, query.targets, hash_ids(query.exclude), hash_ids(query.candidates)]
    items = (*benchmark.gallery, *(query.reference for query in benchmark.queries))
    contents = {item.id: benchmark.contents.get(item.id) for item in items if item}
    return {
        "source": benchmark.source or benchmark.name,
        "queries": len(benchmark.queries),
        "gallery": len(benchmark.gallery),
        "sha256": hash_json([annotations, sorted(item.id for item in benchmark.gallery)]),
        "pictures": hash_json(contents) if benchmark.contents else None,
    }


def _get_commit() -> str:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        with suppress(metadata.PackageNotFoundError, KeyError):  # PEP 610: pip stores the commit of an install from git
            origin = json.loads(metadata.distribution("stt-workbook").read_text("direct_url.json") or "{}")
            return origin["vcs_info"]["commit_id"]
        return "none (an installed package)"

    def run_git(*arguments: str) -> str:
        return subprocess.run(["git", "-C", root, *arguments], capture_output=True, text=True).stdout.strip()

    changes = run_git("status", "--porcelain", "--", "stt_lib", "notebooks", "data_manifests")
    return run_git("rev-parse", "--short", "HEAD") + (" with local changes" if changes else "")
