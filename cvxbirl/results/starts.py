"""A forecast's `start`, in each form that users give it.

An array, a dict or a table becomes one `Demand`: counts of trips, each with a start and a goal.
What it leaves out comes from the demonstrations, whose states are matched to the model's by label.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np

from cvxbirl.agents.demand import NoRouteError
from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats, indices, unusable
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.labels import suggestion
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import NONE, Array, first, shares

if TYPE_CHECKING:
    import pandas as pd

    from cvxbirl.files.tables import Table

Start: TypeAlias = Union[
    "Demand", Array, Sequence[float], Mapping[Any, float], "pd.DataFrame", str, PathLike[str]
]

Ends: TypeAlias = tuple[str, str | None]  # the labels of a start, and of a goal if there is one
Trips: TypeAlias = Mapping[Ends, float]  # the count between each two ends

_LOST_GOALS = (
    "The fitted trips had goals, which this stored fit does not hold. Give a Problem with trips, "
    "or start={(state, goal): count}. A goal of None leaves every end open."
)


@dataclass(frozen=True, eq=False)
class Demand:
    """`counts[i]` trips, which is positive, from `starts[i]` to `goals[i]`; NONE is any end."""

    starts: Array
    goals: Array
    counts: Array
    source: str = ""  # for trips from a table, such as "demand.csv, line"
    lines: Array | None = None  # where each entry stands in it
    notes: tuple[str, ...] = ()  # on that table
    stranded: Trips = field(default_factory=dict)  # those that were dropped from it

    @classmethod
    def of(cls, demos: Demonstrations) -> "Demand":
        """The shares of the trajectories' first states and goals."""
        return cls(demos.state[demos.firsts], demos.goals, shares(demos.weights))

    @contextmanager
    def naming_the_row(self) -> Iterator[None]:
        """If these trips came from a table, say in which row one with no route stands."""
        try:
            yield
        except NoRouteError as error:
            at_fault = np.ones(len(self.starts), bool)
            for own, blamed in ((self.starts, error.start), (self.goals, error.goal)):
                if blamed is not None:
                    at_fault &= own == blamed
            if self.lines is None or not at_fault.any():
                raise
            raise InputError(f"{self.source} {self.lines[first(at_fault)]}: {error}") from None


def as_demand(
    mdp: MDP, start: Start | None, *known: Problem | None, had_goals: bool = False
) -> Demand:
    """Check `start`, and fill in what it leaves out from the first demonstrations known.

    Args:
        known: problems, whose states are matched to the model's by label.
        had_goals: the fitted trips had, so it is no use to go on without any.
    """
    if isinstance(start, Demand):
        return start
    source = next((p for p in known if p is not None and p.demos is not None), None)
    lost_goals = had_goals and source is None
    if start is None:
        if lost_goals:
            raise InputError(_LOST_GOALS)
        return _default(mdp, source)
    table = None
    notes: list[str] = []
    if isinstance(start, str | PathLike) or hasattr(start, "columns"):
        from cvxbirl.files.tables import Table
        from cvxbirl.files.unread import unread_notes

        table = Table(start, "demand", ("state", "count"))
        notes = unread_notes(table, ("state", "goal", "count"), weights='multiply "count" by it')
        starts, goals, counts = _from_table(mdp, table)
    elif hasattr(start, "items"):
        starts, goals, counts = _from_dict(mdp, list(start.items()))
    else:
        starts = np.arange(mdp.n_states)
        goals = None
        counts = floats(start, "start")
    if counts.shape != starts.shape:
        raise InputError(
            f"start has shape {counts.shape}. Give a count or share for each of the "
            f"{mdp.n_states} states, or a dict: {{state: count}} or {{(state, goal): count}}."
        )
    wrong = unusable(counts) | (counts < 0)
    if wrong.any():
        raise InputError(
            f'start: state "{mdp.states[starts[first(wrong)]]}" has the count '
            f"{counts[first(wrong)]}. A count cannot be negative, infinite or NaN."
        )
    kept = counts > 0
    if not kept.any():
        raise InputError("start has no positive count. Give at least one.")
    if goals is None and lost_goals:
        raise InputError(_LOST_GOALS)
    goals = np.full(len(starts), _only_goal(mdp, source)) if goals is None else goals
    trips = starts[kept], goals[kept], counts[kept]
    if table is None:
        return Demand(*trips)
    return Demand(
        *trips, f"{table.name}, {table.unit}", np.asarray(table.lines)[kept], tuple(notes)
    )


