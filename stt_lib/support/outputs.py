"""Write into a user's output directory, replacing only files that the workbook wrote and nobody has edited since.

A hidden manifest in the directory maps the relative name of each written file to its hashes. If the manifest has been
lost, a caller can name the files in `earlier_outputs`. Those may have been edited, so they are backed up first.
"""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import Timeout

from stt_lib.errors import SttError
from stt_lib.support.files import make_folder, write_atomically
from stt_lib.support.locks import make_lock

log = logging.getLogger(__name__)

MANIFEST = ".stt-files.json"
LOCK = ".stt-lock"
_LOCK_TIMEOUT = 120  # seconds

type Manifest = dict[str, list[str]]


def check_writable(
    directory: Path, names: Iterable[str], earlier_outputs: Collection[str] = (), manifest_name: str = MANIFEST
) -> None:
    """Raise SttError if writing one of the files `names` would overwrite a user's file or edit."""
    with _lock_directory(directory, create=False):
        _check_replaceable(directory, names, earlier_outputs, read_manifest(directory, manifest_name))


def write_files(
    directory: Path,
    files: Mapping[str, str | bytes],
    stale: Iterable[str] = (),
    earlier_outputs: Collection[str] = (),
    manifest_name: str = MANIFEST,
) -> None:
    """Write all `files` in full before any replaces an earlier one. Then delete the unedited outputs in `stale`."""
    contents = {name: content.encode() if isinstance(content, str) else content for name, content in files.items()}
    new_hashes = {name: [_hash_content(name, content)] for name, content in contents.items()}
    with _lock_directory(make_folder(directory), create=True):
        manifest = read_manifest(directory, manifest_name)
        changed = [name for name in files if not _matches_hash(directory / name, new_hashes[name])]
        _check_replaceable(directory, changed, earlier_outputs, manifest)
        obsolete = [
            name for name in stale if name not in files and _is_output(directory, name, earlier_outputs, manifest)
        ]
        unlisted = [name for name in (*changed, *obsolete) if name not in manifest and (directory / name).exists()]
        _back_up_files(directory, unlisted)
        # The manifest is replaced first, with the old and the new hashes, so that it stays valid if this is killed.
        interim = manifest | {name: [*hashes, *manifest.get(name, ())] for name, hashes in new_hashes.items()}
        with ExitStack() as stack:
            for name, content in (contents | {manifest_name: _dump_manifest(interim)}).items():
                stack.enter_context(write_atomically(directory / name)).write_bytes(content)
        for name in obsolete:
            (directory / name).unlink(missing_ok=True)
        final = {name: hashes for name, hashes in (manifest | new_hashes).items() if (directory / name).exists()}
        with write_atomically(directory / manifest_name) as scratch:
            scratch.write_bytes(_dump_manifest(final))


def read_manifest(directory: Path, manifest_name: str = MANIFEST) -> Manifest:
    """Empty if the manifest is missing or malformed."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        files = dict(json.loads((directory / manifest_name).read_bytes())["files"])
        return {name: list(hashes) for name, hashes in files.items()}
    return {}


def is_replaceable(directory: Path, name: str, manifest_name: str = MANIFEST) -> bool:
    if not os.path.lexists(directory / name):
        return True
    return _is_output(directory, name, (), read_manifest(directory, manifest_name))


@contextmanager
def _lock_directory(directory: Path, create: bool) -> Iterator[None]:
    """Exclude other writers. Without `create`, a directory that has no lock file yet is not locked."""
    with ExitStack() as stack:
        try:
            if create or (directory / LOCK).exists():
                stack.enter_context(make_lock(directory / LOCK, timeout=_LOCK_TIMEOUT))
        except Timeout:
            raise SttError(f"Another process is writing to {directory}. Wait for it, or choose another.") from None
        except OSError as error:
            raise SttError(f"Cannot write to the directory {directory}: {error.strerror}. Choose another.") from None
        yield


def _check_replaceable(
    directory: Path, names: Iterable[str], earlier_outputs: Collection[str], manifest: Manifest
) -> None:
    for name in names:
        if os.path.lexists(path := directory / name) and not _is_output(directory, name, earlier_outputs, manifest):
            cause = "has been changed since the workbook wrote it" if name in manifest else "is not the workbook's own"
            raise SttError(f"{path} {cause}, and would be overwritten. Move it, or choose another directory.")


def _is_output(directory: Path, name: str, earlier_outputs: Collection[str], manifest: Manifest) -> bool:
    """Whether the file matches its hash in `manifest` or, if it is not listed there, is in `earlier_outputs`."""
    if Path(name).is_absolute() or ".." in Path(name).parts:  # the manifest may come from another person's directory
        return False
    if name in manifest:
        return _matches_hash(directory / name, manifest[name])
    return name in earlier_outputs and (directory / name).is_file()


def _matches_hash(path: Path, hashes: Collection[str]) -> bool:
    """Whether the file has one of `hashes`, also after converting its line endings, as git may have done."""
    with suppress(OSError):
        if path.is_file():
            content = path.read_bytes()
            lf_content = content.replace(b"\r\n", b"\n")
            variants = content, lf_content, lf_content.replace(b"\n", b"\r\n")
            return any(_hash_content(path.name, variant) in hashes for variant in variants)
    return False


def _hash_content(name: str, content: bytes) -> str:
    """For a notebook, only the cells' sources are hashed, so that opening and saving it is not an edit."""
    if name.endswith(".ipynb"):
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            content = json.dumps(["".join(cell["source"]) for cell in json.loads(content)["cells"]]).encode()
    return hashlib.sha256(content).hexdigest()


def _back_up_files(directory: Path, names: Collection[str]) -> None:
    """Copy the files to the first of `earlier/`, `earlier-2/`, ... that has none of their names."""
    if not names:
        return
    candidates = (directory / ("earlier" if number == 1 else f"earlier-{number}") for number in count(1))
    backup = next(path for path in candidates if not any(os.path.lexists(path / name) for name in names))
    for name in names:
        with write_atomically(backup / name) as scratch:
            shutil.copy2(directory / name, scratch)
    log.warning("The earlier result may have been edited, so a copy of it is in %s.", backup)


def _dump_manifest(manifest: Manifest) -> bytes:
    return json.dumps({"version": 1, "files": manifest}, indent=1, sort_keys=True).encode()
