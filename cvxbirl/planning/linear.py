"""Solves with I - γT^π. No one method wins, so each system picks its own.

Small and deterministic systems are factored, as is a narrow model at discount 1 or with many
right-hand sides. The rest try extrapolated sweeps (fast on random graphs), then BiCGSTAB with a
Gauss-Seidel preconditioner (fast on grids), and are factored only if both stall. Every iterative
answer is judged by its recomputed residual.
"""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, bicgstab

from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import EPSILON, Array, Sparse
from cvxbirl.numerics.factor import Factoriser, Solve
from cvxbirl.planning.width import is_narrow

SMALL = 1500  # states; up to here a factorisation costs less than iterating


class Resolvent:
    """(I - γT^π)⁻¹ for one policy, given as (S,) actions or (S, A) probabilities."""

    def __init__(self, mdp: MDP, policy: Array, factoriser: Factoriser | None = None) -> None:
        self.mdp, self.policy = mdp, policy
        self.chain = self.average(mdp.transitions)
        self.factoriser = factoriser or Factoriser()
        self._factors: Solve | None = None
        self._splits: dict[bool, Any] = {}
        self.mixes = not len(mdp.terminal)  # until extrapolated sweeps prove slow

    @cached_property
    def _picker(self) -> Any:
        if self.policy.ndim == 2:
            return graph.mixture(self.policy)
        return np.arange(self.mdp.n_states) * self.mdp.n_actions + self.policy

    def average(self, on_pairs: Any) -> Any:
        """E^π x, for a vector or matrix with a row for each pair."""
        return self._picker @ on_pairs if self.policy.ndim == 2 else on_pairs[self._picker]

    def values(self, reward: Array) -> Array:
        """V^π, (S,), for a reward on pairs."""
        return self.solve(self.average(reward.ravel()))

    def jacobian(self, features: Sparse, accuracy: float = 1e-13) -> Array:
        """∇V^π, (S, K): the value of each feature."""
        return self.solve(self.average(features).toarray(), accuracy=accuracy)

    def occupancy(self, start: Array, accuracy: float = 1e-13) -> Array:
        """Discounted visits to each pair, (S, A), from any weights on the states."""
        visits = self.solve(start, transpose=True, accuracy=accuracy) * ~self.mdp.ends
        if self.policy.ndim == 2:
            return visits[:, None] * self.policy
        occupancy = np.zeros(self.mdp.shape)
        occupancy.ravel()[self._picker] = visits
        return occupancy

    def pull_back(self, slope: Array, accuracy: float = 1e-13) -> Array:
        """A gradient in Q^π, (S, A), as a gradient in the reward: slopeᵀ(I - γTE^π)⁻¹."""
        arrivals = self.mdp.discount * (slope.ravel() @ self.mdp.transitions)
        return slope + self.occupancy(arrivals, accuracy)

    def factor(self) -> Solve:
        """Factor now; every later solve uses the factors."""
        if self._factors is None:
            identity = sp.eye_array(self.mdp.n_states, format="csr")
            self._factors = self.factoriser(identity - self.mdp.discount * self.chain)
        return self._factors

    def solve(self, right: Array, transpose: bool = False, accuracy: float = 1e-13) -> Array:
        """For (S,) or (S, m), to a residual of `accuracy` times the right side, or rounding."""
        size = self.mdp.n_states
        costly = self.mdp.discount == 1 or (right.ndim == 2 and right.shape[1] >= 4)
        cheap = self._factors or size <= SMALL or self.chain.nnz <= size
        if cheap or (costly and is_narrow(self.mdp)):
            return self.factor()(right, transpose)
        if right.ndim == 2:
            return np.column_stack([self.solve(column, transpose, accuracy) for column in right.T])
        with np.errstate(all="ignore"):  # a breakdown shows in the residual
            solution = self._iterate(right, transpose, accuracy)
        return self.factor()(right, transpose) if solution is None else solution

    def extrapolate(self, right: Array, span: float) -> Array | None:
        """Sweep until the residual spans so little, then sum its constant part in closed form.

        None if the states mix too slowly for that to pay.
        """
        solution, residual, current = np.zeros(len(right)), right, np.ptp(right)
        while self.mixes and current > span:
            for _ in range(2):
                solution += residual
                residual = self.chain @ residual
                residual *= self.mdp.discount
            before, current = current, np.ptp(residual)
            self.mixes = current < 0.75 * before
        if not self.mixes:
            return None
        middle = (residual.max() + residual.min()) / 2
        return solution + residual + middle * self.mdp.discount / (1 - self.mdp.discount)

    def _iterate(self, right: Array, transpose: bool, accuracy: float) -> Array | None:
        chain, discount = self.chain.T if transpose else self.chain, self.mdp.discount
        target = accuracy * _largest(right)
        solution = None if transpose else self.extrapolate(right, target)
        residual = right
        for attempt in range(40):
            if solution is None:
                solution = np.zeros(len(right))
            else:
                residual = right - solution + discount * (chain @ solution)
            size = _largest(residual)
            if size <= target + 16 * EPSILON * _largest(solution):
                return solution
            if not np.isfinite(size) or (attempt == 3 and is_narrow(self.mdp)):
                break
            solution += size * self._krylov(residual / size, transpose, max(target / size, 1e-14))
        return None

    def _krylov(self, right: Array, transpose: bool, accuracy: float) -> Array:
        from cvxbirl.planning import kernels  # small models never pay for loading the compiler

        if transpose not in self._splits:
            starts, successors, chances = kernels.raw(
                self.chain.T.tocsr() if transpose else self.chain
            )
            self._splits[transpose] = kernels.split(
                (starts, successors, chances), self.mdp.discount
            )
        parts, scale = self._splits[transpose]

        def apply(vector: Array) -> Array:
            # Eisenstat's form of (I - L)⁻¹(I - L - U)(I - U)⁻¹ reads each entry once.
            upper = kernels.substitute(parts, vector, True)
            return upper + kernels.substitute(parts, vector - upper, False)

        operator = LinearOperator(self.chain.shape, apply, dtype=float)
        lower = kernels.substitute(parts, right * scale, False)
        # Started at zero, BiCGSTAB breaks down on the sparse right sides of occupancies.
        middle, _ = bicgstab(
            operator, lower, lower if transpose else None, rtol=accuracy / 2, maxiter=60
        )
        return kernels.substitute(parts, middle, True)


def _largest(vector: Array) -> float:
    return max(vector.max(), -vector.min())
