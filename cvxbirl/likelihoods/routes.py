"""The causal-entropy likelihood of trips with goals, when moves are certain and the discount is 1.

Then z = exp(V) solves a linear system, (I - M)z = e_goal with M(s,s') = Σ_a exp R(s,a), so one
factorisation serves every goal (Fosgerau, Frejinger and Karlström 2013).
"""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import SolverError
from cvxbirl.likelihoods.objectives import Point, Scores, is_dense
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Sparse, first
from cvxbirl.numerics.factor import Factoriser, Solve
from cvxbirl.planning.soft import divergence

MAX_CELLS = 100_000_000  # states times goals
_LARGEST = 30.0  # reward


class Routes:
    @classmethod
    def of(cls, problem: Problem) -> "Routes | None":
        """None unless the problem has this structure."""
        mdp, demos = problem.mdp, problem.demos
        certain = mdp.transitions.nnz == mdp.available.sum()
        if demos is None or not (problem.has_goals and certain and mdp.discount == 1):
            return None
        fits = is_dense(problem) and mdp.n_states * problem.n_goals <= MAX_CELLS
        return cls(problem, demos) if fits else None

    def __init__(self, problem: Problem, demos: Demonstrations) -> None:
        mdp = problem.mdp
        self.mdp, self.demos, self.factoriser = mdp, demos, Factoriser()
        pairs = np.flatnonzero(mdp.available)
        self.features = problem.features.matrix[pairs]
        self.source, self.target = pairs // mdp.n_actions, mdp.transitions.indices
        goals, column = np.unique(demos.goals, return_inverse=True)
        states = np.arange(mdp.n_states)[:, None]
        self.arrivals = 1.0 * np.where(goals == NONE, mdp.ends[:, None], states == goals)
        self.taken = np.searchsorted(pairs, demos.pairs(mdp))
        # Each decision's place in an (S, goals) table, before its move and after.
        self.before = demos.state, column[demos.trajectory]
        self.after = self.target[self.taken], column[demos.trajectory]

    def matrix(self, on_pairs: Array) -> Sparse:
        return sp.csr_array((on_pairs, (self.source, self.target)), shape=(self.mdp.n_states,) * 2)

    def at(self, weights: Array) -> "_Point | None":
        """None where exp(V) leaves the range of a float, and the values must be found in logs."""
        reward = self.features @ weights
        odds = np.exp(reward.clip(max=_LARGEST))  # if these diverge, so do the true ones
        try:
            solve = self.factoriser(sp.eye_array(self.mdp.n_states) - self.matrix(odds))
        except SolverError:  # a zero pivot, which convergent values never give
            raise divergence(self.mdp, int(self.source[odds.argmax()])) from None
        # I - M is an M-matrix, and the values finite, exactly when this solution is positive.
        diverging = ~(solve(np.ones(self.mdp.n_states)) > 0)
        if diverging.any():
            raise divergence(self.mdp, first(diverging))
        z = solve(self.arrivals)
        needed = np.append(z[self.before], z[self.after])
        if not (needed.min() > 1e-250 and z.max() < 1e50 and reward.max() < _LARGEST):
            return None
        return _Point(self, reward, odds, solve, z)


class _Point(Point):
    def __init__(self, routes: Routes, reward: Array, odds: Array, solve: Solve, z: Array) -> None:
        self.routes, self.odds, self.solve, self.z = routes, odds, solve, z
        logs = reward[routes.taken] + np.log(z[routes.after]) - np.log(z[routes.before])
        self.value = float(logs.sum())

    @cached_property
    def _adjoint(self) -> Array:
        net = np.zeros(self.z.shape)
        np.add.at(net, self.routes.after, 1)
        np.add.at(net, self.routes.before, -1)
        return self.solve(np.divide(net, self.z, out=net, where=net != 0), True)

    def _through(self, table: Array) -> Array:
        """The gradient in each pair's reward of adjointᵀ·M·table, with the table held fixed."""
        routes, pieces = self.routes, 1 + len(self.odds) * self.z.shape[1] // 500_000
        blocks = zip(np.array_split(routes.source, pieces), np.array_split(routes.target, pieces))
        sums = [np.einsum("pg,pg->p", self._adjoint[s], table[t]) for s, t in blocks]
        return self.odds * np.concatenate(sums)

    @cached_property
    def _flow(self) -> Array:
        return self._through(self.z)

    @cached_property
    def gradient(self) -> Array:
        counts = np.bincount(self.routes.taken, minlength=len(self.odds))
        return (counts + self._flow) @ self.routes.features

    @cached_property
    def _second_order(self) -> tuple[Array, Array]:
        """Each decision's score, and minus the Hessian."""
        routes, features = self.routes, self.routes.features
        size = features.shape[1]
        before, after = np.empty((2, len(routes.taken), size))
        cross = np.empty((size, size))
        for k, direction in enumerate(np.eye(size)):
            change = self.solve(routes.matrix(self.odds * (features @ direction)) @ self.z)
            before[:, k] = change[routes.before] / self.z[routes.before]
            after[:, k] = change[routes.after] / self.z[routes.after]
            cross[k] = self._through(change) @ features
        hessian = (features.T @ features.multiply(self._flow[:, None])).toarray() + cross + cross.T
        hessian += before.T @ before - after.T @ after
        return features[routes.taken] + after - before, -hessian

    @property
    def curvature(self) -> Array:
        return self._second_order[0].T @ self._second_order[0]

    @property
    def information(self) -> Array:
        return self._second_order[1]

    @property
    def scores(self) -> Scores:
        table = self._second_order[0]
        return Scores(table, np.arange(len(table)), self.routes.demos.trajectory)
