"""The class `Method`, and the resolution of a name, a file or a function to one."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from stt_lib.errors import SttError
from stt_lib.index.requirements import Requirements
from stt_lib.settings import Settings, normalize_setting_name
from stt_lib.support import custom_code
from stt_lib.support.fingerprint import compute_fingerprint
from stt_lib.support.parameters import convert_argument
from stt_lib.types import Benchmark, ParsedQuery

if TYPE_CHECKING:
    from stt_lib.methods.data import Data

Fraction = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0, le=1000)]
_MODEL_PARAMETERS = frozenset({"sbert", "t5"})  # these name models, as `encoder` does, so any method accepts them
type MethodSpec = str | Callable[..., Any]
"""A built-in method's name, `FILE.py:NAME`, a plain function or the result of `rerank`."""
type Declaration = Requirements | Callable[[Settings, bool], Requirements]
"""Requirements, or a function that derives them from the settings and from whether the gallery holds only clips."""


@dataclass(frozen=True)
class Scored:
    """Scores [Q, N], with what explains them. A method that has nothing to explain returns the scores alone."""

    scores: Tensor
    terms: Mapping[str, Tensor] = field(default_factory=dict)
    """The terms of a score that is a sum, each [Q, N]. They are NaN for an item outside the shortlist."""
    query_embeddings: Tensor | None = None
    """[Q, d]. A heat map shows where an image matches them."""
    parsed_queries: Sequence[ParsedQuery] = ()


@dataclass(frozen=True)
class Method:
    """A function from `data` to scores [Q, N]. Its keyword arguments are its parameters."""

    name: str
    function: Callable[..., Any]
    requires: Declaration = Requirements(images=True)  # noqa: RUF009 (it is immutable)
    """A user's function declares nothing, and is assumed to read the gallery's embeddings."""
    no_match_score: float = -math.inf
    """An item that scores no more than this does not match at all."""
    get_delegates: Callable[[Settings], Sequence[MethodSpec]] = lambda settings: ()
    """The methods that it calls, and whose parameters it therefore accepts."""
    source_hash: str = ""
    """A hash of a user's code. It is empty for a built-in method."""
    bound_arguments: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        _data, *parameters = inspect.signature(self.function).parameters.values()
        named_kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        return {parameter.name: parameter for parameter in parameters if parameter.kind in named_kinds}

    @property
    def bound_names(self) -> frozenset[str]:
        """The parameters that `bind` sets, which are those of a user's function."""
        return frozenset(self.parameters if self.source_hash else ())

    @property
    def setting_names(self) -> frozenset[str]:
        """The parameters that are read from the settings, which are those of a built-in method, and the seed."""
        return frozenset(self.parameters.keys() - self.bound_names | {"seed"})

    def get_requirements(self, settings: Settings, only_clips: bool = False) -> Requirements:
        return self.requires(settings, only_clips) if callable(self.requires) else self.requires

    def bind(self, changes: Mapping[str, Any]) -> Method:
        names = self.bound_names & changes.keys()
        arguments = {name: convert_argument(self.parameters[name], changes[name]) for name in names}
        return replace(self, bound_arguments={**self.bound_arguments, **arguments}) if arguments else self

    def get_arguments(self, settings: Settings) -> dict[str, Any]:
        """Each parameter's bound value, or else its value in `settings` if it was set there, or else its default."""
        seed = {"seed": settings.seed} if "seed" in settings.model_fields_set else {}
        values = settings.parameters | seed | dict(self.bound_arguments)
        arguments = {name: values.get(name, parameter.default) for name, parameter in self.parameters.items()}
        for name, value in arguments.items():
            if value is inspect.Parameter.empty:
                raise SttError(f"The argument {name} of {self.name} has no default. Give it one, or set it.")
        return arguments

    def get_accepted_names(self, settings: Settings) -> frozenset[str]:
        """The parameters that it, or a method that it calls, reads from `settings`."""
        delegates = map(find_method, self.get_delegates(settings))
        return self.setting_names.union(*(delegate.get_accepted_names(settings) for delegate in delegates))

    def check_parameters(self, settings: Settings, names: Sequence[str]) -> None:
        """Refuse any of `names` that is a parameter of another method only. A user's function may call any method."""
        accepted = self.get_accepted_names(settings) | _MODEL_PARAMETERS
        unused = sorted(settings.parameters.keys() & set(map(normalize_setting_name, names)) - accepted)
        if unused and not self.source_hash:
            listed = ", ".join(self.parameters) or "none"
            raise SttError(f"The method {self.name} has no parameter {unused[0]}. Its parameters are: {listed}.")

    def run(self, data: Data) -> Scored:
        arguments = self.get_arguments(data.settings)
        with torch.no_grad():
            if not self.source_hash:
                result = self.function(data, **arguments)
                return result if isinstance(result, Scored) else Scored(result)
            with custom_code.wrap_user_errors(f"The method {self.name}"):
                result = self.function(data, **arguments)
        if isinstance(result, Scored):
            terms = {name: self._validate_scores(term, data, allow_nan=True) for name, term in result.terms.items()}
            return replace(result, scores=self._validate_scores(result.scores, data), terms=terms)
        return Scored(self._validate_scores(result, data))

    def __call__(self, data: Data) -> Tensor:
        return self.run(data).scores

    def _validate_scores(self, result: Any, data: Data, allow_nan: bool = False) -> Tensor:
        try:
            scores = result.detach().cpu() if isinstance(result, Tensor) else torch.tensor(np.array(result))
        except TypeError, ValueError:
            raise SttError(f"{self.name} returned {type(result).__name__}. Return scores of shape [Q, N].") from None
        if scores.shape != (expected_shape := (len(data.queries), len(data.gallery))):
            raise SttError(
                f"{self.name} returned the shape {list(scores.shape)}. Return [Q, N], here {list(expected_shape)}: a "
                "row for each of data.queries, and a column for each of data.gallery."
            )
        scores = scores.to(torch.float32 if scores.is_floating_point() and scores.itemsize < 8 else torch.float64)
        if not allow_nan and (is_invalid := ~(scores < torch.inf)).any():
            row, column = is_invalid.nonzero()[0].tolist()
            raise SttError(
                f"{self.name} gave NaN or infinity for the query {data.queries[row].id} and {data.gallery[column].id}. "
                "Look for a division by zero, or a root or logarithm of a negative cosine."
            )
        return scores


