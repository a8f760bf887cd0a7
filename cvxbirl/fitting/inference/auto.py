"""The prior `Auto`: flat if the data determine the weights, and otherwise a tuned `RewardNorm`.

With wᵀGw = mean(R²), the norm's weight λ maximises the evidence in Laplace's approximation. That is
a fixed point of MacKay's rule, λ = tr((H + 2λG)⁻¹H) / (2 wᵀGw): the number of weights that the data
determine, over twice the mean square reward.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.fitting.inference.determination import (
    Determination,
    examine,
    informative_directions,
    space_of,
)
from cvxbirl.fitting.inference.identification import is_dense
from cvxbirl.fitting.routes import BUNDLE_WEIGHTS
from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.objectives import Differentiable
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.active import pinned
from cvxbirl.optimise.curvature import ProductCurvature
from cvxbirl.optimise.density import LogDensity

# Bounds on the prior's root mean square of β·R. A flawless expert would drive it up for ever, and
# a random one down. At 10, 4 thin fits in 80 forecast worse than chance.
LARGEST_REWARD, SMALLEST_REWARD = 5.0, 1e-8
# With 4 decisions for each of many weights, flat fits passed the test and forecast worse than
# chance. With 20 they did as well as tuned ones.
OBSERVATIONS_A_WEIGHT, FEW_WEIGHTS = 20, 5
FIRST_REWARD = 1.0
NO_EFFECT = 0.05  # weights determined; with fewer, a stronger prior would change nothing
STEPS_A_DECADE = 10  # λ lies on a grid, so that rounding cannot change which is chosen
ROUGH = 1e-6  # the relative tolerance of the fits on the way
COSTLY = 20_000  # pairs; a smaller flat fit is run to its end, to say exactly what is infinite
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
        return flat if flat and stands else _tuned(task, norm(), maximise, flat)
    # With very many weights the flat fit seldom stands and is slow to fail, so it comes second.
    tuned = _tuned(task, norm(), maximise, None)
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
    if weights <= FEW_WEIGHTS or task.objective.is_exact:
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
    costly = problem.mdp.available.size * problem.n_goals > COSTLY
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


def _tuned(
    task: Task[Differentiable], norm: LogDensity, maximise: Maximise, flat: Settled | None
) -> Settled:
    evidence = task.objective.evidence
    assert evidence is not None
    task.trace.path, task.trace.reached_limit = [], False
    borrowed = evidence is not task.objective
    if (
        len(task.prior.low) > BUNDLE_WEIGHTS
    ):  # rounding the kinks off costs λ little, and saves much
        evidence = next(evidence.smoothings(), evidence)
    judge = task if evidence is task.objective else replace(task, objective=evidence)
    weight, rough = best_weight(judge, norm, maximise)
    if borrowed:  # it is a mean over the decisions, where the probability is a sum
        weight = _on_grid(weight / evidence.problem.counts.sum())
    task = task.again(prior=task.prior + _weighted(norm, weight), start=rough.weights)
    solution = maximise(task)
    if flat is None:
        return Settled(task, solution, examine(task, solution), weight)
    solution = replace(solution, scale_known=flat.solution.scale_known)
    return Settled(task, solution, flat.determination, weight)


def best_weight(
    task: Task[Differentiable], norm: LogDensity, maximise: Maximise
) -> tuple[float, Solution]:
    """λ, and a rough fit near it. The grid is finite, so some value comes round again."""

    def weight_for(reward: float) -> float:
        """The prior's mean square reward is rank / 2λ."""
        rank = min(int(space_of(task).movable.sum()), norm.root.shape[0])
        return max(rank, 1) * (task.objective.beta / reward) ** 2 / 2

    least, most = _on_grid(weight_for(LARGEST_REWARD), np.ceil), weight_for(SMALLEST_REWARD)
    weight = least if task.objective.is_exact else _on_grid(weight_for(FIRST_REWARD))
    tried, start = set(), task.start
    while True:
        prior = task.prior + _weighted(norm, weight)
        attempt = task.again(prior=prior, start=start, restarts=0, rough_tolerance=ROUGH)
        solution = maximise(attempt)
        if task.objective.is_exact:  # a policy needs only to be kept finite
            return weight, solution
        tried.add(weight)
        determined, square = _mackay(attempt, solution, norm)
        if determined < NO_EFFECT and not determined < 2 * weight * square:
            return weight, solution
        weight = _on_grid(np.clip(determined / (2 * square) if square else most, least, most))
        start = solution.weights
        if weight in tried:
            return weight, solution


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
