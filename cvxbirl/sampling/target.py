"""The log posterior that is sampled, in weights that a double can work with."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.linalg import null_space

from cvxbirl import switches
from cvxbirl.errors import InputError, UnboundedError
from cvxbirl.fitting.auto import as_named, settled_prior
from cvxbirl.fitting.covariance import FEW_TRAJECTORIES, DenseInverses, are_few, widening
from cvxbirl.fitting.identification import is_dense
from cvxbirl.fitting.mode import find_mode
from cvxbirl.fitting.model_error import Sensitivity
from cvxbirl.fitting.standard_errors import with_errors
from cvxbirl.fitting.task import Mode, Options
from cvxbirl.likelihoods.base import Likelihood, Posterior
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.likelihoods.scores import Units
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.space import within
from cvxbirl.priors import Prior
from cvxbirl.results.uncertainty import exceeds_chance
from cvxbirl.sampling.boundary import Boundary, Curved, equations

DEPENDENT = 1e-11  # a singular value below this share of the largest is zero


@dataclass(frozen=True, eq=False)
class LogPosterior:
    """A posterior in the working weights (see `WeightSpace`). It can be sent to a process."""

    likelihood: Likelihood
    problem: Problem
    prior: LogDensity  # without its constraints
    boundary: Boundary
    curved: Curved | None
    basis: Array  # (K, K), from these weights to the user's
    spread: Array  # (K,): how far a unit of each weight moves the log-odds
    free: Array  # (K, F): the moves that keep the equalities, orthonormal in spread·w

    @cached_property
    def unpenalised(self) -> Array:
        """(K, L), likewise: the free moves along which the prior's density never falls."""
        held = np.diag(self.prior.absolute)[self.prior.absolute > 0]
        level = _kernel(np.vstack([self.prior.root.toarray(), held]), self.spread)
        spread = self.spread[:, None]
        return within(self.free * spread, level * spread) / spread


class Evaluator:
    """Evaluates a log posterior at one point after another, each planned from the last."""

    def __init__(self, target: LogPosterior) -> None:
        # A chain seldom comes back to an optimality region, so remembering them does not pay.
        objective = target.likelihood.objective(target.problem)
        objective.forget_regions()
        assert isinstance(objective, Differentiable)
        self.target = target
        self.objective = objective
        self.count = 0  # of the likelihood's evaluations
        self._last: Point | None = None
        self._root = target.prior.root
        self._absolute = target.prior.absolute
        self._transposed = self._root.T.tocsr()

    def point(self, weights: Array) -> Point | None:
        """The likelihood, or None where values diverge or a curved constraint fails."""
        target = self.target
        if target.curved and not target.curved.hold(target.basis @ weights):
            return None
        self.count += 1
        try:
            self._last = self.objective.at(weights, self._last)
        except UnboundedError:
            return None
        return self._last

    def __call__(self, weights: Array) -> tuple[float, Array] | None:
        """The value and gradient, or None where the density is zero."""
        if (point := self.point(weights)) is None:
            return None
        misfit = self._root @ weights - self.target.prior.target
        signs = np.sign(weights)
        value = point.value - misfit @ misfit - self._absolute @ np.abs(weights)
        return value, point.gradient - 2 * (self._transposed @ misfit) - self._absolute * signs


@dataclass(frozen=True, eq=False)
class Prepared:
    """A posterior that is ready to sample, and how it came to be so."""

    target: LogPosterior
    mode: Array  # in the target's weights
    prior: Prior  # with `Auto` replaced by its tuned Gaussian
    evaluations: int
    design_effect: float  # the likelihood of the demonstrations is raised to one over this
    moves: Array | None  # of the user's weights, under each replicate of estimated transitions


