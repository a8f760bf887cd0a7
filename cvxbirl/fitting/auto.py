"""The prior `Auto`: flat if the data determine the weights, and otherwise a tuned `RewardNorm`.

With wᵀGw = mean(R²), the norm's weight λ maximises the evidence in Laplace's approximation. That is
a fixed point of MacKay's rule, λ = tr((H + 2λG)⁻¹H) / (2 wᵀGw): the number of weights that the data
determine, over twice the mean square reward.

That λ forecasts well, but it is not known: on a weak signal it runs up, and the posterior shrinks
to a point. So errors and draws take the weakest λ that the evidence does not reject.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import exprel

from cvxbirl import switches
from cvxbirl.errors import SolverError
from cvxbirl.fitting.determination import (
    Determination,
    examine,
    informative_directions,
    space_of,
)
from cvxbirl.fitting.identification import is_dense
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.objectives import Differentiable
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.active import pinned
from cvxbirl.optimise.curvature import ProductCurvature
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.trace import Trace

# Bounds on the prior's root mean square of β·R. A flawless expert would drive it up for ever, and
# a random one down. At 10, 4 thin fits in 80 forecast worse than chance.
LARGEST_REWARD, SMALLEST_REWARD = 5.0, 1e-8
# With fewer than this for each of several weights, a flat fit can pass the test of what is
# determined and still forecast worse than chance.
OBSERVATIONS_A_WEIGHT = 20
REJECTED = 1.92  # a fall in log evidence: half the 95% point of χ² on one degree of freedom
LONGEST_STEP = 1.5  # in log λ, over which the evidence is integrated by one rule
FIRST_REWARD = 1.0
NO_EFFECT = 0.05  # weights determined; with fewer, a stronger prior would change nothing
STEPS_A_DECADE = 10  # λ lies on a grid, so that rounding cannot change which is chosen
ROUGH = 1e-6  # the relative tolerance of the fits on the way
PROBES = 4  # for the trace, among very many weights
PROBE_ACCURACY = 0.03

Maximise = Callable[[Task[Differentiable]], Solution]


@dataclass(frozen=True, eq=False)
class Settled:
    task: Task[Differentiable]  # with the prior that was settled on
    solution: Solution
    determination: Determination
    norm_weight: float | None = None  # λ, unless the prior is flat


def settle(
    task: Task[Differentiable], norm: Callable[[], LogDensity], maximise: Maximise
) -> Settled:
    """Fit under `Auto` times the task's prior. `norm` gives the RewardNorm of weight 1."""
    scarce = _is_scarce(task)
    if is_dense(task.objective.problem):
        flat = _flat(task.again(restarts=0) if scarce else task, maximise)
        stands = flat and flat.determination.passes and not scarce
        return flat if flat and stands else tune(task, norm(), maximise, flat)
    # With very many weights the flat fit seldom stands and is slow to fail, so it comes second.
    tuned = tune(task, norm(), maximise, None)
    if scarce or not tuned.determination.passes:
        return tuned
    flat = _flat(task.again(start=tuned.solution.weights), maximise)
    if flat is None:
        return tuned
    return flat if flat.determination.passes else replace(tuned, determination=flat.determination)


def _is_scarce(task: Task[Differentiable]) -> bool:
    """Whether errors that each pass the test add up to a poor forecast.

    Maximum likelihood loses about K/2N of held-out log-probability for each observation.
    """
    problem, space = task.objective.problem, space_of(task)
    weights = space.movable.sum() - space.idle.shape[1]
    if weights <= 1 or task.objective.is_exact:
        return False
    decisions = 0 if problem.demos is None else problem.demos.copies.sum()
    comparisons = 0 if problem.preferences is None else problem.preferences.better.weights.sum()
    return bool(decisions + comparisons < OBSERVATIONS_A_WEIGHT * weights)


