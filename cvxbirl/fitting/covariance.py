"""The covariance of a maximum-likelihood or MAP estimate, on the constraints that hold there.

With P the prior's precision, H minus the Hessian, and O and C the outer products of the scores of
the decisions and of whole trajectories, the three kinds are

    scores: (O + P)⁻¹      hessian: (H + P)⁻¹      clustered: (H + P)⁻¹ (C + P) (H + P)⁻¹.

The last stays right when a trajectory's decisions are correlated, as when people's tastes differ.
The default takes it if it is larger than chance explains. But few trajectories could not show
that, so among few it takes whichever gives the wider intervals.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.objectives import Point
from cvxbirl.likelihoods.scores import Scores
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Product, Symmetric
from cvxbirl.optimise.curvature import ProductCurvature
from cvxbirl.optimise.target import Space
from cvxbirl.results.uncertainty import FALSE_ALARM, Covariance, exceeds_chance, multiplier

KINDS = ("auto", "scores", "hessian", "clustered")
# "auto" becomes "tuned" under a tuned prior, since few data leave the scores' product too small.
UNLESS_CLUSTERED = {"auto": "scores", "tuned": "hessian"}
# Trajectories. With fewer, the test misses too much. With two, Student's t is too wide to use.
FEW_TRAJECTORIES = range(3, 30)
SINGULAR = 1e-11  # an eigenvalue below this share of the largest is zero
TINY = 1e-300
LEAST_INFORMATION = 1e-3  # for each observation, in x, if the largest is less
SOLVE_ACCURACY, SOLVE_ITERATIONS, SOLVED = 1e-7, 5000, 1e-4


class DenseInverses:
    """Products with (matrix + P)⁻¹ in the weights, within the span of `free` (K, F), in x."""

    def __init__(self, space: Space, free: Array, observations: float) -> None:
        self.free, self.observations = free, observations
        self._basis = free / space.spread[:, None]
        self._precision = self._basis.T @ (space.density.precision @ self._basis)

    def __call__(self, matrix: Symmetric) -> Product:
        own, floor = self._restricted(matrix)
        eigenvalues, axes = np.linalg.eigh(own + self._precision)
        axes = self._basis @ axes
        inverse = (axes / np.where(eigenvalues > floor, eigenvalues, np.inf)) @ axes.T
        return lambda vectors: inverse @ vectors

    def uninformed(self, matrix: Symmetric) -> Array:
        """The directions in x that the matrix does not see, or where it is no maximum."""
        own, floor = self._restricted(matrix)
        alone, alone_axes = np.linalg.eigh(own)
        together, axes = np.linalg.eigh(own + self._precision)
        unseen, saddle = alone_axes[:, np.abs(alone) <= floor], axes[:, together < -floor]
        return self.free @ np.hstack([unseen, saddle])

    def _restricted(self, matrix: Symmetric) -> tuple[Array, float]:
        own = self._basis.T @ matrix.dense @ self._basis
        largest = np.abs(own).max(initial=LEAST_INFORMATION * self.observations)
        return own, SINGULAR * largest


def covariance(
    kind: str,
    point: Point,
    space: Space,
    inverse: Callable[[Symmetric], Product],
    gradients: Array,
    shift: Array,
) -> Covariance:
    """Of the functions with these (m, K) gradients, at weights `shift` short of the point's."""
    scores = point.scores
    assert scores is not None
    bias = np.outer(gradients @ shift, gradients @ shift)
    unclustered = UNLESS_CLUSTERED.get(kind, kind)
    if kind != "clustered":
        matrix = point.information if unclustered == "hessian" else scores.outer_product
        plain = gradients @ inverse(matrix)(gradients.T)
        if kind == unclustered:
            return Covariance(plain + bias, kind)
    groups = scores.copies.sum()
    if groups < 2:
        unknown = Covariance(np.full_like(bias, np.nan), kind)
        return unknown if kind == "clustered" else Covariance(plain + bias, unclustered)
    bread, meat = inverse(point.information)(gradients.T), scores.clustered_outer_product
    scatter = bread.T @ ((meat.dense if len(gradients) == len(bread) else meat) @ bread)
    scatter *= groups / (groups - 1)
    held = space.density.root @ bread
    found = Covariance(scatter + 2 * held.T @ held, "clustered", groups - 1)
    if kind != "clustered":
        lengths = np.linalg.norm(gradients / space.spread, axis=1)
        found = default_of(Covariance(plain, unclustered), found, scatter, lengths, are_few(scores))
    return replace(found, matrix=found.matrix + bias)


