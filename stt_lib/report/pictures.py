"""Figures that consist of photographs. Each returns an image. Given `ax`, it shows the image there and returns `ax`."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.evaluation.metrics import find_target_ranks
from stt_lib.evaluation.runs import Run
from stt_lib.media.images import make_preview
from stt_lib.methods.explain import Match
from stt_lib.report.charts import Chart
from stt_lib.report.style import GREEN, WIDTH, create_figure, render_figure
from stt_lib.types import Item, Query, Ranking, make_shuffle_key

_GAP, _LINE_HEIGHT, _TILE_HEIGHT = 0.16, 0.2, 0.8  # in tile widths

type _Source = Image.Image | Item


def sheet(
    pictures: Sequence[_Source], labels: Sequence[str], columns: int = 5, size: float = 1.1, *, ax: Axes | None = None
) -> Chart:
    """A grid of labelled images, each `size` inches wide."""
    row_count = math.ceil(len(pictures) / columns)
    with create_figure(size * columns, (size * 0.8 + 0.4) * row_count) as figure:
        for index, (image, label) in enumerate(zip(pictures, labels, strict=True)):
            _draw_tile(figure.add_subplot(row_count, columns, index + 1), image, textwrap.fill(label, round(13 * size)))
        return _render(figure, ", ".join(labels), "", ax)


def results(
    query: Query, rankings: Mapping[str, Ranking], gallery: Sequence[Item], top: int = 5, *, ax: Axes | None = None
) -> Chart:
    """One query's reference and text, each system's `top` results, and the target. Correct results are framed."""
    return _plot_results([(query, rankings)], gallery, top, "", ax)


def examples(
    runs: Mapping[str, Run],
    queries: int | Sequence[str] = 3,
    top: int = 3,
    name: str = "examples",
    *,
    ax: Axes | None = None,
) -> Chart:
    """A paper's qualitative figure: `results` for several queries of runs on one benchmark, exported as NAME.pdf.

    `queries` lists their ids. A number selects that many in a fixed shuffled order, regardless of their results.
    """
    rows: dict[str, tuple[Query, dict[str, Ranking]]] = {}
    for system, run in runs.items():
        for query, ranking in zip(run.benchmark.queries, run.rankings, strict=True):
            rows.setdefault(query.id, (query, {}))[1][system] = ranking
    shared_ids = {query_id for query_id, (_, rankings) in rows.items() if len(rankings) == len(runs)}
    if isinstance(queries, int):
        queries = sorted(shared_ids, key=make_shuffle_key)[:queries]
    ids = [queries] if isinstance(queries, str) else list(queries)
    if missing := [query_id for query_id in ids if query_id not in shared_ids]:
        raise SttError(f"Not every run has the query {missing[0]!r}. Take ids from the column `query` of their values.")
    if not ids:
        raise SttError("There is no query to show. Give runs on the same queries, as in {'mine': study.run(mine)}.")
    gallery = [item for run in runs.values() for item in run.benchmark.gallery]
    return _plot_results([rows[query_id] for query_id in ids], gallery, top, name, ax)


def overlay(image: Image.Image, heat_map: Tensor, peak: float) -> Image.Image:
    """`heat_map`, scaled to `peak`, in viridis over a greyscale copy of `image`."""
    smooth = Image.fromarray((heat_map / max(peak, 1e-12)).numpy()).resize(image.size, Image.Resampling.BILINEAR)
    colours = sns.color_palette("viridis", as_cmap=True)(np.asarray(smooth), bytes=True)[..., :3]
    return Image.blend(ImageOps.grayscale(image).convert("RGB"), Image.fromarray(colours), 0.68)


def transport_plan(match: Match, name: str = "", *, ax: Axes | None = None) -> Chart:
    """The plans of both directions, with a column for each view and a row for each caption."""
    k, m = match.cosines.shape
    labels = [textwrap.fill(text, 30, max_lines=2, placeholder="…") for text in match.captions]
    plans = {"Forward, Eq. 7: each caption chooses among the views": match.forward}
    plans["Backward, Eq. 8: each view chooses among the captions"] = match.backward
    options = {"annot": m <= 12, "fmt": ".2f", "annot_kws": {"size": 8}, "cbar": False, "linewidths": 0.5}
    with create_figure(WIDTH + 0.4, 1.5 + 0.72 * k) as figure:
        crop_panel, *panels = figure.subplots(3, 1, height_ratios=[11 / m, k, k])
        crop_panel.imshow(np.hstack([np.asarray(crop) for crop in match.crops(112)]), aspect="auto")
        crop_panel.axis("off")
        for panel, (title, plan) in zip(panels, plans.items(), strict=True):
            sns.heatmap(plan.numpy(), vmin=0, vmax=1, cmap="Blues", yticklabels=labels, ax=panel, **options)
            panel.set_title(title, fontsize=9, loc="right")
            panel.tick_params(labelsize=8)
        panels[1].set_xlabel("View (0 is the whole image)")
        return _render(figure, "The transport plans between captions and crops", name, ax)


def _plot_results(
    rows: Sequence[tuple[Query, Mapping[str, Ranking]]], gallery: Sequence[Item], top: int, name: str, ax: Axes | None
) -> Chart:
    """Coordinates are in tile widths, from the top left."""
    items, queries = {item.id: item for item in gallery}, [query for query, _ in rows]
    width = 1 + _GAP + top + (_GAP + 1 if any(query.targets for query in queries) else 0)
    texts = [textwrap.wrap(f"“{q.instruction}”", int(11 * width), max_lines=3, placeholder="…") for q in queries]
    height = sum(_LINE_HEIGHT * len(lines) + _GAP for lines in texts)
    height += sum(len(rankings) for _, rankings in rows) * (_LINE_HEIGHT + _TILE_HEIGHT)
    with create_figure(1.05 * width, 1.05 * height) as figure:
        figure.set_layout_engine("none")

        def add_text(x: float, y: float, text: str, **style: Any) -> None:
            figure.text((x + 0.04) / width, 1 - (y + 0.04) / height, text, va="top", fontsize=9, **style)

        def add_tile(x: float, y: float, item: Item | None, is_framed: bool = False) -> None:
            left, bottom = (x + 0.04) / width, 1 - (y + _LINE_HEIGHT + _TILE_HEIGHT - 0.04) / height
            _draw_tile(figure.add_axes((left, bottom, 0.92 / width, 0.92 * _TILE_HEIGHT / height)), item, "", is_framed)

        y, descriptions = _GAP / 2, []
        for lines, (query, rankings) in zip(texts, rows, strict=True):
            add_text(0, y, "\n".join(lines), fontweight="bold")
            y += _LINE_HEIGHT * len(lines)
            if query.reference:
                add_text(0, y, "reference")
                add_tile(0, y, query.reference)
            if query.targets:
                add_text(width - 1, y, "target" if len(query.targets) == 1 else f"target 1 of {len(query.targets)}")
                add_tile(width - 1, y, items.get(query.targets[0]))
            for system, ranking in rankings.items():
                label = textwrap.shorten(system, 12 * top, placeholder="…")
                add_text(1 + _GAP, y, label + _format_rank(query, ranking))
                for column, item_id in enumerate(ranking.ids[:top]):
                    add_tile(1 + _GAP + column, y, items.get(item_id), item_id in query.targets)
                y += _LINE_HEIGHT + _TILE_HEIGHT
            y += _GAP
            firsts = [f"{system} finds {ranking.ids[0]} first" for system, ranking in rankings.items() if ranking.ids]
            descriptions.append(f"“{query.instruction}”: {'; '.join(firsts)}")
        return _render(figure, f"The best matches for {'. For '.join(descriptions)}", name, ax)


def _format_rank(query: Query, ranking: Ranking) -> str:
    if ranks := find_target_ranks(ranking.ids, query.targets):
        return f": target at {ranks[0]}"
    return f": target beyond {len(ranking.ids)}" if query.targets else ""


def _draw_tile(ax: Axes, source: _Source | None, label: str, is_framed: bool = False) -> None:
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set(visible=is_framed, color=GREEN, linewidth=3.5)
    if source is not None:
        image = make_preview(source, 320) if isinstance(source, Item) else source
        ax.imshow(ImageOps.pad(image, (320, 256), color="white"))
        ax.set_title(label, fontsize=9, pad=4)


def _render(figure: Figure, alt: str, name: str, ax: Axes | None) -> Chart:
    if ax is None:
        return render_figure(figure, alt, name, has_photos=True)
    ax.imshow(Image.open(io.BytesIO(render_figure(figure, alt, has_photos=True).data)))
    ax.axis("off")
    return ax
