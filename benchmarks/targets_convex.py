"""`ng-russell` and `max-margin` at 10,000 states. Each function measures one draw, from `rng`."""

import shapes
from convex_shapes import grid
from measure import peak_gigabytes, timed, unit

import cvxbirl as cb


def margins(method, expert="soft", shape="grid", states=10_000, *, rng):
    """One fit, on the benchmark's grid or on one of `shapes`, with 200 trajectories."""
    cb.fit(grid(400), method)  # imports and compiling are left out of the time
    if shape == "grid":
        problem = grid(states, expert, rng)
    else:
        problem = cb.worlds.demonstrate(
            shapes.world(shape, states, rng=rng), 200, 50, expert, 0, rng
        )
    seconds, fit = timed(lambda: cb.fit(problem, method))
    policy = cb.plan(problem.mdp, problem.reward, 1e-3).policy
    return {
        "seconds": seconds,
        "units": seconds / unit(problem.mdp, policy),
        "GB": peak_gigabytes(),
        "iterations": fit.iterations,
        "largest relative gap": fit.gap / max(abs(fit.objective), 1),
    }
