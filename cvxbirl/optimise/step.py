"""One step of an ascent: the move d in x that maximises the local model

    min_j (offsets_j + slopes_j·d) - ½ dᵀ(H + damping·I)d - the rise in the density's |w| terms

within the density's support and the feasibility cuts. Newton's method has one plane, and the
bundle method several.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, lsq_linear, minimize, nnls

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.curvature import Curvature, DenseCurvature
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import solve, solved
from cvxbirl.optimise.target import Iterate, Target

TINY = 1e-300  # keeps a divisor above zero
HUGE = 1e100  # the largest entry of a least-squares problem, so that its square is finite
CONSTRAINT_WEIGHT = 1e3  # of Σθ = 1 in the dual's least squares, as a multiple of the minimum
SOLVER_RANGE = 1e6  # a solver sees gains in units of this many tolerances
BOX_ITERATIONS = 500  # of L-BFGS-B in one step; a step that is cut short still gains


@dataclass(frozen=True, eq=False)
class TrialStep:
    """A move in x that has not been tried yet."""

    move: Array
    gain: float  # that the model promises
    shares: Array  # how much each plane holds the step back; they sum to 1


@dataclass(frozen=True, eq=False)
class LocalModel:
    """The model above, about the iterate `here`."""

    target: Target
    here: Iterate
    curvature: Curvature
    slopes: Array  # (planes, K)
    offsets: Array  # (planes,), the first 0 and none negative

    def best_step(self, damping: float) -> TrialStep:
        """The model's maximum, by the cheapest method that its constraints allow.

        Raises:
            SolverError: if no solver's step passes its check.
        """
        target = self.target
        density = target.density
        free = self._free_step(damping)
        weights = self.here.weights + free.move / target.spread
        if density.is_boxed_quadratic and not target.cuts and density.support.contains(weights, 0):
            return free
        if not isinstance(self.curvature, DenseCurvature):
            return self._step_in_box(damping, free)
        root = self.curvature.root(damping)
        if density.is_boxed_quadratic and not target.cuts and len(self.offsets) == 1:
            return self._least_squares_step(damping, root, free) or self._solver_step(damping, root)
        return self._solver_step(damping, root)

    def gain(self, move: Array, damping: float) -> float:
        """What the model promises for a move."""
        x = self.here.x
        absolute = self.target.density.absolute / self.target.spread
        fall = move @ (self.curvature @ move + damping * move) / 2
        fall += absolute @ (np.abs(x + move) - np.abs(x))
        return float((self.offsets + self.slopes @ move).min() - fall)

    def _free_step(self, damping: float) -> TrialStep:
        """The step with no constraints, by its dual, which mixes the planes' own Newton steps."""
        moves = self.curvature.solve(self.slopes.T, damping)
        gram = self.slopes @ moves
        shares = _least_on_simplex((gram + gram.T) / 2, self.offsets)
        gain = shares @ gram @ shares / 2 + shares @ self.offsets
        return TrialStep(moves @ shares * self.target.movable, float(gain), shares)

    def _least_squares_step(self, damping: float, root: Array, free: TrialStep) -> TrialStep | None:
        """The point of the box nearest the free step, as the curvature measures distance."""
        movable = self.target.movable
        low, high = self._box
        bounds = (low[movable], high[movable])
        move = np.zeros(len(low))
        found = lsq_linear(root[:, movable], root @ free.move, bounds, "bvls", tol=1e-14)
        move[movable] = found.x
        gain = self.gain(move, damping)
        return TrialStep(move, gain, free.shares) if found.status > 0 and gain >= 0 else None

    @property
    def _box(self) -> tuple[Array, Array]:
        """The bounds on a move."""
        density = self.target.density
        spread = self.target.spread
        return (
            density.support.low * spread - self.here.x,
            density.support.high * spread - self.here.x,
        )

    def _solver_step(self, damping: float, root: Array) -> TrialStep:
        """The step by cvxpy, for any prior. `root` is a square root of the damped curvature."""
        target = self.target
        density = target.density
        centre = self.here.weights
        tolerance = target.tolerance(self.here.value)
        size = SOLVER_RANGE * tolerance
        # The solver's variable is the change in the weights, in a unit worth `size` of curvature.
        unit = np.sqrt(size) / np.linalg.norm(root, axis=0) / target.spread
        unit = np.minimum(unit, density.support.extent(unit))
        in_x = unit * target.spread
        change = cp.Variable(len(unit))
        lowest = cp.Variable(1)
        rows = np.column_stack(
            [self.offsets, self.slopes * in_x, np.full_like(self.offsets, -size)]
        )
        spans = np.abs(rows).max(axis=1)
        below = (rows / spans[:, None]) @ cp.hstack([np.ones(1), change, lowest]) >= 0
        goal = lowest[0] - cp.sum_squares((root * in_x / np.sqrt(2 * size)) @ change)
        if density.absolute.any():
            absolutes = cp.abs(centre / unit + change) - np.abs(centre / unit)
            goal -= (density.absolute * unit / size) @ absolutes
        constraints = [below, *density.support.step_constraints(centre, unit, change)]
        if target.cuts:
            normals = np.array([cut.slope * unit for cut in target.cuts])
            room = -np.array([cut(centre) for cut in target.cuts])
            lengths = np.abs(normals).max(axis=1) + np.abs(room) + TINY
            constraints.append((normals / lengths[:, None]) @ change <= room / lengths)

        def check() -> TrialStep | None:
            weights = density.support.project(centre + unit * solved(change))
            if not density.support.contains(weights):
                return None
            move = (weights - centre) * target.spread
            gain = self.gain(move, damping)
            if not gain > -size:  # staying put gains nothing, so a loss is the solver's error
                return None
            duals = np.maximum(np.ravel(below.dual_value) / spans, TINY)
            return TrialStep(move, gain, duals / duals.sum())

        step = solve(goal, constraints, check)
        if step is None:
            raise SolverError(
                "No solver could take a step within the prior. Simplify its constraints."
            )
        return step

    def _step_in_box(self, damping: float, free: TrialStep) -> TrialStep:
        """The step by Hessian products alone, for the free step's mixture of planes."""
        slope = free.shares @ self.slopes
        box = Bounds(*self._box)

        def loss(move: Array) -> tuple[float, Array]:
            fall = self.curvature @ move + damping * move
            return float(move @ (fall / 2 - slope)), fall - slope

        start = np.clip(free.move, box.lb, box.ub)
        if not loss(start)[0] < 0:
            start = np.zeros_like(start)
        options = {"maxiter": BOX_ITERATIONS, "ftol": 1e-12, "gtol": 0}
        found = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=box, options=options)  # type: ignore[call-overload]
        return TrialStep(found.x, float(free.shares @ self.offsets - found.fun), free.shares)


