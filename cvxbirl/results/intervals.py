"""Confidence intervals for functions of the weights.

With the covariance LLᵀ and the multiplier z, an interval is the function's range over the ellipsoid
w + Lu, |u| <= z, sought where its slope points. For a linear function that is the delta method. For
a curved one, such as a demand that falls towards zero, it bends as the function does: the interval
of exp f is exp of that of f.

ellipsoid.py finds that range. With very many weights, half_widths.py gives a symmetric interval.

An estimated discount is one more unknown, after the weights. The function takes only the weights,
so the expert is put on trial at each discount while it runs.

Estimated transitions are more unknowns still, if the function reads them: a number for each of
their replicates. A replicate moves the weights too, and in a forecast the two often nearly cancel.
Their noise also biases such a function, which bias.py allows for.
"""

import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl import switches
from cvxbirl.errors import InputError
from cvxbirl.model.checks import check_level, floats
from cvxbirl.model.labels import listing
from cvxbirl.model.noise import REPLICATES, Variant
from cvxbirl.model.notes import NoteKind, of_kind
from cvxbirl.numerics.arrays import Array, first
from cvxbirl.results.bias import bias_of_estimate, extended
from cvxbirl.results.ellipsoid import NOISE, Changes, Function, range_over
from cvxbirl.results.expert import Expert, Trial
from cvxbirl.results.half_widths import half_widths
from cvxbirl.results.record import DiscountRecord
from cvxbirl.results.uncertainty import ModelError, Uncertainty, multiplier

PROBE = 0.01  # the length, in log-odds, of a move that tests for identification
PROBES = 2  # the number of such moves
DEPENDS = 1e-4  # an entry rests on directions that move it by this share of what any would
HIGHEST_DISCOUNT = 0.9999  # that is ever estimated or tried
# A trial discount this near past an edge is a finite difference, to be taken the other way.
JUST_PAST = 1e-3

NO_ERRORS = (
    "This fit has no covariance. Fit again with causal-maxent, boltzmann or maxent, and without "
    "errors=None."
)
CONSTANT = (
    "The interval has no width, since the function does not change with the weights. If it makes "
    "a forecast, pass them on, as in lambda w: fit.forecast(weights=w).welfare."
)


class UndeterminedError(InputError):
    """An interval was asked for what the data cannot tell."""


@dataclass(frozen=True, eq=False)
class Estimate:
    """An expert's fitted weights, with their sampling error and the fit's notes on it."""

    expert: Expert
    weights: Array
    uncertainty: Uncertainty | None
    notes: tuple[str, ...]


def interval(
    estimate: Estimate, function: Function, level: float, partly: bool = False
) -> tuple[Array, Array]:
    """See `Fit.interval`. With `partly`, entries that the data cannot identify get NaN."""
    check_level(level)
    centre = _checked_value(function, estimate.weights)
    uncertainty = _checked_uncertainty(estimate)
    unknowns = _Unknowns.of(estimate, function, uncertainty)
    uncertainty = unknowns.uncertainty
    changes = Changes(unknowns.at, unknowns.fitted, centre.ravel())
    unknown = _unidentified(uncertainty, changes)
    if unknown.any() and not partly:
        raise _refusal(estimate.expert.feature_names, uncertainty, unknown)
    changes = replace(changes, wanted=~unknown)
    joint = unknowns.with_the_model(changes)
    ends = _ends(uncertainty, changes, joint, level)
    if not (partly or ends.any()) and changes.is_constant(uncertainty.spread):
        warnings.warn(CONSTANT, stacklevel=3)
    low, high = centre + np.where(unknown, np.nan, ends).reshape(2, *centre.shape)
    if joint is None:
        return low, high
    return extended(low, high, bias_of_estimate(partial(unknowns.at, unknowns.fitted.copy())))


@dataclass(frozen=True, eq=False)
class _Unknowns:
    """The weights and, if `fit_discount` gave its covariance, the discount after them.

    Attributes:
        fitted: their estimates.
        following: the weights' slope in the discount. None if that is no unknown.
    """

    expert: Expert
    function: Function
    fitted: Array
    uncertainty: Uncertainty
    following: Array | None = None

    @classmethod
    def of(cls, estimate: Estimate, function: Function, uncertainty: Uncertainty) -> "_Unknowns":
        expert = estimate.expert
        joint = with_the_discount(uncertainty, expert.estimated_discount, expert.discount)
        if joint is uncertainty or joint.whole is None:
            return cls(expert, function, estimate.weights, uncertainty)
        column = joint.whole.matrix[-1]
        fitted = np.append(estimate.weights, expert.discount)
        return cls(expert, function, fitted, joint, column[:-1] / (column[-1] or 1))

    def at(self, unknowns: Array, variant: Variant | None = None) -> ArrayLike:
        """The function, with the expert on trial at their discount and under this variant."""
        weights = unknowns
        discount = None
        if self.following is not None:
            discount = float(np.clip(unknowns[-1], 0, HIGHEST_DISCOUNT))
            if 0 < abs(unknowns[-1] - discount) < JUST_PAST:
                raise InputError(f"The discount must lie from 0 to {HIGHEST_DISCOUNT}.")
            # Past an edge, the weights stop following the discount too.
            weights = unknowns[:-1] + (discount - unknowns[-1]) * self.following
        if discount is None and variant is None:
            return self.function(weights)
        with self.expert.trying(Trial(discount, variant)):
            return self.function(weights)

    def with_the_model(self, changes: Changes) -> Changes | None:
        """The changes with a variant last among the unknowns. None if it moves nothing."""

        def at(unknowns: Array) -> ArrayLike:
            variant = unknowns[-REPLICATES:]
            return self.at(unknowns[:-REPLICATES], variant if variant.any() else None)

        joint = replace(changes, function=at, weights=np.pad(self.fitted, (0, REPLICATES)))
        variant = np.random.default_rng(0).standard_normal(REPLICATES)
        return joint if joint.at(np.pad(variant, (len(self.fitted), 0))).any() else None


