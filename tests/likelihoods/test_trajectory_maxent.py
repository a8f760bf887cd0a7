import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import dense, random_mdp
from scipy.special import logsumexp, softmax

import cvxbirl as cb
from cvxbirl.agents import path_moves, path_steps, paths
from cvxbirl.agents.trajectories import Trajectories
from cvxbirl.model.goals import open_pairs

objective = cb.likelihoods.TrajectoryMaxEnt().objective
MODES = {
    "default": [],
    "cut to the states in reach": [(path_moves, "WORTH_CUTTING", 1)],
    "in logs": [(path_steps, "MAX_LOG", 0)],
    "rescaled, then in logs": [(path_steps, "MAX_LOG", 4)],
    "nothing kept": [(paths, "KEPT", 0), (paths, "BLOCK", 0), (paths, "FEWEST_COLUMNS", 2)],
    "sparse, by horizon": [
        (paths, "BATCH", 0),
        (path_moves, "SPARSE_CALL", 0),
        (path_moves, "SPARSE_ENTRY", 0),
    ],
}


def close(found, expected, atol=1e-9):
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=atol)


def awkward_problem(seed, discount):
    """Some of: terminal states, goals, gaps in `step`, weights, and actions that earn the same."""
    rng = np.random.default_rng(seed)
    terminal = int(rng.integers(discount == 1, 3))
    mdp = random_mdp(rng, 3 + terminal, 2, discount, terminal, quarters=True)
    trajectories, goals = [], []
    while len(trajectories) < 7:
        goal = int(rng.integers(-1, terminal))
        pairs, state, steps = open_pairs(mdp, goal), rng.integers(mdp.n_states), []
        while pairs[state].any() and len(steps) < 4 and (not steps or rng.random() < 0.8):
            steps.append((state, rng.choice(np.flatnonzero(pairs[state]))))
            state = rng.choice(mdp.n_states, p=dense(mdp)[steps[-1]])
        if steps:
            trajectories.append(steps + [(state, None)] * rng.integers(2))
            goals.append(None if goal < 0 else goal)
    demos = cb.Demonstrations(trajectories, goals, weights=rng.choice([0.5, 1, 3], 7))
    demos = demos.where((demos.step != 1) | (rng.random(len(demos.step)) < 0.7))
    features = rng.standard_normal((*mdp.shape, 3))
    alike = rng.random(mdp.n_states) < 0.6
    features[alike, 1] = features[alike, 0]
    return cb.Problem(mdp, demos, features), rng.standard_normal(3)


def every_path(problem, pairs, state, horizon, discount):
    """Rows of (first action, log ΠT, discounted feature sums), for paths that may end sooner."""
    mdp, size = problem.mdp, len(problem.features)
    if not horizon or mdp.ends[state]:
        return np.zeros((1, 2 + size))
    rows, features = [], problem.features.matrix.toarray().reshape(*mdp.shape, size)
    for action, after in np.argwhere(dense(mdp)[state] * pairs[state][:, None]):
        rest = every_path(problem, pairs, after, horizon - 1, discount)
        rest[:, 0], rest[:, 1] = action, rest[:, 1] + np.log(dense(mdp)[state, action, after])
        rest[:, 2:] = features[state, action] + discount * rest[:, 2:]
        rows.append(rest)
    return np.vstack(rows)


def tilt(rows, weights):
    """log Z, and the mean and covariance of the feature sums."""
    logs, sums = rows[:, 1] + rows[:, 2:] @ weights, rows[:, 2:]
    mean = softmax(logs) @ sums
    return logsumexp(logs), mean, (sums - mean).T * softmax(logs) @ (sums - mean)


def enumerated(problem, weights, discount):
    """For each unbroken run: its trajectory, log-probability, score and information."""
    mdp, demos, features = problem.mdp, problem.demos, problem.features.matrix.toarray()
    runs = np.split(np.arange(len(demos.step)), np.flatnonzero(~demos.continues)[:-1] + 1)
    longest, found = max(map(len, runs)), []
    for run in runs:
        number, outcomes = demos.trajectory[run[0]], dense(mdp)[demos.state[run], demos.action[run]]
        luck = sum(np.log(row[state]) for row, state in zip(outcomes, demos.state[run[1:]]))
        final, ending, horizon = demos.next_state[run[-1]], outcomes[-1] @ mdp.ends, len(run)
        if ending and horizon < longest and (final < 0 or mdp.ends[final]):
            luck, horizon = luck + np.log(ending), longest
        pairs = open_pairs(mdp, demos.goals[number])
        rows = every_path(problem, pairs, demos.state[run[0]], horizon, discount)
        log, mean, spread = tilt(rows, weights)
        sums = float(discount) ** np.arange(len(run)) @ features[demos.pairs(mdp)[run]]
        found.append((number, sums @ weights + luck - log, sums - mean, spread))
    return (*map(np.array, zip(*found)), longest)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("discounted", [True, False])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([0, 1e-9, 0.5, 0.95, 1]), st.sampled_from([1, 400]))
