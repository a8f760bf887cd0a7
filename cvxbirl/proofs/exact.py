"""The exact model, in Python integers held in numpy object arrays.

A float stands for a simple fraction or its shortest decimal (numerics/fractions.py), and each row
of probabilities is divided by its sum. A vector of values is an array of numerators with one
denominator, its `scale`.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse as sp

from cvxbirl.model.endless import with_stop
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, ranges, run_starts
from cvxbirl.numerics.fractions import MAX_DENOMINATOR, ratios

_BLOCK = 200_000  # rows multiplied at a time, to bound the memory held in big integers
_FEW_DENOMINATORS = 10  # so many simple fractions' denominators can all be part of one unit
Whole = TypeVar("Whole", Array, int)
whole_numbers = np.frompyfunc(int, 1, 1)


def over_unit(numbers: Array, decimal: bool = False) -> tuple[Array, int, Array | None]:
    """Numerators, a unit and extra factors, with each number = numerator / (unit·extra).

    Decimals share the unit. The denominators of many simple fractions would make it enormous, so
    those keep a factor of their own. The factors are None if all are 1.
    """
    codes, distinct = pd.factorize(numbers)
    tops, bottoms = ratios(distinct, decimal)
    denominators = set(bottoms.tolist())
    simple = {bottom for bottom in denominators if bottom <= MAX_DENOMINATOR}
    unit = math.lcm(*denominators - simple)
    apart = {bottom for bottom in simple if unit % bottom}
    if len(apart) <= _FEW_DENOMINATORS:
        unit = math.lcm(unit, *apart)
        return (tops * (unit // bottoms))[codes], unit, None
    shared = np.gcd(bottoms, np.array(unit, object))
    return (tops * (unit // shared))[codes], unit, (bottoms // shared)[codes]


def over_runs(numbers: Array, firsts: Array, decimal: bool = False) -> tuple[Array, Array]:
    """Numerators, and a denominator for each of the runs that begin at `firsts`."""
    numerators, unit, extra = over_unit(numbers, decimal)
    if extra is None:
        return numerators, np.full(len(firsts), unit, object)
    common = np.lcm.reduceat(extra, firsts)
    lengths = np.diff(firsts, append=len(numbers))
    return numerators * (np.repeat(common, lengths) // extra), common * unit


def exact_start(mdp: MDP, decimal: bool = False) -> Array:
    """Whole numbers in proportion to `mdp.start`."""
    chances = 1.0 * ~mdp.ends if mdp.initial is None else mdp.initial
    return over_runs(chances, np.zeros(1, int), decimal)[0]


def overall(numbers: Array, start: Array | None) -> Fraction:
    """The largest of a whole number for each state, or their mean under `start`."""
    if start is None:
        return Fraction(numbers.max())
    counted = np.flatnonzero(start)
    return Fraction((start[counted] * numbers[counted]).sum(), start[counted].sum())


def where_else_zero(mask: Array, number: int) -> Array:
    """The number where the mask is true, however many digits it has."""
    return np.where(mask, np.array(number, object), 0)


def divide_up(top: Whole, bottom: Whole | int) -> Whole:
    return -(-top // bottom)


class ExactRows:
    """Rows of an exact model, each an action or a mixture of actions in one state.

    The moves are stored as in a CSR matrix. Row i leaves `state[i]` for each of its `successors`
    with chance `weight / total[i]`, and its reward is `paid[i] / denominators[i]`.
    """

    def __init__(self, mdp: MDP, reward: Array, decimal: bool = False) -> None:
        """All the available pairs, for a checked (S,) or (S, A) reward.

        Args:
            decimal: read each float as its shortest decimal, as certificates of version 1 do.
        """
        self._lay_out(mdp)
        self.weights = over_runs(mdp.given.data, self.starts[:-1], decimal)[0]
        self.total = np.add.reduceat(self.weights, self.starts[:-1])
        self.discount = Fraction(*(part[0] for part in ratios(np.array([mdp.discount]), decimal)))
        own = reward[self.state] if reward.ndim == 1 else reward.ravel()[self.pairs]
        numerators, self.unit, extra = over_unit(own, decimal)
        self.paid = numerators * self.total
        if self.discount.denominator > 1:
            self.paid *= self.discount.denominator
        if extra is not None:  # a row's total takes up the rest of its reward's denominator
            self.weights *= np.repeat(extra, np.diff(self.starts))
            self.total *= extra
        if reward.ndim == 1 and reward[mdp.ends].any():
            self._pay_on_arrival(reward * mdp.ends, decimal)

    def _pay_on_arrival(self, arrival: Array, decimal: bool) -> None:
        """Add γT·arrival to the rewards."""
        numerators, (bottom,) = over_runs(arrival, np.zeros(1, int), decimal)
        unit = math.lcm(self.unit, bottom)
        later = self.dot(numerators * (self.discount.numerator * unit // bottom))
        self.paid = self.paid * (unit // self.unit) + later
        self.unit = unit

    def _lay_out(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.pairs = np.flatnonzero(mdp.available)
        self.state = self.pairs // mdp.n_actions
        self.starts = np.append(mdp.given.indptr[self.pairs], mdp.given.nnz)
        self.successors = mdp.given.indices

    @property
    def denominators(self) -> Array:
        """For each row, a denominator that serves both its reward and γ times its chances."""
        return self.total * (self.discount.denominator * self.unit)

    def select(self, rows: Array) -> "ExactRows":
        """Only the rows with these indices."""
        chosen = copy.copy(self)
        lengths = np.diff(self.starts)[rows]
        chosen.starts = np.append(0, np.cumsum(lengths))
        entries = ranges(self.starts[rows], lengths)
        chosen.successors = self.successors[entries]
        chosen.weights = self.weights[entries]
        chosen.pairs = self.pairs[rows]
        chosen.state = self.state[rows]
        chosen.total = self.total[rows]
        chosen.paid = self.paid[rows]
        return chosen

    def mixed(self, probabilities: Array) -> "ExactRows":
        """One row for each state: the mean of its rows, weighted by their probabilities."""
        firsts = run_starts(self.state)
        if len(firsts) == len(self.state):
            return self
        common = np.repeat(
            np.lcm.reduceat(self.total, firsts), np.diff(firsts, append=len(self.state))
        )
        factor = over_runs(probabilities, firsts)[0] * (common // self.total)
        mixed = copy.copy(self)
        mixed.pairs = self.pairs[firsts]
        mixed.state = self.state[firsts]
        mixed.starts = np.append(self.starts[firsts], self.starts[-1])
        mixed.weights = self.weights * np.repeat(factor, np.diff(self.starts))
        mixed.total = np.add.reduceat(self.total * factor, firsts)
        mixed.paid = np.add.reduceat(self.paid * factor, firsts)
        return mixed

    def paying(self, paid: Array) -> "ExactRows":
        """The same moves, with other rewards over the same denominators."""
        other = copy.copy(self)
        other.paid = paid
        return other

    def with_stop(self, where: Array, pairs: Array | None = None) -> "ExactRows":
        """For the model that `endless.with_stop` makes. To stop pays nothing."""
        kept = self if pairs is None else self.select(np.flatnonzero(pairs.ravel()[self.pairs]))
        other = copy.copy(self)
        other._lay_out(with_stop(self.mdp, where, pairs))
        moving = other.pairs % other.mdp.n_actions < self.mdp.n_actions
        other.weights = np.ones(len(other.successors), object)
        other.weights[np.repeat(moving, np.diff(other.starts))] = kept.weights
        other.total = np.ones(len(moving), object)
        other.total[moving] = kept.total
        other.paid = np.zeros(len(moving), object)
        other.paid[moving] = kept.paid
        return other

    def on_pairs(self, by_row: Array) -> Array:
        """As an (S, A) table, with zeros at the pairs that are not available."""
        table = np.zeros(self.mdp.shape, by_row.dtype)
        table.ravel()[self.pairs] = by_row
        return table

    def dot(self, values: Array) -> Array:
        """Σ weight·value for each row."""
        sums = []
        for begin in range(0, len(self.state), _BLOCK):
            starts = self.starts[begin : begin + _BLOCK + 1]
            entries = slice(starts[0], starts[-1])
            terms = self.weights[entries] * values[self.successors[entries]]
            sums.append(np.add.reduceat(terms, starts[:-1] - starts[0]))
        return np.concatenate(sums)

    def residuals(self, values: Array, scale: int) -> tuple[Array, Array]:
        """(R + γT·V - V)·scale for each row, as numerators and denominators."""
        bottom = self.denominators
        later = self.dot(values) * (self.discount.numerator * self.unit)
        return self.paid * scale + later - bottom * values[self.state], bottom

    def rewards(self) -> Array:
        """Each row's reward, as a float."""
        return (self.paid / self.denominators).astype(float)

    def moves(self, row: int) -> Iterator[tuple[int, int]]:
        """Each successor of a row, with its weight."""
        entries = slice(self.starts[row], self.starts[row + 1])
        return zip(self.successors[entries].tolist(), self.weights[entries])


