"""What an estimated model's errors cost: python benchmarks/estimated.py

Each row is a default fit, in seconds of CPU, beside the same fit with the model taken as given.
The time to estimate the model, with its noise, is shown apart.
"""

import time
from functools import partial

import coverage_table
import numpy as np
import pandas as pd

import cvxbirl as cb

REPEATS = 3  # of each fit; the quickest counts


def timed(function):
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


def log(size, count, features):
    world = cb.worlds.random_model(size, 3, 4, features or 3, 0.9)
    demos = cb.worlds.demonstrate(world, count, 40, "soft").demos
    seconds, problem = timed(lambda: cb.estimate(demos, 0.9, states=range(size), unseen="open"))
    return seconds, problem.replace(features=world.features.given if features else None)


def panel(count):
    demos = cb.worlds.demonstrate(coverage_table.market(0)[0], count, 10, "soft").demos
    demand, active = np.divmod(demos.state, 2)
    columns = {"firm": demos.trajectory, "year": demos.step, "serves": demos.action}
    frame = pd.DataFrame(columns | {"demand": demand + 1, "active": active})
    names = {"id": "firm", "time": "year", "choice": "serves", "discount": 0.95}
    state = {"demand": None, "active": None}
    return timed(lambda: cb.from_panel(frame, **names, state=state, features=coverage_table.profit))


def quickest_fit(problem, method, **changes):
    """Each is of a new copy of the model, so nothing is remembered from the last."""
    copies = [problem.replace(mdp=problem.mdp.replace(**changes)) for _ in range(REPEATS)]
    return min(timed(partial(cb.fit, copy, method))[0] for copy in copies)


ROWS = {
    "log, 8 states, 2 weights, 2,000 decisions": partial(log, 8, 50, 2),
    "log, 100 states, a weight each, 40,000 decisions": partial(log, 100, 1000, None),
    "log, 2,000 states, 10 weights, 200,000 decisions": partial(log, 2000, 5000, 10),
    "panel, 3,000 rows": partial(panel, 300),
    "panel, a million rows": partial(panel, 100_000),
}

if __name__ == "__main__":
    print("| Data | Method | Estimating | Fit | As given | Ratio |\n|---|---|---|---|---|---|")
    for name, build in ROWS.items():
        estimating, problem = build()
        for method in ("causal-maxent", "boltzmann", "maxent"):
            own = quickest_fit(problem, method)
            given = quickest_fit(problem, method, estimation=None)
            figures = f"{estimating:.2f} | {own:.3f} | {given:.3f} | {own / given:.1f}"
            print(f"| {name} | {method} | {figures} |", flush=True)
