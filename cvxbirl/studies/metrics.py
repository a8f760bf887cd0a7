"""Scores against a known reward. None depends on a reward's scale or on potential shaping."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import never_ending
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.evaluation import evaluate, stakes
from cvxbirl.planning.hard import Plan, optimise

TIE = 1e-9  # a difference below this share of the largest value is rounding


class Truth:
    """A known (S, A) reward, against which policies are judged."""

    def __init__(self, mdp: MDP, reward: Array) -> None:
        self.mdp, self.reward, self.best = mdp, reward, best_plan(mdp, reward)

    def regret(self, policy: Array) -> float:
        """The value lost: 0 is optimal, and 1 as bad as acting at random."""
        return self.loss(policy) / self.random_loss if self.random_loss else np.nan

    def loss(self, policy: Array) -> float:
        """Σ_s V*(s) - V^π(s). It is infinite if, at discount 1, the policy never ends."""
        if never_ending(self.mdp, policy).any():
            return np.inf
        return max(float((self.best.values - evaluate(self.mdp, self.reward, policy)).sum()), 0)

    def mistakes(self, policy: Array) -> float:
        """The chance of an action that is not optimal, summed over the states."""
        return float(policy[self.advantages < 0].sum())

    @cached_property
    def random_loss(self) -> float:
        return self.loss(self.mdp.uniform_policy) if self.advantages.any() else 0

    @cached_property
    def advantages(self) -> Array:
        return optimal_advantages(self.best)

    @cached_property
    def canonical(self) -> Array:
        return canonical(self.mdp, self.reward)


def best_plan(mdp: MDP, reward: Array) -> Plan:
    """`plan` without the error bound at discount 1, which would double its cost."""
    return Plan(*optimise(mdp, reward), mdp, reward)


def optimal_advantages(plan: Plan) -> Array:
    """Q* - V*, (S, A): zero for the best actions, their ties and the unavailable ones."""
    advantages = np.where(plan.mdp.available, plan.q - plan.values[:, None], 0)
    return np.where(advantages < -TIE * np.abs(plan.values).max(), advantages, 0)


def canonical(mdp: MDP, reward: Array) -> Array:
    """The reward's advantages under the random policy, which no shaping changes."""
    return stakes(mdp, reward)


def lengths_and_distance(one: Array, other: Array) -> tuple[float, float, float]:
    """The lengths of two tables, and the distance between them once each has length 1."""
    first, second = float(np.linalg.norm(one)), float(np.linalg.norm(other))
    return first, second, float(np.linalg.norm(one / (first or 1) - other / (second or 1)))


def reward_distance(parts: Sequence[tuple[float, float, float]]) -> float:
    """A STARC metric (Skalse et al. 2024): 0 for equivalent rewards, and 2 for opposite ones.

    It is the distance between two canonical rewards of length 1, put together from each block's
    `lengths_and_distance` by |ax - by|² = (a - b)² + ab |x - y|², for unit x and y.
    """
    a, b, distance = np.array(parts).T
    a, b = a / (np.linalg.norm(a) or 1), b / (np.linalg.norm(b) or 1)
    return float(np.sqrt(np.sum((a - b) ** 2 + a * b * distance**2)))
