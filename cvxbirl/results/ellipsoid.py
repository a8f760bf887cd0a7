"""The range of a function over an ellipsoid, from few calls of it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError, SolverError
from cvxbirl.numerics.arrays import Array

Function = Callable[[Array], ArrayLike]

STEP = 1e-3  # of a finite difference, in standard errors
MAX_DIRECTIONS = 50  # in which the ellipsoid's edge is visited, for all entries together
MAX_TURNED = 10  # weights, up to which each of a few entries' directions is corrected once
ALIGNED = 0.95  # an entry may borrow another's visit if their directions have this cosine
WELL_ALIGNED = 0.995  # and among many entries, it then gets no visit of its own
NOISE = 1e-10  # of a function's values, as a share of the largest


@dataclass(frozen=True, eq=False)
class Changes:
    """A function's flattened value at the fitted weights, and its changes from there."""

    function: Function
    weights: Array
    centre: Array
    wanted: Array | bool = True  # a mask; the other entries count as constant

    def at(self, move: Array) -> Array:
        """NaN where the function is not defined, as when values diverge."""
        with suppress(InputError, SolverError, ArithmeticError), np.errstate(all="ignore"):
            change = np.ravel(np.asarray(self.function(self.weights + move), float)) - self.centre
            return np.where(self.wanted, np.where(np.isfinite(change), change, np.nan), 0)
        return np.full(len(self.centre), np.nan)

    def is_constant(self, spread: Array) -> bool:
        """Whether even a long move of all the weights, held ones too, changes nothing."""
        move = np.random.default_rng(0).standard_normal(len(spread))
        move *= np.abs(self.weights) + 1 / spread
        return not (self.at(move).any() or self.at(-move).any())

    def slopes(self, root: Array, step: float = STEP) -> Array:
        """(m, n), along the (K, n) columns."""
        slopes = np.empty((len(self.centre), root.shape[1]))
        for k, column in enumerate(root.T):
            slopes[:, k] = self.at(step * column) / step
            if np.isnan(slopes[:, k]).any():
                slopes[:, k] = self.at(-step * column) / -step
        if np.isnan(slopes).any():
            raise InputError(
                "interval: the function fails, or is not finite, right beside the fitted weights. "
                "It must be smooth there."
            )
        return slopes


def range_over(changes: Changes, root: Array) -> tuple[Array, Array]:
    """The least and greatest change of each entry over the ellipsoid root·u, |u| <= 1."""
    slopes = changes.slopes(root)
    reach = np.linalg.norm(slopes, axis=1)
    directions = slopes / np.where(reach > 0, reach, 1)[:, None]
    # The best cosine so far, and the changes there. An entry that gets no visit stays linear.
    cosines = 1.0 * (reach == 0)
    ends = np.array([-reach, reach])
    few_entries = len(reach) <= MAX_DIRECTIONS
    for _ in range(MAX_DIRECTIONS):
        waiting = cosines < (1 - NOISE if few_entries else WELL_ALIGNED)
        if not waiting.any():
            break
        entry = int(np.argmax(reach * waiting * (1 - cosines)))
        along = directions @ directions[entry]
        better = np.abs(along) > cosines
        cosines[better] = np.abs(along[better])
        served = better & (cosines >= ALIGNED)
        seen = []
        for sign in (-1, 1):
            move = sign * root @ directions[entry]
            change = changes.at(move)
            seen.append(np.where(np.isnan(change), sign * reach * along, change))
            rise = sign * change[entry] / reach[entry]
            if rise < 1 / 2:
                # The parabola with this slope and this end turns back inside the ellipsoid.
                seen.append(changes.at(move / (2 * (1 - rise))))
            if few_entries and root.shape[1] <= MAX_TURNED and not np.isnan(change).any():
                seen.append(_turned(changes, root, move, change, entry))
        extremes = np.array([np.nanmin(seen, axis=0), np.nanmax(seen, axis=0)])
        ends[:, served] = extremes[:, served] / cosines[served]
    # A function may also rise where it has no slope: welfare does around weights that were shrunk
    # to zero, and a best action jumps. So the ends of the longest axes are visited too.
    axes = root.T[-MAX_TURNED:] if reach.any() else root.T
    ends = np.nan_to_num(np.vstack([ends, *(changes.at(s * a) for a in axes for s in (-1, 1))]))
    return ends.min(axis=0).clip(max=0), ends.max(axis=0).clip(min=0)


def _turned(changes: Changes, root: Array, move: Array, change: Array, entry: int) -> Array:
    """The changes at the edge in the direction that this entry's slope has after the move.

    Along a ridge of correlated weights the slope turns, and the first direction falls short.
    """
    there = replace(changes, weights=changes.weights + move, centre=changes.centre + change)
    with suppress(InputError):
        slope = there.slopes(root)[entry] * np.sign(change[entry])
        if slope.any():
            return changes.at(root @ slope / np.linalg.norm(slope))
    return change
