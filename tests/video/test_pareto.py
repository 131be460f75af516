import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stt_lib.video.pareto import iterate_fronts, select_rovcs_pool

POINTS = arrays(float, st.tuples(st.integers(1, 25), st.integers(1, 3)), elements=st.integers(0, 4), fill=st.nothing())


def find_dominators(points, row, rows):
    return [other for other in rows if (points[other] >= points[row]).all() and (points[other] > points[row]).any()]


@given(POINTS)
def test_sorting_matches_brute_force(points):
    remaining, expected = list(range(len(points))), []
    while remaining:
        expected.append([row for row in remaining if not find_dominators(points, row, remaining)])
        remaining = [row for row in remaining if row not in expected[-1]]
    assert [front.tolist() for front in iterate_fronts(points)] == expected


@given(POINTS, st.integers(1, 30))
def test_a_pool_is_full_and_has_every_row_that_dominates_a_member(points, size):
    pool = select_rovcs_pool(points, size)
    assert len(set(pool)) == len(pool) == min(size, len(points))
    assert all(set(find_dominators(points, row, range(len(points)))) <= set(pool) for row in pool)


def test_a_pool_keeps_the_best_by_each_similarity_which_a_weighted_sum_would_not():
    points = np.array([[5, -4], [-4, 5], *([1 + i / 100, 1] for i in range(10))])
    assert {0, 1, 11} <= set(select_rovcs_pool(np.column_stack([points, points.mean(1)]), 4))
