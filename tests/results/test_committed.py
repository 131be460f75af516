"""results/ as it is committed, and the values that the README and the manual quote from it."""

import csv
import json
import re
from dataclasses import replace

import pandas as pd
import pytest

from stt_lib import load_run
from stt_lib.cli.workbook.plans import read_plan
from stt_lib.datasets.caption_files import read_captions
from stt_lib.evaluation.records import check_agreement, read_record
from stt_lib.report import is_republishable
from stt_lib.support.files import shipped
from tests.typesetting import typeset
from tools.quote_figures import PAGES, VALUE_PATTERN, update_page
from verdict_report import MIN_REFERENCES, UNDECIDED, UNTESTABLE

RESULTS = shipped("results")
TABLES = sorted(path.with_suffix(".csv") for path in RESULTS.glob("*/*.tex"))


def read_records():
    paths = sorted(RESULTS.glob("*/*.settings.json"))
    return [replace(read_record(path.parent, path.name.split(".")[0]), notebook=path.parent.name) for path in paths]


def get_commit(name):
    return re.findall(r"Commit:</strong> ([^<]*)", (RESULTS / f"{name}.ipynb").read_text(encoding="utf-8"))[0]


def read_numbers(path):
    """Every number in a table's rows, with whether it is bold. The wording and layout may change."""
    lines = path.read_text(encoding="utf-8").splitlines()
    lines = [line for line in lines if path.suffix == ".csv" or "tabularnewline" in line]
    return re.findall(r"(?:textbf\{)?(?:\$-\$|-)?\d+(?:\.\d+)?", "\n".join(lines))


def test_it_is_small_and_every_notebook_has_a_result_from_a_clean_commit():
    assert sum(path.stat().st_size for path in RESULTS.rglob("*") if path.suffix != ".html") < 35e6
    names = sorted(path.stem for path in RESULTS.glob("*.ipynb"))
    assert all(re.fullmatch("[0-9a-f]+", get_commit(name)) for name in names)
    assert names == sorted(path.stem for path in shipped("notebooks").glob("*.ipynb"))


def test_every_notebook_and_record_comes_from_one_commit():
    commits = {get_commit(path.stem) for path in RESULTS.glob("*.ipynb")}
    assert len(commits) == 1 and {record.about["commit"] for record in read_records()} == commits


def test_every_record_of_the_suite_has_the_same_tasks_in_one_precision():
    records = [record for record in read_records() if record.kinds]
    [(tasks, precision)] = {(frozenset(record.kinds), record.about["precision"]) for record in records}
    assert len(records) >= 3 and len(tasks) == 7 and precision == "int8"


def test_one_run_has_one_score():
    records = read_records()
    assert len({record.about["code"] for record in records}) == 1
    check_agreement(records)


def test_the_librarys_tables_are_drawn_again_with_no_images_and_no_models(stt, tmp_path, monkeypatch):
    monkeypatch.setattr("stt_lib.inference.models.Models.__init__", None)
    assert stt("redraw", RESULTS, "--out", tmp_path).code == 0
    drawn = {path.relative_to(tmp_path) for path in tmp_path.glob("*/[!.]*")}
    scored = {path for path in TABLES if {"low", "gain_low"} & set(pd.read_csv(path))}
    made_in_notebooks = {"beside_published", "held_out", "second_whole"}
    assert len(scored) > 60 and {path.stem for path in scored if path.relative_to(RESULTS) not in drawn} == made_in_notebooks
    for name in drawn:
        assert (RESULTS / name).is_file(), name
        if name.suffix in (".csv", ".tex"):
            assert read_numbers(tmp_path / name) == read_numbers(RESULTS / name) != [], name
    labels = [label for path in tmp_path.glob("*/*.tex") for label in re.findall(r"\\label\{.*", path.read_text())]
    assert len(set(labels)) == len(labels) > 60


def test_a_verdict_follows_from_its_queries():
    """By plain arithmetic on the file that a reader would download."""
    claims = pd.read_csv(RESULTS / "00_summary/claims.csv").set_index("claim")
    values = pd.read_csv(RESULTS / "08_ablation/ablation.values.csv")
    gains = (values["transition only"] - values["neither"]).groupby(values["task"]).mean()
    row = claims.loc["The transition alone helps"]
    assert len(values) == 3920 and row["gain"] == pytest.approx(gains.mean(), abs=1e-3)
    decided = pd.concat([claims, pd.read_csv(RESULTS / "00_summary/caption_claims.csv")])
    assert (decided.loc[~decided["verdict"].isin([UNDECIDED, UNTESTABLE]), "references"] >= MIN_REFERENCES).all()


