"""Sparse LU factors of matrices that need no pivoting."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array, Sparse

Solve = Callable[..., Array]  # (right-hand sides, transpose=False) -> solutions
Ordering = Literal["NATURAL", "COLAMD", "MMD_AT_PLUS_A"]
_SHARED = 50_000  # numbers in a right-hand side from which threads pay


class Factoriser:
    """Factors M-matrices and positive definite ones, reusing the ordering of a like pattern."""

    def __init__(self) -> None:
        self._entries = -1
        self._order: Array = np.empty(0, int)
        self._place = self._order

    def __call__(self, matrix: Sparse) -> Solve:
        known = abs(matrix.nnz - self._entries) <= matrix.nnz // 100
        order, place = self._order, self._place
        if known:
            rows = matrix.tocsr()[order]
            matrix = sp.csr_array((rows.data, place[rows.indices], rows.indptr), shape=rows.shape)
        # Minimum degree halves the fill, but takes quadratic time on a dense row or column.
        ordering: Ordering = (
            "NATURAL" if known else "COLAMD" if hubs(matrix).any() else "MMD_AT_PLUS_A"
        )
        with _plain_failures(matrix.shape[0]):
            factors = splu(
                matrix.tocsc(),
                permc_spec=ordering,
                diag_pivot_thresh=0,
                relax=1,
                panel_size=2 if matrix.shape[0] < 200_000 else 8,
                options={"SymmetricMode": True},
            )
        if not known:
            self._entries, self._place = matrix.nnz, factors.perm_c.copy()
            self._order = np.argsort(self._place)

        def direct(right: Array, transpose: bool) -> Array:
            how: Literal["T", "N"] = "T" if transpose else "N"
            return factors.solve(right[order], how)[place] if known else factors.solve(right, how)

        @_plain_failures(matrix.shape[0])
        def solve(right: Array, transpose: bool = False) -> Array:
            if right.ndim == 2 and right.shape[1] > 1 and right.size >= _SHARED:
                # SuperLU releases the interpreter's lock, so the columns can be shared out.
                parts = np.array_split(right, min(right.shape[1], os.cpu_count() or 1, 4), axis=1)
                with ThreadPoolExecutor(len(parts)) as pool:
                    return np.hstack(list(pool.map(lambda part: direct(part, transpose), parts)))
            return direct(right, transpose)

        return solve


@contextmanager
def _plain_failures(size: int) -> Iterator[None]:
    """SuperLU fails on a zero pivot or for lack of memory, which it reports in three ways."""
    try:
        yield
    except (RuntimeError, SystemError, MemoryError) as error:
        if "singular" in str(error):
            raise SolverError(
                "A linear system is singular in double precision: episodes last too long. "
                "Use a discount further below 1."
            ) from None
        raise MemoryError(
            f"The sparse factors of a system of {size:,} equations do not fit in memory."
        ) from error


def hubs(matrix: Sparse) -> Array:
    """The states linked to very many others, such as the one that a reset leads to."""
    degree = np.diff(matrix.indptr) + np.bincount(matrix.indices, minlength=matrix.shape[0])
    return degree > 100 + 10 * np.sqrt(matrix.shape[0])
