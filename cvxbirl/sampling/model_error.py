"""Draws that allow for the error of estimated transitions.

The chains run in the estimated model. Each draw is then given a variant u of the transitions, and
is moved as the posterior's mode would be under it, by moves·u. This is a *cut* posterior: the
choices do not feed back into the transitions, just as they do not in a fit.

The variants are the rows of a Hadamard matrix and their negatives, which have exactly the mean and
covariance of independent standard normals.
"""

import numpy as np
from scipy.linalg import hadamard

from cvxbirl.model.noise import REPLICATES
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.support import Support


def with_model_error(
    weights: Array, moves: Array, support: Support, generator: np.random.Generator
) -> tuple[Array, Array]:
    """The moved (n, K) draws, and the (n, REPLICATES) variant of each.

    A draw that would leave the prior's support takes the opposite variant, or failing that none.
    """
    signs = hadamard(REPLICATES).astype(np.int8)
    variants = np.resize(
        generator.permutation(np.vstack([signs, -signs])), (len(weights), REPLICATES)
    )
    if not support.is_everything:
        for draw, variant in zip(weights, variants):
            move = moves @ variant
            if not support.contains(draw + move):
                variant *= -1 if support.contains(draw - move) else 0
    return np.clip(weights + variants @ moves.T, support.low, support.high), variants
