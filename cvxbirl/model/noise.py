"""The sampling error of estimated transitions, to first order.

An estimate is a product of tables of conditional probabilities: one for a log, and one for each
column of a panel. In a row of a table, with the counts n, their sum N and the strength κ,

    P = (n + a) / (N + κ),    a = κ·pool.

The error is linear in a vector z of independent standard normals, δT = root·z. It has four parts.

- Each independent *unit* of the log (a cluster, a trajectory or a step) counts 1 + z times. That
  moves n, and the pools with it, as resampling would.
- Each pseudo-count a moves by about √a·z, as under a Dirichlet posterior. This is how far the row
  may really lie from its pool, which shrinking hides from any resampling.
- The whole log is one more unit. Counting it 0 or 2 times moves every row toward its pool or away,
  by about the bias of shrinking, which rows share and so does not average out.
- Where the data left the choice out of a table, the choice may yet shift it a little: see `shifts`.
  In a log, pairs that the expert avoids may all lie to one side of their pools: see `avoidance`.

Where the slope of a function in T is known, root gives its variance exactly. For any other there
are REPLICATES changes of T, whose effects' squares add up to the variance on average. The numbers
of z are dealt out to them in turn, and a replicate sets its own to 1: root has random signs.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import scipy.sparse as sp

from cvxbirl.numerics.arrays import (
    NONE,
    Array,
    Sparse,
    entry_rows,
    group_shares,
    picking,
    scaled_rows,
    stored_at,
)

if TYPE_CHECKING:
    from cvxbirl.model.demonstrations import Demonstrations

REPLICATES = 64  # so many give a standard error to within about 9%
# Fewer trajectories show too little of their own scatter, so their steps are the units instead.
# Given their states, the steps of a Markov chain are independent.
FEWEST_TRAJECTORIES = 30
FEWEST_CLUSTERS = 2  # one shows no scatter at all, and is passed over
LEAST_STRENGTH = 1 / 16  # of a row with no observation, which is its pool whatever the strength
# A variant leaves a probability at least this share of itself, so the same moves stay possible.
LEAST_SHARE = 1e-3


class Half(IntEnum):
    """One of two random halves of a log."""

    FIRST = 1
    SECOND = -1


Variant: TypeAlias = Array | Half  # how else an estimate might have come out; see `Variation`


@dataclass(frozen=True, eq=False)
class ShrunkTable:
    """Conditional probabilities, each row shrunk toward a pool. A stored entry is a *cell*.

    Attributes:
        probabilities: canonical sparse (R, C). A row sums to 1, or is empty.
        strength: (R,), κ; 0 for plain frequencies.
        kinds: (P, cells). For each of P ways to pool, a whole number for each cell: the pooled
            count that its observations add to, such as its increment. P may be 0.
        pooling: (R,), the way that gives each row its pool, or NONE for a pool that is no estimate.
        votes: (P, cells), the weight with which each observation adds to that count.
    """

    probabilities: Sparse
    strength: Array
    kinds: Array
    pooling: Array
    votes: Array | float = 1.0

    def cells(self, rows: Array, columns: Array) -> Array:
        """The cell at each place. NONE where there is none, or the row or column is NONE."""
        return stored_at(self.probabilities, rows, columns)


@dataclass(frozen=True, eq=False)
class Factor:
    """One table of an estimate, and how it meets the log and the transitions.

    Attributes:
        seen: for each decision of the log, the cell that its step counts in, or NONE.
        used: for each entry of the transitions, the cell that is its factor, or NONE.
    """

    table: ShrunkTable
    seen: Array
    used: Array


@dataclass(frozen=True, eq=False)
class Shift:
    """An error that no table's counts show: an entry's logarithm moves by its step times a tilt.

    Attributes:
        step: for each of the first entries of the transitions. The others do not move.
        group: for each of those, its row of `tilts`.
        tilts: (groups, k), for k independent standard normals.
    """

    step: Array
    group: Array
    tilts: Array


@dataclass(frozen=True, eq=False)
class Outcomes:
    """Estimated transitions, as a list of entries. Those at one place add up.

    Attributes:
        shape: (S*A, S).
        pair: each entry's row.
        successor: its column.
        probability: the product of its factors. Each pair's are divided by their sum.
        factors: the tables that are estimates. A law that is certain needs none.
        shifts: what the tables leave out, but the log could not rule out.
    """

    shape: tuple[int, int]
    pair: Array
    successor: Array
    probability: Array
    factors: Sequence[Factor]
    shifts: Sequence[Shift] = ()

    @property
    def transitions(self) -> Sparse:
        return sp.csr_array((self.probability, (self.pair, self.successor)), shape=self.shape)


@dataclass(frozen=True, eq=False)
class Noise:
    """The root of an estimate's covariance. z has a number for each tilt, cell and unit, in turn.

    The cells of all the tables are numbered together, and so are their rows and their pools.

    Attributes:
        pair: (entries,), as in `Outcomes`.
        successor: likewise.
        probability: likewise, after the division.
        used: (entries, cells), 1 where the cell is a factor of the entry.
        row: (cells,).
        chance: (cells,), P.
        mass: (cells,), n + a.
        pseudo: (cells,), a.
        scatter: (cells,), the standard deviation of a, with a random sign.
        draws_on: (cells, pooled counts), 1 at the count that sets the cell's share of its pool.
        feeds: (pooled counts, cells), the cell's vote over the count, where it adds to that.
        units: (cells, units), each unit's counts, with a random sign.
        leverage: (entries, groups), the steps of every `Shift`.
        tilts: (groups, tilts), their tilts.
        degrees: of freedom of a variance, which are few among few units.
        name: a hash that tells this estimate from any other, and seeded the signs.
    """

    pair: Array
    successor: Array
    probability: Array
    used: Sparse
    row: Array
    chance: Array
    mass: Array
    pseudo: Array
    scatter: Array
    draws_on: Sparse
    feeds: Sparse
    units: Sparse
    leverage: Sparse
    tilts: Sparse
    degrees: float
    name: str

    @classmethod
    def of(cls, outcomes: Outcomes, log: Demonstrations) -> Noise:
        """Of the outcomes that were estimated from this log."""
        name = hashlib.sha256(outcomes.probability.tobytes() + log.state.tobytes()).hexdigest()
        generator = np.random.default_rng(int(name, 16))
        membership, degrees = _units(log, outcomes.shape)
        membership = membership @ sp.diags_array(generator.choice([-1.0, 1], membership.shape[1]))
        membership = sp.hstack([membership, sp.csr_array(log.copies[:, None])], format="csr")
        factors = outcomes.factors or [_no_factor(len(log.state), len(outcomes.pair))]
        seen = [picking(factor.seen, factor.table.probabilities.nnz).T for factor in factors]
        counts = [each @ log.copies for each in seen]
        pools = [_pooled(factor.table, own) for factor, own in zip(factors, counts)]
        tables = [factor.table.probabilities for factor in factors]
        row = entry_rows(sp.csr_array(sp.block_diag(tables, format="csr")))
        chance = np.concatenate([table.data for table in tables])
        count = np.concatenate(counts)
        observed = np.bincount(row, count)[row]
        strength = np.concatenate([factor.table.strength for factor in factors])[row]
        total = observed + np.where(observed > 0, strength, strength.clip(LEAST_STRENGTH))
        pseudo = (chance * total - count).clip(0) * ((strength > 0) | (observed == 0))
        used = [picking(factor.used, table.nnz) for factor, table in zip(factors, tables)]
        leverage, tilts = _joined(outcomes.shifts, len(outcomes.pair))
        return cls(
            pair=outcomes.pair,
            successor=outcomes.successor,
            probability=group_shares(outcomes.probability, outcomes.pair),
            used=sp.csr_array(sp.hstack(used)),
            row=row,
            chance=chance,
            mass=chance * total,
            pseudo=pseudo,
            scatter=np.sqrt(pseudo * total / (total + 1)) * generator.choice([-1, 1], len(row)),
            draws_on=sp.csr_array(sp.block_diag([draws_on for draws_on, _ in pools])),
            feeds=sp.csr_array(sp.block_diag([feeds for _, feeds in pools])),
            units=sp.csr_array(sp.vstack(seen) @ membership),
            leverage=leverage,
            tilts=tilts,
            degrees=degrees,
            name=name,
        )

    @property
    def size(self) -> int:
        """The length of z."""
        return self.tilts.shape[1] + sum(self.units.shape)

    def push_forward(self, z: Array) -> Array:
        """root·z: the (entries, c) changes of the probabilities, for (size, c) values of z."""
        of_tilts, of_cells, of_units = self._parts(z)
        counts = self.units @ of_units
        # More visits to a row, with the outcomes that it expects, say nothing new of a pool.
        surprises = self._in_row.transposed(counts)
        pools = self._in_pool.centred(self.draws_on @ (self.feeds @ surprises))
        mass = counts + self.pseudo[:, None] * pools + self.scatter[:, None] * of_cells
        logs = self.used @ self._in_row.centred(mass / self.mass[:, None])
        if self.tilts.nnz:
            logs += self.leverage @ (self.tilts @ of_tilts)
        return self.probability[:, None] * self._in_pair.centred(logs)

    def pull_back(self, slopes: Array) -> Array:
        """rootᵀ·slopes: the (size, c) slopes in z, of functions with (entries, c) slopes in T."""
        logs = self._in_pair.transposed(self.probability[:, None] * slopes)
        mass = self._in_row.transposed(self.used.T @ logs) / self.mass[:, None]
        pools = self._in_pool.transposed(self.pseudo[:, None] * mass)
        counts = mass + self._in_row.centred(self.feeds.T @ (self.draws_on.T @ pools))
        tilts = self.tilts.T @ (self.leverage.T @ logs)
        return np.vstack([tilts, self.scatter[:, None] * mass, self.units.T @ counts])

    def replicates_of(self, slopes: Sparse) -> Array:
        """(c, REPLICATES): how functions with these sparse (entries, c) slopes change under each.

        Where each function reads one pair, this costs as much as a few calls with one column.
        """
        z = picking(np.arange(self.size) % REPLICATES, REPLICATES)
        of_tilts, of_cells, of_units = self._parts(z)
        counts = self.units @ of_units
        logs = self._in_pair.transposed(scaled_rows(slopes, self.probability))
        mass = scaled_rows(self._in_row.transposed(self.used.T @ logs), 1 / self.mass)
        pools = self._in_pool.transposed(scaled_rows(mass, self.pseudo)).T @ self.draws_on
        rows = self._in_row
        surprises = self.feeds @ counts - (self.feeds @ rows.spread) @ (rows.sums @ counts)
        own = mass.T @ (counts + scaled_rows(of_cells, self.scatter))
        own += (logs.T @ self.leverage) @ (self.tilts @ of_tilts)
        return own.toarray() + pools @ surprises.toarray()

    def change(self, variant: Variant) -> Array:
        """(entries,): that of the probabilities."""
        if isinstance(variant, Half):
            return self._from_half(variant) - self.probability
        return self.push_forward(np.resize(variant, self.size)[:, None])[:, 0]

    def compact(self) -> Noise:
        """With the same replicates, but with the units of each added up, for a small file."""
        if self.units.shape[1] <= REPLICATES:
            return self
        dealing = picking(np.arange(self.units.shape[1]) % REPLICATES, REPLICATES)
        units = sp.csr_array(self.units @ dealing)
        return replace(self, units=units, degrees=min(self.degrees, REPLICATES))

    def _from_half(self, half: Half) -> Array:
        """The probabilities if each count n were (n ± √n) / 2, with the same pseudo-counts."""
        count = (self.mass - self.pseudo).clip(0)
        signs = np.random.default_rng([int(self.name, 16), 1]).choice([-half, half], len(count))
        mass = self.pseudo + (count + signs * np.minimum(np.sqrt(count), count)) / 2
        mass += LEAST_SHARE * self.mass  # a row that is left with nothing stays as it was
        ratios = group_shares(mass, self.row) / self.chance
        return group_shares(self.probability * np.exp(self.used @ np.log(ratios)), self.pair)

    def _parts(self, z: Any) -> tuple[Any, Any, Any]:
        """The rows of a dense or sparse z that belong to the tilts, the cells and the units."""
        first_cell = self.tilts.shape[1]
        first_unit = first_cell + len(self.row)
        return z[:first_cell], z[first_cell:first_unit], z[first_unit:]

    @cached_property
    def _in_pool(self) -> _Centring:
        return _Centring(self.row, self.pseudo)

    @cached_property
    def _in_row(self) -> _Centring:
        return _Centring(self.row, self.chance)

    @cached_property
    def _in_pair(self) -> _Centring:
        return _Centring(self.pair, self.probability)


class _Centring:
    """Takes from each value its group's weighted mean.

    That is what dividing a group's weights by their sum does to changes in their logarithms.
    """

    def __init__(self, group: Array, weights: Array) -> None:
        self.group = group
        members = picking(group, group.max(initial=NONE) + 1)
        self.sums = sp.csr_array(members.T)  # (groups, values)
        # (values, groups): each value's share of its group's weight
        self.spread = scaled_rows(members, group_shares(weights, group))

    def centred(self, values: Array) -> Array:
        return values - (self.spread.T @ values)[self.group]

    def transposed(self, slopes: Any) -> Any:
        """For dense or sparse slopes."""
        return slopes - self.spread @ (self.sums @ slopes)


def _units(log: Demonstrations, shape: tuple[int, int]) -> tuple[Sparse, float]:
    """(decisions, units): how much each decision counts in each unit; and the degrees of freedom.

    Copies of a trajectory or a step are independent, so c of them scatter as one that counts √c.
    """
    if log.clusters is not None and log.cluster.max() + 1 >= FEWEST_CLUSTERS:
        unit = log.cluster[log.trajectory]
        amounts = log.copies
        number = unit.max() + 1
    elif log.weights.sum() >= FEWEST_TRAJECTORIES:
        unit = log.trajectory
        amounts = np.sqrt(log.copies)
        number = log.weights.sum()
    else:
        pair = log.state.astype(np.int64) * (shape[0] // shape[1]) + log.action
        unit = np.unique(pair * (shape[1] + 1) + log.next_state, return_inverse=True)[1]
        amounts = log.copies / np.sqrt(np.bincount(unit, log.copies)[unit])
        number = np.inf
    amounts = amounts / np.sqrt(1 - 1 / number)  # the estimate itself uses up one unit
    return sp.csr_array((amounts, (np.arange(len(unit)), unit))), float(number - 1)


def _pooled(table: ShrunkTable, counts: Array) -> tuple[Sparse, Sparse]:
    """`Noise.draws_on` and `Noise.feeds` for one table, whose cells have these counts."""
    pooling = table.pooling[entry_rows(table.probabilities)]
    draws_on = [sp.csr_array((len(counts), 0))]
    feeds = [sp.csr_array((0, len(counts)))]
    for way in np.unique(pooling[pooling != NONE]):
        labels, kind = np.unique(table.kinds[way], return_inverse=True)
        votes = np.broadcast_to(table.votes, table.kinds.shape)[way]
        totals = np.bincount(kind, votes * counts)
        draws_on.append(picking(np.where(pooling == way, kind, NONE), len(labels)))
        adds = picking(np.where(totals[kind] > 0, kind, NONE), len(labels))
        shares = votes / np.where(totals > 0, totals, 1)[kind]
        feeds.append(sp.csr_array(scaled_rows(adds, shares).T))
    return sp.csr_array(sp.hstack(draws_on)), sp.csr_array(sp.vstack(feeds))


def _joined(shifts: Sequence[Shift], entries: int) -> tuple[Sparse, Sparse]:
    """`Noise.leverage` and `Noise.tilts`."""
    steps = [sp.csr_array((entries, 0))]
    tilts = [sp.csr_array((0, 0))]
    for shift in shifts:
        places = np.arange(len(shift.step)), shift.group
        steps.append(sp.csr_array((shift.step, places), shape=(entries, len(shift.tilts))))
        tilts.append(sp.csr_array(shift.tilts))
    return sp.csr_array(sp.hstack(steps)), sp.csr_array(sp.block_diag(tilts))


def _no_factor(decisions: int, entries: int) -> Factor:
    """A table that nothing uses, for an estimate in which every law is certain."""
    table = ShrunkTable(
        sp.eye_array(1, format="csr"), np.zeros(1), np.zeros((0, 1)), np.array([NONE])
    )
    return Factor(table, np.full(decisions, NONE), np.full(entries, NONE))
