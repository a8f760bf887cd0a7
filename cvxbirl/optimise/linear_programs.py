"""Large linear programs that share their constraints, by the package's own interior point.

The pattern of their normal equations is analysed once. Each program then starts from the centre
of the feasible set, where every central path begins, which saves about half of its steps.

As with any solver, a candidate proves nothing until the caller has checked it. This module loads
the compiler, so import it only where it is used.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.numerics.arrays import Array, Sparse, compressed
from cvxbirl.optimise.bordered import BorderedEquations
from cvxbirl.optimise.interior import PrimalDual, QuadraticProgram, iterates
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.normal_equations import NormalEquations

SLIVER = 1e-12  # of room in each row, since equations and thin sets have no interior
COST = 100.0  # the factor on a goal of unit size, for which the softnesses were chosen
MAX_STEPS = 200  # of one run, after which the caller turns to another solver; 15 to 50 are usual

# The rest are in units of the goal.
FIRST_PRODUCT = 10  # of each surplus and its multiplier; from less, a thin set takes more steps
FIRST_GAP = 30  # from the centre; anything from 3 to 300 does as well
THIN = 1e6  # a centre with a larger multiplier lies in so thin a set that rounding would swamp it
MISSED = 1e-9  # the most by which a candidate violates a row
UNBALANCED = 1e-5  # the most by which its multipliers, in all, miss the goal's slope
LEAST_GAP = 1e-15  # nearer than this, steps only move rounding about

# Steps must be stiff to find large multipliers, and near the end soft, or the normal equations
# lose the digits that balance them. A step that multiplies the imbalance by more than SPOILT, to
# above BALANCED, is taken again with the next softness.
SOFTNESSES = (1e-14, 1e-12, 1e-10)
SPOILT = 2
BALANCED = 1e-9


class LinearPrograms:
    """Maxima of linear goals subject to rows·x >= right, with data of unit size.

    Args:
        border: how many columns at the end are full, if they are very many. None may be fixed.
    """

    def __init__(self, rows: Sparse, right: Array, border: int = 0) -> None:
        low, high = _bounds(rows, right)
        self._free = low != high
        self._fixed = np.where(self._free, 0, low)
        right = right - rows @ self._fixed
        if not self._free.all():
            rows = rows[:, self._free]
        self._posed = np.diff(rows.indptr) > 0
        self._rows = rows if self._posed.all() else rows[self._posed]
        self._right = right[self._posed] - SLIVER
        self._no_curvature = sp.csr_array((rows.shape[1], rows.shape[1]))
        self._normal = (
            BorderedEquations(self._rows, border)
            if border
            else NormalEquations(self._rows, self._no_curvature)
        )

    def candidates(
        self, goal: Array, gap: float, from_centre: bool = False
    ) -> Iterator[tuple[Array, Array]]:
        """One x after another, with the multipliers of the rows that do more than fix a variable.

        Args:
            gap: the first candidate is about so far from the maximum, or as near as any came.
            from_centre: whether other goals will follow, so that finding the centre pays.
        """
        start = self._centre if from_centre else self._origin
        for point in self._late(-COST * goal[self._free], start, gap):
            x = self._fixed.copy()
            x[self._free] = point.x
            multipliers = np.zeros(len(self._posed))
            multipliers[self._posed] = point.multipliers / COST
            yield x, multipliers

    def _late(self, cost: Array, start: PrimalDual, gap: float) -> Iterator[PrimalDual]:
        """The feasible iterates within a gap of the optimum; or, if there are none, the nearest."""
        nearest = None
        for point in islice(self._path(cost, start), MAX_STEPS):
            if self._misses(point) > MISSED or self._imbalance(cost, point) > UNBALANCED:
                continue
            if _gap(point) <= gap:
                nearest = None
                yield point
            elif nearest is None or _gap(point) < _gap(nearest):
                nearest = point
        if nearest:
            yield nearest

    def _path(self, cost: Array, point: PrimalDual) -> Iterator[PrimalDual]:
        """The iterates from a point, each as stiff as the arithmetic allows."""
        program = QuadraticProgram(cost, self._no_curvature, self._rows, self._right)
        allowed = np.inf
        for softness in SOFTNESSES:
            for following in iterates(program, self._normal, softness, point):
                imbalance = self._imbalance(cost, following)
                if imbalance > allowed and softness < SOFTNESSES[-1]:
                    break
                allowed = max(SPOILT * imbalance, BALANCED)
                point = following
                yield point
                if _gap(point) < LEAST_GAP:
                    return

    def _imbalance(self, cost: Array, point: PrimalDual) -> float:
        """By how much a point's multipliers, in all, miss the goal's slope."""
        return float(np.abs(cost - point.multipliers @ self._rows).sum()) / COST

    @cached_property
    def _origin(self) -> PrimalDual:
        """A start at zero, in which a row that is far from binding has a small multiplier."""
        surplus = np.maximum(-self._right, 1)
        return PrimalDual(np.zeros(self._rows.shape[1]), surplus, FIRST_PRODUCT * COST / surplus)

    @cached_property
    def _centre(self) -> PrimalDual:
        """A start deep inside, or else `_origin`. With no cost, iterates centre themselves."""
        origin = self._origin
        for point in islice(self._path(0 * origin.x, origin), MAX_STEPS):
            multipliers = point.multipliers * FIRST_GAP / _gap(point)
            if multipliers.max() > THIN * COST:
                break
            if self._misses(point) <= MISSED:
                return point._replace(multipliers=multipliers)
        return origin

    def _misses(self, point: PrimalDual) -> float:
        """The most by which a point violates a row."""
        return float((self._right - self._rows @ point.x).max())


class CompiledPrograms:
    """`LinearPrograms` under a list of linear cvxpy constraints, which are compiled once."""

    def __init__(self, constraints: list[cp.Constraint]) -> None:
        self._problem = cp.Problem(cp.Maximize(0), constraints)
        compiled = self._problem.get_problem_data("CLARABEL", solver_opts={})
        data, self._chain, self._inverse = compiled
        self._size = len(data["c"])
        self._places = data["param_prob"].var_id_to_col
        # cvxpy's form is Ax <= b, with equality in the first rows. Those are posed both ways.
        self._equations = data["dims"].zero
        rows = compressed(sp.vstack([data["A"][: self._equations], -data["A"]]))
        self._programs = LinearPrograms(rows, np.append(data["b"][: self._equations], -data["b"]))

    def candidates(self, goal: cp.Expression, gap: float, from_centre: bool) -> Iterator[None]:
        """Leave each candidate in the variables and the constraints, as cvxpy's solvers do."""
        for x, multipliers in self._programs.candidates(self._slope(goal), gap, from_centre):
            opposite, z = np.split(multipliers, [self._equations])
            z[: self._equations] -= opposite
            raw = SimpleNamespace(status="Solved", x=x, z=z, obj_val=0, solve_time=0, iterations=0)
            self._problem.unpack_results(raw, self._chain, self._inverse)
            yield

    def _slope(self, goal: cp.Expression) -> Array:
        """A linear goal's gradient, in cvxpy's order of the variables."""
        slope = np.zeros(self._size)
        for variable in goal.variables():
            variable.value = np.zeros(variable.shape)
        for variable, gradient in goal.grad.items():
            entries: Any = gradient.toarray() if sp.issparse(gradient) else gradient
            slope[self._places[variable.id] + np.arange(variable.size)] = np.ravel(entries)
        return slope


def _gap(point: PrimalDual) -> float:
    """The complementarity, which at a feasible point is the duality gap in the goal's units."""
    return float(point.surplus @ point.multipliers) / COST


def _bounds(rows: Sparse, right: Array) -> tuple[Array, Array]:
    """The least and greatest of each variable, by the rows of rows·x >= right with one entry."""
    alone = np.diff(rows.indptr) == 1
    columns = rows[alone].indices
    entries = rows[alone].data
    limits = right[alone] / entries
    low = np.full(rows.shape[1], -np.inf)
    high = np.full(rows.shape[1], np.inf)
    np.maximum.at(low, columns[entries > 0], limits[entries > 0])
    np.minimum.at(high, columns[entries < 0], limits[entries < 0])
    return low, high
