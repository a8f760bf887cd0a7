"""A model as a distribution over paths sees it.

A path's weight is exp(return)·ΠT, so the actions of a state that always earn the same can be
summed into one *move*. With features of states alone, each state has a single move.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, incidence

Matrix = Array | sp.csr_array | sp.csc_array

# A product with a sparse matrix takes as long as one with a dense matrix of SPARSE_CALL entries,
# and SPARSE_ENTRY more for each entry that it stores.
SPARSE_CALL = 10_000
SPARSE_ENTRY = 6
# States that no path can reach are dropped, if at most this share of all are within reach.
WORTH_CUTTING = 0.5


@dataclass(frozen=True, eq=False)
class Moves:
    """M moves, in the order of their states. A terminal state has one: it stays, and earns 0."""

    transitions: Sparse  # (M, S): each row sums to the number of its actions
    features: Sparse  # (M, K)
    state: Array  # (M,)
    of_pair: Array  # (S*A,): the move of each available pair
    discount: float  # of rewards along a path

    @classmethod
    def of(cls, mdp: MDP, features: Sparse, discounted: bool) -> "Moves":
        """The moves of a model with (S*A, K) features, which are zero on unavailable pairs."""
        stays = mdp.terminal * mdp.n_actions
        pairs = np.sort(np.append(np.flatnonzero(mdp.available), stays))
        kept, move = distinct_rows(features[pairs], pairs // mdp.n_actions)
        of_pair = np.zeros(mdp.available.size, np.int32)
        of_pair[pairs] = move
        merged = incidence(move, pairs, (len(kept), len(of_pair))) @ mdp.transitions
        transitions = merged + incidence(of_pair[stays], mdp.terminal, merged.shape)
        transitions.sort_indices()
        state = pairs[kept] // mdp.n_actions
        discount = mdp.discount if discounted else 1.0
        return cls(transitions, features[pairs[kept]], state, of_pair, discount)

    def near(self, origins: Array, horizon: int) -> "Moves":
        """The moves that paths of this horizon can take from these states.

        The states out of reach become one terminal state.
        """
        sources = np.bincount(origins, minlength=self.n_states) > 0
        within = graph.distances(self._moves_of_states() @ self.transitions, sources) < horizon
        if within.mean() > WORTH_CUTTING:
            return self
        kept = within[self.state]
        beyond = int(within.sum())
        state = np.where(within, np.cumsum(within) - 1, beyond)
        renumber = incidence(np.arange(len(state)), state, (len(state), beyond + 1))
        stays = sp.eye_array(1, beyond + 1, k=beyond, format="csr")
        nothing = sp.csr_array((1, self.features.shape[1]))
        return Moves(
            sp.csr_array(sp.vstack([self.transitions[kept] @ renumber, stays])).sorted_indices(),
            sp.csr_array(sp.vstack([self.features[kept], nothing], format="csr")),
            np.append(state[self.state[kept]], beyond),
            np.where(kept, np.cumsum(kept) - 1, kept.sum())[self.of_pair],
            self.discount,
        )

    def __len__(self) -> int:
        return len(self.state)

    @property
    def n_states(self) -> int:
        return self.transitions.shape[1]

    @cached_property
    def outcomes(self) -> Matrix:
        """`transitions`, in the form that multiplies fastest."""
        return _fastest(self.transitions)

    @cached_property
    def sources(self) -> Matrix:
        """The transpose of `outcomes`, which carries visits forward."""
        return self.outcomes.T

    @cached_property
    def firsts(self) -> Array:
        """(S,): each state's first move."""
        return np.searchsorted(self.state, np.arange(self.n_states))

    @cached_property
    def log_actions(self) -> float:
        """The log of the most actions that a state has."""
        return float(np.log(self.sum_by_state(self.transitions.sum(axis=1)).max()))

    def sum_by_state(self, on_moves: Array) -> Array:
        """(S, ...): the sum of an (M, ...) array over each state's moves."""
        return on_moves if self._owners is None else times(self._owners, on_moves)

    def by_move(self, on_states: Array) -> Array:
        """(M, ...): the entry of an (S, ...) array at each move's state."""
        return on_states if self._owners is None else on_states.take(self.state, axis=0)

    def across(self, on_moves: Array, on_states: Array) -> Array:
        """(entries, c): for each transition, Σ over horizons of its move's entry times its end's.

        The arrays are (M, G, c) and (S, G, c), and either may have 1 for c.
        """
        # The long axis goes last, where numpy's inner loop runs.
        at_moves = np.repeat(on_moves.T, np.diff(self.transitions.indptr), axis=2)
        at_ends = on_states.T.take(self.transitions.indices, axis=2)
        return np.einsum("cgn,cgn->cn", at_moves, at_ends).T

    @cached_property
    def _owners(self) -> Matrix | None:
        """The matrix that sums by state, or None if each state has a single move."""
        if len(self) == self.n_states:
            return None
        return _fastest(self._moves_of_states())

    def _moves_of_states(self) -> Sparse:
        """(S, M), with a 1 at each of a state's moves."""
        return incidence(self.state, np.arange(len(self)), (self.n_states, len(self)))


def times(matrix: Matrix, block: Array) -> Array:
    """The product with the leading axes of a block, as many of them as the matrix spans."""
    return (matrix @ block.reshape(matrix.shape[1], -1)).reshape(-1, *block.shape[1:])


def distinct_rows(matrix: Sparse, group: Array) -> tuple[Array, Array]:
    """The index of one row of each kind, in order, and each row's kind.

    Rows are of one kind if they are equal and in the same group. Sorting by a random projection
    brings such rows together, and they are then compared exactly.
    """
    marks = matrix @ np.random.default_rng(0).random(matrix.shape[1])
    order = np.lexsort((marks, group))
    opens = np.append(True, (np.diff(marks[order]) != 0) | (np.diff(group[order]) != 0))
    like = np.empty_like(order)
    like[order] = order[opens][np.cumsum(opens) - 1]
    # Rounding can give different rows one mark.
    differs = np.flatnonzero(np.diff((matrix[like] - matrix).indptr))
    like[differs] = differs
    is_kept = like == np.arange(len(like))
    return np.flatnonzero(is_kept), (np.cumsum(is_kept) - 1)[like]


def _fastest(matrix: Sparse) -> Matrix:
    """The matrix, dense if products with it are then quicker."""
    rows, columns = matrix.shape
    return matrix.toarray() if rows * columns <= SPARSE_CALL + SPARSE_ENTRY * matrix.nnz else matrix
