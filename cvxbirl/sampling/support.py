"""The weights that a prior allows, in the form that a sampler needs.

Equalities (fixed weights, a sum of one) go by a linear change of variables. Linear inequalities and
the ball Σ|w| <= 1 are walls, off which a trajectory bounces (Neal 2011, section 5.1). That is
exact for any product of them, and leaves a ridge of the likelihood straight, where a logarithm
would bend it. At a curved constraint a trajectory just stops. The domain of each of its functions
is a constraint too.
"""

from dataclasses import dataclass, replace

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity, with_domains
from cvxbirl.optimise.lazy import cp

BOUNCES, BOUNCES_A_WALL = 50, 5  # in one straight move; with more, it is given up


@dataclass(frozen=True, eq=False)
class Walls:
    """normals·z <= room and, if there is a ball (centre, axes), Σ|centre + axes·z| <= 1."""

    normals: Array
    room: Array
    ball: tuple[Array, Array] | None = None

    def seen_from(self, centre: Array, axes: Array) -> "Walls":
        """The same walls, for the points centre + axes·z."""
        ball = self.ball and (self.ball[0] + self.ball[1] @ centre, self.ball[1] @ axes)
        return Walls(self.normals @ axes, self.room - self.normals @ centre, ball)

    def move(self, position: Array, velocity: Array) -> tuple[Array, Array] | None:
        """The position and velocity after unit time, or None after too many bounces."""
        left, walls = 1.0, len(self.room) + (len(self.ball[0]) if self.ball else 0)
        for _ in range(BOUNCES + BOUNCES_A_WALL * walls):
            time, normal = self._first_hit(position, velocity, left)
            position, left = position + time * velocity, left - time
            if normal is None:
                return position, velocity
            velocity = velocity - 2 * (normal @ velocity) / (normal @ normal) * normal
        return None

    def _first_hit(
        self, position: Array, velocity: Array, time: float
    ) -> tuple[float, Array | None]:
        """When a wall is first met, and its normal; or the whole time, and None."""
        normal = None
        if len(self.room):
            speeds, gaps = self.normals @ velocity, (self.room - self.normals @ position).clip(0)
            if len(met := np.flatnonzero(speeds * time > gaps)):
                times = gaps[met] / speeds[met]
                time, normal = times.min(), self.normals[met[times.argmin()]]
        if self.ball:
            centre, axes = self.ball
            weights, change = centre + axes @ position, axes @ velocity
            while True:  # Newton's method, which on a convex broken line ends at the crossing
                signs = np.sign(weights + time * change)
                speed, gap = signs @ change, max(1 - signs @ weights, 0)
                if not (speed > 0 and gap / speed < time):
                    break
                time, normal = gap / speed, signs @ axes
        return time, normal


@dataclass(frozen=True, eq=False)
class Curved:
    """A user's convex constraints that are not linear."""

    weights: "cp.Variable"
    constraints: tuple["cp.Constraint", ...]

    def hold(self, weights: Array) -> bool:
        self.weights.value = weights
        try:
            return all(np.max(constraint.violation()) <= 0 for constraint in self.constraints)
        except ValueError:  # outside the domain of one of its functions
            return False


@dataclass(frozen=True, eq=False)
class Support:
    """A prior's constraints, in the user's weights."""

    equalities: Array  # (E, K): rows whose products with the weights are fixed
    walls: Walls
    curved: Curved | None

    @classmethod
    def of(cls, density: LogDensity) -> "Support":
        size, fixed = len(density.low), density.low == density.high
        axes = np.eye(size)
        below, above = np.isfinite(density.low) & ~fixed, np.isfinite(density.high) & ~fixed
        equal, unequal, curved = _custom(density) if density.custom else ([], [], None)
        normals = np.vstack([-axes[below], axes[above], *(rows for rows, _ in unequal)])
        room = np.hstack([-density.low[below], density.high[above], *(b for _, b in unequal)])
        ball = (np.zeros(size), axes) if density.unit_ball and not density.sums_to_one else None
        total = np.ones((int(density.sums_to_one), size))
        return cls(np.vstack([axes[fixed], total, *equal]), Walls(normals, room, ball), curved)


def _custom(density: LogDensity) -> tuple[list[Array], list[tuple[Array, Array]], Curved | None]:
    """The rows of the equalities, the rows and bounds of the linear inequalities, and the rest."""
    size = len(density.low)
    weights, own = cp.Variable(size), replace(LogDensity.flat(size), custom=density.custom)
    equal, unequal, curved = [], [], []
    for constraint in with_domains(own.constraints(np.zeros(size), np.ones(size), weights)):
        if any(variable is not weights for variable in constraint.variables()):
            raise InputError(
                "Constrained: a constraint has variables of its own, so each step of the sampler "
                "would need a solver. Write the constraints in the weights alone."
            )
        if isinstance(constraint, cp.constraints.Equality | cp.Zero):
            equal.append(_affine(constraint.expr, weights)[0])
        elif isinstance(constraint, cp.constraints.Inequality) and constraint.expr.is_affine():
            unequal.append(_affine(constraint.expr, weights))
        else:
            curved.append(constraint)
    return equal, unequal, Curved(weights, tuple(curved)) if curved else None


def _affine(expression: "cp.Expression", weights: "cp.Variable") -> tuple[Array, Array]:
    """A and b, where the expression is A·w - b."""
    values = []
    for point in np.eye(weights.size + 1, weights.size):  # each axis, and then zero
        weights.value = point
        values.append(np.array(expression.value, float).ravel())
    return (np.array(values[:-1]) - values[-1]).T, -values[-1]
