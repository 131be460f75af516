"""Write the metric values of results/ into the README and the manual. docs/development.md explains the markers.

Usage: python tools/quote_figures.py
"""

import re
from functools import cache
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
VALUE_PATTERN = re.compile(r"([-+]?)\d+(?:\.(\d+))?( \[[^]]*\])?(<!-- (\d\d_\w+/\w+); (.+?); ([\w@]+) -->)")
TABLE_PATTERN = re.compile(r"^(<!-- (kinds|bench) (.+) -->\n\n)((?:\|.*\n)+)", re.MULTILINE)


def update_page(text: str) -> str:
    """Replace every marked value and table in `text` with what results/ holds."""
    return TABLE_PATTERN.sub(_update_table, VALUE_PATTERN.sub(_update_value, text))


def _update_value(match: re.Match[str]) -> str:
    sign, decimals, interval, marker, source, conditions, column = match.groups()
    row = _find_row(source, dict(condition.split("=") for condition in conditions.split("; ")))
    return _format_value(row, column, f"{'+' if sign else ''}z.{len(decimals or '')}f", bool(interval)) + marker


def _update_table(match: re.Match[str]) -> str:
    marker, table_type, source, old_table = match.groups()
    header, rule, *lines = old_table.splitlines()
    if table_type == "bench":
        bench = pd.read_csv(ROOT / "results/bench.csv", dtype=str, keep_default_na=False)
        bench = bench[bench["stage"].isin(source.split())]
        rows = bench[[name.strip().lower() for name in header.strip("|").split("|")]].to_numpy().tolist()
    else:
        tasks, rows = re.findall(r"\| (\w+)", header.lower())[1:], []
        for line in lines:
            label = line.split(" | ")[0].removeprefix("| ")
            summaries = [_find_row(source, {"system": label.split("`")[1], "kind": task}) for task in tasks]
            rows.append([label, *(_format_value(row, "value", ".1f", row["kind"] == "mean") for row in summaries)])
    return marker + "".join(f"{line}\n" for line in [header, rule, *(f"| {' | '.join(row)} |" for row in rows)])


def _format_value(row: pd.Series, column: str, spec: str, with_interval: bool) -> str:
    low, high = ("low", "high") if column == "value" else (f"{column}_low", f"{column}_high")
    return format(row[column], spec) + (f" [{row[low]:{spec}}, {row[high]:{spec}}]" if with_interval else "")


def _find_row(source: str, conditions: dict[str, str]) -> pd.Series:
    rows = _read_table(source)
    rows = rows[(rows[list(conditions)].astype(str) == pd.Series(conditions)).all(axis=1)]
    if len(rows) != 1:
        raise ValueError(f"{source} has {len(rows)} rows with {conditions}, but a marker must select exactly one.")
    return rows.iloc[0]


@cache
def _read_table(source: str) -> pd.DataFrame:
    return pd.read_csv(ROOT / "results" / f"{source}.csv")


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(update_page(page.read_text(encoding="utf-8")), encoding="utf-8")
