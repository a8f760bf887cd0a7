"""Held-out scores under the default prior and the flat one: python benchmarks/default_prior.py"""

import numpy as np

import cvxbirl as cb

SEEDS = range(5)
EXPERTS = {"random 10% of the time": ("optimal", 0.1), "soft": ("soft", 0)}
ROWS = (
    ("16", 3, 20, "random 10% of the time"),
    ("16", 10, 20, "random 10% of the time"),
    ("16", 10, 20, "soft"),
    ("one for each state", 10, 20, "random 10% of the time"),
    ("one for each state", 50, 30, "soft"),
)


def scores(weights, count, steps, expert, seed):
    world = cb.worlds.gridworld(rng=seed)
    problem = cb.worlds.demonstrate(world, count, steps, *EXPERTS[expert], rng=seed)
    held_out = cb.worlds.demonstrate(world, 200, steps, *EXPERTS[expert], rng=99).demos
    problem = problem if weights == "16" else problem.replace(features=None)
    fits = (cb.fit(problem, "causal-maxent", prior=prior) for prior in (cb.priors.Flat(), None))
    return [fit.score(held_out) for fit in fits]


if __name__ == "__main__":
    print(
        "| Weights | Trajectories | Steps | Expert | `Flat` | `Auto` |\n|---|---|---|---|---|---|"
    )
    for row in ROWS:
        means = np.mean([scores(*row, seed) for seed in SEEDS], axis=0)
        print("|", " | ".join([*map(str, row), *(f"{mean:.2f}" for mean in means)]), "|")
