"""What an optimiser is given, and what it gives back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from cvxbirl.fitting.identification import Identification
from cvxbirl.likelihoods.objectives import Objective, Point
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.trace import Trace
from cvxbirl.regions.finite_values import FiniteValues

Form = TypeVar("Form", bound=Objective, covariant=True)


@dataclass(frozen=True, eq=False)
class Task(Generic[Form]):
    """One posterior to maximise, with the caller's options."""

    objective: Form
    prior: LogDensity
    identification: Identification
    trace: Trace
    generator: np.random.Generator
    solver: str | None = None
    restarts: int | None = None
    start: Array | None = None  # a first guess at the weights

    @cached_property
    def finite(self) -> FiniteValues:
        """The weights that keep values finite, which matters at discount 1."""
        return FiniteValues(self.objective.problem, self.prior, self.objective.loop_cost)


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
