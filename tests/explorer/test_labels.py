"""Labels, the query table, the printed commands and the stored state."""

import hashlib
import json
import os
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch

from stt_lib import Data, Explorer, load_run, search
from tests.explorer.driver import (
    get_html,
    get_names,
    get_scores,
    get_targets,
    get_text,
    mark_target,
    read_targets,
    run_printed_command,
    send_action,
)
from tests.miniatures import write_image


def test_a_click_labels_the_query_that_was_on_show(explorer):
    request_id = explorer._page.get_request_id(explorer._session.stored_request)
    send_action(explorer, "search", text="blue")
    mark_target(explorer, "3.png", request=request_id)
    assert get_targets(explorer) == {("0.png", "red"): ["3.png"]}


def test_labels_are_saved_loaded_extended_and_scored_as_printed(
    explorer, tiny_settings, stt, image_directory, tmp_path
):
    table, best = tmp_path / "my marks.csv", explorer.results()["stt"][0]
    mark_target(explorer, best)
    send_action(explorer, "search", reference="", text="blue")
    first, second, *_ = explorer.results()["stt"]
    mark_target(explorer, first)
    assert "Saved 2 queries" in send_action(explorer, "save", table=str(table))
    assert run_printed_command(explorer, stt)["R@1"] == 100

    shutil.rmtree(os.environ["STT_HOME"])  # as on another machine
    explorer = Explorer(image_directory, text="blue", methods="stt", **tiny_settings)
    assert "Loaded 2 queries" in send_action(explorer, "load", table=str(table)) and f"{first} ×" in get_text(explorer)
    mark_target(explorer, second)
    send_action(explorer, "set_label", name=first)
    send_action(explorer, "save", table=str(table))
    assert read_targets(table, image_directory) == {("0.png", "red"): (best,), ("", "blue"): (second,)}
    assert run_printed_command(explorer, stt)["R@1"] == 50


def test_saving_never_loses_what_a_file_holds(explorer, image_directory, tmp_path):
    table = tmp_path / "q.csv"
    assert "Nothing is marked" in send_action(explorer, "save", table=str(table))
    mark_target(explorer, "1.png")
    send_action(explorer, "save", table=str(table))
    with table.open("a") as file:
        file.write("2.png,added in an editor,3.png\n")
    send_action(explorer, "save", table=str(table))
    assert read_targets(table, image_directory) == {
        ("0.png", "red"): ("1.png",),
        ("2.png", "added in an editor"): ("3.png",),
    }
    assert "never written to" in send_action(explorer, "save", table=str(image_directory / "q.csv"))
    header = "reference,text,targets"
    for content in ["precious", f"{header},note\n,a,1.png,mine\n", f"{header}\n,a,far.png\n", f"{header}\n,a,1.png\n"]:
        (tmp_path / "old.csv").write_text(content)
        assert "Not saved: old.csv already exists" in send_action(explorer, "save", table=str(tmp_path / "old.csv"))
        assert (tmp_path / "old.csv").read_text() == content


@pytest.mark.parametrize("second_target", ["1.png", "2.png"])
def test_a_table_is_not_mixed_with_another_directory_of_the_same_file_names(
    explorer, image_directory, tmp_path, second_target
):
    table = tmp_path / "q.csv"
    mark_target(explorer, "1.png")
    send_action(explorer, "save", table=str(table))
    content = table.read_bytes()
    for index in range(3):
        write_image(tmp_path / "second card" / f"{index}.png", seed=100 + index)
    send_action(explorer, "open", directory=str(tmp_path / "second card"))
    send_action(explorer, "search", reference="0.png", text="red")
    mark_target(explorer, second_target)
    for action in ("save", "load"):
        page_text = send_action(explorer, action, table=str(table))
        assert table.read_bytes() == content and get_targets(explorer) == {("0.png", "red"): [second_target]}
        assert f"q.csv is about the images of {image_directory}" in page_text


def test_a_table_can_be_loaded_into_a_copy_of_its_directory(explorer, image_directory, tmp_path):
    mark_target(explorer, "1.png")
    send_action(explorer, "save", table=str(tmp_path / "q.csv"))
    send_action(explorer, "open", directory=str(shutil.copytree(image_directory, tmp_path / "copy")))
    assert "press Load first" in send_action(explorer, "save", table=str(tmp_path / "q.csv"))
    send_action(explorer, "load", table=str(tmp_path / "q.csv"))
    assert "Saved 1 query" in send_action(explorer, "save", table=str(tmp_path / "q.csv"))


