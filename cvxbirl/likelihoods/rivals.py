"""Each lesson's best rival: an optimal policy from its start to its goal, under R + its loss.

Any model can be planned in once for each lesson. A network needs far less. Under the ceiling of
the losses all lessons have one reward, so one search from a goal gives the least cost to it from
everywhere. A lesson's own costs are no lower, so those least costs guide an A* search for its
rival, which then looks at little but the trajectory's surroundings.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from cvxbirl import switches
from cvxbirl.agents.links import Links
from cvxbirl.agents.route_choice import RouteChoice
from cvxbirl.errors import UnboundedError
from cvxbirl.likelihoods.convex_form import MAX_PROGRAM
from cvxbirl.likelihoods.lessons import Lessons
from cvxbirl.likelihoods.value_gap import OCCUPANCY_ACCURACY
from cvxbirl.model.features import Features
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, grouped
from cvxbirl.optimise.concave import OutsideDomain, Plane
from cvxbirl.planning.hard import optimise
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.loops import gaining_loop

MOST_SWEEPS = 6  # in the last order of the nodes; past this, Dijkstra's method is the quicker


@dataclass(frozen=True, eq=False)
class Copies:
    """Some lessons as one model with a copy of the states for each, so that one plan serves all."""

    mdp: MDP
    start: Array
    loss: Array
    originals: Array  # for each of its pairs, the pair that it copies

    @classmethod
    def of(cls, lessons: Lessons, rows: slice) -> Copies:
        """Of these lessons, each with the pairs that its goal leaves open."""
        mdp = lessons.mdp
        goals, which = np.unique(lessons.goals[rows], return_inverse=True)
        is_open = np.concatenate(np.array([lessons.open_pairs(goal) for goal in goals])[which])
        moves = sp.kron(sp.eye_array(len(which)), mdp.transitions, format="csr")
        moves = sp.diags_array(1.0 * is_open.ravel()) @ moves
        copied = MDP(moves, mdp.discount, terminal=~is_open.any(axis=1))
        loss = lessons.ceiling.ravel() - lessons.relief[rows].toarray()
        return cls(
            copied,
            lessons.starts[rows].toarray().ravel(),
            loss.reshape(copied.shape) * is_open,
            np.tile(np.arange(mdp.available.size), len(which)),
        )

    def pooled(self, amounts: Array) -> Array:
        """(S*A,): amounts on the copies' pairs, summed over the copies."""
        return np.bincount(self.originals, amounts.ravel())


