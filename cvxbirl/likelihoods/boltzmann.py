"""The likelihood of Bayesian IRL (Ramachandran and Amir 2007)."""

from dataclasses import dataclass

import numpy as np

from cvxbirl.agents.behaviour import Behaviour
from cvxbirl.likelihoods.decisions import centred
from cvxbirl.likelihoods.q_likelihood import QLikelihood
from cvxbirl.model.checks import positive
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.soft import softmax


@dataclass(frozen=True)
class Boltzmann(QLikelihood):
    """Σ count(s,a) log softmax(βQ*)(s,a)."""

    beta: float = 1

    def __post_init__(self) -> None:
        positive(self.beta, "Boltzmann: beta")

    @property
    def behaviour(self) -> Behaviour:
        return Behaviour("boltzmann", self.beta)

    def log_likelihood(self, q: Array, counts: Array) -> tuple[float, Array]:
        policy, normaliser = softmax(self.beta * q)
        logs = np.where(counts > 0, self.beta * q - normaliser[:, None], 0)
        return float(np.vdot(counts, logs)), self.beta * (counts - _expected(policy, counts))

    def bend(self, q: Array, counts: Array, change: Array) -> Array:
        policy = softmax(self.beta * q)[0]
        return self.beta**2 * _expected(policy, counts)[..., None] * centred(policy, change)

    def scores(self, q: Array, change: Array) -> Array:
        return self.beta * centred(softmax(self.beta * q)[0], change)


def _expected(policy: Array, counts: Array) -> Array:
    return policy * (counts @ np.ones(counts.shape[1]))[:, None]
