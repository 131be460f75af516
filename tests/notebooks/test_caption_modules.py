import pandas as pd
import pytest

import caption_claims
from caption_costs import WITH_VISION, run_in_subprocess
from stt_lib import SttError, Study
from stt_lib.report import shipped
from verdict_report import decide_claims, format_verdicts


def make_values(scores_by_system):
    queries = [{"benchmark": "b", "query": str(index), "group": str(index), "task": ""} for index in range(2000)]
    return pd.DataFrame(
        {"system": name} | scores | query for name, scores in scores_by_system.items() for query in queries
    )


def test_each_claim_gets_the_verdict_of_its_own_values(monkeypatch, tiny_settings):
    accuracy = {"caption-t5": (50, 40), "caption-sbert": (45, 41), "caption-bm25": (45, 10), "text": (50, 50)}
    costs = {"caption-t5": (11, 100), "text": (20, 90), WITH_VISION: (20, 300)}
    accuracy_values = make_values({name: {"SAR@5": sar, "SmAP@50": smap} for name, (sar, smap) in accuracy.items()})
    cost_values = make_values({name: {"ms": ms, "peak MB": memory} for name, (ms, memory) in costs.items()})
    monkeypatch.setattr(caption_claims, "footprints", lambda *_: cost_values)
    monkeypatch.setattr(Study, "compare", lambda *_: accuracy_values)
    claims = caption_claims.caption_search_claims(Study("sample/captions", settings=tiny_settings), 3)
    rows, smaller = format_verdicts(decide_claims(claims)), "smaller than published"
    assert rows["verdict"].tolist() == ["held", "reversed", smaller, "held", "held", smaller, "held", "reversed"]
    assert rows["published"].iloc[[0, 4, 6]].tolist() == ["+3.7 (Table 3)", "90 (Table 4)", "+62 (Table 4)"]


def test_the_committed_verdicts_follow_from_their_records_alone(monkeypatch):
    monkeypatch.setenv("STT_RESULTS", str(shipped("results")))
    rows = decide_claims(caption_claims.recorded_caption_claims())
    expected = pd.read_csv(shipped("results") / "00_summary/caption_claims.csv")
    assert list(rows["verdict"]) == list(expected["verdict"])
    assert list(rows["gain"]) == pytest.approx(expected["gain"], abs=1e-3)


def test_a_subprocess_reports_its_own_peak_memory_and_its_errors():
    result, peak_megabytes = run_in_subprocess(exec, "import time; data = b'x' * 300_000_000; time.sleep(0.5)", {})
    assert result is None and 300 < peak_megabytes < 400
    with pytest.raises(SttError, match="^no data"):
        run_in_subprocess(exec, "from stt_lib.errors import DataError; raise DataError('no data')", {})
    with pytest.raises(SttError, match="was killed"):
        run_in_subprocess(exec, "import os; os._exit(1)", {})
