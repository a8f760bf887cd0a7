"""`RewardSet.near` for an expert seen in some states, against dense programs in (w, V)."""

import os

import cvxpy as cp
import numpy as np
import pytest
from oracles import dense, feature_array, random_actions, random_mdp
from scipy.optimize import linprog

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.regions import partly_seen, polyhedron

CASES = int(os.environ.get("CVXBIRL_CASES", 4))
Box = cb.priors.Box


def seen_in(world, policy, states):
    return world.replace(demos=[[(state, policy[state])] for state in states], policy=None)


def visits(mdp, policy, start):
    """(S, A), by a dense solve. A row of zeros stops the count."""
    chain = np.einsum("sa,sat->st", policy, dense(mdp))
    return np.linalg.solve((np.eye(mdp.n_states) - mdp.discount * chain).T, start)[:, None] * policy


def regret(problem, weights, policy):
    mdp, reward = problem.mdp, problem.features.reward(weights)
    earned = np.sum(visits(mdp, policy, problem.start) * reward)
    return problem.start @ cb.plan(mdp, reward).values - earned


@pytest.mark.parametrize("interior", [False, True])
@pytest.mark.parametrize("seed", range(CASES))
def test_every_query_agrees_with_a_dense_program(seed, interior, monkeypatch):
    if interior:
        monkeypatch.setattr(switches, "SIMPLEX_PAIRS", 0)
    rng, discount = np.random.default_rng(seed), [0.9, 1, 0, 0.999][seed % 4]
    mdp = random_mdp(rng, 6, 3, discount, terminal=int(discount == 1), gaps=False)
    mdp = mdp.replace(initial=mdp.start)
    features = rng.uniform(-1, 1, (6, 3, 3))
    low, high = np.array([0.5, -1, -1]), np.ones(3)
    if discount == 1:  # a cost for each step, which outweighs the others
        features[..., 0] = rng.uniform(-6, -5, (6, 3))
    walks = [[(state, rng.integers(3))] for state in (1, 1, 2, 3, 3)]
    problem = cb.Problem(mdp, walks, features)
    counts, start = problem.counts, problem.start
    seen = visits(mdp, counts / counts.sum(axis=1, keepdims=True).clip(1), start)

    # The unknowns are the weights and then V.
    features = feature_array(problem)
    slacks = np.concatenate([-features, np.eye(6)[:, None] - discount * dense(mdp)], axis=2)
    loss, optimal = np.tensordot(seen, slacks, 2), -slacks[mdp.available]
    ceiling = cb.plan(mdp, np.maximum(features * low, features * high).sum(axis=2)).values
    bounds = [*zip(low, high), *((0 if end else None, top) for end, top in zip(mdp.ends, ceiling))]
    least = linprog(loss, optimal, np.zeros(len(optimal)), bounds=bounds).fun
    slack = 1.2 * least + 0.05

    def most(direction):
        limits = np.append(np.zeros(len(optimal)), slack)
        return -linprog(-direction, np.vstack([optimal, loss]), limits, bounds=bounds).fun

    scales = 10.0 ** rng.integers(-8, 9, 3)
    scaled = problem.replace(features=features * scales)
    rewards = cb.RewardSet.near(scaled, slack, Box(low / scales, high / scales))
    close = {"rel": 1e-5, "abs": 1e-6 * np.abs(ceiling).max()}
    assert rewards.is_partial
    assert rewards.least_slack == pytest.approx(least, **close)
    expected = [(-most(-axis), most(axis)) for axis in np.eye(3, 9)]
    np.testing.assert_allclose(rewards.ranges() * scales[:, None], expected, atol=1e-5)
    safest = rewards.safest_policy()
    bounds_of_policies = []
    for policy in (safest, mdp.uniform_policy, (safest + mdp.uniform_policy) / 2):
        earned = np.tensordot(visits(mdp, policy, start), features, 2)
        bounds_of_policies.append(rewards.worst_regret(policy))
        assert bounds_of_policies[-1] == pytest.approx(most(np.append(-earned, start)), **close)
    assert bounds_of_policies[0] <= min(bounds_of_policies) + close["abs"]


