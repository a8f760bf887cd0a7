"""The paper's f_J: the likelihood of policy matching (Lemma 4).

It is a least-squares loss on the policy softmax(βQ*), so its curvature is Gauss-Newton's.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cvxbirl.agents.base import Agent
from cvxbirl.agents.optimal import Lapsing, Noisy
from cvxbirl.likelihoods.boltzmann import Boltzmann
from cvxbirl.likelihoods.choices import ChoiceObjective, ChoicePoint, SoftmaxChoices
from cvxbirl.likelihoods.objectives import Point
from cvxbirl.likelihoods.q_likelihood import QLikelihood
from cvxbirl.model.checks import positive
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.numerics.symmetric import Symmetric
from cvxbirl.planning.soft import softmax
from cvxbirl.priors import Auto


@dataclass(frozen=True)
class PolicyMismatch(QLikelihood):
    """Minus the squared distance from the expert's action frequencies π_E.

    It is -Σ μ(s) (softmax(βQ*)(s,a) - π_E(s,a))², with μ each state's share of the visits. The
    fitted agent also acts at random, at the rate that best predicts the demonstrations.

    Args:
        beta: β. The larger it is, the more surely the fitted agent takes the better action.
    """

    default_prior = Auto()
    beta: float = 1

    def __post_init__(self) -> None:
        positive(self.beta, "PolicyMismatch: beta")

    def log_likelihood(self, q: Array, counts: Array) -> tuple[float, Array]:
        policy = softmax(self.beta * q)[0]
        error = policy - shares(counts)
        weighted = _visit_shares(counts) * error
        slope = -2 * self.beta * policy * (weighted - (policy * weighted).sum(1, keepdims=True))
        return -float(np.vdot(weighted, error)), slope

    def curvature(self, point: ChoicePoint) -> Symmetric:
        """Gauss-Newton: 2 Σ μ(s) ∇π(s,a) ∇π(s,a)ᵀ."""
        policy = softmax(self.beta * point.q)[0]
        return point.variance(2 * _visit_shares(point.counts) * (self.beta * policy) ** 2, policy)

    def objective(self, problem: Problem) -> ChoiceObjective:
        return _Mismatch(self, Noisy(self.beta), problem)


class _Mismatch(ChoiceObjective):
    """The mismatch for one problem."""

    ignores_constant = True
    ignores_shaping = True

    def fitted_agent(self, mode: Point | None) -> Agent:
        """The agent with random actions added, at the rate that fits the demonstrations.

        A squared distance hardly minds ruling out a rare action, but a forecast must not.
        """
        if self.is_exact or not isinstance(mode, ChoicePoint):
            return self.agent
        return Lapsing.fitted(self.beta, mode.q, mode.counts)

    @cached_property
    def evidence(self) -> SoftmaxChoices:
        """A mismatch is no probability, so it borrows that of the same agent."""
        borrowed = Boltzmann(self.beta).objective(self.problem)
        borrowed.planner = self.planner
        return borrowed


def _visit_shares(counts: Array) -> Array:
    """μ, (n, 1): each state's share of the decisions."""
    return counts.sum(axis=1, keepdims=True) / counts.sum()
