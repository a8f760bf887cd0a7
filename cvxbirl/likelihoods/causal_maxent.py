"""Maximum causal entropy (Ziebart 2010), which is also Rust's (1987) dynamic logit.

With y = (I - γT^π)⁻ᵀ (visits - γ·expected arrivals), the data's net flow carried along the
policy, the gradient is Φᵀ(count - yπ) and minus the Hessian is Σ_s y(s) Cov_π(s)[∇Q(s,·)].
The Fisher information puts the visits in place of y.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cvxbirl.agents.behaviour import Behaviour
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.decisions import Decisions, centred
from cvxbirl.likelihoods.objectives import Differentiable, Point, Scores, is_dense
from cvxbirl.likelihoods.routes import Routes
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.factor import Factoriser
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.soft import SoftPlan, soft_plan
from cvxbirl.regions.gradients import Region


@dataclass(frozen=True)
class CausalMaxEnt(Likelihood):
    """Σ count(s,a) log softmax(Q_soft)(s,a), at temperature 1."""

    def objective(self, problem: Problem, cache: bool = True) -> "_Soft":
        return _Soft(problem)


class _Soft(Differentiable):
    behaviour = Behaviour("soft")

    def __init__(self, problem: Problem) -> None:
        self.problem, self.loop_cost = problem, 1 + np.log(problem.mdp.n_actions)
        self.routes = Routes.of(problem)
        self.factoriser = Factoriser()
        self.near: Resolvent | None = None
        self.anchor: tuple[Array, Array, Array | None] | None = None  # weights, V and ∇V there

    @cached_property
    def decisions(self) -> Decisions:
        return Decisions(self.problem.stacked)

    def at(self, weights: Array) -> Point:
        self.evaluations += 1
        if self.routes and (point := self.routes.at(weights)):
            return point
        task, guess = self.problem.stacked, None
        if self.anchor is not None:
            before, guess, jacobian = self.anchor
            guess = guess if jacobian is None else guess + jacobian @ (weights - before)
        plan = soft_plan(task.mdp, task.features.reward(weights), guess, self.near)
        return _Point(self, weights, plan)


class _Point(Point):
    def __init__(self, owner: _Soft, weights: Array, plan: SoftPlan) -> None:
        self.owner, self.weights, self.plan = owner, weights, plan
        self.decisions, self.task = owner.decisions, owner.problem.stacked
        states, counts = self.decisions.states, self.decisions.counts
        logs = np.where(counts > 0, plan.q[states] - plan.values[states, None], 0)
        self.value = float(np.vdot(counts, logs))

    @property
    def policy(self) -> Array:
        return self.plan.policy

    @cached_property
    def _region(self) -> Region:
        region = Region(self.task.features, self.plan.policy, self.owner.factoriser)
        self.owner.near = region.resolvent
        if is_dense(self.task):  # first, so that its factors serve the other solves
            self.owner.anchor = self.weights, self.plan.values, region.jacobian
        else:
            self.owner.anchor = self.weights, self.plan.values, None
            self.decisions.prepare(region)
        return region

    @cached_property
    def _flow(self) -> Array:
        """yπ, (S, A)."""
        counts, mdp = self.task.counts, self.task.mdp
        net = counts @ np.ones(mdp.n_actions) - mdp.discount * (counts.ravel() @ mdp.transitions)
        return self._region.resolvent.occupancy(net)

    @cached_property
    def gradient(self) -> Array:
        return self.task.features.totals(self.task.counts - self._flow)

    @cached_property
    def curvature(self) -> Any:
        visits = self.task.counts @ np.ones(self.task.mdp.n_actions)
        return self.decisions.covariance(self._region, visits[:, None] * self.plan.policy)

    @cached_property
    def information(self) -> Any:
        return self.decisions.covariance(self._region, self._flow)

    @property
    def scores(self) -> Scores | None:
        change = self.decisions.q_change(self._region)
        return self.decisions.scores(centred(self.plan.policy[self.decisions.states], change))
