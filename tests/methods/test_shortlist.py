from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from stt_lib import Data, Study, configure
from stt_lib.index.index import Index
from stt_lib.inference.models import Models
from stt_lib.methods.ranking import rank_scores
from stt_lib.methods.stt import score_in_two_stages
from stt_lib.storage.store import Cache
from stt_lib.transport import compute_ct_cost, ct_distance
from stt_lib.types import Item, Query

COST = partial(compute_ct_cost, tau=0.001)
GALLERY = [Item(str(index), Path("x")) for index in range(300)]


def make_embeddings(queries):
    torch.manual_seed(0)
    return normalize(torch.randn(queries, 5, 32), dim=-1), normalize(torch.randn(300, 10, 32), dim=-1).half()


def rank_in_two_stages(captions, views, queries, shortlist, top, directory):
    np.savez(directory / "views.npz", ids=[item.id for item in GALLERY], pictures=views.numpy())
    data = Data(queries, Index(GALLERY, Models(configure(encoder=directory / "views.npz"))))
    return rank_scores(data, score_in_two_stages(data, captions, COST, shortlist).scores, top)


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize("pool", [range(300), range(100, 250), range(250, 290)])
def test_the_shortlist_leads_in_its_exact_order_and_the_rest_follow(count, pool, tmp_path):
    captions, views = make_embeddings(count)
    means = normalize(views.float().mean(1, keepdim=True), dim=-1).half()
    queries = [Query(text="x", candidates=None if len(pool) == 300 else tuple(map(str, pool)))] * count
    approximate, exact = captions.mean(1) @ means[:, 0].float().T, -ct_distance(captions, views, 0.001)
    for row, ranking in enumerate(rank_in_two_stages(captions, views, queries, 20, 22, tmp_path)):
        order = sorted(pool, key=lambda index: -approximate[row, index])
        best = sorted(order[:20], key=lambda index: -exact[row, index])
        assert list(map(int, ranking.ids)) == best + order[20:22]
        assert ranking.scores[:20] == pytest.approx(exact[row, best].tolist(), abs=1e-5)


def test_bfloat16_gives_the_exact_top_ten(tmp_path):
    captions, views = make_embeddings(20)
    actual = [
        list(map(int, ranking.ids))
        for ranking in rank_in_two_stages(captions, views, [Query(text="x")] * 20, None, 10, tmp_path)
    ]
    assert actual == ct_distance(captions, views, 0.001).argsort()[:, :10].tolist()


def test_a_run_is_exact_unless_asked_and_says_which(tiny_settings):
    study = Study(limit=4, settings=tiny_settings)
    exact, short, wide = study.run(), study.run(shortlist=3), study.run(shortlist=1000)
    assert exact.record["settings"]["shortlist"] is None and wide.rankings == exact.rankings != short.rankings
    assert [run.record["counts"].get("queries shortlisted") for run in (exact, short, wide)] == [None, 4, None]


def test_a_sweep_reads_the_gallery_once_and_equals_separate_runs(tiny_settings, monkeypatch):
    study, reads, read = Study(limit=6, seeds=[0, 1], settings=tiny_settings), [], Cache.read
    grid = [(k, alpha) for k in (1, 3) for alpha in (0.0, 0.5, 1.0)]
    separate_values = {point: study.values(k=point[0], alpha=point[1]) for point in grid}
    monkeypatch.setattr(Cache, "read", lambda self, keys, n=1, *rest: reads.append(n) or read(self, keys, n, *rest))
    swept = study.sweep(k=[1, 3], alpha=[0, 0.5, 1])
    assert reads.count(tiny_settings["m"]) == 2  # for each seed
    for point, values in swept.groupby(["k", "alpha"]):
        assert values.drop(columns=["k", "alpha"]).reset_index(drop=True).equals(separate_values[point])
