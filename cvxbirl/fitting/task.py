"""What passes between the steps of a fit.

The caller's `Options` and a posterior make a `Task`. An optimiser turns that into a `Solution`.
The `Mode` is the solution that the fit settles on, with all that the data say about it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.fitting.identification import is_dense
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.objectives import Differentiable, Objective, Point
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.space import WeightSpace
from cvxbirl.optimise.trace import Trace
from cvxbirl.regions.finite_values import FiniteValues
from cvxbirl.results.uncertainty import Uncertainty

NEGLIGIBLE = 1e-9  # a direction that changes the likelihood by less than this share of it is null
SHUNNED = 100  # in log-odds; an action that costs this much more has no chance worth counting
BAR_SHARE = 0.01  # of the distance to a bar; a climb that is promised less than this may stop

Form = TypeVar("Form", bound=Objective, covariant=True)


@dataclass(frozen=True, eq=False)
class Options:
    """`fit`'s arguments, checked. With `weakest`, `Auto` is as wide as the evidence allows."""

    optimiser: str = "auto"
    solver: str | None = None
    errors: str | None = "auto"
    restarts: int | None = None
    max_iterations: int = 1000
    cache: bool = True
    start: Array | None = None  # in the user's weights
    generator: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    report: Callable[[str], None] = lambda text: None
    scheduler: str | None = None
    weakest: bool = False
    for_draws: bool = False  # which must not be as wide as that; see auto.py


@dataclass(frozen=True, eq=False)
class Task(Generic[Form]):
    """One posterior to maximise, in the working weights.

    Attributes:
        objective: the likelihood, bound to the problem with the working features.
        trace: counts the iterations of all the climbs.
        restarts: further random starts. None leaves their number to the optimiser.
        start: a first guess at the weights.
        first_answer: the solution from that guess, if only the restarts are left to do.
        is_hopeless: says of weights on their way to infinity that there is no need to go on.
        rough_tolerance: relative, for a fit that is only a step towards another.
        bar: a log posterior, if the maximum is wanted only to compare with it.
    """

    likelihood: Likelihood
    objective: Form
    space: WeightSpace
    options: Options
    trace: Trace
    restarts: int | None = None
    start: Array | None = None
    first_answer: Solution | None = None
    is_hopeless: Callable[[Array], bool] | None = None
    rough_tolerance: float = 0
    bar: float | None = None

    @property
    def problem(self) -> Problem:
        return self.objective.problem

    @property
    def prior(self) -> LogDensity:
        return self.space.density

    @cached_property
    def finite(self) -> FiniteValues:
        """The weights that keep values finite, which matters at discount 1."""
        objective = self.objective
        return FiniteValues(self.problem, self.prior, objective.loop_cost, objective.soft)

    @cached_property
    def baseline(self: Task[Differentiable]) -> Baseline:
        return Baseline(self)

    def tolerance_beside_bar(self, value: float) -> float:
        """A gain too small to matter in comparing this log posterior with the bar."""
        return 0 if self.bar is None else BAR_SHARE * abs(self.bar - value)

    def to_user(self, weights: Array) -> Array:
        """The user's weights for these working ones, within the prior's support."""
        return self.space.as_given.support.project(self.space.to_user(weights))

    def again(
        self: Task[Differentiable], prior: LogDensity | None = None, **changes: Any
    ) -> Task[Differentiable]:
        """The same likelihood from the same baseline, with another prior or other attributes."""
        if prior is not None:
            changes["space"] = self.space.under(prior)
        other = replace(self, **changes)
        vars(other)["baseline"] = self.baseline
        return other


