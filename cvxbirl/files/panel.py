"""A problem from a panel: one row for each individual and period, with the state and the choice.

The states are the cells of a grid, with an axis for each column of the state. The transitions are
estimated from the panel itself, with a law for each column.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.files.bins import Levels, levels
from cvxbirl.files.periods import periods
from cvxbirl.files.sequences import Sequences
from cvxbirl.files.spelling import observed, rare_notes, refuse_missing
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.files.unread import unread_notes
from cvxbirl.model.checks import floats
from cvxbirl.model.demonstrations import Demonstrations, from_log
from cvxbirl.model.labels import listing, suggestion
from cvxbirl.model.mdp import END, checked_discount
from cvxbirl.model.panel_estimate import estimate_panel
from cvxbirl.model.parents import given_parents
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import NONE, Array, first

MAX_PAIRS = 1_000_000  # cells times choices; each gets a row of estimated outcomes

FeatureFunction = Callable[[pd.DataFrame, str], Mapping[str, Any]]


@needs_memory("reading the panel", "rows or bins")
def from_panel(
    frame: Any,
    *,
    id: str,
    time: str,
    choice: str,
    state: Mapping[str, Any],
    discount: float,
    features: FeatureFunction | None = None,
    unseen: str | None = None,
    final: Iterable[Any] = (),
    count: str | None = None,
    period: Any = None,
    laws: Mapping[str, Iterable[str]] | None = None,
    cluster: str | None = None,
    endless: str | None = None,
) -> Problem:
    """A problem from a panel, with its transitions estimated.

    Args:
        frame: a data frame or a file's path, with its rows in any order.
        id: the column that names the individual.
        time: the column of numbers, durations or dates, also as text such as "1975-01".
        choice: the column of choices. An individual's last row may have none.
        state: for each column of the state its bin edges, or None if it is already discrete.
        discount: for one period.
        features: `features(cells, choice)` gives {name: values}. `cells` has a row for each
            state, with its bins' midpoints, and `choice` is a label, as text. A name that is
            left out is 0, and NaN makes the choice unavailable in that state. By default there
            is a weight for each state.
        unseen: whether a choice that was never made in a state is "open" or "closed" there.
            With `features` it is open, unless they are NaN.
        final: the choices that end an individual's episode, such as scrapping or retiring.
        count: a column that says how many individuals each one stands for.
        period: a number, or a pandas frequency such as "B" or "Q". By default it is read from
            the rows' spacing, if that has only one reading.
        laws: for a column of the state, what its next value depends on: columns, "choice", or
            "next x" for the next value of an earlier column x. For example {"demand": ["demand"],
            "active": ["choice"]}. The data choose for the columns left out, and the notes say how.
        cluster: a column, such as a market. Individuals that share its value may be correlated.
        endless: at discount 1, whether never ending is "allowed" or "forbidden"; see `MDP`.

    Returns:
        A problem with a state for each cell, the last column varying fastest, labelled like
        "miles 0 to 5000, depot north". If a choice is final, the terminal state "end" follows.
    """
    discount = checked_discount(discount)
    edges = _state_columns(state)
    parents = given_parents(laws, list(edges), choice)
    table = Table(frame, "panel", [id, time, choice, *edges])
    unread = unread_notes(
        table,
        [id, time, choice, *edges, *filter(None, [count, cluster])],
        flags="name the choices that end an episode with final= (--final), and drop the column",
        weights="name it with count= (--count)",
    )
    actions, action = observed(table, choice, optional=True)
    if not len(actions):
        raise InputError(f'{table.name}: the column "{choice}" is empty. Fill in the choices.')
    endings = _endings(final, actions)
    grid = _Grid({name: levels(table, name, edges[name]) for name in edges}, len(actions))
    people = Sequences.of(table, id)
    counted = periods(people, time, period)
    demos = _trajectories(people, counted.steps, choice, count, cluster, grid, action, endings)
    demos = demos.replace(step_length=counted.length)
    notes = [*unread, *counted.notes, *rare_notes(table, demos, actions.labels)]
    ends = [END] if endings.any() else []
    extra = len(ends)  # the terminal state has no cell
    names = None
    values = None
    available = None
    if features is not None:
        names, values = _features(features, grid, actions)
        notes += _alike_note(values, actions)
        values = np.pad(values, ((0, extra), (0, 0), (0, 0)))
        available = _available(values, table, demos, grid, actions)
    mdp, on_estimate = estimate_panel(
        demos,
        discount,
        [*grid.labels(), *ends],
        actions.labels,
        grid=dict(zip(edges, grid.shape)),
        parents=parents,
        final=endings,
        unseen=unseen,
        available=available,
        endless=endless,
    )
    values = None if values is None else np.where(mdp.available[..., None], values, 0)
    return Problem(mdp, demos, values, names, notes=[*notes, *on_estimate])


class _Grid:
    """Every combination of the columns' levels."""

    def __init__(self, axes: dict[str, Levels], n_actions: int) -> None:
        self.axes = axes
        self.shape = tuple(len(axis.labels) for axis in axes.values())
        self.size = math.prod(self.shape)
        if self.size * n_actions > MAX_PAIRS:
            raise InputError(
                f"state: {' x '.join(map(str, self.shape))} cells with {n_actions:,} choices is "
                f"past the limit of {MAX_PAIRS:,} pairs. Use fewer bins, or fewer columns."
            )
        self.coordinates = np.indices(self.shape).reshape(len(axes), -1).T
        places = tuple(axis.of_row for axis in axes.values())
        self.of_row = np.asarray(np.ravel_multi_index(places, self.shape))

    def labels(self) -> list[str]:
        named = ([f"{name} {label}" for label in axis.labels] for name, axis in self.axes.items())
        return [", ".join(parts) for parts in itertools.product(*named)]

    def frame(self) -> pd.DataFrame:
        """A row for each cell, with the values that features see."""
        places = zip(self.axes.items(), self.coordinates.T)
        return pd.DataFrame({name: axis.values[place] for (name, axis), place in places})


