"""What a sampler's trajectory does at the edge of a prior's `Support`.

It never leaves the equations (fixed weights, a sum of one), since it moves in their null space. It
is reflected at linear inequalities and at the ball Σ|w| <= 1 (Neal 2011, section 5.1). That is
exact for any product of them, and leaves a ridge of the likelihood straight, where a logarithm
would bend it. At a curved constraint it just stops. The domain of each function in a constraint
is a constraint too.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.support import LinearRows, Support, is_linear, with_domains

# A straight move is given up after this many reflections, and so many more for each face.
REFLECTIONS = 50
REFLECTIONS_PER_FACE = 5


@dataclass(frozen=True, eq=False)
class Boundary:
    """normals·z <= room and, if there is a ball (centre, axes), Σ|centre + axes·z| <= 1."""

    normals: Array
    room: Array
    ball: tuple[Array, Array] | None = None

    @classmethod
    def of(cls, support: Support, basis: Array) -> Boundary:
        """The support's linear inequalities and its ball, on z with w = basis·z."""
        rows = _linear_rows(support, basis)
        rows = rows[~rows.equal]
        has_ball = support.unit_ball and not support.sums_to_one
        ball = (np.zeros(support.size), basis) if has_ball else None
        return cls(-rows.matrix.toarray(), rows.offset, ball)

    def seen_from(self, centre: Array, axes: Array) -> Boundary:
        """The same boundary, for the points centre + axes·z."""
        ball = self.ball and (self.ball[0] + self.ball[1] @ centre, self.ball[1] @ axes)
        return Boundary(self.normals @ axes, self.room - self.normals @ centre, ball)

    def move(self, position: Array, velocity: Array) -> tuple[Array, Array] | None:
        """The position and velocity after unit time, or None after too many reflections."""
        time_left = 1.0
        faces = len(self.room) + (len(self.ball[0]) if self.ball else 0)
        for _ in range(REFLECTIONS + REFLECTIONS_PER_FACE * faces):
            time, normal = self._first_hit(position, velocity, time_left)
            position = position + time * velocity
            time_left -= time
            if normal is None:
                return position, velocity
            velocity = velocity - 2 * (normal @ velocity) / (normal @ normal) * normal
        return None

    def _first_hit(
        self, position: Array, velocity: Array, time: float
    ) -> tuple[float, Array | None]:
        """When a face is first met, and its normal; or the whole time, and None."""
        normal = None
        if len(self.room):
            speeds = self.normals @ velocity
            gaps = (self.room - self.normals @ position).clip(0)
            met = np.flatnonzero(speeds * time > gaps)
            if len(met):
                times = gaps[met] / speeds[met]
                time = times.min()
                normal = self.normals[met[times.argmin()]]
        if self.ball:
            centre, axes = self.ball
            weights = centre + axes @ position
            change = axes @ velocity
            while True:  # Newton's method, which on a convex broken line ends at the crossing
                signs = np.sign(weights + time * change)
                speed = signs @ change
                gap = max(1 - signs @ weights, 0)
                if not (speed > 0 and gap / speed < time):
                    break
                time = gap / speed
                normal = signs @ axes
        return time, normal


@dataclass(frozen=True, eq=False)
class Curved:
    """A user's convex constraints that are not linear, built once to be tested many times."""

    weights: cp.Variable
    constraints: tuple[cp.Constraint, ...]

    @classmethod
    def of(cls, support: Support) -> Curved | None:
        """None if the support has no such constraints.

        Raises:
            InputError: if one has variables of its own.
        """
        if not support.separated.custom:
            return None
        weights = cp.Variable(support.size)
        constraints = with_domains(support.separated.custom_constraints(weights))
        if any(variable is not weights for each in constraints for variable in each.variables()):
            raise InputError(
                "Constrained: a constraint has variables of its own, so each step of the sampler "
                "would need a solver. Write the constraints in the weights alone."
            )
        return cls(weights, tuple(each for each in constraints if not is_linear(each, weights)))

    def hold(self, weights: Array) -> bool:
        """Whether these weights meet them all exactly."""
        self.weights.value = weights
        try:
            return all(np.max(constraint.violation()) <= 0 for constraint in self.constraints)
        except ValueError:  # outside the domain of one of its functions
            return False


def equations(support: Support, basis: Array) -> Array:
    """(E, K): the rows whose products with z the support holds fixed, where w = basis·z."""
    rows = _linear_rows(support, basis)
    return rows[rows.equal].matrix.toarray()


def _linear_rows(support: Support, basis: Array) -> LinearRows:
    return (support.bounds_as_rows() + support.separated.rows).in_basis(basis)
