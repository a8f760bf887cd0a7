"""Solves with I - γT^π. No one method wins, so each system picks its own.

A large acyclic model takes one pass. A deterministic system is factored, as is a narrow model that
is small, or whose horizon and right-hand sides would make iterating cost more. The rest try
extrapolated sweeps (fast on random graphs), then BiCGSTAB (fast on grids), a column to each core,
and are factored only if both stall, which on a thin model is after one run. Every iterative answer
is judged by its recomputed residual.
"""

import copy
import threading
from collections.abc import Callable
from functools import cache, cached_property
from itertools import takewhile
from typing import TypeVar

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, bicgstab

from cvxbirl import switches
from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import EPSILON, Array, Sparse, largest, overwrite_rows, with_data
from cvxbirl.numerics.factor import Factoriser, Solve, singular
from cvxbirl.numerics.threads import THREADS, in_threads
from cvxbirl.planning.small import systems
from cvxbirl.planning.width import backward_order, is_narrow, is_thin, once_per_model, width

OnPairs = TypeVar("OnPairs", Array, Sparse)

ACCURACY = 1e-13  # of a solve by default: its residual, as a share of the right side
BEST_ACCURACY = 1e-14  # all that one run of BiCGSTAB can reach
LEAST_RESIDUAL = 16 * EPSILON  # of a computed residual, as a share of the solution
MANY_COLUMNS = 4  # with this many right-hand sides, a solve asks whether factoring would pay
FEW_CHANGES = 0.25  # if at most this share of the actions change, a chain's rows are overwritten
# BiCGSTAB gets as many runs as cost the same as the factors that would then take over, within these
# limits. It gets the most if the factors may not fit in memory.
NARROW_ATTEMPTS = 3
MAX_ATTEMPTS = 40
# The costs that decide whether to factor, in matrix products, as measured on 2-D and 3-D grids. A
# digit from BiCGSTAB takes PRODUCTS_PER_DIGIT times the distance that news must travel. Factors
# take PRODUCTS_PER_WIDTH for each state of a flat model's width, and are credited with serving
# LATER_SOLVES more solves.
PRODUCTS_PER_DIGIT = 0.8
PRODUCTS_PER_WIDTH = 0.65
LATER_SOLVES = 2
PRODUCTS_PER_RUN = 300  # of BiCGSTAB
FLAT_BLOCK = 4  # the most that a 2-D grid's width squared is, over its states

# From a right side and an accuracy: a solution, not yet checked, and whether the steps ran out.
Krylov = Callable[[Array, float], tuple[Array, bool]]

MIXING = 0.75  # two sweeps must cut the residual's span to this share, or BiCGSTAB is quicker
SINGLE_PRECISION = 1e-5  # sweeps to a coarser accuracy than this run in float32, a third faster
RESTART = 60  # steps in one run of BiCGSTAB; after more, its own record of the residual drifts


