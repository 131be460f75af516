"""Read a benchmark's annotation files. Every failure is a `DataError`."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from stt_lib.datasets.spreadsheet import read_rows
from stt_lib.errors import DataError, NoDataError, SttError, summarize_error


def read_json(path: Path, **hooks: Any) -> Any:
    try:
        return json.loads(path.read_bytes(), **hooks)
    except OSError as error:
        error_type = NoDataError if isinstance(error, FileNotFoundError) else DataError
        raise error_type(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {summarize_error(error)}.") from None


def read_csv(path: Path, columns: Collection[str]) -> list[dict[str, str]]:
    if not path.exists():
        raise NoDataError(f"Cannot read {path}: No such file or directory.")
    try:
        return [row for _, row in read_rows(path, columns)]
    except SttError as error:
        raise DataError(str(error)) from None
