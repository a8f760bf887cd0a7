"""Scores of a recovered reward. None depends on its scale or on potential shaping."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize_scalar

from cvxbirl.agents.base import softmax_policy
from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.planning.evaluation import evaluate, stakes
from cvxbirl.planning.hard import plan
from cvxbirl.planning.soft import soft_plan


def canonical(mdp: MDP, reward: Array) -> tuple[Array, float]:
    """The reward's advantages under the uniform policy, of unit length, and their true length."""
    gains = stakes(mdp, reward)
    length = float(np.linalg.norm(gains))
    return gains / (length or 1), length


def reward_distance(mdp: MDP, one: Array, other: Array) -> float:
    """A STARC metric (Skalse et al. 2024): 0 for equivalent rewards, and 2 for opposite ones."""
    return float(np.linalg.norm(canonical(mdp, one)[0] - canonical(mdp, other)[0]))


class Truth:
    """A known reward, against which policies are judged."""

    def __init__(self, mdp: MDP, reward: Array) -> None:
        self.mdp, self.reward, self.best = mdp, reward, plan(mdp, reward)
        self._chance = self._loss(mdp.uniform_policy)

    def regret(self, policy: Array) -> float:
        """The value lost, averaged over states: 0 is optimal, and 1 as bad as acting at random."""
        return self._loss(policy) / self._chance if self._chance > 1e-10 * self._size else np.nan

    def disagreement(self, policy: Array) -> float:
        """The chance of an action that is not optimal, averaged over states."""
        worse = self.best.q < self.best.values[:, None] - 1e-9 * self._size
        return float((policy * worse).sum(axis=1)[~self.mdp.ends].mean())

    @property
    def _size(self) -> float:
        return np.abs(self.best.values).max()

    def _loss(self, policy: Array) -> float:
        return max(float((self.best.values - evaluate(self.mdp, self.reward, policy)).mean()), 0)


def calibrated_policy(mdp: MDP, reward: Array, counts: Array) -> Array:
    """The noisy agent with this reward that best predicts the training decisions.

    Every reward gets the same choice: a softmax of Q*, or soft-optimal behaviour, at any
    temperature. One random decision is mixed in beside the training ones, so none is ruled out.
    """
    unit, length = canonical(mdp, reward)
    if not length:
        return mdp.uniform_policy
    unit, slip = unit * np.sqrt(mdp.available.sum()), 1 / (counts.sum() + 1)
    q = plan(mdp, reward).q * np.sqrt(mdp.available.sum()) / length

    def mixed(policy: Array) -> Array:
        return (1 - slip) * policy + slip * mdp.uniform_policy

    families: list[Callable[[float], Array]] = [
        lambda beta: mixed(softmax_policy(mdp, beta * q)),
        lambda beta: mixed(soft_plan(mdp, beta * unit).policy),
    ]
    return min(
        (_best_temperature(family, counts) for family in families), key=lambda found: found[0]
    )[1]


def frequencies(mdp: MDP, counts: Array) -> Array:
    """The demonstrated action frequencies, with half a count added to each."""
    return shares((counts + 0.5) * mdp.available)


def held_out_scores(policy: Array, counts: Array) -> dict[str, float]:
    """How often the likeliest action was taken (ties share credit), and the log-probability."""
    likeliest = shares(
        1.0 * (policy >= policy.max(axis=1, keepdims=True) * (1 - 1e-9)) * (policy > 0)
    )
    return {
        "agreement": float(np.vdot(likeliest, counts) / counts.sum()),
        "log_likelihood": _log_likelihood(policy, counts),
    }


def _log_likelihood(policy: Array, counts: Array) -> float:
    return float(counts[counts > 0] @ np.log(policy[counts > 0]) / counts.sum())


def _best_temperature(family: Callable[[float], Array], counts: Array) -> tuple[float, Array]:
    best: list[tuple[float, Array]] = [(np.inf, counts)]

    def loss(log_beta: float) -> float:
        try:
            policy = family(np.exp(log_beta))
        except (UnboundedError, SolverError):
            return 1e6
        value = -_log_likelihood(policy, counts)
        best[0] = min(best[0], (value, policy), key=lambda found: found[0])
        return value

    grid = np.arange(-8, 11, 1.5)
    middle = grid[np.argmin([loss(point) for point in grid])]
    minimize_scalar(loss, bounds=(middle - 1.5, middle + 1.5), options={"xatol": 1e-3})
    return best[0]
