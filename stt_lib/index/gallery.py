"""A directory's files as a gallery: which are readable, which are one image, and what is ranked for each."""

import hashlib
import json
import logging
import marshal
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from stt_lib.datasets.names import NameResolver, normalize_name
from stt_lib.errors import DataError, escape_controls, format_names
from stt_lib.media.directories import list_media_files, make_items
from stt_lib.media.duplicates import FINGERPRINT_BYTES, get_file_type, get_shot_name
from stt_lib.media.images import DECODING_VERSION, load_image
from stt_lib.media.parts import Part, decode_parts, encode_part, get_parent_file
from stt_lib.storage.file_metadata import CHECK_VERSION, PARTS_VERSION, FileMetadata
from stt_lib.storage.store import make_key
from stt_lib.types import Item, escape_surrogates

log = logging.getLogger(__name__)

_SNAPSHOT_VERSION = 2  # increase it when the format changes, or files are grouped differently


@dataclass(frozen=True, eq=False)
class Gallery:
    """The files of one image form a group. Its first file, the primary, is the one that is ranked."""

    items: tuple[Item, ...]
    """What methods rank: each primary file, or its parts."""
    files: dict[str, list[Item]]
    """Each group, by the id of its primary file."""
    digests: dict[str, str]
    """The digest of every readable file, by id."""
    fingerprints: bytes = b""
    """Those of the primary files, in the order of `files`."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason for each unreadable file, by id."""
    truncated: Sequence[str] = ()
    """The ids of the files that have lost some frames or pages."""
    state: bytes = b""
    """A hash of the files' paths, contents and order."""

    def only(self, items: Iterable[Item]) -> Gallery:
        """Return the gallery with a subset of its items, such as those that are indexed so far."""
        return replace(self, items=tuple(items))

    @cached_property
    def item_digests(self) -> list[str]:
        """What `FileMetadata.get_digests(items)` returned when the gallery was opened."""
        digests = self.digests
        return [digests[i.file.id] + i.fragment if isinstance(i, Part) else digests[i.id] for i in self.items]

    @cached_property
    def columns(self) -> dict[str, list[int]]:
        """The indices into `items` for each primary file, by its id."""
        columns: dict[str, list[int]] = {}
        for column, item in enumerate(self.items):
            columns.setdefault(get_parent_file(item).id, []).append(column)
        return columns

    @cached_property
    def owners(self) -> np.ndarray:
        """For each item, the rank of its file's id in sorted order."""
        file_ids = [get_parent_file(item).id for item in self.items]
        ranks = {file_id: rank for rank, file_id in enumerate(sorted(file_ids))}
        return np.array([ranks[file_id] for file_id in file_ids])

    def find_group(self, item: Item, file_metadata: FileMetadata) -> tuple[str, list[Item]]:
        """Return the primary id of the group that `item` belongs to, or "", and the group's files with its pixels."""
        file = get_parent_file(item)
        [digest] = file_metadata.get_digests([file])
        if digest not in self._primary_ids:  # it may still be the RAW file or the other half of a file in the gallery
            name = get_shot_name(escape_surrogates(file.path.name))
            files = (other for group in self.files.values() for other in group)
            if namesakes := [other for other in files if get_shot_name(other.id.rpartition("/")[2]) == name]:
                key, *keys = file_metadata.get_duplicate_keys([file, *namesakes])
                digest = self.digests[namesakes[keys.index(key)].id] if key in keys else digest
        primary_id = self._primary_ids.get(digest, "")
        group = self.files.get(primary_id, [])
        return primary_id, [other for other in group if get_file_type(other) == get_file_type(file)]

    def find_resaved_copies(self, item: Item, file_metadata: FileMetadata) -> list[str]:
        """Return the primary ids of the groups that are the file of `item` at any size, quality or format."""
        primary_id, _ = self.find_group(item, file_metadata)
        reference = self.files[primary_id][0] if primary_id else get_parent_file(item)
        primaries = [group[0] for group in self.files.values()]
        fingerprints = np.frombuffer(self.fingerprints, np.uint8).reshape(-1, FINGERPRINT_BYTES)
        return [file.id for file in file_metadata.find_resaved_copies(reference, primaries, fingerprints)]

    @cached_property
    def _primary_ids(self) -> dict[str, str]:
        """By the digest of each file."""
        return {self.digests[file.id]: primary_id for primary_id, group in self.files.items() for file in group}


