"""The exact number that a float stands for.

It is the simplest fraction that rounds to the float, if that has a denominator of up to a million
and is simpler than the float's shortest decimal. Otherwise it is that decimal. So 1/3 is a third,
0.1 is a tenth, and 123456.789012 is what it says.

A fraction so near a number is one of the convergents of its continued fraction.
"""

from decimal import Decimal
from fractions import Fraction

import numpy as np

from cvxbirl.numerics.arrays import Array

MAX_DENOMINATOR = 10**6
_WHOLE = 2.0**53  # below this, floats hold every whole number


def fraction(number: float) -> Fraction:
    """The exact number that a finite float stands for."""
    tops, bottoms = ratios(np.array([number], float))
    return Fraction(tops[0], bottoms[0])


def ratios(numbers: Array, decimal: bool = False) -> tuple[Array, Array]:
    """Numerators and denominators for a vector of finite floats, as Python integers.

    Args:
        decimal: read each as its shortest decimal, as certificates of version 1 do.
    """
    written = [Decimal(repr(number)).as_integer_ratio() for number in numbers.tolist()]
    if not decimal:
        for at, top, bottom in _simple_fractions(numbers):
            digits = Decimal(repr(float(numbers[at]))).as_tuple().digits
            if abs(top) * bottom < 10 ** len(digits):  # it takes no more digits to write
                written[at] = top, bottom
    table = np.array(written, object).reshape(-1, 2)
    return table[:, 0], table[:, 1]


def _simple_fractions(numbers: Array) -> list[tuple[int, int, int]]:
    """(index, numerator, denominator) of the first convergent that rounds to each number, if any.

    Whole numbers are left out. The expansion is in floats, and each hit is tested by a division,
    which is correctly rounded.
    """
    found: list[tuple[int, int, int]] = []
    places = np.flatnonzero(numbers != np.floor(numbers))
    size = np.abs(numbers[places])
    rest = size - np.floor(size)
    last = np.stack([np.floor(size), np.ones(len(size))])  # numerators over denominators
    before = np.stack([np.ones(len(size)), np.zeros(len(size))])
    while len(places):
        inverse = 1 / np.maximum(rest, 0.5 / MAX_DENOMINATOR)
        term = np.floor(inverse)
        top, bottom = following = term * last + before
        allowed = (bottom <= MAX_DENOMINATOR) & (top < _WHOLE)
        hit = allowed & (top / bottom == np.abs(numbers[places]))
        signed = np.copysign(top[hit], numbers[places[hit]])
        found += zip(places[hit].tolist(), map(int, signed), map(int, bottom[hit]))
        going = allowed & ~hit
        places = places[going]
        rest = (inverse - term)[going]
        before = last[:, going]
        last = following[:, going]
    return found