def test_a_table_is_called_saved_only_if_it_holds_every_label(explorer, tmp_path):
    partial_table, full_table = str(tmp_path / "partial.csv"), str(tmp_path / "full.csv")
    mark_target(explorer, "1.png")
    send_action(explorer, "save", table=partial_table)
    mark_target(explorer, "2.png")
    send_action(explorer, "save", table=full_table)
    assert "Not in the table yet" in send_action(explorer, "load", table=partial_table)
    assert "Not in the table yet" not in send_action(explorer, "load", table=full_table)
    send_action(explorer, "load", table=str(tmp_path / "absent.csv"))
    assert f'name="table" value="{full_table}"' in get_html(explorer)


def test_a_text_in_another_unicode_form_is_saved_as_one_query(explorer, image_directory, tmp_path):
    send_action(explorer, "search", text=unicodedata.normalize("NFD", "un\u202fcafé"))
    mark_target(explorer, "1.png")
    for _ in range(2):
        assert "Saved 1 query" in send_action(explorer, "save", table=str(tmp_path / "q.csv"))


def test_labels_outlast_open_and_that_of_a_deleted_image_can_be_removed(explorer, stt, image_directory, tmp_path):
    for name in ("1.png", "2.png"):
        mark_target(explorer, name)
    send_action(explorer, "open", directory=str(write_image(tmp_path / "other" / "new.png").parent))
    (image_directory / "1.png").unlink()
    send_action(explorer, "open", directory=str(image_directory))
    assert "1.png (missing) ×" in send_action(explorer, "search", reference="0.png", text="red")
    assert "not scored: 1.png" in send_action(explorer, "save", table=str(tmp_path / "q.csv"))
    assert run_printed_command(explorer, stt)["R@10"] == 100
    send_action(explorer, "set_label", name="1.png")
    assert get_targets(explorer) == {("0.png", "red"): ["2.png"]}


def test_duplicates_are_shown_once_and_labelled_together(tiny_settings, image_directory):
    for name in ("0", "1"):
        shutil.copy(image_directory / f"{name}.png", image_directory / f"{name} copy.png")
    explorer = Explorer(image_directory, reference="0 copy.png", text="red", methods="slerp", **tiny_settings)
    assert sorted(explorer.results()["slerp"]) == [f"{index}.png" for index in range(1, 8)]
    assert "1 copy" in mark_target(explorer, "1.png")
    assert get_targets(explorer) == {("0 copy.png", "red"): ["1.png", "1 copy.png"]}


def test_the_last_label_can_be_removed_and_saved(explorer, tmp_path):
    mark_target(explorer, "1.png")
    send_action(explorer, "save", table=str(tmp_path / "q.csv"))
    send_action(explorer, "set_label", name="1.png")
    assert "the table is empty" in send_action(explorer, "save", table=str(tmp_path / "q.csv"))
    assert "1.png" not in (tmp_path / "q.csv").read_text()


def test_each_printed_command_ranks_as_its_panel_does(tiny_settings, image_directory, stt, tmp_path):
    explorer = Explorer(
        image_directory, reference="0.png", text="red", methods=("stt", "slerp"), tau=0.2, **tiny_settings
    )
    explorer.results()
    send_action(explorer, "set_captions", value="my own words\nand some more")
    send_action(explorer, "set_parameter", name="alpha", value="0.1")
    mark_target(explorer, "1.png")
    send_action(explorer, "save", table=str(tmp_path / "q.csv"))
    for panel_index in (0, 1):
        run_printed_command(explorer, stt, panel_index)
    runs = {run.record["method"]: run for run in map(load_run, (tmp_path / "runs" / "q").iterdir())}
    assert {name: list(run.rankings[0].ids) for name, run in runs.items()} == explorer.results()
    assert runs["stt"].rankings[0].scores == pytest.approx(get_scores(explorer), abs=1e-4)
    assert not any(run.record["counts"].get("views embedded") for run in runs.values())


