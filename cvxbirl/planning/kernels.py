"""Compiled loops over the states, for the sweeps that cannot be written as array operations."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from cvxbirl.numerics.arrays import Array, Sparse

Index = np.uint32  # unsigned, so that the loops need no test for negative indices


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile at the first call, and keep the machine code on disk if there is a place for it."""
    # Sums may be reordered, but infinities and NaN keep their meaning.
    options = {"nogil": True, "fastmath": {"contract", "reassoc"}}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # neither the install nor the home folder can be written to
        return numba.njit(function, **options)


def raw(matrix: Sparse) -> tuple[Array, Array, Array]:
    """A CSR matrix as the kernels take it."""
    starts = matrix.indptr.astype(np.int32, copy=False).view(Index)
    return starts, matrix.indices.astype(np.int32, copy=False).view(Index), matrix.data


@compiled
def improve(
    moves: Any,
    reward: Array,
    discount: float,
    values: Array,
    out: Array,
    policy: Array,
    margin: Array,
    backwards: bool,
) -> None:
    """One Bellman sweep into `out`, which is Gauss-Seidel when `out` is `values`.

    The action in `policy` changes only for a gain above `margin`, or rounding makes it cycle.
    """
    starts, successors, chances = moves
    n_states, n_actions = reward.shape
    q = np.empty(n_actions)
    for i in range(n_states):
        state = Index(n_states - 1 - i if backwards else i)
        best = -np.inf
        for a in range(n_actions):
            pair = Index(state * n_actions + a)
            low, high = starts[pair], starts[pair + Index(1)]
            total = 0.0
            for j in range(low, high):
                total += chances[j] * values[successors[j]]
            q[a] = reward[state, a] + discount * total if high > low else -np.inf
            best = max(best, q[a])
        if best > q[policy[state]] + margin[state]:
            policy[state] = q.argmax()
        out[state] = q[policy[state]] if best > -np.inf else values[state]


@compiled
def split(chain: Any, discount: float) -> tuple[Any, Array]:
    """I - γP as D(I - L - U): the rows of L and U interleaved in one CSR matrix, and 1/D."""
    starts, successors, chances = chain
    size = len(starts) - 1
    cuts = np.zeros(2 * size + 1, Index)
    columns, entries = np.empty(len(chances), Index), np.empty(len(chances))
    scale = np.empty(size)
    count = 0
    for state in range(size):
        diagonal = 1.0
        for j in range(starts[state], starts[state + 1]):
            if successors[j] == state:
                diagonal -= discount * chances[j]
        scale[state] = 1 / max(diagonal, 1e-300)
        for upper in range(2):
            for j in range(starts[state], starts[state + 1]):
                if successors[j] > state if upper else successors[j] < state:
                    columns[count] = successors[j]
                    entries[count] = discount * chances[j] * scale[state]
                    count += 1
            cuts[2 * state + 1 + upper] = count
    return (cuts, columns, entries), scale


@compiled
def substitute(parts: Any, right: Array, upper: bool) -> Array:
    """(I - U)⁻¹b or (I - L)⁻¹b."""
    cuts, columns, entries = parts
    size = len(right)
    solution = np.empty(size)
    for i in range(size):
        state = Index(size - 1 - i if upper else i)
        row = Index(2 * state + upper)
        total = right[state]
        for j in range(cuts[row], cuts[row + Index(1)]):
            total += entries[j] * solution[columns[j]]
        solution[state] = total
    return solution
