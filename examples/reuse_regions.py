"""Choi and Kim's (2011) claim, measured: is the mode quicker than MCMC, and does reuse pay?

The posterior is Bayesian IRL's: a Boltzmann expert and a Gaussian prior. Its mode is found by plain
gradient ascent, as in the paper, and by `fit`, each with three planners. Its mean is found by MCMC.

    python examples/reuse_regions.py          # a glance, on small worlds
    python examples/reuse_regions.py 5        # the manual's table: full worlds, with five seeds
"""

import sys
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

import cvxbirl as cb
from cvxbirl.planning.gradients import Planner

SIGMA = 1.0  # of the prior
STEPS = 300  # of gradient ascent


class Warm(Planner):
    """Tests no region, but starts policy iteration from the last policy."""

    def __init__(self, features):
        super().__init__(features)
        self.capacity = 0


class Afresh(Planner):
    """Remembers nothing."""

    def __call__(self, reward, guess=None, allowed_loss=0):
        self.plans += 1
        return Planner(self.features)(reward)


@dataclass(frozen=True)
class Boltzmann(cb.likelihoods.Boltzmann):
    """The usual likelihood, with a planner of our choice."""

    planner: type = Planner

    def objective(self, problem):
        objective = super().objective(problem)
        objective.planner = self.planner(problem.features)
        return objective


def ascend(problem, planner):
    """The best point on a path whose steps shrink as 1/√t. A line search would stall at a kink."""
    objective = Boltzmann(planner=planner).objective(problem)
    weights = np.zeros(len(problem.features))
    path = {}
    for step in range(1, STEPS + 1):
        value, gradient = log_posterior(objective, weights)
        path[value] = weights
        weights = weights + SIGMA / np.sqrt(step) * gradient / np.linalg.norm(gradient)
    work = {"plans": objective.planner.plans, "reused": objective.planner.cache_hits}
    return path[max(path)], work


def log_posterior(objective, weights):
    point = objective.at(weights)
    return point.value - weights @ weights / SIGMA**2 / 2, point.gradient - weights / SIGMA**2


def fit(problem, planner):
    found = cb.fit(problem, Boltzmann(planner=planner) * cb.priors.Gaussian(SIGMA), errors=None)
    return found.weights, {"plans": found.plans, "reused": found.cache_hits}


def mcmc(problem, draws):
    posterior = Boltzmann() * cb.priors.Gaussian(SIGMA)
    sample = cb.sample_posterior(problem, posterior, draws, chains=2, workers=1)
    return sample.weights.mean(axis=0), {"gradients": sample.gradients}


def measure(problem, method):
    """CPU seconds, the work done, and how good the answer is."""
    begin = time.process_time()
    weights, work = method(problem)
    seconds = time.process_time() - begin
    reward = problem.features.reward(weights)
    regret = cb.compare(problem, lambda _: reward, held_out=0)["regret"].iloc[0]
    value = log_posterior(Boltzmann().objective(problem), weights)[0]
    return {"seconds": seconds, **work, "log posterior": value, "regret": regret}


planners = {"regions reused": Planner, "warm start": Warm, "afresh": Afresh}
methods = {
    f"{name}, {label}": partial(optimiser, planner=planner)
    for name, optimiser in {"gradient ascent": ascend, "fit": fit}.items()
    for label, planner in planners.items()
}
methods["MCMC"] = partial(mcmc, draws=200)

seeds = 1
worlds = {
    "gridworld": partial(cb.worlds.gridworld, 4),
    "highway": partial(cb.worlds.highway, 2, 2, 2),
}
if len(sys.argv) > 1:
    for method in methods.values():  # so that loading libraries is not timed
        method(cb.worlds.demonstrate(worlds["gridworld"](), count=10, horizon=50))
    seeds = int(sys.argv[1])
    worlds = {"gridworld": partial(cb.worlds.gridworld, 24), "highway": cb.worlds.highway}

rows = []
for name, world in worlds.items():
    for seed in range(seeds):
        problem = cb.worlds.demonstrate(world(rng=seed), count=10, horizon=50, rng=seed)
        for label, method in methods.items():
            rows.append({"world": name, "method": label, **measure(problem, method)})
print(
    pd.DataFrame(rows).groupby(["world", "method"], sort=False).mean().round(3).to_string(na_rep="")
)
