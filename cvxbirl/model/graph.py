"""Which states can reach which: questions about the pattern of the transitions alone.

`transitions` is (S*A, S), and `pairs` is an (S, A) mask of the actions that may be used.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from cvxbirl import switches
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows


def policy_matrix(policy: Array) -> Sparse:
    """E^π, (S, S*A): averages a quantity on pairs over each state's action probabilities."""
    used = np.flatnonzero(policy).astype(np.int32)
    starts = np.searchsorted(used, np.arange(0, policy.size + 1, policy.shape[1]))
    data = policy.ravel()[used].astype(float)
    return sp.csr_array((data, used, starts.astype(np.int32)), shape=(len(policy), policy.size))


def moves(transitions: Sparse, pairs: Array) -> Sparse:
    """The (S, S) graph of single steps."""
    return policy_matrix(pairs > 0) @ transitions


def distances(graph: Sparse | sp.csc_array, sources: Array) -> Array:
    """Fewest steps from the masked states to each state; infinite where there is no path."""
    if not sources.any():
        return np.full(len(sources), np.inf)
    return csgraph.dijkstra(graph, indices=np.flatnonzero(sources), unweighted=True, min_only=True)


def reached(transitions: Sparse, pairs: Array, sources: Array) -> Array:
    """The states that can follow the masked ones, themselves included."""
    return np.isfinite(distances(moves(transitions, pairs), sources))


def reaching(graph: Sparse, targets: Array) -> Array:
    """The states from which an (S, S) graph has a path to the masked ones, themselves included."""
    return targets if targets.all() else np.isfinite(distances(graph.T, targets))


def steps_to(transitions: Sparse, pairs: Array, targets: Array) -> Array:
    """Fewest steps from each state to the masked ones."""
    return distances(moves(transitions, pairs).T, targets)


def towards(transitions: Sparse, pairs: Array, targets: Array) -> Array:
    """In each state, the action most likely to move nearer the targets; -1 if there is none."""
    steps = steps_to(transitions, pairs, targets)
    rows = entry_rows(transitions)
    nearer = steps[transitions.indices] < steps[rows // pairs.shape[1]]
    chance = np.bincount(rows, transitions.data * nearer, pairs.size).reshape(pairs.shape) * pairs
    return np.where(chance.any(axis=1), chance.argmax(axis=1), -1)


def end_components(transitions: Sparse, pairs: Array) -> tuple[Array, Array]:
    """The pairs that some policy can repeat for ever, and each state's component number."""
    rows = entry_rows(transitions)
    sources = rows // pairs.shape[1]
    pairs = pairs.copy()
    while True:
        _, component = csgraph.connected_components(moves(transitions, pairs), connection="strong")
        leaving = rows[component[sources] != component[transitions.indices]]
        if not pairs.flat[leaving].any():
            return pairs, component
        pairs.flat[leaving] = False
        pairs = lasting(transitions, pairs)  # or a long chain would lose one state in each round


def lasting(transitions: Sparse, pairs: Array) -> Array:
    """The pairs after which some policy can keep to the masked ones for ever."""
    rows = np.flatnonzero(pairs)
    gone = np.zeros(len(pairs))
    gone[forced_order(rows // pairs.shape[1], transitions[rows])] = 1
    return pairs & (transitions @ gone == 0).reshape(pairs.shape)


def forced_order(owners: Array, outcomes: Sparse) -> Array:
    """The states from which every policy may come to a state that has no pair.

    They are in an order in which each pair has a successor before its own state.

    Args:
        owners: (P,), the state of each pair.
        outcomes: (P, S), its successors.
    """
    entering = outcomes.tocsc()
    counts = np.bincount(owners, minlength=outcomes.shape[1])
    entered = np.diff(entering.indptr) > 0
    order = np.empty(len(counts), np.int64)
    known = np.flatnonzero((counts == 0) & entered)
    order[: len(known)] = known
    unentered = np.flatnonzero((counts == 0) & ~entered)
    arrays = entering.indptr, entering.indices, owners, counts, np.zeros(len(owners), bool), order
    # One visit to each entry, in a loop: rounds of array operations are far slower on deep graphs.
    if outcomes.nnz > switches.COMPILED_SEARCH:
        length = _compiled_extend()(*arrays, len(known))
    else:  # Python indexes memory views faster than arrays
        views: list[Any] = [*(array.data for array in arrays), len(known)]
        length = _extend(*views)
    return np.append(unentered, order[:length])


def _extend(
    starts: Any, pairs: Any, owners: Any, open_pairs: Any, closed: Any, order: Any, length: int
) -> int:
    """Add to `order` each state whose every pair may enter an earlier one. Returns its length."""
    at = 0
    while at < length:
        state = order[at]
        at += 1
        for pair in pairs[starts[state] : starts[state + 1]]:
            if not closed[pair]:
                closed[pair] = True
                open_pairs[owners[pair]] -= 1
                if not open_pairs[owners[pair]]:
                    order[length] = owners[pair]
                    length += 1
    return length


@cache
def _compiled_extend() -> Callable[..., int]:
    from cvxbirl.numerics.compiling import compiled

    return compiled(_extend)


def closed_classes(graph: Sparse) -> tuple[Array, Array]:
    """Each state's strong component in an (S, S) graph, and whether no step leaves it."""
    _, component = csgraph.connected_components(graph, connection="strong")
    source = component[entry_rows(graph)]
    target = component[graph.indices]
    return component, ~np.isin(component, source[source != target])
