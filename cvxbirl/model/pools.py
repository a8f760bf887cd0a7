"""Outcomes of an action, estimated by shrinking each state's counts toward a pooled distribution.

    P(s' | s, a) = (n(s, a, s') + κ pool(s' | s, a)) / (n(s, a) + κ)

The pool is the action's next states, the state's next states, or the action's increments. For each
action, the pool and the strength κ are those with the best leave-one-out likelihood. A pair with
no observation takes the pool that best predicts whole pairs left out: single steps cannot tell the
pools apart if each seen pair predicts itself. Counts and pools are sparse (S, S) matrices.

An expert's log is mostly its good moves, and the pairs that lean on a pool are the moves that it
avoids. So the well-observed pairs must not speak for them:

- In an action's pool, a step *votes* with the weight (1 + κ) / (n(s, a) + κ), which is its pair's
  precision per step. Steps count alike if pairs are alike (κ is large), and else pairs do.
- Leaving out steps tunes κ to the well-observed pairs, and at κ = 0 one step would make its outcome
  certain. So a *thin* pair takes the unseen pairs' pool, with at least `_thin_strength`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.noise import ShrunkTable
from cvxbirl.numerics.arrays import Array, Sparse, compressed, entry_rows, scaled_rows

OFF_GRID = -1  # the coordinates of a state that has no place in the order
THIN = 5  # a pair with fewer observations than this is thinly observed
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
    """One action's outcomes, as rows that are yet to be divided by their sums.

    Attributes:
        strength: (S,), each row's κ.
        pooling: (S,), each row's index in POOLS.
        votes: (S,), the weight of each row's steps in the action's pools.
        words: the pools and strengths, for a note.
    """

    outcomes: Sparse
    strength: Array
    pooling: Array
    votes: Array
    words: str


@dataclass(frozen=True)
class _Pool:
    """A way to pool. `of` makes it from an action's counts, in the rows that offer the action."""

    name: str
    of: Callable[[Sparse], Sparse]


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
    votes = np.ones(offered.shape)
    for own in np.flatnonzero(offered.any(axis=0)).tolist():
        observed = counts((action == own) & offered[state, own])
        shrunk = shrink(observed, all_counts, offered[:, own], live, grids)
        block = shrunk.outcomes.tocoo()
        entries.append((block.data, block.row.astype(np.int64) * n_actions + own, block.col))
        strength[:, own] = shrunk.strength
        pooling[:, own] = shrunk.pooling
        votes[:, own] = shrunk.votes
        pools[own] = shrunk.words
    if not entries:
        raise InputError("demonstrations: every decision is in a terminal state. Check `terminal`.")
    data, rows, columns = map(np.concatenate, zip(*entries))
    outcomes = compressed(sp.csr_array((data, (rows, columns)), shape=moves.shape))
    outcomes.data /= outcomes.sum(axis=1)[entry_rows(outcomes)]
    kinds = _kinds(outcomes, grids)
    by_cell = np.tile(votes.ravel()[entry_rows(outcomes)], (len(kinds), 1))
    by_cell[POOLS.index(STATE_POOL)] = 1
    return ShrunkTable(outcomes, strength.ravel(), kinds, pooling.ravel(), by_cell), pools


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
    ways = _pools(counts, all_counts, np.flatnonzero(offered), live, grids)
    plain = {way: way.of(counts) for way in ways}
    # In this order, the pool for unseen pairs also wins a tie for the seen ones.
    ways.sort(key=lambda way: -round(_unseen_score(counts, plain[way]), DIGITS))
    fits = [(*best_strength(counts, plain[way]), way) for way in ways]
    _, strength, best = max(fits, key=lambda fit: round(fit[0], DIGITS))
    for_unseen = ways[0]

    steps = counts.sum(axis=1)
    for_thin = max(strength, _thin_strength(counts))
    is_thin = (steps < THIN) & (for_thin > strength)
    strengths = np.where(is_thin, for_thin, strength)
    takes_best = (steps > 0) & ~is_thin
    votes = _ratio(1 + for_thin, steps + for_thin, 1)
    pools = plain | {way: way.of(scaled_rows(counts, votes)) for way in {best, for_unseen}}

    outcomes = counts
    for way, rows in (best, takes_best), (for_unseen, (steps > 0) & is_thin):
        amounts = rows * _ratio(strengths, pools[way].sum(axis=1), 0)
        outcomes = outcomes + scaled_rows(pools[way], amounts)
    for way in ways:  # a pool may have nothing for a state, as for one never left
        outcomes = outcomes + scaled_rows(pools[way], outcomes.sum(axis=1) == 0)

    evidence = f"strength {strength:.7g}" if counts.nnz else "no outcome was seen"
    words = f"{best.name} ({evidence})"
    if (offered & is_thin).any():
        other = "" if for_unseen.name == best.name else f"{for_unseen.name} at "
        words += f", but {other}strength {for_thin:.2g} where it was seen under {THIN} times"
    elif (offered & ~takes_best).any() and for_unseen.name != best.name:
        words += f", but {for_unseen.name} where it was never seen"
    pooling = np.where(takes_best, POOLS.index(best.name), POOLS.index(for_unseen.name))
    return Shrunk(outcomes, strengths, pooling, votes, words)


def _thin_strength(counts: Sparse) -> float:
    """The κ under which one step foretells the next as well as in the mean pair; at most 1.

    Two steps of a pair agree with the chance ρ = 1 / (1 + κ) under a Dirichlet prior, or more if
    its pool is narrow. So κ is at least (1 - ρ) / ρ, which is 0 if outcomes never vary.
    """
    steps = counts.sum(axis=1)[entry_rows(counts)]
    repeated = steps >= 2
    if not repeated.any():
        return 0.0
    observed, steps = counts.data[repeated], steps[repeated]
    agreement = np.average((observed - 1).clip(0) / (steps - 1), weights=observed / steps)
    return float(1 / max(agreement, 1 / 2) - 1)


def _pools(
    counts: Sparse, all_counts: Sparse, sources: Array, live: Array, grids: Sequence[Array]
) -> list[_Pool]:
    """Those that may serve an action with these counts, which the states `sources` offer."""
    width = max(POOL_WIDTH, POOL_ENTRIES // len(sources))
    arrivals = partial(_arrival_pool, sources=sources, live=live, width=width)
    increments = partial(_increment_pool, sources=sources, live=live, width=width)
    is_source = np.isin(np.arange(len(live)), sources)
    by_state = _Pool(STATE_POOL, lambda _: scaled_rows(all_counts, is_source))
    if not counts.nnz:  # only the other actions can stand in for this one
        return [by_state, _Pool(ACTION_POOL, lambda _: arrivals(all_counts))]
    by_grid = [_Pool(INCREMENT_POOL, partial(increments, grid=grid)) for grid in grids]
    return [_Pool(ACTION_POOL, arrivals), by_state, *by_grid]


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
