"""One self-contained HTML page with the queries on which saved runs differ."""

import math
from collections.abc import Mapping
from html import escape

from stt_lib.datasets.names import redact_paths
from stt_lib.errors import SttError
from stt_lib.evaluation.metrics import find_target_ranks
from stt_lib.evaluation.runs import DISPLAYED_RESULT_COUNT, Run
from stt_lib.media.images import encode_data_url, make_preview
from stt_lib.types import Item, Query, Ranking

MAX_QUERIES = 50  # shown in each direction
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse } th, td { padding: .15rem .7rem; text-align: right; white-space: nowrap }
thead { border-bottom: 1px solid #999 } details { overflow-x: auto } summary { cursor: pointer }
article { border-top: 1px solid #ccc; padding-bottom: .8rem } h3 { margin: .7rem 0 0; overflow-wrap: anywhere }
small, figcaption { color: #595959; font-size: .75rem; overflow-wrap: anywhere }
.row { display: grid; grid-template-columns: 1.1fr repeat(6, 1fr); gap: .5rem; margin-top: .5rem }
.row > * { min-width: 0; margin: 0; overflow-wrap: anywhere }
.picture { aspect-ratio: 4 / 3; background: #f1f1f1 center / contain no-repeat; print-color-adjust: exact }
.target .picture { outline: 3px solid #029e73; outline-offset: -3px } .target b { color: #01704f }
"""


def render_differences(runs: Mapping[str, Run], items: Mapping[str, Item], caption: str, table: str) -> tuple[str, int]:
    """Return the page, and the number of unreadable images. The first run is the baseline, and `table` is HTML."""
    baseline, *others = runs
    rankings: dict[str, dict[str, Ranking]] = {query.id: {} for query in runs[baseline].benchmark.queries}
    for name, run in runs.items():
        for query, ranking in zip(run.benchmark.queries, run.rankings, strict=True):
            rankings[query.id][name] = ranking
    changes = []
    for query in runs[baseline].benchmark.queries:
        baseline_dcg, *other_dcgs = (_compute_dcg(query, ranking) for ranking in rankings[query.id].values())
        if gain := max((dcg - baseline_dcg for dcg in other_dcgs), key=abs):
            changes.append((gain, query))
    changes.sort(key=lambda change: -abs(change[0]))

    image_numbers: dict[str, int] = {}
    sections, subject = [], escape(others[0]) if len(others) == 1 else "another run"
    for direction, sign in (("better", 1), ("worse", -1)):
        queries = [query for gain, query in changes if sign * gain > 0]
        note = f", of which the {MAX_QUERIES} largest changes are shown" if len(queries) > MAX_QUERIES else ""
        sections.append(f'<h2 id="{direction}">Where {subject} does {direction} than {escape(baseline)}</h2>')
        sections.append(f"<p>{len(queries):,} {'query' if len(queries) == 1 else 'queries'}{note}.</p>")
        sections += [_render_query(query, rankings[query.id], image_numbers) for query in queries[:MAX_QUERIES]]
    # Each image is a CSS rule, so that it is stored once however often it is shown.
    urls = {number: _encode_thumbnail(items.get(item_id)) for item_id, number in image_numbers.items()}
    rules = "".join(f".p{number} {{ background-image: url({url}) }}\n" for number, url in urls.items() if url)
    title = escape(f"{', '.join(others)} against {baseline}")
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>
<style>{_STYLE}{rules}</style>
<h1>{title}</h1><p>{escape(caption)}</p><details open><summary>Metrics</summary>{table}</details>
<p>The runs rank the targets differently on {len(changes):,} of {len(rankings):,} queries:
<a href="#better">better</a> or <a href="#worse">worse</a>, with the largest changes first.</p>
{"".join(sections)}</html>
"""
    return page, list(urls.values()).count("")


def _render_query(query: Query, rankings: Mapping[str, Ranking], image_numbers: dict[str, int]) -> str:
    """Also assigns a number in `image_numbers` to each image that it shows."""

    def render_tile(item_id: str, label: str) -> str:
        number, text = image_numbers.setdefault(item_id, len(image_numbers)), escape(redact_paths(item_id))
        image = f'<div class="picture p{number}" role="img" aria-label="{text}"></div>'
        css_class = "target" if item_id in query.targets else ""
        return f'<figure class="{css_class}">{image}<figcaption><b>{label}</b> {text}</figcaption></figure>'

    tiles = [render_tile(query.reference.id, "reference")] if query.reference else []
    tiles += [render_tile(target, "target") for target in query.targets[:DISPLAYED_RESULT_COUNT]]
    rows = [f"<div>Query</div>{''.join(tiles)}"]
    for name, ranking in rankings.items():
        ranks = ", ".join(map(str, find_target_ranks(ranking.ids, query.targets)[:DISPLAYED_RESULT_COUNT]))
        outcome = f"target at {ranks}" if ranks else f"no target in its {len(ranking.ids)}"
        top = enumerate(ranking.ids[:DISPLAYED_RESULT_COUNT], 1)
        tiles = [render_tile(item_id, f"{rank} ✓" if item_id in query.targets else str(rank)) for rank, item_id in top]
        rows.append(f"<div><b>{escape(name)}</b><br><small>{outcome}</small></div>{''.join(tiles)}")
    details = "; ".join([f"query {query.id}", *(f"{name}: {value}" for name, value in query.extra.items())])
    body = "".join(f'<div class="row">{row}</div>' for row in rows)
    return f"<article><h3>“{escape(query.text)}”</h3><small>{escape(details)}</small>{body}</article>"


def _compute_dcg(query: Query, ranking: Ranking) -> float:
    return sum(1 / math.log2(1 + rank) for rank in find_target_ranks(ranking.ids, query.targets))


def _encode_thumbnail(item: Item | None) -> str:
    """Return a data URL, or an empty string if the image is missing or unreadable."""
    try:
        return encode_data_url(make_preview(item, 200), quality=75) if item and item.path.is_file() else ""
    except SttError:
        return ""
