"""What Newton's method and the bundle method maximise: f(w) + log density(w).

They work in the coordinates x = spread·w, in which a unit of each weight matters about equally.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, Protocol, TypeVar

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Symmetric
from cvxbirl.optimise.concave import OutsideDomain, Plane
from cvxbirl.optimise.density import LogDensity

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
    weights: Array
    x: Array
    point: E
    value: float  # with the log density


@dataclass(frozen=True, eq=False)
class Maximum(Generic[E]):
    at: Iterate[E]
    gap: float  # the gain that one more step promises
    converged: bool


@dataclass(eq=False)
class Space:
    """The weights, with their prior and their scales."""

    density: LogDensity
    spread: Array
    ignored: Array | None = None  # (K, D), orthonormal in x: directions that leave f as it is

    @cached_property
    def movable(self) -> Array:
        """The weights that the density does not fix."""
        return self.density.support.low < self.density.support.high

    @cached_property
    def idle(self) -> Array:
        """The ignored directions that move no fixed weight, (K, D)."""
        if self.ignored is None or not self.ignored.size:
            return np.zeros((len(self.spread), 0))
        on_fixed = self.ignored[~self.movable]
        overlaps, axes = np.linalg.eigh(on_fixed.T @ on_fixed)
        return self.ignored @ axes[:, overlaps < 1e-14]

    def visible(self, vectors: Array) -> Array:
        """Without their parts along fixed weights and idle directions, which are only rounding."""
        return (self.movable * vectors.T).T - self.idle @ (self.idle.T @ vectors)


@dataclass(eq=False, kw_only=True)
class Target(Space, Generic[E]):
    """A function to maximise there."""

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
            self.cuts += [outside.cut] if outside.cut and self.dense else []
            return None
        return Iterate(weights, x, point, point.value + self.density.value(weights))

    def after(self, here: Iterate[E], move: Array) -> Iterate[E] | None:
        """The iterate that a move in x leads to."""
        return self.at(self.density.support.project((here.x + move) / self.spread), here)

    def gradient(self, here: Iterate[E]) -> Array:
        """In x, of all but the density's absolute values."""
        own = self.visible(here.point.gradient / self.spread)
        return own + self.movable * self.density.gradient(here.weights) / self.spread

    def tolerance(self, value: float) -> float:
        return self.relative_tolerance * (abs(value) + FLOOR * self.size)
