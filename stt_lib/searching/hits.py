"""What a search returns."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stt_lib.media.parts import Part
from stt_lib.methods.method import Scored
from stt_lib.searching.contact_sheet import render_grid
from stt_lib.types import Item, ParsedQuery, Query

_MAX_THUMBNAILS = 100
_MAX_OTHER_SUBJECTS = 4


class _PathAndScore(NamedTuple):
    path: Path
    score: float


class Hit(_PathAndScore):
    """One result. It unpacks as (path, score)."""

    item: Item
    """What matched: the file, or a scene, page or tile of it."""
    copies: tuple[Path, ...] = ()
    """The other files of the same image, such as duplicates and the RAW file of the same shot."""
    terms: Mapping[str, float] = {}
    """The terms that add up to the score, if it is a sum."""

    @property
    def where(self) -> str:
        """Where in the file the match lies, in words. It is empty if the whole file matched."""
        return self.item.where if isinstance(self.item, Part) else ""

    @property
    def place(self) -> dict[str, Any]:
        """The same in numbers: start and end in seconds, or x, y, width and height in pixels."""
        return self.item.as_json() if isinstance(self.item, Part) else {}


class Reading(NamedTuple):
    """The subject, the positive text and the negative text that a search used. A part that it lacks is empty."""

    subject: str
    wanted: str
    gone: str


class Hits(list[Hit]):
    """A list that a notebook shows as thumbnails."""

    weak: bool | None = None
    """Whether nothing in the directory is a close match. It is None if the encoder or the method cannot tell."""
    warnings: Sequence[str] = ()
    total: int = 0
    """The number of results, of which these are the first."""
    query: Query | None = None
    scored: Scored | None = None
    """The first query that the method was given, and its output. The explorer draws its heat maps from them."""

    @property
    def parsed_query(self) -> ParsedQuery | None:
        """None for a method that embeds the text as it stands."""
        return next(iter(self.scored.parsed_queries), None) if self.scored else None

    @property
    def reading(self) -> Reading | None:
        parsed = self.parsed_query
        return Reading(parsed.subject, parsed.positive_text, parsed.negative_text) if parsed else None

    @property
    def subjects(self) -> Mapping[str, float]:
        """The candidate subjects of the reference with their probabilities, the most probable first."""
        return self.parsed_query.subjects if self.parsed_query else {}

    def describe_parsing(self) -> str:
        """Such as "Subject: a zebra. Positive text: only one." It is empty if that would only repeat the text."""
        if not self.reading or (self.query and self.reading == ("", self.query.text, "")):
            return ""
        parts = dict(zip(("Subject", "Positive text", "Negative text"), self.reading, strict=True))
        parts["Other candidate subjects"] = ", ".join(list(self.subjects)[1 : 1 + _MAX_OTHER_SUBJECTS])
        return " ".join(f"{label}: {part.rstrip('.')}." for label, part in parts.items() if part)

    def _repr_html_(self) -> str:
        remainder = f"And {len(self) - _MAX_THUMBNAILS:,} more." if len(self) > _MAX_THUMBNAILS else ""
        return render_grid(self, _MAX_THUMBNAILS) + remainder
