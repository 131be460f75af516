"""Choose settings on validation queries, and report them on test queries that had no part in the choice."""

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from stt_lib.errors import SttError
from stt_lib.evaluation.intervals import Estimate
from stt_lib.evaluation.records import Record, keep
from stt_lib.evaluation.study import Study
from stt_lib.evaluation.summaries import compute_mean, difference, get_extra_columns, group_by_labels, level
from stt_lib.methods.registry import MethodSpec, find_method
from stt_lib.support.files import export_folder, write_atomically
from stt_lib.types import Query, make_shuffle_key

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Tuned:
    """The result of `tune_and_test`. Its `str` is a sentence in Markdown."""

    settings: dict[str, Any]
    """The best point of the grid on the validation queries."""
    score: Estimate
    """The headline metric at those settings, on the test queries."""
    system: str
    """The tuned method's name in `record`."""
    record: Record = field(repr=False)
    """The tuned method, its defaults and its rivals, on the test queries."""
    tried: Record = field(repr=False)
    """Every point of the grid, on the validation queries."""
    test: Study = field(repr=False)

    def __str__(self) -> str:
        settings = ", ".join(f"{name} = {value}" for name, value in self.settings.items())
        return (
            f"On {self.tried.about['benchmark']}, **{settings}** did best. "
            f"On {self.record.about['benchmark']}, that scores **{self.score}** in {self.record.metric}."
        )


class Choice(NamedTuple):
    """The best `value` of a setting, with its metric and its paired gain over the default on held-out references."""

    value: Any
    reported: Estimate
    gain: Estimate


def tune_and_test(
    study: Study,
    method: MethodSpec,
    grid: Mapping[str, Any],
    *,
    validation: Study | None = None,
    against: Mapping[str, Any] | Iterable[MethodSpec] | MethodSpec = (),
    name: str = "tuning",
) -> Tuned:
    """Try every combination in `grid` on validation queries, and run only the best on the test queries.

    With a `validation` study, such as one of shoes/train, all of `study` is the test. Without one, `study` is split
    by `halves`. The method's defaults, and the systems in `against` (as in `Study.compare`), are tested too.
    Of points that tie, the first wins. This writes the records NAME and NAME_tried, and NAME.tuning.json.
    """
    if not grid or "seed" in grid:
        raise SttError("grid must list settings other than the seed, such as {'weight': [0.1, 0.3]}.")
    validation, test = (validation, study) if validation else halves(study)
    _check_disjoint(validation, test)
    method_name = find_method(method).name
    baselines = [test.compare({method_name: method})]  # first, so that an error here does not wait for the sweep
    if against:
        baselines.append(test.compare(against).loc[lambda values: values["system"] != method_name])

    sweep = validation.sweep(method, **grid)
    columns = {setting: _find_sweep_column(sweep, setting) for setting in grid}
    trials: list[dict[str, Any]] = []
    for rows in group_by_labels(sweep, list(columns.values())).values():
        [row] = rows.head(1).to_dict("records")  # a label is text where the value is a list
        point = {setting: None if pd.isna(row[column]) is True else row[column] for setting, column in columns.items()}
        trials.append({"settings": point, "validation score": round(compute_mean(rows, validation.metric), 6)})
    best_point = max(trials, key=lambda trial: trial["validation score"])["settings"]

    system = f"{method_name}, tuned"
    values = test.compare({system: {"method": method, **best_point}})
    record = keep(name, pd.concat([values, *baselines], ignore_index=True), test, columns=_list_extra_columns(test))
    tried = keep(f"{name}_tried", sweep, validation, list(columns.values()), columns=_list_extra_columns(validation))
    log = {"version": FORMAT_VERSION, "method": method_name, "validation": validation.benchmark.label}
    log |= {"test": test.benchmark.label, "tried": trials, "chosen": best_point}
    with write_atomically(export_folder() / f"{name}.tuning.json") as scratch:
        scratch.write_text(json.dumps(log, indent=1, default=str) + "\n", encoding="utf-8")
    return Tuned(best_point, level(values, test.metric), system, record, tried, test)


