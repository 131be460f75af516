"""Suppress the decoders' warnings about malformed metadata, which name no file, without affecting the user's code."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_decoding = ContextVar("is_decoding", default=False)
_lock = threading.Lock()


class _MatchWhileDecoding(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_decoding.get()


class _DecoderWarning(Warning, metaclass=_MatchWhileDecoding):
    """Every warning matches this category inside `suppress_decoder_warnings`, and none does outside it."""


def _should_log(record: logging.LogRecord) -> bool:
    return not _is_decoding.get()


@contextmanager
def suppress_decoder_warnings() -> Iterator[None]:
    """Affects the current thread only. `warnings.catch_warnings` affects all threads, and is not thread-safe."""
    with _lock:
        if not warnings.filters or warnings.filters[0][2] is not _DecoderWarning:
            warnings.simplefilter("ignore", _DecoderWarning)
        logging.getLogger("tifffile").addFilter(_should_log)
    token = _is_decoding.set(True)
    try:
        yield
    finally:
        _is_decoding.reset(token)
