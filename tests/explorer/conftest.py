import pytest

from stt_lib import Explorer


@pytest.fixture
def explorer(tiny_settings, image_directory):
    explorer = Explorer(image_directory, reference="0.png", text="red", methods=("stt", "slerp"), **tiny_settings)
    explorer.results()
    return explorer
