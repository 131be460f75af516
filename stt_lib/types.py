"""The data model: items, queries, benchmarks and rankings."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from stt_lib.errors import NoReferenceError, SttError

MAX_TEXT_LENGTH = 10_000
CLIP_SUFFIXES = frozenset(
    """.mp4 .m4v .mov .qt .webm .mkv .avi .divx .mts .m2ts .m2t .tod .mpg .mpeg .mpe .vob .3gp .3g2 .3gpp .wmv .asf
    .flv .ogv .dv""".split()
)


def escape_surrogates(name: object) -> str:
    r"""Escape the bytes of a file name that are not UTF-8, so that the name can be written to any file or page.

    >>> print(escape_surrogates("caf\udce9.jpg"), escape_surrogates("café.jpg"))
    caf\udce9.jpg café.jpg
    """
    return str(name).encode(errors="backslashreplace").decode()


@dataclass(frozen=True, slots=True)
class Item:
    """An image or a clip. With `box` (x, y, width, height) it is one object in an image."""

    id: str
    path: Path
    box: tuple[float, float, float, float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", escape_surrogates(self.id))
        if isinstance(self.path, str):
            object.__setattr__(self, "path", Path(os.path.expanduser(self.path)))

    @property
    def is_clip(self) -> bool:
        return "." + str(self.path).rpartition(".")[2].lower() in CLIP_SUFFIXES  # much faster than `Path.suffix`


class Ids(tuple[str, ...]):
    """Ids that are already strings. Queries that are given the same `Ids` share that object, with no copy."""


@dataclass(frozen=True, kw_only=True)
class Query:
    """A text and an optional reference, with every rule by which their ranking is judged."""

    text: str
    reference: Item | None = None
    id: str = ""
    """Defaults to a hash of the query's content, so that two runs pair up in whatever order the queries were built."""
    instruction: str = ""
    """What the MLLM reads, where `text` is a bare word. Defaults to `text`."""
    narration: str = ""
    """A description of a reference clip."""
    targets: tuple[str, ...] = ()
    """Ids of the relevant items, the main one first. Empty on a test split."""
    related: tuple[str, ...] = ()
    """Further ids that a judge model finds relevant, for the semantic metrics."""
    exclude: tuple[str, ...] = ()
    candidates: tuple[str, ...] | None = None
    """The ids to rank. None ranks the whole gallery."""
    subset: tuple[str, ...] = ()
    """Ids that are also ranked among themselves, as in CIRR."""
    group: str = ""
    """Intervals count the queries of one group as one unit. Defaults to the reference."""
    task: str = ""
    """A benchmark's score is the unweighted mean over its tasks."""
    tags: tuple[str, ...] = ()
    extra: Mapping[str, object] = field(default_factory=dict, hash=False)
    """Further columns of the per-query values, such as a category."""

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():  # such as a DataFrame's NaN or NA
            raise SttError("The text is empty. Say what to look for, such as 'the same, but at night'.")
        length = max(len(self.text), len(self.narration))
        if length > MAX_TEXT_LENGTH:
            raise SttError(f"The text has {length:,} characters. Shorten it to {MAX_TEXT_LENGTH:,} or fewer.")
        if surrogate := re.search("[\ud800-\udfff]", self.text + self.instruction + self.narration):
            raise SttError(
                f"The text holds {surrogate[0]!a}, which is not a character. Type it again, or save it as UTF-8."
            )
        if not isinstance(self.reference, Item | None):
            raise SttError(f"The reference {self.reference!r} is not an Item. Give Item(id, path).")
        set_field = partial(object.__setattr__, self)
        for name in ("targets", "exclude", "candidates", "subset", "tags"):
            ids = getattr(self, name)
            if ids is not None and not isinstance(ids, Ids):  # a long, shared list is read only once
                values = [ids] if isinstance(ids, str | int | Item) else ids
                set_field(
                    name, Ids(escape_surrogates(value.id if isinstance(value, Item) else value) for value in values)
                )
        if self.candidates is not None and not self.candidates:
            raise SttError("A query has no candidates. List some, or leave them out to rank the whole gallery.")
        reference = self.reference.id if self.reference else ""
        if self.id in ("", None):
            content = ascii((reference, self.text, self.narration, self.targets, self.task))
            set_field("id", f"q-{hashlib.sha256(content.encode()).hexdigest()[:12]}")
        set_field("id", escape_surrogates(self.id))
        set_field("group", escape_surrogates("" if self.group is None else self.group) or reference or self.id)
        set_field("task", escape_surrogates(self.task))
        set_field("instruction", self.instruction or self.text)


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """Queries, their gallery, and the metrics to report. The first metric is the headline."""

    name: str = "own benchmark"
    queries: tuple[Query, ...] = field(repr=False)
    gallery: tuple[Item, ...] = field(repr=False)
    metrics: tuple[str, ...] = ("R@1", "R@5", "R@10")
    kinds: dict[str, str] = field(default_factory=dict)
    """Makes this a group of benchmarks, one to a task: the headline metric of each, by its task.

    The group's own first metric is then only a name, for the mean of those headlines.
    """
    main_target_only: bool = False
    """Recall counts the main target alone, as in CIRCO."""
    defaults: dict[str, object] = field(default_factory=dict)
    """Settings that this benchmark's protocol fixes, unless the user sets them."""
    protocol: dict[str, object] = field(default_factory=dict)
    """The settings that took effect when it was loaded."""
    caveats: tuple[str, ...] = ()
    """The deviations from the official protocol."""
    coverage: dict[str, int] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict, repr=False)
    """The source location of each item, by id, for error messages."""
    descriptions: dict[str, tuple[str, ...]] = field(default_factory=dict, repr=False)
    """Human captions of the gallery's images, by id. No method sees them."""
    outside: tuple[tuple[str, ...], ...] = field(default=(), repr=False)
    """Human captions of images that are not in the gallery, to train on."""
    contents: dict[str, str] = field(default_factory=dict, repr=False)
    """A hash of each image, by id, once it has been loaded."""
    copies: dict[str, str] = field(default_factory=dict, repr=False)
    """For each duplicate that was removed from a user's gallery, the id of its representative."""
    source: str = ""
    """The table that it was read from, if any."""

    def __post_init__(self) -> None:
        id_counts: Counter[str] = Counter()
        queries = []
        for query in self.queries:
            id_counts[query.id] += 1
            if id_counts[query.id] > 1 and not re.fullmatch("q-[0-9a-f]{12}", query.id):
                raise SttError(f"Two queries have the id {query.id!r}. Give each its own, or leave the ids out.")
            queries.append(replace(query, id=f"{query.id}-{id_counts[query.id]}") if id_counts[query.id] > 1 else query)
        object.__setattr__(self, "queries", tuple(queries))
        object.__setattr__(self, "gallery", tuple(self.gallery))
        object.__setattr__(self, "name", escape_surrogates(self.name))

    @property
    def label(self) -> str:
        """The name with its caveats, as every table shows it."""
        return f"{self.name} ({'; '.join(self.caveats)})" if self.caveats else self.name

    @property
    def labelled(self) -> bool:
        return all(query.targets for query in self.queries)

    @property
    def parts(self) -> tuple[Benchmark, ...]:
        """The benchmarks of a group, each with its own gallery and headline. Otherwise, just this one.

        Rank each part separately, since a method may use the statistics of its gallery.
        """
        if not self.kinds:
            return (self,)
        parts = []
        for task in dict.fromkeys(query.task for query in self.queries):
            part = self.only(query for query in self.queries if query.task == task)
            metrics = tuple(dict.fromkeys((self.kinds[task], *self.metrics[1:])))
            parts.append(replace(part, name=task, metrics=metrics, kinds={}))
        return tuple(parts)

    def only(self, queries: Iterable[Query]) -> Benchmark:
        """With just these queries, and just the items that they rank, so that no other is ever embedded."""
        queries, gallery = tuple(queries), self.gallery
        # Queries often share one long list, which is read once.
        candidate_lists = {id(query.candidates): query.candidates for query in queries}.values()
        if None not in candidate_lists:
            ranked_ids = {name for candidates in candidate_lists for name in candidates or ()}
            gallery = tuple(item for item in gallery if item.id in ranked_ids)
        return replace(self, queries=queries, gallery=gallery)

    def get_metric_name(self, query: Query, metric: str) -> str:
        """The metric that `metric` stands for on this query, which differs only for a group's headline."""
        return self.kinds[query.task] if self.kinds and metric == self.metrics[0] else metric


@dataclass(frozen=True, slots=True)
class Ranking:
    """Gallery ids with their scores, best first, and the order of the query's subset."""

    ids: tuple[str, ...]
    scores: tuple[float, ...] = ()
    subset: tuple[str, ...] = ()


@dataclass(frozen=True)
class ParsedQuery:
    """A query's subject and texts. A missing text is empty."""

    subjects: Mapping[str, float]
    """The candidate subjects of the reference with their probabilities, the most probable first."""
    positive_text: str
    """What the target must show."""
    negative_text: str
    """What the target must not show."""

    @property
    def subject(self) -> str:
        return next(iter(self.subjects), "")


def get_references(queries: Sequence[Query]) -> list[Item]:
    """The queries' references, for a method that requires them."""
    if text_query := next((query for query in queries if not query.reference), None):
        detail = f" The query {text_query.id} ({text_query.text[:40]!r}) has none." if len(queries) > 1 else ""
        raise NoReferenceError(
            f"This method needs a reference image or clip.{detail} Give one, or choose the method 'text'."
        )
    return [query.reference for query in queries if query.reference]


def are_all_clips(items: Sequence[Item]) -> bool:
    return bool(items) and all(item.is_clip for item in items)


def make_shuffle_key(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()
