"""The handler of each message from the page.

A message holds the action's name, the page's named fields, and the data-* attributes of its source and the ancestors.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stt_lib.errors import SttError, escape_controls
from stt_lib.explorer.commands import make_commands
from stt_lib.explorer.dialogs import Dialog, fill_explanation, fill_viewer
from stt_lib.explorer.directory import Directory, strip_quotes
from stt_lib.explorer.history import StoredRequest
from stt_lib.explorer.indexing import format_error
from stt_lib.explorer.page import Notice, Page
from stt_lib.explorer.panels import Panel
from stt_lib.explorer.query_table import load_table, save_table
from stt_lib.explorer.state import DirectoryState, format_file_id, store_upload
from stt_lib.explorer.thumbnails import ThumbnailCache
from stt_lib.types import escape_surrogates

type Message = dict[str, Any]
_NOTICE_SECTIONS = {"open": "directory", "select_media": "directory", "save": "labels", "load": "labels"}


class Actions:
    def __init__(self, page: Page) -> None:
        self.page, self.session = page, page.session
        self._upload_buffer = bytearray()

    def handle_message(self, message: Message, content: bytes = b"") -> None:
        """Run the handler, and render the page with its notice or its error."""
        page, action = self.page, message["action"]
        section = _NOTICE_SECTIONS.get(action, "query")
        with self.session.lock:
            page.notices, page.action_count = {}, page.action_count + 1
            try:
                if notice := getattr(self, f"_on_{action}")(message | {"content": content}):
                    page.notices[section] = notice
            except Exception as error:  # an error in a widget reaches no cell
                page.notices[section] = Notice(format_error(error), is_error=True)
            page.render()

    def _get_request(self, message: Message) -> StoredRequest:
        return self.page.get_request(message["request"])

    def _get_panel(self, message: Message) -> Panel:
        return self.session.panels[int(message["panel"])]

    def _get_file_id(self, message: Message) -> str:
        return self.session.directory.get_file(message["name"]).id

    # The directory

    def _on_open(self, message: Message) -> None:
        self.page.fields["directory"] = message["directory"]
        self._open_directory(strip_quotes(message["directory"]) or str(self.session.directory.path))

    def _on_select_media(self, message: Message) -> None:
        self._open_directory(str(self.session.directory.path), message["value"])

    def _open_directory(self, path: str, media: str = "") -> None:
        previous_store = self.session.store
        self.session.open_directory(path, media)
        self.page.thumbnails = ThumbnailCache()
        self._on_filter_files({"value": ""})
        if self.session.store is not previous_store:
            self._restore_request(StoredRequest())

    def _on_stop(self, message: Message) -> None:
        job = self.session.job
        if int(message["job"]) == job.id and job.is_running:
            job.is_stopped = True

    def _on_resume(self, message: Message) -> None:
        if not self.session.job.is_running:
            self.session.start_indexing(all_views="deepen" in message)

    def _on_filter_files(self, message: Message) -> None:
        page, pattern = self.page, message["value"].strip().casefold()
        page.fields["filter"], page.strip_page_index = message["value"], 0
        files = self.session.directory.searched_files
        page.strip_files = [file for file in files if pattern in escape_controls(file.id).casefold()]

    def _on_set_strip_page(self, message: Message) -> None:
        self.page.strip_page_index = _parse_page_index(message, self.page.strip_page_index, self.page.strip_page_count)

    # The request and the history

    def _on_search(self, message: Message) -> None:
        reference = message["reference"]
        if reference == format_file_id(self.page.reference_id):  # the box shows an upload's name, not its path
            reference = self.page.reference_id
        self.page.set_query_fields(reference, message["text"])
        self.session.search(reference, message["text"])

    def _on_set_reference(self, message: Message) -> None:
        self._on_search(message | {"reference": message["name"]})

    def _on_use_result(self, message: Message) -> None:
        """The text is cleared, since it was about the previous reference."""
        self._on_search({"reference": message["name"], "text": ""})

    def _on_upload(self, message: Message) -> None:
        """An upload that is a copy of a gallery image is replaced by that image."""
        self._upload_buffer[message["start"] :] = message["content"]
        if message["isLast"]:
            content, self._upload_buffer = bytes(self._upload_buffer), bytearray()
            upload, directory = store_upload(message["name"], content), self.session.directory
            file_id, _ = directory.gallery.find_group(upload, directory.models.file_metadata)
            self._on_search(message | {"reference": file_id or upload.id})

    def _on_correct(self, message: Message) -> None:
        corrections = {message["field"]: escape_surrogates(message["value"].strip())}
        self.session.correct_request(self._get_request(message), **corrections)

    def _on_reset_corrections(self, message: Message) -> None:
        self.session.correct_request(self._get_request(message), subject="", positive_text=None, negative_text=None)

    def _on_set_feedback(self, message: Message) -> None:
        is_liked = {"like": True, "unlike": False, "": None}[message["feedback"]]
        with self.session.store.transaction() as state:
            state.history.set_feedback(self._get_request(message), self._get_file_id(message), is_liked)

    def _on_refine(self, message: Message) -> None:
        request = self._get_request(message)
        self.session.submit_request(request.with_feedback(self.session.state.history.get_feedback(request)))

    def _on_remove_feedback(self, message: Message) -> None:
        self.session.submit_request(self._get_request(message).with_feedback({self._get_file_id(message): None}))

    def _on_step_history(self, message: Message) -> None:
        if request := self.session.state.history.get_neighbour(self.session.stored_request, int(message["step"])):
            self._restore_request(request)

    def _on_restore_request(self, message: Message) -> None:
        self._restore_request(self.page.get_request(message["value"]))

    def _restore_request(self, request: StoredRequest) -> None:
        self.page.set_query_fields(request.reference, request.text)
        self.page.navigation_count += 1
        self.session.restore_request(request)

    # The methods and their results

    def _on_set_captions(self, message: Message) -> None:
        self.session.set_captions(self._get_request(message), message["value"])

    def _on_select_method(self, message: Message) -> None:
        self.session.select_method(self._get_panel(message), message["value"])

    def _on_set_parameter(self, message: Message) -> None:
        value = f"{10 ** float(message['value']):.2g}" if "logarithmic" in message else message["value"].strip()
        self.session.set_parameter(self._get_panel(message), message["name"], value)

    def _on_set_page(self, message: Message) -> None:
        self.session.set_page(_parse_page_index(message, self.session.page_index, self.session.page_count))

    def _on_explain(self, message: Message) -> None:
        panel, name = self._get_panel(message), message["name"]
        is_current = not panel.status and self._get_request(message) == self.session.stored_request
        if not (is_current and panel.result and (ranked_hit := panel.result.find_hit(name))):
            raise SttError("The results changed meanwhile. Press Why again.")
        rank, hit = ranked_hit
        dialog = Dialog(f"Why {panel.result.method.name} chose {name} as #{rank}", name)
        self._open_dialog(dialog, partial(fill_explanation, dialog, panel.result, hit))

    def _on_view(self, message: Message) -> None:
        """The page follows the viewer through the ranking."""
        name, session = message["name"], self.session
        dialog, item = Dialog(format_file_id(name), name, is_viewer=True), session.directory.get_file(name)
        result = self._get_panel(message).result if message.get("panel", "") != "" else None
        if result and (ranked_hit := result.find_hit(name)):
            dialog.rank, dialog.panel_index, item = ranked_hit[0], int(message["panel"]), ranked_hit[1].item
            if (page_index := (dialog.rank - 1) // session.page_size) != session.page_index:
                session.set_page(page_index)
        start = float(message["start"]) if "start" in message else None
        self._open_dialog(dialog, partial(fill_viewer, dialog, item, start))

    def _open_dialog(self, dialog: Dialog, fill_dialog: Callable[[], None]) -> None:
        def run_task() -> None:
            try:
                fill_dialog()
            except Exception as error:  # an error on this thread reaches no cell
                dialog.text = format_error(error)
            self.page.render()

        self.page.dialog = dialog
        self.session.start_thread(run_task)

    def _on_close_dialog(self, _: Message) -> None:
        self.page.dialog = None

    # Labels and the query table

    def _on_set_label(self, message: Message) -> None:
        """Duplicates are labelled together. A target also counts as positive relevance feedback."""
        is_target = "relevant" in message
        file_ids = self.session.directory.get_duplicate_ids(message["name"])
        self.session.store.set_labels(self._get_request(message), file_ids, is_target)
        self._on_set_feedback(message | {"feedback": "like" if is_target else ""})

    def _on_load(self, message: Message) -> Notice:
        return Notice(self._use_table(message, load_table))

    def _on_save(self, message: Message) -> Notice:
        session, summary = self.session, self._use_table(message, save_table)
        if not session.state.targets:
            return Notice(summary)
        pending_notice = Notice(f"{summary} Preparing the command that scores it…")

        def run_task() -> None:
            try:
                explanation, commands = make_commands(_parse_table_path(message), session)
                notice = Notice(f"{summary} {explanation}", commands)
            except Exception as error:  # an error on this thread reaches no cell
                notice = Notice(f"{summary} {format_error(error)}", is_error=True)
            with session.lock:
                if self.page.notices.get("labels") is pending_notice:
                    self.page.notices["labels"] = notice
                    self.page.render()

        session.start_thread(run_task)
        return pending_notice

    def _use_table(self, message: Message, operation: Callable[[Path, DirectoryState, Directory], str]) -> str:
        """The table becomes the one that "Saved" refers to only if `operation` succeeds."""
        with self.session.store.transaction() as state:
            summary = operation(_parse_table_path(message), state, self.session.directory)
            state.table = escape_surrogates(message["table"])
        return summary


def _parse_table_path(message: Message) -> Path:
    return Path(os.path.abspath(os.path.expanduser(strip_quotes(message["table"]))))


def _parse_page_index(message: Message, current_index: int, page_count: int) -> int:
    """The 0-based page after a step, or for a typed 1-based number."""
    index = current_index + int(message["step"]) if "step" in message else int(float(message["value"] or 1)) - 1
    return max(0, min(page_count - 1, index))
