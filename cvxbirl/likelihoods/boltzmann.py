"""The likelihood of Bayesian IRL (Ramachandran and Amir 2007).

With π = softmax(βQ*), the log-likelihood is Σ count·log π. Its slope in Q* is β times the counts
less those that π expects, and choices.py carries that back to the weights.
"""

from dataclasses import dataclass

import numpy as np

from cvxbirl.agents.optimal import Noisy
from cvxbirl.likelihoods.choices import ChoicePoint, SoftmaxChoices
from cvxbirl.likelihoods.q_likelihood import QLikelihood
from cvxbirl.model.checks import positive
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Symmetric
from cvxbirl.planning.soft import softmax
from cvxbirl.priors import Auto


@dataclass(frozen=True)
class Boltzmann(QLikelihood):
    """An expert who errs, but plans as if it would not: Σ count(s,a) log softmax(βQ*)(s,a).

    Args:
        beta: β. The larger it is, the more surely the expert takes the better action.
    """

    default_prior = Auto()
    beta: float = 1

    def __post_init__(self) -> None:
        positive(self.beta, "Boltzmann: beta")

    def log_likelihood(self, q: Array, counts: Array) -> tuple[float, Array]:
        policy, normaliser = softmax(self.beta * q)
        logs = np.where(counts > 0, self.beta * q - normaliser[:, None], 0)
        return float(np.vdot(counts, logs)), self.beta * (counts - _expected(policy, counts))

    def curvature(self, point: ChoicePoint) -> Symmetric:
        """The Fisher information, β² Σ_s visits(s) Cov_π(s)[∇Q]."""
        policy = softmax(self.beta * point.q)[0]
        return point.variance(self.beta**2 * _expected(policy, point.counts), policy)

    def objective(self, problem: Problem) -> SoftmaxChoices:
        return SoftmaxChoices(self, Noisy(self.beta), problem)


def _expected(policy: Array, counts: Array) -> Array:
    """The counts that the policy expects, given the visits."""
    return policy * (counts @ np.ones(counts.shape[1]))[:, None]
