"""Merge the rows of a table that belong to one query: a row for each target, or a row for each judged image."""

import unicodedata
from collections.abc import Callable, Sequence

from stt_lib.datasets.spreadsheet import Layout, Row

HEADINGS = ("relevance", "relevant", "rel", "is_relevant", "judgement", "judgment", "qrel")
"""A column with one of these headings says whether the row's image is a target."""
_BOOLEANS = dict.fromkeys(("yes", "y", "true", "relevant"), True)
_BOOLEANS |= dict.fromkeys(("no", "n", "false", "irrelevant", "not relevant"), False)
_QUERY_COLUMNS = ("text", "narration", "candidates", "group", "task")
_MAX_GRADES = 10


class RowMerger:
    """`extra_columns` are those with no role. `get_image_key` gives all spellings of an image's name one key."""

    def __init__(self, layout: Layout, extra_columns: Sequence[str], get_image_key: Callable[[str], str]) -> None:
        self._layout, self._extra_columns, self._get_image_key = layout, extra_columns, get_image_key

    def check_extra_columns(self, rows: Sequence[Row]) -> None:
        """Refuse a column that differs between the rows of one query, since it may hold relevance judgements."""
        columns = [name for name in self._extra_columns if name != "id_"]
        value_counts = {name: len({row.get(name, "") for _, row in rows}) for name in columns}
        for group in self._group_rows(rows, _QUERY_COLUMNS):  # not by id, which may only number the rows
            if _has_variation(group, "id") and not _has_variation(group, "targets"):
                continue
            names = [name for name in columns if _has_variation(group, name)]
            if all("|" in row.get("targets", "") for _, row in group):  # whole queries, which a description may split
                names = [name for name in names if value_counts[name] <= _MAX_GRADES]
            if names:
                name = min(names, key=value_counts.__getitem__)  # judgements have few distinct values
                values = list(dict.fromkeys(row.get(name, "") for _, row in group))
                raise self._layout.make_error(
                    group[1][0],
                    f"this is the same query as row {group[0][0]}, and its rows disagree in the column "
                    f"{' and '.join(map(repr, names))}. If {name!r} ({values[0]!r:.40}, {values[1]!r:.40}) says which "
                    f"images are targets, pass `--column relevance={name}==VALUE` with the VALUE that marks a target "
                    f"(in Python, columns={{'relevance': '{name}==VALUE'}}). If every row names a target, pass "
                    "`--column relevance=` (columns={'relevance': None}).",
                )

    def merge_targets(self, rows: Sequence[Row]) -> list[Row]:
        """Merge the rows of a table with no relevance column. A query that is repeated exactly counts twice."""
        merged = []
        for query_rows in self._group_rows(rows, ("id", *_QUERY_COLUMNS)):
            has_id = query_rows[0][1].get("id")  # without an id, an extra column may tell two queries apart
            for group in [query_rows] if has_id else self._group_rows(query_rows, self._extra_columns):
                merged += [self._join_rows(group)] if _has_variation(group, "targets") else group
        return sorted(merged, key=lambda row: row[0])

    def merge_judgements(self, rows: Sequence[Row], relevant_value: str) -> tuple[list[Row], int]:
        """Merge the relevant rows of each query. Also return the number of queries that have none."""
        groups = self._group_rows(rows, ("id", *_QUERY_COLUMNS))
        first_rows: dict[str, int] = {}
        merged = []
        for group in groups:
            number, row = group[0]
            if row.get("id") and first_rows.setdefault(row["id"], number) != number:
                cause = f"this has the id of row {first_rows[row['id']]}, but is another query"
                raise self._layout.make_error(number, f"{cause}. Make the two agree, or give each query a unique id.")
            if relevant_rows := self._filter_relevant(group, relevant_value):
                merged.append(self._join_rows(relevant_rows))
        return merged, len(groups) - len(merged)

    def _group_rows(self, rows: Sequence[Row], columns: Sequence[str]) -> list[list[Row]]:
        """Group by the reference and by `columns`."""
        groups: dict[tuple[str, ...], list[Row]] = {}
        for number, row in rows:
            cells = (_normalize_cell(row.get(name, "")) for name in columns)
            groups.setdefault((self._get_image_key(row.get("reference", "")), *cells), []).append((number, row))
        return list(groups.values())

    def _filter_relevant(self, rows: Sequence[Row], relevant_value: str) -> list[Row]:
        judgements: dict[str, bool] = {}
        relevant_rows = []
        for number, row in rows:
            cell = row.get("relevance", "")
            if (is_relevant := _parse_relevance(cell, relevant_value)) is None:
                raise self._layout.make_error(
                    number,
                    f"the relevance {cell!r} does not say whether the image is a target. Write 1 or 0, or name the "
                    "value that marks a target with `--column relevance=NAME==VALUE`. If the column means something "
                    "else, pass `--column relevance=`.",
                )
            for name in filter(None, map(str.strip, row.get("targets", "").split("|"))):
                if judgements.setdefault(self._get_image_key(name), is_relevant) != is_relevant:
                    raise self._layout.make_error(number, f"an earlier row judges {name} otherwise. Keep one.")
            if is_relevant:
                relevant_rows.append((number, row))
        return relevant_rows

    def _join_rows(self, rows: Sequence[Row]) -> Row:
        number, joined = rows[0][0], dict(rows[0][1])
        for name in ("targets", *self._extra_columns):
            joined[name] = "|".join(dict.fromkeys(row[name] for _, row in rows if row.get(name)))
        return number, joined


def _normalize_cell(cell: str) -> str:
    """Remove differences in Unicode form and in white space."""
    return " ".join(unicodedata.normalize("NFKC", cell).split())


def _has_variation(rows: Sequence[Row], column: str) -> bool:
    return len({_normalize_cell(row.get(column, "")) for _, row in rows}) > 1


def _parse_relevance(cell: str, relevant_value: str = "") -> bool | None:
    """Return None if the cell is not understood. If `relevant_value` is given, every other value is False.

    >>> [_parse_relevance(cell) for cell in ("1.00", "No", "-1", "2", "")], _parse_relevance("Wahr", "WAHR")
    ([True, False, False, None, None], True)
    """
    if relevant_value:
        return _normalize_cell(cell).casefold() == _normalize_cell(relevant_value).casefold()
    try:
        return {1.0: True, 0.0: False, -1.0: False}.get(float(cell.replace(",", ".")))
    except ValueError:
        return _BOOLEANS.get(cell.lower())
