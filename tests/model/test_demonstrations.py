import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(-4, 3), min_size=1, max_size=9))
def test_select_picks_as_a_list_does_with_order_and_repeats(picks):
    walks = [[(0, 0)], [(1, 0), (2, 1), (0, None)], [(2, 1)] * 3, [(0, 1), (1, 1)]]
    goals, weights, names = [None, 5, 6, None], [1, 2, 3, 0.5], ["a", "a (2)", "b", "c"]
    selected = cb.Demonstrations(walks, goals, names, weights).select(picks)
    listed = cb.Demonstrations(
        [walks[i] for i in picks], [goals[i] for i in picks], weights=[weights[i] for i in picks]
    )
    for column in ("trajectory", "step", "state", "action", "next_state", "goals", "weights"):
        np.testing.assert_array_equal(getattr(selected, column), getattr(listed, column))
    assert len(set(selected.names)) == len(picks)
    assert all(name.startswith(names[i]) for name, i in zip(selected.names, picks))


def test_a_resample_is_saved_and_loaded_with_its_repeats(tmp_path):
    walks = [[(0, 0)], [(0, 1), (0, 1)], [(0, 0), (0, 1), (0, 0)]]
    judged = [(walks[0], walks[1], 2), (walks[2], walks[0], 5)]
    problem = cb.Problem(cb.MDP(np.ones((1, 2, 1)), 0.5), walks, preferences=judged)
    resample = problem.replace(
        demos=problem.demos.select([2, 1, 1]), preferences=problem.preferences.select([1, 0, 1])
    )
    cb.save(resample, tmp_path)
    loaded = cb.load(tmp_path)
    assert loaded.counts.tolist() == [[2, 5]]
    assert loaded.preferences.counts.tolist() == [5, 2, 5]
    assert [len(walk) for walk in loaded.preferences.better] == [3, 1, 3]


@pytest.mark.parametrize("picks", [[2], [True], [0.5], [], [False, False]])
def test_select_refuses_what_picks_no_trajectory(picks):
    with pytest.raises(cb.InputError, match="select"):
        cb.Demonstrations([[(0, 0)], [(0, 1)]]).select(picks)
