"""Runs `Directory.build_index` on a thread, with progress that the page can show and a flag that stops it."""

import threading
import time
from collections.abc import Callable
from itertools import count
from typing import ClassVar

from tqdm import tqdm

from stt_lib.errors import SttError
from stt_lib.explorer.directory import Directory
from stt_lib.index.index import Progress
from stt_lib.index.requirements import Requirements

_RENDER_INTERVAL_SECONDS = 0.2
_FIRST_REFRESH_SECONDS = 0.2  # a file check that takes longer ranks the files that it has passed
_STAGE_LABELS = {
    "files": "Checking files",
    "loading": "Looking for new images. The encoder is downloaded on first use…",
    "captions": "Captioning",
    "views": "Embedding more views",
}


class IndexingJob:
    """A new job preempts the last one, even another explorer's, so that running a cell again leaves no work behind."""

    _latest: ClassVar[IndexingJob | None] = None
    _lock, _ids = threading.Lock(), count()

    def __init__(self, directory: Directory, requirements: Requirements, all_views: bool) -> None:
        self.directory, self.requirements, self.all_views = directory, requirements, all_views
        self.id = next(self._ids)
        self.is_running, self.is_stopped, self.is_preempted = True, False, False
        self.fraction, self.status, self.error = 0.0, "Starting…", ""
        self._has_new_work = True
        if (previous := IndexingJob._latest) and previous.is_running and not previous.is_stopped:
            previous.is_stopped = previous.is_preempted = True
        IndexingJob._latest = self

    def run(self, on_progress: Callable[[], None], on_refresh: Callable[[bool], None]) -> None:
        """`on_refresh` is called when there are new snapshots, with whether a stage has just ended."""
        with self._lock:
            for task in (lambda: self._build_index(on_progress, on_refresh), self._refresh_snapshots):
                try:
                    task()
                except Exception as error:  # an error on this thread reaches no cell
                    self.error = self.error or format_error(error)
        self.is_running = False
        on_refresh(True)

    def _build_index(self, on_progress: Callable[[], None], on_refresh: Callable[[bool], None]) -> None:
        first, start_time = Progress("", 0, 0), 0.0  # the first step of the current stage
        refreshed_count, next_render_time = 0, 0.0
        next_refresh_time = time.monotonic() + _FIRST_REFRESH_SECONDS
        for progress in self.directory.build_index(self.requirements, self.all_views):
            self._has_new_work = True
            if self.is_stopped:
                return
            now, is_new_stage = time.monotonic(), progress.stage != first.stage or progress.total != first.total
            if is_new_stage:
                first, start_time = progress, now
            self._set_status(progress, (now - start_time) / max(1, progress.completed - first.completed))
            if is_new_stage or now > next_render_time:
                next_render_time = now + _RENDER_INTERVAL_SECONDS
                on_progress()
            # A refresh takes longer as the index grows, so it is limited to a tenth of the time.
            is_due = progress.completed > 1.25 * refreshed_count and now > next_refresh_time
            is_urgent = is_new_stage or not self.directory.snapshots
            if is_due or (is_urgent and progress.stage != "files"):
                self._refresh_snapshots()
                refreshed_count, next_refresh_time = progress.completed, now + 10 * (time.monotonic() - now)
                on_refresh(is_new_stage)

    def _refresh_snapshots(self) -> None:
        if self._has_new_work:
            self.directory.refresh_snapshots(self.requirements.regions)
            self._has_new_work = False

    def _set_status(self, progress: Progress, seconds_per_unit: float) -> None:
        self.fraction = progress.completed / max(1, progress.total)
        self.status = _STAGE_LABELS.get(progress.stage, "Indexing")
        if progress.total:
            seconds_left = (progress.total - progress.completed) * seconds_per_unit
            estimate = f", {tqdm.format_interval(seconds_left)} left" if seconds_left else ""
            self.status += f": {progress.completed:,} of {progress.total:,}{estimate}."


def format_error(error: Exception) -> str:
    return str(error) if isinstance(error, SttError) else f"Unexpected error: {error!r}"
