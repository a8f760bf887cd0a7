"""Damped Newton ascent on a smooth function, within a prior's support.

Each step d maximises g·d - ½ dᵀ(H + λI)d over the support, for the gradient g, minus the Hessian H
and the damping λ. That maximum, the step's promised gain, estimates the distance to the top.
"""

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.curvature import curvature_at
from cvxbirl.optimise.damping import STALL, SUFFICIENT, Damping
from cvxbirl.optimise.step import LocalModel, TrialStep
from cvxbirl.optimise.target import E, Iterate, Maximum, Target
from cvxbirl.optimise.trace import Trace

WORTH_A_LAST_STEP = 0.01  # the last step is taken if it promises this share of the tolerance


def newton(target: Target[E], start: Array, trace: Trace) -> Maximum[E] | None:
    """Climb until a step promises less than the tolerance. None if `start` is out of the domain."""
    here = target.at(start)
    model = None
    damping = Damping(target.size)
    if here is None:
        return None
    trace.path.append(start)
    for _ in trace.allowance():
        if target.is_far_enough(here.weights):
            return Maximum(here, 0, True)
        model = model or _model(target, here)
        tolerance = target.tolerance(here.value)
        step = damping.propose(model, tolerance)
        trace.tick(here.value, step.gain)
        if step.gain <= tolerance:
            if not damping.is_heavy and step.gain > WORTH_A_LAST_STEP * tolerance:
                here = _polished(target, here, step, tolerance)
            gap = damping.final_gap(model, step)
            return Maximum(here, gap, gap <= STALL * tolerance)
        trial = target.after(here, step.move)
        if trial and trial.value - here.value > SUFFICIENT * step.gain:
            damping.succeeded(model, step, trial.value - here.value, tolerance)
            here = trial
            model = None
            trace.path.append(here.weights)
        else:
            damping.failed(model, step)
    return Maximum(here, step.gain, False)


def _model(target: Target[E], here: Iterate[E]) -> LocalModel:
    """The quadratic model about an iterate, with its one plane."""
    curvature = curvature_at(target, here.point)  # first, so that its factors serve the gradient
    return LocalModel(target, here, curvature, target.gradient(here)[None], np.zeros(1))


def _polished(target: Target[E], here: Iterate[E], step: TrialStep, tolerance: float) -> Iterate[E]:
    """Near a maximum, one more step doubles the digits of the weights."""
    last = target.after(here, step.move)
    return last if last and last.value > here.value - tolerance else here
