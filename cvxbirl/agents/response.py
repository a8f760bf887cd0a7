"""An agent's values at some weights, with their first and second derivatives."""

from dataclasses import dataclass

import numpy as np

from cvxbirl.model.policies import one_hot
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.gradients import Region

GUESS_ACCURACY = 1e-4  # of the solve behind a first guess


@dataclass(frozen=True, eq=False)
class Valuation:
    """V = τ log Σ_a exp(Q/τ) at temperature τ, and max_a Q at τ = 0.

    The first derivatives are those of Theorem 3, in `region`. The second derivative of V solves
    the same linear system, with Cov_π[∇Q]/τ in place of the reward; at τ = 0 it vanishes.
    """

    reward: Array  # (S, A)
    values: Array  # (S,)
    q: Array  # (S, A)
    region: Region
    temperature: float = 0

    @property
    def policy(self) -> Array:
        """(S, A): the policy whose values these are."""
        policy = self.region.policy
        return policy if policy.ndim == 2 else one_hot(self.region.features.mdp, policy)

    def values_near(self, reward: Array) -> Array:
        """The values for another reward, to first order."""
        resolvent = self.region.resolvent
        change = resolvent.average((reward - self.reward).ravel())
        return self.values + resolvent.solve(change, accuracy=GUESS_ACCURACY)

    def second_derivative(self, carried: Array) -> Array:
        """The amounts for which Σ amounts·∇A∇Aᵀ is minus Σ slope·∇²Q, with A = Q - V.

        Args:
            carried: (S, A), the visits that follow from a slope in Q, its own pairs left out.
        """
        return -carried / self.temperature if self.temperature else np.zeros(carried.shape)
