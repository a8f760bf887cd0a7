"""The mode of a concave posterior. Whatever finds it, a duality gap decides whether it is found.

A gap bounds how much higher the log posterior can be within a box around the answer, as wide as
the answer itself or the prior's bounds. By concavity it rises at most in proportion beyond.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import numpy as np

from cvxbirl.errors import InputError, SolverError, UnboundedError, UnexplainedError
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.convex_form import Audit, Bordered, Concave, Planned
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import nearest
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.master import Master, Plane
from cvxbirl.optimise.solvers import INTERIOR_FIRST, SIMPLEX_FIRST, attempts
from cvxbirl.planning.linear import SMALL
from cvxbirl.planning.width import is_narrow

RELATIVE_GAP = 1e-6
_UNBOUNDED = (
    "The posterior is unbounded: scaling the weights up raises it for ever. Bound them with a "
    "Box or Simplex prior."
)


MAX_INTERLINKED = 15_000  # states, where no small cut keeps a factorisation sparse


def _require_factors(objective: Concave) -> None:
    mdp = objective.problem.stacked.mdp
    if mdp.n_states > MAX_INTERLINKED and not is_narrow(mdp):
        raise InputError(
            "This model's states are as interlinked as a random graph's, so the convex program's "
            f"factors are full, and it is limited to {MAX_INTERLINKED:,} states. Use causal-maxent "
            "or boltzmann, which need no factors."
        )


def by_program(task: Task[Concave]) -> Solution:
    """Hand the whole program to cvxpy, and try the next solver when an answer fails its audit."""
    objective, solver = task.objective, task.solver
    _require_factors(objective)
    prior, unit = task.prior, objective.unit(task.prior)
    origin, step = nearest(prior, 0 * unit, unit), cp.Variable(len(unit))
    program = objective.program(unit, step)
    size = objective.link.size(program.size)
    goal = objective.link.expression(program.expression, program.size)
    goal += prior.change(0 * unit, unit, step)
    constraints = program.constraints + prior.constraints(0 * unit, unit, step)
    small = objective.problem.stacked.mdp.n_states <= 1000
    solvers = (solver,) if solver else SIMPLEX_FIRST if small else INTERIOR_FIRST
    outcomes, best = {}, None
    for name, outcome in attempts(goal / size, constraints, solvers):
        outcomes[name] = outcome
        if outcome == "solved":
            outcomes[name] = "failed its check"
            best = _better(
                best, _audited(task, objective, prior.project(unit * step.value), program.audit)
            )
            if best and best.converged:
                return best
    if best is None and "unbounded" in outcomes.values() and not prior.is_proper:
        raise InputError(_UNBOUNDED)
    infeasible = best is None and "infeasible" in outcomes.values()
    if infeasible and isinstance(objective, Planned):  # only infinite values can make it so
        task.finite.first_finite(objective.plane, origin)
    elif infeasible:
        finite = " and that keep values finite" if objective.problem.mdp.discount == 1 else ""
        raise UnexplainedError(
            f"The features cannot explain the data with any weights that the prior allows{finite}. "
            "Widen the prior, or add features."
        )
    if best is None:
        report = ", ".join(f"{name} {outcome}" for name, outcome in outcomes.items())
        raise SolverError(
            f"No solver succeeded: {report}. Try another `solver`, or a simpler prior."
        )
    return best


def by_interior_point(task: Task[Bordered]) -> Solution:
    """Audit each late iterate. The best value and the best bound may come from different ones."""
    objective, best, value, bound = task.objective, None, -np.inf, np.inf
    _require_factors(objective)
    iterates = objective.iterates(task.prior, task.trace.max_iterations, task.trace.tick)
    for weights, audit in islice(iterates, 25):
        if solution := _audited(task, objective, weights, audit):
            reached = solution.log_likelihood + task.prior.value(solution.weights)
            bound = min(bound, reached + solution.gap)
            best, value = (solution, reached) if best is None or reached > value else (best, value)
            tolerance = _tolerance(objective, value, objective.unit(task.prior))
            best = replace(
                best, gap=max(bound - value, 0), converged=abs(bound - value) <= tolerance
            )
            if best.converged:
                break
    if best is None:
        raise SolverError("The interior-point method found no point that passed its check.")
    return best


def by_cutting_planes(task: Task[Planned]) -> Solution:
    """Each plan gives a plane above the gap, and a small master problem says where to plan next."""
    objective = task.objective
    prior, link, radius = task.prior, objective.link, 2 * objective.unit(task.prior)
    master = Master(prior, link)
    centre, plane = task.finite.first_finite(objective.plane, nearest(prior, 0 * radius, radius))
    radius = np.maximum(radius, 2 * np.abs(centre))
    planes, best, value = [plane], centre, link(plane(centre)) + prior.value(centre)
    widenings, caution = 0, 0.5
    rough = link.power == 1 and objective.problem.mdp.n_states > SMALL
    for _ in range(task.trace.max_iterations):
        size = _tolerance(objective, value, radius / 2) / RELATIVE_GAP
        bound, step = master.bound(planes, centre, radius, size)
        task.trace.tick(value, bound - value)
        if bound - value <= 0.5 * RELATIVE_GAP * size:
            outside = prior.extent(np.inf * radius) > radius - np.abs(centre)
            if not (outside & (np.abs(best - centre) > radius / 2)).any():
                break
            halfway = _value(task, objective, (centre + best) / 2)
            if value - halfway <= _tolerance(objective, value, radius):
                break  # level along this ray: the edge of the box holds nothing back
            if (widenings := widenings + 1) > 5 and not prior.is_proper:
                raise InputError(_UNBOUNDED)
            radius = radius * 30
            continue
        # The master's own answer leaps between corners, so plan part of the way towards it.
        weights = best + (1 - caution) * (step.weights - best)
        # While the gap is wide, a rough plan will do.
        slack = 0.002 * (bound - value) / link.beta if rough else 0
        try:
            plane = objective.plane(weights, slack)
        except UnboundedError as error:
            master.walls.append(objective.wall(error.loop))
            caution = max(caution, 0.1)
            continue
        reached = link(plane(weights) - slack) + prior.value(weights)
        planes.append(plane)
        if reached > value:
            best, value, caution = weights, reached, max(0, caution - 0.1)
            task.trace.path.append(best)
        else:  # go more carefully, unless the plane was too near to teach the master anything
            lowered = bound - link(plane(step.weights)) - prior.value(step.weights)
            caution = min(0.95, 0.1 + 0.9 * caution) / (
                1 if lowered > 0.01 * (bound - value) else 2
            )
    shares = np.append(step.shares, np.zeros(len(planes) - len(step.shares)))
    # Last, so that the mixture follows this plan in the states where it is silent.
    gap = objective.plane(best)(best)
    ceiling = objective.mixture(planes, shares) if objective.is_game else None
    if ceiling is not None:
        bound = Master(prior, link).bound([ceiling], centre, radius, size)[0]
        if master.walls and bound - value > RELATIVE_GAP * size:
            raise SolverError(
                "The game's best policy lingers in a loop, which no mixture of planned policies "
                'does. Use optimiser="convex".'
            )
    return _solution(task, objective, best, gap, bound, ceiling, radius / 2)


def _value(task: Task, objective: Planned, weights: Array) -> float:
    try:
        return objective.link(objective.plane(weights)(weights)) + task.prior.value(weights)
    except UnboundedError:
        return -np.inf


def _audited(
    task: Task, objective: Concave, weights: Array, audit: Callable[[Array], Audit | None]
) -> Solution | None:
    if not task.prior.contains(weights):
        return None
    for inside in task.finite.retreats(weights):
        try:
            checked = audit(inside)
        except UnboundedError:
            continue
        if checked is None:
            return None
        unit = np.maximum(objective.unit(task.prior), np.abs(inside))
        master = Master(task.prior, objective.link)
        value = objective.link(checked.gap) + task.prior.value(inside)
        size = _tolerance(objective, value, unit) / RELATIVE_GAP
        bound, _ = master.bound([checked.ceiling], inside, 2 * unit, size)
        solution = _solution(task, objective, inside, checked.gap, bound, checked.ceiling, unit)
        task.trace.tick(value, solution.gap)
        return solution
    return None


def _solution(
    task: Task,
    objective: Concave,
    weights: Array,
    gap: float,
    bound: float,
    ceiling: Plane | None,
    unit: Array,
) -> Solution:
    prior = task.prior
    value = objective.link(gap) + prior.value(weights)
    tolerance = _tolerance(objective, value, unit)
    solution = Solution(
        weights,
        objective.link(gap),
        max(bound - value, 0),
        abs(bound - value) <= tolerance,
        policy=ceiling.source if ceiling and objective.is_game else None,
    )
    if isinstance(objective, Planned):  # the others rule out zero weights by their constraints
        spread, null = task.identification.spread, task.identification.null
        level = null @ (null.T @ (weights * spread)) / spread
        level = level / level.sum() if prior.sums_to_one and level.sum() > 0 else level
        idle = [_value(task, objective, w) for w in (0 * weights, level) if prior.contains(w)]
        solution = replace(
            solution, beats_zero=value > max(idle, default=-np.inf) + solution.gap + tolerance / 100
        )
    # By duality, the value that the mixed policy secures in the game is minus its plane's bound.
    return replace(solution, log_likelihood=-bound) if objective.is_game else solution


def _tolerance(objective: Concave, value: float, unit: Array) -> float:
    """Relative to the objective or, where that is near zero, to a small share of one reward."""
    discount = objective.problem.mdp.discount
    size = objective.link.size(float((unit * objective.problem.features.sizes).max()))
    share = 0.1 if discount == 1 else max(0.01, 1e-4 / (1 - discount))
    return RELATIVE_GAP * max(abs(value), share * size)


def _better(one: Solution | None, other: Solution | None) -> Solution | None:
    solutions = [solution for solution in (one, other) if solution]
    return min(solutions, key=lambda solution: (not solution.converged, solution.gap), default=None)
