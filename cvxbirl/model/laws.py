"""A panel's transitions, as a product of one law for each column of the state.

    P(s' | s, a) = Π_c P_c(s'_c | parents of c)

Each law is a table, estimated in two stages. The first has a row for each level of the column and
each choice, so far as those are parents, and is shrunk toward a pool as `pools` or `tilting`
describes. If there are further parents, each combination that was seen has a row of its own, shrunk
toward the first stage's. No pool averages the choice's effect away, since that is the incentive.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp

from cvxbirl.model.noise import ShrunkTable
from cvxbirl.model.parents import Moves, Parents
from cvxbirl.model.pools import POOL_WIDTH, best_strength, shrunk_table
from cvxbirl.model.tilting import tilted, with_seen_drift
from cvxbirl.numerics.arrays import NONE, Array, Sparse, compressed, entry_rows
from cvxbirl.numerics.contingency import representatives

# The product of several laws may reach nearly every cell from every other. Past about so many
# moves in all, each pair keeps an evenly spread sample of its own.
MAX_MOVES = 2_000_000
GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples, modulo 1, are the most evenly spread

Variables: TypeAlias = Callable[[int], Array]  # from a variable's number to its level in each case


@dataclass(frozen=True, eq=False)
class Law:
    """The probabilities of one column's next level.

    Attributes:
        table: a row for each choice and level of the first stage, and then one for each context.
        parents: the variables that it depends on.
        first_stage: those of them that are the choice or the column itself.
        sizes: the number of levels of every variable.
        pools: for each choice of the first stage, what it was shrunk toward, in words.
        contexts: the combinations of all the parents that have rows of their own, by `_index`.
    """

    table: ShrunkTable
    parents: Parents
    first_stage: Parents
    sizes: tuple[int, ...]
    pools: dict[int, str]
    contexts: pd.Index | None = None

    @property
    def is_certain(self) -> bool:
        return bool((self.table.probabilities.data == 1).all())

    def rows(self, variables: Variables) -> Array:
        """The table's row for each case."""
        shared = _index(variables, self.first_stage, self.sizes)
        if self.contexts is None:
            return shared
        own = self.contexts.get_indexer(_index(variables, self.parents, self.sizes))
        return np.where(own < 0, shared, len(self.table.strength) - len(self.contexts) + own)


@dataclass(frozen=True, eq=False)
class Product:
    """The outcomes of some pairs, as a list of entries. Those at one place add up.

    Attributes:
        pair: for each entry, which of the pairs it belongs to.
        successor: the state that it leads to.
        chance: its probability.
        cells: for each law, the cell of its table that is a factor of each entry.
        is_sampled: whether the entries are only a sample of the outcomes.
    """

    pair: Array
    successor: Array
    chance: Array
    cells: list[Array]
    is_sampled: bool = False


def estimate_law(moves: Moves, column: int, parents: Parents, sizes: tuple[int, ...]) -> Law:
    """The law of a column. `sizes` has the number of levels of every variable."""
    size = sizes[column]
    if moves.never_changes(column) and (column in parents or not len(moves.counts)):
        stays = compressed(sp.eye_array(size))  # also at the levels that were never left
        table = ShrunkTable(stays, np.zeros(size), np.zeros((0, size), int), np.full(size, NONE))
        return Law(table, parents, (column,), sizes, {})
    law = _tilted_stage(moves, column, parents, sizes) or _first_stage(
        moves, column, parents, sizes
    )
    return law if len(law.first_stage) == len(parents) else _second_stage(law, moves, column)


