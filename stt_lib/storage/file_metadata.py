"""What is known about each file: its digest, signature and parts, or why it is unreadable.

A file is decoded again only when its path, size or times change.
"""

import json
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import batched
from operator import itemgetter
from pathlib import Path

import numpy as np

from stt_lib.media import duplicates
from stt_lib.media.images import DECODING_VERSION, UnreadableError, find_parts, hash_pixels, inspect_file
from stt_lib.media.parts import Part, decode_parts, encode_part
from stt_lib.media.tone_mapping import REVISION
from stt_lib.storage.store import Cache, make_key
from stt_lib.support.progress import make_progress_bar
from stt_lib.support.staleness import StaleError, check_unchanged, get_file_stamp, hash_file, retry_if_stale
from stt_lib.types import Item

CHECK_VERSION = 4  # increase it when a file's check may give another result
PARTS_VERSION = 2  # increase it when a file may be split differently
_VERSION_3_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")  # version 4 did not change their digests
_REVISION_SUFFIXES = ("", "+revised", "+revised2", "+revised3")
_DIVISIBLE, _TRUNCATED = " divisible", " truncated"  # flags that follow the digest in a stored check
_CHECKS_LABEL, _SNAPSHOTS_LABEL = "file-checks", "directory-snapshots"
_FILES_PER_WRITE = 256
_WORKER_COUNT = min(8, os.cpu_count() or 1)
_unsaved_entries: dict[bytes, bytes] = {}  # what could not be written to a read-only cache


