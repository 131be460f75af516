"""The chart of accuracy against latency."""

from itertools import cycle

import seaborn as sns
from IPython.display import Image

from stt_lib import summarize
from stt_lib.report import MEAN, Record, create_figure, log_drawing, render_figure


@log_drawing
def costs(record: Record, seconds: Record, name: str) -> Image:
    """The score and interval of each system that was timed, against its seconds per query."""
    mean_seconds = seconds.values.groupby("system")["seconds"].mean()
    points = summarize(record.select({"system": list(mean_seconds.index)}), metrics=[record.metric])
    points = points.assign(seconds=points["system"].map(mean_seconds)).sort_values("value", ascending=False)
    metric = "Mean over the tasks" if record.kinds else record.metric
    with create_figure(5.2, 5) as figure:
        ax = figure.subplots()
        ax.vlines(points["seconds"], points["low"], points["high"], color="0.75")
        colours = sns.color_palette("colorblind", len(points))
        markers = dict(zip(points["system"], cycle("osD^vPX"), strict=False))  # a repeated colour gets another shape
        style = {"palette": colours, "markers": markers, "edgecolor": "0.2", "s": 70, "zorder": 3}
        sns.scatterplot(points, x="seconds", y="value", hue="system", style="system", ax=ax, **style)
        if (random_baseline := record.about.get("chance", {}).get(MEAN)) is not None:
            ax.axhline(random_baseline, color="0.45", linestyle=":", label=f"random ({random_baseline:.1f})")
        ax.set(xscale="log", xlabel="Seconds per query, cold", ylabel=f"{metric} (%), with 95% interval")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, frameon=False)
        alt = "Each method's score against its seconds per query"
        return render_figure(figure, alt, name, title=record.about["benchmark"])
