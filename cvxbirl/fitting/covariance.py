"""The covariance of a maximum-likelihood or MAP estimate, on the constraints that hold there.

With P the prior's precision, H minus the Hessian, and O and C the outer products of the scores of
the decisions and of whole trajectories, the three kinds are

    scores: (O + P)⁻¹      hessian: (H + P)⁻¹      clustered: (H + P)⁻¹ (C + P) (H + P)⁻¹.

The last stays right when a trajectory's decisions are correlated, as when people's tastes differ.
The default takes it if it is larger than chance explains. But few trajectories could not show
that, so among few it takes whichever gives the wider intervals. Where the user names
clusters, C is of those, and needs no test. To each kind, model_error.py adds the model's error.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from cvxbirl.fitting.model_error import Sensitivity
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.likelihoods.scores import Units
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.numerics.symmetric import Product, Symmetric
from cvxbirl.optimise.curvature import ProductCurvature
from cvxbirl.optimise.space import WeightSpace
from cvxbirl.results.uncertainty import DRAWS, FALSE_ALARM, Covariance, exceeds_chance, multiplier

KINDS = ("auto", "scores", "hessian", "clustered")
# "auto" becomes "tuned" under a tuned prior, since few data leave the scores' product too small.
UNLESS_CLUSTERED = {"auto": "scores", "tuned": "hessian"}
# Trajectories. With fewer, the test misses too much. With two, Student's t is too wide to use.
FEW_TRAJECTORIES = range(3, 30)
SINGULAR = 1e-11  # an eigenvalue below this share of the largest is zero
TINY = 1e-300  # in place of a zero that would divide
LEAST_INFORMATION = 1e-3  # for each observation, in x; SINGULAR is a share of at least this
# Conjugate gradients aim for this accuracy within so many iterations. A residual above SOLVED of
# the right-hand side is a failure.
SOLVE_ACCURACY = 1e-7
SOLVE_ITERATIONS = 5000
SOLVED = 1e-4
DRAWS_AT_A_TIME = 25  # each holds a few numbers for every pair


class DenseInverses:
    """Products with (matrix + P)⁻¹ in the weights, within the span of `free` (K, F), in x."""

    def __init__(self, space: WeightSpace, free: Array, observations: float) -> None:
        self.free = free
        self.observations = observations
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
        unseen = alone_axes[:, np.abs(alone) <= floor]
        saddle = axes[:, together < -floor]
        return self.free @ np.hstack([unseen, saddle])

    def _restricted(self, matrix: Symmetric) -> tuple[Array, float]:
        """The matrix in the free directions, and the eigenvalue below which it is zero."""
        own = self._basis.T @ matrix.dense @ self._basis
        largest = np.abs(own).max(initial=LEAST_INFORMATION * self.observations)
        return own, SINGULAR * largest


def covariance(
    kind: str,
    point: Point,
    space: WeightSpace,
    inverse: Callable[[Symmetric], Product],
    gradients: Array,
    shift: Array,
    units: Units,
    sensitivity: Sensitivity | None,
) -> Covariance:
    """Of the functions with these (m, K) gradients, at weights `shift` short of the point's."""
    found = _of_choices(kind, point, space, inverse, gradients, shift, units)
    if sensitivity is None:
        return found
    bread = inverse(point.information)(gradients.T)
    if np.isnan(bread).any():
        return replace(found, matrix=np.full_like(found.matrix, np.nan))
    return found.allowing_for(sensitivity.error(bread, gradients))


def _of_choices(
    kind: str,
    point: Point,
    space: WeightSpace,
    inverse: Callable[[Symmetric], Product],
    gradients: Array,
    shift: Array,
    units: Units,
) -> Covariance:
    """`covariance`, with the transitions taken as exact."""
    assert point.scores is not None
    scores = point.scores.among(units)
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
    bread = inverse(point.information)(gradients.T)
    meat = scores.clustered_outer_product
    scatter = bread.T @ ((meat.dense if len(gradients) == len(bread) else meat) @ bread)
    scatter *= groups / (groups - 1)
    held = space.density.root @ bread
    found = Covariance(scatter + 2 * held.T @ held, "clustered", groups - 1)
    if kind != "clustered":
        lengths = np.linalg.norm(gradients / space.spread, axis=1)
        found = default_of(
            Covariance(plain, unclustered),
            found,
            scatter,
            lengths,
            are_few(groups, scores.counts.sum()),
            units.are_named,
        )
    return replace(found, matrix=found.matrix + bias)


def observations(problem: Problem) -> float:
    """How many decisions and comparisons the data hold."""
    decisions = 0 if problem.demos is None else problem.demos.copies.sum()
    comparisons = 0 if problem.preferences is None else problem.preferences.counts.sum()
    return float(decisions + comparisons)


def are_few(groups: float, observations: float) -> bool:
    """Whether there are too few trajectories to test for clustering, and any has two decisions."""
    return round(groups) in FEW_TRAJECTORIES and round(observations) > round(groups)