METHODS: dict[str, Method] = {}
"""The built-in methods, by name. Importing registry.py fills it."""
MODEL_VALIDATORS: dict[str, Callable[[str, Benchmark], None]] = {}
"""By a sentence encoder's role: a function that refuses a model that must not be scored on a benchmark."""


def register_method(name: str, requires: Declaration, **options: Any) -> Callable[[Callable[..., Any]], Method]:
    """A decorator that makes a function a built-in method. `options` are further fields of `Method`."""
    return lambda function: METHODS.setdefault(name, Method(name, function, requires, **options))


def find_method(spec: MethodSpec) -> Method:
    if isinstance(spec, Method):
        return spec
    if callable(spec):
        return Method(custom_code.get_callable_name(spec), spec, source_hash=compute_fingerprint(spec))
    if file_reference := custom_code.split_file_reference(spec):
        file, name = custom_code.load_source_file(file_reference[0]), file_reference[1]
        if isinstance(function := file.get_callable(name), Method):  # a re-ranker, or a built-in method renamed
            source_hash = function.source_hash and compute_fingerprint((file.code, function.source_hash))
            return replace(function, name=name, source_hash=source_hash)
        source_hash = compute_fingerprint((file.code, function))
        return Method(name, file.wrap_function(function), source_hash=source_hash)
    if str(spec) not in METHODS:
        raise SttError(f"Unknown method {spec!r}. Choose from: {', '.join(METHODS)}; or give FILE.py:NAME.")
    return METHODS[spec]


def bind_method(spec: MethodSpec, settings: Settings, changes: Mapping[str, Any]) -> tuple[Method, Settings]:
    """Bind the `changes` that are arguments of a user's function, and apply the others to `settings`."""
    method = find_method(spec)
    spellings = {name.lower(): name for name in method.bound_names}
    changes = {spellings.get(normalize_setting_name(name), name): value for name, value in changes.items()}
    function_only_names = method.bound_names - method.setting_names
    setting_changes = {name: value for name, value in changes.items() if name not in function_only_names}
    try:
        settings = settings.but(**setting_changes)
    except SttError as error:
        hint = f" The arguments of {method.name} are: {', '.join(sorted(method.bound_names))}."
        raise SttError(f"{error}{hint if method.bound_names else ''}") from None
    method.check_parameters(settings, list(setting_changes))
    return method.bind(changes), settings
