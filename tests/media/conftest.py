import pytest

from stt_lib.storage.file_metadata import FileMetadata
from stt_lib.storage.store import Cache


@pytest.fixture
def file_metadata(cache):
    return FileMetadata(Cache(cache))
