"""Indexing in the background, and searching meanwhile."""

import threading

from stt_lib import Explorer, search
from stt_lib.explorer import directory, indexing
from stt_lib.index.index import Index
from stt_lib.storage.file_metadata import FileMetadata
from tests.explorer.driver import get_names, get_text, send_action, wait_until
from tests.miniatures import write_image


class IndexingPause:
    """Blocks `Index.build` after its first batch, until `may_continue` is set."""

    def __init__(self, monkeypatch):
        self.has_paused, self.may_continue, build = threading.Event(), threading.Event(), Index.build

        def build_with_pause(*arguments):
            for progress in build(*arguments):
                yield progress
                if progress.completed:
                    self.has_paused.set()
                    assert self.may_continue.wait(60)

        monkeypatch.setattr(Index, "build", build_with_pause)


def test_a_search_during_indexing_ranks_what_is_indexed_and_stop_answers_at_once(
    tiny_settings, image_directory, monkeypatch
):
    monkeypatch.setattr(directory, "MAX_AUTOMATIC_VIEWS", 5)
    pause, explorer = (
        IndexingPause(monkeypatch),
        Explorer(image_directory, text="red", methods="stt", batch_size=3, **tiny_settings),
    )
    wait_until(lambda: pause.has_paused.is_set() and len(explorer.results(wait=False)["stt"]) == 3)
    assert "Ranks the 3 of 8 indexed so far" in get_text(explorer) and "Indexing: 3 of 8" in get_text(explorer)
    job_id = explorer._session.job.id
    assert "Stopping" not in send_action(
        explorer, "stop", job=job_id - 1, wait=False
    )  # a click on an earlier job's button
    assert "Stopping" in send_action(explorer, "stop", job=job_id, wait=False)
    pause.may_continue.set()
    assert len(explorer.results()["stt"]) == 6 and "Stopped. Using the 1-view index of 6 of 8" in get_text(explorer)
    assert "1-view index of 8 images" in send_action(explorer, "resume")
    assert "4-view index of 8 images" in send_action(explorer, "resume", deepen="")


def test_a_slow_check_of_new_files_does_not_delay_the_indexed_ones(tiny_settings, image_directory, monkeypatch):
    for index in range(8, 32):  # the first batch
        write_image(image_directory / f"{index}.png")
    expected = get_names(search(image_directory, "red", top=24, **tiny_settings))
    write_image(image_directory / "new.png")
    may_finish, find_unreadable = threading.Event(), FileMetadata.find_unreadable

    def check_slowly(self, files):
        assert [file.id for file in files] != ["new.png"] or may_finish.wait(60)
        return find_unreadable(self, files)

    monkeypatch.setattr(FileMetadata, "find_unreadable", check_slowly)
    monkeypatch.setattr(indexing, "_FIRST_REFRESH_SECONDS", 0)
    explorer = Explorer(image_directory, text="red", methods="slerp", **tiny_settings)
    wait_until(lambda: "Ranks the 32 of 33 indexed so far" in get_text(explorer))
    assert explorer.results(wait=False)["slerp"] == expected
    may_finish.set()
    assert "index of 33 images" in send_action(explorer, "search")


def test_an_image_that_is_removed_during_indexing_is_skipped(tiny_settings, image_directory, monkeypatch):
    for index in range(8, 30):
        write_image(image_directory / f"{index}.png")
    pause, explorer = (
        IndexingPause(monkeypatch),
        Explorer(image_directory, text="red", methods="slerp", batch_size=2, **tiny_settings),
    )
    assert pause.has_paused.wait(60)
    for name in ("0.png", "9.png"):  # one is indexed already, and one is not
        (image_directory / name).unlink()
    pause.may_continue.set()
    assert explorer.results()["slerp"] == get_names(search(image_directory, "red", top=24, **tiny_settings))
    assert "index of 28 images. Skipped: " in get_text(explorer)


def test_files_that_the_scan_leaves_out_are_named_in_the_page(explorer, image_directory, tmp_path):
    (image_directory / ".holiday.jpg.icloud").touch()
    (image_directory / "archive").symlink_to(tmp_path / "unplugged")
    page_text = send_action(explorer, "open")
    assert "holiday.jpg" in page_text and "archive" in page_text


def test_running_the_cell_again_embeds_nothing_twice(tiny_settings, image_directory, adapter, monkeypatch):
    embedded, embed_regions = [], adapter.embed_regions
    monkeypatch.setattr(
        adapter, "embed_regions", lambda *arguments: embedded.extend(arguments[1]) or embed_regions(*arguments)
    )
    pause, first = (
        IndexingPause(monkeypatch),
        Explorer(image_directory, text="red", methods="text", batch_size=2, **tiny_settings),
    )
    assert pause.has_paused.wait(60)
    second = Explorer(image_directory, text="red", methods="text", batch_size=2, **tiny_settings)
    pause.may_continue.set()
    assert second.results() == first.results() and len(first.results()["text"]) == len(embedded) == 8


def test_the_explorer_reads_the_matrices_that_a_search_stored(tiny_settings, image_directory, cache):
    search(image_directory, "red", image_directory / "0.png", **tiny_settings)
    write_image(image_directory / "00 sorts first.png")
    search(image_directory, "red", image_directory / "0.png", **tiny_settings)
    matrices = set(cache.rglob("*.npy"))
    Explorer(image_directory, reference="0.png", text="red", methods="compose", **tiny_settings).results()
    assert set(cache.rglob("*.npy")) == matrices


def test_selecting_a_method_indexes_what_it_requires(explorer, tiny_settings, image_directory, adapter, monkeypatch):
    for method in ("stt-plus", "caption-sbert"):
        send_action(explorer, "select_method", panel=1, value=method)
        hits = search(image_directory, "red", image_directory / "0.png", method=method, **tiny_settings)
        assert explorer.results()[method] == get_names(hits)
    assert f"#1 , score {hits[0].score:.2f} {hits[0].path.name}" in get_text(explorer, "comparison")
    assert "needs tuned weights" in send_action(explorer, "select_method", panel=1, value="caption-t5")
    assert "caption-sbert" in explorer.results()
    send_action(explorer, "select_method", panel=1, value="caption-bm25")
    assert "Nothing matches" in send_action(explorer, "search", text="zzyzx")
    send_action(explorer, "select_method", panel=1, value="stt-plus")
    monkeypatch.setattr(adapter, "embed_regions", None)
    send_action(explorer, "open")
    assert len(explorer.results()["stt-plus"]) == 7
