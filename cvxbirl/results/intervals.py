"""Confidence intervals for functions of the weights.

With the covariance LLᵀ and the multiplier z, an interval is the function's range over the ellipsoid
w + Lu, |u| <= z, sought where its slope points. For a linear function that is the delta method. For
a curved one, such as a demand that falls towards zero, it bends as the function does: the interval
of exp f is exp of that of f.

A slope costs an evaluation for each column of L. With very many weights, L is a hundred random
draws instead, whose own error widens the multiplier, and the interval is symmetric.

An estimated discount is one more unknown, after the weights. The function takes only the weights,
so the expert is put on trial at each discount while it runs.

Estimated transitions are more unknowns still, if the function reads them: a number for each of
their replicates. A replicate moves the weights too, and in a forecast the two often nearly cancel.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import fdtri

from cvxbirl import switches
from cvxbirl.errors import InputError, SolverError
from cvxbirl.model.checks import check_level, floats
from cvxbirl.model.labels import listing
from cvxbirl.model.noise import REPLICATES
from cvxbirl.model.notes import NoteKind, of_kind
from cvxbirl.numerics.arrays import EPSILON, Array, first
from cvxbirl.results.expert import Expert, Trial
from cvxbirl.results.record import DiscountRecord
from cvxbirl.results.uncertainty import (
    DRAWS,
    FALSE_ALARM,
    Covariance,
    ModelError,
    Uncertainty,
    multiplier,
)

Function = Callable[[Array], ArrayLike]

STEP = 1e-3  # of a finite difference, in standard errors
FEW = 8  # a function of no more weights than this gets the delta method, and needs no draws
MAX_DIRECTIONS = 50  # in which the ellipsoid's edge is visited, for all entries together
MAX_TURNED = 10  # weights, up to which each of a few entries' directions is corrected once
ALIGNED = 0.95  # an entry may borrow another's visit if their directions have this cosine
WELL_ALIGNED = 0.995  # and among many entries, it then gets no visit of its own
PROBE = 0.01  # the length, in log-odds, of a move that tests for identification
PROBES = 2  # the number of such moves
DEPENDS = 1e-4  # an entry rests on directions that move it by this share of what any would
NOISE = 1e-10  # of a function's values, as a share of the largest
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


@dataclass(frozen=True, eq=False)
class _Changes:
    """A function's flattened value at the fitted weights, and its changes from there."""

    function: Function
    weights: Array
    centre: Array
    wanted: Array | bool = True  # a mask; the other entries count as constant

    def at(self, move: Array) -> Array:
        """NaN where the function is not defined, as when values diverge."""
        with suppress(InputError, SolverError, ArithmeticError), np.errstate(all="ignore"):
            change = np.ravel(np.asarray(self.function(self.weights + move), float)) - self.centre
            return np.where(self.wanted, np.where(np.isfinite(change), change, np.nan), 0)
        return np.full(len(self.centre), np.nan)

    def is_constant(self, spread: Array) -> bool:
        """Whether even a long move of all the weights, held ones too, changes nothing."""
        move = np.random.default_rng(0).standard_normal(len(spread))
        move *= np.abs(self.weights) + 1 / spread
        return not (self.at(move).any() or self.at(-move).any())

    def slopes(self, root: Array, step: float = STEP) -> Array:
        """(m, n), along the (K, n) columns."""
        slopes = np.empty((len(self.centre), root.shape[1]))
        for k, column in enumerate(root.T):
            slopes[:, k] = self.at(step * column) / step
            if np.isnan(slopes[:, k]).any():
                slopes[:, k] = self.at(-step * column) / -step
        if np.isnan(slopes).any():
            raise InputError(
                "interval: the function fails, or is not finite, right beside the fitted weights. "
                "It must be smooth there."
            )
        return slopes


def interval(
    estimate: Estimate, function: Function, level: float, partly: bool = False
) -> tuple[Array, Array]:
    """See `Fit.interval`. With `partly`, entries that the data cannot identify get NaN."""
    check_level(level)
    centre = _checked_value(function, estimate.weights)
    uncertainty = _checked_uncertainty(estimate)
    unknowns = _Unknowns.of(estimate, function, uncertainty)
    uncertainty = unknowns.uncertainty
    changes = _Changes(unknowns.at, unknowns.fitted, centre.ravel())
    unknown = _unidentified(uncertainty, changes)
    if unknown.any() and not partly:
        raise _refusal(estimate.expert.feature_names, uncertainty, unknown)
    changes = replace(changes, wanted=~unknown)
    ends = _ends(uncertainty, changes, unknowns.with_the_model(changes), level)
    if not (partly or ends.any()) and changes.is_constant(uncertainty.spread):
        warnings.warn(CONSTANT, stacklevel=3)
    low, high = centre + np.where(unknown, np.nan, ends).reshape(2, *centre.shape)
    return low, high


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

    def at(self, unknowns: Array, variant: Array | None = None) -> ArrayLike:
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

    def with_the_model(self, changes: _Changes) -> _Changes | None:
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
    matrix[-1] = matrix[:, -1] = column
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


