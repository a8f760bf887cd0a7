"""What a fit knows of its own sampling error.

With the weights' covariance C, a function with gradient g has the variance gᵀCg, unless g has a
part along a direction of which the data say nothing. With very many weights C is never written
down: each gᵀCg is solved for on demand, or estimated from random draws of the error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import chdtri, stdtrit

from cvxbirl.model.checks import check_level
from cvxbirl.numerics.arrays import Array

FALSE_ALARM = 0.05  # the chance that "auto" clusters when it need not
RESTS_ON = 1e-5  # a gradient with this share of its length along a direction depends on it
DRAWS = 100  # random errors of the weights; so many give a standard error to within about 7%


class RandomErrors(Protocol):
    """Draws of the weights' error, which stand in for a covariance too large to write down."""

    @property
    def roots(self) -> list[tuple[Array, float]]:
        """For each kind of error, (K, DRAWS) L with LLᵀ the covariance on average, and degrees."""

    @property
    def are_few(self) -> bool:
        """Whether the trajectories are too few to test for clustering."""


@dataclass(frozen=True, eq=False)
class Covariance:
    """A covariance matrix, and its `kind`: "scores", "hessian" or "clustered"."""

    matrix: Array
    kind: str
    degrees: float = np.inf  # of freedom


def multiplier(level: float, degrees: float) -> float:
    """The half-width of a confidence interval, in standard errors."""
    check_level(level)
    return float(stdtrit(degrees, (1 + level) / 2))


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """What a fit knows of its own sampling error."""

    spread: Array  # (K,): the weights' scales
    uninformed: Array  # (K, D), orthonormal in spread·w: the data say nothing along these
    whole: Covariance | None  # of all weights, which is zero where a constraint holds them
    on_demand: Callable[[Array], Covariance] | None = None  # for when there are too many
    draws: RandomErrors | None = None  # likewise, for functions whose gradients are not known

    def of(self, gradients: Array) -> Covariance | None:
        """Of the functions with these (m, K) gradients; NaN for any that the data leave open."""
        if self.whole:
            matrix = gradients @ self.whole.matrix @ gradients.T
            found = Covariance(matrix, self.whole.kind, self.whole.degrees)
        elif self.on_demand:
            found = self.on_demand(gradients * ~self.leaves_open(gradients)[:, None])
        else:
            return None
        unknown = self.leaves_open(gradients)
        found.matrix[unknown] = found.matrix[:, unknown] = np.nan
        return found

    def leaves_open(self, gradients: Array) -> Array:
        """The mask of the (m, K) gradients that have a part along an uninformed direction."""
        in_x = gradients / self.spread
        along = np.linalg.norm(in_x @ self.uninformed, axis=1)
        return along > RESTS_ON * np.linalg.norm(in_x, axis=1)


def exceeds_chance(ratio: float, degrees: float, tests: int = 1) -> bool:
    """If decisions are independent, each ratio of variances is about χ²(d)/d. Bonferroni's test."""
    return bool(ratio > chdtri(degrees, FALSE_ALARM / tests) / degrees)
