"""Which optimiser fits which posterior."""

from collections.abc import Callable
from functools import partial
from typing import Any

from cvxbirl.errors import InputError, SolverError
from cvxbirl.fitting import convex as concave
from cvxbirl.fitting.ascent import by_ascent
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.convex_form import Bordered, Concave, Planned
from cvxbirl.planning.width import is_narrow

WHOLE_PROGRAM = 1000  # states; larger programs use their structure before cvxpy


MAX_INTERLINKED = 15_000  # states, where no small cut keeps a factorisation sparse


def solve(task: Task[Any], optimiser: str) -> tuple[str, Solution]:
    """The name of the route that gave the answer, and the answer."""
    if isinstance(task.objective, Concave):
        return "convex", _concave(task, task.objective, optimiser, task.solver)
    if optimiser == "convex" or task.solver:
        raise InputError(
            "This likelihood is not fitted as a convex program, so it takes neither `solver` nor "
            'optimiser="convex". Leave them out.'
        )
    return "newton", by_ascent(task)


def _concave(task: Task, objective: Concave, optimiser: str, solver: str | None) -> Solution:
    """Small programs go to cvxpy first, and large ones to the route that uses their structure."""
    problem, free = objective.problem.stacked, optimiser == "auto" and solver is None
    n_states = problem.mdp.n_states
    routes: list[Callable[[], Solution | None]] = [
        partial(concave.by_program, task, objective, solver)
    ]
    if optimiser == "regions":
        if not isinstance(objective, Planned) or solver:
            raise InputError(
                'optimiser="regions" takes no `solver`, and needs a likelihood written in V* or '
                "Q*; in DecisionGap V is a free variable. Leave it out."
            )
        return concave.by_cutting_planes(task, objective)
    if free and isinstance(objective, Planned) and len(problem.features) <= 64:
        routes.append(partial(concave.by_cutting_planes, task, objective))
    elif n_states > MAX_INTERLINKED and not is_narrow(problem.mdp):
        raise InputError(
            "This model's states are as interlinked as a random graph's, so the convex program's "
            f"factors are full, and it is limited to {MAX_INTERLINKED:,} states. Use causal-maxent "
            "or boltzmann, which need no factors."
        )
    elif free and isinstance(objective, Bordered) and task.prior.is_boxed_quadratic:
        routes.append(partial(concave.by_interior_point, task, objective))
    if n_states > WHOLE_PROGRAM:
        # General solvers take minutes to fail on a program that its own route could not solve.
        routes = routes[-1:] if n_states > 5 * WHOLE_PROGRAM else routes[::-1]
    found, failure = [], SolverError("No answer passed its check. Raise `max_iterations`.")
    for route in routes:
        try:
            solution = route()
        except SolverError as error:
            solution, failure = None, error
        if solution and solution.converged:
            return solution
        found += [solution] if solution else []
    if not found:
        raise failure
    return min(found, key=lambda solution: solution.gap)
