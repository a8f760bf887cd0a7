"""Solves with I - γT^π for many policies of one model at once, each a column of a table.

All such matrices lie within the model's pattern, so one pass over that factors them all, several
times as fast as SuperLU would one by one. table_kernels.py has the loops.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.model.lifting import pairs_of
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows
from cvxbirl.planning.width import Network, backward_order, is_narrow, node_numbers, once_per_model

MOST_COLUMNS = 16  # enough for vector operations; more only push the factors out of the cache
MOST_BYTES = 5e8  # a larger model takes as many columns at a time as fit in this
ENTRY_TABLES = 4  # the room that a column takes beside its factors, in numbers for each transition


@dataclass(frozen=True, eq=False)
class TableSystems:
    """The systems of one model, with its states as `node_numbers` has them.

    Attributes:
        moves: (S*A, S), the transitions in those numbers. With certain moves its entries are the
            links of `Links`, in their order.
        pattern: where the factors may have entries.
    """

    discount: float
    moves: Sparse
    network: Network
    pattern: tuple[Array, Array, Array]

    @staticmethod
    @once_per_model
    def of(mdp: MDP) -> "TableSystems":
        from cvxbirl.planning.table_kernels import fill_in

        node = node_numbers(mdp)
        rows = mdp.transitions[pairs_of(np.argsort(node), mdp.n_actions)]
        moves = sp.csr_array((rows.data, node[rows.indices], rows.indptr), rows.shape)
        network = (
            moves.indptr[:: mdp.n_actions].astype(np.uint32),
            (entry_rows(moves) // mdp.n_actions).astype(np.uint32),
            moves.indices.astype(np.uint32),
        )
        return TableSystems(mdp.discount, moves, network, fill_in(network))

    @staticmethod
    def suit(mdp: MDP) -> bool:
        """Whether the model's factors are sparse enough."""
        if not is_narrow(mdp) and backward_order(mdp) is None:
            return False
        return TableSystems.of(mdp).operations <= switches.TABLE_OPERATIONS * mdp.n_states

    @property
    def bytes_a_column(self) -> int:
        """With its factors twice, since new ones are made before the last go."""
        numbers = 2 * len(self.pattern[1]) + ENTRY_TABLES * max(self.moves.nnz, self.moves.shape[0])
        return numbers * np.dtype(float).itemsize

    @property
    def width(self) -> int:
        """How many columns to take at a time."""
        return int(np.clip(MOST_BYTES // self.bytes_a_column, 1, MOST_COLUMNS))

    @cached_property
    def operations(self) -> int:
        """The multiplications in factoring one column."""
        starts, columns, diagonal = self.pattern
        rows = np.repeat(np.arange(len(diagonal)), np.diff(starts))
        return int((starts[1:] - diagonal)[columns[columns < rows]].sum())

    def factor(self, chances: Array) -> Array:
        """The factors, from each policy's chance of each stored transition, (entries, n)."""
        from cvxbirl.planning.table_kernels import factor

        return factor(self.pattern, self.network, self.discount, chances)

    def inverse_pivots(self, factors: Array) -> Array:
        """(S, n): the visits to each state on paths from it that keep to the earlier states."""
        return factors[self.pattern[2]]

    def solve(self, factors: Array, table: Array, transpose: bool = False) -> Array:
        """Each system's solution, or its transpose's, for its column of a table, in place."""
        from cvxbirl.planning.table_kernels import solve, solve_transposed

        (solve_transposed if transpose else solve)(self.pattern, factors, table)
        return table
