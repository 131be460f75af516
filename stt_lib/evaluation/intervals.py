"""Means with 95% confidence intervals. Queries that share a reference are correlated, so the unit is the group."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import stdtrit

MIN_GROUPS = 8


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        """
        >>> f"{Estimate(2.04, -1, 5):+.1f}"
        '+2.0 [-1.0, +5.0]'
        """
        value, low, high = (format(number, spec or ".1f") for number in self)
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"


def compute_macro_mean(values: ArrayLike, tasks: ArrayLike) -> float:
    """Return the unweighted mean of the tasks' means, ignoring NaN values.

    >>> compute_macro_mean([1, 1, 1, 0], ["a", "a", "a", "b"])
    0.5
    """
    return float(pd.Series(np.asarray(values, dtype=float)).groupby(np.asarray(tasks), dropna=False).mean().mean())


def estimate_mean(
    values: ArrayLike, groups: ArrayLike, tasks: ArrayLike, limits: tuple[float, float] = (-math.inf, math.inf)
) -> Estimate:
    """Return the macro mean with an interval inside `limits`. Pass per-query differences for a paired interval.

    This is Student's interval on a jackknife over groups. That undercovers when a small sample misses its rare values,
    so each end also allows for one unobserved value, as Clopper and Pearson's interval does. The constants of that
    allowance were chosen by simulation, and tests/evaluation/test_intervals.py checks the coverage.
    """
    samples = np.asarray(values, dtype=float)
    is_valid = ~np.isnan(samples)
    if not is_valid.any():
        return Estimate(math.nan, math.nan, math.nan)
    samples = samples[is_valid]
    group, task = (pd.factorize(np.asarray(labels)[is_valid], use_na_sentinel=False)[0] for labels in (groups, tasks))
    weights = 1 / np.bincount(task)[task] / (task.max() + 1)
    mean = float(np.mean(np.bincount(task, samples) / np.bincount(task)))
    max_deviation = np.abs(samples - mean).max()
    if max_deviation < 1e-9:  # constant samples give no scale
        max_deviation = abs(mean) if abs(mean) > 1e-9 else limits[1]
    if group.max() + 1 < MIN_GROUPS or math.isinf(max_deviation):
        return Estimate(mean, math.nan, math.nan)

    variance, degrees_of_freedom = _compute_jackknife_variance(samples, group, task)
    # The effective sample size is `min_size` if groups are fully correlated, and `max_size` if queries are independent.
    # The prior, one value at `max_deviation`, keeps weak evidence of independence (a single hit) from raising it.
    min_size, max_size = 1 / np.sum(np.bincount(group, weights) ** 2), 1 / np.sum(weights**2)
    prior = max_deviation**2 / max_size
    size = np.clip((weights @ (samples - mean) ** 2 + prior) / (variance + prior / min_size), min_size, max_size)
    student_margin = stdtrit(math.sqrt(max(min_size - 1, 1) * degrees_of_freedom), 0.975) * math.sqrt(variance)

    def compute_margin(distance: float, opposite_distance: float) -> float:
        """The margin towards the limit at `distance`. Samples near the opposite limit have a long tail towards it."""
        skew = max_deviation / max(opposite_distance, max_deviation / 2)
        shift = min(distance, max_deviation * (0.5 + skew**2)) / (size + 1)  # of the mean, by one unobserved value
        return float(1.5 * shift + math.hypot(student_margin, 2.5 * shift))

    below, above = max(mean - limits[0], 0), max(limits[1] - mean, 0)
    low, high = mean - compute_margin(below, above), mean + compute_margin(above, below)
    return Estimate(mean, max(low, limits[0]), min(high, limits[1]))


def _compute_jackknife_variance(samples: np.ndarray, group: np.ndarray, task: np.ndarray) -> tuple[float, float]:
    """Return the leave-one-group-out variance of the macro mean, and its degrees of freedom."""
    group_count, task_count = group.max() + 1, task.max() + 1
    sums, counts = np.zeros((2, group_count, task_count))
    np.add.at(sums, (group, task), samples)
    np.add.at(counts, (group, task), 1)
    fractions, means = counts / counts.sum(0), sums.sum(0) / counts.sum(0)
    has_one_group = fractions.max(0) == 1  # such a task's residual is taken from the mean of all tasks
    residuals = (sums - counts * np.where(has_one_group, means.mean(), means)) / counts.sum(0)
    leverage = np.where(has_one_group, 1 / task_count, fractions)
    influences = (residuals / (1 - leverage)).sum(1) / task_count
    degrees_of_freedom = group_count - ((fractions * leverage).sum(1) / fractions.sum(1)).sum()
    return influences @ influences * degrees_of_freedom / group_count, degrees_of_freedom
