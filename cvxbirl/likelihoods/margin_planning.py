"""Maximum margin planning (Ratliff, Bagnell and Zinkevich 2006), with a loss for each trajectory.

    f(w) = mean over trajectories of  return - V*(start; R + loss).

The loss pays a rival for leaving the trajectory, so f is greatest when each trajectory beats every
rival by that rival's loss. f is concave, and one plan for each trajectory gives a plane above it.
lessons.py reads the starts, goals and losses from the data, and rivals.py and table_rivals.py make
the plans.
"""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from cvxbirl.agents.shortest_routes import ShortestRoutes
from cvxbirl.errors import InputError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.convex_form import MAX_PROGRAM, ConvexForm
from cvxbirl.likelihoods.lessons import Lessons
from cvxbirl.likelihoods.objectives import Objective
from cvxbirl.likelihoods.rivals import PlannedRivals, RouteRivals
from cvxbirl.likelihoods.table_rivals import TableRivals
from cvxbirl.likelihoods.value_gap import likely_sizes
from cvxbirl.model.checks import positive
from cvxbirl.model.problem import Problem
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.concave import Plane
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.priors import Gaussian
from cvxbirl.regions.optimality import bellman_slack

MAX_ENTRIES = 10_000_000  # of features, in all the copies of one program; each takes 280 bytes
PENALTY = 1e-3  # λ. A much larger one buys small weights by giving up the margins.
REWARD_PER_LOSS = 5  # the likely size of a reward that meets its margins, where a search begins


@dataclass(frozen=True, repr=False)
class MarginPlanning(Likelihood):
    """Minus the mean by which a trajectory's best rival beats it, with that rival's loss added.

    Args:
        loss: what a rival is paid for each action. A number, or an (S, A) array, is paid wherever
            the rival leaves the trajectory. For a loss of your own, give an (S, A) array for each
            trajectory: in a list, or as a function of its rows of (state, action).
    """

    default_prior = Gaussian(PENALTY**-0.5)
    loss: Any = 1

    def __post_init__(self) -> None:
        if isinstance(self.loss, Real | str | None):
            positive(self.loss, "MarginPlanning: loss", or_zero=True)

    def objective(self, problem: Problem) -> MarginForm:
        return MarginForm(problem, Lessons.of(problem, self.loss))

    def __repr__(self) -> str:
        if isinstance(self.loss, Real):
            return f"MarginPlanning(loss={self.loss})"
        return f"MarginPlanning(loss={getattr(self.loss, '__name__', 'given')})"


class MarginForm(Objective, ConvexForm):
    """f for one problem, as a program and as an oracle of planes."""

    agent = ShortestRoutes()

    def __init__(self, problem: Problem, lessons: Lessons) -> None:
        self.problem = problem
        self.lessons = lessons
        self.expert = problem.features.totals(lessons.visits)
        self.loop_cost = 1 + lessons.ceiling.max()
        self.planned = PlannedRivals(lessons)
        self.rivals: PlannedRivals | RouteRivals | TableRivals = self.planned
        if RouteRivals.suits(lessons):
            self.rivals = RouteRivals(self.planned)
        elif TableRivals.suits(lessons):
            self.rivals = TableRivals(lessons)
        self.oracle = self.evaluate
        # With more weights than pairs, the copies share one reward and repeat no row of features.
        self.shares_reward = len(problem.features) > problem.mdp.available.size
        self.plans_only = self.n_transitions > MAX_PROGRAM or self.n_entries > MAX_ENTRIES

    @property
    def n_transitions(self) -> int:
        return len(self.lessons) * self.problem.mdp.transitions.nnz

    @property
    def n_entries(self) -> int:
        return self.problem.features.matrix.nnz * (1 if self.shares_reward else len(self.lessons))

    def program(self, weights: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
        """Maximise return - V(start) with δ >= loss, in a copy of the model for each lesson."""
        if self.plans_only:
            raise InputError(
                f"As one program, mmp copies the model for each trajectory, and its "
                f"{self.n_transitions:,} transitions and {self.n_entries:,} entries of features "
                f"are past the limit of {MAX_PROGRAM:,} or {MAX_ENTRIES:,}. Use "
                'optimiser="regions", which only plans.'
            )
        objective = self.expert @ weights
        flat = self.problem.features.matrix @ weights
        constraints = []
        if self.shares_reward:
            shared = cp.Variable(flat.shape)
            constraints.append(shared >= flat)  # a higher one would only help the rivals
            flat = shared
        for copies in self.planned.batches():
            reward = cp.reshape(flat[copies.originals], copies.mdp.shape, order="C")
            values, slack = bellman_slack(copies.mdp, reward)
            objective -= copies.start @ values
            constraints.append(slack >= copies.loss[copies.mdp.available])
        return objective, constraints

    def evaluate(self, weights: Array, accuracy: float = 0) -> tuple[float, Plane]:
        """f, and the plane above it that holds the best rivals fixed.

        Raises:
            OutsideDomain: at discount 1, if a loop gains with its loss. It holds the cut.
        """
        features = self.problem.features
        visits, loss = self.rivals.best(features, weights)
        slope = self.expert - features.totals(visits)
        terms = (visits + self.lessons.visits).ravel() @ abs(features.matrix)
        slope[np.abs(slope) < rounding.OF_A_SUM * terms] = 0
        plane = Plane(-loss, slope)
        return plane(weights), plane

    def scales(self, prior: LogDensity) -> tuple[Array, float]:
        sizes = self.problem.trimmed_features.sizes
        return likely_sizes(sizes, prior, self.link, REWARD_PER_LOSS * self.lessons.ceiling.max())

    def on(self, problem: Problem) -> MarginForm:
        return MarginForm(problem, self.lessons)
