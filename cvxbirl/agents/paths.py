"""The distribution over the paths from some starts, and its derivatives in the reward.

A *start* is a first state with a horizon. With X a path's discounted visits to each move,

    ∇ log Z = E[X],    ∇² log Z = Cov[X].

With a discount, each horizon needs a recursion of its own. Without one, only the number of steps
left matters, so one recursion serves all horizons: a shorter path joins it at a later step.

A *change* is an (M, c) block of directions in the reward, and X·change is a path's return under
it. Every derivative is a pass over the steps, which holds the changes of one step at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cvxbirl.agents.path_moves import Moves, times
from cvxbirl.agents.path_steps import Partition, PathStep, Recursion, rewarded_steps, unrewarded
from cvxbirl.numerics.arrays import Array, grouped

# Horizons run side by side until their number times the moves reaches this, which is enough work to
# outweigh the cost of a call to numpy.
BATCH = 2048
BLOCK = 50_000  # numbers in one step's changes; a few such arrays fit in the processor's cache
FEWEST_COLUMNS = 8  # of a change in one pass; with fewer, reading the transitions dominates
# The most numbers (128 MB) kept between passes. With more, each pass works the steps out again.
KEPT = 16_000_000


@dataclass(frozen=True, eq=False)
class _Horizons:
    """A batch of the starts: those of a few horizons, whose recursions run side by side."""

    horizons: Array  # (G,)
    steps: int  # those in which a reward counts
    tails: list[Array]  # log Z after those steps, for the horizons that go on
    members: Array  # (n,): indices of the starts
    places: tuple[Array, Array]  # their states and columns
    delays: Array  # (n,): the step at which each sets out

    @cached_property
    def departures(self) -> dict[int, tuple[Array, tuple[Array, Array]]]:
        """For each step at which some set out: their positions in `members`, and their places."""
        states, columns = self.places
        steps, groups = grouped(self.delays)
        return {
            step: (group, (states[group], columns[group]))
            for step, group in zip(steps.tolist(), groups)
        }


class PathStarts:
    """Distinct starts, with how many paths set out from each. Nothing here depends on a reward.

    Attributes:
        batches: the starts, grouped by horizon.
        columns: how many columns of a change suit one pass.
        are_kept: whether all the steps fit in memory, to be kept between passes.
        are_kept_in_logs: the same for steps taken in logs, which each hold their own transitions.
    """

    def __init__(self, moves: Moves, states: Array, horizons: Array, counts: Array) -> None:
        self.moves = moves
        self.counts = counts
        # With no discount, a shorter path joins the longest horizon's recursion at a later step.
        delays = horizons.max() - horizons if moves.discount == 1 else np.zeros_like(horizons)
        distinct, column = np.unique(horizons + delays, return_inverse=True)
        steps = rewarded_steps(moves.discount, int(distinct[-1]))
        # After those steps the discounted reward is below rounding, so Z only counts paths.
        longer = distinct[distinct > steps]
        tails = dict(zip(longer, unrewarded(moves, (longer - steps).tolist())))
        width = min(len(distinct), max(1, BATCH // len(moves)))
        self.batches = []
        for first in range(0, len(distinct), width):
            own = distinct[first : first + width]
            members = np.flatnonzero(column // width == first // width)
            batch = _Horizons(
                horizons=own,
                steps=int(min(steps, own[-1])),
                tails=[tails[horizon] for horizon in own if horizon > steps],
                members=members,
                places=(states[members], column[members] - first),
                delays=delays[members],
            )
            self.batches.append(batch)
        self.columns = max(FEWEST_COLUMNS, BLOCK // (width * len(moves)))
        cells = sum(batch.steps * len(batch.horizons) for batch in self.batches)
        one_step = 2 * (len(moves) + moves.n_states)
        self.are_kept = cells * one_step <= KEPT
        self.are_kept_in_logs = cells * (one_step + moves.transitions.nnz) <= KEPT

    def __len__(self) -> int:
        return len(self.counts)

    def blocks(self, columns: int) -> list[slice]:
        """Slices that cut so many changes into blocks of a good size for one pass."""
        return _slices(columns, self.columns)

    def wide_blocks(self, columns: int) -> list[slice]:
        """Likewise, as wide as memory allows: steps that are not kept are redone for each."""
        return _slices(columns, max(self.columns, KEPT // len(self.moves)))


def _slices(length: int, about: int) -> list[slice]:
    """Slices of even width, about as wide as asked, that cover the length."""
    width = math.ceil(length / max(1, round(length / about))) or 1
    return [slice(first, first + width) for first in range(0, length, width)]


class Paths:
    """The distribution under an (M,) reward. Sums over the starts weigh each by its count."""

    def __init__(self, starts: PathStarts, reward: Array) -> None:
        self.starts = starts
        self.reward = reward
        self._kept = list(self._new_chains()) if starts.are_kept else None

    @cached_property
    def log_partitions(self) -> Array:
        """(n,): log Z of each start."""
        logs = np.empty(len(self.starts))
        for members, chain in self._chains():
            logs[members] = chain.log_partitions
        return logs

    @cached_property
    def visits(self) -> Array:
        """(M,): Σ E[X]."""
        return np.sum([chain.traffic.visits for _, chain in self._chains()], axis=0)

    def mean_returns(self, change: Array) -> Array:
        """(n, c): E[X]·change for each start."""
        means = np.empty((len(self.starts), change.shape[1]))
        for members, chain in self._chains():
            for block in self.starts.blocks(change.shape[1]):
                means[members, block] = chain.backward(change[:, block])
        return means

    def visits_from(self, amounts: Array) -> Array:
        """(M, c): Σ amounts·E[X], for (n, c) amounts. It is the transpose of `mean_returns`."""
        visits = np.zeros((len(self.reward), amounts.shape[1]))
        for members, chain in self._chains():
            for block in self.starts.blocks(amounts.shape[1]):
                visits[:, block] += chain.forward(amounts[members, block])
        return visits

    def moments(self, change: Array) -> tuple[Array, Array]:
        """`mean_returns`, and U @ change, (M, c), for a U with U + Uᵀ = Σ E[XXᵀ]."""
        means = np.empty((len(self.starts), change.shape[1]))
        half = np.zeros(change.shape)
        for members, chain in self._chains():
            for block in self.starts.blocks(change.shape[1]):
                means[members, block] = chain.backward(change[:, block], half[:, block])
            half += chain.squared_visits / 2 * change
        return means, half

    def covariance_times(self, change: Array) -> Array:
        """(M, c): Σ Cov[X] @ change. A visit's return is what comes after, with and before it."""
        product = np.zeros(change.shape)
        for _, chain in self._chains():
            for block in self.starts.blocks(change.shape[1]):
                means = chain.backward(change[:, block], product[:, block])
                product[:, block] += chain.forward(-chain.counts * means, change[:, block])
            product += chain.squared_visits * change
        return product

    def transition_slopes_along(self, change: Array) -> Array | None:
        """(entries, c): how the slope of Σ log Z in each stored transition moves with the change.

        That slope is Σ over the steps of the paths that take its move, times the z where it leads.
        The backward pass differentiates the second factor, and the forward pass the first.
        None if a step was taken in logs, or the discount left some steps without a reward.
        """
        slopes = np.zeros((self.starts.moves.transitions.nnz, change.shape[1]), order="F")
        for batch, (_, chain) in zip(self.starts.batches, self._chains()):
            if batch.tails or chain.is_in_logs:
                return None
            for block in self.starts.blocks(change.shape[1]):
                means = chain.backward(change[:, block], slopes=slopes[:, block])
                chain.forward(-chain.counts * means, change[:, block], slopes[:, block])
        return slopes

    def _chains(self) -> Iterator[tuple[Array, "_Chain"]]:
        """Each batch's indices among the starts, and its chain."""
        return iter(self._kept or self._new_chains())

    def _new_chains(self) -> Iterator[tuple[Array, "_Chain"]]:
        for batch in self.starts.batches:
            yield batch.members, _Chain(self.starts, batch, self.reward)


