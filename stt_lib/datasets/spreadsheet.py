"""Read and write rows of text in CSV, Excel and JSON files. No cell is parsed as a number or a missing value."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from stt_lib.errors import SttError, format_names, summarize_error
from stt_lib.support.files import write_atomically
from stt_lib.types import escape_surrogates

MAX_BYTES = 256 * 2**20
MAX_ROWS = 200_000
DELIMITED = (".csv", ".tsv", ".txt")
SUFFIXES = (*DELIMITED, ".json", ".jsonl", ".ndjson", ".xlsx")
UNCLOSED = "a quotation mark is not closed where its cell ends. Close it, or double it."
_MAX_HEADER_ROW = 100
_FORMULA = r"'*[=+\-@\t\r]"
_TEXT_COLUMNS = ("text", "narration")

Row = tuple[int, dict[str, str]]
"""A row's number as an editor shows it, and its cells by column name."""


@dataclass(frozen=True)
class Layout:
    """The columns that a reader expects."""

    source: str | Path
    required: Sequence[str]
    roles: Mapping[str, str]
    """The reader's name for a column, by its heading in lower case. Any other column keeps its heading."""

    def get_name(self, heading: object) -> str:
        stripped = escape_surrogates(heading).strip(" \t\n\xa0\ufeff")
        return self.roles.get(stripped.lower(), stripped)

    def parse_header(self, header: Iterable[object]) -> list[str]:
        names = list(map(self.get_name, header))
        if duplicates := [name for name, count in Counter(map(str.lower, names)).items() if name and count > 1]:
            raise SttError(f"{self.source} has two columns called {duplicates[0]!r}. Rename one.")
        return names

    def is_header(self, cells: Iterable[object]) -> bool:
        return set(self.required) <= set(map(self.get_name, cells))

    def make_header_error(self) -> SttError:
        headings = {name: heading for heading, name in reversed(list(self.roles.items()))}
        expected = ", ".join(headings.get(name, name) for name in self.required)
        hint = ", or map your headings, as in `--column text=caption`" if "text" in self.required else ""
        return SttError(f"{self.source} has no header row that names the columns {expected}. Add one{hint}.")

    def make_error(self, row_number: int, cause: str) -> SttError:
        return SttError(f"{self.source}, row {row_number}: {cause}")


def read_rows(path: Path, required: Collection[str], roles: Mapping[str, str] | None = None) -> list[Row]:
    """Return the rows below the first row that names the `required` columns."""
    layout = Layout(path, list(required), roles or {name: name for name in required})
    readers = {".xlsx": _read_excel, ".json": _read_json_list, ".jsonl": _read_json_lines, ".ndjson": _read_json_lines}
    try:
        _check_size(path, path.stat().st_size)
        return _collect_rows(readers.get(path.suffix.lower(), _read_delimited)(path, layout), layout)
    except UnicodeDecodeError:
        raise SttError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as .xlsx.") from None
    except OSError as error:
        raise SttError(f"Cannot read the table {path}: {error.strerror}. Check the path.") from None


