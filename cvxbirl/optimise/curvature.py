"""One step of the ascent: the best move under a curvature and a few gradients.

All is in scaled coordinates, where a unit of each weight moves the advantages equally.
"""

from typing import Any

import numpy as np
from scipy.optimize import nnls
from scipy.sparse.linalg import LinearOperator, cg

from cvxbirl.numerics.arrays import Array, Sparse


class DenseCurvature:
    """Minus the Hessian if it and the prior's precision are concave together, else its stand-in."""

    def __init__(self, exact: Array, safe: Any, precision: Array) -> None:
        self.own = (exact + exact.T) / 2
        bends, self.axes = np.linalg.eigh(self.own + precision)
        if bends[0] < -1e-10 * bends[-1]:
            self.own = safe()
            bends, self.axes = np.linalg.eigh((self.own + self.own.T) / 2 + precision)
        self.bends = np.abs(bends)

    def __matmul__(self, vectors: Array) -> Array:
        return (self.axes * self.bends) @ (self.axes.T @ vectors)

    def solve(self, right: Array, damping: float) -> Array:
        return (self.axes / (self.bends + damping)) @ (self.axes.T @ right)

    def soften(self, step: Array, fall: Array) -> None:
        """A BFGS update, if the gradient fell less over this step than the curvature foretold."""
        bend = self @ step
        foretold, seen = step @ bend, step @ fall
        if 0 < foretold > seen:
            share = min(1, 0.7 * foretold / (foretold - seen))  # Powell's damping
            fall = share * fall + (1 - share) * bend
            change = np.outer(fall, fall) / (step @ fall) - np.outer(bend, bend) / foretold
            bends, self.axes = np.linalg.eigh(self @ np.eye(len(step)) + change)
            self.bends = np.abs(bends)

    def root(self, damping: float) -> Array:
        return (self.axes * np.sqrt(self.bends + damping)).T


class OperatorCurvature:
    """The same, known only through products. Solves are by conjugate gradients."""

    def __init__(self, exact: Any, safe: Any, precision: Sparse) -> None:
        self.own, self.safe, self.precision = exact, safe, precision

    def __matmul__(self, vectors: Array) -> Array:
        return self.own @ vectors + self.precision @ vectors

    def solve(self, right: Array, damping: float) -> Array:
        return np.column_stack([self._solve(column, damping) for column in right.T])

    def _solve(self, right: Array, damping: float) -> Array:
        def apply(vector: Array) -> Array:
            product = self @ vector + damping * vector
            if vector @ product < 0 and self.safe is not None:
                raise _Indefinite
            return product

        try:
            # A truncated solve is still a direction of ascent.
            return cg(
                LinearOperator(self.own.shape, apply, dtype=float), right, rtol=1e-3, maxiter=500
            )[0]
        except _Indefinite:
            self.own, self.safe = self.safe(), None
            return self._solve(right, damping)


class _Indefinite(Exception):
    pass


def free_step(
    curvature: Any, damping: float, slopes: Array, errors: Array
) -> tuple[Array, float, Array]:
    """Maximise min_j(errors_j + slopes_j·d) - ½ dᵀ(H + damping)d: d, the gain and the shares."""
    moves = curvature.solve(slopes.T, damping)
    gram = slopes @ moves
    shares = _shares((gram + gram.T) / 2, errors)
    return moves @ shares, float(shares @ gram @ shares / 2 + shares @ errors), shares


def _shares(gram: Array, errors: Array) -> Array:
    """The dual: minimise ½ θᵀGθ + errors·θ over the simplex, as non-negative least squares."""
    if len(errors) == 1:
        return np.ones(1)
    # Lawson and Hanson's least-distance form. It is exact as `heavy` grows beside the gain.
    heavy = 1e3 * max((np.abs(gram.diagonal()) / 2 + errors).min(), 1e-300)
    lengths = np.sqrt(np.abs(gram.diagonal())) + 1e-300
    bends, axes = np.linalg.eigh(gram / lengths / lengths[:, None])
    root = np.sqrt(bends.clip(0))[:, None] * axes.T * lengths / np.sqrt(heavy)
    matrix = np.vstack([root, np.ones(len(errors)), 1 - errors / heavy]).clip(-1e100, 1e100)
    lengths = np.linalg.norm(matrix, axis=0)
    shares = nnls(matrix / lengths, np.eye(len(matrix))[-1], maxiter=100 * len(errors))[0] / lengths
    return shares / shares.sum()
