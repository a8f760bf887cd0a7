"""Axes along which the posterior is about a standard normal, so that one step size suits them all.

The first come from the curvature at the mode. That can mislead: Q* bends only between optimality
regions, and a bound has no curvature at all. So warm-up replaces it by the Fisher information
averaged over draws, and corrects that by the draws' covariance C and their gradients' G. The
covariance that best matches both is the geometric mean of C and G⁻¹ (Seyboldt, Carlson and
Carpenter), in which much of their sampling noise cancels.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import solve_triangular

from cvxbirl.likelihoods.objectives import Point
from cvxbirl.numerics.arrays import Array
from cvxbirl.sampling.nuts import Stretch
from cvxbirl.sampling.target import LogPosterior

WIDEST = 10.0  # in log-odds: the spread assumed where the prior gives none
TOUCHING = 1e-3  # in log-odds: a mode this near a face of the boundary is on it
TRUST = 1.0  # the averaged curvature counts as this many draws for each weight
TINY = 1e-150  # keeps a divisor, and its square, above zero
LEAST_EIGENVALUE = 1e-15  # as a share of the largest; less is rounding


def axes_at_mode(target: LogPosterior, mode: Array, point: Point) -> Array:
    """(K, F). A face counts by its distance or, if the mode is on it, by the slope against it."""
    boundary = target.boundary
    slope = point.gradient + target.prior.gradient(mode)
    normals = boundary.normals @ target.free
    lengths = np.linalg.norm(normals, axis=1).clip(TINY)
    gaps = (boundary.room - boundary.normals @ mode) / lengths
    normals = normals / lengths[:, None]
    nearness = np.where(
        gaps > TOUCHING, 1 / gaps.clip(TOUCHING), (normals @ (slope @ target.free)).clip(0)
    )
    return _whitening(target, point.curvature.dense, nearness[:, None] * normals)


def adapted_axes(target: LogPosterior, old: Array, stretches: Sequence[Stretch]) -> Array:
    """(K, F), from a stretch of each chain's warm-up along the old axes."""
    weights = np.vstack([stretch.weights for stretch in stretches])
    boundary = target.boundary
    # For an exponential tail against a face, the mean square gap is twice the variance.
    gaps = np.sqrt(np.mean((boundary.room - weights @ boundary.normals.T) ** 2, axis=0) / 2)
    gaps = gaps.clip(TINY)
    normals = boundary.normals @ target.free / gaps[:, None]
    axes = _whitening(target, np.mean([stretch.fisher for stretch in stretches], axis=0), normals)
    moves = np.vstack([stretch.weights - stretch.weights.mean(axis=0) for stretch in stretches])
    spread = target.spread[:, None]
    moves = np.linalg.lstsq(axes * spread, moves.T * spread)[0].T
    slopes = np.vstack([stretch.slopes * ~stretch.steep[:, None] for stretch in stretches])
    slopes = slopes @ np.linalg.lstsq(old * spread, axes * spread)[0]
    pushes = boundary.normals @ axes / gaps[:, None]
    unit = TRUST * axes.shape[1] * np.eye(axes.shape[1])
    covariance = moves.T @ moves + unit
    precision = slopes.T @ slopes + len(slopes) * pushes.T @ pushes + unit
    root = _apply(np.sqrt, precision)
    inverse_root = _apply(lambda x: x**-0.5, precision)
    return axes @ inverse_root @ _apply(lambda x: x**0.25, root @ covariance @ root)


def _whitening(target: LogPosterior, fisher: Array, faces: Array) -> Array:
    """Axes, (K, F), in which the precision of likelihood, prior and faces is the identity.

    They come from the roots of each part's precision, since the sum would lose half the digits.
    """
    prior = target.prior
    free = target.free
    ball = target.boundary.ball
    roots = [
        _apply(np.sqrt, free.T @ fisher @ free),
        np.sqrt(2) * (prior.root @ free),
        prior.absolute[:, None] * free / np.sqrt(2),  # a Laplace variance is 2 scale²
        (target.unpenalised * target.spread[:, None] ** 2).T @ free / WIDEST,
        faces,
    ]
    if ball:  # in which each weight is about 1/K
        roots.append(len(free) * ball[1] @ free / np.sqrt(2))
    triangle = np.linalg.qr(np.vstack(roots), mode="r")
    return solve_triangular(triangle, free.T, trans="T").T


def _apply(function: Callable[[Array], Array], matrix: Array) -> Array:
    """A function of a positive semidefinite matrix."""
    eigenvalues, axes = np.linalg.eigh(matrix)
    return (axes * function(eigenvalues.clip(LEAST_EIGENVALUE * eigenvalues.max()))) @ axes.T
