"""LaTeX tables that fit a two-column paper and require only the booktabs package."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from stt_lib.report.tex_text import TOKEN_PATTERN, escape_text, estimate_width, replace_unsupported, wrap_text

_COLUMN_WIDTH, _PAGE_WIDTH = 226, 462  # points: slightly less than one column of a two-column article, and than both
_COLUMN_GAP = 7  # points
_MIN_WRAP_WIDTH = 90  # points to which a text column may be wrapped before a wider layout is tried
_LINES_PER_PAGE = 44  # below a long caption
_NUMBER_PATTERN = re.compile(r"([-+<]?\d[\d,]*)(\.\d+)?(?: (\[[-+]?[\d.]+, [-+]?[\d.]+\]))?")
# On a narrower page, graphicx shrinks the table. Without graphicx, the table is centred.
_PREAMBLE = (
    rf"\centering\footnotesize\setlength{{\tabcolsep}}{{{_COLUMN_GAP / 2:g}pt}}"
    r"\providecommand{\resizebox}[3]{\makebox[#1]{#3}}"
)
_SHRINK_TO_FIT = r"\ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi"


class _TextColumn:
    """A column of text, which wraps to the `width` that the layout assigns."""

    def __init__(self, heading: str, cells: list[str]) -> None:
        self.heading, self.cells = heading, cells
        self.min_width = max(map(estimate_width, TOKEN_PATTERN.findall(" ".join([heading, *cells]))), default=1)
        self._longest_cell_width = max(map(estimate_width, cells), default=0)
        self.max_width = max(self.min_width, self._longest_cell_width)

    def format_spec(self, width: float) -> str:
        return f"p{{{width:.1f}pt}}" if self._longest_cell_width > width + 0.1 else "l"

    def format_heading(self, width: float) -> str:
        return _format_heading(self.heading, width, "l")

    def format_cell(self, row: int, width: float) -> tuple[str, str]:
        text = escape_text(self.cells[row])
        return text if self.format_spec(width) == "l" else rf"\raggedright{{}}{text}", ""


class _NumberColumn:
    """A column of numbers, aligned on the decimal point. An interval is beside its number or, if `stacked`, below."""

    def __init__(self, heading: str, cells: list[str], bold: Sequence[bool], stacked: bool) -> None:
        parts = [match.groups("") if (match := _NUMBER_PATTERN.fullmatch(cell)) else ("", "", "") for cell in cells]
        longest_fraction = max((fraction for _, fraction, _ in parts), key=len)
        self.heading, self.numbers = heading, []
        for (integer, fraction, _), is_bold in zip(parts, bold, strict=True):
            number = _format_signs(integer + fraction)
            number = rf"\textbf{{{number}}}" if is_bold else number
            padding = re.sub(r"\d", "0", longest_fraction[len(fraction) :])
            self.numbers.append(rf"{number}\phantom{{{padding}}}" if integer and padding else number)
        self.intervals = [interval.replace("+", "") for _, _, interval in parts]
        self.is_split = any(self.intervals) and not stacked  # into two LaTeX columns

        bold_width = 1.1 * max(_estimate_number_width(integer + longest_fraction) for integer, _, _ in parts)
        interval_width = 0.8 * max(map(_estimate_number_width, self.intervals))
        cell_width = max(bold_width, interval_width) if stacked else bold_width + 2 + interval_width
        self.min_width = self.max_width = max([cell_width, *map(estimate_width, TOKEN_PATTERN.findall(heading))])

    def format_spec(self, width: float) -> str:
        return r"r@{\,}l" if self.is_split else "r"

    def format_heading(self, width: float) -> str:
        if self.is_split:
            return rf"\multicolumn{{2}}{{c}}{{{_format_heading(self.heading, width, 'c')}}}"
        return _format_heading(self.heading, width, "r")

    def format_cell(self, row: int, width: float) -> tuple[str, str]:
        """Return the cell, and the content of the line below it."""
        interval = self.intervals[row] and rf"{{\fontsize{{6}}{{7}}\selectfont {_format_signs(self.intervals[row])}}}"
        return (f"{self.numbers[row]} & {interval}", "") if self.is_split else (self.numbers[row], interval)


type _Column = _TextColumn | _NumberColumn


def format_booktabs(table: pd.DataFrame, caption: str, label: str, bold: np.ndarray, key_column_count: int) -> str:
    """Format a table of strings as floats: in one column of the page if it fits, and otherwise across both.

    What is still too wide or too long continues in another block, which repeats the first `key_column_count` columns.
    """
    columns, max_width = _choose_layout(table.map(replace_unsupported).rename(columns=replace_unsupported), bold)
    pages, used_lines = [list[str]()], 0
    for block in _split_columns(columns, key_column_count, max_width):
        for tabular, line_count in _format_tabulars(block, len(table), max_width):
            if used_lines and used_lines + line_count > _LINES_PER_PAGE:
                pages, used_lines = [*pages, []], 0
            pages[-1].append(tabular)
            used_lines += line_count
    key = re.sub(r"[^A-Za-z0-9_.:+-]+", "-", label.encode("ascii", "backslashreplace").decode())
    title = rf"\caption{{{escape_text(replace_unsupported(caption))}}}" + (rf"\label{{tab:{key}}}" if label else "")
    titles = [title, *[r"\addtocounter{table}{-1}\caption[]{Continued.}"] * (len(pages) - 1)]
    environment, separator = "table" if max_width == _COLUMN_WIDTH else "table*", "\\par\\medskip\n"
    return "".join(
        f"\\begin{{{environment}}}\n{title}\n\\smallskip\n{_PREAMBLE}\n{separator.join(page)}\\end{{{environment}}}\n"
        for title, page in zip(titles, pages, strict=True)
    )


def are_numbers(cells: Sequence[str]) -> bool:
    return any(cells) and all(_NUMBER_PATTERN.fullmatch(cell) for cell in cells if cell)


def _choose_layout(table: pd.DataFrame, bold: np.ndarray) -> tuple[list[_Column], int]:
    """Return the columns and the width of the narrowest layout that fits, or else of the most compact one."""
    contents = [(str(heading), list(cells)) for heading, cells in table.items()]
    for max_width, stacked in ((_COLUMN_WIDTH, False), (_PAGE_WIDTH, False), (_PAGE_WIDTH, True)):
        columns: list[_Column] = [
            _NumberColumn(heading, cells, is_bold, stacked) if are_numbers(cells) else _TextColumn(heading, cells)
            for (heading, cells), is_bold in zip(contents, bold.T, strict=True)
        ]
        widths = [max(column.min_width, min(column.max_width, _MIN_WRAP_WIDTH)) for column in columns]
        if sum(widths) + _COLUMN_GAP * len(columns) <= max_width:
            break
    return columns, max_width


def _split_columns(columns: list[_Column], key_column_count: int, max_width: int) -> list[list[_Column]]:
    blocks = [columns[:key_column_count]]
    for column in columns[key_column_count:]:
        min_width = sum(member.min_width + _COLUMN_GAP for member in [*blocks[-1], column])
        if min_width > max_width and len(blocks[-1]) > key_column_count:
            blocks.append(columns[:key_column_count])
        blocks[-1].append(column)
    return blocks


def _format_tabulars(columns: list[_Column], row_count: int, max_width: int) -> Iterator[tuple[str, int]]:
    """Yield a block in parts that each fit a page, with their heights in lines."""
    min_widths, max_widths = np.array([(column.min_width, column.max_width) for column in columns]).T
    spare_width = max_width - (min_widths + _COLUMN_GAP).sum()
    stretch = np.clip(spare_width / max((max_widths - min_widths).sum(), 1), 0, 1)
    layout = list(zip(columns, min_widths + (max_widths - min_widths) * stretch, strict=True))
    text_layout = [(column, width) for column, width in layout if isinstance(column, _TextColumn)]
    spec = "".join(column.format_spec(width) for column, width in layout)
    header = _format_row([column.format_heading(width) for column, width in layout])
    header_height = 2 + max(len(wrap_text(column.heading, width)) for column, width in layout)
    parts, heights = [list[str]()], [header_height]
    for row in range(row_count):
        cells, below = zip(*(column.format_cell(row, width) for column, width in layout), strict=True)
        lines = [_format_row(cells) + "[-2pt]", _format_row(below) + "[1pt]"] if any(below) else [_format_row(cells)]
        height = max((len(wrap_text(column.cells[row], width)) for column, width in text_layout), default=1)
        height += any(below)
        if parts[-1] and heights[-1] + height > _LINES_PER_PAGE:
            parts.append([])
            heights.append(header_height)
        parts[-1] += lines
        heights[-1] += height
    for part, height in zip(parts, heights, strict=True):
        body = "\n".join([r"\toprule", header, r"\midrule", *part, r"\bottomrule"])
        yield f"\\sbox0{{\\begin{{tabular}}{{{spec}}}\n{body}\n\\end{{tabular}}}}%\n{_SHRINK_TO_FIT}\n", height


def _format_row(cells: Sequence[str]) -> str:
    return _protect_line_start(" & ".join(cells)) + r" \tabularnewline"


def _protect_line_start(line: str) -> str:
    """After a line break, TeX would parse a bracket or a star as an option."""
    return "{}" + line if line.startswith(("[", "*")) else line


def _format_heading(text: str, width: float, alignment: str) -> str:
    lines = [escape_text(line) for line in wrap_text(text, width)]
    body = r"\\".join(map(_protect_line_start, lines))
    return lines[0] if len(lines) == 1 else rf"\begin{{tabular}}[b]{{@{{}}{alignment}@{{}}}}{body}\end{{tabular}}"


def _format_signs(number: str) -> str:
    return number.replace("-", "$-$").replace("<", "$<$")


def _estimate_number_width(text: str) -> float:
    return estimate_width(text.replace("-", "+")) - 1  # a minus is as wide as a plus
