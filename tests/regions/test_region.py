import cvxpy as cp
import numpy as np
import pytest
from oracles import dense, random_actions, random_mdp, value_iteration
from scipy.optimize import linprog

import cvxbirl as cb


def paper_matrix(mdp, policy):
    """I - (I^A - γT)(I - γT^π)⁻¹E^π, stacked action by action."""
    n_states, n_actions = mdp.shape
    moves = dense(mdp).transpose(1, 0, 2).reshape(-1, n_states)
    pick = np.eye(n_states * n_actions)[policy * n_states + np.arange(n_states)]
    values = np.linalg.solve(np.eye(n_states) - mdp.discount * pick @ moves, pick)
    return (
        np.eye(len(moves))
        - (np.tile(np.eye(n_states), (n_actions, 1)) - mdp.discount * moves) @ values
    )


@pytest.mark.parametrize("margin", [0, 0.05])
@pytest.mark.parametrize("seed", range(10))
def test_sparse_region_agrees_with_the_dense_matrix_of_corollary_1(seed, margin):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, gaps=False, discount=rng.choice([0, 0.9, 0.99]))
    policy, direction = random_actions(rng, mdp), rng.standard_normal(mdp.shape)
    floors = -margin * (np.arange(3)[:, None] != policy).ravel()
    expected = linprog(
        direction.T.ravel(), paper_matrix(mdp, policy).round(10), floors, bounds=(-1, 1)
    )
    reward = cp.Variable(mdp.shape)
    constraints = [*cb.optimality_region(mdp, policy, reward, margin), cp.abs(reward) <= 1]
    value = cp.Problem(cp.Minimize(cp.sum(cp.multiply(direction, reward))), constraints).solve()
    assert value == pytest.approx(expected.fun, abs=1e-5)


def test_a_stochastic_policy_makes_its_actions_tie():
    mdp, reward = cb.MDP(np.ones((1, 3, 1)), 0.5), cp.Variable((1, 3))
    region = cb.optimality_region(mdp, [[0.5, 0.5, 0]], reward, margin=1)
    cp.Problem(cp.Minimize(cp.sum_squares(reward - np.array([[1, 2, 3]]))), region).solve()
    np.testing.assert_allclose(reward.value, [[7 / 3, 7 / 3, 4 / 3]], atol=1e-4)


def test_twins_are_exempt_from_the_margin_only_if_their_rewards_are_one_expression():
    mdp = cb.MDP(np.ones((1, 2, 1)), 0.5)
    level, margin = cp.Variable(1, nonneg=True), cp.Variable()
    level.value = np.array([3.0])
    shared = cb.optimality_region(mdp, [0], level, margin)
    assert level.value == 3
    assert cp.Problem(cp.Maximize(margin), [*shared, margin <= 9]).solve() == pytest.approx(9)
    reward = cp.Variable((1, 2))
    apart = [*cb.optimality_region(mdp, [0], reward, margin), cp.abs(reward) <= 1]
    assert cp.Problem(cp.Maximize(margin), apart).solve() == pytest.approx(2)


@pytest.mark.parametrize("discount", [0.9, 1])
def test_the_upper_bound_is_tight_when_minimised(discount):
    rng = np.random.default_rng(3)
    mdp = random_mdp(rng, discount=discount, terminal=1)
    reward = -rng.random(mdp.shape)
    values, constraints = cb.value_upper_bound(mdp, reward)
    cp.Problem(cp.Minimize(cp.sum(values)), constraints).solve()
    np.testing.assert_allclose(values.value, value_iteration(mdp, reward).max(axis=1), atol=1e-6)


def test_a_reward_that_is_not_affine_is_refused():
    with pytest.raises(cb.InputError, match="affine"):
        cb.value_upper_bound(cb.MDP(np.ones((1, 2, 1)), 0.5), cp.abs(cp.Variable(1)))


@pytest.mark.parametrize("shape", [(4, 2), (4, 3, 2)], ids=["states", "pairs"])
def test_features_give_a_cvxpy_expression_the_reward_that_they_give_numbers(shape):
    rng = np.random.default_rng(0)
    mdp = cb.MDP(rng.dirichlet(np.ones(4), (4, 3)), 0.9, terminal=[3])
    features = cb.Problem(mdp, None, rng.normal(size=shape)).features
    weights = cp.Variable(2, value=rng.normal(size=2))
    for reward in (features.reward, features.unfolded_reward):
        np.testing.assert_allclose(reward(2 * weights).value, reward(2 * weights.value))


@pytest.mark.parametrize(
    "ask",
    [
        lambda mdp: cb.optimality_region(mdp, [1, 0], cp.Variable(2)),
        lambda mdp: cb.value_upper_bound(mdp, cp.Variable(2)),
        lambda mdp: cb.RewardSet(mdp, [1, 0]),
        lambda mdp: cb.RewardSet.near(cb.Problem(mdp, [[(0, 1)]]), 1, cb.priors.Box(-1, 1)),
        lambda mdp: cb.robust_policy(mdp, [[-1, 0]]),
    ],
)
def test_programs_over_policies_that_end_refuse_a_model_that_allows_others(ask):
    mdp = cb.MDP([[[1, 0], [0, 1]], [[0, 0], [0, 0]]], 1, terminal=[1], endless="allowed")
    with pytest.raises(cb.InputError, match="only policies that end"):
        ask(mdp)
    ask(mdp.replace(endless="forbidden"))
