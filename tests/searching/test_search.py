import io
import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from stt_lib import Data, cli, record_usage, rerank, search
from stt_lib.errors import SttError
from tests.conftest import SHARED
from tests.miniatures import write_image


class ColourEncoder:
    """An encoder under which the right ranking can be worked out by hand."""

    name = "colours"

    def embed_images(self, images):
        return np.array([np.asarray(image).mean((0, 1)) for image in images])

    def embed_texts(self, texts):
        return np.array([[0.01 + (colour in text) for colour in ("red", "green", "blue")] for text in texts])


@pytest.fixture
def search_swatches(tmp_path):
    (tmp_path / "swatches").mkdir()
    for name in ("red", "lime", "blue", "yellow", "cyan", "magenta"):
        Image.new("RGB", (32, 32), name).save(tmp_path / "swatches" / f"{name}.png")
    return lambda *arguments, **keywords: [
        hit.path.stem for hit in search(tmp_path / "swatches", *arguments, encoder=ColourEncoder(), **keywords)
    ]


def get_scores(hits):
    return {hit.path.name: hit.score for hit in hits}


def test_texts_and_references_combine_in_any_order(search_swatches, tmp_path):
    assert (
        search_swatches("red")[0] == "red"
        and search_swatches(["red", "green"])[0] == search_swatches(["green", "red"])[0] == "yellow"
    )
    red, blue = (tmp_path / "swatches" / f"{name}.png" for name in ("red", "blue"))
    both = search_swatches(image=[red, blue])
    assert both[0] == "magenta" and not {"red", "blue"} & set(both)


def test_what_is_avoided_falls_and_the_best_match_stays(search_swatches):
    assert search_swatches("red", avoid="green")[:2] == ["red", "magenta"]
    assert search_swatches("red", avoid="blue")[:2] == ["red", "yellow"]


def test_texts_may_be_iterators(search_swatches):
    assert search_swatches(iter(["red", "green"]))[0] == "yellow"
    assert search_swatches("red", avoid=(text for text in ["blue"]))[:2] == ["red", "yellow"]
    assert search_swatches("red", avoid=map(str, ["green"]))[:2] == ["red", "magenta"]


def test_a_file_name_may_start_with_a_tilde(stt, flags, tiny_settings, image_directory, monkeypatch):
    write_image(image_directory / "~nobody such.png")
    monkeypatch.chdir(image_directory)
    assert "~nobody such.png" in get_scores(search(".", "red", **tiny_settings))
    assert len(search(".", "red", "~nobody such.png", method="slerp", **tiny_settings)) == 8
    assert stt("search", ".", "--image", "~nobody such.png", "--sheet", "~nobody.html", *flags).code == 0
    assert "~nobody else.png" in stt("search", ".", "--image", "~nobody else.png", *flags).err


def test_a_search_by_text_indexes_all_that_a_composed_search_reads(tiny_settings, image_directory):
    search(image_directory, "red", **tiny_settings)
    with record_usage() as usage:
        search(image_directory, "red", image_directory / "0.png", **tiny_settings)
    assert usage.counts["texts embedded"] and not usage.counts["views embedded"]


def test_a_parameter_that_the_method_does_not_have_is_refused(tiny_settings, image_directory):
    for arguments in ({"alpha": 0.5}, {"positive_text": "red", "method": "text"}):
        with pytest.raises(SttError, match="no parameter alpha|takes no positive_text"):
            search(image_directory, "red", **arguments, **tiny_settings)


def test_every_repeated_flag_counts(stt, flags, tiny_settings, image_directory):
    texts, images = ["red", "at night"], [image_directory / "0.png", image_directory / "1.png"]
    command = ["--text", texts[0], "--text", texts[1], "--image", images[0], "--image", images[1], "--method", "slerp"]
    actual = {
        row["path"]: row["score"] for row in json.loads(stt("search", image_directory, *command, "--json", *flags).out)
    }
    alone = [
        get_scores(search(image_directory, text, image, method="slerp", **tiny_settings))
        for text in texts
        for image in images
    ]
    means = {
        str(image_directory / f"{i}.png"): np.mean([single_scores[f"{i}.png"] for single_scores in alone])
        for i in range(2, 8)
    }
    assert actual == pytest.approx(means, abs=1e-5)
    demoted = json.loads(stt("search", image_directory, *command, "--not", "blue", "--json", *flags).out)
    assert min(row["score"] - actual[row["path"]] for row in demoted) < 0


def test_the_default_method(stt, flags, tiny_settings, image_directory):
    def search_scores(*arguments, **keywords):
        return get_scores(search(image_directory, *arguments, **tiny_settings | keywords))

    request = ("red", image_directory / "0.png")
    assert search_scores(*request) == search_scores(*request, method="compose") != search_scores(*request, method="stt")
    assert search_scores(*request, tau=0.5) == search_scores(*request, method="stt", tau=0.5)  # compose would ignore it
    assert search_scores(None, image_directory / "0.png") == search_scores(
        "any", image_directory / "0.png", method="image"
    )
    assert (
        "needs a text"
        in stt("search", image_directory, "--image", image_directory / "0.png", "--method", "stt", *flags).err
    )
    assert "there is no reference" in stt("search", image_directory, *flags).err


