"""A set of models: each probability lies in an interval, and each reward may be a little off."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.special import betainccinv, betaincinv, gammaln

from cvxbirl.errors import InputError
from cvxbirl.model.checks import SUM_TOLERANCE, check_level, floats, positive, unusable
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import (
    EPSILON,
    Array,
    Sparse,
    compressed,
    entry_rows,
    first,
    frozen,
    with_data,
)

LEVEL = 0.95
# Bounds from counts are rounded outward to so many significant digits. That covers the error of a
# quantile, and keeps the exact arithmetic short.
DIGITS = 8


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Intervals:
    """Every model whose probabilities lie between two bounds, for `certify(within=...)`.

    Each pair's probabilities vary apart from every other's, and sum to 1.

    Args:
        low: the least probability of each move: sparse (S*A, S), or dense (S, A, S).
        high: the greatest. A move with 0 here cannot happen.
        reward: how far a reward may be off, either way. One number, or (S,) or (S, A) of them.
        unlisted: (S*A,), the most probability that a pair may give, in all, to any states at all,
            beyond its moves in `high`.

    Attributes:
        low, high: sparse (S*A, S), with the same pattern.
    """

    low: Sparse
    high: Sparse
    reward: Array
    unlisted: Array

    def __init__(self, low: Any, high: Any, reward: Any = 0, *, unlisted: Any = None) -> None:
        least = _table(low, "low")
        most = _table(high, "high")
        if least.shape != most.shape:
            raise InputError(
                "Intervals: low and high have different shapes. Give both for each move."
            )
        above = compressed((least - most).maximum(0))
        if above.nnz:
            raise InputError(f"Intervals: low is above high for {_move(above, 0)}.")
        if most.data.max(initial=0) > 1 + SUM_TOLERANCE:
            raise InputError(f"Intervals: high is above 1 for {_move(most, most.data.argmax())}.")
        on_pattern = least[entry_rows(most), most.indices] if most.nnz else np.zeros(0)
        vars(self).update(
            low=with_data(most, frozen(np.ravel(on_pattern))),
            high=with_data(most, frozen(most.data)),
            reward=_not_negative(reward, "reward"),
            unlisted=_not_negative(
                np.zeros(most.shape[0]) if unlisted is None else unlisted, "unlisted"
            ),
        )
        if self.unlisted.shape != most.shape[:1]:
            raise InputError(
                f"Intervals: unlisted needs a number for each of {most.shape[0]} pairs."
            )

    @classmethod
    def around(cls, mdp: MDP, probability: float, reward: Any = 0) -> "Intervals":
        """Each move that can happen in the model, give or take so much probability."""
        if not isinstance(mdp, MDP):
            raise InputError(f"Intervals.around takes an MDP, not {type(mdp).__name__}.")
        width = positive(probability, "probability", or_zero=True)
        moves = mdp.transitions
        # Wide enough for the rounding of each row's sum, and of the sums here.
        roundings = 2 + np.diff(moves.indptr)[entry_rows(moves)]
        reach = width + roundings * EPSILON * (moves.data + width)
        low = with_data(moves, np.maximum(moves.data - reach, 0))
        return cls(low, with_data(moves, np.minimum(moves.data + reach, 1)), reward)

    @classmethod
    def from_counts(cls, counts: Any, level: float = LEVEL) -> "Intervals":
        """Intervals that all hold together with this chance, from the steps that were observed.

        Half of the risk, 1 - level, is shared among Clopper-Pearson intervals for every move of
        the observed pairs. The other half bounds the moves never seen, together: a set of k
        states with a probability below 1 - u holds all n samples with a chance below (1 - u)^n,
        and there are C(S, k) such sets. A pair that was never seen may lead anywhere.

        Args:
            counts: how often each move was seen: sparse (S*A, S), or dense (S, A, S).
            level: between 0 and 1.
        """
        check_level(level)
        seen = _table(counts, "counts")
        if (wrong := seen.data != np.rint(seen.data)).any():
            raise InputError(
                f"Intervals: counts has {seen.data[first(wrong)]:g} for "
                f"{_move(seen, first(wrong))}. Give how often each move was seen, a whole number."
            )
        n_states = seen.shape[1]
        samples = seen @ np.ones(n_states)
        risk = (1 - level) / 2 / (np.count_nonzero(samples) or 1)  # for each pair, and each half
        tail = risk / (2 * n_states)
        hits = seen.data
        misses = samples[entry_rows(seen)] - hits
        low = _outward(betaincinv(hits, misses + 1, tail), -1)
        high = np.ones(len(hits))
        some = misses > 0
        high[some] = _outward(betainccinv(hits[some] + 1, misses[some], tail), 1)
        unlisted = _unseen_share(samples, np.diff(seen.indptr), n_states, risk)
        return cls(with_data(seen, low), with_data(seen, high), unlisted=unlisted)

    @classmethod
    def of_estimate(cls, mdp: MDP, level: float = LEVEL) -> "Intervals | str":
        """`from_counts` for the steps behind an estimated model, or else why they are not known."""
        if mdp.estimation is None:
            return "The model was not estimated from a log."
        counts = mdp.estimation.counts
        if counts is None:
            return f"The model's counts are not known. {mdp.estimation.why_no_counts}"
        if (counts.data != np.rint(counts.data)).any():
            return "The log's trajectories have weights that are not whole, so they are no counts."
        return cls.from_counts(counts, level)

    def __repr__(self) -> str:
        n_pairs, n_states = self.high.shape
        widest = max((self.high.data - self.low.data).max(initial=0), self.unlisted.max())
        off = f", rewards off by up to {self.reward.max():.3g}" if self.reward.any() else ""
        return (
            f"Intervals({n_states} states, {n_pairs // n_states} actions, "
            f"probabilities in intervals up to {widest:.3g} wide{off})"
        )


def _unseen_share(samples: Array, kinds: Array, n_states: int, risk: float) -> Array:
    """For each pair, a bound on the chance of all its unseen successors together.

    The sets of k states take the share 1/(k(k + 1)) of the risk, and those shares sum to 1.
    """
    size = np.maximum(kinds, 1.0)
    log_sets = gammaln(n_states + 1) - gammaln(size + 1) - gammaln(n_states - size + 1)
    log_risk = np.log(risk / (size * (size + 1))) - log_sets
    share = _outward(-np.expm1(log_risk / np.maximum(samples, 1)), 1)
    return np.where(samples > 0, share, 1.0) * (kinds < n_states)


def _outward(chances: Array, side: int) -> Array:
    """Positive chances, moved down (-1) or up (1) to a decimal of DIGITS digits, and at most 1."""
    unit = 10.0 ** (DIGITS - 1 - np.floor(np.log10(chances)))
    return np.minimum((np.rint(chances * unit) + side) / unit, 1)


def _table(table: Any, name: str) -> Sparse:
    """Numbers from 0 for each move, as sparse (S*A, S)."""
    if not sp.issparse(table):
        table = floats(table, f"Intervals: {name}")
    shape = table.shape
    if len(shape) == 3 and shape[0] == shape[2] and 0 not in shape:
        table = table.reshape((-1, shape[0]))
    elif len(shape) != 2 or 0 in shape or shape[0] % shape[1]:
        raise InputError(
            f"Intervals: {name} has shape {shape}, but must be (S, A, S) or sparse (S*A, S)."
        )
    table = compressed(table)
    if (wrong := unusable(table.data) | (table.data < 0)).any():
        raise InputError(
            f"Intervals: {name} has {table.data[first(wrong)]} for {_move(table, first(wrong))}. "
            "It cannot be negative, infinite or NaN."
        )
    return table


def _not_negative(numbers: Any, name: str) -> Array:
    checked = floats(numbers, f"Intervals: {name}")
    if (unusable(checked) | (checked < 0)).any():
        raise InputError(f"Intervals: {name} cannot be negative, infinite or NaN.")
    return frozen(checked)


def _move(table: Sparse, entry: Any) -> str:
    state, action = divmod(entry_rows(table)[entry], table.shape[0] // table.shape[1])
    return f"state {state}, action {action}, next state {table.indices[entry]}"