def halves(study: Study) -> tuple[Study, Study]:
    """Split `study` into a validation and a test study, which share the gallery but no reference and no group."""
    benchmark = study.benchmark
    folds = _assign_folds([(query.task, query.group, _get_reference_key(query)) for query in benchmark.queries], 2)

    def select_fold(fold: int, name: str) -> Study:
        queries = tuple(query for query, index in zip(benchmark.queries, folds, strict=True) if index == fold)
        caveats = (*benchmark.caveats, f"{name} half of the references")
        coverage, half = benchmark.coverage | {"queries": len(queries)}, copy(study)
        half.benchmark = replace(benchmark, queries=queries, caveats=caveats, coverage=coverage)
        return half

    return select_fold(0, "validation"), select_fold(1, "test")


def split_references(values: pd.DataFrame) -> pd.DataFrame:
    """Add the column `half`, which splits the groups as `halves` does, into "choose" and "report"."""
    return values.assign(half=np.where(_assign_value_folds(values, 2), "report", "choose"))


def choose(values: pd.DataFrame, setting: str, metric: str, default: Any) -> Choice:
    """Find the best value of a swept `setting` on one half of `split_references`, and measure it on the other."""
    validation, test = (values[values["half"] == half] for half in ("choose", "report"))
    means = {value: compute_mean(rows, metric) for (value,), rows in group_by_labels(validation, [setting]).items()}
    best = max(means, key=lambda value: (round(means[value], 9), value == default))
    points = group_by_labels(test, [setting])
    best_rows, default_rows = (points.get((value,), test[:0]) for value in (best, default))
    return Choice(best, level(best_rows, metric), difference(best_rows, default_rows, metric))


def out_of_fold(values: pd.DataFrame, settings: Sequence[str], metric: str, folds: int | str = 5) -> pd.DataFrame:
    """Cross-validate a sweep: return each query's values at the `settings` that are best on the other folds.

    `folds` is their number, or a column such as "task", each of whose values is a fold.
    """
    values = values.assign(fold=values[folds] if isinstance(folds, str) else _assign_value_folds(values, folds))
    points, frames = group_by_labels(values, settings).values(), []
    for fold, _ in values.groupby("fold"):
        best_rows = max(points, key=lambda rows: compute_mean(rows[rows["fold"] != fold], metric))
        frames.append(best_rows[best_rows["fold"] == fold])
    return pd.concat(frames, ignore_index=True)


def _assign_folds(rows: Sequence[tuple[str, str, Hashable]], fold_count: int) -> list[int]:
    """Return a fold for each (task, group, reference or None). Rows that share a group or a reference share a fold.

    Within each task, the connected components go to the folds in turn, in a fixed shuffled order.
    """
    components = DisjointSet(group for _, group, _ in rows)
    first_groups: dict[Hashable, str] = {}
    for _, group, reference in rows:
        if reference:
            components.merge(group, first_groups.setdefault(reference, group))
    shuffled_rows = sorted(dict.fromkeys(rows), key=lambda row: (row[0], make_shuffle_key(row[1])))
    roots = dict.fromkeys(components[group] for _, group, _ in shuffled_rows)
    if len(roots) < 2:
        raise SttError("A validation split needs at least two references. Raise the limit.")
    folds = {root: index % fold_count for index, root in enumerate(roots)}
    return [folds[components[group]] for _, group, _ in rows]


def _assign_value_folds(values: pd.DataFrame, fold_count: int) -> list[int]:
    return _assign_folds([(task, group, None) for task, group in values[["task", "group"]].to_numpy()], fold_count)


def _check_disjoint(validation: Study, test: Study) -> None:
    validation_keys = {(_get_reference_key(query), query.text) for query in validation.benchmark.queries}
    if count := sum((_get_reference_key(query), query.text) in validation_keys for query in test.benchmark.queries):
        raise SttError(
            f"{count:,} of the test queries are validation queries too, which would bias the score. "
            "Give a validation study of other queries, or omit it to split this one by reference."
        )


def _get_reference_key(query: Query) -> Hashable:
    """Identify the reference by its file, since two splits may give the same id to different images."""
    return (query.reference.path.absolute(), query.reference.box) if query.reference else None


def _list_extra_columns(study: Study) -> list[str]:
    return list(dict.fromkeys(name for query in study.benchmark.queries for name in get_extra_columns(query)))


def _find_sweep_column(sweep: pd.DataFrame, setting: str) -> str:
    """`Study.sweep` appends underscores to a name that is already a column."""
    return [column for column in sweep if column.rstrip("_").lower() == setting.rstrip("_").lower()][-1]
