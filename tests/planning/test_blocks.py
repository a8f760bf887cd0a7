"""Planning block by block gives the answers, and the refusals, of planning on the whole model."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse import csgraph
from totals import looping_case

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.model import graph
from cvxbirl.planning.blocks import blocks_of, solve_by_blocks

MARGIN = (1e-14, 0.0)


def nested_loops(seed, size=60):
    """Two actions that mostly go forward, with self-loops and steps back."""
    rng = np.random.default_rng(seed)
    pairs = np.repeat(np.arange(2 * size), 2)
    jumps = rng.choice([-7, -2, 0, 1, 2, 5], len(pairs), p=[0.03, 0.07, 0.1, 0.3, 0.3, 0.2])
    jumps[::4] = 1
    successors = (pairs // 2 + jumps).clip(0, size - 1)
    moves = sp.csr_array((rng.uniform(0.2, 1, len(pairs)), (pairs, successors)))
    return cb.MDP(moves, 1, terminal=[size - 1], counts=True), -rng.uniform(0.1, 1, (size, 2))


def outcome(mdp, reward):
    try:
        return cb.plan(mdp, reward)
    except cb.CvxbirlError as error:
        return type(error)


@pytest.mark.parametrize("seed", range(10))
def test_blocks_are_the_strong_components_from_last_to_first(seed):
    mdp, _ = nested_loops(seed)
    links = graph.moves(mdp.transitions, mdp.available)
    blocks = blocks_of(mdp)
    number = np.repeat(np.arange(len(blocks.cuts) - 1), np.diff(blocks.cuts))
    number = number[np.argsort(blocks.order)]
    component = csgraph.connected_components(links, connection="strong")[1]
    assert np.array_equal(number[:, None] == number, component[:, None] == component)
    sources, targets = links.nonzero()
    assert (number[sources] >= number[targets]).all()


@pytest.mark.parametrize("seed", range(10))
def test_values_are_those_of_value_iteration_from_a_cold_or_a_warm_start(seed):
    mdp, reward = nested_loops(seed)
    expected = np.zeros(mdp.n_states)
    for _ in range(1500):
        expected = (reward + mdp.expected(expected)).max(axis=1) * ~mdp.ends
    for start in (None, np.zeros(mdp.n_states, int)):
        values, policy = solve_by_blocks(mdp, reward, start, MARGIN)
        assert values == pytest.approx(expected, rel=1e-12)
        assert cb.evaluate(mdp, reward, policy) == pytest.approx(expected, rel=1e-12)


def test_free_gaining_and_cancelling_loops_come_out_as_on_the_whole_model(monkeypatch):
    for seed in range(200):
        mdp, reward, _ = looping_case(seed)
        expected = outcome(mdp, reward)
        with monkeypatch.context() as patch:
            patch.setattr(switches, "SMALL_MODEL", 0)
            patch.setattr(switches, "COMPILED_SEARCH", 0)
            found = outcome(mdp.replace(), reward)
        if isinstance(expected, type):
            assert found is expected
            continue
        error = found.error_bound + expected.error_bound
        assert error <= 1e-9 * max(1, np.abs(reward).max())
        assert np.abs(found.values - expected.values).max() <= error
        assert cb.evaluate(mdp, reward, found.policy) == pytest.approx(
            found.values, abs=1e3 * error
        )


def test_a_tiny_chance_keeps_its_digits():
    """Gambler's ruin, with odds of 1 to 3: the chance of winning from i is (3^i - 1)/(3^n - 1)."""
    size = 300
    moves = sp.diags_array([3.0, 1.0], offsets=[-1, 1], shape=(size + 1, size + 1))
    mdp = cb.MDP(moves, 1, terminal=[0, size], counts=True)
    reward = np.zeros(mdp.shape)
    reward[size - 1] = 1 / 4
    expected = [(3**state - 1) / (3**size - 1) for state in range(size)]
    values, _ = solve_by_blocks(mdp, reward, None, MARGIN)
    assert values[:size] == pytest.approx(expected, rel=1e-12, abs=0)


def test_a_model_that_fills_in_is_tried_once_and_then_solved_whole():
    mdp = cb.worlds.random_model(1600).mdp.replace(discount=1, terminal=range(100), initial=None)
    found = cb.plan(mdp, -np.ones(mdp.shape))
    assert not blocks_of(mdp).suit
    assert found.q.max(axis=1) == pytest.approx(found.values)
