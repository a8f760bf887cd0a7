"""The work around a fit, on `shapes`. Each function measures one draw, from the seed `rng`."""

import tempfile
from functools import cache

import numpy as np
import shapes
from cliffs import BOX, command
from measure import timed, unit
from rows import Row

import cvxbirl as cb

COMPILED = 1700  # states: enough for the compiled planner
REWARDS = 400


def _problem(shape, states, rng, expert="soft", weights=shapes.WEIGHTS):
    world = shapes.world(shape, states, weights, rng)
    return cb.worlds.demonstrate(world, 200, 50, expert, rng=rng)


def _rewards(world, rng):
    """Draws of the world's weights, as arrays."""
    generator = np.random.default_rng(rng)
    centre = generator.standard_normal(shapes.WEIGHTS)
    weights = generator.normal(centre, 0.3, (REWARDS, shapes.WEIGHTS))
    return np.array([world.features.reward(each) for each in weights])


@cache
def _warm_up():
    """So that imports and compiling are left out of the times."""
    problem = _problem("3-D grid", COMPILED, 0)
    for method in "causal-maxent", "boltzmann", "max-margin":
        cb.fit(problem, method)
    cb.RewardSet.near(problem, 1, BOX).range_of(np.ones(shapes.WEIGHTS))
    cb.robust_policy(problem.mdp, _rewards(problem, 0))


def _ratio(work, baseline):
    _warm_up()
    against, _ = timed(baseline)
    seconds, _ = timed(work)
    return {"seconds": seconds, "seconds, against": against, "ratio": seconds / against}


def margins(method, shape, states, *, rng):
    _warm_up()
    problem = _problem(shape, states, rng)
    seconds, _ = timed(lambda: cb.fit(problem, method))
    policy = cb.plan(problem.mdp, problem.reward, 1e-3).policy
    return {"seconds": seconds, "units": seconds / unit(problem.mdp, policy)}


def near_ranges(shape, states, *, rng):
    """The ranges of all weights at a slack of 1, against a fit."""
    problem = _problem(shape, states, rng)
    return _ratio(
        lambda: cb.RewardSet.near(problem, 1, BOX).ranges(),
        lambda: cb.fit(problem, "causal-maxent"),
    )


def robust_growth(shape, states, *, rng):
    """`robust_policy` on reward arrays, against the same with a tenth of the states."""
    large, small = (shapes.world(shape, size, rng=rng) for size in (states, states // 10))
    many, few = _rewards(large, rng), _rewards(small, rng)
    return _ratio(
        lambda: cb.robust_policy(large.mdp, many), lambda: cb.robust_policy(small.mdp, few)
    )


def discount(expert, states, *, rng):
    """`fit_discount` against one fit. Each has a model of its own."""
    one, other = (_problem("3-D grid", states, rng, expert) for _ in range(2))
    return _ratio(lambda: cb.fit_discount(one, "boltzmann"), lambda: cb.fit(other, "boltzmann"))


def forecast_command(states, *, rng):
    """The command `forecast` with 10 weights, against 12."""
    with tempfile.TemporaryDirectory() as ten, tempfile.TemporaryDirectory() as twelve:
        for folder, weights in (ten, 10), (twelve, 12):
            problem = _problem("3-D grid", states, rng, weights=weights)
            cb.save(problem, folder)
        change = f"{problem.feature_names[0]}*=0.5"
        return _ratio(
            lambda: command("forecast", ten, "--weight", change),
            lambda: command("forecast", twelve, "--weight", change),
        )


SECTIONS = {
    "margins": [
        Row(margins, (method, shape, 10_000), f"`{method}`, {shape}", 3)
        for method in ("ng-russell", "max-margin")
        for shape in shapes.SHAPES
    ],
    "beyond": [
        *(Row(near_ranges, (shape, 2500), f"`near`, {shape}") for shape in shapes.SHAPES),
        *(
            Row(robust_growth, (shape, 10_000), f"`robust_policy`, {shape}")
            for shape in shapes.SHAPES
        ),
        *(
            Row(discount, (expert, 1331), f"`fit_discount`, {expert}")
            for expert in ("optimal", "soft")
        ),
        Row(forecast_command, (1000,), "the command `forecast`", 3),
    ],
}
