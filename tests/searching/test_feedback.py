"""Relevance feedback, negation, files with several parts, and state that searches share."""

import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from stt_lib import search
from stt_lib.datasets.benchmarks import sample
from stt_lib.errors import SttError
from stt_lib.inference.image_features import Features
from stt_lib.methods.method import Scored
from stt_lib.searching import execution
from stt_lib.types import ParsedQuery
from tests.conftest import SHARED
from tests.miniatures import write_image
from tests.searching.test_search import ColourEncoder, get_scores, search_swatches  # noqa: F401

# ruff: noqa: F811


class CountingEncoder(ColourEncoder):
    image_count = 0

    def embed_images(self, images):
        self.image_count += len(images)
        return super().embed_images(images)


def get_swatch_path(tmp_path, name):
    return tmp_path / "swatches" / f"{name}.png"


def test_feedback_breaks_ties_and_judged_images_are_not_listed(search_swatches, tmp_path):
    shutil.copy(get_swatch_path(tmp_path, "lime"), get_swatch_path(tmp_path, "lime again"))
    greener, bluer = (search_swatches("red", like=get_swatch_path(tmp_path, name)) for name in ("lime", "blue"))
    assert greener[0] == "yellow" and not {"lime", "lime again"} & set(greener)
    assert bluer[0] == "magenta" and "blue" not in bluer
    assert search_swatches("red", unlike="lime.png")[:3] == ["red", "magenta", "yellow"]
    assert search_swatches("red", unlike="blue.png")[:3] == ["red", "yellow", "magenta"]
    with pytest.raises(SttError, match="both like and unlike"):
        search_swatches("red", like="lime.png", unlike="lime again.png")


def test_feedback_alone_is_a_search(search_swatches):
    assert search_swatches(like=["red.png", "blue.png"])[0] == "magenta"
    assert search_swatches(like="red.png", unlike="blue.png")[0] == "yellow"
    assert search_swatches(unlike="red.png")[0] == "cyan"


def test_the_scale_of_a_method_makes_no_difference_to_feedback(search_swatches):
    def score_rescaled(data, power=1.0):
        return 1e-9 * (data.edits @ data.pictures.T).double() ** power - 5e-9

    assert search_swatches("red", like="lime.png") == search_swatches(
        "red", like="lime.png", method=score_rescaled, power=3
    )


@pytest.mark.parametrize("method", ["compose", "stt", "slerp", "caption-bm25"])
def test_feedback_works_with_any_method(stt, flags, image_directory, method):
    arguments = [
        "--text",
        "red",
        "--image",
        image_directory / "0.png",
        "--like",
        image_directory / "1.png",
        "--unlike",
        image_directory / "2.png",
    ]
    rows = ({"prompt": "gallery", "reference": f"{i}.png", "instruction": "", "captions": ["cat"]} for i in range(8))
    (captions := image_directory.parent / "captions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments += ["--set", f"captions={captions}"] if method == "caption-bm25" else []
    paths = stt("search", image_directory, *arguments, "--method", method, "--paths", *flags).out.split()
    assert sorted(paths) == [str(image_directory / f"{index}.png") for index in range(3, 8)]


def test_indexed_feedback_needs_no_model_and_a_second_search_reads_no_vector(search_swatches, tmp_path, monkeypatch):
    encoder, directory, read_sizes, original = CountingEncoder(), tmp_path / "swatches", [], Features.read_views
    monkeypatch.setattr(Features, "read_views", lambda *args: read_sizes.append(len(args[1])) or original(*args))
    first = search(directory, "red", encoder=encoder)
    image_count, read_count = encoder.image_count, len(read_sizes)
    with Image.open(get_swatch_path(tmp_path, "blue")) as image:
        assert len(search(directory, "green", like=[first[0], image], unlike="cyan.png", encoder=encoder)) == 3
    assert read_count and (encoder.image_count, len(read_sizes)) == (image_count, read_count)

    Image.new("RGB", (40, 40), "blue").save(get_swatch_path(tmp_path, "red"))
    Image.new("RGB", (32, 32), (255, 9, 9)).save(get_swatch_path(tmp_path, "new"))
    get_swatch_path(tmp_path, "yellow").unlink()
    assert [hit.path.stem for hit in search(directory, "red", top=2, encoder=encoder)] == ["new", "magenta"]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "CMYK"])
