"""A concave function given by a linear program, and its maximum by cvxpy's solvers.

    f(w) = max over v of  constant + gain·x   subject to   rows·x >= right,   where x = (v, w).

Any multipliers y >= 0 give a plane above f (weak duality), so no solver's word is taken.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array, Sparse, compressed
from cvxbirl.optimise.concave import BoundedMaximum, Concave, Oracle, OutsideDomain, Plane, widening
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import (
    INTERIOR_FIRST,
    SIMPLEX_FIRST,
    Status,
    checked_answers,
    is_infeasible,
    solved,
)

FEASIBLE = 1e-7  # a row's violation, relative to its terms, that is put down to rounding
# These two are multiples of `Concave.unit`, the size that each weight is likely to have.
DRIFTED = 100  # larger weights may have slid along a direction in which the target is level
FIRST_BOX = 3  # the radius of the first box that a search is kept within
LEAST_RATE = 1e-300  # stands for a link's slope of zero, by which multipliers are divided
# Each fold of a cone quarters its polyhedron's relative error, which this many make 1e-12.
FOLDS = 20

Formula = Callable[["cp.Expression"], tuple["cp.Expression", list["cp.Constraint"]]]


class Infeasible(Exception):
    """A checked certificate shows that f is minus infinity wherever the prior allows."""


@dataclass(frozen=True, eq=False)
class Polyhedral:
    """The function f above. Its first `equalities` rows hold with equality.

    Attributes:
        size: the size that the entries of v are likely to have.
        oracle: another way to evaluate f, which then checks the value of each answer.
    """

    constant: float
    gain: Array
    rows: Sparse
    right: Array
    equalities: int
    n_weights: int
    size: float = 1
    oracle: Oracle | None = None

    @classmethod
    def of(cls, formula: Formula, n_weights: int) -> Polyhedral:
        """From a piecewise linear objective and constraints, written in cvxpy for any weights.

        A second-order cone among the constraints is replaced by a polyhedron just outside it.
        """
        weights = cp.Variable(n_weights)
        objective, constraints = formula(weights)
        problem = cp.Problem(cp.Maximize(objective), constraints)
        data, _, inverse = problem.get_problem_data("CLARABEL", solver_opts={})
        own = data["param_prob"].var_id_to_col[weights.id] + np.arange(n_weights)
        order = np.append(np.delete(np.arange(len(data["c"])), own), own)
        rows = compressed(-data["A"][:, order])
        constant = -float(inverse[-1]["offset"])
        function = cls(constant, -data["c"][order], rows, -data["b"], data["dims"].zero, n_weights)
        if data["dims"].soc:
            return cls.of(partial(_without_cones, function, data["dims"].soc), n_weights)
        return function

    def scales(self, unit: Array) -> Array:
        """The size that each entry of x is likely to have."""
        return np.append(np.full(len(self.gain) - self.n_weights, self.size), unit)

    def value(self, x: Array, multipliers: Array, unit: Array) -> float:
        """The objective at x, less each row's violation at the price that its multiplier sets."""
        violation = self.right - self.rows @ x
        violation[self.equalities :] = violation[self.equalities :].clip(0)
        if (np.abs(violation) > FEASIBLE * (self._magnitudes @ self.scales(unit))).any():
            return -np.inf
        return float(self.constant + self.gain @ x - np.abs(multipliers) @ np.abs(violation))

    def plane(self, x: Array, multipliers: Array, rate: float) -> Plane:
        """The Lagrangian, above rate·f, with a charge for what it leaves unbalanced in v.

        The charge lets v double, and each entry move by its own size. If entries share a large
        level, their distance from it counts as their size.
        """
        hidden = len(x) - self.n_weights
        unbalanced, slope = np.split(rate * self.gain + multipliers @ self.rows, [hidden])
        v = x[:hidden]
        level = max(v.min(initial=0), v.max(initial=0), key=abs)
        sizes = np.minimum(np.abs(v), np.abs(v - level)).clip(self.size)
        charge = 2 * abs(unbalanced @ v) + np.abs(unbalanced) @ sizes
        return Plane(float(rate * self.constant - multipliers @ self.right + charge), slope)

    @cached_property
    def _magnitudes(self) -> Sparse:
        return abs(self.rows)


