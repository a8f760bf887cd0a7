"""Whether the data determine the weights, and which they do not.

Let H be the Fisher information, and vᵀMv the mean square change in the log-odds, over all states,
when the weights move by v. The data determine the direction v if vᵀMv <= 4 vᵀHv: one standard
error then moves a typical log-odds by at most 2. The test belongs at the maximum of the likelihood
alone, since a prior keeps the weights where the data still seem to say something.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.linalg import null_space
from scipy.sparse.linalg import lobpcg

from cvxbirl.errors import SolverError
from cvxbirl.fitting.identification import is_dense
from cvxbirl.fitting.routes import solve
from cvxbirl.fitting.task import Determination, Mode, Solution, Task
from cvxbirl.likelihoods.objectives import Differentiable
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.symmetric import Implicit, Symmetric
from cvxbirl.numerics.thread_warnings import thread_warnings
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.space import INDEPENDENT, WeightSpace, within
from cvxbirl.optimise.trace import Trace
from cvxbirl.results import remarks

MAX_RATIO = 4  # of M to H. It is 0.06 on Rust's buses, and from 100 up wherever Flat does harm
BOUNDLESS_RATIO = 1e6  # past this the likelihood has no maximum along a direction
UNRESOLVED = 10  # nor has it one that was found, if H is within this many gaps of zero
NO_CURVATURE = 1e-12  # an eigenvalue below this share of H + M is zero
SUSPECTS = 8  # directions that are searched for at once, among very many weights
SEARCHES = 3, 40  # iterations: a quick look, and then a thorough one
SEARCH_SHIFT = 1e-8  # of M's size; it keeps the search out of the null space
SEARCH_ACCURACY = 1e-6  # of its residuals, beside the root of that shift
LEAST_SCALE = 1e-150  # keeps a divisor and its square above zero
# A weight is named if it has this share of the largest part in the directions that fail.
WEAK_SHARE = 0.2
BOUNDLESS_SHARE = 0.01
REWEIGHTINGS = 50  # rounds of the search for the fewest weights to name
LEAST_PART = 1e-9  # a weight's part counts as at least this in that search
ASIDE_ITERATIONS = 200  # for a fit that only looks for what is undetermined


def examine(task: Task[Differentiable], solution: Solution) -> Determination:
    """Apply the test at a solution, in the directions that the constraints leave free."""
    evidence = task.objective.evidence
    assert evidence is not None and solution.point is not None
    problem = task.problem
    spread = task.space.spread[:, None]
    point = solution.point
    if evidence is not task.objective:  # the likelihood only borrows a probability
        point = evidence.at(solution.weights, point)
    log_odds = _trimmed_log_odds(task, solution.weights) if problem.has_outliers else point.log_odds
    if task.space.sensitivity is None:
        ratios, directions = _search(task.space.pinned(solution.weights), log_odds, point.curvature)
    else:
        basis = informative_directions(task, solution)
        images = [each.dense @ (basis / spread) / spread for each in (log_odds, point.curvature)]
        ratios, directions = _ratios(basis, *images)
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


def determination_under(task: Task[Differentiable], solution: Solution) -> Determination:
    """The test for a solution under a prior that the user chose, made at the fit without it."""
    if task.prior.is_uniform:
        return examine(task, solution)
    if not is_dense(task.problem):  # a further fit is costly, and a failure here is one there too
        found = examine(task, solution)
        if not found.passes:
            return found
    uniform = LogDensity.uniform(task.space.support)
    return _examine_under(uniform, task, solution) or examine(task, solution)


def with_undetermined(mode: Mode) -> Mode:
    """The mode with the names of the user's weights that fail the test, and notes on them."""
    task = mode.task
    space = mode.space
    assert mode.determination is not None
    null = space.directions_to_user(space.movable_null)

    def named(directions: Array, share: float) -> Array:
        return _involved(space.directions_to_user(directions), null, share)

    boundless = named(mode.determination.boundless, BOUNDLESS_SHARE)
    uniform = LogDensity.uniform(space.support)
    at_bound = space.movable & ~space.under(uniform).pinned(mode.solution.weights).movable
    if at_bound.any() and is_dense(task.problem) and not space.support.sums_to_one:
        # Only the bound may be keeping these finite.
        low = np.where(space.movable, -np.inf, space.support.low)
        high = np.where(space.movable, np.inf, space.support.high)
        if beyond := _examine_under(uniform.with_bounds(low, high), task, mode.solution):
            boundless |= at_bound & named(beyond.boundless, BOUNDLESS_SHARE)
    weak = named(mode.determination.weak, WEAK_SHARE) | boundless
    names = task.problem.feature_names
    has_prior = not task.prior.is_flat
    notes = remarks.undetermined(
        names, weak, boundless, has_prior, task.likelihood.reads_demonstrations
    )
    undetermined = tuple(names[k] for k in np.flatnonzero(weak))
    return replace(mode, undetermined=undetermined, notes=(*mode.notes, *notes))