def _least_on_simplex(gram: Array, offsets: Array) -> Array:
    """The θ on the simplex that minimises ½ θᵀGθ + offsets·θ, by non-negative least squares.

    Lawson and Hanson's least-distance form is exact as its weight on the constraint grows, but
    loses the offsets to rounding if that is far above the minimum. So each pass sets it anew.
    """
    if len(offsets) == 1:
        return np.ones(1)
    lengths = np.sqrt(np.abs(gram.diagonal())) + TINY
    eigenvalues, axes = np.linalg.eigh(gram / lengths / lengths[:, None])
    root = np.sqrt(eigenvalues.clip(0))[:, None] * axes.T * lengths
    corners = lengths**2 / 2 + offsets
    best = np.eye(len(offsets))[corners.argmin()]
    least = corners.min()
    while least > max(TINY, offsets.max() / HUGE):
        weight = CONSTRAINT_WEIGHT * least
        matrix = np.vstack([root / np.sqrt(weight), np.ones(len(best)), 1 - offsets / weight])
        matrix = matrix.clip(-HUGE, HUGE)
        norms = np.linalg.norm(matrix, axis=0)
        shares = nnls(matrix / norms, np.eye(len(matrix))[-1], maxiter=100 * len(best))[0] / norms
        shares /= shares.sum()
        value = np.sum((root @ shares) ** 2) / 2 + offsets @ shares
        if not value < least / CONSTRAINT_WEIGHT:
            return shares if value <= least else best
        best = shares
        least = value
    return best
