"""Array types, and the checks that turn a user's value into a number or an array."""

import math
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from cvxbirl.errors import InputError

Array: TypeAlias = NDArray[Any]
Sparse: TypeAlias = Any  # a scipy csr_array; scipy ships no types
Seed: TypeAlias = int | np.random.Generator | None

SUM_TOLERANCE = 1e-6  # rows saved in single precision
MAX_MAGNITUDE = 1e100  # squares and discounted sums stay finite


def floats(value: Any, name: str) -> Array:
    """A dense float64 copy."""
    try:
        array = value.toarray() if sp.issparse(value) else np.asarray(value)
        if np.iscomplexobj(array):
            raise TypeError("they are complex")
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of real numbers: {error}") from None


def compressed(matrix: Any) -> Sparse:
    """A canonical float64 CSR copy, with 32-bit indices and no stored zeros."""
    matrix = sp.csr_array(matrix, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    matrix.indices, matrix.indptr = sp.safely_cast_index_arrays(matrix, np.int32)
    return matrix


def with_data(matrix: Sparse, data: Array) -> Sparse:
    """A matrix with the same pattern and other entries."""
    return sp.csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)


def entry_rows(matrix: Sparse) -> Array:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def frozen(array: Array) -> Array:
    array.flags.writeable = False
    return array


def unusable(array: Array) -> Array:
    """Where the entries are NaN, infinite or past MAX_MAGNITUDE."""
    return ~(np.abs(array) <= MAX_MAGNITUDE)


def first(mask: Array) -> int:
    """The flat index of the first true entry."""
    return int(np.argmax(mask))


def shares(weights: Array) -> Array:
    """Each row divided by its sum. Rows of zeros stay zero."""
    totals = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)


def positive(value: Any, name: str, *, or_zero: bool = False) -> float:
    usable = isinstance(value, Real) and math.isfinite(value)
    if not usable or float(value) < 0 or (value == 0 and not or_zero):
        kind = "zero or a positive" if or_zero else "a positive"
        raise InputError(f"{name} must be {kind} number, not {value!r}.")
    return float(value)


def whole(value: Any, name: str, least: int = 0) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def indices(values: Any, size: int, name: str) -> Array:
    """Whole numbers in range(size)."""
    array = floats(values, f"{name} (Python takes indices, not labels)")
    wrong = ~((array >= 0) & (array < size) & (array == np.floor(array)))
    if wrong.any():
        raise InputError(
            f"{name}: {array.flat[first(wrong)]:g} is not an index from 0 to {size - 1}."
        )
    return array.astype(np.int64)
