"""Outcomes of an action, estimated by shrinking each state's counts toward a pooled distribution.

    P(s' | s, a) = (n(s, a, s') + κ pool(s' | s, a)) / (n(s, a) + κ)

The pool is the action's next states, the state's next states, or the action's increments. For each
action, the pool and the strength κ are those with the best leave-one-out likelihood. A pair with
no observation takes the pool that best predicts whole pairs left out: single steps cannot tell the
pools apart if each seen pair predicts itself. Counts and pools are sparse (S, S) matrices.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.noise import ShrunkTable
from cvxbirl.numerics.arrays import Array, Sparse, compressed, entry_rows, scaled_rows

OFF_GRID = -1  # the coordinates of a state that has no place in the order
STRENGTHS = (0.0, *2.0 ** np.arange(-4, 21))  # from the pair's own counts alone to the pool alone
# Log-likelihoods per step tie if they agree to so many decimals. Then the earlier pool and the
# weaker strength win.
DIGITS = 9
NO_COUNT = 1e-9  # what rounding may leave of a count that is taken from itself
# A pool keeps its commonest outcomes: as many as fit in POOL_ENTRIES, and at least POOL_WIDTH.
POOL_ENTRIES = 250_000
POOL_WIDTH = 16
EDGE_ROUNDS = 20  # of expectation-maximisation, for increments that the grid's edge cut short

ACTION_POOL = "the action's next states"
STATE_POOL = "the state's next states"
INCREMENT_POOL = "the action's increments"
POOLS = (ACTION_POOL, STATE_POOL, INCREMENT_POOL)


@dataclass(frozen=True)
class Shrunk:
    """One action's outcomes, as rows that are yet to be divided by their sums."""

    outcomes: Sparse
    pool: str
    strength: float
    unseen_pool: str


def shrunk_table(
    moves: Sparse, offered: Array, live: Array, grids: Sequence[Array]
) -> tuple[ShrunkTable, dict[int, str]]:
    """The (S*A, S) outcomes of every action, and each action's pool in words.

    Args:
        moves: (S*A, S) observed steps.
        offered: (S, A) mask of the available pairs.
        live: as for `shrink`.
        grids: likewise.
    """
    n_states, n_actions = offered.shape
    steps = moves.tocoo()
    state, action = np.divmod(steps.row, n_actions)

    def counts(mask: Array) -> Sparse:
        entries = steps.data[mask], (state[mask], steps.col[mask])
        return sp.csr_array(entries, shape=(n_states, n_states))

    all_counts = counts(np.ones(steps.nnz, bool))
    entries = []
    pools = {}
    strength = np.zeros(offered.shape)
    pooling = np.zeros(offered.shape, int)
    for own in np.flatnonzero(offered.any(axis=0)).tolist():
        observed = counts((action == own) & offered[state, own])
        shrunk = shrink(observed, all_counts, offered[:, own], live, grids)
        block = shrunk.outcomes.tocoo()
        entries.append((block.data, block.row.astype(np.int64) * n_actions + own, block.col))
        strength[:, own] = shrunk.strength
        pooling[:, own] = POOLS.index(shrunk.unseen_pool)
        pooling[np.diff(observed.indptr) > 0, own] = POOLS.index(shrunk.pool)
        evidence = f"strength {shrunk.strength:.7g}" if observed.nnz else "no outcome was seen"
        pools[own] = f"{shrunk.pool} ({evidence})"
        if shrunk.unseen_pool != shrunk.pool:
            pools[own] += f", but {shrunk.unseen_pool} where it was never seen"
    if not entries:
        raise InputError("demonstrations: every decision is in a terminal state. Check `terminal`.")
    data, rows, columns = map(np.concatenate, zip(*entries))
    outcomes = compressed(sp.csr_array((data, (rows, columns)), shape=moves.shape))
    outcomes.data /= outcomes.sum(axis=1)[entry_rows(outcomes)]
    return ShrunkTable(outcomes, strength.ravel(), _kinds(outcomes, grids), pooling.ravel()), pools


