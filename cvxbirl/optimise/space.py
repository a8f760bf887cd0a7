"""What an optimiser, the sampler or a covariance needs to know of the weights.

Three coordinates are in use. The *user's* weights go with the features as they were given. The
*working* weights w go with features that a double can tell apart, and the user's are basis·w.
And x = spread·w is scaled so that a unit of each weight matters about equally. A set of
directions is always held as orthonormal columns in x.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import solve, solved
from cvxbirl.optimise.support import Support

TOUCHING = 1e-6  # in x, relative to the largest weight: a solver stops this short of a bound
PUSH = 1e-2  # likewise: how far a point is pushed out of the support, to be projected back
NUDGE = 1e-2  # of that push: how far it is then moved, to see if its projection follows
NO_OVERLAP = 1e-14  # a unit direction whose squared part in the fixed weights is less has none
SAME_DIRECTION = 1e-7  # two directions are one if their cosine is within this of 1
# Directions that differ by less than this are one. After a change of basis, independent ones can
# differ in the eighth digit only, so the second figure holds there.
INDEPENDENT = 1e-6
INDEPENDENT_IN_BASIS = 1e-13


@dataclass(eq=False)
class WeightSpace:
    """K working weights, with their prior, their scales and the directions that do not matter.

    Attributes:
        density: the log prior, which holds the support.
        spread: (K,), how far a unit of each weight moves what the data reveal.
        null: (K, D), the directions along which the likelihood does not change.
        null_is_complete: false if there were too many weights to look for all of those.
        sensitivity: (K, K), with |sensitivity·x| the root mean square change in what the data
            reveal. None if there are too many weights to write it out.
        basis: (K, K), from the working weights to the user's. None if they are the same.
        user: the space of the user's weights, whose `null` changes no behaviour at all.
    """

    density: LogDensity
    spread: Array
    null: Array
    null_is_complete: bool = True
    sensitivity: Array | None = None
    basis: Array | None = None
    user: WeightSpace | None = None

    @property
    def support(self) -> Support:
        return self.density.support

    @cached_property
    def movable(self) -> Array:
        """The (K,) mask of the weights that the prior does not fix."""
        return self.support.low < self.support.high

    @cached_property
    def movable_null(self) -> Array:
        """The null directions that move no fixed weight."""
        if not self.null.size:
            return self.null
        on_fixed = self.null[~self.movable]
        overlaps, axes = np.linalg.eigh(on_fixed.T @ on_fixed)
        return self.null @ axes[:, overlaps < NO_OVERLAP]

    def under(self, density: LogDensity) -> WeightSpace:
        """The same weights with another prior."""
        return replace(self, density=density)

    def visible(self, vectors: Array) -> Array:
        """Vectors in x, less their parts along fixed weights and null directions."""
        null = self.movable_null
        return (self.movable * vectors.T).T - null @ (null.T @ vectors)

    def to_user(self, weights: Array) -> Array:
        """The user's weights, for (K,) or (K, m) working ones."""
        return weights if self.basis is None else self.basis @ weights

    def from_user(self, weights: Array) -> Array:
        """The working weights, for the user's."""
        return weights if self.basis is None else np.linalg.solve(self.basis, weights)

    def density_from_user(self, density: LogDensity) -> LogDensity:
        """A density on the user's weights, as one on the working weights."""
        return density if self.basis is None else density.in_basis(self.basis)

    def directions_to_user(self, directions: Array) -> Array:
        """The span of (K, D) directions in x, as orthonormal ones in the user's x."""
        moved = self.to_user(directions / self.spread[:, None]) * self.as_given.spread[:, None]
        if not moved.size:
            return moved
        cutoff = INDEPENDENT if self.basis is None else INDEPENDENT_IN_BASIS
        return scipy.linalg.orth(moved / np.linalg.norm(moved, axis=0), cutoff)

    @property
    def as_given(self) -> WeightSpace:
        """The space of the user's weights."""
        return self.user or self

    def pinned(self, weights: Array) -> WeightSpace:
        """With every weight fixed that lies on a bound here, or at the corner of an |w| term."""
        support = self.support
        room = np.minimum(weights - support.low, support.high - weights)
        has_corner = (self.density.absolute > 0) | self._fills_the_ball(weights)
        room = np.where(has_corner, np.minimum(room, np.abs(weights)), room)
        held = room * self.spread <= TOUCHING * (1 + np.abs(weights * self.spread).max())
        low = np.where(held, weights, support.low)
        high = np.where(held, weights, support.high)
        return self.under(self.density.with_bounds(low, high))

    def free_directions(self, weights: Array, gradient: Array) -> Array:
        """(K, F): the directions that the constraints which hold at a maximum leave free.

        Args:
            gradient: of the whole objective there, in the weights.
        """
        movable = self.pinned(weights).movable
        normals = []
        if self.support.sums_to_one or self._fills_the_ball(weights):
            normal = np.sign(weights) / self.spread
            normals.append(normal / np.linalg.norm(normal))
        if self.support.needs_solver:
            normals += list(self._blocked(weights, gradient).T)
        free = np.eye(len(weights))[:, movable]
        if not normals or not movable.any():
            return free
        # A normal that lies along the pinned weights leaves only noise on the others.
        overlaps = np.array(normals) @ free
        largest = np.linalg.norm(overlaps, 2)
        if largest <= NUDGE:
            return free
        return free @ scipy.linalg.null_space(overlaps, NUDGE / largest)

    def _fills_the_ball(self, weights: Array) -> bool:
        """Whether the limit Σ|w| <= 1 binds."""
        return self.support.unit_ball and np.abs(weights).sum() > 1 - TOUCHING

    def _blocked(self, weights: Array, gradient: Array) -> Array:
        """(K, B): the directions in which the projection on the support does not follow a nudge.

        That needs nothing of a user's constraints but that they are convex.
        """
        outward = gradient / self.spread
        outward /= np.linalg.norm(outward) or 1
        unit = PUSH * (1 + np.abs(weights * self.spread).max()) / self.spread
        move = cp.Variable(len(weights))
        pushed = cp.Parameter(len(weights))
        constraints = self.support.step_constraints(weights, unit, move)

        def check() -> Array | None:
            inside = self.support.contains(weights + unit * solved(move))
            return solved(move) if inside else None

        def projected(point: Array) -> Array:
            pushed.value = point
            found = solve(-cp.sum_squares(move - pushed), constraints, check)
            if found is None:
                raise SolverError(
                    "No solver could project on the prior's constraints. Simplify them."
                )
            return found

        centre = projected(outward)
        axes = np.eye(len(weights))
        jacobian = np.array([projected(outward + NUDGE * axis) - centre for axis in axes])
        follows, directions = np.linalg.eigh((jacobian + jacobian.T) / (2 * NUDGE))
        return directions[:, follows < 0.5]


def within(directions: Array, others: Array) -> Array:
    """The directions that two spans share, each given by orthonormal columns."""
    if not (directions.size and others.size):
        return others[:, :0]
    _, cosines, axes = np.linalg.svd(directions.T @ others, full_matrices=False)
    return others @ axes[cosines > 1 - SAME_DIRECTION].T
