"""The weights that a prior allows, in the one form that optimisers, samplers and sets all read.

A support is the convex set of the w with

    low <= w <= high,    A·w + b >= 0,    Σw = 1,    Σ|w| <= 1,    a user's cvxpy constraints,

any of which may be absent. The bounds and the two sums have closed forms, and need no cvxpy.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, SolverError
from cvxbirl.numerics.arrays import Array, Sparse, compressed
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import FAR, is_infeasible, solve, solved

SUM_ROUNDING = 1e-9  # how far Σ|w| may miss 1 and still count as 1; `project` leaves far less

# From an expression for the weights to a cvxpy constraint, or a list of them.
ConstraintFunction = Callable[["cp.Expression"], object]


@dataclass(frozen=True, eq=False)
class LinearRows:
    """The linear constraints matrix·w + offset >= 0, with equality where `equal`."""

    matrix: Sparse
    offset: Array
    equal: Array

    @classmethod
    def none(cls, size: int) -> LinearRows:
        """No constraint on so many weights."""
        return cls(sp.csr_array((0, size)), np.zeros(0), np.zeros(0, bool))

    @classmethod
    def equations(cls, matrix: Array, right: Array) -> LinearRows:
        """matrix·w = right."""
        return cls(compressed(matrix), -right, np.ones(len(right), bool))

    def __len__(self) -> int:
        return len(self.offset)

    def __add__(self, other: LinearRows) -> LinearRows:
        if not other:
            return self
        return LinearRows(
            sp.vstack([self.matrix, other.matrix], format="csr"),
            np.append(self.offset, other.offset),
            np.append(self.equal, other.equal),
        )

    def __getitem__(self, mask: Array) -> LinearRows:
        return LinearRows(self.matrix[mask], self.offset[mask], self.equal[mask])

    def in_basis(self, basis: Array | Sparse) -> LinearRows:
        """The same constraints on z, where w = basis·z."""
        return replace(self, matrix=compressed(self.matrix @ basis))

    def lengths(self, sizes: Array) -> Array:
        """The size of each row's terms, for weights of these sizes; 1 if it has none."""
        lengths = abs(self.matrix) @ sizes + np.abs(self.offset)
        return np.where(lengths > 0, lengths, 1)

    def violations(self, weights: Array) -> Array:
        """By how much each row fails; at most 0 where it holds."""
        values = self.matrix @ weights + self.offset
        return np.where(self.equal, np.abs(values), -values)

    def constraints(self, weights: cp.Expression) -> list[cp.Constraint]:
        """The rows in cvxpy."""
        constraints: list[cp.Constraint] = []
        if self.equal.any():
            equations = self[self.equal]
            constraints.append(equations.matrix @ weights + equations.offset == 0)
        if not self.equal.all():
            inequalities = self[~self.equal]
            constraints.append(inequalities.matrix @ weights + inequalities.offset >= 0)
        return constraints


