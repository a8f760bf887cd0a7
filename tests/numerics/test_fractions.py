from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cvxbirl.numerics.fractions import fraction, ratios


def test_a_fraction_with_a_denominator_of_up_to_a_million_comes_back():
    rng = np.random.default_rng(0)
    bottoms = np.ceil(10 ** rng.uniform(0, 6, 20_000)).astype(int)
    tops = np.rint(bottoms * rng.uniform(-3, 3, len(bottoms))).astype(int)
    found = map(Fraction, *ratios(tops / bottoms))
    assert list(found) == list(map(Fraction, tops.tolist(), bottoms.tolist()))


@pytest.mark.parametrize(
    "text", ["0.1", "-0.1234567", "123456.789012", "1e23", "5e-324", "0.33333333333333337", "0"]
)
def test_a_decimal_stays_as_it_is(text):
    assert fraction(float(text)) == Fraction(text)


@settings(derandomize=True, deadline=None)
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_the_exact_number_rounds_to_its_float(number):
    assert float(fraction(number)) == number