class Resolvent:
    """(I - γT^π)⁻¹ for one policy, given as (S,) actions or (S, A) probabilities.

    Attributes:
        factoriser: shared between similar policies, so that they reuse one ordering.
        mixes: whether the chain forgets its start fast enough for `extrapolate` to pay.
    """

    def __init__(self, mdp: MDP, policy: Array, factoriser: Factoriser | None = None) -> None:
        self.mdp = mdp
        self.policy = policy
        self.factoriser = factoriser or Factoriser()
        self.mixes = not len(mdp.terminal)  # until extrapolated sweeps prove slow
        self._factors: Solve | None = None
        self._krylov: dict[bool, Krylov] = {}  # by whether the system is transposed

    def __getstate__(self) -> dict[str, object]:
        """Factors and iterative solvers cannot be pickled. The next solve makes them again."""
        return vars(self) | {"_factors": None, "_krylov": {}}

    @cached_property
    def chain(self) -> Sparse:
        """T^π, (S, S)."""
        return self.average(self.mdp.transitions)

    @cached_property
    def is_direct(self) -> bool:
        """Whether even a single right-hand side is solved without iterating."""
        mdp = self.mdp
        if mdp.n_states <= switches.SMALL_MODEL:
            if mdp.n_states <= switches.TINY_MODEL or mdp.discount == 1 or is_narrow(mdp):
                return True
        elif backward_order(mdp) is not None or (mdp.discount == 1 and _always_factors(mdp)):
            return True
        return self.chain.nnz <= mdp.n_states  # with one move from each state, nothing fills in

    @property
    def factors_cheaply(self) -> bool:
        """Whether the factors are sure to fit in memory."""
        return self.mdp.n_states <= switches.SMALL_MODEL or is_narrow(self.mdp)

    @cached_property
    def _pairs(self) -> Array:
        """The flat pair that each state takes, for a policy of actions."""
        return np.arange(0, self.mdp.available.size, self.mdp.n_actions) + self.policy

    @cached_property
    def _mixture(self) -> Sparse:
        """E^π, (S, S*A), for a policy of probabilities."""
        return graph.policy_matrix(self.policy)

    def average(self, on_pairs: OnPairs) -> OnPairs:
        """E^π x, for a vector or matrix with a row for each pair."""
        return self._mixture @ on_pairs if self.policy.ndim == 2 else on_pairs[self._pairs]

    def values(self, reward: Array) -> Array:
        """V^π, (S,), for a reward on pairs."""
        return self.solve(self.average(reward.ravel()))

    def steps(self, accuracy: float) -> Array:
        """(S,): the expected discounted number of states that an episode visits, its last included.

        At discount 1 this bounds how far a solve magnifies errors. A system that is singular in
        double precision shows as entries that are huge, negative or NaN.
        """
        return self.solve(np.ones(self.mdp.n_states), accuracy=accuracy)

    def occupancy(self, start: Array, accuracy: float = ACCURACY) -> Array:
        """Discounted visits to each pair, (S, A), from any weights on the states."""
        visits = self.solve(start, transpose=True, accuracy=accuracy) * ~self.mdp.ends
        if self.policy.ndim == 2:
            return visits[:, None] * self.policy
        occupancy = np.zeros(self.mdp.shape)
        occupancy.ravel()[self._pairs] = visits
        return occupancy

    def pull_back(self, slope: Array, accuracy: float = ACCURACY) -> Array:
        """A gradient in Q^π, (S, A), as a gradient in the reward: slopeᵀ(I - γTE^π)⁻¹."""
        arrivals = self.mdp.discount * (_transposed(self.mdp) @ slope.ravel())
        return slope + self.occupancy(arrivals, accuracy)

    def factor(self) -> Solve:
        """The function that solves by factors, made now if need be. Every later solve uses it."""
        mdp = self.mdp
        if self._factors is not None:
            return self._factors
        if mdp.n_states <= switches.SMALL_MODEL:
            self._factors = systems(mdp).factor(self.policy)
        elif (order := backward_order(mdp)) is not None:
            self._factors = _substitution(self.chain, mdp.discount, order)
        else:
            identity = sp.eye_array(mdp.n_states, format="csr")
            self._factors = self.factoriser(identity - mdp.discount * self.chain)
        return self._factors

    def prepare(self, columns: int, accuracy: float = ACCURACY) -> None:
        """So many right-hand sides will follow: factor now, if that is quicker than iterating."""
        if self.is_direct or (
            self.factors_cheaply and _factoring_pays(self.mdp, columns, accuracy)
        ):
            self.factor()

    def solve(self, right: Array, transpose: bool = False, accuracy: float = ACCURACY) -> Array:
        """(I - γT^π)⁻¹ or its transpose, times an (S,) or (S, m) right side.

        The residual is at most `accuracy` times the right side, or else is only rounding.
        """
        if right.ndim == 2 and right.shape[1] >= MANY_COLUMNS:
            self.prepare(right.shape[1], accuracy)
        solution = None
        if not (self._factors or self.is_direct):
            iterate = self._iterate if right.ndim == 1 else self._iterate_columns
            solution = iterate(right, transpose, accuracy)
        return self.factor()(right, transpose) if solution is None else solution

    def should_factor_after(self, attempts: int) -> bool:
        """Whether so many runs of BiCGSTAB have cost as much as factors that fit in memory."""
        if attempts < NARROW_ATTEMPTS or not self.factors_cheaply:
            return False
        is_small = self.mdp.n_states <= switches.SMALL_MODEL
        return is_small or attempts * PRODUCTS_PER_RUN >= _factoring_cost(self.mdp)

    def borrowed(self) -> "Resolvent":
        """A copy that shares the factors, and whose solves leave this one as it is."""
        if self.is_direct:
            self.factor()
        other = Resolvent(self.mdp, self.policy, self.factoriser)
        vars(other).update(vars(self))  # copy.copy would drop the factors, as pickling does
        other.factoriser = copy.copy(self.factoriser)
        return other

    def switched(self, actions: Array) -> "Resolvent":
        """The resolvent of other (S,) actions.

        It may take over this one's chain, so use this one no more.
        """
        other = Resolvent(self.mdp, actions.copy())
        other.mixes = self.mixes
        changed = np.flatnonzero(actions != self.policy)
        if not len(changed):
            return self
        # Where iterating stalled on a thin model, it would stall again under the next policy.
        keeps_factoring = self._factors is not None and not self.is_direct and is_thin(self.mdp)
        if len(changed) <= FEW_CHANGES * len(actions) and self.mdp.n_states > switches.SMALL_MODEL:
            rows = self.mdp.transitions[other._pairs[changed]]
            if overwrite_rows(self.chain, changed, rows):
                other.chain = self.chain
        if keeps_factoring:
            other.factor()
        return other

    def extrapolate(self, right: Array, span: float) -> Array | None:
        """A solution whose residual spans so little. None if the states mix too slowly."""
        solution = _extrapolate(self.chain, self.mdp.discount, right, span) if self.mixes else None
        self.mixes = solution is not None
        return solution

    @np.errstate(all="ignore")  # a breakdown shows in the residual
    def _iterate(self, right: Array, transpose: bool, accuracy: float) -> Array | None:
        """One solution, by sweeps and then runs of BiCGSTAB. None if factors must take over."""
        chain = self.chain.T if transpose else self.chain
        discount = self.mdp.discount
        target = accuracy * largest(right)
        solution = None if transpose else self.extrapolate(right, target)
        if solution is None:
            solution = np.zeros(len(right))
            residual = right
        else:
            residual = right - solution + discount * (chain @ solution)
        for attempt in range(MAX_ATTEMPTS):
            size = largest(residual)
            if size <= target + LEAST_RESIDUAL * largest(solution):
                return solution
            if not np.isfinite(size) or self.should_factor_after(attempt):
                break
            if transpose not in self._krylov:
                self._krylov[transpose] = _bicgstab_solver(self.chain, discount, transpose)
            run = self._krylov[transpose]
            # BiCGSTAB's tests for a breakdown are absolute, so give it a residual of unit size.
            step, was_cut_short = run(residual / size, max(target / size, BEST_ACCURACY))
            if was_cut_short and is_thin(self.mdp):  # its factors cost less than another run
                break
            solution += size * step
            residual = right - solution + discount * (chain @ solution)
        return None

    def _iterate_columns(self, right: Array, transpose: bool, accuracy: float) -> Array | None:
        """`_iterate` for each column, in threads. None as soon as one column stalls."""
        solution = np.empty(right.shape, order="F")
        stalled = threading.Event()

        def iterate(columns: Array) -> None:
            for column in takewhile(lambda _: not stalled.is_set(), columns):
                found = self._iterate(right[:, column].copy(), transpose, accuracy)
                if found is None:
                    stalled.set()
                else:
                    solution[:, column] = found

        threads = THREADS if len(right) >= switches.THREADED_STATES else 1
        in_threads(iterate, np.array_split(np.arange(right.shape[1]), threads))
        return None if stalled.is_set() else solution


