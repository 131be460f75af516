import json
import math
import re
import shutil
from pathlib import Path

import ir_measures
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stt_lib import Benchmark, Query, SttError, load_benchmark, load_run, score
from stt_lib.types import Ranking
from tests.evaluation.helpers import make_random_run, make_run_from

REPOSITORY = Path(__file__).parents[2]


def export_scores(scores):
    from stt_lib.evaluation.trec import format_trec_files

    ranking = Ranking(tuple(map(str, range(len(scores)))), tuple(scores))
    run = make_run_from(Benchmark(queries=[Query(text="x")], gallery=()), [ranking])
    return [float(line.split()[4]) for line in format_trec_files(run)["run.txt"].splitlines()]


def test_the_export_has_the_real_scores():
    assert export_scores([31.25, 0.123456, 0.0, -2.5]) == [31.25, 0.123456, 0.0, -2.5]
    assert export_scores([0.5, 0.5, 0.25]) == pytest.approx([0.5, 0.5, 0.25], abs=1e-6)


@given(st.lists(st.sampled_from([-math.inf, -1e300, -1.0, 0.0, 1e-12, 0.5, 0.5 + 1e-12, 1e9, 1e300]), min_size=2))
def test_exported_scores_are_finite_and_strictly_decreasing_in_float32(scores):
    exported = np.array(export_scores(sorted(scores, reverse=True)), np.float32)  # the type that trec_eval sorts
    assert np.isfinite(exported).all() and (exported[:-1] > exported[1:]).all()


@pytest.mark.parametrize("is_released", [False, True])
def test_ir_measures_gives_our_metrics_with_ties_spaces_and_unequal_tasks(stt, table, tmp_path, is_released):
    make_random_run(load_benchmark(table, columns={"task": "task"})).save(tmp_path / "a")
    directory = REPOSITORY / "tests/released/f4aff8e/run" if is_released else tmp_path / "a"
    result = stt("export", directory, "--trec", tmp_path / "trec")
    assert result.code == 0 and "AP@" in result.err and "CIRCO" in result.err
    qrels = ir_measures.read_trec_qrels(str(tmp_path / "trec/qrels.txt"))
    run = ir_measures.read_trec_run(str(tmp_path / "trec/run.txt"))
    expected = ir_measures.calc_aggregate([ir_measures.RR @ 10, ir_measures.nDCG @ 10], qrels, run)
    metrics = score("sample", directory) if is_released else load_run(directory).metrics
    assert metrics["MRR@10"] == pytest.approx(100 * expected[ir_measures.RR @ 10], abs=1e-4)
    assert metrics["nDCG@10"] == pytest.approx(100 * expected[ir_measures.nDCG @ 10], abs=1e-4)


def test_the_manuals_example_for_ir_measures_runs(stt, saved_runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stt("export", "a", "--trec", "runs/trec")
    [code] = re.findall(r"```python\n(import ir_measures.*?)```", (REPOSITORY / "docs/comparing.md").read_text(), re.S)
    exec(code, {})
    ndcg = re.findall(r"nDCG@10: ([\d.]+)", capsys.readouterr().out)
    assert 100 * float(ndcg[0]) == pytest.approx(saved_runs[0].metrics["nDCG@10"], abs=1e-4)


def test_an_exported_run_scores_as_the_run_did(stt, saved_runs, table, tmp_path):
    stt("export", tmp_path / "a", "--trec", tmp_path / "trec")
    table_without_images = shutil.copy(table, tmp_path / "trec")
    assert score(table_without_images, tmp_path / "trec/run.txt") == saved_runs[0].metrics
    assert json.loads(stt("score", table, tmp_path / "trec/run.txt").out) == saved_runs[0].metrics


@pytest.fixture
def score_text(tmp_path):
    """Scores the text of a TREC run against two queries, whose targets are a.png and b.png."""
    (tmp_path / "q.csv").write_text("id,reference,text,targets\nq1,r.png,red,a.png\nq2,r.png,big,b.png\n")

    def run(text, encoding="utf-8"):
        (tmp_path / "mine.trec").write_text(text, encoding)
        return score(tmp_path / "q.csv", tmp_path / "mine.trec").per_query["MRR@10"].tolist()

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_trec_run_is_sorted_by_score_then_rank_and_loses_the_reference(score_text, encoding):
    lines = ["q1 Q0 x 1 0.1 t", "q2\tQ0\tb\t2\t5\tt", "q1 Q0 a 9 2e-1 t", "", "q1 Q0 r 0 9 t", "q2 Q0 z 1 5 t"]
    assert score_text("\r\n".join(lines), encoding) == [100, 50]


def test_a_query_that_a_trec_run_lacks_counts_as_wrong(score_text, caplog):
    assert score_text("q1 Q0 a.png 1 1 t") == [100, 0] and "q2" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q1 0 a.png 1", "line 1: expected"),
        ("q1 Q0 a.png 1 1 t\nq2 Q0 b.png 1 high t", "line 2: expected"),
        ("q1 Q0 a.png 1 nan t", "line 1: expected"),
        ("q1 Q0 a.png 1 2 t\nq1 Q0 a.png 2 1 t", "line 2: .* twice"),
        ("q9 Q0 a.png 1 1 t", "no queries q9"),
        ("q1 Q0 17 1 1 t", "names do not match"),
        ("", "is empty"),
    ],
)
def test_a_bad_trec_run_is_refused(score_text, text, message):
    with pytest.raises(SttError, match=message):
        score_text(text)


def test_a_trec_run_is_compared_with_a_saved_run_or_on_a_named_benchmark(stt, saved_runs, table, tmp_path):
    for name in "ab":
        stt("export", tmp_path / name, "--trec", tmp_path / f"trec-{name}")
    first, second = tmp_path / "trec-a/run.txt", tmp_path / "trec-b/run.txt"
    with second.open("a") as file:  # another tool may rank the reference, which the table's protocol excludes
        file.write("edit%200 Q0 my%200%25.png 0 99 other\n")

    def compare(*arguments):
        rows = json.loads(stt("compare", *arguments, "--json", "--out", tmp_path / "out").out)
        return [(row["metric"], row["value"], row["gain"], row["gain_low"]) for row in rows]

    expected = compare(tmp_path / "a", tmp_path / "b")
    assert compare(tmp_path / "a", second) == compare(first, tmp_path / "b") == expected
    assert compare(first, second, "--benchmark", table) == expected
    assert compare(tmp_path / "a", second, "--benchmark", table) == expected
    assert "--benchmark" in stt("compare", first, second).err
