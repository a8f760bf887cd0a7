"""Damped Newton ascent from one start, on a posterior that is smooth within each region.

A maximum often sits on a boundary between regions, where no one gradient vanishes. So the climb
keeps the gradients of the regions that it has just seen, and steps by the best of their mixtures
(a bundle method). It stops when even that promises no gain, which holds on a boundary too.
"""

import numpy as np

from cvxbirl.fitting.landscape import Landscape, Sample
from cvxbirl.fitting.task import Solution
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.curvature import free_step
from cvxbirl.optimise.master import Plane

LIGHT = 1e-7  # the damping to begin with, relative to the objective


class Climb:
    def __init__(
        self, land: Landscape, objective: Differentiable, weights: Array, point: Point
    ) -> None:
        self.land, self.objective, self.weights, self.point = land, objective, weights, point
        self.curvature, self.here = land.curvature(point), land.sample(weights, point)
        self.damping, self.drift = LIGHT * land.size, 0.0
        self.seen: list[Sample] = []

    def run(self) -> Solution:
        land, kinked, patience = self.land, self.objective.kinked, 2
        land.task.trace.path.append(self.weights)
        # At zero all regions meet, and a step that is not taken on trust may never leave it.
        trusting = kinked and not self.weights.any()
        for _ in range(land.task.trace.max_iterations):
            if land.is_noiseless(self.weights):
                return Solution(
                    self.weights, self.point.value, 0, point=self.point, scale_known=False
                )
            tolerance = land.tolerance(self.here.value)
            step, gain = self._step()
            if gain <= tolerance and self.damping > self._least_damping and patience:
                # Damping shrinks the promise, so only an undamped one ends the task.
                self.damping, patience = self._least_damping, patience - 1
                step, gain = self._step()
            # Far from here the likelihood saturates, and the model of it says nothing.
            reach = np.sqrt(len(step)) + np.linalg.norm(self.here.x)
            while np.linalg.norm(step) > reach and gain > tolerance:
                self.damping = max(2 * self.damping, gain / reach / np.linalg.norm(step))
                step, gain = self._step()
            land.task.trace.tick(self.here.value, gain)
            if gain <= tolerance:
                return self._stop(step, gain, tolerance)
            walls, weights = len(land.master.walls), self._after(step)
            trial = land.visit(self.objective, weights)
            rise = land.height(weights, trial) - self.here.value
            if trial is not None and (rise > 0.01 * gain or trusting):
                self.seen += [self.here] if kinked and not trusting else []
                self._move(weights, trial, step)
                self.damping = max(
                    self._least_damping, self.damping / (10 if rise > 0.7 * gain else 1.5)
                )
                trusting, patience = False, 2 if rise > tolerance else patience
            elif len(land.master.walls) == walls:
                near = trial is not None and kinked and rise > -100 * gain
                self._stay(land.sample(weights, trial) if trial and near else None, step, gain)
        return self._solution(gain, False)

    @property
    def _least_damping(self) -> float:
        return 1e-13 * self.land.size / (1 + self.here.x @ self.here.x)

    def _after(self, step: Array) -> Array:
        return self.land.prior.project((self.here.x + step) / self.land.spread)

    def _move(self, weights: Array, point: Point, step: Array) -> None:
        land, before, self.weights, self.point = self.land, self.here, weights, point
        self.drift += np.sqrt(max(step @ (self.curvature @ step), 0) / (abs(before.value) + 1e-300))
        close = self.objective.kinked and land.dense and self.drift < 0.02
        if not close:
            self.curvature, self.drift = land.curvature(point), 0.0
        self.here = land.sample(weights, point)
        if close:  # a region's own curvature is the same here, but kinks blunt it
            self.curvature.soften(step, before.gradient - self.here.gradient)
        land.task.trace.path.append(weights)

    def _stay(self, sample: Sample | None, step: Array, gain: float) -> None:
        """After a failed step: damp a little if a new region explains the failure, else a lot."""
        bend = step @ (self.curvature @ step)
        if sample is not None:
            self.seen.append(sample)
            slopes, errors = self._planes([sample])
            if errors[1] + slopes[1] @ step - bend / 2 < gain / 2:
                self.damping *= 1.3 if sample.value > self.here.value - gain else 2
                return
        self.damping = 4 * self.damping + 3 * bend / (step @ step or 1)

    def _stop(self, step: Array, gain: float, tolerance: float) -> Solution:
        if self.damping > LIGHT * self.land.size:  # no step has helped, but is none promised?
            self.damping = LIGHT * self.land.size
            gain = self._step()[1]
        elif not self.objective.kinked and gain > tolerance / 100:  # a last step doubles the digits
            last = self.land.visit(self.objective, weights := self._after(step))
            if last is not None and self.land.height(weights, last) > self.here.value - tolerance:
                self.weights, self.point = weights, last
        return self._solution(gain, gain <= 1e3 * tolerance)

    def _solution(self, gain: float, converged: bool) -> Solution:
        """If doubling the weights does no harm, the likelihood has no maximum along them."""
        land, x, value = self.land, self.here.x, self.point.value
        won, slack = self.here.value - land.baseline, 100 * land.tolerance(self.here.value)
        level = won > slack and land.is_open(self.weights) and x @ (self.curvature @ x) < 0.01 * won
        doubled = land.visit(self.objective, 2 * self.weights) if level else None
        known = doubled is None or doubled.value < value - slack
        return Solution(self.weights, value, max(gain, 0), converged, self.point, scale_known=known)

    def _step(self) -> tuple[Array, float]:
        """The best step under the model, and the gain that it promises."""
        land, spread, centre = self.land, self.land.spread, self.weights
        slopes, errors = self._planes(self.seen)
        step, gain, shares = free_step(self.curvature, self.damping, slopes, errors)
        free = land.prior.is_boxed_quadratic and land.prior.contains(centre + step / spread, 0)
        if not free or land.master.walls:
            root, size = (
                self.curvature.root(self.damping) * spread,
                1e6 * land.tolerance(self.here.value),
            )
            unit = np.sqrt(size) / np.linalg.norm(root, axis=0)
            planes = [
                Plane(e - slope @ self.here.x, slope * spread) for slope, e in zip(slopes, errors)
            ]
            taken = land.master.step(
                planes, centre, np.minimum(unit, land.prior.extent(unit)), root, size
            )
            step, shares = (taken.weights - centre) * spread, taken.shares
            gain = taken.value - land.master.prior.value(centre)
        useful = (shares[1:] > 1e-7) | (np.arange(len(self.seen)) >= len(self.seen) - 2)
        most = len(step) + 5 if land.dense else 4
        self.seen = [sample for sample, keep in zip(self.seen, useful) if keep][-most:]
        return step, gain

    def _planes(self, samples: list[Sample]) -> tuple[Array, Array]:
        """Each sample's region, continued to here: its gradient, and how far off it lies."""
        here, absolute = self.here, self.land.prior.absolute / self.land.spread
        slopes, errors = [here.gradient], [0.0]
        for sample in samples:
            way = here.x - sample.x
            bend = self.curvature @ way
            excess = sample.value + way @ (sample.gradient - bend / 2) - here.value
            excess += absolute @ (np.abs(sample.x) - np.abs(here.x))
            slopes.append(sample.gradient - bend)
            errors.append(max(abs(excess), 0.05 * (way @ bend)))
        return np.array(slopes), np.array(errors)
