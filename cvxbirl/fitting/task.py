"""What an optimiser is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from cvxbirl.fitting.identification import Identification
from cvxbirl.fitting.origin import Origin
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.objectives import Differentiable, Objective, Point
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.trace import Trace
from cvxbirl.regions.finite_values import FiniteValues

Form = TypeVar("Form", bound=Objective, covariant=True)


@dataclass(frozen=True, eq=False)
class Task(Generic[Form]):
    """One posterior to maximise, with the caller's options."""

    likelihood: Likelihood
    objective: Form  # the likelihood, bound to the problem
    prior: LogDensity
    identification: Identification
    trace: Trace
    generator: np.random.Generator
    solver: str | None = None
    restarts: int | None = None
    start: Array | None = None  # a first guess at the weights
    first_answer: "Solution | None" = None  # from that guess, if only the restarts are left to do
    is_hopeless: Callable[[Array], bool] | None = None  # of weights on their way to infinity
    rough_tolerance: float = 0  # relative, for a fit that is only a step towards another

    @cached_property
    def finite(self) -> FiniteValues:
        """The weights that keep values finite, which matters at discount 1."""
        objective = self.objective
        return FiniteValues(objective.problem, self.prior, objective.loop_cost, objective.soft)

    @cached_property
    def origin(self: "Task[Differentiable]") -> Origin:
        return Origin(self.objective, self.prior, self.identification, self.finite)

    def again(self: "Task[Differentiable]", **changes: Any) -> "Task[Differentiable]":
        """The same likelihood from the same origin, with another prior or other options."""
        other = replace(self, **changes)
        vars(other)["origin"] = self.origin
        return other


@dataclass(frozen=True, eq=False)
class Solution:
    weights: Array
    log_likelihood: float
    gap: float  # how much higher the log posterior may be
    converged: bool = True
    point: Point | None = None  # with the derivatives there, if the likelihood has any
    policy: Array | None = None  # where the answer is a policy that no plan recovers
    beats_zero: bool = True
    scale_known: bool = True
    route: str = ""  # that gave it
