"""At discount 1, weights under which every loop costs something, so that values are finite."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse.linalg import lsqr

from cvxbirl.model import graph
from cvxbirl.model.features import Features
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import INTERIOR_FIRST, attempts, solved
from cvxbirl.regions.optimality import slack_matrix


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
