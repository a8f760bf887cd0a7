"""The small problem in the weights alone that each optimiser solves at every step.

The log-likelihood is known through planes that lie above it. The master problem maximises
link(lowest plane) - ½ dᵀHd + log prior, for a step d from a centre.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.convex.lazy import cp
from cvxbirl.convex.density import LogDensity
from cvxbirl.convex.solvers import INTERIOR_FIRST, attempts
from cvxbirl.errors import InputError, SolverError
from cvxbirl.model.arrays import Array


@dataclass(frozen=True, eq=False)
class Plane:
    """The affine function height + slope·w. `source` is whatever its maker wants back."""

    height: float
    slope: Array
    source: Any = None

    def __call__(self, weights: Array) -> float:
        return self.height + float(self.slope @ weights)


@dataclass(frozen=True)
class Link:
    """From a gap f to a log-likelihood: βf at power 1, and -β max(0, -f)² at power 2."""

    power: int = 1
    beta: float = 1.0

    def __call__(self, gap: float) -> float:
        return self.beta * gap if self.power == 1 else -self.beta * min(gap, 0) ** 2

    def size(self, gap_size: float) -> float:
        return self.beta * gap_size**self.power

    def expression(self, gap: Any, gap_size: float) -> Any:
        """The link of gap_size·gap."""
        return self.size(gap_size) * (gap if self.power == 1 else -cp.square(cp.neg(gap)))

    def tangent(self, plane: Plane, gap: float) -> Plane:
        """A plane above link(plane), which touches it where the plane has this height."""
        rate = self.beta if self.power == 1 else -2 * self.beta * min(gap, 0)
        return Plane(self(gap) + rate * (plane.height - gap), rate * plane.slope)


@dataclass(frozen=True, eq=False)
class Step:
    weights: Array
    value: float  # of the master's objective
    shares: Array  # how much each plane holds the answer down; they sum to 1


@dataclass(eq=False)
class Master:
    """`walls` are planes that the weights must keep at or below zero."""

    prior: LogDensity
    link: Link = field(default_factory=Link)
    walls: list[Plane] = field(default_factory=list)

    def step(
        self,
        planes: list[Plane],
        centre: Array,
        unit: Array,
        root: Any = None,
        boxed: bool = False,
    ) -> Step:
        """`unit` is each weight's natural step, H = rootᵀroot, and `boxed` keeps |d| <= unit."""
        heights = np.array([plane(centre) for plane in planes])
        slopes = np.array([plane.slope for plane in planes]) * unit
        gap_size = float(np.abs(slopes).max()) or 1.0
        base = heights.min() if self.link.power == 1 else 0
        step, gap = cp.Variable(len(centre)), cp.Variable()
        below = gap <= (heights - base) / gap_size + slopes / gap_size @ step
        goal = self.link.expression(gap, gap_size) + self.prior.change(centre, unit, step)
        constraints = [below, *self.prior.constraints(centre, unit, step)]
        if root is not None:
            goal -= cp.sum_squares(root @ sp.diags_array(unit) @ step) / 2
        if boxed:
            constraints += [step <= 1, step >= -1]
        if self.walls:
            normals = np.array([wall.slope * unit for wall in self.walls])
            room = -np.array([wall(centre) for wall in self.walls])
            lengths = np.abs(normals).max(axis=1) + np.abs(room) + 1e-300
            constraints.append(normals / lengths[:, None] @ step <= room / lengths)
        size = self.link.size(gap_size) if root is None else 1
        outcomes = set()
        for _, outcome in attempts(goal / size, constraints, INTERIOR_FIRST):
            outcomes.add(outcome)
            if outcome != "solved":
                continue
            weights = self.prior.project(centre + unit * step.value)
            if self.prior.contains(weights):
                value = self.link(min(plane(weights) for plane in planes))
                value += self.prior.value(weights)
                if root is not None:
                    value -= np.sum((root @ (weights - centre)) ** 2) / 2
                duals = np.maximum(np.ravel(below.dual_value), 1e-300)
                return Step(weights, float(value), duals / duals.sum())
        if "infeasible" in outcomes:
            raise InputError("No weights meet all of the prior's constraints. Loosen one of them.")
        raise SolverError("No solver could take a step within the prior. Simplify its constraints.")

    def bound(self, planes: list[Plane], centre: Array, radius: Array) -> tuple[float, Step]:
        """An upper bound on the log posterior within `radius` of the centre.

        The solver only proposes a mixture of planes and a point; the bound that they imply is
        worked out in closed form. Custom constraints and walls have none, and use its value.
        """
        step = self.step(planes, centre, radius, boxed=True)
        if self.prior.custom or self.walls:
            return step.value, step
        mixed = mix(planes, step.shares)
        tangent = self.link.tangent(mixed, mixed(step.weights))
        slope = tangent.slope + self.prior.gradient(step.weights)
        gain = self.prior.linear_gain(slope, step.weights, centre - radius, centre + radius)
        bound = tangent(step.weights) + self.prior.value(step.weights) + gain
        if self.link.power == 2:  # the likelihood is at most 0, and so is the prior
            bound = min(bound, 0)
        return bound, step

    def nearest(self, weights: Array, unit: Array) -> Array:
        """The closest point of the prior's support."""
        clipped = np.clip(weights, self.prior.low, self.prior.high)
        if not self.walls and not self.prior.custom and self.prior.contains(clipped):
            return clipped
        flat = Master(self.prior.support, walls=self.walls)
        return flat.step([Plane(0, 0 * unit)], weights, unit, sp.diags_array(1 / unit)).weights


def mix(planes: list[Plane], shares: Array) -> Plane:
    heights = np.array([plane.height for plane in planes])
    return Plane(float(shares @ heights), shares @ np.array([plane.slope for plane in planes]))
