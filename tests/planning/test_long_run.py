import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import cvxbirl as cb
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
