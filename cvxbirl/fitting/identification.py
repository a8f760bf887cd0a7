"""Directions in weight space that the data could not reveal.

Two rewards give the same behaviour when they differ by potential shaping, of which a constant
shift is a case. That is so exactly when their difference has zero advantage under one policy,
say the uniformly random one. So these directions are the null space of its advantages' gradient.

Preferences reveal differences of returns instead, and only those of the compared trajectories. So
the gradients of these are further rows of that matrix or, with no demonstrations, its only rows.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import lsqr

from cvxbirl import switches
from cvxbirl.model.features import Features
from cvxbirl.model.problem import Problem
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.numerics.symmetric import row_blocks, triangular_root
from cvxbirl.planning.evaluation import uniform_advantages
from cvxbirl.planning.gradients import Region, StateRows
from cvxbirl.planning.variance import QVariance

PLAINLY_NOT = 1e-10  # a mean square advantage above this share of the reward's is no rounding
SEARCHED = 8  # null directions that inverse iteration looks for at once
SEARCH_SHIFT, SEARCH_NULL = 1e-11, 1e-15  # its shift, and the most that a null eigenvalue can be


def is_dense(problem: Problem, most: int = switches.DENSE_WEIGHTS) -> bool:
    """Whether matrices in the weights are affordable, with at most so many."""
    size = len(problem.features)
    cells = size * problem.mdp.n_states * problem.n_goals
    return size <= switches.FEW_WEIGHTS or (size <= most and cells <= switches.MAX_DENSE_CELLS)


@dataclass(frozen=True, eq=False)
class Identification:
    spread: Array  # (K,): how far a unit of each weight moves what the data reveal
    null: Array  # (K, D), orthonormal, in the coordinates x = spread·w
    root: Array | None = None  # |root·x| is its root mean square; None with many weights
    complete: bool = True  # false if only a constant shift was looked for

    def is_level(self, problem: Problem, weights: Array) -> bool:
        """Whether all actions and compared returns tie, to within what a solver leaves."""
        x, size = self.spread * weights, np.abs(weights) @ problem.trimmed_features.sizes
        if self.root is not None and np.sum((self.root @ x) ** 2) > PLAINLY_NOT * size**2:
            return False
        if (returns := _compared(problem)) is not None:
            if np.mean((returns @ weights) ** 2) > PLAINLY_NOT * size**2:
                return False
            if problem.demos is None:
                return True
        return _all_tie(_features(problem), weights)


def identify(problem: Problem) -> Identification:
    """For a problem that holds only what its likelihood reads; see `Likelihood.data`."""
    found = _identify(problem)
    if not problem.has_outliers:
        return found
    # An outlier can identify a direction, but it must not set a weight's scale.
    spread = _identify(problem.replace(features=problem.trimmed_features)).spread
    stretch = spread / found.spread
    null = np.linalg.qr(found.null * stretch[:, None])[0]
    root = None if found.root is None else found.root / stretch
    return Identification(spread, null, root, found.complete)


def _identify(problem: Problem) -> Identification:
    features, returns = _features(problem), _compared(problem)
    sizes, parts = features.sizes, []
    if returns is None or problem.demos is not None:
        region = Region(features, features.mdp.uniform_policy)
        if not is_dense(problem) and (null := _by_inverse_iteration(region)) is not None:
            return Identification(sizes, _unseen(returns, null, sizes))
        parts.append(partial(_advantage_root, region))
    if not is_dense(problem, switches.MAX_DENSE_WEIGHTS):
        null = _unseen(returns, _constant_shift(features), sizes)
        return Identification(sizes, null, complete=False)
    if returns is not None:
        parts.append(partial(_return_root, returns))
    roots, noises = zip(*(part() for part in parts))
    return _by_factorisation(np.vstack(roots), sizes + np.sum(noises, axis=0), sizes)


def sparse_rows(directions: Array, spread: Array) -> Array:
    """The span of (K, D) directions in x, as (D, K) rows in w that each involve few features."""
    if not directions.size:
        return directions.T
    order = scipy.linalg.qr(directions.T, pivoting=True, mode="r")[1]
    rows = np.linalg.solve(directions[np.sort(order[: directions.shape[1]])].T, directions.T)
    rows = np.where(np.abs(rows) > 1e-7, rows, 0) / spread
    leading = rows[np.arange(len(rows)), (rows != 0).argmax(axis=1)]
    return rows * (np.sign(leading) / np.abs(rows).max(axis=1))[:, None] + 0.0


def _advantage_root(region: Region) -> tuple[Array, Array]:
    """A root of the mean square advantage, and each feature's largest value."""
    features, mdp = region.features, region.features.mdp
    states, size = np.arange(mdp.n_states), len(features)
    blocks = (
        region.advantage_change(states[block])[mdp.available[block].ravel()]
        for block in row_blocks(mdp.n_states, size, mdp.n_actions)
    )
    root = triangular_root(blocks, size) / np.sqrt(mdp.available.sum())
    return root, np.abs(region.jacobian).max(axis=0)


