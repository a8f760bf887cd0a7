"""Directions in weight space that no behaviour could reveal.

Two rewards give the same behaviour when they differ by potential shaping, of which a constant
shift is a case. That is so exactly when their difference has zero advantage under one policy,
say the uniformly random one.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import lsqr

from cvxbirl.likelihoods.objectives import is_dense
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.evaluation import stakes
from cvxbirl.regions.gradients import Region

_MAX_STACKED = 300_000  # transitions; past this, goals are taken as all open


@dataclass(frozen=True, eq=False)
class Identification:
    spread: Array  # (K,): how far a unit of each weight moves the advantages
    null: Array  # (K, D), orthonormal, in the coordinates spread·w
    gram: Array | None = None  # of the advantages, in those coordinates

    @property
    def complete(self) -> bool:
        """With very many features, only a constant shift is looked for."""
        return self.gram is not None

    def is_level(self, problem: Problem, weights: Array) -> bool:
        """Whether all actions tie under these weights, to within what a solver leaves."""
        x, size = self.spread * weights, np.abs(weights) @ problem.features.sizes
        plainly_not = self.gram is not None and x @ self.gram @ x > 1e-10 * (x @ x + size**2)
        return not plainly_not and _is_level(problem, weights)

    @property
    def directions(self) -> Array:
        """The null space in the user's weights, (D, K), in rows that each involve few features."""
        if not self.null.size:
            return self.null.T
        pivots = np.sort(
            scipy.linalg.qr(self.null.T, pivoting=True, mode="r")[1][: self.null.shape[1]]
        )
        rows = np.linalg.solve(self.null[pivots].T, self.null.T)
        rows = np.where(np.abs(rows) > 1e-7, rows, 0) / self.spread
        leading = rows[np.arange(len(rows)), (rows != 0).argmax(axis=1)]
        return rows * (np.sign(leading) / np.abs(rows).max(axis=1))[:, None] + 0.0


def identify(problem: Problem) -> Identification:
    features = _task(problem).features
    mdp, sizes = features.mdp, features.sizes
    region = Region(features, mdp.uniform_policy)
    if not is_dense(problem):
        shift = lsqr(
            features.matrix.multiply(1 / sizes), _constant(problem), atol=1e-14, btol=1e-14
        )[0]
        hidden = shift.any() and _is_level(problem, shift / sizes)
        return Identification(
            sizes, (shift / (np.linalg.norm(shift) or 1))[:, None][:, : int(hidden)]
        )
    gram = region.advantage_gram(mdp.available / mdp.available.sum(), np.arange(mdp.n_states))
    spread = np.sqrt(gram.diagonal())
    silent = spread <= 1e-11 * (sizes + np.abs(region.jacobian).max(axis=0))
    spread = np.where(silent, sizes, spread)
    scaled = gram * np.outer(~silent / spread, ~silent / spread)
    variances, axes = np.linalg.eigh(scaled)
    return Identification(spread, axes[:, variances <= 1e-13 * max(1, variances[-1])], scaled)


def _is_level(problem: Problem, weights: Array) -> bool:
    features = _task(problem).features
    return not stakes(features.mdp, features.reward(weights)).any()


def _task(problem: Problem) -> Problem:
    return (
        problem.stacked
        if problem.n_goals * problem.mdp.transitions.nnz <= _MAX_STACKED
        else problem
    )


def _constant(problem: Problem) -> Array:
    """The reward that makes every state worth the same."""
    mdp = _task(problem).mdp
    reward = (mdp.available - mdp.expected(1.0 * ~mdp.ends)).ravel()
    return reward / np.abs(reward).max()
