"""The directions in which the constraints that hold at a maximum leave it free to move."""

import numpy as np
from scipy.linalg import null_space

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import solve, solved
from cvxbirl.optimise.target import Space

TOUCHING = 1e-6  # in x, relative to the largest weight: a solver stops this short of a bound
PUSH = 1e-2  # likewise: how far a point is pushed out of the support, to be projected back
NUDGE = 1e-2  # of that push: how far it is then moved, to see if its projection follows


def pinned(space: Space, weights: Array) -> Space:
    """The space with every weight fixed that lies on a bound, or at the corner of an |w| term."""
    density = space.density
    room = np.minimum(weights - density.support.low, density.support.high - weights)
    cornered = (density.absolute > 0) | _fills_the_ball(density, weights)
    room = np.where(cornered, np.minimum(room, np.abs(weights)), room)
    held = room * space.spread <= TOUCHING * (1 + np.abs(weights * space.spread).max())
    low, high = (
        np.where(held, weights, density.support.low),
        np.where(held, weights, density.support.high),
    )
    return Space(density.with_bounds(low, high), space.spread, space.ignored)


def free_directions(space: Space, weights: Array, gradient: Array) -> Array:
    """(K, F), orthonormal in x. `gradient` is that of the whole objective, in the weights."""
    density, movable = space.density, pinned(space, weights).movable
    normals = []
    if density.support.sums_to_one or _fills_the_ball(density, weights):
        normal = np.sign(weights) / space.spread
        normals.append(normal / np.linalg.norm(normal))
    if density.support.needs_solver:
        normals += list(_blocked(space, weights, gradient).T)
    free = np.eye(len(weights))[:, movable]
    if not normals or not movable.any():
        return free
    # A normal that lies along the pinned weights leaves only noise on the others.
    overlaps = np.array(normals) @ free
    largest = np.linalg.norm(overlaps, 2)
    return free @ null_space(overlaps, NUDGE / largest) if largest > NUDGE else free


def _fills_the_ball(density: LogDensity, weights: Array) -> bool:
    return density.support.unit_ball and np.abs(weights).sum() > 1 - TOUCHING


def _blocked(space: Space, weights: Array, gradient: Array) -> Array:
    """The directions in which the projection on the support does not follow a nudge, (K, B).

    That needs nothing of a user's constraints but that they are convex.
    """
    outward = gradient / space.spread
    outward /= np.linalg.norm(outward) or 1
    unit = PUSH * (1 + np.abs(weights * space.spread).max()) / space.spread
    move, pushed = cp.Variable(len(weights)), cp.Parameter(len(weights))
    constraints = space.density.support.step_constraints(weights, unit, move)

    def check() -> Array | None:
        inside = space.density.support.contains(weights + unit * solved(move))
        return solved(move) if inside else None

    def projected(point: Array) -> Array:
        pushed.value = point
        found = solve(-cp.sum_squares(move - pushed), constraints, check)
        if found is None:
            raise SolverError("No solver could project on the prior's constraints. Simplify them.")
        return found

    centre = projected(outward)
    jacobian = np.array([projected(outward + NUDGE * e) - centre for e in np.eye(len(weights))])
    follows, axes = np.linalg.eigh((jacobian + jacobian.T) / (2 * NUDGE))
    return axes[:, follows < 0.5]
