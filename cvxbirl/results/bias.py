"""How far noise in estimated transitions biases a forecast, and intervals that reach past that.

A plan makes the most of a model's lucky errors, so its value is too high on average. That is an
effect of second order, which no slope shows, and it grows with the number of thinly observed pairs.
Half of the log has twice as much of it. So the jackknife

    bias = (f(first half) + f(second half)) / 2 - f(whole log)

estimates it, since the halves' errors of first order cancel. The estimate is rough, so an interval
is not moved by it, but extended to where it would be moved.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError, SolverError
from cvxbirl.model.noise import REPLICATES, Half, Variant
from cvxbirl.numerics.arrays import Array

PAIRS = 4  # of opposite variants, whose mean effect stands for that of all

Figure: TypeAlias = Callable[[Variant | None], ArrayLike]  # under a variant, or in the estimate


def bias_of_estimate(figure: Figure) -> Array:
    """That of a figure which is worked out in the estimated model."""
    return _mean_change(figure, Half)


def bias_of_draws(figure: Figure) -> Array:
    """That of its draws, whose variants add their own noise to the estimate's."""
    signs = np.random.default_rng(0).choice([-1.0, 1], (PAIRS, REPLICATES))
    return bias_of_estimate(figure) + _mean_change(figure, [*signs, *-signs])


def extended(low: Array, high: Array, bias: Array) -> tuple[Array, Array]:
    """The interval joined with itself less the bias. A count keeps its sign, and a share its range.

    What a figure is cannot be known, so an end stops at 0, and at 1 if both lie from 0 to 1.
    """
    floor = np.where(low >= 0, 0, -np.inf)
    ceiling = np.select([high <= 0, (low >= 0) & (high <= 1)], [0, 1], np.inf)
    return np.maximum(low - bias.clip(0), floor), np.minimum(high - bias.clip(None, 0), ceiling)


def _mean_change(figure: Figure, variants: Iterable[Variant]) -> Array:
    """Zero where the figure is not defined under all the variants, as when values diverge."""
    with suppress(InputError, SolverError, ArithmeticError), np.errstate(all="ignore"):
        centre = np.asarray(figure(None), float)
        change = np.mean([np.asarray(figure(variant), float) - centre for variant in variants], 0)
        return np.where(np.isfinite(change), change, 0)
    return np.zeros(())
