"""An interior-point method for a large `Polyhedral` function under a quadratic prior on a box.

    minimise  cost·x + ½ xᵀPx   subject to   Gx - h = surplus >= 0

General solvers stall on these at 10,000 variables. This is Mehrotra's predictor-corrector with
Gondzio's centrality correctors, on normal equations that keep dense rows and columns apart.
"""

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
from cvxbirl.optimise.normal_equations import NormalEquations
from cvxbirl.optimise.polyhedral import Polyhedral, checked
from cvxbirl.optimise.solvers import FAR

# A softness caps each row's weight in the normal equations, which would otherwise swamp the
# objective's own curvature. It acts on steps only, so the solution stays the same. A nearly linear
# program needs the second, which is too soft for some large ones to become feasible.
SOFTNESSES = (1e-9, 1e-7)
START = (1.0, 2.0)  # the first surpluses and multipliers; smaller surpluses triple the iterations
SLIVER = 1e-9  # units of room for a fixed weight, since the interior must not be empty
TO_BOUNDARY = 0.995  # the share of the longest step that is taken
CENTRING = (1e-3, 0.3)  # the range of the next mean product, as a share of the present one
CORRECTORS = 7  # the most in one step; each costs a solve, about a tenth of an iteration
CORRECTOR_REACH = 0.25  # how much longer a corrector tries to make the step
CENTRAL = 3  # products within this factor of their mean are left alone
LONG_STEP = 0.9  # a step of this length needs no corrector
SHORT_STEP = 0.5  # below this length, the primal and the dual step each go as far as they can
REFINEMENTS = 5  # the most rounds of iterative refinement; most steps need none
BALANCED = 1e-4  # an imbalance of this share of the complementarity needs no refinement
STALLED = 0.01  # a step of this length gains next to nothing
PATIENCE = 25  # steps that may stall, and late iterates that may fail their check
DIVERGED = 1e30  # a complementarity that only a program with no solution reaches


def maximise(target: Concave, function: Polyhedral, fills_in: bool = False) -> BoundedMaximum:
    """Stop at the first iterate at which the best value and the best bound so far meet."""
    best = None
    for answer in _answers(target, function, fills_in):
        lower = answer if best is None or answer.value > best.value else best
        upper = answer if best is None or answer.bound < best.bound else best
        best = target.answer(lower.weights, lower.value, upper.bound, upper.multipliers)
        if best.converged:
            break
    if best is None:
        raise SolverError("The interior-point method found no point that passed its check.")
    return best


def _answers(target: Concave, function: Polyhedral, fills_in: bool) -> Iterator[BoundedMaximum]:
    """The late iterates that are feasible, with their bounds, from one run for each softness."""
    unit = target.unit
    scales = function.scales(target.unit)
    program, lengths, size = _scaled(target, function)
    equations = NormalEquations(program.rows, program.quadratic, fills_in)
    for softness in SOFTNESSES:
        checks = 0
        for _, point in zip(target.trace.allowance(), iterates(program, equations, softness)):
            x = scales * point.x
            complementarity = size * (point.surplus @ point.multipliers)
            value = target.value(function.constant + function.gain @ x, x[-len(unit) :])
            target.trace.tick(value, complementarity)
            if complementarity > target.tolerance(value):
                continue
            multipliers = size * point.multipliers[: len(lengths)] / lengths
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
    """An iterate, or a step from one."""

    x: Array
    surplus: Array
    multipliers: Array

    def plus(self, step: "PrimalDual", primal: float = 1, dual: float = 1) -> "PrimalDual":
        """The point after these shares of a step's primal and dual parts."""
        return PrimalDual(
            self.x + primal * step.x,
            self.surplus + primal * step.surplus,
            self.multipliers + dual * step.multipliers,
        )

    def products(self, step: "PrimalDual", primal: float, dual: float) -> Array:
        """Each surplus times its multiplier, after these shares of a step."""
        return (self.surplus + primal * step.surplus) * (self.multipliers + dual * step.multipliers)

    def lengths(self, step: "PrimalDual") -> Array:
        """The longest primal and dual shares of the step, up to 1, that leave nothing negative."""
        falls = (step.surplus / self.surplus).min(), (step.multipliers / self.multipliers).min()
        return 1 / np.maximum(1, np.negative(falls))


def iterates(
    program: QuadraticProgram, equations: NormalEquations, softness: float
) -> Iterator[PrimalDual]:
    """Points that approach the solution, for as long as the arithmetic holds."""
    point = PrimalDual(0 * program.cost, *(np.full_like(program.right, each) for each in START))
    stalls = 0
    while 1 / DIVERGED < point.surplus @ point.multipliers < DIVERGED and stalls < PATIENCE:
        try:
            step = _Newton(program, point, equations, softness).step()
        except LinAlgError:
            return
        if not np.isfinite(step.x).all():
            return
        lengths = TO_BOUNDARY * point.lengths(step)
        if lengths.min() < STALLED:
            stalls += 1
        # Only equal lengths shrink a quadratic's imbalance evenly, but short steps need them apart.
        if lengths.min() >= SHORT_STEP:
            lengths[:] = lengths.min()
        point = point.plus(step, *lengths)
        yield point


