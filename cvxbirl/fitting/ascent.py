"""The mode of a differentiable posterior: climb from several starts, and keep the highest.

A climb is Newton's method or the bundle method, on a `Target` made from the task. Two routes wrap
Newton's method in a sequence of easier problems: smoothings of a likelihood with many kinks, and
barriers at the edge of the weights with finite soft values. A likelihood may also have no maximum,
as with a flawless expert. A climb then stops once larger weights change nothing, and says so.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cvxbirl import switches
from cvxbirl.errors import InputError, SolverError, UnboundedError
from cvxbirl.fitting.identification import is_dense
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.bundle import bundle
from cvxbirl.optimise.concave import OutsideDomain
from cvxbirl.optimise.newton import newton
from cvxbirl.optimise.target import FLOOR, Maximum, Target

SMOOTH_TOLERANCE = 1e-10  # the promised gain, relative to the objective, at which to stop
KINKED_TOLERANCE = 1e-8  # likewise, for each weight
MAX_KINKED_TOLERANCE = 1e-5
BARRIER_TOLERANCE = 1e-6  # closer to the edge, episodes are too long for a double
BARRIER_CLIMB = 1e-8  # the tolerance of the climb under each barrier
# A climb stops when a typical decision has these log-odds, or ever closer ties would draw the
# weights on for ever. From SHARP up, the task may say that there is no need to go on.
NOISELESS = 3e4
SHARP = 100
SHRINKING = 3  # a sharp start is divided by this, again and again
MAX_RESTARTS = 4
RESTART_LENGTHS = 1, 5  # in x: as long as the best weights, short of saturating the likelihood
LEAST_LENGTH = 1e-8  # of a random direction, which is zero if all directions are null
FAR_LARGER = 1e3  # weights may grow if the prior allows them to be this many times as large
CLEARLY = 10  # tolerances by which one value is higher than another
LEVEL = 0.01  # the curvature along weights that may have no maximum, as a share of their gain

Climb = Callable[[Task[Differentiable], Array], Solution | None]


@dataclass(eq=False, kw_only=True)
class _Target(Target[Point]):
    """A target whose climb may stop sooner, by a tolerance that depends on the value reached."""

    further_tolerance: Callable[[float], float]

    def tolerance(self, value: float) -> float:
        return max(super().tolerance(value), self.further_tolerance(value))


def by_newton(task: Task[Differentiable]) -> Solution:
    """Damped Newton steps, for a smooth likelihood."""
    return _best_of_starts(task, _newton)


def by_bundle(task: Task[Differentiable]) -> Solution:
    """The region-wise ascent: each piece of the bundle is an optimality region (Theorem 3)."""
    return _best_of_starts(task, _bundle)


def by_smoothing(task: Task[Differentiable]) -> Solution:
    """Round the kinks off, and sharpen them until that changes nothing."""
    return _best_of_starts(task, _smoothing)


def by_barrier(task: Task[Differentiable]) -> Solution:
    """For a maximum at the edge of the weights with finite soft values, where Newton stalls."""
    return _best_of_starts(task.again(restarts=0), _barrier)


def tempered(task: Task[Differentiable]) -> Task[Differentiable]:
    """The task with a sharp start shrunk, for as long as that fits better.

    Weights on their way to infinity make a poor start for another task: the few decisions that they
    now get wrong cost so much that no local model holds.
    """
    start = task.start
    if start is None or task.baseline.typical_log_odds(start) < SHARP:
        return task
    target = _target(task, task.baseline.evaluate)
    here = target.at(task.space.support.nearest(start, 1 / task.space.spread))
    while here and task.baseline.typical_log_odds(here.weights) >= SHARP:
        shrunk = target.after(here, here.x / SHRINKING - here.x)
        if shrunk is None or shrunk.value <= here.value:
            break
        here = shrunk
    return task.again(start=here.weights) if here else task


def _newton(task: Task[Differentiable], start: Array) -> Solution | None:
    target = _target(task, task.baseline.evaluate)
    return _solution(task, target, newton(target, start, task.trace))


def _bundle(task: Task[Differentiable], start: Array) -> Solution | None:
    target = _target(task, task.baseline.evaluate)
    return _solution(task, target, bundle(target, start, task.trace))


def _smoothing(task: Task[Differentiable], start: Array) -> Solution | None:
    exact = _target(task, task.baseline.evaluate)
    here = exact.at(start)
    weights = start
    for smooth in task.objective.smoothings():
        if here is None:
            return None
        target = _target(task, _starting_from(here.point, smooth))
        solution = _solution(task, target, newton(target, weights, task.trace))
        if solution is None:
            break
        before = here.value
        weights = solution.weights
        here = exact.at(weights, here)
        if here is None:
            return None
        error = max(abs(here.point.value - solution.log_likelihood), abs(here.value - before))
        can_sharpen = solution.scale_known and solution.converged
        if error <= exact.tolerance(here.value) or not can_sharpen:
            gap = min(solution.gap + (error if solution.scale_known else 0), exact.size)
            return replace(solution, log_likelihood=here.point.value, gap=gap, point=here.point)
    return _bundle(task, weights)


def _barrier(task: Task[Differentiable], start: Array) -> Solution | None:
    exact = _target(task, task.baseline.evaluate)
    best = None
    here = exact.at(start)
    for barrier in task.objective.barriers():
        target = _target(task.again(rough_tolerance=BARRIER_CLIMB), barrier.at)
        found = newton(target, here.weights, task.trace) if here else None
        before = here
        here = exact.at(found.at.weights) if found and found.converged else None
        if here is None or before is None:
            break
        gap = abs(here.value - before.value)  # each barrier costs a tenth of the last
        best = Maximum(here, gap, gap <= BARRIER_TOLERANCE * (abs(here.value) + exact.size))
        if best.converged:
            break
    return _solution(task, exact, best)


def _best_of_starts(task: Task[Differentiable], climb: Climb) -> Solution:
    baseline = task.baseline
    prior = task.prior
    best = task.first_answer
    if best is None and task.start is not None:
        best = climb(task, prior.support.nearest(task.start, 1 / task.space.spread))
    best = best or climb(task, baseline.weights)
    if best is None:
        raise SolverError("The likelihood cannot be climbed from any start. Rescale the features.")
    for _ in range(_restarts(task)):
        path = task.trace.path
        task.trace.path = []
        other = climb(task, _random_start(task, best.weights))
        if other and _is_better(task, other, best):
            best = other
        else:
            task.trace.path = path
    tolerance = relative_tolerance(task) * baseline.size
    at_zero = baseline.value_at_zero + prior.value(0 * best.weights)
    return replace(best, beats_zero=_value(task, best) > at_zero + best.gap + tolerance)


def _starting_from(
    first: Point, objective: Differentiable
) -> Callable[[Array, Point | None], Point]:
    return lambda weights, warm: objective.at(weights, warm or first)


def _restarts(task: Task[Differentiable]) -> int:
    """As many as were asked for, or as are cheap. A concave posterior needs none."""
    if task.restarts is not None:
        return task.restarts
    if task.objective.guarantee == "global":
        return 0
    problem = task.problem
    work = problem.mdp.available.size * len(problem.features) * problem.n_goals
    return min(MAX_RESTARTS, switches.RESTART_WORK // work)


def _random_start(task: Task[Differentiable], best: Array) -> Array:
    """Allowed weights in a random direction from the baseline, about as far off as the best."""
    spread = task.space.spread
    null = task.space.null
    x = task.options.generator.standard_normal(len(spread))
    x -= null @ (null.T @ x)
    length = np.clip(np.linalg.norm(best * spread), *RESTART_LENGTHS)
    x *= length / (np.linalg.norm(x) + LEAST_LENGTH)
    return task.space.support.nearest(task.baseline.weights + x / spread, 1 / spread)


def _is_better(task: Task[Differentiable], other: Solution, best: Solution) -> bool:
    """Clearly higher, or converged where the best is not and about as high."""
    margin = (
        CLEARLY * relative_tolerance(task) * (abs(_value(task, best)) + FLOOR * task.baseline.size)
    )
    lead = _value(task, other) - _value(task, best)
    return other.converged and lead > (margin if best.converged else -margin)


def _value(task: Task[Differentiable], solution: Solution) -> float:
    return solution.log_likelihood + task.prior.value(solution.weights)


def relative_tolerance(task: Task[Differentiable]) -> float:
    """The promised gain, as a share of the log posterior, at which a climb stops."""
    kinked = min(KINKED_TOLERANCE * task.space.support.size, MAX_KINKED_TOLERANCE)
    return max(task.rough_tolerance, kinked if task.objective.kinked else SMOOTH_TOLERANCE)


def _target(
    task: Task[Differentiable], evaluate: Callable[[Array, Point | None], Point]
) -> Target[Point]:
    """What a climb maximises. Weights whose values are not finite lie outside its domain."""

    def function(weights: Array, warm: Point | None) -> Point:
        try:
            return evaluate(weights, warm)
        except UnboundedError as error:
            gaining = task.objective.kinked and error.loop is not None
            raise OutsideDomain(task.finite.cut(error.loop) if gaining else None) from None
        except SolverError:  # the values are too large to find
            raise OutsideDomain from None

    def has_outgrown_the_noise(weights: Array) -> bool:
        log_odds = task.baseline.typical_log_odds(weights)
        if log_odds < SHARP or not _may_grow(task, weights):
            return False
        return log_odds > NOISELESS or bool(task.is_hopeless and task.is_hopeless(weights))

    return _Target(
        task.prior,
        task.space.spread,
        task.space.null,
        function=function,
        size=task.baseline.size,
        relative_tolerance=relative_tolerance(task),
        dense=_is_dense(task),
        is_far_enough=has_outgrown_the_noise,
        further_tolerance=task.tolerance_beside_bar,
    )


def _is_dense(task: Task[Differentiable]) -> bool:
    """Whether to write the Hessian out. Conjugate gradients need a box, and some conditioning."""
    problem = task.problem
    prior = task.prior
    if is_dense(problem):
        return True
    affordable = is_dense(problem, switches.MAX_DENSE_WEIGHTS)
    if not (prior.is_boxed_quadratic or affordable):
        raise InputError(
            f"With {prior.support.size:,} weights on this model, Laplace, Simplex and Constrained "
            f"cannot be used: they need a dense step, which is limited to "
            f"{switches.MAX_DENSE_WEIGHTS:,} "
            "weights. Use Box, Gaussian or RewardNorm, or fewer features."
        )
    conditioned = not prior.is_uniform or task.space.sensitivity is None
    return affordable and not (prior.is_boxed_quadratic and conditioned)


def _may_grow(task: Task[Differentiable], weights: Array) -> bool:
    """Whether the prior is indifferent to scaling these weights up."""
    return task.prior.is_uniform and task.space.support.contains(FAR_LARGER * weights)


def _solution(
    task: Task[Differentiable], target: Target[Point], maximum: Maximum[Point] | None
) -> Solution | None:
    """Where a climb stopped, with whether the data tell the scale of the weights there."""
    if maximum is None:
        return None
    at = maximum.at
    known = not (target.is_far_enough(at.weights) or _doubling_does_no_harm(task, target, maximum))
    return Solution(
        at.weights, at.point.value, maximum.gap, maximum.converged, at.point, scale_known=known
    )


def _doubling_does_no_harm(
    task: Task[Differentiable], target: Target[Point], maximum: Maximum[Point]
) -> bool:
    """Whether twice the weights fit as well, so that the likelihood has no maximum along them."""
    at = maximum.at
    gained = at.point.value - task.baseline.value
    margin = CLEARLY**2 * target.tolerance(at.value)
    if gained <= margin or not _may_grow(task, at.weights):
        return False
    curvature = at.point.curvature
    along = (curvature.dense if target.dense else curvature) @ at.weights[:, None]
    doubled = target.at(2 * at.weights, at) if at.weights @ along < LEVEL * gained else None
    return doubled is not None and doubled.value >= at.value - margin
