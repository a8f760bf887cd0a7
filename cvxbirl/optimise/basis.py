"""Better coordinates for weights whose columns in a matrix are nearly dependent.

A date such as 20220701 beside a constant differs from a multiple of it only in the eighth digit,
and a Hessian or a solver, which squares that, cannot tell them apart. A pivoted QR factorisation
sorts the columns from the strongest. Each weak one is then replaced by its residual on those before
it. Strong columns stay as they are, and so keep their sparsity.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from cvxbirl import switches
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.numerics.symmetric import row_blocks, triangular_root

WEAK = 1e-3  # a unit column this near the others' span costs a convex solver its digits
DEPENDENT = 1e-12  # and one this near differs from it by rounding


def residual_basis(upper: Array, order: Array, weak: Array) -> Array:
    """(K, K): the weights that make each weak column its residual, and leave the others alone.

    Args:
        upper: the triangle of a pivoted QR factorisation of the matrix.
        order: its pivots.
        weak: the places, in that order, of the columns to replace.
    """
    basis = np.eye(len(order))
    for place in weak:
        matched = scipy.linalg.solve_triangular(upper[:place, :place], upper[:place, place])
        basis[order[:place], order[place]] = -matched
    return basis


@dataclass(frozen=True, eq=False)
class ReducedBasis:
    """For w = columns·z, a matrix's product keeps its range, and is well conditioned in z."""

    columns: Array  # (K, rank)
    seen: Array  # (K, rank), orthonormal in the coordinates sizes·w: all that the matrix sees
    sizes: Array

    def weights(self, coordinates: Array) -> Array:
        """Of all the weights with the same product, the shortest."""
        return self.seen @ (self.sizes * (self.columns @ coordinates) @ self.seen) / self.sizes

    def is_enough_for(self, other: Sparse) -> bool:
        """Whether another matrix ignores what this one does, and hardly sees its weak columns."""
        scaled = other.multiply(1 / self.sizes).tocsr()
        size = scaled.power(2).sum()
        unseen = size - np.sum((scaled @ self.seen) ** 2)
        magnified = np.sum((other @ self.columns) ** 2)
        return bool(unseen <= DEPENDENT * size and magnified <= size / WEAK**2)


def reduced_basis(matrix: Sparse, sizes: Array) -> ReducedBasis | None:
    """With the dependent columns dropped too. None if the columns, of these sizes, will do."""
    scaled = matrix.multiply(1 / sizes).tocsr()
    height, width = matrix.shape
    if min(height, width) > switches.BASIS_RANK or np.diff(scaled.indptr).max() <= 1:
        return None
    blocks = (scaled[block].toarray() for block in row_blocks(height, width))
    table = scaled.toarray() if height <= width else triangular_root(blocks, width)
    lengths = np.linalg.norm(table, axis=0)
    lengths[lengths == 0] = 1
    upper, order = scipy.linalg.qr(table / lengths, mode="r", pivoting=True)
    residuals = upper.diagonal()
    strong = np.sum(np.abs(residuals) > WEAK)
    rank = np.sum(np.abs(residuals) > DEPENDENT)
    if strong == width:
        return None
    columns = np.zeros((width, rank))
    columns[order[:rank]] = residual_basis(upper, np.arange(rank), np.arange(strong, rank))
    columns[:, strong:] /= residuals[strong:rank]
    seen = np.linalg.qr((upper[:rank, np.argsort(order)] * lengths).T)[0]
    return ReducedBasis(columns / (lengths * sizes)[:, None], seen, sizes)
