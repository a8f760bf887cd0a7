"""What posterior draws cost: python benchmarks/posterior.py [FOLDER_OF_THE_BUS_DATA]

The grid is 12x12, with 1,000 decisions of a Boltzmann expert, and the posterior is
`Boltzmann() * Gaussian(1)`. Effective draws are those of the worst weight, and the gradients and
seconds include the mode and the warm-up. It takes a few minutes on two cores.
"""

import sys
import time

import numpy as np
from arviz_stats.base import array_stats
from measure import timed
from rows import Row, cells, measure, table

import cvxbirl as cb
from cvxbirl.agents.optimal import Noisy
from cvxbirl.numerics.threads import one_thread

POSTERIOR = cb.likelihoods.Boltzmann() * cb.priors.Gaussian(1)
WALK_STEPS, WALK_TUNING = 40_000, 1000
WALK_ACCEPTANCE = 0.44  # the best for a random walk in one dimension
LIMIT = 1200  # seconds for a row


def grid(rng):
    world = cb.worlds.gridworld(12, rng=rng)
    reward = np.broadcast_to(world.reward[:, None], world.mdp.shape)
    policy = Noisy().act(world.mdp, reward).policy
    return world.replace(demos=cb.sample(world.mdp, policy, count=50, horizon=20, rng=rng))


@one_thread
def policy_walk(problem, rng):
    """Effective draws a second of PolicyWalk (Ramachandran and Amir 2007), at its best.

    One weight at a time moves up or down by a step. The walk has this package's warm plans, a
    tuned step and a start at the mode, and only the walk itself is timed.
    """
    generator, objective = np.random.default_rng(rng), POSTERIOR.likelihood.objective(problem)
    objective.forget_regions()
    weights, step, path = np.array(cb.fit(problem, POSTERIOR, errors=None).weights), 0.1, []
    value = objective.at(weights).value - weights @ weights / 2
    for index in range(-WALK_TUNING, WALK_STEPS):
        if index == 0:
            begin, path = time.process_time(), []
        moved = weights.copy()
        moved[generator.integers(len(weights))] += step if generator.random() < 0.5 else -step
        proposed = objective.at(moved).value - moved @ moved / 2
        if accepted := np.log(generator.random()) < proposed - value:
            weights, value = moved, proposed
        if index < 0:
            step *= np.exp(0.02 * (accepted - WALK_ACCEPTANCE))
        path.append(weights)
    seconds = time.process_time() - begin
    return array_stats.ess(np.array(path).T[:, None]).min() / seconds


def figures(draws):
    effective = draws.ess.min()
    return {"effective draws": effective, "gradients for each": draws.gradients / effective}


def sixteen_weights(rng):
    """On one core, like the walk."""
    problem, begin = grid(rng), time.process_time()
    draws = cb.sample_posterior(problem, POSTERIOR, rng=rng, workers=1)
    rate = draws.ess.min() / (time.process_time() - begin)
    return figures(draws) | {"times PolicyWalk's rate": rate / policy_walk(problem, rng)}


def per_state(rng):
    problem = grid(rng)
    problem = cb.Problem(problem.mdp, problem.demos)
    seconds, draws = timed(lambda: cb.sample_posterior(problem, POSTERIOR, 500, rng=rng))
    return figures(draws) | {"seconds": seconds}


def buses(folder, rng):
    problem = cb.load(folder)
    seconds, draws = timed(lambda: cb.sample_posterior(problem, "causal-maxent", rng=rng))
    return figures(draws) | {"seconds": seconds}


ROWS = [
    Row(sixteen_weights, (), "grid, 16 weights", 3),
    Row(per_state, (), "grid, a weight per state, 500 draws a chain", 3),
]

if __name__ == "__main__":
    rows = ROWS + [Row(buses, (folder,), "Rust's buses", 3) for folder in sys.argv[1:2]]
    print(table("posterior", {row.label: cells(row, *measure(row, LIMIT)) for row in rows}))
