"""What a likelihood hands to the optimisers. Its structure, not its name, picks one.

| Structure | It offers | Optimiser |
|---|---|---|
| `Differentiable` | a `Point` at any weights | Newton ascent, with subgradients at kinks |
| `Concave` | a cvxpy `Program` | a solver, then an audit of its answer |
| `Planned` | that, and a plane from one plan | cutting planes |
| `Bordered` | that, and interior-point iterates | the first iterate to pass the audit |
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cvxbirl.agents.behaviour import Behaviour
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.master import Plane
from cvxbirl.regions.gradients import Planner

MAX_DENSE_FEATURES = 1500
MAX_DENSE_CELLS = 30_000_000  # states times features


def is_dense(problem: Problem) -> bool:
    """Whether (S, K) and (K, K) arrays are affordable. If not, curvature is an operator."""
    size = len(problem.features)
    cells = size * problem.mdp.n_states * problem.n_goals
    return size <= 64 or (size <= MAX_DENSE_FEATURES and cells <= MAX_DENSE_CELLS)


class Objective:
    """A log-likelihood bound to one problem."""

    problem: Problem
    guarantee = "global"
    behaviour = Behaviour()
    planner: Planner | None = None
    loop_cost = 1.0  # at discount 1, values are finite if every step of a loop costs this much

    def check_prior(self, prior: LogDensity) -> None:
        """Refuse a prior that makes no sense with this likelihood."""

    def wall(self, loop: Array) -> Plane:
        """A loop's gain as a function of the weights. Values are finite only where it is <= 0."""
        return Plane(0, self.problem.stacked.features.totals(loop))

    def details(self, weights: Array) -> dict[str, float]:
        """Further figures about a fit, by name."""
        return {}


@dataclass(frozen=True, eq=False)
class Scores:
    """The gradient of each observation's log-probability: observation i has `table[row[i]]`."""

    table: Array
    row: Array
    trajectory: Array


class Point(ABC):
    """The log-likelihood at some weights. Derivatives are worked out when first read."""

    value: float

    @property
    @abstractmethod
    def gradient(self) -> Array:
        """(K,). On a region's boundary, the gradient from one side."""

    @property
    @abstractmethod
    def curvature(self) -> Any:
        """A positive semidefinite stand-in for minus the Hessian: (K, K), or an operator."""

    @property
    def information(self) -> Any:
        """Minus the Hessian itself, which may be indefinite."""
        return self.curvature

    @property
    def scores(self) -> Scores | None:
        """None unless the likelihood is a probability of the demonstrations."""
        return None

    @property
    def policy(self) -> Array | None:
        """The behaviour's (S, A) policy, where it is already at hand."""
        return None


class Differentiable(Objective, ABC):
    guarantee = "stationary"
    kinked = False  # whether the gradient jumps between optimality regions
    evaluations = 0

    @abstractmethod
    def at(self, weights: Array) -> Point: ...

    def smoothings(self) -> Iterator["Differentiable"]:
        """For a kinked likelihood, smooth ones that come ever closer to it."""
        return iter(())
