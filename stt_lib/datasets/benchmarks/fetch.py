"""Download a benchmark's open files. An interrupted download resumes, and only a verified file takes its final name."""

import hashlib
import http.client
import itertools
import logging
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock

from stt_lib.datasets.benchmarks.annotations import read_json
from stt_lib.datasets.benchmarks.manifests import Source
from stt_lib.errors import DataError
from stt_lib.support.files import make_folder
from stt_lib.support.progress import make_progress_bar

log = logging.getLogger(__name__)


def fetch_source(source: Source, root: Path) -> None:
    target, downloads = root / source.path, root / ".downloads"
    stem = hashlib.sha256(source.url.encode()).hexdigest()[:16]
    partial_path = downloads / f"{stem}.part"
    if source.unpack_to is None and target.is_file() and not describe_mismatch(source, target):
        return
    with FileLock(make_folder(downloads) / f"{stem}.lock"):
        _download_file(source, partial_path)
        if mismatch := describe_mismatch(source, partial_path):
            partial_path.unlink()
            raise DataError(f"The download of {source.url} {mismatch}, and was discarded. Run the command again.")
        if source.unpack_to is None:
            if target.exists():  # it may be the user's modified copy
                backup = _back_up_file(target)
                log.warning("%s differed from the official file, and is kept as %s.", target, backup.name)
            make_folder(target.parent)
            partial_path.replace(target)
        else:
            _unpack_archive(source, partial_path, root / source.unpack_to)
            partial_path.unlink()


def describe_mismatch(source: Source, path: Path) -> str:
    """Describe how the file differs from its manifest. Return an empty string if it matches."""
    if source.bytes is not None and path.stat().st_size != source.bytes:
        return f"has {path.stat().st_size:,} bytes where the official file has {source.bytes:,}"
    if source.path.endswith(".json") and not (source.sha256 or source.md5):
        try:
            read_json(path)
        except DataError:
            return "is not valid JSON"
    for algorithm, expected in (("sha256", source.sha256), ("md5", source.md5)):
        with path.open("rb") as file:
            if expected and hashlib.file_digest(file, algorithm).hexdigest() != expected:
                return f"does not have the official file's {algorithm} checksum"
    return ""


def _download_file(source: Source, partial_path: Path) -> None:
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    request = urllib.request.Request(source.url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            mode = "ab" if response.status == 206 else "wb"  # 206: the server resumes at the offset
            length = int(response.headers.get("Content-Length", 0))
            with partial_path.open(mode) as file, make_progress_bar(source.path, length, "B") as bar:
                bar.unit_scale, received = True, 0
                while chunk := response.read(2**16):
                    received += file.write(chunk)
                    bar.update(len(chunk))
            if received < length:
                raise OSError("the connection closed early")
    except (OSError, http.client.HTTPException) as error:
        if not (isinstance(error, urllib.error.HTTPError) and error.code == 416):  # 416: nothing is left to send
            raise DataError(f"Cannot download {source.url}: {error}. Run the command again to resume.") from None


def _unpack_archive(source: Source, partial_path: Path, directory: Path) -> None:
    """An existing file that differs is kept as NAME.old."""
    try:
        with zipfile.ZipFile(partial_path) as archive:
            if archive.testzip() or any(p.is_absolute() or ".." in p.parts for p in map(Path, archive.namelist())):
                raise zipfile.BadZipFile("a file in it is corrupt or lies outside its directory")
            for entry in archive.infolist():
                path = directory / entry.filename
                if not entry.is_dir() and path.exists() and zlib.crc32(path.read_bytes()) != entry.CRC:
                    _back_up_file(path)
                if not path.exists():
                    archive.extract(entry, directory)
    except (zipfile.BadZipFile, zlib.error) as error:
        partial_path.unlink()
        raise DataError(f"The archive {source.url} is damaged ({error}). Run the command again.") from None
    except OSError as error:
        raise DataError(f"Cannot unpack into {directory}: {error.strerror}. Free space and retry.") from None


def _back_up_file(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not name.exists()))
