"""The demonstrations table, as people and RL tools write it.

A row is a decision. Where it led is the row's `next_state`, or else the state of the next step. A
row with no action only says where its trajectory stopped. Flags say how an episode ended: it
*terminated* in a terminal state, or was *truncated*, as by a time limit, and has not ended.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError
from cvxbirl.files import cells
from cvxbirl.files.cells import key
from cvxbirl.files.resets import refuse_resets
from cvxbirl.files.sequences import Sequences
from cvxbirl.files.sources import missing_columns
from cvxbirl.files.spelling import list_it, refuse_missing
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.files.unread import DONE, FLAGS, RENAME_COUNT, TERMINATED, TRUNCATED, unread_notes
from cvxbirl.model.demonstrations import Demonstrations, from_log
from cvxbirl.numerics.arrays import NONE, Array, first

TRAJECTORY = ("trajectory", "episode", "episode_id")
RENAME_FLAG = 'write it as a column "terminated" or "truncated", set on each episode\'s last step'

_OPTIONAL = ("step", "next_state", "goal", "count", "cluster", *FLAGS)
_TRUE = ("1", "true", "t", "yes")
_FALSE = ("0", "false", "f", "no")
_EXACT_NAMES = "set exact_names = true in problem.toml"
# The keys of columns that cannot be the trajectories' names under another heading.
_NO_NAMES = re.compile(r"state|action|step|goal|count|cluster|reward|index|unnamed\d+|")
_FLAG_ADVICE = (
    'If "done" is also set at time limits, as in old Gym, give the columns "terminated" and '
    '"truncated" in its place. If an automatic reset adds a row after each ending, delete it.'
)


class Log:
    """Reads the table. Its arrays have an entry for each row, in the table's order.

    Args:
        actions: the labels known to be actions.
        complete: there are no others. If there may be, NA before a last row is ambiguous.
        exact_names: the trajectories' names are taken as written.
    """

    def __init__(
        self,
        source: Any,
        actions: Sequence[str],
        complete: bool = True,
        role: str = "demonstrations",
        exact_names: bool = False,
    ) -> None:
        table = Table(source, role, ["state", "action"])
        self.table = table
        self.exact_names = exact_names
        read = ["state", "action", table.filled(*TRAJECTORY) or "trajectory", *_OPTIONAL]
        self.notes = unread_notes(table, read, flags=RENAME_FLAG, weights=RENAME_COUNT)
        self.has_successors = bool(table.filled("next_state"))
        self.has_flags = bool(table.filled(*FLAGS))
        self.ended, self.cut = endings(table)
        self.stops = table.blanks("action", actions)  # rows with no action
        if self.has_flags and self.has_successors:
            self._refuse_resets()
        self._arrange(exact_names)
        if not complete:
            self._refuse_doubtful_actions()
        if self.stops.all():
            raise InputError(f'{table.name} holds no decision. Fill in the column "action".')

    def demonstrations(
        self, states: Vocabulary, actions: Vocabulary, end: int = NONE
    ) -> Demonstrations:
        """The decisions. One that ends an episode in a state that is not named leads to `end`."""
        state = self.table.indices("state", states)
        action = np.where(self.stops, NONE, self.table.indices("action", actions, optional=True))
        successor = self._successors(states)
        successor[self.ends_unnamed(states)] = end
        table = self.table
        trajectories = self.trajectories
        names = trajectories.names
        goals = np.full(len(trajectories.names), NONE)
        if "goal" in table:
            goal = table.indices("goal", states, optional=True)
            goals = trajectories.one_each(goal, goal != NONE, "goal")
        counts = trajectories.counts()
        remedy = None if self.exact_names else _EXACT_NAMES
        clusters = trajectories.clusters(table.filled("cluster"), remedy)
        trajectory, step, state, action, successor = (
            rows[self.order] for rows in (trajectories.member, self.step, state, action, successor)
        )
        try:
            return from_log(
                trajectory, step, state, action, goals, names, counts, successor, clusters
            )
        except InputError as error:
            raise self.renamed(error) from None

    def renamed(self, error: InputError) -> InputError:
        """An error about "demonstrations", with the table's own name."""
        return self.table.renamed(error, "demonstrations")

    def visited(self) -> list[str]:
        """The labels in the `state` column, but for stray rows such as a footer."""
        stray = self.stops & ~np.isin(np.arange(len(self.table)), self.following)
        return self.table.seen("state", ~stray | bool(self.table.filled(*TRAJECTORY)))

    def ends_unnamed(self, states: Vocabulary) -> Array:
        """The rows that end an episode without saying in which state."""
        return self.ended & ~self.stops & (self._successors(states) == NONE)

    def terminal(self, states: Vocabulary, listed: Array) -> Array:
        """The listed states, and those where nobody acts and all arrivals are marked or cut."""
        state = self.table.indices("state", states)
        arrival, marked, cut = self._arrivals(states)
        goes_on = np.union1d(state[~self.stops], arrival[~marked & ~cut])
        self.table.refuse(
            marked & np.isin(arrival, np.setdiff1d(goes_on, [NONE, *listed])),
            lambda row: (
                f'an episode ends in state "{states.labels[arrival[row]]}", but others go '
                f"on from there, so the marks disagree. {_FLAG_ADVICE}"
            ),
        )
        return np.setdiff1d(np.append(arrival[marked], listed), [NONE])

    def check_ends(self, states: Vocabulary, ends: Array) -> None:
        """Refuse an episode that ends in a state where a given model goes on."""
        if self.has_flags:
            arrival, marked, _ = self._arrivals(states)
            refuse_false_ends(self.table, marked & (arrival != NONE), arrival, states, ends)

    def _refuse_doubtful_actions(self) -> None:
        """NA with an outcome is an action of that name, or one that was not recorded."""
        table = self.table
        has_outcome = self.following != NONE
        if self.has_successors:
            has_outcome |= ~table.blanks("next_state")
        words = self.stops & ~table.holds("action", {""})
        refuse_missing(table, "action", words & has_outcome, remedy=list_it("action"))

    def _refuse_resets(self) -> None:
        """Refuse the rows that an automatic reset writes; see `resets`."""
        table = self.table
        states = table.vocabulary("state")
        action = np.where(self.stops, NONE, table.labels("action", optional=True)[0])
        arrival = table.indices("next_state", states, optional=True, strict=False)
        refuse_resets(table, table.indices("state", states), action, arrival, self.ended | self.cut)

    def _arrange(self, exact_names: bool) -> None:
        """Find each row's trajectory and step, the rows' order, and the row of each next step."""
        table = self.table
        step = table.steps("step") if table.filled("step") else None
        column = table.filled(*TRAJECTORY)
        if column:
            trajectories = Sequences.of(table, column, None if exact_names else _EXACT_NAMES)
            if not exact_names:
                trajectories.refuse_slips(step, _EXACT_NAMES)
        else:
            member = np.append(0, np.cumsum(self._breaks(step)))
            names = tuple(map(str, range(member[-1] + 1)))
            trajectories = Sequences(table, "trajectory", names, member)
        self.trajectories = trajectories
        if step is None:
            step = pd.Series(trajectories.member).groupby(trajectories.member).cumcount().to_numpy()
        self.step = step
        self.order = trajectories.order(step, "step")
        before = trajectories.previous(self.order)
        table.refuse(
            (before != NONE) & (self.ended | self.cut)[before] & ~self.stops,
            lambda row: (
                f"step {step[row]} of {trajectories.name(row)} follows the episode's end "
                f"at {table.where(before[row])}. Delete it, or give each episode its own name."
            ),
        )
        adjacent = np.flatnonzero((before != NONE) & (step == step[before] + 1))
        self.following = np.full(len(table), NONE)
        self.following[before[adjacent]] = adjacent

    def _breaks(self, steps: Array | None) -> Array:
        """With no names for the trajectories: whether each row after the first starts one."""
        table = self.table
        unread = [header for header in table.headers if not _NO_NAMES.fullmatch(key(header))]
        if unread and not (self.has_flags or self.has_successors):
            raise missing_columns(table.name, ["trajectory"], table.headers)
        breaks = self.stops[:-1] | ((self.ended | self.cut)[:-1] & ~self.stops[1:])
        if steps is not None:
            breaks |= np.diff(steps) <= 0
        if self.has_successors:
            states = table.vocabulary("state")
            successor = table.indices("next_state", states, optional=True, strict=False)
            jumps = successor[:-1] != table.indices("state", states)[1:]
            breaks |= jumps & ~table.blanks("next_state")[:-1]
        return breaks

    def _successors(self, states: Vocabulary) -> Array:
        """The state that each row led to, or NONE."""
        table = self.table
        state = self.table.indices("state", states)
        implied = np.where(self.following == NONE, NONE, state[self.following])
        if not self.has_successors:
            return implied
        written = table.indices("next_state", states, optional=True)
        table.refuse(
            (written != NONE) & (implied != NONE) & (written != implied),
            lambda row: (
                f'the next state is "{states.labels[written[row]]}", but the next step is '
                f'in "{states.labels[implied[row]]}" ({table.where(self.following[row])}). '
                'Correct one or, if steps are missing between them, leave a gap in "step".'
            ),
        )
        return np.where(written == NONE, implied, written)

    def _arrivals(self, states: Vocabulary) -> tuple[Array, Array, Array]:
        """Where each decision led, and whether it terminated or was truncated.

        A flag may stand on the decision, or on a row after it that has no action.
        """
        then_stops = (self.following != NONE) & self.stops[self.following]
        ended, cut = (flag | (then_stops & flag[self.following]) for flag in (self.ended, self.cut))
        return np.where(self.stops, NONE, self._successors(states)), ended, cut


