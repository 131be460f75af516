"""Requests, methods, controls and dialogs."""

import os
import re
import threading

import pytest
import torch

from stt_lib import Explorer, rerank, search
from stt_lib.errors import SttError
from stt_lib.models.mllms.local import LocalMllm
from tests.explorer.driver import (
    get_html,
    get_names,
    get_scores,
    get_text,
    mark_target,
    run_printed_command,
    send_action,
    upload_file,
    wait_until,
)
from tests.miniatures import write_clip, write_image


def test_the_default_methods_rank_as_search_does(tiny_settings, image_directory):
    results = Explorer(image_directory, reference="0.png", text="red", **tiny_settings).results()
    assert list(results) == ["compose", "stt"]
    assert results["compose"] == get_names(search(image_directory, "red", image_directory / "0.png", **tiny_settings))
    assert results["stt"] == get_names(
        search(image_directory, "red", image_directory / "0.png", method="stt", **tiny_settings)
    )


def test_sliders_rerank_as_a_new_search_would_and_call_no_model(
    explorer, tiny_settings, image_directory, adapter, monkeypatch
):
    monkeypatch.setattr(LocalMllm, "generate", None)
    monkeypatch.setattr(adapter, "embed_texts", None)
    monkeypatch.setattr(adapter, "embed_views", None)
    rankings, overrides = set(), {}
    for name, label in {"alpha": "alpha", "tau": "tau", "m": "M views", "k": "K captions"}.items():
        overrides[name] = 1
        send_action(explorer, "set_parameter", name=label, value="1")
        hits = search(image_directory, "red", image_directory / "0.png", method="stt", **tiny_settings | overrides)
        assert get_scores(explorer) == pytest.approx([hit.score for hit in hits])
        rankings.add(tuple(explorer.results()["stt"]))
    assert len(rankings) > 1
    assert "alpha=7" in send_action(explorer, "set_parameter", name="alpha", value="7")
    assert explorer.results()["stt"] == get_names(hits)


def test_pages_cover_the_whole_ranking_and_a_text_is_ranked_once(tiny_settings, tmp_path):
    for index in range(60):
        write_image(tmp_path / "images" / f"{index}.png")
    explorer = Explorer(tmp_path / "images", text="red", methods=("slerp", "image+text"), **tiny_settings)
    names = explorer.results()["slerp"]
    for _ in range(2):
        send_action(explorer, "set_page", step="1")
        names += explorer.results()["slerp"]
    assert names == get_names(search(tmp_path / "images", "red", top=99, **tiny_settings))
    assert not get_html(explorer, "right").strip() and get_html(explorer, "left").count("<img") == 12
    send_action(explorer, "set_page", value="-4")
    assert explorer.results()["slerp"] == names[:24]
    send_action(explorer, "set_strip_page", value="99")
    assert re.findall(r'data-name="(.*?)"', get_html(explorer, "strip")) == ["6.png", "7.png", "8.png", "9.png"]
    send_action(explorer, "filter_files", value="59.PNG")
    assert re.findall(r'data-name="(.*?)"', get_html(explorer, "strip")) == ["59.png"]
    assert '<progress value="1">' in get_html(explorer) and "1-view index of 60" in get_text(explorer)


def test_the_viewer_steps_through_the_whole_ranking_and_the_page_follows(tiny_settings, tmp_path):
    for index in range(130):  # more than are held around one page
        write_image(tmp_path / "images" / f"{index}.png", size=(16, 12))
    explorer = Explorer(tmp_path / "images", text="red", methods="text", **tiny_settings)
    names = explorer.results()["text"][:1]
    while True:
        send_action(explorer, "view", name=names[-1])
        next_name = re.search(r'data-name="([^"]+)"\s+data-key="ArrowRight"', get_html(explorer, "dialog"))
        if not next_name:
            break
        names.append(next_name[1])
    assert names == get_names(search(tmp_path / "images", "red", method="text", top=999, **tiny_settings))
    assert explorer.results()["text"] == names[120:]


def test_edited_captions_are_used_and_stored_and_an_empty_box_restores_the_sampled(
    explorer, tiny_settings, image_directory
):
    sampled = explorer._session.captions
    send_action(explorer, "set_captions", value=" my own words \n")
    send_action(explorer, "search", text="blue")
    assert "my own words" not in send_action(explorer, "open")
    assert "Your captions my own words" in send_action(explorer, "search", text="red")
    send_action(explorer, "set_parameter", name="alpha", value="0")
    send_action(explorer, "set_parameter", name="M views", value="1")
    expected = search(image_directory, "my own words", image_directory / "0.png", method="text", **tiny_settings)
    assert explorer.results()["stt"] == get_names(expected)
    send_action(explorer, "set_captions", value="")
    assert explorer._session.captions == sampled


