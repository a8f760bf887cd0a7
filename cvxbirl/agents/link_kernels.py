"""Compiled loops for route choice on large networks. Importing this module loads the compiler.

A table is (S, goals) with its rows contiguous, so each loop over the goals is a vector operation.
That makes a solve for 64 goals some fifteen times as fast as 64 solves by SuperLU.
"""

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.kernels import Raw, compiled


@compiled
def substitute(triangle: Raw, table: Array, upper: bool) -> None:
    """Solve with a triangular matrix, in place."""
    starts, columns, entries = triangle
    size, width = table.shape
    for count in range(size):
        row = size - 1 - count if upper else count
        pivot = 1.0
        for entry in range(starts[row], starts[row + 1]):
            column = columns[entry]
            factor = entries[entry]
            if column == row:
                pivot = factor
                continue
            for goal in range(width):
                table[row, goal] -= factor * table[column, goal]
        if pivot != 1:
            inverse = 1 / pivot
            for goal in range(width):
                table[row, goal] *= inverse


@compiled
def multiply(matrix: Raw, table: Array) -> Array:
    """matrix @ table."""
    starts, columns, entries = matrix
    product = np.empty(table.shape)
    width = table.shape[1]
    for row in range(len(table)):
        for goal in range(width):
            product[row, goal] = 0
        for entry in range(starts[row], starts[row + 1]):
            column = columns[entry]
            factor = entries[entry]
            if factor != 0:
                for goal in range(width):
                    product[row, goal] += factor * table[column, goal]
    return product


@compiled
def link_products(source: Array, target: Array, left: Array, right: Array) -> Array:
    """left[source]·right[target] for each link."""
    products = np.empty(len(source))
    for link in range(len(source)):
        here = source[link]
        there = target[link]
        total = 0.0
        for goal in range(left.shape[1]):
            total += left[here, goal] * right[there, goal]
        products[link] = total
    return products


@compiled
def walk(
    policy: Raw, starts: Array, horizon: int, most: int, generator: np.random.Generator
) -> Array:
    """Rows of (trip, step, link), until all trips end or there are more than `most` rows.

    `policy` has a row for each state, with its links' targets and probabilities. The draws are
    those of `planning.sampling.simulate`, so a seed gives the same trips at any size of model.
    """
    firsts, target, chances = policy
    running = [(trip, np.int64(state)) for trip, state in enumerate(starts)]
    log = [(0, 0, 0) for _ in range(0)]  # empty, but of a known type
    for step in range(horizon):
        if not running or len(log) > most:
            break
        moved = running[:0]
        for trip, state in running:
            draw = generator.random()
            chosen = 0
            for link in range(firsts[state], firsts[state + 1]):
                if chances[link] > 0 and draw >= 0:
                    draw = draw - chances[link]
                    chosen = int(link)
            log.append((trip, step, chosen))
            next_node = np.int64(target[chosen])
            if firsts[next_node] < firsts[next_node + 1]:
                moved.append((trip, next_node))
        generator.random(len(running))  # the draws of the moves, which are certain
        running = moved
    return np.array(log).reshape(-1, 3)
