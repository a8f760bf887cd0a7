"""The weights that the data do not pin down, under any prior."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.fitting.auto import Maximise, Settled
from cvxbirl.fitting.conditioning import Conditioned
from cvxbirl.fitting.determination import (
    BOUNDLESS_SHARE,
    WEAK_SHARE,
    Determination,
    examine,
    involved,
    space_of,
)
from cvxbirl.fitting.identification import is_dense
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.objectives import Differentiable
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.active import pinned
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.trace import Trace

ASIDE_ITERATIONS = 200  # for a fit that only looks for what is undetermined


def determination_under(
    task: Task[Differentiable], solution: Solution, maximise: Maximise
) -> Determination:
    """Under a prior that the user chose. The test belongs at the fit without its density."""
    if task.prior.is_uniform:
        return examine(task, solution)
    if not is_dense(task.objective.problem) and not (found := examine(task, solution)).passes:
        return found
    uniform = LogDensity.uniform(task.prior.support)
    return _examine_under(uniform, task, solution, maximise) or examine(task, solution)


def undetermined(fit: Settled, conditioned: Conditioned, maximise: Maximise) -> tuple[Array, Array]:
    """Masks of the user's weights: those not pinned down, and those of them that are boundless."""
    null = conditioned.directions(space_of(fit.task).idle)

    def named(directions: Array, share: float) -> Array:
        return involved(conditioned.directions(directions), null, share)

    boundless = named(fit.determination.boundless, BOUNDLESS_SHARE)
    support = replace(space_of(fit.task), density=LogDensity.uniform(fit.task.prior.support))
    at_bound = support.movable & ~pinned(support, fit.solution.weights).movable
    if at_bound.any() and is_dense(conditioned.problem) and not support.density.support.sums_to_one:
        # Only the bound may be keeping these finite.
        low = np.where(support.movable, -np.inf, support.density.support.low)
        high = np.where(support.movable, np.inf, support.density.support.high)
        unbounded = support.density.with_bounds(low, high)
        if beyond := _examine_under(unbounded, fit.task, fit.solution, maximise):
            boundless |= at_bound & named(beyond.boundless, BOUNDLESS_SHARE)
    return named(fit.determination.weak, WEAK_SHARE) | boundless, boundless


def _examine_under(
    prior: LogDensity, task: Task[Differentiable], near: Solution, maximise: Maximise
) -> Determination | None:
    """By a further fit, which leaves no mark on the record. None if that fails."""
    trace = Trace(ASIDE_ITERATIONS, task.trace.report)
    aside = task.again(prior=prior, start=near.weights, restarts=0, first_answer=None, trace=trace)
    if (evidence := task.objective.evidence) and evidence is not task.objective:
        aside = replace(aside, objective=evidence)
    with suppress(SolverError):
        return examine(aside, maximise(aside))
    return None
