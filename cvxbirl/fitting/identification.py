"""Directions in weight space that the data could not reveal.

Two rewards give the same behaviour when they differ by potential shaping, of which a constant
shift is a case. That is so exactly when their difference has zero advantage under one policy,
say the uniformly random one. So these directions are the null space of its advantages' gradient.

Preferences reveal differences of returns instead, and only those of the compared trajectories. So
the gradients of these are further rows of that matrix or, with no demonstrations, its only rows.
"""

from dataclasses import replace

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
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.space import WeightSpace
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


def identify(problem: Problem, prior: LogDensity) -> WeightSpace:
    """The weights' scales and null directions. The problem holds only what its likelihood reads."""
    found = _identify(problem, prior)
    if not problem.has_outliers:
        return found
    # An outlier can identify a direction, but it must not set a weight's scale.
    spread = _identify(problem.replace(features=problem.trimmed_features), prior).spread
    stretch = spread / found.spread
    null = np.linalg.qr(found.null * stretch[:, None])[0]
    sensitivity = None if found.sensitivity is None else found.sensitivity / stretch
    return replace(found, spread=spread, null=null, sensitivity=sensitivity)


def is_null(problem: Problem, space: WeightSpace, weights: Array) -> bool:
    """Whether all actions and compared returns tie, to within what a solver leaves."""
    least = PLAINLY_NOT * (np.abs(weights) @ problem.trimmed_features.sizes) ** 2
    x = space.spread * weights
    if space.sensitivity is not None and np.sum((space.sensitivity @ x) ** 2) > least:
        return False
    returns = _compared(problem)
    if returns is not None and np.mean((returns @ weights) ** 2) > least:
        return False
    if returns is not None and problem.demos is None:
        return True
    return _all_tie(_features(problem), weights)


def _identify(problem: Problem, prior: LogDensity) -> WeightSpace:
    features = _features(problem)
    returns = _compared(problem)
    sizes = features.sizes
    region = None
    if returns is None or problem.demos is not None:
        region = Region(features, features.mdp.uniform_policy)
        null = None if is_dense(problem) else _by_inverse_iteration(region)
        if null is not None:
            return WeightSpace(prior, sizes, _unseen(returns, null, sizes))
    if not is_dense(problem, switches.MAX_DENSE_WEIGHTS):
        null = _unseen(returns, _constant_shift(features), sizes)
        return WeightSpace(prior, sizes, null, null_is_complete=False)
    parts = []
    if region is not None:
        parts.append(_advantage_root(region))
    if returns is not None:
        parts.append(_return_root(returns))
    roots, noises = zip(*parts)
    return _by_factorisation(prior, np.vstack(roots), sizes + np.sum(noises, axis=0), sizes)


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
    mdp = region.features.mdp
    states = np.arange(mdp.n_states)
    size = len(region.features)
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


def _by_factorisation(prior: LogDensity, root: Array, noise: Array, sizes: Array) -> WeightSpace:
    """Each column of the root carries rounding in proportion to its `noise`."""
    spread = np.linalg.norm(root, axis=0)
    silent = spread <= rounding.OF_A_SOLVE * noise
    root[:, silent] = 0
    spread[silent] = sizes[silent]
    _, singular_values, axes = np.linalg.svd(root / noise, full_matrices=False)
    null = axes[singular_values <= rounding.OF_A_SOLVE].T * (spread / noise)[:, None]
    return WeightSpace(prior, spread, np.linalg.qr(null)[0], sensitivity=root / spread)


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
    """(n, K): the gradient of each comparison's difference of returns."""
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
    """On the goals' copies of the model, unless those are too large."""
    small = problem.n_goals * problem.mdp.transitions.nnz <= switches.IDENTIFIED_TRANSITIONS
    return (problem.stacked if small else problem).features