def test_the_likelihood_and_its_derivatives_agree_with_enumerated_paths(
    mode, discounted, seed, discount, size
):
    problem, weights = awkward_problem(seed, discount)
    along = discount if discounted else 1
    number, logs, scores, spreads, longest = enumerated(problem, size * weights, along)
    copies, eye = problem.demos.weights, np.eye(3)
    by_trajectory = np.eye(len(copies))[number].T @ scores
    slopes = []
    for goal in problem.copy_goals:
        pairs = open_pairs(problem.mdp, goal)
        for state, action in np.argwhere(pairs):
            rows = every_path(problem, pairs, state, longest, along)
            chosen = rows[rows[:, 0] == action]
            slopes.append(tilt(chosen, size * weights)[1] - tilt(rows, size * weights)[1])
    with pytest.MonkeyPatch.context() as patch:
        for change in MODES[mode]:
            patch.setattr(*change)
        point = cb.likelihoods.TrajectoryMaxEnt(discounted).objective(problem).at(size * weights)
        close(point.value, copies[number] @ logs)
        close(point.by_trajectory, np.bincount(number, logs))
        close(point.gradient, copies[number] @ scores)
        close(point.scores.by_trajectory, by_trajectory)
        for matrix, expected in (
            (point.curvature, np.tensordot(copies[number], spreads, 1)),
            (point.log_odds, np.transpose(slopes) @ slopes / len(slopes)),
            (point.scores.outer_product, scores.T * copies[number] @ scores),
            (point.scores.clustered_outer_product, by_trajectory.T * copies @ by_trajectory),
        ):
            close(matrix @ eye, expected)
            close(matrix.dense, expected)


def first_step_in_logs(mdp, reward, horizon):
    with np.errstate(divide="ignore"):
        chances, later = np.log(dense(mdp)), np.zeros(mdp.n_states)
    for step in reversed(range(horizon)):
        q = mdp.discount**step * reward + np.logaddexp.reduce(chances + later, axis=2)
        later = np.where(mdp.ends, 0, np.logaddexp.reduce(q, axis=1))
    return q, later


@pytest.mark.parametrize(("discount", "terminal"), [(0.5, 0), (0.5, 1), (0.99, 0), (1, 1)])
def test_long_horizons_agree_with_the_plain_recursion_and_finite_differences(discount, terminal):
    rng = np.random.default_rng(1)
    mdp = random_mdp(rng, 5, 3, discount, terminal)
    trajectories = []
    for length in (3, 70, 90, 800):
        state, steps = 4, []
        for _ in range(length):
            outcomes = (dense(mdp)[state] * ~mdp.ends).ravel()
            action, after = divmod(rng.choice(15, p=outcomes / outcomes.sum()), 5)
            steps.append((state, action))
            state = after
        trajectories.append([*steps, (state, None)])
    problem = cb.Problem(mdp, trajectories, rng.standard_normal((5, 3, 2)))
    weights, at = np.array([0.7, -1.2]), objective(problem).at
    point, reward = at(weights), problem.features.reward(weights)
    for steps, found in zip(problem.demos, point.by_trajectory):
        states, actions = steps.T
        q, logs = first_step_in_logs(mdp, reward, len(steps))
        luck = np.log(dense(mdp)[states[:-1], actions[:-1], states[1:]]).sum()
        close(found, discount ** np.arange(len(steps)) @ reward[states, actions] + luck - logs[4])
    for behaviour in (point.behaviour, Trajectories(800).act(mdp, reward)):
        close(behaviour.values, logs)
        close(behaviour.policy[terminal:], softmax(q[terminal:], axis=1))
    for k, step in enumerate(1e-5 * np.eye(2)):
        up, down = at(weights + step), at(weights - step)
        assert point.gradient[k] == pytest.approx((up.value - down.value) / 2e-5, rel=1e-5)
        fall = (down.gradient - up.gradient) / 2e-5
        np.testing.assert_allclose(point.curvature.dense[k], fall, rtol=1e-5)