def _factoring_pays(mdp: MDP, columns: int, accuracy: float) -> bool:
    """Whether factors are quicker than iterating."""
    if mdp.n_states <= switches.SMALL_MODEL:
        return True
    # News travels across the model, or as far as a random walk gets within the horizon.
    distance = mdp.n_states / max(width(mdp), 1)
    if mdp.discount < 1:
        distance = min(distance, (1 - mdp.discount) ** -0.5)
    threads = min(THREADS, 2) if mdp.n_states >= switches.THREADED_STATES else 1
    digits = -np.log10(accuracy) * (columns / threads + LATER_SOLVES)
    return bool(PRODUCTS_PER_DIGIT * distance * digits > _factoring_cost(mdp))


def _always_factors(mdp: MDP) -> bool:
    """Whether factors fit in memory, and pay even for one right-hand side."""
    return is_narrow(mdp) and _factoring_pays(mdp, 1, ACCURACY)


def _factoring_cost(mdp: MDP) -> float:
    """In matrix products. Unless the model is flat, the factors' dense block takes the most."""
    block = width(mdp) ** 2 / mdp.n_states  # its entries for each state
    return PRODUCTS_PER_WIDTH * width(mdp) * (1 + max(block - FLAT_BLOCK, 0))


@once_per_model
def _transposed(mdp: MDP) -> sp.csc_array:
    """A view of Tᵀ, which on a small model takes longer to make than to multiply by."""
    return mdp.transitions.T