def with_the_discount(
    uncertainty: Uncertainty, record: DiscountRecord | None, discount: float
) -> Uncertainty:
    """With the discount last among the unknowns. The same object if it has no covariance."""
    whole = uncertainty.whole
    if record is None or not record.discount_covariance or whole is None:
        return uncertainty
    column = np.array(record.discount_covariance)
    matrix = np.pad(whole.matrix, (0, 1))
    matrix[-1] = column
    matrix[:, -1] = column
    model = None
    if whole.model and record.discount_moves:
        moves = np.vstack([whole.model.moves, record.discount_moves])
        # Of the discount's covariance, the choices' part adds to the inverse Hessian.
        own = column - moves @ moves[-1]
        inverse = np.pad(whole.model.inverse, (0, 1)) + np.outer(own, own) / (own[-1] or 1)
        model = ModelError.of_root(moves, inverse, whole.model.degrees)
    return Uncertainty(
        np.append(uncertainty.spread, 1 / (1 - discount)),
        np.pad(uncertainty.uninformed, ((0, 1), (0, 0))),
        replace(whole, matrix=matrix, model=model),
    )


def _ends(uncertainty: Uncertainty, changes: Changes, joint: Changes | None, level: float) -> Array:
    """(2, m): the least and greatest change of each entry.

    Args:
        joint: the changes with a variant of the transitions too, if the function reads them.
    """
    whole = uncertainty.whole
    if not whole or (root := whole.root()).shape[1] > switches.MAX_SLOPES:
        reach = half_widths(uncertainty, changes, joint, level)
        if np.isnan(reach).any():
            raise UndeterminedError(
                "There is no interval: the data say too little about some weights for their errors "
                "to be found. Use fewer features, or add a Gaussian prior."
            )
        return np.outer([-1, 1], reach)
    if joint is None:
        return range_over(changes, root * multiplier(level, whole.degrees))
    own = np.pad(whole.given_the_model.root(), ((0, REPLICATES), (0, 0)))
    root = np.hstack([uncertainty.replicates(), own])
    return range_over(joint, root * multiplier(level, min(whole.degrees, REPLICATES)))


def _checked_uncertainty(estimate: Estimate) -> Uncertainty:
    """The uncertainty, or a refusal with the reason that it can give no interval."""
    uncertainty = estimate.uncertainty
    if uncertainty is None:
        reason = " ".join(of_kind(estimate.notes, NoteKind.NO_ERRORS)) or NO_ERRORS
    elif not (uncertainty.whole or uncertainty.on_demand):
        reason = "A stored fit with this many weights holds no covariance. Fit again."
    elif uncertainty.whole and np.isnan(uncertainty.whole.matrix).any():
        reason = " ".join(of_kind(estimate.notes, NoteKind.MISSING_ERROR))
    else:
        return uncertainty
    raise UndeterminedError(f"There is no interval. {reason}")


def _checked_value(function: Function, weights: Array) -> Array:
    """The function at the fitted weights, where it must be finite."""
    if not callable(function):
        raise InputError("interval takes a function of the weights, such as lambda w: w[0] / w[1].")
    value = floats(function(weights.copy()), "interval: the function's value")
    if not (value.size and np.isfinite(value).all()):
        raise InputError(
            "interval: at the fitted weights the function must give a finite number, or an array "
            "of them."
        )
    return value


def _unidentified(uncertainty: Uncertainty, changes: Changes) -> Array:
    """The mask of the entries that move along directions of which the data say nothing."""
    open_ = uncertainty.uninformed
    spread = uncertainty.spread[:, None]
    if not open_.size:
        return np.zeros(len(changes.centre), bool)
    generator = np.random.default_rng(0)
    hidden = open_ @ generator.standard_normal((open_.shape[1], PROBES))
    anywhere = generator.standard_normal((len(spread), PROBES))
    along, typical = (
        np.linalg.norm(changes.slopes(x / np.linalg.norm(x, axis=0) / spread, PROBE), axis=1)
        for x in (hidden, anywhere)
    )
    # A step of one length moves each coordinate less, the more directions it is shared among.
    typical *= np.sqrt(len(spread) / open_.shape[1])
    return along > DEPENDS * typical + NOISE / PROBE * np.abs(changes.centre).max()


def _refusal(names: tuple[str, ...], uncertainty: Uncertainty, unknown: Array) -> UndeterminedError:
    """The error for masked entries that the data cannot identify, with the weights at fault."""
    what = "the function" if len(unknown) == 1 else f"entry {first(unknown)} of the function"
    involved = np.flatnonzero(np.abs(uncertainty.uninformed).max(axis=1) > DEPENDS)
    return UndeterminedError(
        f"There is no interval: {what} depends on what the data cannot identify, since weights "
        f"that fit equally well (in {listing([names[k] for k in involved])}) give it "
        "other values. Ask for a difference in which that cancels, hold a weight with "
        "priors.Fixed, or use fewer features."
    )