def prepare(problem: Problem, posterior: Posterior, options: Options) -> Prepared:
    """Check that the posterior can be sampled, and find its mode."""
    problem = posterior.likelihood.data(problem)
    _check(problem, posterior.likelihood)
    support = posterior.prior.density(problem.features).support
    curved = Curved.of(support)
    mode = find_mode(problem, posterior, options)
    norm_weight = mode.norm_weight
    design_effect = _design_effect(mode) if norm_weight or Units.of(problem).are_named else 1
    if problem.demos is not None and design_effect > 1:
        tempered = problem.demos.replace(weights=problem.demos.weights / design_effect)
        problem = problem.replace(demos=tempered)
        if norm_weight:  # The tuned prior too, so that the draws widen about the same mode.
            norm_weight = as_named(norm_weight / design_effect)
        wider = posterior.likelihood * settled_prior(posterior.prior, norm_weight)
        mode = find_mode(problem, wider, replace(options, start=mode.weights))
    weights = mode.solution.weights
    prior = settled_prior(posterior.prior, norm_weight)
    own = mode.space.density
    basis = mode.space.to_user(np.eye(len(weights)))
    spread = mode.space.spread * mode.task.objective.beta
    target = LogPosterior(
        posterior.likelihood,
        mode.task.problem,
        LogDensity.flat(len(weights), root=own.root, target=own.target, absolute=own.absolute),
        Boundary.of(support, basis),
        curved,
        basis,
        spread,
        _kernel(equations(support, basis), spread),
    )
    if not target.free.size:
        raise InputError(f"{prior} fixes every weight, so there is nothing to draw. Free one.")
    if norm_weight is not None and not support.is_bounded:
        target = _held(target, norm_weight)
    planner = mode.task.objective.planner
    evaluations = planner.plans + planner.cache_hits if planner else mode.task.baseline.evaluations
    return Prepared(target, weights, prior, evaluations, design_effect, _moves(mode))


def _check(problem: Problem, likelihood: Likelihood) -> None:
    if not is_dense(problem, switches.MAX_DENSE_WEIGHTS):
        raise InputError(
            f"Sampling takes at most {switches.MAX_DENSE_WEIGHTS:,} weights, and "
            f"{switches.MAX_DENSE_CELLS:,} weights times states (times goals). This problem has "
            f"{len(problem.features):,} weights. Give it fewer features, or use `fit` and its "
            "standard errors."
        )
    objective = likelihood.objective(problem)
    if not (isinstance(objective, Differentiable) and objective.is_probability):
        raise InputError(
            f"{likelihood} is not a probability of the data, so its posterior has a mode but no "
            "meaningful spread. Use causal-maxent, boltzmann, maxent or bradley-terry."
        )


def _design_effect(mode: Mode) -> float:
    """How many demonstrated decisions are worth one independent one. 1, unless people differ.

    It is the factor by which clustering widens the variance of the worst weight, if that is more
    than chance explains or the user named the clusters. Few trajectories could not show that, so
    among few it is otherwise the mean factor over the weights.
    """
    point = mode.solution.point
    if mode.task.problem.demos is None or point is None or point.scores is None:
        return 1
    units = Units.of(mode.task.problem)
    groups = units.copies.sum()
    if groups < FEW_TRAJECTORIES.start and not units.are_named:
        return 1
    plain, clustered = (
        with_errors(mode, kind).standard_errors for kind in ("hessian", "clustered")
    )
    if plain is None or clustered is None or not (known := plain > 0).any():
        return 1
    ratios = np.nan_to_num(clustered[known] / plain[known]) ** 2
    widened = ratios * widening(groups - 1)
    if units.are_named or exceeds_chance(ratios.max(), groups - 1, len(ratios)):
        return max(1, float(widened.max()))
    if are_few(groups, point.scores.counts.sum()):
        return max(1, float(widened.mean()))
    return 1


def _moves(mode: Mode) -> Array | None:
    """`ModelError.moves` at the mode, if the transitions are estimated."""
    task = mode.task
    space = mode.space
    weights = mode.solution.weights
    point = mode.solution.point
    if point is None or task.problem.mdp.variation is None:
        return None
    free = space.free_directions(weights, point.gradient + space.density.gradient(weights))
    inverse = DenseInverses(space, free, task.problem.copies.sum())(point.information)
    to_user = space.to_user(np.eye(len(weights)))
    sensitivity = Sensitivity(task.likelihood, task.problem, weights, point)
    return sensitivity.error(inverse(to_user.T), to_user).moves


def _held(target: LogPosterior, norm_weight: float) -> LogPosterior:
    """With a Gaussian along the moves that change no reward, which a norm of the reward misses.

    Such a move is charged as if its features had their largest values everywhere.
    """
    unpenalised = target.unpenalised
    if not unpenalised.size:
        return target
    sizes = target.problem.trimmed_features.sizes
    rows = np.sqrt(norm_weight) * np.linalg.qr(unpenalised * sizes[:, None])[0].T * sizes
    extra = LogDensity.flat(len(sizes), root=sp.csr_array(rows), target=np.zeros(len(rows)))
    return replace(target, prior=target.prior + extra)


def _kernel(rows: Array, spread: Array) -> Array:
    """The moves that the rows do not see, orthonormal in spread·w."""
    sizes = np.linalg.norm(rows, axis=0)
    sizes = np.where(sizes > 0, sizes, spread)
    moves = null_space(np.linalg.qr(rows / sizes, mode="r"), DEPENDENT) / sizes[:, None]
    return np.linalg.qr(moves * spread[:, None])[0] / spread[:, None]
