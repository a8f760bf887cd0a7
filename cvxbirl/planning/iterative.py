"""Iterative solves of (I - γP)x = b, for a policy's (S, S) chain P or its transpose."""

from collections.abc import Callable

import numpy as np
from scipy.sparse.linalg import LinearOperator, bicgstab

from cvxbirl import switches
from cvxbirl.numerics.arrays import Array, Sparse, with_data

Krylov = Callable[[Array, float], Array]  # (right side, accuracy) -> a solution, not yet checked

MIXING = 0.75  # two sweeps must cut the residual's span to this share, or BiCGSTAB is quicker
SINGLE_PRECISION = 1e-5  # sweeps to a coarser accuracy than this run in float32, a third faster
RESTART = 60  # steps of BiCGSTAB, after which its own record of the residual has drifted


def extrapolate(chain: Sparse, discount: float, right: Array, span: float) -> Array | None:
    """Sum Σ (γP)^k b until a term spans so little, and the rest, nearly constant, in closed form.

    The rows of P must sum to 1. None if the states mix too slowly for this to pay.
    """
    low, high = right.min(), right.max()
    centre, scale = (low + high) / 2, high - low or 1.0
    precision = np.float32 if span > SINGLE_PRECISION * scale else np.float64
    step = with_data(chain, np.multiply(chain.data, discount, dtype=precision))
    term = ((right - centre) / scale).astype(precision)
    total, current = term.copy(), np.ptp(term)
    while current > span / scale:
        for _ in range(2):
            term = step @ term
            total += term
        before, current = current, np.ptp(term)
        if not current < MIXING * before:
            return None
    rest = float(term.max() + term.min()) / 2 * discount
    return np.multiply(total, scale, dtype=float) + (centre + scale * rest) / (1 - discount)


def krylov(chain: Sparse, discount: float, transposed: bool) -> Krylov:
    """BiCGSTAB, with a symmetric Gauss-Seidel preconditioner on a large model."""

    def run(apply: Callable[[Array], Array], right: Array, accuracy: float) -> Array:
        operator = LinearOperator(chain.shape, apply, dtype=float)
        # Started at zero, BiCGSTAB breaks down on the sparse right sides of occupancies.
        start = right if transposed else None
        return bicgstab(operator, right, start, rtol=accuracy / 2, maxiter=RESTART)[0]

    matrix = chain.T.tocsr() if transposed else chain
    if chain.shape[0] <= switches.SMALL_MODEL:
        return lambda right, accuracy: run(lambda x: x - discount * (matrix @ x), right, accuracy)
    from cvxbirl.planning.kernels import raw, split, substitute

    lower, upper, scale = split(raw(matrix), discount)

    def preconditioned(vector: Array) -> Array:
        # Eisenstat's form of (I - L)⁻¹(I - L - U)(I - U)⁻¹ reads each entry once.
        product = substitute(upper, vector, True)
        product += substitute(lower, vector - product, False)
        return product

    def solve(right: Array, accuracy: float) -> Array:
        middle = run(preconditioned, substitute(lower, right * scale, False), accuracy)
        return substitute(upper, middle, True)

    return solve
