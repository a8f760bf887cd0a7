"""Compiled loops over the states, for the sweeps that cannot be written as array operations.

Loading the compiler takes longer than solving a small model, so import this module only where a
large one needs it.
"""

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.compiling import Index, Raw, compiled

# A strictly triangular matrix: those three, and apart from them the diagonal next to the main one.
# Substitution then keeps the value just found in a register, which makes it three times as fast.
Triangle = tuple[Array, Array, Array, Array]
SMALLEST_PIVOT = 1e-300  # in place of 0; the residual then shows that the system is singular


@compiled
def sweep(
    moves: Raw,
    reward: Array,
    discount: float,
    states: Array,
    values: Array,
    out: Array,
    policy: Array,
    margin: Array,
    gaps: Array | None,
) -> None:
    """Bellman backups of these states in turn, into `out`: Gauss-Seidel when `out` is `values`.

    The action in `policy` changes only for a gain above `margin`, or rounding makes it cycle.
    `gaps` receives how far each state's best action is ahead of its second best.
    """
    starts, successors, chances = moves
    n_actions = reward.shape[1]
    q = np.empty(n_actions)
    for state in states:
        best = second = -np.inf
        for action in range(n_actions):
            pair = Index(state * n_actions + action)
            low = starts[pair]
            high = starts[pair + Index(1)]
            later = 0.0
            for j in range(low, high):
                later += chances[j] * values[successors[j]]
            q[action] = reward[state, action] + discount * later if high > low else -np.inf
            if gaps is not None:
                second = max(second, min(best, q[action]))
            best = max(best, q[action])
        if best > q[policy[state]] + margin[state]:
            policy[state] = q.argmax()
        out[state] = q[policy[state]] if best > -np.inf else values[state]
        if gaps is not None:
            gaps[state] = best - second if second > -np.inf else np.inf


@compiled
def soft_sweep(moves: Raw, reward: Array, discount: float, states: Array, values: Array) -> None:
    """Soft Bellman backups of these states in turn, in place."""
    starts, successors, chances = moves
    n_actions = reward.shape[1]
    q = np.empty(n_actions)
    for state in states:
        best = -np.inf
        for action in range(n_actions):
            pair = Index(state * n_actions + action)
            low = starts[pair]
            high = starts[pair + Index(1)]
            later = 0.0
            for j in range(low, high):
                later += chances[j] * values[successors[j]]
            q[action] = reward[state, action] + discount * later if high > low else -np.inf
            best = max(best, q[action])
        total = 0.0
        for action in range(n_actions):
            total += np.exp(q[action] - best)
        values[state] = best + np.log(total) if best > -np.inf else 0.0


@compiled
def solve_acyclic(chain: Raw, discount: float, states: Array, x: Array) -> None:
    """Replace x, (S, m), by (I - γP)⁻¹x. `states` has each after all others that it leads to."""
    starts, successors, chances = chain
    for state in states:
        diagonal = 1.0
        for j in range(starts[state], starts[state + Index(1)]):
            successor = successors[j]
            weight = discount * chances[j]
            if successor == state:
                diagonal -= weight
            else:
                for column in range(x.shape[1]):
                    x[state, column] += weight * x[successor, column]
        for column in range(x.shape[1]):
            x[state, column] = x[state, column] / diagonal if diagonal > 0 else np.nan


@compiled
def split(chain: Raw, discount: float) -> tuple[Triangle, Triangle, Array]:
    """I - γP as D(I - L - U): the triangles L and U, and 1/D."""
    starts, successors, chances = chain
    size = len(starts) - 1
    scale = np.empty(size)
    for state in range(size):
        diagonal = 1.0
        for j in range(starts[state], starts[state + 1]):
            if successors[j] == state:
                diagonal -= discount * chances[j]
        scale[state] = 1 / max(diagonal, SMALLEST_PIVOT)
    return _triangle(chain, discount, scale, -1), _triangle(chain, discount, scale, 1), scale


@compiled
def _triangle(chain: Raw, discount: float, scale: Array, side: int) -> Triangle:
    """L if `side` is -1, or U if it is 1: that side of γP, with its rows times `scale`."""
    starts, successors, chances = chain
    cuts = np.zeros(len(starts), Index)
    adjacent = np.zeros(len(scale))
    columns = np.empty(len(chances), Index)
    entries = np.empty(len(chances))
    count = Index(0)
    for state in range(len(scale)):
        for j in range(starts[state], starts[state + 1]):
            distance = side * (successors[j] - state)
            entry = discount * chances[j] * scale[state]
            if distance == 1:
                adjacent[state] += entry
            elif distance > 1:
                columns[count] = successors[j]
                entries[count] = entry
                count = Index(count + 1)
        cuts[state + 1] = count
    return cuts, columns, entries, adjacent


@compiled
def substitute(triangle: Triangle, right: Array, upper: bool) -> Array:
    """(I - U)⁻¹b or (I - L)⁻¹b."""
    cuts, columns, entries, adjacent = triangle
    size = len(right)
    solution = np.empty(size)
    last = 0.0
    for i in range(size):
        state = Index(size - 1 - i if upper else i)
        total = right[state]
        j = np.uint64(cuts[state])
        stop = cuts[state + Index(1)]
        while j < stop:
            total += entries[j] * solution[columns[j]]
            j += np.uint64(1)
        solution[state] = last = total + adjacent[state] * last
    return solution
