"""Features that a double can work with: the same rewards, in better coordinates.

A date such as 20220701 beside a constant differs from a multiple of it only in the eighth digit,
and a Hessian, which squares that, cannot tell them apart. So such a feature is replaced by its
residual on the others, and the weights are changed back afterwards: w = basis·(the new weights).
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.fitting.identification import Identification, identify
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.optimise.density import LogDensity

FAR_OFF = 1e3  # a feature is centred if its values lie this many ranges from zero
NEARLY_DEPENDENT = 1e-4  # the share of a feature's advantages that the others cannot match


@dataclass(frozen=True, eq=False)
class Conditioned:
    problem: Problem
    identification: Identification
    original: Identification  # in the user's weights
    basis: Array | None = None  # (K, K); None if the weights are the user's

    def weights(self, own: Array) -> Array:
        """The user's weights, for (K,) or (K, m) new ones."""
        return own if self.basis is None else self.basis @ own

    def start(self, weights: Array) -> Array:
        return weights if self.basis is None else np.linalg.solve(self.basis, weights)

    def directions(self, own: Array) -> Array:
        """An orthonormal basis in the user's x, for the span of (K, D) directions in the new x."""
        moved = self.weights(own / self.identification.spread[:, None])
        moved *= self.original.spread[:, None]
        if not moved.size:
            return moved
        # With a new basis, independent directions can differ in the eighth digit only.
        cutoff = 1e-6 if self.basis is None else 1e-13
        return scipy.linalg.orth(moved / np.linalg.norm(moved, axis=0), cutoff)

    def density(self, user: LogDensity) -> LogDensity:
        """The same prior, on the new weights."""
        return user if self.basis is None else user.in_basis(self.basis)


def as_given(problem: Problem) -> Conditioned:
    identification = identify(problem)
    return Conditioned(problem, identification, identification)


def condition(problem: Problem, prior: LogDensity, ignores_constant: bool) -> Conditioned:
    if ignores_constant and not problem.mdp.ends.any():
        problem = _centred(problem)
    given = as_given(problem)
    # A Laplace prior has no such change of variables, and keeps a huge constant away itself.
    basis = None if prior.absolute.any() else _basis(given.identification)
    if basis is None:
        return given
    problem = _with_features(problem, problem.features.given @ sp.csr_array(basis))
    return Conditioned(problem, identify(problem), given.identification, basis)


def _centred(problem: Problem) -> Problem:
    matrix, available = problem.features.matrix, problem.mdp.available.ravel()
    full = np.flatnonzero(np.bincount(matrix.indices, minlength=matrix.shape[1]) == available.sum())
    if not len(full):
        return problem
    values, offsets = matrix[:, full].toarray()[available], np.zeros(matrix.shape[1])
    ranges = np.ptp(values, axis=0)
    offsets[full] = values[0] * ((np.abs(values[0]) > FAR_OFF * ranges) & (ranges > 0))
    if not offsets.any():
        return problem
    shift = sp.csr_array(1.0 * available[:, None]) @ sp.csr_array(offsets[None])
    return _with_features(problem, matrix - shift)


def _basis(identification: Identification) -> Array | None:
    if identification.root is None or len(identification.spread) > switches.DENSE_WEIGHTS:
        return None
    size, spread = len(identification.spread), identification.spread
    triangle, order = scipy.linalg.qr(identification.root, mode="r", pivoting=True)
    rank = size - identification.null.shape[1]
    dependent = np.flatnonzero(np.abs(triangle.diagonal()[:rank]) < NEARLY_DEPENDENT)
    basis = np.eye(size)
    for k in dependent:
        matched = scipy.linalg.solve_triangular(triangle[:k, :k], triangle[:k, k])
        basis[order[:k], order[k]] = -matched * spread[order[k]] / spread[order[:k]]
    return basis if len(dependent) else None


def _with_features(problem: Problem, matrix: Sparse) -> Problem:
    return problem.replace(features=matrix, feature_names=problem.feature_names)
