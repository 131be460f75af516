"""The explorer's notebook in real JupyterLab, on tiny models. Set STT_SCREENSHOTS to a directory to see it."""

import json
import os
import secrets
import shlex
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from stt_lib.settings import PRESETS
from stt_lib.support.files import shipped
from tests.miniatures import write_clip, write_image
from tests.servers import run_server_process

pytestmark = pytest.mark.browser

TIMEOUT_MS = 300_000
OFFLINE_LAB_OPTIONS = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--LabApp.expose_app_in_browser=True",
]
# The sample's indexing never ends by itself, so the controls are tested while it runs, however fast the machine.
ENDLESS_INDEXING_CODE = """
import time
from stt_lib.explorer.directory import Directory
from stt_lib.index.index import Progress

def build_endlessly(directory, *arguments, build_index=Directory.build_index):
    yield from build_index(directory, *arguments)
    while "motorcycle-colour.png" in directory.files:
        time.sleep(0.1)
        yield Progress("captions", 1, 2)

Directory.build_index = build_endlessly
"""
DETECT_RERANKING_SCRIPT = """void jupyterapp.shell.currentWidget.sessionContext.iopubMessage.connect((_, message) => {
    const panel = message.content.data?.state?.right;
    window.hasReranked ||= panel && !panel.includes("Ranking");
})"""
LIST_CELL_TYPES_SCRIPT = "[...jupyterapp.shell.currentWidget.model.cells].map((cell) => cell.type)"


@contextmanager
def open_notebook(directory, first_cell):
    """The browser page of the explorer's notebook, with `first_cell` inserted, after Run All."""
    notebook = nbformat.read(shipped("notebooks") / "19_explorer.ipynb", 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(first_cell))
    nbformat.write(notebook, directory / "explore.ipynb")
    token = secrets.token_hex()
    variables = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    environment = os.environ | {name: str(directory / f".{name}") for name in variables} | {"JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port={port}"]
    with (
        run_server_process(
            [*command, *OFFLINE_LAB_OPTIONS], directory / "log", cwd=directory, env=environment
        ) as address,
        sync_playwright() as playwright,
    ):
        offline_options = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline_options)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        page.goto(f"{address}/lab/tree/explore.ipynb?token={token}")
        page.get_by_text("| Idle").wait_for()
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        page.get_by_text("preset=preset").scroll_into_view_if_needed()
        try:
            yield page
        finally:
            page.screenshot(path=Path(os.environ.get("STT_SCREENSHOTS", directory)) / "last.png")
            browser.close()


def make_preset_code(settings):
    return f"import stt_lib.settings\nstt_lib.settings.PRESETS['laptop'] = {settings!r}\n"


def click_button(parent, name):
    parent.get_by_role("button", name=name, exact=True).first.click()


def type_text(parent, label, text):
    """Replace a field's content by real key presses, which pass through JupyterLab's handlers. fill() sends none."""
    field = parent.get_by_label(label, exact=True).first
    field.click()
    field.press("ControlOrMeta+a")
    field.press_sequentially(text)


