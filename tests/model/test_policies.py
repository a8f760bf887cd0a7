import re

import numpy as np
import pytest

import cvxbirl as cb

STATES = ["start", "hall", "left", "right", "out"]


@pytest.mark.parametrize(
    ("from_right", "place"),
    [("left", 'a loop of the states "left", "right"'), ("right", 'state "right"')],
)
@pytest.mark.parametrize("from_initial", [False, True])
def test_a_policy_that_never_ends_is_told_where_it_gets_stuck(from_right, place, from_initial):
    moves = np.zeros((5, 2, 5))
    moves[range(4), 0, [1, 2, 3, STATES.index(from_right)]] = moves[:, 1, 4] = 1
    moves[1, 0, [0, 2]] = 0.5  # a loop that it leaves in time
    mdp = cb.MDP(moves, 1, np.eye(5)[0], [4], STATES, ["walk", "leave"])
    with pytest.raises(cb.InputError, match=f'"start".*stuck in {place}, taking "walk".*horizon'):
        cb.evaluate(mdp, -np.ones(5), [0] * 5)
    found = cb.certify(mdp, -np.ones(5), [0] * 5, from_initial=from_initial)
    assert {f'"{STATES[each.state]}"' for each in found.mistakes} == set(
        re.findall('"\\w+"', place)
    )
