"""A problem cut into blocks of goals, so that scoring needs the memory of one block only.

Each goal has its own policy. Within a block each goal has a copy of the states, which makes the
block an ordinary model without goals.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.goals import stack
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import NONE, Array
from cvxbirl.studies.metrics import SolvedReward
from cvxbirl.studies.splits import Split, scored_decisions

# The most states in a block of several goals. Each scored reward then takes some tens of MB.
BLOCK_STATES = 50_000


@dataclass(frozen=True, eq=False)
class GoalCopies:
    """One block: a model with a copy of the states for each of some goals, and its data."""

    problem: Problem  # the whole of it
    goals: Array
    mdp: MDP  # with a copy of the states for each goal
    counts: Array  # the training decisions, in the shape of `mdp`
    members: Array  # the indices of the trajectories that are bound for these goals
    demos: Demonstrations | None  # those trajectories, each with its held-out weight
    scored: Array  # for each of their decisions, how many copies are scored
    _solved: dict[int, tuple[Array, SolvedReward]] = field(default_factory=dict)

    def under(self, reward: Array) -> SolvedReward:
        """The block under an (S, A) reward of the problem. Each reward is solved once."""
        if id(reward) not in self._solved:  # keeping the array keeps its id its own
            self._solved[id(reward)] = reward, SolvedReward(self.mdp, self.for_each_goal(reward))
        return self._solved[id(reward)][1]

    def for_each_goal(self, table: Array) -> Array:
        """An (S, A) table of the problem, repeated for each goal on the pairs that are open."""
        return np.tile(table, (len(self.goals), 1)) * self.mdp.available


def blocks(problem: Problem, split: Split) -> Iterator[GoalCopies]:
    """The blocks in turn. The first has the goals with the most training decisions."""
    demos = problem.demos
    if demos is None:
        counts = np.zeros(problem.mdp.shape) if problem.policy is None else problem.counts
        yield GoalCopies(
            problem, np.array([NONE]), problem.mdp, counts, np.arange(0), None, np.zeros(0)
        )
        return
    goals, goal_of = np.unique(demos.goals, return_inverse=True)
    decisions = np.bincount(goal_of, split.training * np.bincount(demos.trajectory))
    goals = goals[np.argsort(-decisions, kind="stable")]
    scored = scored_decisions(problem, split)
    size = max(1, BLOCK_STATES // problem.mdp.n_states)
    for begin in range(0, len(goals), size):
        chosen = np.sort(goals[begin : begin + size])
        members = np.flatnonzero(np.isin(demos.goals, chosen))
        mdp, own = (
            stack(problem.mdp, demos.select(members)) if problem.has_goals else (problem.mdp, demos)
        )
        counts = own.replace(weights=split.training[members]).counts(mdp)
        held_out = own.replace(weights=split.testing[members])
        copies = held_out.copies * scored[np.isin(demos.trajectory, members)]
        yield GoalCopies(problem, chosen, mdp, counts, members, held_out, copies)
