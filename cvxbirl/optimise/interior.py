"""An interior-point method for programs with one large sparse block and a thin dense border.

    minimise cost·x + ½ xᵀPx   subject to   Gx >= h (sparse rows)  and  Fx >= f (a few dense rows)

General solvers stall on these at 10,000 states. This one factors only the sparse block of the
normal equations, and takes the last `border` variables and the dense rows by a Schur complement.
It is Mehrotra's predictor-corrector with Gondzio's centrality correctors.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.linalg import LinAlgError, cho_factor, cho_solve, lu_factor, lu_solve

from cvxbirl.numerics.arrays import Array, Sparse, with_data
from cvxbirl.numerics.factor import Factoriser, Solve

# Caps each row's weight in the normal equations, which would otherwise swamp the objective's own
# curvature. It acts on steps only, so the solution stays the same.
SOFTNESS = 1e-11


@dataclass(frozen=True, eq=False)
class BorderedProgram:
    cost: Array
    quadratic: Sparse  # P
    sparse_rows: Sparse  # G
    dense_rows: Array  # F
    floors: Array  # h, then f
    border: int
    fills_in: bool  # the block's factors would be full, so LAPACK finds them far faster


def iterates(program: BorderedProgram, limit: int) -> Iterator[tuple[Array, Array, float]]:
    """Yield x, the multipliers and their complementarity, until the caller is content."""
    rows = sp.vstack([program.sparse_rows, sp.csr_array(program.dense_rows)], format="csr")
    columns, normal = rows.T.tocsr(), _NormalEquations(program)
    x, (slack, dual) = np.zeros(rows.shape[1]), np.full((2, rows.shape[0]), 10.0)
    for _ in range(limit):
        mu = slack @ dual / len(slack)
        solve = normal.factor(dual / (slack + SOFTNESS * dual))
        infeasible = rows @ x - program.floors - slack
        unbalanced = program.cost + program.quadratic @ x - columns @ dual
        state = _State(rows, columns, program.quadratic, solve, slack, dual)
        _, d_slack, d_dual = state.direction(-slack * dual, infeasible, unbalanced)
        primal, dual_length = _length(slack, d_slack), _length(dual, d_dual)
        reached = (slack + primal * d_slack) @ (dual + dual_length * d_dual) / len(slack)
        aim = mu * np.clip((reached / mu) ** 2, 1e-3, 0.3)
        centring = aim - slack * dual - primal * dual_length * d_slack * d_dual
        move = state.direction(centring, infeasible, unbalanced)
        d_x, d_slack, d_dual = state.refined(state.recentred(move, aim), unbalanced)
        if not np.isfinite(d_x).all():
            return
        primal, dual_length = 0.995 * _length(slack, d_slack), 0.995 * _length(dual, d_dual)
        if (
            min(primal, dual_length) > 0.5
        ):  # only equal lengths shrink a quadratic's imbalance evenly
            primal = dual_length = min(primal, dual_length)
        x, slack, dual = x + primal * d_x, slack + primal * d_slack, dual + dual_length * d_dual
        yield x, dual, float(slack @ dual)
        if not 1e-30 < slack @ dual < 1e30:
            return


Move = tuple[Array, Array, Array]  # in x, the slacks and the multipliers


@dataclass(frozen=True, eq=False)
class _State:
    rows: Sparse
    columns: Sparse
    quadratic: Sparse
    solve: Callable[[Array], Array]
    slack: Array
    dual: Array

    def direction(
        self, centring: Array, infeasible: Array | float, unbalanced: Array | float
    ) -> Move:
        """The Newton step that changes each slack·dual by `centring` and clears both residuals."""
        soft = self.slack + SOFTNESS * self.dual
        d_x = self.solve(self.columns @ ((centring - self.dual * infeasible) / soft) - unbalanced)
        d_rows = self.rows @ d_x + infeasible
        d_dual = (centring - self.dual * d_rows) / soft
        return d_x, d_rows + SOFTNESS * d_dual, d_dual

    def refined(self, move: Move, unbalanced: Array) -> Move:
        """Iterative refinement, against the imbalance that the step would really leave."""
        best, least = move, np.inf
        for _ in range(6):
            left = unbalanced + self.quadratic @ move[0] - self.columns @ move[2]
            size = np.abs(left).sum()
            if not size < least:
                break
            best, least = move, size
            if size < 1e-4 * (self.slack @ self.dual):
                break
            move = _sum(move, self.direction(0 * self.slack, 0, left))
        return best

    def recentred(self, move: Move, aim: float) -> Move:
        """Lengthen the step by pulling outlying products towards the aim."""
        lengths = self._lengths(move)
        for _ in range(4):
            if lengths.min() > 0.9:
                break
            primal, dual = np.minimum(1, lengths + 0.25)
            products = (self.slack + primal * move[1]) * (self.dual + dual * move[2])
            pull = np.maximum(np.clip(products, aim / 10, aim * 10) - products, -10 * aim)
            trial = _sum(move, self.direction(pull, 0, 0))
            longer = self._lengths(trial)
            if longer.prod() < 1.02 * lengths.prod():
                break
            move, lengths = trial, longer
        return move

    def _lengths(self, move: Move) -> Array:
        return np.array([_length(self.slack, move[1]), _length(self.dual, move[2])])


class _NormalEquations:
    """Solves with P + GᵀDG + FᵀDF, for a new diagonal D at each iteration."""

    def __init__(self, program: BorderedProgram) -> None:
        self.program = program
        self.factoriser = _full_factors if program.fills_in else Factoriser()
        self.split = split = len(program.cost) - program.border
        self.inner, self.outer = program.sparse_rows[:, :split], program.sparse_rows[:, split:]
        self.inner_t, self.outer_t = self.inner.T.tocsr(), self.outer.T.tocsr()
        self.inner_quadratic = program.quadratic[:split, :split]

    def factor(self, scaling: Array) -> Callable[[Array], Array]:
        program, split = self.program, self.split
        dense, border = program.dense_rows, program.border
        weighted = with_data(self.inner_t, self.inner_t.data * scaling[self.inner_t.indices])
        block = weighted @ self.inner + self.inner_quadratic
        # The ridge gives a pivot to a weight that nothing constrains.
        solve = self.factoriser(block + sp.diags_array(1e-16 * block.diagonal() + 1e-30))
        edge = np.hstack([(weighted @ self.outer).toarray(), dense[:, :split].T])
        weighted = with_data(self.outer_t, self.outer_t.data * scaling[self.outer_t.indices])
        corner = (weighted @ self.outer + program.quadratic[split:, split:]).toarray()
        corner += np.diag(1e-16 * corner.diagonal() + 1e-30)
        corner = np.block(
            [[corner, dense[:, split:].T], [dense[:, split:], -np.diag(1 / scaling[-len(dense) :])]]
        )
        through = solve(edge)
        schur = corner - edge.T @ through

        def solve_all(right: Array) -> Array:
            inner = solve(right[:split])
            outer = np.linalg.solve(
                schur, np.append(right[split:], np.zeros(len(dense))) - inner @ edge
            )
            return np.append(inner - through @ outer, outer[:border])

        return solve_all


def _full_factors(matrix: Sparse) -> Solve:
    try:
        factors = cho_factor(matrix.toarray(order="F"), overwrite_a=True, check_finite=False)
    except LinAlgError:  # rounding has made a pivot negative
        lu = lu_factor(matrix.toarray(order="F"), overwrite_a=True, check_finite=False)
        return partial(lu_solve, lu, check_finite=False)
    return partial(cho_solve, factors, check_finite=False)


def _length(point: Array, direction: Array) -> float:
    """The longest step up to 1 that keeps the point non-negative."""
    return 1 / max(1.0, -float((direction / point).min()))


def _sum(one: Move, other: Move) -> Move:
    return one[0] + other[0], one[1] + other[1], one[2] + other[2]
