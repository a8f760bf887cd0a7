"""A prior's support, in the form that a search over a set of weights needs.

A solver is accurate only near unit scale, while a prior's bounds and the features' sizes can
differ by any factor. So a search looks through *frames*: boxes about the origin, each much wider
than the last. A weight is measured by its effect, `spread·w`, which is free of its units.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats
from cvxbirl.numerics.arrays import Array, Sparse, compressed
from cvxbirl.optimise.density import LogDensity, nearest
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import SIMPLEX_FIRST, attempts, solved

FIRST_FRAME = 10  # times the smallest bound: most answers lie within it
FRAME_GROWTH = 100  # each step costs two of the solver's ten digits
LAST_FRAME = 1e10  # times the largest bound; a finite answer further out is lost in rounding
FAR_AWAY = 1e8  # times the largest bound: where curved constraints are tested along a ray


@dataclass(frozen=True, eq=False)
class SearchBox:
    """The weights centre + unit·step, for steps with no entry above 1 in size."""

    centre: Array
    unit: Array
    crops: Array  # the weights whose support reaches beyond the frame

    @property
    def span(self) -> Array:
        """How large each weight can be."""
        return np.abs(self.centre) + self.unit

    def weights(self, step: cp.Expression) -> cp.Expression:
        return self.centre + cp.multiply(self.unit, step)


@dataclass(frozen=True, eq=False)
class LinearRows:
    """The linear constraints matrix·w + offset >= 0, with equality where `equal`."""

    matrix: Sparse
    offset: Array
    equal: Array

    @classmethod
    def equations(cls, matrix: Array, right: Array) -> LinearRows:
        return cls(compressed(matrix), -right, np.ones(len(right), bool))

    def __add__(self, other: LinearRows) -> LinearRows:
        matrix = sp.vstack([self.matrix, other.matrix], format="csr")
        return LinearRows(
            matrix, np.append(self.offset, other.offset), np.append(self.equal, other.equal)
        )

    def __getitem__(self, mask: Array) -> LinearRows:
        return LinearRows(self.matrix[mask], self.offset[mask], self.equal[mask])

    def lengths(self, frame: SearchBox) -> Array:
        """The size of each row's terms within a frame."""
        lengths = abs(self.matrix) @ frame.span + np.abs(self.offset)
        return np.where(lengths > 0, lengths, 1)

    def violations(self, weights: Array) -> Array:
        values = self.matrix @ weights + self.offset
        return np.where(self.equal, np.abs(values), -values)


