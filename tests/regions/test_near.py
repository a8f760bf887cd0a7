"""`RewardSet.near`, against programs with a row for every deterministic policy."""

import os

import cvxpy as cp
import numpy as np
import pytest
from oracles import all_policies, dense, feature_array, random_actions, random_problem
from scipy.optimize import linprog

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.regions import shortfall

CASES = int(os.environ.get("CVXBIRL_CASES", 4))
Box = cb.priors.Box


@pytest.fixture(params=["simplex", "interior point", "planes"])
def form(request, monkeypatch):
    if request.param == "planes":
        monkeypatch.setattr(switches, "DENSE_PROGRAM_STATES", 0)
        monkeypatch.setattr(shortfall, "is_narrow", lambda mdp: False)
    elif request.param == "interior point":
        monkeypatch.setattr(switches, "SIMPLEX_PAIRS", 0)


def totals(problem, policy):
    """A policy's discounted feature totals, by a dense solve; None if it never ends."""
    mdp = problem.mdp
    chances = np.eye(mdp.n_actions)[policy] if policy.ndim == 1 else policy
    system = np.eye(mdp.n_states) - mdp.discount * np.einsum("sa,sat->st", chances, dense(mdp))
    if np.linalg.cond(system) > 1e10:
        return None
    earned = np.einsum("sa,sak->sk", chances, feature_array(problem))
    return problem.start @ np.linalg.solve(system, earned)


def frequencies(problem):
    counts = problem.counts + ~problem.counts.any(axis=1, keepdims=True) * problem.mdp.available
    return counts / counts.sum(axis=1, keepdims=True).clip(1e-300)


def small_case(seed):
    """The problem, bounds, and the totals of the expert and of every policy."""
    discount = [0.9, 1, 0, 0.9999][seed % 4]
    problem = random_problem(
        seed, count=4, states=4, discount=discount, terminal=int(discount == 1)
    )
    # At discount 1 the first feature is a cost for each step, and must outweigh the others.
    low, high = ([9, -1, -1], [20, 1, 1]) if discount == 1 else ([0.5, -1, -1], [1, 1, 1])
    every = [totals(problem, policy) for policy in all_policies(problem.mdp)]
    every = np.array([each for each in every if each is not None])
    return problem, np.array(low), np.array(high), totals(problem, frequencies(problem)), every


@pytest.mark.parametrize("seed", range(CASES))
def test_every_query_agrees_with_a_program_over_all_policies(seed, form):
    problem, low, high, expert, every = small_case(seed)
    rng, bounds = np.random.default_rng(seed), list(zip(low, high))
    table = np.column_stack([every - expert, -np.ones(len(every))])
    least = linprog([0, 0, 0, 1], table, np.zeros(len(every)), bounds=[*bounds, (0, None)]).fun
    size = np.abs(every).max()
    slack, close = 1.2 * least + 0.02 * size, {"rel": 1e-5, "abs": 1e-6 * size}

    def most(direction):
        return -linprog(-direction, every - expert, np.full(len(every), slack), bounds=bounds).fun

    scales = 10.0 ** rng.integers(-8, 9, 3)
    scaled = problem.replace(features=feature_array(problem) * scales)
    rewards = cb.RewardSet.near(scaled, slack, Box(low / scales, high / scales))
    assert rewards.least_slack == pytest.approx(least, **close)
    expected = [(-most(-axis), most(axis)) for axis in np.eye(3)]
    np.testing.assert_allclose(rewards.ranges() * scales[:, None], expected, atol=1e-5)

    safest = rewards.safest_policy()
    assert rewards.worst_regret(safest) == pytest.approx(slack - least, **close)
    for policy in (safest, frequencies(problem), random_actions(rng, problem.mdp)):
        if (own := totals(problem, policy)) is not None:
            bound, worst = rewards.worst_regret(policy), max(most(best - own) for best in every)
            assert bound == pytest.approx(most(expert - own) + slack, **close)
            assert worst - close["abs"] <= bound <= worst + slack + close["abs"]
            assert bound >= slack - least - close["abs"]


def test_an_empty_set_gives_a_slack_that_fits(form):
    mdp = cb.MDP(np.ones((1, 2, 1)), 0.7)
    problem = cb.Problem(mdp, [[(0, 0), (0, 0), (0, 0), (0, 1)]], [[[1], [0]]])
    empty = cb.RewardSet.near(problem, 0.5, Box(1, 2))
    for query in (empty.ranges, empty.safest_policy, lambda: empty.worst_regret([0])):
        with pytest.raises(cb.UnexplainedError, match=r"least slack that fits is 0\.833334"):
            query()  # a quarter of the steps lose 1, for 1/0.3 steps
    assert cb.RewardSet.near(problem, 0.833334, Box(1, 2)).ranges()[0] == pytest.approx(1)
    exact = cb.RewardSet.near(problem, empty.least_slack, Box(1, 2))
    assert exact.safest_policy().tolist() == [[1, 0]]


