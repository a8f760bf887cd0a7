"""A differentiable log posterior in scaled coordinates, x = spread·w.

There a unit of each weight moves the advantages equally, so the features' units do not matter.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

from cvxbirl.errors import InputError, SolverError, UnboundedError
from cvxbirl.fitting.task import Task
from cvxbirl.likelihoods.objectives import MAX_DENSE_FEATURES, Differentiable, Point, is_dense
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.curvature import DenseCurvature, OperatorCurvature
from cvxbirl.optimise.master import Master

SMOOTH_TOLERANCE = 1e-10  # the promised gain, relative to the objective, at which to stop
KINKED_TOLERANCE = 1e-8  # likewise, for each weight up to a thousand
NOISELESS = 3e4  # a typical decision's stakes, in units of the likelihood's noise


@dataclass(frozen=True, eq=False)
class Sample:
    """The log posterior at one point. The gradient leaves out a Laplace term."""

    x: Array
    value: float
    gradient: Array


class Landscape:
    def __init__(self, task: Task, objective: Differentiable) -> None:
        self.task, self.prior, self.spread = task, task.prior, task.identification.spread
        self.dense = is_dense(objective.problem)
        if not self.dense and not self.prior.is_quadratic:
            raise InputError(
                f"With {len(self.spread):,} weights on this model, the prior must be Flat, "
                "Gaussian or RewardNorm: the others need a dense step, which is limited to "
                f"{MAX_DENSE_FEATURES:,} weights. Use one of those, or fewer features."
            )
        self._shrink = sp.diags_array(1 / self.spread)
        self._precision = self._shrink @ self.prior.precision @ self._shrink
        self._relative = (
            KINKED_TOLERANCE * min(len(self.spread), 1000) if objective.kinked else SMOOTH_TOLERANCE
        )
        # The prior's quadratic part travels with the curvature, so the master sees only the rest.
        self.master = Master(replace(self.prior.support, absolute=self.prior.absolute))
        origin = self.master.nearest(0 * self.spread, 1 / self.spread)
        self.origin, first = task.finite.first_finite(objective.at, origin)
        self.baseline = self.height(self.origin, first)
        self.size = abs(first.value) or 1.0
        self._null = self._ignored(first)
        self._stakes = first.curvature / self.size if self.dense and self.prior.is_uniform else None
        self._first = [first]

    def take_first(self) -> Point:
        """The point at the origin. It is handed over once, so that its factors can be freed."""
        return self._first.pop()

    def height(self, weights: Array, point: Point | None) -> float:
        return -np.inf if point is None else point.value + self.prior.value(weights)

    def tolerance(self, value: float) -> float:
        return self._relative * (abs(value) + 0.01 * self.size)

    def visit(self, objective: Differentiable, weights: Array) -> Point | None:
        """None where the values are not finite. A gaining loop becomes a wall."""
        if not np.abs(weights * self.spread).max() < 1e12:
            return None
        try:
            return objective.at(weights)
        except UnboundedError as error:
            if objective.kinked and self.dense and error.loop is not None:
                self.master.walls.append(self.task.finite.cut(error.loop))
        except SolverError:
            pass
        return None

    def sample(self, weights: Array, point: Point) -> Sample:
        gradient = (
            self.visible(point.gradient / self.spread) + self.prior.gradient(weights) / self.spread
        )
        return Sample(weights * self.spread, self.height(weights, point), gradient)

    def curvature(self, point: Point) -> Any:
        exact = self._scaled(point.information)
        if not self.dense:
            return OperatorCurvature(exact, lambda: self._scaled(point.curvature), self._precision)
        precision = self._precision.toarray()
        if self.prior.is_flat:  # nothing else holds the weights still along these directions
            precision += np.abs(exact).max() * self._null @ self._null.T
        return DenseCurvature(exact, lambda: self._scaled(point.curvature), precision)

    def visible(self, x: Array) -> Array:
        """Without the directions that the likelihood ignores, where only rounding lives."""
        return x - self._null @ (self._null.T @ x)

    def is_open(self, weights: Array) -> bool:
        """Whether the prior is indifferent to scaling these weights up."""
        return self.prior.is_uniform and self.prior.contains(1e3 * weights)

    def is_noiseless(self, weights: Array) -> bool:
        """Whether the weights have outgrown the noise. Ever closer ties would draw them on."""
        large = self._stakes is not None and weights @ self._stakes @ weights > NOISELESS**2
        return large and self.is_open(weights)

    def _scaled(self, curvature: Any) -> Any:
        if not self.dense:
            return aslinearoperator(self._shrink) @ curvature @ aslinearoperator(self._shrink)
        return self.visible(self.visible(curvature / np.outer(self.spread, self.spread)).T)

    def _ignored(self, point: Point) -> Array:
        """The unidentified directions that this likelihood ignores too; not all ignore shaping."""
        null = self.task.identification.null
        if not null.size:
            return null
        directions = null / self.spread[:, None]
        bend = directions.T @ (point.curvature @ directions)
        slope = directions.T @ point.gradient
        bends, axes = np.linalg.eigh(bend + np.outer(slope, slope) / self.size)
        return null @ axes[:, np.abs(bends) <= 1e-9 * self.size]