def informative_directions(task: Task[Differentiable], solution: Solution) -> Array:
    """(K, F): the directions that the constraints leave free, less the null ones."""
    assert solution.point is not None
    gradient = task.prior.gradient(solution.weights)
    if task.space.support.needs_solver:  # only then is it read, and it may cost a solve
        gradient = gradient + solution.point.gradient
    free = task.space.free_directions(solution.weights, gradient)
    null = within(free, task.space.null)
    return free @ null_space(null.T @ free) if null.size else free


def _examine_under(
    prior: LogDensity, task: Task[Differentiable], near: Solution
) -> Determination | None:
    """The test at a further fit, which leaves no mark on the record. None if that fails."""
    trace = Trace(ASIDE_ITERATIONS, task.trace.report)
    aside = task.again(prior, start=near.weights, restarts=0, first_answer=None, trace=trace)
    evidence = task.objective.evidence
    if evidence is not None and evidence is not task.objective:
        aside = replace(aside, objective=evidence)
    try:
        return examine(aside, solve(aside))
    except SolverError:
        return None


def _trimmed_log_odds(task: Task[Differentiable], weights: Array) -> Symmetric:
    """M for the trimmed features, with behaviour as it is: one more feature holds the outliers."""
    problem = task.problem
    trimmed = problem.trimmed_features.given
    outliers = sp.csr_array(((problem.features.given - trimmed) @ weights)[:, None])
    wider = task.likelihood.objective(problem.replace(features=sp.hstack([trimmed, outliers])))
    assert isinstance(wider, Differentiable) and wider.evidence is not None
    whole = wider.evidence.at(np.append(weights, 1)).log_odds
    return Implicit(
        lambda vectors: (whole @ np.pad(vectors, ((0, 1), (0, 0))))[:-1],
        lambda: whole.dense[:-1, :-1],
    )


def _involved(directions: Array, null: Array, share: float) -> Array:
    """A mask of the weights that take part in these directions, however `null` is added to them."""
    if not directions.size:
        return np.zeros(len(directions), bool)
    directions = directions - null @ (null.T @ directions)
    axes, lengths, _ = np.linalg.svd(directions / np.linalg.norm(directions, axis=0), False)
    directions = axes[:, lengths > INDEPENDENT]
    # Reweighted least squares finds the multiples of `null` that involve the fewest weights.
    for _ in range(REWEIGHTINGS if null.size else 0):
        trust = (LEAST_PART + np.linalg.norm(directions, axis=1, keepdims=True)) ** -0.5
        directions = directions - null @ np.linalg.lstsq(trust * null, trust * directions)[0]
    parts = np.linalg.norm(directions, axis=1)
    return parts >= share * parts.max()


def _ratios(basis: Array, log_odds: Array, fisher: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of M against H, from their products with a basis.

    H may be singular, so it is taken against H + M, where its eigenvalues lie from 0 to 1.
    """
    both = basis.T @ (log_odds + fisher)
    diagonal = both.diagonal().clip(0)
    scale = np.sqrt(diagonal + NO_CURVATURE * diagonal.max(initial=0)) + LEAST_SCALE
    sizes, axes = np.linalg.eigh(both / np.outer(scale, scale))
    kept = sizes > NO_CURVATURE
    whitening = axes[:, kept] / np.sqrt(sizes[kept]) / scale[:, None]
    shares, axes = np.linalg.eigh(whitening.T @ (basis.T @ fisher) @ whitening)
    return (1 - shares) / np.maximum(shares, NO_CURVATURE), basis @ whitening @ axes


def _search(space: WeightSpace, log_odds: Symmetric, fisher: Symmetric) -> tuple[Array, Array]:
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

    def preconditioned(block: Array) -> Array:
        assert inverse is not None
        return space.visible(spread * inverse(spread * block))

    for iterations in SEARCHES:
        with thread_warnings("ignore"):  # only a direction that fails is wanted
            _, block = lobpcg(
                lambda block: in_x(log_odds, block),
                block,
                lambda block: in_x(both, block) + shift * block,
                preconditioned if inverse else None,
                maxiter=iterations,
                tol=SEARCH_ACCURACY * np.sqrt(shift),
            )
        ratios, directions = _ratios(block, in_x(log_odds, block), in_x(fisher, block))
        if (ratios > MAX_RATIO).any():
            break
    return ratios, directions
