"""Numbers that another program worked out in floats, put back on the fractions that it meant.

(1 - 1/3) / 2 is 0.33333333333333337, which is not the float nearest to a third. A fraction p/q
within 1/2q² of a number is a convergent of its continued fraction, so only those are tried.
"""

import numpy as np

from cvxbirl.numerics.arrays import EPSILON, Array
from cvxbirl.numerics.fractions import MAX_DENOMINATOR

ROUNDINGS = 3  # the error of a few operations, in units of EPSILON times their terms


@np.errstate(all="ignore")  # an infinite or NaN number matches no fraction, and stays
def tidied(numbers: Array, sizes: Array) -> Array:
    """Each number, as the float nearest to a simple fraction if it is within rounding of one.

    Args:
        numbers: a vector.
        sizes: for each, the size of the terms that it was worked out from.
    """
    result = np.array(numbers, float)
    places = np.arange(len(result))
    rest = result.copy()
    # Rows of numerators and denominators, for the last two convergents.
    older = np.tile([[0.0], [1.0]], len(result))
    newer = older[::-1]
    while len(places):
        whole = np.floor(rest)
        older, newer = newer, whole * newer + older
        fraction = newer[0] / newer[1]
        simple = newer[1] <= MAX_DENOMINATOR
        near = np.abs(fraction - numbers[places]) <= ROUNDINGS * EPSILON * sizes[places]
        result[places[simple & near]] = fraction[simple & near]
        going = simple & ~near
        places = places[going]
        rest = 1 / (rest - whole)[going]
        older = older[:, going]
        newer = newer[:, going]
    return result
