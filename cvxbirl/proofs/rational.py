"""A policy's exact values, by rational solves on one strongly connected block at a time."""

from graphlib import TopologicalSorter

import flint
import numpy as np
from scipy.sparse import csgraph

from cvxbirl.model import graph
from cvxbirl.numerics.arrays import Array
from cvxbirl.proofs.exact import ExactPolicy

MAX_BITS = 380_000  # in one number; the checker reads up to 400,000
MAX_TOTAL_BITS = 400_000_000
MAX_STATES = 200_000


def exact_values(policy: ExactPolicy, wanted: Array, budget: int) -> tuple[Array, int] | None:
    """Numerators and a scale, for the masked states and all that follow them; None elsewhere.

    The whole answer is None if the work would pass that of one dense block of `budget` states.
    """
    mdp, rows = policy.model.mdp, policy.rows
    states = np.flatnonzero(graph.reached(mdp.transitions, policy.given, wanted) & ~mdp.ends)
    links = graph.moves(mdp.transitions, policy.given)[states][:, states]
    count, block_of = csgraph.connected_components(links, connection="strong")
    sizes = np.bincount(block_of).astype(float)
    if len(states) > (MAX_STATES if budget else 0) or (sizes[sizes > 1] ** 3).sum() > budget**3:
        return None
    blocks = np.split(states[np.argsort(block_of, kind="stable")], np.cumsum(sizes[:-1], dtype=int))
    order: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(count), ()))
    for source, target in zip(*(block_of[ends].tolist() for ends in links.nonzero())):
        if source != target:
            order.add(source, target)
    known = dict.fromkeys(mdp.terminal.tolist(), flint.fmpq(0))
    scale, (ahead, behind) = flint.fmpz(1), rows.discount.as_integer_ratio()
    for number in order.static_order():
        place = {state: at for at, state in enumerate(blocks[number].tolist())}
        matrix, right = flint.fmpq_mat(len(place), len(place)), flint.fmpq_mat(len(place), 1)
        for state, at in place.items():
            row = policy.row_of[state]
            matrix[at, at], right[at, 0] = (
                behind * rows.total[row],
                flint.fmpq(rows.paid[row], rows.unit),
            )
            for successor, weight in rows.moves(row):
                if successor in place:
                    matrix[at, place[successor]] -= ahead * weight
                else:
                    right[at, 0] += ahead * weight * known[successor]
        for state, value in zip(place, matrix.solve(right).entries()):
            known[state], scale = value, scale.lcm(value.q)
        if scale.bit_length() > min(MAX_BITS, MAX_TOTAL_BITS // len(states)):
            return None
    values = np.full(mdp.n_states, None, object)
    for state, value in known.items():
        values[state] = int(value.p * (scale // value.q))
    return values, int(scale)
