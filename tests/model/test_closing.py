import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import dense, random_mdp

import cvxbirl as cb


def by_the_rules(mdp, closed, pair):
    """The dense transitions after closing, by applying each rule until nothing changes."""
    moves, closed = dense(mdp), closed.copy()
    moves[pair] = 0
    for _ in range(mdp.n_states + 1):
        moves[closed] = 0
        moves[moves @ ~closed == 0] = 0
        closed |= ~moves.any(axis=(1, 2)) & ~mdp.ends
        if mdp.discount == 1:
            paths = np.linalg.matrix_power(moves.sum(axis=1) + np.eye(mdp.n_states), mdp.n_states)
            closed |= paths @ (mdp.ends & ~closed) == 0
    for state in range(mdp.n_states):
        moves[state, :, state] += moves[state] @ closed
    return moves * ~closed, closed


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([0.9, 1]))
def test_closing_follows_the_rules(seed, discount):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, 8, 2, discount, terminal=2 * (discount == 1 or seed % 2), quarters=True)
    states, pair = rng.random(8) < 0.25, (rng.integers(8), rng.integers(2))
    expected, closed = by_the_rules(mdp, states, pair)
    if not expected.any():
        with pytest.raises(cb.InputError, match="no decision is left"):
            mdp.without(states, [pair])
        return
    changed = mdp.without(np.flatnonzero(states), [pair])
    assert dense(changed) == pytest.approx(expected)
    assert changed.closed[closed].all() and not changed.start[closed].any()


def test_initial_is_shared_among_the_open_states():
    mdp = cb.MDP(np.full((3, 1, 3), 1 / 3), 0.9, initial=[0.5, 0.125, 0.375])
    assert mdp.without(0).initial.tolist() == [0, 0.25, 0.75]
    with pytest.raises(cb.InputError, match="every state of `initial`"):
        mdp.replace(initial=[1, 0, 0]).without({0})


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"states": ["1"]}, r"mdp.states.index"),
        ({"states": [3]}, "3 is not an index"),
        ({"states": [True]}, "mask of shape"),
        ({"pairs": [0, 0, 0]}, r"\(state, action\)"),
        ({"pairs": [(0, 1)]}, "1 is not an index"),
    ],
)
def test_what_to_close_is_checked(arguments, message):
    with pytest.raises(cb.InputError, match=message):
        cb.MDP(np.full((3, 1, 3), 1 / 3), 0.9).without(**arguments)