@dataclass(frozen=True, eq=False)
class Support:
    """A convex set of weights. `one & other` is the intersection of two.

    Attributes:
        low: (K,) lower bounds, which may be infinite.
        high: (K,) upper bounds. A weight is fixed where the two are equal.
        rows: linear constraints. A user's stay in `custom` until `separated` is asked for.
        sums_to_one: Σw = 1. It comes with low >= 0, so it also means Σ|w| = 1.
        unit_ball: Σ|w| <= 1.
        custom: any other convex constraints.
    """

    low: Array
    high: Array
    rows: LinearRows
    sums_to_one: bool = False
    unit_ball: bool = False
    custom: tuple[ConstraintFunction, ...] = ()

    @classmethod
    def of(cls, size: int, **constraints: Any) -> Support:
        """All vectors of this size, but for the constraints that are given by attribute."""
        everything = cls(np.full(size, -np.inf), np.full(size, np.inf), LinearRows.none(size))
        return replace(everything, **constraints)

    def __and__(self, other: Support) -> Support:
        return Support(
            np.maximum(self.low, other.low),
            np.minimum(self.high, other.high),
            self.rows + other.rows,
            self.sums_to_one or other.sums_to_one,
            self.unit_ball or other.unit_ball,
            self.custom + other.custom,
        )

    @property
    def size(self) -> int:
        """The number of weights, K."""
        return len(self.low)

    @property
    def is_fixed(self) -> Array:
        """The (K,) mask of the weights whose bounds meet."""
        return self.low == self.high

    @property
    def limits_sum(self) -> bool:
        """Whether Σ|w| is at most 1."""
        return self.sums_to_one or self.unit_ball

    @property
    def needs_solver(self) -> bool:
        """Whether it has rows or custom constraints, which the closed forms leave out."""
        return bool(self.rows or self.custom)

    @property
    def is_box(self) -> bool:
        """Whether its only constraints are bounds."""
        return not (self.limits_sum or self.needs_solver)

    @property
    def curved_entries(self) -> float:
        """The total size of its second-order cones, such as a ball; infinite with other cones."""
        if not self.custom:
            return 0
        weights = cp.Variable(self.size)
        problem = cp.Problem(cp.Minimize(cp.sum(weights)), self.custom_constraints(weights))
        data = problem.get_problem_data("CLARABEL", solver_opts={})[0]
        cones = data["dims"]
        entries = sum(cones.soc)
        return entries if cones.zero + cones.nonneg + entries == len(data["b"]) else np.inf

    @property
    def is_everything(self) -> bool:
        """Whether it has no constraint at all."""
        return self.is_box and bool(np.isinf([self.low, self.high]).all())

    @property
    def is_bounded(self) -> bool:
        """Whether the bounds and the sums alone hold every weight."""
        return self.limits_sum or bool(np.isfinite([self.low, self.high]).all())

    def extent(self, default: Array) -> Array:
        """How large each weight can be, or the default where nothing bounds it."""
        extent = np.maximum(np.abs(self.low), np.abs(self.high))
        if self.limits_sum:
            extent = np.minimum(extent, 1)
        return np.where(np.isfinite(extent) & (extent > 0), extent, default)

    def contains(self, weights: Array, tolerance: float = 1e-7) -> bool:
        """Whether each constraint holds, to within this share of its terms.

        Constraints with variables of their own are taken to hold.
        """
        error = tolerance * np.abs(weights)
        if (weights + error < self.low).any() or (weights - error > self.high).any():
            return False
        excess = np.abs(weights).sum() - 1
        if self.sums_to_one and abs(excess) > SUM_ROUNDING:
            return False
        if self.unit_ball and excess > SUM_ROUNDING:
            return False
        if self.rows:
            allowed = tolerance * (1 + self.rows.lengths(np.abs(weights)))
            if not (self.rows.violations(weights) <= allowed).all():
                return False
        if not self.custom:
            return True
        constraints = with_domains(self.custom_constraints(cp.Constant(weights)))
        return all(each.variables() or _holds(each, tolerance) for each in constraints)

    def project(self, weights: Array) -> Array:
        """The weights without the traces by which a solver misses the bounds and the sums."""
        weights = np.clip(weights, self.low, self.high)
        total = np.abs(weights).sum()
        if total > 0 and (self.sums_to_one or (self.unit_ball and total > 1)):
            return weights / total
        return weights

    def nearest(self, weights: Array, unit: Array) -> Array:
        """A point of the support close to these weights, in steps of `unit`.

        Raises:
            InputError: if the support is proved to be empty.
        """
        extent = self.extent(np.abs(weights))
        weights = np.clip(weights, -extent, extent)
        clipped = np.clip(weights, self.low, self.high)
        if not self.custom and self.contains(clipped):
            return clipped
        step = cp.Variable(self.size)

        def check(scale: Array) -> Array | None:
            found = self.project(weights + scale * solved(step))
            return found if self.contains(found) else None

        is_empty = True
        # A user's constraints may be well scaled in the features' units, or in the weights' own.
        for scale in (self.extent(unit), np.ones(self.size)):
            constraints = self.step_constraints(weights, scale, step)
            found = solve(-cp.sum_squares(step), constraints, partial(check, scale))
            if found is not None:
                return found
            is_empty = is_empty and is_infeasible(constraints)
        if is_empty:
            raise no_weights()
        raise SolverError(
            "No solver found weights that meet all of the prior's constraints, or proved that "
            "there are none. Loosen them, or rescale the features so that the weights are near 1."
        )

    def constraints(self, weights: cp.Expression) -> list[cp.Constraint]:
        """The support in cvxpy, in the weights' own units and with every finite bound."""
        return self._beyond_bounds(weights) + _between(self.low, weights, self.high, np.inf)

    def step_constraints(
        self, centre: Array, unit: Array, step: cp.Expression
    ) -> list[cp.Constraint]:
        """The support in cvxpy, for the weights centre + unit·step.

        It is scaled for a step near 1, and leaves out bounds too far off for a solver to see.
        """
        bounds = _between((self.low - centre) / unit, step, (self.high - centre) / unit, FAR)
        return bounds + self._beyond_bounds(centre + cp.multiply(unit, step))

    def custom_constraints(self, weights: cp.Expression) -> list[cp.Constraint]:
        """What the `custom` functions make of these weights.

        Raises:
            InputError: unless all are convex cvxpy constraints.
        """
        constraints: list[Any] = []
        for function in self.custom:
            made = function(weights)
            constraints += list(made) if isinstance(made, list | tuple) else [made]
        for constraint in constraints:
            _require_convex(constraint)
        return constraints

    def in_basis(self, basis: Array | Sparse) -> Support:
        """The z for which w = basis·z is in the support. The basis is (K, N), for any N.

        If it only picks entries of z, bounds stay bounds. All else becomes one custom constraint.
        """
        changed = Support.of(basis.shape[1])
        picked = picked_entries(basis)
        if picked is not None:
            changed.low[picked] = self.low
            changed.high[picked] = self.high
        if self.is_everything or (self.is_box and picked is not None):
            return changed
        return replace(changed, custom=(partial(_constraints_in_basis, self, basis),))

    @cached_property
    def separated(self) -> Support:
        """The same set, with Σw = 1 and all that is linear in `custom` moved to `rows`.

        That includes the linear domains of its functions, such as w >= 0 for √w. What stays in
        `custom` is curved, or has variables of its own.
        """
        rows = self.rows
        if self.sums_to_one:
            rows = LinearRows.equations(np.ones((1, self.size)), np.ones(1)) + rows
        curved: tuple[ConstraintFunction, ...] = ()
        if self.custom:
            weights = cp.Variable(self.size, value=np.zeros(self.size))
            constraints = self.custom_constraints(weights)
            for constraint in with_domains(constraints):
                if is_linear(constraint, weights):
                    rows += _as_rows(constraint, weights)
            kept = [at for at, each in enumerate(constraints) if not is_linear(each, weights)]
            if kept:
                curved = (partial(_some_constraints, self, kept),)
        return replace(self, rows=rows, sums_to_one=False, custom=curved)

    def bounds_as_rows(self) -> LinearRows:
        """An equation for each fixed weight, then the other lower bounds, then the upper ones."""
        axes = sp.eye_array(self.size, format="csr")
        fixed = self.is_fixed
        lower = LinearRows(axes, -self.low, fixed)
        upper = LinearRows(-axes, self.high, fixed)
        has_low = np.isfinite(self.low) & ~fixed
        has_high = np.isfinite(self.high) & ~fixed
        return lower[fixed] + lower[has_low] + upper[has_high]

    def _beyond_bounds(self, weights: cp.Expression) -> list[cp.Constraint]:
        """Every constraint but the bounds."""
        constraints = self.rows.constraints(weights)
        if self.sums_to_one:
            constraints.append(cp.sum(weights) == 1)
        if self.unit_ball:
            constraints.append(cp.norm1(weights) <= 1)
        return constraints + self.custom_constraints(weights)