@dataclass(frozen=True, eq=False)
class Support:
    """The weights that meet `rows` and lie in `rest`: a box, and constraints that are curved."""

    whole: LogDensity  # the prior's support, as it was given
    rest: LogDensity
    rows: LinearRows
    spread: Array  # (K,): the effect of one unit of each weight
    scales: tuple[float, ...] = ()  # other effects at which an answer may lie

    @cached_property
    def frames(self) -> list[SearchBox]:
        """From the narrowest to one that holds the whole support, or is the last."""
        centre = np.clip(0, self.rest.low, self.rest.high)
        reach = np.maximum(self.rest.high - centre, centre - self.rest.low)
        if self.rest.custom:  # twice over, since a solver found the outline
            reach = np.minimum(reach, 2 * np.abs(self.outline - centre).max(axis=0))
        smallest, largest = self._landmarks.min(), self._landmarks.max()
        frames: list[SearchBox] = []
        radius = FIRST_FRAME * smallest
        while not frames or (frames[-1].crops.any() and radius <= LAST_FRAME * largest):
            unit = np.where(reach > 0, np.minimum(reach, radius / self.spread), 0)
            # A fixed weight needs some unit, which must not dwarf the others.
            frames.append(
                SearchBox(centre, np.where(unit, unit, smallest / self.spread), unit < reach)
            )
            radius *= FRAME_GROWTH
        return frames

    @cached_property
    def outline(self) -> Array:
        """The least and greatest of each weight, (2, K); infinite where none was found."""
        outline = np.array([self.rest.low, self.rest.high])
        if not self.whole.custom:
            return outline
        weights = cp.Variable(len(self.spread))
        constraints = self.constraints(weights)
        for side, index in zip(*np.nonzero(np.isinf(outline))):
            sign = 1 if side else -1
            outline[side, index] = sign * _greatest(sign * weights[index], constraints)
        return outline

    @property
    def is_fixed(self) -> Array:
        return self.rest.low == self.rest.high

    def require_some(self) -> None:
        """Refuse a prior whose constraints contradict each other."""
        nearest(self.whole, 0 * self.spread, np.ones(len(self.spread)))

    def constraints(self, weights: cp.Expression) -> list[cp.Constraint]:
        """The prior's support, in the user's own units."""
        low, high, size = self.whole.low, self.whole.high, len(self.spread)
        below, above = np.flatnonzero(np.isfinite(low)), np.flatnonzero(np.isfinite(high))
        # A density leaves far bounds out of a solver's step, but here they are part of the answer.
        unboxed = replace(self.whole, low=np.full(size, -np.inf), high=np.full(size, np.inf))
        constraints = unboxed.constraints(np.zeros(size), np.ones(size), weights)
        constraints += [weights[below] >= low[below]] if len(below) else []
        return constraints + ([weights[above] <= high[above]] if len(above) else [])

    def surely_contains(self, weights: Array) -> bool:
        """False also where that takes a solver to tell."""
        inside = self.rest.contains(weights, 0) and (self.rows.violations(weights) <= 0).all()
        return bool(inside and not self.rest.custom)

    def project(self, weights: Array) -> Array:
        """Remove the traces of infeasibility that a solver leaves."""
        return self.whole.project(self.rest.project(weights))

    def rise(self, slope: Array, weights: Array) -> float:
        """The most that slope·w can rise from these weights within `rest`."""
        rest = self.rest
        corner = np.where(slope > 0, rest.high, np.where(slope < 0, rest.low, weights))
        in_box = float(slope @ (corner - weights))
        if rest.custom and in_box > 0:  # no closed form, so a program of its own
            unit = np.abs(self.outline).max(axis=0)
            unit = np.where(np.isfinite(unit) & (unit > 0), unit, 1 / self.spread)
            size, step = np.abs(slope * unit).max(), cp.Variable(len(unit))
            most = _greatest(slope * unit / size @ step, rest.constraints(0 * unit, unit, step))
            return min(in_box, size * most - slope @ weights)
        return rest.linear_gain(slope, weights, rest.low, rest.high) if rest.unit_ball else in_box

    def around(self, target: Array, distance: float) -> Support:
        """The part in which no weight is further than this from a target."""
        low = np.maximum(self.rest.low, target - distance)
        high = np.minimum(self.rest.high, target + distance)
        return replace(self, rest=replace(self.rest, low=low, high=high))

    def rays(self, origin: Array) -> Support:
        """The directions, of effect at most 1, in which the support goes on for ever."""
        ends = self.outline if self.rest.custom else np.array([self.rest.low, self.rest.high])
        low, high = np.where(np.isinf(ends), np.sign(ends) / self.spread, 0)
        far = FAR_AWAY * self._landmarks.max()
        curved = tuple(lambda ray, f=f: f(origin + far * ray) for f in self.rest.custom)
        box = LogDensity.flat(len(low), low=low, high=high)
        rows = replace(self.rows, offset=0 * self.rows.offset)
        return Support(box, replace(box, custom=curved), rows, self.spread)

    @cached_property
    def _landmarks(self) -> Array:
        """The effects at which the prior's constraints begin to bind."""
        ends = self.outline if self.rest.custom else np.array([self.rest.low, self.rest.high])
        steepness = abs(self.rows.matrix) @ (1 / self.spread)
        distances = np.abs(self.rows.offset[steepness > 0]) / steepness[steepness > 0]
        bounds = np.abs(ends * self.spread).ravel()
        marks = np.concatenate([bounds, distances, self._curved_reach(), self.scales])
        marks = marks[np.isfinite(marks) & (marks > 0)]
        return marks if len(marks) else np.ones(1)

    def _curved_reach(self) -> list[float]:
        """The effects between which a curved constraint binds, to judge by its numbers."""
        if not self.rest.custom:
            return []
        size = len(self.spread)
        curved = LogDensity.flat(size, custom=self.rest.custom)
        constraints = curved.constraints(np.zeros(size), np.ones(size), cp.Variable(size))
        leaves = [leaf for each in constraints for leaf in each.constants() + each.parameters()]
        numbers = np.concatenate([[1], *(floats(leaf.value, "prior").ravel() for leaf in leaves)])
        numbers = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)])
        return [self.spread.min(), self.spread.max() * numbers.max() / numbers.min()]


