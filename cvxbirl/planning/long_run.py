"""Long-run shares: the limit of (1/n) Σ_t start·Pᵗ, which exists for every finite chain.

The chain is sure to end or to enter a closed class of states. Within a class, the shares are
proportional to the visits between two returns to any one of its states. So two sparse solves
serve periodic and reducible chains alike. Both count moves to other states, and a stay is
weighted in afterwards, since 1 - P(s,s) would lose a small chance of leaving. Visits are kept as
logarithms, since one *well*, a set of states that is slow to leave, may hold more than the largest
float times as much as another.

With several wells a return takes too long for a solve to keep its digits. A state in each well
then cuts the walk into short pieces, and only the chain among those few is left to elimination.py.
If that fails too, every state is eliminated, which is exact but slow.
"""

from contextlib import suppress

import numpy as np
import scipy.sparse as sp
from scipy.special import logsumexp

from cvxbirl.errors import SolverError
from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, compressed, entry_rows, top_indices, with_data
from cvxbirl.planning.elimination import log_visits
from cvxbirl.planning.linear import Resolvent

NEGLIGIBLE = 1e-290  # a move with a smaller chance is dropped, since dividing by it could overflow
SWEEPS = 30  # the steps that `_crowd_soon` takes, to find a much visited state in each class
LONG_TIME = 1e8  # the horizon of `_crowd_at_length`: enough to drift along any chain
SETTLING_TIME = 1e3  # enough to sink into a well, and too short to leave a deep one
MAX_WELLS = 50  # each takes a solve, and a number for every state
ROUGHLY = 1e-3  # the accuracy of a solve that only guides the next
MAX_MOVES = 1e10  # if a stop takes longer, a solve keeps under six digits, so states are eliminated
MAX_ITERATED_MOVES = 1e7  # likewise for an iterative solve, which gives way to factors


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
            visits = _visits_among_wells(jumps, recurrent, start)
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
    return np.where(anchors, 0, _visits_among_wells(jumps, anchors | ~recurrent, anchors @ jumps))


def _crowd_soon(jumps: Sparse) -> Array:
    """Where an even crowd gathers in a few moves. That is cheap, but may be a shallow well."""
    arrivals = jumps.T
    crowd = np.ones(jumps.shape[0])
    for _ in range(SWEEPS):
        crowd = (crowd + arrivals @ crowd) / 2
    return crowd


def _crowd_at_length(jumps: Sparse, moves: float = LONG_TIME) -> Array:
    """Where an even crowd spends so many moves."""
    mdp = MDP(jumps, 1 - 1 / moves, terminal=np.diff(jumps.indptr) == 0)
    resolvent = Resolvent(mdp, np.zeros(mdp.n_states, int))
    return resolvent.occupancy(np.ones(mdp.n_states), ROUGHLY)[:, 0]


def _busiest(crowd: Array, classes: Array) -> Array:
    """A mask with the most crowded state of each class."""
    order = np.argsort(-crowd, kind="stable")
    mask = np.zeros(len(classes), bool)
    mask[order[np.unique(classes[order], return_index=True)[1]]] = True
    return mask


def _stopped(jumps: Sparse, stops: Array) -> tuple[Resolvent, float] | None:
    """The chain that ends at the masked stops, and its most expected moves. None if too many."""
    with suppress(SolverError):
        resolvent = Resolvent(MDP(jumps, 1, terminal=stops), np.zeros(len(stops), int))
        lengths = resolvent.steps(ROUGHLY)
        if 0 < lengths.min() <= lengths.max() < MAX_MOVES:
            return resolvent, lengths.max()
    return None


def _visits_by_solving(jumps: Sparse, stops: Array, start: Array) -> Array | None:
    """The logarithm of each state's visits before a masked stop. None if they are too many."""
    if stops.all():
        return np.full(len(stops), -np.inf)
    stopped = _stopped(jumps, stops)
    if stopped is None:
        return None
    resolvent, length = stopped
    if length > MAX_ITERATED_MOVES and resolvent.factors_cheaply:
        resolvent.factor()
    return np.log(resolvent.occupancy(start)[:, 0].clip(0))


def _visits_among_wells(jumps: Sparse, stops: Array, start: Array) -> Array:
    """As `_visits_by_solving`, however many the visits are."""
    wells = _wells(jumps, stops)
    cuts = stops.copy()
    cuts[wells] = True
    stopped = None if cuts.all() else _stopped(jumps, cuts)
    if stopped is None or not stopped[0].factors_cheaply:
        return _visits_by_elimination(jumps, stops, start)
    # A column for the walk out of each well, and one from the start. Factors keep the digits of
    # even the least chance, unless it underflows.
    pieces = stopped[0].factor()(np.column_stack([jumps[wells].T.toarray(), start]), True)
    if pieces.min() < 0 or pieces[pieces > 0].min(initial=1) * jumps.data.min() < NEGLIGIBLE:
        return _visits_by_elimination(jumps, stops, start)
    between = pieces[wells, :-1].T * (1 - np.eye(len(wells)))
    stopping = pieces[stops, :-1].sum(axis=0)
    at_wells = log_visits(sp.csr_array(between), stopping, pieces[wells, -1])
    assert at_wells is not None
    visits = logsumexp(np.log(pieces) + np.append(at_wells, 0), axis=1)
    visits[wells] = at_wells
    return np.where(stops, -np.inf, visits)


def _wells(jumps: Sparse, stops: Array) -> Array:
    """The states that a crowd fills more than any that they lead to; the fullest few of them."""
    crowd = _crowd_at_length(jumps, SETTLING_TIME)
    fuller = entry_rows(jumps)[crowd[jumps.indices] > crowd[entry_rows(jumps)]]
    peaks = np.flatnonzero(~stops & (np.bincount(fuller, minlength=len(stops)) == 0))
    return peaks[top_indices(crowd[peaks], MAX_WELLS)]


def _visits_by_elimination(jumps: Sparse, stops: Array, start: Array) -> Array:
    """As `_visits_among_wells`, however many the wells and however small the chances."""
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