def no_weights() -> InputError:
    """The error for a support that is proved to be empty."""
    return InputError("No weights meet all of the prior's constraints. Loosen one of them.")


def picked_entries(basis: Array | Sparse) -> Array | None:
    """The distinct indices with basis·z = z[indices], or None if the basis does more than pick."""
    matrix = compressed(basis)
    picks = (np.diff(matrix.indptr) == 1).all() and (matrix.data == 1).all()
    return matrix.indices if picks and len(np.unique(matrix.indices)) == matrix.nnz else None


def with_domains(constraints: list[cp.Constraint]) -> list[cp.Constraint]:
    """The constraints, after those that their functions imply, such as x >= 0 for x³ or 1/x.

    A solver enforces these by itself, but an expression has a value outside them too.
    """
    implied = [part for each in constraints for side in each.args for part in side.domain]
    return implied + constraints


def is_linear(constraint: cp.Constraint, weights: cp.Variable) -> bool:
    """Whether it is a linear equation or inequality in the weights, and in no other variable."""
    kinds = cp.constraints.Equality, cp.Zero, cp.constraints.Inequality
    in_weights = [variable.id for variable in constraint.variables()] == [weights.id]
    return isinstance(constraint, kinds) and in_weights and constraint.expr.is_affine()


def _as_rows(constraint: cp.Constraint, weights: cp.Variable) -> LinearRows:
    """The rows of a linear constraint on weights whose value is set to zero."""
    excess = constraint.expr  # the left side less the right
    gradient = excess.grad[weights]
    matrix = compressed(np.atleast_2d(gradient) if np.isscalar(gradient) else gradient).T
    offset = np.ravel(solved(excess), order="F")
    equal = not isinstance(constraint, cp.constraints.Inequality)
    return LinearRows(compressed(-matrix), -offset, np.full(len(offset), equal))


