"""Rows of a log that an environment's automatic reset has written, and that are no moves.

A vector environment resets by itself. Either the step after an ending ignores its action, and leads
from the last state to a new start; or the ending's own row gives that start as its next state. Both
leave one unbroken chain, in which each episode seems to begin where the one before it stopped.
"""

import numpy as np

from cvxbirl.files.tables import Table
from cvxbirl.numerics.arrays import Array, first

MAX_ENVIRONMENTS = 256  # whose rows may take turns in the log
SAMPLE = 5000  # rows that show how many do
LEAST_CHAINED = 0.9  # share of the endings; the logs of several runs may follow each other
COINCIDENCE = 1e-4  # the chain is believed if chance would make it less often than this


def refuse_resets(table: Table, state: Array, action: Array, arrival: Array, ends: Array) -> None:
    """Refuse a log whose episodes go on from where the last one ended.

    Args:
        state: each row's state, in the table's order.
        action: its action, or -1.
        arrival: its next state, or -1.
        ends: whether it is marked as terminated or truncated.
    """
    stride = _environments(state, arrival)
    rows = np.flatnonzero(ends[:-stride] & (arrival[:-stride] >= 0) & (action[stride:] >= 0))
    chained = state[rows + stride] == arrival[rows]
    if not chained.any() or chained.mean() < LEAST_CHAINED:
        return
    rows = rows[chained]
    # Episodes may well stop where the first one began, if they get there by an ordinary move.
    pair = state * (action.max() + 2) + action
    move = pair * (arrival.max() + 2) + arrival
    odd_move = np.isin(pair[rows], pair[~ends]) & ~np.isin(move[rows], move[~ends])
    telling = rows[(arrival[rows] != state[0]) | odd_move]
    frequency = np.bincount(state) / len(state)
    if np.log(frequency[arrival[telling]]).sum() < np.log(COINCIDENCE):
        raise table.error(
            telling[0] + stride,
            f"the episode starts where the one before it ended, as {len(rows):,} do. An automatic "
            "reset writes such rows, which are no moves. If the step after each ending only "
            "resets, delete those rows. If an ending's next state is the new start, put the final "
            "observation there. If the episodes do go on, clear their flags.",
        )


def _environments(state: Array, arrival: Array) -> int:
    """How many rows further down a row's next state most often stands."""
    state = state[:SAMPLE]
    arrival = arrival[:SAMPLE]
    strides = range(1, min(MAX_ENVIRONMENTS, len(state) // 2) + 1)
    links = np.array([np.sum(state[stride:] == arrival[:-stride]) for stride in strides])
    return first(links == links.max()) + 1 if len(links) else 1
