"""A method's parameters as sliders and text boxes."""

import inspect
from typing import Any, NamedTuple, get_args

from pydantic.fields import FieldInfo

from stt_lib.methods.method import Method
from stt_lib.settings import Settings

CORRECTION_LABELS = {"subject": "Subject", "positive_text": "Positive", "negative_text": "Negative"}
"""The parameters that correct how a query is parsed. They belong to the request, and get no control."""
_MAX_MAIN_CONTROLS = 2


class Control(NamedTuple):
    """A text box, with a slider if `maximum` is not 0."""

    name: str
    description: str
    value: Any
    minimum: float = 0
    maximum: float = 0
    step: float = 1
    is_logarithmic: bool = False


def make_controls(method: Method, settings: Settings, reads_regions: bool) -> tuple[list[Control], list[Control]]:
    """The main controls, and those under More. A parameter that has no effect on this gallery gets none."""
    controls = []
    for name, value in method.get_arguments(settings).items():
        parameter = method.parameters.get(name)
        field = FieldInfo.from_annotation(parameter.annotation) if parameter else FieldInfo()
        scope = field.json_schema_extra.get("only") if isinstance(field.json_schema_extra, dict) else None
        if name not in CORRECTION_LABELS and scope in (None, "regions" if reads_regions else "clips"):
            controls.append(_make_control(name, field.description or "", value, parameter))
    controls.sort(key=lambda control: (control.name not in method.bound_names, not control.maximum))
    main = [
        control for control in controls[:_MAX_MAIN_CONTROLS] if control.maximum or control.name in method.bound_names
    ]
    return main, [control for control in controls if control not in main]


def _make_control(name: str, description: str, value: Any, parameter: inspect.Parameter | None) -> Control:
    """A float gets a slider, whose range is derived from its default. A value outside it can still be typed."""
    default = parameter.default if parameter else None
    is_float = parameter and (isinstance(default, float) or get_args(parameter.annotation)[:1] == (float,))
    if not (is_float and isinstance(value, int | float) and isinstance(default, int | float) and default >= 0):
        return Control(name, description, "" if value is None else value)
    if 0 < default < 0.05 and value > 0:
        return Control(name, description, value, 1e-4, 1, 0.25, is_logarithmic=True)
    maximum = 1 if default <= 1 else 4 * default
    return Control(name, description, value, 0, maximum, maximum / 20)
