"""From a problem and a posterior to its mode, with its errors and what the data leave open."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from cvxbirl import switches
from cvxbirl.errors import InputError
from cvxbirl.fitting import auto
from cvxbirl.fitting.conditioning import condition
from cvxbirl.fitting.determination import determination_under, with_undetermined
from cvxbirl.fitting.routes import solve
from cvxbirl.fitting.standard_errors import with_errors
from cvxbirl.fitting.task import Mode, Options, Task
from cvxbirl.likelihoods.base import Posterior
from cvxbirl.likelihoods.objectives import Differentiable, Objective
from cvxbirl.likelihoods.route_choice import InBlocks
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.workers import cluster_at
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.trace import Trace
from cvxbirl.priors import Auto, default_norm
from cvxbirl.results import remarks


def find_mode(problem: Problem, posterior: Posterior, options: Options) -> Mode:
    """Maximise the posterior. If its likelihood is or borrows a probability, judge the answer."""
    problem = posterior.likelihood.data(problem)
    task = _task(problem, posterior, options)
    with _on_cluster(task.objective, options.scheduler):
        if isinstance(task.objective, Differentiable):
            task = _with_own_null(task)
            if task.objective.evidence:
                return _judged(problem, posterior, task)
    notes = (remarks.NO_PROBABILITY,) if options.errors else ()
    return Mode(task, solve(task), notes=notes)


def task_for(problem: Problem, posterior: Posterior, options: Options) -> Task[Differentiable]:
    """What to `solve` for a bare maximum, given a gradient and a prior other than `Auto`."""
    return _with_own_null(_task(posterior.likelihood.data(problem), posterior, options))


def _with_own_null(task: Task[Differentiable]) -> Task[Differentiable]:
    """With only those null directions that its likelihood cannot see."""
    return task.again(space=replace(task.space, null=task.baseline.null))


def _task(problem: Problem, posterior: Posterior, options: Options) -> Task[Any]:
    prior = posterior.prior.density_in(problem)
    if (prior.support.low > prior.support.high).any():
        raise InputError(f"No weights meet all of {posterior.prior}. Loosen one of its bounds.")
    objective = posterior.likelihood.objective(problem)
    objective.check_prior(prior)
    working, space = condition(objective, prior)
    if working is not objective.problem:
        objective = posterior.likelihood.objective(working)
    if not options.cache:
        objective.forget_regions()
    trace = Trace(options.max_iterations, options.report)
    start = None if options.start is None else space.from_user(options.start)
    return Task(posterior.likelihood, objective, space, options, trace, options.restarts, start)


def _judged(problem: Problem, posterior: Posterior, task: Task[Differentiable]) -> Mode:
    """Settle `Auto`, name the weights that are undetermined, and find the errors."""

    @cache
    def norm() -> LogDensity:
        return task.space.density_from_user(default_norm().density_in(problem))

    options = task.options
    if Auto() not in posterior.prior.factors:
        solution = solve(task)
        mode = Mode(task, solution, determination_under(task, solution))
    elif options.weakest:
        mode = auto.weakest(task, norm(), auto.tune(task, norm()))
    else:
        mode = auto.settle(task, norm)
    cautious = mode
    if mode.norm_weight and options.errors and task.objective.is_probability:
        cautious = auto.weakest(task, norm(), mode)
    mode = replace(with_undetermined(mode), weakest_weight=cautious.norm_weight)
    return with_errors(mode, options.errors, cautious) if options.errors else mode


@contextmanager
def _on_cluster(objective: Objective, scheduler: str | None) -> Iterator[None]:
    """While this lasts, the likelihood's blocks of goals run on a Dask scheduler's workers."""
    if scheduler is None:
        yield
        return
    if not isinstance(objective, InBlocks):
        raise InputError(
            "scheduler: a cluster shares out blocks of goals, and this fit has none, since "
            f"{_why_no_blocks(objective.problem)}. Leave `scheduler` out."
        )
    with cluster_at(scheduler) as cluster:
        cores = objective.workers
        objective.workers = cluster
        try:
            yield
        finally:
            objective.workers = cores


def _why_no_blocks(problem: Problem) -> str:
    if not problem.has_goals:
        return "no trajectory has a goal"
    if len(problem.features) > switches.ROUTE_WEIGHTS:
        return f"they serve at most {switches.ROUTE_WEIGHTS} weights"
    return "only causal-maxent has them, on a network or where copies for all goals would not fit"
