"""Which states can reach which: questions about the pattern of the transitions alone.

`transitions` is (S*A, S), and `pairs` is an (S, A) mask of the actions that may be used.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from cvxbirl.numerics.arrays import Array, Sparse, entry_rows


def mixture(policy: Array) -> Sparse:
    """E^π, (S, S*A): averages a quantity on pairs over each state's action probabilities."""
    used = np.flatnonzero(policy).astype(np.int32)
    starts = np.searchsorted(used, np.arange(0, policy.size + 1, policy.shape[1]))
    data = policy.ravel()[used].astype(float)
    return sp.csr_array((data, used, starts.astype(np.int32)), shape=(len(policy), policy.size))


def moves(transitions: Sparse, pairs: Array) -> Sparse:
    """The (S, S) graph of single steps."""
    return mixture(pairs > 0) @ transitions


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