def _kinds(outcomes: Sparse, grids: Sequence[Array]) -> Array:
    """For each of POOLS, a number for the pooled count that each stored outcome adds to."""
    n_states = outcomes.shape[1]
    n_actions = outcomes.shape[0] // n_states
    state, action = np.divmod(entry_rows(outcomes).astype(np.int64), n_actions)
    successor = outcomes.indices.astype(np.int64)
    kinds = [successor * n_actions + action, state * n_states + successor]
    if grids:
        kinds.append(_increments(grids[0], state, action, successor) * n_actions + action)
    return np.array(kinds)


def _increments(grid: Array, state: Array, action: Array, successor: Array) -> Array:
    """A number for the increment of each move.

    A move off the grid is known by its destination instead. So is one that ends at the grid's edge
    where a longer increment of its action would too, since it stands for several.
    """
    jumps = (grid[state, 0] == OFF_GRID) | (grid[successor, 0] == OFF_GRID)
    steps = np.where(jumps[:, None], 0, grid[successor] - grid[state])
    by_action = pd.DataFrame(steps).groupby(action)
    at_top = (grid[successor] == grid.max(axis=0)) & (steps < by_action.transform("max").to_numpy())
    at_bottom = (grid[successor] == 0) & (steps > by_action.transform("min").to_numpy())
    # On a grid twice as wide, the difference of two places' numbers tells the increment.
    place = np.ravel_multi_index(tuple(grid.clip(0).T), 2 * grid.max(axis=0) + 1)
    by_destination = jumps | (at_top | at_bottom).any(axis=1)
    return np.where(by_destination, place.max() + 1 + successor, place[successor] - place[state])


def shrink(
    counts: Sparse, all_counts: Sparse, offered: Array, live: Array, grids: Sequence[Array]
) -> Shrunk:
    """Estimate one action's outcomes in the states that offer it.

    Args:
        counts: (S, S) observed moves under this action.
        all_counts: the same under all actions together.
        offered: (S,) mask of the states where the action is available.
        live: (S,) mask of the states that can be entered.
        grids: (S, D) coordinates, one array for each way to order the states.
    """
    pools = list(_pools(counts, all_counts, np.flatnonzero(offered), live, grids))
    # In this order, the pool for unseen pairs also wins a tie for the seen ones.
    pools.sort(key=lambda named: -round(_unseen_score(counts, named[1]), DIGITS))
    fits = [(*best_strength(counts, pool), name, pool) for name, pool in pools]
    _, strength, name, pool = max(fits, key=lambda fit: round(fit[0], DIGITS))
    seen = counts.sum(axis=1) > 0
    outcomes = counts + scaled_rows(pool, seen * _ratio(strength, pool.sum(axis=1), 0))
    for _, stand_in in pools:  # a pool may have nothing for a state, as for one never left
        outcomes = outcomes + scaled_rows(stand_in, outcomes.sum(axis=1) == 0)
    return Shrunk(outcomes, name, strength, pools[0][0] if (offered & ~seen).any() else name)