def _substitution(chain: Sparse, discount: float, order: Array) -> Solve:
    """The solver of an acyclic chain, whose system is triangular in the backward order."""
    from cvxbirl.numerics.compiling import raw
    from cvxbirl.planning.kernels import solve_acyclic

    @cache
    def triangle(transpose: bool) -> tuple[Sparse, Array]:
        return (chain.T.tocsr(), order[::-1].copy()) if transpose else (chain, order)

    def solve(right: Array, transpose: bool = False) -> Array:
        matrix, states = triangle(transpose)
        solution = np.array(right, float, order="C")
        solve_acyclic(raw(matrix), discount, states, solution.reshape(len(solution), -1))
        if np.isnan(solution).any() and np.isfinite(right).all():
            raise singular()
        return solution

    return solve


def _extrapolate(chain: Sparse, discount: float, right: Array, span: float) -> Array | None:
    """Nearly (I - γP)⁻¹b, or None if the states mix too slowly for this way to pay.

    It sums Σ (γP)^k b until a term's entries span at most `span`. The rest of the terms are nearly
    constant, and are added in closed form. The rows of P must sum to 1.
    """
    low = right.min()
    high = right.max()
    centre = (low + high) / 2
    scale = high - low or 1.0
    precision = np.float32 if span > SINGLE_PRECISION * scale else np.float64
    step = with_data(chain, np.multiply(chain.data, discount, dtype=precision))
    term = ((right - centre) / scale).astype(precision)
    total = term.copy()
    current = np.ptp(term)
    while current > span / scale:
        for _ in range(2):
            term = step @ term
            total += term
        before = current
        current = np.ptp(term)
        if not current < MIXING * before:
            return None
    rest = float(term.max() + term.min()) / 2 * discount
    return np.multiply(total, scale, dtype=float) + (centre + scale * rest) / (1 - discount)


def _bicgstab_solver(chain: Sparse, discount: float, transposed: bool) -> Krylov:
    """A solver by BiCGSTAB, with a symmetric Gauss-Seidel preconditioner on a large model."""

    def run(apply: Callable[[Array], Array], right: Array, accuracy: float) -> tuple[Array, bool]:
        operator = LinearOperator(chain.shape, apply, dtype=float)
        # Started at zero, BiCGSTAB breaks down on the sparse right sides of occupancies.
        start = right if transposed else None
        solution, status = bicgstab(operator, right, start, rtol=accuracy / 2, maxiter=RESTART)
        return solution, status > 0

    matrix = chain.T.tocsr() if transposed else chain
    if chain.shape[0] <= switches.SMALL_MODEL:
        return lambda right, accuracy: run(lambda x: x - discount * (matrix @ x), right, accuracy)
    from cvxbirl.numerics.compiling import raw
    from cvxbirl.planning.kernels import split, substitute

    lower, upper, scale = split(raw(matrix), discount)

    def preconditioned(vector: Array) -> Array:
        # Eisenstat's form of (I - L)⁻¹(I - L - U)(I - U)⁻¹ reads each entry once.
        product = substitute(upper, vector, True)
        product += substitute(lower, vector - product, False)
        return product

    def solve(right: Array, accuracy: float) -> tuple[Array, bool]:
        middle, was_cut_short = run(
            preconditioned, substitute(lower, right * scale, False), accuracy
        )
        return substitute(upper, middle, True), was_cut_short

    return solve