def test_states_out_of_reach_change_nothing(monkeypatch):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(16), 3, 4, "soft")
    cut = objective(problem).at(np.arange(16.0))
    monkeypatch.setattr(path_moves, "WORTH_CUTTING", 0)
    whole = objective(problem).at(np.arange(16.0))
    assert len(cut.paths.reward) < len(whole.paths.reward) / 2
    close(cut.by_trajectory, whole.by_trajectory)
    close(cut.curvature.dense, whole.curvature.dense)
    close(cut.scores.by_trajectory, whole.scores.by_trajectory)


def test_a_weight_counts_as_copies():
    problem, _ = awkward_problem(3, 0.9)
    trajectories, copies = problem.demos.trajectories, 1 + np.arange(7) % 3
    weighted, repeated = (
        objective(problem.replace(demos=demos, allow_impossible=True)).at(np.ones(3))
        for demos in (
            cb.Demonstrations(trajectories, weights=copies),
            [trajectories[n] for n in np.repeat(np.arange(7), copies)],
        )
    )
    close(weighted.value, repeated.value)
    close(weighted.scores.outer_product.dense, repeated.scores.outer_product.dense)


def test_shifting_a_feature_costs_no_digits_of_the_curvature_where_nothing_ends():
    world = cb.worlds.gridworld(4)
    problem, features = cb.worlds.demonstrate(world, 20, 30, "soft"), np.eye(16)[:, :3]
    plain, dated = (
        objective(problem.replace(features=features + shift)).at(np.ones(3))
        for shift in (0, 20220701)
    )
    close(dated.curvature.dense, plain.curvature.dense, atol=1e-4)


def test_actions_are_merged_only_if_their_features_are_equal():
    rows = sp.csr_array([[1e20, 1], [1e20, 1], [1e20, 2], [0, 0], [0, 0], [0, 0]])
    kept, kind = path_moves.distinct_rows(rows, np.array([0, 0, 0, 0, 1, 1]))
    assert kept.tolist() == [0, 2, 3, 4] and kind.tolist() == [0, 0, 1, 2, 3, 3]


def test_a_point_frees_its_tables_without_the_garbage_collector():
    problem, weights = awkward_problem(0, 0.9)
    point = objective(problem).at(weights)
    for matrix in ("curvature", "log_odds"):
        assert getattr(point, matrix).dense.any()
    assert point.scores.table.any()
    tables = [weakref.ref(point.paths), weakref.ref(point._first_step.rest)]
    gc.disable()
    try:
        del point
        assert [table() for table in tables] == [None, None]
    finally:
        gc.enable()


def test_too_many_goals_are_refused_before_the_model_is_copied(monkeypatch):
    problem = cb.worlds.demonstrate(cb.worlds.road_network(60, 3), 20, 50, "soft")
    monkeypatch.setattr("cvxbirl.agents.trajectories.MAX_CELLS", 100)
    with pytest.raises(cb.InputError, match=r"times 3 goals is past the limit.*causal-maxent"):
        cb.fit(problem, "maxent")
    assert "stacked" not in vars(problem)


def test_a_small_fit_does_not_load_the_compiler():
    script = (
        "import sys, cvxbirl as cb\n"
        "cb.fit(cb.worlds.demonstrate(cb.worlds.gridworld(4), 50, 20, 'soft'), 'maxent')\n"
        "print('numba' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "False\n", done.stderr


def test_undiscounted_maxent_is_not_degenerate_at_discount_0():
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(4), 40, 10, "soft")
    myopic = problem.replace(mdp=problem.mdp.replace(discount=0))
    method = cb.likelihoods.TrajectoryMaxEnt(discounted=False) * cb.priors.Gaussian(1)
    fit = cb.fit(myopic, method)
    assert fit.weights == pytest.approx(cb.fit(problem, method).weights, abs=1e-5)
    assert not fit.degenerate
    constant = myopic.replace(features=np.ones((16, 1)), feature_names=["one"])
    assert cb.fit(constant, "maxent", prior=cb.priors.Box(1, 2)).degenerate
