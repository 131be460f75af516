"""The `stt` command. Results go to standard output; logs, progress and errors go to standard error."""

import argparse
import atexit
import gc
import io
import logging
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, TextIO

from stt_lib.cli import data, evaluate, results, run, search
from stt_lib.errors import CONTROL_CHARACTERS, SttError, escape_controls


class _EscapingStream:
    """A stream that escapes control characters, so that a file's name cannot inject terminal escape sequences."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        # A progress bar starts a write with a carriage return, and moves the cursor up in a separate write.
        is_cursor_up = re.fullmatch(r"(\x1b\[A)+", text)
        self._stream.write(text if is_cursor_up else escape_controls(text, rf"[{CONTROL_CHARACTERS}]|(?!^)\r(?!\n)"))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def run_process() -> int:
    """The entry point of the `stt` process. Garbage collections would only rescan the objects of its imports."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    return main()


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not fit the terminal's encoding
    with redirect_stdout(_EscapingStream(sys.stdout)), redirect_stderr(_EscapingStream(sys.stderr)):
        return _run_command(arguments)


def _run_command(arguments: Sequence[str] | None) -> int:
    description = "Find an image from a reference image and a modification text."
    parser = argparse.ArgumentParser(prog="stt", description=description, color=False)  # colours would be escaped
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (search, run, evaluate, results, data):
        module.add_commands(subparsers)
    options = parser.parse_args(arguments)
    log, handler = logging.getLogger("stt_lib"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return options.command(options) or 0
    except SttError as error:
        print(f"stt: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("stt: Interrupted. Finished work is cached, so the same command resumes.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        log.removeHandler(handler)
