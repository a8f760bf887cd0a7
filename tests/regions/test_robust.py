import os
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pytest
from oracles import all_policies, dense, random_actions, random_mdp
from scipy.optimize import linprog

import cvxbirl as cb
from cvxbirl.regions import cvar
from cvxbirl.regions.robust import bound_of, regrets, robust_policy

CASES = int(os.environ.get("CVXBIRL_CASES", 8))


def as_draws(mdp, features, weights):
    return SimpleNamespace(features=cb.Problem(mdp, None, features).features, weights=weights)


def small_case(seed, count=40):
    """A model, features, weights, and every ending policy's return under each draw."""
    rng, discount = np.random.default_rng(seed), [0.9, 1, 0, 0.9999][seed % 4]
    mdp = random_mdp(rng, 4, 3, discount, terminal=int(discount == 1))
    features, weights = rng.standard_normal((*mdp.shape, 3)), rng.standard_normal((count, 3))
    if discount == 1:
        features[..., 0], weights[:, 0] = -1, 15 + weights[:, 0]
    every = [returns(mdp, features, weights, policy) for policy in all_policies(mdp)]
    return mdp, features, weights, np.array([each for each in every if each is not None])


def returns(mdp, features, weights, policy):
    chances = np.eye(mdp.n_actions)[policy] * mdp.available if policy.ndim == 1 else policy
    system = np.eye(mdp.n_states) - mdp.discount * np.einsum("sa,sat->st", chances, dense(mdp))
    if np.linalg.cond(system) < 1e10:
        earned = np.einsum("sa,sak->sk", chances, features)
        return weights @ (mdp.start @ np.linalg.solve(system, earned))


def test_the_published_occupancies_of_brown_niekum_and_petrik():
    moves = np.zeros((4, 2, 4))
    moves[np.arange(4), 0, [1, 2, 3, 0]] = moves[:, 1, 0] = 1
    mdp, random = cb.MDP(moves, 0.95), np.random.RandomState(1234)
    costs = [[random.gamma(0.5, [20, 40, 80, 190]), 100 + random.randn(4)] for _ in range(2000)]
    found = robust_policy(mdp, -np.transpose(costs, (0, 2, 1)), level=0.99)
    keep = cb.occupancy(mdp, found.policy)[:, 0]
    assert keep == pytest.approx([7.4733, 3.3531, 1.5701, 0], abs=1e-4)


@pytest.mark.parametrize("eager", [{}, {"BOLD_ROUNDS": 0}, {"PATIENCE": 1}], ids=str)
@pytest.mark.parametrize("seed", range(CASES))
def test_no_mixture_of_policies_does_better(seed, eager, monkeypatch):
    for name, value in eager.items():  # so that an easy case takes the way of a hard one
        monkeypatch.setattr(cvar, name, value)
    mdp, features, weights, every = small_case(seed)
    rng = np.random.default_rng(seed)
    tail, share = rng.choice([1, 4, 10, 40]), rng.choice([0, 0, 0.3, 1])
    baseline = np.zeros(4, int) if seed % 3 == 0 else None
    offsets = 0 if baseline is None else returns(mdp, features, weights, baseline)
    # By the minimax theorem, the objective is the best return under the worst chances.
    table = np.column_stack([every - offsets, -np.ones(len(every))])
    bounds = [(share / 40, share / 40 + (1 - share) / tail)] * 40 + [(None, None)]
    last = np.eye(41)[-1]
    best = linprog(last, table, np.zeros(len(every)), [1 - last], [1], bounds).fun

    scales, size = 10.0 ** rng.integers(-8, 9, 3), 10.0 ** rng.integers(-8, 9)
    draws = as_draws(mdp, features * scales, size * weights / scales)
    for rewards in (draws, size * np.einsum("sak,nk->nsa", features, weights)):
        found = robust_policy(mdp, rewards, 1 - tail / 40, share, baseline)
        own = np.sort(returns(mdp, features, weights, found.policy) - offsets)
        close = {"abs": 1e-6 * np.abs(every).max()}
        assert found.mean / size == pytest.approx(own.mean(), **close)
        assert found.cvar / size == pytest.approx(own[:tail].mean(), **close)
        assert share * own.mean() + (1 - share) * own[:tail].mean() == pytest.approx(best, **close)


def test_a_tail_may_hold_part_of_a_draw():
    found = robust_policy(cb.MDP(np.ones((1, 1, 1)), 0), [[1], [2], [3], [4]], level=0.625)
    assert (found.cvar, found.mean) == pytest.approx(((1 + 2 / 2) / 1.5, 2.5))


def loop_model():
    """From state 1, stop or enter state 2, where the agent may stay. State 3 cannot be reached."""
    moves = np.zeros((4, 2, 4))
    moves[1:, 0, 0] = moves[1, 1, 2] = moves[2, 1, 2] = moves[3, 1, 3] = 1
    return cb.MDP(moves, 1, initial=[0, 1, 0, 0], terminal=[0])


