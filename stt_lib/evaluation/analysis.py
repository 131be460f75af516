"""Comparisons by task and by query."""

import pandas as pd

from stt_lib.errors import SttError
from stt_lib.evaluation.intervals import Estimate
from stt_lib.evaluation.metrics import find_target_ranks
from stt_lib.evaluation.runs import Run
from stt_lib.evaluation.summaries import difference, split_by_task
from stt_lib.types import make_shuffle_key


def select_shared_seeds(*systems: pd.DataFrame) -> list[pd.DataFrame]:
    """Restrict each system's values to the seeds that all of them ran."""
    if "seed" not in systems[0]:
        return list(systems)
    shared_seeds = set.intersection(*(set(values["seed"]) for values in systems))
    return [values[values["seed"].isin(shared_seeds)] for values in systems]


def compute_task_differences(first: pd.DataFrame, second: pd.DataFrame, metric: str) -> dict[str, Estimate]:
    """The paired difference `first` minus `second`, for each task of a suite and for `MEAN`."""
    first_tasks, second_tasks = map(split_by_task, select_shared_seeds(first, second))
    return {task: difference(values, second_tasks[task], metric) for task, values in first_tasks.items()}


def target_places(run: Run) -> pd.Series:
    """The rank of the first target, from 1, by query id. If no target is ranked, it is the ranking's length plus 1."""
    ranks = {}
    for query, ranking in zip(run.benchmark.queries, run.rankings, strict=True):
        ranks[query.id] = min(find_target_ranks(ranking.ids, query.targets), default=len(ranking.ids) + 1)
    return pd.Series(ranks)


def worst_queries(run: Run, count: int = 5, kind: str | None = None) -> pd.DataFrame:
    """For each task, or only for the task `kind`, the `count` queries whose first target ranks lowest.

    A query with a target at rank 1 is never listed. `place` is the rank, and is NA if no target is ranked.
    """
    tasks = list(dict.fromkeys(query.task for query in run.benchmark.queries))
    if not run.benchmark.labelled or kind not in (None, *tasks):
        raise SttError(f"Give a run on queries that have targets, and kind=None or one of {tasks}, not {kind!r}.")
    ranks, rows = target_places(run).to_dict(), []
    pairs = zip(run.benchmark.queries, run.rankings, strict=True)
    worst_first = sorted(pairs, key=lambda pair: (-ranks[pair[0].id], make_shuffle_key(pair[0].id)))
    for task in tasks if kind is None else [kind]:
        for query, ranking in [pair for pair in worst_first if pair[0].task == task][:count]:
            rank = ranks[query.id] if ranks[query.id] <= len(ranking.ids) else None
            if rank != 1:
                rows.append((task, query.id, query.text, query.targets[0], next(iter(ranking.ids), ""), rank))
    columns = ["kind", "query", "edit", "target", "first result", "place"]
    return pd.DataFrame(rows, columns=columns).astype({"place": "Int64"})
