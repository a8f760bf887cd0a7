"""Intervals reach past the bias that noise in estimated transitions gives a forecast."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cvxbirl as cb
from cvxbirl.errors import UnboundedError
from cvxbirl.model.estimate import estimate_problem
from cvxbirl.model.noise import Half
from cvxbirl.results.bias import bias_of_draws, bias_of_estimate, extended

MODEL = cb.worlds.random_model(8, 2, 3, 2, 0.9, rng=1).mdp
FEATURES = np.random.default_rng(0).normal(size=(8, 2))
WORLD = cb.Problem(MODEL, None, FEATURES, reward=FEATURES @ [2, -1.4])


def logged(seed):
    demos = cb.worlds.demonstrate(WORLD, 50, 40, "soft", rng=seed).demos
    return cb.estimate(demos, 0.9, states=range(8), unseen="open").replace(features=FEATURES)


def coins(heads, tosses):
    """Each state stays on heads, and moves to the next on tails. No pool foretells that."""
    size = len(heads)
    steps = [[(s, 0), ((s + side) % size, None)] for side in (0, 1) for s in range(size)]
    demos = cb.Demonstrations(steps, weights=np.r_[heads, tosses - heads])
    return estimate_problem(demos, 0.9, [f"s{s}" for s in range(size)], ["toss"], unseen="open").mdp


def test_a_half_keeps_the_moves_and_has_the_binomial_error_again():
    mdp = coins(np.full(300, 3000), 10_000)
    first, second = (mdp.varied(half).transitions for half in Half)
    assert first.nnz == second.nnz == mdp.transitions.nnz
    assert (first + second).diagonal() / 2 == pytest.approx(np.full(300, 0.3), abs=1e-3)
    assert np.mean((first.diagonal() - 0.3) ** 2) == pytest.approx(0.21 / 10_000, rel=0.15)


def test_the_halves_find_the_bias_of_a_sum_of_squares():
    """Σ p̂² is too high by Σ p(1 - p) / n, and a variant adds as much again."""
    generator, tosses = np.random.default_rng(0), 100
    chances = generator.uniform(0.2, 0.8, 300)
    mdp = coins(generator.binomial(tosses, chances), tosses)

    def figure(variant):
        return ((mdp if variant is None else mdp.varied(variant)).transitions.diagonal() ** 2).sum()

    expected = (chances * (1 - chances)).sum() / tosses
    assert bias_of_estimate(figure) == pytest.approx(expected, rel=0.2)
    assert bias_of_draws(figure) == pytest.approx(2 * expected, rel=0.2)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(*[st.floats(-3, 3)] * 3)
def test_an_interval_grows_on_one_side_and_keeps_a_sign_or_a_share(one, other, bias):
    low, high = sorted([one, other])
    lower, higher = extended(np.array(low), np.array(high), np.array(bias))
    assert low - max(bias, 0) <= lower <= low and high <= higher <= high - min(bias, 0)
    assert (low < 0 or lower >= 0) and (high > 0 or higher <= 0)
    assert not 0 <= low <= high <= 1 or higher <= 1
    if low < 0 < high:
        assert (lower, higher) == (min(low, low - bias), max(high, high - bias))


def test_a_figure_that_a_half_leaves_undefined_is_not_extended():
    def diverging(variant):
        if variant is Half.SECOND:
            raise UnboundedError("The values diverge.")
        return 1.0 if variant is None else 2.0

    assert bias_of_estimate(diverging) == 0
    assert bias_of_estimate(lambda half: [0, 0] if half is None else [np.inf, 1]).tolist() == [0, 1]


def test_only_what_reads_the_transitions_is_extended():
    problem = logged(1)
    draws = cb.sample_posterior(problem, "causal-maxent", 128, 1, workers=1).thin(4)
    table = draws.table()
    np.testing.assert_array_equal(draws.interval(lambda w: w), [table.low, table.high])

    def welfare(weights, variant):
        return draws.forecast(problem.mdp.varied(variant), weights=weights).welfare

    low, high = draws.forecast().interval("welfare")
    plain = np.quantile(list(map(welfare, draws.weights, draws.variants)), [0.025, 0.975])
    assert low < plain[0] - 0.05 and high == pytest.approx(plain[1])


def test_a_fit_gives_the_same_interval_after_it_is_stored(tmp_path):
    fit = cb.fit(logged(2), "causal-maxent", restarts=0)
    fit.save(tmp_path / "fit")
    before, after = (
        own.interval(lambda w, own=own: own.forecast(weights=w).welfare)
        for own in (fit, cb.load_fit(tmp_path / "fit"))
    )
    assert after == pytest.approx(before)
