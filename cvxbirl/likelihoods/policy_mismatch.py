"""The paper's f_J: the likelihood of policy matching (Lemma 4)."""

from dataclasses import dataclass

import numpy as np

from cvxbirl.agents.behaviour import Behaviour
from cvxbirl.likelihoods.decisions import centred
from cvxbirl.likelihoods.q_likelihood import QLikelihood
from cvxbirl.model.checks import positive
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.planning.soft import softmax


@dataclass(frozen=True)
class PolicyMismatch(QLikelihood):
    """-Σ μ(s) (softmax(βQ*)(s,a) - π_E(s,a))², with μ each state's share of the visits."""

    beta: float = 1

    def __post_init__(self) -> None:
        positive(self.beta, "PolicyMismatch: beta")

    @property
    def behaviour(self) -> Behaviour:
        return Behaviour("boltzmann", self.beta)

    def log_likelihood(self, q: Array, counts: Array) -> tuple[float, Array]:
        policy = softmax(self.beta * q)[0]
        error = policy - shares(counts)
        weighted = _visits(counts) * error
        slope = -2 * self._through(policy, weighted[..., None])[..., 0]
        return -float(np.vdot(weighted, error)), slope

    def bend(self, q: Array, counts: Array, change: Array) -> Array:
        """Gauss-Newton."""
        policy = softmax(self.beta * q)[0]
        return 2 * self._through(policy, _visits(counts)[..., None] * self._through(policy, change))

    def _through(self, policy: Array, change: Array) -> Array:
        """The softmax's Jacobian, which is symmetric, applied to (n, A, m) changes."""
        return self.beta * policy[..., None] * centred(policy, change)


def _visits(counts: Array) -> Array:
    return counts.sum(axis=1, keepdims=True) / counts.sum()