def _without_cones(
    function: Polyhedral, sizes: list[int], weights: cp.Expression
) -> tuple[cp.Expression, list[cp.Constraint]]:
    """The linear formula of a function whose last rows lie in second-order cones of these sizes.

    A cone |u| <= t is a chain of plane ones, |(r[i - 1], u[i])| <= r[i], that ends with r <= t. A
    vector in the plane is turned towards an axis by ever smaller angles, and folded over that axis
    after each turn. What then lies along the axis is its length (Ben-Tal and Nemirovski, 2001).
    """
    x = cp.hstack([cp.Variable(len(function.gain) - function.n_weights), weights])
    surplus = function.rows @ x - function.right
    linear = len(function.right) - sum(sizes)
    in_cones = surplus[linear:]
    ends = np.cumsum(sizes)
    heads = ends - sizes
    entries = np.delete(np.arange(ends[-1]), heads)
    lengths = cp.Variable(ends[-1])
    constraints = [lengths >= 0, lengths[ends - 1] <= in_cones[heads]]
    if function.equalities:
        constraints.append(surplus[: function.equalities] == 0)
    if linear > function.equalities:
        constraints.append(surplus[function.equalities : linear] >= 0)
    along = lengths[entries - 1]
    across = in_cones[entries]
    for angle in np.pi / 2.0 ** np.arange(2, FOLDS + 2):
        folded = cp.Variable(len(entries))
        constraints += [across <= folded, -across <= folded]
        across = np.cos(angle) * folded - np.sin(angle) * along
        turned = cp.Variable(len(entries))
        constraints.append(np.cos(angle) * along + np.sin(angle) * folded <= turned)
        along = turned
    return function.constant + function.gain @ x, [*constraints, along <= lengths[entries]]


def checked(
    target: Concave, function: Polyhedral, x: Array, multipliers: Array, rate: float
) -> BoundedMaximum | None:
    """A solver's point and multipliers as an answer with a gap, or None if it is infeasible.

    `rate` is the link's slope at the point.
    """
    hidden = len(x) - function.n_weights
    prior = target.prior
    weights = target.repair(prior.support.project(x[hidden:]))
    if weights is None or not prior.support.contains(weights):
        return None
    x = np.append(x[:hidden], weights)
    signed = np.arange(len(multipliers)) < function.equalities
    multipliers = np.where(signed, multipliers, multipliers.clip(0))
    try:
        oracle = function.oracle
        f = oracle(weights)[0] if oracle else function.value(x, multipliers / rate, target.unit)
    except OutsideDomain:
        return None
    if not np.isfinite(f):
        return None
    plane = function.plane(x, multipliers, rate)
    plane = replace(plane, height=plane.height + target.link.intercept(rate))
    bound = target.bound(plane, weights, weights, 2 * np.maximum(target.unit, np.abs(weights)))
    return target.answer(weights, target.value(f, weights), bound, lambda: multipliers)


