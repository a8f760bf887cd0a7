"""`maxent`, whose paths have no discount, beside `maxent-paper`, whose paths have the model's."""

import json

import numpy as np
import pytest
from oracles import dense, random_problem
from scipy.special import entr, logsumexp, softmax

import cvxbirl as cb

TRUE_WEIGHTS = [3.0, 1.0]


def ageing_machine(steps):
    """It ages for certain, until it is replaced."""
    moves, features, ages = np.zeros((10, 2, 10)), np.zeros((10, 2, 2)), np.arange(10)
    moves[ages, 0, np.minimum(ages + 1, 9)] = moves[:, 1, 0] = 1
    features[:, 1, 0], features[:, 0, 1] = -1, -ages / 10
    mdp = cb.MDP(moves, 0.9, np.eye(10)[0])
    world = cb.Problem(mdp, None, features, reward=features @ TRUE_WEIGHTS)
    return cb.worlds.demonstrate(world, 100, steps, "soft")


def first_step(mdp, reward, horizon, discount):
    """The policy of a path's first step, by the dense recursion."""
    later = np.zeros(mdp.n_states)
    for step in reversed(range(horizon)):
        q = discount**step * reward + logsumexp(later, b=dense(mdp), axis=2)
        later = logsumexp(q, axis=1)
    return softmax(q, axis=1)


def test_weights_and_welfare_do_not_grow_with_the_time_watched():
    for steps in (10, 30, 100):
        problem = ageing_machine(steps)
        fit, causal = cb.fit(problem, "maxent"), cb.fit(problem, "causal-maxent")
        np.testing.assert_allclose(fit.weights, TRUE_WEIGHTS, atol=0.35)
        assert fit.score(problem) == pytest.approx(causal.score(problem), abs=0.01)
        welfare = fit.forecast(weights=TRUE_WEIGHTS).welfare
        assert welfare == pytest.approx(causal.forecast(weights=TRUE_WEIGHTS).welfare, rel=0.05)
    assert cb.fit(problem, "maxent-paper").weights[0] > 3 * TRUE_WEIGHTS[0]


def test_the_models_discount_does_not_change_the_weights():
    problem = random_problem(0)
    patient = problem.replace(mdp=problem.mdp.replace(discount=0.999))
    hasty = problem.replace(mdp=problem.mdp.replace(discount=0))
    expected = cb.fit(patient, "maxent")
    np.testing.assert_allclose(cb.fit(hasty, "maxent").weights, expected.weights, atol=1e-5)


def test_at_discount_1_the_two_methods_agree():
    problem = cb.worlds.demonstrate(cb.worlds.road_network(30, 2), 50, 50, "soft")
    own, paper = cb.fit(problem, "maxent"), cb.fit(problem, "maxent-paper")
    np.testing.assert_allclose(own.weights, paper.weights)
    assert own.forecast().welfare == pytest.approx(paper.forecast().welfare)


def test_welfare_is_the_discounted_reward_and_entropy_of_the_forecast_flows():
    fit = cb.fit(random_problem(1, terminal=1), "maxent")
    forecast = fit.forecast()
    entropy = forecast.flows.sum(axis=1) @ entr(forecast.policy).sum(axis=1)
    assert forecast.welfare == pytest.approx(np.vdot(forecast.flows, fit.reward) + entropy)


@pytest.mark.parametrize(("method", "discount"), [("maxent", 1), ("maxent-paper", 0.9)])
def test_stored_fits_draws_and_mixtures_keep_the_discount_of_their_paths(
    method, discount, tmp_path
):
    problem = random_problem(2, count=12, horizon=6, gaps=False)

    def policy(weights):
        return first_step(problem.mdp, problem.features.reward(weights), 6, discount)

    cb.fit(problem, method).save(tmp_path / "fit.json")
    fit = cb.load_fit(tmp_path / "fit.json")
    np.testing.assert_allclose(fit.forecast(problem).policy, policy(fit.weights))

    cb.sample_posterior(problem, method, 10, 1, workers=1).save(tmp_path / "draws.npz")
    draws = cb.load_draws(tmp_path / "draws.npz")
    mean = np.mean([policy(weights) for weights in draws.weights], axis=0)
    np.testing.assert_allclose(draws.predict(problem), mean)

    cb.fit_mixture(problem, 2, method).save(tmp_path / "mixture.json")
    for kind in cb.load_mixture(tmp_path / "mixture.json").fits:
        np.testing.assert_allclose(kind.forecast(problem).policy, policy(kind.weights))


def test_a_fit_stored_as_maxent_with_discounted_paths_keeps_them(tmp_path):
    problem, path = random_problem(2, horizon=6, gaps=False), tmp_path / "fit.json"
    cb.fit(problem, "maxent-paper").save(path)
    as_released = {"method": "maxent", "behaviour": {"kind": "paths", "parameter": 6}}
    path.write_text(json.dumps(json.loads(path.read_text()) | as_released))
    fit = cb.load_fit(path)
    expected = first_step(problem.mdp, fit.reward, 6, 0.9)
    np.testing.assert_allclose(fit.forecast(problem).policy, expected)


@pytest.mark.parametrize("method", ["maxent", "maxent+bradley-terry", cb.methods.maxent()])
def test_fit_discount_refuses_paths_that_have_none(method):
    with pytest.raises(cb.InputError, match="Use maxent-paper"):
        cb.fit_discount(random_problem(0), method)


def test_maxent_paper_fits_a_steady_expert_with_a_discount_near_1():
    fit = cb.fit_discount(ageing_machine(20), "maxent-paper")
    assert fit.discount > 0.95


def test_a_likelihood_ratio_does_not_mix_the_two_methods():
    problem = ageing_machine(20)
    smaller = cb.fit(problem, "maxent-paper", prior=cb.priors.Flat() * cb.priors.Fixed({"1": 0}))
    with pytest.raises(cb.InputError, match="no special case"):
        cb.likelihood_ratio(smaller, cb.fit(problem, "maxent", prior=cb.priors.Flat()))


def test_a_discount_is_not_taken_for_the_switch():
    with pytest.raises(cb.InputError, match="True or False"):
        cb.likelihoods.TrajectoryMaxEnt(0.9)
