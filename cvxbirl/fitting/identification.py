"""Directions in weight space that the data could not reveal.

Two rewards give the same behaviour when they differ by potential shaping, of which a constant
shift is a case. That is so exactly when their difference has zero advantage under one policy,
say the uniformly random one. So these directions are the null space of its advantages' gradient.

With goals it must be so for each goal, on the pairs that it leaves open. A large problem has too
many copies for that, so the null space is bounded from both sides. The copies for some goals give
one that is too large, a potential that serves all goals one that is too small, and more copies are
taken until the two agree.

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
from cvxbirl.model.goals import open_pairs
from cvxbirl.model.problem import Problem
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import NONE, Array, Sparse, picking, scaled_rows
from cvxbirl.numerics.factor import Factoriser
from cvxbirl.numerics.symmetric import row_blocks, triangular_root
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.space import WeightSpace
from cvxbirl.planning.evaluation import uniform_advantages
from cvxbirl.planning.gradients import Region, StateRows
from cvxbirl.planning.variance import QVariance
from cvxbirl.planning.width import is_narrow

PLAINLY_NOT = 1e-10  # a mean square advantage above this share of the reward's is no rounding
SEARCHED = 8  # null directions that inverse iteration looks for at once
SEARCH_STEPS = 3
SEARCH_SHIFT = 1e-11
SEARCH_NULL = 1e-15  # the most that a null eigenvalue can be
NO_PART = 1e-7  # a smaller entry of a direction is rounding
SHIFT_ACCURACY = 1e-14  # of the least squares that look for a constant shift
# A reward of size 1 is shaping if no more than NOT_SHAPING is left of it. The equations of that
# least squares have SHAPING_SHIFT added to their diagonal, which REFINEMENTS solves make up for.
NOT_SHAPING = 1e-9
SHAPING_SHIFT = 1e-12
REFINEMENTS = 4

Root = tuple[Array, Array]  # (K, K), and the size of the numbers behind each of its columns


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
    if (features := _on_all_copies(problem)) is not None:
        return _all_tie(features, weights)
    blocks = (problem.block(own).features for own in problem.goal_blocks())
    return _all_tie(problem.features, weights) or all(_all_tie(own, weights) for own in blocks)


def _identify(problem: Problem, prior: LogDensity) -> WeightSpace:
    copied = _on_all_copies(problem)
    is_whole = copied is not None
    features = problem.features if copied is None else copied
    returns = _compared(problem)
    sizes = features.sizes
    region = None
    if returns is None or problem.demos is not None:
        region = Region(features, features.mdp.uniform_policy)
        null = None if is_dense(problem) else _by_inverse_iteration(region)
        if null is not None:
            null = _unseen(returns, null, sizes)
            return WeightSpace(prior, sizes, null, null_is_complete=is_whole)
    # Blocks of goals take a solve for each weight, as their likelihood does.
    most = min(switches.ROUTE_WEIGHTS, switches.MAX_DENSE_CELLS / problem.mdp.n_states)
    in_blocks = not is_whole and len(features) <= most
    if not (in_blocks or is_dense(problem, switches.MAX_DENSE_WEIGHTS)):
        null = _unseen(returns, _constant_shift(features), sizes)
        return WeightSpace(prior, sizes, null, null_is_complete=False)
    parts = []
    if region is not None:
        root = _advantage_root(region)
        parts.append(root if is_whole else _root_for_goals(problem, root))
    if returns is not None:
        parts.append(_return_root(returns))
    roots, noises = zip(*parts)
    return _by_factorisation(prior, np.vstack(roots), sizes + np.sum(noises, axis=0), sizes)


def _root_for_goals(problem: Problem, all_open: Root) -> Root:
    """A root with the null space of all the goals' copies, given that with every end open."""
    assert problem.demos is not None
    sizes = problem.features.sizes
    surely_null = _null_space(*all_open, sizes).shape[1]
    blocks = problem.goal_blocks()
    roots: list[Array] = []
    noise = all_open[1]
    for count in range(1, len(blocks) + 1):
        features = problem.block(blocks.pop(0)).features
        own, largest = _advantage_root(Region(features, features.mdp.uniform_policy))
        roots = [triangular_root([*roots, own], len(sizes))]
        noise = np.maximum(noise, largest)
        null = _null_space(roots[0], noise, sizes)
        if null.shape[1] <= surely_null:
            return all_open
        if not blocks or not is_narrow(problem.mdp):
            continue
        if count == 1:
            unshaped = _unshaped(problem, null)
            first_null = null
        left = unshaped @ np.linalg.lstsq(first_null * sizes[:, None], null * sizes[:, None])[0]
        if np.abs(left).max() <= NOT_SHAPING:
            break
        # What is left next to a goal is most likely seen by that goal, so it comes next.
        arriving = (np.abs(left).max(axis=1) @ problem.mdp.transitions)[problem.demos.goals]
        blocks.insert(0, blocks.pop(np.argmax([arriving[own].max() for own in blocks])))
    return roots[0] / np.sqrt(count), noise


