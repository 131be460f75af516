"""Tables with several rows for a query, copies in a user's gallery, and cells that pandas calls missing."""

import shutil

import numpy as np
import pandas as pd
import pytest

from stt_lib import Benchmark, Item, Query, SttError, evaluate, load_benchmark
from stt_lib.storage.user_data import UPLOADS_DIRECTORY, get_user_data_directory
from tests.miniatures import write_image


@pytest.fixture
def load_table(image_directory, tmp_path):
    def write_and_load(text, **options):
        (tmp_path / "q.csv").write_text(text.replace("; ", "\n"))
        return load_benchmark(tmp_path / "q.csv", gallery=image_directory, **options)

    return write_and_load


def get_targets(benchmark):
    return {query.id: query.targets for query in benchmark.queries}


@pytest.mark.parametrize("heading", ["relevance", "Relevant", "rel", "judgment"])
@pytest.mark.parametrize(("right", "wrong"), [("1", "0"), ("1.00", "0.00"), ("TRUE", "FALSE"), ("yes", "no")])
def test_a_table_of_judgements_has_a_query_for_each_id(load_table, heading, right, wrong):
    rows = f"q1,0.png,a bear,2.png,{wrong}; q2,3.png,red,4.png,{right}; q1,0.png,a bear,1.png,{right}"
    benchmark = load_table(f"id,reference,text,targets,{heading}; {rows}; q1,0.png,a bear,5.png,{right}")
    assert get_targets(benchmark) == {"q1": ("1.png", "5.png"), "q2": ("4.png",)} and benchmark.label == "q.csv"


def test_without_ids_and_with_a_query_that_has_no_target(load_table):
    benchmark = load_table("reference,text,targets,rel,by; 0.png,a,1.png,1,me; 0.png,a,2.png,0,you; 0.png,b,2.png,0,me")
    assert get_targets(benchmark) == {"0": ("1.png",)} and benchmark.label == "q.csv (1 with no right answer left out)"


def test_a_row_for_each_target(load_table):
    assert get_targets(load_table("id,reference,text,targets; q,0.png,a,1.png; q,0.png,a,2.png")) == {
        "q": ("1.png", "2.png")
    }
    assert get_targets(load_table("reference,text,targets; 0.png,a,1.png; 0.png,a,2.png")) == {"0": ("1.png", "2.png")}
    pairs = "reference,text,targets,pair; 0.png,a,1.png,17; 0.png,a,2.png,18"
    assert len(load_table(pairs, columns="relevance=").queries) == 2


@pytest.mark.parametrize(
    ("right", "wrong"), [("correct", "wrong"), ("positive", "negative"), ("x", ""), ("WAHR", "FALSCH"), ("对", "错")]
)
@pytest.mark.parametrize("ids", [("", "", ""), ("id,", "q,", "q,"), ("id,", "1,", "2,")])
def test_an_unknown_verdict_column_is_named_and_can_be_mapped(load_table, right, wrong, ids):
    table = "{}reference,text,targets,verdict; {}0.png,a,1.png,%s; {}0.png,a,2.png,%s".format(*ids) % (wrong, right)
    with pytest.raises(SttError, match="row 3: .*disagree in the column 'verdict'.*relevance=verdict==VALUE"):
        load_table(table)
    for columns in (f"relevance=verdict=={right}", {"relevance": f"Verdict == {right.lower()}"}):
        assert list(get_targets(load_table(table, columns=columns)).values()) == [("2.png",)]
    with pytest.raises(SttError, match="no row has the relevance 'typo'"):
        load_table(table, columns="relevance=verdict==typo")
    with pytest.raises(SttError, match="relevance=NAME==VALUE"):
        load_table(table, columns="relevance=verdict")


def test_rows_that_list_several_targets_may_differ_in_a_description_but_not_in_a_verdict(load_table):
    table = "reference,text,targets,note; 0.png,a,1.png|2.png,{}; 0.png,a,3.png|4.png,{}"
    with pytest.raises(SttError, match="disagree in the column 'note'"):
        load_table(table.format("good", "bad"))
    others = "".join(f"; 0.png,text {index},1.png,description {index}" for index in range(9))
    assert len(load_table(table.format("a cat", "a laptop") + others).queries) == 11


def test_a_column_that_is_constant_within_each_query_is_kept(load_table):
    benchmark = load_table("reference,text,targets,topic; 0.png,a,1.png,sea; 0.png,a,2.png,sea; 0.png,b,2.png,sky")
    assert [query.extra["topic"] for query in benchmark.queries] == ["sea", "sky"]


@pytest.mark.parametrize("text", ["un\xa0café", "un\u202fcafé", "un cafe\u0301", "un  café"])
@pytest.mark.parametrize("header", ["reference,text,targets,note", "reference,text,targets,relevance"])
def test_texts_that_differ_in_white_space_or_unicode_form_are_one_query(load_table, header, text):
    [query] = load_table(f"{header}; 0.png,un café,1.png,1; 0.png,{text},2.png,1").queries
    assert (query.text, query.targets) == ("un café", ("1.png", "2.png"))


def test_a_text_is_stored_in_composed_form(load_table):
    assert load_table("reference,text,targets; 0.png,un\u202fcafe\u0301,1.png").queries[0].text == "un café"


