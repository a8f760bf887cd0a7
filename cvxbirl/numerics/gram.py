"""RᵀR for sparse rows R, alone or on top of another symmetric matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import scipy.sparse as sp

from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.numerics.symmetric import Product, Symmetric


@dataclass(frozen=True, eq=False)
class Gram(Symmetric):
    """base + RᵀR. Unlike a plain sum, it keeps the use of the base's preconditioner."""

    rows: Sparse
    base: Symmetric | None = None

    def __matmul__(self, vectors: Array) -> Array:
        own = self.rows.T @ (self.rows @ vectors)
        return own if self.base is None else own + self.base @ vectors

    @cached_property
    def dense(self) -> Array:
        own = (self.rows.T @ self.rows).toarray()
        return own if self.base is None else own + self.base.dense

    def __add__(self, other: Symmetric) -> "Gram":
        if not isinstance(other, Gram):
            return Gram(self.rows, self.base + other if self.base else other)
        both = Gram(sp.csr_array(sp.vstack([self.rows, other.rows])), self.base)
        return both + other.base if other.base else both

    def preconditioner(self, shift: Callable[[], Sparse]) -> Product | None:
        return self.base.preconditioner(shift) if self.base else None
