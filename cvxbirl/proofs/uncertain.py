"""A model within intervals, exactly: each pair's moves, with bounds on their chances and rewards.

Over low <= T <= high, the greatest T·v gives the spare probability to the moves in falling order
of v. For any number λ, and with equality if λ is v at the last move that gets some,

    T·v <= λ + Σ high·max(v - λ, 0) - Σ low·max(λ - v, 0).

So floats may choose λ, and the bound still holds exactly.

Rewards stay on the moves, and at the terminal states that pay on arrival. Folded into a pair's mean
reward, they would not vary with the probabilities.
"""

from collections.abc import Iterator
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import SUM_TOLERANCE, floats, unusable
from cvxbirl.model.mdp import MDP
from cvxbirl.model.settled import SettledMDP
from cvxbirl.numerics.arrays import Array, Sparse, first, is_sparse, scaled_rows
from cvxbirl.numerics.fractions import Fractions, fraction
from cvxbirl.proofs.exact import divide_up, over_runs
from cvxbirl.proofs.intervals import Intervals

LEAST = -1  # the sides of an interval
MOST = 1
SCALE_BITS = 100  # to which the smallest reward is held, when rewards are rounded to a scale
MAX_SCALE_BITS = 500  # so that a float holds the largest value times the scale


class Payoff(NamedTuple):
    """Rewards, as whole numbers over the scale."""

    on_moves: Array
    on_arrival: Array  # (S,)

    def __neg__(self) -> "Payoff":
        return Payoff(-self.on_moves, -self.on_arrival)