class FileMetadata:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._frozen_results: dict[Path, str | UnreadableError] = {}

    def freeze(self, items: Sequence[Item]) -> FileMetadata:
        """Check `items` now, and return a copy that answers for them from these results, with no further `stat`."""
        frozen = FileMetadata(self._cache)
        frozen._frozen_results = dict(zip((item.path for item in items), self._check_files(items), strict=True))
        return frozen

    def get_digests(self, items: Sequence[Item]) -> list[str]:
        """Identify each item's content, wherever its file is moved. A digest begins with the file's SHA-256."""
        return list(map(_make_digest, items, self._get_checks(items), strict=True))

    def find_unreadable(self, items: Sequence[Item]) -> dict[str, str]:
        """Return the reason, by id, for each item that is absent or does not decode."""
        results = zip(items, self._check_files(items), strict=True)
        return {item.id: result.reason for item, result in results if isinstance(result, UnreadableError)}

    def find_truncated(self, items: Sequence[Item]) -> list[str]:
        """Return the ids of the items that are readable, but have lost some frames or pages."""
        return [item.id for item, check in zip(items, self._get_checks(items), strict=True) if _TRUNCATED in check]

    def split_into_parts(self, items: Sequence[Item]) -> list[Item]:
        """Return what to rank for `items`: a file's scenes replace it, and its tiles and further pages follow it."""
        checks = zip(items, self._get_checks(items), strict=True)
        files = {item: _make_digest(item, check) for item, check in checks if _DIVISIBLE in check and _is_whole(item)}
        values = self._derive(f"parts {PARTS_VERSION}", list(files), list(files.values()), _encode_parts)
        parts = {
            file: decode_parts(file, json.loads(value)) for file, value in zip(files, values, strict=True) if value
        }
        return [part for item in items for part in parts.get(item, [item])]

    def get_duplicate_keys(self, items: Sequence[Item]) -> list[str]:
        """As `get_digests`, but with one key for all the files of one image.

        These are files with equal pixels, and a JPEG or HEIC with its RAW file and the clip of its Live Photo.
        """
        digests = self.get_digests(items)
        whole = [(digest, item) for digest, item in zip(digests, items, strict=True) if _is_whole(item)]
        files = dict(whole)
        signatures = dict(zip(files, self._get_signatures(list(files.values()), list(files)), strict=True))
        suspects = duplicates.find_possible_duplicates(signatures)
        pixel_hashes = self._derive("pixels", [files[digest] for digest in suspects], suspects, hash_pixels)
        keys = {digest: digest for digest in digests}
        first_digests: dict[bytes, str] = {}
        for digest, pixel_hash in zip(suspects, pixel_hashes, strict=True):
            keys[digest] = first_digests.setdefault(pixel_hash, digest) if pixel_hash else digest
        image_keys = duplicates.pair_companions([(keys[digest], item) for digest, item in whole], signatures)
        return [image_keys.get(keys[digest], keys[digest]) for digest in digests]

    def get_fingerprints(self, files: Sequence[Item]) -> np.ndarray:
        """Return [N, 48] in uint8, from which `find_resaved_copies` selects the few files worth comparing."""
        return duplicates.stack_fingerprints(self._get_signatures(files, self.get_digests(files)))

    def find_resaved_copies(self, reference: Item, files: Sequence[Item], fingerprints: np.ndarray) -> list[Item]:
        """Return those of `files`, with their `fingerprints`, that are `reference` at any size, quality or format."""
        [reference_digest] = self.get_digests([reference])
        [signature] = self._get_signatures([reference], [reference_digest])
        similar = [files[index] for index in duplicates.find_similar_fingerprints(signature, fingerprints)]
        signatures = zip(similar, self._get_signatures(similar, self.get_digests(similar)), strict=True)
        candidates = [file for file, other in signatures if duplicates.may_be_resaved_copy(signature, other)]

        def compare(file: Item) -> bytes:
            return b"yes" if duplicates.is_resaved_copy(reference, file) else b"no"

        results = self._derive(f"copy of {reference_digest}", candidates, self.get_digests(candidates), compare)
        return [file for file, result in zip(candidates, results, strict=True) if result == b"yes"]

    def sort_by_arrival(self, items: Sequence[Item]) -> list[Item]:
        """Sort by when each file was first checked, so that a new file only extends a stored embedding matrix."""
        keys = [b""] * len(items)
        for index, item in enumerate(items):
            with suppress(OSError):
                keys[index] = _make_check_key(item.path)
        positions = self._cache.get_insertion_order(keys)
        return [item for _, item in sorted(zip(positions, items, strict=True), key=itemgetter(0))]

    @retry_if_stale
    def read_snapshot(self, key: bytes) -> list[bytes]:
        """Return the values that `write_snapshot` last stored under `key`, or none."""
        [values] = self._cache.read([key], count=8)
        return [value for _, value in sorted(values.items())]

    def write_snapshot(self, key: bytes, values: Sequence[bytes]) -> None:
        """Replace the stored summary of a directory, unless the cache is read-only."""
        if self._cache.writable:
            self._cache.execute_many("DELETE FROM entries WHERE key = ?", [(key,)])
            self._cache.write(((key, position, value) for position, value in enumerate(values)), _SNAPSHOTS_LABEL)

    @contextmanager
    def invalidate_if_changed(self) -> Iterator[None]:
        """Delete the check of a file that this block finds changed. With a coarse clock, its times may not show it."""
        try:
            yield
        except StaleError as error:
            with suppress(OSError):
                rows = [(_make_check_key(error.path), _SNAPSHOTS_LABEL)] if error.path else []
                self._cache.execute_many("DELETE FROM entries WHERE key = ? OR model = ?", rows)
            raise

    def _get_checks(self, items: Sequence[Item]) -> Iterator[str]:
        for result in self._check_files(items):
            if isinstance(result, UnreadableError):
                raise result
            yield result

    def _get_signatures(self, files: Sequence[Item], digests: Sequence[str]) -> list[bytes]:
        """A check stores the signature. It is computed here only for a file that an earlier release checked."""
        return self._derive("signature", files, digests, _compute_signature)

    @retry_if_stale
    def _derive(
        self, name: str, files: Sequence[Item], digests: Sequence[str], compute: Callable[[Item], bytes]
    ) -> list[bytes]:
        """Return `compute(file)` for each file, cached by `name` and digest. It is empty on a read error."""

        def compute_checked(file: Item, digest: str) -> bytes:
            with suppress(UnreadableError, StaleError), self.invalidate_if_changed():
                with check_unchanged(file.path, digest):
                    value = compute(file)
                return value
            return b""

        keys = [make_key(name, DECODING_VERSION, digest) for digest in digests]
        values = self._read_entries(keys)
        if missing := {key: index for index, key in enumerate(keys) if key not in values}:
            with (
                ThreadPoolExecutor(_WORKER_COUNT) as pool,
                make_progress_bar("Analysing", len(missing), "files") as bar,
            ):
                for batch in batched(missing.items(), 4 * _WORKER_COUNT):
                    futures = {key: pool.submit(compute_checked, files[index], digests[index]) for key, index in batch}
                    values |= {key: future.result() for key, future in futures.items()}
                    self._write_entries({key: values[key] for key in futures if values[key]})
                    bar.update(len(batch))
        return [values[key] for key in keys]

    @retry_if_stale
    def _check_files(self, items: Sequence[Item]) -> list[str | UnreadableError]:
        """Return each file's digest with its flags, or the error that reading it raises."""
        with suppress(KeyError):
            return [self._frozen_results[item.path] for item in items]
        results: dict[int, str | UnreadableError] = {}
        keys: dict[int, bytes] = {}
        for index, item in enumerate(items):
            try:
                keys[index] = _make_check_key(item.path)
            except (OSError, ValueError) as error:
                results[index] = UnreadableError(item.path, str(getattr(error, "strerror", error)).lower())
        stored = self._read_entries(list(keys.values()))
        results |= {index: stored[key].decode() for index, key in keys.items() if key in stored}
        if missing := [index for index in keys if index not in results]:
            bar = make_progress_bar("Checking files", len(missing), "files")
            with ThreadPoolExecutor(_WORKER_COUNT) as pool, bar:
                for batch in batched(missing, _FILES_PER_WRITE):
                    outcomes = list(pool.map(lambda index: _check_file(items[index].path, keys[index]), batch))
                    results.update(zip(batch, (result for result, _ in outcomes), strict=True))
                    self._write_entries({key: value for _, entries in outcomes for key, value in entries.items()})
                    bar.update(len(batch))
        return [results[index] for index in range(len(items))]

    def _read_entries(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        values = {} if self._cache.writable else {key: _unsaved_entries[key] for key in keys if key in _unsaved_entries}
        return values | {key: stored[0] for key, stored in zip(keys, self._cache.read(keys), strict=True) if stored}

    def _write_entries(self, values: dict[bytes, bytes]) -> None:
        if self._cache.writable:
            self._cache.write(((key, 0, value) for key, value in values.items()), _CHECKS_LABEL)
        else:
            _unsaved_entries.update(values)


def _make_check_key(path: Path) -> bytes:
    if not stat.S_ISREG((status := path.stat()).st_mode):
        raise OSError(0, "it is not a file")
    version = 3 if path.name.lower().endswith(_VERSION_3_SUFFIXES) else CHECK_VERSION
    return make_key("file", DECODING_VERSION, version, os.path.abspath(path), get_file_stamp(status))


def _check_file(path: Path, key: bytes) -> tuple[str | UnreadableError, dict[bytes, bytes]]:
    """Return the check, and the cache entries to store, of which there are none if the file has changed since `key`."""
    try:
        inspection = inspect_file(path)
        digest = hash_file(path) + _REVISION_SUFFIXES[inspection.frames[0].info.get(REVISION) or 0]
        is_unchanged = _make_check_key(path) == key
    except UnreadableError as error:
        return UnreadableError(path, error.reason), {}  # without its traceback, which references the pixels
    except OSError as error:
        return UnreadableError(path, str(error.strerror).lower()), {}
    check = digest + (_DIVISIBLE if inspection.may_have_parts else "") + (_TRUNCATED if inspection.is_truncated else "")
    signature_key = make_key("signature", DECODING_VERSION, digest)
    return check, {key: check.encode(), signature_key: duplicates.encode_signature(inspection)} if is_unchanged else {}


def _make_digest(item: Item, check: str) -> str:
    digest = check.partition(" ")[0]
    if isinstance(item, Part):
        return digest + item.fragment
    return digest if item.box is None else f"{digest}{[float(side) for side in item.box]}"


def _is_whole(item: Item) -> bool:
    return item.box is None and not isinstance(item, Part)


def _compute_signature(file: Item) -> bytes:
    return duplicates.encode_signature(inspect_file(file.path))


def _encode_parts(file: Item) -> bytes:
    return json.dumps([encode_part(part) for part in find_parts(file)]).encode()
