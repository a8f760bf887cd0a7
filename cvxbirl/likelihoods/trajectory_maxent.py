"""The paper's f_E: maximum entropy over whole trajectories (Lemma 5)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator

from cvxbirl.agents.behaviour import Behaviour
from cvxbirl.errors import InputError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.objectives import Differentiable, Point, Scores, is_dense
from cvxbirl.model import graph
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array


@dataclass(frozen=True)
class TrajectoryMaxEnt(Likelihood):
    """Σ log [exp(Σ γ^(h-1) R) ΠT / Z], with Z for the trajectory's first state and length.

    Z includes the paths that end sooner. A trajectory that ends is measured against the longest
    one's horizon, so that its length counts as a choice. A gap in `step` starts a new trajectory.
    """

    def objective(self, problem: Problem, cache: bool = True) -> "_Paths":
        demos = problem.stacked.demos
        if demos is None:
            raise InputError(
                "maxent is a distribution over whole trajectories, so it cannot fit a policy. "
                "Give demonstrations, or use causal-maxent."
            )
        return _Paths(problem, demos)


class _Paths(Differentiable):
    guarantee = "global"
    loop_cost = 0.0  # the horizon is finite

    def __init__(self, problem: Problem, demos: Demonstrations) -> None:
        from cvxbirl.agents import paths  # loads the compiler
        from cvxbirl.planning import kernels  # loads the compiler

        self.problem, self.task = problem, problem.stacked
        mdp, chances = self.task.mdp, demos.chances(self.task.mdp)
        joined = demos.continues & (chances > 0)
        lasts = np.flatnonzero(~joined)
        firsts = np.append(0, lasts[:-1] + 1)
        lengths, pairs = lasts - firsts + 1, demos.pairs(mdp)
        ending = (mdp.transitions @ mdp.ends)[pairs[lasts]]
        final = demos.next_state[lasts]
        ended = (ending > 0) & ((final == NONE) | mdp.ends[final]) & (lengths < lengths.max())
        self.horizons = np.where(ended, lengths.max(), lengths)
        self.luck = np.log(chances[joined]).sum() + np.log(ending[ended]).sum()
        self.origins, self.trajectory = demos.state[firsts], demos.trajectory[firsts]
        piece = np.repeat(np.arange(len(firsts)), lengths)
        discounts = mdp.discount ** (np.arange(len(piece)) - firsts[piece])
        visits = sp.csr_array((discounts, (piece, pairs)), shape=(len(firsts), mdp.available.size))
        self.sums = visits @ self.task.features.matrix  # (trajectories, K)
        self.total = np.ones(len(firsts)) @ self.sums
        self.behaviour = Behaviour("paths", int(lengths.max()))
        paths.check_horizon(mdp, int(lengths.max()))
        sources = np.isin(np.arange(mdp.n_states), self.origins)
        self.depth = graph.distances(graph.moves(mdp.transitions, mdp.available), sources)
        self.paths, self.moves = paths, kernels.raw(mdp.transitions)
        self.raw_features = kernels.raw(self.task.features.matrix)

    def at(self, weights: Array) -> "_Point":
        self.evaluations += 1
        return _Point(self, weights)


class _Point(Point):
    def __init__(self, owner: _Paths, weights: Array) -> None:
        self.owner, self.weights, self.features = owner, weights, owner.task.features
        self.model = owner.moves, self.features.reward(weights), owner.task.mdp.discount
        self.value = float(owner.total @ weights + owner.luck)
        self._logs = np.zeros((0, 0))
        self.value -= sum(logs[0] @ start for _, start, logs in self._groups())

    def _groups(self) -> Iterator[tuple[Array, Array, Array]]:
        """For each horizon: its trajectories, their first states' counts, and log Z."""
        owner = self.owner
        for horizon in np.unique(owner.horizons):
            if len(self._logs) != horizon + 1:
                self._logs = owner.paths.log_partitions(*self.model, horizon, owner.depth)
            group = owner.horizons == horizon
            yield (
                group,
                1.0 * np.bincount(owner.origins[group], minlength=len(owner.depth)),
                self._logs,
            )

    @cached_property
    def _moments(self) -> tuple[Array, Array, Array]:
        """The gradient; with few features, also the covariance and each trajectory's mean sums."""
        owner, matrix, size = self.owner, self.features.matrix, len(self.weights)
        kept = size if is_dense(owner.task) else 0
        gradient, covariance = owner.total.copy(), np.zeros((kept, kept))
        means = np.zeros((len(owner.origins), kept))
        for group, start, logs in self._groups():
            presence, once, twice = owner.paths.visits(*self.model, logs, start)
            gradient -= once @ matrix
            if kept:
                sums, cross = owner.paths.feature_moments(
                    *self.model, logs, presence, owner.raw_features, size
                )
                means[group] = sums[owner.origins[group]]
                covariance += (
                    (matrix.T @ matrix.multiply(twice[:, None])).toarray() + cross + cross.T
                )
        self._logs = np.zeros((0, 0))
        return gradient, covariance - means.T @ means, means

    @property
    def gradient(self) -> Array:
        return self._moments[0]

    @property
    def curvature(self) -> Any:
        if is_dense(self.owner.task):
            return self._moments[1]

        def apply(direction: Array) -> Array:
            direction = direction.ravel()
            step = 1e-6 / (np.abs(direction * self.features.sizes).max() or 1)
            return (
                self.gradient - _Point(self.owner, self.weights + step * direction).gradient
            ) / step

        return LinearOperator((len(self.weights),) * 2, apply, dtype=float)

    @property
    def scores(self) -> Scores:
        table = self.owner.sums - self._moments[2]
        return Scores(table, np.arange(len(table)), self.owner.trajectory)
