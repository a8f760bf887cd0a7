import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl.agents.optimal import Optimal
from cvxbirl.agents.soft import Soft
from cvxbirl.results.setting import Setting

# From a: to b at a cost of 1, or to x at 3. From b: to x at 1, or to y at 1. From c: only to y.
MOVES = np.zeros((5, 2, 5))
MOVES[[0, 0, 1, 1, 2], [0, 1, 0, 1, 0], [1, 3, 3, 4, 4]] = 1
FORK = cb.MDP(MOVES, 1, terminal=[3, 4], states=["a", "b", "c", "x", "y"])
REWARD = -np.array([[1.0, 3], [1, 1], [1, 0], [0, 0], [0, 0]])
VIA_B = 1 / (1 + np.exp(-1))
AGENTS = [(Soft(), VIA_B, np.logaddexp(-2, -3)), (Optimal(), 1, -2)]


@pytest.mark.parametrize(("agent", "via_b", "value"), AGENTS)
def test_a_demand_splits_as_the_logit_of_its_paths(agent, via_b, value):
    starts, goals, counts = np.array([[0, 0, 3], [3, 4, 3], [10, 5, 7]])
    assignment = Setting(agent, FORK, REWARD).assign(starts, goals, counts)
    np.testing.assert_allclose(assignment.values, [value, -2, 0])
    expected = [[10 * via_b + 5, 10 * (1 - via_b)], [10 * via_b, 5]]
    np.testing.assert_allclose(assignment.flows[:2], expected)
    assert not assignment.flows[2:].any()


@pytest.mark.parametrize(("agent", "via_b", "value"), AGENTS)
def test_simulated_trips_keep_their_order_and_goals(agent, via_b, value):
    starts, goals = np.tile([[2, 3, 0], [4, 3, 3]], 2000)
    trips = Setting(agent, FORK, REWARD).simulate(starts, goals, 9, np.random.default_rng(0))
    assert trips.names[:4] == ("0", "2", "3", "5")
    assert trips.goals.tolist() == [4, 3] * 2000
    assert trips.state[trips.firsts].tolist() == [2, 0] * 2000
    assert trips.counts(FORK)[0, 0] / 2000 == pytest.approx(via_b, abs=0.03)
    cb.Problem(FORK, trips)


@pytest.mark.parametrize("agent", [Soft(), Optimal()])
@pytest.mark.parametrize("start", [2, 4])
def test_a_trip_with_no_route_is_named(agent, start):
    setting, starts, goals = Setting(agent, FORK, REWARD), np.array([0, start]), np.array([3, 3])
    message = f'No route from "{FORK.states[start]}" .* the goal "x"'
    with pytest.raises(cb.InputError, match=message):
        setting.assign(starts, goals, np.ones(2))
    with pytest.raises(cb.InputError, match=message):
        setting.simulate(starts, goals, 9, np.random.default_rng(0))
