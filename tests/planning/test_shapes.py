"""Each shape of model has its own way to be solved, and all give a dense solver's answer."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
from oracles import dense, random_mdp
from scipy.sparse.linalg import bicgstab, spsolve
from scipy.special import logsumexp

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.numerics import factor
from cvxbirl.planning import linear
from cvxbirl.planning.bellman import Bellman, CompiledBellman
from cvxbirl.planning.hard import optimise
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.soft import soft_plan

SMALL_SHAPES = {
    "tiny": lambda: random_mdp(np.random.default_rng(0), 30, terminal=2),
    "grid": lambda: cb.worlds.gridworld(14).mdp,
    "hub": lambda: cb.worlds.machine_replacement(400).mdp,
    "full factors": lambda: cb.worlds.random_model(200).mdp,
    "wide": lambda: cb.worlds.random_model(800).mdp,
    "wide, deterministic": lambda: cb.worlds.random_model(800, successors=1).mdp,
    "roads": lambda: cb.worlds.road_network(200, 1).mdp,
}


def system(mdp, policy):
    chain = sum(
        sp.diags_array(policy[:, a]) @ mdp.transitions[a :: mdp.n_actions]
        for a in range(mdp.n_actions)
    )
    return (sp.eye_array(mdp.n_states) - mdp.discount * chain).tocsc()


def assert_solves_agree(mdp, actions):
    right = np.random.default_rng(0).standard_normal((mdp.n_states, 5))
    for policy in (actions, mdp.uniform_policy):
        matrix = system(mdp, policy if policy.ndim == 2 else np.eye(mdp.n_actions)[policy])
        for transpose in (False, True):
            expected = spsolve(matrix.T if transpose else matrix, right)
            for columns in (0, slice(2), slice(5)):
                found = Resolvent(mdp, policy).solve(right[:, columns], transpose)
                np.testing.assert_allclose(found, expected[:, columns], 1e-9, 1e-9)


@pytest.mark.parametrize("shape", SMALL_SHAPES)
def test_small_models_agree_with_a_direct_solver_from_cold_and_warm_starts(shape):
    mdp, rng = SMALL_SHAPES[shape](), np.random.default_rng(1)
    values = policy = None
    for tolerance in (None, 1e-6, None):
        reward = -rng.random(mdp.shape) * mdp.available
        values, policy, error = optimise(mdp, reward, tolerance, policy, values)
        taken = np.eye(mdp.n_actions)[policy]
        exact = spsolve(system(mdp, taken), (taken * reward).sum(axis=1))
        gains = (reward + mdp.expected(exact) - exact[:, None])[mdp.available]
        assert gains.max() <= (tolerance or 1e-12)
        assert np.abs(values - exact).max() <= min(error + 1e-13, tolerance or 1e-11)
    assert_solves_agree(mdp, policy)


def unrolled(base, steps, discount, shuffle):
    """State t*S + s, and one terminal state after the last step; then renumbered, if asked."""
    size = steps * base.n_states + 1
    moves = sp.kron(sp.eye_array(steps, steps + 1, k=1), base.transitions, format="coo")
    number = np.random.default_rng(0).permutation(size) if shuffle else np.arange(size)
    state, action = np.divmod(moves.row, base.n_actions)
    where = number[state] * base.n_actions + action, number[np.minimum(moves.col, size - 1)]
    transitions = sp.csr_array((moves.data, where), (size * base.n_actions, size))
    return cb.MDP(transitions, discount, terminal=[number[-1]]), number[:-1]


@pytest.mark.parametrize(("discount", "shuffle"), [(1, False), (0.99, False), (1, True)])
def test_a_finite_horizon_is_backward_induction_and_factors_nothing(discount, shuffle, monkeypatch):
    rng, steps = np.random.default_rng(0), 100
    base = random_mdp(rng, 20, gaps=False)
    mdp, number = unrolled(base, steps, discount, shuffle)
    paid, reward = rng.standard_normal((steps, *base.shape)), np.zeros(mdp.shape)
    reward[number] = paid.reshape(-1, base.n_actions)
    monkeypatch.setattr(factor, "splu", None)
    for solve, best in ((cb.plan, np.max), (soft_plan, logsumexp)):
        values = np.zeros((steps + 1, base.n_states))
        for t in reversed(range(steps)):
            values[t] = best(paid[t] + discount * dense(base) @ values[t + 1], axis=1)
        np.testing.assert_allclose(solve(mdp, reward).values[number], values[:-1].ravel(), 0, 1e-11)
    found = cb.plan(mdp, reward)
    assert 0 < found.error_bound < 1e-9
    assert_solves_agree(mdp, found.policy)


@pytest.mark.parametrize("discount", [0.99, 1])
def test_an_acyclic_model_may_stay_put(discount):
    size = 2000  # wait, or try to move on with chance 1/2, at a cost of 2 either way
    state = np.arange(size - 1)
    where = np.r_[2 * state, 2 * state + 1, 2 * state + 1], np.r_[state, state, state + 1]
    moves = sp.csr_array((np.repeat([1, 0.5, 0.5], size - 1), where), (2 * size, size))
    mdp = cb.MDP(moves, discount, terminal=[size - 1])
    reward, expected = -2.0 * mdp.available, np.zeros(size)
    for s in state[::-1]:
        expected[s] = (-2 + discount / 2 * expected[s + 1]) / (1 - discount / 2)
    np.testing.assert_allclose(cb.plan(mdp, reward).values, expected, rtol=1e-11)
    soft = soft_plan(mdp, reward).values
    backed_up = logsumexp(reward + mdp.expected(soft), axis=1)
    np.testing.assert_allclose(soft[:-1], backed_up[:-1], rtol=1e-11)


def test_skipping_actions_that_are_far_behind_changes_no_bound():
    world, rng = cb.worlds.random_model(2000), np.random.default_rng(0)
    mdp, best = world.mdp, cb.plan(world.mdp, world.reward)
    quick, plain = CompiledBellman(mdp, world.reward), Bellman(mdp, world.reward)
    policy, values = best.policy.copy(), best.values
    for _ in range(20):
        values = values + 0.02 * rng.standard_normal(mdp.n_states)
        greedy = policy.copy()
        expected = plain.bounds(values, greedy)
        found = quick.bounds(values, policy, Resolvent(mdp, policy.copy()))
        np.testing.assert_allclose(found.residual, expected.residual, atol=1e-13)
        np.testing.assert_array_equal(policy, greedy)
    assert (policy != best.policy).any()


@pytest.mark.parametrize("size", [12, 42])
def test_a_soft_plan_leaves_the_nearby_resolvent_as_it_was(size):
    world = cb.worlds.gridworld(size)
    mdp, reward = world.mdp, np.outer(world.reward, np.ones(4))
    start = soft_plan(mdp, reward)
    near, twin = Resolvent(mdp, start.policy.copy()), Resolvent(mdp, start.policy)
    warm = soft_plan(mdp, 1.001 * reward, start.values, near)
    np.testing.assert_allclose(warm.values, soft_plan(mdp, 1.001 * reward).values, atol=1e-9)
    assert near.mixes == twin.mixes
    np.testing.assert_array_equal(near.values(reward), twin.values(reward))


def test_what_is_remembered_of_a_model_does_not_keep_it_alive():
    mdp = cb.worlds.gridworld(14).mdp
    Resolvent(mdp, cb.plan(mdp, np.arange(196)).policy).pull_back(np.ones(mdp.shape))
    alive = weakref.ref(mdp)
    del mdp
    gc.collect()
    assert alive() is None


def test_a_small_model_does_not_load_numba():
    script = """
