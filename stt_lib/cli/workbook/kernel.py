"""The IPython extension that `stt run` loads into a notebook's kernel."""

import html
import logging
import os
import re
import sys
import warnings
from functools import cache
from typing import Any

from IPython.display import display

from stt_lib.evaluation.provenance import NOTEBOOK_DIRECTORY_VARIABLE

SHIPPED_DIRECTORY_VARIABLE = "STT_SHIPPED_NOTEBOOKS"
WARNING_KEY = "stt-warning"  # marks a warning in an output's metadata
_ABSOLUTE_DIRECTORY = re.compile(r"(?<![\w:/.~])(?:/|[A-Za-z]:\\)(?:[^/\\\s][^/\\\n,:]*[/\\])+")
_STYLE = "border-left: 3px solid #de8f05; padding-left: .6em"


class _CellOutputHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # which reaches the terminal at once
        _display_warning(record.getMessage())


def load_ipython_extension(shell: Any) -> None:
    """Make the notebook's modules importable, and show the library's and the user's warnings as cell outputs."""
    sys.path.insert(0, os.environ[NOTEBOOK_DIRECTORY_VARIABLE])
    sys.path.append(os.environ[SHIPPED_DIRECTORY_VARIABLE])  # for a user's copy of a shipped notebook
    logging.getLogger("stt_lib").addHandler(_CellOutputHandler(logging.WARNING))
    print_warning = warnings.showwarning

    def show_warning(message: Any, category: type[Warning], filename: str, *args: Any, **kwargs: Any) -> None:
        print_warning(message, category, filename, *args, **kwargs)
        if not re.search(r"(site|dist)-packages[/\\](?!stt_lib)", filename):
            _display_warning(str(message))

    warnings.showwarning = show_warning  # type: ignore[assignment]


@cache  # a repeated warning is shown once
def _display_warning(message: str) -> None:
    text = _ABSOLUTE_DIRECTORY.sub("", message).encode(errors="backslashreplace").decode()
    markup = f'<p class="{WARNING_KEY}" style="{_STYLE}"><b>Warning:</b> {html.escape(text)}</p>'
    display({"text/plain": f"Warning: {text}", "text/html": markup}, raw=True, metadata={WARNING_KEY: True})
