"""The exact number that a float stands for.

It is the simplest fraction that rounds to the float, if that has a denominator of up to a million
and is simpler than the float's shortest decimal. Otherwise it is that decimal. So 1/3 is a third,
0.1 is a tenth, and 123456.789012 is what it says.

A fraction so near a number is one of the convergents of its continued fraction.
"""

from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from cvxbirl.numerics.arrays import EPSILON, EXACT_WHOLE, Array

MAX_DENOMINATOR = 10**6
ROUNDINGS = 3  # the error of a few operations, in units of EPSILON times their terms


class Fractions(NamedTuple):
    """A long vector of exact numbers, few of them distinct: entry i is `distinct[codes[i]]`."""

    distinct: list[Fraction]
    codes: Array

    @classmethod
    def of(cls, numbers: Array) -> Self:
        """What a vector of finite floats stands for."""
        distinct, codes = np.unique(numbers, return_inverse=True)
        return cls(as_fractions(distinct), codes)

    def plus(self, other: "Fractions") -> "Fractions":
        """The sums, entry by entry."""
        width = len(other.distinct)
        both, codes = np.unique(self.codes * width + other.codes, return_inverse=True)
        sums = [self.distinct[key // width] + other.distinct[key % width] for key in both.tolist()]
        return Fractions(sums, codes)

    def each(self, function: Callable[[Fraction], Any], dtype: type = object) -> Array:
        """The function of each entry, worked out once for each distinct one."""
        return np.array([*map(function, self.distinct)], dtype)[self.codes]


def as_fractions(numbers: Array) -> list[Fraction]:
    """The exact numbers that a vector of finite floats stands for."""
    return list(map(Fraction, *ratios(numbers)))


def fraction(number: float) -> Fraction:
    """The exact number that a finite float stands for."""
    return as_fractions(np.array([number], float))[0]


def ratios(numbers: Array, decimal: bool = False) -> tuple[Array, Array]:
    """Numerators and denominators for a vector of finite floats, as Python integers.

    Args:
        decimal: read each as its shortest decimal, as certificates of version 1 do.
    """
    written = [Decimal(repr(number)).as_integer_ratio() for number in numbers.tolist()]
    if not decimal:
        simple = _simple_fractions(numbers, np.zeros(len(numbers)))
        for at, top, bottom in zip(*(column.tolist() for column in simple)):
            digits = Decimal(repr(float(numbers[at]))).as_tuple().digits
            if abs(top) * bottom < 10 ** len(digits):  # it takes no more digits to write
                written[at] = top, bottom
    table = np.array(written, object).reshape(-1, 2)
    return table[:, 0], table[:, 1]


@np.errstate(all="ignore")  # an infinite or NaN number matches no fraction, and stays
def tidied(numbers: Array, sizes: Array) -> Array:
    """Numbers that another program worked out in floats, put back on the fractions that it meant.

    (1 - 1/3) / 2 is 0.33333333333333337, which is not the float nearest to a third.

    Args:
        numbers: a vector.
        sizes: for each, the size of the terms that it was worked out from.
    """
    result = np.array(numbers, float)
    places, tops, bottoms = _simple_fractions(result, ROUNDINGS * EPSILON * sizes)
    result[places] = tops / bottoms
    return result


def _simple_fractions(numbers: Array, errors: Array) -> tuple[Array, Array, Array]:
    """The indices, numerators and denominators of the first convergents within these errors.

    Whole numbers are left out. The expansion is in floats, and each hit is tested by a division,
    which is correctly rounded.
    """
    places = np.flatnonzero(numbers != np.floor(numbers))
    inverse = np.abs(numbers[places])
    before = np.tile([[0.0], [1.0]], len(places))  # numerators over denominators
    last = before[::-1]
    found = [np.zeros((3, 0))]
    while len(places):
        term = np.floor(inverse)
        top, bottom = following = term * last + before
        allowed = (bottom <= MAX_DENOMINATOR) & (top < EXACT_WHOLE)
        hit = allowed & (np.abs(top / bottom - np.abs(numbers[places])) <= errors[places])
        found.append(np.array([places, np.copysign(top, numbers[places]), bottom])[:, hit])
        going = allowed & ~hit
        places = places[going]
        inverse = 1 / np.maximum((inverse - term)[going], 0.5 / MAX_DENOMINATOR)
        before = last[:, going]
        last = following[:, going]
    places, tops, bottoms = np.hstack(found).astype(np.int64)
    return places, tops, bottoms