def test_a_first_session_from_run_all_to_a_scored_table(tiny_settings, stt, tmp_path, monkeypatch):
    for index in range(30):
        write_image(tmp_path / "my photos" / f"{index}.png")
    (tmp_path / "queries.csv").write_text("reference,text,targets\n5.png,from last time,6.png\n")
    with open_notebook(tmp_path, make_preset_code(tiny_settings) + ENDLESS_INDEXING_CODE) as page:
        app = page.locator(".stt-explorer")
        cards, labels = app.locator(".section-right .card"), app.locator(".section-labels .chips button")

        def get_final_names():
            expect(app.locator(".stale")).to_have_count(0)
            return app.locator(".section-right .name").all_inner_texts()

        # Run All on an empty cache leaves the kernel free: results come, and Stop and Open answer.
        expect(app).to_contain_text("Captioning: 1 of 2")
        expect(cards).to_have_count(12)
        click_button(app, "Stop")
        expect(app).to_contain_text("Stopped.")
        type_text(app, "Directory", "my photos\n")
        expect(app).to_contain_text("Using the 4-view index of 30 images.")

        # Paging shows every image but the reference, once.
        app.get_by_title("Make 0.png the reference").click()
        expect(app).to_contain_text("These look like the reference")
        type_text(app, "Text", "red\n")
        expect(cards).to_have_count(12)
        names = get_final_names()
        click_button(app, "Next page")
        expect(cards.first).to_contain_text("#13 ")
        names += get_final_names()
        type_text(app, "Go to page", "3\n")
        expect(cards).to_have_count(5)
        assert sorted(names + get_final_names()) == sorted(f"{index}.png" for index in range(1, 30))

        # The arrow keys move a slider, which re-ranks from the first page. At alpha 0 the captions alone decide.
        slider = app.get_by_role("slider", name="alpha")
        slider.press("ArrowRight")
        assert slider.input_value() == "0.5"
        slider.press("Home")
        expect(app.get_by_label("Value of alpha")).to_have_value("0.0")
        expect(cards).to_have_count(12)
        names = get_final_names()

        # Enter adds a line to the captions, and leaving them re-ranks. The button is held until that is done.
        type_text(app, "Captions", "quite other words\nand more")
        assert app.get_by_label("Captions", exact=True).input_value() == "quite other words\nand more"
        cards.nth(1).get_by_role("button", name="✓").hover()
        page.evaluate(DETECT_RERANKING_SCRIPT)
        page.mouse.down()
        page.wait_for_function("window.hasReranked")
        page.mouse.up()
        first_target = names[1]
        expect(labels).to_have_text([f"{first_target} ×"])
        assert get_final_names() != names

        # A text that is only typed is no search, so the label belongs to the query on show.
        second_target = next(name for name in get_final_names() if name != first_target)
        type_text(app, "Text", "blue")
        click_button(app.locator(f".section-right [data-name='{second_target}']"), "✓")
        expect(labels).to_have_text([f"{first_target} ×", f"{second_target} ×"])
        expect(app.get_by_label("Text", exact=True)).to_have_value("blue")

        click_button(cards.first, "Why")
        expect(app.get_by_text("That crop")).to_be_in_viewport()
        page.keyboard.press("Escape")

        type_text(app, "Subject", "a zebra\n")
        expect(app.get_by_label("History")).to_contain_text("subject: a zebra")

        for _ in range(2):  # the same file twice
            click_button(app, "Clear")
            expect(app).to_contain_text("the text alone ranks")
            app.locator("[type=file]").set_input_files(tmp_path / "my photos" / "7.png")
            expect(app.get_by_label("Reference", exact=True)).to_have_value("7.png")
        click_button(app, "Clear")
        expect(app.locator(".section-left .card")).to_have_count(24)
        text_target = app.locator(".section-left .name").first.inner_text()
        click_button(app.locator(".section-left"), "✓")

        # An earlier table is loaded and extended, saved twice, and scored by the command on show.
        click_button(app, "Load")
        app.get_by_label("Marked queries").select_option(label="5.png + from last time (1)")
        expect(labels).to_have_text(["6.png ×"])
        click_button(app, "Save marked results")
        expect(app.get_by_text("Saved 3 queries.")).to_be_in_viewport()
        expect(cards).to_have_count(12)
        added_target = next(name for name in get_final_names() if name != "6.png")
        click_button(app.locator(f".section-right [data-name='{added_target}']"), "✓")
        expect(app).to_contain_text("Not in the table yet")
        click_button(app, "Save marked results")
        expect(app.locator(".notice code")).to_have_count(2)
        command = shlex.split(app.locator(".notice code").last.inner_text())

    assert set((tmp_path / "queries.csv").read_text("utf-8-sig").splitlines()[1:]) == {
        f"0.png,red,{first_target}|{second_target}",
        f",blue,{text_target}",
        f"5.png,from last time,6.png|{added_target}",
    }
    monkeypatch.setitem(PRESETS, "laptop", tiny_settings)
    assert stt(*command[1:]).code == 0
    assert json.loads((Path(command[command.index("--out") + 1]) / "metrics.json").read_text())["R@1"] >= 33


def test_refining_going_back_viewing_playing_and_a_restart(tiny_settings, tmp_path):
    for index in range(9):
        write_image(tmp_path / "mixed" / f"{index}.png")
    for index in range(2):
        write_clip(tmp_path / "mixed" / f"{index}.mp4")
    with open_notebook(tmp_path, make_preset_code(tiny_settings)) as page:
        app = page.locator(".stt-explorer")
        cards, labels = app.locator(".section-left .card"), app.locator(".section-labels .chips button")
        name_elements = app.locator(".section-left .name")

        def open_and_search():
            type_text(app, "Directory", "mixed")
            click_button(app, "Open")
            expect(app).to_contain_text("index of 9 images.")
            type_text(app, "Text", "red")
            click_button(app, "Search")
            expect(cards).to_have_count(9)

        open_and_search()
        names = name_elements.all_inner_texts()
        click_button(cards.nth(3), "More like this")
        click_button(cards.nth(0), "Less like this")
        expect(app).to_contain_text("More like 1, less like 1.")
        click_button(app, "Refine")
        expect(cards).to_have_count(7)
        assert set(name_elements.all_inner_texts()) == set(names) - {names[0], names[3]}
        click_button(app, "Back")
        expect(name_elements).to_have_text(names)
        click_button(cards.nth(1), "✓")
        expect(labels).to_have_text([f"{names[1]} ×"])

        cards.first.get_by_title("See it at full size").click()
        expect(app.locator(".full-image img")).to_have_attribute("alt", names[0])
        page.keyboard.press("ArrowRight")
        expect(app.locator(".full-image img")).to_have_attribute("alt", names[1])
        click_button(app, "Close")

        # In JupyterLab, M turns a cell into Markdown, and B inserts one.
        app.get_by_label("What to search").select_option("clips")
        expect(cards).to_have_count(2)
        cards.first.get_by_title("Play it").click()
        page.wait_for_function("document.querySelector('.stt-explorer video')?.currentTime > 0")
        cell_types = page.evaluate(LIST_CELL_TYPES_SCRIPT)
        for key in "mb":
            app.locator("video").press(key)
            assert page.evaluate(LIST_CELL_TYPES_SCRIPT) == cell_types
        click_button(app, "Close")

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(app).to_contain_text("The kernel has stopped or was restarted")
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        expect(app.get_by_label("Reference", exact=True)).to_have_value("motorcycle-colour.png")
        expect(app).not_to_contain_text("was restarted")
        open_and_search()
        expect(labels).to_have_text([f"{names[1]} ×"])
