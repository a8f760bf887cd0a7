"""Where the climbs of one fit set out from, and what they share."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.fitting.identification import Identification, is_dense
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.regions.finite_values import FiniteValues

UNSEEN = 1e-9  # a direction that changes the likelihood by less than this share of it is ignored
SHUNNED = 100  # in log-odds; an action that costs this much more has no chance worth counting


class Origin:
    """The allowed weights nearest zero that have finite values, and the likelihood there."""

    def __init__(
        self,
        objective: Differentiable,
        prior: LogDensity,
        identification: Identification,
        finite: FiniteValues,
    ) -> None:
        self.objective, self.evaluations, self._allows_zero = objective, 0, prior.support.contains
        self._last: tuple[Array, Point] | None = None
        spread = identification.spread
        self.weights, point = finite.first_finite(
            self.evaluate, prior.support.nearest(0 * spread, 1 / spread)
        )
        if objective.problem.has_outliers:
            with suppress(UnboundedError, SolverError):
                shunning = prior.support.nearest(self._shunning_outliers(spread), 1 / spread)
                point, self.weights = self.evaluate(shunning), shunning
        self.value, self.size = point.value, abs(point.value) if abs(point.value) > UNSEEN else 1.0
        self.ignored = self._ignored(point, identification)
        self._curvature = point.curvature.dense if is_dense(objective.problem) else None

    def evaluate(self, weights: Array, warm: Point | None = None) -> Point:
        """The last point is kept, so that a climb starts warm from where another stopped."""
        if self._last is None or not np.array_equal(self._last[0], weights):
            warm, self._last = warm or (self._last[1] if self._last else None), None
            self.evaluations += 1
            self._last = weights, self.objective.at(weights, warm)
        return self._last[1]

    def typical_log_odds(self, weights: Array) -> float:
        """Of a demonstrated decision, roughly; 0 if there are too many weights to say."""
        if self._curvature is None:
            return 0
        return np.sqrt(max(weights @ self._curvature @ weights, 0) / self.size)

    @cached_property
    def value_at_zero(self) -> float:
        zero = 0 * self.weights
        if not self.weights.any():
            return self.value
        try:
            return self.objective.at(zero).value if self._allows_zero(zero) else -np.inf
        except (UnboundedError, SolverError):
            return -np.inf

    def _shunning_outliers(self, spread: Array) -> Array:
        """The nearest weights under which the features' outliers are costs that nobody would pay.

        Where an outlier's action has a real chance, it alone makes up the likelihood's curvature,
        and every tolerance that is taken from there is wrong.
        """
        problem = self.objective.problem
        excess = (problem.features.given - problem.trimmed_features.given).tocoo()
        signs = np.sign(np.bincount(excess.col, np.sign(excess.data), len(spread)))
        least = np.full(len(spread), np.inf)
        np.minimum.at(least, excess.col, np.abs(excess.data))
        needed = np.minimum(SHUNNED / least, 1 / spread) / self.objective.beta
        return np.where(signs * self.weights > -needed, -signs * needed, self.weights)

    def _ignored(self, point: Point, identification: Identification) -> Array:
        """The directions that change no behaviour, and that this likelihood cannot see either."""
        null = identification.null
        if self.objective.ignores_shaping or not null.size:
            return null
        directions = null / identification.spread[:, None]
        curvature = point.curvature.dense if is_dense(self.objective.problem) else point.curvature
        along, slope = directions.T @ (curvature @ directions), directions.T @ point.gradient
        changes, axes = np.linalg.eigh(along + np.outer(slope, slope) / self.size)
        return null @ axes[:, np.abs(changes) <= UNSEEN * self.size]