import sys
import cvxbirl as cb
for world in cb.worlds.gridworld(38), cb.worlds.random_model(800), cb.worlds.road_network(100, 1):
    cb.certify(world.mdp, world.reward, cb.plan(world.mdp, world.reward).policy, budget=0)
    cb.occupancy(world.mdp, world.mdp.uniform_policy)
for method in "causal-maxent", "boltzmann":
    cb.fit(cb.worlds.demonstrate(cb.worlds.gridworld(), expert="soft"), method)
assert "numba" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("stalls", [False, True])
def test_columns_iterated_in_threads_agree_with_a_direct_solver(stalls, monkeypatch):
    mdp = cb.worlds.gridworld(40, 0.9).mdp
    monkeypatch.setattr(switches, "THREADED_STATES", 0)
    monkeypatch.setattr(linear, "PRODUCTS_PER_WIDTH", np.inf)
    if stalls:
        monkeypatch.setattr(linear, "MAX_ATTEMPTS", 1)
    else:
        monkeypatch.setattr(factor, "splu", None)
    assert_solves_agree(mdp, np.arange(mdp.n_states) % 4)


def test_soft_values_settle_on_a_slowly_mixing_model_at_a_discount_near_1():
    rng, size = np.random.default_rng(1), 1600
    pairs = np.repeat(np.arange(2 * size), 2)
    successors = (pairs // 2 + rng.integers(-6, 7, len(pairs))).clip(0, size - 1)
    counts = sp.csr_array((np.ones(len(pairs)), (pairs, successors)), (2 * size, size))
    mdp, reward = cb.MDP(counts, 1 - 1e-7, counts=True), -1.0 * rng.integers(0, 2, (size, 2))
    values = soft_plan(mdp, reward).values
    backed_up = logsumexp(reward + mdp.expected(values), axis=1)
    np.testing.assert_allclose(values, backed_up, rtol=0, atol=1e-6)


def test_a_long_queue_at_a_high_discount_is_factored_once_iterating_stalls(monkeypatch):
    states = np.arange(10_000)
    moves = [sp.eye_array(len(states), format="csr")[states.clip(1, 9998) + k] for k in (-1, 0, 1)]
    by_rate = [rate * moves[0] + (0.65 - rate) * moves[1] + 0.35 * moves[2] for rate in (0.2, 0.6)]
    mdp = cb.MDP(sp.vstack(by_rate).tocsr()[np.c_[states, states + len(states)].ravel()], 0.9999)
    reward = np.outer(np.sin(states / 700) + states % 7 / 7, np.ones(2))
    statuses = []

    def recorded(*arguments, **options):
        solution, status = bicgstab(*arguments, **options)
        statuses.append(status)
        return solution, status

    monkeypatch.setattr(linear, "bicgstab", recorded)
    best = cb.plan(mdp, reward)
    assert 1 <= np.count_nonzero(statuses) <= 3  # runs that used up their steps
    values = spsolve(system(mdp, np.eye(2)[best.policy]), reward[:, 0])
    np.testing.assert_allclose(best.values, values, atol=1e-6)
    q = reward + 0.9999 * (mdp.transitions @ values).reshape(-1, 2)
    assert (q.max(axis=1) - values).max() < 1e-8