def support_of(density: LogDensity, spread: Array, *more: LinearRows) -> Support:
    """Sort a prior's constraints, and any more, into bounds, linear rows and the rest."""
    whole, size = density.support, len(spread)
    rows = LinearRows.equations(np.ones((1, size)), np.ones(1))[np.array([whole.sums_to_one])]
    rows, curved = sum(more, rows), []
    for function in whole.custom:
        linear, others = _split(function, size)
        rows = sum(linear, rows)
        curved += others
    single = np.diff(rows.matrix.indptr) == 1
    low, high = _tightened(whole, rows[single])
    if (low > high).any():
        raise InputError("No weights meet all of the prior's constraints. Loosen one of them.")
    rest = replace(whole, low=low, high=high, sums_to_one=False, custom=tuple(curved))
    return Support(whole, rest, rows[~single], spread)


_Function = Callable[["cp.Expression"], object]


def _split(function: _Function, size: int) -> tuple[list[LinearRows], list[_Function]]:
    """A user's linear constraints as rows, and a function for the others if there are any."""

    def made(weights: cp.Expression) -> list[cp.Constraint]:
        density = LogDensity.flat(size, custom=(function,))
        return density.constraints(np.zeros(size), np.ones(size), weights)

    weights = cp.Variable(size, value=np.zeros(size))
    found = [_as_rows(constraint, weights) for constraint in made(weights)]
    curved = [at for at, rows in enumerate(found) if rows is None]
    linear = [rows for rows in found if rows is not None]
    return linear, [lambda w: [c for at, c in enumerate(made(w)) if at in curved]] if curved else []


def _as_rows(constraint: cp.Constraint, weights: cp.Variable) -> LinearRows | None:
    """None unless the constraint is linear in the weights alone, whose value must be zero."""
    variables = constraint.variables()
    equal = isinstance(constraint, cp.constraints.Equality)
    plain = equal or isinstance(constraint, cp.constraints.Inequality)
    if not (plain and constraint.expr.is_affine() and [v.id for v in variables] == [weights.id]):
        return None
    excess = constraint.expr  # the left side less the right
    gradient = excess.grad[weights]
    matrix = compressed(np.atleast_2d(gradient) if np.isscalar(gradient) else gradient).T
    offset = np.ravel(solved(excess), order="F")
    return LinearRows(compressed(-matrix), -offset, np.full(len(offset), equal))


def _tightened(density: LogDensity, rows: LinearRows) -> tuple[Array, Array]:
    """The bounds on each weight, with those of rows that name one weight each."""
    most = 1 if density.sums_to_one or density.unit_ball else np.inf
    low, high = np.maximum(density.low, -most), np.minimum(density.high, most)
    index, slope = rows.matrix.indices, rows.matrix.data
    below, above = rows.equal | (slope > 0), rows.equal | (slope < 0)
    np.maximum.at(low, index[below], -rows.offset[below] / slope[below])
    np.minimum.at(high, index[above], -rows.offset[above] / slope[above])
    return low, high


def _greatest(goal: cp.Expression, constraints: list[cp.Constraint]) -> float:
    """A maximum, or infinity, which claims nothing, if no solver finds one."""
    for _, outcome in attempts(goal, constraints, SIMPLEX_FIRST):
        if outcome != "failed":
            return float(solved(goal)) if outcome == "solved" else np.inf
    return np.inf
