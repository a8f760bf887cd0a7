"""A mode's standard errors, with the reason for each that is missing.

With few enough weights the whole covariance is worked out, in the directions that the constraints
leave free. With more, the mode gets the means to work out what is asked for.
"""

from dataclasses import replace

import numpy as np
import scipy.linalg

from cvxbirl import switches
from cvxbirl.fitting.covariance import DenseInverses, ErrorsOnDemand, covariance
from cvxbirl.fitting.identification import is_dense
from cvxbirl.fitting.model_error import Sensitivity
from cvxbirl.fitting.task import Mode
from cvxbirl.likelihoods.scores import Units
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.space import within
from cvxbirl.results import remarks
from cvxbirl.results.uncertainty import RESTS_ON, Uncertainty

HELD = 1e-3  # a weight with a smaller part than this in some directions has none


def with_errors(mode: Mode, kind: str, cautious: Mode | None = None) -> Mode:
    """The mode with its errors of this kind, and notes on them.

    Args:
        cautious: the fit under a weaker prior, if that is to set them. The variance is then that
            fit's, plus the square of the distance between the two.
    """
    cautious = cautious or mode
    if kind == "auto" and mode.norm_weight:
        kind = "tuned"
    shift = cautious.solution.weights - mode.solution.weights
    errors, uncertainty, notes = _errors(cautious, kind, shift)
    return replace(
        mode, standard_errors=errors, uncertainty=uncertainty, notes=(*mode.notes, *notes)
    )


def _errors(
    mode: Mode, kind: str, shift: Array
) -> tuple[Array | None, Uncertainty | None, list[str]]:
    task = mode.task
    solution = mode.solution
    problem = task.problem
    unknown = np.full(len(solution.weights), np.nan)
    if not task.objective.is_probability or solution.point is None:
        return None, None, [remarks.NO_PROBABILITY]
    if solution.point.scores is None:
        return None, None, [remarks.NO_SAMPLE]
    if not solution.converged:
        return unknown, None, [remarks.NOT_CONVERGED]
    if is_dense(problem) or not task.prior.is_boxed_quadratic:
        return _all_at_once(mode, kind, shift)
    space = task.space.pinned(solution.weights)
    null = space.directions_to_user(space.movable_null)
    unidentified = np.linalg.norm(null, axis=1) > RESTS_ON
    if is_dense(problem, switches.MAX_DENSE_WEIGHTS) and not unidentified.all():
        return _all_at_once(mode, kind, shift)
    on_demand = ErrorsOnDemand(kind, task.likelihood, problem, space, solution.weights, shift)
    uncertainty = Uncertainty(space.spread, null, None, on_demand.of, on_demand)
    if unidentified.all():
        return (
            unknown,
            uncertainty,
            remarks.missing("unidentified", problem.feature_names, unidentified),
        )
    return None, uncertainty, [remarks.TOO_MANY]


def _all_at_once(mode: Mode, kind: str, shift: Array) -> tuple[Array, Uncertainty, list[str]]:
    space = mode.space
    point = mode.solution.point
    assert point is not None and point.scores is not None and mode.determination is not None
    weights = mode.solution.weights
    free = space.free_directions(weights, point.gradient + space.density.gradient(weights))
    inverses = DenseInverses(space, free, point.scores.counts.sum())
    problem = mode.task.problem
    sensitivity = Sensitivity.of(mode.task.likelihood, problem, weights, point)
    to_user = space.to_user(np.eye(len(weights)))
    whole = covariance(kind, point, space, inverses, to_user, shift, Units.of(problem), sensitivity)
    information = point.scores.outer_product if whole.kind == "scores" else point.information
    # A prior that is not uniform gives a boundless direction a finite estimate.
    boundless = mode.determination.boundless if space.density.is_uniform else free[:, :0]
    open_directions = {
        "unidentified": space.directions_to_user(within(free, space.null)),
        "boundless": _without_traces(space.directions_to_user(boundless)),
        "uninformed": space.directions_to_user(inverses.uninformed(information)),
    }
    causes = {"held": np.linalg.norm(space.directions_to_user(free), axis=1) < HELD}
    for cause, directions in open_directions.items():
        causes[cause] = np.linalg.norm(directions, axis=1) > RESTS_ON
    causes["unclustered"] = np.isnan(whole.matrix.diagonal())
    missing = np.zeros(len(weights), bool)
    notes: list[str] = []
    for cause, mask in causes.items():  # each weight is named under its first cause only
        notes += remarks.missing(cause, problem.feature_names, mask & ~missing)
        missing |= mask
    errors = np.where(missing, np.nan, np.sqrt(whole.matrix.diagonal().clip(0)))
    uninformed = np.hstack(list(open_directions.values()))
    if uninformed.size:
        uninformed = scipy.linalg.orth(uninformed, HELD)
    return errors, Uncertainty(space.as_given.spread, uninformed, whole), notes


def _without_traces(directions: Array) -> Array:
    """An optimiser that has stopped on its way to infinity leaves traces on the other weights."""
    return directions * (np.linalg.norm(directions, axis=1, keepdims=True) > HELD)
