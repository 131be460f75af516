"""Tables for display, and their export to CSV and LaTeX."""

import html
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from IPython.display import HTML

from stt_lib.datasets.spreadsheet import write_csv
from stt_lib.evaluation.intervals import MIN_GROUPS, Estimate
from stt_lib.evaluation.summaries import GAIN_COLUMNS, STATISTIC_COLUMNS
from stt_lib.report.prose import Links, escape_html, format_downloads, format_links, shorten_label
from stt_lib.report.tex import are_numbers, format_booktabs
from stt_lib.support.files import NOTEBOOK_VARIABLE, export_folder, make_export_link, write_atomically
from stt_lib.types import escape_surrogates

_COST_PATTERN = re.compile(r"seconds( an? \w+)?|ms( a query)?|.* [MG]B")  # headings under which lower is better
_ESTIMATE_PATTERN = r"^{0}(?: \[{0}, {0}\])?$".format(r"([+-]?\d+\.\d+)")


def readable(summary: pd.DataFrame, metrics: Sequence[str] | None = None, digits: int = 1) -> pd.DataFrame:
    """A row for each system and a column for each metric, as `value [low, high]`, then the first metric's gain."""
    system_columns, metrics = _get_system_columns(summary), list(metrics or summary["metric"].unique())
    rows: dict[tuple[object, ...], dict[str, str]] = {}
    for row in summary[summary["metric"].isin(metrics)].to_dict("records"):
        key = tuple(None if pd.isna(row[column]) else row[column] for column in system_columns)
        texts = rows.setdefault(key, dict.fromkeys(metrics, ""))
        texts[row["metric"]] = _format_estimate(row, Estimate._fields, f".{digits}f")
        if "gain" in row and row["metric"] == metrics[0]:
            prefix = f"{', '.join(system_columns)} = " if re.fullmatch(r"[\d., ]+", str(row["baseline"])) else ""
            texts[f"{metrics[0]} minus {prefix}{row['baseline']}"] = _format_gain(row, system_columns, digits)
    index = pd.MultiIndex.from_tuples(list(rows), names=system_columns)
    return pd.DataFrame(list(rows.values()), index=index if len(system_columns) > 1 else index.get_level_values(0))


def format_paired(summary: pd.DataFrame) -> pd.DataFrame:
    """Format a summary that has a baseline, with a row for each category, metric and system."""
    *categories, system = _get_system_columns(summary)
    rows = [
        {name: row[name] for name in (*categories, "metric", system)}
        | {"value": _format_estimate(row, Estimate._fields, ".1f")}
        | {f"minus {row['baseline']}": _format_gain(row, [system], 1)}
        | {"queries": row["queries"], "groups": row["groups"]}
        for _, group in summary.groupby([*categories, "metric"], sort=False, dropna=False)
        for row in group.to_dict("records")
    ]
    return pd.DataFrame(rows).map(to_single_line).rename(columns=to_single_line)


def format_paired_latex(summary: pd.DataFrame, label: str) -> str:
    """The table of `paired` in LaTeX, with the best system on each metric in bold."""
    table = format_paired(summary)
    table = table.set_index(list(table)[: list(table).index("value")])
    groups = summary.groupby([*_get_system_columns(summary)[:-1], "metric"], sort=False, dropna=False)
    return format_latex(table, measured(summary), label, pd.concat(group[["value"]].round(1) for _, group in groups))


def measured(summary: pd.DataFrame) -> str:
    """A caption that names the summary's benchmark and its numbers of queries and groups."""
    data, notes = " and ".join(summary["benchmark"].unique()), " Brackets hold 95% intervals."
    if "groups" in summary and len(counts := summary.query("queries > 0")):
        queries, groups = _format_range(counts["queries"]), _format_range(counts["groups"])
        data += f": {queries} {'query' if queries == '1' else 'queries'}"
        data += f" in {groups} {'group' if groups == '1' else 'groups'}"
        has_no_interval = counts["groups"] < MIN_GROUPS
        if has_no_interval.all():
            notes = ""
        if has_no_interval.any():
            notes += f" Fewer than {MIN_GROUPS} groups give no interval."
    return f"Measured on {data}.{notes}"


def show(
    table: pd.DataFrame,
    caption: str,
    name: str = "",
    numbers: pd.DataFrame | None = None,
    *,
    benchmark: str = "",
    sources: Links | None = None,
    row_links: Sequence[Links] = (),
    bold_scores: pd.DataFrame | None = None,
) -> HTML:
    """Show `table` under `caption`. With a `name`, also export NAME.tex, and `numbers` or else the table as NAME.csv.

    `benchmark` is a label within the caption, by default that of `numbers`. The page shortens it to a link. `sources`
    are linked below the table, and `row_links` beside each row. `bold_scores` is as in `format_latex`.
    """
    flat, caption_html, downloads = _flatten_index(table), escape_html(caption), ""
    if name:
        csv_table = _parse_estimates(flat).assign(note=caption) if numbers is None else numbers
        write_csv(export_folder() / f"{name}.csv", to_csv_rows(csv_table))
        notebook = re.sub(r"^\d+_", "", os.environ.get(NOTEBOOK_VARIABLE, ""))
        with write_atomically(export_folder() / f"{name}.tex") as temporary_path:
            latex = format_latex(table, caption, f"{notebook}:{name}" if notebook else name, bold_scores)
            temporary_path.write_text(latex, encoding="utf-8")
        links = {"CSV": make_export_link(f"{name}.csv"), "LaTeX": make_export_link(f"{name}.tex"), **(sources or {})}
        downloads = format_downloads(links)
        if label := benchmark or str(next(iter(csv_table.get("benchmark", ())), "")):
            attributes = f'href="{html.escape(links.get("settings", links["CSV"]))}" title="{html.escape(label)}"'
            link = f"<a {attributes}>{escape_html(shorten_label(label))}</a>"
            caption_html = caption_html.replace(f" on {escape_html(label)}", f" on {link}", 1)
    body = flat.apply(_format_column).map(escape_html).rename(columns=escape_html)
    if row_links:
        body["evidence"] = list(map(format_links, row_links))
    with pd.option_context("display.max_colwidth", None):
        table_html = body.to_html(index=False, border=0, escape=False)
    anchor = f' id="table-{html.escape(name)}"' if name else ""
    return HTML(f"<p{anchor}><em>{caption_html}</em></p>\n{table_html}{downloads}")


