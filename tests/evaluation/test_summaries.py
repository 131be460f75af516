import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from stt_lib import Study, evaluate, load_benchmark, summarize
from stt_lib.errors import SttError
from stt_lib.evaluation.records import keep
from stt_lib.evaluation.summaries import difference, level
from stt_lib.report import tables
from tests.evaluation.helpers import make_random_run, make_run_from, make_values

ALTERNATING = [0.0, 100.0] * 10


def test_differences_are_paired_and_seeds_averaged():
    noisy = np.random.default_rng(0).random(40) * 90
    frames = [
        make_values(noisy, method="a"),
        make_values(noisy + 4, method="b"),
        make_values(noisy + 6, method="b", seed=1),
    ]
    a, b = summarize(pd.concat(frames), baseline="a").itertuples()
    assert b.low < a.high, "the two intervals overlap"
    assert b.gain == pytest.approx(5) and 4 < b.gain_low < 5 < b.gain_high < 6 and (b.queries, b.groups) == (40, 40)


def test_a_perfect_score_has_a_wide_interval_and_its_copy_gains_exactly_nothing():
    summary = summarize(pd.concat([make_values([100.0] * 20, method=name) for name in "ab"]), baseline="a")
    b = summary.iloc[1]
    assert 75 < b["low"] < 85 and b["high"] == 100
    assert tables.readable(summary)["R@1 minus a"].to_dict() == {"a": "", "b": "+0.0 [+0.0, +0.0]"}


def test_only_identical_rankings_give_an_interval_of_zero_width(stt, table, export_directory, tmp_path):
    study = Study(table)
    original = make_random_run(study.benchmark)
    first, *others = original.rankings
    swapped = replace(first, ids=(*first.ids[:-2], first.ids[-1], first.ids[-2]))
    runs = {"original": original, "copy": make_run_from(study.benchmark, original.rankings, k=1)}
    runs["tie"] = make_run_from(study.benchmark, [swapped, *others])
    values = pd.concat(run.values.assign(system=name) for name, run in runs.items())
    for name, run in runs.items():
        run.save(tmp_path / name)
    compared = pd.DataFrame(json.loads(stt("compare", *(tmp_path / name for name in runs), "--json").out))
    record = keep("mine", values, study, metrics=["R@1"])
    for summary in (summarize(values, baseline="original"), summarize(record.values, baseline="original"), compared):
        gains = summary.query("metric == 'R@1'").set_index("system")[["gain", "gain_low", "gain_high"]]
        assert gains.loc["copy"].tolist() == [0, 0, 0]
        assert gains.loc["tie", "gain"] == 0 and gains.loc["tie", "gain_low"] < -10
    assert difference(runs["copy"].values, original.values, "R@1") == (0, 0, 0)
    assert difference(runs["tie"].values, original.values, "R@1").high > 10


def test_values_that_differ_in_any_metric_are_not_identical():
    first, second = (
        make_values(ALTERNATING, method=name, **{"R@5": [100.0] * 19 + [last]}) for name, last in [("a", 0), ("b", 100)]
    )
    assert summarize(pd.concat([first, second]), metrics="R@1", baseline="a")["gain_high"][1] > 10


def test_few_groups_give_no_interval_and_the_caption_says_so():
    summary = summarize(make_values(ALTERNATING, method="a", group=list("abcd") * 5))
    assert summary[["low", "high"]].isna().all(axis=None) and tables.readable(summary).loc["a", "R@1"] == "50.0"
    assert tables.measured(summary) == "Measured on b: 20 queries in 4 groups. Fewer than 8 groups give no interval."


