"""The one place that calls a cvxpy solver.

Every solver can be wrong, so no status is taken as proof. `solve` tries one solver after another
until the caller's own check accepts an answer. `constraint_generation` does the same for a program
with too many constraints to write out. `dual_bound` proves what no answer can: an upper bound, or
that there is no answer.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.thread_warnings import thread_warnings
from cvxbirl.optimise.lazy import cp

T = TypeVar("T")
# What a solver says. "solved" means only that the variables hold a candidate.
Status = Literal["solved", "infeasible", "unbounded", "failed"]

FAR = 1e7  # in a solver's units, where answers are near 1: it can tell nothing about points so far

# Tolerances near what a double allows, since every answer must then pass a check.
_OPTIONS: dict[str, dict[str, Any]] = {
    "CLARABEL": {
        "tol_gap_abs": 1e-11,
        "tol_gap_rel": 1e-11,
        "tol_feas": 1e-11,
        "tol_infeas_rel": 1e-11,
    },
    "ECOS": {"abstol": 1e-10, "reltol": 1e-10, "feastol": 1e-10, "max_iters": 300},
    "HIGHS": {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    "OSQP": {"eps_abs": 1e-10, "eps_rel": 1e-10, "max_iter": 200_000},
    "SCS": {"eps_abs": 1e-10, "eps_rel": 1e-10},
}
# These solvers catch Ctrl-C themselves, and cvxpy would report it as their failure.
_INTERRUPTED: dict[str, Callable[[Any], bool]] = {
    "ECOS": lambda answer: answer["info"]["exitFlag"] == -4 or _ecos_saw_ctrl_c(),
    "OSQP": lambda answer: answer.info.status == "interrupted",
    "SCS": lambda answer: answer["info"]["status_val"] == -5,
}
_STATUSES: dict[str, Status] = {  # by cvxpy's word
    "optimal": "solved",
    "user_limit": "solved",
    "infeasible": "infeasible",
    "unbounded": "unbounded",
}
INTERIOR_FIRST = ("CLARABEL", "ECOS", "HIGHS")  # an order for large or curved programs
SIMPLEX_FIRST = ("HIGHS", "CLARABEL", "ECOS")  # the most accurate on small linear programs


@cache
def installed() -> list[str]:
    """The names of the solvers that cvxpy can call."""
    return cp.installed_solvers()


def solved(expression: cp.Expression) -> Array:
    """The value that the last solve left in a variable or expression."""
    return np.asarray(expression.value, dtype=float)


def solve(
    objective: cp.Expression,
    constraints: list[cp.Constraint],
    check: Callable[[], T | None],
    solvers: tuple[str, ...] = INTERIOR_FIRST,
    on_status: Callable[[str, Status], T | None] | None = None,
) -> T | None:
    """Maximise with each solver in turn. The first answer that passes its check, or else None.

    Args:
        check: reads a candidate from the variables, and returns the answer, or None to refuse it.
        on_status: hears each solver's name and status first, and may answer in the check's place.
    """
    return next(checked_answers(objective, constraints, check, solvers, on_status), None)


def checked_answers(
    objective: cp.Expression,
    constraints: list[cp.Constraint],
    check: Callable[[], T | None],
    solvers: tuple[str, ...] = INTERIOR_FIRST,
    on_status: Callable[[str, Status], T | None] | None = None,
) -> Iterator[T]:
    """As `solve`, for a caller that may want a second opinion. Each solver runs when asked for."""
    for name, status in _attempts(objective, constraints, solvers):
        answer = on_status(name, status) if on_status else None
        if answer is None and status == "solved":
            answer = check()
        if answer is not None:
            yield answer


@dataclass(frozen=True, eq=False)
class Relaxation(Generic[T]):
    """A program with only the constraints that are known so far, as arguments of `solve`."""

    objective: cp.Expression
    constraints: list[cp.Constraint]
    check: Callable[[], T | None]  # may raise `Extended`
    solvers: tuple[str, ...]


class Extended(Exception):
    """A check has found rows or columns that the program lacked, and the next one will have."""


def constraint_generation(pose: Callable[[], Relaxation[T]]) -> Iterator[T]:
    """Solve, add what the answer shows to be missing, and solve again. The checked answers.

    The check is the separation oracle, which in a model is a plan under the candidate's reward.
    It must raise `Extended` only for something new, so that the loop ends.
    """
    while True:
        program = pose()
        try:
            yield from checked_answers(
                program.objective, program.constraints, program.check, program.solvers
            )
        except Extended:
            continue
        return


def _attempts(
    goal: cp.Expression, constraints: list[cp.Constraint], solvers: tuple[str, ...]
) -> Iterator[tuple[str, Status]]:
    """Maximise with each installed solver in turn, and yield its name and status."""
    for name in solvers:
        if name not in installed():
            continue
        # A problem keeps its previous values after an error, so each attempt gets a new one.
        problem = cp.Problem(cp.Maximize(goal), constraints)
        if name == "HIGHS" and len(solvers) > 1 and not goal.is_pwl():
            continue  # its quadratic solver can cycle
        try:
            with thread_warnings("ignore"):  # of inaccuracy, which the caller checks itself
                _run(problem, name)
        except (cp.SolverError, ValueError):  # cvxpy's ValueError: a status it cannot unpack
            yield name, "failed"
            continue
        yield name, _STATUSES.get(problem.status.removesuffix("_inaccurate"), "failed")


def dual_bound(goal: cp.Expression, constraints: list[cp.Constraint], reach: float = 2) -> float:
    """An upper bound on the goal by weak duality, which holds whatever the solver's status.

    It covers a box around the solver's answer, in which each variable may move by `reach` times
    its own size (at least 1). Minus infinity means that the constraints cannot be met.
    """
    problem = cp.Problem(cp.Maximize(goal), constraints)
    data, chain, inverse = problem.get_problem_data("CLARABEL", solver_opts={})
    answer = chain.solve_via_data(problem, data, solver_opts=dict(_OPTIONS["CLARABEL"]))
    # The solver minimises ½xᵀPx + c·x with b - Ax in a cone. Its multipliers z never leave the
    # dual cone, so z·(Ax - b) <= 0 at every feasible x.
    x = np.array(answer.x)
    z = np.array(answer.z)
    if not np.isfinite(np.append(x, z)).all():
        return np.inf
    pull = z @ data["A"]
    if z @ data["b"] + FAR * np.abs(pull).sum() < 0:  # Farkas: no x within FAR is feasible
        return -np.inf
    quadratic = data["P"] @ x if "P" in data else 0 * x
    lagrangian = (quadratic / 2 + data["c"] + pull) @ x - z @ data["b"] + inverse[-1]["offset"]
    unbalanced = np.abs(quadratic + data["c"] + pull)
    return float(reach * unbalanced @ np.maximum(np.abs(x), 1) - lagrangian)


def is_infeasible(constraints: list[cp.Constraint]) -> bool:
    """Whether a checked certificate shows that the constraints cannot be met."""
    return dual_bound(cp.Constant(0), constraints) == -np.inf


def _ecos_saw_ctrl_c() -> bool:
    """Stopped in its first or last iterations, ECOS says "close to optimal". Its own flag knows."""
    import _ecos

    flag = getattr(ctypes.CDLL(_ecos.__file__), "check_ctrlc", None)  # not exported on Windows
    return flag is not None and bool(flag())


def _run(problem: cp.Problem, name: str) -> None:
    """`problem.solve` in its three steps, since only the solver's raw answer shows a Ctrl-C."""
    options = dict(_OPTIONS.get(name, {}))
    data, chain, inverse = problem.get_problem_data(name, solver_opts=options)
    answer = chain.solve_via_data(problem, data, solver_opts=options)
    if name in _INTERRUPTED and _INTERRUPTED[name](answer):
        raise KeyboardInterrupt
    problem.unpack_results(answer, chain, inverse)
