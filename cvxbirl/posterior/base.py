"""An IRL method is a likelihood times a prior."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from cvxbirl.convex.density import LogDensity
from cvxbirl.model.features import Features
from cvxbirl.model.problem import Problem
from cvxbirl.posterior.objectives import Objective


class Prior(ABC):
    """A density on the weights. Priors multiply with one another and with a likelihood."""

    @abstractmethod
    def density(self, features: Features) -> LogDensity:
        """The log density, without its normalising constant."""

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Likelihood | Posterior):
            return other * self
        return Product(self, other) if isinstance(other, Prior) else NotImplemented


@dataclass(frozen=True, repr=False)
class Product(Prior):
    left: Prior
    right: Prior

    def density(self, features: Features) -> LogDensity:
        return self.left.density(features) + self.right.density(features)

    def __repr__(self) -> str:
        return f"{self.left} * {self.right}"


class Likelihood(ABC):
    """How well a reward explains the expert."""

    @abstractmethod
    def objective(self, problem: Problem, cache: bool = True) -> Objective:
        """The log-likelihood of this problem's expert, as a function of the weights."""

    def __mul__(self, prior: Prior) -> "Posterior":
        return Posterior(self, prior) if isinstance(prior, Prior) else NotImplemented


@dataclass(frozen=True, repr=False)
class Posterior:
    """`likelihood * prior`. `fit` finds its mode."""

    likelihood: Likelihood
    prior: Prior

    def __mul__(self, prior: Prior) -> "Posterior":
        return (
            self.likelihood * (self.prior * prior) if isinstance(prior, Prior) else NotImplemented
        )

    def __repr__(self) -> str:
        return f"{self.likelihood} * {self.prior}"
