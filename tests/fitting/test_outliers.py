"""An action that nobody takes may have any price."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cvxbirl as cb

P = cb.priors


def two_ways(*prices):
    """Three trips in four take the way that is cheaper by 1. The others are shut."""
    links = [("s", "o", "a", 1), ("p", "a", "b", 2), ("q", "a", "b", 3)]
    links += [(f"shut {k}", "a", "b", price) for k, price in enumerate(prices)]
    trips = [(0, 0, "s", 3000), (0, 1, "p", 3000), (1, 0, "s", 1000), (1, 1, "q", 1000)]
    return cb.from_network(
        pd.DataFrame(links, columns=["link", "from", "to", "cost"]),
        pd.DataFrame(trips, columns=["trip", "step", "link", "count"]),
    )


@pytest.mark.parametrize("prices", [[99], [9999], [1e6], [1e9], [9999, 1e6]], ids=str)
@pytest.mark.parametrize("method", ["causal-maxent", "boltzmann", "maxent"])
@pytest.mark.parametrize("prior", [None, P.Flat()], ids=repr)
def test_a_shut_link_leaves_the_logit_and_its_error(method, prior, prices):
    fit = cb.fit(two_ways(*prices), method, prior=prior)
    assert fit.weights[0] == pytest.approx(-np.log(3), abs=1e-3)
    assert fit.standard_errors[0] == pytest.approx(np.sqrt(1 / 3000 + 1 / 1000), rel=1e-2)
    assert fit.scale_known and not (fit.undetermined or fit.degenerate)


@pytest.mark.parametrize("method", sorted(set(cb.methods.DEFAULT) - {"mwal"}))
@pytest.mark.parametrize("count", [15, 100])
def test_shut_links_on_a_network_with_loops_hardly_move_any_method(method, count):
    world = cb.worlds.road_network(60, 2)
    problem = cb.worlds.demonstrate(world, count, 100, "soft")
    features = problem.features.matrix.toarray()
    unused = np.flatnonzero(problem.mdp.available.ravel() & (problem.counts.ravel() == 0))
    shut = unused[features[unused, 0] != 0][[0, -1]]
    closed = problem.replace(
        mdp=problem.mdp.without(
            pairs=np.isin(np.arange(len(features)), shut).reshape(world.mdp.shape)
        )
    )
    features[shut, 0] *= 1e6
    priced = problem.replace(features=features.reshape(*world.mdp.shape, -1))
    one, other = (cb.fit(each, method, restarts=0) for each in (priced, closed))
    np.testing.assert_allclose(one.weights, other.weights, atol=0.05 * np.abs(other.weights).max())
    assert one.degenerate == other.degenerate


def test_a_norm_that_the_user_asks_for_stays_plain():
    problem = two_ways(9999)
    plain, trimmed = (
        cb.fit(problem, "causal-maxent", prior=P.RewardNorm(1, trimmed=flag)).weights[0]
        for flag in (False, True)
    )
    assert abs(plain) < 0.01 and trimmed == pytest.approx(-np.log(3), abs=0.02)


def chain(features, seen):
    size = len(features)
    moves = np.eye(size)[np.clip(np.arange(size)[:, None] + [-1, 1], 0, size - 1)]
    return cb.Problem(cb.MDP(moves, 0.9), [[(state, 0)] for state in seen], features)


@pytest.mark.parametrize("width", [0.3, 0.7, 1, 2])
@pytest.mark.parametrize("size", [10, 40])
def test_the_peak_of_a_bump_and_a_goal_are_no_outliers_though_never_visited(size, width):
    bump = np.exp(-0.5 * (np.arange(size) / width) ** 2)
    features = np.column_stack([bump, 100 * np.eye(size)[0]])
    assert not chain(features, range(size // 2, size)).has_outliers


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.floats(1e3, 1e12), st.floats(-1e4, 1e4), st.floats(1e-6, 1e6))
def test_an_outlier_goes_to_the_median_in_any_units_unless_it_was_seen(seed, price, offset, unit):
    column = np.random.default_rng(seed).permutation(np.linspace(1, 3, 12))
    column[0] = price
    column = unit * (column + offset)
    expected = np.append(np.median(column), column[1:])
    found = chain(column[:, None], range(1, 12)).trimmed_features.given.toarray()[:, 0]
    np.testing.assert_array_equal(found, expected)
    assert not chain(column[:, None], range(12)).has_outliers
