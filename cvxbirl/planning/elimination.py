"""Expected visits by eliminating states, with no subtraction (Grassmann, Taksar and Heyman 1985).

A state is removed by sending whatever enters it straight on to where it would go. Its pivot is the
sum of its chances of leaving, not 1 less its chance of staying, so the digits are kept however
long the chain takes to stop. An ordinary solve is several times quicker.
"""

import numpy as np
import scipy.sparse as sp

from cvxbirl.numerics.arrays import Array, Sparse, entry_rows

DENSE = 500  # states, from which the rest are eliminated in a dense table
MAX_ENTRIES, MAX_WORK = 20_000_000, 2_000_000_000  # in one round, and in all: about two minutes


@np.errstate(all="ignore")  # an overflow shows in the result
def expected_visits(moves: Sparse, stopping: Array, start: Array) -> Array | None:
    """start·(I - moves)⁻¹, given each state's chance of stopping. None if that is out of reach."""
    rounds, work, generator = [], 0, np.random.default_rng(0)
    while len(start) > DENSE:
        if moves.nnz > MAX_ENTRIES or (work := work + moves.nnz) > MAX_WORK:
            return None
        gone = _apart(moves, generator)
        leaving, staying = moves[gone], moves[~gone]
        pivots = leaving.sum(axis=1) + stopping[gone]
        into, onward = staying[:, gone], sp.diags_array(1 / pivots) @ leaving[:, ~gone]
        rounds.append((gone, into, start[gone], pivots))
        moves = (staying[:, ~gone] + into @ onward).tocsr()
        moves.data[entry_rows(moves) == moves.indices] = 0
        moves.eliminate_zeros()
        stopping = stopping[~gone] + into @ (stopping[gone] / pivots)
        start = start[~gone] + start[gone] @ onward
    visits = _dense(moves.toarray(), stopping.astype(float), start.astype(float))
    for gone, into, entering, pivots in reversed(rounds):
        later, visits = visits, np.empty(len(gone))
        visits[~gone], visits[gone] = later, (entering + later @ into) / pivots
    return visits if np.isfinite(visits).all() else None


def _apart(moves: Sparse, generator: np.random.Generator) -> Array:
    """A mask of states with no move between them: those with fewer links than any neighbour."""
    size, source = moves.shape[0], entry_rows(moves)
    links = np.diff(moves.indptr) + np.bincount(moves.indices, minlength=size)
    rank, chosen = links + generator.random(size), np.ones(size, bool)
    chosen[np.where(rank[source] > rank[moves.indices], source, moves.indices)] = False
    return chosen


def _dense(table: Array, stopping: Array, visits: Array) -> Array:
    """One state at a time. It overwrites its arguments; `visits` begins as the start."""
    pivots = np.empty(len(table))
    for k in range(len(table)):
        row, column = table[k, k + 1 :], table[k + 1 :, k]
        pivots[k] = stopping[k] + row.sum()
        row /= pivots[k]
        table[k + 1 :, k + 1 :] += np.outer(column, row)
        stopping[k + 1 :] += column * (stopping[k] / pivots[k])
        visits[k + 1 :] += visits[k] * row
    for k in reversed(range(len(table))):
        visits[k] = (visits[k] + visits[k + 1 :] @ table[k + 1 :, k]) / pivots[k]
    return visits