def product(laws: Sequence[Law], state: Array, action: Array) -> Product:
    """The outcomes of the pairs with these states and actions, one column after another."""
    shape = laws[0].sizes[: len(laws)]
    now = [*np.unravel_index(state, shape), action]
    width = max(POOL_WIDTH, MAX_MOVES // max(len(state), 1))
    # Until the last column has moved, a successor is a place in the grid of those that have.
    made = Product(np.arange(len(state)), np.zeros(len(state), np.int64), np.ones(len(state)), [])

    def variables(number: int) -> Array:
        if number < len(now):
            return now[number][made.pair]
        return np.unravel_index(made.successor, shape[: len(made.cells)])[number - len(now)]

    for law, size in zip(laws, shape):
        table = law.table.probabilities
        rows = law.rows(variables)
        draws = np.diff(table.indptr)[rows]
        is_too_wide = draws.sum() > width * len(state) + table.nnz and not law.is_certain
        if is_too_wide:
            draws = np.minimum(draws, np.ceil(made.chance * width).astype(np.int64))
        case, cell, chance = _outcomes(table, rows, draws)
        made = Product(
            made.pair[case],
            made.successor[case] * size + table.indices[cell],
            made.chance[case] * chance,
            [*(earlier[case] for earlier in made.cells), cell],
            made.is_sampled or bool(is_too_wide),
        )
    return made


def _first_stage(moves: Moves, column: int, parents: Parents, sizes: tuple[int, ...]) -> Law:
    """The law given only those of the parents that are the choice or the column itself."""
    size = sizes[column]
    given = tuple(variable for variable in (moves.choice, column) if variable in parents)
    n_sources = size if column in parents else 1
    n_choices = sizes[moves.choice] if moves.choice in parents else 1
    choice, source = np.divmod(_index(moves.variable, given, sizes), n_sources)
    offered = (np.arange(size) < n_sources)[:, None]
    grids = [np.arange(size)[:, None]] if column in parents else []
    tables = []
    pools = {}
    for own in range(n_choices):
        was_seen = (choice == own).any()
        used = (choice == own) | ~was_seen  # only the other choices can stand in for this one
        entries = moves.counts[used], (source[used], moves.following(column)[used])
        counts = sp.csr_array(entries, shape=(size, size))
        table, words = shrunk_table(counts, offered, np.ones(size, bool), grids)
        tables.append(table)
        pools[own] = words[0] if was_seen else "the other choices (no outcome was seen)"
    joined = ShrunkTable(
        compressed(sp.vstack([table.probabilities[:n_sources] for table in tables])),
        np.concatenate([table.strength[:n_sources] for table in tables]),
        np.hstack([table.kinds * n_choices + own for own, table in enumerate(tables)]),
        np.concatenate([table.pooling[:n_sources] for table in tables]),
        np.hstack([table.votes for table in tables]),
    )
    return Law(joined, parents, given, sizes, pools)


def _tilted_stage(
    moves: Moves, column: int, parents: Parents, sizes: tuple[int, ...]
) -> Law | None:
    """`_first_stage` for a column that the choice only shifts; None for any other."""
    given = moves.choice, column
    if not set(given) <= set(parents):
        return None
    base = _first_stage(moves, column, (column,), sizes).table
    pools = tilted(with_seen_drift(base, moves, column), moves, column, sizes[moves.choice])
    if pools is None:
        return None
    size = sizes[column]
    pool = sp.vstack(pools, format="csr")
    entries = moves.counts, (_index(moves.variable, given, sizes), moves.following(column))
    counts = sp.csr_array(entries, shape=pool.shape)
    evidence = np.bincount(moves.variable(column), moves.counts, size) + base.strength
    table, strength = _shrunk(counts, pool, np.tile(evidence, len(pools)))
    unseen = counts.sum(axis=1) == 0
    kinds = entry_rows(table) % size * size + table.indices
    # The tilts are as uncertain as the counts behind them, so a row that was seen is given the
    # error of its plain frequencies.
    shrunk = ShrunkTable(table, strength * unseen, kinds[None], np.where(unseen, 0, NONE))
    words = f"all choices' next values, shifted by its own effect (strength {strength:.7g})"
    return Law(shrunk, parents, given, sizes, dict.fromkeys(range(len(pools)), words))


def _second_stage(law: Law, moves: Moves, column: int) -> Law:
    """The law with a row for each combination of its parents that was seen."""
    size = law.sizes[column]
    shared = law.table.probabilities
    context, contexts = pd.factorize(_index(moves.variable, law.parents, law.sizes))
    entries = moves.counts, (context, moves.following(column))
    counts = sp.csr_array(entries, shape=(len(contexts), size))
    first_row = law.rows(moves.variable)
    behind = first_row[representatives(context)]
    evidence = np.bincount(first_row, moves.counts, shared.shape[0]) + law.table.strength
    own, strength = _shrunk(counts, shared[behind], evidence[behind])
    table = compressed(sp.vstack([shared, own]))
    row = entry_rows(table)
    kinds = np.append(np.arange(shared.shape[0]), behind)[row] * size + table.indices
    height = table.shape[0]
    shrunk = ShrunkTable(table, np.full(height, strength), kinds[None], np.zeros(height, int))
    return replace(law, table=shrunk, contexts=pd.Index(contexts))


def _shrunk(counts: Sparse, pool: Sparse, evidence: Array) -> tuple[Sparse, float]:
    """Probabilities from counts and their rows' pools, and the strength that predicts best.

    Args:
        evidence: the count behind each row's pool, which a step leaves when it is left out.
    """
    strength = best_strength(counts, sp.diags_array(evidence) @ pool)[1]
    amounts = np.where(counts.sum(axis=1) > 0, strength, 1)
    table = compressed(counts + sp.diags_array(amounts) @ pool)
    table.data /= table.sum(axis=1)[entry_rows(table)]
    return table, strength


def _outcomes(table: Sparse, rows: Array, draws: Array) -> tuple[Array, Array, Array]:
    """The outcomes of each of these rows: the case that each belongs to, its cell and its chance.

    A row with fewer draws than cells is sampled at evenly spaced quantiles, which keeps every
    cell's chance right on average over the cases.
    """
    case = np.repeat(np.arange(len(rows)), draws)
    number = np.arange(len(case)) - np.repeat(np.cumsum(draws) - draws, draws)
    cell = table.indptr[rows][case] + number
    chance = table.data[cell]
    short = (draws < np.diff(table.indptr)[rows])[case]
    if short.any():
        own = case[short]
        firsts = table.indptr[rows[own]]
        cumulative = np.append(0, np.cumsum(table.data))
        quantile = (number[short] + (own + 1) * GOLDEN % 1) / draws[own]
        found = np.searchsorted(cumulative, cumulative[firsts] + quantile, side="right") - 1
        cell[short] = found.clip(firsts, table.indptr[rows[own] + 1] - 1)
        chance[short] = 1 / draws[own]
    return case, cell, chance


def _index(variables: Variables, which: Parents, sizes: tuple[int, ...]) -> Array:
    """Each case's place in the grid of these variables."""
    index = np.zeros(len(variables(0)), np.int64)
    for number in which:
        index = index * sizes[number] + variables(number)
    return index
