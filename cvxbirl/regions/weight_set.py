"""What every convex set of weights can answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError, UnexplainedError, needs_memory
from cvxbirl.model.checks import floats, unusable
from cvxbirl.model.features import Features
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.threads import one_thread
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.support import Support
from cvxbirl.priors import Prior
from cvxbirl.regions.polyhedron import Polyhedron

Query = TypeVar("Query", bound=Callable[..., Any])

MAX_RANGES = 2000  # the most weights for `ranges`, since each takes two linear programs


def searches(query: Query) -> Query:
    """Mark a public query of a set: it has one BLAS thread, and names itself if memory runs out."""
    return one_thread(needs_memory("searching the reward set", "features or states")(query))


class WeightSet(ABC):
    """The weights, within a prior's support, that fit what an expert did."""

    features: Features
    _set: Polyhedron

    @searches
    def ranges(self) -> Array:
        """The least and greatest value of each weight, (K, 2).

        Raises:
            UnexplainedError: if the set is empty.
        """
        self._require_members()
        return ranges_in(self._set)

    @searches
    def range_of(self, direction: ArrayLike) -> tuple[float, float]:
        """The least and greatest value of direction·w. Infinite if the prior lets it be."""
        direction = self._checked(direction, "direction")
        self._require_members()
        return _range_in(self._set, direction)

    def constraints(self, weights: cp.Expression) -> list[cp.Constraint]:
        """The set, prior included, as constraints for a cvxpy program of your own.

        Args:
            weights: an affine (K,) expression, such as `cp.Variable(K)`.
        """
        size = len(self.features)
        fits = isinstance(weights, cp.Expression) and weights.shape == (size,)
        if not (fits and weights.is_affine()):
            raise InputError(
                f"weights must be an affine cvxpy expression with one entry for each feature, "
                f"such as cp.Variable({size})."
            )
        return [*self._fitting(weights), *self._set.space.support.constraints(weights)]

    @abstractmethod
    def _fitting(self, weights: cp.Expression) -> list[cp.Constraint]:
        """The constraints under which the weights fit the expert."""

    @abstractmethod
    def _require_members(self) -> None:
        """Raise `UnexplainedError` if the set is empty."""

    def _checked(self, weights: ArrayLike, name: str) -> Array:
        array = floats(weights, name)
        if array.shape != (len(self.features),) or unusable(array).any():
            raise InputError(
                f"{name} must be {len(self.features)} finite numbers, one for each feature."
            )
        return array


def support_of(prior: Prior, features: Features) -> Support:
    """The weights that a user's prior allows."""
    if not isinstance(prior, Prior):
        raise InputError(f"prior must be one of cvxbirl.priors, not {prior!r}.")
    return prior.density(features).support


def has_choices(mdp: MDP) -> bool:
    """Whether any state has more than one action."""
    return bool((mdp.available.sum(axis=1) > 1).any())


def only_ties() -> UnexplainedError:
    """The error for a set whose rewards say nothing."""
    return UnexplainedError(
        "The only rewards that fit the expert are those under which all actions tie, such as "
        "zero, and they say nothing about any policy. Add features that can tell the expert's "
        "choices from the others, or allow it a slack with `RewardSet.near` (--slack)."
    )


def ranges_in(polyhedron: Polyhedron) -> Array:
    """The least and greatest value of each weight in a set that is not empty, (K, 2)."""
    size = len(polyhedron.space.spread)
    if size > MAX_RANGES:
        raise InputError(
            f"ranges is limited to {MAX_RANGES:,} weights. Ask `range_of` for those that matter."
        )
    return np.array([_range_in(polyhedron, axis) for axis in np.eye(size)])


def _range_in(polyhedron: Polyhedron, direction: Array) -> tuple[float, float]:
    ends = -polyhedron.most(-direction) + 0.0, polyhedron.most(direction) + 0.0  # never -0
    return min(ends), max(ends)  # rounding can swap the ends of a single point
