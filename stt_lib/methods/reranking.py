"""A two-stage method, in which one method re-ranks the best results of another."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic import PositiveInt

from stt_lib.index.requirements import Requirements, combine_requirements
from stt_lib.methods.data import Data
from stt_lib.methods.method import Method, MethodSpec, Scored, find_method
from stt_lib.methods.ranking import rescore
from stt_lib.settings import Settings
from stt_lib.support.parameters import parse_parameter


@dataclass(frozen=True)
class Reranked(Method):
    """`function` is the second stage. It sees one query at a time, with that query's best `top` as the gallery."""

    function: Method
    first: Method = field(kw_only=True)
    top: int = field(kw_only=True)

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return self.first.parameters | self.function.parameters

    @property
    def bound_names(self) -> frozenset[str]:
        return self.first.bound_names | self.function.bound_names | {"top"}

    @property
    def setting_names(self) -> frozenset[str]:
        return self.first.setting_names | self.function.setting_names

    def get_requirements(self, settings: Settings, only_clips: bool = False) -> Requirements:
        stages = self.first, self.function
        return combine_requirements(*(stage.get_requirements(settings, only_clips) for stage in stages))

    def get_accepted_names(self, settings: Settings) -> frozenset[str]:
        return self.first.get_accepted_names(settings) | self.function.get_accepted_names(settings)

    def bind(self, changes: Mapping[str, Any]) -> Method:
        top = parse_parameter("top", changes.get("top", self.top), PositiveInt)
        stage_changes = {name: value for name, value in changes.items() if name != "top"}
        return replace(self, first=self.first.bind(stage_changes), function=self.function.bind(stage_changes), top=top)

    def get_arguments(self, settings: Settings) -> dict[str, Any]:
        return self.first.get_arguments(settings) | self.function.get_arguments(settings) | {"top": self.top}

    def run(self, data: Data) -> Scored:
        first = self.first.run(data.only())
        result = rescore(
            data, first.scores, self.top, lambda shortlist, *_: self.function(shortlist)[0], self.first.no_match_score
        )
        return replace(result, parsed_queries=first.parsed_queries)


def rerank(first: MethodSpec, second: MethodSpec, top: int = 20) -> Method:
    """A method in which `second` orders the best `top` of `first`. The rest follow in their first order."""
    first_stage, second_stage = find_method(first), find_method(second)
    return Reranked(
        f"{first_stage.name} then {second_stage.name}",
        second_stage,
        source_hash="+".join(filter(None, (first_stage.source_hash, second_stage.source_hash))),
        first=first_stage,
        top=top,
    ).bind({})
