import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import all_policies, dense, random_mdp

import cvxbirl as cb
from cvxbirl.model.goals import open_pairs


def open_by_enumeration(mdp, goal):
    moves, keeps = dense(mdp), np.zeros(mdp.n_states, bool)
    for policy in all_policies(mdp):
        chain = moves[np.arange(mdp.n_states), policy]
        chain[goal, goal] = 1
        keeps |= np.linalg.matrix_power(chain, 2**14)[:, goal] > 1 - 1e-9
    return mdp.available & (moves @ ~keeps == 0)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6))
def test_a_decision_is_accepted_exactly_when_some_policy_still_reaches_its_goal(seed):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, states=6, actions=2, terminal=2, quarters=True)
    expected = open_by_enumeration(mdp, 0)
    assert np.array_equal(open_pairs(mdp, 0), expected)
    for state, action in np.argwhere(mdp.available):
        demos = cb.Demonstrations([[(state, action)]], goals=[0])
        if expected[state, action]:
            cb.Problem(mdp, demos)
        else:
            with pytest.raises(cb.InputError, match="no longer sure"):
                cb.Problem(mdp, demos)


def corridor(initial):
    """States 0 and 4 are the ends. From state 1 there is no way right."""
    moves = np.zeros((5, 2, 5))
    moves[[1, 2, 3], 0, [0, 1, 2]] = moves[[2, 3], 1, [3, 4]] = 1
    trips = [[(2, 0), (1, 0)], [(3, 1)]]
    demos = cb.Demonstrations(trips, goals=[0, 4], weights=[3, 1])
    return cb.Problem(cb.MDP(moves, 0.9, initial, [0, 4]), demos)


def test_each_goal_starts_from_initial_where_it_can_be_reached():
    stacked = corridor([0, 0.5, 0.25, 0.25, 0]).stacked
    assert stacked.copy_goals.tolist() == [0, 4]
    assert stacked.start * 16 == pytest.approx([0, 6, 3, 3, 0, 0, 0, 2, 2, 0])
    assert corridor(None).stacked.start * 4 == pytest.approx([0, 0, 3, 0, 0, 0, 0, 0, 1, 0])
    with pytest.raises(cb.InputError, match=r'initial: .* goal "4"'):
        _ = corridor([0, 1, 0, 0, 0]).stacked


def test_a_large_network_is_accepted_but_not_stacked():
    links, goals = 100_000, 2000
    exits = np.arange(goals) * (links // goals)
    pairs = np.append(2 * np.arange(links), 2 * exits + 1)
    targets = np.append(np.roll(np.arange(links), -1), links + np.arange(goals))
    size = links + goals
    moves = sp.csr_array((np.ones(len(pairs)), (pairs, targets)), shape=(2 * size, size))
    trips = [[(link, int(number % 20 > 0))] for number, link in enumerate(exits)]  # some are cut
    demos = cb.Demonstrations(trips, goals=range(links, size))
    problem = cb.Problem(cb.MDP(moves, 1, terminal=range(links, size)), demos)
    assert not problem.can_stack
    with pytest.raises(cb.InputError, match=r"2,000 goals .* limit is 2 GB"):
        _ = problem.stacked
