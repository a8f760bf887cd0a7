"""Better coordinates for weights that matter only through a matrix's product with them."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from cvxbirl import switches
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.numerics.symmetric import row_blocks, triangular_root

WEAK = 1e-3  # a column that differs so little from the others' span costs a solver its digits
NULL = 1e-12  # and one that differs this little differs by rounding


@dataclass(frozen=True, eq=False)
class Basis:
    """For w = columns·z, the product keeps its range, and is well conditioned in z."""

    columns: Array  # (K, rank)
    seen: Array  # (K, rank), orthonormal in the coordinates sizes·w: all that the matrix sees
    sizes: Array

    def weights(self, coordinates: Array) -> Array:
        """Of all the weights with the same product, the shortest."""
        return self.seen @ (self.sizes * (self.columns @ coordinates) @ self.seen) / self.sizes

    def is_enough_for(self, other: Sparse) -> bool:
        """Whether another matrix ignores what this one does, and hardly sees its weak columns."""
        scaled = other.multiply(1 / self.sizes).tocsr()
        size, seen = scaled.power(2).sum(), np.sum((scaled @ self.seen) ** 2)
        return bool(
            size - seen <= NULL * size and np.sum((other @ self.columns) ** 2) <= size / WEAK**2
        )


def better_basis(matrix: Sparse, sizes: Array) -> Basis | None:
    """None if the columns, which have these sizes, are independent enough as they are.

    A pivoted QR factorisation keeps the strong columns, and so their sparsity. It drops the
    dependent ones, and replaces each weak one by its difference from the others.
    """
    scaled, (height, width) = matrix.multiply(1 / sizes).tocsr(), matrix.shape
    if min(height, width) > switches.BASIS_RANK or np.diff(scaled.indptr).max() <= 1:
        return None
    blocks = (scaled[block].toarray() for block in row_blocks(height, width))
    table = scaled.toarray() if height <= width else triangular_root(blocks, width)
    lengths = np.linalg.norm(table, axis=0)
    lengths[lengths == 0] = 1
    upper, order = scipy.linalg.qr(table / lengths, mode="r", pivoting=True)
    strong, rank = (np.sum(np.abs(upper.diagonal()) > least) for least in (WEAK, NULL))
    if strong == width:
        return None
    columns = np.zeros((width, rank))
    columns[order[:rank]] = np.eye(rank)
    columns[order[:rank], strong:] = np.linalg.inv(upper[:rank, :rank])[:, strong:]
    seen = np.linalg.qr((upper[:rank, np.argsort(order)] * lengths).T)[0]
    return Basis(columns / (lengths * sizes)[:, None], seen, sizes)
