"""Expected visits by eliminating states, with no subtraction (Grassmann, Taksar and Heyman 1985).

A state is removed by sending whatever enters it straight on to where it would go. Its pivot is the
sum of its chances of leaving, not 1 less its chance of staying, so the digits are kept however
long the chain takes to stop. Every number is held as its logarithm, since the chance of climbing
a long queue against its drift is far below the smallest float. An ordinary solve is much quicker.

While the moves are sparse, each round removes many states with no move between them. The rest are
removed from a dense table. The visits then come from undoing the removals in reverse.
"""

from typing import NamedTuple

import numpy as np

from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, ranges, run_starts

DENSE = 0.03  # the rest go into a dense table once this share of all possible moves are present
BLOCK = 48  # states of that table whose paths are added up in one product of matrices
FLOAT_SPAN = 650  # a product whose logarithm lies within this keeps its digits as a float
# The search gives up past MAX_ENTRIES moves held in one round, or MAX_WORK handled in all, which
# takes a few minutes.
MAX_ENTRIES = 20_000_000
MAX_WORK = 2_000_000_000


class _Moves(NamedTuple):
    """Moves between different states, in order of source and then of target."""

    source: Array
    target: Array
    log: Array  # of the chance

    def where(self, chosen: Array) -> "_Moves":
        return _Moves(self.source[chosen], self.target[chosen], self.log[chosen])


def log_visits(moves: Sparse, stopping: Array, start: Array) -> Array | None:
    """log(start·(I - moves)⁻¹), given each state's chance of stopping. None if out of reach.

    No state may move to itself.
    """
    # Two more states are never removed: the next to last leads to the starts, the last is the stop.
    size = len(start)
    starts = np.flatnonzero(start)
    stops = np.flatnonzero(stopping)
    remaining = _merged(
        _Moves(
            np.concatenate([entry_rows(moves), stops, np.full(len(starts), size)]),
            np.concatenate([moves.indices, np.full(len(stops), size + 1), starts]),
            np.log(np.concatenate([moves.data, stopping[stops], start[starts]])),
        ),
        size + 2,
    )
    size += 2
    rounds = []
    work = 0
    generator = np.random.default_rng(0)
    while size > BLOCK and (len(remaining.log) < DENSE * size**2 or size**2 > MAX_ENTRIES):
        gone = _apart(remaining, size, generator)
        exits = np.bincount(remaining.source, minlength=size)
        entrances = np.bincount(remaining.target, minlength=size)
        entries = len(remaining.log) + (exits * entrances)[gone].sum()
        work += entries
        if entries > MAX_ENTRIES or work > MAX_WORK:
            return None
        remaining, into = _without(remaining, gone)
        rounds.append((gone, into))
        size -= int(gone.sum())
    visits = _dense(remaining, size, MAX_WORK - work)
    if visits is None:
        return None
    for gone, into in reversed(rounds):
        later = visits
        visits = np.full(len(gone), -np.inf)
        visits[~gone] = later
        np.logaddexp.at(visits, into.target, visits[into.source] + into.log)
    return visits[:-2]


def _apart(moves: _Moves, size: int, generator: np.random.Generator) -> Array:
    """A mask of states with no move between them: those with fewer links than any neighbour."""
    source, target, _ = moves
    rank = np.bincount(source, minlength=size) + np.bincount(target, minlength=size)
    rank = rank + generator.random(size)
    rank[-2:] = np.inf
    chosen = np.isfinite(rank)
    chosen[np.where(rank[source] > rank[target], source, target)] = False
    return chosen


def _without(moves: _Moves, gone: Array) -> tuple[_Moves, _Moves]:
    """The moves among the other states, renumbered, and those into the removed ones.

    The latter are divided by their targets' pivots, so they give visits for each visit.
    """
    leaves = gone[moves.source]
    enters = gone[moves.target]
    out = moves.where(leaves)
    into = moves.where(enters)
    pivots = np.full(len(gone), -np.inf)
    np.logaddexp.at(pivots, out.source, out.log)
    into = into._replace(log=into.log - pivots[into.target])
    # Each move in, followed by each move out.
    counts = np.bincount(out.source, minlength=len(gone))
    repeats = counts[into.target]
    first_out = np.cumsum(counts) - counts
    second = ranges(first_out[into.target], repeats)
    through = _Moves(
        np.repeat(into.source, repeats),
        out.target[second],
        np.repeat(into.log, repeats) + out.log[second],
    )
    parts = moves.where(~(leaves | enters)), through.where(through.source != through.target)
    source, target, log = map(np.concatenate, zip(*parts))
    number = np.cumsum(~gone) - 1
    return _merged(_Moves(number[source], number[target], log), len(gone)), into


def _merged(moves: _Moves, size: int) -> _Moves:
    """In order, with the moves that join the same two states added up."""
    keys = moves.source * size + moves.target
    order = np.argsort(keys, kind="stable")
    firsts = run_starts(keys[order])
    kept = order[firsts]
    sums = np.logaddexp.reduceat(moves.log[order], firsts)
    return _Moves(moves.source[kept], moves.target[kept], sums)


def _dense(moves: _Moves, size: int, budget: float) -> Array | None:
    """The logarithm of each state's visits, by removing a block of states at a time."""
    table = np.full((size, size), -np.inf)
    table[moves.source, moves.target] = moves.log
    for begin in range(0, size - 2, BLOCK):
        end = min(begin + BLOCK, size - 2)
        for k in range(begin, end):  # its row and column, after the removals before it in the block
            _add_paths(
                table[k : k + 1, k + 1 :], table[k : k + 1, begin:k], table[begin:k, k + 1 :]
            )
            _add_paths(
                table[k + 1 :, k : k + 1], table[k + 1 :, begin:k], table[begin:k, k : k + 1]
            )
            table[k + 1 :, k] -= np.logaddexp.reduce(table[k, k + 1 :])
        budget -= _add_paths(table[end:, end:], table[end:, begin:end], table[begin:end, end:])
        if budget < 0:
            return None
    visits = np.full(size, -np.inf)
    visits[-2] = 0
    for k in reversed(range(size - 2)):
        visits[k] = np.logaddexp.reduce(visits[k + 1 :] + table[k + 1 :, k])
    return visits


@np.errstate(divide="ignore")  # the logarithm of no chance
def _add_paths(table: Array, into: Array, onward: Array) -> int:
    """table += into·onward, all as logarithms. Returns the number of entries worked on."""
    rows = np.flatnonzero(np.isfinite(into).any(axis=1))
    columns = np.flatnonzero(np.isfinite(onward).any(axis=0))
    linked = np.ix_(rows, columns)
    into = into[rows]
    onward = onward[:, columns]
    spans = [np.abs(part).max(initial=0, where=np.isfinite(part)) for part in (into, onward)]
    work = len(rows) * len(columns)
    if sum(spans) < FLOAT_SPAN:
        paths = np.log(np.exp(into) @ np.exp(onward))
    else:
        paths = np.full((len(rows), len(columns)), -np.inf)
        for column, row in zip(into.T, onward):
            np.logaddexp(paths, column[:, None] + row, out=paths)
        work *= len(onward)
    table[linked] = np.logaddexp(table[linked], paths)
    return work
