"""Symmetric intervals, for a fit with too many weights to take a slope in each.

A function of a few weights gets the delta method. For any other, the slopes along a hundred or
more random errors estimate its variance, and the error of that estimate widens the interval.
"""

import numpy as np
from scipy.special import fdtri

from cvxbirl import switches
from cvxbirl.model.noise import REPLICATES
from cvxbirl.numerics.arrays import Array
from cvxbirl.results.ellipsoid import NOISE, Changes
from cvxbirl.results.uncertainty import (
    DRAWS,
    FALSE_ALARM,
    Uncertainty,
    multiplier,
)

FEW = 8  # a function of no more weights than this gets the delta method, and needs no draws
FINE_STEP = 1e-5  # of a finite difference, in log-odds


def half_widths(
    uncertainty: Uncertainty, changes: Changes, joint: Changes | None, level: float
) -> Array:
    """Of each entry's interval, or NaN if the weights' errors cannot be found.

    Args:
        joint: the changes with a variant of the transitions too, if the function reads them.
    """
    reach = None if joint else _reach_of_few(uncertainty, changes, level)
    if reach is None:
        reach = np.hypot(
            _reach_by_draws(uncertainty, changes, level),
            _reach_by_replicates(uncertainty, changes, joint, level),
        )
    return reach


def _reach_of_few(uncertainty: Uncertainty, changes: Changes, level: float) -> Array | None:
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
            slope = changes.slopes(move[:, None], FINE_STEP)[:, 0]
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
    uncertainty: Uncertainty, changes: Changes, joint: Changes | None, level: float
) -> Array | float:
    """The half-widths from estimated transitions alone."""
    moves = uncertainty.moves
    if moves is not None and np.isnan(moves).any():
        return np.nan
    if joint is not None:
        slopes = joint.slopes(uncertainty.replicates())
    elif moves is not None:
        slopes = changes.slopes(moves)
    else:
        return 0
    return np.linalg.norm(slopes, axis=1) * multiplier(level, REPLICATES)


def _reach_by_draws(uncertainty: Uncertainty, changes: Changes, level: float) -> Array:
    """With two kinds of draws, the clustered ones count if they are larger than chance explains."""
    roots = uncertainty.draws.roots if uncertainty.draws else []
    if whole := uncertainty.whole:
        root = whole.given_the_model.root()
        # Just past the limit on slopes there are as many draws, so that the cost does not jump.
        count = max(DRAWS, switches.MAX_SLOPES**2 // max(root.shape[1], switches.MAX_SLOPES, 1))
        mixtures = np.random.default_rng(0).standard_normal((root.shape[1], count))
        roots = [(root @ mixtures / np.sqrt(count), whole.degrees)]
    if not roots or any(np.isnan(root).any() for root, _ in roots):
        return np.full(len(changes.centre), np.nan)
    errors = [np.linalg.norm(changes.slopes(root), axis=1) for root, _ in roots]
    degrees = [_joint(own, root.shape[1]) for root, own in roots]
    bound = fdtri(degrees[-1], DRAWS, 1 - FALSE_ALARM / len(changes.centre))
    reaches = [error * multiplier(level, own) for error, own in zip(errors, degrees)]
    if uncertainty.draws and uncertainty.draws.are_few:
        return np.max(reaches, axis=0)
    return reaches[-1 if (errors[-1] ** 2 > bound * errors[0] ** 2).any() else 0]


def _joint(degrees: float, draws: int) -> float:
    """The degrees of freedom of a variance that is also estimated from random draws."""
    return 1 / (1 / degrees + 1 / draws)
