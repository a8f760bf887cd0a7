"""The small problem in the weights alone that each optimiser solves at every step.

The log-likelihood is known through planes that lie above it. The master problem maximises
link(lowest plane) - ½ dᵀHd + log prior, for a step d from a centre.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity, nearest
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import INTERIOR_FIRST, attempts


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

    def tangent(self, plane: Plane, rate: float) -> Plane:
        """A plane above link(plane). At power 2 every rate gives one."""
        if self.power == 1:
            return Plane(self.beta * plane.height, self.beta * plane.slope)
        return Plane(rate * plane.height + rate**2 / (4 * self.beta), rate * plane.slope)


@dataclass(frozen=True, eq=False)
class Step:
    weights: Array
    value: float  # of the master's objective
    shares: Array  # how much each plane holds the answer down; they sum to 1
    rate: float  # the link's slope there


@dataclass(eq=False)
class Master:
    """`walls` are planes that the weights must keep at or below zero."""

    prior: LogDensity
    link: Link = field(default_factory=Link)
    walls: list[Plane] = field(default_factory=list)

    def step(
        self, planes: list[Plane], centre: Array, unit: Array, root: Any = None, size: float = 1
    ) -> Step:
        """`unit` is each weight's natural step, and `size` the objective's natural size.

        H is rootᵀroot. Without one, the step is kept within |d| <= unit.
        """
        heights = np.array([plane(centre) for plane in planes])
        slopes = np.array([plane.slope for plane in planes]) * unit
        gap_size = (size / self.link.beta) ** (1 / self.link.power)
        heights -= heights.min() if self.link.power == 1 else 0
        rows = np.column_stack([heights, slopes, np.full(len(planes), -gap_size)])
        spans = np.abs(rows).max(axis=1)
        step, gap = cp.Variable(len(centre)), cp.Variable(1)
        below = rows / spans[:, None] @ cp.hstack([np.ones(1), step, gap]) >= 0
        goal = self.link.expression(gap[0], gap_size) + self.prior.change(centre, unit, step)
        constraints = [below, *self.prior.constraints(centre, unit, step)]
        if root is not None:
            goal -= cp.sum_squares(root @ sp.diags_array(unit) @ step) / 2
        else:
            constraints += [step <= 1, step >= -1]
        if self.walls:
            normals = np.array([wall.slope * unit for wall in self.walls])
            room = -np.array([wall(centre) for wall in self.walls])
            lengths = np.abs(normals).max(axis=1) + np.abs(room) + 1e-300
            constraints.append(normals / lengths[:, None] @ step <= room / lengths)
        for _, outcome in attempts(goal / size, constraints, INTERIOR_FIRST):
            if outcome != "solved":
                continue
            weights = self.prior.project(centre + unit * step.value)
            if self.prior.contains(weights):
                value = self.link(min(plane(weights) for plane in planes))
                value += self.prior.value(weights)
                if root is not None:
                    value -= np.sum((root @ (weights - centre)) ** 2) / 2
                duals = np.maximum(np.ravel(below.dual_value) / spans, 1e-300)
                return Step(weights, float(value), duals / duals.sum(), duals.sum() * size)
        raise SolverError("No solver could take a step within the prior. Simplify its constraints.")

    def bound(
        self, planes: list[Plane], centre: Array, radius: Array, size: float
    ) -> tuple[float, Step]:
        """An upper bound on the log posterior within `radius` of the centre.

        The solver only proposes a mixture of planes and a point; the bound that they imply is
        worked out in closed form. Custom constraints and walls have none, and use its value.
        """
        step = self.step(planes, centre, radius, size=size)
        if self.prior.custom or self.walls:
            return step.value, step
        tangent = self.link.tangent(mix(planes, step.shares), step.rate)
        slope = tangent.slope + self.prior.gradient(step.weights)
        gain = self.prior.linear_gain(slope, step.weights, centre - radius, centre + radius)
        bound = tangent(step.weights) + self.prior.value(step.weights) + gain
        if self.link.power == 2:  # the likelihood is at most 0, and so is the prior
            bound = min(bound, 0)
        return bound, step

    def nearest(self, weights: Array, unit: Array) -> Array:
        """A point of the prior's support close to these weights."""
        return nearest(self.prior, weights, unit)


def mix(planes: list[Plane], shares: Array) -> Plane:
    heights = np.array([plane.height for plane in planes])
    return Plane(float(shares @ heights), shares @ np.array([plane.slope for plane in planes]))