def _flat(task: Task[Differentiable], maximise: Maximise) -> Settled | None:
    def fails_already(weights: Array) -> bool:
        """Larger weights only leave less information, so there is no need to go on."""
        point = task.origin.evaluate(weights)
        return not examine(task, Solution(weights, point.value, 0, point=point)).passes

    problem = task.objective.problem
    costly = problem.mdp.available.size * problem.n_goals > switches.COSTLY_PAIRS
    with suppress(SolverError):
        solution = maximise(task.again(restarts=0, is_hopeless=fails_already if costly else None))
        determination = examine(task, solution)
        if determination.passes:  # else restarts would be wasted
            best = maximise(task.again(first_answer=solution))
            best = solution if best.weights is solution.weights else best
            if best is not solution:
                determination = examine(task, best)
            solution = best
        return Settled(task, solution, determination)
    return None


def tune(
    task: Task[Differentiable], norm: LogDensity, maximise: Maximise, flat: Settled | None = None
) -> Settled:
    """Fit under the norm of the best weight. `flat` is the fit without it, if there is one."""
    task.trace.path, task.trace.reached_limit = [], False
    weight, rough = _best_weight(_judge(task), norm, maximise)
    if not task.objective.is_probability:  # it is a mean over decisions, where the judge is a sum
        weight = _on_grid(weight / task.objective.problem.counts.sum())
    task = task.again(prior=task.prior + _weighted(norm, weight), start=rough.weights)
    solution = maximise(task)
    if flat is None:
        return Settled(task, solution, examine(task, solution), weight)
    solution = replace(solution, scale_known=flat.solution.scale_known)
    return Settled(task, solution, flat.determination, weight)


def weakest(
    task: Task[Differentiable], norm: LogDensity, maximise: Maximise, best: Settled
) -> Settled:
    """The fit under the weakest norm whose log evidence is within REJECTED of the highest.

    `task` is without the norm. The log evidence is the greatest log posterior plus Occam's term,
    whose slope in log λ is half the number of weights determined.
    """
    least = _least_weight(task, norm)
    if best.norm_weight is None or best.norm_weight <= least:
        return best
    task = task.again(trace=Trace(task.trace.max_iterations, task.trace.report))
    judge = _judge(task)
    here = _Trial.at(judge, norm, maximise, best.norm_weight, best.solution.weights)
    # The evidence bends by at most half the weights determined, so it falls no sooner than this.
    step = max(np.sqrt(4 * REJECTED / max(here.determined, NO_EFFECT)), np.log(10) / STEPS_A_DECADE)
    fall, weight = 0.0, least
    while here.weight > least:
        # While the prior swamps the data, the evidence is level, and one long step will do.
        level = np.log(NO_EFFECT / max(here.determined, NO_EFFECT * ROUGH))
        lower = max(here.weight / np.exp(max(min(step, LONGEST_STEP), level)), least)
        there = _Trial.at(judge, norm, maximise, lower, here.solution.weights)
        further = max(fall + here.evidence_over(there), 0)
        if further > REJECTED:  # near its peak the evidence falls as a square
            share = (np.sqrt(REJECTED) - np.sqrt(fall)) / (np.sqrt(further) - np.sqrt(fall))
            weight = _on_grid(here.weight * (lower / here.weight) ** share)
            break
        here, fall, step = there, further, 2 * step
    if weight >= best.norm_weight:
        return best
    prior = task.prior + _weighted(norm, weight)
    task = task.again(prior=prior, start=here.solution.weights, restarts=0)
    return Settled(task, maximise(task), best.determination, weight)


@dataclass(frozen=True, eq=False)
class _Trial:
    """A rough fit under the norm of one weight λ."""

    weight: float
    solution: Solution
    log_posterior: float
    determined: float  # tr((H + 2λG)⁻¹H)
    square: float  # wᵀGw

    @classmethod
    def at(
        cls,
        task: Task[Differentiable],
        norm: LogDensity,
        maximise: Maximise,
        weight: float,
        start: Array | None,
    ) -> "_Trial":
        prior = task.prior + _weighted(norm, weight)
        attempt = task.again(prior=prior, start=start, restarts=0, rough_tolerance=ROUGH)
        solution = maximise(attempt)
        value = solution.log_likelihood + prior.value(solution.weights)
        return cls(weight, solution, value, *_mackay(attempt, solution, norm))

    def evidence_over(self, weaker: "_Trial") -> float:
        """How much higher the log evidence is here. `determined` is taken as exponential."""
        few, many = sorted(max(trial.determined, ROUGH) for trial in (self, weaker))
        mean = few * exprel(np.log(many / few))
        occam = mean * np.log(self.weight / weaker.weight) / 2
        return self.log_posterior - weaker.log_posterior + occam


