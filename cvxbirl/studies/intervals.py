"""Confidence intervals for means of scores, and for their paired differences."""

import numpy as np
from scipy.special import stdtrit

from cvxbirl.numerics.arrays import Array

LEVEL = 0.95


def t_quantile(units: Array | float, comparisons: int = 1) -> Array:
    """Standard errors on either side of a mean, so that so many intervals all hold at LEVEL."""
    return stdtrit(np.maximum(units - 1, 1), 1 - (1 - LEVEL) / 2 / max(comparisons, 1))


def paired_interval(
    differences: Array, lengths: Array, copies: Array, comparisons: int
) -> tuple[float, float, float]:
    """The mean difference per decision, and its interval, from independent units.

    A unit, such as a trajectory, has a total difference d, n decisions and w copies. The mean is
    the ratio m = Σwd / Σwn, whose variance is about Σw(d - mn)² / (Σwn)². With fewer than two
    units there is no interval.
    """
    units = copies.sum()
    decisions = copies @ lengths
    mean = float(copies @ differences / decisions)
    if units < 2:
        return mean, np.nan, np.nan
    spread = np.sqrt(units / (units - 1) * copies @ (differences - mean * lengths) ** 2)
    half = float(t_quantile(units, comparisons) * spread / decisions)
    return mean, mean - half, mean + half
