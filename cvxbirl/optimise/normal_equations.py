"""The linear system of an interior-point step, for one sparse G and a new diagonal D each time.

    y = a - DGx,   Px - Gᵀy = b;      that is,   (P + GᵀDG) x = Gᵀa + b.

Three things keep the factors sparse.

1. A singleton, a variable that is in one sparse row apart from its bounds, is eliminated by hand.
2. A dense column is eliminated last.
3. A dense row is left out, and its entry of y comes from a small Schur complement.

This module loads the compiler, so import it only where it is used.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import scipy.sparse as sp
from scipy.linalg import LinAlgError, blas

from cvxbirl.numerics.arrays import Array, Sparse, compressed, entry_rows, scaled_rows, with_data
from cvxbirl.numerics.cholesky import Cholesky, Index
from cvxbirl.numerics.compiling import Raw, compiled, raw
from cvxbirl.numerics.factor import places_for_graph

# A column is dense with this many entries times the root of the number of rows, which is about
# where ordering by minimum degree turns slow.
DENSE_COLUMN = 5
DENSE_ROW = 10  # a row is dense with this many times the entries of the median row
LEAST_DENSE_ROW = 30  # entries; fewer cause little fill, however short the others are
MOST_DENSE_ROWS = 200  # each costs a solve at every iteration
BLAS_SPEED = 30  # a dense matrix product's, for each term, as a multiple of a sparse one's
# Shares of the diagonal that are added to it, in turn, until rounding leaves every pivot usable.
RIDGES = (1e-16, 1e-14, 1e-12, 1e-9)
TINY = 1e-13  # the pivot along a direction that nothing constrains


class NormalEquations:
    """The system for G = `rows` and P = `quadratic`, analysed once and factored for each D."""

    def __init__(self, rows: Sparse, quadratic: Sparse) -> None:
        heights = np.bincount(rows.indices, minlength=rows.shape[1])
        last = heights > DENSE_COLUMN * np.sqrt(rows.shape[0])
        dense = _dense_rows(rows[:, ~last])
        self.dense = np.flatnonzero(dense)
        self.dense_rows = rows[self.dense].toarray()
        rows = compressed(scaled_rows(rows, ~dense))
        is_link = np.diff(rows.indptr) > 1  # the other sparse rows are bounds
        self.links = np.flatnonzero(is_link)
        links = rows[self.links]
        single = _singletons(links, ~last & (np.diff(quadratic.indptr) == 0))
        if _is_full(links[:, ~single]):
            last = ~single
        first = _sparse_order(links, quadratic, np.flatnonzero(~single & ~last))
        self.single = np.flatnonzero(single)
        self.rest = np.append(first, np.flatnonzero(last))
        self.bound_squares = scaled_rows(rows.power(2), ~is_link).T.tocsr()
        # Each singleton's coefficient in its one link, and the index of that row.
        in_links = links[:, self.single].T.tocsr()
        self.coefficients = in_links.data
        self.single_rows = self.links[in_links.indices]
        self.single_columns = rows[:, self.single].T.tocsr()
        self.sparse_rows = rows
        self.rest_columns = rows.T.tocsr()[self.rest]
        self.partners = rows[self.single_rows][:, self.rest]  # the other entries of those links
        self.gram = _Gram(links[:, self.rest], quadratic[self.rest][:, self.rest], len(first))

    def factor(self, scaling: Array) -> Callable[[Array, Array], tuple[Array, Array]]:
        """A function from a and b to x and y, where D has the diagonal `scaling`."""
        solve = self._factor_sparse_rows(scaling)
        dense = self.dense
        rows = self.dense_rows
        responses = np.reshape([solve(0 * scaling, row) for row in rows], rows.shape)
        schur = np.diag(1 / scaling[dense]) + responses @ rows.T

        def solve_all(a: Array, b: Array) -> tuple[Array, Array]:
            x = solve(a, b)
            on_dense = np.linalg.solve(schur, a[dense] / scaling[dense] - rows @ x)
            x += np.dot(on_dense, responses)
            y = a - scaling * (self.sparse_rows @ x)
            y[dense] = on_dense  # from x, its error would be multiplied by D
            return x, y

        return solve_all

    def _factor_sparse_rows(self, scaling: Array) -> Callable[[Array, Array], Array]:
        """A function from a and b to x, with the dense rows of G taken as zero."""
        single = self.single
        rest = self.rest
        rows = self.single_rows
        diagonal = self.bound_squares @ scaling + TINY
        coupling = scaling[rows] * self.coefficients
        pivots = diagonal[single] + coupling * self.coefficients
        # Eliminating a singleton lowers its row's weight, as for two springs in series.
        weights = scaling.copy()
        weights[rows] *= diagonal[single] / pivots
        solve_rest = self.gram.factor(weights[self.links], diagonal[rest])

        def solve(a: Array, b: Array) -> Array:
            alone = (self.single_columns @ a + b[single]) / pivots  # if the rest of x were zero
            passed_on = a.copy()
            passed_on[rows] -= coupling * alone
            x = np.empty(len(b))
            x[rest] = in_rest = solve_rest(self.rest_columns @ passed_on + b[rest])
            x[single] = alone - coupling * (self.partners @ in_rest) / pivots
            return x

        return solve


class _Gram:
    """P + GᵀDG for a G whose columns are in the order of elimination.

    The columns from `corner` on are the dense ones. BLAS multiplies them, if they are full enough.
    """

    def __init__(self, rows: Sparse, quadratic: Sparse, corner: int) -> None:
        size = rows.shape[1]
        if not _is_full(rows[:, corner:]):
            corner = size
        self.full = rows[:, corner:].toarray()
        self.in_corner = np.triu_indices(size - corner)
        rows = rows.sorted_indices()
        # Each entry's place in `rows`, listed by column.
        columns = with_data(rows, np.arange(rows.nnz))[:, :corner].T.tocsr()
        self.sparse = raw(rows), raw(columns)
        pattern = rows.astype(bool)
        sparse_part = pattern[:, :corner].T.tocsr() @ pattern + quadratic[:corner].astype(bool)
        sparse_part += sp.eye_array(corner, size, dtype=bool)
        full_part = sp.csr_array(~np.tri(size - corner, size, corner - 1, bool))
        self.upper = sp.vstack([sp.triu(sparse_part, format="csr"), full_part], format="csr")
        self.upper.sort_indices()
        self.quadratic = quadratic[entry_rows(self.upper), self.upper.indices]
        self.cholesky = Cholesky(self.upper)

    def factor(self, weights: Array, diagonal: Array) -> Callable[[Array], Array]:
        """A solve with P + GᵀDG + diagonal, under the least ridge at which it can be factored."""
        entries = self.quadratic.copy()
        _add_products(*self.sparse, weights, raw(self.upper), entries)
        if self.full.size:
            corner = blas.dsyrk(1, self.full.T * np.sqrt(weights))[self.in_corner]
            entries[-len(corner) :] += corner
        return factor_with_ridge(self.cholesky, entries, self.upper.indptr[:-1], diagonal)


def factor_with_ridge(
    cholesky: Cholesky, entries: Array, on_diagonal: Array, added: Array | float
) -> Callable[[Array], Array]:
    """A solve with these entries and `added` on the diagonal, under the least ridge that works."""
    own = entries[on_diagonal]
    for ridge in RIDGES:
        entries[on_diagonal] = own + (added + ridge * own)
        with suppress(LinAlgError):
            return cholesky.factor(entries)
    raise LinAlgError("The normal equations are singular in double precision.")


@compiled
def _add_products(rows: Raw, columns: Raw, weights: Array, upper: Raw, entries: Array) -> None:
    """Add the upper triangle of GᵀDG to the entries of its pattern, in the rows for `columns`."""
    row_starts, row_columns, values = rows
    column_starts, column_rows, places = columns
    starts, partners, _ = upper
    sums = np.zeros(len(starts) - 1)
    for column in range(len(column_starts) - 1):
        for entry in range(column_starts[column], column_starts[column + 1]):
            row = column_rows[entry]
            place = Index(places[entry])
            weight = weights[row] * values[place]
            for later in range(place, Index(row_starts[row + 1])):
                sums[row_columns[later]] += weight * values[later]
        for entry in range(starts[column], starts[column + 1]):
            entries[entry] += sums[partners[entry]]
            sums[partners[entry]] = 0


def _is_full(rows: Sparse) -> bool:
    """Whether dense arithmetic gives the Gram matrix of these rows sooner than sparse."""
    terms = np.sum(np.diff(rows.indptr) ** 2.0)
    return bool(BLAS_SPEED * terms > rows.shape[0] * float(rows.shape[1]) ** 2)


def _dense_rows(rows: Sparse) -> Array:
    """A mask of the few rows that are far longer than the rest."""
    lengths = np.diff(rows.indptr)
    typical = np.median(lengths[lengths > 1]) if (lengths > 1).any() else 0
    crowd = np.sort(lengths)[-MOST_DENSE_ROWS - 1] if len(lengths) > MOST_DENSE_ROWS else 0
    return lengths > max(DENSE_ROW * typical, LEAST_DENSE_ROW, crowd)


def _singletons(rows: Sparse, allowed: Array) -> Array:
    """A mask of the allowed columns that have one entry, in a row with no other such column."""
    lone = allowed & (np.bincount(rows.indices, minlength=len(allowed)) == 1)
    sharing = (rows != 0) @ (1.0 * lone)
    lone[rows.indices[sharing[entry_rows(rows)] > 1]] = False
    return lone


def _sparse_order(rows: Sparse, quadratic: Sparse, columns: Array) -> Array:
    """The columns, in an order of elimination that causes little fill."""
    pattern = abs(rows[:, columns])
    gram = pattern.T @ pattern + abs(quadratic[columns][:, columns])
    return columns[np.argsort(places_for_graph(gram.tocsr()))]
