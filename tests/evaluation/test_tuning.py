import json
from dataclasses import replace

import pandas as pd
import pytest
import torch

from stt_lib import Benchmark, Query, SttError, Study, summarize
from stt_lib.evaluation.records import read_record
from stt_lib.evaluation.tuning import choose, halves, out_of_fold, split_references, tune_and_test
from tests.evaluation.helpers import make_random_run, make_values

pytestmark = pytest.mark.usefixtures("export_directory")


def pick_column(data, column=0):
    """Every query's best image is the one in `column`."""
    scores = torch.zeros(data.allowed.shape)
    scores[:, column] = 1
    return scores


def make_study(items, small, target_index, name):
    queries = [
        Query(
            text=f"{name} {n}", reference=items[n % 2], targets=items[target_index], extra={"kind": "=a", "level": -n}
        )
        for n in range(4)
    ]
    return Study(Benchmark(name=name, queries=queries, gallery=items), settings=small)


def test_the_validation_queries_choose_even_where_the_test_would_choose_otherwise(
    items, tiny_settings, export_directory
):
    train, test = make_study(items, tiny_settings, 2, "train"), make_study(items, tiny_settings, 3, "test")
    oracle = {"oracle": {"method": pick_column, "column": 3}}
    tuned = tune_and_test(test, pick_column, {"column": [3, 2, 1]}, validation=train, against=oracle)
    assert tuned.settings == {"column": 2} and tuned.score.value == 0 and "column = 2" in str(tuned)
    means = read_record(export_directory, "tuning").values.groupby("system")["R@1"].mean().to_dict()
    assert means == {"pick_column, tuned": 0, "pick_column": 0, "oracle": 100}
    tried = read_record(export_directory, "tuning_tried").values.groupby("column")["R@1"].mean().to_dict()
    log = json.loads((export_directory / "tuning.tuning.json").read_text())
    logged = {trial["settings"]["column"]: trial["validation score"] for trial in log["tried"]}
    assert tried == logged == {1: 0, 2: 100, 3: 0}
    assert (log["validation"], log["test"], log["chosen"]) == ("train", "test", {"column": 2})


def test_the_records_keep_the_tables_further_columns(items, tiny_settings, export_directory):
    tuned = tune_and_test(make_study(items, tiny_settings, 2, "all"), pick_column, {"column": [3, 2]})
    expected = tuned.test.run(pick_column).values[["query", "kind", "level"]].to_dict("records")
    for record in (tuned.record, read_record(export_directory, "tuning")):
        assert record.select({"system": tuned.system})[["query", "kind", "level"]].to_dict("records") == expected
    assert len(summarize(tuned.tried.values, ["level", "column"], metrics="R@1")) == 4


def test_halves_share_no_reference_and_no_group(tiny_settings):
    study = Study("sample", settings=tiny_settings)
    regrouped = [replace(query, group=f"g{index // 2}") for index, query in enumerate(study.benchmark.queries)]
    for queries in (study.benchmark.queries, regrouped):
        study.benchmark = replace(study.benchmark, queries=queries)
        first, second = (half.benchmark.queries for half in halves(study))
        assert first and second and sorted(q.id for q in first + second) == sorted(q.id for q in queries)
        assert not {query.reference for query in first} & {query.reference for query in second}
        assert not {query.group for query in first} & {query.group for query in second}


def test_split_references_and_halves_split_alike():
    study = Study("sample")
    values = split_references(make_random_run(study.benchmark).values)
    assert list(values.query("half == 'choose'")["query"]) == [query.id for query in halves(study)[0].benchmark.queries]


def test_with_no_validation_study_it_splits_by_reference(items, tiny_settings):
    tuned = tune_and_test(make_study(items, tiny_settings, 2, "all"), pick_column, {"column": [3, 2]})
    assert tuned.score.value == 100 and tuned.record.about["benchmark"] == "all (test half of the references)"
    assert set(tuned.record.values["group"]).isdisjoint(tuned.tried.values["group"])


def test_queries_in_both_splits_are_refused(tiny_settings):
    full, subset = Study("sample", settings=tiny_settings).split(4)
    with pytest.raises(SttError, match="4 of the test queries are validation queries too"):
        tune_and_test(full, "slerp", {"slerp": [0.5]}, validation=subset)


def test_a_choice_never_sees_the_half_that_reports_it():
    values = split_references(pd.concat([make_values([0.0] * 10, alpha=alpha) for alpha in (0.1, 0.5, 0.9)]))
    recalls = {("choose", 0.1): 60, ("report", 0.1): 20, ("report", 0.5): 30, ("report", 0.9): 100}
    values["R@1"] = [recalls.get(key, 0) for key in zip(values["half"], values["alpha"], strict=True)]
    best = choose(values, "alpha", "R@1", default=0.5)
    assert (best.value, best.reported.value, best.gain.value) == (0.1, 20, -10)


def test_a_choice_may_be_none():
    sweep = [make_values([recall] * 10, shortlist=shortlist) for shortlist, recall in ((None, 100.0), (5, 0.0))]
    best = choose(split_references(pd.concat(sweep)), "shortlist", "R@1", default=5)
    assert (best.value, best.gain.value) == (None, 100)


def test_cross_validation_gives_no_credit_for_a_setting_that_suits_only_the_held_out_query():
    first = make_values([100.0, 100.0, 0.0, 0.0], alpha=0.5, tau=1)
    second = make_values([0.0, 0.0, 100.0, 100.0], alpha=0.9, tau=1)
    held_out = out_of_fold(pd.concat([first, second], ignore_index=True), ["alpha", "tau"], "R@1", folds=4)
    assert held_out.set_index("query")["alpha"].to_dict() == {"0": 0.9, "1": 0.9, "2": 0.5, "3": 0.5}
    assert set(held_out["R@1"]) == {0}


def test_cross_validation_can_choose_none():
    values = pd.concat([make_values([0.0] * 4, top_k=50), make_values([100.0] * 4, top_k=None)])
    assert list(out_of_fold(values, ["top_k"], "R@1", folds=2)["R@1"]) == [100] * 4


def test_a_grid_may_hold_lists(items, tiny_settings):
    def pick_sum(data, columns=(0,)):
        return pick_column(data, sum(columns))

    tuned = tune_and_test(make_study(items, tiny_settings, 3, "all"), pick_sum, {"columns": [[1, 1], [1, 2]]})
    assert tuned.settings == {"columns": [1, 2]} and tuned.score.value == 100
    assert tuned.tried.values.groupby("columns")["R@1"].mean().to_dict() == {"[1, 1]": 0, "[1, 2]": 100}
