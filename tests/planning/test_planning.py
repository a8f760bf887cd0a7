from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import Exact, dense, random_mdp, value_iteration
from scipy.sparse.linalg import spsolve

import cvxbirl as cb
from cvxbirl.planning import small
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.sampling import simulate
from cvxbirl.planning.soft import soft_plan

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 10**6)


@quick
@given(
    seeds,
    st.sampled_from([0, 0.5, 0.95, 0.9999, 0.9999999, 1]),
    st.booleans(),
    st.sampled_from([1e-9, 1, 1e9]),
)
def test_plan_agrees_with_enumeration_within_its_error_bound(seed, discount, ties, scale):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, 4, 3, discount, int(discount == 1 or seed % 2), quarters=ties)
    reward = -scale * (rng.integers(0, 2, mdp.shape) if ties else rng.random(mdp.shape))
    exact, found = Exact.of(mdp, reward), cb.plan(mdp, reward)
    best = exact.best()
    assert max(abs(Fraction(x) - y) for x, y in zip(found.values, best)) <= found.error_bound
    assert found.error_bound <= 1e-6 * max(scale, np.abs(found.values).max())
    assert (best - exact.values(found.policy)).max() <= 1e-9 * max(
        scale, np.abs(found.values).max()
    )
    np.testing.assert_allclose(found.q.max(axis=1), found.values, rtol=1e-12, atol=1e-12 * scale)


@quick
@given(seeds, st.floats(0, 1))
def test_optimal_values_are_convex_in_the_reward_with_the_policys_gradient_as_subgradient(
    seed, share
):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, gaps=False)
    one, other = rng.standard_normal((2, *mdp.shape))
    here, there, between = (
        cb.plan(mdp, r) for r in (one, other, share * one + (1 - share) * other)
    )
    assert (between.values <= share * here.values + (1 - share) * there.values + 1e-10).all()
    assert (between.q <= share * here.q + (1 - share) * there.q + 1e-10).all()
    weights = rng.random(mdp.shape)
    slope = Resolvent(mdp, here.policy).pull_back(weights)
    assert (
        np.vdot(weights, there.q) >= np.vdot(weights, here.q) + np.vdot(slope, other - one) - 1e-9
    )
    slope = cb.occupancy(mdp, here.policy)
    assert there.values.mean() >= here.values.mean() + np.vdot(slope, other - one) - 1e-10


@pytest.mark.parametrize("discount", [0.9, 0.9999])
@pytest.mark.parametrize(
    "world",
    [
        lambda d: cb.worlds.gridworld(45, d),
        lambda d: cb.worlds.gridworld(45, d, 0),
        lambda d: cb.worlds.random_model(1800, discount=d),
        lambda d: cb.worlds.machine_replacement(3000, d),
    ],
)
def test_the_iterative_solvers_agree_with_a_direct_one(world, discount):
    problem = world(discount)
    mdp, reward = (
        problem.mdp,
        np.broadcast_to(problem.reward.reshape(problem.mdp.n_states, -1), problem.mdp.shape),
    )
    found, rough = cb.plan(mdp, reward), cb.plan(mdp, reward, tolerance=1e-4)
    rows = np.arange(mdp.n_states) * mdp.n_actions + found.policy
    system = (sp.eye_array(mdp.n_states) - discount * mdp.transitions[rows]).tocsc()
    values = spsolve(system, reward.ravel()[rows])
    size = np.abs(values).max()
    np.testing.assert_allclose(found.values, values, atol=1e-10 * size)
    assert (found.q.max(axis=1) - found.values).max() < 1e-13 * size
    assert np.abs(rough.values - found.values).max() <= rough.error_bound + found.error_bound
    assert rough.error_bound <= 1e-4
    start = np.eye(1, mdp.n_states)[0]
    visits = cb.occupancy(mdp, found.policy, start).sum(axis=1)
    np.testing.assert_allclose(visits, spsolve(system.T, start), atol=1e-9 / (1 - discount))


def test_a_tolerance_that_cannot_be_met_is_reported():
    world = cb.worlds.gridworld(discount=0.9999)
    with pytest.warns(UserWarning, match="limits the error bound"):
        assert cb.plan(world.mdp, world.reward, 1e-15).error_bound > 1e-15


def corridor():
    """Stay or go, twice, to the exit."""
    moves = np.zeros((3, 2, 3))
    moves[0, 0, 0] = moves[0, 1, 1] = moves[1, 0, 1] = moves[1, 1, 2] = 1
    return cb.MDP(moves, 1, terminal=[2], states=["hall", "door", "out"])


