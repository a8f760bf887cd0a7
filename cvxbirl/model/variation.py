"""How a model's transitions might have come out otherwise, since they were estimated.

`Noise` gives the error of an estimate in its own states. Here it is placed on the stored entries of
any model that is built from estimates, so that a probability that stands in several places moves
in all of them at once. A *variant* is REPLICATES numbers u, which stand for the change
Σ u·replicate. If they are independent with variance 1, it is as large as the sampling error. A
`Half` is a variant too: the estimate from that half of the log.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp

from cvxbirl.model.noise import LEAST_SHARE, REPLICATES, Noise, Variant
from cvxbirl.numerics.arrays import (
    NONE,
    Array,
    Sparse,
    entry_rows,
    group_shares,
    incidence,
    stored_at,
    with_data,
)

if TYPE_CHECKING:
    from cvxbirl.model.mdp import MDP


@dataclass(frozen=True, eq=False)
class Variation:
    """The sampling error of one model's transitions.

    Attributes:
        transitions: the model's.
        parts: each independent estimate, with the (stored entries, its entries) places of them.
    """

    transitions: Sparse
    parts: tuple[tuple[Noise, Sparse], ...]

    @classmethod
    def of(cls, mdp: MDP) -> Variation | None:
        """None if the model is given, has forgotten its estimates, or leaves nothing to chance."""
        moves = mdp.transitions
        estimation = mdp.estimation
        if estimation is None or not estimation.placements or np.diff(moves.indptr).max() == 1:
            return None
        noises = estimation.noises
        places = {name: sp.csr_array((moves.nnz, len(own.pair))) for name, own in noises.items()}
        for placement in estimation.placements:
            name = placement.source.noise.name
            stored = stored_at(moves, placement.pair, placement.successor)
            kept = stored != NONE
            own = incidence(stored[kept], placement.entry[kept], places[name].shape)
            places[name] = places[name] + own
        return cls(moves, tuple((noises[name], places[name]) for name in noises))

    @property
    def degrees(self) -> float:
        """Of freedom of a variance: those of the estimate with the fewest."""
        return min(noise.degrees for noise, _ in self.parts)

    def changed(self, variant: Variant) -> Sparse:
        """The transitions under this variant."""
        moves = self.transitions
        data = moves.data.copy()
        for noise, places in self.parts:
            data += places @ noise.change(variant)
        data = np.maximum(data, LEAST_SHARE * moves.data)
        return with_data(moves, group_shares(data, entry_rows(moves)))

    @property
    def size(self) -> int:
        """The numbers that `root` holds at once for each function."""
        return max(self.transitions.nnz, sum(noise.size for noise, _ in self.parts))

    def root(self, slopes: Array) -> Array:
        """(c, m) L, with LLᵀ the covariance of functions with these (stored entries, c) slopes.

        Column j is a part of replicate j mod REPLICATES.
        """
        roots = [noise.pull_back(places.T @ slopes).T for noise, places in self.parts]
        return np.hstack([_in_whole_rounds(root) for root in roots])

    def expectations(self, values: Array) -> Array:
        """(S*A, REPLICATES): how T·values changes under each replicate."""
        moves = self.transitions
        entries = values[moves.indices], np.arange(moves.nnz), moves.indptr
        slopes = sp.csr_array(entries, shape=(moves.shape[0], moves.nnz))
        changes = [noise.replicates_of((slopes @ places).T) for noise, places in self.parts]
        return np.sum(changes, axis=0)


def dealt(root: Array) -> Array:
    """(c, REPLICATES): a root's columns, dealt out to the replicates in turn and added up."""
    return _in_whole_rounds(root).reshape(len(root), -1, REPLICATES).sum(axis=1)


def _in_whole_rounds(root: Array) -> Array:
    return np.pad(root, ((0, 0), (0, -root.shape[1] % REPLICATES)))
