import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl.model.fingerprint import fingerprint

MDP = cb.MDP(np.tile(np.eye(2), (2, 1, 1)), 0.9)  # action a leads to state a
LONG, SHORT = [(0, 1), (1, 1), (1, None)], [(1, 0)]
PAIRS = [(LONG, SHORT), (SHORT, [(0, 0), (0, 0)])]


def returns(problem):
    reward = problem.features.reward(np.array([1.0, 10.0]))
    sides = problem.preferences.better, problem.preferences.worse
    return [np.bincount(d.trajectory, reward[d.state, d.action]).tolist() for d in sides]


def test_every_builder_keeps_the_returns_of_the_pairs():
    problem = cb.Problem(MDP, preferences=PAIRS)
    for built in (problem.replace(notes=["a"]), problem.with_horizon(2), problem.with_history(2)):
        assert returns(built) == [[11, 10], [10, 2]]
    groups = {"a": problem, "b": cb.Problem(MDP), "c": problem.replace(preferences=PAIRS[1:])}
    assert returns(cb.stack(groups)) == [[11, 10, 10], [10, 2, 2]]
    assert returns(problem.replace(preferences=problem.preferences.select([1]))) == [[10], [2]]


def test_preferences_count_in_the_fingerprint_only_when_present():
    plain = cb.Problem(MDP, [LONG])
    choices = None, [], PAIRS, [pair[::-1] for pair in PAIRS]
    marks = [fingerprint(plain.replace(preferences=pairs)) for pairs in choices]
    assert marks[0] == marks[1] and len(set(marks)) == 3


@pytest.mark.parametrize(
    "pairs, message",
    [
        ([(LONG, [(0, 0), (1, 0)])], "worse side: 1 of 1 steps are impossible"),
        ([*PAIRS, ([(2, 0)], SHORT)], 'better side: trajectory "2", step 0: there is no state 2'),
        ([([(0, None)], SHORT), *PAIRS], "better side: trajectory 0 holds no decision"),
        ([LONG], r"list of \(better, worse\)"),
    ],
)
def test_pairs_are_checked_against_the_model(pairs, message):
    with pytest.raises(cb.InputError, match=message):
        cb.Problem(MDP, preferences=pairs)
