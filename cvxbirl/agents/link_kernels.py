"""Compiled loops for route choice on large networks. Importing this module loads the compiler.

A table is (S, goals) with its rows contiguous, so each loop over the goals is a vector operation.
That makes a solve for 64 goals some fifteen times as fast as 64 solves by SuperLU.
"""

import heapq

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.compiling import Raw, compiled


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


@compiled
def add_cheapest_routes(
    network: tuple[Array, Array, Array],
    cost: Array,
    surcharges: Raw,
    least: Array,
    is_end: Array,
    trips: tuple[Array, Array, Array],
    flows: Array,
) -> float:
    """Add some trips' cheapest routes to `flows`, by A*, and return the surcharges that they pay.

    Args:
        network: `firsts`, `source` and `target` of `Links`.
        surcharges: a CSR matrix of what each trip pays on each link, beyond `cost`.
        least: the least cost from each node to an end, with no surcharges. Every trip has a route.
        trips: their rows of that matrix, their first nodes, and how many there are of each.
    """
    firsts, source, target = network
    starts, charged, charges = surcharges
    rows, origins, counts = trips
    surcharge = np.zeros(len(cost))
    via = np.empty(len(least), np.int64)
    paid = 0.0
    for trip in range(len(rows)):
        entries = slice(starts[rows[trip]], starts[rows[trip] + 1])
        surcharge[charged[entries]] = charges[entries]
        spent = np.full(len(least), np.inf)
        is_settled = np.zeros(len(least), np.bool_)
        node = np.int64(origins[trip])
        spent[node] = 0
        frontier = [(least[node], node)]
        while not is_end[node]:
            node = heapq.heappop(frontier)[1]
            if is_settled[node]:
                continue
            is_settled[node] = True
            for link in range(firsts[node], firsts[node + 1]):
                onto = np.int64(target[link])
                total = spent[node] + cost[link] + surcharge[link]
                if total < spent[onto] and not is_settled[onto]:
                    spent[onto] = total
                    via[onto] = link
                    heapq.heappush(frontier, (total + least[onto], onto))
        while node != origins[trip]:
            flows[via[node]] += counts[trip]
            paid += counts[trip] * surcharge[via[node]]
            node = np.int64(source[via[node]])
        surcharge[charged[entries]] = 0
    return paid


@compiled
def sweep_least_costs(
    network: tuple[Array, Array, Array], cost: Array, order: Array, least: Array, most: int
) -> bool:
    """Lower `least` by Bellman-Ford sweeps over the nodes in this order. Whether it settled.

    It starts at 0 for the ends and infinite elsewhere. If nodes come in the order of their least
    costs, one sweep is enough, and the second only shows that.
    """
    firsts, _, target = network
    for _ in range(most):
        has_changed = False
        for node in order:
            best = least[node]
            for link in range(firsts[node], firsts[node + 1]):
                best = min(best, cost[link] + least[target[link]])
            has_changed |= best < least[node]
            least[node] = best
        if not has_changed:
            return True
    return False
