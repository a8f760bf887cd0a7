"""Tables that give a value to a model's states, pairs or moves: features, rewards and policies."""

import re
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.files import cells
from cvxbirl.files.tables import Table, Vocabulary, key
from cvxbirl.model.checks import SUM_TOLERANCE
from cvxbirl.model.labels import as_labels
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy
from cvxbirl.model.rewards import mean_over_successors
from cvxbirl.numerics.arrays import Array, entry_rows, first

KEYS = ("state", "action", "next_state")
# What pandas, Polars, R and Parquet call an index that has no name.
SAVED_INDEX = re.compile(r"|unnamed\d+|index|level\d+|indexlevel\d+|rownr|rownames|column0")


class ValuedTables:
    """Reads such tables for one model. Unless `strict`, rows for other labels are passed over."""

    def __init__(self, mdp: MDP, strict: bool = True) -> None:
        self.mdp, self.strict = mdp, strict
        self.states, self.actions = (
            Vocabulary(mdp.states, "state"),
            Vocabulary(mdp.actions, "action"),
        )

    def features(self, table: Table, notes: list[str]) -> tuple[Any, tuple[str, ...]]:
        keys, places = {table.place(name) for name in KEYS}, []
        for place, header in enumerate(table.headers):
            if place in keys or table.is_empty(place):
                continue
            if not table.has_numbers(place):
                notes.append(
                    f'{table.name}: the column "{header}" holds no numbers, so it is not a feature.'
                )
            elif not _is_index(table, place):
                places.append(place)
            elif key(header) == "index":
                notes.append(
                    f'{table.name}: the column "{header}" numbers the rows, so it is not a feature.'
                )
        if not places:
            raise InputError(
                f"{table.name} has no column of numbers. Add one for each feature, or remove the "
                "table."
            )
        names = as_labels(
            [_feature_name(table.headers[place]) for place in places],
            len(places),
            f"{table.name}: the header",
        )
        layout = _Layout(self, table)
        return sp.hstack(
            [sp.csc_array(layout.values(place)[:, None]) for place in places], format="csr"
        ), names

    def reward(self, source: Any) -> Array:
        table = Table(source, "reward", ["state", "reward"])
        layout = _Layout(self, table)
        values = layout.values(table.require("reward"))
        return values if layout.per_state else values.reshape(self.mdp.shape)

    def policy(self, source: Any) -> Array:
        table, mdp = Table(source, "policy", ["state", "action"]), self.mdp
        state = table.indices("state", self.states)
        action = table.indices("action", self.actions, optional=True, strict=False)
        acting = ~mdp.ends[state]
        if (acting & (action < 0)).any():
            row = first(acting & (action < 0))
            codes, labels = table.labels("action", optional=True)
            raise table.error(row, self.actions.unknown(labels[codes[row]]))
        chance = table.numbers("probability") if "probability" in table else np.ones(len(state))
        rows = np.flatnonzero(acting)
        policy = _scatter(
            table,
            rows,
            (state * mdp.n_actions + action)[rows],
            chance,
            mdp.available.size,
            "probability",
        )
        try:
            return checked_policy(mdp, policy.reshape(mdp.shape))
        except InputError as error:
            raise InputError(str(error).replace("policy", table.name, 1)) from None

    def initial(self, source: Any) -> Array:
        table = Table(source, "initial", ["state", "probability"])
        state, chance = table.indices("state", self.states), table.numbers("probability")
        if (chance < 0).any():
            raise table.error(first(chance < 0), "the probability is negative.")
        initial = _scatter(
            table, np.arange(len(state)), state, chance, self.mdp.n_states, "probability"
        )
        if abs(initial.sum() - 1) > SUM_TOLERANCE:
            raise InputError(f"{table.name}: the probabilities sum to {initial.sum():.9g}, not 1.")
        return initial


class _Layout:
    """Where each row of a table belongs: a state, a pair, or a move that is then averaged."""

    def __init__(self, owner: ValuedTables, table: Table) -> None:
        self.table, self.mdp = table, owner.mdp
        mdp, strict = owner.mdp, owner.strict
        given = [name in table and not table.is_empty(name) for name in KEYS]
        self.per_state, self.per_move = not any(given[1:]), given[2]
        slot = state = table.indices("state", owner.states, strict=strict)
        usable, needed = state >= 0, ~mdp.ends
        if not self.per_state:
            action = table.indices("action", owner.actions, strict=strict)
            slot, usable, needed = (
                state * mdp.n_actions + action,
                usable & (action >= 0),
                mdp.available.ravel(),
            )
        if self.per_move:
            successor = table.indices("next_state", owner.states, strict=strict)
            moves = (
                entry_rows(mdp.transitions).astype(np.int64) * mdp.n_states
                + mdp.transitions.indices
            )
            wanted = slot * mdp.n_states + successor
            slot = np.searchsorted(moves, wanted).clip(max=len(moves) - 1)
            usable, needed = (
                usable & (successor >= 0) & (moves[slot] == wanted),
                np.ones(len(moves), bool),
            )
        self.rows, self.slots, self.size = np.flatnonzero(usable), slot[usable], len(needed)
        missing = needed & (np.bincount(self.slots, minlength=self.size) == 0)
        if missing.any():
            raise InputError(
                f"{table.name} has no row for {self._name(first(missing))} ({missing.sum()} "
                "missing in all). Give every one a row; write 0 for zero."
            )

    def values(self, place: int) -> Array:
        table = self.table
        values = _scatter(
            table, self.rows, self.slots, table.numbers(place), self.size, table.headers[place]
        )
        return mean_over_successors(self.mdp, values) if self.per_move else values

    def _name(self, slot: int) -> str:
        mdp = self.mdp
        if self.per_move:
            successor = mdp.states[mdp.transitions.indices[slot]]
            return f'{mdp.name(entry_rows(mdp.transitions)[slot])}, next state "{successor}"'
        return f'state "{mdp.states[slot]}"' if self.per_state else mdp.name(slot)


def _scatter(table: Table, rows: Array, slots: Array, values: Array, size: int, name: str) -> Array:
    """The rows' values in their slots. A row may repeat, but not with another value."""
    result = np.zeros(size)
    result[slots] = values[rows]
    clash = result[slots] != values[rows]
    if clash.any():
        same = rows[slots == slots[first(clash)]]
        other = same[first(values[same] != values[same[0]])]
        codes, states = table.labels("state")
        raise table.error(
            other,
            f'state "{states[codes[other]]}" has two different values of "{name}": {values[other]} '
            f"here, and {values[same[0]]} at {table.unit} {table.lines[same[0]]}. Keep one row.",
        )
    return result


def _is_index(table: Table, place: int) -> bool:
    """A data frame's saved index. One that has a name must also look like row numbers."""
    header = table.headers[place]
    if (
        header.startswith("'")
        or not SAVED_INDEX.fullmatch(key(header))
        or (header and not key(header))
    ):
        return False
    codes, labels = table.labels(place, optional=True)
    return key(header) != "index" or (
        len(set(labels)) == len(codes) and all(map(str.isdigit, labels))
    )


def feature_header(name: str) -> str:
    """Apostrophes enclose a feature's name that would be read as something else."""
    reserved = key(name) in map(key, KEYS) or (key(name) and SAVED_INDEX.fullmatch(key(name)))
    return f"'{name}'" if reserved or name[0] == "'" or cells.escape(name) != name else name


def _feature_name(header: str) -> str:
    return header[1:-1] if len(header) > 2 and header[0] == header[-1] == "'" else header
