"""The explorer's page. The templates render the session as HTML, and page.js shows that and sends back the actions."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import anywidget
import jinja2
import traitlets

from stt_lib.errors import CONTROL_CHARACTERS, SttError, escape_controls
from stt_lib.explorer.controls import CORRECTION_LABELS
from stt_lib.explorer.dialogs import Dialog
from stt_lib.explorer.directory import MEDIA_LABELS
from stt_lib.explorer.history import StoredRequest
from stt_lib.explorer.playback import SEGMENT_SECONDS
from stt_lib.explorer.session import Session
from stt_lib.explorer.state import format_file_id
from stt_lib.explorer.thumbnails import ThumbnailCache
from stt_lib.media.parts import get_parent_file
from stt_lib.types import Item

SECTIONS = dict.fromkeys(["directory", "strip", "history", "query", "methods"], "query.html")
SECTIONS |= dict.fromkeys(["top_bar", "left", "right", "bottom_bar", "comparison", "labels", "dialog"], "results.html")
"""Each section is a macro of its template, and is sent to the browser only when it changes."""
STRIP_PAGE_SIZE = 8
_PACKAGE_DIRECTORY = Path(__file__).parent
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_PACKAGE_DIRECTORY / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters |= {function.__name__: function for function in (escape_controls, format_file_id, get_parent_file)}
_TEMPLATES.filters["log10"] = math.log10
_TEMPLATES.globals.update(
    CORRECTION_LABELS=CORRECTION_LABELS, MEDIA_LABELS=MEDIA_LABELS, SEGMENT_SECONDS=SEGMENT_SECONDS
)


class Widget(anywidget.AnyWidget):
    _esm, _css = _PACKAGE_DIRECTORY / "page.js", _PACKAGE_DIRECTORY / "page.css"
    sections = traitlets.List(list(SECTIONS)).tag(sync=True)


class Notice(NamedTuple):
    text: str = ""
    commands: tuple[str, ...] = ()
    is_error: bool = False


class Page:
    def __init__(self, session: Session) -> None:
        self.session, session.on_change = session, self.render
        self.sections: dict[str, str] = {}
        self.fields = {"directory": str(session.directory.path), "reference": "", "text": "", "filter": ""}
        self.reference_id = ""
        """What `fields["reference"]` stands for."""
        self.notices: dict[str, Notice] = {}
        """By section, so that each is shown beside the control that caused it."""
        self.action_count = self.navigation_count = 0
        self.dialog: Dialog | None = None
        self.strip_files, self.strip_page_index = session.directory.searched_files, 0
        self.thumbnails = ThumbnailCache()
        self._request_ids: dict[tuple[Path, StoredRequest], int] = {}
        self._is_loading_thumbnails = False
        self._widget: Widget | None = None

    @property
    def error(self) -> str:
        """The first error that the page shows."""
        errors = [notice.text for notice in self.notices.values() if notice.is_error]
        return next(
            filter(None, [self.session.job.error, *errors, *(panel.error for panel in self.session.panels)]), ""
        )

    @property
    def strip_page(self) -> list[Item]:
        return self.strip_files[self.strip_page_index * STRIP_PAGE_SIZE :][:STRIP_PAGE_SIZE]

    @property
    def strip_page_count(self) -> int:
        return math.ceil(len(self.strip_files) / STRIP_PAGE_SIZE)

    def set_query_fields(self, reference_id: str, text: str) -> None:
        self.reference_id = reference_id
        self.fields |= {"reference": format_file_id(reference_id), "text": text}

    def get_request_id(self, request: StoredRequest) -> int:
        """The id by which a click names the request that was on show, whatever has happened since."""
        return self._request_ids.setdefault((self.session.store.path, request), len(self._request_ids))

    def get_request(self, request_id: str | int) -> StoredRequest:
        store_path, request = list(self._request_ids)[int(request_id)]
        if store_path != self.session.store.path:
            raise SttError("That belonged to the directory that was open before. Nothing was changed.")
        return request

    def get_widget(self, handle_message: Callable[[dict[str, Any], bytes], None]) -> Widget:
        def on_message(widget: Widget, message: dict[str, Any], buffers: list[bytes] | None) -> None:
            widget.send({})  # without this acknowledgement, the page reports a lost kernel
            handle_message(message, b"".join(buffers or ()))

        with self.session.lock:
            if not self._widget:
                traits = {name: traitlets.Unicode(markup).tag(sync=True) for name, markup in self.sections.items()}
                self._widget = Widget()
                self._widget.add_traits(**traits)
                self._widget.on_msg(on_message)
            return self._widget

    def render(self) -> None:
        with self.session.lock:
            self.thumbnails.missing = []
            self.sections = {name: self._render_section(name) for name in SECTIONS}
            if self._widget:
                with self._widget.hold_sync():
                    for name, markup in self.sections.items():
                        setattr(self._widget, name, markup)
            if not self._is_loading_thumbnails and self._get_thumbnail_batch():
                self._is_loading_thumbnails = True
                self.session.start_thread(self._load_thumbnails)

    def _render_section(self, name: str) -> str:
        markup = getattr(_TEMPLATES.get_template(SECTIONS[name]).module, name)(self, self.session)
        # One byte that is not UTF-8, in any name or message, would break the connection to the browser.
        return escape_controls(markup, f"[{CONTROL_CHARACTERS}]")

    def _get_thumbnail_batch(self) -> list[Item]:
        session = self.session
        next_page = [hit.item for panel in session.panels for _, hit in session.get_page_hits(panel, pages_ahead=1)]
        return self.thumbnails.get_next_batch(next_page)

    def _load_thumbnails(self) -> None:
        with self.session.lock:
            batch = self._get_thumbnail_batch()
        self.thumbnails.load_batch(batch)
        with self.session.lock:
            self._is_loading_thumbnails = False
            self.render()
