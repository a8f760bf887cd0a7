import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import DATA, dense, needs_data, random_mdp

import cvxbirl as cb
from cvxbirl.model.avoidance import LEAN
from cvxbirl.model.estimate import estimate_problem


def machines(size=30, discount=0.95):
    """Keeping adds 0, 1 or 2 to the wear; replacing starts again. The true weights are (5, 2)."""
    moves, wear = np.zeros((size, 2, size)), np.arange(size)
    for increment, chance in enumerate([0.35, 0.55, 0.1]):
        moves[wear, 0, np.minimum(wear + increment, size - 1)] += chance
        moves[:, 1, increment] = chance
    features = np.zeros((size, 2, 2))
    features[:, 1, 0], features[:, 0, 1] = -1, -0.02 * wear
    mdp = cb.MDP(moves, discount, initial=np.eye(size)[0])
    return cb.Problem(mdp, None, features, reward=features @ [5, 2])


@needs_data
def test_the_bus_log_alone_gives_nearly_the_published_weights():
    problem = cb.load(DATA / "bus_engines" / "group_4", transitions=None, estimate=True)
    assert problem.mdp.available.shape == (90, 2) and problem.mdp.available.all()
    assert '"keep": the action\'s increments' in problem.notes[1]
    assert '"replace": the action\'s next states' in problem.notes[1]
    np.testing.assert_allclose(cb.fit(problem, "causal-maxent").weights, [10.075, 2.293], rtol=0.03)


def test_intervals_from_estimated_models_cover_the_truth():
    world, covered = machines(), []
    for seed in range(20):
        demos = cb.worlds.demonstrate(world, 40, 80, "soft", rng=seed).demos
        problem = cb.estimate(demos, 0.95, states=range(30), unseen="open")
        fit = cb.fit(problem.replace(features=world.features), "causal-maxent")
        covered.append(np.abs(fit.weights - [5, 2]) < 1.96 * fit.standard_errors)
    assert np.mean(covered) >= 0.9


def test_a_log_that_leaves_availability_in_doubt_is_refused():
    log = cb.Demonstrations([[(0, 0), (0, 1), (1, 1), (2, None)], [(0, 1), (1, 1)]])
    with pytest.raises(cb.InputError, match=r'"0" is never chosen in state "1".*"open".*"closed"'):
        cb.estimate(log, 0.9, [2])
    with pytest.raises(cb.InputError, match=r'stop in state "2".*terminal'):
        cb.estimate(log, 0.9, unseen="closed")
    with pytest.raises(cb.InputError, match='Did you mean "open"'):
        cb.estimate(log, 0.9, [2], unseen="opened")
    for unseen, second_state in (("open", [True, True]), ("closed", [False, True])):
        problem = cb.estimate(log, 0.9, [2], unseen=unseen)
        assert problem.mdp.available[1].tolist() == second_state
        assert problem.counts.sum() == 5
    assert "cut short" in cb.estimate(log, 0.9, unseen="open").notes[2]


def test_outcomes_that_never_vary_are_not_shrunk():
    rng = np.random.default_rng(0)
    mdp = cb.MDP(np.eye(6)[np.c_[np.roll(np.arange(6), 1), rng.integers(6, size=6)]], 0.9)
    demos = cb.sample(mdp, mdp.uniform_policy, 20, 20, rng)
    np.testing.assert_array_equal(dense(cb.estimate(demos, 0.9).mdp), dense(mdp))


def test_unseen_pairs_follow_the_pattern_even_if_the_seen_ones_need_no_pool():
    lives = [[*((age, 0) for age in range(end)), (end, 1), (0, None)] for end in (3, 4, 5)]
    demos = cb.Demonstrations(lives, weights=[10, 10, 10])
    moves = dense(cb.estimate(demos, 0.9, states=range(8), unseen="open").mdp)
    np.testing.assert_array_equal(moves[:, 0], np.eye(8)[[1, 2, 3, 4, 5, 6, 7, 7]])
    np.testing.assert_array_equal(moves[:, 1], np.eye(8)[[0] * 8])


def of_steps(counts, size):
    """The estimate of one action, from how often each (state, next state) was seen."""
    steps = [[(state, 0), (to, None)] for state, to in counts]
    demos = cb.Demonstrations(steps, weights=list(counts.values()))
    return estimate_problem(demos, 0.9, list("abcdefgh"[:size]), ["go"], unseen="open")


