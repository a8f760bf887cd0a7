"""Sparse Cholesky factors, A = LLᵀ, of one positive definite matrix after another on one pattern.

Neighbouring columns of L with nearly the same pattern form a *supernode*, which is stored as a
dense panel, so that BLAS does the arithmetic (Ng and Peyton, 1993). All that depends only on the
pattern is worked out once. scipy has no sparse Cholesky, and CHOLMOD's supernodal part is GPL.

This module loads the compiler, so import it only where it is used.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from llvmlite.binding import add_symbol
from numba import types
from numba.extending import get_cython_function_address
from numpy.linalg import LinAlgError

from cvxbirl.numerics.arrays import Array, Sparse, entry_rows
from cvxbirl.numerics.compiling import compiled

Index = np.uint64  # unsigned, so that the loops need no test for negative indices

WIDEST = 256  # columns in a panel; BLAS gains nothing from more, and its upper triangle is wasted
# A column joins a supernode if that stores at most FREE_ZEROS zeros, which cost less than a call
# to BLAS, plus ZERO_SHARE of the panel.
FREE_ZEROS = 48
ZERO_SHARE = 0.05


class Panels(NamedTuple):
    """The layout of L. The first three have an entry for each supernode, and one for the end.

    Attributes:
        columns: its first column.
        row_starts: where its rows start in `rows`.
        starts: where its panel starts among L's entries. A panel is stored column by column.
        rows: the rows of each panel in turn, ascending. Those of its own columns come first.
    """

    columns: Array
    row_starts: Array
    starts: Array
    rows: Array


class Updates(NamedTuple):
    """What each supernode takes from earlier ones: one product for each that has rows in it.

    Attributes:
        starts: where its updates start in the other three.
        sources: the earlier supernode.
        firsts: the place in the source's panel of the first of those rows.
        counts: how many they are.
    """

    starts: Array
    sources: Array
    firsts: Array
    counts: Array


class Cholesky:
    """The analysis of one pattern, which then factors any matrix that has it.

    Args:
        upper: the upper triangle of the pattern, with the whole diagonal, in an order of
            elimination that causes little fill.
    """

    def __init__(self, upper: Sparse) -> None:
        size = upper.shape[0]
        lower = upper.T.tocsr()
        parents, heights = _elimination_tree(lower.indptr.astype(int), lower.indices.astype(int))
        # A postorder has the same fill, and puts the columns of each supernode side by side.
        place = _postorder(parents)
        self._order = np.argsort(place).astype(Index)
        parents = np.append(place, size)[parents[self._order]]
        columns = place[entry_rows(upper)]
        rows = place[upper.indices]
        lower = sp.csr_array((np.ones(len(rows), bool), (rows, columns)), upper.shape)
        self._panels = _panels(lower, parents, heights[self._order])
        self._updates = _updates(self._panels)
        self._slots = _slots(self._panels, rows, columns)

    def factor(self, entries: Array) -> Callable[[Array], Array]:
        """The solve with the matrix that has these entries, in the order of `upper.data`.

        Raises:
            LinAlgError: if a pivot is not positive.
        """
        panels = self._panels
        factor = np.zeros(panels.starts[-1])
        factor[self._slots] = entries
        tallest = np.diff(panels.row_starts).max(initial=0)
        product = np.empty(tallest * min(tallest, WIDEST))
        if not _factor(panels, self._updates, factor, product):
            raise LinAlgError("The matrix is not positive definite in double precision.")
        return partial(_solve, panels, factor, self._order)


def _panels(lower: Sparse, parents: Array, heights: Array) -> Panels:
    """The layout, from the tree in postorder and the number of entries in each column of L."""
    columns = np.flatnonzero(_supernode_starts(parents, heights))
    widths = np.diff(columns)
    lasts = columns[1:] - 1
    tall = widths + heights[lasts] - 1
    row_starts = np.append(0, np.cumsum(tall))
    owners = np.append(_owners(columns), len(widths))
    pattern = lower.indptr.astype(int), lower.indices.astype(int)
    rows = _panel_rows(*pattern, owners, owners[parents[lasts]], row_starts)
    return Panels(columns, row_starts, np.append(0, np.cumsum(tall * widths)), rows.astype(Index))


def _owners(starts: Array) -> Array:
    """The supernode of each column or row, from where those of each supernode start."""
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _updates(panels: Panels) -> Updates:
    """Split each panel's rows into runs, by the supernode whose columns they are."""
    sources = _owners(panels.row_starts)
    targets = _owners(panels.columns)[panels.rows]
    runs = np.flatnonzero(np.diff(sources, prepend=-1) | np.diff(targets, prepend=-1))
    counts = np.diff(runs, append=len(sources))
    below = np.flatnonzero(targets[runs] != sources[runs])
    below = below[np.argsort(targets[runs[below]], kind="stable")]
    runs = runs[below]
    starts = np.searchsorted(targets[runs], np.arange(len(panels.columns)))
    return Updates(starts, sources[runs], runs - panels.row_starts[sources[runs]], counts[below])