def default_of(
    plain: Covariance,
    clustered: Covariance,
    scatter: Array,
    lengths: Array,
    few: bool,
    named: bool = False,
) -> Covariance:
    """The choice of errors="auto".

    Args:
        scatter: the part of the clustered matrix that comes from the data, and not the prior.
        lengths: of the functions' gradients in x, to tell a variance of zero from a small one.
        named: the user named the clusters, so they count without a test.
    """
    in_x = np.nan_to_num(plain.matrix.diagonal() / np.where(lengths > 0, lengths, 1) ** 2)
    tested = in_x > SINGULAR * in_x.max(initial=0)
    if not tested.any() or np.isnan(clustered.matrix).any():
        return plain
    variances = plain.matrix.diagonal()[tested]
    wider = clustered.matrix.diagonal()[tested]
    correlations = plain.matrix[np.ix_(tested, tested)] / np.sqrt(np.outer(variances, variances))
    tests = np.linalg.matrix_rank(correlations, SINGULAR, hermitian=True)  # copies count once
    # The prior's part of a variance is known, which adds degrees of freedom (Satterthwaite).
    estimated = (scatter.diagonal()[tested] / wider.clip(TINY)).max()
    degrees = np.floor(clustered.degrees / max(estimated, SINGULAR) ** 2 + SINGULAR)
    is_shown = named or exceeds_chance((wider / variances).max(), clustered.degrees, tests)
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
    axes = axes[:, sizes > SINGULAR]
    sizes = np.sqrt(sizes[sizes > SINGULAR])
    whitening = axes / sizes / scale[:, None]
    shares, turned = np.linalg.eigh(whitening.T @ one.matrix @ whitening)
    root = (scale[:, None] * axes * sizes) @ turned * np.sqrt(np.maximum(shares, 1 - shares))
    return root @ root.T * np.outer(total.diagonal() > 0, total.diagonal() > 0)


@dataclass(frozen=True, eq=False)
class ErrorsOnDemand:
    """For weights too many for a covariance matrix: the errors of what is asked for, when it is.

    Attributes:
        weights: those at which the likelihood is taken.
        shift: from the reported weights to these.
    """

    kind: str
    likelihood: Likelihood
    problem: Problem
    space: WeightSpace
    weights: Array
    shift: Array

    def of(self, gradients: Array) -> Covariance:
        """Of the functions with these (m, K) gradients, each by conjugate gradients."""
        point = self._point()
        inverse = partial(inverse_by_products, point, self.space)
        sensitivity = Sensitivity.of(self.likelihood, self.problem, self.weights, point)
        units = Units.of(self.problem)
        return covariance(
            self.kind, point, self.space, inverse, gradients, self.shift, units, sensitivity
        )

    @cached_property
    def moves(self) -> Array | None:
        """(K, REPLICATES): how the weights move under each replicate of estimated transitions."""
        if self.problem.mdp.variation is None:
            return None
        point = self._point()
        changes = Sensitivity(self.likelihood, self.problem, self.weights, point)
        solve = inverse_by_products(point, self.space, point.information)
        return solve(changes.gradient_replicates())

    @property
    def are_few(self) -> bool:
        """Whether the trajectories are too few to test for clustering."""
        return are_few(Units.of(self.problem).copies.sum(), observations(self.problem))

    @cached_property
    def roots(self) -> list[tuple[Array, float]]:
        """Random errors: (K, DRAWS) matrices L with LLᵀ the covariance on average, and degrees.

        Each kind of covariance is B⁻¹(Σ score·scoreᵀ + P)B⁻¹, so a draw is one solve with B of a
        random sum of the scores and the prior's rows. The Hessian has no such root, and takes the
        decisions' scores for it, which have the same limit. The default kind has two matrices: the
        plain one, and the clustered one.
        """
        point = self._point()
        assert point.scores is not None
        units = Units.of(self.problem)
        scores = point.scores.among(units)
        generator = np.random.default_rng(0)
        prior = self.space.density.root

        def root(bread: Symmetric, members: Sparse, counts: Array) -> Array:
            solve = inverse_by_products(point, self.space, bread)
            blocks = []
            for _ in range(DRAWS // DRAWS_AT_A_TIME):
                data = generator.standard_normal((len(counts), DRAWS_AT_A_TIME))
                held = generator.standard_normal((prior.shape[0], DRAWS_AT_A_TIME))
                total = scores.pull_back(members.T @ (np.sqrt(counts)[:, None] * data))
                blocks.append(solve(total + np.sqrt(2) * (prior.T @ held)))
            signs = (-1) ** np.arange(DRAWS)
            return (np.hstack(blocks) + np.outer(self.shift, signs)) / np.sqrt(DRAWS)

        found = []
        unclustered = UNLESS_CLUSTERED.get(self.kind, self.kind)
        if self.kind != "clustered":
            bread = point.information if unclustered == "hessian" else scores.outer_product
            found.append((root(bread, scores.observations, scores.counts), np.inf))
        groups = scores.copies.sum()
        if self.kind not in ("scores", "hessian") and groups >= 2:
            copies = scores.copies * groups / (groups - 1)
            found.append((root(point.information, scores.trajectories, copies), groups - 1))
        return found[-1:] if units.are_named and not self.are_few else found

    def _point(self) -> Point:
        """Made anew each time, since its factors are large and cannot be pickled."""
        objective = self.likelihood.objective(self.problem)
        assert isinstance(objective, Differentiable)
        return objective.at(self.weights)


def inverse_by_products(point: Point, space: WeightSpace, matrix: Symmetric) -> Product:
    """Products with (matrix + P)⁻¹, which are NaN where conjugate gradients fail."""
    curvature = ProductCurvature(space, matrix, point.curvature)
    curvature.accuracy = SOLVE_ACCURACY
    curvature.iterations = SOLVE_ITERATIONS
    spread = space.spread[:, None]

    def solve(vectors: Array) -> Array:
        right = space.visible(vectors / spread)
        solution = curvature.solve(right, SINGULAR)
        missed = np.linalg.norm(curvature @ solution - right, axis=0)
        solved = missed <= SOLVED * np.linalg.norm(right, axis=0)
        return np.where(solved, solution, np.nan) / spread

    return solve