def test_two_spellings_of_a_reference_are_one_query(load_table):
    assert get_targets(load_table("reference,text,targets; 0.png,a,1.png; photos/0,a,2.png")) == {
        "0": ("1.png", "2.png")
    }


def test_a_column_that_varies_within_a_query_must_be_mapped_or_ignored(load_table):
    table = "id,reference,text,targets,label; q,0.png,a,1.png,1; q,0.png,a,2.png,0"
    with pytest.raises(SttError, match="row 3: this is the same query as row 2.*relevance=label"):
        load_table(table)
    with pytest.raises(SttError, match="relevance=label"):
        load_table("reference,text,targets,label,by; 0.png,a,1.png,1,me; 0.png,a,2.png,0,you")
    with pytest.raises(SttError, match="row 3: this has the id of row 2, but is another query"):
        load_table(table.replace("a,2.png", "A,2.png"), columns="relevance=label")
    assert get_targets(load_table(table, columns="relevance=label")) == {"q": ("1.png",)}
    assert get_targets(load_table(table, columns="relevance=")) == {"q": ("1.png", "2.png")}
    [query] = load_table("reference,text,targets,relevance; 0.png,a,1.png,high", columns={"relevance": None}).queries
    assert query.extra == {"relevance_": "high"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0.png,a,1.png,1; 0.png,a,2.png,3", "row 3: the relevance '3'"),
        ("0.png,a,1.png,", "row 2: the relevance ''"),
        ("0.png,a,1.png,1; 0.png,a,1.png,0", "row 3: an earlier row judges 1.png otherwise"),
        ("0.png,a,1.png,0", "no row has the relevance 1"),
    ],
)
def test_unclear_judgements_are_refused(load_table, rows, message):
    with pytest.raises(SttError, match=message):
        load_table(f"reference,text,targets,relevance; {rows}")


def test_copies_of_a_target_or_a_reference_are_one_image(load_table, image_directory, settings):
    for name, copy in {"0.png": "again.png", "1.png": "0 backup.png", "2.png": "a.png"}.items():
        shutil.copy(image_directory / name, image_directory / copy)
    benchmark = load_table("reference,text,targets; 0.png,a,1.png; again.png,b,0 backup.png|1.png")

    assert {query.group for query in benchmark.queries} == {"0.png"} and len(benchmark.gallery) == 8

    def score_by_bytes(data):
        """Score the reference highest, and the target second."""
        scores = {(image_directory / "0.png").read_bytes(): 2.0, (image_directory / "1.png").read_bytes(): 1.0}
        return np.array([[scores.get(item.path.read_bytes(), 0) for item in data.gallery]] * len(data.queries))

    metrics = evaluate(benchmark, score_by_bytes, settings).metrics
    assert metrics["R@1"] == metrics["mAP@5"] == 100
    with pytest.raises(SttError, match="again.png of the query 0 is a copy of its reference"):
        load_table("reference,text,targets; 0.png,a,again.png")


def test_copies_are_one_in_a_benchmark_built_by_hand_and_not_in_a_published_one(image_directory, root):
    items = [Item(name, image_directory / "0.png") for name in "ab"] + [Item("c", image_directory / "1.png")]
    loaded = load_benchmark(
        Benchmark(queries=[Query(text="x", targets="b", candidates=["a", "b", "c"])], gallery=items)
    )
    assert [item.id for item in loaded.gallery] == list(loaded.queries[0].candidates) == ["b", "c"]
    original = load_benchmark("cirr/val", data_root=root)
    shutil.copy(original.gallery[0].path, original.gallery[1].path)
    assert load_benchmark("cirr/val", data_root=root).gallery == original.gallery


@pytest.mark.parametrize("missing_value", [pd.NA, pd.NaT, np.float32("nan"), None])
@pytest.mark.parametrize("form", [list, pd.DataFrame, lambda rows: pd.DataFrame(rows).convert_dtypes()])
def test_what_pandas_calls_missing_is_an_empty_cell(image_directory, missing_value, form):
    row = {
        "reference": missing_value,
        "text": ["red", missing_value],
        "targets": "1.png",
        "group": missing_value,
        "note": missing_value,
    }
    [query] = load_benchmark(form([row]), gallery=image_directory).queries
    assert (query.reference, query.text, query.group, query.extra) == (None, "red", "0", {"note": ""})
    with pytest.raises(SttError, match="row 1: The text is empty"):
        load_benchmark(form([row | {"text": missing_value}]), gallery=image_directory)
    with pytest.raises(SttError, match="The text is empty"):
        Query(text=missing_value)


def test_a_table_finds_an_upload_that_has_moved_out_of_the_cache(load_table, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("STT_HOME", str(tmp_path / "home"))
    moved = write_image(get_user_data_directory(UPLOADS_DIRECTORY) / "0123456789abcdef.png")
    [query] = load_table(f"reference,text,targets; {cache}/uploads/{moved.name},a,1.png").queries
    assert query.reference.path == moved


def test_a_name_may_begin_with_the_gallery_directory_and_no_other(load_table):
    assert get_targets(load_table("reference,text,targets; photos/0.png,a,Photos\\1.png")) == {"0": ("1.png",)}
    with pytest.raises(SttError, match="2019/1.png"):
        load_table("reference,text,targets; 0.png,a,2019/1.png")
