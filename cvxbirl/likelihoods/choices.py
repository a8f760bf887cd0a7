"""A likelihood of choices: a loss on the Q-values of the visited states, and an agent.

The loss knows nothing of the weights, and the agent nothing of the data. By the chain rule,

    gradient = ∇Qᵀ·slope,    Hessian = ∇Qᵀ·(the loss's Hessian)·∇Q + Σ slope·∇²Q.

Here the slope is the loss's gradient in Q. planning/gradients.py has ∇Q and ∇²Q.
"""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from cvxbirl.agents.base import Behaviour
from cvxbirl.agents.optimal import Optimal
from cvxbirl.agents.soft import Soft
from cvxbirl.errors import InputError
from cvxbirl.likelihoods.objectives import Differentiable, Point, soft_loop_cost
from cvxbirl.likelihoods.scores import Scores, membership
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows
from cvxbirl.numerics.symmetric import Symmetric
from cvxbirl.planning.gradients import Planner, StateRows, Valuation
from cvxbirl.planning.soft import softmax
from cvxbirl.planning.variance import QVariance, centred
from cvxbirl.planning.width import is_thin

# `smoothings` gives up to SMOOTHINGS soft likelihoods, each this many times colder than the last.
COOLING = 3.0
SMOOTHINGS = 15
# `barriers` adds made-up decisions: in turn, this many for each real one.
BARRIERS = 10.0 ** -np.arange(1, 11)
# The accuracy of the solve behind a gradient. With kinks the gradient jumps anyway, so more digits
# would tell nothing.
KINKED_ACCURACY = 1e-7
SMOOTH_ACCURACY = 1e-13


class Loss(Protocol):
    """A log-likelihood in terms of Q. `q` and `counts` are (n, A), for the n visited states."""

    def log_likelihood(self, q: Array, counts: Array) -> tuple[float, Array]:
        """The value, and its slope in `q`."""

    def curvature(self, point: "ChoicePoint") -> Symmetric:
        """∇Qᵀ·(minus the Hessian in `q`, or a stand-in)·∇Q."""


class ChoiceObjective(Differentiable):
    """Any loss on any agent. With goals, each goal has a copy of the states.

    Attributes:
        visited: the rows of the states in which the expert was seen.
        everywhere: the rows of all states.
        counts: (n, A), the expert's decisions in the visited states.
    """

    agent: Optimal | Soft
    planner: Planner

    def __init__(self, loss: Loss, agent: Optimal | Soft, problem: Problem) -> None:
        self.loss = loss
        self.agent = agent
        self.problem = problem
        self.stacked = problem.stacked
        self.beta = agent.beta
        self.kinked = agent.temperature == 0
        self.soft = not self.kinked
        if self.soft:
            self.loop_cost = soft_loop_cost(problem)
        self.planner = Planner(self.stacked.features)
        visits = self.stacked.counts @ np.ones(problem.mdp.n_actions)
        self.visited = StateRows(self.stacked.features, np.flatnonzero(visits))
        self.everywhere = StateRows(self.stacked.features)
        self.counts = self.stacked.counts[self.visited.states]

    def at(self, weights: Array, warm: Point | None = None) -> "ChoicePoint":
        return ChoicePoint(self, self.valuation_at(weights, warm))

    def valuation_at(self, weights: Array, warm: Point | None) -> Valuation:
        """The agent's values at these weights, planned from those of a point nearby."""
        return self.agent.valuation_at(self.planner, weights, warm.valuation if warm else None)

    def smoothings(self) -> Iterator[Differentiable]:
        """The same loss on soft Q-values, which tend to Q* as their temperature falls."""
        if self.kinked and self.stacked.mdp.discount < 1:  # at 1, entropy can make them diverge
            for power in range(1, SMOOTHINGS + 1):
                smooth = copy(self)
                smooth.agent = Soft(COOLING**-power / self.beta)
                smooth.kinked = False
                yield smooth


