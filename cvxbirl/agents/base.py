"""What every agent offers: behaviour for a reward, and from it scores, flows and simulated trips.

A subclass need only write `act`. The other methods take one goal at a time: they close the actions
that risk ending elsewhere, and act in what is left. A subclass overrides them where it has a
quicker way to serve many goals.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from cvxbirl.agents.demand import (
    DRAWN,
    Assignment,
    check_routes,
    drawn_starts,
    joined,
)
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.goals import arrivals, open_pairs
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, grouped, shares
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.sampling import check_sample_size, simulate

EVEN_ODDS = 1e-6  # log-odds below this are a tie


@dataclass(frozen=True, eq=False)
class Behaviour:
    """What an agent does for one reward."""

    values: Array  # (S,), that the agent plans by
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
        """The behaviour for an (S, A) reward, with every terminal state open."""

    def bound_for(self, mdp: MDP, reward: Array, goals: Iterable[int]) -> Iterator[Behaviour]:
        """The behaviour for each goal, with the actions closed that risk ending elsewhere."""
        for goal in goals:
            own = mdp if goal == NONE else mdp.restricted(open_pairs(mdp, goal))
            yield self.act(own, reward * own.available)

    def worth(self, mdp: MDP, reward: Array, behaviour: Behaviour) -> Array:
        """(S,): what the agent expects to get by this behaviour, which is its welfare."""
        return behaviour.values

    @property
    def details(self) -> dict[str, float]:
        """Figures of its own that were fitted, by name."""
        return {}

    def log_probabilities(self, mdp: MDP, reward: Array, demos: Demonstrations) -> Array:
        """The log-probability of each demonstrated decision, given its trajectory's goal."""
        goals, groups = grouped(demos.goals[demos.trajectory])
        chances = np.empty(len(demos.state))
        for rows, behaviour in zip(groups, self.bound_for(mdp, reward, goals)):
            chances[rows] = behaviour.policy[demos.state[rows], demos.action[rows]]
        with np.errstate(divide="ignore"):
            return np.log(chances)

    def assign(
        self, mdp: MDP, reward: Array, starts: Array, goals: Array, counts: Array
    ) -> Assignment:
        """The values and flows of `counts` trips from each of `starts` to its goal, or to NONE."""
        values = np.zeros(len(starts))
        flows = np.zeros(mdp.shape)
        for _, rows, pairs, behaviour in self._by_goal(mdp, reward, starts, goals):
            values[rows] = self.worth(mdp, reward, behaviour)[starts[rows]]
            entering = np.bincount(starts[rows], counts[rows], mdp.n_states)
            flows += Resolvent(mdp, behaviour.policy * pairs).occupancy(entering).clip(0)
        return Assignment(values, flows)

    def simulate(
        self,
        mdp: MDP,
        reward: Array,
        starts: Array,
        goals: Array,
        horizon: int,
        generator: np.random.Generator,
        noise: float = 0,
    ) -> Demonstrations:
        """A trajectory from each of `starts` to its goal, named by its place among them.

        One that starts where it ends has no decision, and is left out. With probability `noise`
        a decision is uniform over the open actions.
        """
        parts = []
        decisions = 0
        for goal, rows, pairs, behaviour in self._by_goal(mdp, reward, starts, goals):
            origins = starts[rows]
            acts = np.asarray(pairs.any(axis=1))
            drawn = origins == DRAWN
            if drawn.any():
                origins[drawn] = drawn_starts(mdp, goal, acts, drawn.sum(), generator)
            policy = shares((1 - noise) * behaviour.policy + noise * shares(1.0 * pairs))
            log = simulate(mdp, policy, origins[acts[origins]], horizon, generator)
            parts.append((rows[acts[origins]], log))
            decisions += len(log.state)
            check_sample_size(mdp, decisions, 1)
        return joined(parts, goals)

    def _by_goal(
        self, mdp: MDP, reward: Array, starts: Array, goals: Array
    ) -> Iterator[tuple[int, Array, Array, Behaviour]]:
        """Each goal that some trip must move to reach: its rows, open pairs and behaviour."""
        for goal, rows in zip(*grouped(goals)):
            pairs = open_pairs(mdp, goal)
            given = rows[starts[rows] != DRAWN]
            arrived = arrivals(mdp, goal)[starts[given]]
            has_route = arrived | pairs[starts[given]].any(axis=1)
            check_routes(mdp, starts[given], goals[given], has_route)
            if arrived.sum() < len(rows):
                yield goal, rows, pairs, next(self.bound_for(mdp, reward, [goal]))

    def in_another_model(self) -> "Agent":
        """The agent to use in a changed model: itself, unless it was fitted with its policy."""
        return self
