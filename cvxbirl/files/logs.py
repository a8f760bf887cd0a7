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
from cvxbirl.files.sources import key, missing_columns
from cvxbirl.files.tables import EXACT_WHOLE, Table, Vocabulary
from cvxbirl.model.demonstrations import NONE, Demonstrations, from_log
from cvxbirl.numerics.arrays import Array, first

# Each column's name, then those that D4RL, Minari and Stable-Baselines3 give it.
TRAJECTORY = ("trajectory", "episode", "episode_id")
TERMINATED = ("terminated", "terminals", "terminations")
TRUNCATED = ("truncated", "timeouts", "truncations")
DONE = ("done", "dones")  # terminated, unless another flag says otherwise
FLAGS = (*TERMINATED, *TRUNCATED, *DONE)
_TRUE, _FALSE = ("1", "true", "t", "yes"), ("0", "false", "f", "no", "", "na", ".")
# The keys of columns that cannot be the trajectories' names under another heading.
_NO_NAMES = re.compile(r"state|action|step|goal|count|reward|index|unnamed\d+|")
_FLAG_ADVICE = (
    'If "done" is also set at time limits, as in old Gym, give the columns "terminated" and '
    '"truncated" in its place.'
)


class Log:
    """Reads the table. Its arrays have an entry for each row, in the table's order.

    Args:
        actions: the labels known to be actions.
        complete: there are no others. If there may be, NA is one when it is seen to be taken.
    """

    def __init__(
        self,
        source: Any,
        actions: Sequence[str],
        complete: bool = True,
        role: str = "demonstrations",
    ) -> None:
        self.table = table = Table(source, role, ["state", "action"])
        self.notes: list[str] = []
        refuse_weights(table, "trajectory")
        self.has_successors = bool(table.filled("next_state"))
        self.has_flags = bool(table.filled(*FLAGS))
        self.ended, self.cut = endings(table)
        self.stops = self._stops(actions)
        self._arrange()
        if not complete:
            self._admit_missing_as_action()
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
        goals = np.full(len(self.names), NONE)
        if "goal" in self.table:
            goal = self.table.indices("goal", states, optional=True)
            goals = self._per_trajectory(goal, goal != NONE, "goal")
        trajectory, step, state, action, successor = (
            column[self.order] for column in (self.trajectory, self.step, state, action, successor)
        )
        weights = self._counts()
        try:
            return from_log(trajectory, step, state, action, goals, self.names, weights, successor)
        except InputError as error:
            raise self.renamed(error) from None

    def renamed(self, error: InputError) -> InputError:
        """An error about "demonstrations", with the table's own name."""
        return InputError(re.sub(r"\Ademonstrations", lambda _: self.table.name, str(error)))

    def visited(self) -> list[str]:
        """The labels in the `state` column, but for stray rows such as a footer."""
        codes, labels = self.table.labels("state")
        stray = self.stops & ~np.isin(np.arange(len(codes)), self.following)
        named = self.table.filled(*TRAJECTORY)
        return labels if named else [labels[code] for code in np.unique(codes[~stray])]

    def ends_unnamed(self, states: Vocabulary) -> Array:
        """The rows that end an episode without saying in which state."""
        return self.ended & ~self.stops & (self._successors(states) == NONE)

    def terminal(self, states: Vocabulary, listed: Array) -> Array:
        """The listed states, and those where nobody acts and all arrivals are marked or cut."""
        state, (arrival, marked, cut) = self.table.indices("state", states), self._arrivals(states)
        goes_on = np.union1d(state[~self.stops], arrival[~marked & ~cut])
        wrong = marked & np.isin(arrival, np.setdiff1d(goes_on, [NONE, *listed]))
        if wrong.any():
            raise self.table.error(
                first(wrong),
                f'an episode ends in state "{states.labels[arrival[first(wrong)]]}", but others '
                f"go on from there, so the marks disagree. {_FLAG_ADVICE}",
            )
        return np.setdiff1d(np.append(arrival[marked], listed), [NONE])

    def check_ends(self, states: Vocabulary, ends: Array) -> None:
        """Refuse an episode that ends in a state where a given model goes on."""
        if self.has_flags:
            arrival, marked, _ = self._arrivals(states)
            refuse_false_ends(self.table, marked & (arrival != NONE), arrival, states, ends)

    def _stops(self, actions: Sequence[str]) -> Array:
        """The rows with no action."""
        none = {"", *cells.MISSING} - set(actions)
        codes, labels = self.table.labels("action", optional=True)
        return np.array([label in none for label in labels])[codes]

    def _admit_missing_as_action(self) -> None:
        codes, labels = self.table.labels("action", optional=True)
        has_outcome = self.following != NONE
        if self.has_successors:
            has_outcome |= ~self.table.blanks("next_state")
        taken = {labels[code] for code in np.unique(codes[self.stops & has_outcome])} - {""}
        for label in sorted(taken):
            self.stops &= np.array([other != label for other in labels])[codes]
            self.notes.append(
                f'{self.table.name}: "{label}" is read as an action, since a trajectory goes on '
                "after it. If it means that the action is unknown, delete those rows."
            )
        if taken:
            self._arrange()

    def _arrange(self) -> None:
        """Find each row's trajectory and step, the rows' order, and the row of each next step."""
        table, steps = self.table, self._written_steps()
        if column := table.filled(*TRAJECTORY):
            known = Vocabulary.of("trajectory", [], table.labels(column)[1])
            self.trajectory, self.names = table.indices(column, known), known.labels
            self._check_names(known, steps)
        else:
            self.trajectory = np.append(0, np.cumsum(self._breaks(steps)))
            self.names = [str(number) for number in range(self.trajectory[-1] + 1)]
        if steps is None:
            steps = pd.Series(self.trajectory).groupby(self.trajectory).cumcount().to_numpy()
        self.step, self.order = steps, np.lexsort((steps, self.trajectory))
        same = np.diff(self.trajectory[self.order]) == 0
        earlier, later = self.order[:-1][same], self.order[1:][same]
        self._check_order(earlier, later)
        adjacent = steps[later] == steps[earlier] + 1
        self.following = np.full(len(table), NONE)
        self.following[earlier[adjacent]] = later[adjacent]

    def _check_names(self, known: Vocabulary, steps: Array | None) -> None:
        """Names that differ only in case or spacing are two trajectories if they share a step."""
        for group in cells.lookalikes(known.labels)[: cells.CHECKED_LOOKALIKES]:
            one, other = (self.trajectory == index for index in known.find(group[:2]))
            if steps is None or not np.isin(steps[one], steps[other]).any():
                raise self.table.error(
                    first(other),
                    f'the trajectory "{group[1]}" is also spelt "{group[0]}". Spell it one way '
                    "or, if they differ, rename one.",
                )

    def _written_steps(self) -> Array | None:
        if not self.table.filled("step"):
            return None
        step = self.table.numbers("step")
        wrong = (step != np.floor(step)) | (np.abs(step) >= EXACT_WHOLE)
        if wrong.any():
            raise self.table.error(
                first(wrong),
                f"the step {step[first(wrong)]} is not a whole number of up to 15 digits. Number "
                "the steps of a trajectory 0, 1, 2, ...",
            )
        return step.astype(np.int64)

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
            states = Vocabulary.of("state", [], table.labels("state")[1])
            successor = table.indices("next_state", states, optional=True, strict=False)
            jumps = successor[:-1] != table.indices("state", states)[1:]
            breaks |= jumps & ~table.blanks("next_state")[:-1]
        return breaks

    def _check_order(self, earlier: Array, later: Array) -> None:
        """Check each two rows that are neighbours within a trajectory."""
        for wrong, cause in (
            (self.step[earlier] == self.step[later], "is repeated from"),
            ((self.ended | self.cut)[earlier] & ~self.stops[later], "follows the episode's end at"),
        ):
            if wrong.any():
                row, table = later[first(wrong)], self.table
                raise table.error(
                    row,
                    f'step {self.step[row]} of trajectory "{self.names[self.trajectory[row]]}" '
                    f"{cause} {table.unit} {table.lines[earlier[first(wrong)]]}. Delete one row, "
                    "or give each trajectory its own name.",
                )

    def _successors(self, states: Vocabulary) -> Array:
        """The state that each row led to, or NONE."""
        table, state = self.table, self.table.indices("state", states)
        implied = np.where(self.following == NONE, NONE, state[self.following])
        if not self.has_successors:
            return implied
        written = table.indices("next_state", states, optional=True)
        wrong = (written != NONE) & (implied != NONE) & (written != implied)
        if wrong.any():
            row = first(wrong)
            raise table.error(
                row,
                f'the next state is "{states.labels[written[row]]}", but the next step is in '
                f'"{states.labels[implied[row]]}" ({table.unit} {table.lines[self.following[row]]}'
                '). Correct one or, if steps are missing between them, leave a gap in "step".',
            )
        return np.where(written == NONE, implied, written)

    def _arrivals(self, states: Vocabulary) -> tuple[Array, Array, Array]:
        """Where each decision led, and whether it terminated or was truncated.

        A flag may stand on the decision, or on a row after it that has no action.
        """
        then_stops = (self.following != NONE) & self.stops[self.following]
        ended, cut = (flag | (then_stops & flag[self.following]) for flag in (self.ended, self.cut))
        return np.where(self.stops, NONE, self._successors(states)), ended, cut

    def _counts(self) -> Array | None:
        table = self.table
        if not table.filled("count"):
            return None
        given = ~table.blanks("count")
        given |= ~np.isin(self.trajectory, self.trajectory[given])  # so that it is refused
        counts = table.numbers("count", needed=given)
        if (counts < 0).any():
            raise table.error(first(counts < 0), "the count is negative.")
        return self._per_trajectory(counts, given, "count")

    def _per_trajectory(self, values: Array, given: Array, name: str) -> Array:
        """The one value that each trajectory's rows give, or NONE."""
        result = np.full(len(self.names), NONE, values.dtype)
        result[self.trajectory[given][::-1]] = values[given][::-1]  # the first row's is kept
        wrong = given & (values != result[self.trajectory])
        if wrong.any():
            raise self.table.error(
                first(wrong),
                f'trajectory "{self.names[self.trajectory[first(wrong)]]}" has two different '
                f"{name}s. A {name} is for a whole trajectory, so give it one.",
            )
        return result


