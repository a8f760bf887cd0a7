"""What Newton's method and the bundle method maximise: f(w) + log density(w).

They work in the coordinates x = spread·w, in which a unit of each weight matters about equally.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Symmetric
from cvxbirl.optimise.concave import OutsideDomain, Plane
from cvxbirl.optimise.space import WeightSpace

FARTHEST = 1e12  # in x; beyond this a double cannot tell a unit step from rounding for long
FLOOR = 0.01  # near a value of zero, the tolerance is relative to this share of the target's size


class Evaluation(Protocol):
    """f and its derivatives at some weights. Reading one changes nothing."""

    @property
    def value(self) -> float: ...

    @property
    def gradient(self) -> Array:
        """(K,). At a kink, the gradient from one side."""

    @property
    def information(self) -> Symmetric:
        """Minus the Hessian, which may be indefinite."""

    @property
    def curvature(self) -> Symmetric:
        """A positive semidefinite stand-in for it."""


E = TypeVar("E", bound=Evaluation)


@dataclass(frozen=True, eq=False)
class Iterate(Generic[E]):
    """A point of a climb."""

    weights: Array
    x: Array
    point: E
    value: float  # with the log density


@dataclass(frozen=True, eq=False)
class Maximum(Generic[E]):
    """Where a climb stopped."""

    at: Iterate[E]
    gap: float  # the gain that one more step promises
    converged: bool


@dataclass(eq=False, kw_only=True)
class Target(WeightSpace, Generic[E]):
    """A function to maximise over a space of weights."""

    function: Callable[[Array, E | None], E]  # given a nearby evaluation; may raise OutsideDomain
    size: float = 1.0  # of the function's values
    relative_tolerance: float = 1e-10
    dense: bool = True  # write the Hessian out, rather than use products with it
    is_far_enough: Callable[[Array], bool] = lambda weights: False  # where f has no maximum
    cuts: list[Plane] = field(default_factory=list)  # the feasibility cuts found so far

    def at(self, weights: Array, near: Iterate[E] | None = None) -> Iterate[E] | None:
        """None outside the domain."""
        x = weights * self.spread
        if not np.abs(x).max() < FARTHEST:
            return None
        try:
            point = self.function(weights, near.point if near else None)
        except OutsideDomain as outside:
            if outside.cut and self.dense:
                self.cuts.append(outside.cut)
            return None
        return Iterate(weights, x, point, point.value + self.density.value(weights))

    def after(self, here: Iterate[E], move: Array) -> Iterate[E] | None:
        """The iterate that a move in x leads to."""
        return self.at(self.support.project((here.x + move) / self.spread), here)

    def gradient(self, here: Iterate[E]) -> Array:
        """In x, of all but the density's absolute values."""
        own = self.visible(here.point.gradient / self.spread)
        return own + self.movable * self.density.gradient(here.weights) / self.spread

    def tolerance(self, value: float) -> float:
        """The promised gain at which a climb that has reached this value may stop."""
        return self.relative_tolerance * (abs(value) + FLOOR * self.size)