def _slots(panels: Panels, rows: Array, columns: Array) -> Array:
    """Where these entries of the lower triangle are stored."""
    size = panels.columns[-1]
    nodes = _owners(panels.columns)[columns]
    keys = _owners(panels.row_starts) * size + panels.rows.astype(int)
    down = np.searchsorted(keys, nodes * size + rows) - panels.row_starts[nodes]
    across = columns - panels.columns[nodes]
    return panels.starts[nodes] + across * np.diff(panels.row_starts)[nodes] + down


@compiled
def _elimination_tree(starts: Array, columns: Array) -> tuple[Array, Array]:
    """Each column's parent, which is its first row below the diagonal in L, and its height.

    Row i of L is the union of the paths up the tree from the entries in row i of A. A root's
    parent is the size of the matrix.
    """
    size = len(starts) - 1
    parents = np.empty(size, np.int64)
    heights = np.empty(size, np.int64)
    last_row = np.empty(size, np.int64)
    for row in range(size):
        parents[row] = size
        heights[row] = 1
        last_row[row] = row
        for entry in range(starts[row], starts[row + 1]):
            column = columns[entry]
            while last_row[column] != row:
                last_row[column] = row
                heights[column] += 1
                if parents[column] == size:
                    parents[column] = row
                column = parents[column]
    return parents, heights


@compiled
def _postorder(parents: Array) -> Array:
    """New places for the columns, in which each subtree is a range that ends with its root."""
    size = len(parents)
    descendants = np.zeros(size + 1, np.int64)
    for column in range(size):
        descendants[parents[column]] += descendants[column] + 1
    places = np.empty(size, np.int64)
    ends = np.empty(size + 1, np.int64)  # of the room that is left for each column's children
    ends[size] = size
    for column in range(size - 1, -1, -1):
        places[column] = ends[column] = ends[parents[column]] - 1
        ends[parents[column]] -= descendants[column] + 1
    return places


@compiled
def _supernode_starts(parents: Array, heights: Array) -> Array:
    """Nonzero at each column that starts a supernode, and at the end."""
    starts = np.zeros(len(parents) + 1, np.int64)
    starts[0] = starts[-1] = 1
    width = 1
    for column in range(1, len(parents)):
        zeros = width * (heights[column] + 1 - heights[column - 1])
        allowed = FREE_ZEROS + ZERO_SHARE * width * heights[column]
        if parents[column - 1] != column or zeros > allowed or width == WIDEST:
            starts[column] = 1
            width = 0
        width += 1
    return starts


@compiled
def _panel_rows(
    starts: Array, columns: Array, owners: Array, parents: Array, row_starts: Array
) -> Array:
    """`Panels.rows`, by the same paths as in `_elimination_tree`, on the tree of supernodes."""
    rows = np.empty(row_starts[-1], np.int64)
    filled = np.zeros(len(parents), np.int64)
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            node = owners[columns[entry]]
            while node <= owners[row]:
                free = row_starts[node] + filled[node]
                if filled[node] and rows[free - 1] == row:
                    break
                rows[free] = row
                filled[node] += 1
                node = parents[node]
    return rows


def _routine(library: str, name: str, n_arguments: int) -> types.ExternalFunction:
    """One of scipy's Fortran routines, which takes addresses. Linked by name, it can be cached."""
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    add_symbol(f"cvxbirl_{name}", address)
    return types.ExternalFunction(f"cvxbirl_{name}", types.void(*[types.uintp] * n_arguments))


