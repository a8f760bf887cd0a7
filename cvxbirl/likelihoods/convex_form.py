"""Likelihoods that are concave in the weights, and so can be fitted as convex programs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from cvxbirl.likelihoods.objectives import (
    Objective,
)
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.master import Link, Plane


@dataclass(frozen=True, eq=False)
class Audit:
    """A solver's answer, checked: the gap at its weights, and a plane above the gap everywhere."""

    gap: float
    ceiling: Plane


@dataclass(frozen=True, eq=False)
class Program:
    """The gap, divided by `size`, as a cvxpy expression; `audit` reads the solved variables."""

    expression: Any
    size: float
    constraints: list[Any]
    audit: Callable[[Array], Audit | None]


class Concave(Objective, ABC):
    """The log-likelihood is link(gap), for a gap that is concave in the weights."""

    link = Link()
    is_game = False  # then the answer is the mixed policy of the dual, and its value the objective

    @abstractmethod
    def unit(self, prior: LogDensity) -> Array:
        """The size that each weight is likely to have."""

    @abstractmethod
    def program(self, unit: Array, step: Any) -> Program:
        """For the weights unit·step."""


class Planned(Concave, ABC):
    @abstractmethod
    def wall(self, loop: Array) -> Plane:
        """A loop's gain as a function of the weights. Values are finite only where it is <= 0."""

    @abstractmethod
    def plane(self, weights: Array, slack: float = 0) -> Plane:
        """A plane above the gap that comes within `slack` of it here."""

    @abstractmethod
    def mixture(self, planes: list[Plane], shares: Array) -> Plane:
        """The plane of one policy that mixes theirs."""


class Bordered(Concave, ABC):
    @abstractmethod
    def iterates(
        self, prior: LogDensity, limit: int, tick: Callable[[float, float], None]
    ) -> Iterator[tuple[Array, Callable[[Array], Audit | None]]]:
        """Ever better weights, each with its audit, for a prior that is quadratic on a box."""
