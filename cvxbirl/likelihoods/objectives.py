"""What a likelihood hands to the optimisers, once it is bound to a problem.

Its structure, not its name, picks the optimiser. A `Differentiable` one gives a `Point` at any
weights. convex_form.py has the structures of the likelihoods that are convex programs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from cvxbirl.agents.base import Agent, Behaviour
from cvxbirl.agents.optimal import Optimal
from cvxbirl.likelihoods.scores import Scores
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Symmetric
from cvxbirl.optimise.density import LogDensity
from cvxbirl.planning.gradients import Planner, Valuation


class Objective:
    """A log-likelihood bound to one problem."""

    problem: Problem
    guarantee = "global"  # what a maximum is known to be: "global" or "stationary"
    agent: Agent = Optimal()  # whose behaviour the fit predicts
    planner: Planner | None = None  # counts the plans
    loop_cost = 1.0  # at discount 1, values are finite if every step of a loop costs this much
    soft = False  # whether those values count the entropy of the choices too

    def forget_regions(self) -> None:
        """From now on, plan for all weights afresh."""
        if self.planner:
            self.planner.capacity = 0

    def check_prior(self, prior: LogDensity) -> None:
        """Refuse a prior that makes no sense with this likelihood."""

    def fitted_agent(self, mode: "Point | None") -> Agent:
        """The agent that forecasts, which may have figures of its own to fit at the mode."""
        return self.agent

    def details(self, weights: Array) -> dict[str, float]:
        """Further figures about a fit, by name."""
        return {}


def soft_loop_cost(problem: Problem) -> float:
    """The `loop_cost` of a soft agent: 1 more than the most entropy that a step can earn."""
    return 1 + np.log(problem.mdp.n_actions)


class Point(ABC):
    """The log-likelihood at some weights.

    Derivatives are worked out when first read, and reading one changes nothing else.
    """

    value: float
    valuation: Valuation | None = None  # a warm start for a point nearby

    @property
    @abstractmethod
    def gradient(self) -> Array:
        """(K,). On a region's boundary, the gradient from one side."""

    @property
    @abstractmethod
    def curvature(self) -> Symmetric:
        """A positive semidefinite stand-in for `information`: for a probability, Fisher's."""

    @property
    def information(self) -> Symmetric:
        """Minus the Hessian, which may be indefinite."""
        return self.curvature

    @property
    def behaviour(self) -> Behaviour | None:
        """The agent's, in the problem's stacked model, if it is already at hand."""
        return None

    @property
    def ties(self) -> Array | None:
        """For each demonstrated decision, whether it had a choice and all tie, if at hand."""
        return None

    # The rest exist only if the likelihood is a probability.

    @property
    def log_odds(self) -> Symmetric:
        """M: vᵀMv is the mean square change in the log-odds when the weights move by v."""
        raise NotImplementedError

    @property
    def scores(self) -> Scores | None:
        """None if the expert is a policy, which is no sample."""
        return None

    @property
    def by_trajectory(self) -> Array:
        """(n,): the log-probability of one copy of each trajectory."""
        raise NotImplementedError


class Differentiable(Objective, ABC):
    """A log-likelihood with a gradient, and the facts about it that pick an optimiser."""

    guarantee = "stationary"
    kinked = False  # whether the gradient jumps between optimality regions
    is_probability = False  # of the expert's behaviour
    ignores_constant = False  # known to be unchanged by a constant reward, where nothing ends
    ignores_shaping = False  # and by any reward under which all actions and compared returns tie
    beta = 1.0  # from advantages to log-odds

    @abstractmethod
    def at(self, weights: Array, warm: Point | None = None) -> Point:
        """`warm` is a point nearby. Raises `UnboundedError` where the values are not finite."""

    @property
    def is_exact(self) -> bool:
        """Whether the expert is a policy, which is no sample."""
        return self.problem.demos is None and self.problem.preferences is None

    @property
    def evidence(self) -> "Differentiable | None":
        """The probability that judges how much the data say: itself, if it is one."""
        return self if self.is_probability else None

    def smoothings(self) -> Iterator["Differentiable"]:
        """For a kinked likelihood, smooth ones that come ever closer to it."""
        return iter(())

    def barriers(self) -> Iterator["Differentiable"]:
        """Ones that come ever closer to it, but fall without bound as soft values diverge."""
        return iter(())