@pytest.mark.parametrize("path", sorted(RESULTS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_every_table_has_its_files(path):
    outputs = [output for cell in json.loads(path.read_bytes())["cells"] for output in cell.get("outputs", [])]
    page = "".join("".join(output.get("data", {}).get("text/html", "")) for output in outputs)
    linked = re.findall(r'href="([^"]*\.(?:csv|tex))">(?:CSV|LaTeX)', page)
    table_count = page.count("<table") - page.count('<table border="1"')  # pandas' own display is not exported
    assert len(set(linked)) == 2 * table_count and all((RESULTS / name).is_file() for name in linked)


@pytest.mark.parametrize("path", sorted(RESULTS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_every_chart_links_to_its_pdf(path):
    notebook = path.read_text(encoding="utf-8")
    assert all(f"{path.stem}/{chart.stem}.pdf" in notebook for chart in path.with_suffix("").glob("*.png"))


def test_the_plan_for_the_readmes_table_runs_what_the_full_plan_ran():
    [(path, parameters)] = read_plan("genecis", {})
    full_parameters = dict(read_plan("full", {}))[path]
    assert (RESULTS.parent / parameters["settings"].pop("captions")).is_file()
    assert parameters.pop("settings").items() <= full_parameters["settings"].items()
    assert parameters.items() <= full_parameters.items()


def test_no_number_is_exported_as_text():
    cells = {cell for path in TABLES for row in list(csv.reader(path.open(encoding="utf-8")))[1:] for cell in row}
    assert len(TABLES) > 60 and not [c for c in cells if re.fullmatch(r"'[-+]?\d.*|[-+<]?[\d.]+( \[.*\]|%)|<[\d.]+", c)]


@pytest.mark.latex
def test_every_table_and_chart_fits_a_two_column_article(tmp_path):
    tables = [path.with_suffix(".tex").read_text(encoding="utf-8") for path in TABLES]
    charts = [
        rf"\begin{{figure}}\includegraphics{{{path}}}\caption{{c}}\end{{figure}}" for path in RESULTS.glob("*/*.pdf")
    ]
    assert all(r"\label{tab:" in table for table in tables) and len(charts) > 20
    assert not typeset(tables + charts, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_page_quotes_the_records(page):
    text = page.read_text(encoding="utf-8")
    assert text == update_page(text), "run tools/quote_figures.py"
    unmarked = re.sub(r"<!-- (kinds|bench) .*\n\n(\|.*\n)+|(?s:```.*?```)|`.*?`", "", VALUE_PATTERN.sub("", text))
    assert not re.findall(r"\d \[[-+]?[\d.]+, ", unmarked.replace("0 [0, 0]", ""))
    assert page.name != "README.md" or not re.findall(r"(?<![\d.])(?<!Python )\d+\.\d+(?![\d.])", unmarked)


def test_a_changed_value_is_noticed():
    text = PAGES[0].read_text(encoding="utf-8")
    for pattern in (r"\| (\d+\.\d) \|", r"(\d+\.\d)\]<!--"):
        wrong = re.sub(pattern, lambda match: match[0].replace(match[1], "99.9"), text, count=1)
        assert wrong != text and update_page(wrong) == text


def is_hashed(value):
    return value.startswith("sha256:")


def test_records_hold_no_restricted_references():
    restricted_groups = set()
    for record in read_records():
        benchmark = record.about["benchmark"].partition(" ")[0].rstrip(",")
        if benchmark.startswith(("suite", "genecis", "shoes")):
            pairs = record.values[["task", "group"]].drop_duplicates().to_numpy()
            restricted_groups |= {group for task, group in pairs if not is_republishable(benchmark, task)}
    assert len(restricted_groups) > 1000 and all(map(is_hashed, restricted_groups))


def test_runs_captions_and_tables_hold_no_restricted_texts_or_targets():
    runs = [load_run(path.parent) for path in RESULTS.glob("*/*/run.json")]
    queries = [
        query for run in runs for query in run.benchmark.queries if not is_republishable(run.benchmark.name, query.task)
    ]
    assert queries and all(
        is_hashed(value) for query in queries for value in (query.text, query.reference.id, *query.targets)
    )
    rows = [row for path in RESULTS.rglob("captions.jsonl") for row in read_captions(path).values()]
    assert any(is_hashed(row.reference) for row in rows)
    assert not [
        row
        for row in rows
        if re.match("Shoes/|img_womens", row.reference) or re.match("focus on the ", row.instruction)
    ]
    failures = pd.read_csv(RESULTS / "15_compose/failures.csv")
    assert set(failures.loc[failures["query"].str.match("objects/|shoes/"), "target"]) == {"(withheld)"}
