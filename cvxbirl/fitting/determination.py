"""Whether the data determine the weights, and which they do not.

Let H be the Fisher information, and vᵀMv the mean square change in the log-odds, over all states,
when the weights move by v. The data determine the direction v if vᵀMv <= 4 vᵀHv: one standard
error then moves a typical log-odds by at most 2. The test belongs at the maximum of the likelihood
alone, since a prior keeps the weights where the data still seem to say something.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.linalg import null_space
from scipy.sparse.linalg import lobpcg

from cvxbirl.fitting.task import Solution, Task
from cvxbirl.likelihoods.objectives import Differentiable, Point
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Implicit, Symmetric
from cvxbirl.numerics.thread_warnings import thread_warnings
from cvxbirl.optimise.active import free_directions, pinned
from cvxbirl.optimise.target import Space

MAX_RATIO = 4  # of M to H. It is 0.06 on Rust's buses, and from 100 up wherever Flat does harm
BOUNDLESS_RATIO = 1e6  # past this the likelihood has no maximum along a direction
UNRESOLVED = 10  # nor has it one that was found, if H is within this many gaps of zero
NO_CURVATURE = 1e-12  # of H + M
SUSPECTS = 8  # directions that are searched for at once, among very many weights
SEARCHES = 3, 40  # iterations: a quick look, and then a thorough one
SEARCH_SHIFT = 1e-8  # of M's size; it keeps the search out of the null space
# A weight is named if it has this share of the largest part in the directions that fail.
WEAK_SHARE, BOUNDLESS_SHARE = 0.2, 0.01
REWEIGHTINGS = 50


@dataclass(frozen=True, eq=False)
class Determination:
    """Directions in x, each (K, D)."""

    weak: Array  # those that fail the test
    boundless: Array  # of them, those along which the likelihood has no maximum

    @property
    def passes(self) -> bool:
        return not self.weak.size


def space_of(task: Task[Differentiable]) -> Space:
    return Space(task.prior, task.identification.spread, task.origin.ignored)


def informative_directions(task: Task[Differentiable], solution: Solution) -> Array:
    """The free directions less those that the likelihood ignores, (K, F), orthonormal in x."""
    assert solution.point is not None
    gradient = solution.point.gradient if task.prior.support.needs_solver else 0 * solution.weights
    gradient = gradient + task.prior.gradient(solution.weights)
    free = free_directions(space_of(task), solution.weights, gradient)
    idle = within(free, task.origin.ignored)
    return free @ null_space(idle.T @ free) if idle.size else free


def within(space: Array, other: Array) -> Array:
    """An orthonormal basis of what two spaces share, each given by one."""
    if not (space.size and other.size):
        return other[:, :0]
    _, cosines, axes = np.linalg.svd(space.T @ other, full_matrices=False)
    return other @ axes[cosines > 1 - 1e-7].T


def evidence_at(task: Task[Differentiable], solution: Solution) -> Point:
    """The probability of the data at these weights, which the likelihood may have borrowed."""
    evidence = task.objective.evidence
    assert evidence is not None and solution.point is not None
    own = evidence is task.objective
    return solution.point if own else evidence.at(solution.weights, solution.point)


def examine(task: Task[Differentiable], solution: Solution) -> Determination:
    """Apply the test in the directions that the constraints leave free."""
    point, problem = evidence_at(task, solution), task.objective.problem
    spread = task.identification.spread[:, None]
    log_odds = _trimmed_log_odds(task, solution.weights) if problem.has_outliers else point.log_odds
    if task.identification.root is not None:
        basis = informative_directions(task, solution)
        images = [matrix.dense @ (basis / spread) for matrix in (log_odds, point.curvature)]
        ratios, directions = _ratios(basis, *(image / spread for image in images))
    else:
        ratios, directions = _search(
            pinned(space_of(task), solution.weights), log_odds, point.curvature
        )
    # Along a direction with no maximum, the optimiser stops where H is about twice its gap.
    pairs = problem.mdp.available.sum() * problem.n_goals
    resolved = max(MAX_RATIO, 1 / (UNRESOLVED * solution.gap * pairs + 1 / BOUNDLESS_RATIO))
    boundless = directions[:, ratios > resolved]
    # A policy is exact, so whatever has a maximum is determined.
    weak = boundless if task.objective.is_exact else directions[:, ratios > MAX_RATIO]
    if not solution.scale_known and not boundless.size:
        boundless = solution.weights[:, None] * spread
        weak = np.hstack([weak, boundless])
    return Determination(weak, boundless)


def _trimmed_log_odds(task: Task[Differentiable], weights: Array) -> Symmetric:
    """M for the trimmed features, with behaviour as it is: one more feature holds the outliers."""
    problem = task.objective.problem
    trimmed = problem.trimmed_features.given
    outliers = sp.csr_array(((problem.features.given - trimmed) @ weights)[:, None])
    wider = task.likelihood.objective(problem.replace(features=sp.hstack([trimmed, outliers])))
    assert isinstance(wider, Differentiable) and wider.evidence is not None
    whole = wider.evidence.at(np.append(weights, 1)).log_odds
    return Implicit(
        lambda vectors: (whole @ np.pad(vectors, ((0, 1), (0, 0))))[:-1],
        lambda: whole.dense[:-1, :-1],
    )


def involved(directions: Array, null: Array, share: float) -> Array:
    """A mask of the weights that take part in these directions, however `null` is added to them."""
    if not directions.size:
        return np.zeros(len(directions), bool)
    directions = directions - null @ (null.T @ directions)
    axes, lengths, _ = np.linalg.svd(directions / np.linalg.norm(directions, axis=0), False)
    directions = axes[:, lengths > 1e-6]
    # Reweighted least squares finds the multiples of `null` that involve the fewest weights.
    for _ in range(REWEIGHTINGS if null.size else 0):
        trust = (1e-9 + np.linalg.norm(directions, axis=1, keepdims=True)) ** -0.5
        directions = directions - null @ np.linalg.lstsq(trust * null, trust * directions)[0]
    parts = np.linalg.norm(directions, axis=1)
    return parts >= share * parts.max()


def _ratios(basis: Array, log_odds: Array, fisher: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of M against H, from their products with a basis."""
    fisher, both = basis.T @ fisher, basis.T @ (log_odds + fisher)
    scale = (
        np.sqrt(both.diagonal().clip(0) + NO_CURVATURE * both.diagonal().max(initial=0)) + 1e-150
    )
    sizes, axes = np.linalg.eigh(both / np.outer(scale, scale))
    whitening = (
        axes[:, sizes > NO_CURVATURE] / np.sqrt(sizes[sizes > NO_CURVATURE]) / scale[:, None]
    )
    shares, axes = np.linalg.eigh(whitening.T @ fisher @ whitening)
    return (1 - shares) / np.maximum(shares, NO_CURVATURE), basis @ whitening @ axes


