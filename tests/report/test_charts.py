"""Charts and figures of photographs, on synthetic values."""

import io
import re
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image

from stt_lib import Query, SttError, summarize
from stt_lib.report import charts, pictures, scores, style, target_places, worst_queries
from stt_lib.types import Ranking
from tests.report.records import TASKS, make_record, make_run
from tests.typesetting import typeset


def extract_text(pdf_path):
    return subprocess.run(["pdftotext", pdf_path, "-"], capture_output=True, text=True, check=True).stdout


def make_sweep():
    record = make_record({1: 0.2, 2: 0.6})
    return replace(record, values=record.values.assign(m=record.values["system"]))


@pytest.mark.latex
def test_a_chart_and_a_table_of_the_suite_fit_a_two_column_article(tmp_path):
    record = make_record({f"the method {number}": number / 15 for number in range(14)})
    scores.chart(record, "the method 0")
    scores.table(record, "the method 0")
    table = (tmp_path / "synthetic.tex").read_text()
    assert not typeset([table, r"\begin{figure}\includegraphics{synthetic.pdf}\caption{c}\end{figure}"], tmp_path)
    assert table.count("the method 13") == 1
    assert "the method 13" in extract_text(tmp_path / "synthetic.pdf")
    assert b"/Type3" not in (tmp_path / "synthetic.pdf").read_bytes()


def test_the_best_is_bold_where_cells_show_differences(tmp_path):
    scores.table(make_record({"base": 1, "worse": 0.3}), "base", gains=True)
    assert re.findall(r"textbf\{(.*?)\}", (tmp_path / "synthetic.tex").read_text()) == ["100.0"] * (len(TASKS) + 1)


def test_one_task_of_a_record_is_charted_with_its_own_random_baseline():
    record = make_record({"a": 0.5, "b": 0.2})
    ax = scores.chart(replace(record, values=record.select({"task": "colours"})), ax=Figure().subplots())
    assert ax.get_xlabel().startswith("colours, R@1") and ax.lines[0].get_xdata()[0] == list(TASKS).index("colours")
    del record.about["chance"]
    assert not scores.chart(record, ax=Figure().subplots()).lines


@pytest.mark.parametrize(
    ("draw", "get_values"),
    [
        (lambda record, ax: scores.chart(record, 1, ax=ax), lambda ax: ax.collections[1].get_offsets()[:, 0]),
        (lambda record, ax: scores.curves(record, "m", ax=ax), lambda ax: ax.lines[0].get_ydata()),
        (
            lambda record, ax: scores.stacks(record, ["mean@"], "x", "title", ax=ax),
            lambda ax: [bar.get_width() for bar in ax.patches],
        ),
    ],
    ids=["chart", "curves", "stacks"],
)
def test_a_chart_draws_its_values_into_the_callers_axes_and_exports_nothing(draw, get_values, tmp_path):
    record, (ax, other_ax) = make_sweep(), Figure().subplots(2)
    assert draw(record, ax) is ax and not other_ax.has_data() and not list(tmp_path.iterdir())
    assert sorted(get_values(ax)) == pytest.approx(sorted(record.values.groupby("system")["mean@"].mean()))


def test_a_pair_of_axes_gets_the_differences_too():
    record, axes = make_sweep(), Figure().subplots(1, 2)
    scores.chart(record, 1, ax=axes)
    means = record.values.groupby("system")["mean@"].mean()
    assert list(axes[1].collections[1].get_offsets()[:, 0]) == pytest.approx([0, means[2] - means[1]])


def test_photographs_take_any_text_and_the_callers_axes(items):
    arguments = Query(text="$\\bad{$ 猫", reference=items[0]), {"stt": Ranking((items[1].id,))}, items
    expected = np.asarray(Image.open(io.BytesIO(pictures.results(*arguments).data)))
    assert np.array_equal(pictures.results(*arguments, ax=Figure().subplots()).images[0].get_array(), expected)


def test_a_legend_lists_only_what_can_be_seen():
    stages = pd.DataFrame({"captions": [5.0, 0], "judging": [0.0, 0], "texts": [0.0, 0.3], "ranking": [0.001, 0]})
    ax = charts.stacks(stages, "seconds", "title", ax=Figure().subplots())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["captions", "texts"]
    summary = summarize(make_sweep().values, "m")
    ax = charts.curves(summary, "m", "mean@", {"random": 0.1}, ax=Figure().subplots())
    pixels_above_the_axis = ax.transData.transform((1, 0.1))[1] - ax.bbox.y0
    assert pixels_above_the_axis > 5


def test_an_exported_chart_is_displayed_with_a_link_to_its_pdf(tmp_path, monkeypatch):
    outputs = []
    monkeypatch.setattr(style, "display", lambda *objects: outputs.extend(objects))
    chart = scores.curves(make_sweep(), "m", name="sweep")
    chart._ipython_display_()
    image, link = outputs
    assert image.data == (tmp_path / "sweep.png").read_bytes() and image.alt == chart.alt
    assert f'href="{tmp_path}/sweep.pdf"' in link.data and (tmp_path / "sweep.pdf").is_file()


@pytest.mark.latex
def test_examples_pair_runs_by_query_and_show_the_target(items, tmp_path):
    queries = [Query(id=name, text=f"edit {name}", reference=items[0], targets=items[1]) for name in "ab"]
    runs = {
        "mine": make_run(queries, items, [(1, 2), (2, 3)]),
        "theirs": make_run(queries[::-1], items, [(2, 1), (1, 2)]),
    }
    pictures.examples(runs, ["b"], top=2)
    text = extract_text(tmp_path / "examples.pdf")
    assert all(label in text for label in ("edit b", "reference", "mine: target beyond 2", "theirs: target at 2"))
    assert (target_places(runs["mine"]) - target_places(runs["theirs"])).to_dict() == {"a": 0, "b": 1}
    with pytest.raises(SttError, match="Not every run has the query 'c'"):
        pictures.examples(runs, ["c"])


def test_the_worst_queries_of_each_task(items):
    queries = [
        Query(id=name, text=name, targets=items[0], task=task) for name, task in zip("abcd", "xxxy", strict=True)
    ]
    run = make_run(queries, items, [(1, 0, 2), (0, 1, 2), (1, 2, 3), (2, 1, 0)])
    assert worst_queries(run)["query"].tolist() == ["c", "a", "d"]
    assert worst_queries(run, 1, "y").to_numpy().tolist() == [["y", "d", "d", items[0].id, items[2].id, 3]]