class ChoicePoint(Point):
    """The likelihood of the choices at some weights.

    Attributes:
        q: (n, A), the agent's Q-values in the visited states.
        slope: (n, A), the loss's gradient in them; 0 for a closed action.
    """

    valuation: Valuation

    def __init__(self, objective: ChoiceObjective, valuation: Valuation) -> None:
        self.objective = objective
        self.valuation = valuation
        self.region = valuation.region
        self.visited = objective.visited
        self.counts = objective.counts
        self.q = valuation.q[self.visited.states]
        value, slope = objective.loss.log_likelihood(self.q, self.counts)
        if np.shape(slope) != self.q.shape or np.isnan(value):
            raise InputError(
                f"{objective.loss}: log_likelihood must return a number (not NaN) and a gradient "
                f"of shape {self.q.shape}. Mind that q is minus infinity for unavailable actions."
            )
        self.value = float(value)
        self.slope = np.where(np.isfinite(self.q), slope, 0)

    @cached_property
    def gradient(self) -> Array:
        """∇Qᵀ·slope: the features of the visited pairs, and of all that follow them."""
        direct = self.visited.features_transposed @ self.slope.ravel()
        return direct + self.objective.everywhere.features_transposed @ self._carried.ravel()

    @cached_property
    def curvature(self) -> Symmetric:
        return self.objective.loss.curvature(self)

    @cached_property
    def information(self) -> Symmetric:
        """The loss's curvature less Σ slope·∇²Q, which vanishes for an optimal agent."""
        if not self.valuation.temperature:
            return self.curvature
        amounts = self._second_derivative
        everywhere = self.objective.everywhere
        return self.curvature + QVariance.of(
            self.region, everywhere, amounts, self.valuation.policy
        )

    @cached_property
    def behaviour(self) -> Behaviour:
        return self.objective.agent.behaviour(self.valuation)

    def variance(self, amounts: Array, policy: Array) -> QVariance:
        """Σ amounts·(∇Q less its mean under the policy)², over the visited pairs."""
        return QVariance.of(self.region, self.visited, amounts, policy)

    @property
    def _second_derivative(self) -> Array:
        self.region.prepare()
        return self.valuation.second_derivative(self._carried)

    @cached_property
    def _carried(self) -> Array:
        """(S, A): the slope, carried forward from the successors along the agent's policy."""
        arrivals = self.visited.transitions_transposed @ self.slope.ravel()
        accuracy = KINKED_ACCURACY if self.objective.kinked else SMOOTH_ACCURACY
        resolvent = self.region.resolvent
        if is_thin(resolvent.mdp):  # the factors then serve the plan at the next point too
            resolvent.factor()
        return resolvent.occupancy(resolvent.mdp.discount * arrivals, accuracy)


class SoftmaxChoices(ChoiceObjective):
    """The loss is Σ count·log softmax(βQ), so the likelihood is a probability."""

    is_probability = True
    ignores_constant = True
    ignores_shaping = True

    def at(self, weights: Array, warm: Point | None = None) -> "SoftmaxPoint":
        return SoftmaxPoint(self, self.valuation_at(weights, warm))

    def barriers(self) -> Iterator[Differentiable]:
        """The same likelihood with ever smaller traces of every action added to the counts.

        As values diverge some action's chance vanishes, so each of these falls without bound there.
        """
        available = self.stacked.mdp.available
        for trace in BARRIERS:
            barrier = copy(self)
            barrier.visited = StateRows(
                self.stacked.features, np.flatnonzero(available.any(axis=1))
            )
            counts = self.stacked.counts + trace * self.counts.sum() * available / available.sum()
            barrier.counts = counts[barrier.visited.states]
            yield barrier

    @cached_property
    def taken(self) -> Array:
        """For each demonstrated decision, its index among the visited pairs."""
        demos = self.stacked.demos
        assert demos is not None
        state = np.searchsorted(self.visited.states, demos.state)
        return state * self.visited.shape[1] + demos.action

    @cached_property
    def taken_by_trajectory(self) -> Sparse:
        """(trajectories, visited pairs): how often one copy of each takes each."""
        demos = self.stacked.demos
        assert demos is not None
        return membership(demos.trajectory, self.taken, self.counts.size)


