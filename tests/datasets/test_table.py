import csv
import json
import unicodedata

import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stt_lib import load_benchmark
from stt_lib.datasets import spreadsheet
from stt_lib.datasets.tables import read_table, write_table
from stt_lib.errors import SttError
from stt_lib.types import Benchmark, Item, Query
from tests.miniatures import write_image

CLEAN = 'reference,text,targets\n007.jpg,NA,sub/é.png|b.png\nsub/é.png,"red, not; ""blue""",007.jpg\n'
ROWS = list(csv.reader(CLEAN.splitlines()))
EXPECTED = [("007.jpg", "NA", ("sub/é.png", "b.png")), ("sub/é.png", 'red, not; "blue"', ("007.jpg",))]


@pytest.fixture
def gallery(tmp_path):
    for name in ("007.jpg", "sub/é.png", "b.png", "c.png"):
        write_image(tmp_path / "photos" / name)
    return tmp_path / "photos"


@pytest.fixture
def load_rows(tmp_path, gallery):
    def write_and_load(content, name="q.csv"):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        queries = load_benchmark(tmp_path / name, gallery=gallery).queries
        return [(query.reference.id, query.text, query.targets) for query in queries]

    return write_and_load


def format_rows(separator):
    return "".join(separator.join('"' + cell.replace('"', '""') + '"' for cell in row) + "\n" for row in ROWS)


VARIANTS = {
    "clean": CLEAN,
    "semicolons": format_rows(";"),
    "tabs": format_rows("\t"),
    "excel's separator line": "sep=;\n" + format_rows(";"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header case": CLEAN.replace("reference,text,targets", "Reference,TEXT,Target"),
    "stray spaces": CLEAN.replace("text,", " text , ")
    .replace("NA,", " NA , ")
    .replace("|", " | ")
    .replace(',"red', ', "red'),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "a title": 'My "queries; text, and more\n\n' + CLEAN,
    "the header again": CLEAN.replace("b.png\n", "b.png\nreference,text,targets\n"),
    "other columns": CLEAN.replace("targets\n", "targets,notes,\n").replace("b.png\n", "b.png,hm,\n"),
    "windows paths": CLEAN.replace("sub/", ".\\sub\\"),
    "a drive": CLEAN.replace("sub/", "C:\\Users\\Me\\photos\\SUB\\"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it(load_rows, variant):
    assert load_rows(VARIANTS[variant]) == EXPECTED


def test_json_lines_and_tsv(load_rows):
    records = [
        {"Reference": reference, "text": text, "targets": list(targets)} for reference, text, targets in EXPECTED
    ]
    assert (
        load_rows("\n\n".join(map(json.dumps, records)), "q.jsonl") == load_rows(format_rows("\t"), "q.TSV") == EXPECTED
    )


@pytest.mark.parametrize("text", ['"STOP" on the sign', '"A" or "B"', 'a 5" nail', 'it says "go"'])
@pytest.mark.parametrize("separator", ",\t")
def test_quotation_marks_inside_unquoted_text_stay(load_rows, text, separator):
    assert load_rows(f"reference,text,targets\nb.png,{text},c.png\n".replace(",", separator), "q.txt")[0][1] == text


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.text('",;\t\nx'), min_size=2, max_size=2)), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_as_it_reads_it(tmp_path, rows, separator):
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["a", "b"], *rows])
    expected = [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]
    assert [list(row.values()) for _, row in spreadsheet.read_rows(tmp_path / "t.csv", "ab")] == expected


def test_a_json_list_of_objects_or_of_triplets(load_rows):
    records = [dict(zip(("reference", "text", "target"), row, strict=True)) for row in EXPECTED]
    for content in (records, EXPECTED, {"version": 3, "queries": records}):
        assert load_rows(json.dumps(content), "q.json") == EXPECTED


TRIPLETS = [
    {"pairid": 7, "candidate": "007", "captions": ["is red", "is big"], "target": "b", "text": "x", "Kind": "colour"},
    {"pairid": 3, "candidate": "c", "captions": ["is far"], "target": "sub/é", "text": "y", "Kind": None},
]


