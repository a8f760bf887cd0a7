"""Which states can reach which: questions about the pattern of the transitions alone.

`transitions` is (S*A, S), and `pairs` is an (S, A) mask of the actions that may be used.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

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
    order = np.flatnonzero((counts == 0) & entered).tolist()
    # One visit to each entry, in Python: rounds of array operations are far slower on deep graphs.
    starts = entering.indptr.data
    pairs = entering.indices.data
    owner = owners.data
    open_pairs = counts.tolist()
    closed = bytearray(len(owners))
    for state in order:
        for pair in pairs[starts[state] : starts[state + 1]]:
            if not closed[pair]:
                closed[pair] = True
                open_pairs[owner[pair]] -= 1
                if not open_pairs[owner[pair]]:
                    order.append(owner[pair])
    return np.append(np.flatnonzero((counts == 0) & ~entered), np.array(order, int))


def closed_classes(graph: Sparse) -> tuple[Array, Array]:
    """Each state's strong component in an (S, S) graph, and whether no step leaves it."""
    _, component = csgraph.connected_components(graph, connection="strong")
    source = component[entry_rows(graph)]
    target = component[graph.indices]
    return component, ~np.isin(component, source[source != target])
