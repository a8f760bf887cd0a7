"""Factors of I - γT^π on a small model, where building a sparse matrix costs more than solving it.

The entries are linear in the policy, and every policy's lie within one pattern. So the pattern,
its ordering and that linear map are worked out once, and each policy takes one product.
"""

import numpy as np
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, entry_rows
from cvxbirl.numerics.factor import (
    Factoriser,
    Solve,
    factor_dense,
    factor_in_order,
    places_for_graph,
)
from cvxbirl.planning.width import once_per_model, width

# Sparse factors would fill in, and dense ones are quicker, if the model's width is more than
# FULL_WIDTH of its states or its matrix has more than FULL_PATTERN of all possible entries.
FULL_WIDTH = 0.25
FULL_PATTERN = 0.1


class Systems:
    """The matrices I - γT^π of one small model."""

    def __init__(self, mdp: MDP) -> None:
        size = mdp.n_states
        moves = mdp.transitions
        self._shape = mdp.shape
        self._states = np.arange(size)
        pairs = entry_rows(moves)
        rows: Array = np.append(self._states, pairs // mdp.n_actions)  # of I's entries, then T's
        columns: Array = np.append(self._states, moves.indices)
        place = None if size <= switches.TINY_MODEL else _sparse_places(mdp)
        self._dense = place is None
        self._place: Array = self._states if place is None else place
        self._order = np.argsort(self._place)
        # Number the pattern's entries as a CSC matrix in that ordering stores them.
        keys: Array = self._place[columns] * size + self._place[rows]
        keys, entry = np.unique(keys, return_inverse=True)
        columns, rows = np.divmod(keys, size)
        self._cells = rows * size + columns  # where they lie in a dense matrix
        self._rows = rows.astype(np.int32)
        self._starts = np.searchsorted(columns, np.arange(size + 1)).astype(np.int32)
        self._diagonal = entry[:size]
        # The entries of -γT^π are this matrix times the policy's probabilities.
        terms = -mdp.discount * moves.data, (entry[size:], pairs)
        self._from_policy = sp.csr_array(terms, (len(keys), moves.shape[0]))
        self._last: tuple[bytes, Solve] | None = None

    def factor(self, policy: Array) -> Solve:
        """The function that solves with I - γT^π, for (S, A) probabilities or (S,) actions.

        The last factors for actions are kept. A gradient needs those of the policy just planned,
        and the next plan starts from it.
        """
        if policy.ndim == 2:
            return self._factor(policy)
        key = policy.tobytes()
        last = self._last
        if last is None or last[0] != key:
            probabilities = np.zeros(self._shape)
            probabilities[self._states, policy] = 1
            last = key, self._factor(probabilities)
            self._last = last
        return last[1]

    def _factor(self, probabilities: Array) -> Solve:
        size = len(self._states)
        entries = self._from_policy @ probabilities.ravel()
        entries[self._diagonal] += 1
        used = int(np.count_nonzero(entries))
        deterministic = used <= 2 * size  # with one move from each state, nothing fills in
        if self._dense and (size <= switches.TINY_MODEL or not deterministic):
            dense = np.zeros(size * size)
            dense[self._cells] = entries
            if solve := factor_dense(dense.reshape(size, size)):
                return solve
        matrix = sp.csc_array(
            (entries, self._rows, self._starts), (size, size), copy=used < len(entries)
        )
        if used < len(entries):
            matrix.eliminate_zeros()
        if self._dense:
            return Factoriser()(matrix.tocsr())
        return factor_in_order(matrix, self._order, self._place)


def _sparse_places(mdp: MDP) -> Array | None:
    """An ordering that keeps every policy's factors sparse, or None if they would fill in."""
    links = graph.moves(mdp.transitions, mdp.available)
    size = mdp.n_states
    if links.nnz > FULL_PATTERN * size**2 or width(mdp) > FULL_WIDTH * size:
        return None
    return places_for_graph(links)


systems = once_per_model(Systems)
