import itertools

import numpy as np
import pytest
from oracles import dense, random_actions, random_mdp
from scipy.optimize import linprog, minimize

import cvxbirl as cb


def case(seed, size=3, discount=0.9, states=6):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, states, 3, discount, terminal=int(discount == 1))
    features = rng.standard_normal((*mdp.shape, size)) * mdp.available[..., None]
    weights = rng.uniform(-1, 1, size)
    if discount == 1:
        features[..., 0], weights = -5, np.append(1, weights[1:] / 2)
    return mdp, features, cb.plan(mdp, features @ weights).policy


def feature_values(mdp, features, policy):
    states = np.arange(mdp.n_states)
    chain = np.eye(mdp.n_states) - mdp.discount * dense(mdp)[states, policy]
    return np.linalg.solve(chain, features[states, policy] * ~mdp.ends[:, None])


def gain_rows(mdp, features, policy, states=None):
    values = feature_values(mdp, features, policy)
    gains = features + mdp.discount * dense(mdp) @ values - values[:, None]
    others = mdp.available & (np.arange(mdp.n_actions) != policy[:, None])
    if states is not None:
        others &= np.isin(np.arange(mdp.n_states), states)[:, None]
    return gains[others]


def most(rows, direction):
    return -linprog(-direction, rows, np.zeros(len(rows)), bounds=(-1, 1)).fun


def widest(rows):
    size = rows.shape[1]
    table = np.column_stack([rows, np.ones(len(rows))])
    bounds = [(-1, 1)] * size + [(None, 100)]
    return -linprog(-np.eye(size + 1)[-1], table, np.zeros(len(rows)), bounds=bounds).fun


@pytest.mark.parametrize("discount", [0, 0.9, 0.9999, 1])
@pytest.mark.parametrize("seed", range(4))
def test_every_query_agrees_with_a_dense_program_and_its_weights_certify(seed, discount):
    mdp, features, policy = case(seed, discount=discount)
    rows, rewards = gain_rows(mdp, features, policy), cb.RewardSet(mdp, policy, features)
    expected = [(-most(rows, -axis), most(rows, axis)) for axis in np.eye(3)]
    np.testing.assert_allclose(rewards.ranges(), expected, atol=1e-6)
    weights, margin = rewards.widest_margin()
    assert margin == pytest.approx(widest(rows), rel=1e-5)
    guess = np.random.default_rng(seed).uniform(-2, 2, 3)
    inside = {"type": "ineq", "fun": lambda w: -rows @ w}
    direct = minimize(
        lambda w: ((w - guess) ** 2).sum(),
        weights,
        bounds=[(-1, 1)] * 3,
        constraints=inside,
        tol=1e-13,
    )
    np.testing.assert_allclose(rewards.nearest(guess), direct.x, atol=1e-4)
    for found in (weights, rewards.nearest(guess)):
        assert cb.certify(mdp, features @ found, policy).verdict == "optimal"
    other = np.zeros(mdp.n_states, int)
    loss = mdp.start @ (
        feature_values(mdp, features, policy) - feature_values(mdp, features, other)
    )
    assert rewards.worst_regret(other) == pytest.approx(most(rows, loss), rel=1e-5, abs=1e-7)
    assert rewards.conflict() == []


@pytest.mark.parametrize("seed", range(8))
def test_a_conflict_is_infeasible_and_irreducible(seed):
    mdp, features, _ = case(seed, states=12)
    policy = random_actions(np.random.default_rng(seed), mdp)
    conflict = cb.RewardSet(mdp, policy, features).conflict()
    states = [state for state, _ in conflict]
    assert conflict == [(state, policy[state]) for state in states]
    assert widest(gain_rows(mdp, features, policy, states)) < 1e-8
    for rest in itertools.combinations(states, len(states) - 1):
        assert not rest or widest(gain_rows(mdp, features, policy, rest)) > 1e-8


def test_twin_actions_are_no_conflict_but_an_unbreakable_tie_is():
    moves = np.zeros((3, 3, 3))
    moves[0, :2, 1] = moves[0, 2, 2] = moves[1, 0, 1] = moves[2, 0, 2] = 1
    mdp = cb.MDP(moves, 0.5)
    assert cb.RewardSet(mdp, [0, 0, 0]).conflict() == []
    assert cb.RewardSet(mdp, [0, 0, 0]).widest_margin()[1] == pytest.approx(2)
    assert cb.RewardSet(mdp, [0, 0, 0], [[0], [1], [1]]).conflict() == [(0, 0)]


def test_a_flat_prior_gives_infinite_ranges():
    mdp = cb.MDP(np.ones((1, 2, 1)), 0.5)
    rewards = cb.RewardSet(mdp, [0], [[[1], [0]]], cb.priors.Flat())
    assert rewards.ranges().tolist() == [[0, np.inf]]
    assert rewards.nearest([-3]) == pytest.approx(0, abs=1e-5)
    with pytest.raises(ValueError, match="Box"):
        rewards.widest_margin()
    with pytest.raises(ValueError, match="No weights"):
        cb.RewardSet(mdp, [0], [[[1], [0]]], cb.priors.Box(-2, -1)).ranges()


def test_a_mixed_policy_forces_its_actions_to_tie():
    mdp = cb.MDP(np.ones((1, 3, 1)), 0.5)
    rewards = cb.RewardSet(mdp, [[0.5, 0.5, 0]], np.eye(3)[None])
    assert rewards.range_of([1, -1, 0]) == pytest.approx((0, 0), abs=1e-8)
    assert rewards.range_of([1, 0, -1]) == pytest.approx((0, 2), abs=1e-8)


def test_a_weight_per_state_takes_the_sparse_form():
    mdp = cb.worlds.gridworld(30).mdp
    policy = cb.plan(mdp, np.random.default_rng(0).standard_normal(900)).policy
    weights, margin = cb.RewardSet(mdp, policy).widest_margin()
    q = np.sort(cb.plan(mdp, weights).q, axis=1)
    leads = q[:, -1:] - q[:, :-1]
    assert leads[leads > 1e-12].min() == pytest.approx(margin, rel=1e-5)
    assert cb.certify(mdp, weights, policy).verdict == "optimal"
