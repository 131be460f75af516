"""Errors that a user can act on, and helpers that format their messages."""

import re

CONTROL_CHARACTERS = r"\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff"
"""Terminal control characters and lone surrogates, as a character class. Tabs and line ends are not in it."""


class SttError(Exception):
    """Bad input or a missing resource. The message says what to do; the command line prints it alone."""

    def __str__(self) -> str:
        return escape_controls(super().__str__(), f"[{CONTROL_CHARACTERS}\r]")  # it may quote a file's name


class NoReferenceError(SttError):
    """A method read the reference of a query that has none."""


class DataError(SttError):
    """A benchmark's files are absent or damaged."""


class NoDataError(DataError):
    """A benchmark's annotations, or all of its images, have not been downloaded."""


def format_names(names: list[str], max_count: int = 5) -> str:
    """List the first `max_count` names, and count the rest.

    >>> format_names(["a", "b", "c"], max_count=2)
    'a, b and 1 more'
    """
    remainder = len(names) - max_count
    return ", ".join(names[:max_count]) + (f" and {remainder:,} more" if remainder > 0 else "")


def summarize_error(error: BaseException) -> str:
    """The first line of a library's error, for quoting in ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def escape_controls(text: object, pattern: str = rf"[{CONTROL_CHARACTERS}\t\n\r]") -> str:
    r"""Escape control characters, and the bytes of a file name that are not UTF-8.

    >>> print(escape_controls("caf\udce9\x1b[2J\n.jpg"))
    caf\udce9\x1b[2J\n.jpg
    """
    return re.sub(pattern, lambda match: match[0].encode("unicode_escape").decode(), str(text))
