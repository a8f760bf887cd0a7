"""Errors that allow for the tuned strength, for few trajectories, and for people who differ."""

import numpy as np
import pytest
from oracles import random_problem
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit, log_expit

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.fitting.parsing import parse_prior

P = cb.priors


def logits(ones, count=10):
    """A state for each entry, with a weight of its own on action 1, taken so often in `count`."""
    size = len(ones)
    moves, features = np.zeros((size + 1, 2, size + 1)), np.zeros((size + 1, 2, size))
    moves[:size, :, size], features[:size, 1] = 1, np.eye(size)
    walks = [[(state, action)] for state in range(size) for action in (0, 1)]
    demos = cb.Demonstrations(walks, weights=np.ravel([[count - n, n] for n in ones]))
    return cb.Problem(cb.MDP(moves, 1, terminal=[size]), demos, features)


def posterior(ones, strength, count=10):
    """Each logit's mode and variance, and Laplace's log evidence, for the norm of this weight."""
    precision = strength / len(ones)  # mean(R²) is Σw² over twice as many pairs
    modes = np.array(
        [brentq(lambda w, n=n: n - count * expit(w) - precision * w, -50, 50) for n in ones]
    )
    curvatures = count * expit(modes) * expit(-modes) + precision
    fits = ones * log_expit(modes) + (count - ones) * log_expit(-modes) - precision * modes**2 / 2
    return modes, 1 / curvatures, np.sum(fits + np.log(precision / curvatures) / 2)


@pytest.mark.parametrize("ones", [[5, 5, 6, 4], [7, 3, 6, 5], [8, 2, 7, 3, 8, 4]], ids=str)
def test_errors_are_those_of_the_weakest_strength_that_the_evidence_does_not_reject(ones):
    ones = np.array(ones)
    fit = cb.fit(logits(ones), "causal-maxent")
    strengths = np.logspace(-2, 6, 161)
    evidence = np.array([posterior(ones, strength)[2] for strength in strengths])
    weakest = fit.provenance["weakest_weight"]
    assert weakest == pytest.approx(strengths[evidence > evidence.max() - 1.92].min(), rel=0.4)
    modes, variances, _ = posterior(ones, weakest)
    np.testing.assert_allclose(
        fit.weights, posterior(ones, fit.provenance["auto_weight"])[0], atol=1e-4
    )
    np.testing.assert_allclose(fit.standard_errors**2, variances + (modes - fit.weights) ** 2, 1e-3)
    draws = cb.sample_posterior(fit.problem, "causal-maxent", 100, 1, workers=1)
    widest = min(fit.provenance["auto_weight"] / 2, len(ones) / 2 / 1.5**2)
    assert parse_prior(draws.prior).weight == pytest.approx(max(weakest, widest), rel=0.15)


def test_errors_on_demand_allow_for_the_strength_too(monkeypatch):
    problem = logits([5, 5, 6, 4, 5, 5, 6, 4, 5, 5])
    whole = cb.fit(problem, "causal-maxent")
    monkeypatch.setattr(switches, "FEW_WEIGHTS", 0)
    monkeypatch.setattr(switches, "MAX_DENSE_CELLS", 0)
    fit = cb.fit(problem, "causal-maxent")
    found = fit.table(features=fit.feature_names).standard_error
    np.testing.assert_allclose(found, whole.standard_errors, rtol=0.15)


@pytest.mark.parametrize(("size", "flat"), [(1, True), (2, False), (5, False)])
def test_scarce_data_get_a_prior_from_two_weights_up(size, flat):
    assert (cb.fit(logits([6] * size), "causal-maxent").prior == "Flat()") == flat
    assert cb.fit(logits([12] * size, 20), "causal-maxent").prior == "Flat()"


@pytest.mark.parametrize("seed", range(6))
def test_with_few_trajectories_each_default_interval_is_at_least_the_wider(seed):
    problem = random_problem(seed, count=8, horizon=50)
    widths = {
        errors: cb.fit(problem, "causal-maxent", errors=errors).table().eval("high - low")
        for errors in ("auto", "scores", "clustered")
    }
    wider = np.maximum(widths["scores"], widths["clustered"])
    assert (widths["auto"] >= wider * (1 - 1e-9)).all() and (widths["auto"] < 1.5 * wider).all()


def tastes(people, seed=0):
    rng = np.random.default_rng(seed)
    actions = rng.random((people, 30)) < rng.beta(2, 2, (people, 1))
    demos = [[(0, int(action)) for action in row] for row in actions]
    return cb.Problem(cb.MDP([[[1], [1]]], 0), demos, [[[0], [1]]]), actions.mean(axis=1)


@pytest.mark.parametrize("people", [8, 60])
def test_where_people_differ_the_ratio_is_the_t_test_of_their_means(people, tmp_path):
    problem, means = tastes(people)
    cb.fit(problem, "causal-maxent", prior=P.Fixed({"0": 0})).save(tmp_path)
    test = cb.likelihood_ratio(cb.load_fit(tmp_path), cb.fit(problem, "causal-maxent"))
    assert test.p_value == pytest.approx(stats.ttest_1samp(means, 0.5).pvalue, rel=0.05)
    assert test.scale > 3 and "Clustered" in str(test)
    asked = cb.fit(problem, "causal-maxent", errors="scores")
    plain = cb.likelihood_ratio(cb.load_fit(tmp_path), asked)
    assert plain.p_value == pytest.approx(stats.chi2.sf(test.statistic, 1))


def test_where_people_differ_default_draws_are_as_wide_as_their_means_say():
    problem, means = tastes(60)
    spread = stats.sem(means) / (means.mean() * (1 - means.mean()))  # of the logit
    draws = cb.sample_posterior(problem, "causal-maxent", 400, 1, workers=1)
    assert draws.weights.std() == pytest.approx(spread, rel=0.2) and "people differ" in str(draws)
    plain = cb.sample_posterior(problem, "causal-maxent", 100, 1, prior=P.Gaussian(3), workers=1)
    assert plain.weights.std() < spread / 2


def test_an_interval_finds_a_least_value_inside_the_ellipsoid():
    fit = cb.fit(logits([11], 20), "causal-maxent")
    low, high = fit.interval(lambda w: w[0] ** 2)
    assert low == pytest.approx(0, abs=1e-4) and high == pytest.approx(
        fit.table().high.iloc[0] ** 2
    )


def test_a_ball_that_binds_leaves_the_tuned_weights_on_its_surface():
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(), 5, 5, "soft")
    options = {"errors": None, "restarts": 0}
    free = cb.fit(problem, "causal-maxent", **options)
    held = cb.fit(problem, "causal-maxent", prior=cb.priors.Ball(), **options)
    assert np.linalg.norm(free.weights) > 1
    assert np.linalg.norm(held.weights) == pytest.approx(1, abs=1e-4)
    assert held.weights @ free.weights > 0.9 * np.linalg.norm(free.weights)


def test_equal_weights_on_a_face_of_the_signed_simplex_do_not_shrink_to_zero():
    """Alone, each would be log 7. The face's normal is then the direction of the weights."""
    moves, features = np.zeros((2, 2, 2, 2))
    moves[0, :, 1] = moves[1, :, 0] = features[0, 0, 0] = features[1, 0, 1] = 1
    demos = [[(0, 0), (1, 0)]] * 7 + [[(0, 1), (1, 1)]]
    problem = cb.Problem(cb.MDP(moves, 0.9), demos, features)
    fit = cb.fit(problem, "causal-maxent", prior=cb.priors.Simplex(signed=True))
    assert fit.weights == pytest.approx([0.5, 0.5], abs=1e-5)
