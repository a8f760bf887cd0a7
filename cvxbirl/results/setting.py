"""An agent, a model and a reward together: all that behaviour depends on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cvxbirl.agents.base import Agent, Behaviour
from cvxbirl.agents.demand import Assignment, check_goals
from cvxbirl.model.checks import indices
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, grouped
from cvxbirl.planning.sampling import check_sample_size


@dataclass(frozen=True, eq=False)
class Setting:
    """An agent, with the model and the (S, A) reward that it acts on."""

    agent: Agent
    mdp: MDP
    reward: Array

    def behaviour(self, goal: int | None = None) -> Behaviour:
        """Of a trip that is bound for this goal. With None, every end is open."""
        goals = [NONE] if goal is None else indices([goal], self.mdp.n_states, "goal")
        check_goals(self.mdp, np.asarray(goals))
        return next(self.agent.bound_for(self.mdp, self.reward, goals))

    def by_goal(self, demos: Demonstrations) -> Iterator[tuple[Array, Behaviour]]:
        """For each goal, the rows of the decisions bound for it, and the behaviour."""
        goals, rows = grouped(demos.goals[demos.trajectory])
        return zip(rows, self.agent.bound_for(self.mdp, self.reward, goals))

    def log_probabilities(self, demos: Demonstrations) -> Array:
        """Of each demonstrated action."""
        return self.agent.log_probabilities(self.mdp, self.reward, demos)

    def assign(self, starts: Array, goals: Array, counts: Array) -> Assignment:
        """Each entry's value, and the flows of all. A goal of NONE leaves every end open."""
        check_goals(self.mdp, goals)
        return self.agent.assign(self.mdp, self.reward, starts, goals, counts)

    def simulate(
        self, starts: Array, goals: Array, horizon: int, generator: np.random.Generator
    ) -> Demonstrations:
        """A trajectory of at most `horizon` decisions from each start, bound for its goal."""
        check_goals(self.mdp, goals)
        check_sample_size(self.mdp, len(starts), horizon)
        return self.agent.simulate(self.mdp, self.reward, starts, goals, horizon, generator)
