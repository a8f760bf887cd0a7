"""A log prior in the one form that every optimiser reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, SolverError
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import FAR, INTERIOR_FIRST, attempts, is_infeasible, solved

SUM_ROUNDING = 1e-9  # `project` leaves far less than this in Σ|w|
BISECTIONS = 64  # enough to fix every bit of a double


@dataclass(frozen=True, eq=False)
class LogDensity:
    """-|root·w - target|² - absolute·|w|, on the weights that meet every constraint."""

    root: Sparse
    target: Array
    absolute: Array
    low: Array
    high: Array
    sums_to_one: bool = False
    unit_ball: bool = False  # Σ|w| <= 1
    custom: tuple[Callable[[cp.Expression], object], ...] = ()

    @classmethod
    def flat(cls, size: int, **changes: Any) -> LogDensity:
        wide = np.full(size, np.inf)
        return replace(
            cls(sp.csr_array((0, size)), np.zeros(0), np.zeros(size), -wide, wide), **changes
        )

    def __add__(self, other: LogDensity) -> LogDensity:
        return LogDensity(
            sp.vstack([self.root, other.root], format="csr"),
            np.append(self.target, other.target),
            self.absolute + other.absolute,
            np.maximum(self.low, other.low),
            np.minimum(self.high, other.high),
            self.sums_to_one or other.sums_to_one,
            self.unit_ball or other.unit_ball,
            self.custom + other.custom,
        )

    @cached_property
    def precision(self) -> Sparse:
        return (2 * self.root.T @ self.root).tocsr()

    @cached_property
    def curvatures(self) -> Array:
        """The precision's diagonal."""
        return 2 * self.root.power(2).sum(axis=0)

    @property
    def support(self) -> LogDensity:
        """The uniform density on the same weights."""
        return replace(self, root=self.root[:0], target=np.zeros(0), absolute=0 * self.absolute)

    @property
    def is_uniform(self) -> bool:
        return not (self.root.nnz or self.absolute.any())

    @property
    def is_bounded(self) -> bool:
        """Custom constraints aside."""
        return self.sums_to_one or self.unit_ball or bool(np.isfinite([self.low, self.high]).all())

    @property
    def is_boxed_quadratic(self) -> bool:
        return not (self.absolute.any() or self.sums_to_one or self.unit_ball or self.custom)

    @property
    def is_quadratic(self) -> bool:
        return self.is_boxed_quadratic and bool(np.isinf([self.low, self.high]).all())

    @property
    def is_flat(self) -> bool:
        return self.is_quadratic and self.is_uniform

    def extent(self, default: Array) -> Array:
        """How large each weight can be, or the default where nothing bounds it."""
        extent = np.maximum(np.abs(self.low), np.abs(self.high))
        extent = np.minimum(extent, 1) if self.sums_to_one or self.unit_ball else extent
        return np.where(np.isfinite(extent) & (extent > 0), extent, default)

    def value(self, weights: Array) -> float:
        misfit = self.root @ weights - self.target
        return -float(misfit @ misfit + self.absolute @ np.abs(weights))

    def gradient(self, weights: Array) -> Array:
        """Of the quadratic part."""
        return -2 * ((self.root @ weights - self.target) @ self.root)

    def project(self, weights: Array) -> Array:
        """Remove the traces of infeasibility that a solver leaves."""
        weights = np.clip(weights, self.low, self.high)
        total = np.abs(weights).sum()
        if total > 0 and (self.sums_to_one or (self.unit_ball and total > 1)):
            return weights / total
        return weights

    def contains(self, weights: Array, tolerance: float = 1e-7) -> bool:
        """Constraints with variables of their own are taken to hold."""
        excess, error = np.abs(weights).sum() - 1, tolerance * np.abs(weights)
        if (weights + error < self.low).any() or (weights - error > self.high).any():
            return False
        if (self.sums_to_one and abs(excess) > SUM_ROUNDING) or (
            self.unit_ball and excess > SUM_ROUNDING
        ):
            return False
        for constraint in with_domains(self._custom(cp.Constant(weights))) if self.custom else ():
            if not constraint.variables():
                with np.errstate(all="ignore"):
                    sides = np.abs(np.hstack([np.ravel(side.value) for side in constraint.args]))
                    size = 1 + sides[np.isfinite(sides)].max(initial=0)
                    if not np.max(constraint.violation()) <= tolerance * size:
                        return False
        return True

    def change(self, centre: Array, unit: Array, step: cp.Expression) -> cp.Expression:
        """The log density at centre + unit·step less that at centre, as an expression."""
        change = (self.gradient(centre) * unit) @ step
        if self.root.nnz:
            change -= cp.sum_squares(self.root @ sp.diags_array(unit) @ step)
        if self.absolute.any():
            change -= (self.absolute * unit) @ (
                cp.abs(centre / unit + step) - np.abs(centre / unit)
            )
        return change

    def constraints(self, centre: Array, unit: Array, step: cp.Expression) -> list[cp.Constraint]:
        """The support, for the weights centre + unit·step."""
        weights = centre + cp.multiply(unit, step)
        low, high = (self.low - centre) / unit, (self.high - centre) / unit
        below, above = np.flatnonzero(low > -FAR), np.flatnonzero(high < FAR)
        constraints = [step[below] >= low[below]] if len(below) else []
        constraints += [step[above] <= high[above]] if len(above) else []
        constraints += [cp.sum(weights) == 1] if self.sums_to_one else []
        constraints += [cp.norm1(weights) <= 1] if self.unit_ball else []
        return constraints + self._custom(weights)

    def linear_gain(self, slope: Array, weights: Array, low: Array, high: Array) -> float:
        """In closed form, the most that slope·w - absolute·|w| can rise from these weights.

        The search is over the support within a finite box, less its custom constraints.
        """
        low, high = np.maximum(low, self.low), np.minimum(high, self.high)
        corners = np.stack([low, high, np.clip(0, low, high)])
        rises = slope * (corners - weights) - self.absolute * (np.abs(corners) - np.abs(weights))
        if not (self.sums_to_one or self.unit_ball):
            return float(rises.max(axis=0).sum())
        # Any price on Σ|w| gives a bound, and bisection finds the least.
        top = 2 * (np.abs(slope) + self.absolute).max()
        cheap, dear = -top if self.sums_to_one else 0, top
        for _ in range(BISECTIONS):
            price = (cheap + dear) / 2
            priced = rises - price * np.abs(corners)
            spent = np.abs(corners)[priced.argmax(axis=0), np.arange(len(low))].sum()
            cheap, dear = (price, dear) if spent > 1 else (cheap, price)
        return float(priced.max(axis=0).sum() + price)

    def _custom(self, weights: cp.Expression) -> list[cp.Constraint]:
        constraints: list[Any] = []
        for function in self.custom:
            made = function(weights)
            constraints += list(made) if isinstance(made, list | tuple) else [made]
        for constraint in constraints:
            if not isinstance(constraint, cp.Constraint) or not constraint.is_dcp():
                raise InputError(
                    f"Constrained: {constraint} is not a convex cvxpy constraint. The function "
                    "must take the weights and return a list such as [w[0] >= w[1]]."
                )
            if any(_is_discrete(variable) for variable in constraint.variables()):
                raise InputError(
                    "Constrained: a constraint has an integer or boolean variable, so it is not "
                    "convex. Fit once for each of its values, and compare the objectives."
                )
        return constraints


