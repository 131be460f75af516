"""The notebooks and functions that run on the suite."""

import json

import pandas as pd
import pytest

import stt_lib
from object_focus import with_sizes
from stt_lib.report import keep, out_of_fold, scores
from stt_lib.support.files import shipped
from tests.conftest import SHARED
from tests.datasets.test_suite import TASKS, make_suite_data
from tests.typesetting import typeset


@pytest.fixture
def suite_data(tmp_path):
    return make_suite_data(tmp_path / "data")


def test_a_task_can_be_held_out_of_the_tuning(suite_data, tiny_settings):
    study = stt_lib.Study("suite", settings=tiny_settings, **suite_data)
    swept = study.sweep("slerp", slerp=[0, 1])
    swept["Score@kind"] = 100.0 * (swept["slerp"] == (swept["task"] == "styles"))
    unseen = out_of_fold(swept, ["slerp"], "Score@kind", "task").assign(system="unseen")
    assert unseen.groupby("task")["Score@kind"].mean().to_dict() == dict.fromkeys(TASKS, 100) | {"styles": 0}
    assert "<td>85.7" in scores.table(keep("unseen", unseen, study)).data and 0 < study.chance < 100


@pytest.mark.shared
def test_the_boxes_sort_the_object_queries_by_size():
    benchmark = stt_lib.load_benchmark("genecis/object", data_root=SHARED / "data", missing="drop")
    sizes = with_sizes(pd.DataFrame({"query": [query.id for query in benchmark.queries]}), benchmark)
    named = {(query.targets[0], query.text): query.id for query in benchmark.queries}
    size = sizes.set_index("query")["size"]
    assert (size[named["10707", "couch"]], size[named["116208", "wine glass"]]) == ("over 15%", "under 3%")
    assert not {query.text for query in benchmark.queries if query.id in size} & {"wall", "sky"}


def run_notebook(name, tmp_path, monkeypatch, **parameters):
    """Execute a notebook's cells in this process, and return its variables."""
    monkeypatch.setenv("STT_EXPORT", str(tmp_path / "exports"))
    cells, scope = json.loads((shipped("notebooks") / f"{name}.ipynb").read_bytes())["cells"], {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), scope)
        scope |= parameters if cell["metadata"].get("tags") else {}
    return scope


def test_the_notebook_on_compose_covers_every_task(suite_data, tiny_settings, tmp_path, monkeypatch):
    parameters = {
        "benchmark": "suite",
        "tuned_benchmark": "everyday",
        "costly_limit": "{styles: 2}",
        "show_pictures": True,
    }
    scope = run_notebook("15_compose", tmp_path, monkeypatch, **suite_data, **parameters, settings=tiny_settings)
    assert set(scope["values"]["task"]) == set(scope["ablated"]["task"]) == set(TASKS)
    assert scope["worst"]["subject"].ne("").all() and (tmp_path / "exports/captions.jsonl").stat().st_size


def test_the_notebook_on_shoes_keeps_a_reduced_test_apart_from_the_published_one(
    suite_data, tiny_settings, tmp_path, monkeypatch
):
    run_notebook("07_shoes", tmp_path, monkeypatch, **suite_data, settings=tiny_settings)
    written = {path.name for path in (tmp_path / "exports").iterdir()}
    assert {"shoes.csv", "published_shoes_0.csv", "tuned.csv"} <= written and "beside_published.csv" not in written


@pytest.mark.latex
def test_a_new_function_reaches_a_two_column_article(suite_data, tiny_settings, model, tmp_path, monkeypatch):
    parameters = {"benchmark": "suite", "second_encoder": model("CLIP"), "weights": [0, 1]}
    scope, directory = (
        run_notebook("17_your_own_method", tmp_path, monkeypatch, **suite_data, **parameters, settings=tiny_settings),
        tmp_path / "exports",
    )
    assert set(scope["tuned"].record.values["task"]) == set(TASKS)
    figures = [
        rf"\begin{{figure}}\includegraphics{{{directory / name}.pdf}}\end{{figure}}"
        for name in ("own_method", "examples")
    ]
    assert not typeset([(directory / "own_method.tex").read_text(encoding="utf-8"), *figures], tmp_path)
