"""Multi-objective selection of MoRe's pool. `points` are [n, objectives], and higher is better."""

from collections.abc import Iterator

import numpy as np

_BEAM_WIDTH = 3


def iterate_fronts(points: np.ndarray) -> Iterator[np.ndarray]:
    """Non-dominated sorting: the rows that no other row dominates, then the same among the rest, and so on.

    >>> [front.tolist() for front in iterate_fronts(np.array([[2, 0], [0, 0], [1, 1]]))]
    [[0, 2], [1]]
    """
    remaining = np.lexsort(-points.T[::-1])  # in this order, a point can be dominated only by an earlier one
    while len(remaining):
        front, candidates = [], remaining
        while len(candidates):
            best, others = candidates[0], candidates[1:]
            front.append(best)
            candidates = others[(points[others] > points[best]).any(1) | (points[others] == points[best]).all(1)]
        yield np.sort(front)
        remaining = remaining[~np.isin(remaining, front)]


def compute_crowding_distances(points: np.ndarray) -> np.ndarray:
    """As in NSGA-II: the normalized gap between each point's neighbours, summed over the objectives.

    >>> compute_crowding_distances(np.array([[0.0], [1.0], [4.0], [8.0]])).tolist()
    [inf, 0.5, 0.875, inf]
    """
    distances = np.zeros(len(points))
    for values in points.T:
        order = np.argsort(values, kind="stable")
        distances[order[1:-1]] += (values[order[2:]] - values[order[:-2]]) / (np.ptp(values) or 1)
        distances[order[[0, -1]]] = np.inf
    return distances


def select_rovcs_pool(points: np.ndarray, size: int) -> list[int]:
    """A pool of `size` rows by greedy Pareto expansion, which is a beam search over sets of rows.

    Each set in the beam is extended by one row in every way, and a set's objectives are the sums of its rows'. The
    best sets by front, then crowding distance, then total, form the next beam. Each row that they add joins the pool.

    >>> select_rovcs_pool(np.array([[9.0, 0.0], [0.0, 8.0], [1.0, 1.0], [6.0, 6.0], [5.0, 5.0]]), size=3)
    [0, 1, 3]
    """
    beam: list[frozenset[int]] = [frozenset()]
    pool: dict[int, None] = {}
    while len(pool) < min(size, len(points)):
        added_rows: dict[frozenset[int], int] = {}  # by the extended set
        for members in beam:
            others = np.delete(np.arange(len(points)), list(members))
            # An extension that `_BEAM_WIDTH` others of the same set dominate cannot enter the beam.
            for row in others[_select_best_fronts(points[others])].tolist():
                added_rows.setdefault(members | {row}, row)
        extended_sets = list(added_rows)
        totals = np.array([points[sorted(members)].sum(0) for members in extended_sets])
        beam = [extended_sets[index] for index in _select_best_fronts(totals)[:_BEAM_WIDTH]]
        pool.update((added_rows[members], None) for members in beam)
    return list(pool)[:size]


def _select_best_fronts(points: np.ndarray) -> list[int]:
    """The rows of as many fronts as hold `_BEAM_WIDTH` rows, best first."""
    rows: list[int] = []
    for front in iterate_fronts(points):
        rows += front[np.lexsort((-points[front].sum(1), -compute_crowding_distances(points[front])))].tolist()
        if len(rows) >= _BEAM_WIDTH:
            break
    return rows
