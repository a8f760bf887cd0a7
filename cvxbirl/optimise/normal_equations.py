"""Solves with P + GᵀDG, for one sparse G and a new diagonal D at each call.

A dense row or column of G would fill the factors in, so the variables are taken in three groups.

1. A singleton appears in one sparse row, apart from its bounds. It is eliminated by hand.
2. The block holds most variables, and gets sparse or banded factors.
3. The border is the dense columns, and a multiplier for each dense row: a small Schur complement.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack, lu_factor, lu_solve
from scipy.sparse.csgraph import reverse_cuthill_mckee

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, with_data
from cvxbirl.numerics.factor import Factoriser

Solve = Callable[[Array], Array]

DENSE = 10  # times as many entries as the median row or column has
LEAST_DENSE = 30  # entries; fewer cause little fill, however short the others are
MOST_BORDER = 200  # rows, and as many columns: each costs a solve at every iteration
NARROW_BAND = 300  # up to this bandwidth, LAPACK's band factors beat SuperLU's sparse ones
# Shares of the diagonal that are added to it, in turn, until rounding leaves every pivot positive.
RIDGES = (1e-16, 1e-14, 1e-12, 1e-9)
TINY = 1e-30  # the pivot of a variable that nothing constrains


class NormalEquations:
    """`fills_in` says that the block's sparse factors would be full, as on a random graph."""

    def __init__(self, rows: Sparse, quadratic: Sparse, fills_in: bool = False) -> None:
        lengths = np.diff(rows.indptr)
        border = _outliers(np.bincount(rows.indices, minlength=rows.shape[1]))
        self.dense = _outliers(np.diff(rows[:, ~border].indptr))
        bounds, linking = (lengths == 1) & ~self.dense, (lengths > 1) & ~self.dense
        single = _singletons(rows[linking], ~border & (np.diff(quadratic.indptr) == 0))
        self.single, self.border = np.flatnonzero(single), np.flatnonzero(border)
        self.block, self.bandwidth = _banded_order(rows[linking], quadratic, ~border & ~single)
        self.banded = fills_in or self.bandwidth <= NARROW_BAND
        self.factoriser = Factoriser()
        self.bounds, self.linking = np.flatnonzero(bounds), np.flatnonzero(linking)
        self.bound_squares = rows[bounds].power(2).T.tocsr()
        groups = (self.single, self.block, self.border)
        self.on_single, self.on_block, self.on_border = (rows[linking][:, g] for g in groups)
        self.block_t, self.single_t = self.on_block.T.tocsr(), self.on_single.T.tocsr()
        self.dense_rows = [rows[self.dense][:, group].toarray().T for group in groups]
        self.quadratic = [[quadratic[one][:, other] for other in groups[1:]] for one in groups[1:]]

    def factor(self, scaling: Array) -> Solve:
        """`scaling` is D's diagonal."""
        single, block, border = self.single, self.block, self.border
        diagonal, weights = self.bound_squares @ scaling[self.bounds] + TINY, scaling[self.linking]
        # Eliminating a singleton lowers its row's weight, as for two springs in series.
        coupling = _scaled_columns(self.single_t, weights)
        pivots = diagonal[single] + coupling.multiply(self.single_t).sum(axis=1)
        weights[self.single_t.indices] *= (diagonal[single] / pivots)[entry_rows(self.single_t)]
        dense_single, dense_block, dense_border = self.dense_rows
        carried = coupling.T @ (dense_single / pivots[:, None])

        on_block, on_border = self.on_block, self.on_border
        block_t, border_t = _scaled_columns(self.block_t, weights), on_border.T * weights
        (block_p, edge_p), (_, corner_p) = self.quadratic
        solve = self._factor_block(block_t @ on_block + block_p + sp.diags_array(diagonal[block]))
        edge = np.hstack(
            [(block_t @ on_border + edge_p).toarray(), dense_block - self.block_t @ carried]
        )
        corner = (border_t @ on_border + corner_p).toarray() + np.diag(diagonal[border])
        corner += np.diag(RIDGES[0] * corner.diagonal())
        side = dense_border - on_border.T @ carried
        last = np.diag(1 / scaling[self.dense]) + dense_single.T @ (dense_single / pivots[:, None])
        through = solve(edge)
        schur = np.block([[corner, side], [side.T, -last]]) - edge.T @ through
        schur_factors = lu_factor(schur, check_finite=False)

        def solve_all(right: Array) -> Array:
            first = right[single] / pivots
            on_rows = first @ coupling
            inner = solve(right[block] - self.block_t @ on_rows)
            outer = np.append(right[border] - on_rows @ on_border, -first @ dense_single)
            outer = lu_solve(schur_factors, outer - inner @ edge, check_finite=False)
            x = np.empty(len(right))
            x[block], x[border] = inner - through @ outer, outer[: len(border)]
            pushed = coupling @ (on_block @ x[block] + on_border @ x[border])
            x[single] = first - (pushed + dense_single @ outer[len(border) :]) / pivots
            return x

        return solve_all

    def _factor_block(self, matrix: Sparse) -> Solve:
        if not self.banded:
            return self.factoriser(matrix + sp.diags_array(RIDGES[0] * matrix.diagonal()))
        rows, size = entry_rows(matrix), matrix.shape[0]
        lower = rows >= matrix.indices
        for ridge in RIDGES:
            band = np.zeros((self.bandwidth + 1, size), order="F")
            band[(rows - matrix.indices)[lower], matrix.indices[lower]] = matrix.data[lower]
            band[0] *= 1 + ridge
            factor, failed = lapack.dpbtrf(band, lower=True, overwrite_ab=True)
            if not failed:
                return lambda right: lapack.dpbtrs(factor, right, lower=True)[0]
        raise SolverError("The normal equations are singular in double precision.")


def _outliers(lengths: Array) -> Array:
    """A mask of the few rows or columns that are far longer than the rest."""
    typical = np.median(lengths[lengths > 2]) if (lengths > 2).any() else 0
    crowd = np.sort(lengths)[-MOST_BORDER - 1] if len(lengths) > MOST_BORDER else 0
    return lengths > max(DENSE * typical, LEAST_DENSE, crowd)


def _singletons(rows: Sparse, allowed: Array) -> Array:
    """A mask of the allowed columns that have one entry, in a row with no other such column."""
    lone = allowed & (np.bincount(rows.indices, minlength=len(allowed)) == 1)
    sharing = (rows != 0) @ (1.0 * lone)
    lone[rows.indices[sharing[entry_rows(rows)] > 1]] = False
    return lone


def _banded_order(rows: Sparse, quadratic: Sparse, chosen: Array) -> tuple[Array, int]:
    """The chosen columns, in an order that keeps the entries near the diagonal, and how near."""
    pattern = abs(rows[:, chosen])
    links = (pattern.T @ pattern + abs(quadratic[chosen][:, chosen])).tocsr()
    order = reverse_cuthill_mckee(links, symmetric_mode=True)
    place = np.argsort(order)
    bandwidth = (place[entry_rows(links)] - place[links.indices]).max(initial=0)
    return np.flatnonzero(chosen)[order], int(bandwidth)


def _scaled_columns(matrix: Sparse, factors: Array) -> Sparse:
    return with_data(matrix, matrix.data * factors[matrix.indices])