def test_the_status_names_the_mllm_while_it_samples_even_after_a_rerank(tiny_settings, image_directory, monkeypatch):
    has_started, may_finish, generate = threading.Event(), threading.Event(), LocalMllm.generate

    def generate_slowly(*arguments, **keywords):
        has_started.set()
        assert may_finish.wait(60)
        return generate(*arguments, **keywords)

    monkeypatch.setattr(LocalMllm, "generate", generate_slowly)
    explorer = Explorer(image_directory, reference="0.png", text="red", methods="stt", **tiny_settings)
    try:
        assert has_started.wait(60)
        wait_until(lambda: "4-view index" in get_text(explorer))  # the end of that stage ranks again
        assert "The MLLM is writing captions" in send_action(explorer, "search", wait=False)
    finally:
        may_finish.set()
    assert len(explorer.results()["stt"]) == 7 and "The MLLM is writing" not in get_text(explorer)


def test_an_upload_is_shown_by_its_name(explorer, tmp_path):
    content = write_image(tmp_path / "source.png").read_bytes()
    assert "holiday.png + red" in upload_file(explorer, "holiday.png", content)
    assert 'name="reference" value="holiday.png (uploaded)"' in get_html(explorer)
    assert "holiday.png + blue" in send_action(explorer, "search", text="blue")  # the box is sent back as it is shown
    assert explorer._session.request.references[0].path.read_bytes() == content
    assert "holiday.png (uploaded) + blue (1)" in mark_target(explorer, "1.png")


def test_an_upload_of_a_gallery_image_is_that_image_and_an_invalid_one_is_named(explorer, image_directory):
    upload_file(explorer, "copy.png", (image_directory / "4.png").read_bytes())
    assert explorer._session.request.references[0].id == "4.png" not in explorer.results()["slerp"]
    assert "junk.png: it is empty" in upload_file(explorer, "junk.png", b"junk")


def test_use_clears_the_text_and_samples_nothing(explorer, tiny_settings, image_directory, monkeypatch):
    monkeypatch.setattr(LocalMllm, "generate", None)
    assert "These look like the reference" in send_action(explorer, "use_result", name="2.png")
    assert explorer.results()["stt"] == get_names(
        search(image_directory, image=image_directory / "2.png", **tiny_settings)
    )
    assert "needs a text" in mark_target(explorer, "3.png")


@pytest.mark.parametrize(
    ("fields", "error"), [({"reference": "absent.png"}, "no such file"), ({"text": "x" * 10_001}, "Shorten it")]
)
def test_an_invalid_query_clears_the_results(explorer, fields, error):
    assert error in send_action(explorer, "search", **fields) and explorer.results() == {"stt": [], "slerp": []}


def test_a_long_text_is_read_to_its_end(explorer):
    send_action(explorer, "search", text="red and blue " * 20 + "a cat")
    first_scores = get_scores(explorer, 1)
    send_action(explorer, "search", text="red and blue " * 20 + "zzz 123")
    assert get_scores(explorer, 1) != first_scores


def test_names_and_captions_are_escaped_whatever_their_bytes(tiny_settings, stt, tmp_path):
    names = ["<b src=x>.png", 'a" onclick="x.png', os.fsdecode(b"caf\xe9.png"), "\x1b[2J.png"]
    for seed, name in enumerate(names):
        write_image(tmp_path / "images" / name, seed)
    (tmp_path / "images" / "<b broken>.jpg").touch()
    explorer = Explorer(tmp_path / "images", reference=names[0], text="<b src=z>", methods="stt", **tiny_settings)
    explorer.results()
    send_action(explorer, "set_captions", value="<b src=y>")
    assert "cannot hold the name" in mark_target(explorer, r"\x1b[2J.png")
    mark_target(explorer, r"caf\udce9.png")
    send_action(explorer, "explain", name=r"caf\udce9.png")
    assert not re.search(rb'<b (src|broken)|" onclick|\x1b', get_html(explorer).encode())
    assert all(f"&lt;b {part}&gt;" in get_html(explorer) for part in ("src=x", "src=y", "src=z", "broken"))
    assert "not scored" not in send_action(explorer, "save", table=str(tmp_path / "q.csv"))
    assert run_printed_command(explorer, stt)["R@5"] == 100
    send_action(explorer, "search", text="caf\udce9")
    assert explorer._page.error and get_html(explorer).encode()


