"""The soft-optimal agent, who knows that it will err.

    Q = R + γT·V,    V = τ log Σ_a exp(Q/τ),    π = softmax(Q/τ).

planning/soft.py solves this at temperature τ = 1, so the reward is divided by τ on the way in. With
certain moves it is route choice, and the methods for many goals go through route_trips.py instead.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cvxbirl import switches
from cvxbirl.agents import route_trips
from cvxbirl.agents.base import Agent, Behaviour
from cvxbirl.agents.demand import Assignment
from cvxbirl.agents.goal_blocks import Routes
from cvxbirl.agents.links import Links
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.gradients import Planner, Region, Valuation
from cvxbirl.planning.soft import soft_plan


@dataclass(frozen=True)
class Soft(Agent):
    """Takes a softmax of its own Q-values. Its value, the log-sum, is its expected welfare."""

    temperature: float = 1
    beta: ClassVar[float] = 1  # from advantages to log-odds, at temperature 1

    def act(self, mdp: MDP, reward: Array) -> Behaviour:
        plan = soft_plan(mdp, reward / self.temperature)
        return Behaviour(self.temperature * plan.values, plan.q, plan.policy)

    def bound_for(self, mdp: MDP, reward: Array, goals: Iterable[int]) -> Iterator[Behaviour]:
        listed = np.array(list(goals), int)
        if routes := self._routes(mdp, reward, listed):
            return route_trips.behaviours(routes, listed)
        return super().bound_for(mdp, reward, listed.tolist())

    def log_probabilities(self, mdp: MDP, reward: Array, demos: Demonstrations) -> Array:
        if routes := self._routes(mdp, reward, demos.goals):
            return route_trips.log_probabilities(routes, demos)
        return super().log_probabilities(mdp, reward, demos)

    def assign(
        self, mdp: MDP, reward: Array, starts: Array, goals: Array, counts: Array
    ) -> Assignment:
        if routes := self._routes(mdp, reward, goals):
            return route_trips.assign(routes, starts, goals, counts)
        return super().assign(mdp, reward, starts, goals, counts)

    def simulate(
        self,
        mdp: MDP,
        reward: Array,
        starts: Array,
        goals: Array,
        horizon: int,
        generator: np.random.Generator,
        noise: float = 0,
    ) -> Demonstrations:
        is_large = len(goals) > 0 and (mdp.n_states > switches.SMALL_MODEL or mdp.discount < 1)
        routes = self._routes(mdp, reward, goals) if is_large else None
        if routes:
            links = routes.links
            policies = route_trips.soft_policies(routes, goals)
            return route_trips.simulate(links, policies, starts, goals, horizon, generator, noise)
        return super().simulate(mdp, reward, starts, goals, horizon, generator, noise)

    def valuation_at(
        self, planner: Planner, weights: Array, warm: Valuation | None = None
    ) -> Valuation:
        """Soft V and Q at these weights, with their derivatives. `warm` is for weights nearby."""
        features = planner.features
        temperature = self.temperature
        reward = features.reward(weights)
        planner.plans += 1
        guess = None
        near = None
        if warm:
            guess = warm.values_near(reward) / temperature
            near = warm.region.resolvent
        plan = soft_plan(features.mdp, reward / temperature, guess, near)
        region = Region(features, plan.policy, planner.factoriser)
        return Valuation(
            reward, temperature * plan.values, temperature * plan.q, region, temperature
        )

    def behaviour(self, valuation: Valuation) -> Behaviour:
        """What `act` gives, from values that are already at hand."""
        return Behaviour(valuation.values, valuation.q / self.temperature, valuation.policy)

    def _routes(self, mdp: MDP, reward: Array, goals: Array) -> Routes | None:
        """The agent as route choice, where goals are solved in blocks; else None."""
        if self.temperature != 1 or not route_trips.has_blocks(mdp, goals):
            return None
        links = Links(mdp)
        return route_trips.routes_at(links, reward, links.open_for(goals))
