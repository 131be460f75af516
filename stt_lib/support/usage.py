"""What one run used: its time and counts by stage, and its models, prompts and captions.

Models and indexes outlive a run, so they keep no log of their own. They report to `get_usage()`, which is the `Usage`
of the innermost `record_usage()` block.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

type Note = tuple[str, str]
"""A key and a value that a run records beside a model's identity, such as a setting that a server rejected."""


class ModelUse(NamedTuple):
    role: str
    """Such as "encoder", "mllm" or "sbert"."""
    setting: Any
    """The value of the setting that selected the model."""
    identity: Mapping[str, str]
    notes: frozenset[Note]

    def describe(self) -> dict[str, str]:
        notes = groupby(sorted(self.notes), itemgetter(0))
        return {**self.identity, **{key: ", ".join(value for _, value in group) for key, group in notes}}


@dataclass
class Usage:
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)
    models: dict[Hashable, ModelUse] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    """The template of each prompt, by name."""
    captions: dict[Hashable, Any] = field(default_factory=dict)
    """A `CaptionRow` for each `CaptionKey`, so that the run can be replayed."""
    judgements: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    """A line of judgements.jsonl for each candidate that the MLLM judged."""
    method_calls: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The arguments of each method that another method called."""
    truncated_texts: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)
    read_settings: bool = False
    """Whether a method read `data.settings`, directly or through `data`."""

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Add the block's time to `seconds[stage]`. Time in a nested stage counts for that stage only."""
        start, recorded_before = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            nested_seconds = sum(self.seconds.values()) - recorded_before
            self.seconds[stage] += time.perf_counter() - start - nested_seconds

    def add_model(self, role: str, setting: Any, identity: Mapping[str, str], notes: Iterable[Note] = ()) -> None:
        key = role, *identity.items()
        earlier_notes = self.models[key].notes if key in self.models else frozenset()
        self.models[key] = ModelUse(role, setting, identity, earlier_notes.union(notes))

    def warn(self, message: str) -> None:
        """Log a warning about the results, once."""
        if message not in self.warnings:
            self.warnings.add(message)
            log.warning("%s", message)

    def add_provenance(self, other: Usage) -> None:
        """Add all that `other` used, except for its time and counts."""
        for model in other.models.values():
            self.add_model(*model)
        self.prompts |= other.prompts
        self.captions |= other.captions
        self.judgements |= other.judgements
        self.method_calls |= other.method_calls
        self.truncated_texts |= other.truncated_texts
        self.warnings |= other.warnings
        self.read_settings |= other.read_settings

    def describe_models(self, main_encoder: Any = None) -> dict[str, dict[str, str]]:
        """Each model by its role. `main_encoder` is the "encoder", and a second one is "encoder 2"."""
        uses = sorted(self.models.values(), key=lambda use: (use.role != "encoder", use.setting != main_encoder))
        has_generator = any(use.role in ("mllm", "captioner") for use in uses)
        descriptions, role_counts = {}, Counter[str]()
        for use in uses:
            role = "mllm" if use.role == "replayed" and not has_generator else use.role
            role_counts[role] += 1
            descriptions[role if role_counts[role] == 1 else f"{role} {role_counts[role]}"] = use.describe()
        return descriptions


_current: ContextVar[Usage | None] = ContextVar("usage", default=None)


def get_usage() -> Usage:
    """The usage that is being recorded on this thread. Outside `record_usage()`, what is reported is discarded."""
    return _current.get() or Usage()


@contextmanager
def record_usage() -> Iterator[Usage]:
    """Collect what the block uses. That also counts for any enclosing block.

    >>> with record_usage() as outer, record_usage() as inner:
    ...     get_usage().counts["texts embedded"] += 2
    >>> inner.counts == outer.counts == {"texts embedded": 2}
    True
    """
    outer, usage = get_usage(), Usage()
    token = _current.set(usage)
    try:
        yield usage
    finally:
        _current.reset(token)
        outer.add_provenance(usage)
        outer.counts.update(usage.counts)
        for stage, seconds in usage.seconds.items():
            outer.seconds[stage] += seconds
