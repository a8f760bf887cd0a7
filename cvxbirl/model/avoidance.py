"""The error that the pairs which an expert avoids have in common.

Such a pair leans on its pool, but it is avoided because it is worse than the pool. All of them err
to that side, so their errors do not average out as independent ones would. The reward is not known
when the model is estimated, so how seldom the log arrives in a state stands in for how bad it is.

With x the logarithm of those arrivals, in standard deviations within a pair's pool, and one
standard normal z for the whole model, the pool's part of each probability changes by the share

    LEAN · z · x / √(1 + κ).

Under a Dirichlet prior of strength κ, 1 / √(1 + κ) is how far the mean x of one pair may lie from
its pool's. So a pool that the log shows to be right adds no error.
"""

import numpy as np

from cvxbirl.model.noise import Shift
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, group_shares

# Above 1, since arrivals tell only part of a state's worth. On logs of 2,000 decisions over 100 to
# 200 states, 0.7 left the weights of `maxent` uncovered in up to 60% of samples, and 1.5 in 10%.
LEAN = 1.5
NO_SPREAD = 1e-6  # in x: what rounding leaves where a pool's states have equal arrivals


def shared_lean(outcomes: Sparse, steps: Sparse, strength: Array) -> Shift:
    """For the stored entries of (S*A, S) outcomes, from the observed steps and each pair's κ."""
    pair = entry_rows(outcomes)
    observed = steps.sum(axis=1)[pair]
    from_counts = steps[pair, outcomes.indices] / np.where(
        observed > 0, observed + strength[pair], 1
    )
    pooled = (outcomes.data - from_counts).clip(0) * ((strength[pair] > 0) | (observed == 0))
    pool = group_shares(pooled, pair)
    arrivals = np.log(steps.sum(axis=0) + 1 / 2)[outcomes.indices]
    arrivals -= np.bincount(pair, pool * arrivals)[pair]
    spread = np.sqrt(np.bincount(pair, pool * arrivals**2))[pair]
    x = arrivals / np.where(spread > NO_SPREAD, spread, np.inf)
    step = pooled / outcomes.data * x / np.sqrt(1 + strength[pair])
    return Shift(step, np.zeros(len(step), int), np.array([[LEAN]]))
