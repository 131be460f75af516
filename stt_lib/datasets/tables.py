"""Read and write query tables: a user's benchmark over a directory of images or clips."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stt_lib.datasets.judgements import HEADINGS, RowMerger
from stt_lib.datasets.names import NameResolver, normalize_name
from stt_lib.datasets.spreadsheet import DELIMITED, UNCLOSED, Layout, Row, convert_records, read_rows, write_csv
from stt_lib.errors import DataError, SttError
from stt_lib.media.directories import scan_directory
from stt_lib.storage.migrations import resolve_migrated_path
from stt_lib.types import Benchmark, Item, Query, escape_surrogates

log = logging.getLogger(__name__)

COLUMNS = ("reference", "text", "targets")
_OPTIONAL_COLUMNS = ("id", "candidates", "group", "narration", "relevance")
METRICS = ("R@1", "R@2", "R@3", "R@5", "R@10", "mAP@5", "mAP@10")

Columns = Mapping[str, str | None] | Sequence[str] | str
"""The heading for each role: {"text": "caption"}, ["text=caption"] or "text=caption,targets=answer"."""
GallerySource = str | Path | Iterable[Item]


def read_table(
    table: Path | Iterable[Any],
    gallery: GallerySource,
    media: str = "auto",
    columns: Columns | None = None,
    labels_only: bool = False,
) -> Benchmark:
    """Read a file or records. The gallery holds images or clips, whichever the targets are, and what `media` adds.

    With `labels_only`, the images may be absent.
    """
    headings = _parse_columns(columns)
    relevant_value = ""
    if "==" in headings.get("relevance", ""):
        headings["relevance"], relevant_value = map(str.strip, headings["relevance"].split("==", 1))
    path = table if isinstance(table, Path) else None
    layout = Layout(path or "The table", COLUMNS, _map_headings(headings))
    rows = read_rows(table, COLUMNS, layout.roles) if isinstance(table, Path) else convert_records(table, layout)
    extra_columns = _find_extra_columns(rows, layout, headings)
    images = _ImageResolver(gallery, labels_only)
    if path and path.suffix.lower() in DELIMITED:
        for number, row in rows:
            if any(map(images.contains_row, row.values())):
                raise layout.make_error(number, UNCLOSED)

    merger, omitted_count = RowMerger(layout, extra_columns, images.get_key), 0
    if any("relevance" in row for _, row in rows):
        rows, omitted_count = merger.merge_judgements(rows, relevant_value)
        if not rows:
            raise SttError(f"{layout.source} has no target: no row has the relevance {relevant_value or 1!r}.")
    else:
        if "relevance" not in headings:
            merger.check_extra_columns(rows)
        rows = merger.merge_targets(rows)

    queries = _make_queries(rows, layout, headings, extra_columns, images)
    ranked_ids = {item_id for query in queries for item_id in (*query.targets, *(query.candidates or ()))}
    clip_flags = {images.gallery[item_id].is_clip for item_id in ranked_ids}
    clip_flags |= {"auto": set(), "pictures": {False}, "clips": {True}, "both": {False, True}}[media]
    items = tuple(item for item in images.gallery.values() if item.is_clip in clip_flags)
    return Benchmark(
        name=path.name if path else "",
        source=os.path.abspath(path) if path else "",
        queries=tuple(queries),
        gallery=() if labels_only and images.has_missing else items,  # the directory may hold only a part of it
        metrics=METRICS,
        caveats=(f"{omitted_count:,} with no right answer left out",) if omitted_count else (),
        origins=images.origins,
    )


def write_table(path: Path, queries: Iterable[Query]) -> None:
    rows = [(query.reference.id if query.reference else "", query.text, "|".join(query.targets)) for query in queries]
    write_csv(path, [COLUMNS, *rows])


def normalize_text(text: str) -> str:
    """Return a modification text as a table yields it: in Unicode's NFC, with plain spaces for no-break ones."""
    return re.sub("[\xa0\u2007\u202f]", " ", unicodedata.normalize("NFC", text))


def _parse_columns(columns: Columns | None) -> dict[str, str]:
    """Return the heading for each role that `columns` names. An empty heading means that no column has the role."""
    if not isinstance(columns, Mapping):
        entries = columns.strip("{} ").split(",") if isinstance(columns, str) else columns or ()
        pairs = [re.split("[=:]", entry, maxsplit=1) for entry in entries if entry not in ("", "None")]
        if invalid := [pair[0] for pair in pairs if len(pair) < 2]:
            raise SttError(f"Name a column as ROLE=NAME, such as text=caption, not {invalid[0]!r}.")
        columns = {role.strip("'\" "): None if name.strip() == "None" else name.strip("'\" ") for role, name in pairs}
    roles, headings = (*COLUMNS, *_OPTIONAL_COLUMNS, "task"), {}
    for role, heading in columns.items():
        role = re.sub("^(target|candidate)$", r"\1s", str(role).lower())
        if role not in roles:
            raise SttError(f"{role!r} is not one of {', '.join(roles)}. Put the role first, as in text=caption.")
        headings[role] = "" if heading is None else str(heading).strip()
    return headings


