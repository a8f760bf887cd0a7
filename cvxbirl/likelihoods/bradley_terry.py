"""Preferences between trajectories (Bradley and Terry 1952; Christiano and others 2017).

With d the better trajectory's discounted features less the worse one's, the chance of that
judgement is p = σ(β d·w). So this is a logistic regression with no intercept:

    gradient = β Σ (1 - p) d,    Hessian = -β² Σ p (1 - p) d dᵀ.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.special import expit, log_expit

from cvxbirl import switches
from cvxbirl.agents.base import Behaviour
from cvxbirl.agents.optimal import Optimal
from cvxbirl.errors import InputError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.likelihoods.scores import Scores
from cvxbirl.model.checks import positive
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.numerics.symmetric import Gram, Symmetric
from cvxbirl.planning.gradients import Planner
from cvxbirl.planning.width import backward_order
from cvxbirl.priors import Auto


@dataclass(frozen=True)
class BradleyTerry(Likelihood):
    """Σ count·log σ(β (the better trajectory's discounted return - the worse one's)).

    It reads the problem's preferences. To use the demonstrations as well, multiply it by
    `CausalMaxEnt`, `Boltzmann` or `TrajectoryMaxEnt`.

    Args:
        beta: the log-odds that one unit of return is worth to the judge.
    """

    default_prior = Auto()
    reads_demonstrations = False
    reads_preferences = True
    beta: float = 1

    def __post_init__(self) -> None:
        positive(self.beta, "BradleyTerry: beta")

    def objective(self, problem: Problem) -> Differentiable:
        return Comparisons(problem, self.beta)


class Comparisons(Differentiable):
    """The log-likelihood of a problem's preferences.

    Attributes:
        differences: β d, with a row for each comparison.
        counts: how often each was made.
    """

    agent: Optimal
    guarantee = "global"
    loop_cost = 0.0
    is_probability = True
    ignores_shaping = True

    def __init__(self, problem: Problem, beta: float) -> None:
        if problem.preferences is None:
            raise InputError(
                "The problem has no preferences for Bradley-Terry to fit. Give some "
                "(preferences.csv, or Problem(preferences=...)), or use another method."
            )
        self.problem = problem
        self.beta = beta
        self.counts = problem.preferences.counts
        self.differences = beta * problem.preferences.differences(problem.features)
        mdp = problem.mdp
        if problem.demos is None and mdp.discount == 1 and backward_order(mdp) is None:
            # No policy is best if a loop gains, and no other likelihood is there to forbid it.
            # Planning finds such a loop, and the ascent for kinks cuts it off.
            self.planner = Planner(problem.features)
            self.loop_cost = 1.0
            self.kinked = True
            self.guarantee = "stationary"

    def at(self, weights: Array, warm: Point | None = None) -> "ComparisonPoint":
        point = ComparisonPoint(self, self.differences @ weights)
        if self.planner:
            near = warm.valuation if warm else None
            point.valuation = self.agent.valuation_at(self.planner, weights, near)
        return point

    def details(self, weights: Array) -> dict[str, float]:
        """The share of the judgements that the returns agree with. A tie counts as half."""
        agrees = (1 + np.sign(self.differences @ weights)) / 2
        return {"agreement_with_preferences": float(np.average(agrees, weights=self.counts))}

    def outer_product(self, amounts: Array) -> Symmetric:
        """β² Σ amount·d dᵀ."""
        return Gram(sp.diags_array(np.sqrt(amounts)) @ self.differences)

    @cached_property
    def log_odds(self) -> Symmetric:
        """A weighted mean of β² d dᵀ over the comparisons.

        Each feature has an equal say in the weights, so that a rare one is not averaged away.
        """
        squares = self.differences.power(2)
        totals = squares.sum(axis=0)
        mean = self.outer_product(shares(squares @ (1 / np.where(totals > 0, totals, 1))))
        sizes = self.beta * self.problem.features.sizes
        if self.problem.demos is not None or len(sizes) <= switches.FEW_WEIGHTS:
            return mean
        # What no comparison sees may now be too much to list as unidentified. Counting the log-odds
        # of a step with one feature makes it undetermined instead.
        return mean + Gram(sp.diags_array(sizes / np.sqrt(len(sizes)), format="csr"))


class ComparisonPoint(Point):
    """The logistic regression at some weights."""

    def __init__(self, objective: Comparisons, leads: Array) -> None:
        self.objective = objective
        self.leads = leads  # β d·w, the log-odds of each judgement
        self.value = float(objective.counts @ self.by_trajectory)

    @property
    def by_trajectory(self) -> Array:
        """The log-probability of each comparison, which here stands for a trajectory."""
        return log_expit(self.leads)

    @cached_property
    def gradient(self) -> Array:
        return (self.objective.counts * expit(-self.leads)) @ self.objective.differences

    @cached_property
    def curvature(self) -> Symmetric:
        variances = expit(self.leads) * expit(-self.leads)
        return self.objective.outer_product(self.objective.counts * variances)

    @property
    def log_odds(self) -> Symmetric:
        return self.objective.log_odds

    @property
    def behaviour(self) -> Behaviour | None:
        return self.objective.agent.behaviour(self.valuation) if self.valuation else None

    @cached_property
    def scores(self) -> Scores:
        table = sp.diags_array(expit(-self.leads)) @ self.objective.differences
        each = sp.eye_array(len(self.leads), format="csr")
        counts = self.objective.counts
        return Scores.of_table(table, counts, each, counts)
