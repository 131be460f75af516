"""Importing this module registers every built-in method. It also checks settings against their parameters."""

import difflib
from functools import cache
from typing import Any, Self

from pydantic import TypeAdapter

from stt_lib.errors import SttError
from stt_lib.methods import baselines, basic, compose, negation, rivals, stt, stt_plus, verify  # noqa: F401 (they register)
from stt_lib.methods.method import METHODS, MethodSpec, bind_method, find_method
from stt_lib.methods.ranking import retrieve
from stt_lib.methods.reranking import rerank
from stt_lib.settings import PRESETS, Settings, wrap_validation_errors
from stt_lib.support.files import import_companions

__all__ = ["METHODS", "MethodSpec", "bind_method", "configure", "dump_settings", "find_method", "rerank", "retrieve"]

import_companions("methods")
PARAMETERS = {name: parameter for method in METHODS.values() for name, parameter in method.parameters.items()}


class ValidatedSettings(Settings):
    """Settings whose extra fields are parameters of built-in methods, with values that those accept."""

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Self:
        known_names = [*cls.model_fields, *PARAMETERS]
        for name in values.keys() - known_names:
            similar = difflib.get_close_matches(name, known_names, n=1)
            hint = f"Did you mean {similar[0]!r}?" if similar else f"Choose from: {', '.join(known_names)}."
            raise SttError(f"Unknown setting {name!r}. {hint}")
        parameters = {}
        for name in values.keys() & PARAMETERS.keys():
            with wrap_validation_errors("setting", name):
                parameters[name] = _get_type_adapter(name).validate_python(values[name])
        return super().from_values(values | parameters)

    def __getattr__(self, name: str) -> Any:
        """A parameter that was not set has its default."""
        if name in PARAMETERS and name not in self.parameters:
            return PARAMETERS[name].default
        return super().__getattr__(name)


def configure(preset: str = "laptop", /, **overrides: Any) -> Settings:
    """Settings from a preset and overrides, which may be strings as typed on a command line.

    >>> settings = configure("laptop", alpha="0.6", K=3)
    >>> settings.k, settings.parameters
    (3, {'alpha': 0.6})
    """
    if preset not in PRESETS:
        raise SttError(f"Unknown preset {preset!r}. Choose from: {', '.join(PRESETS)}.")
    return ValidatedSettings.from_values(dict(PRESETS[preset])).but(**overrides)


def dump_settings(settings: Settings) -> dict[str, Any]:
    """Every setting and every built-in parameter, as a run or a record stores them."""
    return {name: parameter.default for name, parameter in PARAMETERS.items()} | settings.model_dump(mode="json")


@cache
def _get_type_adapter(name: str) -> TypeAdapter:
    return TypeAdapter(PARAMETERS[name].annotation, config={"allow_inf_nan": False})