def _map_headings(headings: Mapping[str, str]) -> dict[str, str]:
    """Return the role for each heading in lower case. A column whose role went to another is renamed HEADING_."""
    roles = {heading.lower(): role for role, heading in headings.items() if heading}
    if len(roles) < sum(map(bool, headings.values())):
        raise SttError("One column is named for two roles. Copy it, and name each copy once.")
    defaults = {role: role for role in (*COLUMNS, *_OPTIONAL_COLUMNS)}
    defaults |= {"target": "targets", "candidate": "candidates"}
    if "relevance" not in headings:
        defaults |= dict.fromkeys(HEADINGS, "relevance")
    if "task" in headings:
        defaults["task"] = "task"
    for heading, role in defaults.items():
        roles.setdefault(heading, f"{heading}_" if role in headings else role)
    return roles


def _find_extra_columns(rows: Sequence[Row], layout: Layout, headings: Mapping[str, str]) -> list[str]:
    """Check that the required columns exist, and return those that have no role."""
    if not rows:
        raise SttError(f"{layout.source} has no queries. Add a row below the header.")
    present = dict.fromkeys(name for _, row in rows for name in row)
    for role in ("text", "targets", *(role for role, heading in headings.items() if heading)):
        if role not in present:
            raise SttError(
                f"{layout.source} has no column {headings.get(role) or role!r}; it has {', '.join(present)}. "
                f"Name it, as in `--column {role}=NAME` or columns={{'{role}': 'NAME'}}."
            )
    return [name for name in present if name not in layout.roles.values() or name.endswith("_")]


def _make_queries(
    rows: Sequence[Row], layout: Layout, headings: Mapping[str, str], extra_columns: list[str], images: _ImageResolver
) -> list[Query]:
    ids = {row.get("id", "") for _, row in rows} - {""}
    is_numbered = not ids or (len(ids) < len(rows) and not headings.get("id"))
    if is_numbered and ids:
        log.warning("%s has an empty or repeated id, so its rows are numbered, and ids kept as `id_`.", layout.source)
        rows = [(number, row | {"id_": row.get("id", "")}) for number, row in rows]
        extra_columns = [*extra_columns, "id_"]
    queries: dict[str, Query] = {}
    for number, row in rows:
        query_id = str(len(queries)) if is_numbered else escape_surrogates(row.get("id", ""))
        try:
            if not query_id or query_id in queries:
                raise SttError(
                    f"The id {query_id!r} is {'taken by an earlier row' if query_id else 'empty'}. "
                    "Give each row a unique id, or have them numbered with `--column id=` or columns={'id': None}."
                )
            reference = images.find_item(row["reference"], number) if row.get("reference") else None
            targets, candidates = (images.add_items(row.get(name, ""), number) for name in ("targets", "candidates"))
            if not targets:
                raise SttError("There is no target. Name at least one image, and join several with |.")
            if reference and reference.id in targets:
                raise SttError("The reference is also a target, but it is excluded from its ranking. Name another.")
            queries[query_id] = Query(
                id=query_id,
                reference=reference,
                text=normalize_text(row.get("text", "")),
                narration=row.get("narration", ""),
                targets=targets,
                exclude=(reference.id,) if reference else (),
                candidates=tuple(sorted({*candidates, *targets})) if candidates else None,
                group=row.get("group", ""),
                task=row.get("task", "") if headings.get("task") else "",
                extra={name: escape_surrogates(row.get(name, "")) for name in extra_columns},
            )
        except SttError as error:
            raise layout.make_error(number, str(error)) from None
    return list(queries.values())


class _ImageResolver:
    """Resolves a table's names to items. `origins` has the row that first named each image outside the gallery."""

    def __init__(self, gallery: GallerySource, optional: bool) -> None:
        self._directory = Path.cwd()
        if isinstance(gallery, str | Path):
            self._directory, gallery = Path(os.path.abspath(os.path.expanduser(gallery))), ()
            try:
                gallery = scan_directory(self._directory, "both")
            except DataError:
                if not optional:
                    raise
        items = list(gallery)
        self.gallery = {item.id: item for item in items}
        if conflict := next((item for item in items if item != self.gallery[item.id]), None):
            raise SttError(f"The gallery lists {conflict.id} twice. Give each item a unique id.")
        self.origins: dict[str, str] = {}
        self.has_missing = False
        self._names = NameResolver(self.gallery, self._directory)

    def contains_row(self, cell: str) -> bool:
        """Whether a multi-line cell names several images, as when an unclosed quotation mark has swallowed a row."""
        return "\n" in cell and sum(bool(self._names.find_variants(part)) for part in re.split("[,;\t\n]", cell)) > 1

    def get_key(self, name: str) -> str:
        with suppress(SttError):  # an ambiguous name is reported later, with its row
            if name and (item_id := self._names.find(name)):
                return item_id
        return normalize_name(name)

    def find_item(self, name: str, row_number: int) -> Item:
        if item_id := name if name in self.gallery else self._names.find(name):
            return self.gallery[item_id]
        name = self._names.make_relative(name)
        self.origins.setdefault(escape_surrogates(name), f"row {row_number}")
        path = resolve_migrated_path(Path(os.path.normpath(self._directory / name)))
        self.has_missing |= not os.path.isfile(path)
        return Item(name, path)

    def add_items(self, cell: str, row_number: int) -> tuple[str, ...]:
        """Return the ids that a cell lists. Absent images join the gallery, where the missing-image rule applies."""
        names = [cell] if cell in self.gallery else filter(None, map(str.strip, cell.split("|")))
        items = [self.find_item(name, row_number) for name in names]
        self.gallery.update((item.id, item) for item in items)
        return tuple(dict.fromkeys(item.id for item in items))
