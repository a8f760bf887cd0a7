"""How far the choice may shift a column whose law leaves it out, since no test found an effect.

A fit reads such a shift as a reward for the choice, and welfare adds that up over all periods. So
a shift too small to find still counts in the estimate's error. It is a tilt of each row r,

    δ log P(y | r, a) = (θ_a - Σ_b m(b | r) θ_b) · (y - E[y | r]),

where m is the mix of choices seen in the row, so that their average law stays as it was seen. At
θ = 0 the score is U_a = Σ (1[choice is a] - m(a | r))·(y - E[y | r]) over the moves, and the
information is I = Σ Var[y | r]·(diag m - m mᵀ). The law takes θ as 0 where the data say t = I⁻¹U,
so its mean squared error is t tᵀ + I⁻¹. The first term is needed because the tests overlook a
shift of two or three standard errors.
"""

import numpy as np
import scipy.sparse as sp

from cvxbirl.model.laws import Law
from cvxbirl.model.noise import Shift
from cvxbirl.model.parents import Moves
from cvxbirl.numerics.arrays import Array, entry_rows, shares
from cvxbirl.numerics.contingency import NO_VARIANCE, Contingency


def overlooked_shift(
    law: Law, moves: Moves, column: int, cells: Array, choices: Array
) -> Shift | None:
    """The error from leaving the choice out of this law. None if no shift could be told.

    Args:
        cells: for each entry of the transitions, its cell of the law's table.
        choices: for each entry, its choice.
    """
    table = law.table.probabilities
    row = entry_rows(table)
    means = table @ np.arange(table.shape[1])
    step = table.indices - means[row]
    variances = np.bincount(row, table.data * step**2, len(means))
    seen_row = law.rows(moves.variable)
    choice = moves.variable(moves.choice)
    outcome = moves.following(column)
    n_choices = law.sizes[moves.choice]
    counts = sp.coo_array((moves.counts, (seen_row, choice)), (len(means), n_choices)).toarray()
    precisions = counts * variances[:, None]
    if len(np.unique(choice)) < 2 or precisions.sum() < NO_VARIANCE:
        return None
    was_seen = counts.any(axis=1, keepdims=True)
    mix = shares(np.where(was_seen, counts, counts.sum(axis=0)))
    surprises = moves.counts * (outcome - means[seen_row])
    score = np.bincount(choice, surprises, n_choices)
    score -= np.bincount(seen_row, surprises, len(means)) @ mix
    information = np.diag(precisions.sum(axis=0)) - precisions.T @ mix
    # One more move's worth keeps a shift that nothing measures to about a standard deviation.
    information += np.eye(n_choices) * precisions.sum() / counts.sum()
    inverse = np.linalg.inv(information)
    seen = Contingency(moves.strata(law.parents), choice, outcome, moves.counts, moves.cluster)
    estimate = inverse @ score
    root = np.linalg.cholesky(np.outer(estimate, estimate) + seen.design_effect * inverse)
    groups, group = np.unique(row[cells] * np.int64(n_choices) + choices, return_inverse=True)
    own_row, own_choice = np.divmod(groups, n_choices)
    return Shift(step[cells], group, root[own_choice] - (mix @ root)[own_row])