def test_a_pair_that_was_seen_once_is_not_certain_if_others_vary():
    """The pairs that were seen often need no pool, so leaving out steps gives the strength 0."""
    problem = of_steps({(0, 0): 30, (0, 1): 30, (1, 0): 30, (1, 2): 30, (2, 3): 1, (3, 3): 60}, 4)
    moves = dense(problem.mdp)[:, 0]
    np.testing.assert_array_equal(moves[[0, 1, 3]] * 2, [[1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 2]])
    strength = 3 / (29 / 59 + 29 / 59 + 1) - 1
    often, once = 1 / (60 + strength), 1 / (1 + strength)
    pool = np.array([60 * often, 30 * often, 30 * often, 60 * often + once])
    expected = (np.eye(4)[3] + strength * pool / pool.sum()) / (1 + strength)
    np.testing.assert_allclose(moves[2], expected)
    assert "(strength 0), but strength 0.51 where it was seen under 5 times" in problem.notes[1]
    spread = np.linalg.norm(problem.mdp.variation.expectations(np.eye(4)[3]), axis=1)
    assert spread[2] > 0.1


def test_the_pairs_that_an_expert_likes_do_not_outvote_the_rest_in_a_pool():
    moves = dense(of_steps({(0, 0): 1000, (1, 1): 10, (2, 1): 10, (3, 1): 10}, 5).mdp)
    np.testing.assert_allclose(moves[4, 0], [1 / 4, 3 / 4, 0, 0, 0])


def test_a_count_moves_an_unseen_pair_as_much_as_estimating_again_does():
    counts = {(0, 0): 5000, (0, 1): 5000, (1, 1): 50, (1, 2): 50, (2, 2): 100}
    problem = of_steps(counts, 4)
    (noise,) = problem.estimation.noises.values()
    of_units = noise.push_forward(np.eye(noise.size))[noise.pair == 3, -len(counts) - 1 : -1]
    for change, (step, count) in zip(of_units.T, counts.items()):
        moved = of_steps(counts | {step: count + np.sqrt(count) / 1000}, 4)
        expected = 1000 * (dense(moved.mdp) - dense(problem.mdp))[3, 0, :3]
        np.testing.assert_allclose(np.abs(change), np.abs(expected), rtol=0.02, atol=3e-4)


def test_unseen_pairs_may_all_lead_further_from_where_the_expert_goes():
    """Their pool is 1/4 on a state that is often reached, and 3/4 on one that seldom is."""
    problem = of_steps({(0, 0): 1000, (1, 1): 10, (2, 1): 10, (3, 1): 10}, 8)
    (noise,) = problem.estimation.noises.values()
    change = noise.push_forward(np.eye(noise.size)[:, :1])[:, 0]
    assert not change[noise.pair < 4].any()
    deviation = np.sqrt(1 / 4 * 3 / 4)
    assert change[noise.pair >= 4] == pytest.approx(LEAN * deviation * np.tile([1, -1], 4))


def test_increments_are_taken_in_each_coordinate_and_stop_at_the_edge():
    cells = np.argwhere(np.ones((4, 3)))
    diagonal = [(0, 0), (4, 0), (8, 0), (11, 0), (11, None)]
    problem = estimate_problem(
        cb.Demonstrations([diagonal, [(3, 0), (7, 0), (11, None)]]),
        0.9,
        [f"{row}, {column}" for row, column in cells],
        ["go"],
        unseen="open",
        coordinates=cells,
    )
    expected = np.minimum(cells + 1, [3, 2]) @ [3, 1]
    np.testing.assert_allclose(dense(problem.mdp)[:, 0], np.eye(12)[expected], atol=1e-3)


def test_pools_stay_sparse_when_an_action_leads_anywhere():
    size = 20_000
    steps = np.random.default_rng(0).integers(size, size=30_000)
    demos = cb.Demonstrations([np.c_[steps, np.zeros_like(steps)]])
    mdp = cb.estimate(demos, 0.9, states=range(size), unseen="open").mdp
    assert mdp.available.all() and mdp.transitions.nnz < 20 * size


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 9999), st.sampled_from(["open", "closed"]))
def test_a_weight_of_n_gives_the_model_of_n_copies(seed, unseen):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, states=7, terminal=1)
    paths = [list(path) for path in cb.sample(mdp, mdp.uniform_policy, 8, 6, rng)]
    weights = rng.integers(1, 4, size=8)
    copies = [path for path, weight in zip(paths, weights) for _ in range(weight)]
    weighted, copied = (
        cb.estimate(demos, 0.9, [0], mdp.states, mdp.actions, unseen)
        for demos in (cb.Demonstrations(paths, weights=weights), cb.Demonstrations(copies))
    )
    np.testing.assert_allclose(dense(weighted.mdp), dense(copied.mdp))
    np.testing.assert_array_equal(weighted.counts, copied.counts)
    np.testing.assert_allclose(weighted.start, copied.start)
    assert weighted.notes == copied.notes
