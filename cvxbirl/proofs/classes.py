"""Classes of states with equal value, and the rows that differ once states stand for their classes.

Ties come from symmetry, so a model with many has few distinct values. A class is only a guess from
approximate values. Whatever is built on one is checked exactly, on the distinct rows.
"""

import numpy as np
import pandas as pd

from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.contingency import representatives
from cvxbirl.proofs.exact import ExactRows

SAME_VALUE = 1e-12  # floats that differ by at most this share are guessed to be one number
END = 0  # the class of the terminal states, and of no other


def equal_values(values: Array, ends: Array, error: int | None = None) -> Array:
    """Each state's class, from floats, or from whole numbers that are each within `error`."""
    codes, distinct = pd.factorize(values[~ends])
    order = np.argsort(distinct)
    rising = distinct[order]
    width = SAME_VALUE * np.abs(rising[1:]) if error is None else 2 * error
    by_code = np.empty(len(order), np.int64)
    by_code[order] = np.cumsum(np.append(True, np.diff(rising) > width))
    classes = np.full(len(values), END)
    classes[~ends] = by_code[codes]
    return classes


def singletons(ends: Array) -> Array:
    """A class for each state."""
    return np.cumsum(~ends) * ~ends


def are_few(classes: Array) -> bool:
    """Whether the classes at least halve the unknowns, and so are worth a guess."""
    return bool(2 * classes.max() <= np.count_nonzero(classes))


def distinct_rows(rows: ExactRows, classes: Array) -> tuple[Array, Array]:
    """One row of each kind, and each row's kind.

    Rows of a kind leave the same class, pay the same, and enter the same classes with the same
    weights, so they have the same residual. They are compared entry by entry, never by a hash.
    """
    moves = _joint(classes[rows.successors], pd.factorize(rows.weights)[0])
    kinds = _joint(classes[rows.state], pd.factorize(rows.paid)[0])
    lengths = np.diff(rows.starts)
    longer = np.arange(len(kinds))
    used = kinds.max() + 1
    for place in range(lengths.max()):
        longer = longer[lengths[longer] > place]
        finer = _joint(kinds[longer], moves[rows.starts[longer] + place])
        kinds[longer] = used + finer  # numbers that no shorter row has
        used += finer.max() + 1
    kinds = pd.factorize(kinds)[0]
    return representatives(kinds), kinds


def _joint(first: Array, second: Array) -> Array:
    """A number from 0 for each distinct couple of whole numbers."""
    return pd.factorize(first * (second.max() + 1) + second)[0]