def to_csv_rows(table: pd.DataFrame) -> list[Sequence[object]]:
    """The header and the rows, for a CSV file."""
    return [list(table), *table.astype(object).where(table.notna(), "").itertuples(index=False)]


def format_latex(table: pd.DataFrame, caption: str, label: str = "", bold_scores: pd.DataFrame | None = None) -> str:
    """A float with the label tab:LABEL. An index of several levels makes groups of rows, each with its best in bold.

    `bold_scores` has the table's rows and some of its columns, as numbers of which the highest is best. It defaults to
    the columns that are named after a metric or a cost.
    """
    flat = _flatten_index(table).apply(_format_column).map(to_single_line).rename(columns=to_single_line)
    level_count = len(flat.columns) - len(table.columns)
    bold = np.zeros(flat.shape, dtype=bool)
    groups = pd.Series(map(str, table.index.droplevel(-1) if level_count > 1 else [""] * len(table)))
    for column, scores in (_parse_bold_scores(table) if bold_scores is None else bold_scores).items():
        grouped = scores.reset_index(drop=True).groupby(groups)
        is_best = (scores.to_numpy() == grouped.transform("max")) & (grouped.transform("nunique") > 1)
        bold[:, level_count + list(table).index(column)] = is_best
    if bold.any():
        scope = f" for each {' and '.join(map(str, table.index.names[:-1]))}" if groups.nunique() > 1 else ""
        caption += f" The best{scope} is in bold."
    first_numeric = next((index for index, (_, texts) in enumerate(flat.items()) if are_numbers(list(texts))), 1)
    return format_booktabs(flat, to_single_line(caption), label, bold, max(level_count, min(first_numeric, 3), 1))


def to_single_line(value: object) -> str:
    """`value` as one line of text, without control characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", escape_surrogates(value))


def _get_system_columns(summary: pd.DataFrame) -> list[str]:
    columns = [column for column in summary if column not in (*STATISTIC_COLUMNS, "benchmark")]
    return ["benchmark", *columns] if not columns or summary["benchmark"].nunique() > 1 else columns


def _format_estimate(row: Mapping[Any, Any], columns: Sequence[str], spec: str) -> str:
    return "" if pd.isna(row[columns[0]]) else format(Estimate(*(row[column] for column in columns)), spec)


def _format_gain(row: Mapping[Any, Any], system_columns: Sequence[str], digits: int) -> str:
    name = ", ".join(str(row[column]) for column in system_columns)
    is_baseline = row["gain"] == 0 and not row["gain_high"] > 0 and f", {row['baseline']}, " in f", {name}, "
    return "" if is_baseline else _format_estimate(row, GAIN_COLUMNS, f"+.{digits}f")


def _format_range(counts: pd.Series) -> str:
    return " to ".join(f"{count:,}" for count in sorted({counts.min(), counts.max()}))


def _format_column(column: pd.Series) -> pd.Series:
    """Convert to strings. All floats of a column get the same number of decimals."""
    if column.dtype.kind != "f":
        return column.astype(object).map(lambda value: "" if pd.isna(value) else escape_surrogates(value))
    decimals = max(len(f"{value:.6f}".rstrip("0").partition(".")[2]) for value in column)
    return column.map(lambda value: "" if pd.isna(value) else f"{value:z.{decimals}f}")


def _flatten_index(table: pd.DataFrame) -> pd.DataFrame:
    return table.reset_index(drop=not any(table.index.names)).rename_axis(columns=None)


def _parse_bold_scores(table: pd.DataFrame) -> pd.DataFrame:
    scores = {}
    for name, column in table.items():
        sign = 1 if "@" in str(name) else -1 if _COST_PATTERN.fullmatch(str(name)) else 0
        if sign and " minus " not in str(name):
            numbers = _format_column(column).astype(str).str.extract(r"^<?([\d.]+)(?: \[.*\])?$")[0]
            scores[name] = sign * pd.to_numeric(numbers, errors="coerce").to_numpy()
    return pd.DataFrame(scores)


def _parse_estimates(table: pd.DataFrame) -> pd.DataFrame:
    """Split each column of `value [low, high]` into three numeric columns.

    >>> _parse_estimates(pd.DataFrame({"gain": ["+2.0 [-1.0, +5.0]", "+1.0"]})).to_dict("list")
    {'gain': [2.0, 1.0], 'gain low': [-1.0, nan], 'gain high': [5.0, nan]}
    """
    columns = []
    for name, column in table.items():
        texts, headings = column.dropna().astype(str), [name, f"{name} low", f"{name} high"]
        parts = texts[texts != ""].str.extract(_ESTIMATE_PATTERN).set_axis(headings, axis=1)
        is_estimate = column.dtype.kind not in "fiub" and len(parts) and parts[name].notna().all()
        columns.append(parts.dropna(axis=1, how="all").astype(float).reindex(table.index) if is_estimate else column)
    return pd.concat(columns, axis=1)
