"""Likelihoods written in Q*. The subclass gives a value and its slope; Theorem 3 does the rest."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from cvxbirl.agents.behaviour import Behaviour, softmax_policy
from cvxbirl.errors import InputError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.decisions import Decisions
from cvxbirl.likelihoods.objectives import Differentiable, Point, Scores, is_dense
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.hard import q_values
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.soft import soft_plan
from cvxbirl.regions.gradients import Planner, Region


class QLikelihood(Likelihood):
    """Subclass this and write `log_likelihood`.

    Every method sees the n visited states only: `q` and `counts` are (n, A), and `q` is minus
    infinity for an unavailable action.
    """

    @abstractmethod
    def log_likelihood(self, q: Array, counts: Array) -> tuple[float, Array]:
        """The value, and its gradient in `q`."""

    @property
    def behaviour(self) -> Behaviour:
        """What `Fit.policy` is: by default, optimal for the reward."""
        return Behaviour()

    def bend(self, q: Array, counts: Array, change: Array) -> Array:
        """Minus the Hessian in `q`, or a stand-in, applied to each of the (n, A, m) changes."""
        finite = np.isfinite(q)
        reach = 1e-6 * (1 + np.ptp(q[finite]))
        bent = np.zeros(change.shape)
        for column in range(change.shape[2]):
            step = reach / (np.abs(change[..., column]).max() or 1)
            below, above = (
                self.log_likelihood(q + sign * step * change[..., column], counts)[1][finite]
                for sign in (-1, 1)
            )
            bent[finite, column] = (below - above) / (2 * step)
        return bent

    def scores(self, q: Array, change: Array) -> Array | None:
        """How each action's log-probability moves with the changes; None if it has none."""
        return None

    def objective(self, problem: Problem, cache: bool = True) -> "_Regionwise":
        return _Regionwise(self, problem, cache)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class _Regionwise(Differentiable):
    kinked = True
    planner: Planner

    def __init__(self, likelihood: QLikelihood, problem: Problem, cache: bool) -> None:
        self.likelihood, self.problem, self.task = likelihood, problem, problem.stacked
        self.behaviour, self.decisions = likelihood.behaviour, Decisions(self.task)
        self.planner = Planner(self.task.features, cache)
        self.anchor: tuple[Array, Array, Array] | None = None  # weights, V* and ∇V* there

    def at(self, weights: Array) -> "_Point":
        features, mdp = self.task.features, self.task.mdp
        reward = features.reward(weights)
        if not reward.any():
            # Every policy is optimal here. The uniform one favours no action's gradient.
            values, region = np.zeros(mdp.n_states), Region(features, mdp.uniform_policy)
        elif self.anchor is None:
            values, region = self.planner(reward)
        else:
            values, region = self.planner(
                reward, self.anchor[1] + self.anchor[2] @ (weights - self.anchor[0])
            )
        return _Point(self, weights, values, q_values(mdp, reward, values), region)

    def smoothings(self) -> Iterator[Differentiable]:
        if self.task.mdp.discount < 1:  # at 1, entropy can make soft values diverge
            for power in range(1, 16):
                yield _Softened(self, 3.0**-power / (self.behaviour.parameter or 1))


class _Softened(Differentiable):
    """The same likelihood of soft Q-values, which tend to Q* as their temperature falls."""

    def __init__(self, owner: _Regionwise, temperature: float) -> None:
        self.owner, self.temperature, self.problem = owner, temperature, owner.problem
        self.near: Resolvent | None = None
        self.values: Array | None = None

    def at(self, weights: Array) -> "_SoftPoint":
        task, heat = self.owner.task, self.temperature
        reward = task.features.reward(weights)
        if self.values is None:
            self.values = self.owner.planner(reward)[0]
        self.owner.planner.plans += 1
        plan = soft_plan(task.mdp, reward / heat, self.values / heat, self.near)
        region = Region(task.features, plan.policy, self.near.factoriser if self.near else None)
        self.near, self.values = region.resolvent, heat * plan.values
        point = _SoftPoint(self.owner, weights, self.values, heat * plan.q, region)
        point.temperature = heat
        return point


class _Point(Point):
    def __init__(
        self, owner: _Regionwise, weights: Array, values: Array, q: Array, region: Region
    ) -> None:
        self.owner, self.weights, self.values, self.region = owner, weights, values, region
        self.all_q, self.q = q, q[owner.decisions.states]
        value, slope = owner.likelihood.log_likelihood(self.q, owner.decisions.counts)
        if np.shape(slope) != self.q.shape or np.isnan(value):
            raise InputError(
                f"{owner.likelihood}: log_likelihood must return a number (not NaN) and a gradient "
                f"of shape {self.q.shape}. Mind that q is minus infinity for unavailable actions."
            )
        self.value, self.slope = float(value), np.where(np.isfinite(self.q), slope, 0)

    @cached_property
    def gradient(self) -> Array:
        return self.owner.decisions.pull_back(self.region, self.slope)

    @cached_property
    def _change(self) -> Array:
        self.owner.anchor = self.weights, self.values, self.region.jacobian
        return self.owner.decisions.q_change(self.region)

    @cached_property
    def curvature(self) -> Any:
        return self._within_region()

    def _within_region(self) -> Any:
        decisions, size = self.owner.decisions, len(self.weights)
        if is_dense(self.owner.task):
            bent = self.owner.likelihood.bend(self.q, decisions.counts, self._change)
            return self._change.reshape(-1, size).T @ bent.reshape(-1, size)
        decisions.prepare(self.region)

        def apply(direction: Array) -> Array:
            change = decisions.q_change(self.region, direction)
            bent = self.owner.likelihood.bend(self.q, decisions.counts, change)
            return decisions.pull_back(self.region, bent[..., 0])

        return LinearOperator((size, size), apply, dtype=float)

    @property
    def scores(self) -> Scores | None:
        table = self.owner.likelihood.scores(self.q, self._change)
        return None if table is None else self.owner.decisions.scores(table)

    @property
    def policy(self) -> Array | None:
        if self.owner.behaviour.kind != "boltzmann":
            return None
        return softmax_policy(self.owner.task.mdp, self.owner.behaviour.parameter * self.all_q)


class _SoftPoint(_Point):
    """Each kink has become a bend, of size (the slope in V there) / temperature."""

    temperature: float

    @cached_property
    def _parts(self) -> tuple[Any, Array]:
        within = self._within_region()
        slope = self.owner.decisions.everywhere(self.slope)
        return within, (slope - self.region.resolvent.pull_back(slope)) / self.temperature

    @cached_property
    def curvature(self) -> Any:
        return self._parts[0] + self.owner.decisions.covariance(self.region, self._parts[1].clip(0))

    @property
    def information(self) -> Any:
        return self._parts[0] + self.owner.decisions.covariance(self.region, self._parts[1])