class Baseline:
    """The likelihood at the allowed weights nearest zero that have finite values.

    All the climbs of a fit set out from here, and take their tolerances from here. They also
    evaluate the likelihood through it, so that each starts warm from where the last one stopped.

    Attributes:
        weights: those weights.
        value: the log-likelihood there.
        size: its magnitude, against which gains are judged.
        null: the task's null directions, less any that this likelihood can see.
        evaluations: how many points have been evaluated.
    """

    def __init__(self, task: Task[Differentiable]) -> None:
        self._objective = task.objective
        self._support = task.space.support
        self._last: tuple[Array, Point] | None = None
        self.evaluations = 0
        spread = task.space.spread
        nearest_zero = self._support.nearest(0 * spread, 1 / spread)
        self.weights, point = task.finite.first_finite(self.evaluate, nearest_zero)
        if task.problem.has_outliers:
            with suppress(UnboundedError, SolverError):
                shunning = self._support.nearest(self._shunning_outliers(spread), 1 / spread)
                point = self.evaluate(shunning)
                self.weights = shunning
        self.value = point.value
        self.size = abs(point.value) if abs(point.value) > NEGLIGIBLE else 1.0
        self._curvature = point.curvature.dense if is_dense(task.problem) else None
        self.null = self._unseen(point, task.space)

    def evaluate(self, weights: Array, warm: Point | None = None) -> Point:
        """The likelihood at these weights, planned from `warm` or else from the last point."""
        if self._last is None or not np.array_equal(self._last[0], weights):
            if warm is None and self._last is not None:
                warm = self._last[1]
            self._last = None  # so that its memory is free, unless it is the warm start
            self.evaluations += 1
            self._last = weights, self._objective.at(weights, warm)
        return self._last[1]

    def typical_log_odds(self, weights: Array) -> float:
        """Of a demonstrated decision, roughly; 0 if there are too many weights to say."""
        if self._curvature is None:
            return 0
        return np.sqrt(max(weights @ self._curvature @ weights, 0) / self.size)

    @cached_property
    def value_at_zero(self) -> float:
        """The log-likelihood of a zero reward, or minus infinity if that is ruled out."""
        if not self.weights.any():
            return self.value
        zero = 0 * self.weights
        if self._support.contains(zero):
            with suppress(UnboundedError, SolverError):
                return self._objective.at(zero).value
        return -np.inf

    def _shunning_outliers(self, spread: Array) -> Array:
        """The nearest weights under which the features' outliers are costs that nobody would pay.

        Where an outlier's action has a real chance, it alone makes up the likelihood's curvature,
        and every tolerance that is taken from there is wrong.
        """
        problem = self._objective.problem
        excess = (problem.features.given - problem.trimmed_features.given).tocoo()
        signs = np.sign(np.bincount(excess.col, np.sign(excess.data), len(spread)))
        least = np.full(len(spread), np.inf)
        np.minimum.at(least, excess.col, np.abs(excess.data))
        needed = np.minimum(SHUNNED / least, 1 / spread) / self._objective.beta
        return np.where(signs * self.weights > -needed, -signs * needed, self.weights)

    def _unseen(self, point: Point, space: WeightSpace) -> Array:
        """The null directions along which this point has neither slope nor curvature."""
        if self._objective.ignores_shaping or not space.null.size:
            return space.null
        directions = space.null / space.spread[:, None]
        curvature = point.curvature if self._curvature is None else self._curvature
        along = directions.T @ (curvature @ directions)
        slope = directions.T @ point.gradient
        changes, axes = np.linalg.eigh(along + np.outer(slope, slope) / self.size)
        return space.null @ axes[:, np.abs(changes) <= NEGLIGIBLE * self.size]


@dataclass(frozen=True, eq=False)
class Solution:
    """An optimiser's answer, in the working weights.

    Attributes:
        gap: how much higher the log posterior may be.
        point: the likelihood there with its derivatives, if it has any.
        policy: where the answer is a policy that no plan recovers.
        beats_zero: whether it does better than a zero reward.
        scale_known: false if larger weights in the same proportions always fit better.
        route: the name of the optimiser.
    """

    weights: Array
    log_likelihood: float
    gap: float
    converged: bool = True
    point: Point | None = None
    policy: Array | None = None
    beats_zero: bool = True
    scale_known: bool = True
    route: str = ""


@dataclass(frozen=True, eq=False)
class Determination:
    """The directions in x that the data do not determine, each (K, D); see determination.py."""

    weak: Array
    boundless: Array  # of them, those along which the likelihood has no maximum

    @property
    def passes(self) -> bool:
        return not self.weak.size


@dataclass(frozen=True, eq=False)
class Mode:
    """The solution that a fit settles on. Only a probability has the attributes after it.

    Attributes:
        task: with the prior that was settled on.
        norm_weight: the λ that `Auto` chose, unless it is flat.
        determined: how many weights the data determine under that λ, if its search found that.
        weakest_weight: the weakest λ that the evidence does not reject, for the errors.
        undetermined: the names of the weights that the data do not pin down.
        standard_errors: of the user's weights.
    """

    task: Task[Any]
    solution: Solution
    determination: Determination | None = None
    norm_weight: float | None = None
    determined: float | None = None
    weakest_weight: float | None = None
    undetermined: tuple[str, ...] = ()
    standard_errors: Array | None = None
    uncertainty: Uncertainty | None = None
    notes: tuple[str, ...] = ()

    @property
    def space(self) -> WeightSpace:
        return self.task.space

    @property
    def passes(self) -> bool:
        """Whether the data determine every weight."""
        return self.determination is not None and self.determination.passes

    @cached_property
    def weights(self) -> Array:
        """The user's."""
        return self.task.to_user(self.solution.weights)

    @cached_property
    def null(self) -> Array:
        """The unidentified directions, in the user's x."""
        if self.determination is None:
            return self.space.as_given.null
        return self.space.directions_to_user(self.space.null)