def _null_space(root: Array, noise: Array, sizes: Array) -> Array:
    """(K, D) weights that span the root's null space, each with a reward of size about 1."""
    _, singular_values, axes = np.linalg.svd(root / (sizes + noise))
    null = axes[singular_values <= rounding.OF_A_SOLVE].T * (sizes / (sizes + noise))[:, None]
    return np.linalg.qr(null)[0] / sizes[:, None]


def _unshaped(problem: Problem, weights: Array) -> Array:
    """(S*A, D): what least squares leaves of each reward, as one potential's shaping for all goals.

    Pairs that every goal closes are left out. At discount 1 a goal has a potential too, since all
    its trips collect that alike, unless they may also end elsewhere.
    """
    mdp = problem.mdp
    goals = problem.copy_goals
    used = open_pairs(mdp, goals).ravel()
    is_free = ~mdp.ends
    if mdp.discount == 1 and NONE not in goals and not mdp.horizons.any():
        is_free[goals] = True
    sources = picking(np.arange(used.size) // mdp.n_actions, mdp.n_states)
    shaping = scaled_rows(sources - mdp.discount * mdp.transitions, used)[:, is_free]
    # A constant potential may shape nothing, so the equations are shifted, and solved again.
    solve = Factoriser()(shaping.T @ shaping + SHAPING_SHIFT * sp.eye_array(is_free.sum()))
    left = used[:, None] * (problem.features.matrix @ weights)
    for _ in range(REFINEMENTS):
        left -= shaping @ solve(shaping.T @ left)
    return left


def sparse_rows(directions: Array, spread: Array) -> Array:
    """The span of (K, D) directions in x, as (D, K) rows in w that each involve few features."""
    if not directions.size:
        return directions.T
    order = scipy.linalg.qr(directions.T, pivoting=True, mode="r")[1]
    rows = np.linalg.solve(directions[np.sort(order[: directions.shape[1]])].T, directions.T)
    rows = np.where(np.abs(rows) > NO_PART, rows, 0) / spread
    leading = rows[np.arange(len(rows)), (rows != 0).argmax(axis=1)]
    return rows * (np.sign(leading) / np.abs(rows).max(axis=1))[:, None] + 0.0


def _advantage_root(region: Region) -> Root:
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


def _return_root(returns: Sparse) -> Root:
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
    features = region.features
    mdp = features.mdp
    gram = QVariance.of(region, StateRows(features), 1.0 * mdp.available, mdp.uniform_policy)
    inverse = gram.preconditioner(lambda: SEARCH_SHIFT * sp.eye_array(len(features), format="csr"))
    if inverse is None:
        return None
    block = np.random.default_rng(0).standard_normal((len(features), SEARCHED))
    for _ in range(SEARCH_STEPS):
        block = np.linalg.qr(block - inverse(gram @ block))[0]
    eigenvalues, axes = np.linalg.eigh(block.T @ (gram @ block))
    null = block @ axes[:, eigenvalues <= SEARCH_NULL * max(1, eigenvalues[-1])]
    return None if null.shape[1] == SEARCHED else np.linalg.qr(null * features.sizes[:, None])[0]


def _constant_shift(features: Features) -> Array:
    """The direction that makes every state worth the same, if the features have one."""
    mdp = features.mdp
    reward = (mdp.available - mdp.expected(1.0 * ~mdp.ends)).ravel()
    scaled = features.matrix @ sp.diags_array(1 / features.sizes)
    x = lsqr(scaled, reward / np.abs(reward).max(), atol=SHIFT_ACCURACY, btol=SHIFT_ACCURACY)[0]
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
    changes = returns @ directions
    terms = abs(returns) @ np.abs(directions)
    squares, axes = np.linalg.eigh(changes.T @ changes)
    return null @ axes[:, squares <= SEARCH_NULL * np.sum(terms**2)]


def _all_tie(features: Features, weights: Array) -> bool:
    return not uniform_advantages(features.mdp, features.reward(weights)).any()


def _on_all_copies(problem: Problem) -> Features | None:
    """The features on the copies of the model for all the goals, or None if those are too many."""
    transitions = problem.n_goals * problem.mdp.transitions.nnz
    if problem.n_goals == 1 or transitions <= switches.IDENTIFIED_TRANSITIONS:
        return problem.stacked.features
    blocks = problem.goal_blocks()
    return problem.block(blocks[0]).features if len(blocks) == 1 else None
