"""The transitions table: a row for each outcome of each available action."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.files.cells import normal_form
from cvxbirl.files.spelling import list_it, refuse_slips, side_by_side
from cvxbirl.files.tables import MAX_ROUNDING, Table, Vocabulary
from cvxbirl.files.unread import FLAGS, unread_notes
from cvxbirl.model.labels import suggestion
from cvxbirl.model.mdp import MDP, check_size
from cvxbirl.numerics.arrays import Array

MAX_DENOMINATOR = 2**50  # counts up to this size, and their sums, are exact as floats


@dataclass(frozen=True)
class ProblemSettings:
    """What problem.toml says. `states` and `actions` come first in their order."""

    discount: float
    terminal: list[str]
    states: list[str]
    actions: list[str]
    endless: str | None
    exact_names: bool

    def terminal_among(self, states: Vocabulary) -> Array:
        for label in states.lacking(self.terminal):
            raise InputError(f"terminal (problem.toml): {states.unknown(label)}")
        return states.find(self.terminal)


class Transitions:
    """Reads the table into `mdp`. Unless `with_reward`, a column of rewards goes unread."""

    def __init__(self, source: Any, settings: ProblemSettings, with_reward: bool) -> None:
        table = Table(source, "transitions", ["state", "action", "next_state"])
        self.table = table
        self.amount = "count" if "count" in table and "probability" not in table else "probability"
        read = ["state", "action", "next_state", self.amount, *FLAGS]
        # A table often keeps the counts that its probabilities came from.
        self.notes = unread_notes(
            table,
            [*read, "reward"] if with_reward else read,
            weights='name it "count", with no column "probability"',
            harmless=["count"],
        )
        self.states = _states(table, settings)
        self.actions = table.vocabulary("action", settings.actions)
        terminal = settings.terminal_among(self.states)
        n_states = len(self.states)
        n_actions = len(self.actions)
        check_size(n_states, n_actions)
        self.successor = table.indices("next_state", self.states, why_unknown=self._why_no_state)
        state = table.indices("state", self.states)
        action = table.indices("action", self.actions)
        self.pair = state * n_actions + action
        self.acts = ~np.isin(state, terminal)
        # Saved folders list only the labels that are alike in the narrow sense.
        for known, indices, listed, evidence in (
            (self.states, state, settings.states, self._entered),
            (self.actions, action, settings.actions, self._offered),
        ):
            refuse_slips(table, known, indices, listed, evidence, list_it(known.kind), normal_form)
        self.amounts = self._amounts()
        moves = self.amounts, (self.pair, self.successor)
        matrix = sp.csr_array(moves, shape=(n_states * n_actions, n_states))
        labels = self.states.labels, self.actions.labels
        self.mdp = MDP(
            matrix,
            settings.discount,
            None,
            terminal,
            *labels,
            counts=True,
            endless=settings.endless,
        )

    def reward(self) -> Array | None:
        """The `reward` column, if there is one, averaged over each pair's rows by probability."""
        if not self.table.filled("reward"):
            return None
        used = self.acts & (self.amounts > 0)
        pair = self.pair[used]
        amounts = self.amounts[used]
        rewards = self.table.numbers("reward", needed=used)[used]
        # Measured from one of the pair's own rewards, a reward that never varies stays exact.
        base = np.zeros(self.mdp.available.size)
        base[pair] = rewards
        chances = amounts / np.bincount(pair, amounts)[pair]
        spread = np.bincount(pair, chances * (rewards - base[pair]), len(base))
        return (base + spread).reshape(self.mdp.shape)

    def _why_no_state(self, label: str) -> str:
        return (
            f'the next state "{label}" has no actions and is not terminal. Give it transitions, or '
            f"list it under `terminal` in problem.toml. {suggestion(label, self.states.labels)}"
        )

    def _amounts(self) -> Array:
        """Each row's probability or count."""
        table = self.table
        column = self.amount
        codes, exact = table.exact_numbers(column)
        amounts = exact.astype(float)[codes]
        table.refuse(amounts < 0, f"the {column} is negative.")
        if column == "probability":
            sums = np.bincount(self.pair, amounts)[self.pair]
            table.refuse(
                table.misses_one(column, self.pair, sums) & (sums > 0) & self.acts,
                lambda row: (
                    f'the probabilities of state "{table.cell(row, "state")}", action "'
                    f'{table.cell(row, "action")}" sum to {sums[row]:.9g}, not 1. If they are '
                    'counts, name the column "count". If they are rounded, write more digits, or '
                    "fractions such as 1/3."
                ),
            )
        if exact.dtype == object:
            _clear_denominators(amounts, exact[codes], self.pair)
        return amounts

    def _entered(self, group: Array) -> Array:
        """Lookalike states are meant if moves lead to each."""
        return np.isin(np.arange(len(group)), self.successor)

    def _offered(self, group: Array) -> Array:
        """Lookalike actions are meant if one state offers them, each with all its probability."""
        chances = self.table.numbers("probability") if "probability" in self.table else None
        whole = np.flatnonzero(np.bincount(self.pair, chances) >= 1 - MAX_ROUNDING)
        state, action = np.divmod(whole, len(self.actions))
        return side_by_side(action, state)(group)


def _states(table: Table, settings: ProblemSettings) -> Vocabulary:
    """A successor is a new state only if it is terminal; else it must match one that acts."""
    acting = table.seen("state")
    others = sorted(set(table.seen("next_state")) - set(acting))
    ends = set(others) - set(Vocabulary(settings.terminal, "state").lacking(others))
    return Vocabulary.of("state", settings.states, [*acting, *ends])


def _clear_denominators(amounts: Array, exact: Array, pair: Array) -> None:
    """Turn each pair that has a fraction into whole counts, so that proofs see 1/3 exactly."""
    rows = np.flatnonzero(np.isin(pair, pair[[isinstance(value, Fraction) for value in exact]]))
    known: dict[tuple[Fraction | float, ...], list[float]] = {}
    for members in pd.Series(rows).groupby(pair[rows]).indices.values():
        values = tuple(exact[rows[members]])
        if values not in known:
            ratios = [Fraction(str(value)) for value in values]
            scale = math.lcm(*(ratio.denominator for ratio in ratios))
            scale = scale if scale < MAX_DENOMINATOR else 1
            known[values] = [float(ratio * scale) for ratio in ratios]
        amounts[rows[members]] = known[values]
