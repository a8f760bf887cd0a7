"""A fitted agent in a model: the fitted one, or another."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cvxbirl.agents.base import Agent, Behaviour
from cvxbirl.errors import InputError
from cvxbirl.model.checks import indices
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array


@dataclass(frozen=True, eq=False)
class Setting:
    """An agent, with the model and the (S, A) reward that it acts on."""

    agent: Agent
    mdp: MDP
    reward: Array

    def behaviour(self, goal: int | None = None) -> Behaviour:
        if goal is not None and not self.mdp.ends[indices(goal, self.mdp.n_states, "goal")]:
            raise InputError(f'goal: "{self.mdp.states[goal]}" is not a terminal state.')
        return next(self.agent.bound_for(self.mdp, self.reward, [NONE if goal is None else goal]))

    def by_goal(self, demos: Demonstrations) -> Iterator[tuple[Array, Behaviour]]:
        """For each goal, the rows of the decisions bound for it, and the behaviour."""
        goals, group = np.unique(demos.goals, return_inverse=True)
        group = group[demos.trajectory]
        rows = np.split(np.argsort(group, kind="stable"), np.cumsum(np.bincount(group))[:-1])
        return zip(rows, self.agent.bound_for(self.mdp, self.reward, goals))

    def log_probabilities(self, demos: Demonstrations) -> Array:
        """Of each demonstrated action."""
        chances = np.empty(len(demos.state))
        for rows, behaviour in self.by_goal(demos):
            chances[rows] = behaviour.policy[demos.state[rows], demos.action[rows]]
        with np.errstate(divide="ignore"):
            return np.log(chances)
