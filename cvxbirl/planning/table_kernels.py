"""Compiled loops for many goals or policies at once. Importing this module loads the compiler.

A table has a row for each node, link or entry of the factors, and a column for each goal. The
innermost loop is always over the goals, so it is a vector operation. No library factors many
sparse matrices of one pattern in that way.

The factors are LU of I - γP, whose rows are diagonally dominant and so need no pivoting. L has a
unit diagonal, and U's is stored as its inverse.
"""

import heapq
from typing import Any

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.compiling import compiled
from cvxbirl.planning.width import Network

# Of the factors, by rows: where each starts, the rising columns, and where each diagonal stands.
Pattern = tuple[Array, Array, Array]
# Smaller entries of the factors count as 0. Products of them would be subnormal, which is slow.
NEGLIGIBLE = 1e-100


@compiled
def fill_in(network: Network) -> Pattern:
    """The pattern of the factors. A row takes on the upper part of each row that it eliminates."""
    firsts, _, target = network
    size = len(firsts) - 1
    starts = np.zeros(size + 1, np.uint32)
    diagonal = np.empty(size, np.uint32)
    columns = [0 for _ in range(0)]  # empty, but of a known type
    last_seen_in = np.full(size, -1)
    for row in range(size):
        waiting: list[Any] = [row]
        last_seen_in[row] = row
        for link in range(firsts[row], firsts[row + 1]):
            if last_seen_in[target[link]] != row:
                last_seen_in[target[link]] = row
                heapq.heappush(waiting, np.int64(target[link]))
        while waiting:
            column = heapq.heappop(waiting)
            if column == row:
                diagonal[row] = len(columns)
            columns.append(column)
            if column < row:
                for entry in range(diagonal[column] + 1, starts[column + 1]):
                    if last_seen_in[columns[entry]] != row:
                        last_seen_in[columns[entry]] = row
                        heapq.heappush(waiting, columns[entry])
        starts[row + 1] = len(columns)
    return starts, np.array(columns).astype(np.uint32), diagonal


@compiled
def factor(pattern: Pattern, network: Network, discount: float, chances: Array) -> Array:
    """The table of the factors, from that of the links' probabilities."""
    starts, columns, diagonal = pattern
    firsts, _, target = network
    width = chances.shape[1]
    factors = np.empty((len(columns), width))
    work = np.zeros((len(diagonal), width))  # the row in hand, spread out
    multiple = np.empty(width)
    for row in range(len(diagonal)):
        for goal in range(width):
            work[row, goal] = 1
        for link in range(firsts[row], firsts[row + 1]):
            column = target[link]
            for goal in range(width):
                work[column, goal] -= discount * chances[link, goal]
        for entry in range(starts[row], diagonal[row]):
            earlier = columns[entry]
            pivot = diagonal[earlier]
            for goal in range(width):
                ratio = work[earlier, goal] * factors[pivot, goal]
                multiple[goal] = ratio if ratio < -NEGLIGIBLE else 0
            for goal in range(width):
                factors[entry, goal] = multiple[goal]
                work[earlier, goal] = 0
            for other in range(pivot + np.uint32(1), starts[earlier + 1]):
                column = columns[other]
                for goal in range(width):
                    work[column, goal] -= multiple[goal] * factors[other, goal]
        for entry in range(diagonal[row], starts[row + 1]):
            column = columns[entry]
            for goal in range(width):
                found = work[column, goal]
                factors[entry, goal] = found if abs(found) > NEGLIGIBLE else 0
                work[column, goal] = 0
        pivot = diagonal[row]
        for goal in range(width):
            factors[pivot, goal] = 1 / factors[pivot, goal] if factors[pivot, goal] else np.inf
    return factors


