"""A policy's exact values, by rational solves on one strongly connected block at a time."""

from collections.abc import Iterator
from graphlib import TopologicalSorter

import flint
import numpy as np
from scipy.sparse import csgraph

from cvxbirl.model import graph
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.proofs.exact import ExactPolicy

MAX_BITS = 380_000  # in one number; the checker reads up to 400,000
MAX_TOTAL_BITS = 400_000_000  # in all the numbers: 100 MB of the certificate
MAX_STATES = 200_000  # each takes a pass through Python, even in a block of its own


def exact_values(policy: ExactPolicy, wanted: Array, budget: int) -> tuple[Array, int] | None:
    """Numerators and a scale, for the masked states and all that follow them; None elsewhere.

    The whole answer is None if the work would pass that of one dense block of `budget` states.
    """
    mdp = policy.model.mdp
    states = np.flatnonzero(graph.reached(mdp.transitions, policy.given, wanted) & ~mdp.ends)
    if len(states) > (MAX_STATES if budget else 0):
        return None
    blocks = _blocks(graph.moves(mdp.transitions, policy.given)[states][:, states])
    if sum(len(block) ** 3 for block in blocks if len(block) > 1) > budget**3:
        return None
    known = dict.fromkeys(mdp.terminal.tolist(), flint.fmpq(0))
    scale = flint.fmpz(1)
    for block in blocks:
        for state, value in _solve_block(policy, states[block].tolist(), known):
            known[state] = value
            scale = scale.lcm(value.q)
        if scale.bit_length() > min(MAX_BITS, MAX_TOTAL_BITS // len(states)):
            return None
    values = np.full(mdp.n_states, None, object)
    for state, value in known.items():
        values[state] = int(value.p * (scale // value.q))
    return values, int(scale)


def _blocks(links: Sparse) -> list[Array]:
    """The strongly connected blocks of a graph, each after all those that it leads to."""
    count, block_of = csgraph.connected_components(links, connection="strong")
    members = np.split(np.argsort(block_of, kind="stable"), np.cumsum(np.bincount(block_of))[:-1])
    order: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(count), ()))
    for source, target in zip(*(block_of[ends].tolist() for ends in links.nonzero())):
        if source != target:
            order.add(source, target)
    return [members[block] for block in order.static_order()]


def _solve_block(
    policy: ExactPolicy, states: list[int], known: dict[int, flint.fmpq]
) -> Iterator[tuple[int, flint.fmpq]]:
    """Solve V = R^π + γT^π V on these states, given V wherever else they lead.

    Each equation is multiplied by its row's total and γ's denominator, to make the matrix whole.
    """
    rows = policy.rows
    place = {state: at for at, state in enumerate(states)}
    numerator, denominator = rows.discount.as_integer_ratio()
    matrix = flint.fmpq_mat(len(states), len(states))
    right = flint.fmpq_mat(len(states), 1)
    for state, at in place.items():
        row = policy.row_of[state]
        matrix[at, at] = denominator * rows.total[row]
        right[at, 0] = flint.fmpq(rows.paid[row], rows.unit)
        for successor, weight in rows.moves(row):
            if successor in place:
                matrix[at, place[successor]] -= numerator * weight
            else:
                right[at, 0] += numerator * weight * known[successor]
    return zip(states, matrix.solve(right).entries())