def test_verify_judges_the_default_results_of_a_text_alone(stt, flags, image_directory, monkeypatch):
    def run_search(*arguments):
        return stt("search", image_directory, "--text", "red with no hat", "--paths", *flags, *arguments)

    first, second, *rest = run_search().out.split()

    def reject_first(data, prompt):
        return torch.tensor([[float(str(item.path) != first) for item in data.gallery]])

    monkeypatch.setattr(Data, "judge_candidates", reject_first)
    assert run_search("--method", "verify", "--set", "verify_depth=2").out.split() == [second, first, *rest]
    assert "slerp needs a reference" in run_search("--method", "verify", "--set", "first_stage=slerp").err


def test_an_encoder_without_regions_falls_back_with_a_warning(tiny_settings, image_directory, caplog):
    options = tiny_settings | {"encoder": ColourEncoder()}
    assert search(image_directory, "red", image_directory / "0.png", **options) == search(
        image_directory, "red", image_directory / "0.png", method="stt", **options
    )
    assert "no regions, so the method is stt" in caplog.text


def test_copies_are_one_hit_that_names_the_rest(stt, flags, tiny_settings, image_directory):
    (image_directory / "album").mkdir()
    copies = [image_directory / "1 (2).png", image_directory / "album" / "1.png"]
    for copy in copies:
        shutil.copy(image_directory / "1.png", copy)
    rows = json.loads(stt("search", image_directory, "--text", "red", "--json", *flags).out)
    assert len(rows) == 8
    assert [(row["path"], row["copies"]) for row in rows if "copies" in row] == [
        (str(image_directory / "1.png"), list(map(str, copies)))
    ]
    assert f"copy  {copies[1]}\n" in stt("search", image_directory, "--text", "red", *flags).out
    edited = search(image_directory, "red", copies[1], method="slerp", **tiny_settings)
    assert sorted(path.name for path, _ in edited) == [f"{index}.png" for index in (0, 2, 3, 4, 5, 6, 7)]
    [duplicate] = pickle.loads(
        pickle.dumps(search(image_directory, image=image_directory / "1.png", top=1, **tiny_settings))
    )
    assert [duplicate.path, *duplicate.copies] == copies


@pytest.mark.shared
def test_the_reported_export_with_copies(tiny_settings):
    [hit] = search(SHARED / "data/faults/copies", "a bear", **tiny_settings)
    assert (
        hit.copies
        and search(SHARED / "data/faults/copies", "a bear", hit.copies[0], method="slerp", **tiny_settings) == []
    )


def test_bm25_lists_only_what_matches(tiny_settings, image_directory, tmp_path):
    rows = [
        {"prompt": "gallery", "reference": f"{i}.png", "instruction": "", "captions": [f"cat{i}"]} for i in range(8)
    ]
    (tmp_path / "captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = tiny_settings | {"captions": tmp_path / "captions.jsonl", "method": "caption-bm25"}
    assert (
        list(get_scores(search(image_directory, "cat3", **options))) == ["3.png"]
        and search(image_directory, "dog", **options) == []
    )
    assert set(get_scores(search(image_directory, ["cat3", "cat5"], **options))) == {"3.png", "5.png"}
    reranked = options | {"method": rerank("caption-bm25", "text")}
    assert list(get_scores(search(image_directory, "cat3", **reranked))) == ["3.png"]


def test_your_own_method_takes_its_arguments(stt, flags, tiny_settings, image_directory, tmp_path):
    source = "def signed(data, top=1.0, sign=1):\n    return top * sign * data.edits @ data.pictures.T\n"
    (tmp_path / "mine.py").write_text(source)
    named, plain = f"{tmp_path}/mine.py:signed", list(get_scores(search(image_directory, "red", **tiny_settings)))
    result = stt("search", image_directory, "--text", "red", "--method", named, "--set", "top=-1", "--paths", *flags)
    assert result.out.split() == [str(image_directory / name) for name in plain[::-1]]
    reversed_hits = search(image_directory, "red", method=rerank("text", named, top=3), sign=-1, **tiny_settings)
    assert list(get_scores(reversed_hits)) == plain[2::-1] + plain[3:]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\0"])
def test_a_list_limits_the_search(stt, flags, image_directory, end, monkeypatch):
    monkeypatch.chdir(image_directory.parent)
    listed = end.join(["./photos", "./photos/1.png", str(image_directory / "2.png"), "3.png", "notes.txt", ""])
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(listed.encode("utf-8-sig"))))
    command = ["search", "photos", "--text", "red", "--paths", *flags, "--files-from"]
    assert sorted(stt(*command, "-").out.split()) == ["photos/1.png", "photos/2.png", "photos/3.png"]
    assert (
        "None of the 0 listed files" in stt(*command, "-").err and "Cannot read the list" in stt(*command, "none").err
    )


