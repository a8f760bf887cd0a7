"""The causal-entropy likelihood of trips with goals, on the route-choice agent.

A decision has the log-probability R + log z(next state) - log z(state), in its goal's column of z.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from cvxbirl.agents.route_choice import RouteChoice, Routes
from cvxbirl.agents.soft import Soft
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.likelihoods.scores import Scores
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Implicit, Symmetric, row_blocks

MAX_CELLS = 100_000_000  # states times goals
MAX_WEIGHTS = 200  # each costs a solve for every goal
SAMPLED_GOALS = 8  # over which the log-odds are averaged


class Trips(Differentiable):
    """Where exp(V) leaves the range of a float, it falls back on the `general` likelihood."""

    agent = Soft()
    is_probability = ignores_constant = ignores_shaping = soft = True

    @staticmethod
    def suits(problem: Problem) -> bool:
        affordable = problem.mdp.n_states * problem.n_goals <= MAX_CELLS
        few = len(problem.features) <= MAX_WEIGHTS
        return problem.has_goals and RouteChoice.suits(problem.mdp) and affordable and few

    def __init__(self, problem: Problem, general: Callable[[], Differentiable]) -> None:
        assert problem.demos is not None
        self.problem, self.demos, self._general = problem, problem.demos, general
        self.loop_cost = 1 + np.log(problem.mdp.n_actions)
        self.links = RouteChoice(problem.mdp)
        self.features = problem.features.matrix[self.links.pairs]
        self.goals, column = np.unique(self.demos.goals, return_inverse=True)
        self.taken = np.searchsorted(self.links.pairs, self.demos.pairs(problem.mdp))
        # Each decision's place in an (S, goals) table, before its move and after.
        self.before = self.demos.state, column[self.demos.trajectory]
        self.after = self.links.target[self.taken], column[self.demos.trajectory]

    @cached_property
    def general(self) -> Differentiable:
        return self._general()

    def barriers(self) -> Iterator[Differentiable]:
        return self.general.barriers() if self.problem.can_stack else iter(())

    def at(self, weights: Array, warm: Point | None = None) -> Point:
        routes = self.links.respond(self.problem.features.reward(weights))
        z = routes.exp_values(self.goals)
        if routes.is_accurate(np.concatenate([z[self.before], z[self.after], [z.max()]])):
            return _Point(self, routes, z)
        return self.general.at(weights, warm)


class _Point(Point):
    def __init__(self, trips: Trips, routes: Routes, z: Array) -> None:
        self.trips, self.routes, self.z = trips, routes, z
        self.logs = routes.reward[trips.taken] + np.log(z[trips.after]) - np.log(z[trips.before])
        self.value = float(trips.demos.copies @ self.logs)

    @cached_property
    def gradient(self) -> Array:
        trips = self.trips
        counts = np.bincount(trips.taken, trips.demos.copies, len(self.routes.odds))
        return (counts + self._flow) @ trips.features

    @property
    def curvature(self) -> Symmetric:
        return self.scores.outer_product

    @cached_property
    def information(self) -> Symmetric:
        return Implicit.of(lambda: -self._second_order[1])

    @cached_property
    def log_odds(self) -> Symmetric:
        return Implicit.of(self._log_odds)

    @cached_property
    def scores(self) -> Scores:
        demos = self.trips.demos
        return Scores.of_table(self._second_order[0], demos.trajectory, demos.weights)

    @property
    def by_trajectory(self) -> Array:
        return np.bincount(self.trips.demos.trajectory, self.logs)

    @cached_property
    def _adjoint(self) -> Array:
        net = np.zeros(self.z.shape)
        np.add.at(net, self.trips.after, self.trips.demos.copies)
        np.add.at(net, self.trips.before, -self.trips.demos.copies)
        return self.routes.solve(np.divide(net, self.z, out=net, where=net != 0), True)

    @cached_property
    def _flow(self) -> Array:
        return self._through(self.z)

    def _through(self, table: Array) -> Array:
        """The gradient in each link's reward of adjointᵀ·M·table, with the table held fixed."""
        source, target = self.routes.links.source, self.routes.links.target
        sums = [
            np.einsum("pg,pg->p", self._adjoint[source[block]], table[target[block]])
            for block in row_blocks(len(source), self.z.shape[1])
        ]
        return self.routes.odds * np.concatenate(sums)

    def _change(self, feature: int, z: Array) -> Array:
        """The derivative of these columns of z in one weight."""
        on_links = self.routes.odds * self.trips.features[:, [feature]].toarray().ravel()
        return self.routes.solve(self.routes.links.matrix(on_links) @ z)

    @cached_property
    def _second_order(self) -> tuple[Array, Array]:
        """Each decision's score, and the Hessian."""
        trips, features = self.trips, self.trips.features
        size, copies = features.shape[1], trips.demos.copies[:, None]
        before, after = np.empty((2, len(trips.taken), size))
        cross = np.empty((size, size))
        for k in range(size):
            change = self._change(k, self.z)
            before[:, k] = change[trips.before] / self.z[trips.before]
            after[:, k] = change[trips.after] / self.z[trips.after]
            cross[k] = self._through(change) @ features
        hessian = (features.T @ features.multiply(self._flow[:, None])).toarray() + cross + cross.T
        hessian += before.T @ (copies * before) - after.T @ (copies * after)
        return features[trips.taken].toarray() + after - before, hessian

    def _log_odds(self) -> Array:
        links, features = self.routes.links, self.trips.features.toarray()
        sampled = self.z[:, :: -(-self.z.shape[1] // SAMPLED_GOALS)]
        changes = np.stack([self._change(k, sampled) for k in range(features.shape[1])], axis=2)
        total, count = np.zeros((features.shape[1],) * 2), 0
        for z, change in zip(sampled.T, np.moveaxis(changes, 1, 0)):
            reaches = z > 0
            slopes = change / np.where(reaches, z, 1)[:, None]  # ∇V
            advantages = features + slopes[links.target] - slopes[links.source]
            advantages = advantages[reaches[links.target] & reaches[links.source]]
            total, count = total + advantages.T @ advantages, count + len(advantages)
        return total / count