def test_a_slow_panel_blocks_nothing_and_never_shows_another_methods_results(tiny_settings, image_directory):
    may_finish = threading.Event()

    def slow(data):
        assert may_finish.wait(60)
        return -data.edits @ data.pictures.T

    explorer = Explorer(image_directory, reference="0.png", text="red", methods=(slow, "slerp"), **tiny_settings)
    wait_until(lambda: explorer.results(wait=False)["slerp"])
    send_action(explorer, "select_method", panel=1, value="slow", wait=False)
    assert explorer.results(wait=False) == {"slow": []} and "Ranking…" in get_text(explorer, "right")
    send_action(explorer, "select_method", value="image+text", wait=False)
    wait_until(lambda: explorer.results(wait=False)["image+text"])
    may_finish.set()
    expected = search(image_directory, "red", image_directory / "0.png", method="image+text", **tiny_settings)
    assert explorer.results()["image+text"] == get_names(expected)


def test_a_custom_method_has_controls_and_its_errors_are_shown(tiny_settings, image_directory, monkeypatch):
    def blend(data, weight=0.5, fail=False):
        assert not fail
        return (weight * data.edits + (1 - weight) * data.references) @ data.pictures.T

    monkeypatch.setattr(LocalMllm, "generate", None)  # neither panel reads captions
    methods = (blend, rerank("slerp", blend, top=3))
    explorer = Explorer(image_directory, reference="0.png", text="red", methods=methods, weight=0, **tiny_settings)
    assert explorer.results()["blend"] == get_names(
        search(image_directory, image=image_directory / "0.png", **tiny_settings)
    )
    assert 'aria-label="weight"' in get_html(explorer, "methods")
    send_action(explorer, "set_parameter", name="weight", value="1")
    assert explorer.results()["blend"] == get_names(
        search(image_directory, "red", image_directory / "0.png", method="text", **tiny_settings)
    )
    send_action(explorer, "set_parameter", panel=1, name="top", value="4")
    assert "blend failed" in send_action(explorer, "set_parameter", name="fail", value="true")
    assert list(map(len, explorer.results().values())) == [0, 7]
    with pytest.raises(SttError, match="Unknown setting 'wieght'"):
        Explorer(image_directory, methods=blend, wieght=1, **tiny_settings)


def test_what_a_custom_method_reads_is_learnt_from_its_runs_on_real_data(tiny_settings, image_directory):
    texts = set()

    def by_captions(data):
        texts.update(query.text for query in data.queries)
        return data.captions.mean(1) @ data.views.mean(1).T

    explorer = Explorer(image_directory, reference="0.png", text="red", methods=by_captions, **tiny_settings)
    explorer.results()
    assert texts == {"red"} and 'aria-label="Captions"' in get_html(explorer)
    expected = search(image_directory, "red", image_directory / "0.png", method=by_captions, **tiny_settings)
    assert get_scores(explorer) == pytest.approx([hit.score for hit in expected])
    send_action(explorer, "set_captions", value="my own words")
    assert get_scores(explorer) != pytest.approx([hit.score for hit in expected])

    explorer = Explorer(image_directory, text="red", methods=by_captions, **tiny_settings)
    assert explorer.results()["by_captions"] == get_names(search(image_directory, "red", **tiny_settings))
    assert "the text alone ranks" in get_text(explorer) and not explorer._page.error


class JointEncoder:
    name = "mean colour"

    def embed_images(self, images):
        return torch.tensor([[1.0, *image.resize((1, 1)).getpixel((0, 0))] for image in images])

    def embed_queries(self, images, texts):
        return self.embed_images(images) + torch.tensor([[len(text), 0, 0, 0] for text in texts])


def test_only_the_methods_that_the_encoder_can_run_are_offered(explorer, image_directory):
    def get_options(explorer):
        return set(re.findall(r'<option [^>]*value="(.+?)"', get_html(explorer, "methods")))

    assert "joint" not in get_options(explorer) and {"compose", "verify"} <= get_options(explorer)
    encoder = JointEncoder()
    explorer = Explorer(image_directory, reference="0.png", text="red", encoder=encoder)
    assert explorer.results(wait=False).keys() == {"joint"}
    assert explorer.results()["joint"] == get_names(
        search(image_directory, "red", image_directory / "0.png", encoder=encoder)
    )
    assert not {"stt-plus", "slerp"} & get_options(explorer)


def test_why_explains_the_method_of_its_panel(explorer):
    send_action(explorer, "explain", name="1.png")
    assert "Why stt chose 1.png" in get_text(explorer, "dialog") and "That crop" in get_text(explorer, "dialog")
    send_action(explorer, "explain", panel=1, name="1.png")
    assert "Why slerp chose 1.png" in get_text(explorer, "dialog") and "That crop" not in get_text(explorer, "dialog")
    assert "<img" in get_html(explorer, "dialog")