def _judge(task: Task[Differentiable]) -> Task[Differentiable]:
    """The task for the probability whose evidence sets λ."""
    evidence = task.objective.evidence
    assert evidence is not None
    if (
        task.prior.support.size > switches.BUNDLE_WEIGHTS
    ):  # rounding kinks off costs λ little, and saves much
        evidence = next(evidence.smoothings(), evidence)
    return task if evidence is task.objective else replace(task, objective=evidence)


def _best_weight(
    task: Task[Differentiable], norm: LogDensity, maximise: Maximise
) -> tuple[float, Solution]:
    """λ, and a rough fit near it. The grid is finite, so some value comes round again."""
    least, most = _least_weight(task, norm), _weight_for(SMALLEST_REWARD, task, norm)
    if task.objective.is_exact:  # a policy needs only to be kept finite
        return least, _Trial.at(task, norm, maximise, least, task.start).solution
    weight = _on_grid(_weight_for(FIRST_REWARD, task, norm))
    tried, start = set(), task.start
    while True:
        trial = _Trial.at(task, norm, maximise, weight, start)
        tried.add(weight)
        determined, square = trial.determined, trial.square
        if determined < NO_EFFECT and not determined < 2 * weight * square:
            return weight, trial.solution
        weight = _on_grid(np.clip(determined / (2 * square) if square else most, least, most))
        start = trial.solution.weights
        if weight in tried:
            return weight, trial.solution


def _weight_for(reward: float, task: Task[Differentiable], norm: LogDensity) -> float:
    """The λ at which the prior's root mean square of β·R is this. Its square is rank / 2λ."""
    rank = min(int(space_of(task).movable.sum()), norm.root.shape[0])
    return max(rank, 1) * (task.objective.beta / reward) ** 2 / 2


def _least_weight(task: Task[Differentiable], norm: LogDensity) -> float:
    return _on_grid(_weight_for(LARGEST_REWARD, task, norm), np.ceil)


def _mackay(
    task: Task[Differentiable], solution: Solution, norm: LogDensity
) -> tuple[float, float]:
    """tr((H + 2λG)⁻¹H), and the part of wᵀGw that the free weights could remove."""
    assert solution.point is not None
    fisher, spread = solution.point.curvature, task.identification.spread[:, None]
    if not is_dense(task.objective.problem):
        space = pinned(space_of(task), solution.weights)
        probes = _probes(len(spread)) * space.movable[:, None]
        curvature = ProductCurvature(space, fisher, fisher)
        curvature.accuracy = PROBE_ACCURACY
        images = space.visible(fisher @ (probes / spread) / spread)
        trace = np.vdot(probes, curvature.solve(images, 1e-13 * task.origin.size)) / PROBES
        return max(float(trace), 0), -norm.value(solution.weights * space.movable)
    free = np.hstack([informative_directions(task, solution), space_of(task).idle]) / spread
    own = free.T @ fisher.dense @ free
    both = own + free.T @ (task.prior.precision @ free)
    trace = np.trace(np.linalg.pinv(both, hermitian=True) @ own)
    rows = norm.root @ free
    removable = rows @ np.linalg.lstsq(rows, norm.root @ solution.weights)[0]
    return max(trace, 0), removable @ removable


def _probes(size: int) -> Array:
    return np.random.default_rng(0).choice([-1.0, 1.0], (size, PROBES))


def _weighted(norm: LogDensity, weight: float) -> LogDensity:
    return replace(norm, root=norm.root * np.sqrt(weight))


def _on_grid(weight: float, rounded: Callable[[float], float] = np.round) -> float:
    """To two digits, so that the prior reads back from its name."""
    return float(f"{10 ** (rounded(STEPS_A_DECADE * np.log10(weight)) / STEPS_A_DECADE):.2g}")
