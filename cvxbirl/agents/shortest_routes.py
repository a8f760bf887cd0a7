"""The optimal agent on a large network with costs, where Dijkstra's method replaces planning.

Where no reward is positive, -V* is the cost of the cheapest route to the goal, and a link is best
if its cost and its target's add up to its source's.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csgraph

from cvxbirl import switches
from cvxbirl.agents import route_trips
from cvxbirl.agents.base import Behaviour
from cvxbirl.agents.links import Links
from cvxbirl.agents.optimal import Optimal, resolution
from cvxbirl.agents.route_choice import RouteChoice
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, grouped

TIE = 1e-12  # routes whose costs differ by this share are equal, and the planner picks among them


@dataclass(frozen=True)
class ShortestRoutes(Optimal):
    """Behaves as `Optimal` does, only faster."""

    def bound_for(self, mdp: MDP, reward: Array, goals: Iterable[int]) -> Iterator[Behaviour]:
        if not _has_costs(mdp, reward):
            yield from super().bound_for(mdp, reward, goals)
            return
        links = Links(mdp)
        for goal, least, best in _cheapest(links, reward, goals):
            if best is None:
                yield from super().bound_for(mdp, reward, [goal])
                continue
            values = np.where(least < np.inf, -least, 0)[links.node]
            q = links.on_pairs(reward.ravel()[links.pairs] - least.take(links.target), -np.inf)
            is_open = q > -np.inf
            q[~is_open.any(axis=1)] = 0
            yield Behaviour(values, q, links.on_pairs(best), resolution(values, q, is_open))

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
        if not _has_costs(mdp, reward):
            return super().simulate(mdp, reward, starts, goals, horizon, generator, noise)
        links = Links(mdp)
        policies = self._policies(links, reward, goals)
        return route_trips.simulate(links, policies, starts, goals, horizon, generator, noise)

    def _policies(
        self, links: Links, reward: Array, goals: Array
    ) -> Iterator[route_trips.LinkPolicy]:
        """The optimal policy for each distinct goal. Where routes tie, it is the planner's."""
        distinct, rows = grouped(goals)
        for trips, (goal, least, best) in zip(rows, _cheapest(links, reward, distinct)):
            if best is None:
                planned = next(super().bound_for(links.mdp, reward, [goal]))
                best = planned.policy.ravel()[links.pairs]
            yield goal, trips, 1.0 * best, least < np.inf


def _has_costs(mdp: MDP, reward: Array) -> bool:
    """Whether the model is a large network on which no link gains."""
    is_large = mdp.n_states > switches.SMALL_MODEL
    return is_large and RouteChoice.suits(mdp) and reward[mdp.available].max() <= 0


def _cheapest(
    links: Links, reward: Array, goals: Iterable[int]
) -> Iterator[tuple[int, Array, Array | None]]:
    """Each goal, the least cost to it from each node, and the mask of best links unless any tie."""
    cost = -reward.ravel()[links.pairs]
    backwards = links.matrix(cost).T.tocsr()
    for goal in goals:
        ends = links.ends(np.array([goal]))[0]
        least = csgraph.dijkstra(backwards, indices=ends, min_only=True)
        has_route = least < np.inf
        enough = np.where(has_route, (1 + TIE) * least, -np.inf)
        best = cost + least.take(links.target) <= enough.take(links.source)
        has_ties = np.count_nonzero(best) > np.count_nonzero(has_route & links.has_exit)
        yield goal, least, None if has_ties else best