def test_the_printed_command_ranks_a_negation_with_no_reference_as_the_page_does(explorer, stt, tmp_path):
    mark_target(explorer, "1.png")
    send_action(explorer, "search", reference="", text="a room without a cat")
    mark_target(explorer, "2.png")
    send_action(explorer, "save", table=str(tmp_path / "q.csv"))
    run_printed_command(explorer, stt)
    [run] = map(load_run, (tmp_path / "runs" / "q").iterdir())
    assert run.rankings[1].scores == pytest.approx(get_scores(explorer), abs=1e-4)


@pytest.mark.parametrize("changes", [{}, {"first_stage": "stt", "alpha": 0.5}])
def test_verify_judges_the_results_of_a_text_alone_and_so_does_the_printed_command(
    tiny_settings, image_directory, stt, tmp_path, monkeypatch, changes
):
    text = "a room without a cat"
    first, second, *rest = get_names(search(image_directory, text, **tiny_settings))
    monkeypatch.setattr(
        Data, "judge_candidates", lambda data, _: torch.tensor([[float(item.id != first) for item in data.gallery]])
    )
    explorer = Explorer(image_directory, text=text, methods="verify", verify_depth=2, **changes, **tiny_settings)
    assert explorer.results() == {"verify": [second, first, *rest]}
    assert "which is rank 2" in send_action(explorer, "explain", name=first)
    mark_target(explorer, second)
    send_action(explorer, "save", table=str(tmp_path / "q.csv"))
    assert run_printed_command(explorer, stt)["R@1"] == 100


def test_labels_captions_and_the_history_outlast_the_kernel_and_the_cache(
    explorer, tiny_settings, image_directory, cache
):
    mark_target(explorer, "1.png")
    send_action(explorer, "set_captions", value="my own words")
    send_action(explorer, "search", text="blue")
    shutil.rmtree(cache)
    explorer = Explorer(image_directory, reference="0.png", text="red", methods="stt", **tiny_settings)
    assert "Your captions my own words" in send_action(explorer, "set_page", value="1")
    assert "1.png ×" in get_text(explorer, "labels") and "0.png + blue" in get_text(explorer, "history")


def test_the_state_that_29897e7_stored_opens_whole(tiny_settings, image_directory, tmp_path):
    """That release wrote the fixture, in which only the paths were replaced, by HOME, DIRECTORY and TABLE."""
    fixture, home, table = Path(__file__).parent / "state-29897e7", Path(os.environ["STT_HOME"]), tmp_path / "q.csv"

    def read_fixture(name):
        text = (fixture / name).read_text("utf-8")
        return text.replace("HOME", str(home)).replace("DIRECTORY", str(image_directory)).replace("TABLE", str(table))

    shutil.copytree(fixture / "uploads", home / "uploads")
    [upload] = (home / "uploads").iterdir()
    state_path = home / "explorer" / f"{hashlib.sha256(os.fsencode(image_directory)).hexdigest()[:16]}.json"
    state_path.parent.mkdir()
    state_path.write_text(read_fixture("state.json"), "utf-8")
    table.write_text(read_fixture("queries.csv"), "utf-8")
    stored_targets = read_targets(table, image_directory)

    explorer = Explorer(image_directory, **tiny_settings)
    assert list(get_targets(explorer)) == [("0.png", "red"), ("", "blue"), (str(upload), "green")]
    assert list(get_targets(explorer).values()) == [["1.png"], ["5.png"], ["6.png"]]
    send_action(explorer, "step_history", step="-1")
    assert explorer._session.request.references[0].path == upload and len(explorer.results()["compose"]) == 8
    for _ in range(2):
        page_text = send_action(explorer, "step_history", step="-1")
    assert "More like 1, less like 0" in page_text and "Your captions a red square a crimson square" in page_text
    request = explorer._session.request
    assert (request.subject, request.like[0].id, request.unlike[0].id) == ("a zebra", "1.png", "3.png")

    # Its table is accepted as this directory's, and writing the state again changes no key and no value.
    mark_target(explorer, "7.png")
    send_action(explorer, "set_label", name="7.png")
    assert "Saved 3 queries" in send_action(explorer, "save", table=str(table))
    expected = json.loads(read_fixture("state.json"))
    expected["queries"][0]["right"]["7.png"] = False
    assert (
        json.loads(state_path.read_text("utf-8")) == expected and read_targets(table, image_directory) == stored_targets
    )