def _return_root(returns: Sparse) -> tuple[Array, Array]:
    """Likewise for the differences of compared returns."""
    count, size = returns.shape
    root = triangular_root((returns[block].toarray() for block in row_blocks(count, size)), size)
    return root / np.sqrt(count), abs(returns).max(axis=0).toarray().ravel()


def _by_factorisation(root: Array, noise: Array, sizes: Array) -> Identification:
    """Each column of the root carries rounding in proportion to its `noise`."""
    spread = np.linalg.norm(root, axis=0)
    silent = spread <= rounding.OF_A_SOLVE * noise
    root[:, silent], spread[silent] = 0, sizes[silent]
    _, singular_values, axes = np.linalg.svd(root / noise, full_matrices=False)
    null = axes[singular_values <= rounding.OF_A_SOLVE].T * (spread / noise)[:, None]
    return Identification(spread, np.linalg.qr(null)[0], root / spread)


def _by_inverse_iteration(region: Region) -> Array | None:
    """With a weight for each state. None for other features, or if the null space is large."""
    features, mdp = region.features, region.features.mdp
    gram = QVariance.of(region, StateRows(features), 1.0 * mdp.available, mdp.uniform_policy)
    inverse = gram.preconditioner(lambda: SEARCH_SHIFT * sp.eye_array(len(features), format="csr"))
    if inverse is None:
        return None
    block = np.random.default_rng(0).standard_normal((len(features), SEARCHED))
    for _ in range(3):
        block = np.linalg.qr(block - inverse(gram @ block))[0]
    eigenvalues, axes = np.linalg.eigh(block.T @ (gram @ block))
    null = block @ axes[:, eigenvalues <= SEARCH_NULL * max(1, eigenvalues[-1])]
    return None if null.shape[1] == SEARCHED else np.linalg.qr(null * features.sizes[:, None])[0]


def _constant_shift(features: Features) -> Array:
    """The direction that makes every state worth the same, if the features have one."""
    mdp = features.mdp
    reward = (mdp.available - mdp.expected(1.0 * ~mdp.ends)).ravel()
    scaled = features.matrix @ sp.diags_array(1 / features.sizes)
    x = lsqr(scaled, reward / np.abs(reward).max(), atol=1e-14, btol=1e-14)[0]
    found = x.any() and _all_tie(features, x / features.sizes)
    return x[:, None] / np.linalg.norm(x) if found else np.zeros((len(x), 0))


def _compared(problem: Problem) -> Sparse | None:
    return problem.preferences.differences(problem.features) if problem.preferences else None


def _unseen(returns: Sparse | None, null: Array, sizes: Array) -> Array:
    """The part of a few directions that changes no compared return either."""
    if returns is None or not null.size:
        return null
    directions = null / sizes[:, None]
    changes, terms = returns @ directions, abs(returns) @ np.abs(directions)
    squares, axes = np.linalg.eigh(changes.T @ changes)
    return null @ axes[:, squares <= SEARCH_NULL * np.sum(terms**2)]


def _all_tie(features: Features, weights: Array) -> bool:
    return not uniform_advantages(features.mdp, features.reward(weights)).any()


def _features(problem: Problem) -> Features:
    small = problem.n_goals * problem.mdp.transitions.nnz <= switches.IDENTIFIED_TRANSITIONS
    return (problem.stacked if small else problem).features
