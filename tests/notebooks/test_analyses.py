"""The error analysis, the heat on objects, the simulated user and the timings."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from error_report import duels, failures, join_conditions, tally
from object_focus import ObjectMaps, shares_on_object
from simulated_user import FOUND_TARGETS, UNSEEN_MAP, SimulatedUser
from stt_lib import Benchmark, Item, Query, Study
from tests.report.records import make_run
from timing import time_queries


def make_values(queries, scores):
    rows = [
        {"query": query.id, "group": query.id, "task": query.task, "seed": 0, "benchmark": "b"} for query in queries
    ]
    return pd.DataFrame(rows).assign(**{"R@1": scores})


def test_wins_and_losses_are_counted_by_condition():
    queries = [Query(id=str(index), text=text) for index, text in enumerate("aaabb")]
    first, second = make_values(queries, [100, 100, 0, 0, 100]), make_values(queries, [0, 0, 0, 100, 100])
    outcomes = duels(first, second, Benchmark(queries=queries, gallery=()))
    assert tally(outcomes, "condition").T.to_dict("list") == {"a": [2, 0, 0, 1], "b": [0, 1, 1, 0]}


def test_conditions_keep_the_tasks_apart_and_a_record_omits_restricted_ones():
    queries = [Query(id=task + name, text="dog", task=task, tags="count") for task in "xy" for name in "ab"]
    first, second = make_values(queries, [100, 100, 0, 0]), make_values(queries, [0, 0, 100, 100])
    benchmark = Benchmark(queries=queries, gallery=())
    outcomes = duels(first, second[::-1], benchmark)
    assert dict(outcomes.explode("condition")[["condition", "outcome"]].to_numpy()) == {
        "x: dog": "win",
        "y: dog": "loss",
    }
    assert duels(first, second, replace(benchmark, kinds={"x": "R@1", "y": "R@1"}))["condition"][0] == ["x", "x: count"]
    assert set(join_conditions(outcomes, benchmark)["condition"]) == {"x: dog", "y: dog"}
    assert set(join_conditions(outcomes, replace(benchmark, name="genecis"))["condition"]) == {"x", "y"}


@pytest.mark.parametrize(("name", "is_withheld"), [("mine.csv", False), ("shoes/test", True)])
def test_failures_name_an_unranked_target_and_withhold_restricted_annotations(tiny_settings, items, name, is_withheld):
    queries = [Query(id=key, text="has a low heel", reference=items[3], targets=items[0]) for key in "ab"]
    study = Study(Benchmark(queries=queries, gallery=items), settings=tiny_settings)
    study.benchmark, run = replace(study.benchmark, name=name), make_run(queries, items, [(1, 0), (1, 2)])
    table = failures(study, run, "compose")
    assert table[["query", "rank"]].to_numpy().tolist() == [["b", "over 2"], ["a", "2"]]
    assert ("heel" not in table.to_csv()) == (items[0].path.stem not in set(table["target"])) == is_withheld
    assert "heel" in failures(study, run, "text", redact=False).to_csv()


def test_heat_on_an_object():
    before, after = torch.tensor([[0.2, 0.8], [0.0, 0.0]]), torch.tensor([[0.6, 0.0], [0.4, 0.0]])
    values = shares_on_object([ObjectMaps("x", Item("i", None), (0, 0, 0.5, 0.5), 0, before, after)])
    expected = {"uniform": 25, "before": 20, "after": 60}
    assert values.set_index("system")["heat on object (%)"].to_dict() == pytest.approx(expected)


class MeanColourEncoder:
    name = "mean colour"

    def embed_images(self, images):
        return np.stack([np.asarray(image, float).mean((0, 1)) for image in images])

    def embed_texts(self, texts):
        return np.array([[1.0, 0, 0]] * len(texts))


def test_the_simulated_user_counts_no_image_twice(tmp_path):
    gallery = [Item(str(index), tmp_path / f"{index}.png") for index in range(25)]
    for index, item in enumerate(gallery):
        Image.new("RGB", (8, 8), (255, 10 * index, 0)).save(item.path)
    queries = [Query(text="red", targets=targets) for targets in (("0", "11", "24"), ("22",))]
    study = Study(Benchmark(queries=queries, gallery=gallery), settings={"encoder": MeanColourEncoder()})
    user = SimulatedUser(study, "text")
    user.page_size = 10
    values = user.compute_values("paging", rounds=3)
    assert values[UNSEEN_MAP].tolist() == pytest.approx([100 / 3, 0, 25, 0, 20, 100 / 3, np.nan, np.nan], nan_ok=True)
    assert values[FOUND_TARGETS].tolist() == pytest.approx([100 / 3, 0, 200 / 3, 0, 100, 100, 100, 100])


def test_a_cold_query_calls_the_models_and_a_timing_is_reused_until_its_conditions_change(tiny_settings, items):
    study = Study(
        Benchmark(queries=[Query(text="red", reference=items[0], targets=items[1])], gallery=items),
        settings=tiny_settings,
    )
    timings = time_queries(study.benchmark, ["slerp"], study.settings)
    assert timings.set_index("state")["model calls"].to_dict() == {"cold": 2, "cached": 0}
    assert time_queries(study.benchmark, ["slerp"], study.settings).equals(timings)
    assert not time_queries(study.benchmark, ["slerp"], study.settings.but(slerp=0.1)).equals(timings)
