"""A log of the calls that drew each table and chart of scores, from which `stt redraw` repeats them."""

import json
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

from stt_lib.evaluation.records import Record
from stt_lib.support.files import export_folder, write_atomically

FORMAT_VERSION = 1
FILE_NAME = "drawings.json"


def log_drawing[**Parameters, Result](draw: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Log each call of `draw` in the export directory, unless it draws into the caller's `ax`.

    The arguments must be records or JSON values, and must include a `name` or a `record`.
    """

    @wraps(draw)
    def draw_and_log(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        result, arguments = draw(*args, **kwargs), signature(draw).bind(*args, **kwargs).arguments
        if arguments.pop("ax", None) is None:
            path, name = export_folder() / FILE_NAME, arguments.get("name") or arguments["record"].name
            calls = json.loads(path.read_bytes())["calls"] if path.exists() else {}
            calls[f"{draw.__name__} {name}"] = arguments
            text = json.dumps({"version": FORMAT_VERSION, "calls": calls}, indent=1, default=_encode_argument)
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(text + "\n", encoding="utf-8")
        return result

    return draw_and_log


def _encode_argument(value: Any) -> Any:
    return {"record of": value.notebook, "called": value.name} if isinstance(value, Record) else value.item()