def _ends(
    uncertainty: Uncertainty, changes: _Changes, joint: _Changes | None, level: float
) -> Array:
    """(2, m): the least and greatest change of each entry.

    Args:
        joint: the changes with a variant of the transitions too, if the function reads them.
    """
    whole = uncertainty.whole
    if not whole or (root := _root(whole)).shape[1] > switches.MAX_SLOPES:
        return np.outer([-1, 1], _half_widths(uncertainty, changes, joint, level))
    if joint is None:
        return np.array(_range(changes, root * multiplier(level, whole.degrees)))
    own = np.pad(_root(whole.given_the_model), ((0, REPLICATES), (0, 0)))
    root = np.hstack([_replicates(uncertainty), own])
    return np.array(_range(joint, root * multiplier(level, min(whole.degrees, REPLICATES))))


def _moves(uncertainty: Uncertainty) -> Array | None:
    """`ModelError.moves`, if the fitted model was estimated."""
    if uncertainty.whole:
        return uncertainty.whole.model.moves if uncertainty.whole.model else None
    return uncertainty.draws.moves if uncertainty.draws else None


def _replicates(uncertainty: Uncertainty) -> Array:
    """A column for each replicate: the move of the other unknowns, and then its own variant."""
    moves = _moves(uncertainty)
    if moves is None:
        moves = np.zeros((len(uncertainty.spread), REPLICATES))
    return np.vstack([moves, np.eye(REPLICATES)])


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
    if not callable(function):
        raise InputError("interval takes a function of the weights, such as lambda w: w[0] / w[1].")
    value = floats(function(weights.copy()), "interval: the function's value")
    if not (value.size and np.isfinite(value).all()):
        raise InputError(
            "interval: at the fitted weights the function must give a finite number, or an array "
            "of them."
        )
    return value


def _unidentified(uncertainty: Uncertainty, changes: _Changes) -> Array:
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
    what = "the function" if len(unknown) == 1 else f"entry {first(unknown)} of the function"
    involved = np.flatnonzero(np.abs(uncertainty.uninformed).max(axis=1) > DEPENDS)
    return UndeterminedError(
        f"There is no interval: {what} depends on what the data cannot identify, since weights "
        f"that fit equally well (in {listing([names[k] for k in involved])}) give it "
        "other values. Ask for a difference in which that cancels, hold a weight with "
        "priors.Fixed, or use fewer features."
    )


def _root(covariance: Covariance) -> Array:
    """L, (K, rank), from the correlations, so that the weights' units do not matter."""
    errors = np.sqrt(covariance.matrix.diagonal().clip(0))
    scale = np.where(errors > 0, errors, 1)
    variances, axes = np.linalg.eigh(covariance.matrix / np.outer(scale, scale))
    kept = variances > EPSILON * variances.max()
    return errors[:, None] * axes[:, kept] * np.sqrt(variances[kept])


def _range(changes: _Changes, root: Array) -> tuple[Array, Array]:
    """The least and greatest change of each entry over the ellipsoid root·u, |u| <= 1."""
    slopes = changes.slopes(root)
    reach = np.linalg.norm(slopes, axis=1)
    directions = slopes / np.where(reach > 0, reach, 1)[:, None]
    # The best cosine so far, and the changes there. An entry that gets no visit stays linear.
    cosines = 1.0 * (reach == 0)
    ends = np.array([-reach, reach])
    few_entries = len(reach) <= MAX_DIRECTIONS
    for _ in range(MAX_DIRECTIONS):
        waiting = cosines < (1 - NOISE if few_entries else WELL_ALIGNED)
        if not waiting.any():
            break
        entry = int(np.argmax(reach * waiting * (1 - cosines)))
        along = directions @ directions[entry]
        better = np.abs(along) > cosines
        cosines[better] = np.abs(along[better])
        served = better & (cosines >= ALIGNED)
        seen = []
        for sign in (-1, 1):
            move = sign * root @ directions[entry]
            change = changes.at(move)
            seen.append(np.where(np.isnan(change), sign * reach * along, change))
            rise = sign * change[entry] / reach[entry]
            if rise < 1 / 2:
                # The parabola with this slope and this end turns back inside the ellipsoid.
                seen.append(changes.at(move / (2 * (1 - rise))))
            if few_entries and root.shape[1] <= MAX_TURNED and not np.isnan(change).any():
                seen.append(_turned(changes, root, move, change, entry))
        extremes = np.array([np.nanmin(seen, axis=0), np.nanmax(seen, axis=0)])
        ends[:, served] = extremes[:, served] / cosines[served]
    # A function may also rise where it has no slope: welfare does around weights that were shrunk
    # to zero, and a best action jumps. So the ends of the longest axes are visited too.
    axes = root.T[-MAX_TURNED:] if reach.any() else root.T
    ends = np.nan_to_num(np.vstack([ends, *(changes.at(s * a) for a in axes for s in (-1, 1))]))
    return ends.min(axis=0).clip(max=0), ends.max(axis=0).clip(min=0)


