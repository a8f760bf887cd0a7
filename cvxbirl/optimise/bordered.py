"""The equations of `normal_equations`, for G = [B F] with B sparse and F hundreds of full columns.

F stays a dense array, so BLAS does its arithmetic, and no index of it is stored. This module loads
the compiler, so import it only where it is used.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from cvxbirl.numerics.arrays import Array, Sparse, entry_rows
from cvxbirl.numerics.cholesky import Cholesky
from cvxbirl.numerics.factor import places_for_graph
from cvxbirl.optimise.normal_equations import TINY, NormalEquations, factor_with_ridge


class BorderedEquations(NormalEquations):
    """The system for G = `rows`, of which the last `width` columns are F, and P = 0."""

    def __init__(self, rows: Sparse, width: int) -> None:
        sparse = rows[:, :-width]
        size = sparse.shape[1]
        links = (abs(sparse).T @ abs(sparse) + sp.eye_array(size)).tocsr()
        first = np.argsort(places_for_graph(links))
        self._order = np.append(first, size + np.arange(width))
        self._sparse = sparse[:, first]
        self._full = rows[:, -width:].toarray()
        self._inner = sp.triu(links[first][:, first], format="csr").sorted_indices()
        self._in_corner = np.triu(np.ones((width, width), bool))
        border = sp.csr_array(np.ones((size, width), bool))
        blocks = [[self._inner, border], [None, sp.csr_array(self._in_corner)]]
        upper = sp.block_array(blocks, format="csr").sorted_indices()
        self._is_inner = upper.indices < size
        self._diagonal = upper.indptr[:-1]
        self._cholesky = Cholesky(upper)

    def factor(self, scaling: Array) -> Callable[[Array, Array], tuple[Array, Array]]:
        """A function from a and b to x and y, where D has the diagonal `scaling`."""
        sparse = self._sparse
        full = self._full
        substitute = factor_with_ridge(self._cholesky, self._gram(scaling), self._diagonal, TINY)

        def solve(a: Array, b: Array) -> tuple[Array, Array]:
            ordered = substitute(np.append(a @ sparse, a @ full) + b[self._order])
            in_sparse, in_full = np.split(ordered, [sparse.shape[1]])
            x = np.empty(len(b))
            x[self._order] = ordered
            return x, a - scaling * (sparse @ in_sparse + full @ in_full)

        return solve

    def _gram(self, scaling: Array) -> Array:
        """The entries in the upper triangle of GᵀDG, row by row."""
        roots = np.sqrt(scaling)
        sparse = sp.diags_array(roots) @ self._sparse
        full = roots[:, None] * self._full
        columns = sparse.T.tocsr()
        entries = np.empty(len(self._is_inner))
        entries[self._is_inner] = (columns @ sparse)[entry_rows(self._inner), self._inner.indices]
        entries[~self._is_inner] = np.append(columns @ full, (full.T @ full)[self._in_corner])
        return entries
