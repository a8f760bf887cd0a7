"""Values and occupancies in cvxpy, against dense value iteration."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import dense, random_mdp
from programs import chain_solve

import cvxbirl as cb

MODELS = [(0.9, 0), (0.9, 1), (1, 1), (0, 0)]  # a discount, and how many states are terminal


def case(seed, discount=0.9, terminal=0):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, 5, 3, discount, terminal)
    return mdp, -rng.uniform(0.1, 1, mdp.shape) * mdp.available, rng.dirichlet(np.ones(5))


def best_values(mdp, reward):
    """By value iteration, for rewards under which every loop loses."""
    values, moves = np.zeros(mdp.n_states), mdp.discount * dense(mdp)
    for _ in range(400):
        q = np.where(mdp.available, reward + moves @ values, -np.inf)
        values = np.where(mdp.ends, 0, q.max(axis=1))
    return values


def value_of(mdp, policy, reward):
    return chain_solve(mdp, policy, (policy * reward).sum(axis=1))


@pytest.mark.parametrize(("discount", "terminal"), MODELS)
@settings(max_examples=3, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000))
def test_both_programs_find_the_value_of_value_iteration(seed, discount, terminal):
    mdp, reward, start = case(seed, discount, terminal)
    best = start @ best_values(mdp, reward)
    level, flows = cp.Variable(), cp.Variable(mdp.shape)
    value = cb.optimal_value(mdp, reward, start)
    assert value.value == pytest.approx(best)
    assert cp.Problem(cp.Minimize(level), [value <= level]).solve() == pytest.approx(best, abs=1e-6)
    earned = cp.Maximize(cp.sum(cp.multiply(reward, flows)))
    assert cp.Problem(earned, cb.occupancy_region(mdp, flows, start)).solve() == pytest.approx(best)
    assert start @ value_of(mdp, cb.policy_of(mdp, flows), reward) == pytest.approx(best, abs=1e-6)
    random = cb.policy_value(mdp, mdp.uniform_policy, reward, start)
    assert random.value == pytest.approx(start @ value_of(mdp, mdp.uniform_policy, reward))


def test_cvxpy_refuses_to_maximise_the_optimal_value():
    mdp, reward, _ = case(0)
    for own in (reward, cp.Variable(mdp.shape), cp.Parameter(mdp.n_states)):
        value = cb.optimal_value(mdp, own)
        assert not cp.Problem(cp.Maximize(value)).is_dcp()
        assert not (value >= 0).is_dcp()


def test_the_value_is_right_where_nothing_pushes_it_down():
    mdp, reward, _ = case(1)
    free = cp.Variable(mdp.shape)
    value = cb.optimal_value(mdp, free)
    assert value.value is None
    cp.Problem(cp.Minimize(cp.sum_squares(free - reward)), [value <= 100]).solve()
    assert value.value == pytest.approx(best_values(mdp, reward).mean(), abs=1e-4)
    assert (2 * value).value == pytest.approx(2 * value.value)


def test_the_gradient_agrees_with_finite_differences():
    mdp, reward, _ = case(2)
    free = cp.Variable(mdp.shape, value=reward)
    slope = cb.optimal_value(mdp, free).grad[free].toarray().reshape(mdp.shape, order="F")
    step = 1e-6 * np.random.default_rng(0).standard_normal(mdp.shape)
    rise = best_values(mdp, reward + step) - best_values(mdp, reward)
    assert np.vdot(slope, step) == pytest.approx(rise.mean(), rel=1e-4)


def test_a_terminal_states_reward_counts_on_arrival():
    mdp = cb.MDP(np.array([[[0, 1.0]], [[0, 0]]]), 0.5, terminal=[1])
    features = cb.Problem(mdp, None, np.eye(2)).features
    weights = cp.Variable(2, value=np.array([1.0, 8]))
    for reward in (weights, features.reward(weights)):
        assert (
            cb.optimal_value(mdp, reward).value == cb.policy_value(mdp, [0, 0], reward).value == 5
        )


@pytest.mark.parametrize("solver", ["CLARABEL", "HIGHS"])
def test_parameters_change_with_no_new_compilation(solver, monkeypatch):
    mdp, _, _ = case(3)
    rng = np.random.default_rng(0)
    features = cb.Problem(mdp, None, rng.uniform(size=(*mdp.shape, 2))).features
    weights, start, margin = cp.Parameter(2), cp.Parameter(5), cp.Parameter(nonneg=True)
    reward, level, flows = features.reward(weights), cp.Variable(), cp.Variable(mdp.shape)
    bonus, policy = cp.Variable(mdp.shape), mdp.available.argmax(axis=1)
    regret = cb.optimal_value(mdp, reward) - cb.policy_value(mdp, mdp.uniform_policy, reward)
    region = cb.optimality_region(mdp, policy, reward + bonus, margin)
    earned = cp.Maximize(cp.sum(cp.multiply(reward, flows)))
    programs = [
        cp.Problem(cp.Minimize(level), [cb.optimal_value(mdp, reward, start) <= level]),
        cp.Problem(earned, cb.occupancy_region(mdp, flows, start)),
        cp.Problem(cp.Minimize(level), [regret <= level]),
        cp.Problem(cp.Minimize(cp.sum(cp.abs(bonus))), region),
    ]
    for _ in range(2):
        weights.value, start.value = rng.standard_normal(2), rng.dirichlet(np.ones(5))
        margin.value = rng.uniform(0.1, 1)
        found = [program.solve(solver, enforce_dpp=True) for program in programs]
        assert found == pytest.approx([each.solution.opt_val for each in programs], abs=1e-6)
        best = best_values(mdp, reward.value)
        lost = best - value_of(mdp, mdp.uniform_policy, reward.value)
        assert found[:3] == pytest.approx([start.value @ best] * 2 + [lost.mean()], abs=1e-6)
        assert cb.certify(mdp, (reward + bonus).value, policy).verdict == "optimal"
        monkeypatch.setattr(cp.reductions.Dcp2Cone, "apply", None)  # so compiling would fail


def test_a_program_that_is_compiled_for_each_parameter_agrees():
    mdp, reward, _ = case(5)
    scale = cp.Parameter()
    program = cp.Problem(cp.Minimize(cb.optimal_value(mdp, scale * reward)))
    for scale.value in (1, -2):
        best = best_values(mdp, scale.value * reward).mean()
        program.solve(ignore_dpp=True)
        assert program.solution.opt_val == pytest.approx(best)


def test_a_goal_closes_the_other_ends():
    world = cb.worlds.road_network(40, 3)
    mdp, reward, goal = world.mdp, world.reward, world.mdp.terminal[1]
    others = dense(mdp)[..., np.setdiff1d(mdp.terminal, goal)].any(axis=2)
    best = best_values(mdp, reward - 1e6 * others)[~mdp.ends].mean()
    flows, weights = cp.Variable(mdp.shape), cp.Variable(4)
    earned = cp.Maximize(cp.sum(cp.multiply(reward, flows)))
    cp.Problem(earned, cb.occupancy_region(mdp, flows, goal=goal)).solve("HIGHS")
    policy = cb.policy_of(mdp, flows, goal=goal)
    assert cb.optimal_value(mdp, reward, goal=goal).value == pytest.approx(best)
    assert cb.policy_value(mdp, policy, reward, goal=goal).value == pytest.approx(best)
    for bound_for, status in ((goal, "optimal"), (None, "infeasible")):
        region = cb.optimality_region(mdp, policy, world.features.reward(weights), goal=bound_for)
        program = cp.Problem(cp.Minimize(0), [*region, weights == [1.5, 1, 0.7, 3]])
        program.solve("HIGHS")
        assert program.status == status


def side_loop():
    """State 0 may end, or go to 1, which may wait or end. Nothing leads to 2, which is like 1."""
    moves = np.zeros((4, 2, 4))
    moves[[0, 0, 1, 1, 2, 2], [0, 1] * 3, [3, 1, 3, 1, 3, 2]] = 1
    return cb.MDP(moves, 1, [1, 0, 0, 0], [3])


def test_a_loop_that_gains_makes_the_value_infinite_unless_it_is_a_solvers_error():
    reward = np.array([[-1, 0], [-2, 0], [0, 0], [0, 0.0]])
    wait = cp.Variable()
    value = cb.optimal_value(side_loop(), reward + wait * np.outer([0, 1, 0, 0], [0, 1]))
    assert cp.Problem(cp.Maximize(wait), [value <= 5]).solve() == pytest.approx(0, abs=1e-6)
    for wait.value, expected in ((0, -1), (1e-8, -1), (0.1, np.inf)):
        assert value.value == pytest.approx(expected)


def test_a_policy_matches_a_loop_that_nothing_enters_if_something_could():
    mdp, flows = side_loop(), cp.Variable((4, 2))
    region = [*cb.occupancy_region(mdp, flows), flows <= 3, flows[0, 1] == 0]
    assert cp.Problem(cp.Maximize(flows[1, 1] + flows[2, 1]), region).solve("HIGHS") == 3
    assert cb.occupancy(mdp, cb.policy_of(mdp, flows)) == pytest.approx(flows.value, abs=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_a_region_on_some_states_holds_the_rewards_with_no_regret_from_them(seed):
    """The policy keeps to states 0 to 2, and its other action leads anywhere."""
    rng = np.random.default_rng(seed)
    moves = rng.dirichlet(np.ones(5), (5, 2))
    moves[:3, 0] = np.pad(rng.dirichlet(np.ones(3), 3), ((0, 0), (0, 2)))
    mdp, reward = cb.MDP(moves, 0.8), cp.Parameter((5, 2))
    states = [0, 1, 2] if seed % 2 else np.arange(5) < 3
    region = cb.optimality_region(mdp, [0, 0, 0, -1, -1], reward, states=states)
    program, verdicts = cp.Problem(cp.Minimize(0), region), set()
    for lead in (-2, 0, 0.5, 1, 6):
        reward.value = rng.standard_normal((5, 2)) + lead * np.outer([1, 1, 1, -1, -1], [1, 0])
        lost = best_values(mdp, reward.value) - value_of(mdp, np.eye(2)[[0] * 5], reward.value)
        program.solve("HIGHS")
        assert (program.status == "optimal") == (lost[:3].max() < 1e-9)
        verdicts.add(program.status)
    assert verdicts == {"optimal", "infeasible"}


LOOP, FLOWS, ZERO = side_loop(), cp.Variable((4, 2)), np.zeros(4)
ENDLESS = LOOP.replace(endless="allowed")
REFUSED = [
    (lambda: cb.optimality_region(LOOP, [1, 0, 0, 0], ZERO, states=[0]), 'leave them.*for "1"'),
    (lambda: cb.optimality_region(LOOP, [1, 1, 0, 0], ZERO, states=[0, 1]), "end"),
    (lambda: cb.optimality_region(LOOP, [0] * 4, ZERO, states=[3]), "no state with a decision"),
    (lambda: cb.optimality_region(LOOP, [0] * 4, ZERO, states=[True]), "mask of shape"),
    (lambda: cb.optimal_value(LOOP, ZERO, cp.Variable(4)), "cannot hold a variable"),
    (lambda: cb.optimal_value(LOOP, ZERO, [1, 1, 0, 0]), "start.*sum to 2"),
    (lambda: cb.optimal_value(LOOP, cp.abs(FLOWS)), "affine"),
    (lambda: cb.optimal_value(LOOP, ZERO, goal=1), "terminal state"),
    (lambda: cb.optimal_value(cb.Problem(LOOP), ZERO), "problem.mdp"),
    (lambda: cb.policy_value(LOOP, [1, 1, 0, 0], ZERO), "end"),
    (lambda: cb.policy_value(LOOP, [0] * 4, ZERO, cp.Parameter(4)), "must be numbers"),
    (lambda: cb.occupancy_region(LOOP, cp.Variable(8)), "shape"),
    (lambda: cb.policy_of(LOOP, FLOWS), "Solve the program first"),
    (lambda: cb.policy_of(LOOP, -np.ones((4, 2))), "zero or more"),
    (lambda: cb.optimal_value(ENDLESS, ZERO), "only policies that end"),
    (lambda: cb.policy_value(ENDLESS, [0] * 4, ZERO), "only policies that end"),
    (lambda: cb.occupancy_region(ENDLESS, FLOWS), "only policies that end"),
    (lambda: cb.policy_of(ENDLESS, np.zeros((4, 2))), "only policies that end"),
]


@pytest.mark.parametrize(("ask", "message"), REFUSED)
def test_bad_input_is_refused(ask, message):
    with pytest.raises(cb.InputError, match=message):
        ask()


def test_a_program_can_be_pickled_and_printed():
    mdp, reward, _ = case(4)
    program = cp.Problem(cp.Minimize(cb.optimal_value(mdp, reward)))
    assert "optimal_value(MDP(5 states" in str(program)

    found = pickle.loads(pickle.dumps(program)).solve()
    assert found == pytest.approx(best_values(mdp, reward).mean())


def test_a_program_grows_with_the_transitions_and_not_the_states_squared():
    size = 20_000
    mdp = cb.MDP(sp.eye_array(size, k=1) + sp.eye_array(size, k=1 - size), 0.9)
    reward, flows = cp.Variable(size), cp.Variable(mdp.shape)
    regret = cb.optimal_value(mdp, reward) - cb.policy_value(mdp, np.zeros(size), reward)
    program = cp.Problem(cp.Minimize(regret), cb.occupancy_region(mdp, flows))
    assert program.get_problem_data("CLARABEL")[0]["A"].nnz < 10 * size
