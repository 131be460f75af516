"""One of the explorer's two panels: a method, the values of its controls, and its results."""

import threading
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stt_lib.datasets.caption_files import CaptionKey, make_caption_key
from stt_lib.errors import SttError, escape_controls
from stt_lib.explorer.controls import CORRECTION_LABELS, Control, make_controls
from stt_lib.explorer.directory import Directory, Snapshot
from stt_lib.media.images import UnreadableError
from stt_lib.media.parts import get_parent_file
from stt_lib.methods.method import Method, bind_method
from stt_lib.searching.execution import execute_request
from stt_lib.searching.hits import Hit, Hits
from stt_lib.searching.request import Request
from stt_lib.settings import Settings
from stt_lib.support.usage import Usage, record_usage
from stt_lib.types import Query

COUNT_CONTROLS = {"K captions": "k", "M views": "m"}
"""The controls that limit how much of the data a method reads, with the setting of each."""
_PREFETCH_COUNT = 120  # hits before and after the page, so that paging seldom ranks again


class Result(NamedTuple):
    """A window of a ranking, with all that produced it."""

    method: Method
    settings: Settings
    request: Request
    captions: dict[CaptionKey, list[str]]
    snapshot: Snapshot
    usage: Usage
    hits: Hits
    offset: int
    """The number of better hits before `hits`."""

    def get_hits(self, start: int, end: int) -> list[tuple[int, Hit]]:
        """The window's part of `ranking[start:end]`. Each hit has its rank, which counts from 1."""
        return [(index + 1, hit) for index, hit in enumerate(self.hits, self.offset) if start <= index < end]

    def covers_range(self, start: int, end: int) -> bool:
        return self.offset <= max(start, 0) and min(end, self.hits.total) <= self.offset + len(self.hits)

    def find_hit(self, name: str) -> tuple[int, Hit] | None:
        """The rank and the hit of the file that the page shows as `name`."""
        ranked_hits = enumerate(self.hits, self.offset + 1)
        return next((pair for pair in ranked_hits if escape_controls(get_parent_file(pair[1].item).id) == name), None)


@dataclass(eq=False)
class Panel:
    selected_method: Method | None
    active_method: Method | None = None
    """The method that ranks: the selected one, or the default for a request with no reference or no text."""
    result: Result | None = None
    status: str = ""
    """What is being computed. It is empty when the panel is idle."""
    error: str = ""
    caption_comparison: Any = None
    task_token: object = None
    """Identifies the latest ranking task. The outcome of any other is discarded."""
    overrides: defaultdict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    """By method, the values of the controls that the user has changed."""
    locks: defaultdict[str, threading.Lock] = field(default_factory=lambda: defaultdict(threading.Lock))
    """By method, so that a fast one does not wait for the slow one that it replaces."""

    def configure(self, method: Method, settings: Settings, k: int, m: int) -> tuple[Method, Settings]:
        """Apply the overrides, given `k` captions and `m` indexed views.

        A method that does not declare that it reads views is not limited to `m`: `Data` embeds any that it reads.
        """
        overrides = self.overrides[method.name]
        limits = {"k": k or settings.k, "m": (m or 1) if method.get_requirements(settings).views else settings.m}
        counts = {name: overrides[label] for label, name in COUNT_CONTROLS.items() if label in overrides}
        unlimited = settings.but(**limits | counts)
        settings = settings.but(**{name: min(limit, getattr(unlimited, name)) for name, limit in limits.items()})
        parameters = {name: value for name, value in overrides.items() if name not in COUNT_CONTROLS}
        return bind_method(method, settings, parameters)

    def get_controls(self, directory: Directory, caption_count: int) -> tuple[list[Control], list[Control]]:
        """The main controls of the active method, and those under More."""
        if not self.active_method:
            return [], []
        requirements, k = directory.get_requirements(self.active_method), caption_count or directory.settings.k
        method, settings = self.configure(self.active_method, directory.settings, k, directory.view_count)
        main, more = make_controls(method, settings, requirements.regions)
        if requirements.target_captions and k > 1:
            main.append(Control("K captions", "How many of the captions count", settings.k, 1, k))
        if method.get_requirements(directory.settings).views and directory.view_count > 1:
            views = "a clip's mean, then its frames" if directory.media == "clips" else "the image, then its crops"
            main.append(Control("M views", f"How many views count: {views}", settings.m, 1, directory.view_count))
        return main, more

    def rank_request(
        self, method: Method, request: Request, directory: Directory, captions: list[str], start: int
    ) -> Result:
        """The hits around position `start` of the ranking. `captions` are the target captions, if it reads any."""
        correctable_names = get_correctable_names(method, request, directory)
        request = replace(
            request, **{name: getattr(Request, name) for name in CORRECTION_LABELS.keys() - correctable_names}
        )
        captions_by_key = {make_caption_key("target", make_query(request)): captions} if captions else {}
        offset = max(0, start - _PREFETCH_COUNT)
        top = start + _PREFETCH_COUNT - offset
        while snapshot := directory.get_snapshot(method):
            gallery, index, view_count = snapshot
            bound_method, settings = self.configure(method, directory.settings, len(captions), view_count)
            try:
                with record_usage() as usage:
                    hits = execute_request(
                        request, gallery, index, bound_method, settings, top, offset, captions_by_key
                    )
            except UnreadableError as error:  # the method read a file that has been removed
                if error.path in {item.path for item in (*request.references, *request.like, *request.unlike)}:
                    raise
                directory.skip_file(error)
                directory.refresh_snapshots("regions" in directory.snapshots)
            else:
                hits.warnings = [*sorted(usage.warnings), *hits.warnings]
                return Result(bound_method, settings, request, captions_by_key, snapshot, usage, hits, offset)
        raise SttError("None of the indexed files can be read any more. Press Open.")


def get_correctable_names(method: Method, request: Request, directory: Directory) -> set[str]:
    """Which of the subject, the positive text and the negative text `method` accepts for `request`."""
    names = CORRECTION_LABELS.keys() & method.parameters.keys() if request.texts else set()
    return names if request.references and directory.media != "clips" else names - {"subject"}


def make_query(request: Request) -> Query:
    return Query(text=request.texts[0], reference=next(iter(request.references), None))
