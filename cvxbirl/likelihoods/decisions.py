"""The visited states of a problem, and the chain rule between their Q-values and the weights."""

from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from cvxbirl.likelihoods.objectives import Scores, is_dense
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.evaluation import advantages
from cvxbirl.planning.width import is_narrow
from cvxbirl.regions.gradients import Region


class Decisions:
    def __init__(self, problem: Problem) -> None:
        self.problem, n_actions = problem, problem.mdp.n_actions
        self.states = np.flatnonzero(problem.counts @ np.ones(n_actions))
        self.counts = problem.counts[self.states]  # (n, A)

    def prepare(self, region: Region) -> None:
        """Before the many solves of a curvature operator."""
        if is_narrow(self.problem.mdp):
            region.resolvent.factor()

    def q_change(self, region: Region, direction: Array | None = None) -> Array:
        """∇Q at the visited states, (n, A, K), or along one direction, (n, A, 1)."""
        return region.q_change(self.states, direction)

    def everywhere(self, slope: Array) -> Array:
        """An (n, A) array as (S, A)."""
        full = np.zeros(self.problem.mdp.shape)
        full[self.states] = slope
        return full

    def pull_back(self, region: Region, slope: Array) -> Array:
        """A gradient in the visited Q-values as a gradient in the weights, by one solve."""
        pulled = region.resolvent.pull_back(self.everywhere(slope), accuracy=1e-7)
        return self.problem.features.totals(pulled)

    def covariance(self, region: Region, flow: Array) -> Any:
        """Σ flow·∇A∇Aᵀ over the pairs, for the advantage A: (K, K), or an operator."""
        features = region.features
        if is_dense(self.problem):
            weight = np.abs(flow) @ np.ones(flow.shape[1])
            return region.advantage_gram(flow, np.flatnonzero(weight > 1e-12 * weight.max()))

        def apply(direction: Array) -> Array:
            slope = flow * advantages(region.resolvent, features.reward(direction))
            return features.totals(region.resolvent.pull_back(slope))

        return LinearOperator((len(features),) * 2, apply, dtype=float)

    def scores(self, table: Array) -> Scores | None:
        """From the (n, A, K) score of each action. A policy is no sample, and has none."""
        demos = self.problem.demos
        if demos is None:
            return None
        row = np.searchsorted(self.states, demos.state) * table.shape[1] + demos.action
        return Scores(table.reshape(-1, table.shape[2]), row, demos.trajectory)


def centred(policy: Array, change: Array) -> Array:
    """Each (n, A, m) change less its mean under the policy: the change in log softmax."""
    return change - policy[:, None, :] @ change
