"""An interior-point method for a large `Polyhedral` function, times a prior.

    minimise  cost·x + ½ xᵀPx   subject to   Gx - h = surplus >= 0

General solvers stall on these at 10,000 variables. This is Mehrotra's predictor-corrector with
Gondzio's centrality correctors, on normal equations that keep dense rows and columns apart.

The central path is weighted: each surplus·multiplier is in proportion to about the root of the
multiplier. With equal products, the many rows that hardly matter would pull the path far from the
solution, which takes a quarter more steps.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.optimise.concave import BoundedMaximum, Concave
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.normal_equations import NormalEquations
from cvxbirl.optimise.polyhedral import Polyhedral, checked

# A softness caps each row's weight in the normal equations, which would otherwise swamp the
# objective's own curvature. It acts on steps only, so the solution stays the same. A nearly linear
# program needs the second, which is too soft for some large ones to become feasible.
SOFTNESSES = (1e-9, 1e-7)
# Equations can leave so thin a region that its multipliers are huge, so this is tried first.
EQUATION_SOFTNESS = 1e-12
START = (1.0, 2.0)  # the first surpluses and multipliers; smaller surpluses triple the iterations
SLIVER = 1e-9  # units of room in an equation, since the interior must not be empty
TO_BOUNDARY = 0.995  # the share of the longest step that is taken
CENTRING = (1e-3, 0.2)  # the range of the next mean product, as a share of the present one
CORRECTORS = 7  # the most in one step; each costs a solve, about a tenth of a factorisation
CORRECTOR_REACH = 0.4  # how much longer a corrector tries to make the step
CENTRAL = 2  # products within this factor of the path are left alone
LONG_STEP = 0.9  # a step of this length needs no corrector
LEAST_WEIGHT = 0.1  # in the path, of a row with no multiplier, where the mean multiplier has 1
REFINEMENTS = 5  # the most rounds of iterative refinement; most steps need none
BALANCED = 1e-4  # an imbalance of this share of the complementarity needs no refinement
STALLED = 0.01  # a step of this length gains next to nothing
PATIENCE = 25  # steps that may stall, and late iterates that may fail their check
DIVERGED = 1e30  # a complementarity that only a program with no solution reaches


def maximise(target: Concave, function: Polyhedral) -> BoundedMaximum:
    """Stop at the first iterate at which the best value and the best bound so far meet."""
    best = None
    for answer in _answers(target, function):
        lower = answer if best is None or answer.value > best.value else best
        upper = answer if best is None or answer.bound < best.bound else best
        best = target.answer(lower.weights, lower.value, upper.bound, upper.multipliers)
        if best.converged:
            break
    if best is None:
        raise SolverError("The interior-point method found no point that passed its check.")
    return best


def _answers(target: Concave, function: Polyhedral) -> Iterator[BoundedMaximum]:
    """The late iterates that are feasible, with their bounds, from one run for each softness."""
    unit = target.unit
    scales = function.scales(unit)
    program, unscaled, size = _scaled(target, function)
    equations = NormalEquations(program.rows, program.quadratic)
    softnesses = (EQUATION_SOFTNESS, *SOFTNESSES) if function.equalities else SOFTNESSES
    for softness in softnesses:
        checks = 0
        for _, point in zip(target.trace.allowance(), iterates(program, equations, softness)):
            x = scales * point.x[-len(scales) :]
            complementarity = size * (point.surplus @ point.multipliers)
            value = target.value(function.constant + function.gain @ x, x[-len(unit) :])
            target.trace.tick(value, complementarity)
            if complementarity > target.tolerance(value):
                continue
            multipliers = unscaled @ point.multipliers
            answer = checked(target, function, x, multipliers, target.link.beta)
            if answer:
                yield answer
            checks += 1
            if checks > PATIENCE:
                break


@dataclass(frozen=True, eq=False)
class QuadraticProgram:
    """The program at the top of this module."""

    cost: Array
    quadratic: Sparse  # P
    rows: Sparse  # G
    right: Array  # h

    @cached_property
    def columns(self) -> Sparse:
        return self.rows.T.tocsr()


class PrimalDual(NamedTuple):
    """An iterate."""

    x: Array
    surplus: Array
    multipliers: Array

    def after(self, step: Step, primal: float, dual: float) -> PrimalDual:
        """The point after these shares of a step's primal and dual parts."""
        return PrimalDual(
            self.x + primal * step.x,
            self.surplus * (1 + primal * step.surplus),
            self.multipliers * (1 + dual * step.multipliers),
        )


