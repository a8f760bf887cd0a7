"""Standard errors of a maximum-likelihood or MAP estimate."""

import numpy as np

from cvxbirl.fitting.identification import Identification
from cvxbirl.likelihoods.objectives import Point
from cvxbirl.likelihoods.scores import Scores
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity

KINDS = ("scores", "hessian", "clustered")


def standard_errors(
    kind: str,
    point: Point,
    scores: Scores,
    weights: Array,
    prior: LogDensity,
    known: Identification,
) -> Array:
    """(K,), with NaN for a weight that the data leave open or that the prior holds at an edge.

    A Gaussian prior adds its precision, but does not make an unidentified weight identified.
    """
    spread, size = known.spread, len(weights)
    scale = np.outer(spread, spread)
    if kind == "scores":
        information = scores.outer_product.dense / scale
    else:
        information = point.information.dense / scale
    free = np.flatnonzero(prior.low < prior.high)
    block = np.ix_(free, free)
    floor = 1e-11 * max(np.abs(information).max(), 1e-3 * scores.counts.sum())
    variances, axes = np.linalg.eigh(information[block])
    hidden = np.linalg.norm(axes[:, np.abs(variances) <= floor], axis=1) > 1e-5
    precision = prior.precision.toarray() / np.outer(spread, spread)
    variances, axes = np.linalg.eigh((information + precision)[block])
    hidden |= np.linalg.norm(axes[:, variances < -floor], axis=1) > 1e-5
    covariance = (axes / np.where(variances > floor, variances, np.inf)) @ axes.T
    if kind == "clustered":
        groups = scores.copies.sum()
        hidden |= groups < 2
        scatter = (scores.clustered_outer_product.dense / scale)[block] * groups / max(
            groups - 1, 1
        ) + precision[block]
        covariance = covariance @ scatter @ covariance
    errors = np.full(size, np.nan)
    errors[free] = np.where(hidden, np.nan, np.sqrt(covariance.diagonal().clip(0))) / spread[free]
    edge = np.minimum(weights - prior.low, prior.high - weights)
    edge = np.where(prior.absolute > 0, np.minimum(edge, np.abs(weights)), edge)
    return np.where(edge > 1e-5 * errors, errors, np.nan)