def with_domains(constraints: list[cp.Constraint]) -> list[cp.Constraint]:
    """The constraints, after those that their functions imply, such as x >= 0 for x³ or 1/x.

    A solver enforces these by itself, but an expression has a value outside them too.
    """
    implied = [part for each in constraints for side in each.args for part in side.domain]
    return implied + constraints


def nearest(density: LogDensity, weights: Array, unit: Array) -> Array:
    """A point of the density's support close to these weights, in steps of `unit`.

    Raises:
        InputError: if the support is proved to be empty.
    """
    extent = density.extent(np.abs(weights))
    weights = np.clip(weights, -extent, extent)
    clipped = np.clip(weights, density.low, density.high)
    if not density.custom and density.contains(clipped):
        return clipped
    step, empty = cp.Variable(len(unit)), True
    # A user's constraints may be well scaled in the features' units, or in the weights' own.
    for scale in (density.extent(unit), np.ones(len(unit))):
        constraints = density.constraints(weights, scale, step)
        for _, outcome in attempts(-cp.sum_squares(step), constraints, INTERIOR_FIRST):
            if outcome == "solved":
                found = density.project(weights + scale * solved(step))
                if density.contains(found):
                    return found
        empty = empty and is_infeasible(constraints)
    if empty:
        raise InputError("No weights meet all of the prior's constraints. Loosen one of them.")
    raise SolverError(
        "No solver found weights that meet all of the prior's constraints, or proved that there "
        "are none. Loosen them, or rescale the features so that the weights are near 1."
    )


def _is_discrete(variable: cp.Variable) -> bool:
    return bool(variable.attributes["integer"] or variable.attributes["boolean"])