def _pools(
    counts: Sparse, all_counts: Sparse, sources: Array, live: Array, grids: Sequence[Array]
) -> Iterator[tuple[str, Sparse]]:
    """Each pool, as counts in the rows of `sources`."""
    size = len(live)
    width = max(POOL_WIDTH, POOL_ENTRIES // len(sources))
    by_state = STATE_POOL, scaled_rows(all_counts, np.isin(np.arange(size), sources))
    if not counts.nnz:  # only the other actions can stand in for this one
        yield from (by_state, (ACTION_POOL, _arrival_pool(all_counts, sources, live, width)))
        return
    yield from ((ACTION_POOL, _arrival_pool(counts, sources, live, width)), by_state)
    for grid in grids:
        yield INCREMENT_POOL, _increment_pool(counts, sources, live, grid, width)


def _arrival_pool(counts: Sparse, sources: Array, live: Array, width: int) -> Sparse:
    arrivals = counts.sum(axis=0)
    common = _commonest(arrivals, width)
    return _spread(sources, np.tile(common, (len(sources), 1)), arrivals[common], live)


def _increment_pool(counts: Sparse, sources: Array, live: Array, grid: Array, width: int) -> Sparse:
    """Each source moves by the observed increments. A move off the grid keeps its destination."""
    source = entry_rows(counts)
    destination = counts.indices
    jumps = (grid[destination, 0] == OFF_GRID) | (grid[source, 0] == OFF_GRID)
    increments = np.where(jumps[:, None], 0, grid[destination] - grid[source])
    moves = np.column_stack([np.where(jumps, destination, OFF_GRID), increments])
    moves, kind = np.unique(moves, axis=0, return_inverse=True)
    frequency = np.bincount(kind.ravel(), counts.data)
    common = _commonest(frequency, width)
    landing = _landings(grid, sources, moves[common])
    frequency = frequency[common]
    # At the edge several increments end in one state, so they share such an observation.
    explains = sp.csr_array(landing[np.searchsorted(sources, source)] == destination[:, None])
    for _ in range(EDGE_ROUNDS):
        expected = explains @ frequency
        frequency = frequency * ((counts.data / np.where(expected > 0, expected, 1)) @ explains)
    return _spread(sources, landing, frequency, live)


def _landings(grid: Array, sources: Array, moves: Array) -> Array:
    """The state that each move leads to from each source; OFF_GRID where there is none."""
    placed = np.flatnonzero(grid[:, 0] != OFF_GRID)
    shape = grid.max(axis=0) + 1
    cells = pd.Index(np.ravel_multi_index(tuple(grid[placed].T), shape))
    moved = np.moveaxis(grid[sources, None] + moves[:, 1:], -1, 0)
    found = cells.get_indexer(np.ravel_multi_index(tuple(moved), shape, mode="clip").ravel())
    found = found.reshape(len(sources), len(moves))
    landing = np.where((found >= 0) & (grid[sources, :1] != OFF_GRID), placed[found], OFF_GRID)
    return np.where(moves[:, 0] == OFF_GRID, landing, moves[:, 0])


def best_strength(counts: Sparse, pool: Sparse) -> tuple[float, float]:
    """The best mean log-probability of a step that is left out of the counts and pool; and κ."""
    if not counts.nnz:
        return 0.0, 0.0
    source = entry_rows(counts)
    observed = counts.data
    one = np.minimum(observed, 1)
    own = observed - one
    own_total = counts.sum(axis=1)[source] - one
    pooled = _ratio((pool[source, counts.indices] - one).clip(0), pool.sum(axis=1)[source] - one, 0)
    chances = (_ratio(own + k * pooled, own_total + k, pooled) for k in STRENGTHS)
    scores = np.array([_score(counts, chance, observed) for chance in chances])
    return scores.max(), float(STRENGTHS[np.argmax(scores.round(DIGITS))])


def _unseen_score(counts: Sparse, pool: Sparse) -> float:
    """The mean log-probability of a pair's steps when all of them are left out of the pool."""
    if not counts.nnz:
        return 0.0
    source = entry_rows(counts)
    own_total = counts.sum(axis=1)[source]
    others = (pool[source, counts.indices] - counts.data).clip(0)
    chances = _ratio(others, pool.sum(axis=1)[source] - own_total, 0)
    return _score(counts, chances, counts.data / own_total)


def _score(counts: Sparse, chances: Array, weights: Array) -> float:
    # An outcome that nothing else predicts costs as much as a blind guess, made once in the log.
    surprise = 1 / (counts.shape[0] * (counts.data.sum() + 1))
    return float(np.average(np.log(chances + surprise), weights=weights))


def _ratio(part: Array | float, total: Array, otherwise: Array | float) -> Array:
    return np.where(total > NO_COUNT, part / np.maximum(total, NO_COUNT), otherwise)


def _commonest(frequency: Array, width: int) -> Array:
    return np.argsort(-frequency, kind="stable")[: min(width, np.count_nonzero(frequency))]


def _spread(sources: Array, landing: Array, frequency: Array, live: Array) -> Sparse:
    """Counts: source i reaches `landing[i, k]`, if it can be entered, `frequency[k]` times."""
    row, move = np.nonzero((landing != OFF_GRID) & live[landing])
    entries = frequency[move], (sources[row], landing[row, move])
    return sp.csr_array(entries, shape=(len(live), len(live)))
