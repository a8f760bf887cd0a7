"""Levenberg-Marquardt damping: how far a local model is trusted."""

from contextlib import suppress

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.optimise.step import LocalModel, TrialStep

LIGHT = 1e-7  # the damping to begin with, relative to the target's size
LEAST = 1e-13  # likewise, and all but none
SUFFICIENT = 0.01  # a step is taken if it gains this share of what was promised
GOOD = 0.7  # and the model is trusted much more if it gains this share
FAST_DECREASE, SLOW_DECREASE = 10, 1.5
INCREASE = 4  # after a failed step, the next is about this many times shorter
UNDAMPED_TRIES, MAX_UNDAMPED_TRIES = 2, 8  # without progress; the more if much is still promised
STALL = 1e3  # tolerances that may still be promised when no step helps: rounding is in the way
SOLVER_TRIES = 8


class Damping:
    def __init__(self, size: float) -> None:
        self.size, self.value, self._tries = size, LIGHT * size, 0

    def propose(self, model: LocalModel, tolerance: float) -> TrialStep:
        """The next step to try. If it promises no more than the tolerance, the search is over."""
        step = self._step(model)
        if step.gain <= tolerance and self._deserves_another_try(model, step, tolerance):
            self.value, self._tries = self._least(model), self._tries + 1
            step = self._step(model)
        # Far from here a likelihood saturates, and its model says nothing.
        reach = np.sqrt(len(step.move)) + np.linalg.norm(model.here.x)
        while (length := np.linalg.norm(step.move)) > reach and step.gain > tolerance:
            self.value = max(2 * self.value, float(step.gain / reach / length))
            step = self._step(model)
        return step

    def succeeded(self, model: LocalModel, step: TrialStep, rise: float, tolerance: float) -> None:
        decrease = FAST_DECREASE if rise > GOOD * step.gain else SLOW_DECREASE
        self.value = max(self._least(model), self.value / decrease)
        if rise > tolerance:
            self._tries = 0

    def failed(self, model: LocalModel, step: TrialStep) -> None:
        along = step.move @ (model.curvature @ step.move) / (step.move @ step.move or 1)
        self.value = INCREASE * self.value + (INCREASE - 1) * max(along, 0)

    @property
    def is_heavy(self) -> bool:
        return self.value > LIGHT * self.size

    def final_gap(self, model: LocalModel, step: TrialStep) -> float:
        """What is still promised. Under heavy damping a small promise only means a stall."""
        if not self.is_heavy:
            return max(step.gain, 0)
        return max(Damping(self.size)._step(model).gain, 0)

    def _deserves_another_try(self, model: LocalModel, step: TrialStep, tolerance: float) -> bool:
        """Damping shrinks the promise, so only an undamped one should end the search."""
        if self.value <= self._least(model) or self._tries == MAX_UNDAMPED_TRIES:
            return False
        return self._tries < UNDAMPED_TRIES or self.final_gap(model, step) > STALL * tolerance

    def _least(self, model: LocalModel) -> float:
        return LEAST * self.size / (1 + model.here.x @ model.here.x)

    def _step(self, model: LocalModel) -> TrialStep:
        """A solver that fails on a nearly singular model is given a more damped one."""
        for _ in range(SOLVER_TRIES):
            with suppress(SolverError):
                return model.best_step(self.value)
            self.value *= FAST_DECREASE**2
        return model.best_step(self.value)
