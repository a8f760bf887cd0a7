"""What every agent offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from cvxbirl.model.demonstrations import NONE
from cvxbirl.model.goals import open_pairs
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.soft import softmax

EVEN_ODDS = 1e-6  # log-odds below this are a tie


@dataclass(frozen=True, eq=False)
class Behaviour:
    """What an agent does for one reward."""

    values: Array  # (S,), the agent's own
    q: Array  # (S, A), what it compares; minus infinity where an action is closed
    policy: Array  # (S, A)
    resolution: float = EVEN_ODDS  # smaller differences in q mean nothing

    def ties(self, states: Array) -> Array:
        """Whether all open actions tie, in each of these states."""
        q = self.q[states]
        return q.max(axis=1) - np.where(q > -np.inf, q, np.inf).min(axis=1) <= self.resolution


class Agent(ABC):
    """A way to turn a reward into behaviour. Each likelihood assumes one."""

    @abstractmethod
    def act(self, mdp: MDP, reward: Array) -> Behaviour:
        """For an (S, A) reward, with every terminal state open."""

    def bound_for(self, mdp: MDP, reward: Array, goals: Iterable[int]) -> Iterator[Behaviour]:
        """For each goal in turn, with the actions closed that risk ending elsewhere."""
        for goal in goals:
            own = mdp if goal == NONE else mdp.restricted(open_pairs(mdp, goal))
            yield self.act(own, reward * own.available)

    def in_another_model(self) -> "Agent":
        """Itself, unless it was fitted together with its policy."""
        return self


def softmax_policy(mdp: MDP, q: Array) -> Array:
    return softmax(q)[0] * mdp.available
