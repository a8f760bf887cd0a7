"""The curvature H of a target's quadratic model, in x, and solves with H + damping·I.

H is minus the Hessian of the function and its density together where that is positive
semidefinite, and otherwise uses the function's stand-in.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg

from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Product, Symmetric
from cvxbirl.optimise.target import Evaluation, Target

NEGATIVE = 1e-10  # a negative eigenvalue beyond this share of the largest is no rounding
POWELL = 0.7  # the most of its curvature along a step that one BFGS update may take away
CG_ACCURACY = 1e-3  # a truncated solve is still a direction of ascent
CG_ITERATIONS = 500


class Curvature(Protocol):
    def __matmul__(self, vectors: Array) -> Array: ...

    def solve(self, right: Array, damping: float) -> Array:
        """For (K, m) right-hand sides."""


def curvature_at(target: Target, point: Evaluation) -> Curvature:
    return DenseCurvature.at(target, point) if target.dense else ProductCurvature(target, point)


@dataclass(frozen=True, eq=False)
class DenseCurvature:
    """H by its eigenvalues and eigenvectors."""

    eigenvalues: Array
    axes: Array

    @classmethod
    def of(cls, matrix: Array) -> "DenseCurvature":
        eigenvalues, axes = np.linalg.eigh(matrix)
        return cls(np.abs(eigenvalues), axes)

    @classmethod
    def at(cls, target: Target, point: Evaluation) -> "DenseCurvature":
        eigenvalues, axes = np.linalg.eigh(_with_density(target, point.information))
        if eigenvalues[0] < -NEGATIVE * eigenvalues[-1]:
            return cls.of(_with_density(target, point.curvature))
        return cls(np.abs(eigenvalues), axes)

    def __matmul__(self, vectors: Array) -> Array:
        return (self.axes * self.eigenvalues) @ (self.axes.T @ vectors)

    def solve(self, right: Array, damping: float) -> Array:
        return (self.axes / (self.eigenvalues + damping)) @ (self.axes.T @ right)

    def root(self, damping: float) -> Array:
        return (self.axes * np.sqrt(self.eigenvalues + damping)).T

    def flattened(self, move: Array, fall: Array) -> "DenseCurvature":
        """A damped BFGS update, if the gradient fell less over this move than H foretold."""
        foretold_fall = self @ move
        foretold, seen = move @ foretold_fall, move @ fall
        if not 0 < foretold > seen:
            return self
        share = min(1, POWELL * foretold / (foretold - seen))
        fall = share * fall + (1 - share) * foretold_fall
        added = np.outer(fall, fall) / (move @ fall)
        removed = np.outer(foretold_fall, foretold_fall) / foretold
        return DenseCurvature.of(self @ np.eye(len(move)) + added - removed)


def _with_density(target: Target, matrix: Symmetric) -> Array:
    scale = np.outer(target.spread, target.spread)
    total = target.visible(target.visible(matrix.dense / scale).T)
    # Stiffness keeps rounding from moving the weights where nothing else holds them.
    held = np.diag(1.0 * ~target.movable)
    if not target.density.root.nnz and not _has_bounds(target):
        held += target.idle @ target.idle.T
    total += np.abs(total).max() * held
    if target.density.root.nnz:
        movable = np.outer(target.movable, target.movable)
        total += movable * target.density.precision.toarray() / scale
    return total


def _has_bounds(target: Target) -> bool:
    density, movable = target.density, target.movable
    bounds = np.append(density.low[movable], density.high[movable])
    return not density.is_boxed_quadratic or bool(np.isfinite(bounds).any())


class ProductCurvature:
    """H by its products. Solves are by conjugate gradients."""

    def __init__(self, target: Target, point: Evaluation) -> None:
        self.target, self.point, self.matrix = target, point, point.information
        self._damping = 0.0  # of the first solve, which the preconditioner is made for

    def __matmul__(self, vectors: Array) -> Array:
        root = self.target.density.root
        weights = vectors.reshape(len(vectors), -1) * self._shrink
        product = self.matrix @ weights + 2 * (self._root_transposed @ (root @ weights))
        return (product * self._shrink).reshape(vectors.shape)

    def solve(self, right: Array, damping: float) -> Array:
        self._damping = self._damping or damping
        try:
            return np.column_stack([self._solve(column, damping) for column in right.T])
        except _Indefinite:
            self.matrix = self.point.curvature
            return self.solve(right, damping)

    def _solve(self, right: Array, damping: float) -> Array:
        def product(vector: Array) -> Array:
            image = self @ vector + damping * vector
            if vector @ image < 0 and self.matrix is not self.point.curvature:
                raise _Indefinite
            return image

        def precondition(vector: Array) -> Array:
            if self._inverse is None:
                return vector
            grow = self.target.spread * self.target.movable
            return grow * self._inverse((grow * vector)[:, None])[:, 0]

        shape = (len(right), len(right))
        system, inverse = (LinearOperator(shape, f, dtype=float) for f in (product, precondition))
        return cg(system, right, rtol=CG_ACCURACY, maxiter=CG_ITERATIONS, M=inverse)[0]

    @cached_property
    def _shrink(self) -> Array:
        return (self.target.movable / self.target.spread)[:, None]

    @cached_property
    def _root_transposed(self) -> sp.csc_array:
        return self.target.density.root.T

    @cached_property
    def _inverse(self) -> Product | None:
        target = self.target
        damping = sp.diags_array(self._damping * target.spread**2)
        return self.matrix.preconditioner(lambda: target.density.precision + damping)


class _Indefinite(Exception):
    pass
