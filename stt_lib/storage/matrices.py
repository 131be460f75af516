"""A gallery's embeddings as one float16 array. A large one is a memory-mapped file, kept for the next run.

The file, `{hash of the keys}{variant}-{row count}-{m}.npy`, ends in a CRC-32 of its values, name and header.
"""

import hashlib
import io
import math
import os
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from stt_lib.errors import SttError
from stt_lib.storage.permissions import restrict_permissions
from stt_lib.storage.store import MATRIX_DIRECTORY, Cache
from stt_lib.support.files import write_atomically
from stt_lib.support.staleness import StaleError, retry_if_stale

MIN_MAPPED_BYTES = 64_000_000  # bytes; a smaller matrix stays in memory
_MAX_FILE_COUNT = 6
_HEADER_SIZE, _TRAILER_SIZE = 128, 4

type RowReader = Callable[[int], Iterator[np.ndarray]]
"""Given the index of a row, yields that row and all later ones, in chunks of shape [n, m, d]."""


class MatrixStore:
    def __init__(self, cache: Cache) -> None:
        self._directory, self._writable = cache.path.with_name(MATRIX_DIRECTORY), cache.writable

    @retry_if_stale
    def get_matrix(self, keys: Sequence[bytes], m: int, read_rows: RowReader, variant: str = "") -> Tensor:
        """The matrix [N, m, d] for N `keys`, from a file with at least `m` views, or else from `read_rows`.

        A file that holds a prefix of `keys` is extended. A matrix stays in memory if it is small, if `keys` is empty
        or if the cache is read-only. `variant` distinguishes matrices that are derived from the same keys.
        """
        try:
            return self._load_or_build(keys, m, read_rows, variant)
        except (FileNotFoundError, SttError) as error:
            cause = error.__context__ if isinstance(error, SttError) else error
            if isinstance(cause, FileNotFoundError) and Path(cause.filename or "").parent == self._directory:
                raise StaleError(f"Another process keeps deleting {self._directory}. Run again.") from None
            raise

    def _load_or_build(self, keys: Sequence[bytes], m: int, read_rows: RowReader, variant: str) -> Tensor:
        prefix = _make_name_prefix(keys, variant)
        for path in self._directory.glob(f"{prefix}-*.npy"):
            with suppress(OSError, ValueError):  # it can be rebuilt
                if int(path.stem.rpartition("-")[2]) >= m:
                    _verify_checksum(path)
                    with suppress(OSError):  # it may be read-only
                        os.utime(path)
                    return read_matrix(path)[:, :m]
        path = self._directory / f"{prefix}-{m}.npy"
        if self._writable and self._extend_shorter_file(path, keys, m, read_rows, variant):
            return read_matrix(path)
        first_chunk = next(chunks := read_rows(0))
        shape, chunks = (len(keys), m, first_chunk.shape[2]), chain([first_chunk], chunks)
        if not keys or not self._writable or 2 * math.prod(shape) < MIN_MAPPED_BYTES:
            return torch.from_numpy(np.concatenate(list(chunks), dtype=np.float16))
        with suppress(OSError):  # another process may be evicting too
            self._directory.mkdir(exist_ok=True)
            restrict_permissions(self._directory.parent)
            for least_recent in sorted(self._directory.glob("[!.]*"), key=os.path.getmtime)[: 1 - _MAX_FILE_COUNT]:
                least_recent.unlink()
        write_matrix(path, shape, chunks)
        return read_matrix(path)

    def _extend_shorter_file(
        self, path: Path, keys: Sequence[bytes], m: int, read_rows: RowReader, variant: str
    ) -> bool:
        """Turn a file that holds a prefix of `keys` into `path`. Returns whether that succeeded."""
        for shorter in self._directory.glob(f"*-{m}.npy"):
            try:
                row_count = int(shorter.name.split("-")[1])
                if row_count >= len(keys) or shorter.name != f"{_make_name_prefix(keys[:row_count], variant)}-{m}.npy":
                    continue
                checksum = _verify_checksum(shorter)
            except OSError, ValueError:
                continue
            first_chunk = next(chunks := read_rows(row_count))  # any embedding happens here, before the file is renamed
            shape = (len(keys), *first_chunk.shape[1:])
            with suppress(SttError), write_atomically(path) as scratch:
                shorter.rename(scratch)  # only one process succeeds, and existing memory maps stay valid
                os.truncate(scratch, scratch.stat().st_size - _TRAILER_SIZE)
                _append_rows(scratch, path.name, shape, chain([first_chunk], chunks), checksum)
            return path.exists()
        return False


def compute_mean_rows(views: Tensor) -> Iterator[np.ndarray]:
    """The normalized mean of each row of `views` [N, m, d], in chunks of shape [n, 1, d]."""
    return (normalize(chunk.float().mean(1, keepdim=True), dim=-1).half().numpy() for chunk in views.split(256))


def write_matrix(path: Path, shape: tuple[int, ...], chunks: Iterable[np.ndarray]) -> None:
    with write_atomically(path) as scratch:
        scratch.touch()
        _append_rows(scratch, path.name, shape, chunks, checksum=0)


def read_matrix(path: Path) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors; nothing writes to these
        return torch.from_numpy(np.load(path, mmap_mode="r"))


def _append_rows(path: Path, name: str, shape: tuple[int, ...], chunks: Iterable[np.ndarray], checksum: int) -> None:
    """Rewrite the header, then append `chunks` and the trailer. `checksum` covers the values already in the file."""
    header = io.BytesIO()  # NumPy pads it, so its size stays the same as the shape grows
    np.lib.format.write_array_header_1_0(header, {"descr": "<f2", "fortran_order": False, "shape": shape})
    with path.open("r+b") as file:  # not a memory map, under which a full disk kills the process
        file.write(header.getvalue())
        file.seek(0, os.SEEK_END)
        for chunk in chunks:
            file.write(values := np.ascontiguousarray(chunk, "<f2").data)
            checksum = zlib.crc32(values, checksum)
        file.write(_make_trailer(name, header.getvalue(), checksum))


def _verify_checksum(path: Path) -> int:
    """Return the checksum of the values. Raises ValueError if the trailer does not match."""
    with path.open("rb") as file:
        header, checksum = file.read(_HEADER_SIZE), 0
        remaining = os.fstat(file.fileno()).st_size - _HEADER_SIZE - _TRAILER_SIZE
        while remaining > 0 and (block := file.read(min(remaining, 2**20))):
            checksum, remaining = zlib.crc32(block, checksum), remaining - len(block)
        if file.read() != _make_trailer(path.name, header, checksum):
            raise ValueError(f"{path} fails its checksum")
    return checksum


def _make_trailer(name: str, header: bytes, checksum: int) -> bytes:
    return zlib.crc32(name.encode() + header, checksum).to_bytes(_TRAILER_SIZE, "little")


def _make_name_prefix(keys: Sequence[bytes], variant: str) -> str:
    return f"{hashlib.sha256(b''.join(keys)).hexdigest()}{variant}-{len(keys)}"
