"""Tables, charts and sentences of a record. Those of a suite show each task, and the mean of the tasks.

Each is exported under `name`, or else under the record's name. Given `ax`, a chart draws there and exports nothing. A
suite's chart then shows only the mean of the tasks.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import pandas as pd
from IPython.display import HTML
from matplotlib.axes import Axes

from stt_lib.evaluation.analysis import compute_task_differences
from stt_lib.evaluation.records import Record
from stt_lib.evaluation.summaries import MEAN, level, split_by_task, summarize
from stt_lib.report import by_task, charts, prose, tables
from stt_lib.report.charts import Chart
from stt_lib.report.drawings import log_drawing


@log_drawing
def table(
    record: Record,
    baseline: Any = None,
    name: str = "",
    *,
    by: Sequence[str] = (),
    metrics: Sequence[str] = (),
    gains: bool = False,
    means: Mapping[str, int] | None = None,
    seconds: Record | None = None,
    digits: int = 1,
    note: str = "",
) -> HTML:
    """A row for each system, with its difference from `baseline`. With `gains`, a suite has that for every task.

    `means` maps further metrics, which get no interval, to their decimals. `seconds` is a record of timings.
    """
    by, means = list(by or record.about["by"]), means or {}
    metrics = list(metrics or [metric for metric in record.about["metrics"] if metric not in means][:3])
    values = record.values.sort_values(by[0], key=lambda column: column.factorize()[0], kind="stable")
    summary = _summarize_tasks(values, by, list(dict.fromkeys([*metrics, *record.about["metrics"]])), baseline)
    if "kind" in summary:
        cells, caption, bold_scores = by_task.make_table(summary, by, gains, record.kinds)
    else:
        cells = tables.readable(summary, metrics, digits)
        cells = cells.rename(columns=lambda heading: heading.replace(record.metric, _format_metric(record)))
        caption, bold_scores = tables.measured(summary[summary["metric"].isin(metrics)]), None
    for metric, decimals in means.items():
        cells[metric] = values.groupby(by)[metric].mean().round(decimals)
    if seconds:
        mean_seconds = seconds.values.groupby("system")["seconds"].mean()
        cells["seconds a query"] = mean_seconds.round(2)
        summary["seconds a query"] = summary["system"].map(mean_seconds)
    caption, name = f"{caption} {note}".strip(), name or record.name
    return tables.show(cells, caption, name, summary.round(4), sources=record.links, bold_scores=bold_scores)


@log_drawing
def chart(record: Record, baseline: Any = None, name: str = "", *, ax: Axes | None = None) -> Chart:
    """Each system's score and interval, and its paired difference from `baseline`. See `charts.intervals`."""
    summary = _summarize_tasks(record.values, record.about["by"], [record.metric], baseline)
    name, random_baselines, metric = name or record.name, _get_random_baselines(record), _format_metric(record)
    if "kind" in summary and ax is None:
        return by_task.plot_intervals(summary, random_baselines, record.kinds, name)
    rows = _select_task(summary, MEAN).assign(metric=metric)
    return charts.intervals(rows, metric, random_baselines.get(MEAN), name, ax=ax)


@log_drawing
def curves(
    record: Record,
    x: str,
    beside: Record | None = None,
    name: str = "",
    *,
    hue: str | None = None,
    xlabel: str = "",
    log: bool = False,
    system: str = "STT",
    ax: Axes | None = None,
) -> Chart:
    """The score against the swept setting `x`. Each system of `beside` is a reference line, on the same queries."""
    summary = _summarize_tasks(record.values, [hue, x] if hue else [x], [record.metric])
    name, baselines, metric = name or record.name, _get_random_baselines(record), _format_metric(record)
    levels = {task: {"random": baselines[task]} if baselines else {} for task in split_by_task(record.values)}
    if beside:
        for task, values in split_by_task(beside.select({"query": list(record.values["query"].unique())})).items():
            for label, system_values in values.groupby("system", sort=False):
                levels[task][str(label)] = level(system_values, record.metric).value

    def draw_task(ax: Axes, task: str) -> None:
        charts.draw_curves(ax, _select_task(summary, task), x, levels[task], hue, log, system)

    if "kind" in summary and ax is None:
        return by_task.plot_curves(summary, draw_task, xlabel or x, record.kinds, name)
    rows = _select_task(summary, MEAN).assign(metric=metric)
    return charts.curves(rows, x, metric, levels[MEAN], hue, xlabel, log, system, name, ax=ax)


@log_drawing
def stacks(
    record: Record,
    metrics: Sequence[str],
    xlabel: str,
    title: str,
    name: str = "",
    where: Mapping[str, Any] | None = None,
    *,
    ax: Axes | None = None,
) -> Chart:
    """A bar for each system, with a segment for each metric's mean. `where` is as in `Record.select`."""
    means = record.select(where).groupby("system", sort=False)[list(metrics)].mean()
    return charts.stacks(means, xlabel, title, name=name or record.name, ax=ax)


def versus(record: Record, first: Any, second: Any, names: Sequence[str] = ()) -> str:
    """Describe a paired difference, and the tasks on which it is significant. A system is a label or a dict of them."""
    labels = [side if isinstance(side, Mapping) else {record.about["by"][0]: side} for side in (first, second)]
    gains = compute_task_differences(record.select(labels[0]), record.select(labels[1]), record.metric)
    first_name, second_name = names or (first, second)
    sentence = prose.versus(first_name, second_name, gains.pop(MEAN))
    ahead = [f"{task} ({gain.value:+.1f})" for task, gain in gains.items() if gain.low > 0]
    behind = [f"{task} ({gain.value:+.1f})" for task, gain in gains.items() if gain.high < 0]
    clauses = [f"{word} on {prose.listed(tasks)}" for word, tasks in (("ahead", ahead), ("behind", behind)) if tasks]
    return f"{sentence} By task, the first is clearly {', and '.join(clauses)}." if clauses else sentence


def _format_metric(record: Record) -> str:
    """The display name of the record's headline metric."""
    if not record.kinds:
        return record.metric
    task, *other_tasks = record.values["task"].unique()
    return "Mean over the tasks" if other_tasks else f"{task}, {record.kinds[task]}"


def _get_random_baselines(record: Record) -> dict[str, float]:
    """The expected score of a random ranking, for each task of the values and for `MEAN`. Empty if not recorded."""
    recorded = record.about.get("chance", {})
    if not recorded or not record.kinds:
        return dict(recorded)
    baselines = {task: recorded[task] for task in record.values["task"].unique()}
    return baselines | {MEAN: fmean(baselines.values())}


def _summarize_tasks(values: pd.DataFrame, by: Sequence[str], metrics: list[str], baseline: Any = None) -> pd.DataFrame:
    """As `summarize`. A suite gets rows for each task and for `MEAN`, which the column `kind` distinguishes."""
    baseline = tuple(baseline) if isinstance(baseline, list) else baseline  # JSON has no tuples
    tasks = split_by_task(values)
    summaries = {task: summarize(rows, by, metrics=metrics, baseline=baseline) for task, rows in tasks.items()}
    if len(summaries) == 1:
        return summaries[MEAN]
    return pd.concat([summary.assign(kind=task) for task, summary in summaries.items()], ignore_index=True)


def _select_task(summary: pd.DataFrame, task: str) -> pd.DataFrame:
    return summary[summary["kind"] == task] if "kind" in summary else summary