class _Newton:
    """The optimality conditions, linearised at one point and factored."""

    def __init__(
        self,
        program: QuadraticProgram,
        point: PrimalDual,
        equations: NormalEquations,
        softness: float,
    ) -> None:
        self.program = program
        self.point = point
        self.softened = point.surplus + softness * point.multipliers
        self.solve = equations.factor(point.multipliers / self.softened)
        self.infeasibility = program.rows @ point.x - program.right - point.surplus
        self.imbalance = program.cost + self._imbalance(point)

    def step(self) -> PrimalDual:
        """Mehrotra's predictor and corrector, recentred and then refined."""
        point = self.point
        residuals = (self.infeasibility, self.imbalance)
        products = point.surplus * point.multipliers
        predictor = self._direction(-products, *residuals)
        primal, dual = point.lengths(predictor)
        progress = point.products(predictor, primal, dual).mean() / products.mean()
        aim = products.mean() * np.clip(progress**2, *CENTRING)
        second_order = primal * dual * predictor.surplus * predictor.multipliers
        corrector = self._direction(aim - products - second_order, *residuals)
        return self._refined(self._recentred(corrector, aim))

    def _direction(
        self, change: Array | float, infeasibility: Array | float, imbalance: Array | float
    ) -> PrimalDual:
        """The step that changes each surplus·multiplier by `change`, and clears both residuals."""
        _, surplus, multipliers = self.point
        pull = (change - multipliers * infeasibility) / self.softened
        in_x, in_multipliers = self.solve(pull, -imbalance)
        return PrimalDual(in_x, (change - surplus * in_multipliers) / multipliers, in_multipliers)

    def _recentred(self, step: PrimalDual, aim: float) -> PrimalDual:
        """Lengthen the step by pulling outlying products towards the aim."""
        point = self.point
        lengths = self.point.lengths(step)
        for _ in range(CORRECTORS):
            if lengths.min() > LONG_STEP:
                break
            products = point.products(step, *np.minimum(1, lengths + CORRECTOR_REACH))
            change = np.clip(products, aim / CENTRAL, aim * CENTRAL) - products
            trial = step.plus(self._direction(np.maximum(change, -CENTRAL * aim), 0, 0))
            longer = point.lengths(trial)
            if longer.prod() < lengths.prod():
                break
            step = trial
            lengths = longer
        return step

    def _refined(self, step: PrimalDual) -> PrimalDual:
        """Iterative refinement, against the imbalance that the step would really leave."""
        best = step
        least = np.inf
        for _ in range(REFINEMENTS + 1):
            left = self.imbalance + self._imbalance(step)
            if not np.abs(left).sum() < least:
                break
            best = step
            least = np.abs(left).sum()
            if least < BALANCED * (self.point.surplus @ self.point.multipliers):
                break
            step = step.plus(self._direction(0, 0, left))
        return best

    def _imbalance(self, point: PrimalDual) -> Array:
        """Px - Gᵀy: the gradient of the Lagrangian, less the cost."""
        return self.program.quadratic @ point.x - self.program.columns @ point.multipliers


def _scaled(target: Concave, function: Polyhedral) -> tuple[QuadraticProgram, Array, float]:
    """The program in units where x, each row and the mean multiplier are near 1.

    Also what each of f's rows, and the target, were divided by.
    """
    prior = target.prior
    unit = target.unit
    scales = function.scales(target.unit)
    rows = function.rows @ sp.diags_array(scales)
    lengths = np.sqrt(rows.power(2).sum(axis=1))
    lengths[lengths == 0] = 1
    step = sp.eye_array(len(scales), format="csr")[-len(unit) :]
    sliver = SLIVER * prior.support.is_fixed
    bounds = np.append(prior.support.low / unit - sliver, -prior.support.high / unit - sliver)
    box = sp.vstack([step, -step], format="csr")[bounds > -FAR]
    root = prior.root @ sp.diags_array(unit) @ step
    gain = target.link.beta * function.gain * scales + prior.gradient(0 * unit) * unit @ step
    size = np.abs(gain).sum() / len(lengths) or 1
    program = QuadraticProgram(
        -gain / size,
        (2 * root.T @ root / size).tocsr(),
        sp.vstack([sp.diags_array(1 / lengths) @ rows, box], format="csr"),
        np.append(function.right / lengths, bounds[bounds > -FAR]),
    )
    return program, lengths, size