def maximise(target: Concave, function: Polyhedral, solver: str | None = None) -> BoundedMaximum:
    """Try each solver on the whole program, and if need be again within growing boxes.

    A box keeps the weights from drifting, and shows whether an "unbounded" program really is.
    """
    is_small = function.rows.shape[0] <= switches.SIMPLEX_ROWS
    solvers: tuple[str, ...] = SIMPLEX_FIRST if is_small else INTERIOR_FIRST
    if solver:
        solvers = (solver,)
    outcomes: dict[str, str] = {}
    within = partial(_best_answer, target, function, solvers, outcomes)
    free = within(None)
    if free and free.converged and np.abs(free.weights / target.unit).max() <= DRIFTED:
        return free
    if free is None and is_infeasible(_Program(target, function, None).constraints):
        raise Infeasible
    boxed = widening(target, within, 0 * target.unit, FIRST_BOX * target.unit)
    if free and boxed and free.value > boxed.value + target.tolerance(free.value):
        return free  # which refutes the box's bound
    answer = _better(boxed, free)
    if answer:
        return answer
    report = ", ".join(f"{name} {outcome}" for name, outcome in outcomes.items())
    raise SolverError(
        f"No solver gave an answer that passed its check ({report}). Try another `solver`, a "
        "simpler prior, or a discount further below 1."
    )


class _Program:
    """The target in cvxpy, with x = scales·y so that y is near 1, and |w| <= radius if given."""

    def __init__(self, target: Concave, function: Polyhedral, radius: Array | None) -> None:
        prior = target.prior
        link = target.link
        stretch = 1 if radius is None else (radius / target.unit).max() / FIRST_BOX
        unit = stretch * target.unit
        self.size = stretch * function.size
        self.scales = stretch * function.scales(target.unit)
        self.link = link
        y = cp.Variable(len(self.scales))
        self.y = y
        step = y[-len(unit) :]
        relative = self.scales / self.size
        rows = function.rows @ sp.diags_array(relative)
        right = function.right / self.size
        split = function.equalities
        self.rows: list[cp.Constraint] = []
        if split:
            self.rows.append(right[:split] - rows[:split] @ y == 0)
        self.rows.append(right[split:] <= rows[split:] @ y)
        self.f = function.constant / self.size + (function.gain * relative) @ y
        self.constraints = [*self.rows, *prior.support.step_constraints(0 * unit, unit, step)]
        if radius is not None:
            self.constraints += [step <= FIRST_BOX, step >= -FIRST_BOX]
        if link.power == 2:  # this constraint's multiplier is the link's slope
            shortfall = cp.Variable()
            self.constraints.append(-shortfall <= self.f)
            likelihood = -cp.square(shortfall)
        else:
            likelihood = self.f
        self.goal = likelihood + prior.change(0 * unit, unit, step) / link.size(self.size)

    def solution(self) -> tuple[Array, Array, float]:
        """x, the rows' multipliers and the link's slope, in the function's own units."""
        factor = self.link.size(self.size) / self.size
        multipliers = np.concatenate([np.ravel(rows.dual_value) for rows in self.rows])
        rate = 1 if self.link.power == 1 else np.ravel(self.constraints[-1].dual_value)[0]
        return self.scales * solved(self.y), factor * multipliers, factor * max(rate, LEAST_RATE)


def _best_answer(
    target: Concave,
    function: Polyhedral,
    solvers: tuple[str, ...],
    outcomes: dict[str, str],
    radius: Array | None,
) -> BoundedMaximum | None:
    """The first solver's answer that converges, or else the one with the least gap, if any.

    Each solver's first status is written to `outcomes`, for the message if all fail.
    """
    program = _Program(target, function, radius)

    def record(solver: str, status: Status) -> None:
        outcomes.setdefault(solver, "failed" if status == "failed" else f'said "{status}"')

    def check() -> BoundedMaximum | None:
        return checked(target, function, *program.solution())

    best = None
    for answer in checked_answers(program.goal, program.constraints, check, solvers, record):
        target.trace.tick(answer.value, answer.gap)
        if answer.converged:
            return answer
        best = _better(best, answer)
    return best


def _better(one: BoundedMaximum | None, other: BoundedMaximum | None) -> BoundedMaximum | None:
    """The first that converged, or else the one with the smaller gap."""
    answers = [answer for answer in (one, other) if answer]
    return min(answers, key=lambda answer: 0 if answer.converged else answer.gap + 1, default=None)
