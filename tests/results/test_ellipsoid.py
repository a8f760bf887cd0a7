import numpy as np
import pytest

from cvxbirl.results.ellipsoid import Changes, range_over


def searched(function, size):
    """The range over the unit ball, and the calls that it took."""
    calls = []

    def counted(u):
        calls.append(u)
        return function(u)

    zero = np.zeros(size)
    ends = range_over(Changes(counted, zero, np.ravel(function(zero))), np.eye(size))
    assert np.linalg.norm(calls, axis=1).max() < 1.01
    return ends, len(calls)


def curved(size, entries):
    slopes, others = np.random.default_rng(0).normal(size=(2, entries, size)) / np.sqrt(size)
    return lambda u: slopes @ u * (1 + others @ u / 2) + u[-1] ** 2 / 10


@pytest.mark.parametrize("entries", [1, 4, 14, 42])
def test_one_more_weight_never_changes_the_cost_by_much(entries):
    calls = np.array([searched(curved(size, entries), size)[1] for size in range(6, 70)])
    assert np.abs(np.diff(np.log(calls))).max() < np.log(1.25)
    assert calls.max() <= 90 + 2.2 * entries


@pytest.mark.parametrize("size", [2, 10])
def test_one_more_entry_never_changes_the_cost_by_much(size):
    calls = np.array([searched(curved(size, entries), size)[1] for entries in range(8, 60)])
    assert np.abs(np.diff(np.log(calls))).max() < np.log(1.25)


@pytest.mark.parametrize("size", [2, 10, 11, 30])
def test_a_slope_that_turns_is_followed(size):
    """x(1 + y) is greatest on the circle at y = 1/2, and its first slope leads only to 1."""
    ends, _ = searched(lambda u: u[0] * (1 + u[-1]) + u[0] ** 2 / 20, size)
    x, y = np.cos(angles := np.linspace(0, 2 * np.pi, 2000)), np.sin(angles)
    values = x * (1 + y) + x**2 / 20
    np.testing.assert_allclose(ends[:, 0], [values.min(), values.max()], rtol=0.04)


def test_entries_that_borrow_a_visit_are_exact_if_linear_and_stay_in_bounds_if_they_level_off():
    slopes = np.random.default_rng(0).normal(size=(300, 3))
    reach = np.linalg.norm(slopes, axis=1)
    np.testing.assert_allclose(searched(lambda u: slopes @ u, 3)[0], [-reach, reach])
    ends, _ = searched(lambda u: np.exp(8 * slopes @ u / reach), 3)
    assert (ends[0] >= -1).all()
    np.testing.assert_allclose(ends[0], np.exp(-8) - 1, atol=1e-3)
