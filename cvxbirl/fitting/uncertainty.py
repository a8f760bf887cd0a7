"""Standard errors of a maximum-likelihood or MAP estimate."""

import numpy as np
import scipy.sparse as sp

from cvxbirl.fitting.identification import Identification
from cvxbirl.likelihoods.objectives import Point, Scores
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
    table = scores.table / spread
    if kind == "scores":
        information = table.T @ (np.bincount(scores.row, minlength=len(table))[:, None] * table)
    else:
        information = point.information / np.outer(spread, spread)
    free = np.flatnonzero(prior.low < prior.high)
    block = np.ix_(free, free)
    floor = 1e-11 * max(np.abs(information).max(), 1e-3 * len(scores.row))
    variances, axes = np.linalg.eigh(information[block])
    hidden = np.linalg.norm(axes[:, np.abs(variances) <= floor], axis=1) > 1e-5
    precision = prior.precision.toarray() / np.outer(spread, spread)
    variances, axes = np.linalg.eigh((information + precision)[block])
    hidden |= np.linalg.norm(axes[:, variances < -floor], axis=1) > 1e-5
    covariance = (axes / np.where(variances > floor, variances, np.inf)) @ axes.T
    if kind == "clustered":
        members = (np.ones(len(scores.row)), (scores.trajectory, scores.row))
        groups = scores.trajectory.max() + 1
        sums = sp.csr_array(members, shape=(groups, len(table))) @ table[:, free]
        hidden |= groups < 2
        scatter = sums.T @ sums * groups / max(groups - 1, 1) + precision[block]
        covariance = covariance @ scatter @ covariance
    errors = np.full(size, np.nan)
    errors[free] = np.where(hidden, np.nan, np.sqrt(covariance.diagonal().clip(0))) / spread[free]
    edge = np.minimum(weights - prior.low, prior.high - weights)
    edge = np.where(prior.absolute > 0, np.minimum(edge, np.abs(weights)), edge)
    return np.where(edge > 1e-5 * errors, errors, np.nan)