def test_a_name_never_drives_the_terminal_and_nul_keeps_it_exact(flags, tmp_path, capsysbinary):
    def run(*command):
        try:
            cli.main([*map(str, command), *flags])
        except SystemExit as usage:
            assert usage.code == 2
        return capsysbinary.readouterr()

    paths = [tmp_path / "p" / name for name in ("\x1b[2J.png", "a\rb\nc\x9b.png", os.fsdecode(b"caf\xe9.png"))]
    for seed, path in enumerate(paths):
        write_image(path, seed)
    (tmp_path / "p" / "\x1b]0;broken\a\r.jpg").touch()
    search_command = ["search", tmp_path / "p", "--text", "red"]
    assert sorted(run(*search_command, "-0").out.split(b"\0")) == sorted([b"", *map(os.fsencode, paths)])
    assert sorted(row["path"] for row in json.loads(run(*search_command, "--json").out)) == sorted(map(str, paths))
    assert run(*search_command, "--paths").out.count(b"\n") == 3
    for command in [
        search_command,
        [*search_command, "--image", "\x1b[1m"],
        [*search_command, "\x1b[1m"],
        ["index", tmp_path / "p"],
    ]:
        printed = b"".join(run(*command)).decode()
        assert r"\x1b" in printed and not re.search("[\x1b\a\x9b]|\r[.b]", printed)


def test_a_sheet_and_a_notebook_show_thumbnails_and_names_stay_text(
    stt, flags, tiny_settings, image_directory, tmp_path
):
    write_image(image_directory / '<script>"x.png')
    write_image(image_directory / os.fsdecode(b"caf\xe9.png"), 1)
    command = ["search", image_directory, "--text", "<script>", *flags, "--sheet"]
    assert stt(*command, tmp_path / "sheet.html").code == stt(*command, tmp_path / "sheet.html").code == 0
    hits = search(image_directory, "red", **tiny_settings)
    for page in ((tmp_path / "sheet.html").read_bytes(), hits._repr_html_().encode()):
        assert page.count(b'<img src="data:image/jpeg') == 10 and b"<script" not in page and b"&lt;script" in page
    assert isinstance(hits, list) and hits == [(path, score) for path, score in hits]
    (tmp_path / "mine.html").write_text("precious")
    assert "not a contact sheet" in stt(*command, tmp_path / "mine.html").err
    assert "ends in .html" in stt(*command, image_directory / "0.png").err


def test_a_lone_surrogate_in_any_text_is_explained(tiny_settings, image_directory):
    for request in ({"text": "caf\udce9"}, {"text": "red", "avoid": "\ud800"}):
        with pytest.raises(SttError):
            search(image_directory, **request, **tiny_settings)


def test_a_name_is_harmless_in_the_log_and_errors_of_a_program_too(tiny_settings, image_directory, caplog):
    (image_directory / "\x1b[2J\n.jpg").touch()
    search(image_directory, "red", **tiny_settings)
    assert r"Skipped \x1b[2J\n.jpg" in caplog.text
    with pytest.raises(SttError, match=re.escape(r"\x1b[1m.png")):
        search(image_directory, image="\x1b[1m.png", **tiny_settings)


@pytest.mark.skipif(not shutil.which("exiftool"), reason="exiftool is not on the PATH")
def test_the_recipes_of_the_manual_select_by_date_taken_and_by_keyword(stt, flags, tmp_path, monkeypatch):
    tags = {
        "summer 1.jpg": ["-DateTimeOriginal=2024:07:15 12:00:00", "-Subject=families"],
        "winter.jpg": ["-DateTimeOriginal=2024:12:15 12:00:00", "-Subject=snow", "-Subject=Family"],
        "undated.jpg": ["-Keywords=family"],
    }
    for name, arguments in tags.items():
        path = write_image(tmp_path / "Pictures" / name)
        subprocess.run(["exiftool", "-q", "-overwrite_original", *arguments, path], check=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    page = (Path(__file__).parents[2] / "docs/own-pictures.md").read_text(encoding="utf-8")
    recipes = re.findall(r"^(exiftool .*) \| stt (.*)", page, re.MULTILINE)
    for (producer, command), expected in zip(recipes, [{"summer 1.jpg"}, {"winter.jpg", "undated.jpg"}], strict=True):
        paths = subprocess.run(producer, shell=True, check=True, capture_output=True).stdout
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(paths)))
        output = stt(*shlex.split(command), "--paths", *flags).out
        assert {Path(line).name for line in output.splitlines()} == expected