def _default(mdp: MDP, source: Problem | None) -> Demand:
    """The source's trips if they carry over, and otherwise the model's own initial states."""
    if source is not None and source.demos is not None:
        demand = Demand.of(source.demos)
        if source.mdp.states == mdp.states:
            return demand
        try:
            starts, goals = (_matched(mdp, source, own) for own in (demand.starts, demand.goals))
            return Demand(starts, goals, demand.counts)
        except InputError:
            if source.has_goals:
                raise
    return as_demand(mdp, mdp.start)


def _matched(mdp: MDP, source: Problem, states: Array) -> Array:
    """The model's indices for these states of another."""
    labels = [None if state == NONE else source.mdp.states[state] for state in states.tolist()]
    return _states(mdp, labels, "Pass `start`, since the demonstrations' trips do not carry over")


def _only_goal(mdp: MDP, source: Problem | None) -> int:
    """The goal of trips that name none: the demonstrations' if they have one, or NONE."""
    if source is None or not source.has_goals:
        return NONE
    if source.n_goals > 1:
        raise InputError(
            "start names no goals, but the demonstrations have several. Give {(state, goal): "
            "count}, or a table with a column `goal`. A goal of None leaves every end open."
        )
    return int(_matched(mdp, source, source.copy_goals)[0])


def _from_dict(mdp: MDP, entries: list[tuple[Any, Any]]) -> tuple[Array, Array | None, Array]:
    """The starts, the goals if the keys name any, and the counts."""
    keys = [key for key, _ in entries]
    counts = floats([count for _, count in entries], "start")
    if not any(isinstance(key, tuple) for key in keys) and None not in keys:
        return _states(mdp, keys, "start"), None, counts
    for key in keys:
        if not (isinstance(key, tuple) and len(key) == 2 and key[0] is not None):
            raise InputError(f"start: the key {key!r} is not a pair (state, goal). Make it one.")
    starts, goals = zip(*keys)
    return _states(mdp, starts, "start"), _states(mdp, goals, "start"), counts


def _states(mdp: MDP, given: Sequence[Any], place: str) -> Array:
    """Text is a label, a number an index, and None is NONE."""
    labels = {state for state in given if isinstance(state, str)}
    index = {label: s for s, label in enumerate(mdp.states) if label in labels} if labels else {}
    if unknown := sorted(labels - set(index)):
        raise InputError(
            f'{place}: the model has no state "{unknown[0]}". {suggestion(unknown[0], mdp.states)}'
        )
    numbers = [index[s] if isinstance(s, str) else 0 if s is None else s for s in given]
    found = indices(numbers, mdp.n_states, place)
    return np.where([state is None for state in given], NONE, found)


def _from_table(mdp: MDP, table: "Table") -> tuple[Array, Array | None, Array]:
    """The starts, the goals if the table has any, and the counts."""
    from cvxbirl.files.tables import Vocabulary

    states = Vocabulary(mdp.states, "state")
    goals = None
    if table.filled("goal"):
        goals = table.indices("goal", states, optional=True)
        table.refuse(
            goals == NONE,
            '"goal" is missing. Give every row its goal, or drop the column if trips have none.',
        )
    starts = table.indices("state", states)
    counts = table.numbers("count")
    if (counts < 0).any():
        raise table.error(first(counts < 0), '"count" is negative. Correct it.')
    if goals is not None and (wrong := ~mdp.ends[goals]).any():
        ends = [mdp.states[end] for end in mdp.terminal.tolist()]
        goal = table.cell(first(wrong), "goal")
        raise table.error(first(wrong), f'"{goal}" is no terminal state. {suggestion(goal, ends)}')
    return starts, goals, counts