def test_a_noisy_expert_with_no_slack_gives_no_all_clear():
    problem = cb.Problem(cb.MDP(np.ones((1, 2, 1)), 0.5), None, [[[1], [0]]], policy=[[0.9, 0.1]])
    with pytest.raises(cb.UnexplainedError, match="all actions tie"):
        cb.RewardSet.near(problem, 0, Box(-1, 1)).worst_regret([1])


def test_a_wide_prior_changes_nothing_that_the_slack_decides(form):
    problem = cb.Problem(cb.MDP(np.ones((1, 2, 1)), 0.5), None, [[[1], [0]]], policy=[[0.9, 0.1]])
    for width in (1, 1e12):
        ends = cb.RewardSet.near(problem, 0.018, Box(-width, width)).ranges()[0]
        assert ends == pytest.approx([-0.01, 0.09])


def test_a_trajectory_weight_counts_as_copies():
    mdp, one, other = cb.MDP(np.ones((1, 2, 1)), 0.5), [(0, 0)], [(0, 1)]
    weighted = cb.Demonstrations([one, other], weights=[3, 1])
    rewards = cb.RewardSet.near(cb.Problem(mdp, weighted, [[[1], [0]]]), 1, Box(1, 5))
    assert rewards.least_slack == pytest.approx(0.5)
    assert rewards.ranges()[0] == pytest.approx([1, 2])


def test_each_goal_gets_a_policy_of_its_own(form):
    moves = np.zeros((3, 4, 3))
    moves[0, :2, 1] = moves[0, 2:, 2] = 1  # two ways to each goal, of lengths 1, 2 and 5, 3
    mdp, lengths = cb.MDP(moves, 1, terminal=[1, 2]), np.zeros((3, 4, 1))
    lengths[0, :, 0] = 1, 2, 5, 3
    trips = cb.Demonstrations([[(0, 0)], [(0, 1)], [(0, 2)], [(0, 3)]], goals=[1, 1, 2, 2])
    rewards = cb.RewardSet.near(cb.Problem(mdp, trips, lengths), 1.5, Box(-9, -1))
    assert rewards.least_slack == pytest.approx((0 + 1 + 2 + 0) / 4)
    assert rewards.ranges()[0] == pytest.approx([-2, -1])
    safest = rewards.safest_policy()
    assert {goal: policy[0].argmax() for goal, policy in safest.items()} == {1: 0, 2: 3}
    assert rewards.worst_regret(safest) == pytest.approx(0.75)
    assert rewards.worst_regret({1: [1, 0, 0], 2: [2, 0, 0]}) == pytest.approx(3)
    with pytest.raises(cb.InputError, match="each of the goals"):
        rewards.worst_regret({1: [1, 0, 0]})


def test_at_discount_1_no_loop_may_gain(form):
    moves = np.zeros((2, 2, 2))
    moves[0, 0, 0] = moves[0, 1, 1] = 1
    mdp = cb.MDP(moves, 1, terminal=[1])
    problem = cb.Problem(mdp, [[(0, 0), (0, 1)]], [[[1], [0]], [[0], [0]]])
    assert cb.RewardSet.near(problem, 0.5, Box(-1, 1)).ranges()[0] == pytest.approx([-0.5, 0])
    with pytest.raises(cb.UnboundedError, match="loop gains"):
        cb.RewardSet.near(problem, 0.5, Box(1, 2)).ranges()


@pytest.mark.parametrize(
    "prior",
    [
        cb.priors.Simplex(),
        cb.priors.Simplex(signed=True),
        cb.priors.Constrained(lambda w: [cp.norm(w - 1) <= 1.5]),
        cb.priors.Constrained(lambda w: [w >= -1, cp.sum(w) <= 2]),
        cb.priors.Fixed({"0": 1}) * Box(-2, 2),
    ],
    ids=repr,
)
def test_its_constraints_give_the_same_ranges_in_cvxpy(prior):
    problem = random_problem(1)
    rewards = cb.RewardSet.near(
        problem, cb.RewardSet.near(problem, 0, prior).least_slack + 1, prior
    )
    weights = cp.Variable(3)
    constraints = rewards.constraints(weights)
    ends = [cp.Problem(way(weights[1]), constraints).solve() for way in (cp.Minimize, cp.Maximize)]
    assert rewards.ranges()[1] == pytest.approx(ends, abs=1e-5)
    bound = rewards.worst_regret(rewards.safest_policy())
    assert bound == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "prior", [cb.priors.Auto(), cb.priors.Gaussian(1), cb.priors.Fixed({"0": 1}), Box(0, np.inf)]
)
def test_an_unbounded_prior_is_refused(prior):
    with pytest.raises(cb.InputError, match="must bound every weight"):
        cb.RewardSet.near(random_problem(0), 1, prior)