@pytest.mark.parametrize("seed", range(CASES // 2))
def test_a_flawless_expert_keeps_the_truth_in_a_set_that_closes_as_more_is_seen(seed):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, 12, 3, gaps=False)
    mdp, truth = mdp.replace(initial=mdp.start), np.append(1, rng.uniform(-1, 1, 2))
    world = cb.Problem(mdp, None, rng.standard_normal((12, 3, 3)))
    policy = cb.plan(mdp, world.features.reward(truth)).policy
    prior, other = Box([1, -3, -3], [1, 3, 3]), np.eye(3)[random_actions(rng, mdp)]
    widths = []
    for count in (2, 8, 12):
        rewards = cb.RewardSet.near(seen_in(world, policy, range(count)), 0, prior)
        low, high = rewards.ranges().T
        assert rewards.least_slack == 0
        assert (low - 1e-7 <= truth).all() and (truth <= high + 1e-7).all()
        assert rewards.worst_regret(other) >= regret(world, truth, other) - 1e-7
        widths.append(high - low)
    assert (np.diff(widths, axis=0) <= 1e-7).all()
    exact = cb.RewardSet(mdp, policy, world.features, prior).ranges()
    np.testing.assert_allclose(rewards.ranges(), exact, atol=1e-6)


def fork(discount=1, loop=False):
    """From state 0, action 0 ends at once. Action 1 leads to state 1, which has two ways out."""
    moves = np.zeros((3, 2, 3))
    moves[0, 0, 2] = moves[0, 1, 1] = moves[1, 0, 2] = moves[1, 1, 1 if loop else 2] = 1
    features = np.zeros((3, 2, 2))
    features[0, 0, 0] = features[1, 1, 1] = 1
    return cb.Problem(cb.MDP(moves, discount, terminal=[2]), [[(0, 1)]], features)


def test_an_unseen_choice_is_taken_to_be_neither_good_nor_bad():
    rewards = cb.RewardSet.near(fork(), 0, Box([0.5, -1], [5, 2]))
    # Passing up w0 shows that state 1 is worth as much, which the prior allows up to 2.
    assert rewards.ranges()[0] == pytest.approx([0.5, 2])
    assert rewards.range_of([0, 1]) == pytest.approx((-1, 2))
    assert rewards.worst_regret([0, 0, 0]) == pytest.approx(1.5)
    empty = cb.RewardSet.near(fork(), 0, Box([3, -1], [5, 2]))
    with pytest.raises(cb.UnexplainedError, match="least slack that fits is 1\\."):
        empty.safest_policy()


def test_with_the_weights_known_the_bound_is_the_regret():
    rewards = cb.RewardSet.near(fork(0.5), 0, cb.priors.Fixed({"0": 1, "1": 3}))
    assert rewards.worst_regret([0, 0, 0]) == pytest.approx(0.5)
    assert rewards.safest_policy()[:2].tolist() == [[0, 1], [0, 1]]


def test_no_bound_is_claimed_where_the_prior_lets_an_unseen_loop_gain():
    rewards = cb.RewardSet.near(fork(loop=True), 0, Box(-1, 1))
    assert rewards.ranges()[1] == pytest.approx([-1, 0])
    assert rewards.worst_regret(rewards.safest_policy()) == np.inf
    costly = cb.RewardSet.near(fork(loop=True), 0, Box(-1, [1, 0]))
    assert costly.worst_regret([0, 0, 0]) == pytest.approx(1)


def test_a_record_cut_inside_a_loop_says_nothing_of_the_way_out():
    problem = fork(loop=True).replace(demos=[[(0, 1), (1, 1), (1, 1)]])
    assert cb.RewardSet.near(problem, 0, Box(-1, 0)).ranges()[1] == pytest.approx([-1, 0])


def test_a_state_with_one_action_need_not_be_seen():
    problem = fork()
    forced = problem.replace(mdp=problem.mdp.without(pairs=[(1, 0)]))
    assert not cb.RewardSet.near(forced, 0, Box(-1, 1)).is_partial


def test_each_goal_is_partly_seen_on_its_own():
    moves = np.zeros((4, 3, 4))
    moves[0, :2, 1] = moves[0, 2, 3] = moves[1, :2, 2] = 1
    lengths = np.array([[1, 2, 1], [1, 4, 0], [0, 0, 0], [0, 0, 0]])[..., None]
    trips = cb.Demonstrations([[(0, 0)], [(0, 2)]], goals=[2, 3])
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[2, 3]), trips, lengths)
    rewards = cb.RewardSet.near(problem, 0, Box(-2, -1))
    assert rewards.ranges()[0] == pytest.approx([-2, -1])
    assert rewards.safest_policy()[2][:2].argmax(axis=1).tolist() == [0, 0]
    assert rewards.worst_regret({2: [0, 1, 0, 0], 3: [2, 0, 0, 0]}) >= 2 * 3 / 2