def are_few(scores: Scores) -> bool:
    """Whether there are too few trajectories to test for clustering, and any has two decisions."""
    groups = scores.copies.sum()
    return round(groups) in FEW_TRAJECTORIES and round(scores.counts.sum()) > round(groups)


def default_of(
    plain: Covariance, clustered: Covariance, scatter: Array, lengths: Array, few: bool
) -> Covariance:
    """The choice of errors="auto".

    Args:
        scatter: the part of the clustered matrix that comes from the data, and not the prior.
        lengths: of the functions' gradients in x, to tell a variance of zero from a small one.
    """
    in_x = np.nan_to_num(plain.matrix.diagonal() / np.where(lengths > 0, lengths, 1) ** 2)
    tested = in_x > SINGULAR * in_x.max(initial=0)
    if not tested.any() or np.isnan(clustered.matrix).any():
        return plain
    variances, wider = plain.matrix.diagonal()[tested], clustered.matrix.diagonal()[tested]
    correlations = plain.matrix[np.ix_(tested, tested)] / np.sqrt(np.outer(variances, variances))
    tests = np.linalg.matrix_rank(correlations, SINGULAR, hermitian=True)  # copies count once
    # The prior's part of a variance is known, which adds degrees of freedom (Satterthwaite).
    estimated = (scatter.diagonal()[tested] / wider.clip(TINY)).max()
    degrees = np.floor(clustered.degrees / max(estimated, SINGULAR) ** 2 + SINGULAR)
    is_shown = exceeds_chance((wider / variances).max(), clustered.degrees, tests)
    if few and (is_shown or (wider * widening(degrees) > variances).any()):
        return Covariance(_envelope(plain, clustered), "clustered", degrees)
    return replace(clustered, degrees=degrees) if is_shown else plain


def widening(degrees: float) -> float:
    """The factor on a variance by which a normal 95% interval becomes as wide as Student's."""
    return (multiplier(1 - FALSE_ALARM, degrees) / multiplier(1 - FALSE_ALARM, np.inf)) ** 2


def _envelope(one: Covariance, other: Covariance) -> Array:
    """A matrix that is at least both: on the axes that they share, the larger of the two."""
    total = one.matrix + other.matrix
    if np.isnan(total).any():
        return other.matrix
    scale = np.sqrt(total.diagonal().clip(TINY))
    sizes, axes = np.linalg.eigh(total / np.outer(scale, scale))
    axes, sizes = axes[:, sizes > SINGULAR], np.sqrt(sizes[sizes > SINGULAR])
    whitening = axes / sizes / scale[:, None]
    shares, turned = np.linalg.eigh(whitening.T @ one.matrix @ whitening)
    root = (scale[:, None] * axes * sizes) @ turned * np.sqrt(np.maximum(shares, 1 - shares))
    return root @ root.T * np.outer(total.diagonal() > 0, total.diagonal() > 0)


def covariance_by_products(
    kind: str,
    likelihood: Likelihood,
    problem: Problem,
    space: Space,
    weights: Array,
    shift: Array,
    gradients: Array,
) -> Covariance:
    """With very many weights, each function costs a solve by conjugate gradients."""
    point = likelihood.objective(problem).at(weights)  # type: ignore[attr-defined]
    inverse = partial(inverse_by_products, point, space)
    return covariance(kind, point, space, inverse, gradients, shift)


def inverse_by_products(point: Point, space: Space, matrix: Symmetric) -> Product:
    """Products with (matrix + P)⁻¹, which are NaN where conjugate gradients fail."""
    curvature, spread = ProductCurvature(space, matrix, point.curvature), space.spread[:, None]
    curvature.accuracy, curvature.iterations = SOLVE_ACCURACY, SOLVE_ITERATIONS

    def solve(vectors: Array) -> Array:
        right = space.visible(vectors / spread)
        solution = curvature.solve(right, SINGULAR)
        missed = np.linalg.norm(curvature @ solution - right, axis=0)
        solved = missed <= SOLVED * np.linalg.norm(right, axis=0)
        return np.where(solved, solution, np.nan) / spread

    return solve
