"""The mode of a differentiable posterior: climbs from several starts, and keeps the highest."""

from dataclasses import replace

import numpy as np

from cvxbirl.fitting.climb import Climb
from cvxbirl.fitting.landscape import Landscape
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.numerics.arrays import Array

MANY = 100  # weights; past this a maximum has too many boundaries to collect one by one


def by_ascent(task: Task[Differentiable]) -> Solution:
    objective, generator, restarts = task.objective, task.generator, task.restarts
    if restarts is None:
        problem = objective.problem
        work = problem.mdp.available.size * len(problem.features) * problem.n_goals
        restarts = 0 if objective.guarantee == "global" else min(4, 50_000 // work)
    land = Landscape(task, objective)
    spread, zero = land.spread, 0 * land.spread

    def height(solution: Solution) -> float:
        return land.height(solution.weights, solution.point)

    best = _ascend(land, objective, land.origin, land.take_first())
    for _ in range(restarts):
        x = land.visible(generator.standard_normal(len(spread)))
        # As large as the best weights so far, short of where the likelihood saturates.
        x *= np.clip(np.linalg.norm(best.weights * spread), 1, 5) / (np.linalg.norm(x) + 1e-8)
        weights = land.master.nearest(land.origin + x / spread, 1 / spread)
        if (point := land.visit(objective, weights)) is None:
            continue
        path, task.trace.path = task.trace.path, []
        other, margin = _ascend(land, objective, weights, point), 10 * land.tolerance(height(best))
        if other.converged and height(other) - height(best) > (
            margin if best.converged else -margin
        ):
            best = other
        else:
            task.trace.path = path
    at_zero = land.baseline
    if land.origin.any():
        at_zero = land.height(
            zero, land.visit(objective, zero) if task.prior.contains(zero) else None
        )
    return replace(best, beats_zero=height(best) > at_zero + best.gap + land.tolerance(land.size))


def _ascend(land: Landscape, objective: Differentiable, weights: Array, point: Point) -> Solution:
    """With many weights, round the kinks off, and sharpen them until that changes nothing."""
    height, solution = np.inf, None
    for smooth in objective.smoothings() if len(weights) > MANY else ():
        solution = Climb(land, smooth, weights, smooth.at(weights)).run()
        weights, before = solution.weights, height
        height = land.height(weights, point := objective.at(weights))
        blur = max(abs(point.value - solution.log_likelihood), abs(height - before))
        if blur <= land.tolerance(height) or not (solution.scale_known and solution.converged):
            gap = solution.gap + (blur if solution.scale_known else 0)
            return replace(
                solution, log_likelihood=point.value, gap=min(gap, land.size), point=point
            )
    climb = Climb(land, objective, weights, point)
    del point, solution  # the climb frees each point's factors as it moves on
    return climb.run()