@pytest.mark.parametrize(
    "columns",
    [
        {"id": "pairid", "reference": "candidate", "text": "Captions"},
        ["id=pairid", "reference=candidate", "text=captions"],
        "id=pairid, reference=candidate, text=captions",
    ],
)
@pytest.mark.parametrize("form", ["dicts", "frame", "file"])
def test_a_table_keeps_its_headings_ids_and_extra_columns(tmp_path, gallery, form, columns):
    (tmp_path / "q.json").write_text(json.dumps(TRIPLETS))
    table = {"dicts": TRIPLETS, "frame": pd.DataFrame(TRIPLETS).set_index("pairid"), "file": tmp_path / "q.json"}[form]
    queries = load_benchmark(table, gallery=gallery, columns=columns).queries
    assert [(query.id, query.reference.id, query.text, query.targets, query.extra) for query in queries] == [
        ("7", "007.jpg", "is red and is big", ("b.png",), {"text_": "x", "Kind": "colour"}),
        ("3", "c.png", "is far", ("sub/é.png",), {"text_": "y", "Kind": ""}),
    ]


@pytest.mark.parametrize(
    ("second", "message"), [("a", "row 2: The id 'a' is taken"), ("", "row 2: The id '' is empty")]
)
def test_ids_that_do_not_tell_rows_apart_are_refused_only_if_they_were_named(gallery, caplog, second, message):
    rows = [{"id": name, "text": "x", "targets": "b.png"} for name in ("a", second)]
    queries = load_benchmark(rows, gallery=gallery).queries
    assert [(query.id, query.extra["id_"]) for query in queries] == [
        ("0", "a"),
        ("1", second),
    ] and "numbered" in caplog.text
    with pytest.raises(SttError, match=message):
        load_benchmark(rows, gallery=gallery, columns="id=id")


def test_a_quoted_text_may_span_lines(load_rows):
    assert load_rows('reference,text,targets\nb.png,"red, big\nfar, away",c.png')[0][1] == "red, big\nfar, away"


def test_ids_can_be_disabled_and_a_task_column_must_be_named(gallery):
    rows = [{"id": "same", "text": text, "targets": "b.png", "task": text} for text in "xy"]
    for columns, task in (({"id": None}, ""), ("id=,task=task", "y")):
        last = load_benchmark(rows, gallery=gallery, columns=columns).queries[-1]
        assert (last.id, last.task, last.extra["id_"]) == ("1", task, "same")


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"captions": "text"}, "Put the role first"), ("text", "ROLE=NAME"), ({"group": "scene"}, "no column 'scene'")],
)
def test_misnamed_columns_are_refused(gallery, columns, message):
    with pytest.raises(SttError, match=message):
        load_benchmark(TRIPLETS, gallery=gallery, columns=columns)


def test_records_built_in_python(gallery):
    items = [Item(name, gallery / f"{name}.png") for name in "bc"]
    queries = [Query(text=text, reference=items[0], targets=["c"]) for text in "xy"]
    loaded, other = load_benchmark(queries, gallery=items), load_benchmark(queries[:1], gallery=items)
    assert loaded.queries == tuple(queries) and loaded.label != other.label and load_benchmark(loaded) is loaded
    for changes, message in [
        ({"gallery": items * 2}, "twice"),
        ({"gallery": items[:1]}, "a target that the gallery does not list"),
        ({"metrics": ("P@5",)}, "Unknown metric"),
        ({"queries": [*queries, Query(text="z")]}, "no targets"),
        ({"queries": [Query(text="z", targets="c", candidates=("c", "d"))]}, "candidates d"),
    ]:
        with pytest.raises(SttError, match=message):
            load_benchmark(Benchmark(**{"queries": queries, "gallery": items} | changes))
    with pytest.raises(SttError, match="gallery=DIRECTORY"):
        load_benchmark(queries)


def test_a_workbook(load_rows, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["notes only"])
    sheet = workbook.create_sheet()
    for row in [["A title"], [], *ROWS, [], ["b.png", 2, "c.png"]]:
        sheet.append([None, *row])
    workbook.save(tmp_path / "q.xlsx")
    assert load_rows(None, "q.xlsx") == [*EXPECTED, ("b.png", "2", ("c.png",))]
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "q.xlsx")
    with pytest.raises(SttError, match="several sheets"):
        load_rows(None, "q.xlsx")


