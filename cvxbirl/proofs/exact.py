"""The exact model, in Python integers held in numpy object arrays.

A float stands for its shortest decimal, and each row of probabilities is divided by its sum.
A vector of values is an array of numerators with one denominator, its `scale`.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, shares

_BLOCK = 200_000  # rows multiplied at a time, to bound the memory held in big integers
whole_numbers = np.frompyfunc(int, 1, 1)


def decimals(numbers: Array) -> tuple[Array, int]:
    """Numerators over one denominator."""
    distinct = np.unique(numbers)
    ratios = [Decimal(repr(number)).as_integer_ratio() for number in distinct.tolist()]
    scale = math.lcm(*{bottom for _, bottom in ratios})
    tops = np.array([top * (scale // bottom) for top, bottom in ratios], object)
    return tops[np.searchsorted(distinct, numbers)], scale


def exact_start(mdp: MDP) -> Array:
    """Whole numbers in proportion to `mdp.start`."""
    return decimals(1.0 * ~mdp.ends if mdp.initial is None else mdp.initial)[0]


def divide_up(top: Any, bottom: Any) -> Any:
    return -(-top // bottom)


class Rows:
    """Rows of an exact model. Row i has the reward paid[i] / (unit·total[i]·γ's denominator)."""

    def __init__(self, mdp: MDP, reward: Array) -> None:
        """All the available pairs, for a checked (S,) or (S, A) reward."""
        self.mdp, self.pairs = mdp, np.flatnonzero(mdp.available)
        self.state = self.pairs // mdp.n_actions
        self.starts = np.append(mdp.given.indptr[self.pairs], mdp.given.nnz)
        self.successors, self.weights = mdp.given.indices, decimals(mdp.given.data)[0]
        self.total = np.add.reduceat(self.weights, self.starts[:-1])
        self.discount = Fraction(repr(mdp.discount))
        tops, self.unit = decimals(reward.ravel())
        self.paid = (
            tops[self.state if reward.ndim == 1 else self.pairs]
            * self.total
            * self.discount.denominator
        )
        if reward.ndim == 1 and len(mdp.terminal):
            self.paid += self.discount.numerator * self.dot(np.where(mdp.ends, tops, 0))

    def select(self, rows: Array) -> "Rows":
        chosen, lengths = copy.copy(self), np.diff(self.starts)[rows]
        chosen.starts = np.append(0, np.cumsum(lengths))
        entries = np.repeat(self.starts[rows] - chosen.starts[:-1], lengths) + np.arange(
            lengths.sum()
        )
        chosen.successors, chosen.weights = self.successors[entries], self.weights[entries]
        for name in ("pairs", "state", "total", "paid"):
            setattr(chosen, name, getattr(self, name)[rows])
        return chosen

    def paying(self, paid: Array) -> "Rows":
        other = copy.copy(self)
        other.paid = paid
        return other

    def dot(self, values: Array) -> Array:
        """Σ weight·value for each row."""
        sums = []
        for begin in range(0, len(self.state), _BLOCK):
            starts = self.starts[begin : begin + _BLOCK + 1]
            entries = slice(starts[0], starts[-1])
            terms = self.weights[entries] * values[self.successors[entries]]
            sums.append(np.add.reduceat(terms, starts[:-1] - starts[0]))
        return np.concatenate(sums)

    def excess(self, values: Array, scale: int) -> tuple[Array, Array]:
        """(R + γT·V - V)·scale for each row, as numerators and denominators."""
        bottom = self.total * (self.discount.denominator * self.unit)
        later = self.dot(values) * (self.discount.numerator * self.unit)
        return self.paid * scale + later - bottom * values[self.state], bottom

    def rewards(self) -> Array:
        """As floats."""
        return (self.paid / (self.total * (self.discount.denominator * self.unit))).astype(float)

    def moves(self, row: int) -> Iterator[tuple[int, int]]:
        entries = slice(self.starts[row], self.starts[row + 1])
        return zip(self.successors[entries].tolist(), self.weights[entries])


class ExactPolicy:
    """A policy on an exact model, with one mixed row for each state that is not terminal."""

    def __init__(self, model: Rows, given: Array) -> None:
        self.model, self.given = model, given
        taken = np.flatnonzero(given.ravel()[model.pairs])
        self.rows = rows = model.select(taken)
        firsts = np.flatnonzero(np.diff(rows.state, prepend=-1))
        sizes = np.diff(firsts, append=len(taken))
        self.sole = np.zeros(len(model.pairs), bool)  # the pairs that are their state's only choice
        self.sole[taken[firsts[sizes == 1]]] = True
        if len(firsts) < len(taken):
            common = np.repeat(np.lcm.reduceat(rows.total, firsts), sizes)
            factor = decimals(given.ravel()[rows.pairs])[0] * (common // rows.total)
            rows.weights = rows.weights * np.repeat(factor, np.diff(rows.starts))
            rows.total, rows.paid = (
                np.add.reduceat(x * factor, firsts) for x in (rows.total, rows.paid)
            )
            rows.state, rows.starts = (
                rows.state[firsts],
                np.append(rows.starts[firsts], rows.starts[-1]),
            )
        self.row_of = np.cumsum(~model.mdp.ends) - 1

    @cached_property
    def floats(self) -> Array:
        return shares(self.given)

    def difference(self, row: Any) -> tuple[int, dict[int, int]]:
        """A pair's gain over the policy is a positive multiple of constant + Σ coefficient·V."""
        model, own = self.model, self.row_of[self.model.state[row]]
        mine, theirs = model.total[row], self.rows.total[own]
        change: dict[int, int] = defaultdict(int)
        for moves, factor in ((model.moves(row), theirs), (self.rows.moves(own), -mine)):
            for successor, weight in moves:
                change[successor] += weight * factor
        constant = model.paid[row] * theirs - self.rows.paid[own] * mine
        factor = model.discount.numerator * model.unit
        return constant, {state: amount * factor for state, amount in change.items() if amount}
