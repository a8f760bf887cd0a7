"""Which optimiser fits which posterior: one table, read from the top.

Every row that suits a task is tried in turn, until one gives an answer that passes its check.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cvxbirl import switches
from cvxbirl.errors import InputError, SolverError
from cvxbirl.fitting.ascent import by_barrier, by_bundle, by_newton, by_smoothing
from cvxbirl.fitting.convex import by_cutting_planes, by_interior_point, by_program
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.convex_form import ConvexForm
from cvxbirl.likelihoods.objectives import Differentiable


@dataclass(frozen=True)
class Route:
    """An optimiser, and the test of the tasks that it can take."""

    name: str  # as `Fit.route` records it
    suits: Callable[[Task[Any]], bool]
    run: Callable[[Task[Any]], Solution]


def _is_convex(task: Task[Any]) -> bool:
    return isinstance(task.objective, ConvexForm)


def _is_smooth(task: Task[Any]) -> bool:
    return isinstance(task.objective, Differentiable) and not task.objective.kinked


def _may_diverge(task: Task[Any]) -> bool:
    """Whether some weights have no finite soft values."""
    return _is_smooth(task) and task.objective.soft and task.problem.mdp.discount == 1


def _has_few_kinks(task: Task[Any]) -> bool:
    return _is_kinked(task) and not _has_many_kinks(task)


def _has_many_kinks(task: Task[Any]) -> bool:
    return _is_kinked(task) and len(task.problem.features) > switches.BUNDLE_WEIGHTS


def _is_kinked(task: Task[Any]) -> bool:
    return isinstance(task.objective, Differentiable) and task.objective.kinked


def _is_planned(task: Task[Any]) -> bool:
    """Whether a plan alone evaluates its convex program."""
    return _is_convex(task) and task.objective.oracle is not None


def _is_small(task: Task[Any]) -> bool:
    if not _is_convex(task) or task.objective.n_transitions > switches.SMALL_PROGRAM:
        return False
    has_many = switches.FEW_WEIGHTS < len(task.problem.features) <= switches.MAX_DENSE_WEIGHTS
    return not has_many or task.objective.n_entries <= switches.SMALL_FEATURES


def _has_few_weights(task: Task[Any]) -> bool:
    return _is_planned(task) and len(task.problem.features) <= switches.FEW_WEIGHTS


def _is_quadratic_program(task: Task[Any]) -> bool:
    """Whether it is one, once polyhedra stand in for the prior's few cones."""
    is_linear = _is_convex(task) and task.objective.link.power == 1
    return is_linear and task.prior.support.curved_entries <= switches.FOLDED_ENTRIES


ROUTES = (
    Route("newton", _is_smooth, by_newton),
    Route("barrier", _may_diverge, by_barrier),
    Route("bundle", _has_few_kinks, by_bundle),
    Route("smoothing", _has_many_kinks, by_smoothing),
    Route("cvxpy", _is_small, by_program),
    Route("cutting-planes", _has_few_weights, by_cutting_planes),
    Route("interior-point", _is_quadratic_program, by_interior_point),
    Route("cvxpy", _is_convex, by_program),
)


def select(task: Task[Any]) -> list[Route]:
    """The routes to try, in order, for `fit`'s `optimiser` and `solver`."""
    optimiser = task.options.optimiser
    if optimiser == "regions" and _is_convex(task):
        if not _is_planned(task) or task.options.solver:
            raise InputError(
                'optimiser="regions" takes no `solver`, and needs a likelihood written in V* or '
                "Q*; in this one V is a free variable. Leave it out."
            )
        return [Route("cutting-planes", _is_planned, by_cutting_planes)]
    if optimiser == "convex" or task.options.solver:
        if not _is_convex(task):
            raise InputError(
                "This likelihood is not fitted as a convex program, so it takes neither `solver` "
                'nor optimiser="convex". Leave them out.'
            )
        return [Route("cvxpy", _is_convex, by_program)]
    if _is_convex(task) and task.objective.plans_only:
        return [Route("cutting-planes", _is_planned, by_cutting_planes)]
    return list({route.name: route for route in ROUTES if route.suits(task)}.values())


def solve(task: Task[Any]) -> Solution:
    """The first answer that converged, or else the closest."""
    unconverged = []
    failures = []
    for route in select(task):
        try:
            solution = replace(route.run(task), route=route.name)
        except SolverError as failure:
            failures.append(failure)
            continue
        if solution.converged:
            return solution
        unconverged.append(solution)
    if not unconverged:
        raise failures[0]
    return min(unconverged, key=lambda answer: answer.gap)