def test_a_reference_may_be_an_image(search_swatches, mode):
    assert search_swatches(image=Image.new("RGB", (9, 9), (0, 250, 240)).convert(mode))[0] == "cyan"


def test_an_opened_image_is_its_file_until_it_is_changed(search_swatches, tmp_path):
    with Image.open(get_swatch_path(tmp_path, "red")) as image:
        assert search_swatches(image=image) == search_swatches(image=get_swatch_path(tmp_path, "red"))
        image.paste("blue", (0, 0, 32, 32))
        assert search_swatches(image=image)[0] == "blue"
    with pytest.raises(SttError, match="a path, a PIL image or a hit"):
        search_swatches(image=np.zeros((4, 4, 3)))


def test_an_image_in_avoid_is_refused(search_swatches, tmp_path):
    for value in (get_swatch_path(tmp_path, "blue"), str(get_swatch_path(tmp_path, "blue")), Image.new("RGB", (4, 4))):
        with pytest.raises(SttError, match="give it to unlike"):
            search_swatches("red", avoid=value)


def test_a_text_alone_is_parsed_for_negation(stt, flags, search_swatches, tmp_path, image_directory):
    assert search_swatches("red with no green")[:3] == ["red", "magenta", "yellow"]
    assert search_swatches("red with no green", method="text")[0] == "yellow"
    assert search_swatches("no red")[-1] == "red"
    assert search(image_directory, "red without blue", encoder=ColourEncoder()).reading == ("", "red", "blue")
    assert search(image_directory, "red", encoder=ColourEncoder()) == search(
        image_directory, "red", method="text", encoder=ColourEncoder()
    )
    output = stt("search", image_directory, "--text", "a room with no cat", "--json", *flags)
    assert len(json.loads(output.out)) == 8 and "Positive text: a room. Negative text: cat." in output.err


def test_the_end_of_a_long_text_counts(tiny_settings, image_directory, caplog):
    start = "a red square on a table, " * 40
    for request in ({}, {"image": image_directory / "0.png"}, {"image": image_directory / "0.png", "method": "slerp"}):
        assert search(image_directory, start + "dog", **request, **tiny_settings) != search(
            image_directory, start + "at night", **request, **tiny_settings
        )
    assert "cut" not in caplog.text


def test_a_subject_reaches_the_method_and_the_parsed_query_is_returned(stt, flags, tiny_settings, image_directory):
    def score_with_subject(data, subject="a guess"):
        return Scored(data.edits @ data.pictures.T, parsed_queries=[ParsedQuery({subject: 1.0}, "one", "")])

    request = (image_directory, "only one", image_directory / "0.png")
    assert search(*request, method=score_with_subject, **tiny_settings).reading.subject == "a guess"
    assert (
        search(*request, method=score_with_subject, subject="12", **tiny_settings).describe_parsing()
        == "Subject: 12. Positive text: one."
    )
    with pytest.raises(SttError, match="slerp takes no subject"):
        search(*request, method="slerp", subject="a zebra", **tiny_settings)
    assert "Give a reference" in stt("search", image_directory, "--text", "one", "--subject", "a zebra", *flags).err


def test_the_terms_of_a_hit_add_up(tiny_settings, image_directory):
    for options in ({}, {"avoid": "blue"}, {"like": "1.png"}):
        for hit in search(image_directory, "red", image_directory / "0.png", **options, **tiny_settings):
            assert len(hit.terms) > 1 and sum(hit.terms.values()) == pytest.approx(hit.score, abs=1e-4)


def test_stt_gives_one_ranking_whatever_the_cache_holds(stt, flags, tiny_settings, tmp_path, monkeypatch):
    for index in range(64):
        write_image(tmp_path / "many" / f"{index}.png", index)
    overrides = {name: value for name, value in tiny_settings.items() if name != "m"}

    def rank_gallery(**options):
        return get_scores(search(tmp_path / "many", "red", "0.png", method="stt", top=64, **overrides, **options))

    monkeypatch.chdir(tmp_path / "many")
    cold, exact, warm = rank_gallery(), rank_gallery(m=10), rank_gallery()
    assert list(cold) == list(warm) and cold == pytest.approx(warm)
    best = list(cold)[: execution.SHORTLIST_SIZE]
    assert [cold[name] for name in best] == pytest.approx([exact[name] for name in best], abs=1e-5)


