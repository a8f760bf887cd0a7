"""`fit_discount`: the discount as one more unknown, by its profile likelihood.

The profile ℓ(γ) is the best fit of the weights at each discount. The interval holds the discounts
at which 2(max ℓ - ℓ(γ)) is below a χ² quantile. The weights move with the discount, and their
covariance gains the outer product of that move over one standard error of it.

The quantile is raised by as much as the profile's slope varies more than its curvature says:
between people who differ, and with the error of estimated transitions.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.fitting.auto import settled_prior
from cvxbirl.fitting.fit import fit
from cvxbirl.fitting.methods import require_probability, resolve
from cvxbirl.fitting.model_error import Sensitivity
from cvxbirl.fitting.profile import LEVEL_PROFILE, Profile, discount_at, log_horizon, with_discount
from cvxbirl.likelihoods.base import Joint, Likelihood, Posterior
from cvxbirl.likelihoods.objectives import Differentiable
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
    profile = Profile(problem, posterior.likelihood * settled_prior(posterior.prior, None))
    best = profile.peak()
    options.setdefault("start", profile.at(best).weights)
    result = fit(with_discount(problem, best), method, prior=prior, **options)
    whole = result.uncertainty.whole if result.uncertainty else None
    reach = multiplier(level, whole.degrees if whole else np.inf)
    inflation = _inflation(profile, best) if result.error_kind == "clustered" else 1
    ends = profile.interval(best, inflation * reach**2 / 2)
    pulls = _pulls_of_the_model(profile, best, ends)
    if pulls.any():
        inflation += pulls @ pulls
        ends = profile.interval(best, inflation * reach**2 / 2)
    if result.record.auto_weight:  # the flat fits may have run off to infinity
        tuned = settled_prior(posterior.prior, result.record.auto_weight)
        profile = Profile(problem, posterior.likelihood * tuned, result.weights)
    points = np.array([[*profile.at(u).weights, discount_at(u)] for u in (best, *ends)])
    inside = ends[0] > 0 and ends[1] < log_horizon(HIGHEST_DISCOUNT)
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
        discount_interval=(discount_at(ends[0]), discount_at(ends[1])),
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


def _inflation(profile: Profile, best: float) -> float:
    """The variance of the trajectories' scores over the curvature: 1 if they are alike."""
    middle = np.clip(best, CLUSTER_STEP, log_horizon(HIGHEST_DISCOUNT) - CLUSTER_STEP)
    below, here, above = (profile.at(middle + k * CLUSTER_STEP) for k in (-1, 0, 1))
    copies = here.copies
    scores = (above.by_unit - below.by_unit) / 2
    scatter = copies @ (scores - np.average(scores, weights=copies)) ** 2
    curvature = 2 * here.value - below.value - above.value
    return max(1.0, scatter / curvature) if curvature > LEVEL_PROFILE else 1.0


def _pulls_of_the_model(profile: Profile, best: float, ends: tuple[float, float]) -> Array:
    """How far each replicate of the transitions moves the peak, in the profile's own errors.

    A parabola that drops by D to an end, and is tilted to lift that end by Δ, has its peak
    moved by Δ/√(2D) errors. Ends serve even where the peak is at an edge, and has no curvature.
    The weights are at their best along the profile, so their own moves do not change it.
    """
    if profile.problem.mdp.variation is None:
        return np.zeros(REPLICATES)
    low, high = (profile.at(best).value - profile.at(end).value for end in ends)
    if low + high <= LEVEL_PROFILE:
        return np.zeros(REPLICATES)
    lift = _value_replicates(profile, ends[1]) - _value_replicates(profile, ends[0])
    return lift / np.sqrt(2 * np.clip([low, high], 0, None)).sum()


def _value_replicates(profile: Profile, u: float) -> Array:
    """The change in the profile at u, under each replicate of the transitions."""
    likelihood = profile.posterior.likelihood
    problem = likelihood.data(with_discount(profile.problem, u))
    objective = likelihood.objective(problem)
    assert isinstance(objective, Differentiable)
    weights = profile.at(u).weights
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
    if ends == (0, log_horizon(HIGHEST_DISCOUNT)):
        text = (
            f"The data cannot tell the discount: none from 0 to {HIGHEST_DISCOUNT} fits "
            "significantly worse. Set it from outside knowledge, or use features that restrict the "
            "reward more."
        )
        notes.append(Note(text, NoteKind.DISCOUNT_UNKNOWN))
    if discount_at(best) in (0, HIGHEST_DISCOUNT):
        notes.append(f"The best discount lies at the edge of the range, {discount_at(best):g}.")
    return notes
