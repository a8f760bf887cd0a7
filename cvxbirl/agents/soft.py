"""The soft-optimal agent, who knows that it will err: V = τ log Σ_a exp(Q/τ)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cvxbirl.agents.base import Agent, Behaviour
from cvxbirl.agents.response import Response
from cvxbirl.agents.route_choice import RouteChoice
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.soft import soft_plan
from cvxbirl.regions.gradients import Planner, Region

GOALS_AT_A_TIME = 64


@dataclass(frozen=True)
class Soft(Agent):
    """Takes a softmax of its own Q-values. Its value, the log-sum, is its expected welfare."""

    temperature: float = 1
    beta: ClassVar[float] = 1  # from advantages to log-odds, at temperature 1

    def act(self, mdp: MDP, reward: Array) -> Behaviour:
        plan = soft_plan(mdp, reward / self.temperature)
        return Behaviour(self.temperature * plan.values, plan.q, plan.policy)

    def bound_for(self, mdp: MDP, reward: Array, goals: Iterable[int]) -> Iterator[Behaviour]:
        if self.temperature != 1 or not RouteChoice.suits(mdp):
            yield from super().bound_for(mdp, reward, goals)
            return
        routes, goals = RouteChoice(mdp).respond(reward), np.array(list(goals), int)
        for start in range(0, len(goals), GOALS_AT_A_TIME):
            block = goals[start : start + GOALS_AT_A_TIME]
            for goal, behaviour in zip(block, routes.behaviours(block)):
                yield behaviour or next(super().bound_for(mdp, reward, [goal]))

    def respond(self, planner: Planner, weights: Array, warm: Response | None = None) -> Response:
        features, heat = planner.features, self.temperature
        reward = features.reward(weights)
        planner.plans += 1
        guess, near = (
            (warm.values_near(reward) / heat, warm.region.resolvent) if warm else (None,) * 2
        )
        plan = soft_plan(features.mdp, reward / heat, guess, near)
        region = Region(features, plan.policy, planner.factoriser)
        return Response(reward, heat * plan.values, heat * plan.q, region, heat)

    def behaviour(self, response: Response) -> Behaviour:
        return Behaviour(response.values, response.q / self.temperature, response.policy)
