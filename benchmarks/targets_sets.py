"""Reward sets and robust policies. Each function measures one draw, made from the seed `rng`."""

from functools import cache

import numpy as np
import shapes
from measure import timed

import cvxbirl as cb

BOX = cb.priors.Box(-1, 1)
DRAWS = 400


def _demonstrated(shape, states, rng):
    return cb.worlds.demonstrate(shapes.world(shape, states, rng=rng), 200, 50, "soft", rng=rng)


def _rewards(world, noise, rng):
    """Draws of the world's 8 weights, as arrays. Noise on each pair gives them full rank."""
    generator = np.random.default_rng(rng)
    weights = generator.normal(
        generator.standard_normal(shapes.WEIGHTS), 0.3, (DRAWS, shapes.WEIGHTS)
    )
    rewards = np.array([world.features.reward(each) for each in weights])
    return generator.normal(rewards, noise) if noise else rewards


@cache
def _warm_up():
    """So that imports and compiling are left out of the times."""
    problem = _demonstrated("3-D grid", 1700, 0)
    cb.fit(problem, "causal-maxent")
    cb.RewardSet.near(problem, 1, BOX).range_of(np.ones(shapes.WEIGHTS))
    cb.robust_policy(problem.mdp, _rewards(problem, 0, 0))


def near_ranges(shape="3-D grid", states=2500, *, rng):
    """The ranges of 8 weights at a slack of 1, from 200 trajectories, beside a fit."""
    _warm_up()
    problem = _demonstrated(shape, states, rng)
    baseline, _ = timed(lambda: cb.fit(problem, "causal-maxent"))
    seconds, _ = timed(lambda: cb.RewardSet.near(problem, 1, BOX).ranges())
    return {"seconds": seconds, "seconds, causal-maxent": baseline, "ratio": seconds / baseline}


def robust_growth(shape="3-D grid", states=1000, noise=0, *, rng):
    """`robust_policy` on 400 reward arrays, with so many states and with ten times as many."""
    _warm_up()

    def seconds(size):
        world = shapes.world(shape, size, rng=rng)
        rewards = _rewards(world, noise, rng)
        return timed(lambda: cb.robust_policy(world.mdp, rewards))[0]

    small = seconds(states)
    large = seconds(10 * states)
    return {"seconds": large, "seconds, a tenth of the states": small, "ratio": large / small}
