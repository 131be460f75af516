"""Synthetic records and runs."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

from stt_lib import Benchmark
from stt_lib.evaluation.summaries import SCORED_BY
from stt_lib.report import Record
from stt_lib.types import Ranking

TASKS = dict.fromkeys(["objects", "changes", "styles", "colours", "sentences", "everyday", "shoes"], "R@1")


def make_record(hit_rates, query_count=140, seed=0, label="b"):
    """A record of the suite, in which each system hits at its rate. A task's random baseline is its index."""
    rng, ids = np.random.default_rng(seed), range(query_count)
    queries = pd.DataFrame({"query": ids, "group": ids, "task": np.resize(list(TASKS), query_count), SCORED_BY: "R@1"})
    values = pd.concat(
        queries.assign(system=name, benchmark=label, **{"mean@": 100.0 * (rng.random(query_count) < rate)})
        for name, rate in hit_rates.items()
    )
    baselines = {task: float(index) for index, task in enumerate([*TASKS, "mean"])}
    about = {"benchmark": label, "by": ["system"], "metrics": ["mean@"], SCORED_BY: TASKS, "chance": baselines}
    return Record("synthetic", values.reset_index(drop=True), about)


def make_run(queries, items, orders):
    rankings = [Ranking(tuple(items[index].id for index in order)) for order in orders]
    return SimpleNamespace(benchmark=Benchmark(queries=queries, gallery=items), rankings=rankings)
