"""Sentences and HTML fragments that are computed from a run, so that they stay true under other parameters."""

import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from IPython.display import HTML

from stt_lib.evaluation.intervals import MIN_GROUPS, Estimate
from stt_lib.evaluation.provenance import get_package_versions
from stt_lib.types import escape_surrogates

if TYPE_CHECKING:  # importing it would load torch
    from stt_lib.models.hardware import Hardware

type Links = Mapping[str, str]
"""URLs by link text."""


def say(*paragraphs: str) -> HTML:
    """Show plain text, in which **this** is bold."""
    bodies = (re.sub(r"\*\*(.+?)\*\*", r"<strong>\1</strong>", escape_html(text)) for text in paragraphs)
    return HTML("".join(f"<p>{body}</p>" for body in bodies))


def preformatted(text: str) -> HTML:
    return HTML(f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>')


def versus(first: str, second: str, gain: Estimate, unit: str = "points", digits: int = 1) -> str:
    """Describe the paired difference `gain`, which is `first` minus `second`.

    >>> versus("STT", "text", Estimate(2.0, -1.0, 5.0))
    'STT and text are too close to call: +2.0 [-1.0, +5.0] points.'
    >>> versus("STT", "text", Estimate(2.0, math.nan, math.nan))
    'STT minus text is +2.0 points, from too few groups of queries to call (8 are needed).'
    """
    amount = f"{gain:+.{digits}f} {unit}"
    if math.isnan(gain.value):
        return f"{first} and {second} have no values to pair."
    if math.isnan(gain.low):
        return f"{first} minus {second} is {amount}, from too few groups of queries to call ({MIN_GROUPS} are needed)."
    if gain.low == gain.high == 0:
        return f"{first} and {second} give identical results."
    if gain.low > 0 or gain.high < 0:
        return f"{first} is **{'ahead of' if gain.low > 0 else 'behind'}** {second}: {amount}."
    return f"{first} and {second} are too close to call: {amount}."


def show_provenance(data: Iterable[str], checkpoints: Iterable[Mapping[str, str]], hardware: Hardware | None) -> HTML:
    """List the data, checkpoints, hardware, commit and package versions of a notebook's run."""
    models = "; ".join(dict.fromkeys(f"{model['model']} ({model['revision']})" for model in checkpoints))
    versions = dict(get_package_versions())
    facts = {
        "Data": "; ".join(dict.fromkeys(data)) or "none",
        "Checkpoints": re.sub(r"\(([0-9a-f]{10})[0-9a-f]{30}\)", r"(\1)", models) or "none",  # with short hashes
        "Hardware": f"{hardware.describe()}, {hardware.precision}" if hardware else "not used",
        "Commit": versions.pop("commit"),
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
    }
    items = "".join(f"<li><strong>{name}:</strong> {html.escape(fact)}</li>" for name, fact in facts.items())
    return HTML(f"<hr><ul>{items}</ul>")


def listed(names: Sequence[str]) -> str:
    """
    >>> listed(["a"]), listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def short(model: str) -> str:
    """
    >>> short("HuggingFaceTB/SmolVLM-256M-Instruct")
    'SmolVLM-256M'
    """
    return re.sub(r"(-Video)?-Instruct|-patch16-224", "", model.rstrip("/").rpartition("/")[2])


def seeds(numbers: Sequence[int]) -> str:
    """
    >>> seeds([0]), seeds([0, 1, 2])
    ('seed 0', 'seeds 0, 1, 2')
    """
    return f"{'seeds' if len(numbers) > 1 else 'seed'} {', '.join(map(str, numbers))}"


def shorten_label(label: str) -> str:
    """Abbreviate the caveats of a benchmark label, if they exceed 50 characters."""
    return re.sub(r" \((.{50,})\)", lambda match: " (reduced)" if "reduced" in match[1] else " (with caveats)", label)


def escape_html(value: object) -> str:
    """Also isolates dollar signs, since Jupyter renders the text between two of them as a formula."""
    return html.escape(escape_surrogates(value), quote=False).replace("$", "<span>$</span>")


def format_links(links: Links) -> str:
    return ", ".join(f'<a href="{html.escape(url)}">{escape_html(text)}</a>' for text, url in links.items())


def format_downloads(links: Links) -> str:
    return f'<p class="stt-files"><small>Download: {format_links(links)}</small></p>'
