"""The paper's f_G = min_i (V_i^π - V_i^E): the likelihood of MWAL (Lemma 3).

Here V_i is the discounted total of feature i. The fit's answer is the policy that does best on its
worst feature, and it comes from the program of value_gap.py.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.value_gap import ValueGapForm
from cvxbirl.model.policies import one_hot
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.optimise.concave import Link
from cvxbirl.optimise.density import LogDensity
from cvxbirl.regions.finite_values import entering_loops
from cvxbirl.regions.visits import completed_occupancy


@dataclass(frozen=True)
class WorstFeatureGap(Likelihood):
    """The game max_π min_w w·(V^π - V^E), in which the prior's support is the opponent's choice.

    f_G is piecewise constant in the weights, and its best policy may be mixed. By duality the
    opponent's weights maximise f_V, and the multipliers of that program are the policy's occupancy.

    V^E is the value of the demonstrated frequencies. The trajectories' own returns would pay every
    policy for the tail that they miss.
    """

    def objective(self, problem: Problem) -> GameForm:
        return GameForm(problem, Link(), 0)


class GameForm(ValueGapForm):
    """The program of f_V, whose multipliers give the policy that wins the game."""

    expert_occupancy = staticmethod(completed_occupancy)

    def check_prior(self, prior: LogDensity) -> None:
        if not prior.is_uniform or not (prior.support.is_bounded or prior.support.needs_solver):
            raise InputError(
                "WorstFeatureGap is a game against the worst weights in a bounded set, so its "
                "prior must be such a set, with no density. Use Simplex, Ball or Box."
            )

    def mixed_policy(self, weights: Array, multipliers: Callable[[], Array]) -> Array:
        """(goals*S, A). In states that it never reaches, it is optimal for the weights."""
        visits = np.zeros(self.mdp.shape)
        visits[self.mdp.available] = multipliers()
        visits = entering_loops(self.mdp, self.start, visits.clip(0))
        planned = one_hot(self.mdp, self.planner(self.features.reward(weights))[1].policy)
        return shares(np.where(visits.any(axis=1, keepdims=True), visits, planned))
