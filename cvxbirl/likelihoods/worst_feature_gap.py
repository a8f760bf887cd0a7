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
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import one_hot
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.optimise.concave import Link
from cvxbirl.optimise.density import LogDensity
from cvxbirl.planning.linear import Resolvent
from cvxbirl.regions.finite_values import entering_loops
from cvxbirl.regions.visits import completed_occupancy, completed_policy

DRAW = 1e-7  # a game's value below this share of the expert's largest total is 0
FAR_LONGER = 10  # a policy whose episodes are so many times the expert's is going round a loop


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
        policy = shares(np.where(visits.any(axis=1, keepdims=True), visits, planned))
        if self.mdp.discount < 1 or not self._is_a_draw(weights, visits):
            return policy
        # Many policies then match the expert's totals, and a solver may pick one that does so by
        # entering a loop rarely and staying for ages. The expert's own frequencies do not.
        own = completed_policy(self.problem.stacked)
        longest, usual = (_longest_episode(self.mdp, each) for each in (policy, own))
        return policy if longest <= FAR_LONGER * usual else own

    def _is_a_draw(self, weights: Array, visits: Array) -> bool:
        """Whether the game's value is 0, so that the expert's frequencies solve it too."""
        lead = weights @ (self.features.totals(visits) - self.expert)
        return bool(lead <= DRAW * np.abs(self.expert).max())


def _longest_episode(mdp: MDP, policy: Array) -> float:
    """The most steps that a policy expects to take, from any state."""
    return float(np.abs(Resolvent(mdp, policy).solve(1.0 * ~mdp.ends)).max())
