"""The one place that calls a cvxpy solver. Every solver can be wrong, so callers check."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp

_OPTIONS: dict[str, dict[str, Any]] = {
    "CLARABEL": {"tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-11},
    "ECOS": {"abstol": 1e-10, "reltol": 1e-10, "feastol": 1e-10, "max_iters": 300},
    "HIGHS": {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    "OSQP": {"eps_abs": 1e-10, "eps_rel": 1e-10, "max_iter": 200_000},
    "SCS": {"eps_abs": 1e-10, "eps_rel": 1e-10},
}
# These solvers catch Ctrl-C themselves, and cvxpy would report it as their failure.
_INTERRUPTED: dict[str, Callable[[Any], bool]] = {
    "ECOS": lambda answer: answer["info"]["exitFlag"] == -4,
    "OSQP": lambda answer: answer.info.status == "interrupted",
    "SCS": lambda answer: answer["info"]["status_val"] == -5,
}
INTERIOR_FIRST = ("CLARABEL", "ECOS", "HIGHS")
SIMPLEX_FIRST = ("HIGHS", "CLARABEL", "ECOS")  # the most accurate on small linear programs


@cache
def installed() -> list[str]:
    return cp.installed_solvers()


def solved(expression: cp.Expression) -> Array:
    """The value that the last solve left in a variable or expression."""
    return np.asarray(expression.value, dtype=float)


def attempts(
    goal: Any, constraints: list[Any], solvers: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    """Maximise with each solver in turn, and yield its name and outcome.

    The outcome is "solved" (the variables hold a candidate), "infeasible", "unbounded" or
    "failed". The caller stops iterating once an answer passes its own check.
    """
    for name in solvers:
        if name not in installed():
            continue
        # A problem keeps its previous values after an error, so each attempt gets a new one.
        problem = cp.Problem(cp.Maximize(goal), constraints)
        if name == "HIGHS" and len(solvers) > 1 and not goal.is_pwl():
            continue  # its quadratic solver can cycle
        try:
            with warnings.catch_warnings(action="ignore"):
                _solve(problem, name)
        except (cp.SolverError, ValueError):  # cvxpy's ValueError: a status it cannot unpack
            yield name, "failed"
            continue
        status = problem.status.removesuffix("_inaccurate")
        if status in ("optimal", "user_limit"):
            yield name, "solved"
        else:
            yield name, status if status in ("infeasible", "unbounded") else "failed"


def _solve(problem: cp.Problem, name: str) -> None:
    """`problem.solve` in its three steps, since only the solver's raw answer shows a Ctrl-C."""
    options = dict(_OPTIONS.get(name, {}))
    data, chain, inverse = problem.get_problem_data(name, solver_opts=options)
    answer = chain.solve_via_data(problem, data, solver_opts=options)
    if name in _INTERRUPTED and _INTERRUPTED[name](answer):
        raise KeyboardInterrupt
    problem.unpack_results(answer, chain, inverse)
