"""Damped Newton ascent, for posteriors that are smooth or smooth within each optimality region.

A maximum often sits on a boundary between regions, where no one gradient vanishes. So the ascent
keeps the gradients of the regions that it has just seen, and steps by the best of their mixtures
(a bundle method). It stops when even that promises no gain, which holds on a boundary too.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.convex.master import Master, Plane
from cvxbirl.errors import InputError, SolverError, UnboundedError
from cvxbirl.inference.search import Search, Solution
from cvxbirl.inference.steps import DenseCurvature, OperatorCurvature, free_step
from cvxbirl.model.arrays import Array
from cvxbirl.posterior.objectives import MAX_DENSE_FEATURES, Differentiable, Point, is_dense

SMOOTH_TOLERANCE = 1e-10  # the promised gain, relative to the objective, at which to stop
KINKED_TOLERANCE = 1e-8  # likewise, for each weight
NOISELESS = 3e4  # a typical decision's stakes, in units of the likelihood's noise
DEBUG = False


@dataclass(frozen=True, eq=False)
class _Sample:
    """The log posterior at x = spread·w; the gradient leaves out a Laplace term."""

    x: Array
    value: float
    gradient: Array


class Ascent:
    def __init__(self, search: Search, objective: Differentiable) -> None:
        known = search.known
        self.search, self.objective, self.prior = search, objective, search.prior
        self.spread, self.dense = (
            known.spread,
            is_dense(objective.problem.stacked if objective.kinked else objective.problem),
        )
        if not self.dense and not self.prior.is_quadratic:
            raise InputError(
                f"With {len(self.spread):,} weights on this model, the prior must be Flat, Gaussian or "
                f"RewardNorm: the others need a dense step, limited to {MAX_DENSE_FEATURES:,} weights. "
                "Use one of those, or fewer features."
            )
        shrink = sp.diags_array(1 / self.spread)
        self.precision = shrink @ self.prior.precision @ shrink
        # Its quadratic part travels with the curvature, so the master sees only the rest.
        self.master = Master(replace(self.prior.support, absolute=self.prior.absolute))
        origin = self.master.nearest(0 * self.spread, 1 / self.spread)
        self.origin, self.first = search.first_finite(objective.at, origin)
        self.baseline = self.first.value + self.prior.value(self.origin)
        self.size = abs(self.first.value) or 1.0
        self.null = self._ignored(known.null)

    def run(self, restarts: int, generator: np.random.Generator) -> Solution:
        best = self._climb(self.origin, self.first)
        for _ in range(restarts):
            if not best.scale_known:
                break
            x = generator.standard_normal(len(self.spread))
            x *= max(np.linalg.norm(best.weights * self.spread), 1) / np.linalg.norm(x)
            weights = self.master.nearest(
                self.origin + self._seen(x) / self.spread, 1 / self.spread
            )
            point = self._try(weights)
            if point is None:
                continue
            path, self.search.path = self.search.path, []
            other = self._climb(weights, point)
            higher = self._height(other) - self._height(best)
            margin = 10 * self._tolerance(self._height(best))
            if other.converged and higher > (margin if best.converged else -margin):
                best = other
            else:
                self.search.path = path
        if self.origin.any() and not self.prior.contains(0 * self.origin):
            return best
        zero = self._try(0 * self.origin) if self.origin.any() else self.first
        at_zero = -np.inf if zero is None else zero.value + self.prior.value(0 * self.origin)
        return replace(
            best, beats_zero=self._height(best) > at_zero + best.gap + self._tolerance(self.size)
        )

    def _climb(self, weights: Array, point: Point) -> Solution:
        here, curvature = self._sample(weights, point, bent=True)
        damping, seen, patience, drift = 1e-7 * self.size, [], 2, 0.0
        self.search.path.append(weights)
        # At zero all regions meet, and a step that is not taken on trust may never leave it.
        trusting = self.objective.kinked and not weights.any()
        for _ in range(self.search.max_iterations):
            tolerance, floor = (
                self._tolerance(here.value),
                1e-13 * self.size / (1 + here.x @ here.x),
            )
            if self._is_noiseless(weights):
                return Solution(weights, point.value, 0, point=point, scale_known=False)
            step, gain, seen = self._step(here, curvature, damping, seen)
            if gain <= tolerance and damping > floor and patience:
                # Damping shrinks the promise, so only an undamped one ends the search.
                damping, patience = floor, patience - 1
                step, gain, seen = self._step(here, curvature, damping, seen)
            self.search.tick(here.value, gain)
            done = gain <= tolerance
            trial_weights = self.prior.project((here.x + step) / self.spread)
            walls = len(self.master.walls)
            trial = None if done and self.objective.kinked else self._try(trial_weights)
            rise = (
                -np.inf
                if trial is None
                else trial.value + self.prior.value(trial_weights) - here.value
            )
            if DEBUG:
                print(
                    f"{here.value:.9f} gain {gain:.2e} rise {rise:.2e} damp {damping:.1e} n {len(seen)} |x| {np.linalg.norm(here.x):.3g}"
                )
            if done:
                if trial is not None and rise > -tolerance:
                    weights, point = trial_weights, trial
                if damping > floor:
                    gain = self._step(here, curvature, max(floor, 1e-7 * self.size), seen)[1]
                return self._finish(weights, point, here, curvature, gain, gain <= 1e3 * tolerance)
            if trial is not None and (rise > 0.01 * gain or trusting):
                if self.objective.kinked and not trusting:
                    seen.append(here)
                weights, point, trusting = trial_weights, trial, False
                drift += np.sqrt(max(step @ (curvature @ step), 0) / (abs(here.value) + 1e-300))
                if self.objective.kinked and self.dense and drift < 0.02:
                    # So close by, a region's own curvature is the same. Kinks blunt it, though.
                    before, here = here, self._sample(weights, point)[0]
                    curvature.soften(step, before.gradient - here.gradient)
                else:
                    (here, curvature), drift = self._sample(weights, point, bent=True), 0.0
                self.search.path.append(weights)
                damping = max(floor, damping / (10 if rise > 0.7 * gain else 1.5))
                patience = 2 if rise > tolerance else patience
            elif len(self.master.walls) == walls:
                stiffness = step @ (curvature @ step) / (step @ step or 1)
                learnt = False
                if trial is not None and self.objective.kinked and rise > -100 * gain:
                    seen.append(self._sample(trial_weights, trial)[0])
                    slopes, errors = self._planes(here, curvature, seen[-1:])
                    learnt = errors[1] + slopes[1] @ step - stiffness * (step @ step) / 2 < gain / 2
                growth = (0.3 if rise > -gain else 1) if learnt else 3
                damping += growth * (damping if learnt else damping + stiffness)
        return self._finish(weights, point, here, curvature, gain, False)

    def _finish(
        self,
        weights: Array,
        point: Point,
        here: _Sample,
        curvature: Any,
        gain: float,
        converged: bool,
    ) -> Solution:
        """If doubling the weights does no harm, the likelihood has no maximum along them."""
        solution = Solution(weights, point.value, max(gain, 0), converged, point)
        won = here.value - self.baseline
        tolerance = 100 * self._tolerance(here.value)
        level = (
            self.prior.is_uniform and won > tolerance and here.x @ (curvature @ here.x) < 0.01 * won
        )
        if level and self.prior.contains(1e3 * weights):
            doubled = self._try(2 * weights)
            if doubled is not None and doubled.value >= point.value - tolerance:
                return replace(solution, scale_known=False)
        return solution

    def _is_noiseless(self, weights: Array) -> bool:
        """Whether the weights have outgrown the expert's noise. Ever closer ties would draw them on."""
        if not (self.dense and self.prior.is_uniform):
            return False
        stakes = weights @ (self.first.curvature @ weights) / self.size
        return stakes > NOISELESS**2 and self.prior.contains(1e3 * weights)

    def _step(
        self, here: _Sample, curvature: Any, damping: float, seen: list[_Sample]
    ) -> tuple[Array, float, list[_Sample]]:
        """The step, the gain that it promises, and the samples still worth keeping."""
        slopes, errors = self._planes(here, curvature, seen)
        step, gain, shares = free_step(curvature, damping, slopes, errors)
        centre = here.x / self.spread
        free = self.prior.is_boxed_quadratic and self.prior.contains(centre + step / self.spread, 0)
        if not free or self.master.walls:
            root = curvature.root(damping) * self.spread
            size = 1e6 * self._tolerance(here.value)
            unit = np.sqrt(size) / np.linalg.norm(root, axis=0)
            unit = np.minimum(unit, self.prior.extent(unit))
            planes = [
                Plane(e - slope @ here.x, slope * self.spread) for slope, e in zip(slopes, errors)
            ]
            taken = self.master.step(planes, centre, unit, root, size)
            step, shares = taken.weights * self.spread - here.x, taken.shares
            gain = taken.value - self.master.prior.value(centre)
        most = len(step) + 5 if self.dense else 4
        kept = [
            sample
            for age, (sample, share) in enumerate(zip(seen[::-1], shares[:0:-1]))
            if share > 1e-7 or age < 2
        ]
        return step, gain, kept[:most][::-1]

    def _planes(self, here: _Sample, curvature: Any, seen: list[_Sample]) -> tuple[Array, Array]:
        """Each sample's region, continued to here: its gradient, and how far it is from applying."""
        slopes, errors = [here.gradient], [0.0]
        for sample in seen:
            way = here.x - sample.x
            bend = curvature @ way
            excess = sample.value + way @ (sample.gradient - bend / 2) - here.value
            excess += self.prior.absolute @ ((np.abs(sample.x) - np.abs(here.x)) / self.spread)
            slopes.append(sample.gradient - bend)
            errors.append(max(abs(excess), 0.05 * (way @ bend)))
        return np.array(slopes), np.array(errors)

    def _sample(self, weights: Array, point: Point, bent: bool = False) -> tuple[_Sample, Any]:
        curvature: Any = None
        if bent and self.dense:
            exact, precision = self._scaled(point.information), self.precision.toarray()
            if self.prior.is_flat:  # nothing else holds the weights still along these directions
                precision += np.abs(exact).max() * self.null @ self.null.T
            curvature = DenseCurvature(exact, lambda: self._scaled(point.curvature), precision)
        elif bent:
            curvature = OperatorCurvature(
                self._scaled(point.information),
                lambda: self._scaled(point.curvature),
                self.precision,
            )
        gradient = (
            self._seen(point.gradient / self.spread) + self.prior.gradient(weights) / self.spread
        )
        return _Sample(
            weights * self.spread, point.value + self.prior.value(weights), gradient
        ), curvature

    def _scaled(self, curvature: Any) -> Any:
        if not self.dense:
            shrink = sp.linalg.aslinearoperator(sp.diags_array(1 / self.spread))
            return shrink @ curvature @ shrink
        return self._seen(self._seen(curvature / np.outer(self.spread, self.spread)).T)

    def _seen(self, x: Array) -> Array:
        """Without the directions that the likelihood ignores, where only rounding lives."""
        return x - self.null @ (self.null.T @ x)

    def _ignored(self, null: Array) -> Array:
        """The unidentified directions that this likelihood ignores too; not all ignore shaping."""
        if not null.size:
            return null
        directions = null / self.spread[:, None]
        slope = directions.T @ self.first.gradient
        bends, axes = np.linalg.eigh(
            directions.T @ (self.first.curvature @ directions) + np.outer(slope, slope) / self.size
        )
        return null @ axes[:, np.abs(bends) <= 1e-9 * self.size]

    def _try(self, weights: Array) -> Point | None:
        """None where the values are not finite."""
        if not np.abs(weights * self.spread).max() < 1e12:
            return None
        try:
            return self.objective.at(weights)
        except UnboundedError as error:
            if self.objective.kinked and self.dense and error.loop is not None:
                self.master.walls.append(self.search.wall(error.loop))
        except SolverError:
            pass
        return None

    def _height(self, solution: Solution) -> float:
        return solution.log_likelihood + self.prior.value(solution.weights)

    def _tolerance(self, value: float) -> float:
        relative = (
            KINKED_TOLERANCE * len(self.spread) if self.objective.kinked else SMOOTH_TOLERANCE
        )
        return relative * (abs(value) + 0.01 * self.size)
