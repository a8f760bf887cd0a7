"""Factors of I - γT^π on a small model, where building a sparse matrix costs more than solving it.

The entries are linear in the policy, and every policy's lie within one pattern. So the pattern,
its ordering and that linear map are worked out once, and each policy takes one product.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from cvxbirl import switches
from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, entry_rows
from cvxbirl.numerics.factor import (
    Factoriser,
    Solve,
    factor_banded,
    factor_dense,
    factor_in_order,
    places_for_graph,
)
from cvxbirl.planning.width import once_per_model, once_per_pattern, width

# Sparse factors would fill in, and dense ones are quicker, if the model's width is more than
# FULL_WIDTH of its states or its matrix has more than FULL_PATTERN of all possible entries.
FULL_WIDTH = 0.25
FULL_PATTERN = 0.1
# Banded factors are quicker still, if an ordering puts every entry within this share of the states
# from the diagonal, as for an inventory with many sizes of order.
NARROW_BAND = 0.2


class _Pattern:
    """The entries that I - γT^π can have, numbered as a CSC matrix in a good ordering stores them.

    Attributes:
        is_dense: whether sparse factors would fill in, and there is no narrow band.
        band: how far the entries lie from the diagonal, if banded factors are used; else 0.
        place, order: where the ordering puts each state, and its inverse.
        rows, starts: those of the CSC matrix.
        cells: where its entries lie in a dense matrix, or among the bands.
        diagonal, of_moves: the entry that each state's 1, and each stored transition, adds to.
    """

    def __init__(self, mdp: MDP, place: Array | None, band: int = 0) -> None:
        size = mdp.n_states
        moves = mdp.transitions
        states = np.arange(size)
        rows: Array = np.append(states, entry_rows(moves) // mdp.n_actions)  # of I, then of T
        columns: Array = np.append(states, moves.indices)
        self.is_dense = place is None
        self.place: Array = states if place is None else place
        self.order = np.argsort(self.place)
        keys, entry = np.unique(self.place[columns] * size + self.place[rows], return_inverse=True)
        columns, rows = np.divmod(keys, size)
        self.band = band
        self.cells = rows * 3 * band + 2 * band + columns if band else rows * size + columns
        self.rows = rows.astype(np.int32)
        self.starts = np.searchsorted(columns, np.arange(size + 1)).astype(np.int32)
        self.diagonal = entry[:size]
        self.of_moves = entry[size:].astype(moves.indptr.dtype)


@once_per_pattern
def _ordered_pattern(mdp: MDP) -> _Pattern:
    """In an ordering that keeps every policy's factors sparse or banded, if there is one."""
    links = graph.moves(mdp.transitions, mdp.available)
    size = mdp.n_states
    if links.nnz <= FULL_PATTERN * size**2 and width(mdp) <= FULL_WIDTH * size:
        return _Pattern(mdp, places_for_graph(links))
    orderings = np.arange(size), np.argsort(csgraph.reverse_cuthill_mckee(links))
    bands = [np.abs(place[entry_rows(links)] - place[links.indices]).max() for place in orderings]
    if min(bands) <= NARROW_BAND * size:
        return _Pattern(mdp, orderings[np.argmin(bands)], int(min(bands)))
    return _Pattern(mdp, None)


class Systems:
    """The matrices I - γT^π of one small model."""

    def __init__(self, mdp: MDP) -> None:
        moves = mdp.transitions
        self._shape = mdp.shape
        is_tiny = mdp.n_states <= switches.TINY_MODEL
        self._pattern = _Pattern(mdp, None) if is_tiny else _ordered_pattern(mdp)
        # The entries of -γT^π are this matrix times the policy's probabilities.
        terms = -mdp.discount * moves.data, self._pattern.of_moves, moves.indptr
        self._from_policy = sp.csc_array(terms, (len(self._pattern.rows), moves.shape[0]))
        self._last: tuple[bytes, Solve] | None = None

    def factor(self, policy: Array) -> Solve:
        """The function that solves with I - γT^π, for (S, A) probabilities or (S,) actions.

        The last factors are kept. A gradient needs those of the policy just planned, and the next
        plan starts from it.
        """
        key = policy.tobytes()
        last = self._last
        if last is None or last[0] != key:
            probabilities = policy
            if policy.ndim == 1:
                probabilities = np.zeros(self._shape)
                probabilities[np.arange(len(policy)), policy] = 1
            last = key, self._factor(probabilities)
            self._last = last
        return last[1]

    def _factor(self, probabilities: Array) -> Solve:
        pattern = self._pattern
        size = len(probabilities)
        entries = self._from_policy @ probabilities.ravel()
        entries[pattern.diagonal] += 1
        used = int(np.count_nonzero(entries))
        deterministic = used <= 2 * size  # with one move from each state, nothing fills in
        if pattern.is_dense and (size <= switches.TINY_MODEL or not deterministic):
            dense = np.zeros(size * size)
            dense[pattern.cells] = entries
            if solve := factor_dense(dense.reshape(size, size)):
                return solve
        if pattern.band:
            bands = np.zeros((size, 3 * pattern.band + 1))
            bands.ravel()[pattern.cells] = entries
            if solve := factor_banded(bands, pattern.order, pattern.place):
                return solve
        has_zeros = used < len(entries)
        matrix = sp.csc_array((entries, pattern.rows, pattern.starts), (size, size), copy=has_zeros)
        if has_zeros:
            matrix.eliminate_zeros()
        if pattern.is_dense:
            return Factoriser()(matrix.tocsr())
        return factor_in_order(matrix, pattern.order, pattern.place)


systems = once_per_model(Systems)
