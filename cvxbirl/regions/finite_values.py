"""At discount 1, weights under which every loop costs something, so that values are finite."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from scipy.sparse.linalg import lsqr

from cvxbirl.errors import UnboundedError
from cvxbirl.model import graph
from cvxbirl.model.features import Features
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.master import Plane
from cvxbirl.optimise.solvers import INTERIOR_FIRST, attempts, solved
from cvxbirl.planning.hard import optimise
from cvxbirl.regions.optimality import slack_matrix

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class FiniteValues:
    """Values are finite if every step of every loop costs `loop_cost`."""

    problem: Problem
    prior: LogDensity
    loop_cost: float

    def starts(self) -> Iterator[Array]:
        """At discount 1, candidates for weights with finite values."""
        if self.loop_cost:
            yield from costly_loops(self.problem.features, self.prior, self.loop_cost)

    def first_finite(self, evaluate: Callable[[Array], T], fallback: Array) -> tuple[Array, T]:
        """A point of the prior to start from, and the result of evaluating it."""
        for weights in self.starts():
            try:
                return weights, evaluate(weights)
            except UnboundedError:
                continue
        try:
            return fallback, evaluate(fallback)
        except UnboundedError as error:
            raise UnboundedError(
                f"No weights that the prior allows give finite values. {error} A feature that is "
                "-1 at every step can carry that cost."
            ) from None

    @cached_property
    def _refuge(self) -> Array | None:
        return next(self.starts(), None)

    def cut(self, loop: Array) -> Plane:
        """A gaining loop's constraint, drawn a hair inside to leave room for rounding."""
        wall = Plane(0, self.problem.stacked.features.totals(loop))
        inside = 0 if self._refuge is None else min(wall(self._refuge), 0)
        return Plane(wall.height - 3e-8 * inside, wall.slope)

    def retreats(self, weights: Array) -> Iterator[Array]:
        """The weights, then points a hair further inside: an optimum often leaves a loop free."""
        problem = self.problem
        if problem.mdp.discount < 1 or self._refuge is None:
            yield weights
            return
        for share in (1e-12, 1e-10, 1e-9, 1e-8, 1e-7):
            inside = weights + share * (self._refuge - weights)
            try:
                optimise(problem.stacked.mdp, problem.stacked.features.reward(inside))
            except UnboundedError:
                continue
            yield inside


def costly_loops(features: Features, prior: LogDensity, cost: float) -> Iterator[Array]:
    """Candidates for weights that charge each step of a loop `cost`, the cheapest to find first.

    Nothing if the model has no loops, or a discount below 1.
    """
    mdp, unit = features.mdp, 1 / features.sizes
    if mdp.discount < 1:
        return
    looping = np.flatnonzero(graph.end_components(mdp.transitions, mdp.available)[0])
    if not len(looping):
        return
    rows = features.matrix[looping].multiply(unit).tocsr()
    guess = lsqr(rows, np.full(len(looping), -cost), atol=1e-10, btol=1e-10)[0]
    if (rows @ guess).max() < -1e-6 * cost and not prior.custom:
        yield from filter(prior.contains, (unit * guess * 2**power for power in range(6)))
    step, values = cp.Variable(len(unit)), cp.Variable(int((~mdp.ends).sum()))
    slack = slack_matrix(mdp)[looping] @ values - rows @ step
    goal = cp.sum(cp.minimum(slack, cost)) - 1e-6 * cp.sum_squares(step)
    constraints = [slack >= 0, *prior.constraints(0 * unit, unit, step)]
    for _, outcome in attempts(goal, constraints, INTERIOR_FIRST):
        if outcome == "solved":
            yield prior.project(unit * solved(step))