class Gain(NamedTuple):
    """A pair's Q^π - V^π is a positive multiple of constant + Σ coefficient·V^π(state)."""

    constant: int
    coefficients: dict[int, int]

    @property
    def vanishes(self) -> bool:
        """Whatever the values are: the pair is a twin of what the policy does."""
        return not self.constant and not self.coefficients

    def at(self, values: Array, scale: int) -> int:
        later = sum(amount * values[state] for state, amount in self.coefficients.items())
        return self.constant * scale + later


class ExactPolicy:
    """A policy on an exact model, with one mixed row for each state that is not terminal."""

    def __init__(self, model: ExactRows, given: Array) -> None:
        self.model = model
        self.given = given
        probabilities = given.ravel()[model.pairs]
        taken = probabilities > 0
        self.rows = model.select(np.flatnonzero(taken)).mixed(probabilities[taken])
        self.row_of = np.cumsum(~model.mdp.ends) - 1  # by state
        # The pairs taken with certainty, whose gain is 0 by definition.
        self.certain = taken & (np.count_nonzero(given, axis=1) == 1)[model.state]

    @cached_property
    def links(self) -> Sparse:
        """The (S, S) graph of the policy's moves."""
        rows = self.rows
        size = len(self.given)
        starts = rows.starts[np.append(0, self.row_of + 1)]
        return sp.csr_array((np.ones(starts[-1]), rows.successors, starts), (size, size))

    def gain(self, row: int) -> Gain:
        """R - R^π + γ(T - T^π)·V^π for a row of the model, with what the two share cancelled."""
        model = self.model
        own = self.row_of[self.model.state[row]]
        total = model.total[row]
        own_total = self.rows.total[own]
        change: dict[int, int] = defaultdict(int)
        for successor, weight in model.moves(row):
            change[successor] += weight * own_total
        for successor, weight in self.rows.moves(own):
            change[successor] -= weight * total
        factor = model.discount.numerator * model.unit
        return Gain(
            model.paid[row] * own_total - self.rows.paid[own] * total,
            {state: amount * factor for state, amount in change.items() if amount},
        )
