"""The paper's f_V = V^E - α·V*: the likelihood of Ng and Russell, and of MMP (Lemmas 1 and 2)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import nnls

from cvxbirl.errors import InputError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.convex_form import Audit, Planned, Program
from cvxbirl.model.checks import positive
from cvxbirl.model.policies import never_ending, one_hot, require_ending
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.master import Link, Plane
from cvxbirl.planning.linear import Resolvent
from cvxbirl.regions.gradients import Planner
from cvxbirl.regions.optimality import value_upper_bound


@dataclass(frozen=True)
class ValueGap(Likelihood):
    """β·f_V at power 1, and -β·max(0, -f_V)² at power 2.

    V^E is the mean discounted return of the trajectories. `margin` is MMP's loss: it is added to
    the reward of every action that was not demonstrated, when planning for V*.
    """

    power: int = 1
    margin: float = 0
    beta: float = 1

    def __post_init__(self) -> None:
        if self.power not in (1, 2):
            raise InputError(f"ValueGap: power must be 1 or 2, not {self.power!r}.")
        positive(self.margin, "ValueGap: margin", or_zero=True)
        positive(self.beta, "ValueGap: beta")

    def objective(self, problem: Problem, cache: bool = True) -> "ValueGapObjective":
        return ValueGapObjective(problem, Link(self.power, self.beta), self.margin, cache)


class ValueGapObjective(Planned):
    planner: Planner

    def __init__(self, problem: Problem, link: Link, margin: float, cache: bool) -> None:
        self.problem, self.link, self.loop_cost = problem, link, 1 + margin
        task = problem.stacked
        self.mdp, self.features, self.start = task.mdp, task.features, task.start
        self.loss = margin * ((task.counts == 0) & task.mdp.available)
        self.expert = self.features.totals(_expert_occupancy(task))
        self.planner = Planner(self.features, cache)
        self._greedy = np.zeros(task.mdp.n_states, int)

    def unit(self, prior: LogDensity) -> Array:
        sizes, precision = self.features.sizes, prior.precision.diagonal()
        unit = max(1, self.loss.max()) / sizes
        if precision.all():
            balance = self.link.beta * sizes / precision  # where the prior's slope meets the gap's
            unit = (
                balance
                if self.link.power == 1 and not self.loss.any()
                else np.minimum(unit, balance)
            )
            unit = np.maximum(unit, np.abs(prior.gradient(0 * unit)) / precision)
            return np.minimum(unit, prior.extent(unit))
        return prior.extent(unit)

    def plane(self, weights: Array, slack: float = 0) -> Plane:
        _, region = self.planner(self.features.reward(weights) + self.loss, slack=slack)
        self._greedy = region.policy
        return self._plane(
            region.resolvent, region.policy.astype(np.min_scalar_type(self.mdp.n_actions))
        )

    def mixture(self, planes: list[Plane], shares: Array) -> Plane:
        # Each policy costs a solve, and K + 2 of them make the same plane (Carathéodory).
        table = np.array(
            [[*plane.slope / self.features.sizes, plane.height, 1] for plane in planes]
        ).T
        shares = nnls(table, table @ shares, maxiter=100 * len(planes))[0]
        visits = sum(
            share * Resolvent(self.mdp, plane.source).occupancy(self.start)
            for plane, share in zip(planes, shares)
            if share > 0
        )
        return self._plane_of_visits(visits)

    def program(self, unit: Array, step: Any) -> Program:
        size = max((unit * self.features.sizes).max(), self.loss.max())
        reward = (
            self.features.matrix.multiply(unit / size).tocsr() @ step + self.loss.ravel() / size
        )
        values, constraints = value_upper_bound(self.mdp, cp.reshape(reward, self.mdp.shape, "C"))

        def audit(weights: Array) -> Audit:
            gap = self.plane(weights)(weights)
            visits = np.zeros(self.mdp.shape)
            visits[self.mdp.available] = constraints[0].dual_value
            return Audit(gap, self._plane_of_visits(visits))

        gap = (self.expert * unit / size) @ step - self.start @ values
        return Program(gap, size, constraints, audit)

    def wall(self, loop: Array) -> Plane:
        return Plane(float(loop @ self.loss.ravel()), self.features.totals(loop))

    def _plane(self, resolvent: Resolvent, policy: Array) -> Plane:
        """Any policy's value is at most V*, so its gap lies above the true one."""
        visits = resolvent.occupancy(self.start, accuracy=1e-11)
        slope = self.expert - self.features.totals(visits)
        slope[np.abs(slope) < 1e-13 * visits.sum() * self.features.sizes] = 0
        return Plane(-float(np.vdot(visits, self.loss)), slope, policy)

    def _plane_of_visits(self, visits: Any) -> Plane:
        """Of the policy with these visits. Where there are none, it follows the last plan."""
        policy = shares(np.maximum(visits, 0))
        greedy = one_hot(self.mdp, self._greedy)
        policy = np.where(policy.any(axis=1, keepdims=True), policy, greedy)
        lost = never_ending(self.mdp, policy)
        policy[lost] += 1e-9 * (greedy - policy)[lost]
        return self._plane(Resolvent(self.mdp, policy), policy)


def _expert_occupancy(problem: Problem) -> Array:
    mdp, demos = problem.mdp, problem.demos
    if demos is None:
        require_ending(mdp, problem.counts)
        return Resolvent(mdp, problem.counts).occupancy(problem.start)
    elapsed = demos.step - demos.step[demos.firsts][demos.trajectory]
    return demos.counts(mdp, mdp.discount**elapsed / demos.weights.sum())
