"""A fit's standard errors, with the reason for each that is missing."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import scipy.linalg

from cvxbirl import switches
from cvxbirl.fitting.auto import Settled
from cvxbirl.fitting.conditioning import Conditioned
from cvxbirl.fitting.covariance import DenseInverses, covariance, covariance_by_products
from cvxbirl.fitting.determination import space_of, within
from cvxbirl.fitting.error_draws import ErrorDraws
from cvxbirl.fitting.identification import is_dense
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.active import free_directions, pinned
from cvxbirl.results import remarks
from cvxbirl.results.uncertainty import RESTS_ON, Uncertainty

HELD = 1e-3  # a weight with a smaller part than this in some directions has none


@dataclass(frozen=True, eq=False)
class Errors:
    standard_errors: Array | None = None
    uncertainty: Uncertainty | None = None
    notes: list[str] = field(default_factory=list)


def standard_errors(kind: str, fit: Settled, conditioned: Conditioned, shift: Array) -> Errors:
    """Of weights that lie `shift` short of this fit's: its variance, plus the square of that."""
    task, solution, problem = fit.task, fit.solution, conditioned.problem
    kind = "tuned" if kind == "auto" and fit.norm_weight else kind
    none = np.full(len(solution.weights), np.nan)
    if not task.objective.is_probability or solution.point is None:
        return Errors(notes=[remarks.NO_PROBABILITY])
    if solution.point.scores is None:
        return Errors(notes=[remarks.NO_SAMPLE])
    if not solution.converged:
        return Errors(none, notes=[remarks.NOT_CONVERGED])
    if is_dense(problem) or not task.prior.is_boxed_quadratic:
        return _all_at_once(kind, fit, conditioned, shift)
    space = pinned(space_of(task), solution.weights)
    null = conditioned.directions(space.idle)
    unidentified = np.linalg.norm(null, axis=1) > RESTS_ON
    if is_dense(problem, switches.MAX_DENSE_WEIGHTS) and not unidentified.all():
        return _all_at_once(kind, fit, conditioned, shift)
    at = kind, task.likelihood, problem, space, solution.weights, shift
    on_demand, draws = partial(covariance_by_products, *at), ErrorDraws(*at)
    uncertainty = Uncertainty(space.spread, null, None, on_demand, draws)
    if unidentified.all():
        return Errors(
            none, uncertainty, remarks.missing("unidentified", problem.feature_names, unidentified)
        )
    return Errors(None, uncertainty, [remarks.TOO_MANY])


def _all_at_once(kind: str, fit: Settled, conditioned: Conditioned, shift: Array) -> Errors:
    task, solution, found = fit.task, fit.solution, fit.determination
    point, space, names = solution.point, space_of(task), conditioned.problem.feature_names
    assert point is not None and point.scores is not None
    gradient = point.gradient + task.prior.gradient(solution.weights)
    free = free_directions(space, solution.weights, gradient)
    inverses = DenseInverses(space, free, point.scores.counts.sum())
    to_user = conditioned.weights(np.eye(len(names)))
    whole = covariance(kind, point, space, inverses, to_user, shift)
    matrix = point.scores.outer_product if whole.kind == "scores" else point.information
    boundless = found.boundless if task.prior.is_uniform else found.boundless[:, :0]
    causes = {
        "unidentified": conditioned.directions(within(free, task.origin.ignored)),
        "boundless": _cleaned(conditioned.directions(boundless)),
        "uninformed": conditioned.directions(inverses.uninformed(matrix)),
    }
    masks = {"held": np.linalg.norm(conditioned.directions(free), axis=1) < HELD}
    masks |= {cause: np.linalg.norm(span, axis=1) > RESTS_ON for cause, span in causes.items()}
    masks["unclustered"] = np.isnan(whole.matrix.diagonal())
    missing, notes = np.zeros(len(names), bool), []
    for cause, mask in masks.items():
        notes += remarks.missing(cause, names, mask & ~missing)
        missing |= mask
    errors = np.where(missing, np.nan, np.sqrt(whole.matrix.diagonal().clip(0)))
    uninformed = np.hstack(list(causes.values()))
    uninformed = scipy.linalg.orth(uninformed, HELD) if uninformed.size else uninformed
    return Errors(errors, Uncertainty(conditioned.original.spread, uninformed, whole), notes)


def _cleaned(directions: Array) -> Array:
    """An optimiser that has stopped on its way to infinity leaves traces on the other weights."""
    return directions * (np.linalg.norm(directions, axis=1, keepdims=True) > HELD)
