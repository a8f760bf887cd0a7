"""An IRL method is a likelihood times a prior.

likelihood * prior         a `Posterior`, which `fit` maximises
likelihood * likelihood    a `Joint`, if one reads demonstrations and the other preferences
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, overload

from cvxbirl.errors import InputError
from cvxbirl.likelihoods.objectives import Differentiable, Objective
from cvxbirl.likelihoods.sums import Sum
from cvxbirl.model.problem import Problem
from cvxbirl.priors import Auto, Flat, Prior

_PRODUCTS = "Multiply BradleyTerry by one of CausalMaxEnt, Boltzmann and TrajectoryMaxEnt."


class Likelihood(ABC):
    """How well a reward explains the expert."""

    default_prior: ClassVar[Prior] = Flat()  # when it is fitted alone
    reads_demonstrations: ClassVar[bool] = True  # or the policy that stands for them
    reads_preferences: ClassVar[bool] = False

    @abstractmethod
    def objective(self, problem: Problem) -> Objective:
        """The log-likelihood of this problem's expert, as a function of the weights."""

    def data(self, problem: Problem) -> Problem:
        """The problem without the observations that this likelihood does not read."""
        has_expert = problem.demos is not None or problem.policy is not None
        if not self.reads_demonstrations and has_expert:
            return problem.replace(demos=None, policy=None)
        if not self.reads_preferences and problem.preferences and has_expert:
            return problem.replace(preferences=None)
        return problem

    @overload
    def __mul__(self, other: Prior) -> "Posterior": ...

    @overload
    def __mul__(self, other: "Likelihood") -> "Joint": ...

    def __mul__(self, other: "Prior | Likelihood") -> "Posterior | Joint":
        if isinstance(other, Likelihood):
            return Joint(other, self) if self.reads_preferences else Joint(self, other)
        return Posterior(self, other) if isinstance(other, Prior) else NotImplemented

    __rmul__ = __mul__


@dataclass(frozen=True, repr=False)
class Joint(Likelihood):
    """A probability of the demonstrations times one of the preferences."""

    default_prior = Auto()
    reads_preferences = True
    choices: Likelihood
    comparisons: Likelihood

    def __post_init__(self) -> None:
        if self.choices.reads_preferences or self.comparisons.reads_demonstrations:
            twice = "preferences" if self.choices.reads_preferences else "demonstrations"
            raise InputError(f"{self} would count the {twice} twice. {_PRODUCTS}")

    def objective(self, problem: Problem) -> Sum:
        if problem.demos is None:
            raise InputError(
                f"{self} needs demonstrations (demonstrations.csv); a policy is no sample to "
                "weigh against preferences. To fit the preferences alone, use bradley-terry."
            )
        return Sum(_probability(self.choices, problem), _probability(self.comparisons, problem))

    def __repr__(self) -> str:
        return f"{self.choices} * {self.comparisons}"


def _probability(factor: Likelihood, problem: Problem) -> Differentiable:
    """The factor's objective, which must be the log of a probability."""
    objective = factor.objective(problem)
    if not (isinstance(objective, Differentiable) and objective.is_probability):
        raise InputError(
            f"{factor} is not a probability, so nothing says how to weigh it against another "
            f"likelihood. {_PRODUCTS}"
        )
    return objective


@dataclass(frozen=True, repr=False)
class Posterior:
    """`likelihood * prior`. `fit` finds its mode."""

    likelihood: Likelihood
    prior: Prior

    def __mul__(self, other: "Prior | Likelihood | Posterior") -> "Posterior":
        if isinstance(other, Prior):
            return self.likelihood * (self.prior * other)
        if isinstance(other, Likelihood):
            return self.likelihood * other * self.prior
        if not isinstance(other, Posterior):
            return NotImplemented
        both = self * other.likelihood
        return both if other.prior == self.prior else both * other.prior  # a shared one counts once

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{self.likelihood} * {self.prior}"
