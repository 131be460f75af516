"""Notebook parameters arrive as values or as text, depending on how papermill was called. This reads both."""

import builtins
import inspect
import re
from collections.abc import Iterable
from typing import Any

import yaml
from pydantic import TypeAdapter

from stt_lib.errors import SttError, summarize_error
from stt_lib.settings import wrap_validation_errors


class _JsonLikeLoader(yaml.SafeLoader):
    """YAML in which only JSON's literals are not text. So `no`, `12:30`, `010` and a date stay as typed."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012 (PyYAML's own attribute)


for _tag, _pattern in {
    "bool": "true|True|false|False",
    "null": "null|None|",
    "int": "[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
}.items():
    _JsonLikeLoader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def parse_parameter(name: str, value: Any, value_type: Any) -> Any:
    """`value` as `value_type`.

    >>> parse_parameter("settings", "{alpha: 0.6, word: no}", dict), parse_parameter("limit", "None", int | None)
    ({'alpha': 0.6, 'word': 'no'}, None)
    """
    try:
        if isinstance(value, str):
            value = yaml.load(value, _JsonLikeLoader)
        with wrap_validation_errors("parameter", name):
            return TypeAdapter(value_type).validate_python(value)
    except (yaml.YAMLError, RecursionError) as error:
        raise SttError(
            f"Cannot read {name}={value} ({summarize_error(error)}). Write [1, 2] or {{name: value}}."
        ) from None


def convert_argument(parameter: inspect.Parameter, value: Any) -> Any:
    """Text as a function's argument: of the type of its annotation, or else of its default.

    With neither, a plain number, `true`, `false`, `None` or something in brackets is read, and other text stays text.

    >>> [convert_argument(each, "1e-3") for each in inspect.signature(lambda a=1, b="", c=None: 0).parameters.values()]
    [0.001, '1e-3', 0.001]
    """
    if not isinstance(value, str):
        return value
    annotation = parameter.annotation
    hint = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    scalar = re.fullmatch(r"(?:Optional\[)?(?:None \| )?(bool|int|float|str)(?: \| None)?\]?", hint)
    value_type = getattr(builtins, scalar[1]) if scalar else None
    if (value_type or type(parameter.default)) is str:
        return value
    if scalar and scalar[0] != scalar[1] and value == "None":
        return None
    if value_type or isinstance(parameter.default, bool | int | float):
        default_type = bool if isinstance(parameter.default, bool) else int | float
        return parse_parameter(parameter.name, value, value_type or default_type)
    if value.lstrip().startswith(("[", "{")) or re.fullmatch(r"[-+.]*\w[-+.\w]*", value):
        return parse_parameter(parameter.name, value, Any)
    return value


def as_texts(name: str, value: Any) -> list[str]:
    """A list of sentences. Text that is not a list in brackets is one sentence, whatever it says.

    >>> as_texts("queries", "no, 2"), as_texts("queries", "['no', '2']")
    (['no, 2'], ['no', '2'])
    """
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return [value]
    return parse_parameter(name, value, list[str])


def as_list(name: str, value: Any) -> list[Any]:
    """A list from a list, a single value, or text with commas. Repeats are dropped.

    >>> as_list("k", "[1, 2]"), as_list("methods", "stt,text"), as_list("seeds", 3)
    ([1, 2], ['stt', 'text'], [3])
    """
    if isinstance(value, str):
        value = parse_parameter(name, value if value.lstrip().startswith("[") else f"[{value}]", list)
    values = list(value) if isinstance(value, Iterable) else [value]
    if not values:
        raise SttError(f"{name} is empty. Give at least one value.")
    return [value for index, value in enumerate(values) if value not in values[:index]]
