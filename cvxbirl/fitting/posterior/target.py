"""The log posterior that is sampled, in weights that a double can work with."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp
from scipy.linalg import null_space

from cvxbirl.errors import InputError, UnboundedError
from cvxbirl.fitting.inference.auto import best_weight
from cvxbirl.fitting.inference.determination import within
from cvxbirl.fitting.inference.identification import MAX_DENSE_CELLS, MAX_DENSE_WEIGHTS, is_dense
from cvxbirl.fitting.mode import Mode, Options, find_mode, settled_prior
from cvxbirl.fitting.posterior.support import Curved, Support, Walls
from cvxbirl.fitting.routes import solve
from cvxbirl.likelihoods.base import Likelihood, Posterior
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.priors import Auto, Prior, default_norm

DEPENDENT = 1e-11  # a singular value below this share of the largest is zero


@dataclass(frozen=True, eq=False)
class LogPosterior:
    """A posterior in the conditioned weights (see `Conditioned`). It can be sent to a process."""

    likelihood: Likelihood
    problem: Problem
    prior: LogDensity  # without its constraints
    walls: Walls
    curved: Curved | None
    basis: Array  # (K, K), from these weights to the user's
    spread: Array  # (K,): how far a unit of each weight moves the log-odds
    free: Array  # (K, F): the moves that keep the equalities, orthonormal in spread·w

    @cached_property
    def loose(self) -> Array:
        """(K, L), likewise: the free moves along which the prior's density never falls."""
        held = np.diag(self.prior.absolute)[self.prior.absolute > 0]
        level = _kernel(np.vstack([self.prior.root.toarray(), held]), self.spread)
        spread = self.spread[:, None]
        return within(self.free * spread, level * spread) / spread


class Evaluator:
    """Evaluates a log posterior at one point after another, each planned from the last."""

    def __init__(self, target: LogPosterior) -> None:
        # A chain seldom comes back to an optimality region, so remembering them does not pay.
        objective = target.likelihood.objective(target.problem, False)
        assert isinstance(objective, Differentiable)
        self.target, self.objective, self.count = target, objective, 0
        self._last: Point | None = None
        self._root, self._absolute = target.prior.root, target.prior.absolute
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
        misfit, signs = self._root @ weights - self.target.prior.target, np.sign(weights)
        value = point.value - misfit @ misfit - self._absolute @ np.abs(weights)
        return value, point.gradient - 2 * (self._transposed @ misfit) - self._absolute * signs


@dataclass(frozen=True, eq=False)
class Prepared:
    target: LogPosterior
    mode: Array  # in the target's weights
    prior: Prior  # with `Auto` replaced by its tuned Gaussian
    evaluations: int


def prepare(problem: Problem, posterior: Posterior, options: Options) -> Prepared:
    """Check that the posterior can be sampled, and find its mode."""
    problem = posterior.likelihood.data(problem)
    _check(problem, posterior.likelihood)
    support = Support.of(posterior.prior.density(problem.features))
    mode = find_mode(problem, posterior, options)
    weights, norm_weight = mode.solution.weights, mode.norm_weight
    if Auto() in posterior.prior.factors and norm_weight is None:
        weights, norm_weight = _tuned(problem, mode)
    prior, conditioned = settled_prior(posterior.prior, norm_weight), mode.conditioned
    density, basis = prior.density_in(problem), conditioned.weights(np.eye(len(weights)))
    own = conditioned.density(density)
    spread = conditioned.identification.spread * mode.task.objective.beta
    target = LogPosterior(
        posterior.likelihood,
        conditioned.problem,
        LogDensity.flat(len(weights), root=own.root, target=own.target, absolute=own.absolute),
        support.walls.seen_from(0 * weights, basis),
        support.curved,
        basis,
        spread,
        _kernel(support.equalities @ basis, spread),
    )
    if not target.free.size:
        raise InputError(f"{prior} fixes every weight, so there is nothing to draw. Free one.")
    if norm_weight is not None and not density.is_bounded:
        target = _held(target, norm_weight)
    planner = mode.task.objective.planner
    evaluations = planner.plans + planner.cache_hits if planner else mode.task.origin.evaluations
    return Prepared(target, weights, prior, evaluations)


def _check(problem: Problem, likelihood: Likelihood) -> None:
    if not is_dense(problem, MAX_DENSE_WEIGHTS):
        raise InputError(
            f"Sampling takes at most {MAX_DENSE_WEIGHTS:,} weights, and {MAX_DENSE_CELLS:,} "
            f"weights times states (times goals). This problem has {len(problem.features):,} "
            "weights. Give it fewer features, or use `fit` and its standard errors."
        )
    objective = likelihood.objective(problem)
    if not (isinstance(objective, Differentiable) and objective.is_probability):
        raise InputError(
            f"{likelihood} is not a probability of the data, so its posterior has a mode but no "
            "meaningful spread. Use causal-maxent, boltzmann, maxent or bradley-terry."
        )


def _tuned(problem: Problem, mode: Mode) -> tuple[Array, float]:
    """The mode and weight of `Auto`'s Gaussian, where a fit would have stayed flat."""
    norm = mode.conditioned.density(default_norm().density_in(problem))
    task = mode.task.again(start=mode.solution.weights)
    weight, rough = best_weight(task, norm, partial(solve, optimiser="auto"))
    return rough.weights, weight


def _held(target: LogPosterior, norm_weight: float) -> LogPosterior:
    """With a Gaussian along the moves that change no reward, which a norm of the reward misses.

    Such a move is charged as if its features had their largest values everywhere.
    """
    if not (loose := target.loose).size:
        return target
    sizes, prior = target.problem.trimmed_features.sizes, target.prior
    rows = np.sqrt(norm_weight) * np.linalg.qr(loose * sizes[:, None])[0].T * sizes
    extra = LogDensity.flat(len(sizes), root=sp.csr_array(rows), target=np.zeros(len(rows)))
    return replace(target, prior=prior + extra)


def _kernel(rows: Array, spread: Array) -> Array:
    """The moves that the rows do not see, orthonormal in spread·w."""
    sizes = np.linalg.norm(rows, axis=0)
    sizes = np.where(sizes > 0, sizes, spread)
    moves = null_space(np.linalg.qr(rows / sizes, mode="r"), DEPENDENT) / sizes[:, None]
    return np.linalg.qr(moves * spread[:, None])[0] / spread[:, None]
