"""Where a search over a set of weights looks: a prior's support, through ever wider boxes.

A solver is accurate only near unit scale, while a prior's bounds and the features' sizes can
differ by any factor. So a search looks within boxes about the origin, each much wider than the
last. A weight is measured by its effect, `spread·w`, which is free of its units.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from cvxbirl.model.checks import floats
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import SIMPLEX_FIRST, dual_bound, solve, solved
from cvxbirl.optimise.support import LinearRows, Support, no_weights

# These four are multiples of the effects at which the prior's constraints begin to bind.
FIRST_BOX = 10  # of the smallest: the first box's radius, within which most answers lie
BOX_GROWTH = 100  # from one box to the next, which costs two of the solver's ten digits
LAST_BOX = 1e10  # of the largest; a finite answer further out is lost in rounding
FAR_AWAY = 1e8  # of the largest: where curved constraints are tested along a ray

ATTAINED = 1e-3  # a dual bound counts only if an answer comes within this share of it, or of 1


@dataclass(frozen=True, eq=False)
class SearchBox:
    """The weights centre + unit·step, for steps with no entry above 1 in size."""

    centre: Array
    unit: Array
    crops: Array  # the mask of the weights whose support reaches beyond the box

    @property
    def span(self) -> Array:
        """How large each weight can be."""
        return np.abs(self.centre) + self.unit

    def weights(self, step: cp.Expression) -> cp.Expression:
        """The weights that a step leads to."""
        return self.centre + cp.multiply(self.unit, step)


@dataclass(frozen=True, eq=False)
class SearchSpace:
    """A support with the scales of its weights, as the weights that meet `rows` and lie in `rest`.

    The rows are kept apart because their multipliers enter a dual bound, which is then maximised
    over the rest.
    """

    support: Support  # as it was given
    rest: Support  # bounds, the unit ball and curved constraints
    rows: LinearRows
    spread: Array  # (K,): the effect of one unit of each weight
    scales: tuple[float, ...] = ()  # other effects at which an answer may lie

    @classmethod
    def of(cls, support: Support, spread: Array) -> SearchSpace:
        """The space of a support. A row that names one weight becomes a bound.

        Raises:
            InputError: if the bounds then contradict each other.
        """
        rows = support.separated.rows
        is_single = np.diff(rows.matrix.indptr) == 1
        low, high = _tightened(support, rows[is_single])
        if (low > high).any():
            raise no_weights()
        rest = replace(support.separated, low=low, high=high, rows=LinearRows.none(support.size))
        return cls(support, rest, rows[~is_single], spread)

    @cached_property
    def boxes(self) -> list[SearchBox]:
        """From the narrowest to one that holds the whole support, or is the last."""
        centre = np.clip(0, self.rest.low, self.rest.high)
        reach = np.maximum(self.rest.high - centre, centre - self.rest.low)
        if self.rest.custom:  # twice over, so that no answer lies on the box's edge
            reach = np.minimum(reach, 2 * np.abs(self.outline - centre).max(axis=0))
        smallest = self._binding_effects.min()
        largest = self._binding_effects.max()
        boxes: list[SearchBox] = []
        radius = FIRST_BOX * smallest
        while not boxes or (boxes[-1].crops.any() and radius <= LAST_BOX * largest):
            unit = np.where(reach > 0, np.minimum(reach, radius / self.spread), 0)
            crops = unit < reach
            # A fixed weight needs some unit, which must not dwarf the others.
            boxes.append(SearchBox(centre, np.where(unit, unit, smallest / self.spread), crops))
            radius *= BOX_GROWTH
        return boxes

    @cached_property
    def outline(self) -> Array:
        """The least and greatest of each weight, (2, K); infinite where none was found."""
        outline = np.array([self.rest.low, self.rest.high])
        if not self.support.custom:
            return outline
        weights = cp.Variable(len(self.spread))
        constraints = self.support.constraints(weights)
        for side, index in zip(*np.nonzero(np.isinf(outline))):
            sign = 1 if side else -1
            outline[side, index] = sign * _greatest(sign * weights[index], constraints)
        return outline

    @property
    def is_fixed(self) -> Array:
        """The (K,) mask of the weights that have only one value."""
        return self.rest.is_fixed

    def require_some(self) -> None:
        """Refuse a prior whose constraints contradict each other."""
        self.support.nearest(0 * self.spread, np.ones(len(self.spread)))

    def surely_contains(self, weights: Array) -> bool:
        """Whether the weights meet every constraint exactly; False if only a solver could tell."""
        inside = self.rest.contains(weights, 0) and (self.rows.violations(weights) <= 0).all()
        return bool(inside and not self.rest.custom)

    def project(self, weights: Array) -> Array:
        """The weights without the traces of infeasibility that a solver leaves."""
        return self.support.project(self.rest.project(weights))

    def corner(self, slope: Array, weights: Array) -> Array:
        """These weights, each moved to the bound towards which slope·w rises."""
        return np.where(slope > 0, self.rest.high, np.where(slope < 0, self.rest.low, weights))

    def rise(self, slope: Array, weights: Array) -> float:
        """The most that slope·w can rise from these weights within `rest`."""
        rest = self.rest
        in_bounds = float(slope @ (self.corner(slope, weights) - weights))
        if rest.custom and in_bounds > 0:  # no closed form, so a program of its own
            unit = np.abs(self.outline).max(axis=0)
            unit = np.where(np.isfinite(unit) & (unit > 0), unit, 1 / self.spread)
            size = np.abs(slope * unit).max()
            step = cp.Variable(len(unit))
            constraints = rest.step_constraints(0 * unit, unit, step)
            most = _greatest(slope * unit / size @ step, constraints)
            return min(in_bounds, size * most - slope @ weights)
        if rest.unit_ball:
            return LogDensity.uniform(rest).linear_gain(slope, weights, rest.low, rest.high)
        return in_bounds

    def around(self, target: Array, distance: float) -> SearchSpace:
        """The part in which no weight is further than this from a target."""
        low = np.maximum(self.rest.low, target - distance)
        high = np.minimum(self.rest.high, target + distance)
        return replace(self, rest=replace(self.rest, low=low, high=high))

    def rays(self, origin: Array) -> SearchSpace:
        """The directions, of effect at most 1, in which the support goes on for ever."""
        low, high = np.where(np.isinf(self._ends), np.sign(self._ends) / self.spread, 0)
        bounds = Support.of(len(low), low=low, high=high)
        rest = bounds
        if self.rest.custom:
            rest = replace(bounds, custom=(partial(self._far_along, origin),))
        rows = replace(self.rows, offset=0 * self.rows.offset)
        return SearchSpace(bounds, rest, rows, self.spread)

    def _far_along(self, origin: Array, ray: cp.Expression) -> list[cp.Constraint]:
        """The curved constraints, at a point far along a ray."""
        far = FAR_AWAY * self._binding_effects.max()
        return self.rest.custom_constraints(origin + far * ray)

    @property
    def _ends(self) -> Array:
        """The bounds of `rest`, (2, K), with those that its curved constraints imply."""
        return self.outline if self.rest.custom else np.array([self.rest.low, self.rest.high])

    @cached_property
    def _binding_effects(self) -> Array:
        """The effects at which the prior's constraints begin to bind."""
        steepness = abs(self.rows.matrix) @ (1 / self.spread)
        distances = np.abs(self.rows.offset[steepness > 0]) / steepness[steepness > 0]
        bounds = np.abs(self._ends * self.spread).ravel()
        effects = np.concatenate([bounds, distances, self._curved_reach(), self.scales])
        effects = effects[np.isfinite(effects) & (effects > 0)]
        return effects if len(effects) else np.ones(1)

    def _curved_reach(self) -> list[float]:
        """The effects between which a curved constraint binds, to judge by its numbers."""
        if not self.rest.custom:
            return []
        constraints = self.rest.custom_constraints(cp.Variable(len(self.spread)))
        leaves = [leaf for each in constraints for leaf in each.constants() + each.parameters()]
        numbers = np.concatenate([[1], *(floats(leaf.value, "prior").ravel() for leaf in leaves)])
        numbers = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
        return [self.spread.min(), self.spread.max() * numbers.max() / numbers.min()]


def _tightened(support: Support, rows: LinearRows) -> tuple[Array, Array]:
    """The bounds on each weight, with those of rows that name one weight each."""
    most = 1 if support.limits_sum else np.inf
    low = np.maximum(support.low, -most)
    high = np.minimum(support.high, most)
    index = rows.matrix.indices
    slope = rows.matrix.data
    is_lower = rows.equal | (slope > 0)
    is_upper = rows.equal | (slope < 0)
    np.maximum.at(low, index[is_lower], -rows.offset[is_lower] / slope[is_lower])
    np.minimum.at(high, index[is_upper], -rows.offset[is_upper] / slope[is_upper])
    return low, high


def _greatest(goal: cp.Expression, constraints: list[cp.Constraint]) -> float:
    """A dual bound on the goal that a solver's answer attains, or infinity, which claims nothing.

    No status is believed: after "unbounded", the next solver is asked.
    """
    bound = cache(partial(dual_bound, goal, constraints))

    def check() -> float | None:
        value = float(solved(goal))
        agrees = abs(bound() - value) <= ATTAINED * max(1, abs(value))
        return max(bound(), value) if agrees and np.isfinite(value) else None

    most = solve(goal, constraints, check, SIMPLEX_FIRST)
    return np.inf if most is None else most
