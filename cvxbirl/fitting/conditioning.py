"""A problem's working weights: the same rewards, in features that a double can work with.

Two things cost a smooth fit its digits: an offset far larger than a feature's range, and a feature
whose advantages the others nearly match. The first is taken off where it changes no behaviour. The
second is replaced by its residual on the others, and the weights are changed back afterwards.
"""

from dataclasses import replace

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.fitting.identification import identify
from cvxbirl.likelihoods.objectives import Differentiable, Objective
from cvxbirl.model.features import without_offsets
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.basis import residual_basis
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.space import WeightSpace

FAR_OFF = 1e3  # an offset is taken off if it is this many times its feature's range
NEARLY_DEPENDENT = 1e-4  # the share of a feature's advantages that the others cannot match


def condition(objective: Objective, prior: LogDensity) -> tuple[Problem, WeightSpace]:
    """The objective's problem with the working features, and the space of their weights.

    A convex program keeps the features as given here, since it may also drop some; see convex.py.
    """
    problem = objective.problem
    is_smooth = isinstance(objective, Differentiable)
    if isinstance(objective, Differentiable) and objective.ignores_constant:
        shifted = without_offsets(problem.features, FAR_OFF)
        if shifted is not problem.features:
            problem = problem.replace(features=shifted)
    user = identify(problem, prior)
    # A Laplace prior has no such change of variables, and keeps a huge constant away itself.
    basis = _basis(user) if is_smooth and not prior.absolute.any() else None
    if basis is None:
        return problem, replace(user, user=user)
    features = problem.features.given @ sp.csr_array(basis)
    problem = problem.replace(features=features, feature_names=problem.feature_names)
    return problem, replace(identify(problem, prior.in_basis(basis)), basis=basis, user=user)


def _basis(space: WeightSpace) -> Array | None:
    """(K, K), from the working weights to the user's. None if no feature needs replacing."""
    size = len(space.spread)
    if space.sensitivity is None or size > switches.DENSE_WEIGHTS:
        return None
    upper, order = scipy.linalg.qr(space.sensitivity, mode="r", pivoting=True)
    rank = size - space.null.shape[1]
    weak = np.flatnonzero(np.abs(upper.diagonal()[:rank]) < NEARLY_DEPENDENT)
    if not len(weak):
        return None
    return residual_basis(upper, order, weak) * space.spread / space.spread[:, None]
