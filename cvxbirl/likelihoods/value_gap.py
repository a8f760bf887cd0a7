"""The paper's f_V = V^E - α·V*: the likelihood of Ng and Russell, and of MMP (Lemmas 1 and 2).

V* is convex in the reward (Theorem 2), so f_V is concave. It can be maximised as one linear
program, or by cutting planes, each of which takes one plan.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from cvxbirl import switches
from cvxbirl.errors import InputError, UnboundedError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.convex_form import ConvexForm, require_few_goals
from cvxbirl.likelihoods.objectives import Objective
from cvxbirl.model.checks import positive
from cvxbirl.model.problem import Problem
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.concave import Link, OutsideDomain, Plane
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.planning.gradients import Planner
from cvxbirl.planning.linear import Resolvent
from cvxbirl.regions.optimality import bellman_slack
from cvxbirl.regions.visits import sampled_occupancy

OCCUPANCY_ACCURACY = 1e-11  # of the solve behind a plane's slope: far finer than a fit's gap


@dataclass(frozen=True)
class ValueGap(Likelihood):
    """The expert's value less the best value: f_V = V^E - α·V*.

    V^E is the mean discounted return of the trajectories, and α the distribution of their starts,
    or the model's `initial` if it has one.

    Args:
        power: the log-likelihood is β·f_V at 1, and -β·max(0, -f_V)² at 2.
        margin: MMP's loss. It is added to the reward of every action that was not demonstrated,
            when planning for V*.
        beta: β, which weighs the likelihood against the prior.
    """

    power: int = 1
    margin: float = 0
    beta: float = 1

    def __post_init__(self) -> None:
        if self.power not in (1, 2):
            raise InputError(f"ValueGap: power must be 1 or 2, not {self.power!r}.")
        positive(self.margin, "ValueGap: margin", or_zero=True)
        positive(self.beta, "ValueGap: beta")

    def objective(self, problem: Problem) -> ValueGapForm:
        return ValueGapForm(problem, Link(self.power, self.beta), self.margin)


class ValueGapForm(Objective, ConvexForm):
    """f_V for one problem, as a program and as an oracle of planes.

    Attributes:
        loss: (S, A), the margin on each action that was not demonstrated.
        expert: (K,), the expert's discounted total of each feature.
    """

    planner: Planner
    expert_occupancy: Callable[[Problem], Array] = staticmethod(sampled_occupancy)

    def __init__(self, problem: Problem, link: Link, margin: float) -> None:
        require_few_goals(problem)
        self.problem = problem
        self.link = link
        self.margin = margin
        self.loop_cost = 1 + margin
        stacked = problem.stacked
        self.mdp = stacked.mdp
        self.features = stacked.features
        self.start = stacked.start
        self.loss = np.where((stacked.counts == 0) & self.mdp.available, margin, 0)
        self.expert = self.features.totals(self.expert_occupancy(stacked))  # V^E = expert·w
        self.planner = Planner(self.features)
        self.oracle = self.evaluate

    def program(self, weights: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
        """Maximise V^E - α·V with δ >= loss, which pushes V down to V* (Theorem 2)."""
        values, slack = bellman_slack(self.mdp, self.features.reward(weights))
        return self.expert @ weights - self.start @ values, [slack >= self.loss[self.mdp.available]]

    def evaluate(self, weights: Array, accuracy: float = 0) -> tuple[float, Plane]:
        """A lower bound on f_V that is within `accuracy` of it, and a plane above f_V.

        No policy's value is above V*, so V^E less the planned policy's value is such a plane.

        Raises:
            OutsideDomain: at discount 1, if a loop gains. It holds the cut that rules it out.
        """
        if self.mdp.n_states <= switches.SMALL_MODEL:
            accuracy = 0  # a small model's plan is exact
        try:
            _, region = self.planner(self.features.reward(weights) + self.loss, None, accuracy)
        except UnboundedError as error:
            loop = error.loop.reshape(self.mdp.shape)
            loss = float(np.vdot(loop, self.loss))
            gain = Plane(loss, self.features.totals(loop), loop[self.mdp.available].copy)
            raise OutsideDomain(gain, error) from None
        visits = region.resolvent.occupancy(self.start, OCCUPANCY_ACCURACY)
        slope = self.expert - self.features.totals(visits)
        slope[np.abs(slope) < rounding.OF_A_SUM * visits.sum() * self.features.sizes] = 0
        policy = region.policy.astype(np.min_scalar_type(self.mdp.n_actions))  # many are kept
        plane = Plane(-float(np.vdot(visits, self.loss)), slope, partial(self._visits, policy))
        return plane(weights) - accuracy, plane

    def scales(self, prior: LogDensity) -> tuple[Array, float]:
        return likely_sizes(self.features.sizes, prior, self.link, self.loss.max())

    def on(self, problem: Problem) -> ValueGapForm:
        return type(self)(problem, self.link, self.margin)

    def _visits(self, policy: Array) -> Array:
        """A policy's occupancy of the available pairs."""
        return Resolvent(self.mdp, policy).occupancy(self.start)[self.mdp.available]


def likely_sizes(sizes: Array, prior: LogDensity, link: Link, loss: float) -> tuple[Array, float]:
    """Of each weight and of the reward, given the features' sizes and the largest loss.

    A gap in values has no scale of its own but the loss, so the prior sets it.
    """
    support = prior.support
    curvatures = prior.curvatures
    unit = max(1, loss) / sizes
    if curvatures.all():
        balance = link.beta * sizes / curvatures  # where the prior's slope meets the gap's
        scale_free = link.power == 1 and not loss
        unit = balance if scale_free else np.minimum(unit, balance)
        unit = np.maximum(unit, np.abs(prior.gradient(0 * unit)) / curvatures)
    # A wide box says little about the weights if a loss or a density sets their size.
    has_scale = curvatures.all() or (loss and not support.sums_to_one)
    unit = np.minimum(unit, support.extent(unit)) if has_scale else support.extent(unit)
    unit = np.maximum(unit, np.abs(np.clip(0, support.low, support.high)))
    return unit, max((unit * sizes).max(), loss)
