"""Array types, and small operations on dense and sparse arrays."""

from functools import reduce
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Sparse: TypeAlias = sp.csr_array
Seed: TypeAlias = int | np.random.Generator | None

NONE = -1  # in place of an index: no action, no goal, a state that was not seen, no such entry
EPSILON = float(np.finfo(float).eps)
EXACT_WHOLE = 2**53  # from here on, floats skip whole numbers
THIN = 16  # up to this many columns, `row_maxima` is quicker a column at a time


def is_sparse(value: Any) -> bool:
    """Of any scipy format. Unlike scipy's own test, it leaves the value's static type alone."""
    return sp.issparse(value)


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


def stored_at(matrix: Sparse, rows: Array, columns: Array) -> Array:
    """The index of a canonical matrix's entry at each place, or NONE."""
    width = np.int64(matrix.shape[1])
    keys = entry_rows(matrix) * width + matrix.indices
    wanted = rows * width + columns
    found = np.searchsorted(keys, wanted)
    exists = (np.append(keys, NONE)[found] == wanted) & (rows != NONE) & (columns != NONE)
    return np.where(exists, found, NONE)


def group_shares(amounts: Array, group: Array) -> Array:
    """Each amount over the sum of those in its group. A group of zeros stays zero."""
    totals = np.bincount(group, amounts)[group]
    return amounts / np.where(totals > 0, totals, 1)


def scaled_rows(matrix: Any, factors: Array) -> Sparse:
    """Each row times its factor. With a mask, the other rows are left empty."""
    return sp.csr_array(sp.diags_array(1.0 * factors) @ matrix)


def picking(chosen: Array, width: int) -> Sparse:
    """The matrix with a 1 in each row's chosen column, and none for NONE."""
    has_one = chosen != NONE
    starts = np.append(0, np.cumsum(has_one))
    return sp.csr_array((np.ones(starts[-1]), chosen[has_one], starts), shape=(len(chosen), width))


def incidence(rows: Array, columns: Array, shape: tuple[int, int]) -> Sparse:
    """The matrix that counts how often each (row, column) is listed."""
    places = rows.astype(np.int32), columns.astype(np.int32)
    return sp.csr_array((np.ones(len(rows)), places), shape=shape)


def run_starts(keys: Array) -> Array:
    """Where each run of equal keys begins. No key is negative."""
    return np.flatnonzero(np.diff(keys, prepend=-1))


def ranges(starts: Array, lengths: Array) -> Array:
    """The ranges of these lengths from these starts, end to end: the entries of some CSR rows."""
    places = np.cumsum(lengths) - lengths  # of each range in the result
    offsets = np.repeat(starts - places, lengths)
    return offsets + np.arange(len(offsets))


def grouped(keys: Array) -> tuple[Array, list[Array]]:
    """The distinct keys in rising order, and the indices at which each stands."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return distinct, np.split(order, firsts)[1:]


def frozen(array: Array) -> Array:
    """The same array, made read-only."""
    array.flags.writeable = False
    return array


def first(mask: Array) -> int:
    """The flat index of the first true entry."""
    return int(np.argmax(mask))


def shares(weights: Array) -> Array:
    """Each row divided by its sum. Rows of zeros stay zero."""
    totals = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)


def largest(vector: Array) -> float:
    """max |x|, with no copy."""
    return max(vector.max(), -vector.min())


def row_maxima(table: Array) -> Array:
    """The largest entry of each row.

    numpy is slow to reduce along a short last axis, so a thin table is taken by columns.
    """
    return reduce(np.maximum, table.T) if table.shape[1] <= THIN else table.max(axis=1)


def overwrite_rows(matrix: Sparse, rows: Array, new: Sparse) -> bool:
    """Put `new` in place of these rows. False, with nothing done, unless the lengths are equal."""
    starts = matrix.indptr[rows]
    lengths = np.diff(new.indptr)
    if (matrix.indptr[rows + 1] - starts != lengths).any():
        return False
    entries = ranges(starts, lengths)
    matrix.indices[entries] = new.indices
    matrix.data[entries] = new.data
    return True


def top_indices(sizes: Array, count: int) -> Array:
    """The indices of so many of the greatest entries, in rising order. Ties go to the earlier."""
    return np.sort(np.argsort(-sizes, kind="stable")[:count])
