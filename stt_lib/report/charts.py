"""Charts of the frames that `summarize` returns.

Each returns an image, which it also exports if given a `name`. Given `ax`, it draws there and returns `ax`.
"""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

import matplotlib as mpl
import numpy as np
import pandas as pd
from IPython.display import Image
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from stt_lib.evaluation.intervals import Estimate
from stt_lib.evaluation.summaries import GAIN_COLUMNS
from stt_lib.report.style import BLUE, GREY, ORANGE, PALETTE, WIDTH, create_figure, render_figure

type Chart = Image | Axes

_MARKERS = "osD^vPX*"
_MARGIN = 0.03  # the fraction of a metric's axis that lies below zero, so that a line near zero is visible


def intervals(
    summary: pd.DataFrame, metric: str, chance: float | None, name: str = "", *, ax: Axes | None = None
) -> Chart:
    """Each system's score and interval, beside its paired difference from any baseline. For both, `ax` is a pair."""
    rows, system_column = summary[summary["metric"] == metric], summary.columns[1]

    def draw(score_ax: Axes, gain_ax: Axes | None = None) -> None:
        draw_scores(score_ax, rows, system_column, chance)
        score_ax.set_xlabel(_format_axis_label(metric, rows, 22 if gain_ax else 50))
        if gain_ax and "gain" in rows:
            draw_gains(gain_ax, rows, system_column)
            gain_ax.set_xlabel(textwrap.fill(f"Paired difference from {rows['baseline'].iloc[0]}", 22))

    values = "; ".join(f"{system} {value:.1f}" for system, value in rows[[system_column, "value"]].to_numpy())
    height, alt = 1.7 + compute_height(rows[system_column], 0.27), f"{metric} of each system: {values}"
    return _make_chart(draw, ax, height, alt, _get_label(summary), name, panel_count=2 if "gain" in rows else 1)


def curves(
    summary: pd.DataFrame,
    x: str,
    metric: str,
    levels: Mapping[str, float],
    hue: str | None = None,
    xlabel: str = "",
    log: bool = False,
    system: str = "STT",
    name: str = "",
    *,
    ax: Axes | None = None,
) -> Chart:
    """`metric` against the swept setting `x`, with its interval as a band. `levels` are horizontal reference lines."""
    rows = summary[summary["metric"] == metric]

    def draw(ax: Axes) -> None:
        draw_curves(ax, rows, x, levels, hue, log, system)
        ax.set(xlabel=xlabel or x, ylabel=_format_axis_label(metric, rows, 32))

    alt = f"{metric} against {x}, which is highest at {rows.loc[rows['value'].idxmax(), x]:g}"
    return _make_chart(draw, ax, 4, alt, _get_label(summary), name)


def stacks(
    table: pd.DataFrame,
    xlabel: str,
    title: str,
    colours: Sequence[object] | None = None,
    name: str = "",
    *,
    ax: Axes | None = None,
) -> Chart:
    """A bar for each row of `table`, with a segment for each column. The legend omits segments too thin to see."""
    bars = table.rename(index=lambda label: textwrap.shorten(str(label), 28, placeholder="…"))
    totals = bars.sum(axis=1)

    def draw(ax: Axes) -> None:
        bars.iloc[::-1].plot.barh(stacked=True, ax=ax, width=0.7, color=colours, linewidth=0.5, legend=False)
        for segments, longest in zip(ax.containers[-len(bars.columns) :], bars.max(), strict=True):
            if longest < 0.005 * totals.max():
                segments.set_label("_nolegend_")
        if totals.min() < 0.1 * totals.max():  # a short bar cannot be read from the axis
            labels = [f"{total:.3g}" for total in totals[::-1]]
            ax.bar_label(ax.containers[-1], labels, padding=3, fontsize="small")  # type: ignore[arg-type]
            ax.set_xlim(right=1.15 * totals.max())
        ax.set(xlabel=xlabel, ylabel="")
        ax.grid(False, axis="y")

    alt = f"{xlabel}, as stacked bars. In all: " + "; ".join(f"{bar} {total:,.4g}" for bar, total in totals.items())
    return _make_chart(draw, ax, 2 + 0.27 * len(table), alt, title, name)


