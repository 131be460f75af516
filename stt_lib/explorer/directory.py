"""An open directory: its files, and the part of their index that can be ranked so far."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import batched, compress, takewhile
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from stt_lib.errors import escape_controls, format_names
from stt_lib.index.gallery import Gallery, build_gallery, resolve_reference
from stt_lib.index.index import Index, Progress
from stt_lib.index.requirements import Requirements, combine_requirements
from stt_lib.media.directories import describe_media, scan_directory
from stt_lib.media.images import UnreadableError
from stt_lib.methods.method import Method
from stt_lib.searching import create_search_models
from stt_lib.settings import Settings
from stt_lib.storage.migrations import resolve_migrated_path
from stt_lib.types import Item

MAX_AUTOMATIC_VIEWS = 500  # more missing views than this are embedded only when Deepen is pressed
MEDIA_LABELS = {"pictures": "images", "clips": "clips", "both": "images and clips"}


class Snapshot(NamedTuple):
    """The items that were indexed at some time, with their embeddings in memory."""

    gallery: Gallery
    loaded_index: Index
    view_count: int

    @property
    def file_count(self) -> int:
        return len(self.gallery.columns)


class Directory:
    def __init__(self, path: str | Path, settings: Settings, preferred_media: str, sort_by_name: bool) -> None:
        """With both images and clips, `settings.media` decides, then `preferred_media`, then the greater count."""
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        files, self._scan_warnings = _scan_with_warnings(self.path)
        self.files = {escape_controls(file.id): file for file in files}
        """By the name that the page shows."""
        clip_count = sum(file.is_clip for file in files)
        counts = {"pictures": len(self.files) - clip_count, "clips": clip_count}
        self.media_counts = {media: count for media, count in counts.items() if count}
        available_media = [*self.media_counts, "both"] if len(self.media_counts) > 1 else [*self.media_counts]
        preferences = (settings.media, preferred_media, max(counts, key=counts.__getitem__))
        self.media = next(media for media in preferences if media in available_media)
        self.searched_files = [file for file in files if self.media in ("both", describe_media([file]))]
        self.models = create_search_models(settings).match_index_precision(self.searched_files)
        self.settings = self.models.settings
        self.gallery = Gallery((), {}, {})
        self.file_count = 0
        """The files of the gallery without duplicates, and those that were not yet checked when it was built."""
        self.skipped: dict[str, str] = {}
        """The reason for each file, by id, that cannot be read."""
        self.snapshots: dict[str, Snapshot] = {}
        """By the stage of `Index.build` that their items have passed: images, regions or captions."""
        self.observed_requirements: dict[str, Requirements] = {}
        """What each user's function, by name, has been seen to read."""
        self._sort_by_name = sort_by_name
        self._checked_count = self._captioned_count = 0
        self._is_gallery_stale = False
        self._refresh_lock = threading.RLock()

    @property
    def view_count(self) -> int:
        return self.snapshots["images"].view_count if self.snapshots else 0

    def get_requirements(self, method: Method) -> Requirements:
        declared = method.get_requirements(self.settings, self.media == "clips")
        return combine_requirements(declared, self.observed_requirements.get(method.name, declared))

    def get_index_requirements(self, *methods: Method) -> Requirements:
        """What is indexed in advance for `methods`. Only a shortlist of clips ever needs regions."""
        union = combine_requirements(*map(self.get_requirements, methods))
        regions = union.regions and self.media != "clips"
        return Requirements(images=True, views=union.views, regions=regions, gallery_captions=union.gallery_captions)

    def get_snapshot(self, method: Method) -> Snapshot | None:
        """The items for which all that `method` requires is indexed, if there are any."""
        requirements = self.get_index_requirements(method)
        stages = {"captions": requirements.gallery_captions, "regions": requirements.regions, "images": True}
        snapshots = [self.snapshots.get(stage) for stage, is_required in stages.items() if is_required]
        if not all(snapshots):
            return None
        return min(filter(None, snapshots), key=lambda snapshot: len(snapshot.gallery.items))

    def describe_index(self) -> str:
        sentences, total = ["Nothing is indexed yet."], self.file_count
        if snapshot := self.snapshots.get("images"):
            count = f"{total:,}" if snapshot.file_count == total else f"{snapshot.file_count:,} of {total:,}"
            sentences = [f"Using the {snapshot.view_count}-view index of {count} {MEDIA_LABELS[self.media]}."]
        if copy_count := len(self.gallery.digests) - len(self.gallery.files):
            sentences.append(f"Copies, shown with their originals: {copy_count:,}.")
        if self.skipped:
            names = [f"{file_id} ({reason})" for file_id, reason in self.skipped.items()]
            sentences.append(f"Skipped: {format_names(names)}.")
        if self.gallery.truncated:
            sentences.append(f"Truncated, so searched only in part: {format_names([*self.gallery.truncated])}.")
        return " ".join([*sentences, *self._scan_warnings])

    # Files by name

    def get_file(self, name: str) -> Item:
        """By its id, or by the name that the page shows. The file need not exist."""
        return self.files.get(escape_controls(name)) or Item(name, resolve_migrated_path(self.path / name))

    def has_file(self, name: str) -> bool:
        return name not in self.skipped and self.get_file(name).path.is_file()

    def resolve_reference(self, name_or_path: str) -> Item:
        """Raises if the file cannot be read."""
        if file := self.files.get(escape_controls(name_or_path)) or self.files.get(name_or_path.strip()):
            return resolve_reference(file.path, [file])
        path = resolve_migrated_path(self.path / os.path.expanduser(strip_quotes(name_or_path)))
        return resolve_reference(path, self.files.values())

    def get_duplicate_ids(self, name: str) -> list[str]:
        """The ids of all files of the same image as `name`, including its own."""
        file, groups = self.get_file(name), self.gallery.files
        group = groups.get(file.id) or next((group for group in groups.values() if file in group), [file])
        return [duplicate.id for duplicate in group]

    # Indexing

    def build_index(self, requirements: Requirements, all_views: bool) -> Iterator[Progress]:
        """`Index.build`, after a stage that checks the files. Call `refresh_snapshots` to rank what it has done."""
        yield from self._check_files()
        while True:
            try:
                index, m = Index(self._update_gallery().items, self.models), self.settings.m
                yield Progress("loading", 0, 0)
                for progress in index.build(replace(requirements, views=False)):
                    if progress.stage == "captions":
                        self._captioned_count = max(self._captioned_count, progress.completed)
                    yield progress
                if all_views or (requirements.views and self._has_few_missing_views()):
                    yield from index.build(Requirements(views=True), m)
                return
            except UnreadableError as error:
                self.skip_file(error)

    def skip_file(self, error: UnreadableError) -> None:
        """Leave out a file that was moved or damaged after its check. An error about any other is raised again."""
        file_ids = [file.id for file in self.searched_files if file.path == error.path]
        if not file_ids:
            raise error
        self.skipped = self.skipped | dict.fromkeys(file_ids, error.reason)
        self._is_gallery_stale = True

    def refresh_snapshots(self, load_regions: bool) -> None:
        """Load what is indexed into memory, so that moving a slider never waits for the disk."""
        with self._refresh_lock:
            while True:
                try:
                    self.snapshots = self._make_snapshots(self._update_gallery(), load_regions)
                    return
                except UnreadableError as error:
                    self.skip_file(error)

    def _check_files(self) -> Iterator[Progress]:
        """Decode new files and find the scenes of clips in small batches, so that this can be stopped."""
        file_metadata = self.models.file_metadata
        for batch in batched(self.searched_files[self._checked_count :], 32 if self.media == "pictures" else 4):
            yield Progress("files", self._checked_count, len(self.searched_files))
            self.skipped = self.skipped | file_metadata.find_unreadable(batch)
            with suppress(UnreadableError):  # `_update_gallery` names that file
                file_metadata.split_into_parts([file for file in batch if file.is_clip and file.id not in self.skipped])
            self._checked_count += len(batch)
            self._is_gallery_stale = True

    def _update_gallery(self) -> Gallery:
        with self._refresh_lock:
            if self._is_gallery_stale:
                files = [file for file in self.searched_files[: self._checked_count] if file.id not in self.skipped]
                captioned_items = set(self.gallery.items[: self._captioned_count])
                self.gallery = build_gallery(files, self.models.file_metadata, self._sort_by_name)
                self.skipped, self._is_gallery_stale = self.skipped | self.gallery.skipped, False
                self.file_count = len(self.gallery.files) + len(self.searched_files) - self._checked_count
                self._captioned_count = len(list(takewhile(captioned_items.__contains__, self.gallery.items)))
            return self.gallery

    def _has_few_missing_views(self) -> bool:
        missing_views = self.models.features.find_missing_views(self.gallery.items, self.settings.m)
        return sum(map(len, missing_views)) <= MAX_AUTOMATIC_VIEWS

    def _make_snapshots(self, gallery: Gallery, load_regions: bool) -> dict[str, Snapshot]:
        features, m = self.models.features, self.settings.m
        view_counts = [missing[0] if missing else m for missing in features.find_missing_views(gallery.items, m)]
        view_count = min(filter(None, view_counts), default=0)
        embedded_items = tuple(compress(gallery.items, view_counts))
        items_by_stage = {
            "images": embedded_items,
            "captions": tuple(compress(gallery.items[: self._captioned_count], view_counts)),
        }
        if load_regions:
            has_regions = [not is_missing for is_missing in features.find_missing_regions(embedded_items)]
            items_by_stage["regions"] = tuple(compress(embedded_items, has_regions))
        snapshots: dict[str, Snapshot] = {}
        for stage, items in items_by_stage.items():
            for snapshot in (*snapshots.values(), *self.snapshots.values()):
                is_current = snapshot.gallery.files is gallery.files and snapshot.view_count == view_count
                if is_current and snapshot.gallery.items == items:
                    snapshots.setdefault(stage, snapshot)
            if items and stage not in snapshots:
                subset = gallery.only(items)
                snapshots[stage] = Snapshot(subset, Index(items, self.models, subset.item_digests), view_count)
                snapshots[stage].loaded_index.get_views(view_count)
        if "regions" in snapshots:
            snapshots["regions"].loaded_index.get_regions()
        return snapshots


def _scan_with_warnings(path: Path) -> tuple[list[Item], list[str]]:
    """The files, and the warnings about those that were left out. What a widget logs reaches no cell."""
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    logger, handler = logging.getLogger(scan_directory.__module__), QueueHandler(records)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        return scan_directory(path, "both"), [records.get().getMessage() for _ in range(records.qsize())]
    finally:
        logger.removeHandler(handler)


def strip_quotes(path: str) -> str:
    """A path as a file manager copies it, without the quotes."""
    return path.strip().strip("\"'")
