"""The optimal agent on a large network with costs, where Dijkstra's method replaces planning.

Where no reward is positive, -V* is the cost of the cheapest route to the goal, and a link is best
if its cost and its target's add up to its source's.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csgraph

from cvxbirl import switches
from cvxbirl.agents import route_trips
from cvxbirl.agents.demand import rows_by_goal
from cvxbirl.agents.links import Links
from cvxbirl.agents.optimal import Optimal
from cvxbirl.agents.route_choice import RouteChoice
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array

TIE = 1e-12  # routes whose costs differ by this share are equal, and the planner picks among them


@dataclass(frozen=True)
class ShortestRoutes(Optimal):
    """Simulates the same trips as `Optimal`, only faster."""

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
        if (
            mdp.n_states <= switches.SMALL_MODEL
            or not RouteChoice.suits(mdp)
            or reward[mdp.available].max() > 0
        ):
            return super().simulate(mdp, reward, starts, goals, horizon, generator, noise)
        links = Links(mdp)
        policies = self._policies(links, reward, goals)
        return route_trips.simulate(links, policies, starts, goals, horizon, generator, noise)

    def _policies(
        self, links: Links, reward: Array, goals: Array
    ) -> Iterator[route_trips.LinkPolicy]:
        """The optimal policy for each distinct goal. Where routes tie, it is the planner's."""
        cost = -reward.ravel()[links.pairs]
        backwards = links.matrix(cost).T.tocsr()
        for goal, trips in zip(*rows_by_goal(goals)):
            ends = links.ends(np.array([goal]))[0]
            least = csgraph.dijkstra(backwards, indices=ends, min_only=True)
            has_route = least < np.inf
            enough = np.where(has_route, (1 + TIE) * least, -np.inf)
            best = cost + least.take(links.target) <= enough.take(links.source)
            if np.count_nonzero(best) > np.count_nonzero(has_route & links.has_exit):
                best = next(self.bound_for(links.mdp, reward, [goal])).policy.ravel()[links.pairs]
            yield goal, trips, 1.0 * best, has_route
