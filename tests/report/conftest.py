import pytest


@pytest.fixture(autouse=True)
def export_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("STT_EXPORT", str(tmp_path))
