"""The curvature H of a target's quadratic model, in x, and solves with H + damping·I.

H is minus the Hessian of the function and its density together where that is positive
semidefinite, and otherwise uses the function's stand-in.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.numerics.symmetric import Product, Symmetric
from cvxbirl.optimise.space import WeightSpace
from cvxbirl.optimise.target import Evaluation, Target

NEGATIVE = 1e-10  # a negative eigenvalue beyond this share of the largest is no rounding
POWELL = 0.7  # the most of its curvature along a step that one BFGS update may take away
CG_ACCURACY = 1e-3  # a truncated solve is still a direction of ascent
CG_ITERATIONS = 500  # the most in one solve


class Curvature(Protocol):
    """Products with H, and solves with H + damping·I."""

    def __matmul__(self, vectors: Array) -> Array: ...

    def solve(self, right: Array, damping: float) -> Array:
        """For (K, m) right-hand sides."""


def curvature_at(target: Target, point: Evaluation) -> Curvature:
    """H at a point, written out or by its products, as the target asks."""
    if target.dense:
        return DenseCurvature.at(target, point)
    return ProductCurvature(target, point.information, point.curvature)


@dataclass(frozen=True, eq=False)
class DenseCurvature:
    """H by its eigenvalues and eigenvectors."""

    eigenvalues: Array
    axes: Array

    @classmethod
    def of(cls, matrix: Array) -> "DenseCurvature":
        """From a symmetric matrix, with negative curvature taken as positive."""
        eigenvalues, axes = np.linalg.eigh(matrix)
        return cls(np.abs(eigenvalues), axes)

    @classmethod
    def at(cls, target: Target, point: Evaluation) -> "DenseCurvature":
        """From the Hessian at a point, or from its stand-in if that is indefinite."""
        eigenvalues, axes = np.linalg.eigh(_with_density(target, point.information))
        if eigenvalues[0] < -NEGATIVE * eigenvalues[-1]:
            return cls.of(_with_density(target, point.curvature))
        return cls(np.abs(eigenvalues), axes)

    def __matmul__(self, vectors: Array) -> Array:
        return (self.axes * self.eigenvalues) @ (self.axes.T @ vectors)

    def solve(self, right: Array, damping: float) -> Array:
        return (self.axes / (self.eigenvalues + damping)) @ (self.axes.T @ right)

    def root(self, damping: float) -> Array:
        """A matrix R with RᵀR = H + damping·I."""
        return (self.axes * np.sqrt(self.eigenvalues + damping)).T

    def flattened(self, move: Array, fall: Array) -> "DenseCurvature":
        """A damped BFGS update, if the gradient fell less over this move than H foretold."""
        foretold_fall = self @ move
        foretold = move @ foretold_fall
        seen = move @ fall
        if not 0 < foretold > seen:
            return self
        share = min(1, POWELL * foretold / (foretold - seen))
        fall = share * fall + (1 - share) * foretold_fall
        added = np.outer(fall, fall) / (move @ fall)
        removed = np.outer(foretold_fall, foretold_fall) / foretold
        return DenseCurvature.of(self @ np.eye(len(move)) + added - removed)


def _with_density(target: Target, matrix: Symmetric) -> Array:
    """The matrix in x, plus the density's curvature."""
    scale = np.outer(target.spread, target.spread)
    total = target.visible(target.visible(matrix.dense / scale).T)
    # Stiffness keeps rounding from moving the weights where nothing else holds them.
    held = np.diag(1.0 * ~target.movable)
    if not target.density.root.nnz and not _has_bounds(target):
        held += target.movable_null @ target.movable_null.T
    total += np.abs(total).max() * held
    if target.density.root.nnz:
        movable = np.outer(target.movable, target.movable)
        total += movable * target.density.precision.toarray() / scale
    return total


def _has_bounds(target: Target) -> bool:
    """Whether the prior has limits or corners on any weight that it does not fix."""
    density = target.density
    movable = target.movable
    bounds = np.append(density.support.low[movable], density.support.high[movable])
    return not density.is_boxed_quadratic or bool(np.isfinite(bounds).any())


class ProductCurvature:
    """H by its products. Solves are by conjugate gradients."""

    def __init__(self, space: WeightSpace, matrix: Symmetric, stand_in: Symmetric) -> None:
        self.space = space
        self.matrix = matrix
        self.stand_in = stand_in  # takes its place if it proves indefinite
        self.accuracy = CG_ACCURACY
        self.iterations = CG_ITERATIONS
        self._shrink = (space.movable / space.spread)[:, None]
        self._root = space.density.root
        self._root_transposed = self._root.T
        self._damping = 0.0  # of the first solve, which the preconditioner is made for

    def __matmul__(self, vectors: Array) -> Array:
        weights = vectors.reshape(len(vectors), -1) * self._shrink
        product = self.matrix @ weights + 2 * (self._root_transposed @ (self._root @ weights))
        return (product * self._shrink).reshape(vectors.shape)

    def solve(self, right: Array, damping: float) -> Array:
        self._damping = self._damping or damping
        solution = self._conjugate_gradients(right, damping)
        if solution is None:
            self.matrix = self.stand_in
            return self.solve(right, damping)
        return solution

    def _conjugate_gradients(self, right: Array, damping: float) -> Array | None:
        """For all columns at once, so that they share each product. None if H is indefinite."""
        solution = np.zeros(right.shape)
        residual = right.copy()
        direction = self._preconditioned(residual)
        size = first = np.sum(residual * direction, axis=0)
        for _ in range(self.iterations):
            going = size > self.accuracy**2 * first
            if not going.any():
                break
            image = self @ direction + damping * direction
            along = np.sum(direction * image, axis=0)
            if (along[going] < 0).any() and self.matrix is not self.stand_in:
                return None
            going &= along > 0
            length = np.divide(size, along, out=np.zeros(len(size)), where=going)
            solution += length * direction
            residual -= length * image
            steepest = self._preconditioned(residual)
            before = size
            size = going * np.sum(residual * steepest, axis=0)
            direction = steepest + size / np.where(going, before, 1) * direction
        return solution

    def _preconditioned(self, vectors: Array) -> Array:
        if self._inverse is None:
            return vectors.copy()
        grow = (self.space.spread * self.space.movable)[:, None]
        return grow * self._inverse(grow * vectors)

    @cached_property
    def _inverse(self) -> Product | None:
        """The preconditioner in the weights, if either matrix offers one."""
        damping = sp.diags_array(self._damping * self.space.spread**2)

        def shift() -> Sparse:
            return self.space.density.precision + damping

        return self.matrix.preconditioner(shift) or self.stand_in.preconditioner(shift)