@pytest.mark.parametrize(
    ("name", "points"), [("alpha", [0.1, 0.9]), ("top", [None, 5]), ("mix", [[1], [2]]), ("gain", [1, 2])]
)
def test_a_sweep_is_never_one_row(name, points):
    sweep_values = pd.concat(
        make_values([10.0 * i] * 9, method="m", **{name: [point] * 9}) for i, point in enumerate(points)
    )
    with pytest.raises(SttError, match=rf"Pass by=\['method', '{name}'\]"):
        summarize(sweep_values)
    with pytest.raises(SttError, match=f"differ in {name}"):
        difference(sweep_values, sweep_values, "R@1")
    summary = summarize(sweep_values, ["method", name], baseline=points[0] or (None,))
    assert summary["value"].tolist() == summary["gain"].tolist() == [0, 10] and len(tables.readable(summary)) == 2


def test_two_runs_are_never_one_row_but_one_run_twice_is():
    first = make_values(ALTERNATING, method="m")
    with pytest.raises(SttError, match=r"assign\(system="):
        summarize(pd.concat([first, make_values(ALTERNATING[::-1], method="m")]))
    assert summarize(pd.concat([first, first])).equals(summarize(first))


def test_another_system_is_not_taken_for_another_seed(settings):
    def text(data):
        return data.edits @ data.pictures.T

    benchmark = load_benchmark("sample", limit=2)
    first, later = evaluate(benchmark, "text", settings).values, settings.but(seed=1)
    assert set(summarize(pd.concat([first, evaluate(benchmark, "text", later).values]))["queries"]) == {2}
    for other in (evaluate(benchmark, text, later), evaluate(benchmark, "text", later.but(padding="targetpad"))):
        with pytest.raises(SttError, match="Several runs"):
            summarize(pd.concat([first, other.values]))


def test_two_benchmarks_keep_separate_labels():
    both = pd.concat(
        [make_values(ALTERNATING, method="a"), make_values([100.0] * 9, method="b", benchmark="b (subset)")]
    )
    with pytest.raises(SttError, match=r"by=\['benchmark', 'method'\]"):
        summarize(both, baseline="a")
    summary = summarize(both, ["benchmark", "method"])
    assert tables.readable(summary).index.tolist() == [("b", "a"), ("b (subset)", "b")]
    with pytest.raises(SttError, match="no values to pair"):
        summarize(both, ["benchmark", "method"], baseline="a")


@pytest.mark.parametrize(
    "other",
    [
        make_values(ALTERNATING[:9]),
        make_values([np.nan, *ALTERNATING[1:]]),
        make_values(ALTERNATING, text="another text"),
    ],
)
def test_only_the_same_queries_are_paired(other):
    with pytest.raises(SttError, match="on different queries"):
        summarize(pd.concat([make_values(ALTERNATING, method="a"), other.assign(method="b")]), baseline="a")


def test_no_system_is_dropped():
    frames = [
        make_values(ALTERNATING, method="m", system="a"),
        make_values([np.nan] * 20, method="m", system="b"),
        make_values(ALTERNATING, method="c"),
    ]
    summary = summarize(pd.concat(frames), baseline="a")
    assert summary.set_index("system")["queries"].to_dict() == {"a": 20, "b": 0, "c": 20}
    assert tables.readable(summary).loc["b"].tolist() == ["", ""] and len(summarize(frames[1])) == 1


@pytest.mark.parametrize("by", [["kind", "method"], ["method", "kind"]])
def test_each_category_has_its_own_baseline(by):
    kinds = ["x", "y"] * 10
    both = pd.concat(
        [make_values(ALTERNATING, method="a", kind=kinds), make_values([40.0] * 20, method="b", kind=kinds)]
    )
    summary = summarize(both, by, baseline="a")
    assert summary.query("method == 'b'").set_index("kind")["gain"].to_dict() == {"x": 40, "y": -60}
    assert list(summary.columns[1:3]) == by and (tables.readable(summary)["R@1 minus a"] == "").sum() == 2
    with pytest.raises(SttError, match="no column 'sort'"):
        summarize(both, "sort")


@pytest.mark.parametrize("metric", ["R@1", "heat on object (%)"])
def test_the_interval_of_a_percentage_ends_at_100(metric):
    values = make_values([99.0] * 9 + [20.0]).rename(columns={"R@1": metric})
    assert level(values, metric).high == 100
