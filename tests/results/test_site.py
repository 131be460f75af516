"""The site in Chromium with no network, on a phone and on a desktop. Set STT_SCREENSHOTS to a directory to see it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from stt_lib.support.files import shipped

pytestmark = pytest.mark.browser

ROOT = shipped("results").parent
INSPECT_PAGE = r"""() => {
  const all = (selector) => [...document.querySelectorAll(selector)], article = document.querySelector("article");
  const words = article.cloneNode(true);
  words.querySelectorAll("pre, code, math").forEach((element) => element.remove());
  const teaches = /^def /m.test(article.textContent);
  return {
    links: all("a[href]").map((e) => e.href),
    ids: all("[id]").map((e) => e.id),
    formulas: all("math").length,
    errors: [
      ...(document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways"] : []),
      ...all("img").filter((e) => !e.naturalWidth).map((e) => `missing image ${e.src}`),
      ...all("img").filter((e) => e.alt.length < 12 || e.alt.includes("_images")).map((e) => `no alt ${e.src}`),
      ...all("article table").filter((e) => e.offsetWidth > article.clientWidth + 1).map(() => "a table overflows"),
      ...all(".cell_input").filter((e) => !e.closest("details") && !teaches).map(() => "code is not folded"),
      ...all("details .cell_input").filter((e) => /^def /m.test(e.textContent)).map(() => "a function is folded"),
      ...(/no such file/i.test(words.textContent) && location.href.includes("/results/") ? ["a raw error"] : []),
      ...(words.textContent.match(/\$[^$]*\$|\\[a-zA-Z([]+/g) ?? []).map((text) => `raw formula ${text}`),
    ],
  };
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    command = [
        sys.executable,
        "-m",
        "sphinx",
        "-q",
        "-W",
        "-c",
        "docs",
        "-d",
        directory / "trees",
        ".",
        directory / "site",
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    return directory / "site"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.mark.parametrize("width", [390, 1280])
def test_every_page_is_whole(site, browser, width):
    page, errors, pages = browser.new_page(viewport={"width": width, "height": 800}, offline=True), [], {}
    page.on("requestfailed", lambda request: errors.append(f"{page.url} could not load {request.url}"))
    page.on("pageerror", lambda error: errors.append(f"{page.url}: {error}"))
    for path in sorted(set(site.rglob("*.html")) - {site / "index.html"} - set(site.glob("_*/*"))):
        page.goto(path.as_uri())
        page.evaluate(
            "document.querySelectorAll('details:not(.hide)').forEach((element) => (element.open = true)); fitTables()"
        )
        pages[path] = page.evaluate(INSPECT_PAGE)
        errors += [f"{path.name}: {fault}" for fault in pages[path]["errors"]]
        if directory := os.environ.get("STT_SCREENSHOTS"):
            page.screenshot(path=Path(directory, f"{path.stem}-{width}.png"), full_page=True)
    for path, state in pages.items():
        for link in (link for link in map(urlsplit, set(state["links"])) if link.scheme == "file"):
            target = Path(unquote(link.path))
            if not target.is_file() or (link.fragment and unquote(link.fragment) not in pages[target]["ids"]):
                errors.append(f"{path.name}: broken link {link.geturl()}")
    assert not errors
    assert len(pages) > 45 and pages[site / "results/02_method.html"]["formulas"] > 5


def test_the_first_page_leads_from_a_verdict_to_its_queries(site, browser):
    page = browser.new_page(offline=True)
    page.goto((site / "index.html").as_uri())
    page.wait_for_url("**/00_summary.html")
    text, names = page.inner_text("article"), page.locator(".sidebar-tree a").all_inner_texts()
    assert "Semantic Transition and Transportation" in text and "benchmark = " not in text
    assert len({name.lower() for name in names}) == len(names) > 45
    row = page.get_by_role("row").filter(has_text="CT beats OT").first
    figure = re.search(r"\S+ \[.*?\]", row.inner_text())[0]
    row.get_by_role("link", name="table").click()
    expect(page.locator(":target + table")).to_be_in_viewport()
    expect(page.locator(":target + table")).to_contain_text(figure)
    page.locator(":target + table + p").get_by_role("link", name="its notebook").click()
    page.wait_for_url("**/08_ablation.html#table-ct_and_ot")
    link = page.locator(":target + table + p").get_by_role("link", name="per-query values")
    address = link.evaluate("link => link.href")
    assert "query,group,task,CT," in Path(unquote(urlsplit(address).path)).read_text()


def test_back_on_a_phone_returns_to_the_same_position_with_the_menu_shut(site, browser):
    page = browser.new_page(viewport={"width": 390, "height": 800}, offline=True)
    page.goto((site / "results/00_summary.html").as_uri())
    page.evaluate("new Promise((done) => setTimeout(done)).then(() => scrollTo({top: 4000, behavior: 'instant'}))")
    page.locator(".mobile-header .nav-overlay-icon").evaluate("icon => icon.click()")
    page.locator(".sidebar-tree a", has_text="Quickstart").click()
    page.wait_for_url("**/01_quickstart.html")
    page.go_back()
    page.wait_for_function("() => Math.abs(scrollY - 4000) < 5 && !document.querySelector('#__navigation').checked")


def test_a_published_table_stays_a_table_on_a_phone(site, browser):
    page = browser.new_page(viewport={"width": 390, "height": 800}, offline=True)
    page.goto((site / "results/03_genecis.html").as_uri())
    table = page.locator("#table-published_stt_8 + table")
    expect(table.locator("thead")).to_be_visible()
    table.evaluate("table => table.scrollTo({left: 10000, behavior: 'instant'})")
    cells = table.locator("tbody tr").first.locator("td")
    method, last_value = cells.nth(1).bounding_box(), cells.last.bounding_box()
    assert method["y"] == last_value["y"] and 0 <= method["x"] < last_value["x"] < 390


def test_the_sidebar_shows_the_current_page_and_keeps_its_position(site, browser):
    page = browser.new_page(viewport={"width": 1280, "height": 700}, offline=True)
    page.goto((site / "docs/formats.html").as_uri())
    expect(page.locator(".current-page > a")).to_be_in_viewport()
    before = page.locator(".sidebar-scroll").evaluate("element => element.scrollTop")
    page.locator(".sidebar-tree a[href='report.html']").click()
    page.wait_for_url("**/report.html")
    assert page.locator(".sidebar-scroll").evaluate("element => element.scrollTop") == before > 0


def test_the_search_finds_plain_terms(site, browser):
    page = browser.new_page(offline=True)

    def search(text):
        page.goto(f"{(site / 'search.html').as_uri()}?q={quote(text)}")
        return page.locator("ul.search li").all_inner_texts()

    assert "Intervals" in search("confidence intervals")[0].partition("\n")[0]
    assert "Install" in search("How do I install?")[0].partition("\n")[0]
    assert all("stt-plus" in text for text in search("stt-plus")) and search("colors") == search("colours") != []
    assert search("R@1") and not search("R@1234") and not search("<img/src=x>")


def test_the_maths_font_and_the_code_come_with_the_site(site, browser):
    page = browser.new_page(offline=True)
    page.goto((site / "results/02_method.html").as_uri())
    assert page.evaluate("document.fonts.ready.then((all) => [...all].map((font) => font.status))") == ["loaded"]
    address = page.get_by_role("link", name="the workbook's code").evaluate("link => link.href")
    names = zipfile.ZipFile(unquote(urlsplit(address).path)).namelist()
    expected = ["stt_lib/transport.py", "notebooks/02_method.ipynb", "notebooks/timing.py", "conftest.py"]
    assert {f"stt-workbook/{name}" for name in expected} <= set(names)
