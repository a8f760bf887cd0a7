from types import SimpleNamespace

import gymnasium
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from oracles import dense, random_mdp

import cvxbirl as cb


@pytest.mark.parametrize(
    ("name", "discount", "value"),
    [
        ("FrozenLake-v1", 0.99, 0.542025932),
        ("FrozenLake-v1", 1, 14 / 17),
        ("FrozenLake8x8-v1", 0.99, 0.414640362),
        ("FrozenLake8x8-v1", 1, 1),
        ("CliffWalking-v1", 0.99, -12.247897700),
        ("CliffWalking-v1", 1, -13),
    ],
)
def test_gymnasium_start_values_are_right_achieved_and_proved(name, discount, value, tmp_path):
    mdp, reward = cb.from_gymnasium(gymnasium.make(name), discount)
    found = cb.plan(mdp, reward)
    assert mdp.initial @ found.values == pytest.approx(value, abs=1e-9)
    assert mdp.initial @ cb.evaluate(mdp, reward, found.policy) == pytest.approx(value, abs=1e-9)
    assert found.error_bound < 1e-8
    for policy, verdicts in (
        (found.policy, ("optimal", "near-optimal")),
        (mdp.uniform_policy, ("suboptimal",)),
    ):
        certificate = cb.certify(mdp, reward, policy)
        certificate.save(tmp_path / "proof.json")
        assert cb.verify(tmp_path / "proof.json").verdict in verdicts
        loss = (found.values - cb.evaluate(mdp, reward, policy)).max()
        assert certificate.regret_upper == pytest.approx(loss, rel=1e-6, abs=1e-9)


def test_dynamics_that_the_table_omits_are_refused():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    with pytest.raises(cb.InputError, match="fickle"):
        cb.from_gymnasium(gymnasium.make(taxi, fickle_passenger=True), 0.9)
    with pytest.raises(cb.InputError, match="no transition table"):
        cb.from_gymnasium(gymnasium.make("CartPole-v1"), 0.9)


@pytest.mark.parametrize("layout", [np.array, lambda matrices: list(map(sp.csr_matrix, matrices))])
def test_pymdptoolbox_has_a_matrix_for_each_action(layout):
    rng = np.random.default_rng(0)
    moves, paid = dense(random_mdp(rng, gaps=False)), rng.random((5, 3, 5))
    mdp, reward = cb.from_mdptoolbox(layout(moves.swapaxes(0, 1)), layout(paid.swapaxes(0, 1)), 0.9)
    np.testing.assert_allclose(dense(mdp), moves)
    np.testing.assert_allclose(reward, (moves * paid).sum(axis=2))


def test_both_quantecon_forms_give_putermans_values():
    product = SimpleNamespace(
        R=[[5, 10], [-1, -np.inf]], Q=[[(0.5, 0.5), (0, 1)], [(0, 1), (0.5, 0.5)]], beta=0.95
    )
    rows = sp.csr_matrix([(0.5, 0.5), (0, 1), (0, 1)])
    pairs = SimpleNamespace(
        R=[5, 10, -1], Q=rows, beta=0.95, s_indices=[0, 0, 1], a_indices=[0, 1, 0]
    )
    for model in (product, pairs):
        np.testing.assert_allclose(cb.plan(*cb.from_quantecon(model)).values, [-60 / 7, -20])


# pymdptoolbox's own test problem, with the values that its test suite expects.
SMALL = [[[0.5, 0.5], [0.8, 0.2]], [[0, 1], [0.1, 0.9]]]
SMALL_REWARD = np.array([[5, 10], [-1, 2]])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.matrix,
        sp.csr_array,
        lambda table: pd.DataFrame(table, columns=["wait", "cut"]),
        lambda table: tuple(map(tuple, table)),
        lambda table: tuple(table.T),  # a solver's R
        lambda table: [np.tile(column[:, None], 2) for column in table.T],
    ],
)
def test_every_form_of_a_pymdptoolbox_reward_gives_its_values(form):
    values = cb.plan(*cb.from_mdptoolbox(SMALL, form(SMALL_REWARD), 0.9)).values
    np.testing.assert_allclose(values, [42.44186, 36.04651], atol=1e-5)


def test_a_list_of_vectors_is_read_by_its_shape_or_refused():
    moves, reward = [np.eye(3)] * 2, np.arange(6.0).reshape(3, 2)
    for vectors in (list(reward), list(reward.T), tuple(reward.T)):
        np.testing.assert_array_equal(cb.from_mdptoolbox(moves, vectors, 0.9)[1], reward)
    with pytest.raises(cb.InputError, match="as many states as actions"):
        cb.from_mdptoolbox(SMALL, list(SMALL_REWARD), 0.9)


def test_a_bare_table_is_read():
    table = gymnasium.make("FrozenLake-v1").unwrapped.P
    assert cb.plan(*cb.from_gymnasium(table, 1)).values[0] == pytest.approx(14 / 17)


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        (SimpleNamespace(transition_matrix=[[[1.0]]]), r"MDP\(env.transition_matrix"),
        (SimpleNamespace(P=np.ones((1, 1, 1))), "array of shape"),
        (SMALL, r"P\[0\] must give"),
        ({1: {0: [(1.0, 1, 0, False)]}}, r"P\[0\] must give"),
        ({0: {0: [(1.0, 1, 0, False)]}}, "leads to state 1"),
        ({}, "empty"),
    ],
)
def test_other_tabular_models_are_told_where_to_go(env, advice):
    with pytest.raises(cb.InputError, match=advice):
        cb.from_gymnasium(env, 0.9)


def test_gymnasium_thirds_are_thirds_in_moves_and_rewards():
    mdp, reward = cb.from_gymnasium(gymnasium.make("FrozenLake-v1"), 1)
    assert set(mdp.given.data) == {1 / 3, 2 / 3, 1}
    assert set(reward.ravel()) == {0, 1 / 3}


def test_gymnasium_sums_are_simple_fractions_and_other_numbers_stay():
    rest = 1 - 0.999
    row = [(0.1, 0, 1, False), (0.2, 0, 1, False), (0.699, 1, 0, False), (rest, 1, 0, True)]
    odd = [(1e-20, 0, 0, False), (1 / np.e, 1, 1, False), (1 - 1 / np.e, 1, 0, True)]
    mdp, reward = cb.from_gymnasium([[row], [odd]], 0.5)
    assert mdp.given.data.tolist() == [0.3, 0.699, 0.001, 1e-20, 1 / np.e, 1 - 1 / np.e]
    assert reward.ravel().tolist() == [0.3, 1 / np.e, 0]