def test_optional_columns_and_the_excluded_reference(tmp_path, gallery):
    (tmp_path / "q.csv").write_text("reference,text,targets,candidates,group\n007.jpg,x,b.png,c.png|007.jpg,01\n")
    [query] = load_benchmark(tmp_path / "q.csv", gallery=gallery).queries
    assert (query.candidates, query.exclude, query.group) == (("007.jpg", "b.png", "c.png"), ("007.jpg",), "01")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", CLEAN + "b.png, ,c.png", "row 4: The text is empty"),
        ("q.csv", "Title\n\n" + CLEAN + "b.png,x,", "row 6: There is no target"),
        ("q.csv", CLEAN + "b.png,red, big,c.png", "row 4: more cells than columns"),
        ("q.csv", CLEAN + 'b.png,"red,c.png\nb.png,x,c.png', "row 4: a quotation mark"),
        ("q.csv", CLEAN + "b.png,x,b.png", "row 4: The reference is also a target"),
        ("q.csv", CLEAN + "b.png,x,gone.png", r"gone.png \(row 4, no such file"),
        ("q.csv", CLEAN + f"b.png,{'x' * 200_000},c.png", "row 4: The text has 200,000"),
        ("q.csv", "reference,text,Text,targets\n", "two columns"),
        ("q.csv", "reference,text,targets\n", "no queries"),
        ("q.csv", "a,b\n1,2", "no header row"),
        ("q.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("q.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("q.jsonl", '\n{"text": ', "row 2: this is not a JSON object"),
        ("q.csv", CLEAN + 'b.png,"red,c.png\nb.png,"blue",c.png', "row 4: a quotation mark"),
        ("q.csv", CLEAN + 'b.png,"red,c.png\nc.png,x,b.png\nb.png,make it 5",c.png', "row 4: a quotation mark"),
        ("q.tsv", 'text\treference\ttargets\n"red\tb.png\tc.png\nblue"\tb.png\tc.png', "row 2: a quotation mark"),
        ("q.csv", "reference,targets,text,\nb.png,c.png,the same, but red", "row 2: 'but red' looks like the rest"),
        ("q.csv", "reference,targets,text,,notes\nb.png,c.png,red,big", "row 2: 'big' looks like the rest"),
        ("q.csv", "reference,targets,text,group\nb.png,c.png,the same, but red", "row 2: 'but red' looks like"),
        ("q.csv", 'reference,targets,text\nb,c,"red\nc,b,a nail of 5"', "row 2: a quotation mark"),
        ("q.csv", 'reference,targets,text,group\nb.png,c.png,"red\nb (1).png,c (1).png,5"', "row 2: a quotation mark"),
        *(("q.jsonl", '{"text": "x", "targets": %s}' % ("[" * n + "]" * n), "row 1: ") for n in (2, 600, 100_000)),
        ("q.json", "[" * 100_000, "not valid JSON"),
        ("q.jsonl", '{"text": "\\ud83d", "targets": "b.png"}', "row 1: The text holds"),
        ("q.jsonl", '{"text": "x", "text": "y", "targets": "b.png"}', "'text' is given twice"),
        ("q.json", '[{"caption": "x", "targets": "b.png"}]', "no column 'text'; it has caption, targets"),
        ("q.json", '{"0": {"text": "x"}}', "one list"),
        ("q.json", "[1]", "row 1: this is not a JSON object"),
        ("q.xlsx", CLEAN, "not an Excel workbook"),
        ("q.xlsx", None, "Cannot read the table"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_cannot_be_read_is_named(load_rows, name, content, message):
    with pytest.raises(SttError, match=message):
        load_rows(content, name)


def test_an_ambiguous_name_is_refused(load_rows, gallery):
    write_image(gallery / "B.png")
    with pytest.raises(SttError, match="row 2: .* could be B.png or b.png"):
        load_rows(CLEAN.replace("b.png", "b.PNG"))


@pytest.mark.parametrize(("limit", "message"), [("MAX_BYTES", "MB"), ("MAX_ROWS", "rows")])
def test_limits(load_rows, monkeypatch, limit, message):
    monkeypatch.setattr(spreadsheet, limit, 1)
    with pytest.raises(SttError, match=f"{message}. Split it"):
        load_rows(CLEAN)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("=+-@'\",;|\n é1", min_size=1).map(str.strip).filter(bool))
def test_saved_text_round_trips_and_is_never_a_formula(tmp_path, gallery, text):
    write_table(tmp_path / "q.csv", [Query(text=text, reference=Item("b.png", None), targets=("c.png",))])
    assert read_table(tmp_path / "q.csv", gallery).queries[0].text == text
    with (tmp_path / "q.csv").open(newline="") as file:
        assert list(csv.reader(file))[1][1][0] not in "=+-@"