def test_at_discount_1_a_tie_goes_to_the_action_that_ends():
    found = cb.plan(corridor(), [0, 0, 5])
    assert found.policy[:2].tolist() == [1, 1] and found.values.tolist() == [5, 5, 0]
    assert cb.plan(corridor().replace(endless="forbidden"), [0, 0, -5]).values.tolist() == [
        -5,
        -5,
        0,
    ]


def test_at_discount_1_ties_that_can_delay_the_end_for_aeons_cause_no_hang():
    mdp = cb.worlds.gridworld(20).mdp.replace(discount=1, terminal=[399])
    reward = np.eye(400)[399]
    found = cb.plan(mdp, reward)
    np.testing.assert_allclose(found.values[:399], 1, atol=1e-12)
    assert cb.certify(mdp, reward, found.policy).verdict == "optimal"
    with pytest.raises(cb.SolverError, match="too long"):
        cb.evaluate(mdp, reward, np.zeros(400))


def test_at_discount_1_infinite_values_are_reported_by_name():
    with pytest.raises(cb.UnboundedError, match='"door"'):
        cb.plan(corridor(), [-1, 1e-9, 0])
    with pytest.raises(cb.InputError, match=r'"hall".*never ends'):
        cb.evaluate(corridor(), [0, 0, 1], [0, 1, 0])
    with pytest.raises(cb.UnboundedError, match=r'diverge at state "(door|hall)"'):
        soft_plan(corridor(), np.array([[-1.0, 0], [0, 0], [0, 0]]))


@pytest.mark.parametrize("discount", [0.9, 1])
def test_soft_values_agree_with_soft_value_iteration(discount):
    rng = np.random.default_rng(2)
    mdp = random_mdp(rng, discount=discount, terminal=1)
    reward = (-2 - rng.random(mdp.shape)) * mdp.available
    np.testing.assert_allclose(
        soft_plan(mdp, reward).q, value_iteration(mdp, reward, soft=True), atol=1e-9
    )


def test_samples_follow_the_policy_and_the_model():
    rng = np.random.default_rng(0)
    mdp = random_mdp(rng, terminal=1)
    policy = mdp.uniform_policy
    demos = cb.sample(mdp, policy, 20_000, 60, rng=1)
    visits = demos.counts(mdp, mdp.discount**demos.step) / len(demos)
    np.testing.assert_allclose(visits, cb.occupancy(mdp, policy), atol=0.02)
    np.testing.assert_allclose(
        dense(cb.estimate(demos, 0.9, [0], unseen="closed").mdp), dense(mdp), atol=0.03
    )
    assert len({len(steps) for steps in demos}) > 5
    np.testing.assert_array_equal(demos.state, cb.sample(mdp, policy, 20_000, 60, rng=1).state)


def test_a_simulation_starts_where_it_is_told_to():
    go = np.array([[0.0, 1], [0, 1], [0, 0]])
    trips = simulate(corridor(), go, np.array([1, 0, 1]), 5, np.random.default_rng(0))
    assert trips.state.tolist() == [1, 0, 1, 1] and trips.next_state.tolist() == [2, 1, 2, 2]


@pytest.mark.parametrize("shuffled", [False, True])
def test_banded_factors_solve_as_a_dense_matrix_does(shuffled):
    rng, size = np.random.default_rng(0), 200
    label = rng.permutation(size) if shuffled else np.arange(size)
    level, order, demand = (each.ravel() for each in np.indices((size, 20, 3)))
    to = np.clip(level + order - 7 * demand, 0, size - 1)
    moves = sp.csr_array((rng.random(len(to)), (20 * label[level] + order, label[to])))
    mdp = cb.MDP(moves, 0.99, counts=True)
    policy, right = rng.dirichlet(np.ones(20), size), rng.normal(size=(size, 3))
    chain = np.einsum("sa,sat->st", policy, mdp.transitions.toarray().reshape(size, 20, size))
    matrix = np.eye(size) - 0.99 * chain
    assert small._ordered_pattern(mdp).band
    solve = small.systems(mdp).factor(policy)
    assert solve(right) == pytest.approx(np.linalg.solve(matrix, right))
    assert solve(right[:, 0], True) == pytest.approx(np.linalg.solve(matrix.T, right[:, 0]))
