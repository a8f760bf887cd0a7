"""Features with their outliers trimmed: huge values on what the expert never does.

A closed link is often priced at 9999 instead of removed. That changes no behaviour, but it swamps
any mean over the model, such as the reward's norm or the scale of a weight. So those means replace
it by its feature's median.

Sort a feature's distances from its median. Outliers lie past every demonstrated distance, and
beyond a gap across which the distance grows at least twentyfold. A rule by spreads from the median
would not do: it erases a goal's reward, and the peaks of bump features.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.features import Features
from cvxbirl.numerics.arrays import NONE, Array, Sparse, compressed

GAP = 20  # the least ratio of neighbouring distances that sets outliers apart
# A feature with more such gaps than this past its demonstrated values, or among them, fades away by
# orders of magnitude, as a narrow bump does.
MOST_GAPS = 2
SAME = 1e-12  # a value that differs from the median by less than this share of it is the median


def trimmed(features: Features, logs: list[Demonstrations], policy: Array | None) -> Features:
    """The features with each outlier at its median, or the same object if there is none.

    Args:
        logs: the trajectories that were demonstrated or compared.
        policy: (S, A), the expert's, which stands in for them if there are none.
    """
    mdp = features.mdp
    if features.implicit or not (logs or policy is not None):
        return features
    counted = ~mdp.closed if features.per_state else np.append(mdp.available, mdp.ends)
    rows = np.flatnonzero(counted[: features.given.shape[0]])
    values = features.given[rows]
    seen = _demonstrated(features, logs, policy)[rows]
    suspects = _suspects(values, seen)
    if not len(suspects):
        return features
    columns = values[:, suspects].tocsc()
    edits = []
    for place, feature in enumerate(suspects):
        column = np.zeros(len(rows))
        entries = slice(*columns.indptr[place : place + 2])
        column[columns.indices[entries]] = columns.data[entries]
        median = float(np.median(column))
        # Where episodes end, a constant counts, and so is a scale of its own.
        outliers = _outliers(column, seen, median, abs(median) if mdp.ends.any() else 0)
        edits += [(row, feature, median) for row in rows[outliers]]
    return replace(features, given=_edited(features.given, edits)) if edits else features


def _demonstrated(features: Features, logs: list[Demonstrations], policy: Array | None) -> Array:
    """A mask of the features' rows: the pairs taken, and the states visited or ended in."""
    mdp = features.mdp
    taken = sum(log.counts(mdp) for log in logs) if logs else policy
    taken = np.asarray(taken) > 0
    entered = taken.ravel() @ mdp.transitions > 0
    if not features.per_state:
        return np.append(taken, entered)
    if not logs:
        return entered
    visited = taken.any(axis=1) | (entered & mdp.ends)
    for log in logs:
        visited[log.next_state[log.next_state != NONE]] = True
    return visited


def _suspects(values: Sparse, seen: Array) -> Array:
    """The columns worth sorting: no indicators, and far wider than their demonstrated part."""
    width = values.shape[1]
    low = np.full(width, np.inf)
    high = np.full(width, -np.inf)
    np.minimum.at(low, values.indices, values.data)
    np.maximum.at(high, values.indices, values.data)
    stored = np.bincount(values.indices, minlength=width)
    is_indicator = (low >= high) & (stored < len(seen) / 2)
    shown = values[np.flatnonzero(seen)]
    demonstrated = (shown.max(axis=0).toarray() - shown.min(axis=0).toarray()).ravel()
    # The largest demonstrated distance is at least half of that range, wherever the median lies.
    is_wide = high.clip(min=0) - low.clip(max=0) >= GAP * demonstrated / 2
    return np.flatnonzero(is_wide & ~is_indicator)


def _outliers(column: Array, seen: Array, median: float, least: float) -> Array:
    """The mask of one feature's outliers. Distances up to `least` are ordinary in any case."""
    distances = np.abs(column - median)
    ordinary = max(distances[seen].max(), least)
    levels = np.unique(np.append(distances, ordinary))
    levels = levels[levels > SAME * abs(median)]
    ratios = levels[1:] / levels[:-1]
    gaps = np.flatnonzero(ratios >= GAP)
    # Values set apart on purpose lie closer to one another than to the rest. A bump's do not.
    spans = levels[np.append(gaps, len(levels) - 1)[1:]] / levels[gaps + 1]
    is_past = levels[gaps] >= ordinary
    cuts = levels[gaps][is_past & (ratios[gaps] >= spans)]
    if max(is_past.sum(), (~is_past).sum()) > MOST_GAPS or not len(cuts):
        return np.zeros(len(column), bool)
    return distances > cuts[0]


def _edited(matrix: Sparse, edits: list[tuple[int, int, float]]) -> Sparse:
    """With these (row, column, value) entries. Subtracting first keeps each new value exact."""
    rows, columns, values = map(np.array, zip(*edits))
    old = sp.csr_array((matrix[rows, columns], (rows, columns)), matrix.shape)
    return compressed(matrix - old + sp.csr_array((values, (rows, columns)), matrix.shape))
