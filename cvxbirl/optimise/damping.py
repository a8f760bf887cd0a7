"""Levenberg-Marquardt damping: how far a local model is trusted.

A step maximises the model with H + λI in place of its curvature H. The damping λ falls after a step
that gains about what the model promised, and rises after one that fails.
"""

from contextlib import suppress

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.optimise.step import LocalModel, TrialStep

LIGHT = 1e-7  # the damping to begin with, relative to the target's size
LEAST = 1e-13  # the least that it falls to, likewise: all but none
SUFFICIENT = 0.01  # a step is taken if it gains this share of what was promised
GOOD = 0.7  # and the model is trusted much more if it gains this share
FAST_DECREASE = 10  # the damping is divided by this after a good step
SLOW_DECREASE = 1.5  # and by this after one that is only sufficient
INCREASE = 4  # after a failed step, the next is about this many times shorter
UNDAMPED_TRIES = 2  # undamped steps that may bring no progress before a search ends
MAX_UNDAMPED_TRIES = 8  # the same, while the undamped model still promises much
STALL = 1e3  # tolerances that may still be promised when no step helps: rounding is in the way
SOLVER_TRIES = 8  # times that the damping is raised for a solver that fails on a step


class Damping:
    """The damping λ as `value`, for a target whose values have this size."""

    def __init__(self, size: float) -> None:
        self.size = size
        self.value = LIGHT * size
        self._tries = 0

    def propose(self, model: LocalModel, tolerance: float) -> TrialStep:
        """The next step to try. If it promises no more than the tolerance, the search is over."""
        step = self._step(model)
        if step.gain <= tolerance and self._deserves_another_try(model, step, tolerance):
            self.value = self._least(model)
            self._tries += 1
            step = self._step(model)
        # Far from here a likelihood saturates, and its model says nothing.
        reach = np.sqrt(len(step.move)) + np.linalg.norm(model.here.x)
        while np.linalg.norm(step.move) > reach and step.gain > tolerance:
            length = np.linalg.norm(step.move)
            self.value = max(2 * self.value, float(step.gain / reach / length))
            step = self._step(model)
        return step

    def succeeded(self, model: LocalModel, step: TrialStep, rise: float, tolerance: float) -> None:
        """Lower the damping after a step that was taken, and gained `rise`."""
        decrease = FAST_DECREASE if rise > GOOD * step.gain else SLOW_DECREASE
        self.value = max(self._least(model), self.value / decrease)
        if rise > tolerance:
            self._tries = 0

    def failed(self, model: LocalModel, step: TrialStep) -> None:
        """Raise the damping, so that the curvature along the step grows by `INCREASE`."""
        along = step.move @ (model.curvature @ step.move) / (step.move @ step.move or 1)
        self.value = INCREASE * self.value + (INCREASE - 1) * max(along, 0)

    @property
    def is_heavy(self) -> bool:
        """Whether the damping is above its first value."""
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
        """The least damping. It falls as the weights grow, since the curvature does."""
        return LEAST * self.size / (1 + model.here.x @ model.here.x)

    def _step(self, model: LocalModel) -> TrialStep:
        """A solver that fails on a nearly singular model is given a more damped one."""
        for _ in range(SOLVER_TRIES):
            with suppress(SolverError):
                return model.best_step(self.value)
            self.value *= FAST_DECREASE**2
        return model.best_step(self.value)