def open_gallery(
    directory: str | Path,
    file_metadata: FileMetadata,
    media: str = "auto",
    prefer_clips: bool = False,
    among: Sequence[str | Path] | None = None,
    by_name: bool = False,
) -> Gallery:
    """Scan `directory` and build its gallery, or that of the files listed in `among`. Skipped files are logged.

    If no file has changed since the last call, each costs one `stat`, and the rest is read from one stored snapshot.
    """
    root = Path(directory).expanduser()
    names, stamps = list_media_files(root, media, prefer_clips)
    files = make_items(root, names)
    if among is not None:
        gallery = build_gallery(filter_listed(files, among, root), file_metadata, by_name)
    else:
        versions = DECODING_VERSION, CHECK_VERSION, PARTS_VERSION, _SNAPSHOT_VERSION
        key = make_key("gallery", versions, os.path.abspath(root), str(root), media, prefer_clips, by_name)
        scan_hash = hashlib.sha256(marshal.dumps((names, stamps), 2)).digest()  # later versions depend on refcounts
        stored_hash, *snapshot = file_metadata.read_snapshot(key) or [b""]
        restored = _decode_snapshot(snapshot, files, file_metadata) if stored_hash == scan_hash else None
        gallery = restored or build_gallery(files, file_metadata, by_name)
        if not restored:
            file_metadata.write_snapshot(key, [scan_hash, *_encode_snapshot(gallery, files)])
    _report_damage(gallery, root)
    return gallery


def build_gallery(files: Sequence[Item], file_metadata: FileMetadata, by_name: bool = False) -> Gallery:
    """Check, group and split `files`. They keep their order if `by_name`, and are otherwise sorted by arrival."""
    file_metadata = file_metadata.freeze(files)
    skipped = file_metadata.find_unreadable(files)
    files = [file for file in files if file.id not in skipped]
    files = files if by_name else file_metadata.sort_by_arrival(files)
    groups: dict[str, list[Item]] = {}
    for file, key in zip(files, file_metadata.get_duplicate_keys(files), strict=True):
        groups.setdefault(key, []).append(file)
    for group in groups.values():  # the shortest path is the most likely to be the original
        group.sort(key=lambda file: (get_file_type(file) != "image", len(file.id), file.id))
    primaries = [group[0] for group in groups.values()]
    items = tuple(file_metadata.split_into_parts(primaries))
    digests = {file.id: digest for file, digest in zip(files, file_metadata.get_digests(files), strict=True)}
    return Gallery(
        items=items,
        files={group[0].id: group for group in groups.values()},
        digests=digests,
        fingerprints=file_metadata.get_fingerprints(primaries).tobytes(),
        skipped=skipped,
        truncated=file_metadata.find_truncated(files),
        state=make_key([str(file.path) for file in files], digests, [item.id for item in items]),
    )


def _report_damage(gallery: Gallery, root: Path) -> None:
    for file_id, reason in gallery.skipped.items():
        log.warning("Skipped %s: %s.", escape_controls(file_id), escape_controls(reason))
    for file_id in gallery.truncated:
        log.warning("%s is truncated or damaged. Only the part that decodes is searched.", escape_controls(file_id))
    if not gallery.items:
        raise DataError(f"None of the files in {root} can be read. Choose another directory.")