def convert_records(records: Iterable[Any], layout: Layout) -> list[Row]:
    """Convert dicts, or lists that hold just the required columns, to rows."""
    return _collect_rows(_flatten_records(enumerate(records, 1), layout), layout)


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return CSV in which no text can run as a formula. `read_rows` undoes the escaping."""
    csv.writer(file := io.StringIO()).writerows(
        [f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell for cell in row] for row in rows
    )
    return escape_surrogates(file.getvalue())


def unescape_cell(cell: str) -> str:
    return cell[1:] if re.match(f"'{_FORMULA}", cell) else cell


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(format_csv(rows).encode())


def _collect_rows(rows: Iterator[Row], layout: Layout) -> list[Row]:
    if len(collected := list(islice(rows, MAX_ROWS + 1))) > MAX_ROWS:
        raise SttError(f"{layout.source} has more than {MAX_ROWS:,} rows. Split it.")
    return collected


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise SttError(f"{path} holds more than {MAX_BYTES // 2**20} MB. Split it.")


def _read_delimited(path: Path, layout: Layout) -> Iterator[Row]:
    file = io.StringIO(path.read_text(encoding="utf-8-sig"))
    # The separator is the one that yields a header. Each line is parsed alone, so a title cannot swallow the header.
    for number, line in enumerate(islice(file, _MAX_HEADER_ROW), 1):
        for separator in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if layout.is_header(header):
                names = layout.parse_header(header)
                return _make_rows(layout, names, _parse_delimited(file.read(), number + 1, separator, names, layout))
    raise layout.make_header_error()


def _parse_delimited(
    text: str, number: int, separator: str, names: list[str], layout: Layout
) -> Iterator[tuple[int, list[str]]]:
    """The csv module would drop the quotation marks of `"STOP" on the sign`, and let an unclosed one run on."""
    sep = re.escape(separator)
    quoted_pattern = r' *+"(?P<quoted>(?:[^"]++|"")*+)" *+'
    bare_pattern = rf'(?P<bare>(?! *")[^{sep}\n]*+| *+"[^"{sep}\n]*+"[^{sep}\n]++)'
    cell_pattern = re.compile(rf"(?:{quoted_pattern}|{bare_pattern})(?P<end>{sep}|\n|\Z)")
    file_name_pattern = re.compile(rf"\S\.3?[a-zA-Z]\w{{1,3}} *[{sep}\n]")
    offset = 0
    while offset < len(text):
        cells: list[str] = []
        row_start, indented, end = offset, [], separator
        while end == separator:
            match = cell_pattern.match(text, offset)
            quoted = match and match["quoted"]
            # Two stray marks make one valid cell of all that lies between them, including the names of images.
            if not match or (quoted and "\n" in quoted and separator in quoted and file_name_pattern.search(quoted)):
                raise layout.make_error(number, UNCLOSED)
            if quoted is None and match["bare"].startswith(" ") and match["bare"].strip():
                indented.append(len(cells))
            cells.append(unescape_cell(match["bare"] if quoted is None else quoted.replace('""', '"')))
            offset, end = match.end(), match["end"]
        _check_overflow(cells, indented if separator in ",;" else [], names, layout, number)
        yield number, cells
        number += text.count("\n", row_start, offset)


def _check_overflow(cells: list[str], indented: list[int], names: list[str], layout: Layout, number: int) -> None:
    """Refuse unquoted text that runs on into the next column. `indented` indexes the cells that begin with a space."""
    advice = "Quote any text that holds the separator. If the cell is meant, name its column and put no space before it"
    if any(map(str.strip, cells[len(names) :])):
        raise layout.make_error(number, f"more cells than columns. {advice}.")
    for index, (previous, name, cell) in enumerate(zip(["", *names], names, cells, strict=False)):
        follows_text = previous in _TEXT_COLUMNS and indented == [index] and name not in layout.required
        if cell.strip() and (follows_text or (previous and not name)):
            raise layout.make_error(number, f"{cell.strip()[:40]!r} looks like the rest of the cell before. {advice}.")


def _read_excel(path: Path, layout: Layout) -> Iterator[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(entry.file_size for entry in archive.infolist()))
        workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        tables = {}
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs record a wrong size
            rows = enumerate((list(map(_format_cell, row)) for row in sheet.iter_rows(values_only=True)), 1)
            if header := next((row for _, row in islice(rows, _MAX_HEADER_ROW) if layout.is_header(row)), None):
                tables[sheet.title] = _make_rows(layout, layout.parse_header(header), rows)
        if len(tables) > 1:
            raise SttError(f"{path} has a table on several sheets ({', '.join(tables)}). Keep one.")
        if not tables:
            raise layout.make_header_error()
        yield from tables.popitem()[1]
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise SttError(f"{path} is not an Excel workbook ({summarize_error(error)}). Save it again as .xlsx.") from None


def _read_json_lines(path: Path, layout: Layout) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(path.read_text(encoding="utf-8-sig")), 1):
        try:
            record = json.loads(line, object_pairs_hook=_reject_duplicate_keys) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            advice = "Put one whole object on each line."
            raise layout.make_error(number, f"this is not a JSON object ({summarize_error(error)}). {advice}") from None
        yield from _flatten_records([(number, record)], layout)


def _read_json_list(path: Path, layout: Layout) -> Iterator[Row]:
    text = path.read_text(encoding="utf-8-sig")
    try:
        content = json.loads(text, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        advice = "Correct it or, if it has an object on each line, name it .jsonl."
        raise SttError(f"{path} is not valid JSON ({summarize_error(error)}). {advice}") from None
    values = content.values() if isinstance(content, dict) else [content]
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) != 1:
        raise SttError(f"{path} must hold one list, with an object for each row.")
    return _flatten_records(enumerate(lists[0], 1), layout)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return record


def _flatten_records(records: Iterable[tuple[int, Any]], layout: Layout) -> Iterator[Row]:
    for number, record in records:
        if isinstance(record, list | tuple) and len(record) == len(layout.required):
            names, values = list(layout.required), list(record)
        elif isinstance(record, Mapping):
            names, values = layout.parse_header(record), list(record.values())
        else:
            expected = format_names(list(layout.required))
            raise layout.make_error(number, f"this is not a JSON object or a dict. Give {expected}.")
        cells = []
        for name, value in zip(names, values, strict=True):
            parts = value.tolist() if hasattr(value, "tolist") else value
            parts = parts if isinstance(parts, list | tuple | set) else [parts]
            if not any(isinstance(part, list | tuple | Mapping) for part in parts):
                cells.append((" and " if name in _TEXT_COLUMNS else "|").join(filter(None, map(_format_cell, parts))))
            elif name in layout.roles.values():
                raise layout.make_error(number, f"{name} is nested. Give text, or a plain list.")
            else:
                cells.append("")  # a cell cannot hold a nested value, and nothing reads this column
        yield from _make_rows(layout, names, [(number, cells)])


def _make_rows(layout: Layout, names: list[str], rows: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
    """Pair cells with column names. Skip empty rows, and repeats of the header."""
    for number, cells in rows:
        row = {name: cell.strip() for name, cell in zip(names, cells + [""] * len(names), strict=False) if name}
        if any(row.values()) and not all(layout.get_name(cell).lower() == name.lower() for name, cell in row.items()):
            yield number, row


def _format_cell(value: Any) -> str:
    if pd.isna(value) is True:  # None, NaN, NA or NaT
        return ""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)  # NaN turns integers into floats
