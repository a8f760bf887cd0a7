"""What the error in estimated transitions does to a fit.

At the mode the gradient g is zero. A change δT moves g, and so moves the weights by

    δw = (H + P)⁻¹ (∂g/∂T) δT,

whose covariance is added to that from the choices (Murphy and Topel 1985). There is no cross term:
given a state, the choice made there says nothing of the luck of any move. So the same sum holds
whether the fitted data are the model's own log, a part of it, or other data altogether.

A likelihood of choices gives ∂g/∂T exactly, and so does one of paths. Any other is evaluated again
under each replicate.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cvxbirl import switches
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.bradley_terry import ComparisonPoint
from cvxbirl.likelihoods.choices import SoftmaxPoint
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.likelihoods.sums import SumPoint
from cvxbirl.likelihoods.trajectory_maxent import PathPoint
from cvxbirl.model.noise import REPLICATES
from cvxbirl.model.problem import Problem
from cvxbirl.model.variation import dealt
from cvxbirl.numerics.arrays import Array
from cvxbirl.results.expert import varied
from cvxbirl.results.uncertainty import ModelError

STEP = 1e-3  # of a finite difference, in replicates
# A replicate rebuilds a likelihood of paths, which costs as much as several evaluations of it.
MOST_DIRECTIONS = 4 * REPLICATES


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """How a likelihood at some weights changes with the error of its problem's transitions."""

    likelihood: Likelihood
    problem: Problem
    weights: Array
    point: Point

    @classmethod
    def of(
        cls, likelihood: Likelihood, problem: Problem, weights: Array, point: Point
    ) -> "Sensitivity | None":
        """None if the transitions have no error."""
        return cls(likelihood, problem, weights, point) if problem.mdp.variation else None

    def error(self, bread: Array, gradients: Array) -> ModelError:
        """Of the functions with these (m, K) gradients, given (H + P)⁻¹ times their transpose."""
        variation = self.problem.mdp.variation
        assert variation is not None
        choices = self._choices
        degrees = variation.degrees
        if isinstance(choices, SoftmaxPoint):
            root, is_exact = self._root_of_choices(choices, bread)
            degrees = degrees if is_exact else min(degrees, REPLICATES)
        elif isinstance(choices, ComparisonPoint):  # a judge sees what happened, not its chance
            root = np.zeros((len(gradients), REPLICATES))
        elif (of_paths := self._root_of_paths(bread)) is not None:
            root, is_exact = of_paths
            degrees = degrees if is_exact else min(degrees, REPLICATES)
        else:
            root = bread.T @ self.gradient_replicates()
            degrees = min(degrees, REPLICATES)
        return ModelError.of_root(root, gradients @ bread, degrees)

    def gradient_replicates(self) -> Array:
        """(K, REPLICATES): the change of the gradient under each replicate."""
        return replicates(self.problem, lambda problem: self._point_in(problem).gradient)

    def value_replicates(self) -> Array:
        """(REPLICATES,): the change of the log-likelihood under each."""
        choices = self._choices
        if not isinstance(choices, SoftmaxPoint):
            return replicates(self.problem, lambda problem: self._point_in(problem).value)[0]
        variation = choices.objective.stacked.mdp.variation
        if variation is None:
            return np.zeros(REPLICATES)
        slopes = choices.transition_slopes(self.weights)
        return dealt(variation.root(slopes[:, None]))[0]

    @property
    def _choices(self) -> Point:
        return self.point.choices if isinstance(self.point, SumPoint) else self.point

    def _root_of_choices(self, choices: SoftmaxPoint, directions: Array) -> tuple[Array, bool]:
        """Of the covariance of the gradient along these (K, m) directions; and whether it is exact.

        For many directions in a large model it is the replicates. Those leave out how δT moves the
        gradient through the residuals of the choices, which average to zero.
        """
        variation = choices.objective.stacked.mdp.variation
        count = directions.shape[1]
        if variation is None:  # the goals close every pair that is left to chance
            return np.zeros((count, REPLICATES)), True
        if count * variation.size <= switches.EXACT_NOISE:
            return variation.root(choices.transition_slopes_along(self.weights, directions)), True
        rewards = variation.expectations(choices.arrival_worth(self.weights))
        return choices.changes_along(directions)[0].T @ rewards, False

    def _root_of_paths(self, directions: Array) -> tuple[Array, bool] | None:
        """As `_root_of_choices`, for `maxent`. None where it takes the replicates."""
        paths = self._choices
        if not isinstance(paths, PathPoint) or not 0 < directions.shape[1] <= MOST_DIRECTIONS:
            return None
        variation = paths.objective.mdp.variation
        if variation is None:
            return None
        width = max(1, switches.EXACT_NOISE // variation.size)
        is_exact = directions.shape[1] <= width
        roots = []
        for first in range(0, directions.shape[1], width):
            slopes = paths.transition_slopes_along(directions[:, first : first + width])
            if slopes is None:
                return None
            root = variation.root(slopes)
            roots.append(root if is_exact else dealt(root))
        return np.vstack(roots), is_exact

    def _point_in(self, problem: Problem) -> Point:
        objective = self.likelihood.objective(problem)
        assert isinstance(objective, Differentiable)
        return objective.at(self.weights)


def replicates(problem: Problem, function: Callable[[Problem], Array | float]) -> Array:
    """(n, REPLICATES): how each entry of a function of the problem changes under each replicate."""
    centre = function(varied(problem, np.zeros(REPLICATES)))
    moved = [function(varied(problem, STEP * variant)) for variant in np.eye(REPLICATES)]
    return (np.array(moved) - centre).reshape(REPLICATES, -1).T / STEP


def model_error(
    problem: Problem, gradient: Callable[[Problem], Array], inverse: Array
) -> ModelError | None:
    """Of any unknowns that set a gradient to zero, such as a mixture's. None for a given model.

    Args:
        gradient: of the log-likelihood at the estimate, in the problem with other transitions.
        inverse: (H + P)⁻¹.
    """
    variation = problem.mdp.variation
    if variation is None:
        return None
    moves = inverse @ replicates(problem, gradient)
    return ModelError.of_root(moves, inverse, min(variation.degrees, REPLICATES))
