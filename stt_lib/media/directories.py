"""List the images and clips in a user's directory, which is never written to."""

import logging
import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from stt_lib.errors import DataError, escape_controls, format_names
from stt_lib.media.decoders import RAW_SUFFIXES
from stt_lib.support.staleness import get_file_stamp
from stt_lib.types import CLIP_SUFFIXES, Item

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = RAW_SUFFIXES.union(
    ".jpg .jpeg .jpe .jfif .jxl .png .webp .avif .tif .tiff .gif .heic .heif .hif .bmp".split()
)
_MEDIA_SUFFIXES = IMAGE_SUFFIXES | CLIP_SUFFIXES
_PLACEHOLDER_SUFFIXES = frozenset(".icloud .nextcloud .owncloud .cloud .rsls".split())  # appended to the real name
_MACOS_DATALESS_FLAG = 0x40000000
_WINDOWS_OFFLINE_ATTRIBUTES = 0x1000 | 0x40000 | 0x400000  # OFFLINE, RECALL_ON_OPEN and RECALL_ON_DATA_ACCESS
_IGNORED_DIRECTORY = re.compile(
    r"""__MACOSX | \$RECYCLE\.BIN | RECYCLER | System\ Volume\ Information | lost\+found
    | @eaDir | @tmp | @sharesnap | @sharebin | \#recycle | \#snapshot           # Synology, Asustor, TerraMaster, UGREEN
    | @Recycle | @Recently-Snapshot | @Transcode | @__thumb                    # QNAP
    | trashbox | ~snapshot | ~snapshtable | @GMT-[\d.-]+ | Nas_Prog            # Buffalo, NetApp, Samba, WD
    | (Network\ )?Recycle[\ -]Bin(\ \d|\ -\ Volume_\d)? | Network\ Trash\ Folder  # Netgear, Zyxel, D-Link, AFP
    | .*\.lrdata | .*\.lrcat-data | CaptureOne | iPod\ Photo\ Cache            # Lightroom's and others' previews
    | Render\ Files | Transcoded\ Media | Analysis\ Files                      # iMovie, Final Cut
    | THMBNL | AVCHDTN                                                         # camcorders' thumbnails
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Only the originals are searched in the libraries of Apple Photos, iPhoto, Aperture, Capture One and Lightroom.
_PHOTO_LIBRARY = re.compile(
    r"(\.(migrated)?(photos?|ap)library|/iPhoto Library|\.cocatalog|\.lrlibrary/(?!originals$)[^/]+)$", re.IGNORECASE
)


def scan_directory(directory: str | Path, media: str = "auto", prefer_clips: bool = False) -> list[Item]:
    """Return the files of `list_media_files` as items."""
    root = Path(directory).expanduser()
    return make_items(root, list_media_files(root, media, prefer_clips)[0])


def make_items(root: Path, names: Sequence[str]) -> list[Item]:
    prefix = os.path.join(root, "")
    return [Item(name, Path(prefix + name)) for name in names]  # `root / name` takes twice as long


def list_media_files(root: Path, media: str, prefer_clips: bool) -> tuple[list[str], list[int]]:
    """Return the sorted relative paths of the images, clips or both below `root`, and all their sizes and times.

    `media="auto"` selects the preferred type, or the other if there is none. What is not selected is logged.
    """
    if not os.path.isdir(root):
        raise DataError(f"There is no directory {root}. Give the directory that contains your images.")
    files_by_suffix: dict[str, list[str]] = {}
    stamps, offline_names = [], []
    for name, entry in _walk_entries(root):
        suffix = _get_suffix(entry.name)
        if suffix in _PLACEHOLDER_SUFFIXES:
            real_name = os.path.splitext(entry.name)[0].removeprefix(".")
            if not os.path.exists(entry.path.removesuffix(entry.name) + real_name):
                offline_names.append(name.removesuffix(entry.name) + real_name)
            continue
        if suffix in _MEDIA_SUFFIXES:
            try:
                status = entry.stat()
            except OSError:  # the file check reports the cause
                stamps.append(-1)
            else:
                if _is_offline(status):
                    offline_names.append(name)
                    continue
                stamps += get_file_stamp(status)
        elif entry.is_symlink() and not os.path.exists(entry.path):
            link, target = escape_controls(name), escape_controls(os.readlink(entry.path))
            log.warning("Skipped the link %s: its target %s does not exist. Is a drive unplugged?", link, target)
            continue
        files_by_suffix.setdefault(suffix, []).append(name)

    suffixes = {"pictures": IMAGE_SUFFIXES, "clips": CLIP_SUFFIXES}.get(media, _MEDIA_SUFFIXES)
    preferred_suffixes = CLIP_SUFFIXES if prefer_clips else IMAGE_SUFFIXES
    if media == "auto" and not preferred_suffixes.isdisjoint(files_by_suffix):
        suffixes = preferred_suffixes
    if offline_names := sorted(name for name in offline_names if _get_suffix(name) in suffixes):
        subject = f"{len(offline_names):,} files are" if len(offline_names) > 1 else "1 file is"
        listing = escape_controls(format_names(offline_names))
        log.warning("%s not on this disk, and not searched until downloaded from the cloud: %s.", subject, listing)
    names = sorted(name for suffix in suffixes for name in files_by_suffix.pop(suffix, ()))
    omissions = _describe_omissions(Counter({suffix: len(files) for suffix, files in files_by_suffix.items()}))
    if not names:
        media_type = {"pictures": "images", "clips": "clips"}.get(media, "images or clips")
        raise DataError(f"There are no {media_type} in {root}. {omissions or 'Give the directory that contains them.'}")
    if omissions:
        log.info("%s", escape_controls(omissions))
    return names, stamps


def _get_suffix(name: str) -> str:
    """As `Path(name).suffix.lower()`, but much faster."""
    _, dot, extension = name.rpartition(".")
    return dot and dot + extension.lower()


def _is_offline(status: os.stat_result) -> bool:
    """Whether reading the file would download it, as for iCloud Drive, OneDrive and Dropbox."""
    if os.name == "nt":
        return bool(getattr(status, "st_file_attributes", 0) & _WINDOWS_OFFLINE_ATTRIBUTES)
    return bool(getattr(status, "st_flags", 0) & _MACOS_DATALESS_FLAG)


def _describe_omissions(suffix_counts: Counter[str]) -> str:
    """
    >>> _describe_omissions(Counter([".psd", ".mts", ".psd"]))
    'Left out, by type: 2 .psd, 1 .mts. Set media=clips or media=both to search the clips.'
    """
    counts = [f"{count:,} {suffix or 'with no suffix'}" for suffix, count in suffix_counts.most_common()]
    message = f"Left out, by type: {format_names(counts, 20)}." if counts else ""
    if suffix_counts.keys() & CLIP_SUFFIXES:
        return f"{message} Set media=clips or media=both to search the clips."
    if suffix_counts.keys() & IMAGE_SUFFIXES:
        return f"{message} Set media=pictures or media=both to search the images."
    return message


def describe_media(items: Sequence[Item]) -> str:
    """Return the value of the setting `media` that selects `items`, or "pictures and clips" for a mixture."""
    clip_count = sum(item.is_clip for item in items)
    return "pictures" if not clip_count else "clips" if clip_count == len(items) else "pictures and clips"


def walk_files(root: Path) -> Iterator[str]:
    """Yield the relative paths of the files below `root` that are not hidden, deleted or derived by a photo manager."""
    return (name for name, entry in _walk_entries(root) if not entry.name.startswith("."))


def _walk_entries(root: Path) -> Iterator[tuple[str, os.DirEntry[str]]]:
    # Links are queued last, so that a directory is visited once and under its real name. That also ends loops.
    pending = deque([("", os.path.realpath(root))])
    visited = {os.path.realpath(parent) for parent in root.resolve().parents}  # a link to an ancestor is a loop too
    while pending:
        prefix, real_path = pending.popleft()
        if real_path in visited:
            continue
        visited.add(real_path)
        try:
            entries = {entry.name: entry for entry in os.scandir(real_path)}
        except OSError as error:
            log.warning("Skipped the directory %s: %s.", escape_controls(root / prefix), error.strerror)
            continue
        if _PHOTO_LIBRARY.search(real_path.replace(os.sep, "/")):
            entries = {name: entry for name, entry in entries.items() if name.lower() in ("originals", "masters")}
        # PhotoPrism, Immich and other programs leave a marker in the directories that they generate.
        is_immich = ".immich" in entries and os.path.basename(real_path) in ("thumbs", "encoded-video", "profile")
        if prefix and (is_immich or ".ppstorage" in entries or "CACHEDIR.TAG" in entries):
            continue
        for name in sorted(entries):
            if name.startswith(".") and not name.endswith(".icloud"):
                continue
            entry = entries[name]
            is_link = entry.is_symlink()
            if not (os.path.isdir(entry.path) if is_link else entry.is_dir()):
                yield prefix + name, entry
            elif _IGNORED_DIRECTORY.fullmatch(name):
                continue
            elif is_link:
                pending.append((f"{prefix}{name}/", os.path.realpath(entry.path)))
            else:
                pending.appendleft((f"{prefix}{name}/", entry.path))
