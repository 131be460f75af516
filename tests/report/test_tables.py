import csv
import re
import subprocess
import sys
import unicodedata
from itertools import batched

import pandas as pd
import pytest

from stt_lib.report import comparison, prose, scores, tables
from tests.report.records import make_record
from tests.typesetting import typeset

MARKUP = "=<b>50% & $x_1$ \\input{a}"


def read_typeset_text(directory):
    command = ["pdftotext", directory / "all.pdf", "-"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_text_stays_text_in_html_csv_and_latex(tmp_path):
    page = tables.show(pd.DataFrame({"caption": [MARKUP], "gain": [-1.5]}), MARKUP, "t").data
    assert "<b>" not in page + prose.say(MARKUP).data and page.count("&lt;b&gt;") == 2 and "$x" not in page
    assert list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))[1][:2] == [f"'{MARKUP}", "-1.5"]
    assert (tmp_path / "t.tex").read_text().replace(r"\penalty50{}", "").count(
        r"50\% \& \$x\_1\$ \textbackslash{}input\{a\}"
    ) == 2


@pytest.mark.latex
def test_latex_prints_any_text_as_it_is(tmp_path):
    cells = ["[a] b", "*c", "1 < 2 > 0 | d", "e\n\nf--g\x1b", "caf\udce9", "50% & {#1}"]
    typeset([tables.format_latex(pd.DataFrame({"[h]": cells}, dtype=object), "x < y")], tmp_path)
    text = read_typeset_text(tmp_path)
    assert all(
        cell.replace(" ", "") in text.replace(" ", "")
        for cell in ["x < y", "[h]", *cells[:3], "e f--g", r"caf\udce9", cells[-1]]
    )


@pytest.mark.latex
def test_latex_fits_wide_tables_and_long_words(tmp_path):
    wide = pd.DataFrame(
        {"method": ["A long name for one's method"]} | {f"R@{k}": "+10.0 [-10.0, +30.0]" for k in range(15)}
    )
    assert not typeset(
        [tables.format_latex(table, "c") for table in (wide, pd.DataFrame([["W" * 200, "word " * 99]]))], tmp_path
    )
    assert typeset([wide.to_latex()], tmp_path), "a plain table should be seen to overrun"


@pytest.mark.latex
def test_every_block_of_a_wide_published_table_names_its_methods(tmp_path):
    comparison.show_published(8, "genecis")
    text = (tmp_path / "published_stt_8.tex").read_text()
    assert text.count("encoder & method &") == text.count(r"\toprule") > 1 and r"\label{tab:published_stt_8}" in text
    assert not typeset([text], tmp_path)
    typeset([text], tmp_path, preamble="\\documentclass{article}\\usepackage{booktabs}")  # it needs no more


@pytest.mark.latex
def test_numbers_are_aligned_on_the_point(tmp_path):
    typeset(
        [tables.format_latex(pd.DataFrame({"a": [*"xyz"], "b": ["1.125", "-20.5", "300.25 [1.0, 2.0]"]}), "c")],
        tmp_path,
    )
    boxes = subprocess.run(["pdftotext", "-bbox", tmp_path / "all.pdf", "-"], capture_output=True, text=True).stdout
    ends = re.findall(r'xMax="([\d.]+)"[^>]*>\S*\.(125|5|25)<', boxes)
    points = [float(end) - 4.23 * len(decimals) for end, decimals in ends]  # a digit's width at this size
    assert len(points) == 3 and max(points) - min(points) < 0.2


def test_the_best_of_each_group_is_bold_and_a_cost_is_best_when_least():
    table = pd.DataFrame(
        {"task": [*"aabb"], "system": [*"xyxy"], "R@1": ["9.0 [1.0, 20.0]", "10.0", "3.0", "2.0"]}
        | {"seconds": [1.5, 2.5, 4.5, 3.5], "R@1 minus x": ["", "+1.0", "", "-1.0"]}
    )
    text = tables.format_latex(table.set_index(["task", "system"]), "c")
    assert re.findall(r"textbf\{(.*?)\}", text) == ["1.5", "10.0", "3.0", "3.5"]


def test_part_of_a_published_table_is_called_an_excerpt():
    assert "an excerpt, with 1 of its 10 columns" in comparison.show_published(4, ["cirr/test1:R@1"]).data
    assert "excerpt" not in comparison.show_published(4).data


def test_numbers_in_text_are_exported_as_numbers(tmp_path):
    page = tables.show(pd.DataFrame({"id": ["007", "8"], "gain": ["+1.5 [-0.5, +3.0]", ""]}), "c", "t").data
    assert (tmp_path / "t.csv").read_text().splitlines() == [
        "id,gain,gain low,gain high,note",
        "007,1.5,-0.5,3.0,c",
        "8,,,,c",
    ]
    assert f'href="{tmp_path}/t.csv"' in page and f'href="{tmp_path}/t.tex"' in page


@pytest.mark.latex
def test_latex_prints_greek_accents_and_other_scripts(tmp_path):
    names = ["\N{GREEK SMALL LETTER ALPHA}=0.5", "k≤3", "Straße", "猫"]
    tables.show(pd.DataFrame({"τ": names, "R@1": [1.5, 2.5, 3.5, 4.5]}), "β → 🐈", names[0])
    assert not typeset([(tmp_path / f"{names[0]}.tex").read_text(encoding="utf-8")], tmp_path)
    text = read_typeset_text(tmp_path).replace(" ", "")
    assert all(expected in text for expected in [*names[:3], "τ", "<U+732B>", "β→<U+1F408>"])


@pytest.mark.latex
def test_latex_compiles_any_character(tmp_path):
    """All that are assigned below U+2300 or have a compatibility form, and a regular sample of the rest."""
    characters = [
        character
        for code, character in enumerate(map(chr, range(sys.maxunicode + 1)))
        if code % 4999 == 0
        or (unicodedata.name(character, "") and code < 0x2300)
        or unicodedata.decomposition(character)
    ]
    texts = ["".join(characters[start : start + 40]) for start in range(0, len(characters), 40)]
    floats = [tables.format_latex(pd.DataFrame({part[0]: part}), part[-1], part[-1]) for part in batched(texts, 10)]
    typeset(floats, tmp_path)
    assert "Missing character" not in (tmp_path / "all.log").read_text(errors="replace")


def test_latex_labels_differ_between_notebooks(tmp_path, monkeypatch):
    labels = []
    for notebook in ("08_ablation", "15_compose"):
        monkeypatch.setenv("STT_NOTEBOOK", notebook)
        tables.show(pd.DataFrame({"a": [1]}), "c", "parts")
        labels += re.findall(r"label\{(.*?)\}", (tmp_path / "parts.tex").read_text())
    assert labels == ["tab:ablation:parts", "tab:compose:parts"]


def test_a_long_benchmark_label_becomes_a_link_on_the_page_and_stays_whole_in_the_files(tmp_path):
    label = "suite/small (model-labelled sentences; reduced: 2,498 of 5,295 queries, 3,002 of 4,043 listed images)"
    page = scores.table(make_record({"a": 0.5}, label=label)).data
    assert (
        f'Measured on <a href="{tmp_path}/synthetic.settings.json" title="{label}">suite/small (reduced)</a>:' in page
    )
    assert label in (tmp_path / "synthetic.csv").read_text() and "4,043" in (tmp_path / "synthetic.tex").read_text()