class Step(NamedTuple):
    """A change in x, and the share by which each surplus and each multiplier changes."""

    x: Array
    surplus: Array
    multipliers: Array

    def plus(self, other: Step) -> Step:
        """The sum of two steps from one point."""
        return Step(*map(np.add, self, other))

    def growth(self, primal: float, dual: float) -> Array:
        """The factor by which each surplus·multiplier changes, over these shares of the step."""
        return (1 + primal * self.surplus) * (1 + dual * self.multipliers)

    def lengths(self) -> Array:
        """The longest primal and dual shares of it, up to 1, that leave nothing negative."""
        return 1 / np.maximum(1, [-self.surplus.min(), -self.multipliers.min()])


def iterates(
    program: QuadraticProgram,
    equations: NormalEquations,
    softness: float,
    start: PrimalDual | None = None,
) -> Iterator[PrimalDual]:
    """Points that approach the solution, for as long as the arithmetic holds."""
    positive = (np.full_like(program.right, each) for each in START)
    point = start or PrimalDual(0 * program.cost, *positive)
    stalls = 0
    while 1 / DIVERGED < point.surplus @ point.multipliers < DIVERGED and stalls < PATIENCE:
        try:
            step = _Newton(program, point, equations, softness).step()
        except LinAlgError:
            return
        if not np.isfinite(step.x).all():
            return
        lengths = TO_BOUNDARY * step.lengths()
        if lengths.min() < STALLED:
            stalls += 1
        point = point.after(step, *lengths)
        yield point


class _Newton:
    """The optimality conditions, linearised at one point and factored.

    Attributes:
        products: each surplus times its multiplier. Their sum is the complementarity.
        centre: the factors that would take the products to the central path, with the same sum.
    """

    def __init__(
        self,
        program: QuadraticProgram,
        point: PrimalDual,
        equations: NormalEquations,
        softness: float,
    ) -> None:
        x, surplus, multipliers = point
        self.program = program
        self.point = point
        self.scaling = multipliers / (surplus + softness * multipliers)
        self.solve = equations.factor(self.scaling)
        self.infeasibility = program.rows @ x - program.right - surplus
        self.imbalance = program.cost + self._imbalance(x, multipliers)
        self.products = surplus * multipliers
        weights = LEAST_WEIGHT + np.sqrt(multipliers / multipliers.mean())
        self.centre = weights / self.products * (self.products.sum() / weights.sum())

    def step(self) -> Step:
        """Mehrotra's predictor and corrector, recentred and then refined."""
        predictor = self._direction(-1, self.infeasibility, self.imbalance)
        primal, dual = predictor.lengths()
        aim = np.clip(self._left(predictor.growth(primal, dual)) ** 2, *CENTRING)
        second_order = primal * dual * predictor.surplus * predictor.multipliers
        change = aim * self.centre - 1 - second_order
        corrector = self._direction(change, self.infeasibility, self.imbalance)
        return self._refined(self._recentred(corrector, aim))

    def _left(self, growth: Array) -> float:
        """The share of the complementarity that is left after the products grow so."""
        return float(self.products @ growth / self.products.sum())

    def _direction(
        self,
        change: Array | float,
        infeasibility: Array | None = None,
        imbalance: Array | None = None,
    ) -> Step:
        """The step that changes each product by this share, and clears the residuals given."""
        x, surplus, multipliers = self.point
        pull = change * surplus
        if infeasibility is not None:
            pull -= infeasibility
        pull *= self.scaling
        in_x, in_multipliers = self.solve(pull, 0 * x if imbalance is None else -imbalance)
        in_multipliers /= multipliers
        return Step(in_x, change - in_multipliers, in_multipliers)

    def _recentred(self, step: Step, aim: float) -> Step:
        """Lengthen the step by pulling back the products that a longer one takes off the path."""
        lengths = step.lengths()
        for _ in range(CORRECTORS):
            if lengths.min() > LONG_STEP:
                break
            growth = step.growth(*np.minimum(1, lengths + CORRECTOR_REACH))
            most = CENTRAL * max(aim, self._left(growth)) * self.centre
            change = np.minimum(np.maximum(growth, most / CENTRAL**2), most) - growth
            corrector = self._direction(np.maximum(change, -most))
            trial = step.plus(corrector)
            if (longer := trial.lengths()).prod() < lengths.prod():
                trial = step.plus(Step(*(part / 2 for part in corrector)))
                if (longer := trial.lengths()).prod() < lengths.prod():
                    break
            step = trial
            lengths = longer
        return step

    def _refined(self, step: Step) -> Step:
        """Iterative refinement, against the imbalance that the step would really leave."""
        best = step
        least = np.inf
        for _ in range(REFINEMENTS + 1):
            in_multipliers = step.multipliers * self.point.multipliers
            left = self.imbalance + self._imbalance(step.x, in_multipliers)
            if not np.abs(left).sum() < least:
                break
            best = step
            least = np.abs(left).sum()
            if least < BALANCED * self.products.sum():
                break
            step = step.plus(self._direction(0, imbalance=left))
        return best

    def _imbalance(self, x: Array, multipliers: Array) -> Array:
        """Px - Gᵀy: the gradient of the Lagrangian, less the cost."""
        return self.program.quadratic @ x - self.program.columns @ multipliers


