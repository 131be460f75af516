"""The user data of the explorer: labels, edited captions, the history and uploads. Each change is stored at once."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from stt_lib.errors import SttError, escape_controls
from stt_lib.explorer.history import ALIASED, History, QueryText, StoredRequest
from stt_lib.media.images import UnreadableError, load_image
from stt_lib.storage.user_data import UPLOADS_DIRECTORY, create_user_data_directory, get_user_data_directory
from stt_lib.support.files import write_atomically
from stt_lib.types import Item, escape_surrogates

STATE_DIRECTORY = "explorer"


class QueryAnnotations(BaseModel):
    model_config = ALIASED

    reference: str
    text: QueryText
    labels: dict[str, bool] = Field(default_factory=dict, alias="right")
    """Whether each file is a target. A removed label is kept as False, so that a saved table does not restore it."""
    captions: list[str] = []

    @property
    def request(self) -> StoredRequest:
        return StoredRequest(reference=self.reference, text=self.text)


class DirectoryState(BaseModel):
    """The stored file of one directory, as docs/formats.md describes it."""

    model_config = ALIASED

    version: Literal[1] = 1
    directory: str = Field(alias="folder")
    table: str = "queries.csv"
    unsaved: bool = False
    """Whether the labels differ from those in `table`."""
    queries: list[QueryAnnotations] = []
    history: History = Field(default_factory=History, alias="trail")

    @property
    def targets(self) -> dict[StoredRequest, list[str]]:
        """The ids of the targets of each query that has any."""
        targets: dict[StoredRequest, list[str]] = {}
        for query in self.queries:
            if file_ids := [file_id for file_id, is_target in query.labels.items() if is_target]:
                targets.setdefault(query.request, []).extend(file_ids)
        return targets

    def get_annotations(self, request: StoredRequest, create: bool = False) -> QueryAnnotations:
        """Those of `request.base`. Pass `create` to modify them."""
        for query in self.queries:
            if (query.reference, query.text) == (request.reference, request.text):
                return query
        query = QueryAnnotations(reference=request.reference, text=request.text)
        if create:
            self.queries.append(query)
        return query


class StateStore:
    """Reads and writes one directory's state. Several explorers, in any kernels, may share the file."""

    def __init__(self, directory: Path) -> None:
        self.path = get_user_data_directory(STATE_DIRECTORY) / f"{hash_path(directory)}.json"
        self.state = DirectoryState(folder=escape_surrogates(os.path.realpath(directory)))
        self.error = ""
        self._stored_json = ""
        with self.transaction():
            pass

    def set_labels(self, request: StoredRequest, file_ids: list[str], is_target: bool) -> None:
        if not request.text:
            raise SttError("A marked query needs a text. Type one and press Enter, then mark the right results.")
        for name in (request.reference, *file_ids) if is_target else ():
            if escape_controls(name).strip() != name or ("|" in name and name in file_ids):
                raise SttError(f"A query table cannot hold the name {name}. Rename the file, and press Open.")
        with self.transaction() as state:
            state.get_annotations(request, create=True).labels.update(dict.fromkeys(file_ids, is_target))
            state.unsaved = True

    @contextmanager
    def transaction(self) -> Iterator[DirectoryState]:
        """Under a file lock, read the changes of other explorers, and then write those of the block.

        If the file cannot be read or written, it is left as it is, the state changes in memory, and `error` is set.
        """
        lock = FileLock(self.path.with_suffix(".lock"), timeout=5)
        try:
            create_user_data_directory(STATE_DIRECTORY)
            lock.acquire()
            self._read_state()
            self.error = ""
        except (OSError, SttError) as error:
            self._set_error(error)
        try:
            json_before = self.state.model_dump_json()
            yield self.state
            if not self.error and self.state.model_dump_json() != json_before:
                self._write_state()
        finally:
            lock.release()

    def _read_state(self) -> None:
        text = self.path.read_text("utf-8", "replace") if self.path.exists() else ""
        if text and text != self._stored_json:
            try:
                self.state, self._stored_json = DirectoryState.model_validate_json(text), text
            except ValidationError:
                raise SttError(f"{self.path} is damaged, or from a later release. Move it away.") from None

    def _write_state(self) -> None:
        text = self.state.model_dump_json(indent=1, exclude_none=True)
        try:
            with write_atomically(self.path) as temporary_path:
                temporary_path.write_text(text, "utf-8")
            self._stored_json = text
        except SttError as error:
            self._set_error(error)

    def _set_error(self, error: Exception) -> None:
        self.error = f"What you mark now will be lost with this kernel, unless you save it as a table. {error}"


def hash_path(path: Path) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]


def store_upload(name: str, content: bytes) -> Item:
    """Store an uploaded reference as uploads/HASH/NAME, where the history and a saved table can find it later."""
    name = escape_controls(Path(name).name).strip()
    path = create_user_data_directory(UPLOADS_DIRECTORY) / hashlib.sha256(content).hexdigest()[:16] / name
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
        try:
            load_image(Item(name, temporary_path), side=64)
        except UnreadableError as error:
            raise UnreadableError(Path(name), error.reason) from None
    return Item(os.path.abspath(path), path)


def format_file_id(file_id: str) -> str:
    """The id as the page shows it. An upload is shown by its name, and not by its path."""
    path = Path(file_id)
    is_upload = path.parent.parent == get_user_data_directory(UPLOADS_DIRECTORY)
    return f"{path.name} (uploaded)" if is_upload else escape_controls(file_id)