def draw_scores(ax: Axes, rows: pd.DataFrame, system_column: str, random_baseline: float | None) -> None:
    _draw_intervals(ax, rows[system_column], rows[list(Estimate._fields)], BLUE)
    if random_baseline is not None:
        ax.axvline(random_baseline, color=GREY, linestyle=":", label=f"random ({random_baseline:.1f})")
    ax.set_xlim(left=-_MARGIN * ax.get_xlim()[1])


def draw_gains(ax: Axes, rows: pd.DataFrame, system_column: str) -> None:
    _draw_intervals(ax, rows[system_column], rows[list(GAIN_COLUMNS)], ORANGE)
    ax.axvline(0, color=GREY, linewidth=1)


def draw_curves(
    ax: Axes, rows: pd.DataFrame, x: str, levels: Mapping[str, float], hue: str | None, log: bool, system: str
) -> None:
    """Markers are hollow and differ in shape, so that curves that coincide all stay visible."""
    groups = rows.groupby(hue, sort=False) if hue else [(system, rows)]
    for (name, curve), colour, marker in zip(groups, cycle(PALETTE), cycle(_MARKERS)):
        curve, label = curve.sort_values(x), str(name) if hue in (None, "method", "system") else f"{hue} = {name}"
        ax.plot(curve[x], curve["value"], color=colour, marker=marker, markerfacecolor="none", label=label)
        ax.fill_between(curve[x], curve["low"], curve["high"], color=colour, alpha=0.12, linewidth=0)
    for (name, value), linestyle in zip(levels.items(), cycle([":", "--", "-."])):
        ax.axhline(value, color=GREY, linestyle=linestyle, label=f"{name} ({value:.1f})")
    ax.set_ylim(bottom=-_MARGIN * ax.get_ylim()[1])
    if log:
        ax.set_xscale("log")
        ax.xaxis.set_minor_locator(NullLocator())
    max_ticks = 10 if ax.get_position().width > 0.5 else 5
    if len(ticks := sorted(rows[x].unique())) <= max_ticks or log:
        if sum(len(f"{tick:g}") for tick in ticks) > 3 * max_ticks:
            ticks = ticks[::2]
        ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])


def compute_height(names: pd.Series, row_height: float) -> float:
    """The inches that one row for each name requires, allowing for wrapped names."""
    return len(names) * (row_height + 0.17 * max(label.count("\n") for label in _wrap_names(names)))


def _make_chart(
    draw: Callable[..., None], ax: Axes | None, height: float, alt: str, title: str, name: str, panel_count: int = 1
) -> Chart:
    """Call `draw` on the caller's `ax`, or else on the panels of a new figure, which is then rendered."""
    if ax is not None:
        with mpl.rc_context({"text.parse_math": False}):
            draw(*(panels := np.array(ax).ravel()))
            if panels[0].get_legend_handles_labels()[1]:
                panels[0].legend(frameon=False)
        return ax
    with create_figure(WIDTH, height) as figure:
        draw(*figure.subplots(1, panel_count, sharey=True, squeeze=False)[0])
        if labels := figure.axes[0].get_legend_handles_labels()[1]:
            figure.legend(loc="outside lower center", ncols=3 if max(map(len, labels)) < 17 else 2, frameon=False)
        return render_figure(figure, alt, name, title=title)


def _draw_intervals(ax: Axes, names: pd.Series, estimates: pd.DataFrame, colour: tuple[float, float, float]) -> None:
    (values, lows, highs), positions = estimates.to_numpy(float).T, range(len(names))
    ax.hlines(positions, lows, highs, color=colour, linewidth=2)
    ax.scatter(values, positions, 32, color=colour, edgecolor="white", linewidth=0.5, zorder=3)
    ax.set_yticks(positions, _wrap_names(names))
    ax.set_ylim(len(names) - 0.5, -0.5)


def _wrap_names(names: pd.Series) -> list[str]:
    """If one name is too long to leave space for the panels, all are wrapped."""
    width = 18 if names.astype(str).str.len().max() > 26 else 26
    return [textwrap.fill(str(name), width, break_on_hyphens=False) for name in names]


def _format_axis_label(metric: str, rows: pd.DataFrame, line_length: int) -> str:
    has_interval = rows["low"].notna()
    if not has_interval.any():
        return textwrap.fill(f"{metric} (%); too few groups for intervals", line_length)
    return textwrap.fill(f"{metric} (%), with 95% interval{'' if has_interval.all() else ' if any'}", line_length)


def _get_label(summary: pd.DataFrame) -> str:
    return "; ".join(summary["benchmark"].unique())
