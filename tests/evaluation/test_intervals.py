"""A seeded simulation of the 95% intervals. `pytest -s` prints the coverage of each case."""

import numpy as np
import pytest
from scipy import stats

from stt_lib.evaluation.intervals import estimate_mean

TRIALS = 1000
SIZES = {
    "single queries": lambda rng, groups: np.ones(groups, int),
    "equal groups": lambda rng, groups: np.full(groups, 14),
    "unequal groups": lambda rng, groups: np.ceil(rng.lognormal(1.3, 1.1, groups)).astype(int),
}


def draw_hits(rng, group, rate, correlation):
    """Each group has its own hit rate. `correlation` is that of two queries in one group."""
    scale = 1 / correlation - 1
    return 100.0 * (rng.random(len(group)) < rng.beta(rate * scale, (1 - rate) * scale, group.max() + 1)[group])


def draw_per_group(draw, group):
    return draw(size=group.max() + 1)[group]


PERCENT, GAIN = (0, 100), (-100, 100)
VALUES = {  # how to draw them, their true mean, and their limits
    "hits": (lambda rng, group: draw_hits(rng, group, 0.3, 0.1), 30, PERCENT),
    "rare hits": (lambda rng, group: draw_hits(rng, group, 0.05, 0.3), 5, PERCENT),
    "groups that hit or miss together": (lambda rng, group: draw_hits(rng, group, 0.8, 0.9), 80, PERCENT),
    "skewed precision": (lambda rng, group: 100 * rng.beta(0.5, 4.5, group.max() + 1)[group], 10, PERCENT),
    "log-normal seconds": (lambda rng, group: draw_per_group(rng.lognormal, group), np.exp(0.5), (0, np.inf)),
    "gains": (lambda rng, group: draw_hits(rng, group, 0.4, 0.2) - draw_hits(rng, group, 0.3, 0.2), 10, GAIN),
    "rare gains": (lambda rng, group: draw_hits(rng, group, 0.1, 0.3) - draw_hits(rng, group, 0.01, 0.3), 9, GAIN),
}


def simulate(groups, sizes, values, tasks=lambda rng, group: 0 * group, shift=0):
    """Return the coverage, and the mean width relative to an interval that knows the true variance."""
    rng, (draw, truth, limits), estimates, errors = np.random.default_rng(0), VALUES[values], [], []
    for _ in range(TRIALS):
        group = np.repeat(np.arange(groups), SIZES[sizes](rng, groups))
        task = tasks(rng, group)
        estimates.append(estimate_mean(draw(rng, group) * (1 - shift * task), group, task, limits))
        errors.append(estimates[-1].value - truth * (1 - shift * np.unique(task).mean()))
    value, low, high = np.array(estimates).T
    assert (limits[0] <= low).all() and (low < high).all() and (high <= limits[1]).all()
    coverage = np.mean((low <= value - errors) & (value - errors <= high))
    print(f"{groups} {sizes}, {values}: {coverage:.1%}")
    return coverage, np.mean(high - low) / (2 * 1.96 * np.std(errors))


@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize(("groups", "sizes"), [*((8, sizes) for sizes in SIZES), (20, "unequal groups")])
def test_coverage(groups, sizes, values):
    assert simulate(groups, sizes, values)[0] >= 0.93


@pytest.mark.parametrize(
    "tasks",
    [
        lambda rng, group: (rng.random(len(group)) < 0.2).astype(int),
        lambda rng, group: group % 4,
        lambda rng, group: (group < 2).astype(int),
        lambda rng, group: np.minimum(group, 2),
    ],
    ids=["across groups", "two groups each", "a small task", "tasks of one group"],
)
@pytest.mark.parametrize("values", ["hits", "skewed precision", "gains"])
def test_coverage_with_several_tasks(tasks, values):
    assert simulate(8, "unequal groups", values, tasks, shift=0.2)[0] >= 0.93


@pytest.mark.parametrize(("groups", "max_ratio"), [(8, 1.55), (82, 1.12)])
@pytest.mark.parametrize("values", ["hits", "gains"])
def test_it_is_not_much_wider_than_if_the_true_spread_were_known(groups, max_ratio, values):
    """Student's own interval is 1.16 times as wide as that on 8 normal values."""
    coverage, width = simulate(groups, "equal groups", values)
    assert coverage >= 0.93 and width < max_ratio


def test_on_many_groups_it_agrees_with_scipys_bootstrap():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(600, 1)) + rng.normal(size=(600, 5))
    expected = stats.bootstrap((values.mean(1),), np.mean, n_resamples=2000, rng=rng).confidence_interval
    actual = estimate_mean(values.ravel(), np.repeat(np.arange(600), 5), np.zeros(3000))
    assert actual == pytest.approx((values.mean(), expected.low, expected.high), abs=0.01)


@pytest.mark.parametrize("groups", [8, 100])
def test_no_miss_at_all_gives_about_the_exact_binomial_interval(groups):
    exact = 100 * stats.binomtest(groups, groups).proportion_ci().low
    _, low, high = estimate_mean([100] * 3 * groups, list(range(groups)) * 3, [""] * 3 * groups, PERCENT)
    assert high == 100 and 100 - exact <= 100 - low <= 1.25 * (100 - exact)


def test_copies_within_a_group_add_no_certainty():
    values = np.random.default_rng(1).random(30)
    without_copies = estimate_mean(values, np.arange(30), np.zeros(30))
    assert estimate_mean(np.repeat(values, 9), np.repeat(np.arange(30), 9), np.zeros(270)) == pytest.approx(
        without_copies, abs=0.005
    )


def test_tasks_weigh_equally_and_seven_groups_give_no_interval():
    value, low, high = estimate_mean([1] * 6 + [0, np.nan], range(8), ["a"] * 6 + ["b"] * 2)
    assert value == 0.5 and np.isnan([low, high]).all()
