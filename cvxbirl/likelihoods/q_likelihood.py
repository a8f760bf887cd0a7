"""Likelihoods written in Q*. The subclass gives a value and its slope; Theorem 3 does the rest."""

from abc import abstractmethod

import numpy as np

from cvxbirl.agents.optimal import Optimal
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.choices import ChoiceObjective, ChoicePoint
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Implicit, Symmetric

DIFFERENCE = 1e-6  # the step of a finite difference, relative to the range of q


class QLikelihood(Likelihood):
    """Subclass this and write `log_likelihood`. The fit's policy is optimal for its reward."""

    @abstractmethod
    def log_likelihood(self, q: Array, counts: Array) -> tuple[float, Array]:
        """The value, and its gradient in `q`.

        Args:
            q: (n, A), Q* at the n visited states. It is minus infinity for an unavailable action.
            counts: (n, A), how often the expert took each action there.
        """

    def curvature(self, point: ChoicePoint) -> Symmetric:
        """∇Qᵀ·(minus the Hessian in `q`)·∇Q, by finite differences of the gradient."""
        region = point.region
        visited = point.visited

        def product(vectors: Array) -> Array:
            region.prepare()
            (change,) = region.push_forward([visited], vectors)
            return region.pull_back([visited], [self._slope_fall(point, change)])

        def entries() -> Array:
            change = region.q_gradient(visited)
            return np.tensordot(change, self._slope_fall(point, change), ([0, 1], [0, 1]))

        return Implicit(product, entries)

    def objective(self, problem: Problem) -> ChoiceObjective:
        return ChoiceObjective(self, Optimal(), problem)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _slope_fall(self, point: ChoicePoint, changes: Array) -> Array:
        """How fast the gradient falls along each of the (n, A, m) changes in `q`."""
        finite = np.isfinite(point.q)
        largest_move = DIFFERENCE * (1 + np.ptp(point.q[finite]))
        falls = np.zeros(changes.shape)
        for column, change in enumerate(np.moveaxis(changes, 2, 0)):
            step = largest_move / (np.abs(change).max() or 1)
            below = self.log_likelihood(point.q - step * change, point.counts)[1]
            above = self.log_likelihood(point.q + step * change, point.counts)[1]
            falls[finite, column] = (below[finite] - above[finite]) / (2 * step)
        return falls
