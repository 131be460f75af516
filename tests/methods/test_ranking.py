import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stt_lib import Data, configure
from stt_lib.errors import SttError
from stt_lib.index.index import Index
from stt_lib.inference.models import Models
from stt_lib.methods.ranking import rank_scores, standardised
from stt_lib.types import Item, Query

IDS = [f"{number:02d}" for number in range(80)]
GALLERY = [Item(name, None) for name in IDS]
ID_SETS = st.lists(st.sampled_from(IDS), min_size=1, max_size=6, unique=True).map(tuple)
QUERY = st.builds(
    Query,
    text=st.just("x"),
    targets=ID_SETS,
    exclude=ID_SETS,
    candidates=st.none() | ID_SETS | st.just(tuple(IDS[5:])),
    subset=ID_SETS,
)


def rank_table(scores, queries, top):
    return rank_scores(Data(queries, Index(GALLERY, Models(configure()))), scores, top)


@given(st.lists(QUERY, min_size=1, max_size=5), st.integers(1, 90), st.integers(0, 99))
def test_rankings_equal_a_plain_sort_with_ties_against_the_targets(queries, top, seed):
    scores = torch.randint(4, (len(queries), 80), generator=torch.Generator().manual_seed(seed)).float()
    for query, row, ranking in zip(queries, scores.tolist(), rank_table(scores, queries, top), strict=True):
        pool = [name for name in query.candidates or IDS if name not in query.exclude]
        pool.sort(key=lambda n: (-row[int(n)], n in query.targets, n == query.targets[0], n))
        assert list(ranking.ids) == pool[:top]
        assert list(ranking.scores) == [row[int(name)] for name in pool[:top]]
        assert list(ranking.subset) == [name for name in pool if name in query.subset]


def test_scores_that_are_not_numbers_are_refused():
    with pytest.raises(SttError, match="NaN"):
        rank_table(torch.full((1, 80), torch.nan), [Query(text="x")], 5)


def test_minus_infinity_does_not_disturb_the_other_standardised_scores():
    scores, allowed = torch.tensor([[1, 2, 6, -torch.inf, 50]]), torch.tensor([[True] * 4 + [False]])
    expected = torch.tensor([[-2, -1, 3, -torch.inf, 47]]) / (14 / 3) ** 0.5
    torch.testing.assert_close(standardised(scores, allowed), expected)
    torch.testing.assert_close(standardised(scores[:, :4]), expected[:, :4])
