import numpy as np
import pytest
import scipy.sparse as sp
from oracles import dense

import cvxbirl as cb

LABELS = {"states": ["dock", "sea", "port"], "actions": ["wait", "sail"]}


def moves(**changes):
    table = np.zeros((3, 2, 3))
    table[0, 0, 0] = table[0, 1, 1] = table[1, 1, 2] = table[2, 0, 2] = 1
    for place, value in changes.items():
        table[tuple(map(int, place[1:]))] = value
    return table


def harbour(**options):
    return cb.MDP(moves(), 0.9, terminal=[2], **LABELS | options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cb.MDP(moves().transpose(1, 0, 2), 0.9), r"\(A, S, S\)"),
        (lambda: cb.MDP(moves().transpose(0, 2, 1), 0.9), r"\(S, S, A\)"),
        (lambda: cb.MDP(sp.csr_array((7, 3)), 0.9), "shape"),
        (lambda: cb.MDP([[1, 2], [3]], 0.9), "rectangular"),
        (lambda: cb.MDP(moves(_001=np.nan), 0.9, **LABELS), '"dock", action "wait".*nan'),
        (lambda: cb.MDP(moves(_000=1.5, _001=-0.5), 0.9, **LABELS), '"dock".*negative'),
        (lambda: cb.MDP(moves(_112=0.99), 0.9, **LABELS), '"sea", action "sail" sum to 0.99'),
        (lambda: cb.MDP(moves(_202=0), 0.9, **LABELS), '"port" has no action'),
        (lambda: cb.MDP(moves(), 1.01), "discount"),
        (lambda: cb.MDP(moves(), np.nan), "discount"),
        (lambda: cb.MDP(moves(), 1, **LABELS), 'states "dock", ".*" cannot reach.*cvxbirl.reach'),
        (lambda: cb.MDP(moves(), 0.9, terminal=[3]), "terminal"),
        (lambda: cb.MDP(sp.coo_array((10**9, 10**5)), 0.9), "limit"),
        (lambda: harbour(initial=[0.5, 0.1, 0]), "sum to 0.6"),
        (lambda: harbour(actions=["go", "go"]), '"go" twice'),
        (lambda: cb.plan(harbour(), [0, np.inf, 0]), '"sea"'),
        (lambda: cb.plan(harbour(), np.zeros((2, 3))), "shape"),
        (
            lambda: cb.evaluate(harbour(), [0, 0, 0], [0, 0, 0]),
            '"sea", action "wait" is unavailable',
        ),
        (lambda: cb.evaluate(harbour(), [0, 0, 0], [0.5, 1, 0]), "not an index"),
        (lambda: cb.Problem(harbour(), [[(1, 0)]]), '"sea", action "wait" is unavailable'),
        (lambda: cb.Problem(harbour(), [[(1, 1), (2, 0)]]), "terminal"),
        (lambda: cb.Problem(harbour(), [[(5, 0)]]), "no state 5"),
        (lambda: cb.Problem(harbour(), [[("dock", "wait")]]), "indices"),
        (lambda: cb.Problem(harbour(), [[(0, None), (0, 0)]]), "last row"),
        (lambda: cb.Problem(harbour(), [[(0, 0), (1, 1)]]), "1 of 1 steps are impossible"),
        (
            lambda: cb.Problem(harbour(), cb.Demonstrations([[(0, 0)]], [1])),
            '"sea" is not a terminal',
        ),
        (lambda: cb.Problem(harbour(), None, [[0], [np.nan], [0]], ["fuel"]), '"fuel".*"sea"'),
        (lambda: cb.Problem(harbour(), None, np.ones((2, 3, 4))), "shape"),
        (lambda: cb.fit(cb.Problem(harbour()), "boltzmann"), "no expert"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(cb.InputError, match=message):
        build()


def test_single_precision_rows_are_normalised_and_kept_as_given():
    rows = np.random.default_rng(0).dirichlet(np.ones(4), (4, 2)).astype(np.float32)
    mdp = cb.MDP(rows, 0.9)
    np.testing.assert_allclose(dense(mdp).sum(axis=2), 1, atol=1e-15)
    np.testing.assert_array_equal(mdp.given.toarray().ravel(), rows.ravel())


def test_a_model_is_immutable_and_owns_its_arrays():
    matrix = sp.csr_array(moves().reshape(6, 3))
    mdp = cb.MDP(matrix, 0.9, terminal=[2])
    assert matrix.nnz == 4
    matrix.data[:] = 7
    assert mdp.transitions.max() == 1
    with pytest.raises(AttributeError):
        mdp.discount = 0.5
    with pytest.raises(ValueError, match="read-only"):
        mdp.transitions.data[0] = 2


def test_a_terminal_reward_counts_once_and_is_discounted():
    values = cb.evaluate(harbour(), [1, 2, 100], [1, 1, -1])
    np.testing.assert_allclose(values, [1 + 0.9 * 2 + 0.81 * 100, 2 + 0.9 * 100, 0])


def test_a_reward_on_the_next_state_becomes_its_mean():
    mdp, reward = cb.MDP([[[0.25, 0.75]], [[0, 1]]], 0), np.array([[[4, 8]], [[np.nan, 1]]])
    np.testing.assert_allclose(cb.plan(mdp, reward).values, [7, 1])
