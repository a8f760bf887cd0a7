"""`fit_discount`: the discount as one more unknown, by its profile likelihood.

The profile ℓ(γ) is the best fit of the weights at each discount. The interval holds the discounts
at which 2(max ℓ - ℓ(γ)) is below a χ² quantile. The weights move with the discount, and their
covariance gains the outer product of that move over one standard error of it.

The search is in u = -log(1 - γ), the log of the horizon, in which the profile is smoother.

The quantile is raised by as much as the profile's slope varies more than its curvature says:
between people who differ, and with the error of estimated transitions.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from cvxbirl.errors import InputError, SolverError, needs_memory
from cvxbirl.fitting.auto import settled_prior
from cvxbirl.fitting.fit import fit
from cvxbirl.fitting.methods import resolve
from cvxbirl.fitting.mode import find_mode
from cvxbirl.fitting.model_error import Sensitivity
from cvxbirl.fitting.task import Options
from cvxbirl.likelihoods.base import Joint, Likelihood, Posterior
from cvxbirl.likelihoods.objectives import Differentiable
from cvxbirl.likelihoods.scores import Units
from cvxbirl.likelihoods.trajectory_maxent import TrajectoryMaxEnt
from cvxbirl.model.checks import check_level
from cvxbirl.model.noise import REPLICATES
from cvxbirl.model.notes import Note, NoteKind
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.threads import one_thread
from cvxbirl.priors import Prior
from cvxbirl.results.fit import Fit
from cvxbirl.results.intervals import HIGHEST_DISCOUNT
from cvxbirl.results.record import DiscountRecord
from cvxbirl.results.uncertainty import ModelError, multiplier

GRID = (0, 0.25, 0.5, 0.7, 0.85, 0.93, 0.97, 0.99, 0.999, HIGHEST_DISCOUNT)  # searched first
ACCURACY = 1e-4  # in u, to which the ends of the interval are found
LEVEL_PROFILE = 1e-6  # a profile that rises by less than this, relatively, has no peak
CLUSTER_STEP = 0.05  # in u, of the differences that give each trajectory's score


@one_thread
@needs_memory("fitting the discount", "features, states or trajectories")
def fit_discount(
    problem: Problem,
    method: str | Posterior | Likelihood = "causal-maxent",
    *,
    prior: Prior | None = None,
    level: float = 0.95,
    **options: Any,
) -> Fit:
    """Fit the weights and the discount, which may lie from 0 to 0.9999.

    The result is a `Fit` at the best discount, with `discount` and `discount_interval`. Its
    standard errors allow for the discount's uncertainty, and its notes say if the data cannot tell
    the discount, or if it lies at an edge. In its scores and forecasts, a model that still has
    the problem's own discount takes the estimate, and `interval` varies it with the weights. A
    discount that you set with `replace` stays.

    Args:
        problem: its own discount is ignored.
        method: one whose likelihood is a probability that depends on the discount:
            "causal-maxent", "boltzmann" or "maxent-paper".
        prior: as for `fit`. Under `Auto` the profile is that of the likelihood alone.
        level: the interval's confidence.
        options: any others of `fit`.
    """
    name, posterior = resolve(method, prior)
    check_level(level)
    _require_discounting(name, posterior.likelihood)
    require_probability(name, posterior.likelihood, problem, "fit_discount")
    profile = _Profile(problem, posterior.likelihood * settled_prior(posterior.prior, None))
    best = profile.peak()
    options.setdefault("start", profile.at(best).weights)
    result = fit(_with_discount(problem, best), method, prior=prior, **options)
    whole = result.uncertainty.whole if result.uncertainty else None
    reach = multiplier(level, whole.degrees if whole else np.inf)
    inflation = profile.inflation(best) if result.error_kind == "clustered" else 1
    ends = profile.interval(best, inflation * reach**2 / 2)
    pulls = profile.pulls_of_the_model(best, ends)
    if pulls.any():
        inflation += pulls @ pulls
        ends = profile.interval(best, inflation * reach**2 / 2)
    if result.record.auto_weight:  # the flat fits may have run off to infinity
        tuned = settled_prior(posterior.prior, result.record.auto_weight)
        profile = _Profile(problem, posterior.likelihood * tuned)
    points = np.array([[*profile.at(u).weights, _discount(u)] for u in (best, *ends)])
    inside = ends[0] > 0 and ends[1] < _log_horizon(HIGHEST_DISCOUNT)
    moves = (points[1:] - points[0]) / reach
    result, covariance, discount_moves = _allowing_for(
        result, moves, inside, pulls / np.sqrt(inflation)
    )
    data = result.record.data
    record = replace(
        result.record,
        data=replace(data, parameters=data.parameters and data.parameters + 1),
        estimated_discount=DiscountRecord(
            problem.mdp.discount, level, problem.mdp.discount_changes, covariance, discount_moves
        ),
    )
    return replace(
        result,
        discount_interval=(_discount(ends[0]), _discount(ends[1])),
        notes=(*result.notes, *_notes(best, ends)),
        record=record,
    )


def _require_discounting(name: str, likelihood: Likelihood) -> None:
    choices = likelihood.choices if isinstance(likelihood, Joint) else likelihood
    if choices == TrajectoryMaxEnt(discounted=False):
        raise InputError(
            f"fit_discount: {name} has no discount along its paths, so it cannot estimate one. "
            "Use maxent-paper, which is TrajectoryMaxEnt(), or causal-maxent."
        )


def require_probability(name: str, likelihood: Likelihood, problem: Problem, place: str) -> None:
    """Refuse a problem or a method that gives no probability of observed trajectories."""
    if not isinstance(problem, Problem) or not (problem.demos or problem.preferences):
        raise InputError(f"{place} needs a Problem with demonstrations.")
    objective = likelihood.objective(problem)
    if not (isinstance(objective, Differentiable) and objective.is_probability):
        raise InputError(
            f"{place} compares probabilities of the demonstrations, and {name} gives none. Use "
            "a method such as causal-maxent or boltzmann."
        )


@dataclass(frozen=True, eq=False)
class _Best:
    """The best fit at one discount."""

    weights: Array
    value: float
    by_unit: Array  # the log-probability of one copy of each of the `Units`
    copies: Array


@dataclass(frozen=True, eq=False)
class _Profile:
    """The best fit at each u that is asked for. Each starts from the nearest one known."""

    problem: Problem
    posterior: Posterior
    known: dict[float, _Best] = field(default_factory=dict)

    def at(self, u: float) -> _Best:
        if u not in self.known:
            near = min(self.known, key=lambda other: abs(other - u), default=None)
            start = None if near is None else self.known[near].weights
            options = Options(errors=None, restarts=0, start=start)
            mode = find_mode(_with_discount(self.problem, u), self.posterior, options)
            if start is not None and (mode.undetermined or not mode.solution.converged):
                # Weights on their way to infinity make a poor start.
                mode = find_mode(
                    _with_discount(self.problem, u), self.posterior, replace(options, start=None)
                )
            solution = mode.solution
            if not solution.converged or solution.point is None:
                raise SolverError(
                    f"fit_discount: the fit at discount {_discount(u)} did not converge. Rescale "
                    "the features, or add a Gaussian prior."
                )
            value = solution.log_likelihood + mode.task.prior.value(solution.weights)
            units = Units.of(mode.task.problem)
            by_unit = units.totals(solution.point.by_trajectory)
            self.known[u] = _Best(mode.weights, value, by_unit, units.copies)
        return self.known[u]

    def peak(self) -> float:
        """The u of the best fit. If the profile is level, that of the problem's own discount."""
        grid = [_log_horizon(discount) for discount in GRID]
        values = np.array([self.at(u).value for u in grid])
        if np.ptp(values) <= LEVEL_PROFILE * (1 + abs(values.max())):
            return _log_horizon(min(self.problem.mdp.discount, HIGHEST_DISCOUNT))
        top = int(values.argmax())
        bracket = grid[max(top - 1, 0)], grid[min(top + 1, len(grid) - 1)]
        minimize_scalar(
            lambda u: -self.at(u).value, bounds=bracket, options={"xatol": 10 * ACCURACY}
        )
        best = max(self.known, key=lambda u: self.known[u].value)
        gain = self.at(best).value - values[top]
        return best if gain > LEVEL_PROFILE else grid[top]

    def interval(self, best: float, drop: float) -> tuple[float, float]:
        """From the first u to the last at which the profile is within `drop` of its peak."""
        floor = self.at(best).value - drop
        seen = sorted(self.known)
        above = [k for k, u in enumerate(seen) if self.known[u].value >= floor]

        def crossing(inner: int, outer: int) -> float:
            if not 0 <= outer < len(seen):
                return seen[inner]
            return brentq(
                lambda u: self.at(u).value - floor, seen[inner], seen[outer], xtol=ACCURACY
            )

        return crossing(above[0], above[0] - 1), crossing(above[-1], above[-1] + 1)

    def inflation(self, best: float) -> float:
        """The variance of the trajectories' scores over the curvature: 1 if they are alike."""
        middle = np.clip(best, CLUSTER_STEP, _log_horizon(HIGHEST_DISCOUNT) - CLUSTER_STEP)
        below, here, above = (self.at(middle + k * CLUSTER_STEP) for k in (-1, 0, 1))
        copies = here.copies
        scores = (above.by_unit - below.by_unit) / 2
        scatter = copies @ (scores - np.average(scores, weights=copies)) ** 2
        curvature = 2 * here.value - below.value - above.value
        return max(1.0, scatter / curvature) if curvature > LEVEL_PROFILE else 1.0

    def pulls_of_the_model(self, best: float, ends: tuple[float, float]) -> Array:
        """How far each replicate of the transitions moves the peak, in the profile's own errors.

        A parabola that drops by D to an end, and is tilted to lift that end by Δ, has its peak
        moved by Δ/√(2D) errors. Ends serve even where the peak is at an edge, and has no curvature.
        The weights are at their best along the profile, so their own moves do not change it.
        """
        low, high = (self.at(best).value - self.at(end).value for end in ends)
        if self.problem.mdp.variation is None or low + high <= LEVEL_PROFILE:
            return np.zeros(REPLICATES)
        lift = self._value_replicates(ends[1]) - self._value_replicates(ends[0])
        return lift / np.sqrt(2 * np.clip([low, high], 0, None)).sum()

    def _value_replicates(self, u: float) -> Array:
        likelihood = self.posterior.likelihood
        problem = likelihood.data(_with_discount(self.problem, u))
        objective = likelihood.objective(problem)
        assert isinstance(objective, Differentiable)
        weights = self.at(u).weights
        return Sensitivity(likelihood, problem, weights, objective.at(weights)).value_replicates()


