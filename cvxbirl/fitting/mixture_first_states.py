"""Whether the first state tells of the type, and in what form.

In a fleet that has run for long, owners who replace late have older machines. A mixture that
ignores this is biased, however many trajectories it has (Heckman 1981). So the types' log-odds may
be linear in some *covariates* of the first state, which assumes no steady state (Wooldridge 2005).

The candidates are polynomials in the state's features, and an offset for each common first state.
One is used only if a score test and then the likelihood ratio both reject constant shares.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np
from scipy.special import chdtrc

from cvxbirl.likelihoods.mixture import TypesPoint
from cvxbirl.model.graph import policy_matrix
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, top_indices

LEVEL = 0.005  # the chance that a candidate is used when the first state tells nothing
SCREENING_LEVEL = 0.02  # of the score test, which spares the climb to a candidate's maximum
# Covariates have variance 1, and their slopes a Gaussian prior of this width. It matters only where
# a first state shows the type for certain, and keeps the log-odds finite there.
SLOPE_SD = 5.0
AXES_BY_DEGREE = {1: 10, 2: 3, 3: 2, 4: 1}  # how many principal axes of the features enter
MAX_OFFSETS = 100  # first states with an offset of their own
TRAJECTORIES_EACH = 10  # the fewest for such a state, and for each covariate on average
SINGULAR = 1e-8  # an axis with a smaller share of the largest scatter is rounding


def candidates(problem: Problem, most: int) -> Iterator[Array]:
    """Sets of at most so many covariates, each (trajectories, J), in order of size."""
    demos = problem.demos
    assert demos is not None
    states, kind = np.unique(demos.state[demos.firsts], return_inverse=True)
    counts = np.bincount(kind, demos.weights)
    most = min(most, int(counts.sum() / TRAJECTORIES_EACH))
    if len(states) == 1 or not most:
        return
    mean_features = policy_matrix(problem.mdp.uniform_policy)[states] @ problem.features.matrix
    axes = _standardised(mean_features.toarray(), counts)
    common = top_indices(counts, MAX_OFFSETS)
    common = common[counts[common] >= TRAJECTORIES_EACH]
    columns = np.zeros((len(states), 0))
    sets = []
    for degree, width in AXES_BY_DEGREE.items():
        terms = combinations_with_replacement(axes.T[:width], degree)
        columns = np.column_stack([columns, *(np.prod(term, axis=0) for term in terms)])
        sets.append(columns)
    sets.append(np.column_stack([sets[0], np.arange(len(states))[:, None] == common]))
    size = 0
    for columns in sets:
        covariates = _standardised(columns, counts)
        if size < covariates.shape[1] <= most:
            size = covariates.shape[1]
            yield covariates[kind]


def is_promising(point: TypesPoint, covariates: Array) -> bool:
    """The score test of these covariates, at the maximum with constant shares.

    The statistic is what a regression of 1 on each trajectory's or cluster's scores explains.
    """
    surprise = (point.membership - point.shares)[:, 1:]
    slopes = (surprise[:, :, None] * covariates[:, None]).reshape(len(covariates), -1)
    units = point.types.units
    root = np.sqrt(units.copies)

    def explained(scores: Array) -> float:
        scaled = _of_unit_length(root[:, None] * units.totals(scores))
        return float(root @ scaled @ np.linalg.lstsq(scaled, root)[0])

    gain = explained(np.hstack([point.mean_scores, slopes])) - explained(point.mean_scores)
    return bool(chdtrc(slopes.shape[1], max(gain, 0)) < SCREENING_LEVEL)


def best_of(constant: TypesPoint, others: list[TypesPoint]) -> TypesPoint:
    """Of the maxima that reject constant shares, the one with the best AIC; or else `constant`."""

    def rejects(point: TypesPoint) -> bool:
        degrees = point.layout.size - constant.layout.size
        return bool(chdtrc(degrees, 2 * max(point.value - constant.value, 0)) < LEVEL)

    passed = filter(rejects, others)
    return max(passed, key=lambda point: point.value - point.layout.size, default=constant)


def _standardised(columns: Array, counts: Array) -> Array:
    """The columns' principal axes, each with mean 0 and variance 1 over rows with these counts."""
    root = np.sqrt(counts / counts.sum())[:, None]
    sizes = np.linalg.norm(root * columns, axis=0)
    centred = root * (columns - np.average(columns, 0, counts))
    centred = centred[:, np.linalg.norm(centred, axis=0) > SINGULAR * sizes]
    axes, lengths, _ = np.linalg.svd(_of_unit_length(centred), full_matrices=False)
    return axes[:, lengths > SINGULAR * lengths.max(initial=0)] / root


def _of_unit_length(columns: Array) -> Array:
    lengths = np.linalg.norm(columns, axis=0)
    return columns / np.where(lengths > 0, lengths, 1)
