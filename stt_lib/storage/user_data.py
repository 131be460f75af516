"""The directory for user data, which cannot be recomputed. Systems and users clear the cache, but not this."""

import os
from pathlib import Path

import platformdirs

from stt_lib.errors import SttError

UPLOADS_DIRECTORY, TUNED_MODELS_DIRECTORY = "uploads", "t5-v1"


def get_user_data_directory(subdirectory: str = "") -> Path:
    """The path of `subdirectory` under STT_HOME, or under the system's default. Creates nothing."""
    root = os.environ.get("STT_HOME") or platformdirs.user_data_dir("stt-workbook")
    return Path(root).expanduser().absolute() / subdirectory


def create_user_data_directory(subdirectory: str) -> Path:
    """Create `get_user_data_directory(subdirectory)`, accessible only to its owner."""
    directory = get_user_data_directory(subdirectory)
    try:
        directory.parent.mkdir(0o700, parents=True, exist_ok=True)
        directory.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise SttError(f"Cannot create {directory}: {error.strerror}. Set STT_HOME to another directory.") from None
    return directory