def endings(table: Table) -> tuple[Array, Array]:
    """The rows that terminate an episode, and those that only cut it short."""
    terminated, truncated, done = (_flag(table, names) for names in (TERMINATED, TRUNCATED, DONE))
    ended = terminated if table.filled(*TERMINATED) else done & ~truncated
    return ended, (truncated | done) & ~ended


def refuse_weights(table: Table, counted: str) -> None:
    if weight := table.filled("weight", "weights"):
        raise InputError(
            f'{table.name}: the column "{weight}" may or may not say how often a {counted} '
            'occurred. If it does, rename it "count"; if not, give it any other name.'
        )


def refuse_false_ends(
    table: Table, marked: Array, arrival: Array, states: Vocabulary, ends: Array
) -> None:
    """Refuse a row that is marked as an ending, but arrives in a state that is not terminal."""
    wrong = marked & ~ends[arrival]
    if wrong.any():
        raise table.error(
            first(wrong),
            f'an episode ends in state "{states.labels[arrival[first(wrong)]]}", which is not '
            f"terminal. If episodes do end there, list it under `terminal`. {_FLAG_ADVICE}",
        )


def _flag(table: Table, names: Sequence[str]) -> Array:
    name = table.filled(*names)
    if name is None:
        return np.zeros(len(table), bool)
    codes, labels = table.labels(name, optional=True)
    words = list(map(cells.loose, labels))
    wrong = ~np.isin(words, (*_TRUE, *_FALSE))[codes]
    if wrong.any():
        raise table.error(
            first(wrong),
            f'"{name}" is "{table.cell(first(wrong), name)}". Write true or false, or 1 or 0; or, '
            "if the column does not mark where episodes end, rename it.",
        )
    return np.isin(words, _TRUE)[codes]