_dgemm = _routine("blas", "dgemm", 13)
_dtrsm = _routine("blas", "dtrsm", 11)
_dpotrf = _routine("lapack", "dpotrf", 5)
LETTERS = np.frombuffer(b"NTLR", np.uint8)  # their options: plain, transposed, lower, on the right
SCALARS = np.array([0.0, 1.0])
DOUBLE = 8  # bytes
INTEGER = 4


@compiled
def _factor(panels: Panels, updates: Updates, factor: Array, product: Array) -> bool:
    """Overwrite A's entries with L's, a supernode at a time. False if a pivot is not positive."""
    columns, row_starts, starts, rows = panels
    plain = LETTERS.ctypes.data
    transposed = plain + 1
    lower = plain + 2
    right = plain + 3
    zero = SCALARS.ctypes.data
    one = zero + DOUBLE
    sizes = np.zeros(5, np.int32)  # the addresses of these are m, n, k, stride and failure
    m = sizes.ctypes.data
    n = m + INTEGER
    k = n + INTEGER
    stride = k + INTEGER
    failure = stride + INTEGER
    out = product.ctypes.data
    place = np.empty(columns[-1], Index)  # of each row in the present panel
    places = np.empty(columns[-1], Index)  # of the rows of one update
    for node in range(len(columns) - 1):
        height = row_starts[node + 1] - row_starts[node]
        for i in range(height):
            place[rows[row_starts[node] + i]] = i
        for update in range(updates.starts[node], updates.starts[node + 1]):
            source = updates.sources[update]
            first = row_starts[source] + updates.firsts[update]
            sizes[0] = tall = row_starts[source + 1] - first
            sizes[1] = updates.counts[update]
            sizes[2] = columns[source + 1] - columns[source]
            sizes[3] = row_starts[source + 1] - row_starts[source]
            part = factor.ctypes.data + DOUBLE * (starts[source] + updates.firsts[update])
            _dgemm(plain, transposed, m, n, k, one, part, stride, part, stride, zero, out, m)
            for i in range(tall):
                places[i] = place[rows[first + i]]
            for j in range(sizes[1]):
                into = Index(starts[node]) + places[j] * Index(height)
                taken = Index(j * tall)
                for at in range(Index(j), Index(tall)):
                    factor[into + places[at]] -= product[taken + at]
        sizes[1] = width = columns[node + 1] - columns[node]
        sizes[0] = height - width
        sizes[3] = height
        top = factor.ctypes.data + DOUBLE * starts[node]
        _dpotrf(lower, n, top, stride, failure)
        _dtrsm(
            right, lower, transposed, plain, m, n, one, top, stride, top + DOUBLE * width, stride
        )
        if sizes[4]:
            return False
    return True


@compiled
def _solve(panels: Panels, factor: Array, order: Array, right: Array) -> Array:
    """A⁻¹b, by substitution in L and then in Lᵀ."""
    columns, row_starts, starts, rows = panels
    x = np.empty(len(right))
    for i in range(len(right)):
        x[i] = right[order[i]]
    local = np.empty(len(right))  # x at the rows of one panel
    for node in range(len(columns) - 1):
        first = Index(row_starts[node])
        height = Index(row_starts[node + 1] - row_starts[node])
        for i in range(height):
            local[i] = x[rows[first + i]]
        for j in range(Index(columns[node + 1] - columns[node])):
            column = Index(starts[node]) + j * height
            local[j] = found = local[j] / factor[column + j]
            for i in range(j + Index(1), height):
                local[i] -= factor[column + i] * found
        for i in range(height):
            x[rows[first + i]] = local[i]
    solution = np.empty(len(right))
    for node in range(len(columns) - 2, -1, -1):
        first = Index(row_starts[node])
        height = Index(row_starts[node + 1] - row_starts[node])
        for i in range(height):
            local[i] = x[rows[first + i]]
        for back in range(columns[node + 1] - columns[node] - 1, -1, -1):
            k = Index(back)
            column = Index(starts[node]) + k * height
            known = 0.0
            for i in range(k + Index(1), height):
                known += factor[column + i] * local[i]
            row = rows[first + k]
            solution[order[row]] = x[row] = local[k] = (local[k] - known) / factor[column + k]
    return solution