def _some_constraints(
    support: Support, positions: list[int], weights: cp.Expression
) -> list[cp.Constraint]:
    constraints = support.custom_constraints(weights)
    return [constraints[at] for at in positions]


def _constraints_in_basis(
    support: Support, basis: Array | Sparse, z: cp.Expression
) -> list[cp.Constraint]:
    return support.step_constraints(np.zeros(support.size), np.ones(support.size), basis @ z)


def _between(low: Array, vector: cp.Expression, high: Array, limit: float) -> list[cp.Constraint]:
    """low <= vector <= high, for the bounds that are nearer than the limit."""
    has_low = np.flatnonzero(low > -limit)
    has_high = np.flatnonzero(high < limit)
    constraints = []
    if len(has_low):
        constraints.append(vector[has_low] >= low[has_low])
    if len(has_high):
        constraints.append(vector[has_high] <= high[has_high])
    return constraints


def _holds(constraint: cp.Constraint, tolerance: float) -> bool:
    """Whether a constraint on constants holds, to within this share of its sides."""
    with np.errstate(all="ignore"):
        sides = np.abs(np.hstack([np.ravel(side.value) for side in constraint.args]))
        size = 1 + sides[np.isfinite(sides)].max(initial=0)
        return bool(np.max(constraint.violation()) <= tolerance * size)


def _require_convex(constraint: object) -> None:
    if not isinstance(constraint, cp.Constraint) or not constraint.is_dcp():
        raise InputError(
            f"Constrained: {constraint} is not a convex cvxpy constraint. The function "
            "must take the weights and return a list such as [w[0] >= w[1]]."
        )
    for variable in constraint.variables():
        if variable.attributes["integer"] or variable.attributes["boolean"]:
            raise InputError(
                "Constrained: a constraint has an integer or boolean variable, so it is not "
                "convex. Fit once for each of its values, and compare the objectives."
            )