def test_at_discount_1_a_loop_that_gains_in_some_draws_can_be_a_hedge():
    rewards = np.zeros((2, 4, 2))
    rewards[:, 1], rewards[:, 2, 1], rewards[:, 3, 1] = [[-4, -5], [0, -1]], [1, -1], 9
    found = robust_policy(loop_model(), rewards, level=1)
    assert found.cvar == pytest.approx(-2)  # two turns on average even the draws out
    assert cb.occupancy(loop_model(), found.policy)[2, 1] == pytest.approx(2, 1e-5)


def test_at_discount_1_a_loop_that_always_gains_is_named():
    rewards = np.zeros((2, 4, 2))
    rewards[:, 2, 1] = 1, 2
    with pytest.raises(cb.UnboundedError, match='state "2", action "1"'):
        robust_policy(loop_model(), rewards)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"level": 95}, "level must be a number from 0 to 1"),
        ({"mean_share": np.nan}, "mean_share must be"),
        ({"rewards": np.zeros((4, 2))}, r"must be \(n, 4, 2\) or \(n, 4\)"),
        ({"rewards": np.zeros((0, 4, 2))}, "has shape"),
        ({"rewards": np.full((3, 4, 2), np.nan)}, "draw 0 holds nan"),
        ({"baseline": [0, 1, 1, 0]}, "never ends"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(cb.InputError, match=message):
        robust_policy(loop_model(), **{"rewards": -np.ones((3, 4, 2))} | change)


@pytest.mark.parametrize("seed", range(4))
def test_regrets_agree_with_the_best_of_all_policies(seed):
    mdp, features, weights, every = small_case(seed)
    policy = random_actions(np.random.default_rng(seed), mdp) * (mdp.discount < 1)
    expected = every.max(axis=0) - returns(mdp, features, weights, policy)
    draws = as_draws(mdp, features, weights)
    assert regrets(draws, policy) == pytest.approx(expected, abs=1e-6)
    assert bound_of(regrets(draws, policy), 0.9) == pytest.approx(np.sort(expected)[35], abs=1e-6)


def test_a_draw_with_a_gaining_loop_has_infinite_regret():
    features = np.zeros((4, 2, 1))
    features[2, 1] = 1
    draws = as_draws(loop_model(), features, np.array([[-1.0], [1], [-2], [0]]))
    assert regrets(draws, [0, 0, 0, 0]).tolist() == [0, np.inf, 0, 0]
    assert [bound_of(regrets(draws, [0, 0, 0, 0]), level) for level in (0.75, 0.8)] == [0, np.inf]


def test_draws_from_trips_need_a_model_with_one_goal():
    roads = cb.worlds.demonstrate(cb.worlds.road_network(20, 2), 20, expert="soft")
    fit = cb.fit(roads, "causal-maxent")
    draws = SimpleNamespace(weights=fit.weights[None], features=roads.features, departures=roads)
    with pytest.raises(cb.InputError, match="Keep one goal open"):
        robust_policy(roads.mdp, draws)
    one = roads.mdp.without(states=roads.mdp.terminal[1:])
    best = one.start @ cb.plan(one, fit.reward).values
    assert robust_policy(one, draws).mean == pytest.approx(best)


@pytest.mark.parametrize("discount", [0.9, 1])
@pytest.mark.parametrize("posed", [20, 500])
def test_draws_of_pure_noise_agree_with_the_program_in_flows(discount, posed, monkeypatch):
    monkeypatch.setattr(cvar, "POSED_DRAWS", posed)
    monkeypatch.setattr(cvar, "PATIENCE", 5)
    rng = np.random.default_rng(0)
    mdp = random_mdp(rng, 40, 3, discount, terminal=int(discount == 1), gaps=False)
    rewards = rng.standard_normal((60, *mdp.shape)) - 2 * (discount == 1)
    baseline = cb.occupancy(mdp, mdp.uniform_policy)
    flows = cp.Variable(mdp.shape)
    gains = rewards.reshape(60, -1) @ cp.vec(flows - baseline, order="C")
    goal = 0.2 * cp.mean(gains) + 0.8 * cp.sum_smallest(gains, 6) / 6
    best = cp.Problem(cp.Maximize(goal), cb.occupancy_region(mdp, flows)).solve("HIGHS")
    found = robust_policy(mdp, rewards, 0.9, 0.2, mdp.uniform_policy)
    assert 0.2 * found.mean + 0.8 * found.cvar == pytest.approx(best, abs=1e-6)


def test_loops_that_gain_only_together_are_unbounded():
    moves = np.zeros((2, 3, 2))
    moves[1, 0, 0] = moves[1, 1:, 1] = 1
    rewards = np.zeros((2, 2, 3))
    rewards[:, 1, 1:] = [2, -1], [-1, 2]
    with pytest.raises(cb.UnboundedError, match="gains for ever"):
        robust_policy(cb.MDP(moves, 1, terminal=[0]), rewards, level=1)


@pytest.mark.parametrize("filler", [np.nan, 1e30])
def test_a_filler_on_a_closed_pair_is_ignored_and_left_in_place(filler):
    mdp = cb.MDP(np.ones((1, 3, 1)), 0).without(pairs=[(0, 2)])
    rewards = np.array([[[1, 0, filler]], [[0, 3, filler]]])
    assert robust_policy(mdp, rewards, level=1).policy[0] == pytest.approx([0.75, 0.25, 0])
    np.testing.assert_equal(rewards[:, 0, 2], filler)
