import pickle

import gymnasium as gym
import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl.model.policies import checked_policy


@pytest.fixture(scope="module")
def lake():
    return cb.from_gymnasium(gym.make("FrozenLake-v1"), 0.99)


@pytest.mark.parametrize("name", ["FrozenLake-v1", next(n for n in gym.registry if "Taxi" in n)])
def test_an_environments_own_episodes_end_where_it_said_they_ended(name):
    env = gym.make(name, max_episode_steps=14)
    mdp, reward = cb.from_gymnasium(env, 0.99)
    policy, episodes, finals = cb.plan(mdp, reward).policy, [], []
    for seed in range(150):
        (state, _), episode, ended, cut = env.reset(seed=seed), [], False, False
        while not (ended or cut):
            episode.append((state, policy[state]))
            state, _, ended, cut, _ = env.step(policy[state])
        episodes.append([*episode, (state, None)])
        finals.append(mdp.n_states - 1 if ended else state)
    assert 0 < finals.count(mdp.n_states - 1) < len(finals)
    for model in (mdp, mdp.replace(discount=0.5), pickle.loads(pickle.dumps(mdp))):
        demos = cb.Problem(model, episodes).demos
        assert demos.next_state[~demos.continues].tolist() == finals


def test_only_a_final_state_that_the_move_can_reach_is_an_ending(lake):
    def checked(*walk):
        cb.Problem(lake[0], [walk])

    checked((14, 2), (16, None))
    with pytest.raises(cb.InputError, match="impossible"):
        checked((14, 2), (5, None))
    with pytest.raises(cb.InputError, match=r"last row \(15, None\)"):
        checked((14, 2), (15, 0))
    with pytest.raises(cb.InputError, match="no next state 17"):
        checked((14, 2), (17, None))


def test_policies_and_q_tables_of_the_environments_size_are_taken(lake):
    mdp, rng = lake[0], np.random.default_rng(0)
    mixed = rng.dirichlet(np.ones(4), 16)
    np.testing.assert_array_equal(checked_policy(mdp, mixed)[:16], mixed)
    for q in (cb.plan(*lake).q[:16], -rng.random((16, 4)), np.zeros((16, 4))):
        expected = checked_policy(mdp, np.append(q.argmax(axis=1), 0))
        np.testing.assert_array_equal(checked_policy(mdp, q), expected)
        np.testing.assert_array_equal(checked_policy(mdp, q.argmax(axis=1)), expected)


def test_a_slip_in_a_policy_does_not_make_it_a_q_table(lake):
    policy = np.full((16, 4), 0.25)
    policy[3, 0] = 0.52
    with pytest.raises(cb.InputError, match='state "3" sum to'):
        cb.certify(*lake, policy)
    with pytest.raises(cb.InputError, match="Q-value nan"):
        cb.certify(*lake, np.full((16, 4), np.nan))
