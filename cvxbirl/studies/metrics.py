"""Scores against a known reward. None depends on a recovered reward's scale or shaping.

The *loss* of a policy π is Σ_s V*(s) - V^π(s), its *value difference* is that loss per state, and
its *regret* is the loss as a share of the random policy's. Two rewards are compared by their
*canonical* forms, which are their advantages under the random policy.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import never_ending, one_hot
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.evaluation import evaluate, uniform_advantages
from cvxbirl.planning.hard import Plan, optimise

TIE = 1e-9  # a difference below this share of the largest value is rounding


class SolvedReward:
    """An (S, A) reward taken as true: what is best under it, and what other policies lose."""

    def __init__(self, mdp: MDP, reward: Array) -> None:
        self.mdp = mdp
        self.reward = reward

    @cached_property
    def best(self) -> Plan:
        """`plan` without the error bound at discount 1, which would double its cost."""
        return Plan(*optimise(self.mdp, self.reward), self.mdp, self.reward)

    @cached_property
    def policy(self) -> Array:
        """(S, A): an optimal one, as probabilities."""
        return one_hot(self.mdp, self.best.policy)

    @cached_property
    def advantages(self) -> Array:
        """Q* - V*, (S, A): zero for the best actions, their ties and the unavailable ones."""
        values = self.best.values
        advantages = np.where(self.mdp.available, self.best.q - values[:, None], 0)
        return np.where(advantages < -TIE * np.abs(values).max(), advantages, 0)

    @cached_property
    def canonical(self) -> Array:
        """The advantages under the random policy: no shaping changes them."""
        return uniform_advantages(self.mdp, self.reward)

    @cached_property
    def random_loss(self) -> float:
        """The `loss` of acting at random, which is the unit of regret."""
        return self._loss(self.mdp.uniform_policy) if self.advantages.any() else 0

    def regret(self, policy: Array) -> float:
        """The value lost: 0 is optimal, and 1 as bad as acting at random."""
        return self.loss(policy) / self.random_loss if self.random_loss else np.nan

    def loss(self, policy: Array) -> float:
        """Σ_s V*(s) - V^π(s). It is infinite if, at discount 1, the policy never ends."""
        if np.array_equal(policy, self.policy):
            return 0
        random = np.array_equal(policy, self.mdp.uniform_policy)
        return self.random_loss if random else self._loss(policy)

    def mistakes(self, policy: Array) -> float:
        """The chance of an action that is not optimal, summed over the states."""
        return float(policy[self.advantages < 0].sum())

    def _loss(self, policy: Array) -> float:
        if never_ending(self.mdp, policy).any():
            return np.inf
        return max(float((self.best.values - evaluate(self.mdp, self.reward, policy)).sum()), 0)


def lengths_and_distance(one: Array, other: Array) -> tuple[float, float, float]:
    """The lengths of two tables, and the distance between them once each has length 1."""
    first = float(np.linalg.norm(one))
    second = float(np.linalg.norm(other))
    return first, second, float(np.linalg.norm(one / (first or 1) - other / (second or 1)))


def reward_distance(parts: Sequence[tuple[float, float, float]]) -> float:
    """A STARC metric (Skalse et al. 2024): 0 for equivalent rewards, and 2 for opposite ones.

    It is the distance between two canonical rewards of length 1, put together from each block's
    `lengths_and_distance` by |ax - by|² = (a - b)² + ab |x - y|², for unit x and y.
    """
    a, b, distance = np.array(parts).T
    a = a / (np.linalg.norm(a) or 1)
    b = b / (np.linalg.norm(b) or 1)
    return float(np.sqrt(np.sum((a - b) ** 2 + a * b * distance**2)))
