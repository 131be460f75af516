import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from benchmark_report import beside_published, describe_published_gap, read_published_recalls
from stt_claims import list_experiments, stt_claims
from stt_lib import Benchmark, Study
from stt_lib.report import keep, level
from tests.report.records import make_record
from verdict_report import advice, claims_table, compute_sample_sizes, decide_claims, queries_for_width, sizes_table


@pytest.fixture
def study(tiny_settings, image_directory):
    queries = [{"reference": f"{index}.png", "text": "red", "targets": f"{index + 1}.png"} for index in range(4)]
    return Study(queries, gallery=image_directory, settings=tiny_settings | {"rewrites": 1})


@pytest.fixture
def enter_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("STT_RESULTS", str(tmp_path / "results"))
    return lambda name: monkeypatch.setenv("STT_EXPORT", str(tmp_path / "results" / name))


def test_a_verdict_links_to_a_table_that_holds_its_values():
    record = make_record({"a": 0.6, "b": 0.3, "c": 0.1})
    claim = {"claim": "a beats b", "source": "s", "record": record, "first": {"system": "a"}, "second": {"system": "b"}}
    page = claims_table([{"claim": "untested", "source": "s"}, claim], "c", "claims").data
    [anchor], [gain] = re.findall(r'href="#(.*?)">table', page), re.findall(r"<td>(\+.*\]) points", page)
    table = page.partition(f'id="{anchor}"')[2].partition("</table>")[0]
    assert gain in table and f"{level(record.select({'system': 'b'}), 'mean@')}" in table


def test_the_advice_names_the_task_on_which_the_best_method_loses():
    record = make_record({"a": 1, "b": 0})
    is_changes = record.values["task"] == "changes"
    record.values.loc[is_changes, "mean@"] = 100 - record.values.loc[is_changes, "mean@"]
    headline, _, *by_task = advice(record)
    assert headline == "**If you use one method, use a.** Another is clearly better on changes."
    assert [re.search(r"\*\*(\w)\*\*", sentence)[1] for sentence in by_task] == list("abaaaaa")


def test_the_planned_number_of_queries_gives_the_requested_width():
    pilot = level(make_record({"a": 0.4}, 600).values, "mean@")
    planned = level(make_record({"a": 0.4}, queries_for_width(pilot, 600, 4), seed=1).values, "mean@")
    assert planned.high - planned.low == pytest.approx(4, rel=0.05)


def test_only_an_undecided_claim_gets_a_sample_size():
    record = make_record({"a": 0.5, "b": 0.5, "c": 0})
    claim = {"source": "s", "published": 10, "record": record, "first": {"system": "a"}}
    [row] = compute_sample_sizes([claim | {"claim": name, "second": {"system": name}} for name in "bc"]).to_dict(
        "records"
    )
    assert row["claim"] == "b" and 140 < row["likely"] <= row["certain"] == np.ceil(140 * (row["width"] / 10) ** 2)


def test_the_table_of_sample_sizes_exports_numbers_and_leaves_an_unknown_size_empty(tmp_path):
    record = make_record({"a": 0.5, "b": 0.5})
    claim = {"claim": "c", "source": "s", "record": record, "first": {"system": "a"}, "second": {"system": "b"}}
    page = sizes_table([claim, claim | {"published": 0.1}], "sizes").data
    unknown, count = pd.read_csv(tmp_path / "sizes.csv")["for a certain one"]
    assert np.isnan(unknown) and count > 1000
    assert re.findall(r"<td>([^<]*)</td>\s*</tr>", page) == ["", f"{count:,.0f}"]


def test_quoted_claims_use_the_existing_records_and_run_the_rest(study, enter_notebook):
    enter_notebook("08_ablation")
    values = study.compare({"off": {"transition": False, "transport": "none"}, "on": {"transport": "none"}})
    keep("ablation", values.assign(**{study.metric: 30.0 * (values["system"] == "on")}), study)
    enter_notebook("09_rivals")
    subset = study.split(3)[1]
    keep("all_methods", subset.compare(["stt", "cirevl"]), subset)
    enter_notebook("00_summary")
    claims = {claim["claim"]: claim for claim in stt_claims(study, study.split(2)[1], None, 1, quote=True)}
    assert claims["The transition alone helps"]["record"].notebook == "08_ablation"
    assert claims["CT beats OT"]["record"].notebook == ""
    rows = decide_claims(list(claims.values())).set_index("claim")
    assert rows.loc["The transition alone helps", ["gain", "published"]].tolist() == [30, 0.66]
    assert rows.loc[["STT beats CIReVL", "STT beats LDRE"], "queries"].tolist() == [3, 2], "each on its own subset"
    assert set(rows["verdict"]) == {"too little data", "not testable here"}


def test_the_evidence_of_a_verdict_has_the_papers_own_values():
    [claim] = [experiment.claim for experiment in list_experiments(None) if experiment.claim["claim"] == "CT beats OT"]
    claim |= {"record": make_record({"a": 0.6, "b": 0.3}), "first": {"system": "a"}, "second": {"system": "b"}}
    evidence = claims_table([claim], "c", "claims").data.partition('id="table-claims_1"')[2]
    assert re.findall(r"<td>([^<]*)</td>\s*</tr>", evidence) == [
        "17.35",
        "17.3",
        "+0.05",
    ]  # Table 12's two object tasks


def test_published_recalls_are_found_by_our_names():
    recalls = read_published_recalls().set_index(["encoder", "system", "task"])["published"]
    assert recalls["OpenAI CLIP B/32", "stt", "focus_object"] == 16.4
    assert recalls["LAION CLIP B/32", "stt with OT", "change_object"] == 20.0
    assert recalls["OpenAI CLIP L/14", "image+text", "focus_object"] == 11.8


@pytest.mark.parametrize(("hit_count", "relation"), [(5, "below"), (17, "not significantly"), (40, "above")])
def test_the_gap_to_the_paper_uses_the_same_tasks_and_encoder_and_no_reduced_copy(hit_count, relation):
    rows = [
        {"system": "stt", "query": f"{task}/{index}", "group": f"{task}/{index}", "task": task, "seed": 0}
        | {"R@1": 100.0 * (index < hit_count)}
        for task in ("focus_object", "change_object")
        for index in range(100)
    ]
    values, benchmark = pd.DataFrame(rows), Benchmark(name="genecis/thumbnails", queries=(), gallery=())

    def describe_gap(encoder, **changes):
        study = SimpleNamespace(benchmark=replace(benchmark, **changes), settings=SimpleNamespace(encoder=encoder))
        return describe_published_gap(study, values)

    assert f"score is {relation}" in describe_gap("laion-b32") and "paper's is 18.5" in describe_gap("laion-b32")
    assert describe_gap("another encoder") == describe_gap("laion-b32", caveats=("reduced",)) == ""


def test_only_the_papers_exact_protocol_shares_a_table_with_its_values():
    summary = pd.DataFrame([{"benchmark": "b", "system": "stt", "metric": "R@10", "value": 1.5, "low": 1, "high": 2}])
    official = Benchmark(name="fashioniq", queries=(), gallery=(), metrics=("R@10", "R@50"))
    for benchmark, table_count in ((official, 1), (replace(official, caveats=("reduced",)), 2)):
        study = SimpleNamespace(benchmark=benchmark, checkpoints=[{"model": "m", "revision": "r"}])
        page = beside_published(study, summary, 7, "t").data
        assert page.count("<table") == table_count and "1.5 [1.0, 2.0]" in page and "39.12" in page
