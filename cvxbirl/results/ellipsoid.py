"""The range of each entry of a function over the ellipsoid w + Lu, |u| <= 1, from few calls of it.

A linear entry with the slope g in u has its ends at u = ±g/|g|. So the search takes three steps.

1. It *visits* the edge at both ends of each entry's direction. Entries of like direction share a
   visit.
2. It visits the ends of the longest axes, since a function may rise where it has no slope: welfare
   does around weights that were shrunk to zero, and a best action jumps.
3. Along a ridge of correlated weights the slope turns, and the first direction falls short. So at
   the ends that bend most it *turns*: it finds the slope again, and visits where that points.

Each value that is seen lies in the range, and so counts for every entry. Each step has a limit on
its calls, so the cost grows smoothly with the numbers of weights and of entries.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError, SolverError
from cvxbirl.numerics.arrays import Array

Function = Callable[[Array], ArrayLike]

STEP = 1e-3  # of a finite difference, in standard errors
NOISE = 1e-10  # of a function's values, as a share of the largest
# After OWN_VISITS, an entry gets no visit of its own if its direction has the cosine WELL_ALIGNED
# with an earlier one. After MAX_VISITS, one that is not even ALIGNED with any is taken as linear.
OWN_VISITS = 10
MAX_VISITS = 50
WELL_ALIGNED = 0.995
ALIGNED = 0.95
MAX_AXES = 10  # the longest are visited, and a turn stays among them
CALLS = 72  # after so many in all no turn starts, since many visits find as much as turns do
# An entry that stays within this share of its half-width from its tangent plane at every point seen
# is not turned. A turn would add about the square of that share, times the number of weights.
STRAIGHT = 0.01
SIDES = np.array([-1, 1])  # the low end, and the high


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


def range_over(changes: Changes, root: Array) -> Array:
    """(2, m): the least and greatest change of each entry, for the (K, n) root L."""
    search = _Search(changes, root)
    ends = search.visit_directions()
    search.visit_axes()
    search.turn_ends()
    return np.array([np.minimum(ends[0], search.seen[0]), np.maximum(ends[1], search.seen[1])])


class _Search:
    """What the calls so far have shown of the m entries.

    Attributes:
        slopes: (m, n), at the centre.
        reach: (m,), their lengths, which are the half-widths of linear entries.
        directions: (m, n), the slopes at unit length.
        seen: (2, m), the least and greatest change.
        bends: (m,), the furthest from the tangent plane.
        calls: how many they are.
    """

    def __init__(self, changes: Changes, root: Array) -> None:
        self.changes = changes
        self.root = root
        self.slopes = changes.slopes(root)
        self.reach = np.linalg.norm(self.slopes, axis=1)
        self.directions = self.slopes / np.where(self.reach > 0, self.reach, 1)[:, None]
        self.seen = np.zeros((2, len(self.reach)))
        self.bends = np.zeros(len(self.reach))
        self.calls = root.shape[1]

    def at(self, point: Array) -> Array:
        """The changes at this u, which are noted. NaN where the function is not defined."""
        change = self.changes.at(self.root @ point)
        self.calls += 1
        self.seen = np.array([np.fmin(self.seen[0], change), np.fmax(self.seen[1], change)])
        self.bends = np.fmax(self.bends, np.abs(change - self.slopes @ point))
        return change

    def visit_directions(self) -> Array:
        """(2, m): each entry's ends, as the visit nearest to its direction tells them."""
        ends = np.outer(SIDES, self.reach)
        cosines = 1.0 * (self.reach == 0)  # with the nearest visit so far
        for count in range(MAX_VISITS):
            waiting = cosines < (1 - NOISE if count < OWN_VISITS else WELL_ALIGNED)
            if not waiting.any():
                break
            entry = int(np.argmax(self.reach * waiting * (1 - cosines)))
            along = np.abs(self.directions @ self.directions[entry])
            served = (along > cosines) & (along >= ALIGNED)
            cosines = np.maximum(cosines, along)
            both = np.sort([self._visit(entry, side)[served] for side in SIDES], axis=0)
            # The rest of the way is taken at the slope that a parabola has at its end.
            linear = self.reach[served] * cosines[served]
            last_slope = (2 * SIDES[:, None] * both - linear).clip(0)
            ends[:, served] = both + SIDES[:, None] * last_slope * (1 / cosines[served] - 1)
        return ends

    def _visit(self, entry: int, side: int) -> Array:
        """The changes at one end of an entry's direction. Linear where they are not defined."""
        point = side * self.directions[entry]
        change = self.at(point)
        rise = side * change[entry] / self.reach[entry]
        if rise < 1 / 2:
            # The parabola with this slope and this end turns back inside the ellipsoid.
            self.at(point / (2 * (1 - rise)))
        return np.where(np.isnan(change), self.slopes @ point, change)

    def visit_axes(self) -> None:
        """Both ends of the longest axes, or of all if nothing has a slope."""
        axes = np.eye(self.root.shape[1])
        for axis in axes[-MAX_AXES:] if self.reach.any() else axes:
            for side in SIDES:
                self.at(side * axis)

    def turn_ends(self) -> None:
        """The ends that bend most, and that lie furthest from those already turned."""
        size = self.root.shape[1]
        bends = self.bends / np.where(self.reach > 0, self.reach, np.inf)
        needs = np.tile(np.minimum(bends, 1), (2, 1))
        while self.calls < CALLS:
            end, entry = np.unravel_index(needs.argmax(), needs.shape)
            if size == 1 or needs[end, entry] < STRAIGHT:
                break
            self._turn(int(entry), SIDES[end])
            cosines = np.outer(SIDES, self.directions @ self.directions[entry]) * SIDES[end]
            needs *= np.sqrt(1 - cosines.clip(0, 1) ** 2)

    def _turn(self, entry: int, side: int) -> None:
        """Visit the edge in the direction that this entry's slope has at one of its ends."""
        point = side * self.directions[entry]
        basis = np.eye(len(point))[:, -MAX_AXES:]
        rest = point - basis @ point[-MAX_AXES:]
        if rest.any():
            basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
        self.calls += basis.shape[1]
        changes = self.changes
        centre = changes.centre + self.at(point)
        there = replace(changes, weights=changes.weights + self.root @ point, centre=centre)
        with suppress(InputError):
            slope = side * there.slopes(self.root @ basis)[entry]
            if slope.any():
                turned = basis @ slope / np.linalg.norm(slope)
                self.at(turned)
                if 0 < turned @ point < ALIGNED:  # a sharp turn overshoots
                    self.at((turned + point) / np.linalg.norm(turned + point))