class _Traffic(NamedTuple):
    visits: Array  # (M,): Σ E[X]
    presence: list[Array]  # for each step, the paths that are in each state, over its z


class _Chain:
    """The paths of one batch, as a Markov chain that differs from step to step.

    Forward quantities are held divided by z, and backward ones times z, so that their products
    are expectations and no step needs a division.
    """

    def __init__(self, starts: PathStarts, batch: _Horizons, reward: Array) -> None:
        self.moves = starts.moves
        self.length = batch.steps
        self.departures = batch.departures
        self.counts = starts.counts[batch.members, None]
        self._recursion = Recursion(self.moves, reward, batch.horizons)
        ended = np.zeros((self.moves.n_states, len(batch.horizons) - len(batch.tails), 1))
        partition = Partition.of(np.concatenate([ended, *batch.tails], axis=1))
        self._shape = partition.z.shape[:2]  # (S, G)
        self._partitions = {self.length: partition}  # before each step
        self._steps: dict[int, PathStep] = {}
        for number in reversed(range(self.length)):
            step, partition = self._recursion.back(number, partition)
            self._partitions[number] = partition
            is_kept = starts.are_kept_in_logs if partition.is_in_logs else starts.are_kept
            if is_kept:
                self._steps[number] = step

    @property
    def log_partitions(self) -> Array:
        """(n,): log Z of each start."""
        logs = np.empty(len(self.counts))
        for number, (group, places) in self.departures.items():
            logs[group] = self._partitions[number].logs[places][:, 0]
        return logs

    @cached_property
    def traffic(self) -> _Traffic:
        """By one pass forward from the starts."""
        here = np.zeros((*self._shape, 1))
        presence = []
        visits = np.zeros((len(self.moves), *here.shape[1:]))
        for number in range(self.length):
            step = self._step(number)
            self._set_out(number, self.counts, here)
            presence.append(here)
            flow = step.gain * self.moves.by_move(here)
            visits += step.discount * step.ahead * flow
            here = times(step.sources, flow)
        return _Traffic(visits.sum(axis=(1, 2)), presence)

    @cached_property
    def squared_visits(self) -> Array:
        """(M, 1): the visits with each discount squared, which is a step's part in E[XXᵀ]."""
        visits = np.zeros((len(self.moves), self._shape[1], 1))
        for number in range(self.length):
            step = self._step(number)
            visits += step.discount * step.ahead * self._flow(number, step)
        return visits.sum(axis=1)

    @property
    def is_in_logs(self) -> bool:
        """Whether any step was taken in logs."""
        return any(partition.is_in_logs for partition in self._partitions.values())

    def backward(
        self, change: Array, after: Array | None = None, slopes: Array | None = None
    ) -> Array:
        """The mean return from each start. To `after` is added Σ visit·(the return after it).

        To `slopes` is added the same for each transition, undiscounted and over its chance.
        """
        change = np.ascontiguousarray(change)[:, None]
        returns = np.zeros((*self._shape, change.shape[2]))
        means = np.zeros((len(self.counts), change.shape[2]))
        total = np.zeros((len(change), *returns.shape[1:]))
        for number in reversed(range(self.length)):
            step = self._step(number)
            by_move = times(step.outcomes, returns)
            if after is not None:
                total += self._flow(number, step) * by_move
            if slopes is not None:
                flow = step.gain * self.moves.by_move(self.traffic.presence[number])
                slopes += self.moves.across(flow, returns)
            by_move += step.discount * step.ahead * change
            by_move *= step.gain
            returns = self.moves.sum_by_state(by_move)
            if number in self.departures:
                group, places = self.departures[number]
                means[group] = returns[places] / self._partitions[number].z[places]
        if after is not None:
            after += total.sum(axis=1)
        return means

    def forward(
        self, amounts: Array, change: Array | None = None, slopes: Array | None = None
    ) -> Array:
        """Σ amounts·E[X] over the starts; with a change, plus Σ visit·(the return before it).

        To `slopes` is added the same for each transition, undiscounted and over its chance.
        """
        here = np.zeros((*self._shape, amounts.shape[1]))
        total = np.zeros((len(self.moves), *here.shape[1:]))
        for number in range(self.length):
            step = self._step(number)
            self._set_out(number, amounts, here)
            flow = step.gain * self.moves.by_move(here)
            total += step.discount * step.ahead * flow
            if change is not None:
                flow += self._flow(number, step) * change[:, None]
            if slopes is not None:
                slopes += self.moves.across(flow, self._partitions[number + 1].z)
            here = times(step.sources, flow)
        return total.sum(axis=1)

    def _step(self, number: int) -> PathStep:
        """The step with this number: kept, or worked out again from the Z after it."""
        later = self._partitions[number + 1]
        return self._steps.get(number) or self._recursion.back(number, later)[0]

    def _flow(self, number: int, step: PathStep) -> Array:
        """The discounted visits to each move at this step, divided by `step.ahead`."""
        return step.discount * step.gain * self.moves.by_move(self.traffic.presence[number])

    def _set_out(self, number: int, amounts: Array, here: Array) -> None:
        """Add to `here` the amounts of the starts that set out at this step."""
        if number in self.departures:
            group, places = self.departures[number]
            here[places] += amounts[group] / self._partitions[number].z[places]
