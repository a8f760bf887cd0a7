"""An IRL method is a likelihood times a prior."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from cvxbirl.likelihoods.objectives import Objective
from cvxbirl.model.problem import Problem
from cvxbirl.priors import Flat, Prior


class Likelihood(ABC):
    """How well a reward explains the expert."""

    default_prior: ClassVar[Prior] = Flat()  # when it is fitted alone

    @abstractmethod
    def objective(self, problem: Problem, cache: bool = True) -> Objective:
        """The log-likelihood of this problem's expert, as a function of the weights."""

    def __mul__(self, prior: Prior) -> "Posterior":
        return Posterior(self, prior) if isinstance(prior, Prior) else NotImplemented

    __rmul__ = __mul__


@dataclass(frozen=True, repr=False)
class Posterior:
    """`likelihood * prior`. `fit` finds its mode."""

    likelihood: Likelihood
    prior: Prior

    def __mul__(self, prior: Prior) -> "Posterior":
        return (
            self.likelihood * (self.prior * prior) if isinstance(prior, Prior) else NotImplemented
        )

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{self.likelihood} * {self.prior}"
