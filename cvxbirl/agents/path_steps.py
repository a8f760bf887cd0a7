"""The partition function of the paths from each state, one step back at a time:

    Z_h(s) = Σ_a exp(γ^h R(s,a)) Σ_s' T(s,a,s') Z_h+1(s'),    Z = 1 at the horizon.

A discount follows the step number, so each horizon then needs its own recursion. G of them run side
by side. Arrays are (S, G, 1) or (M, G, 1), where the last axis is for derivatives.

A step is one product with T while the states' Z lie within the range of a double. Past that it is
taken in logs, at the cost of an exponential for each transition.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxbirl.agents.path_moves import Matrix, Moves, times
from cvxbirl.numerics.arrays import EPSILON, Array, Sparse, with_data

# The largest |log z| at which a step is taken as a product. Its factors then reach 1.5 times this
# in logs, and a double overflows at 709.
MAX_LOG = 400.0


class Partition(NamedTuple):
    """The partition function at one step, held as Z = z·exp(log_scale) to keep z in range."""

    z: Array
    log_scale: Array  # (1, G, 1); or in logs, where z is 1, (S, G, 1)
    log_bound: float  # at least |log z|; infinite in logs

    @classmethod
    def of(cls, logs: Array) -> "Partition":
        """From log Z, (S, G, 1): scaled if one scale suits all states, and otherwise in logs."""
        middle, log_bound = _middle(logs)
        if log_bound < MAX_LOG:
            return cls(np.exp(logs - middle), middle, log_bound)
        return cls.in_logs(logs)

    @classmethod
    def in_logs(cls, logs: Array) -> "Partition":
        return cls(np.broadcast_to(1.0, logs.shape), logs, np.inf)

    @property
    def is_in_logs(self) -> bool:
        return self.log_bound == np.inf

    @property
    def logs(self) -> Array:
        return np.log(self.z) + self.log_scale


class PathStep(NamedTuple):
    """One step of the recursion: z_h = Σ gain·ahead over the moves of each state."""

    discount: float  # γ^h
    gain: Array  # exp(γ^h R), rescaled with z; 0 for a horizon that has passed
    ahead: Array  # outcomes @ z_h+1
    outcomes: Matrix  # for `times`
    sources: Matrix  # its transpose


class Recursion:
    """The steps of Z, for a reward on the moves and horizons in ascending order."""

    def __init__(self, moves: Moves, reward: Array, horizons: Array) -> None:
        self.moves = moves
        self.reward = reward[:, None, None]
        self.horizons = horizons[:, None]
        self._largest = float(np.abs(reward).max())
        self._shortest = int(horizons[0])

    def back(self, number: int, later: Partition) -> tuple[PathStep, Partition]:
        """The step with this number, and the partition function before it."""
        discount = self.moves.discount**number
        live = self.horizons > number if number >= self._shortest else None
        log_bound = later.log_bound + discount * self._largest + self.moves.log_actions
        if log_bound > MAX_LOG:
            return self._in_logs(discount, live, later)
        return self._by_product(discount, live, later, log_bound)

    def _by_product(
        self, discount: float, live: Array | None, later: Partition, log_bound: float
    ) -> tuple[PathStep, Partition]:
        """`back`, while z is in range. `live` masks the horizons not yet passed; None is all."""
        moves = self.moves
        log_scale = later.log_scale
        gain = np.exp(discount * self.reward)
        ahead = times(moves.outcomes, later.z)
        z = moves.sum_by_state(gain * ahead)
        if live is not None:
            gain = gain * live
            z = np.where(live, z, 1)
        if log_bound > MAX_LOG / 2:  # rescale in good time, and measure the true bound again
            middle, log_bound = _middle(np.log(z))
            gain = gain / np.exp(middle)
            z = z / np.exp(middle)
            log_scale = log_scale + middle
        step = PathStep(discount, gain, ahead, moves.outcomes, moves.sources)
        return step, Partition(z, log_scale, log_bound)

    def _in_logs(
        self, discount: float, live: Array | None, later: Partition
    ) -> tuple[PathStep, Partition]:
        """`back` for any Z. The step's gains are then probabilities, and its outcomes tilted."""
        moves = self.moves
        in_logs = later.is_in_logs
        outcomes, ahead = tilted(self._tiled, (later.log_scale if in_logs else later.logs).ravel())
        if not in_logs:
            outcomes.data /= later.z.ravel()[outcomes.indices]
        q = discount * self.reward + ahead.reshape(len(moves), -1, 1)
        top = np.maximum.reduceat(q, moves.firsts)
        odds = np.exp(q - moves.by_move(top))
        total = moves.sum_by_state(odds)
        policy = odds / moves.by_move(total)
        logs = top + np.log(total)
        if live is not None:
            policy = policy * live
            logs = logs * live
        return PathStep(discount, policy, np.ones(1), outcomes, outcomes.T), Partition.in_logs(logs)

    @cached_property
    def _tiled(self) -> Sparse:
        """(M*G, S*G): the transitions of each horizon."""
        return sp.csr_array(
            sp.kron(self.moves.transitions, sp.eye_array(len(self.horizons)), "csr")
        )


def tilted(transitions: Sparse, logs: Array) -> tuple[Sparse, Array]:
    """T·exp(logs) with each row divided by its sum, and the logs of those sums. No row is empty."""
    starts = transitions.indptr[:-1]
    lengths = np.diff(transitions.indptr)
    odds = logs[transitions.indices]
    top = np.maximum.reduceat(odds, starts)
    odds = transitions.data * np.exp(odds - np.repeat(top, lengths))
    total = np.add.reduceat(odds, starts)
    return with_data(transitions, odds / np.repeat(total, lengths)), top + np.log(total)


def rewarded_steps(discount: float, horizon: int) -> int:
    """How many steps come before those whose discounts sum to less than a rounding error."""
    if discount == 1:
        return horizon
    if discount == 0:
        return min(horizon, 1)
    return min(horizon, math.ceil(math.log(EPSILON * (1 - discount), discount)))


def unrewarded(moves: Moves, lengths: Sequence[int]) -> list[Array]:
    """log Z, (S, 1, 1), at a reward of zero, for each of these ascending numbers of steps."""
    recursion = Recursion(moves, np.zeros(len(moves)), np.array([1]))
    partition = Partition.of(np.zeros((moves.n_states, 1, 1)))
    found = []
    for more in np.diff(lengths, prepend=0):
        for _ in range(more):
            partition = recursion.back(0, partition)[1]
        found.append(partition.logs)
    return found


def _middle(logs: Array) -> tuple[Array, float]:
    """The middle of the states' range for each horizon, and the farthest that any is from it."""
    low = logs.min(axis=0, keepdims=True)
    high = logs.max(axis=0, keepdims=True)
    return (low + high) / 2, float((high - low).max()) / 2
