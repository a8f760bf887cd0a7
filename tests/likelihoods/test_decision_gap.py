"""The margins of `ng-russell` and `max-margin`, and the pairs of which none can be asked."""

import cvxpy as cp
import numpy as np
import programs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import feature_array

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.likelihoods.decision_gap import free_pairs
from cvxbirl.model.rewards import pair_reward

named = pytest.mark.parametrize("method", ["ng-russell", "max-margin"])


@pytest.fixture(params=["cvxpy", "interior-point"])
def route(request, monkeypatch):
    if request.param == "interior-point":
        monkeypatch.setattr(switches, "SMALL_PROGRAM", 0)
    return request.param


def repeated(problem, fit):
    """The share of the demonstrated decisions that the fitted policy makes too."""
    return np.vdot(problem.counts, fit.policy) / problem.counts.sum()


@pytest.mark.parametrize("seed", range(4))
def test_ng_russell_repeats_a_flawless_expert(seed, route):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(rng=seed), 200, 50, rng=seed)
    fit = cb.fit(problem, "ng-russell")
    assert fit.route == route and repeated(problem, fit) > 0.998


@named
@pytest.mark.parametrize("slippery", [True, False])
def test_frozen_lake_has_an_answer_at_discount_1(method, slippery, route):
    lake = pytest.importorskip("gymnasium").make("FrozenLake-v1", is_slippery=slippery)
    mdp, reward = cb.from_gymnasium(lake, 1)
    expert = cb.plan(mdp.replace(discount=0.99), reward).policy
    problem = cb.Problem(mdp, cb.sample(mdp, expert, 50, 200), pair_reward(mdp, reward)[..., None])
    fit = cb.fit(problem, method)
    assert fit.route == route and fit.weights[0] > 0
    assert cb.evaluate(mdp, reward, fit.policy)[0] == pytest.approx(14 / 17 if slippery else 1)


@named
def test_no_margin_is_asked_on_a_loop_whose_features_cancel(method, route):
    """Climb from 0 to 1 and back for nothing, or leave. Leaving from 1 earns a prize."""
    moves, features = np.zeros((3, 3, 3)), np.zeros((3, 3, 2))
    moves[0, 0, 1] = moves[1, 0, 0] = moves[:2, 1:, 2] = 1
    features[0, 0, 0], features[1, 0, 0], features[1, 1, 1] = 1, -1, 1
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[2]), [[(0, 0), (1, 1)]], features)
    weights = cp.Variable(2)
    goal, constraints = programs.decision_gap(problem, weights, method == "ng-russell")
    rewards = feature_array(problem)[problem.mdp.available] @ weights
    best = next(programs.maximum(goal - cp.sum_squares(rewards) / 6, constraints))
    fit = cb.fit(problem, method)
    assert fit.route == route and fit.objective == pytest.approx(best, abs=1e-5)
    assert repeated(problem, fit) == 1


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([-1, 0]), st.sampled_from([1e-6, 1, 1e6]))
def test_free_pairs_are_those_of_endless_flows_whose_features_sum_to_zero(seed, lowest, unit):
    rng, moves = np.random.default_rng(seed), np.zeros((6, 3, 6))
    for state, action in np.ndindex(5, 3):
        targets = rng.integers(6, size=rng.integers(1, 3)) if action else [5]
        np.add.at(moves[state, action], targets, 1 / len(targets))
    features = rng.integers(lowest, 2, (6, 3, 2)) * (rng.random((6, 3, 2)) < 0.5) * [1, unit]
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[5]), None, features)
    np.testing.assert_array_equal(free_pairs(problem.features), programs.on_a_free_loop(problem))
