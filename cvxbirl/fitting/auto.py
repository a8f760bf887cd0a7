"""The prior `Auto`: flat if the data determine the weights, and otherwise a tuned `RewardNorm`.

With wᵀGw = mean(R²), the norm's weight λ maximises the evidence in Laplace's approximation. That is
a fixed point of MacKay's rule, λ = tr((H + 2λG)⁻¹H) / (2 wᵀGw): the number of weights that the data
determine, over twice the mean square reward.

That λ forecasts well, but it is not known: on a weak signal it runs up, and the posterior shrinks
to a point. So errors and draws take the weakest λ that the evidence does not reject.

Each function here takes a task without the norm, and `norm`, the density of weight 1.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul

import numpy as np
from scipy.special import exprel

from cvxbirl import switches
from cvxbirl.errors import SolverError
from cvxbirl.fitting.covariance import observations
from cvxbirl.fitting.determination import examine, informative_directions
from cvxbirl.fitting.identification import is_dense
from cvxbirl.fitting.routes import solve
from cvxbirl.fitting.task import Mode, Solution, Task
from cvxbirl.likelihoods.objectives import Differentiable
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.curvature import ProductCurvature
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.trace import Trace
from cvxbirl.priors import Auto, Flat, Prior, default_norm

# A flawless expert makes the tuned prior wider without end, so its root mean square of β·R is
# capped. A higher cap lets fits of a few trajectories rule out actions that the expert later takes.
LARGEST_REWARD = 5.0
SMALLEST_REWARD = 1e-8  # a random expert makes it narrower without end
FIRST_REWARD = 1.0  # where the search starts
# With fewer than this for each of several weights, a flat fit can pass the test of what is
# determined and still forecast worse than chance.
OBSERVATIONS_A_WEIGHT = 20
REJECTED = 1.92  # a fall in log evidence: half the 95% point of χ² on one degree of freedom
# Errors reach back to the best fit, but draws do not, and a few decisions under a very wide prior
# throw them far past the truth. So their prior is widened by this factor, or to this root mean
# square of β·R if that is wider, and no further.
DRAWS_WIDENING = 2
DRAWS_REWARD = 1.5
LONGEST_STEP = 1.5  # in log λ, over which the evidence is integrated by one rule
NO_EFFECT = 0.05  # weights determined; with fewer, a stronger prior would change nothing
STEPS_A_DECADE = 10  # λ lies on a grid, so that rounding cannot change which is chosen
ROUGH = 1e-6  # the relative tolerance of the fits on the way
# Among very many weights, the trace is estimated from so many random vectors, each solved to this
# accuracy, with this share of the likelihood's size as damping.
PROBES = 4
PROBE_ACCURACY = 0.03
PROBE_DAMPING = 1e-13


def settled_prior(prior: Prior, norm_weight: float | None) -> Prior:
    """The prior with `Auto` replaced by what it settled on."""
    factors = [factor for factor in prior.factors if factor != Auto()]
    if norm_weight is not None:
        factors.insert(0, default_norm(norm_weight))
    return reduce(mul, factors) if factors else Flat()


def settle(task: Task[Differentiable], norm: Callable[[], LogDensity]) -> Mode:
    """The flat fit if it stands, or else the tuned one. Only the second needs the norm made."""
    is_scarce = _is_scarce(task)
    if is_dense(task.problem):
        flat = _flat(task.again(restarts=0) if is_scarce else task)
        if flat and flat.passes and not is_scarce:
            return flat
        return tune(task, norm(), flat)
    # With very many weights the flat fit seldom stands and is slow to fail, so it comes second.
    tuned = tune(task, norm())
    if is_scarce or not tuned.passes:
        return tuned
    flat = _flat(task.again(start=tuned.solution.weights))
    if flat is None:
        return tuned
    return flat if flat.passes else replace(tuned, determination=flat.determination)


def tune(task: Task[Differentiable], norm: LogDensity, flat: Mode | None = None) -> Mode:
    """The fit under the best λ. If there is a `flat` fit, that says what is undetermined."""
    task.trace.path = []
    task.trace.reached_limit = False
    weight, rough = _best_weight(_evidence_task(task), norm)
    determined = rough.determined if rough.weight == weight else None
    if not task.objective.is_probability:  # it is a mean over decisions, where the evidence sums
        weight = _on_grid(weight / task.problem.counts.sum())
    task = task.again(task.prior + _weighted(norm, weight), start=rough.solution.weights)
    solution = solve(task)
    if flat is None:
        return Mode(task, solution, examine(task, solution), weight, determined)
    solution = replace(solution, scale_known=flat.solution.scale_known)
    return Mode(task, solution, flat.determination, weight, determined)


def weakest(task: Task[Differentiable], norm: LogDensity, best: Mode) -> Mode:
    """The fit under the weakest λ whose log evidence is within REJECTED of the highest.

    The log evidence is the greatest log posterior plus Occam's term, whose slope in log λ is half
    the number of weights determined. So it is followed down from the best λ, a fit at a time.
    """
    least = _least_weight(task, norm)
    if best.norm_weight is not None and task.options.for_draws:
        widest = min(best.norm_weight / DRAWS_WIDENING, _weight_for(DRAWS_REWARD, task, norm))
        least = max(least, _on_grid(widest))
    if best.norm_weight is None or best.norm_weight <= least:
        return best
    task = task.again(trace=Trace(task.trace.max_iterations, task.trace.report))
    evidence = _evidence_task(task)
    if best.determined is None or evidence is not task:
        here = _Trial.at(evidence, norm, best.norm_weight, best.solution.weights)
    else:
        highest = best.solution.log_likelihood + best.task.prior.value(best.solution.weights)
        here = _Trial(best.norm_weight, best.solution, highest, best.determined)
    # The evidence bends by at most half the weights determined, so it falls no sooner than this.
    step = max(np.sqrt(4 * REJECTED / max(here.determined, NO_EFFECT)), np.log(10) / STEPS_A_DECADE)
    fall = 0.0
    weight = least
    start = here.solution.weights
    while here.weight > least:
        # While the prior swamps the data, the evidence is level, and one long step will do.
        level_stretch = np.log(NO_EFFECT / max(here.determined, NO_EFFECT * ROUGH))
        lower = max(here.weight / np.exp(max(min(step, LONGEST_STEP), level_stretch)), least)
        there = _Trial.at(evidence, norm, lower, here.solution.weights)
        further = max(fall + here.evidence_over(there), 0)
        if further > REJECTED:  # near its peak the evidence falls as a square
            share = (np.sqrt(REJECTED) - np.sqrt(fall)) / (np.sqrt(further) - np.sqrt(fall))
            weight = _on_grid(here.weight * (lower / here.weight) ** share)
            way = np.log(weight / here.weight) / np.log(lower / here.weight)
            start = start + way * (there.solution.weights - start)
            break
        here = there
        start = here.solution.weights
        fall = further
        step *= 2
    if weight >= best.norm_weight:
        return best
    task = task.again(task.prior + _weighted(norm, weight), start=start, restarts=0)
    return Mode(task, solve(task), best.determination, weight)


def _is_scarce(task: Task[Differentiable]) -> bool:
    """Whether errors that each pass the test add up to a poor forecast.

    Maximum likelihood loses about K/2N of held-out log-probability for each observation.
    """
    weights = task.space.movable.sum() - task.space.movable_null.shape[1]
    if weights <= 1 or task.objective.is_exact:
        return False
    return bool(observations(task.problem) < OBSERVATIONS_A_WEIGHT * weights)


def _flat(task: Task[Differentiable]) -> Mode | None:
    """The fit without the norm, or None if no optimiser finds one."""

    def fails_already(weights: Array) -> bool:
        """Larger weights only leave less information, so there is no need to go on."""
        point = task.baseline.evaluate(weights)
        return not examine(task, Solution(weights, point.value, 0, point=point)).passes

    is_costly = task.problem.mdp.available.size * task.problem.n_goals > switches.COSTLY_PAIRS
    try:
        first = solve(task.again(restarts=0, is_hopeless=fails_already if is_costly else None))
        mode = Mode(task, first, examine(task, first))
        if not mode.passes:  # then restarts would be wasted
            return mode
        best = solve(task.again(first_answer=first))
        return mode if best.weights is first.weights else Mode(task, best, examine(task, best))
    except SolverError:
        return None


@dataclass(frozen=True, eq=False)
class _Trial:
    """A rough fit under the norm of one weight λ."""

    weight: float
    solution: Solution
    log_posterior: float
    determined: float  # tr((H + 2λG)⁻¹H)
    square: float = np.nan  # the part of wᵀGw that a prior could remove; only MacKay reads it

    @classmethod
    def at(
        cls, task: Task[Differentiable], norm: LogDensity, weight: float, start: Array | None
    ) -> _Trial:
        prior = task.prior + _weighted(norm, weight)
        task = task.again(prior, start=start, restarts=0, rough_tolerance=ROUGH)
        solution = solve(task)
        log_posterior = solution.log_likelihood + prior.value(solution.weights)
        mackay = _mackay if is_dense(task.problem) else _mackay_by_products
        return cls(weight, solution, log_posterior, *mackay(task, solution, norm))

    def evidence_over(self, weaker: _Trial) -> float:
        """How much higher the log evidence is here. `determined` is taken as exponential."""
        few, many = sorted(max(trial.determined, ROUGH) for trial in (self, weaker))
        mean = few * exprel(np.log(many / few))
        occam = mean * np.log(self.weight / weaker.weight) / 2
        return self.log_posterior - weaker.log_posterior + occam


def _evidence_task(task: Task[Differentiable]) -> Task[Differentiable]:
    """The task for the probability whose evidence sets λ."""
    evidence = task.objective.evidence
    assert evidence is not None
    if len(task.space.spread) > switches.BUNDLE_WEIGHTS:
        # Rounding the kinks off changes λ little, and saves much.
        evidence = next(evidence.smoothings(), evidence)
    return task if evidence is task.objective else replace(task, objective=evidence)


def _best_weight(task: Task[Differentiable], norm: LogDensity) -> tuple[float, _Trial]:
    """λ, and a rough fit near it. The grid is finite, so some value comes round again."""
    least = _least_weight(task, norm)
    if task.objective.is_exact:  # a policy needs only to be kept finite
        return least, _Trial.at(task, norm, least, task.start)
    most = _weight_for(SMALLEST_REWARD, task, norm)
    weight = _on_grid(_weight_for(FIRST_REWARD, task, norm))
    tried = set()
    start = task.start
    while True:
        trial = _Trial.at(task, norm, weight, start)
        tried.add(weight)
        is_rising = not trial.determined < 2 * weight * trial.square
        if trial.determined < NO_EFFECT and is_rising:
            return weight, trial
        wanted = trial.determined / (2 * trial.square) if trial.square else most
        weight = _on_grid(np.clip(wanted, least, most))
        start = trial.solution.weights
        if weight in tried:
            return weight, trial


def _mackay(
    task: Task[Differentiable], solution: Solution, norm: LogDensity
) -> tuple[float, float]:
    """A trial's `determined` and `square`."""
    assert solution.point is not None
    space = task.space
    free = np.hstack([informative_directions(task, solution), space.movable_null])
    free = free / space.spread[:, None]
    fisher = free.T @ solution.point.curvature.dense @ free
    precision = fisher + free.T @ (task.prior.precision @ free)
    determined = np.trace(np.linalg.pinv(precision, hermitian=True) @ fisher)
    support = space.support
    if support.needs_solver or (support.unit_ball and not support.sums_to_one):
        # On a ball's surface no free direction shortens the weights, but a stronger prior would.
        free = np.column_stack([free, solution.weights - task.baseline.weights])
    rows = norm.root @ free
    removable = rows @ np.linalg.lstsq(rows, norm.root @ solution.weights)[0]
    return max(determined, 0), removable @ removable