def _encode_snapshot(gallery: Gallery, files: Sequence[Item]) -> list[bytes]:
    """Files are stored as indices into `files`."""
    indices = {file.id: index for index, file in enumerate(files)}
    record = {
        "primaries": [indices[file_id] for file_id in gallery.files],
        "copies": {key: [indices[file.id] for file in group[1:]] for key, group in gallery.files.items() if group[1:]},
        "digests": gallery.digests,
        "parts": {
            file_id: [encode_part(gallery.items[column]) for column in columns]
            for file_id, columns in gallery.columns.items()
            if len(columns) > 1
        },
        "skipped": [indices[file_id] for file_id in gallery.skipped],
        "truncated": gallery.truncated,
    }
    return [json.dumps(record).encode(), gallery.fingerprints, gallery.state]


def _decode_snapshot(snapshot: Sequence[bytes], files: Sequence[Item], file_metadata: FileMetadata) -> Gallery | None:
    """Return None if a skipped file has become readable. An I/O error, for example, changes no stamp."""
    if len(snapshot) != 3:  # a repair of the cache has dropped a value
        return None
    record, fingerprints, state = json.loads(snapshot[0]), *snapshot[1:]
    skipped = file_metadata.find_unreadable([files[index] for index in record["skipped"]])
    if len(skipped) < len(record["skipped"]):
        return None
    groups = {files[index].id: [files[index]] for index in record["primaries"]}
    for file_id, indices in record["copies"].items():
        groups[file_id] += [files[index] for index in indices]
    items, parts = list[Item](), record["parts"]
    for file_id, group in groups.items():
        items += decode_parts(group[0], parts[file_id]) if file_id in parts else group[:1]
    return Gallery(tuple(items), groups, record["digests"], fingerprints, skipped, record["truncated"], state)


def resolve_reference(path: Path, files: Iterable[Item]) -> Item:
    """Return the item of `files` at `path`, or else a new item. It raises UnreadableError if the file is unreadable."""
    real_path = os.path.realpath(path)
    names = tuple(escape_surrogates(name).lower() for name in (path.name, os.path.basename(real_path)))
    matches = (file for file in files if file.id.lower().endswith(names) and os.path.realpath(file.path) == real_path)
    reference = next(matches, Item(os.path.abspath(path), path))
    load_image(reference, side=64)
    return reference


def filter_listed(files: Sequence[Item], listed: Sequence[str | Path], directory: Path) -> list[Item]:
    """Return the `files` named in `listed`. A relative path starts at the working directory, or else at `directory`."""
    resolver = NameResolver([file.id for file in files], directory)
    ids_by_real_path: dict[str, list[str]] = {}
    for file in files:
        ids_by_real_path.setdefault(os.path.realpath(file.path), []).append(file.id)
    selected_ids, absent = set[str](), []
    for path in map(os.path.expanduser, listed):
        if file_ids := ids_by_real_path.get(os.path.realpath(path)):
            selected_ids.update(file_ids)
        elif os.path.isabs(path) and os.path.lexists(path):
            continue  # a file outside the gallery, whose name only resembles that of one inside
        elif file_id := resolver.find(escape_surrogates(path)) or _resolve_from_cwd(path, resolver, directory):
            selected_ids.add(file_id)
        elif not os.path.lexists(path):
            absent.append(escape_controls(path))
    if not selected_ids:
        raise DataError(f"None of the {len(listed):,} listed files is among those searched in {directory}.")
    if absent:
        log.warning("Listed, but not among the files searched in the directory: %s.", format_names(absent))
    log.info("Searching %s of the %s listed files.", f"{len(selected_ids):,}", f"{len(listed):,}")
    return [file for file in files if file.id in selected_ids]


def _resolve_from_cwd(path: str, resolver: NameResolver, directory: Path) -> str | None:
    """Resolve a path that leads from the working directory into `directory`, in another case or Unicode form."""
    is_inside = normalize_name(os.path.abspath(path)).startswith(normalize_name(os.path.abspath(directory)) + "/")
    return resolver.find(escape_surrogates(os.path.abspath(path))) if is_inside else None
