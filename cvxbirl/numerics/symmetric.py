"""Symmetric matrices that may be too large to write down, such as a Hessian in many weights.

A sum of two stays implicit. `Implicit` is given by two functions, and `Gram` by sparse rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from cvxbirl.numerics.arrays import Array, Sparse

BLOCK = 250_000  # numbers of a tall dense matrix held at a time, so that they stay in the cache
Product = Callable[[Array], Array]  # (K, m) -> (K, m)


class Symmetric(ABC):
    """A (K, K) matrix. Whoever uses it chooses between products with it and its entries."""

    @abstractmethod
    def __matmul__(self, vectors: Array) -> Array:
        """The product with (K, m) vectors."""

    @property
    @abstractmethod
    def dense(self) -> Array:
        """The entries, worked out once."""

    def preconditioner(self, shift: Callable[[], Sparse]) -> Product | None:
        """Products with nearly (self + shift())⁻¹, if its structure makes them cheap."""
        return None

    def __add__(self, other: "Symmetric") -> "Symmetric":
        return Implicit(lambda v: self @ v + other @ v, lambda: self.dense + other.dense)


@dataclass(frozen=True, eq=False)
class Implicit(Symmetric):
    """Given by a function for its products, and one for its entries."""

    product: Product
    entries: Callable[[], Array]

    @classmethod
    def of(cls, entries: Callable[[], Array]) -> "Implicit":
        """A matrix whose products are no cheaper than its entries."""
        matrix: Implicit = cls(lambda vectors: matrix.dense @ vectors, entries)
        return matrix

    def __matmul__(self, vectors: Array) -> Array:
        return self.product(vectors)

    @cached_property
    def dense(self) -> Array:
        entries = self.entries()
        return (entries + entries.T) / 2


def row_blocks(rows: int, width: int, depth: int = 1) -> list[slice]:
    """Slices that cut a (rows, depth, width) array into blocks of about BLOCK numbers."""
    lines = max(BLOCK // width, 4 * width)  # fewer waste the time of a matrix product
    height = max(lines // depth, 1)
    return [slice(start, start + height) for start in range(0, rows, height)]


def triangular_root(blocks: Iterable[Array], width: int) -> Array:
    """R, (width, width), with RᵀR = AᵀA for the blocks of A's rows.

    AᵀA itself would lose half the digits, and with them a date that stands beside a constant.
    """
    root: Array = np.zeros((width, width))
    for block in blocks:
        stacked = np.empty((width + len(block), width), order="F")
        stacked[:width] = root
        stacked[width:] = block
        root = scipy.linalg.qr(stacked, overwrite_a=True, mode="raw", check_finite=False)[1]
    return root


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
