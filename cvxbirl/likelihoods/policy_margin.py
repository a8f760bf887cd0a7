"""The linear program of Ng and Russell (2000, section 3), for a policy known in every state.

    maximise Σ_s margin(s) - λ Σ|R|,    with |R| <= 1 and margin >= 0,

where in each state every other action's Q^π is below the policy's by at least the margin.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cvxbirl import switches
from cvxbirl.errors import InputError, SolverError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.convex_form import ZERO, ConvexForm
from cvxbirl.likelihoods.objectives import Objective
from cvxbirl.model.checks import positive
from cvxbirl.model.policies import ending_policy
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.optimise import polyhedral
from cvxbirl.optimise.concave import BoundedMaximum, Concave
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.regions.optimality import optimality_region, rival_pairs

JUST_BELOW = 0.99  # the default penalty, as a share of the one that makes the answer zero


@dataclass(frozen=True)
class PolicyMargin(Likelihood):
    """The policy's lead over the best other action, summed over states, less `penalty`·Σ|R|.

    The reward must make `problem.policy` optimal, and have |R| <= 1. It has an entry for each
    state or for each pair, as the features do. Demonstrations are not read.

    Args:
        penalty: λ. By default it is just below the value at which the answer becomes zero.
    """

    penalty: float | None = None

    def __post_init__(self) -> None:
        if self.penalty is not None:
            positive(self.penalty, "PolicyMargin: penalty", or_zero=True)

    def objective(self, problem: Problem) -> PolicyMarginForm:
        if problem.policy is None:
            raise InputError(
                "ng-russell-lp needs the expert's policy in every state. Give `policy` "
                "(policy.csv), or use ng-russell, which reads demonstrations."
            )
        return PolicyMarginForm(problem.replace(demos=None), self.penalty)


class PolicyMarginForm(Objective, ConvexForm):
    """The program for one problem.

    Attributes:
        contested: (S,), the mask of the states in which the policy has a rival action.
    """

    def __init__(self, problem: Problem, penalty: float | None) -> None:
        mdp = problem.mdp
        features = problem.features
        self.problem = problem
        self.policy = ending_policy(mdp, problem.policy)
        self.contested = rival_pairs(mdp, self.policy > 0, features.twins).any(axis=1)
        has_reward = ~mdp.closed if features.per_state else mdp.available
        self.entries = features.given[np.flatnonzero(has_reward)]  # R = entries @ weights
        self.given_penalty = penalty

    def program(self, weights: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
        reward = self.entries @ weights
        lead, region = self.lead(weights)
        return lead - self.penalty * cp.norm1(reward), [*region, reward <= 1, reward >= -1]

    def lead(self, weights: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
        """Σ margin, where in each state every other action loses by that state's margin."""
        mdp = self.problem.mdp
        features = self.problem.features
        margin = cp.Variable(mdp.n_states)
        reward = features.reward(weights)
        region = optimality_region(mdp, self.policy, reward, margin, twins=features.twins)
        return 1.0 * self.contested @ margin, [*region, margin >= 0]

    @cached_property
    def penalty(self) -> float:
        """λ: the one given, or else just below that at which the answer becomes zero.

        Both terms scale with the reward, so that happens once λ >= max lead / Σ|R|.
        """
        if self.given_penalty is not None:
            return self.given_penalty

        def lead_at_unit_norm(weights: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
            lead, region = self.lead(weights)
            return lead, [*region, cp.norm1(self.entries @ weights) <= 1]

        prior = LogDensity.flat(len(self.problem.features))
        target = Concave(prior, self.scales(prior)[0], negligible=1)
        function = polyhedral.Polyhedral.of(lead_at_unit_norm, len(target.unit))
        answer = self._maximum(target, function)
        # If no weights give the policy a lead, any penalty makes the answer zero.
        return JUST_BELOW * answer.value if answer.value > target.tolerance(0) else 1.0

    def _maximum(self, target: Concave, function: polyhedral.Polyhedral) -> BoundedMaximum:
        """By the optimisers that the fit itself will try."""
        if self.n_transitions > switches.SMALL_PROGRAM:
            from cvxbirl.optimise import interior  # it loads the compiler

            with suppress(SolverError):
                if (answer := interior.maximise(target, function)).converged:
                    return answer
        return polyhedral.maximise(target, function)

    def scales(self, prior: LogDensity) -> tuple[Array, float]:
        """|R| <= 1 sets them, unless a Gaussian holds a weight nearer zero than that."""
        unit = 1 / self.problem.features.sizes
        curvatures = prior.curvatures
        if curvatures.all():
            mean_and_sigma = np.abs(prior.gradient(0 * unit)) / curvatures + curvatures**-0.5
            unit = np.minimum(unit, mean_and_sigma)
        return unit, 1

    def on(self, problem: Problem) -> PolicyMarginForm:
        return PolicyMarginForm(problem, self.given_penalty)

    def reward_rows(self) -> Sparse:
        """The entries of R, since the penalty tells a terminal state's from the steps into it."""
        return self.entries

    def is_zero(self, weights: Array) -> bool:
        return bool(np.abs(self.entries @ weights).max() < ZERO)

    def details(self, weights: Array) -> dict[str, float]:
        return {"penalty": self.penalty}