def _search(space: Space, log_odds: Symmetric, fisher: Symmetric) -> tuple[Array, Array]:
    """The largest of them, by a block Lanczos method (LOBPCG) on products alone."""
    spread = space.spread[:, None]

    def in_x(matrix: Symmetric, block: Array) -> Array:
        return space.visible(matrix @ (space.visible(block) / spread) / spread)

    block = space.visible(np.random.default_rng(0).standard_normal((len(spread), SUSPECTS)))
    shift = SEARCH_SHIFT * np.vdot(block, in_x(log_odds, block)) / block.size
    if not shift > 0:
        return np.zeros(0), block[:, :0]
    both = log_odds + fisher
    inverse = both.preconditioner(lambda: sp.diags_array(shift * space.spread**2).tocsr())
    for iterations in SEARCHES:
        with thread_warnings("ignore"):  # only a direction that fails is wanted
            block = lobpcg(
                lambda block: in_x(log_odds, block),
                block,
                lambda block: in_x(both, block) + shift * block,
                (lambda block: space.visible(spread * inverse(spread * block)))
                if inverse
                else None,
                maxiter=iterations,
                tol=1e-6 * np.sqrt(shift),
            )[1]
        found = _ratios(block, in_x(log_odds, block), in_x(fisher, block))
        if (found[0] > MAX_RATIO).any():
            break
    return found
