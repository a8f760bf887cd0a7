import itertools
from collections import Counter

import numpy as np
import pytest

import cvxbirl as cb

MOVES = {"keep": (0, 0), "left": (-1, 0), "right": (1, 0), "faster": (0, 1), "slower": (0, -1)}
LABEL = "lane {}, speed {}, gap {}, cars in {} and {}"


@pytest.mark.parametrize(("lanes", "speeds", "spacing", "slip"), [(3, 3, 4, 0.3), (2, 2, 2, 1)])
def test_the_highway_follows_its_rules_written_out_one_step_at_a_time(lanes, speeds, spacing, slip):
    world = cb.worlds.highway(lanes, speeds, spacing, slip=slip)
    mdp = world.mdp
    moves = mdp.transitions.toarray().reshape(*mdp.shape, -1)
    features = world.features.matrix.toarray().reshape(*mdp.shape, -1)
    index = {label: number for number, label in enumerate(mdp.states)}
    ranges = [range(1, count + 1) for count in (lanes, speeds, spacing, lanes, lanes)]
    for state, action in itertools.product(itertools.product(*ranges), MOVES):
        lane, speed, gap, near, far = state
        steered = min(max(lane + MOVES[action][0], 1), lanes)
        next_speed = min(max(speed + MOVES[action][1], 1), speeds)
        risk = slip * (speed - 1) / (speeds - 1)
        expected = np.zeros(mdp.n_states)
        earned = Counter({f"lane_{lane}": 1, f"speed_{speed}": 1})
        for (own, chance), new in itertools.product([(steered, 1 - risk), (lane, risk)], ranges[0]):
            road = (gap - speed, near, far) if gap > speed else (gap - speed + spacing, far, new)
            expected[index[LABEL.format(own, next_speed, *road)]] += chance / lanes
            earned["collision_cost"] -= chance / lanes * (gap <= speed and own == near)
        pair = index[LABEL.format(*state)], mdp.actions.index(action)
        assert np.allclose(moves[pair], expected)
        assert np.allclose(features[pair], [earned[name] for name in world.feature_names])


def test_further_colours_add_features_and_change_nothing_else():
    plain = cb.worlds.objectworld(12, rng=3)
    busy = cb.worlds.objectworld(12, rng=3, colours=5)
    assert busy.feature_names[:10] == plain.feature_names and len(busy.features) == 25
    features = busy.features.given.toarray()
    np.testing.assert_array_equal(features[:, :10], plain.features.given.toarray())
    np.testing.assert_array_equal(busy.reward, plain.reward)
    assert np.unique(features[:, ::5], axis=1).shape[1] == 5


@pytest.mark.parametrize(
    ("world", "arguments", "message"),
    [
        ("objectworld", {"colours": 1}, "colours"),
        ("objectworld", {"size": 4, "colours": 17}, "at most 16"),
        ("highway", {"speeds": 5}, "spacing must be at least"),
        ("highway", {"slip": 2}, "probability"),
        ("highway", {"lanes": 10_000}, "limit"),
    ],
)
def test_a_world_names_the_argument_that_it_cannot_take(world, arguments, message):
    with pytest.raises(cb.InputError, match=message):
        cb.worlds.WORLDS[world](**arguments)
