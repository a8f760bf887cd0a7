import numpy as np
import pytest

import cvxbirl as cb

PATHS = [[(0, 0), (1, 1)], [(1, 0)], [(1, 1), (0, None)]]
MDP = cb.MDP(np.full((2, 2, 2), 0.5), 0.9)


def test_weights_count_as_copies_and_follow_their_trajectories():
    demos = cb.Demonstrations(PATHS, names="abc", weights=[3, 0, 0.5])
    assert demos.is_weighted and demos.names == ("a", "c")
    assert demos.copies.tolist() == [3, 3, 0.5]
    assert demos.counts(MDP).tolist() == [[3, 0], [0, 3.5]]
    assert demos.select([1]).weights.tolist() == [0.5]
    np.testing.assert_allclose(cb.Problem(MDP, demos).start, [6 / 7, 1 / 7])
    assert not cb.Demonstrations(PATHS, weights=[1, 1, 1]).is_weighted


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "one entry for each of 3"),
        ([1, -2, 1], 'trajectory "1" has a weight of -2'),
        ([1, 1, np.nan], 'trajectory "2" has a weight of nan'),
        ([0, 0, 0], "no decision"),
    ],
)
def test_unusable_weights_are_refused(weights, message):
    with pytest.raises(cb.InputError, match=message):
        cb.Demonstrations(PATHS, weights=weights)
