"""The log-likelihood of demonstrations and preferences together, which is the sum of theirs."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvxbirl.agents.base import Behaviour
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.likelihoods.scores import Scores
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Symmetric
from cvxbirl.optimise.density import LogDensity


class Sum(Differentiable):
    """The agent, the kinks and the domain are those of `choices`; `comparisons` is concave."""

    is_probability = True

    def __init__(self, choices: Differentiable, comparisons: Differentiable) -> None:
        self.choices = choices
        self.comparisons = comparisons
        self.problem = choices.problem
        self.agent = choices.agent
        self.planner = choices.planner
        self.guarantee = choices.guarantee
        self.kinked = choices.kinked
        self.beta = choices.beta
        self.loop_cost = choices.loop_cost
        self.soft = choices.soft
        self.ignores_shaping = choices.ignores_shaping

    def at(self, weights: Array, warm: Point | None = None) -> "SumPoint":
        near = warm.choices if isinstance(warm, SumPoint) else None
        return SumPoint(self.choices.at(weights, near), self.comparisons.at(weights))

    def check_prior(self, prior: LogDensity) -> None:
        self.choices.check_prior(prior)

    def details(self, weights: Array) -> dict[str, float]:
        return self.choices.details(weights) | self.comparisons.details(weights)

    def smoothings(self) -> Iterator[Differentiable]:
        return (Sum(smooth, self.comparisons) for smooth in self.choices.smoothings())

    def barriers(self) -> Iterator[Differentiable]:
        return (Sum(barrier, self.comparisons) for barrier in self.choices.barriers())


class SumPoint(Point):
    """Both terms at some weights.

    The comparisons' matrices come first in a sum, since a `Gram` keeps the other's preconditioner.
    """

    def __init__(self, choices: Point, comparisons: Point) -> None:
        self.choices = choices
        self.comparisons = comparisons
        self.value = choices.value + comparisons.value
        self.valuation = choices.valuation

    @cached_property
    def gradient(self) -> Array:
        return self.choices.gradient + self.comparisons.gradient

    @cached_property
    def curvature(self) -> Symmetric:
        return self.comparisons.curvature + self.choices.curvature

    @cached_property
    def information(self) -> Symmetric:
        return self.comparisons.information + self.choices.information

    @cached_property
    def log_odds(self) -> Symmetric:
        return self.comparisons.log_odds + self.choices.log_odds

    @property
    def behaviour(self) -> Behaviour | None:
        return self.choices.behaviour

    @property
    def ties(self) -> Array | None:
        return self.choices.ties

    @property
    def by_trajectory(self) -> Array:
        """The trajectories, and then the comparisons."""
        return np.append(self.choices.by_trajectory, self.comparisons.by_trajectory)

    @cached_property
    def scores(self) -> Scores:
        """The two tables, one above the other."""
        upper = self.choices.scores
        lower = self.comparisons.scores
        assert upper is not None and lower is not None
        height = upper.observations.shape[1]
        return Scores(
            lambda: np.vstack([upper.table, lower.table]),
            lambda vectors: np.vstack([upper.push_forward(vectors), lower.push_forward(vectors)]),
            lambda rows: upper.pull_back(rows[:height]) + lower.pull_back(rows[height:]),
            sp.csr_array(sp.block_diag([upper.observations, lower.observations])),
            np.append(upper.counts, lower.counts),
            sp.csr_array(sp.block_diag([upper.trajectories, lower.trajectories])),
            np.append(upper.copies, lower.copies),
        )
