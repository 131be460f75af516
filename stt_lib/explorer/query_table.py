"""Save a directory's labels as a query table, and load them from one.

A table names images by relative path, and cameras reuse file names, so its content does not tell which directory it
describes. The directory that last saved or loaded a table is therefore recorded as its owner.
"""

import filecmp
import os
from contextlib import suppress
from pathlib import Path

from stt_lib.datasets.spreadsheet import read_rows
from stt_lib.datasets.tables import COLUMNS, read_table, write_table
from stt_lib.errors import SttError, format_names
from stt_lib.explorer.directory import Directory
from stt_lib.explorer.history import StoredRequest
from stt_lib.explorer.state import STATE_DIRECTORY, DirectoryState, hash_path
from stt_lib.storage.user_data import get_user_data_directory
from stt_lib.support.files import write_atomically
from stt_lib.types import Item, Query

type Labels = list[tuple[StoredRequest, str]]
"""Pairs of a query and the id of one of its targets."""


def load_table(path: Path, state: DirectoryState, directory: Directory) -> str:
    """Add the table's labels to `state`, and return a message for the user."""
    labels = _read_labels(path, directory)
    for request, file_id in labels:
        state.get_annotations(request, create=True).labels[file_id] = True
    state.unsaved = len(set(labels)) < sum(map(len, state.targets.values()))
    _set_owner(path, directory)
    return f"Loaded {_format_query_count(len(dict(labels)))}. Choose one under Marked to add to it."


def save_table(path: Path, state: DirectoryState, directory: Directory) -> str:
    """Write the labels of `state` together with those that the file has, and return a message for the user."""
    if path.suffix.lower() != ".csv":
        raise SttError(f"The table is saved as CSV. Give a name that ends in .csv, not {path.name}.")
    if path.resolve().is_relative_to(directory.path.resolve()):
        raise SttError(f"{path} is inside the image directory, which is never written to. Choose another path.")
    if path.exists():
        try:
            _merge_table(path, state, directory)
        except SttError as error:
            raise SttError(f"Not saved: {path.name} already exists, so choose another name. {error}") from None
    elif not state.targets:
        raise SttError("Nothing is marked. Press ✓ on the right results, then save.")
    queries = []
    for request, file_ids in state.targets.items():
        reference = Item(request.reference, directory.path / request.reference) if request.reference else None
        queries.append(Query(text=request.text, reference=reference, targets=tuple(file_ids)))
    write_table(path, queries)
    state.unsaved = False
    _set_owner(path, directory)
    if not queries:
        return "Saved. Nothing is marked any more, so the table is empty."
    message = f"Saved {_format_query_count(len(queries))}."
    if missing_ids := find_missing_files(state, directory):
        message += f" No longer in the directory, so not scored: {format_names(missing_ids)}."
    return message


def find_missing_files(state: DirectoryState, directory: Directory) -> list[str]:
    """The ids of the labelled references and targets that are absent or unreadable."""
    file_ids = [file_id for request, targets in state.targets.items() for file_id in (request.reference, *targets)]
    return [file_id for file_id in dict.fromkeys(file_ids) if file_id and not directory.has_file(file_id)]


def _merge_table(path: Path, state: DirectoryState, directory: Directory) -> None:
    """Add the labels of this directory's own table to `state`, except for those that the user has removed."""
    rows = read_rows(path, COLUMNS)
    if any(cell for _, row in rows for column, cell in row.items() if column not in COLUMNS):
        raise SttError("It has further columns, which would be lost.")
    labels = _read_labels(path, directory) if rows else []
    has_new_labels = any(file_id not in state.get_annotations(request).labels for request, file_id in labels)
    if has_new_labels and _get_owner(path) != directory.path.resolve():
        raise SttError("It was not saved from this directory. If it is about these images, press Load first.")
    for request, file_id in labels:
        state.get_annotations(request, create=True).labels.setdefault(file_id, True)


def _read_labels(path: Path, directory: Directory) -> Labels:
    """Raises if the table is about the images of another directory."""
    labels = []
    for query in read_table(path, directory.path, "both").queries:
        request = StoredRequest(reference=query.reference.id if query.reference else "", text=query.text)
        labels += [(request, file_id) for file_id in query.targets]
    present_ids = {file_id for _, file_id in labels if directory.has_file(file_id)}
    if not present_ids:
        raise SttError(f"{path.name} is about other images. Open their directory, or choose another table.")
    if (owner := _get_owner(path)) and owner != directory.path.resolve():
        _, different_ids, _ = filecmp.cmpfiles(owner, directory.path, sorted(present_ids), shallow=False)
        if different_ids:
            raise SttError(f"{path.name} is about the images of {owner}, where {different_ids[0]} is another image.")
    return labels


def _get_owner(table: Path) -> Path | None:
    owner_file = _get_owner_file(table)
    return Path(os.fsdecode(owner_file.read_bytes())) if os.path.exists(owner_file) else None


def _set_owner(table: Path, directory: Directory) -> None:
    # If the user data cannot be written, `StateStore.error` reports that.
    with suppress(SttError), write_atomically(_get_owner_file(table)) as temporary_path:
        temporary_path.write_bytes(os.fsencode(directory.path.resolve()))


def _get_owner_file(table: Path) -> Path:
    return get_user_data_directory(STATE_DIRECTORY) / f"{hash_path(table)}.owner"


def _format_query_count(count: int) -> str:
    return f"{count:,} {'query' if count == 1 else 'queries'}"