def _state_columns(state: Any) -> Mapping[str, Any]:
    if not (isinstance(state, Mapping) and state and all(isinstance(key, str) for key in state)):
        raise InputError(
            'state must give each column\'s name and bin edges, as in {"miles": [0, 5000, 10000], '
            '"depot": None}, with None for a column that is already discrete.'
        )
    return state


def _endings(final: Iterable[Any], actions: Vocabulary) -> Array:
    """The (A,) mask of the final choices."""
    labels = [str(label) for label in ([final] if isinstance(final, str | int) else final)]
    for label in actions.lacking(labels):
        raise InputError(
            f'final: the choice "{label}" is never made. {suggestion(label, actions.labels)}'
        )
    return np.isin(np.arange(len(actions)), actions.find(labels))


def _trajectories(
    people: Sequences,
    step: Array,
    choice: str,
    count: str | None,
    cluster: str | None,
    grid: _Grid,
    action: Array,
    endings: Array,
) -> Demonstrations:
    """Each individual's choices in order of time. A final one leads to the terminal state."""
    table = people.table
    people.refuse_slips(step)
    order = np.lexsort((step, people.member))
    goes_on = np.zeros(len(table), bool)
    goes_on[people.neighbours(order)[0]] = True
    refuse_missing(table, choice, goes_on)
    table.refuse(
        goes_on & endings[action],
        lambda row: (
            f'the "{choice}" of {people.name(row)} is final, but later rows follow. Delete them, '
            "or correct it."
        ),
    )
    demos = from_log(
        people.member[order],
        step[order],
        grid.of_row[order],
        action[order],
        np.full(len(people.names), NONE),
        people.names,
        None if count is None else people.counts(count),
        clusters=people.clusters(cluster),
    )
    following = np.where(endings[demos.action], grid.size, demos.next_state)
    return demos.replace(next_state=following)


def _features(
    function: FeatureFunction, grid: _Grid, actions: Vocabulary
) -> tuple[list[str], Array]:
    """The names, and the (cells, A, K) values."""
    if not callable(function):
        raise InputError(
            "features must be a function of (cells, choice) that gives {name: values}."
        )
    given = [_called(function, grid.frame(), label) for label in actions.labels]
    for label, columns in zip(actions.labels, given):
        if not isinstance(columns, Mapping | pd.DataFrame):
            raise InputError(
                f'features gave {type(columns).__name__} for the choice "{label}". Return '
                "{name: values}, or {} if all are 0."
            )
    names = list(dict.fromkeys(name for columns in given for name in columns))
    if not names:
        raise InputError(
            f"features gave nothing for any choice. It is called with {listing(actions.labels)}, "
            "as text."
        )
    values = np.zeros((grid.size, len(actions), len(names)))
    for (action, columns), (k, name) in itertools.product(enumerate(given), enumerate(names)):
        place = f'features: "{name}" of the choice "{actions.labels[action]}"'
        column = floats(columns.get(name, 0), place)
        if column.shape not in ((), (grid.size,)):
            raise InputError(
                f"{place} has shape {column.shape}. Give one number, or one for each of the "
                f"{grid.size} rows of `cells`."
            )
        values[:, action, k] = column
    return names, values


def _called(function: FeatureFunction, cells: pd.DataFrame, choice: str) -> Mapping[str, Any]:
    """The user's features for one choice. A column that `cells` lacks gets a clear error."""
    state = listing(list(cells), 12)
    try:
        return function(cells, choice)
    except (KeyError, AttributeError) as error:
        if isinstance(error, AttributeError) and not isinstance(error.obj, pd.DataFrame):
            raise
        raise InputError(
            f'features failed for the choice "{choice}" ({type(error).__name__}: {error}). `cells` '
            f"has only the columns of the state: {state}. To use another column, add it to `state`."
        ) from error


def _alike_note(values: Array, actions: Vocabulary) -> list[str]:
    """A function that tests `choice == 1` never matches the label "1"."""
    note = (
        "The features are the same for every choice. If they should differ, compare the choice "
        f"with its label as text: {listing(actions.labels)}."
    )
    return [note] if len(actions) > 1 and (values == values[:, :1]).all() else []


def _available(
    values: Array, table: Table, demos: Demonstrations, grid: _Grid, actions: Vocabulary
) -> Array:
    """The (S, A) mask of the pairs that have their features."""
    available = np.isnan(values).sum(axis=2) == 0
    wrong = ~available[demos.state, demos.action]
    if wrong.any():
        row = first(wrong)
        raise InputError(
            f'{table.name}, {demos.place(row)}: "{actions.labels[demos.action[row]]}" is chosen '
            f'in state "{grid.labels()[demos.state[row]]}", where a feature is NaN and so makes '
            "it unavailable. Give the feature a value there, or correct the choice."
        )
    return available
