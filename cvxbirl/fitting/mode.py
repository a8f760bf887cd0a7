"""A posterior's mode, with the prior that `Auto` settles on and all that the data leave open."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from operator import mul
from typing import Any

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.fitting.auto import Settled, settle, tune, weakest
from cvxbirl.fitting.cluster import on_cluster
from cvxbirl.fitting.conditioning import Conditioned, as_given, condition
from cvxbirl.fitting.routes import solve
from cvxbirl.fitting.standard_errors import Errors, standard_errors
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.fitting.undetermined import determination_under, undetermined
from cvxbirl.likelihoods.base import Posterior
from cvxbirl.likelihoods.objectives import Differentiable
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.trace import Trace
from cvxbirl.priors import Auto, Flat, Prior, default_norm
from cvxbirl.results import remarks


@dataclass(frozen=True, eq=False)
class Options:
    """`fit`'s arguments, checked."""

    optimiser: str = "auto"
    solver: str | None = None
    errors: str | None = "auto"
    restarts: int | None = None
    max_iterations: int = 1000
    cache: bool = True
    start: Array | None = None
    generator: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    report: Callable[[str], None] = lambda text: None
    scheduler: str | None = None
    weakest: bool = False  # `Auto` is then never flat, and as weak as the evidence allows


@dataclass(frozen=True, eq=False)
class Mode:
    """`task` and `solution` are in the conditioned weights, and the rest in the user's."""

    task: Task[Any]
    solution: Solution
    conditioned: Conditioned
    weights: Array
    null: Array  # (K, D) in x: the unidentified directions
    norm_weight: float | None = None  # that `Auto` chose, unless it is flat
    weakest_weight: float | None = None  # that the evidence does not reject, for the errors
    undetermined: tuple[str, ...] = ()
    errors: Errors = field(default_factory=Errors)
    notes: tuple[str, ...] = ()
    settled: Settled | None = None


def settled_prior(prior: Prior, norm_weight: float | None) -> Prior:
    """The prior with `Auto` replaced by what it settled on."""
    factors = [factor for factor in prior.factors if factor != Auto()]
    if norm_weight is not None:
        factors.insert(0, default_norm(norm_weight))
    return reduce(mul, factors) if factors else Flat()


def find_mode(problem: Problem, posterior: Posterior, options: Options) -> Mode:
    problem = posterior.likelihood.data(problem)
    density = posterior.prior.density_in(problem)
    if (density.support.low > density.support.high).any():
        raise InputError(f"No weights meet all of {posterior.prior}. Loosen one of its bounds.")
    objective = posterior.likelihood.objective(problem)
    objective.check_prior(density)
    if isinstance(objective, Differentiable):
        conditioned = condition(problem, density, objective.ignores_constant)
    else:
        conditioned = as_given(problem)
    if conditioned.problem is not problem:
        objective = posterior.likelihood.objective(conditioned.problem)
    if not options.cache:
        objective.forget_regions()
    task: Task[Any] = Task(
        posterior.likelihood,
        objective,
        conditioned.density(density),
        conditioned.identification,
        Trace(options.max_iterations, options.report),
        options.generator,
        options.solver,
        options.restarts,
        None if options.start is None else conditioned.start(options.start),
    )
    with on_cluster(objective, options.scheduler):
        if isinstance(objective, Differentiable) and objective.evidence:
            return _with_evidence(problem, posterior, task, conditioned, options)
    solution = solve(task, options.optimiser)
    weights = density.support.project(conditioned.weights(solution.weights))
    errors = Errors(notes=[remarks.NO_PROBABILITY] if options.errors else [])
    return Mode(task, solution, conditioned, weights, conditioned.original.null, errors=errors)


def _with_evidence(
    problem: Problem,
    posterior: Posterior,
    task: Task[Differentiable],
    conditioned: Conditioned,
    options: Options,
) -> Mode:
    """A probability can judge how much the data say."""
    maximise = partial(solve, optimiser=options.optimiser)
    if Auto() in posterior.prior.factors:
        norm = cache(lambda: conditioned.density(default_norm().density_in(problem)))
        if options.weakest:
            found = weakest(task, norm(), maximise, tune(task, norm(), maximise))
        else:
            found = settle(task, norm, maximise)
        cautious = found
        if (
            options.errors
            and not options.weakest
            and found.norm_weight
            and task.objective.is_probability
        ):
            cautious = weakest(task, norm(), maximise, found)
    else:
        solution = maximise(task)
        found = cautious = Settled(task, solution, determination_under(task, solution, maximise))
    task, solution, names = found.task, found.solution, problem.feature_names
    weak, boundless = undetermined(found, conditioned, maximise)
    errors = Errors()
    if options.errors:
        shift = cautious.solution.weights - solution.weights
        errors = standard_errors(options.errors, cautious, conditioned, shift)
    weights = conditioned.weights(solution.weights)
    if conditioned.basis is not None:
        weights = posterior.prior.density(problem.features).support.project(weights)
    has_prior, has_choices = not task.prior.is_flat, posterior.likelihood.reads_demonstrations
    return Mode(
        task,
        solution,
        conditioned,
        weights,
        conditioned.directions(task.origin.ignored),
        found.norm_weight,
        cautious.norm_weight,
        tuple(names[k] for k in np.flatnonzero(weak)),
        errors,
        tuple(remarks.undetermined(names, weak, boundless, has_prior, has_choices)),
        found,
    )
