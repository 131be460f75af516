"""A suite's summary as a table or as panels. Its column `kind` has the task of each row, or `MEAN` for their mean."""

import textwrap
from collections.abc import Callable, Mapping, Sequence

import pandas as pd
from IPython.display import Image
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stt_lib.evaluation.summaries import MEAN
from stt_lib.report import charts, tables
from stt_lib.report.style import WIDTH, create_figure, render_figure


def make_table(
    summary: pd.DataFrame, by: Sequence[str], show_gains: bool, task_metrics: Mapping[str, str]
) -> tuple[pd.DataFrame, str, pd.DataFrame]:
    """Return a table with a column for each task, its caption, and the scores that determine its bold cells."""
    columns, bold_scores = {}, {}
    for task, rows in summary.groupby("kind", sort=False):
        title, cells = _format_title(str(task), task_metrics), tables.readable(rows.drop(columns="kind"))
        columns[title] = cells.iloc[:, 0]
        bold_scores[title] = pd.Series(rows.loc[rows["metric"] == rows["metric"].iloc[0], "value"].round(1).array)
        if "gain" in summary and show_gains:
            columns[title] = cells.iloc[:, 1].where(cells.iloc[:, 1] != "", cells.iloc[:, 0])
        elif "gain" in summary and task == MEAN:
            columns[f"{MEAN} minus {rows['baseline'].iloc[0]}"] = cells.iloc[:, 1]
    counts = summary[summary["kind"] != MEAN].drop_duplicates("kind").itertuples()
    caption = tables.measured(summary[summary["kind"] == MEAN])
    caption += f" Queries by task: {', '.join(f'{row.kind} {row.queries:,}' for row in counts)}."
    if "gain" in summary and show_gains:
        caption += f" Signed values are paired differences from {summary['baseline'].iloc[0]}."
    caption += " The mean weighs the tasks equally."
    return pd.DataFrame(columns).rename_axis(by), caption, pd.DataFrame(bold_scores)


def plot_intervals(
    summary: pd.DataFrame, random_baselines: Mapping[str, float], task_metrics: Mapping[str, str], name: str
) -> Image:
    """A panel of scores for each task and for their mean, then the mean's paired differences if there is a baseline."""
    system_column, panels = summary.columns[1], dict(list(summary.groupby("kind", sort=False)))
    panel_count = len(panels) + ("gain" in summary)
    row_height = 0.55 + charts.compute_height(panels[MEAN][system_column], 0.2)
    with create_figure(WIDTH, 0.7 + (panel_count + 1) // 2 * row_height) as figure:
        axes = _create_panels(figure, panel_count, sharey=True)
        for ax, (task, rows) in zip(axes, panels.items(), strict=False):
            charts.draw_scores(ax, rows, system_column, random_baselines.get(str(task)))
            ax.set(title=_format_title(str(task), task_metrics), xlim=(-3, 100), xticks=[0, 25, 50, 75, 100])
        if "gain" in summary:
            charts.draw_gains(axes[-1], panels[MEAN], system_column)
            axes[-1].set_title(textwrap.fill(f"{MEAN} minus {summary['baseline'].iloc[0]}", 18, break_on_hyphens=False))
        note = ". The dotted line is the random baseline." if random_baselines else ""
        figure.supxlabel(f"Percent, with 95% intervals{note}", fontsize="small")
        best = "; ".join(f"{task}, {rows.loc[rows['value'].idxmax(), system_column]}" for task, rows in panels.items())
        alt = f"Scores by task, with intervals. The highest: {best}."
        return render_figure(figure, alt, name, title=summary["benchmark"].iloc[0])


def plot_curves(
    summary: pd.DataFrame, draw: Callable[[Axes, str], None], xlabel: str, task_metrics: Mapping[str, str], name: str
) -> Image:
    """A panel for each task and for their mean, which `draw(ax, task)` fills, and one legend for all."""
    tasks = list(summary["kind"].unique())
    with create_figure(WIDTH, 1.3 + 1.6 * ((len(tasks) + 1) // 2)) as figure:
        for ax, task in zip(_create_panels(figure, len(tasks), sharey=False), tasks, strict=True):
            draw(ax, task)
            ax.set_title(_format_title(task, task_metrics))
        ax.set_xlabel(textwrap.fill(xlabel, 28))
        handles, labels = ax.get_legend_handles_labels()
        labels = [label.partition(" (")[0] for label in labels]  # a reference line's value differs by task
        figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
        figure.supylabel("Percent, with 95% intervals", fontsize="medium")
        return render_figure(figure, f"Scores against {xlabel}, by task", name, title=summary["benchmark"].iloc[0])


def _create_panels(figure: Figure, count: int, sharey: bool) -> list[Axes]:
    """Two panels in a row, which is as many as a phone can show."""
    axes = list(figure.subplots((count + 1) // 2, 2, sharey=sharey).flat)
    for ax in axes[count:]:
        ax.set_visible(False)
    return axes[:count]


def _format_title(task: str, task_metrics: Mapping[str, str]) -> str:
    return f"{task}, {task_metrics[task]}" if task in task_metrics else task