def test_clips_are_searched_and_explained(tiny_settings, clips):
    explorer = Explorer(clips[0].path.parent, reference="0.mp4", text="jump", **tiny_settings, pool=2)
    assert list(explorer.results()) == ["compose", "stt"] and "7 clips" in get_text(explorer)
    assert "That frame" in send_action(explorer, "explain", name="1.mp4", panel=1)
    if "more" in explorer._session.methods:
        send_action(explorer, "select_method", panel=1, value="more")
        assert len(explorer.results()["more"]) == 6 and "The judge is not used" in get_text(explorer)


def test_one_image_hides_no_clips_and_each_control_changes_their_scores(tiny_settings, tmp_path):
    for index in range(6):
        write_clip(tmp_path / "mixed" / f"{index}.mp4")
    write_image(tmp_path / "mixed" / "cover.png")
    explorer = Explorer(
        tmp_path / "mixed", reference="0.mp4", text="jump, with no hat", methods="compose", **tiny_settings
    )
    assert len(explorer.results()["compose"]) == 5 and "Images (1) Clips (6) Both" in get_text(explorer)
    main_controls, more_controls = explorer._session.panels[0].get_controls(explorer._session.directory, 0)
    assert main_controls
    for control in main_controls + more_controls:
        previous_scores = get_scores(explorer)
        send_action(explorer, "set_parameter", name=control.name, value=str(control.value / 2))
        assert control.description and get_scores(explorer) != previous_scores, control.name


def test_the_static_view_raises_the_error_that_the_page_would_show(tiny_settings, image_directory):
    with pytest.raises(SttError, match="absent.png"):
        Explorer(
            image_directory, reference="absent.png", text="red", methods="slerp", **tiny_settings
        )._ipython_display_()


def test_a_refinement_ranks_as_search_does_and_the_history_leads_back(explorer, tiny_settings, image_directory):
    initial = explorer.results()
    send_action(explorer, "set_feedback", name="1.png", feedback="like")
    assert "More like 1, less like 1" in send_action(explorer, "set_feedback", name="2.png", feedback="unlike")
    send_action(explorer, "refine")
    arguments = {"like": image_directory / "1.png", "unlike": image_directory / "2.png", **tiny_settings}
    expected = {
        name: get_names(search(image_directory, "red", image_directory / "0.png", method=name, **arguments))
        for name in initial
    }
    assert explorer.results() == expected and len(expected["stt"]) == 5
    send_action(explorer, "use_result", name="3.png")
    send_action(explorer, "step_history", step="-1")
    assert explorer.results() == expected and explorer._page.fields["text"] == "red"
    assert (
        "More like 1, less like 1" in send_action(explorer, "step_history", step="-1") and explorer.results() == initial
    )


def test_correcting_the_subject_keeps_pending_feedback(tiny_settings, image_directory):
    explorer = Explorer(image_directory, reference="0.png", text="red", methods="compose", **tiny_settings)
    explorer.results()
    send_action(explorer, "set_feedback", name="1.png", feedback="like")
    send_action(explorer, "set_feedback", name="2.png", feedback="unlike")
    assert "More like 1, less like 1" in send_action(explorer, "correct", field="subject", value="a zebra")
    send_action(explorer, "refine")
    feedback = {"like": image_directory / "1.png", "unlike": image_directory / "2.png"}
    expected = search(image_directory, "red", image_directory / "0.png", subject="a zebra", **feedback, **tiny_settings)
    assert get_scores(explorer) == pytest.approx([hit.score for hit in expected])


def test_each_part_of_the_parsed_query_is_shown_and_can_be_corrected(tiny_settings, image_directory):
    def get_fields():
        pairs = re.findall(r'<input value="([^"]*)"[^>]*data-field="(\w+)"', get_html(explorer, "query"))
        return {name: value for value, name in pairs}

    def check_scores(**corrections):
        hits = search(image_directory, text, image_directory / "0.png", **corrections, **tiny_settings)
        assert get_scores(explorer) == pytest.approx([hit.score for hit in hits])
        return hits

    text = "red, without the hat"
    explorer = Explorer(image_directory, reference="0.png", text=text, methods=("compose", "slerp"), **tiny_settings)
    slerp_names, hits = explorer.results()["slerp"], check_scores()
    parsed_fields = dict(zip(("subject", "positive_text", "negative_text"), hits.reading, strict=True))
    assert get_fields() == parsed_fields
    first_subject, second_subject, *_ = hits.subjects
    assert f'data-action="correct" value="{second_subject}"' in get_html(explorer)

    corrections = {}
    for field, value in {"subject": second_subject, "positive_text": "blue", "negative_text": ""}.items():
        corrections[field] = value
        send_action(explorer, "correct", field=field, value=value)
        check_scores(**corrections)
    assert get_fields() == corrections and explorer.results()["slerp"] == slerp_names
    assert f'data-action="correct" value="{first_subject}"' in get_html(explorer)
    send_action(explorer, "reset_corrections")
    check_scores()
    assert get_fields() == parsed_fields