def test_names_break_ties_whatever_the_indexing_order(search_swatches, tmp_path):
    search_swatches("red")
    Image.new("RGB", (20, 20), "red").save(get_swatch_path(tmp_path, "a later red"))
    assert search_swatches("red")[:2] == ["a later red", "red"]


def test_a_list_may_spell_a_name_as_macos_does(search_swatches, tmp_path, monkeypatch, caplog):
    shutil.move(get_swatch_path(tmp_path, "red"), get_swatch_path(tmp_path, "café"))
    write_image(tmp_path / "elsewhere" / "blue.png")
    monkeypatch.chdir(tmp_path)
    name = unicodedata.normalize("NFD", "café.png")
    for spelling in (name, f"./swatches/{name}", tmp_path / "swatches" / name):
        assert search_swatches("red", among=[spelling, tmp_path / "elsewhere" / "blue.png", "elsewhere/blue.png"]) == [
            "café"
        ]
    assert search_swatches("red", among=["lime.png", "lost.png"]) == ["lime"] and "lost.png" in caplog.text


def test_a_hit_locates_the_match_in_a_long_image(stt, flags, search_swatches, tmp_path):
    long = Image.new("RGB", (40, 400), "blue")
    long.paste((255, 128, 0), (0, 200, 40, 240))
    long.save(get_swatch_path(tmp_path, "long"))
    hits = search(tmp_path / "swatches", image=Image.new("RGB", (9, 9), (255, 128, 0)), encoder=ColourEncoder())
    assert len(hits) == hits.total == 7 and hits[0].place == {"x": 0, "y": 200, "width": 40, "height": 40}
    assert hits[0].where in hits._repr_html_() and not hits[1].where
    assert "long" not in search_swatches("red", like=hits[0]) + search_swatches(image=get_swatch_path(tmp_path, "long"))

    long.crop((0, 200, 40, 240)).save(tmp_path / "tile.png")
    arguments = ["search", tmp_path / "swatches", "--image", tmp_path / "tile.png", "--top", "1", *flags]
    assert stt(*arguments).out.endswith(f"long.png\n   where  {hits[0].where}\n")
    assert json.loads(stt(*arguments, "--json").out)[0]["where"] == hits[0].place


@pytest.mark.shared
def test_raw_and_jpeg_are_one_hit_and_neither_follows_the_other(tiny_settings):
    directory = SHARED / "data/reports/raw-and-jpeg"
    [hit] = search(directory, "a bear", **tiny_settings)
    assert hit.path.suffix.lower() == ".jpg" and len(hit.copies) == 1
    for reference in (hit.path, *hit.copies):
        assert (
            search(directory, image=reference, **tiny_settings)
            == search(directory, image=reference, among=hit.path, **tiny_settings)
            == []
        )


def test_a_page_names_no_directory_above_the_gallery(stt, flags, tiny_settings, image_directory, tmp_path):
    shutil.copy(image_directory / "1.png", write_image(image_directory / "album" / "1.png"))
    arguments = [
        "search",
        image_directory,
        "--text",
        "red",
        "--image",
        image_directory / "0.png",
        "--like",
        image_directory / "2.png",
        *flags,
    ]
    for sheet in (tmp_path / "beside.html", tmp_path / "far" / "off.html"):
        stt(*arguments, "--sheet", sheet)
    pages = [(tmp_path / name).read_text() for name in ("beside.html", "far/off.html")]
    pages.append(search(image_directory, "red", **tiny_settings)._repr_html_())
    for page in pages:
        assert f"Also: album{os.sep}1.png" in page and tmp_path.name not in page and "file:" not in page
    assert ['href="photos/1.png"' in page for page in pages] == [True, False, False]


@pytest.mark.real_models
def test_a_liked_image_brings_its_subject_before_its_style():
    hits = search(sample.get_sample_directory(), "a pencil sketch", like="cat-sketch.png", top=24)
    same = {hit.path.stem: hit.terms["same subject"] for hit in hits}
    assert min(same["cat-colour"], same["cat-grey"]) > max(same["rocket-sketch"], same["coffee-sketch"]) + 0.5
    assert hits[0].path.name.startswith("cat") and sum(hits[0].terms.values()) == pytest.approx(hits[0].score)