def _allowing_for(
    result: Fit, moves: Array, inside: bool, pulls: Array
) -> tuple[Fit, tuple[float, ...] | None, tuple[float, ...] | None]:
    """The fit with errors that allow for the discount's; and the two arrays of `DiscountRecord`.

    Args:
        moves: (2, K + 1), which take the weights and the discount one standard error to each end.
        pulls: how many standard errors each replicate of the transitions moves the discount.
    """
    known = result.uncertainty
    if known is None or known.whole is None or result.standard_errors is None:
        return result, None, None
    if not inside:  # an edge cuts one side short, so the other tells how far they can move
        moves = moves[[np.abs(moves[:, -1]).argmax()]]
    in_x = moves[:, :-1] * known.spread
    moves[:, :-1] = (in_x - in_x @ known.uninformed @ known.uninformed.T) / known.spread
    added = moves.T @ moves / len(moves)
    model = known.whole.model
    discount_moves = None
    if model is not None:
        # A replicate moves the weights at a given discount, and again as they follow the discount.
        upward = np.sign(moves[:, -1]) @ moves / len(moves)
        joint = np.pad(model.moves, ((0, 1), (0, 0))) + np.outer(upward, pulls)
        added = added * (1 - pulls @ pulls) + joint @ joint.T
        model = ModelError.of_root(joint[:-1], model.inverse, min(model.degrees, REPLICATES))
        discount_moves = tuple(joint[-1].tolist())
    matrix = known.whole.given_the_model.matrix + added[:-1, :-1]
    errors = np.where(np.isnan(result.standard_errors), np.nan, np.sqrt(matrix.diagonal().clip(0)))
    whole = replace(known.whole, matrix=matrix, model=model)
    widened = replace(result, standard_errors=errors, uncertainty=replace(known, whole=whole))
    return widened, tuple(added[-1].tolist()), discount_moves


def _notes(best: float, ends: tuple[float, float]) -> list[str]:
    notes: list[str] = []
    if ends == (0, _log_horizon(HIGHEST_DISCOUNT)):
        text = (
            f"The data cannot tell the discount: none from 0 to {HIGHEST_DISCOUNT} fits "
            "significantly worse. Set it from outside knowledge, or use features that restrict the "
            "reward more."
        )
        notes.append(Note(text, NoteKind.DISCOUNT_UNKNOWN))
    if _discount(best) in (0, HIGHEST_DISCOUNT):
        notes.append(f"The best discount lies at the edge of the range, {_discount(best):g}.")
    return notes


def _with_discount(problem: Problem, u: float) -> Problem:
    return problem.replace(mdp=problem.mdp.replace(discount=_discount(u)))


def _log_horizon(discount: float) -> float:
    return float(-np.log1p(-discount))


def _discount(u: float) -> float:
    return abs(round(float(np.expm1(-u)), 12))
