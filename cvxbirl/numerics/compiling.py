"""Compile loops with numba. It is slow to load, so import this only for a large model."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache

from cvxbirl.numerics.arrays import Array, Sparse

Index = np.uint32  # unsigned, so that the loops need no test for negative indices
Raw = tuple[Array, Array, Array]  # a CSR matrix: where its rows start, its columns and its entries


def raw(matrix: Sparse) -> Raw:
    """A CSR matrix as compiled loops take it."""
    starts = matrix.indptr.astype(np.int32, copy=False).view(Index)
    return starts, matrix.indices.astype(np.int32, copy=False).view(Index), matrix.data


class _OptionalCache(FunctionCache):
    """numba's cache on disk, whose failures cost only the time to compile again.

    numba reads and writes it at a function's first call, and lets every error through.
    """

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # unpickling a damaged file can raise anything
            self._forget()
            return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except Exception:
            self._forget()  # the index is written first, and may now name an older file

    def _forget(self) -> None:
        """Empty the index, so that the next save starts afresh."""
        with suppress(OSError):
            self.flush()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile at the first call, and keep the machine code on disk if there is a place for it."""
    # Sums may be reordered, but infinities and NaN keep their meaning.
    kernel = numba.njit(function, nogil=True, fastmath={"contract", "reassoc"})
    with suppress(RuntimeError):  # neither the install nor the home folder can be written to
        kernel._cache = _OptionalCache(function)  # where `cache=True` puts numba's own
    return kernel
