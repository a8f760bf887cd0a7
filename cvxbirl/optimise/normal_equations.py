"""The linear system of an interior-point step, for one sparse G and a new diagonal D each time.

    y = a - DGx,   Px - Gᵀy = b;      that is,   (P + GᵀDG) x = Gᵀa + b.

Three things keep the factors sparse.

1. A singleton, a variable that is in one sparse row apart from its bounds, is eliminated by hand.
2. A dense column is eliminated last.
3. A dense row is left out, and its entry of y comes from a small Schur complement.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.linalg import LinAlgError, blas, cho_factor, cho_solve

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, with_data
from cvxbirl.numerics.factor import elimination_places, factor_in_order

Solve = Callable[[Array], Array]

# A column is dense with this many entries times the root of the number of rows, which is about
# where ordering by minimum degree turns slow.
DENSE_COLUMN = 5
DENSE_ROW = 10  # a row is dense with this many times the entries of the median row
LEAST_DENSE_ROW = 30  # entries; fewer cause little fill, however short the others are
MOST_DENSE_ROWS = 200  # each costs a solve at every iteration
BLAS_SPEED = 100  # a dense matrix product's, for each term, as a multiple of a sparse one's
# Shares of the diagonal that are added to it, in turn, until rounding leaves every pivot usable.
RIDGES = (1e-16, 1e-14, 1e-12, 1e-9)
TINY = 1e-13  # the pivot along a direction that nothing constrains


class NormalEquations:
    """The system for G = `rows` and P = `quadratic`, analysed once and factored for each D.

    `fills_in` says that sparse factors would be full, as on a random graph.
    """

    def __init__(self, rows: Sparse, quadratic: Sparse, fills_in: bool = False) -> None:
        heights = np.bincount(rows.indices, minlength=rows.shape[1])
        last = heights > DENSE_COLUMN * np.sqrt(rows.shape[0])
        dense = _dense_rows(rows[:, ~last])
        short = np.diff(rows.indptr) <= 1
        # The indices of the dense rows, of those with one entry, and of all the others.
        self.dense = np.flatnonzero(dense)
        self.bounds = np.flatnonzero(short)
        self.links = np.flatnonzero(~dense & ~short)
        links = rows[self.links]
        single = _singletons(links, ~last & (np.diff(quadratic.indptr) == 0))
        terms = np.sum(np.diff(links.indptr) ** 2.0)
        is_full = BLAS_SPEED * terms > len(self.links) * np.sum(~single) ** 2.0
        self.fills_in = fills_in or is_full
        first = np.flatnonzero(~single & ~last)
        first = first if self.fills_in else _sparse_order(links, quadratic, first)
        self.single = np.flatnonzero(single)
        self.rest = np.append(first, np.flatnonzero(last))
        self.bound_squares = rows[self.bounds].power(2).T.tocsr()
        # Each singleton's coefficient and row, and that row's other entries.
        by_single = links[:, self.single].T.tocsr()
        self.coefficients = by_single.data
        self.single_rows = by_single.indices
        self.rows = links[:, self.rest]
        self.quadratic = quadratic[self.rest][:, self.rest]
        self.columns = self.rows.T.tocsr()
        self.partners = self.rows[self.single_rows]
        self.full_rows = self.rows.toarray() if is_full else None
        self.dense_columns = rows[self.dense].toarray().T
        self.sparse_rows = sp.diags_array(1.0 * ~dense) @ rows
        self.sparse_columns = self.sparse_rows.T.tocsr()

    def factor(self, scaling: Array) -> Callable[[Array, Array | float], tuple[Array, Array]]:
        """A function from a and b to x and y, where D has the diagonal `scaling`."""
        solve = self._factor_sparse_rows(scaling)
        dense = self.dense
        columns = self.dense_columns
        through = np.array([solve(column) for column in columns.T]).reshape(columns.T.shape)
        schur = np.diag(1 / scaling[dense]) + through @ columns

        def solve_all(a: Array, b: Array | float) -> tuple[Array, Array]:
            x = solve(self.sparse_columns @ a + b)
            on_dense = np.linalg.solve(schur, a[dense] / scaling[dense] - x @ columns)
            x += on_dense @ through
            y = a - scaling * (self.sparse_rows @ x)
            y[dense] = on_dense  # from x, its error would be multiplied by D
            return x, y

        return solve_all

    def _factor_sparse_rows(self, scaling: Array) -> Solve:
        """A solve with P + GᵀDG, with the dense rows left out of G."""
        single = self.single
        rest = self.rest
        partners = self.partners
        diagonal = self.bound_squares @ scaling[self.bounds] + TINY
        weights = scaling[self.links]
        coupling = weights[self.single_rows] * self.coefficients
        pivots = diagonal[single] + coupling * self.coefficients
        # Eliminating a singleton lowers its row's weight, as for two springs in series.
        weights[self.single_rows] *= diagonal[single] / pivots
        solve_rest = self._factor(self._gram(weights), diagonal[rest])

        def solve(right: Array) -> Array:
            x = np.empty(len(right))
            solved = solve_rest(right[rest] - (coupling * right[single] / pivots) @ partners)
            x[rest] = solved
            x[single] = (right[single] - coupling * (partners @ solved)) / pivots
            return x

        return solve

    def _gram(self, weights: Array) -> Sparse | Array:
        """P + GᵀDG on the columns that are left. A dense one may hold only its upper triangle."""
        if self.full_rows is not None:
            roots = self.full_rows * np.sqrt(weights)[:, None]
            return blas.dsyrk(1, roots.T) + self.quadratic.toarray()
        weighted = with_data(self.columns, self.columns.data * weights[self.columns.indices])
        return weighted @ self.rows + self.quadratic

    def _factor(self, gram: Sparse | Array, diagonal: Array) -> Solve:
        """A solve with gram + diagonal, under the least ridge at which it can be factored."""
        same = np.arange(len(diagonal))
        for ridge in RIDGES:
            matrix = gram + sp.diags_array(diagonal + ridge * gram.diagonal())
            with suppress(LinAlgError, SolverError):
                if not self.fills_in:
                    return factor_in_order(matrix.T, same, same)
                full = matrix if isinstance(matrix, np.ndarray) else matrix.toarray(order="F")
                factors = cho_factor(full, overwrite_a=True, check_finite=False)
                return partial(cho_solve, factors, check_finite=False)
        raise LinAlgError("The normal equations are singular in double precision.")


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
    dominant = gram + sp.diags_array(1 + gram.sum(axis=1))
    return columns[np.argsort(elimination_places(dominant.tocsr()))]
