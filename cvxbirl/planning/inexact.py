"""Inexact policy iteration, for a discounted model whose systems are solved by iterating.

Policy iteration is Newton's method on BV = V. While the policy is still changing, a rough solve
for each step is as good as an exact one.
"""

import numpy as np

from cvxbirl.numerics.arrays import Array, largest
from cvxbirl.planning.bellman import Bellman, backup_rounding
from cvxbirl.planning.linear import Resolvent

ROUGH, ROUGHEST = 0.03, 0.3  # the accuracy of a usual step, and the least that any step gets
ERROR_PER_CHANGE = 10  # times the share of actions that changed; from 3 to 30 do about as well
PROGRESS = 0.9  # an error bound counts as better if it is below this share of the best so far
MAX_STALLS = 20  # steps with no progress, after which accurate evaluations take over
BELOW_FLOOR = 0.01  # bounds often beat the worst case of rounding, so aim at this share of it


def inexact_policy_iteration(
    bellman: Bellman, values: Array | None, policy: Array, tolerance: float
) -> tuple[Array, float]:
    """Values and their error bound, once that meets the tolerance or stops falling.

    `policy` is improved in place.
    """
    mdp = bellman.mdp
    resolvent = Resolvent(mdp, policy.copy())
    values = _first_values(bellman, resolvent, policy) if values is None else values.copy()
    best, stalls = np.inf, 0
    while True:
        residual, shift, error = bellman.bounds(values, policy, resolvent)
        floor = 4 * backup_rounding(mdp) * largest(values) / (1 - mdp.discount)
        target = max(tolerance, BELOW_FLOOR * floor)
        best, stalls = (error, 0) if error < PROGRESS * best else (best, stalls + 1)
        if error <= target or stalls > (MAX_STALLS if error > floor else 0):
            return (values + shift) * ~mdp.ends, error
        accuracy = ROUGH
        if resolvent.mixes:  # the fewer actions change, the more a step is worth solving well
            accuracy = ERROR_PER_CHANGE * np.count_nonzero(policy != resolvent.policy) / len(policy)
        accuracy = min(ROUGHEST, max(accuracy, target / error / 2))
        resolvent = resolvent.switched(policy)
        step = resolvent.extrapolate(residual, accuracy * np.ptp(residual))
        values += resolvent.solve(residual, accuracy=accuracy) if step is None else step
        if not resolvent.mixes:
            values[mdp.terminal] = 0
            bellman.relax(values, policy)


def _first_values(bellman: Bellman, resolvent: Resolvent, policy: Array) -> Array:
    earned = resolvent.average(bellman.reward.ravel())
    values = resolvent.extrapolate(earned, ROUGH * np.ptp(earned))
    if values is None:
        # Where states mix slowly, a fair guess is that each keeps earning what it earns now.
        values = earned / (1 - bellman.mdp.discount)
        bellman.relax(values, policy)
    return values
