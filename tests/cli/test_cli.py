import json
import os
import subprocess
import sys

import pytest

from stt_lib import search
from tests.miniatures import write_image
from tests.servers import run_http_server


def test_help_does_not_import_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "stt_lib", "--help"], capture_output=True, text=True
    )
    assert "evaluate" in result.stdout and "torch" not in result.stderr


def test_search_prints_json_best_first_and_leaves_the_directory_unchanged(stt, flags, image_directory):
    (image_directory / "empty.jpg").touch()
    before = {path: path.stat().st_mtime_ns for path in [image_directory, *image_directory.rglob("*")]}
    result = stt(
        "search",
        image_directory,
        "--text",
        "at night",
        "--image",
        image_directory / "0.png",
        "--top",
        99,
        "--json",
        *flags,
    )
    hits = json.loads(result.out)
    assert sorted(hit["path"] for hit in hits) == [str(image_directory / f"{index}.png") for index in range(1, 8)]
    assert [hit["score"] for hit in hits] == sorted((hit["score"] for hit in hits), reverse=True)
    assert "Skipped empty.jpg" in result.err
    assert {path: path.stat().st_mtime_ns for path in [image_directory, *image_directory.rglob("*")]} == before


def test_index_counts_the_images_and_the_new_views(stt, flags, image_directory):
    for new_count in (32, 0):
        assert f"8 images have 4 views each; {new_count} views were new." in stt("index", image_directory, *flags).out


def test_a_copy_of_the_reference_is_its_best_match_by_image(tiny_settings, image_directory, tmp_path):
    [hit] = search(image_directory, "x", write_image(tmp_path / "5.png"), method="image", top=1, **tiny_settings)
    assert hit == (image_directory / "5.png", pytest.approx(1, abs=1e-3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search {directory}/none --text x", "There is no directory"),
        ("search {directory} --text x --image {directory}/broken.jpg", "broken.jpg: it is empty or not an image"),
        ("search {directory} --text x --image {directory}/none.jpg", "no such file"),
        ("search {directory} --text=", "text is empty"),
        ("search {directory} --text " + "x" * 10_001, "Shorten it"),
        ("search {directory} --text x --set alpha=1.5", "alpha=1.5"),
        ("search {directory} --text x --set alpha=nan", "alpha=nan"),
        ("search {directory} --text x --set alhpa=1", "Did you mean 'alpha'"),
        ("search {directory} --text x --set alpha", "NAME=VALUE"),
        ("search {directory} --text x --set device=gpu", "Cannot use device"),
        ("search {directory} --text x --top 0", "1 result or more"),
        ("search {directory} --text x --method stt", "needs a reference"),
        ("search {directory} --text x --method best", "Unknown method"),
        ("search {directory} --text x --preset big", "Unknown preset"),
        ("search {directory} --text x --set encoder={directory}", "Cannot load the model"),
        ("evaluate nothing --out {directory}/out", "Unknown benchmark"),
        ("evaluate circo/val --out {directory}/out --data-root {directory}/none", "stt data fetch circo/val"),
        ("evaluate sample --out {directory}/0.png/out", "Cannot write"),
        ("evaluate sample --out {directory}/out --limit 0", "limit"),
        ("run nothing", "Unknown notebook"),
        ("run quickstart -p alhpa 1", "no parameter 'alhpa'"),
        ("run quickstart -p alpha much", "alpha=much"),
        ("run all -p alhpa 1", "has a parameter 'alhpa'"),
        ("run all --plan slow", "Unknown plan"),
    ],
    ids=lambda value: value[:50],
)
def test_bad_input_gives_one_clear_line(stt, image_directory, arguments, message):
    (image_directory / "broken.jpg").write_text("not an image")
    result = stt(*(word.format(directory=image_directory) for word in arguments.split()))
    lines = [line for line in result.err.splitlines() if not line.startswith("Skipped")]
    assert (result.code, result.out, len(lines)) == (1, "", 1) and message in lines[0]


def test_a_model_that_cannot_be_downloaded_gives_one_clear_line(image_directory, tmp_path):
    with run_http_server(lambda _: (404, {"X-Error-Code": "RepoNotFound"}, b"")) as hub:
        environment = os.environ | {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "hub")}
        command = [sys.executable, "-m", "stt_lib", "search", image_directory, "--text", "x"]
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "Cannot load the model 'google/siglip2" in line
