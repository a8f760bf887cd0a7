"""The pairs of which no margin can be asked, at discount 1.

Around a loop V cancels, so the loop's mean slack is minus its mean reward. Where that is zero
under all weights with finite values, δ >= 0 leaves each of its pairs a slack of exactly 0.
"""

import numpy as np

from cvxbirl import switches
from cvxbirl.model import graph
from cvxbirl.model.features import Features
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import SIMPLEX_FIRST, attempts, solved
from cvxbirl.regions.optimality import bellman_slack

SOLVER_ERROR = 1e-4  # in a slack that should be 0, or at least 1


def free_pairs(features: Features) -> Array:
    """(S, A): the pairs on a loop that no weights can make cost anything.

    Most such loops have no features at all, and a graph search finds them. On the others, features
    of both signs cancel, as a climb and its descent do.
    """
    mdp = features.mdp
    if mdp.discount < 1:
        return np.zeros(mdp.shape, bool)
    loops = graph.end_components(mdp.transitions, mdp.available)[0]
    rows = features.matrix[loops.ravel()]
    has_both_signs = ((rows > 0).sum(axis=0) > 0) & ((rows < 0).sum(axis=0) > 0)
    has_features = abs(rows).sum(axis=1) > 0
    can_be_charged = abs(rows) @ (1.0 * ~has_both_signs) > 0
    may_cancel = (has_features & ~can_be_charged).any()
    if may_cancel and mdp.transitions.nnz <= switches.FREE_LOOP_TRANSITIONS:
        free = _by_program(features, loops)
        if free is not None:
            return free
    featureless = loops.copy()
    featureless[loops] = ~has_features
    return graph.end_components(mdp.transitions, featureless)[0]


def _by_program(features: Features, loops: Array) -> Array | None:
    """Maximise Σ min(δ, 1) with δ >= 0, or give None if no solver can.

    Slacks can be added and scaled, so at the maximum each is at least 1 or can only be 0.
    """
    weights = cp.multiply(1 / features.sizes, cp.Variable(len(features)))
    _, slack = bellman_slack(features.mdp, features.reward(weights), loops)
    for _, outcome in attempts(cp.sum(cp.minimum(slack, 1)), [slack >= 0], SIMPLEX_FIRST):
        if outcome != "solved":
            continue
        found = solved(slack)
        is_zero = np.abs(found) < SOLVER_ERROR
        if (is_zero | (found > 1 - SOLVER_ERROR)).all():
            free = loops.copy()
            free[loops] = is_zero
            return free
    return None
