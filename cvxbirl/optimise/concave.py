"""What the convex optimisers maximise, and the duality gap that tells them when to stop.

The target is link(f(w)) + log prior(w), for a concave f. An optimiser offers weights, whose value
is a lower bound on the maximum, and a plane above link(f), which gives an upper bound.

The upper bound covers a box around the weights, at least as wide as they are. Beyond the box a
concave function can rise only in proportion to the distance.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from cvxbirl.errors import UnboundedError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import FAR, dual_bound
from cvxbirl.optimise.trace import Trace

# An answer has converged when its bound is within this share of its value. Solvers reach 1e-9 on
# small programs, but not on the largest.
RELATIVE_GAP = 1e-6
SLIGHT_GAIN = 0.01  # of the tolerance: a bound this tight is not worth a solver's time
WIDENING = 30  # how much a box grows when it holds the answer back; five times reach FAR


@dataclass(frozen=True, eq=False)
class Plane:
    """The affine function height + slope·w."""

    height: float
    slope: Array
    multipliers: Callable[[], Array] | None = None  # the dual solution behind it, on request

    def __call__(self, weights: Array) -> float:
        return self.height + float(self.slope @ weights)


@dataclass(frozen=True)
class Link:
    """A concave, rising function of f: βf at power 1, and -β max(0, -f)² at power 2."""

    power: int = 1
    beta: float = 1.0

    def __call__(self, f: float) -> float:
        return self.beta * f if self.power == 1 else -self.beta * min(f, 0) ** 2

    def size(self, f_size: float) -> float:
        """The size of link(f) for an f of this size."""
        return self.beta * f_size**self.power

    def expression(self, f: cp.Expression, f_size: float) -> cp.Expression:
        """link(f_size·f)."""
        return self.size(f_size) * (f if self.power == 1 else -cp.square(cp.neg(f)))

    def intercept(self, rate: float) -> float:
        """Of the link's tangent with this slope, which at power 1 must be β."""
        return 0 if self.power == 1 else rate**2 / (4 * self.beta)


class OutsideDomain(UnboundedError):
    """f is not finite at these weights. A feasibility cut is at most 0 wherever it is."""

    def __init__(self, cut: Plane | None = None, cause: UnboundedError | None = None) -> None:
        cause = cause or UnboundedError("Values are not finite at these weights.")
        super().__init__(str(cause), cause.loop)
        self.cut = cut


class NoMaximum(Exception):
    """The target was still rising at these weights, which are as far as a solver can see."""

    def __init__(self, weights: Array, value: float) -> None:
        self.weights = weights
        self.value = value


class Oracle(Protocol):
    def __call__(self, weights: Array, accuracy: float = 0) -> tuple[float, Plane]:
        """A value within `accuracy` below f(weights), and a plane above f that comes as near.

        Raises:
            OutsideDomain: with a cut, where f is minus infinity.
        """


@dataclass(frozen=True, eq=False)
class BoundedMaximum:
    """An answer, with a bound on how much better any other can be."""

    weights: Array
    value: float  # of the target, at the weights
    bound: float  # on its maximum
    converged: bool
    multipliers: Callable[[], Array] | None = None  # of the plane that gave the bound

    @property
    def gap(self) -> float:
        return max(self.bound - self.value, 0)


@dataclass(frozen=True, eq=False)
class Concave:
    """The prior and the link, with the scales by which an answer is judged.

    Attributes:
        unit: the size that each weight is likely to have.
        negligible: the gap is relative to the value, or to this if the value is nearer zero.
        repair: moves weights that a solver left just outside f's domain into it, or gives None.
    """

    prior: LogDensity
    unit: Array
    negligible: float
    link: Link = field(default_factory=Link)
    trace: Trace = field(default_factory=Trace)
    repair: Callable[[Array], Array | None] = lambda weights: weights

    def value(self, f: float, weights: Array) -> float:
        """The target, given f at these weights."""
        return self.link(f) + self.prior.value(weights)

    def size(self, value: float) -> float:
        """The size against which a gap at this value is measured."""
        return max(abs(value), self.negligible)

    def tolerance(self, value: float) -> float:
        """The gap at which an answer of this value has converged."""
        return RELATIVE_GAP * self.size(value)

    def answer(
        self, weights: Array, value: float, bound: float, multipliers: Callable[[], Array] | None
    ) -> BoundedMaximum:
        """An answer that has converged if its bound and its value agree.

        A bound well below the value shows that one of them is wrong, so it fails too.
        """
        converged = abs(bound - value) <= self.tolerance(value)
        return BoundedMaximum(weights, value, bound, converged, multipliers)

    def bound(self, plane: Plane, near: Array, centre: Array, radius: Array) -> float:
        """The most that plane + log prior can be within `radius` of the centre.

        It is tight if the maximum is at `near`, where the prior's tangent is taken.
        """
        prior = self.prior
        value = plane(near) + prior.value(near)
        slope = plane.slope + prior.gradient(near)
        gain = prior.linear_gain(slope, near, centre - radius, centre + radius)
        # The closed form leaves out the constraints that need a solver.
        if prior.support.needs_solver and gain > SLIGHT_GAIN * self.tolerance(value):
            step = cp.Variable(len(near))
            size = self.size(value)
            rise = (plane.slope * radius) @ step + prior.change(near, radius, step)
            box = cp.abs(step + (near - centre) / radius) <= 1
            allowed = prior.support.step_constraints(near, radius, step)
            gain = min(gain, size * dual_bound(rise / size, [box, *allowed]))
        # At power 2 neither the link nor the log prior is ever positive.
        return value + gain if self.link.power == 1 else min(value + gain, 0)


def widening(
    target: Concave, within: Callable[[Array], BoundedMaximum | None], centre: Array, radius: Array
) -> BoundedMaximum | None:
    """The answer in the first of ever wider boxes whose edge holds nothing back.

    Args:
        within: the best answer within a radius of the centre, or None if there is none.

    Raises:
        NoMaximum: if the target rises to the edge of the widest box.
    """
    best = None
    widest = FAR * radius
    extent = target.prior.support.extent(np.inf * radius)
    while True:
        answer = within(radius)
        if answer is not None:
            rise = np.inf if best is None else answer.value - best.value
            if best is not None and best.converged and rise <= target.tolerance(best.value) / 2:
                return best  # the target is level beyond the last box
            best = answer
            open_sides = extent > radius - np.abs(centre)
            at_edge = (open_sides & (np.abs(best.weights - centre) > radius / 2)).any()
            if not at_edge or target.trace.reached_limit:
                return best
        if (radius > widest).all():
            if answer is not None and target.size(answer.value) / 2 < rise < np.inf:
                raise NoMaximum(answer.weights, answer.value)
            return best
        radius = radius * WIDENING
