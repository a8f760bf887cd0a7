"""Long-run shares: the limit of (1/n) Σ_t start·Pᵗ, which exists for every finite chain.

The chain is sure to end or to enter a closed class of states. Within a class, the shares are
proportional to the visits between two returns to any one of its states. So two sparse solves
serve periodic and reducible chains alike. Both count moves to other states, and a stay is
weighted in afterwards, since 1 - P(s,s) would lose a small chance of leaving.
"""

from contextlib import suppress

import numpy as np
from scipy.sparse import csgraph

from cvxbirl.errors import SolverError
from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, compressed, entry_rows, with_data
from cvxbirl.planning.elimination import expected_visits
from cvxbirl.planning.linear import Resolvent

NEGLIGIBLE = 1e-290  # a smaller chance has no reciprocal to speak of
SWEEPS = 30  # of the chain, to find a state in each class that is often visited
MAX_MOVES = 1e10  # before a stop; past it an ordinary solve keeps fewer than six digits


def long_run(mdp: MDP, policy: Array, start: Array) -> Array:
    """(S, A), for action probabilities and (S,) starts. What reaches an end drops out."""
    chain = graph.mixture(policy) @ mdp.transitions
    moving = (entry_rows(chain) != chain.indices) & (chain.data > NEGLIGIBLE)
    moves = compressed(with_data(chain, chain.data * moving))
    reached = np.flatnonzero(np.isfinite(graph.distances(moves, start > 0)))
    shares = np.zeros(mdp.n_states)
    shares[reached] = _limit(moves[reached][:, reached], start[reached], mdp.ends[reached])
    return shares[:, None] * policy


def _limit(moves: Sparse, start: Array, ends: Array) -> Array:
    leaving, source = moves.sum(axis=1), entry_rows(moves)
    jumps = with_data(moves, moves.data / leaving[source])
    count, classes = csgraph.connected_components(jumps, connection="strong")
    recurrent = ~np.isin(classes, classes[source[classes[source] != classes[jumps.indices]]])
    if ends[recurrent].all():
        return np.zeros(len(start))
    entering = 1.0 * recurrent
    if len(np.unique(classes[recurrent])) > 1:
        entering *= start + _visits(jumps, recurrent, start) @ jumps
    masses = np.bincount(classes, entering, count) * start.sum() / entering.sum()
    anchors = _busiest(jumps, classes) & recurrent
    time = 1.0 * anchors + _visits(jumps, anchors | ~recurrent, anchors @ jumps)
    time /= np.where(leaving > 0, leaving, 1)
    totals = np.bincount(classes, time, count)
    return time * (masses / np.where(totals > 0, totals, 1))[classes] * ~ends


def _busiest(jumps: Sparse, classes: Array) -> Array:
    """A mask with one state of each class, to which the chain soon returns."""
    crowd = np.ones(len(classes))
    for _ in range(SWEEPS):
        crowd = (crowd + crowd @ jumps) / 2
    order = np.argsort(-crowd, kind="stable")
    mask = np.zeros(len(classes), bool)
    mask[order[np.unique(classes[order], return_index=True)[1]]] = True
    return mask


def _visits(jumps: Sparse, stops: Array, start: Array) -> Array:
    """The expected visits to each state before the first of the masked stops."""
    if stops.all():
        return np.zeros(len(stops))
    with suppress(SolverError):
        resolvent = Resolvent(MDP(jumps, 1, terminal=stops), np.zeros(len(stops), int))
        lengths = resolvent.solve(np.ones(len(stops)), accuracy=1e-3)
        if 0 < lengths.min() <= lengths.max() < MAX_MOVES:
            return resolvent.occupancy(start)[:, 0].clip(0)
    visits, rows = np.zeros(len(stops)), jumps[~stops]
    found = expected_visits(rows[:, ~stops], rows @ stops, start[~stops])
    if found is None:
        raise SolverError(
            f"The long run is out of reach: the agent takes over {MAX_MOVES:.0e} steps to pass "
            "between some states. Use `flows`, or `sample` with the horizon that matters."
        )
    visits[~stops] = found
    return visits