def _scaled(target: Concave, function: Polyhedral) -> tuple[QuadraticProgram, Sparse, float]:
    """The program in units where x, each row and the mean multiplier are near 1.

    Also the matrix that gives f's own multipliers from the program's, and what the target was
    divided by. Variables that the prior needs, as for |w|, come before those of f.
    """
    prior = target.prior
    unit = target.unit
    corners = _corners(target)
    scales = function.scales(unit)
    n_own = len(corners.gain) - len(unit)
    axes = sp.eye_array(n_own + len(scales), format="csr")
    in_function = sp.diags_array(scales) @ axes[n_own:]
    step = axes[-len(unit) :]
    in_corners = sp.vstack([axes[:n_own], step], format="csr")
    f_rows, f_right, from_f = _inequalities(function, in_function)
    prior_rows, prior_right, _ = _inequalities(corners, in_corners)
    root = prior.root @ sp.diags_array(unit) @ step
    gain = target.link.beta * function.gain @ in_function + corners.gain @ in_corners
    size = np.abs(gain).sum() / len(f_right) or 1
    program = QuadraticProgram(
        -gain / size,
        (2 * root.T @ root / size).tocsr(),
        sp.vstack([f_rows, prior_rows], format="csr"),
        np.append(f_right, prior_right),
    )
    unscaled = size * (from_f.T @ sp.eye_array(len(f_right), len(program.right))).tocsr()
    return program, unscaled, size


def _corners(target: Concave) -> Polyhedral:
    """The log prior with its constraints, less its curvature, for the weights over their units."""
    prior = target.prior
    unit = target.unit

    def formula(step: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
        value = (prior.gradient(0 * unit) * unit) @ step
        if len(sparse := np.flatnonzero(prior.absolute)):
            value -= (prior.absolute * unit)[sparse] @ cp.abs(step[sparse])
        return value, prior.support.step_constraints(0 * unit, unit, step)

    return Polyhedral.of(formula, len(unit))


def _inequalities(function: Polyhedral, basis: Sparse) -> tuple[Sparse, Array, Sparse]:
    """G and h for a function's constraints on basis·x, and the matrix that made G from its rows.

    Rows get a length of 1, and an equation becomes two inequalities.
    """
    rows = function.rows @ basis
    lengths = np.sqrt(rows.power(2).sum(axis=1))
    lengths[lengths == 0] = 1
    made = sp.diags_array(1 / lengths, format="csr")
    made = sp.vstack([-made[: function.equalities], made], format="csr")
    right = made @ function.right
    right[: 2 * function.equalities] -= SLIVER
    return made @ rows, right, made