@pytest.mark.parametrize(
    ("prior", "discount"),
    [
        (cb.priors.Simplex(), 0.9),
        (cb.priors.Simplex(signed=True), 0.9),
        (cb.priors.Constrained(lambda w: [cp.norm(w - 1) <= 0.5]), 1),
    ],
    ids=repr,
)
def test_its_constraints_give_the_same_ranges_in_cvxpy(prior, discount):
    rewards, weights = cb.RewardSet.near(fork(discount), 0.01, prior), cp.Variable(2)
    constraints = rewards.constraints(weights)
    ends = [cp.Problem(way(weights[0]), constraints).solve() for way in (cp.Minimize, cp.Maximize)]
    assert rewards.ranges()[0] == pytest.approx(ends, abs=1e-5)
    assert rewards.worst_regret(rewards.safest_policy()) <= rewards.worst_regret([0, 0, 0])


def test_a_model_too_wide_for_the_program_is_refused(monkeypatch):
    monkeypatch.setattr(partly_seen, "MAX_WIDE_STATES", 2)
    monkeypatch.setattr(partly_seen, "is_narrow", lambda mdp: False)
    with pytest.raises(cb.InputError, match="limited to 2 states"):
        cb.RewardSet.near(fork(), 0, Box(-1, 1))


@pytest.mark.parametrize("prize", [9999, 1e6])
def test_a_huge_feature_where_nobody_was_seen_may_be_a_prize(prize):
    moves = np.zeros((3, 3, 3))
    moves[0, 0, 2] = moves[0, 1, 1] = moves[1, :, 2] = 1
    lengths = np.array([[1, 2, 0], [1, 3, prize], [0, 0, 0]])[..., None]
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[2]), [[(0, 1)]], lengths)
    rewards = cb.RewardSet.near(problem, 0.5, Box(-1, 1))
    # The worst regret is prize + 1, at a weight of 1.
    assert prize + 1 <= rewards.worst_regret([0, 0, 0]) <= prize + 1.5


@pytest.mark.parametrize(
    ("expert", "slack", "prior"),
    [
        ("soft", 0.3, Box(-1, 1)),
        ("soft", 1, cb.priors.Simplex()),
        ("soft", 0.3, cb.priors.Simplex(signed=True)),
        ("soft", 1.5, Box([1, -1, -1], 1)),
        ("optimal", 0, Box(-1, 1)),
    ],
    ids=str,
)
def test_the_interior_point_needs_no_other_solver_for_the_ranges(expert, slack, prior, monkeypatch):
    mdp = cb.worlds.gridworld(6, 0.9, rng=0).mdp
    features = np.random.default_rng(0).random((36, 3))
    world = cb.Problem(mdp, None, features, reward=features @ [1, 0.5, 0])
    rewards = cb.RewardSet.near(cb.worlds.demonstrate(world, 6, 6, expert, rng=0), slack, prior)
    weights = cp.Variable(3)
    constraints = rewards.constraints(weights)
    expected = [
        [cp.Problem(way(each), constraints).solve("HIGHS") for way in (cp.Minimize, cp.Maximize)]
        for each in weights
    ]
    monkeypatch.setattr(rewards._shortfall, "is_large", True)
    monkeypatch.delattr(polyhedron, "constraint_generation")
    assert rewards.is_partial
    np.testing.assert_allclose(rewards.ranges(), expected, atol=1e-6)


def test_a_ceiling_beyond_double_precision_counts_as_none():
    """Every policy ends, but one that is paid for each step puts the end off for 1e40 steps."""
    place = np.arange(40)
    moves = np.zeros((40, 2, 40))
    for action, up in enumerate((0.1, 0.9)):
        moves[place, action, np.minimum(place + 1, 39)] = up
        moves[place, action, np.maximum(place - 1, 0)] = 1 - up
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[0]), [[(1, 0)]], np.ones((40, 2, 1)))
    assert cb.RewardSet.near(problem, 0.1, Box(-1, 1)).ranges()[0, 0] == -1
