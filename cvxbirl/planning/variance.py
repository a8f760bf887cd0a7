"""The matrix Σ amount(s,a) · D(s,a) D(s,a)ᵀ, where D is ∇Q less its mean under a policy.

A softmax's Fisher information, the second derivative of soft values and the mean square change
of the advantages all have this form, with different amounts.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.model import graph
from cvxbirl.model.features import Features
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows
from cvxbirl.numerics.factor import Factoriser, places_for_graph
from cvxbirl.numerics.symmetric import Product, Symmetric, row_blocks
from cvxbirl.planning.gradients import Region, StateRows
from cvxbirl.planning.width import is_narrow, once_per_model, once_per_pattern

NEGLIGIBLE = 1e-12  # a state with less than this share of the largest amount is left out
# The preconditioner's matrix links every two successors of a state. It is not built if the root
# mean square of their number is above this.
MAX_SUCCESSORS = 30


def centred(policy: Array, change: Array) -> Array:
    """Each (n, A, m) change in Q less its mean under the policy: the change in log softmax."""
    return change - policy[:, None, :] @ change


@dataclass(frozen=True, eq=False)
class _Term:
    """One such matrix, summed over the states of `rows`."""

    region: Region
    rows: StateRows
    amounts: Array  # (n, A)
    policy: Array  # (n, A)

    @cached_property
    def dense(self) -> Array:
        """The entries, a block of states at a time if ∇Q is too large to hold whole."""
        features = self.region.features
        (height, n_actions) = self.rows.shape
        size = len(features)
        blocks = row_blocks(height, size, n_actions)
        if len(blocks) == 1:
            return self._sum(self.rows, slice(None))
        weight = np.abs(self.amounts) @ np.ones(n_actions)
        kept = np.flatnonzero(weight > NEGLIGIBLE * weight.max())
        parts = (kept[block] for block in row_blocks(len(kept), size, n_actions))
        sums = (self._sum(StateRows(features, self.rows.states[part]), part) for part in parts)
        return sum(sums, np.zeros((size, size)))

    def _sum(self, rows: StateRows, part: Array | slice) -> Array:
        """The sum over `rows`, which are this part of the states of the term."""
        change = centred(self.policy[part], self.region.q_gradient(rows))
        change = change.reshape(-1, change.shape[2])
        return change.T @ (self.amounts[part].reshape(-1, 1) * change)

    def product_in_q(self, change: Array) -> Array:
        """The term's matrix in Q, applied to (n, A, m) changes."""
        weighted = self.amounts[..., None] * centred(self.policy, change)
        totals = np.ones(self.rows.shape[1]) @ weighted
        return weighted - self.policy[..., None] * totals[:, None]

    @cached_property
    def in_values(self) -> Sparse:
        """The positive part of the term as a matrix in V, for a reward on states alone."""
        moves = self.rows.transitions
        n_actions = self.rows.shape[1]
        means = graph.policy_matrix(self.policy) @ moves
        used = np.flatnonzero(self.amounts > NEGLIGIBLE * np.abs(self.amounts).max())
        root = self.region.features.mdp.discount * np.sqrt(self.amounts.flat[used])
        change = sp.diags_array(root) @ (moves[used] - means[used // n_actions])
        return change.T @ change


@dataclass(frozen=True, eq=False)
class QVariance(Symmetric):
    """A sum of such matrices in one region, (K, K)."""

    region: Region
    terms: tuple[_Term, ...]

    @classmethod
    def of(cls, region: Region, rows: StateRows, amounts: Array, policy: Array) -> "QVariance":
        """For (n, A) amounts and policy at the states of `rows`."""
        return cls(region, (_Term(region, rows, amounts, policy),))

    def __add__(self, other: Symmetric) -> Symmetric:
        if isinstance(other, QVariance) and other.region is self.region:
            return QVariance(self.region, self.terms + other.terms)
        return super().__add__(other)

    @cached_property
    def dense(self) -> Array:
        total = np.sum([term.dense for term in self.terms], axis=0)
        return (total + total.T) / 2

    def __matmul__(self, vectors: Array) -> Array:
        self.region.prepare()
        row_sets = [term.rows for term in self.terms]
        changes = self.region.push_forward(row_sets, vectors)
        slopes = [term.product_in_q(change) for term, change in zip(self.terms, changes)]
        return self.region.pull_back(row_sets, slopes)

    def preconditioner(self, shift: Callable[[], Sparse]) -> Product | None:
        """Products with nearly (self + shift())⁻¹, if there is a weight for each state; else None.

        Then w = LV for L = I - γT^π, and the same matrix in terms of V is sparse enough to factor.
        """
        if not _has_sparse_form(self.region.features):
            return None
        to_weights, from_weights = self.region.system
        matrix = sum((term.in_values for term in self.terms), from_weights @ shift() @ to_weights)
        solve = _factored(self.region.features.mdp, matrix)
        return lambda vectors: to_weights @ solve(from_weights @ vectors)


def _has_sparse_form(features: Features) -> bool:
    """Whether each state has a weight of its own, and the matrix in V has sparse factors."""
    mdp = features.mdp
    given = features.given
    if not features.per_state or given.shape[1] != mdp.n_states:
        return False
    if mdp.n_states > switches.PRECONDITIONED_STATES or not is_narrow(mdp):
        return False
    is_identity = given.count_nonzero() == mdp.n_states and (given.diagonal() == 1).all()
    return is_identity and _has_few_successors(mdp)


@once_per_model
def _has_few_successors(mdp: MDP) -> bool:
    successors = np.diff(graph.moves(mdp.transitions, mdp.available).indptr).astype(float)
    return bool(np.mean(successors**2) <= MAX_SUCCESSORS**2)


def _factored(mdp: MDP, matrix: Sparse) -> Product:
    """Products with the inverse of a matrix in V. It is positive definite but for rounding."""
    if mdp.n_states > switches.SMALL_MODEL:
        with suppress(np.linalg.LinAlgError):
            if solve := _pattern_in_values(mdp).factor(matrix):
                return solve
    return Factoriser()(matrix)


class _PatternInValues:
    """Where a matrix in V can have entries: between any two of a state and its successors."""

    def __init__(self, mdp: MDP) -> None:
        from cvxbirl.numerics.cholesky import Cholesky

        near = graph.moves(mdp.transitions, mdp.available).astype(bool)
        near += sp.eye_array(mdp.n_states, dtype=bool)
        links = (near.T @ near).tocsr()
        self._place = places_for_graph(1.0 * links).astype(int)
        self._order = np.argsort(self._place)
        upper = sp.triu(links[self._order][:, self._order], format="csr").sorted_indices()
        self._keys = entry_rows(upper).astype(int) * mdp.n_states + upper.indices
        self._cholesky = Cholesky(upper)

    def factor(self, matrix: Sparse) -> Product | None:
        """By Cholesky's factors. None if a prior has given the matrix other entries."""
        entries = matrix.tocoo()
        rows = self._place[entries.row]
        columns = self._place[entries.col]
        is_upper = rows <= columns
        keys = (rows * len(self._place) + columns)[is_upper]
        slots = np.searchsorted(self._keys, keys)
        if (self._keys[slots] != keys).any():
            return None
        solve = self._cholesky.factor(np.bincount(slots, entries.data[is_upper], len(self._keys)))

        def product(vectors: Array) -> Array:
            solved = [solve(column[self._order])[self._place] for column in vectors.T]
            return np.column_stack(solved)

        return product


_pattern_in_values = once_per_pattern(_PatternInValues)