class PlannedRivals:
    """Rivals in any model, by policy iteration from the last ones."""

    def __init__(self, lessons: Lessons) -> None:
        self.lessons = lessons
        self._kept: dict[int, Copies] = {}
        self._policies: dict[int, Array] = {}

    def batches(self) -> Iterator[Copies]:
        """All the lessons, a few at a time. Copies are kept only as far as a program's would be."""
        lessons = self.lessons
        size = lessons.mdp.transitions.nnz
        count = max(1, switches.PLANNED_TOGETHER // size)
        for at in range(0, len(lessons), count):
            copies = self._kept.get(at) or Copies.of(lessons, slice(at, at + count))
            if at * size <= MAX_PROGRAM:
                self._kept[at] = copies
            yield copies

    def best(self, features: Features, weights: Array) -> tuple[Array, float]:
        """The best rivals' mean visits, (S, A), and their mean loss.

        Raises:
            OutsideDomain: at discount 1, if a loop gains under some lesson's loss.
        """
        mdp = self.lessons.mdp
        reward = features.reward(weights).ravel()
        visits = np.zeros(len(reward))
        loss = 0.0
        for number, copies in enumerate(self.batches()):
            own = reward[copies.originals].reshape(copies.mdp.shape) * copies.mdp.available
            try:
                _, policy, _ = optimise(
                    copies.mdp, own + copies.loss, None, self._policies.get(number)
                )
            except UnboundedError as error:
                paid = float(error.loop @ copies.loss.ravel())
                raise _ruled_out(features, weights, copies.pooled(error.loop), paid) from None
            self._policies[number] = policy
            occupancy = Resolvent(copies.mdp, policy).occupancy(copies.start, OCCUPANCY_ACCURACY)
            visits += copies.pooled(occupancy)
            loss += float(np.vdot(occupancy, copies.loss))
        return visits.reshape(mdp.shape), loss


class RouteRivals:
    """The same rivals on a network, as cheapest routes."""

    def __init__(self, planned: PlannedRivals) -> None:
        self.planned = planned
        self.lessons = planned.lessons
        self.links = Links(self.lessons.mdp)
        self.relief = self.lessons.relief[:, self.links.pairs]
        links = self.links
        self._network = tuple(a.view(np.uint32) for a in (links.firsts, links.source, links.target))
        self._policy: Array | None = None
        self._orders: dict[int, Array] = {}  # by goal: the nodes, from the nearest to the furthest

    @staticmethod
    def suits(lessons: Lessons) -> bool:
        """Whether the model is a network, each lesson has one start, and searches would pay."""
        mdp = lessons.mdp
        is_large = len(lessons) * mdp.transitions.nnz > switches.SMALL_PROGRAM
        return RouteChoice.suits(mdp) and lessons.starts.nnz == len(lessons) and is_large

    def best(self, features: Features, weights: Array) -> tuple[Array, float]:
        """As `PlannedRivals.best`."""
        lessons = self.lessons
        reward = features.reward(weights) + lessons.ceiling
        try:
            values = self._potential(reward)
        except UnboundedError as error:
            paid = self._most_paid(error.loop, reward)
            if paid is None:  # the ceiling makes it gain, but no lesson's own loss does
                return self.planned.best(features, weights)
            raise _ruled_out(features, weights, error.loop, paid) from None
        flows, relieved = self._flows(reward, values)
        visits = self.links.on_pairs(flows)
        return visits, float(np.vdot(visits, lessons.ceiling)) - relieved

    def _potential(self, reward: Array) -> Array:
        """(S,) values under which no slack is negative: V*, or zeros if no link gains."""
        mdp = self.lessons.mdp
        if reward[mdp.available].max() <= 0:
            return np.zeros(mdp.n_states)
        values, self._policy, _ = optimise(mdp, reward, None, self._policy)
        return values

    def _most_paid(self, loop: Array, reward: Array) -> float | None:
        """The greatest mean loss on a loop, among the lessons for which it is open and gains."""
        lessons = self.lessons
        relieved = lessons.relief @ loop
        gains = np.flatnonzero((relieved == 0) | (relieved < loop @ reward.ravel()))
        gains = gains[np.argsort(relieved[gains], kind="stable")]
        for at in np.sort(np.unique(lessons.goals[gains], return_index=True)[1]):
            if lessons.open_pairs(lessons.goals[gains[at]]).ravel()[loop > 0].all():
                return float(loop @ lessons.ceiling.ravel() - relieved[gains[at]])
        return None

    def _flows(self, reward: Array, values: Array) -> tuple[Array, float]:
        """The mean visits to each link by the best routes, and the mean relief along them.

        A link's cost is its slack under the values, which changes no route (Johnson's reweighting).
        """
        from cvxbirl.agents.link_kernels import add_cheapest_routes, sweep_least_costs

        links = self.links
        network = self._network
        slack = values[:, None] - reward - links.mdp.expected(values)
        cost = slack.ravel()[links.pairs].clip(0)
        backwards = links.matrix(cost).T.tocsr()
        potential = values[np.argsort(links.node)]
        starts = self.lessons.starts
        origins = links.node[starts.indices]
        surcharges = self.relief.indptr, self.relief.indices, self.relief.data
        flows = np.zeros(len(links))
        relieved = 0.0
        for goal, rows in zip(*grouped(self.lessons.goals)):
            is_end = np.zeros(len(values), bool)
            is_end[links.ends(np.array([goal]))[0]] = True
            least = np.where(is_end, 0, np.inf)
            order = self._orders.get(goal)
            if order is None or not sweep_least_costs(network, cost, order, least, MOST_SWEEPS):
                least = csgraph.dijkstra(backwards, indices=np.flatnonzero(is_end), min_only=True)
                if order is not None or len(self._orders) * len(least) < switches.MAX_DENSE_CELLS:
                    self._orders[goal] = np.argsort(least - potential).astype(np.uint32)
            trips = rows, origins[rows], starts.data[rows]
            relieved += add_cheapest_routes(network, cost, surcharges, least, is_end, trips, flows)
        return flows, relieved


def _ruled_out(features: Features, weights: Array, loop: Array, loss: float) -> OutsideDomain:
    """The cut of a loop that gains, from its (S*A,) shares of time and its mean loss."""
    gain = Plane(loss, features.totals(loop))
    return OutsideDomain(gain, gaining_loop(features.mdp, loop, gain(weights)))
