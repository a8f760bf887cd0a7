"""Horizons, history, pairs and groups."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import DATA, dense, needs_data, random_mdp, random_problem, value_iteration

import cvxbirl as cb
from cvxbirl.model.fingerprint import fingerprint
from cvxbirl.model.rewards import pair_reward

seeds = st.integers(0, 10**6)
quick = settings(max_examples=20, deadline=None, derandomize=True)
BUILDERS = {
    "horizon": lambda problem: problem.with_horizon(12),
    "history": lambda problem: problem.with_history(2),
    "pairs": lambda problem: problem.with_history().replace(features="pairs"),
    "groups": lambda problem: cb.stack({"a": problem, "b": problem.with_horizon(12)}),
}


def backward_induction(models, rewards, discount):
    values = [np.zeros(models[0].n_states)]
    for mdp, reward in zip(models[::-1], rewards[::-1]):
        q = reward[:, None] + discount * dense(mdp) @ (values[0] + reward * mdp.ends)
        values.insert(0, np.where(mdp.ends, 0, np.where(mdp.available, q, -np.inf).max(axis=1)))
    return np.concatenate(values[:-1])


@quick
@given(seeds, st.integers(1, 5), st.sampled_from([0, 0.9, 1]), st.integers(0, 2), st.booleans())
def test_a_horizon_agrees_with_backward_induction(seed, steps, discount, terminal, varying):
    rng = np.random.default_rng(seed)
    models = [random_mdp(rng, terminal=terminal) for _ in range(steps)]
    features, weights = rng.standard_normal((steps, 5, 2)), rng.standard_normal(2)
    problem = cb.Problem(models[0], None, features[0], ["x", "y"], features[0] @ weights)
    if varying:
        built = problem.with_horizon(
            steps, features=lambda step: features[step], transitions=models, discount=discount
        )
    else:
        built = problem.with_horizon(steps, discount=discount)
        models, features = models[:1] * steps, features[[0] * steps]
        assert built.reward == pytest.approx(built.features.unfolded_reward(weights))
    values = cb.plan(built.mdp, built.features.reward(weights)).values
    assert values[:-1] == pytest.approx(backward_induction(models, features @ weights, discount))
    assert built.feature_names == ("x", "y")
    assert built.mdp.initial[:5] == pytest.approx(models[0].start)


def test_frozen_lake_with_its_time_limit_gives_the_success_rate_of_rollouts():
    env = pytest.importorskip("gymnasium").make("FrozenLake-v1")
    mdp, reward = cb.from_gymnasium(env, discount=1)
    built = cb.Problem(mdp, reward=reward).with_horizon(100)
    best, wins, runs = cb.plan(built.mdp, built.reward), 0, 1000
    for seed in range(runs):
        state, step, done = env.reset(seed=seed)[0], 0, False
        while not done:
            state, won, ended, cut, _ = env.step(int(best.policy[step * mdp.n_states + state]))
            step, done, wins = step + 1, ended or cut, wins + won
    rate = built.mdp.start @ best.values
    assert wins / runs == pytest.approx(rate, abs=3 * np.sqrt(rate * (1 - rate) / runs))
    assert cb.plan(mdp, reward).values[0] > rate + 0.05  # the limit matters


def test_time_counts_through_gaps_and_a_longer_trajectory_is_refused():
    problem = cb.Problem(cb.MDP(np.full((2, 1, 2), 0.5), 0.9), [[(0, 0), (1, 0), (0, 0), (1, 0)]])
    problem = problem.replace(demos=problem.demos.where(np.array([0, 1, 0, 1], bool)))
    assert problem.with_horizon(3).demos.state.tolist() == [1, 5]
    assert problem.with_horizon(4, first_step=0).demos.state.tolist() == [3, 7]
    assert problem.with_history().demos.state.tolist() == [1, 1]
    with pytest.raises(cb.InputError, match=r'"0", step 3: .* Use a horizon of 3'):
        problem.with_horizon(2)
    with pytest.raises(cb.InputError, match="has a horizon already"):
        problem.with_horizon(3).with_horizon(3)
    with pytest.raises(cb.InputError, match=r"At step 0, transitions has shape \(1, 1, 1\)"):
        problem.with_horizon(3, transitions=[[[[1]]]] * 3)
    with pytest.raises(cb.InputError, match="before first_step"):
        problem.with_horizon(9, first_step=2)
    with pytest.raises(cb.InputError, match=r"At step 1, transitions: .* sum to 2"):
        problem.with_horizon(3, transitions=lambda step: np.full((2, 1, 2), (1 + step) / 2))


def test_the_horizon_is_open_to_every_goal():
    """From state 0, go to the goal 1, to the other end 2, or wait. Each step costs the weight."""
    moves = np.zeros((3, 3, 3))
    moves[0, [0, 1, 2], [1, 2, 0]] = 1
    trips = [[(0, 0)], [(0, 2), (0, 0)], [(0, 2), (0, 2)], [(0, 0)]]
    features = -np.ones((3, 3, 1))
    demos = cb.Demonstrations(trips, goals=[1] * 4)
    built = cb.Problem(cb.MDP(moves, 1, terminal=[1, 2]), demos, features).with_horizon(2)
    fit = cb.fit(built, cb.likelihoods.CausalMaxEnt() * cb.priors.Flat())
    # One path has one step and two have two. Half of the trips take one step, so 2 exp(-w) = 1.
    assert fit.weights == pytest.approx([np.log(2)], abs=1e-4)
    assert fit.predict(built.mdp, goal=1)[3] == pytest.approx([0.5, 0, 0.5])


@quick
@given(seeds, st.integers(1, 3), st.integers(0, 1))
def test_history_holds_exactly_the_paths_that_can_occur(seed, steps, terminal):
    problem = random_problem(seed, count=5, horizon=6, states=4, terminal=terminal, quarters=True)
    problem = problem.replace(features=None)
    mdp, built = problem.mdp, problem.with_history(steps)
    paths = level = [(state,) for state in range(4)]
    onward = dense(mdp).any(axis=1) & ~mdp.ends
    for _ in range(steps):
        level = [(*path, state) for path in level for state in np.flatnonzero(onward[path[-1]])]
        paths = paths + level
    assert built.mdp.n_states == len(paths)
    expected = [
        tuple(rows[max(0, at - steps) : at + 1, 0])
        for rows in problem.demos
        for at in range(len(rows))
    ]
    assert [paths[state] for state in built.demos.state] == expected
    weights, last = np.arange(4.0), [path[-1] for path in paths]
    q = value_iteration(mdp, pair_reward(mdp, weights), sweeps=30)
    assert value_iteration(built.mdp, built.features.reward(weights), sweeps=30) == pytest.approx(
        q[last]
    )


@needs_data
def test_one_step_of_history_forecasts_the_mice():
    mice = cb.load(DATA / "mouse_labyrinth").with_history().replace(features="pairs")
    held_out = np.array(mice.demos.names, int) % 5 == 0
    posterior = cb.likelihoods.CausalMaxEnt() * cb.priors.Gaussian(1)
    fit = cb.fit(mice.replace(demos=mice.demos.select(~held_out)), posterior)
    assert fit.score(mice.demos.select(held_out)) == pytest.approx(-0.679, abs=1e-3)


def test_groups_share_the_weights_of_the_same_name_and_match_actions_by_label():
    a = random_problem(1, features=2).replace(feature_names=["shared", "a"])
    b = random_problem(2, features=2, states=4, actions=2).replace(feature_names=["b", "shared"])
    b = b.replace(mdp=b.mdp.replace(actions=["2", "new"]))
    both = cb.stack({"city": a, "rural": b})
    assert both.feature_names == ("shared", "a", "b")
    assert both.mdp.actions == ("0", "1", "2", "new") and both.mdp.states[5] == "rural: 0"
    q = value_iteration(both.mdp, both.features.reward(np.array([1.0, 2, 3])))
    assert q[:5, :3] == pytest.approx(value_iteration(a.mdp, a.features.reward(np.array([1.0, 2]))))
    assert q[5:, 2:] == pytest.approx(value_iteration(b.mdp, b.features.reward(np.array([3.0, 1]))))
    assert np.array_equal(both.counts[5:, 2:], b.counts)
    assert np.array_equal(both.reward[5:, 2:], b.reward)
    with pytest.raises(cb.InputError, match=r'"rural" has discount 0\.5'):
        cb.stack({"city": a, "rural": b.replace(mdp=b.mdp.replace(discount=0.5))})
    with pytest.raises(cb.InputError, match='expert of "rural" is a policy'):
        cb.stack({"city": a, "rural": b.replace(demos=None, policy=b.mdp.uniform_policy)})


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_built_problem_keeps_its_parts_and_is_stored_whole(builder, tmp_path):
    problem = random_problem(3, terminal=1, count=6)
    demos = problem.demos.replace(weights=np.arange(1.0, 7), goals=np.array([0, -1] * 3))
    problem = problem.replace(demos=demos, policy=problem.mdp.uniform_policy, notes=["Thin."])
    built = BUILDERS[builder](problem)
    assert built.demos.weights[:6].tolist() == [1, 2, 3, 4, 5, 6]
    assert built.demos.goals[:6].tolist() == [0, -1] * 3 and "Thin." in built.notes[0]
    start = cb.evaluate(problem.mdp, problem.reward, problem.policy)
    if builder != "horizon":
        assert cb.evaluate(built.mdp, built.reward, built.policy)[:5] == pytest.approx(start)
    cb.save(built, tmp_path)
    loaded = cb.load(tmp_path)
    assert fingerprint(loaded) == fingerprint(built) and loaded.mdp.states == built.mdp.states
    assert cb.certify(built.mdp, built.reward, cb.plan(built.mdp, built.reward).policy).verdict in (
        "optimal",
        "near-optimal",
    )


@pytest.mark.parametrize(
    "method",
    ["ng-russell", "max-margin", "mwal", "policy-matching", "maxent", "causal-maxent", "boltzmann"],
)
def test_every_method_learns_from_a_problem_built_in_every_way(method):
    problem = random_problem(5, count=40, horizon=4, expert="optimal", states=4, terminal=1)
    built = cb.stack({"a": problem.with_history().with_horizon(4), "b": problem})
    if method == "mwal":
        method = cb.methods.mwal(signed=True)
    mdp, fit = built.mdp, cb.fit(built, method)
    fitted, chance = (
        built.start @ cb.evaluate(mdp, built.reward, policy)
        for policy in (fit.policy, mdp.uniform_policy)
    )
    assert fitted > chance


def test_a_result_past_the_limit_is_refused_before_it_is_built():
    problem = random_problem(0)
    with pytest.raises(cb.InputError, match="limit is 2 GB"):
        problem.with_horizon(10**9)
    with pytest.raises(cb.InputError, match="limit is 2 GB"):
        problem.with_history(60)


def test_route_choice_with_a_horizon_counts_the_paths_that_run_out_of_time():
    """Wait, or go to the goal, at a cost for each step. Every trip seen arrives in time."""
    moves = np.zeros((2, 2, 2))
    moves[0, [0, 1], [1, 0]] = 1
    demos = cb.Demonstrations([[(0, 0)], [(0, 1), (0, 0)]], goals=[1, 1])
    built = cb.Problem(cb.MDP(moves, 1, terminal=[1]), demos, -np.ones((2, 2, 1))).with_horizon(2)
    fit = cb.fit(built, cb.likelihoods.CausalMaxEnt() * cb.priors.Flat())
    assert fit.weights == pytest.approx([np.log(2)], abs=1e-4)
