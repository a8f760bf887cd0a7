"""Tables of values on a model's states, pairs or moves: features, rewards, policies and bounds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.files import cells
from cvxbirl.files.cells import key
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.files.unread import is_named_like_an_index, may_be_index, unread_notes
from cvxbirl.model.checks import SUM_TOLERANCE
from cvxbirl.model.labels import as_labels
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy
from cvxbirl.model.rewards import mean_over_successors
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, first, shares, stored_at

KEYS = ("state", "action", "next_state")
NO_FEATURE = " If the column is no feature, as ids and lists are not, drop it instead."


class ValuedTables:
    """Reads such tables for one model. Unless `strict`, rows for other labels are passed over.

    `notes` gathers those on the tables that have been read.
    """

    def __init__(self, mdp: MDP, strict: bool = True) -> None:
        self.mdp = mdp
        self.strict = strict
        self.notes: list[str] = []
        self.states = Vocabulary(mdp.states, "state")
        self.actions = Vocabulary(mdp.actions, "action")

    def features(self, table: Table) -> tuple[Sparse, tuple[str, ...]]:
        """The features and their names."""
        places = feature_columns(table)
        self.notes += unread_notes(table, [*KEYS, *places])
        names = [_feature_name(table.headers[place]) for place in places]
        placement = _Placement(self, table, with_arrivals=True)
        columns = [sp.csc_array(placement.values(place, NO_FEATURE)[:, None]) for place in places]
        matrix = sp.csr_array(sp.hstack(columns, format="csr"))
        return matrix, as_labels(names, len(names), f"{table.name}: the header")

    def reward(self, source: Any) -> Array:
        """The (S,) or (S, A) reward in a table of states, pairs or moves."""
        table = Table(source, "reward", ["state", "reward"])
        self.notes += unread_notes(table, [*KEYS, "reward"])
        placement = _Placement(self, table)
        values = placement.values(table.require("reward"))
        return values if placement.per_state else values.reshape(self.mdp.shape)

    def policy(self, source: Any) -> Array:
        """The (S, A) policy in a table of actions, with or without probabilities."""
        table = Table(source, "policy", ["state", "action"])
        mdp = self.mdp
        read = ["state", "action", "probability"]
        self.notes += unread_notes(
            table,
            read,
            weights='give shares, in a column "probability"',
            harmless=["count"] if "probability" in table else [],
        )
        state = table.indices("state", self.states)
        action = table.indices("action", self.actions, optional=True, strict=False)
        acting = ~mdp.ends[state]
        table.refuse(
            acting & (action < 0), lambda row: self.actions.unknown(table.cell(row, "action"))
        )
        rows = np.flatnonzero(acting)
        pair = state * mdp.n_actions + action
        has_chances = "probability" in table
        chance = table.numbers("probability", acting) if has_chances else np.ones(len(table))
        policy = _scatter(table, rows, pair[rows], chance, mdp.available.size, "probability")
        policy = policy.reshape(mdp.shape)
        if has_chances:
            policy = _without_rounding(table, policy, state)
        try:
            return checked_policy(mdp, policy)
        except InputError as error:
            raise table.renamed(error, "policy") from None

    def initial(self, source: Any) -> Array:
        """The (S,) probabilities of the first state."""
        table = Table(source, "initial", ["state", "probability"])
        self.notes += unread_notes(table, ["state", "probability"], harmless=["count"])
        state = table.indices("state", self.states)
        chance = table.amounts("probability")
        rows = np.arange(len(table))
        initial = _scatter(table, rows, state, chance, self.mdp.n_states, "probability")
        (initial,) = _without_rounding(table, initial[None], np.zeros_like(state))
        if abs(initial.sum() - 1) > SUM_TOLERANCE:
            raise InputError(f"{table.name}: the probabilities sum to {initial.sum():.9g}, not 1.")
        return initial


class _Placement:
    """Where each row of a table belongs: in the slot of a state, a pair, or a move.

    `with_arrivals`, a table of pairs may give a terminal state a row with no action. The states'
    slots then follow those of the pairs; see `Features`.
    """

    def __init__(self, owner: ValuedTables, table: Table, with_arrivals: bool = False) -> None:
        self.table = table
        self.mdp = owner.mdp
        self.per_move = bool(table.filled("next_state"))
        self.per_state = not table.filled("action", "next_state")
        self.arrivals = np.zeros(len(table), bool)
        if with_arrivals and not (self.per_state or self.per_move):
            state = table.indices("state", owner.states, strict=owner.strict)
            self.arrivals = table.blanks("action") & (state >= 0) & self.mdp.ends[state]
            self.arrivals &= table.indices("action", owner.actions, True, strict=False) < 0
        slot, needed = self._slots(owner)
        self.rows = np.flatnonzero(slot >= 0)
        self.size = len(needed)
        self.slots = slot[self.rows]
        # A terminal state needs no row, but the value in one counts.
        self.counts = (slot >= 0) & (needed[slot] | self.per_state | self.arrivals)
        missing = needed & (np.bincount(self.slots, minlength=self.size) == 0)
        if missing.any():
            raise InputError(
                f"{table.name} has no row for {self._name(first(missing))} ({missing.sum()} "
                "missing in all). Give every one a row; write 0 for zero."
            )

    def values(self, place: int, advice: str = "") -> Array:
        """A column's value for each state or pair. Values on moves are averaged."""
        table = self.table
        numbers = self.table.numbers(place, self.counts, advice)
        values = _scatter(table, self.rows, self.slots, numbers, self.size, table.headers[place])
        return mean_over_successors(self.mdp, values) if self.per_move else values

    def _slots(self, owner: ValuedTables) -> tuple[Array, Array]:
        """Each row's slot, or -1 if the model has none for it; and the slots that need a row."""
        table = self.table
        mdp = self.mdp
        state = table.indices("state", owner.states, strict=owner.strict)
        if self.per_state:
            return state, ~mdp.ends
        has_arrivals = bool(self.arrivals.any())
        action = table.indices("action", owner.actions, has_arrivals, owner.strict)
        pair = np.where((state < 0) | (action < 0), -1, state * mdp.n_actions + action)
        if has_arrivals:
            table.refuse(
                table.blanks("action") & (action < 0) & (state >= 0) & ~self.arrivals,
                "the action is empty. Only a terminal state may have a row with none.",
            )
            needed = np.append(mdp.available, np.zeros(mdp.n_states, bool))
            return np.where(self.arrivals, mdp.available.size + state, pair), needed
        if not self.per_move:
            return pair, mdp.available.ravel()
        successor = table.indices("next_state", owner.states, strict=owner.strict)
        return stored_at(mdp.transitions, pair, successor), np.ones(mdp.transitions.nnz, bool)

    def _name(self, slot: int) -> str:
        """The state, pair or move of a slot, in words."""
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
        state = table.cell(other, "state")
        raise table.error(
            other,
            f'state "{state}" has two different values of "{name}": {values[other]} '
            f"here, and {values[same[0]]} at {table.where(same[0])}. Keep one row.",
        )
    return result


