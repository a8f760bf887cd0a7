"""How often 95% intervals on forecasts hold the truth: python forecast_coverage.py [REPEATS]"""

import sys

import numpy as np
import pandas as pd

import cvxbirl as cb


def buses():
    """As many months as Rust's fourth group, with about as few replacements (33)."""
    world = cb.worlds.machine_replacement(ages=90, discount=0.9999)
    world = world.replace(mdp=world.mdp.replace(initial=np.eye(90)[0]))

    def figures(fit, w):
        now, halved = (fit.forecast(world, weights=w * [share, 1]) for share in (1, 0.5))
        at = {f"demand at price {p}": fit.forecast(world, weights=[p, w[1]]) for p in (2, 13)}
        demands = {name: f.stationary[:, 1].sum() for name, f in (at | {"demand": now}).items()}
        return demands | {"worth of a subsidy": halved.welfare - now.welfare}

    return world, np.array([10, 0.0023 * 90]), (37, 116), figures


def roads():
    """200 trips to 5 goals on 300 links, and the closure of the busiest link."""
    world = cb.worlds.road_network()
    truth = np.linalg.lstsq(world.features.matrix.toarray(), world.reward.ravel())[0]
    first = cb.fit(cb.worlds.demonstrate(world, 200, 200, "soft"), "causal-maxent")
    trips = first.forecast().demand
    passing = first.forecast().flows[:, :-1].sum(axis=1)
    passing[trips.starts] = 0
    closed = world.mdp.without([passing.argmax()])
    detour = (first.forecast(closed).flows - first.forecast().flows).sum(axis=1).argmax()

    def figures(fit, w):
        before, after = (fit.forecast(mdp, trips, w) for mdp in (world.mdp, closed))
        return {
            "cost of a closure": (after.welfare - before.welfare) / w[0],
            "flow on the detour": after.flows[detour].sum(),
        }

    return world, truth, (200, 200), figures


def covered(world, truth, size, figures, seed):
    world = world.replace(reward=world.features.reward(truth))
    problem = cb.worlds.demonstrate(world, *size, "soft", rng=seed)
    fit = cb.fit(problem, "causal-maxent", restarts=0)
    low, high = fit.interval(lambda w: list(figures(fit, w).values()))
    return pd.Series(figures(fit, truth)).between(low, high)


repeats = int(sys.argv[1]) if sys.argv[1:] else 300
for case in (buses(), roads()):
    print(
        pd.DataFrame([covered(*case, seed) for seed in range(1, repeats + 1)]).mean().to_string(),
        flush=True,
    )
