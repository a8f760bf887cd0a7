import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import cvxbirl as cb
from cvxbirl.planning.elimination import log_visits
from cvxbirl.planning.long_run import long_run


def shares_of(chain, start, terminal=()):
    mdp = cb.MDP(sp.csr_array(chain), 0.9, terminal=terminal)
    return long_run(mdp, 1.0 * mdp.available, np.asarray(start, float))[:, 0]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 2), st.integers(0, 1))
def test_periodic_and_reducible_chains_agree_with_powers_of_the_lazy_chain(seed, links, ends):
    rng, size = np.random.default_rng(seed), 9
    chain = np.zeros((size, size))
    for state in range(size):
        np.add.at(chain[state], rng.integers(size, size=links), rng.dirichlet(np.ones(links) * 5))
    chain[:ends] = np.eye(size)[:ends]
    start = rng.dirichlet(np.ones(size)) * (rng.random(size) < 0.6) + 0.1 * np.eye(size)[-1]
    limit = start @ np.linalg.matrix_power((chain + np.eye(size)) / 2, 2**20)
    limit[:ends] = 0
    assert shares_of(chain, start, range(ends)) == pytest.approx(limit, abs=1e-8)


@pytest.mark.parametrize("size", [6, 1600])
def test_wells_that_are_all_but_cut_off_obey_detailed_balance(size):
    up, down = np.random.default_rng(0).uniform(0.3, 0.4, (2, size - 1))
    up[size // 2 - 1], down[size // 2] = 1e-30, 3e-30
    chain = np.diag(up, 1) + np.diag(down, -1)
    chain += np.diag(1 - chain.sum(axis=1))
    balance = np.cumprod([1, *(up / down)])
    found = shares_of(chain, np.arange(size) == 0)
    assert found == pytest.approx(balance / balance.sum(), rel=1e-9, abs=0)


def test_a_long_periodic_ring_is_uniform():
    size = 50_000
    ring = sp.csr_array((np.ones(size), (np.arange(size), np.roll(np.arange(size), -1))))
    assert shares_of(ring, np.arange(size) == 7) == pytest.approx(np.full(size, 1 / size))


def birth_and_death(up):
    """A queue that grows with these chances and otherwise shrinks, and its shares by balance."""
    down = 1 - up
    stays = np.zeros(len(up))
    stays[[0, -1]] = down[0], up[-1]
    heights = np.append(0, np.cumsum(np.log(up[:-1] / down[1:]), dtype=np.longdouble))
    chain = sp.diags_array([down[1:], stays, up[:-1]], offsets=[-1, 0, 1])
    return chain, softmax(heights.astype(float))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize(
    "stretches",
    [
        [(0.2, 3), (0.55, 10_000)],  # a shallow well, and a long drift away from it
        [(0.3, 5000), (0.7, 5001)],  # two wells of like depth, with odds of 1e-1840 between them
        [(0.45, 9000), (0.9, 1000), (0.1, 500), (0.6, 2710)],  # the widest well is not the deepest
        [(0.7, 1500), (0.3, 1500)] * 4,
    ],
)
def test_a_long_queue_obeys_detailed_balance_whatever_its_wells(stretches, mirrored):
    up = np.repeat(*zip(*stretches))
    chain, balance = birth_and_death(1 - up[::-1] if mirrored else up)
    found = shares_of(chain, np.arange(len(up)) == 0)
    assert found == pytest.approx(balance, rel=1e-7, abs=1e-13)


def test_two_queues_with_deep_wells_are_independent_in_the_long_run():
    first, first_shares = birth_and_death(np.repeat([1e-30, 1 - 1e-15], [12, 25]))
    second, second_shares = birth_and_death(np.repeat([0.01, 0.99], [15, 15]))
    found = shares_of(sp.kronsum(first, second) / 2, np.arange(37 * 30) == 0)
    assert found == pytest.approx(np.kron(second_shares, first_shares), rel=1e-9, abs=1e-200)


def test_a_deep_well_is_left_for_each_side_by_the_odds_of_the_gamblers_ruin():
    # The left wall is one step lower than the right, so it is climbed 7/3 times as often.
    chain, _ = birth_and_death(np.repeat([0.7, 0.5, 0.3], [3000, 1, 3001]))
    chain = chain.tolil()
    chain[0, :2], chain[-1, -2:] = [1, 0], [0, 1]
    found = shares_of(chain, np.arange(6002) == 3000)
    assert found[[0, -1]] == pytest.approx([0.7, 0.3], rel=1e-9)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 60))
def test_elimination_agrees_with_a_dense_solve(seed, size):
    rng = np.random.default_rng(seed)
    moves = rng.random((size, size)) * (rng.random((size, size)) < 2 / size) * (1 - np.eye(size))
    stopping = rng.random(size) * (rng.random(size) < 0.3)
    stopping[0] += 0.1
    moves += np.eye(size, k=-1)
    totals = moves.sum(axis=1) + stopping
    moves, start = moves / totals[:, None], rng.random(size) * (rng.random(size) < 0.5)
    found = np.exp(log_visits(sp.csr_array(moves), stopping / totals, start))
    assert found == pytest.approx(np.linalg.solve(np.eye(size) - moves.T, start), abs=1e-9)


def test_a_few_deep_wells_on_a_3d_grid_need_no_elimination_of_every_state(monkeypatch):
    monkeypatch.delattr("cvxbirl.planning.long_run._visits_by_elimination")
    first, first_shares = birth_and_death(np.repeat([0.001, 0.99], [6, 9]))
    second, second_shares = birth_and_death(np.repeat([0.01, 0.999], [8, 6]))
    third, third_shares = birth_and_death(np.full(13, 0.4))
    chain = sp.kronsum(sp.kronsum(first, second), third) / 3
    found = shares_of(chain, np.arange(chain.shape[0]) == 0)
    independent = np.kron(third_shares, np.kron(second_shares, first_shares))
    assert found == pytest.approx(independent, rel=1e-9, abs=0)