def _without_rounding(table: Table, chances: Array, groups: Array) -> Array:
    """Rescale each row of `chances` that misses a sum of 1 only because the table rounds it."""
    sums = chances.sum(axis=1)
    rounded = np.abs(sums - 1) > SUM_TOLERANCE
    rounded[groups[table.misses_one("probability", groups, sums[groups])]] = False
    return np.where(rounded[:, None], shares(chances), chances)


def read_intervals(source: Any, mdp: MDP) -> tuple[Sparse, Sparse]:
    """The (S*A, S) low and high bounds. A move that has no row cannot happen."""
    table = Table(source, "intervals", ["state", "action", "next_state", "low", "high"])
    states = Vocabulary(mdp.states, "state")
    action = table.indices("action", Vocabulary(mdp.actions, "action"))
    pair = table.indices("state", states) * mdp.n_actions + action
    successor = table.indices("next_state", states)
    table.refuse_repeats(pair.astype(int) * mdp.n_states + successor, "move")
    low = table.amounts("low")
    high = table.amounts("high")
    table.refuse(low > high, '"low" is above "high".')
    table.refuse(high > 1, '"high" is above 1. Give a probability.')
    places = pair, successor
    shape = mdp.transitions.shape
    return sp.csr_array((low, places), shape=shape), sp.csr_array((high, places), shape=shape)


def attribute_columns(table: Table, keys: Sequence[str]) -> list[int]:
    """The places of the columns of numbers, other than the keys and an index."""
    taken = {table.place(name) for name in keys}
    places = [
        place
        for place in range(len(table.headers))
        if place not in taken and table.has_numbers(place) and not may_be_index(table, place)
    ]
    for place in places:
        if not table.headers[place]:
            raise InputError(f"{table.name}: column {place + 1} has numbers but no name. Name it.")
    return places


def feature_columns(table: Table) -> list[int]:
    """The places of a features table's features."""
    places = attribute_columns(table, KEYS)
    if places:
        return places
    raise InputError(
        f"{table.name} has no column of numbers. Add one for each feature, or remove the table."
    )


def feature_header(name: str) -> str:
    """Apostrophes enclose a feature's name that would be read as something else."""
    reserved = is_named_like_an_index(name) or key(name) in map(key, KEYS)
    return f"'{name}'" if reserved or name[0] == "'" or cells.escape(name) != name else name


def _feature_name(header: str) -> str:
    return header[1:-1] if len(header) > 2 and header[0] == header[-1] == "'" else header
