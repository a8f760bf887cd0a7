"""LU factors of matrices that need no pivoting: M-matrices, and positive definite ones.

Every pivot is taken from the diagonal, so the only choice is the order of the rows and columns.
That order decides how sparse the factors are, and depends on the pattern alone, so it is reused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack
from scipy.sparse.linalg import spilu, splu

from cvxbirl import switches
from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.numerics.threads import THREADS, FreedByMaker, in_threads

Solve = Callable[..., Array]  # (right-hand sides, transpose=False) -> solutions
Ordering = Literal["NATURAL", "MMD_AT_PLUS_A"]

LIKE_PATTERN = 0.01  # a matrix whose count of entries is this near the last one's keeps its order


class Factoriser:
    """Factors one sparse matrix after another, and reuses the ordering of a like pattern."""

    def __init__(self) -> None:
        self._entries = 0
        self._hubs: Array = np.empty(0, bool)
        self._place: Array = np.empty(0, int)  # of each row and column, in the last ordering

    def __call__(self, matrix: Sparse) -> Solve:
        """The function that solves with this matrix, or with its transpose."""
        crowded = hubs(matrix)
        same_hubs = np.array_equal(crowded, self._hubs)
        if not same_hubs or abs(matrix.nnz - self._entries) > LIKE_PATTERN * matrix.nnz:
            if not crowded.any():
                factors = superlu(matrix.tocsc(), "MMD_AT_PLUS_A")
                self._remember(matrix, crowded, factors.perm_c.copy())
                return _solver(factors.solve, matrix.shape[0])
            self._remember(matrix, crowded, elimination_places(matrix))
        order = np.argsort(self._place)
        rows = matrix.tocsr()[order]
        rows = sp.csr_array((rows.data, self._place[rows.indices], rows.indptr), rows.shape)
        return factor_in_order(rows.tocsc(), order, self._place)

    def _remember(self, matrix: Sparse, crowded: Array, place: Array) -> None:
        self._entries = matrix.nnz
        self._hubs = crowded
        self._place = place


def elimination_places(matrix: Sparse) -> Array:
    """Where to move each row and column, so that the factors of this pattern stay sparse.

    Hubs go last. Minimum degree would take quadratic time over them, and a dense row that is
    eliminated early fills each row that leads to it.
    """
    crowded = hubs(matrix)
    others = np.flatnonzero(~crowded)
    places = np.empty(len(crowded), np.int32)
    places[crowded] = np.arange(len(others), len(crowded))
    if len(others):
        rest = matrix.tocsr()[others][:, others] if crowded.any() else matrix
        places[others] = _minimum_degree(rest.tocsc())
    return places


def _minimum_degree(matrix: sp.csc_array) -> Array:
    """SuperLU's ordering. scipy gives it only with factors, so these drop nearly every entry."""
    return superlu(matrix, "MMD_AT_PLUS_A", partial(spilu, drop_tol=1, fill_factor=1)).perm_c


def places_for_graph(links: Sparse) -> Array:
    """`elimination_places` for every matrix with the pattern of I + links, which are positive."""
    # Any matrix with this pattern will do, and a dominant diagonal makes it safe to factor.
    diagonal = 1 + links.sum(axis=1).max(initial=0)
    return elimination_places(links + diagonal * sp.eye_array(links.shape[0], format="csr"))


def factor_in_order(permuted: sp.csc_array, order: Array, place: Array) -> Solve:
    """Solves with a matrix, given as `matrix[order][:, order]`. `place` inverts `order`."""
    factors = superlu(permuted, "NATURAL")
    return _solver(lambda right, how: factors.solve(right[order], how)[place], len(order))


def factor_dense(matrix: Array) -> Solve | None:
    """Overwrites a matrix whose rows are diagonally dominant. None if it is all but singular.

    LAPACK sees the transpose, and so has no reason to pivot. If rounding makes it do so, its
    answers would lose the relative accuracy that an M-matrix's have.
    """
    factors, pivots, failure = lapack.dgetrf(matrix.T, overwrite_a=True)
    if failure or (pivots != np.arange(len(pivots))).any():
        return None

    def solve(right: Array, transpose: bool = False) -> Array:
        # The wrapper shifts the pivots in place while it runs, so each call needs its own.
        return lapack.dgetrs(factors, pivots.copy(), right, trans=int(not transpose))[0]

    return solve


def factor_banded(bands: Array, order: Array, place: Array) -> Solve | None:
    """`factor_dense` for `matrix[order][:, order]`, with entries at most b from its diagonal.

    Args:
        bands: (size, 3b + 1), with entry (i, j) at [i, 2b + j - i]. It is overwritten.
    """
    band = bands.shape[1] // 3
    factors, pivots, failure = lapack.dgbtrf(bands.T, band, band, overwrite_ab=True)
    if failure or (pivots != np.arange(len(pivots))).any():
        return None

    def solve(right: Array, transpose: bool = False) -> Array:
        how = int(not transpose)
        return lapack.dgbtrs(factors, band, band, right[order], pivots.copy(), how)[0][place]

    return solve


def hubs(matrix: Sparse) -> Array:
    """The states linked to very many others, such as the one that a reset leads to."""
    degree = np.diff(matrix.indptr) + np.bincount(matrix.indices, minlength=matrix.shape[0])
    return degree > 100 + 10 * np.sqrt(matrix.shape[0])  # the usual bound for a dense row


def singular() -> SolverError:
    """The error for a system with a zero pivot."""
    return SolverError(
        "A linear system is singular in double precision: episodes last too long. "
        "Use a discount further below 1."
    )


def superlu(
    matrix: sp.csc_array, ordering: Ordering, method: Callable[..., Any] = splu
) -> Any:  # scipy's stubs omit `trans`
    """SuperLU's factors, with diagonal pivots. Raises `SolverError` if one is zero."""
    if not matrix.diagonal().all():  # SuperLU can write out of bounds on a pattern with no pivot
        raise singular()
    with _plain_failures(matrix.shape[0]):
        factors = method(
            matrix,
            permc_spec=ordering,
            diag_pivot_thresh=0,
            relax=1,
            panel_size=2 if matrix.shape[0] < switches.WIDE_PANELS else 8,
            options={"SymmetricMode": True},
        )
    return FreedByMaker(factors)


def _solver(substitute: Callable[[Array, str], Array], size: int) -> Solve:
    """A `Solve` from SuperLU's own, which shares many right-hand sides among threads."""

    def solve(right: Array, transpose: bool = False) -> Array:
        how = "T" if transpose else "N"
        with _plain_failures(size):
            if right.ndim == 1 or right.shape[1] == 1 or right.size < switches.THREADED_NUMBERS:
                return substitute(right, how)
            parts = np.array_split(right, min(right.shape[1], THREADS), axis=1)
            return np.hstack(in_threads(lambda part: substitute(part, how), parts))

    return solve


@contextmanager
def _plain_failures(size: int) -> Iterator[None]:
    """SuperLU fails on a zero pivot, or for lack of memory, which it reports in three ways."""
    try:
        yield
    except (RuntimeError, SystemError, MemoryError) as error:
        if "singular" in str(error):
            raise singular() from None
        raise MemoryError(
            f"The sparse factors of a system of {size:,} equations do not fit in memory."
        ) from error