@compiled
def solve(pattern: Pattern, factors: Array, table: Array) -> None:
    """Solve with L and then U, in place."""
    starts, columns, diagonal = pattern
    size, width = table.shape
    total = np.empty(width)
    for row in range(size):
        for goal in range(width):
            total[goal] = table[row, goal]
        for entry in range(starts[row], diagonal[row]):
            column = columns[entry]
            for goal in range(width):
                total[goal] -= factors[entry, goal] * table[column, goal]
        for goal in range(width):
            table[row, goal] = total[goal]
    for row in range(size - 1, -1, -1):
        pivot = diagonal[row]
        for goal in range(width):
            total[goal] = table[row, goal]
        for entry in range(pivot + np.uint32(1), starts[row + 1]):
            column = columns[entry]
            for goal in range(width):
                total[goal] -= factors[entry, goal] * table[column, goal]
        for goal in range(width):
            table[row, goal] = total[goal] * factors[pivot, goal]


@compiled
def solve_transposed(pattern: Pattern, factors: Array, table: Array) -> None:
    """Solve with Uᵀ and then Lᵀ, in place."""
    starts, columns, diagonal = pattern
    size, width = table.shape
    found = np.empty(width)
    for row in range(size):
        pivot = diagonal[row]
        for goal in range(width):
            found[goal] = table[row, goal] * factors[pivot, goal]
        for goal in range(width):
            table[row, goal] = found[goal]
        for entry in range(pivot + np.uint32(1), starts[row + 1]):
            column = columns[entry]
            for goal in range(width):
                table[column, goal] -= factors[entry, goal] * found[goal]
    for row in range(size - 1, -1, -1):
        for goal in range(width):
            found[goal] = table[row, goal]
        for entry in range(starts[row], diagonal[row]):
            column = columns[entry]
            for goal in range(width):
                table[column, goal] -= factors[entry, goal] * found[goal]


@compiled
def log_odds(network: Network, reward: Array, discount: float, values: Array, out: Array) -> Array:
    """Write each link's Q less the best at its source, and return the best less V in each cell.

    V is minus infinity with no route. Where no link has one, the best less V is 0.
    """
    firsts, _, target = network
    width = values.shape[1]
    gains = np.empty(values.shape)
    best = np.empty(width)
    for node in range(len(values)):
        for goal in range(width):
            best[goal] = -np.inf
        for link in range(firsts[node], firsts[node + 1]):
            onto = target[link]
            earned = reward[link]
            for goal in range(width):
                q = earned + discount * values[onto, goal]
                out[link, goal] = q
                best[goal] = q if q > best[goal] else best[goal]
        for goal in range(width):
            acts = best[goal] > -np.inf
            gains[node, goal] = best[goal] - values[node, goal] if acts else 0
            best[goal] = best[goal] if acts else 0
        for link in range(firsts[node], firsts[node + 1]):
            for goal in range(width):
                out[link, goal] -= best[goal]
    return gains


@compiled
def normalise(network: Network, odds: Array) -> Array:
    """Divide the odds of each cell's links by their sum, and return it; 1 where it is 0."""
    firsts = network[0]
    width = odds.shape[1]
    totals = np.zeros((len(firsts) - 1, width))
    inverse = np.empty(width)
    for node in range(len(totals)):
        for link in range(firsts[node], firsts[node + 1]):
            for goal in range(width):
                totals[node, goal] += odds[link, goal]
        for goal in range(width):
            totals[node, goal] = totals[node, goal] if totals[node, goal] != 0 else 1
            inverse[goal] = 1 / totals[node, goal]
        for link in range(firsts[node], firsts[node + 1]):
            for goal in range(width):
                odds[link, goal] *= inverse[goal]
    return totals


@compiled
def shift_flows(
    network: Network, discount: float, chances: Array, visits: Array, feature: Array, slopes: Array
) -> tuple[Array, Array]:
    """How a feature moves the flows at fixed visits, given the slopes of V in it.

    Returns the change on each link over all the goals, and the discounted change in the arrivals
    at each cell.
    """
    _, source, target = network
    shifted = np.empty(len(source))
    arrivals = np.zeros(visits.shape)
    for link in range(len(source)):
        here = source[link]
        there = target[link]
        earned = feature[link]
        total = 0.0
        for goal in range(visits.shape[1]):
            advantage = earned + discount * slopes[there, goal] - slopes[here, goal]
            change = visits[here, goal] * chances[link, goal] * advantage
            arrivals[there, goal] += discount * change
            total += change
        shifted[link] = total
    return shifted, arrivals