class UncertainRows:
    """The available pairs of a model within intervals.

    The moves are stored as in a CSR matrix. A move of row i has a chance from `low / total[i]` to
    `high / total[i]`. A move whose successor is `anywhere` stands for all the unlisted ones.
    """

    def __init__(self, mdp: MDP, reward: Any, intervals: Intervals) -> None:
        intervals = _fitted(mdp, intervals)
        if not is_sparse(reward) or reward.shape != mdp.transitions.shape:
            reward = floats(reward, "reward")
        self.pays_by_pair = not is_sparse(reward) and reward.shape == mdp.shape
        self.mdp = mdp
        self.discount = fraction(mdp.discount)
        self.anywhere = mdp.n_states
        self.pairs = np.flatnonzero(mdp.available)
        self.state = self.pairs // mdp.n_actions
        self._lay_out(intervals)
        self._rewards, self._arrivals = self._reward_bounds(reward, intervals.reward)
        sizes = [abs(r) for side in self._rewards.values() for r in side.distinct if r]
        sizes += [abs(r) for side in self._arrivals.values() for r in side.distinct if r]
        smallest = min([*sizes, Fraction(1)])
        tiny_bits = smallest.denominator.bit_length() - smallest.numerator.bit_length()
        self.scale = 1 << min(SCALE_BITS + tiny_bits, MAX_SCALE_BITS)

    def _lay_out(self, intervals: Intervals) -> None:
        """Bounds whose sum misses 1 by rounding are divided by that sum, as a model's rows are."""
        listed = intervals.high[self.pairs]
        unlisted = np.minimum(intervals.unlisted[self.pairs], 1)
        ends = listed.indptr[1:][unlisted > 0]
        self.starts = listed.indptr + np.append(0, np.cumsum(unlisted > 0))
        self.successors = np.insert(listed.indices, ends, self.anywhere)
        self.row = np.repeat(np.arange(len(self.pairs)), np.diff(self.starts))
        low = np.insert(intervals.low[self.pairs].data, ends, 0)
        high = np.insert(listed.data, ends, unlisted[unlisted > 0])
        both, total = over_runs(np.column_stack([low, high]).ravel(), 2 * self.starts[:-1])
        self.low = both[::2]
        self.high = both[1::2]
        self.total = np.minimum(np.maximum(total, self.sums(self.low)), self.sums(self.high))
        self._least = (self.low / self.total[self.row]).astype(float)
        self._room = ((self.high - self.low) / self.total[self.row]).astype(float)
        self._spare = ((self.total - self.sums(self.low)) / self.total).astype(float)

    def _reward_bounds(
        self, reward: Any, off: Array
    ) -> tuple[dict[int, Fractions], dict[int, Fractions]]:
        """By side, the reward of each move and of each arrival."""
        mdp = self.mdp
        by_state = off if off.ndim < 2 else off.max(axis=1)
        off_pairs = np.broadcast_to(off if off.ndim != 1 else off[:, None], mdp.shape)
        off_moves = off_pairs.ravel()[self.pairs][self.row]
        pays_on_arrival = mdp.ends & (reward.ndim == 1)
        arrival = np.where(pays_on_arrival, reward if reward.ndim == 1 else 0, 0.0)
        rewards = {}
        arrivals = {}
        for side in (LEAST, MOST):
            rewards[side] = Fractions.of(self._on_moves(reward, side)).plus(
                Fractions.of(side * off_moves)
            )
            off_arrivals = Fractions.of(side * by_state * pays_on_arrival)
            arrivals[side] = Fractions.of(arrival).plus(off_arrivals)
        return rewards, arrivals

    def _on_moves(self, reward: Any, side: int) -> Array:
        """Each move's reward as given. The unlisted moves take the pair's least or its most."""
        mdp = self.mdp
        pairs = self.pairs[self.row]
        if reward.ndim == 1:
            return reward[self.state[self.row]]
        if self.pays_by_pair:
            return reward.ravel()[pairs]
        table = sp.csr_array(reward.reshape(mdp.transitions.shape))
        extreme = side * (side * table).max(axis=1).toarray().ravel()
        listed = self.successors != self.anywhere
        amounts = extreme[pairs]
        if listed.any():
            amounts[listed] = table[pairs[listed], self.successors[listed]]
        if (wrong := unusable(amounts)).any():
            raise InputError(
                f"reward: {mdp.name(pairs[first(wrong)])} has {amounts[first(wrong)]} on a move "
                "that the intervals allow. A reward must be finite."
            )
        return amounts

    def payoff(self, side: int) -> Payoff:
        """The least or the most rewards, rounded outward."""

        def rounded(reward: Fraction) -> int:
            return side * divide_up(side * reward.numerator * self.scale, reward.denominator)

        return Payoff(self._rewards[side].each(rounded), self._arrivals[side].each(rounded))

    def paying(self, by_row: Array) -> Payoff:
        """A reward for each row, whatever its move."""
        return Payoff(by_row[self.row], np.zeros(self.mdp.n_states, object))

    def twin_keys(self) -> Array:
        """A number for each row, which it shares only with rows that have the same sure move."""
        firsts = self.starts[:-1]
        least, most = (self._rewards[side] for side in (LEAST, MOST))
        rewards = [np.array(side.distinct, object)[side.codes[firsts]] for side in (least, most)]
        successors = self.successors[firsts].astype(np.int64)
        sure = (np.diff(self.starts) == 1) & (successors != self.anywhere)
        sure[sure] = rewards[0][sure] == rewards[1][sure]
        shared = least.codes[firsts] * self.anywhere + successors
        return np.where(sure, shared, -1 - np.arange(len(firsts)))

    def sums(self, on_moves: Array) -> Array:
        return np.add.reduceat(on_moves, self.starts[:-1])

    def floats(self, numerators: Array) -> Array:
        return numerators.astype(float) / self.scale

    def best_chances(self, worth: Array) -> tuple[Array, Array]:
        """The chances with the greatest mean worth, and each row's last move to get spare ones."""
        order = np.lexsort((-worth, self.row))
        room = self._room[order]
        filled = pd.Series(room).groupby(self.row).cumsum().to_numpy()
        spare = self._spare[self.row]
        before = np.append(0, filled[:-1])
        before[self.starts[:-1]] = 0
        chances = self._least.copy()
        chances[order] += np.clip(spare - before, 0, room)
        full = self.sums((filled < spare).astype(int))
        return chances, order[np.minimum(self.starts[:-1] + full, self.starts[1:] - 1)]

    def backup(self, payoff: Payoff, values: Array, strict: bool = False) -> Array:
        """For each row, a whole number at or above the most that r + γT·values can be.

        Args:
            strict: above it.
        """
        ahead = values + payoff.on_arrival
        later = np.append(ahead, np.array([ahead.max()], object))[self.successors]
        top, bottom = self.discount.as_integer_ratio()
        worth = payoff.on_moves * bottom + later * top
        level = worth[self.best_chances(self.floats(worth // bottom))[1]]
        excess = worth - level[self.row]
        most = level * self.total + self.sums(np.where(excess > 0, self.high, self.low) * excess)
        return divide_up(most + int(strict), self.total * bottom)

    def pair_entries(self) -> Iterator[list[Any]]:
        """For each state, each pair's [action, moves], as the certificate holds them."""
        total = self.total[self.row]
        moves = zip(
            (None if state == self.anywhere else state for state in self.successors.tolist()),
            map(str, map(Fraction, self.low, total)),
            map(str, map(Fraction, self.high, total)),
            self._rewards[LEAST].each(str).tolist(),
            self._rewards[MOST].each(str).tolist(),
        )
        actions = (self.pairs % self.mdp.n_actions).tolist()
        counts = np.diff(self.starts).tolist()
        pairs = ([action, list(islice(moves, count))] for action, count in zip(actions, counts))
        return (list(islice(pairs, count)) for count in self.mdp.available.sum(axis=1).tolist())

    def arrival_entries(self) -> dict[str, Any]:
        """The certificate's `within`: [state, least, most] wherever arriving may pay."""
        bounds = zip(
            self._arrivals[LEAST].each(str).tolist(), self._arrivals[MOST].each(str).tolist()
        )
        paid = [[state, *texts] for state, texts in enumerate(bounds) if texts != ("0", "0")]
        return {"arrival": paid}


def _fitted(mdp: MDP, intervals: Intervals) -> Intervals:
    """The intervals for this model. Refuses those for another, or that hold no model at all."""
    if not isinstance(intervals, Intervals):
        raise InputError(
            f"within must be Intervals, not {type(intervals).__name__}. For each probability give "
            "or take 0.01, pass Intervals.around(mdp, 0.01)."
        )
    if isinstance(mdp, SettledMDP):
        intervals = _settled(mdp, intervals)
    if intervals.high.shape != mdp.transitions.shape:
        raise InputError(f"within is {intervals}, but the model is {mdp}.")
    if intervals.reward.shape not in ((), (mdp.n_states,), mdp.shape):
        raise InputError(
            f"within: reward has shape {intervals.reward.shape}, but must be one number, "
            f"({mdp.n_states},) or {mdp.shape}."
        )
    ones = np.ones(mdp.n_states)
    least = intervals.low @ ones
    most = intervals.high @ ones + intervals.unlisted
    wrong = mdp.available.ravel() & ((least > 1 + SUM_TOLERANCE) | (most < 1 - SUM_TOLERANCE))
    if wrong.any():
        pair = first(wrong)
        raise InputError(
            f"within: the probabilities of {mdp.name(pair)} sum to between {least[pair]:.9g} and "
            f"{most[pair]:.9g}, and never to 1. Widen its intervals."
        )
    return intervals


def _settled(mdp: SettledMDP, intervals: Intervals) -> Intervals:
    """Intervals for the model that `reach` was given, or for its own: a target surely ends."""
    size = intervals.high.shape[1]
    n_pairs = size * mdp.n_actions
    if size not in (mdp.own_states, mdp.n_states) or intervals.high.shape[0] != n_pairs:
        return intervals  # to be refused for its shape
    added = mdp.n_states - size
    certain = np.repeat(mdp.settled, mdp.n_actions)
    unlisted = np.pad(intervals.unlisted, (0, added * mdp.n_actions)) * ~certain

    def fitted(bound: Sparse) -> Sparse:
        starts = np.pad(bound.indptr, (0, added * mdp.n_actions), "edge")
        bound = sp.csr_array((bound.data, bound.indices, starts), shape=mdp.transitions.shape)
        return scaled_rows(bound, ~certain) + scaled_rows(mdp.transitions, certain)

    high = fitted(intervals.high)
    leaving = (high @ ~mdp.ends + unlisted).reshape(mdp.shape).any(axis=1)
    if (doubtful := mdp.hopeless & leaving).any():
        raise InputError(
            f'The model has no path from state "{mdp.states[first(doubtful)]}" to a target, but '
            "some model of the intervals may. If it is a failure, list it in `avoid` (--avoid)."
        )
    off = intervals.reward
    if off.shape[:1] == (size,):
        off = np.pad(off, [(0, added)] + [(0, 0)] * (off.ndim - 1))
    return Intervals(fitted(intervals.low), high, off, unlisted=unlisted)
