import pickle

import gymnasium
import numpy as np
import pytest
from oracles import dense

import cvxbirl as cb

SINK = [[[0, 0.5, 0.5]], [[0, 1, 0]], [[0, 0, 1]]]


def chances(mdp, actions, target, avoid):
    """Of a policy, from a high power of its chain with both sets made absorbing."""
    chain = dense(mdp)[np.arange(mdp.n_states), actions]
    absorbing = np.union1d(mdp.terminal, [*target, *avoid]).astype(int)
    chain[absorbing] = np.eye(mdp.n_states)[absorbing]
    return np.linalg.matrix_power(chain, 2**14)[:, target].sum(axis=1)


@pytest.mark.parametrize("minimise", [False, True])
def test_the_chance_is_the_best_of_all_policies_from_every_state(minimise):
    sign = -1 if minimise else 1
    for seed in range(40):
        rng = np.random.default_rng(seed)
        moves = rng.multinomial(2, np.full(5, 0.2), (5, 2)) / 2
        mdp = cb.MDP(moves, 0.9, terminal=rng.choice(5, seed % 2))
        target = [seed % 5]
        avoid = [(seed + 1) % 5] if seed % 3 else []
        problem = cb.reach(mdp, target, avoid, minimise)
        every = []
        for actions in np.ndindex((2,) * 5):
            every.append(sign * chances(mdp, np.array(actions), target, avoid))
        assert cb.plan(problem.mdp, problem.reward).values[:5] == pytest.approx(np.max(every, 0))
        assert cb.evaluate(problem.mdp, problem.reward, actions)[:5] == pytest.approx(every[-1])
        assert problem.mdp.start[:5] == pytest.approx(mdp.start)


def test_a_failure_state_needs_no_search_and_no_new_state():
    problem = cb.reach(cb.MDP(SINK, 0.5, [1, 0, 0], states="abc"), [1])
    assert problem.mdp.states == ("a", "b", "c")
    assert problem.mdp.replace().hopeless.tolist() == [False, False, True]
    assert not cb.reach(cb.MDP(SINK, 0.5), [1], avoid=[2]).mdp.hopeless.any()
    assert cb.plan(problem.mdp, problem.reward).values.tolist() == [0.5, 1, 0]
    assert cb.certify(problem.mdp, problem.reward, [0, 0, 0]).verdict == "optimal"


def test_a_policy_needs_no_action_in_a_target_that_was_terminal():
    mdp = cb.MDP([[[0.5, 0.5], [1, 0]], [[0, 0], [0, 0]]], 1, terminal=[1], states=["a", "end"])
    problem = pickle.loads(pickle.dumps(cb.reach(mdp, 1)))
    model = problem.mdp.replace(initial=[0, 1, 0])
    assert model.start @ cb.evaluate(model, problem.reward, mdp.uniform_policy) == 1
    assert cb.evaluate(model, problem.reward, [1, -1]).tolist() == [0, 1, 0]


def test_a_saved_problem_has_the_same_chances(tmp_path):
    cb.save(cb.reach(cb.MDP(SINK, 0.5), {1}, minimise=True), tmp_path / "crash")
    loaded = cb.load(tmp_path / "crash")
    assert cb.plan(loaded.mdp, loaded.reward).values.tolist() == [-0.5, -1, 0]


def test_counts_bound_a_chance_only_while_the_targets_are_known(tmp_path):
    walks = [[(0, 0), (end, 0), (end, None)] for end in [1, 1, 2] * 100]
    estimate = cb.estimate(cb.Demonstrations(walks), 0.9)
    problem = pickle.loads(pickle.dumps(cb.reach(estimate.mdp.replace(initial=[1, 0, 0]), 1, 2)))
    real = cb.certify(problem.mdp, problem.reward).within
    assert 0.4 < real.value_lower < 2 / 3 < real.value_upper < 0.9
    cb.save(problem, tmp_path / "saved")
    loaded = cb.load(tmp_path / "saved")
    assert loaded.estimation.placements
    assert cb.certify(loaded.mdp, loaded.reward).within is None


def test_a_goal_or_a_hole_of_an_environment_is_reached_by_the_move_that_ends_there():
    mdp, _ = cb.from_gymnasium(gymnasium.make("FrozenLake-v1"), 0.9)
    goal = cb.reach(mdp, [15])
    assert cb.plan(goal.mdp, goal.reward).values[0] == pytest.approx(14 / 17)
    holes = cb.reach(mdp, [5, 7, 11, 12])
    policy = np.ones(16, int)
    both = sum(cb.evaluate(each.mdp, each.reward, policy)[0] for each in (goal, holes))
    assert both == pytest.approx(1)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ([], "no state"),
        (["1"], "state indices"),
        ([3], "not an index"),
        ([True], "mask"),
        ([(0, 1)], "state indices"),
    ],
)
def test_a_bad_target_is_refused(target, message):
    with pytest.raises(cb.InputError, match=message):
        cb.reach(cb.MDP(SINK, 0.5), target)
