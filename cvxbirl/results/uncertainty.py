"""What a fit knows of its own sampling error.

With the weights' covariance C, a function with gradient g has the variance gᵀCg, unless g has a
part along a direction of which the data say nothing. With very many weights C is never written
down: each gᵀCg is solved for on demand, or estimated from random draws of the error.

If the model was estimated, C includes a `ModelError`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.special import chdtri, stdtrit

from cvxbirl.model.checks import check_level
from cvxbirl.model.noise import REPLICATES
from cvxbirl.model.variation import dealt
from cvxbirl.numerics.arrays import EPSILON, Array

FALSE_ALARM = 0.05  # the chance that "auto" clusters when it need not
RESTS_ON = 1e-5  # a gradient with this share of its length along a direction depends on it
DRAWS = 100  # random errors of the weights; so many give a standard error to within about 7%
MANY_DEGREES = 1000  # of freedom; with more, Student's t is the normal to three digits


class RandomErrors(Protocol):
    """Draws of the weights' error, which stand in for a covariance too large to write down."""

    @property
    def roots(self) -> list[tuple[Array, float]]:
        """For each kind of error, (K, DRAWS) L with LLᵀ the covariance on average, and degrees."""

    @property
    def are_few(self) -> bool:
        """Whether the trajectories are too few to test for clustering."""

    @property
    def moves(self) -> Array | None:
        """As `ModelError.moves`, which `roots` leave out. None for a given model."""


@dataclass(frozen=True, eq=False)
class ModelError:
    """The part of a covariance that comes from estimated transitions.

    Attributes:
        matrix: (K, K).
        moves: (K, REPLICATES), how the weights move under each replicate of the transitions.
        inverse: (K, K), the inverse Hessian, which is the covariance that a χ² test assumes.
        degrees: of freedom of `matrix`.
    """

    matrix: Array
    moves: Array
    inverse: Array
    degrees: float

    @classmethod
    def of_root(cls, root: Array, inverse: Array, degrees: float) -> "ModelError":
        """From a root as `Variation.root` gives it, or from the moves themselves."""
        return cls(root @ root.T, dealt(root), inverse, degrees)


@dataclass(frozen=True, eq=False)
class Covariance:
    """A covariance matrix, and its `kind`: "scores", "hessian" or "clustered"."""

    matrix: Array
    kind: str
    degrees: float = np.inf  # of freedom
    model: ModelError | None = None  # which the matrix includes

    def allowing_for(self, model: ModelError | None) -> "Covariance":
        """With this error added. Its degrees of freedom are the fewest of Satterthwaite's."""
        if model is None:
            return self
        matrix = self.matrix + model.matrix
        total = matrix.diagonal()
        share = model.matrix.diagonal()[total > 0] / total[total > 0]
        scatter = ((1 - share) ** 2 / self.degrees + share**2 / model.degrees).max(initial=0)
        degrees = max(1, round(1 / scatter)) if scatter > 1 / MANY_DEGREES else np.inf
        return Covariance(matrix, self.kind, degrees, model)

    @property
    def given_the_model(self) -> "Covariance":
        """Without the model's error."""
        if self.model is None:
            return self
        return Covariance(self.matrix - self.model.matrix, self.kind, self.degrees)

    def root(self) -> Array:
        """L with LLᵀ the matrix, (K, rank), longest axis last. The weights' units do not matter."""
        errors = np.sqrt(self.matrix.diagonal().clip(0))
        scale = np.where(errors > 0, errors, 1)
        variances, axes = np.linalg.eigh(self.matrix / np.outer(scale, scale))
        kept = variances > EPSILON * variances.max()
        return errors[:, None] * axes[:, kept] * np.sqrt(variances[kept])

    def part(self, entries: Array) -> "Covariance":
        """Of the unknowns with these indices."""
        block = np.ix_(entries, entries)
        model = self.model
        if model is not None:
            moves = model.moves[entries]
            model = ModelError(model.matrix[block], moves, model.inverse[block], model.degrees)
        return replace(self, matrix=self.matrix[block], model=model)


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

    @property
    def moves(self) -> Array | None:
        """`ModelError.moves`, if the fitted model was estimated."""
        if self.whole:
            return self.whole.model.moves if self.whole.model else None
        return self.draws.moves if self.draws else None

    def replicates(self) -> Array:
        """A column for each replicate: the move of the weights, and then its own variant."""
        moves = self.moves
        if moves is None:
            moves = np.zeros((len(self.spread), REPLICATES))
        return np.vstack([moves, np.eye(REPLICATES)])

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
        found.matrix[np.logical_or.outer(unknown, unknown)] = np.nan
        return found

    def leaves_open(self, gradients: Array) -> Array:
        """The mask of the (m, K) gradients that have a part along an uninformed direction."""
        in_x = gradients / self.spread
        along = np.linalg.norm(in_x @ self.uninformed, axis=1)
        return along > RESTS_ON * np.linalg.norm(in_x, axis=1)


def exceeds_chance(ratio: float, degrees: float, tests: int = 1) -> bool:
    """If decisions are independent, each ratio of variances is about χ²(d)/d. Bonferroni's test."""
    return bool(ratio > chdtri(degrees, FALSE_ALARM / tests) / degrees)
