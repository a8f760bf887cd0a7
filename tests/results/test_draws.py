"""What draws say, against the same worked out draw by draw without the package."""

from dataclasses import replace

import numpy as np
import pytest
from oracles import dense
from posteriors import log_policies, q_values, rewards_of, small_problem
from scipy.special import logsumexp

import cvxbirl as cb


@pytest.fixture(scope="module")
def problem():
    return small_problem(2, soft=True)[0]


@pytest.fixture(scope="module")
def draws(problem):
    prior = cb.priors.Gaussian(1)
    return cb.sample_posterior(problem, "causal-maxent", 20, 2, prior=prior, workers=1)


@pytest.fixture(scope="module")
def trips():
    """Draws on a road network with two goals."""
    world = cb.worlds.road_network(20, goals=2)
    problem = cb.worlds.demonstrate(world, 30, expert="soft")
    held = cb.priors.Fixed({"u_turn_cost": 3, "left_turn_cost": 0.7, "junction_cost": 1})
    return problem, cb.sample_posterior(problem, "causal-maxent", 10, 1, prior=held, workers=1)


def test_the_policy_and_scores_average_probabilities_over_the_draws(problem, draws):
    logs, demos = log_policies(problem.mdp, rewards_of(problem, draws.weights), True), problem.demos
    policy = np.exp(logs).mean(axis=0)
    assert draws.policy == pytest.approx(policy)
    assert draws.score(demos) == pytest.approx(np.log(policy[demos.state, demos.action]).mean())
    totals = logs[:, demos.state, demos.action].reshape(40, 4, 5).sum(axis=2)
    expected = logsumexp(totals, axis=0) - np.log(40)
    assert draws.score(problem, by="trajectory") == pytest.approx(expected)


def test_a_forecast_in_another_model_is_the_mean_over_the_draws(problem, draws):
    other, start = problem.mdp.replace(discount=0.3), np.array([2, 0, 1, 0])
    welfare = logsumexp(q_values(other, rewards_of(problem, draws.weights), True), axis=2) @ start
    forecast = draws.forecast(other, start)
    assert forecast.welfare == pytest.approx(welfare.mean())
    assert forecast.flows.sum() == pytest.approx(3 / 0.7)
    assert forecast.table()["flow"].to_numpy() == pytest.approx(forecast.flows.ravel())
    ends = np.quantile(welfare, [0.1, 0.9])
    assert forecast.interval("welfare", 0.8) == pytest.approx(ends)
    found = draws.interval(lambda w: draws.forecast(other, start, weights=w).welfare, 0.8)
    assert found == pytest.approx(ends)


def test_a_table_has_each_weights_moments_and_interval(draws):
    table = draws.table(0.5)
    assert table["mean"].to_numpy() == pytest.approx(draws.weights.mean(axis=0))
    assert table["high"].to_numpy() == pytest.approx(np.quantile(draws.weights, 0.75, axis=0))
    with pytest.raises(cb.InputError, match="level"):
        draws.table(95)


def test_the_regret_bound_is_a_quantile_of_the_regrets(problem, draws):
    mdp, rewards = problem.mdp, rewards_of(problem, draws.weights)
    visits = np.linalg.solve(np.eye(4) - mdp.discount * dense(mdp)[:, 0].T, mdp.start)
    regrets = q_values(mdp, rewards, False).max(axis=2) @ mdp.start - rewards[:, :, 0] @ visits
    assert draws.regret_bound([0, 0, 0, 0], 0.9) == pytest.approx(np.sort(regrets)[35])


def test_with_goals_each_trip_is_held_against_its_own_best_route(trips):
    problem, draws = trips
    draws = replace(draws, weights=draws.weights[:1])
    policies = {goal: draws.predict(problem.mdp, goal) for goal in problem.copy_goals.tolist()}
    stacked = problem.stacked
    reward, chances = stacked.features.reward(draws.weights[0]), np.vstack(list(policies.values()))
    lost = cb.plan(stacked.mdp, reward).values - cb.evaluate(stacked.mdp, reward, chances)
    expected = lost[stacked.demos.state[stacked.demos.firsts]].mean()
    assert draws.regret_bound(policies) == pytest.approx(expected)
    with pytest.raises(cb.InputError, match="a policy for each goal"):
        draws.regret_bound(problem.mdp.uniform_policy)


def test_saved_draws_answer_as_before(draws, trips, tmp_path):
    for own in (draws, trips[1]):
        own.save(tmp_path / "saved")
        loaded = cb.load_draws(tmp_path / "saved")
        assert np.array_equal(loaded.weights, own.weights)
        assert (repr(loaded), loaded.summary()) == (repr(own), own.summary())
        assert loaded.thin(5).forecast().welfare == pytest.approx(own.thin(5).forecast().welfare)


def test_a_damaged_or_newer_file_is_refused(draws, tmp_path):
    draws.save(tmp_path)
    path = tmp_path / "draws.npz"
    with np.load(path, allow_pickle=False) as stored:
        arrays = dict(stored)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(cb.InputError, match="not a readable"):
        cb.load_draws(tmp_path)
    np.savez(path, **arrays | {"weights": np.array([None])})
    with pytest.raises(cb.InputError, match="not a readable"):
        cb.load_draws(path)
    np.savez(path, header=np.frombuffer(b'{"format": 3}', np.uint8))
    with pytest.raises(cb.InputError, match="Upgrade"):
        cb.load_draws(path)


def test_arviz_gets_the_draws_by_chain(draws):
    pytest.importorskip("arviz_base")
    weights = draws.to_arviz().posterior["weights"]
    assert weights.dims == ("chain", "draw", "feature")
    assert np.array_equal(weights.sel(chain=1, feature="0"), draws.weights[20:, 0])


def test_the_pictures_show_the_draws_moments(problem, draws):
    dots = cb.plots.weights(draws).axes[0].lines[-1].get_xdata()
    assert dots == pytest.approx(draws.weights.mean(axis=0))
    rewards = rewards_of(problem, draws.weights).mean(axis=2)
    spread = (rewards - rewards.mean(axis=1, keepdims=True)).std(axis=0)
    image = cb.plots.posterior_grid(draws, draws.policy).axes[1].images[0]
    assert np.ravel(image.get_array()).tolist() == pytest.approx(spread)
