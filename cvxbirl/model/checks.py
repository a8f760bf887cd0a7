"""The checks that turn a user's value into a number or an array."""

import math
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.numerics.arrays import Array, first, is_sparse

# How far probabilities may miss a sum of 1. It admits rows that were saved in single precision.
SUM_TOLERANCE = 1e-6
MAX_MAGNITUDE = 1e100  # of any number given, so that squares and discounted sums stay finite


def floats(value: Any, name: str, *, copy: bool = True) -> Array:
    """A dense float64 copy, or without `copy` the array itself if it is one."""
    try:
        array = value.toarray() if is_sparse(value) else np.asarray(value)
        if np.iscomplexobj(array):
            raise TypeError("they are complex")
        return array.astype(float, copy=copy)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be a rectangular array of real numbers: {error}") from None


def unusable(array: Array) -> Array:
    """Where the entries are NaN, infinite or past MAX_MAGNITUDE."""
    return ~(np.abs(array) <= MAX_MAGNITUDE)


def positive(value: Any, name: str, *, or_zero: bool = False) -> float:
    """A finite number above zero."""
    usable = False
    with suppress(OverflowError):  # a whole number that no float can hold
        usable = isinstance(value, Real) and math.isfinite(value)
    if not usable or float(value) < 0 or (value == 0 and not or_zero):
        kind = "zero or a positive" if or_zero else "a positive"
        raise InputError(f"{name} must be {kind} number, not {value!r}.")
    return float(value)


def whole(value: Any, name: str, least: int = 0) -> int:
    """A whole number of at least `least`."""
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


def as_mask(chosen: Any, shape: tuple[int, ...], name: str) -> Array:
    """A mask over states or pairs, from itself or from any collection of indices."""
    form = "state indices" if len(shape) == 1 else "(state, action) indices"
    refusal = InputError(
        f"{name} must be a list of {form}, or a mask of shape {shape}. To look up a label, use "
        "mdp.states.index(label) or mdp.actions.index(label)."
    )
    try:
        listed = np.array(chosen if np.isscalar(chosen) else list(chosen))
    except (TypeError, ValueError):
        raise refusal from None
    if listed.dtype == bool and listed.shape == shape:
        return listed
    # Pairs in place of states are refused, but not a column of states as np.argwhere gives it.
    fits = listed.shape[1:] in ((), (1,)) if len(shape) == 1 else listed.shape[-1:] == (2,)
    # Text is refused even if it reads as a number: the link labelled "12" need not be state 12.
    if listed.dtype.kind not in "iuf" or (listed.size and not fits):
        raise refusal
    mask = np.zeros(shape, bool)
    columns = listed.reshape(-1, len(shape)).T
    mask[tuple(indices(column, size, name) for column, size in zip(columns, shape))] = True
    return mask


def check_level(level: float) -> None:
    """Refuse what cannot be an interval's confidence or probability."""
    if not positive(level, "level") < 1:
        raise InputError(f"level must be a share between 0 and 1, such as 0.95, not {level}.")