def _turned(changes: _Changes, root: Array, move: Array, change: Array, entry: int) -> Array:
    """The changes at the edge in the direction that this entry's slope has after the move.

    Along a ridge of correlated weights the slope turns, and the first direction falls short.
    """
    there = replace(changes, weights=changes.weights + move, centre=changes.centre + change)
    with suppress(InputError):
        slope = there.slopes(root)[entry] * np.sign(change[entry])
        if slope.any():
            return changes.at(root @ slope / np.linalg.norm(slope))
    return change


def _half_widths(
    uncertainty: Uncertainty, changes: _Changes, joint: _Changes | None, level: float
) -> Array:
    """Of each entry's symmetric interval, when there are too many weights for a slope in each."""
    reach = None if joint else _reach_of_few(uncertainty, changes, level)
    if reach is None:
        reach = np.hypot(
            _reach_by_draws(uncertainty, changes, level),
            _reach_by_replicates(uncertainty, changes, joint, level),
        )
    if np.isnan(reach).any():
        raise UndeterminedError(
            "There is no interval: the data say too little about some weights for their errors "
            "to be found. Use fewer features, or add a Gaussian prior."
        )
    return reach


def _reach_of_few(uncertainty: Uncertainty, changes: _Changes, level: float) -> Array | None:
    """The delta method for a function of a few weights, found by halving. None for any other."""
    steps = np.random.default_rng(0).uniform(1, 2, len(changes.weights)) / uncertainty.spread
    gradients = np.zeros((len(changes.centre), len(steps)))
    everything = np.arange(len(steps))
    blocks = np.array_split(everything, 2 * FEW)
    while blocks:
        used = gradients.any(axis=0).sum()
        halves = []
        for block in filter(len, blocks):
            move = steps * np.isin(everything, block)
            slope = changes.slopes(move[:, None], STEP * PROBE)[:, 0]
            used += slope.any()
            if used > FEW:
                return None
            if len(block) == 1:
                gradients[:, block[0]] = slope / steps[block[0]]
            elif slope.any():
                halves += np.array_split(block, 2)
        blocks = halves
    # The function is identified, so a slope along an uninformed direction is only its curvature.
    open_ = uncertainty.uninformed
    spread = uncertainty.spread
    gradients -= gradients / spread @ open_ @ open_.T * spread
    # The covariance of the few weights' combinations, however many entries the function has.
    mixtures, sizes, combinations = np.linalg.svd(gradients, full_matrices=False)
    found = uncertainty.of(combinations[:FEW] * (sizes[:FEW, None] > NOISE * sizes[0]))
    assert found is not None
    loadings = (mixtures * sizes)[:, :FEW]
    variances = np.sum(loadings @ found.matrix * loadings, axis=1)
    return np.sqrt(variances.clip(0)) * multiplier(level, found.degrees)


def _reach_by_replicates(
    uncertainty: Uncertainty, changes: _Changes, joint: _Changes | None, level: float
) -> Array | float:
    """The half-widths from estimated transitions alone."""
    moves = _moves(uncertainty)
    if moves is not None and np.isnan(moves).any():
        return np.nan
    if joint is not None:
        slopes = joint.slopes(_replicates(uncertainty))
    elif moves is not None:
        slopes = changes.slopes(moves)
    else:
        return 0
    return np.linalg.norm(slopes, axis=1) * multiplier(level, REPLICATES)


def _reach_by_draws(uncertainty: Uncertainty, changes: _Changes, level: float) -> Array:
    """With two kinds of draws, the clustered ones count if they are larger than chance explains."""
    roots = uncertainty.draws.roots if uncertainty.draws else []
    if whole := uncertainty.whole:
        root = _root(whole.given_the_model)
        mixtures = np.random.default_rng(0).standard_normal((root.shape[1], DRAWS))
        roots = [(root @ mixtures / np.sqrt(DRAWS), whole.degrees)]
    if not roots or any(np.isnan(root).any() for root, _ in roots):
        return np.full(len(changes.centre), np.nan)
    errors = [np.linalg.norm(changes.slopes(root), axis=1) for root, _ in roots]
    degrees = [_joint(own, DRAWS) for _, own in roots]
    bound = fdtri(degrees[-1], DRAWS, 1 - FALSE_ALARM / len(changes.centre))
    reaches = [error * multiplier(level, own) for error, own in zip(errors, degrees)]
    if uncertainty.draws and uncertainty.draws.are_few:
        return np.max(reaches, axis=0)
    return reaches[-1 if (errors[-1] ** 2 > bound * errors[0] ** 2).any() else 0]


def _joint(degrees: float, draws: int) -> float:
    """The degrees of freedom of a variance that is also estimated from random draws."""
    return 1 / (1 / degrees + 1 / draws)