def _mackay_by_products(
    task: Task[Differentiable], solution: Solution, norm: LogDensity
) -> tuple[float, float]:
    """The same with Hutchinson's estimate of the trace, from random signs."""
    assert solution.point is not None
    fisher = solution.point.curvature
    space = task.space.pinned(solution.weights)
    spread = space.spread[:, None]
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(spread), PROBES))
    probes = signs * space.movable[:, None]
    curvature = ProductCurvature(space, fisher, fisher)
    curvature.accuracy = PROBE_ACCURACY
    images = space.visible(fisher @ (probes / spread) / spread)
    solved = curvature.solve(images, PROBE_DAMPING * task.baseline.size)
    determined = float(np.vdot(probes, solved)) / PROBES
    return max(determined, 0), -norm.value(solution.weights * space.movable)


def _weight_for(reward: float, task: Task[Differentiable], norm: LogDensity) -> float:
    """The λ at which the prior's root mean square of β·R is this. Its square is rank / 2λ."""
    rank = min(int(task.space.movable.sum()), norm.root.shape[0])
    return max(rank, 1) * (task.objective.beta / reward) ** 2 / 2


def _least_weight(task: Task[Differentiable], norm: LogDensity) -> float:
    return _on_grid(_weight_for(LARGEST_REWARD, task, norm), np.ceil)


def _weighted(norm: LogDensity, weight: float) -> LogDensity:
    return replace(norm, root=norm.root * np.sqrt(weight))


def _on_grid(weight: float, rounded: Callable[[float], float] = np.round) -> float:
    """At one of STEPS_A_DECADE even steps in each power of ten."""
    exponent = rounded(STEPS_A_DECADE * np.log10(weight)) / STEPS_A_DECADE
    return as_named(10**exponent)


def as_named(weight: float) -> float:
    """To two digits, so that the prior reads back from its name."""
    return float(f"{weight:.2g}")
