"""The paper's f_E: maximum entropy over whole trajectories (Lemma 5)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvxbirl.agents.trajectories import Trajectories, check_horizon
from cvxbirl.errors import InputError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.likelihoods.scores import Scores
from cvxbirl.model import graph
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Implicit, Symmetric

DIFFERENCE = 1e-6  # the step of a finite difference, in the reward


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
    is_probability = ignores_constant = True

    def __init__(self, problem: Problem, demos: Demonstrations) -> None:
        from cvxbirl.agents import path_kernels as paths  # loads the compiler
        from cvxbirl.planning import kernels  # loads the compiler

        self.problem, self.stacked = problem, problem.stacked
        mdp, chances = self.stacked.mdp, demos.chances(self.stacked.mdp)
        joined = demos.continues & (chances > 0)
        lasts = np.flatnonzero(~joined)
        firsts = np.append(0, lasts[:-1] + 1)
        lengths, pairs = lasts - firsts + 1, demos.pairs(mdp)
        ending = (mdp.transitions @ mdp.ends)[pairs[lasts]]
        final = demos.next_state[lasts]
        ended = (ending > 0) & ((final == NONE) | mdp.ends[final]) & (lengths < lengths.max())
        self.horizons = np.where(ended, lengths.max(), lengths)
        self.origins, self.trajectory = demos.state[firsts], demos.trajectory[firsts]
        piece = np.repeat(np.arange(len(firsts)), lengths)
        discounts = mdp.discount ** (np.arange(len(piece)) - firsts[piece])
        visits = sp.csr_array((discounts, (piece, pairs)), shape=(len(firsts), mdp.available.size))
        self.sums = visits @ self.stacked.features.matrix  # (trajectories, K)
        self.copies = demos.weights[self.trajectory]
        self.chance = np.bincount(piece, np.log(np.where(joined, chances, 1)))  # log ΠT
        self.chance += np.log(np.where(ended, ending, 1))
        self.agent = Trajectories(int(lengths.max()))
        check_horizon(mdp, int(lengths.max()))
        sources = np.isin(np.arange(mdp.n_states), self.origins)
        self.depth = graph.distances(graph.moves(mdp.transitions, mdp.available), sources)
        self.paths, self.moves = paths, kernels.raw(mdp.transitions)
        self.raw_features = kernels.raw(self.stacked.features.matrix)

    def at(self, weights: Array, warm: Point | None = None) -> "_Point":
        return _Point(self, weights)


class _Point(Point):
    def __init__(self, owner: _Paths, weights: Array) -> None:
        self.owner, self.weights, self.features = owner, weights, owner.stacked.features
        self.model = owner.moves, self.features.reward(weights), owner.stacked.mdp.discount
        self._logs = np.zeros((0, 0))
        self.by_piece = owner.sums @ weights + owner.chance
        for group, _, logs in self._groups():
            self.by_piece[group] -= logs[0, owner.origins[group]]
        self.value = float(owner.copies @ self.by_piece)

    @cached_property
    def gradient(self) -> Array:
        visits = (
            self.owner.paths.visits(*self.model, logs, at)[1] for _, at, logs in self._groups()
        )
        return (
            self.owner.copies @ self.owner.sums
            - np.sum(list(visits), axis=0) @ self.features.matrix
        )

    @cached_property
    def curvature(self) -> Symmetric:
        return Implicit(self._gradient_fall, lambda: self._moments[0])

    @cached_property
    def log_odds(self) -> Symmetric:
        def entries() -> Array:
            mdp, size = self.features.mdp, len(self.weights)
            steps = DIFFERENCE / self.features.sizes
            here = self._advantages(self.weights)
            moved = [
                self._advantages(self.weights + steps[k] * np.eye(1, size, k)[0])
                for k in range(size)
            ]
            changes = (np.array(moved) - here) / steps[:, None]
            return changes @ changes.T / mdp.available.sum()

        return Implicit.of(entries)

    @cached_property
    def scores(self) -> Scores:
        owner = self.owner
        means = self._moments[1]
        table = owner.sums.toarray() - means
        assert owner.stacked.demos is not None
        return Scores.of_table(table, owner.trajectory, owner.stacked.demos.weights)

    @property
    def by_trajectory(self) -> Array:
        return np.bincount(self.owner.trajectory, self.by_piece)

    def _advantages(self, weights: Array) -> Array:
        mdp = self.features.mdp
        first_step = self.owner.agent.act(mdp, self.features.reward(weights))
        return (first_step.q - first_step.values[:, None])[mdp.available]

    def _groups(self) -> Iterator[tuple[Array, Array, Array]]:
        """For each horizon: its trajectories, their first states' counts, and log Z."""
        owner = self.owner
        for horizon in np.unique(owner.horizons):
            if len(self._logs) != horizon + 1:
                self._logs = owner.paths.log_partitions(*self.model, horizon, owner.depth)
            group = owner.horizons == horizon
            start = np.bincount(owner.origins[group], owner.copies[group], len(owner.depth))
            yield group, start, self._logs

    @cached_property
    def _moments(self) -> tuple[Array, Array]:
        """The covariance of the feature sums, and each trajectory's expected sums."""
        owner, matrix, size = self.owner, self.features.matrix, len(self.weights)
        second, means = np.zeros((size, size)), np.zeros((len(owner.origins), size))
        for group, start, logs in self._groups():
            presence, _, twice = owner.paths.visits(*self.model, logs, start)
            sums, cross = owner.paths.feature_moments(
                *self.model, logs, presence, owner.raw_features, size
            )
            means[group] = sums[owner.origins[group]]
            second += (matrix.T @ matrix.multiply(twice[:, None])).toarray() + cross + cross.T
        return second - means.T @ (owner.copies[:, None] * means), means

    def _gradient_fall(self, directions: Array) -> Array:
        falls = np.empty(directions.shape)
        for column, direction in enumerate(directions.T):
            step = DIFFERENCE / (np.abs(direction * self.features.sizes).max() or 1)
            moved = _Point(self.owner, self.weights + step * direction)
            falls[:, column] = (self.gradient - moved.gradient) / step
        return falls
