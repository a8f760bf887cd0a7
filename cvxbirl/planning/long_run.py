"""Long-run shares: the limit of (1/n) Σ_t start·Pᵗ, which exists for every finite chain.

The chain is sure to end or to enter a closed class of states. Within a class, the shares are
proportional to the visits between two returns to any one of its states. So two sparse solves
serve periodic and reducible chains alike. Both count moves to other states, and a stay is
weighted in afterwards, since 1 - P(s,s) would lose a small chance of leaving. Visits are kept as
logarithms, since one *well*, a set of states that is slow to leave, may hold more than the largest
float times as much as another.
"""

from contextlib import suppress

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, compressed, entry_rows, with_data
from cvxbirl.planning.elimination import log_visits
from cvxbirl.planning.linear import Resolvent

NEGLIGIBLE = 1e-290  # a move with a smaller chance is dropped, since dividing by it could overflow
SWEEPS = 30  # the steps that `_crowd_soon` takes, to find a much visited state in each class
LONG_TIME = 1e8  # the horizon of `_crowd_at_length`: enough to drift along any chain
ROUGHLY = 1e-3  # the accuracy of a solve that only guides the next
MAX_MOVES = 1e10  # if a stop takes longer, a solve keeps under six digits, so states are eliminated


def long_run(mdp: MDP, policy: Array, start: Array) -> Array:
    """The long-run share of time on each pair, (S, A), for action probabilities and (S,) starts.

    What reaches an end drops out.
    """
    chain = graph.policy_matrix(policy) @ mdp.transitions
    moving = (entry_rows(chain) != chain.indices) & (chain.data > NEGLIGIBLE)
    moves = compressed(with_data(chain, chain.data * moving))
    reached = np.flatnonzero(np.isfinite(graph.distances(moves, start > 0)))
    shares = np.zeros(mdp.n_states)
    shares[reached] = _limit(moves[reached][:, reached], start[reached], mdp.ends[reached])
    return shares[:, None] * policy


@np.errstate(divide="ignore")  # the logarithm of no visits
def _limit(moves: Sparse, start: Array, ends: Array) -> Array:
    """The long-run share of each state, given the chances of the moves to other states."""
    leaving = moves.sum(axis=1)
    source = entry_rows(moves)
    jumps = with_data(moves, moves.data / leaving[source])
    classes, recurrent = graph.closed_classes(jumps)
    if ends[recurrent].all():
        return np.zeros(len(start))
    masses = _masses(jumps, classes, recurrent, start)
    log_time = _log_returns(jumps, classes, recurrent) - np.log(np.where(leaving > 0, leaving, 1))
    peaks = np.zeros(len(masses))
    np.maximum.at(peaks, classes, log_time)
    time = np.exp(log_time - peaks[classes])
    totals = np.bincount(classes, time)
    return time * (masses / np.where(totals > 0, totals, 1))[classes] * ~ends


def _masses(jumps: Sparse, classes: Array, recurrent: Array, start: Array) -> Array:
    """How much of the start comes to each class for good."""
    entering = 1.0 * recurrent
    if len(np.unique(classes[recurrent])) > 1:
        visits = _visits_by_solving(jumps, recurrent, start)
        if visits is None:
            visits = _visits_by_elimination(jumps, recurrent, start)
        arrives = recurrent[jumps.indices]
        flows = np.exp(visits[entry_rows(jumps)[arrives]] + np.log(jumps.data[arrives]))
        entering *= start + np.bincount(jumps.indices[arrives], flows, len(start))
    return np.bincount(classes, entering) * start.sum() / entering.sum()


def _log_returns(jumps: Sparse, classes: Array, recurrent: Array) -> Array:
    """The logarithm of each state's visits between two returns to one state of its class.

    An ordinary solve needs a state to which the chain soon returns from anywhere.
    """
    for crowding in (_crowd_soon, _crowd_at_length):
        anchors = _busiest(crowding(jumps), classes) & recurrent
        visits = _visits_by_solving(jumps, anchors | ~recurrent, anchors @ jumps)
        if visits is not None:
            return np.where(anchors, 0, visits)
    return np.where(
        anchors, 0, _visits_by_elimination(jumps, anchors | ~recurrent, anchors @ jumps)
    )


def _crowd_soon(jumps: Sparse) -> Array:
    """Where an even crowd gathers in a few moves. That is cheap, but may be a shallow well."""
    arrivals = jumps.T
    crowd = np.ones(jumps.shape[0])
    for _ in range(SWEEPS):
        crowd = (crowd + arrivals @ crowd) / 2
    return crowd


def _crowd_at_length(jumps: Sparse) -> Array:
    """Where an even crowd spends a very long time."""
    mdp = MDP(jumps, 1 - 1 / LONG_TIME, terminal=np.diff(jumps.indptr) == 0)
    resolvent = Resolvent(mdp, np.zeros(mdp.n_states, int))
    return resolvent.occupancy(np.ones(mdp.n_states), ROUGHLY)[:, 0]


def _busiest(crowd: Array, classes: Array) -> Array:
    """A mask with the most crowded state of each class."""
    order = np.argsort(-crowd, kind="stable")
    mask = np.zeros(len(classes), bool)
    mask[order[np.unique(classes[order], return_index=True)[1]]] = True
    return mask


def _visits_by_solving(jumps: Sparse, stops: Array, start: Array) -> Array | None:
    """The logarithm of each state's visits before a masked stop. None if they are too many."""
    if stops.all():
        return np.full(len(stops), -np.inf)
    with suppress(SolverError):
        resolvent = Resolvent(MDP(jumps, 1, terminal=stops), np.zeros(len(stops), int))
        lengths = resolvent.steps(ROUGHLY)
        if 0 < lengths.min() <= lengths.max() < MAX_MOVES:
            return np.log(resolvent.occupancy(start)[:, 0].clip(0))
    return None


def _visits_by_elimination(jumps: Sparse, stops: Array, start: Array) -> Array:
    """As `_visits_by_solving`, however many the visits are."""
    rows = jumps[~stops]
    found = log_visits(rows[:, ~stops], rows @ stops, start[~stops])
    if found is None:
        raise SolverError(
            f"The long run is out of reach: the agent takes over {MAX_MOVES:.0e} steps to pass "
            "between some states, and the model is too large and interlinked to work that out. "
            "Use `flows`, or `sample` with the horizon that matters."
        )
    visits = np.full(len(stops), -np.inf)
    visits[~stops] = found
    return visits