class SoftmaxPoint(ChoicePoint):
    """A `ChoicePoint` of a probability, which also has scores and log-odds."""

    objective: SoftmaxChoices

    @cached_property
    def information(self) -> Symmetric:
        """If the agent's own policy is the softmax, the two terms are one sum over the pairs."""
        if self.objective.agent != Soft():
            return super().information
        policy = self.valuation.policy
        states = self.visited.states
        amounts = self._second_derivative
        amounts[states] += policy[states] * (self.counts @ np.ones(policy.shape[1]))[:, None]
        return QVariance.of(self.region, self.objective.everywhere, amounts, policy)

    @cached_property
    def log_odds(self) -> Symmetric:
        mdp = self.region.features.mdp
        amounts = self.objective.beta**2 * mdp.available / mdp.available.sum()
        return QVariance.of(self.region, self.objective.everywhere, amounts, mdp.uniform_policy)

    @property
    def by_trajectory(self) -> Array:
        demos = self.objective.stacked.demos
        scaled = self.objective.beta * self.q
        assert demos is not None
        logs = scaled - softmax(scaled)[1][:, None]
        return np.bincount(demos.trajectory, logs.ravel()[self.objective.taken])

    @cached_property
    def scores(self) -> Scores | None:
        """A decision's score is ∇ log softmax(βQ), so the table has a row for each visited pair."""
        demos = self.objective.stacked.demos
        beta = self.objective.beta
        if demos is None:
            return None
        region = self.region
        visited = self.visited
        policy = softmax(beta * self.q)[0]

        def log_softmax_change(q_change: Array) -> Array:
            return beta * centred(policy, q_change).reshape(policy.size, -1)

        def pull_back(slopes: Array) -> Array:
            slopes = beta * slopes.reshape(*policy.shape, -1)
            slopes = slopes - policy[..., None] * slopes.sum(axis=1, keepdims=True)
            return region.pull_back([visited], [slopes])

        return Scores(
            lambda: log_softmax_change(region.q_gradient(visited)),
            lambda vectors: log_softmax_change(region.push_forward([visited], vectors)[0]),
            pull_back,
            sp.eye_array(policy.size, format="csr"),
            self.counts.ravel(),
            self.objective.taken_by_trajectory,
            demos.weights,
        )

    def among(self, copies: Array) -> Point:
        """From the same plan, the value and derivatives for so many copies of each trajectory."""
        objective = copy(self.objective)
        objective.counts = (copies @ self.objective.taken_by_trajectory).reshape(self.counts.shape)
        return SoftmaxPoint(objective, self.valuation)

    def transition_slopes(self, weights: Array) -> Array:
        """The slope in each stored transition of the stacked model, at this point's weights.

        More chance of reaching s' from a pair is more reward there, by the worth U of arriving in
        s'. So the slope is ρ(s, a)·U(s'), where ρ is the slope in the reward.
        """
        moves = self.region.features.mdp.transitions
        return self._reward_slope[entry_rows(moves)] * self.arrival_worth(weights)[moves.indices]

    def transition_slopes_along(self, weights: Array, directions: Array) -> Array:
        """(entries, m): the change in `transition_slopes` as the weights move, (K, m)."""
        moves = self.region.features.mdp.transitions
        pair = entry_rows(moves)
        reward_slope, worth = self.changes_along(directions)
        slopes = reward_slope[pair] * self.arrival_worth(weights)[moves.indices, None]
        slopes += self._reward_slope[pair, None] * worth[moves.indices]
        return slopes

    def changes_along(self, directions: Array) -> tuple[Array, Array]:
        """The changes in ρ, (S*A, m), and in U, (S, m), as the weights move, (K, m)."""
        region = self.region
        mdp = region.features.mdp
        values = region.resolvent.solve(region.earned @ directions)
        q = region.features.matrix @ directions + mdp.discount * (mdp.transitions @ values)
        worth = mdp.discount * (values + self._on_arrival @ directions)
        return self._reward_slope_change(q.reshape(*mdp.shape, -1)), worth

    def _reward_slope_change(self, q_change: Array) -> Array:
        """(S*A, m): the change in ρ, for (S, A, m) changes in Q.

        The loss's slope changes with the choices' chances. So does the way that a soft agent
        carries it forward.
        """
        mdp = self.region.features.mdp
        beta = self.objective.beta
        states = self.visited.states
        policy = self.valuation.policy
        chances = softmax(beta * self.q)[0]
        expected = beta**2 * chances * self.counts.sum(axis=1, keepdims=True)
        amounts = self.valuation.second_derivative(self._carried)
        change = -amounts[..., None] * centred(policy, q_change)
        change[states] -= expected[..., None] * centred(chances, q_change[states])
        arrivals = mdp.discount * (mdp.transitions.T @ change.reshape(policy.size, -1))
        visits = self.region.resolvent.solve(arrivals, transpose=True) * ~mdp.ends[:, None]
        return (change + policy[..., None] * visits[:, None]).reshape(policy.size, -1)

    @cached_property
    def _reward_slope(self) -> Array:
        """ρ, (S*A,)."""
        slope = self._carried.copy()
        slope[self.visited.states] += self.slope
        return slope.ravel()

    def arrival_worth(self, weights: Array) -> Array:
        """U, (S,): the discounted value of a state, or what ending there earns."""
        discount = self.region.features.mdp.discount
        return discount * (self.valuation.values + self._on_arrival @ weights)

    @cached_property
    def _on_arrival(self) -> Sparse:
        """The features of the endings, in each goal's copy of the states."""
        problem = self.objective.problem
        return sp.vstack([problem.features.on_arrival] * problem.n_goals, format="csr")