def endings(table: Table) -> tuple[Array, Array]:
    """The rows that terminate an episode, and those that only cut it short."""
    terminated, truncated, done = (_flag(table, names) for names in (TERMINATED, TRUNCATED, DONE))
    ended = terminated if table.filled(*TERMINATED) else done & ~truncated
    return ended, (truncated | done) & ~ended


def refuse_false_ends(
    table: Table, marked: Array, arrival: Array, states: Vocabulary, ends: Array
) -> None:
    """Refuse a row that is marked as an ending, but arrives in a state that is not terminal."""
    table.refuse(
        marked & ~ends[arrival],
        lambda row: (
            f'an episode ends in state "{states.labels[arrival[row]]}", which is not '
            f"terminal. If episodes do end there, list it under `terminal`. {_FLAG_ADVICE}"
        ),
    )


def _flag(table: Table, names: Sequence[str]) -> Array:
    """The rows in which any of these columns is set."""
    marked = np.zeros(len(table), bool)
    for name in filter(table.filled, names):
        codes, labels = table.labels(name, optional=True)
        words = list(map(cells.normal_form, labels))
        wrong = ~np.isin(words, (*_TRUE, *_FALSE))[codes] & ~table.blanks(name)
        if wrong.any():
            raise table.error(
                first(wrong),
                f'"{name}" is "{table.cell(first(wrong), name)}". Write true or false, or 1 or 0; '
                "or, if the column does not mark where episodes end, rename it.",
            )
        marked |= np.isin(words, _TRUE)[codes]
    return marked
