"""From a problem's parts to CSV tables that read back the same."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError
from cvxbirl.files.atomic import Writer
from cvxbirl.files.cells import escape
from cvxbirl.files.model_tables import feature_header
from cvxbirl.files.sources import MAX_COLUMNS
from cvxbirl.model.checks import SUM_TOLERANCE
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.features import Features
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, entry_rows

_BLOCK = 1_000_000  # cells turned into text at a time
_MAX_FEATURES = MAX_COLUMNS - len(("state", "action"))


class TableWriters:
    """Writers of the tables over one set of states and actions."""

    def __init__(self, states: Sequence[str], actions: Sequence[str]) -> None:
        # Index -1 is the empty cell.
        self.states, self.actions = (
            np.array([*map(escape, labels), ""], object) for labels in (states, actions)
        )

    def transitions(self, mdp: MDP) -> Writer:
        """A row for each move, with its probability, or its count if the model has counts."""
        sums = (mdp.given @ np.ones(mdp.n_states))[mdp.available.ravel()]
        column = "probability" if np.abs(sums - 1).max() <= SUM_TOLERANCE else "count"
        moves = {"next_state": self.states[mdp.given.indices], column: mdp.given.data}
        return _columns(self._pairs(entry_rows(mdp.given)) | moves)

    def initial(self, initial: Array) -> Writer:
        used = np.flatnonzero(initial)
        return _columns({"state": self.states[used], "probability": initial[used]})

    def reward(self, reward: Array, available: Array) -> Writer:
        if reward.ndim == 1:
            return _columns({"state": self.states[:-1], "reward": reward})
        return _columns(self._pairs(np.flatnonzero(available)) | {"reward": reward[available]})

    def policy(self, policy: Array) -> Writer:
        return _columns(self._pairs(np.flatnonzero(policy)) | {"probability": policy[policy != 0]})

    def features(self, features: Features) -> Writer:
        """A row for each state or pair, made dense one block of rows at a time."""
        if len(features) > _MAX_FEATURES:
            raise InputError(
                f"features.csv holds up to {_MAX_FEATURES:,} features, not {len(features):,}. Save "
                "the problem without them, as problem.replace(features=None)."
            )
        broken = [name for name in features.names if {"\n", "\r"} & set(name)]
        if broken:
            raise InputError(
                f"The feature {broken[0]!r} has a line break, which would load as a space. "
                "Rename it."
            )
        if features.per_state:
            rows = np.arange(features.mdp.n_states)
            keys = {"state": self.states[:-1]}
        else:  # an unavailable pair has a row only if it has values to keep
            n_pairs = features.mdp.available.size
            has_values = np.diff(features.given.indptr) > 0
            pairs = np.flatnonzero(features.mdp.available.ravel() | has_values[:n_pairs])
            ends = np.flatnonzero(has_values[n_pairs:])  # an arrival's row has no action
            rows = np.append(pairs, n_pairs + ends)
            keys = self._pairs(pairs)
            keys["state"] = np.append(keys["state"], self.states[ends])
            keys["action"] = np.append(keys["action"], self.actions[np.full(len(ends), NONE)])
        header = [*keys, *map(feature_header, features.names)]

        def columns(block: slice) -> list[Array]:
            labels = [column[block] for column in keys.values()]
            return [*labels, *features.given[rows[block]].toarray().T]

        return lambda stream: _write(stream, header, map(columns, _blocks(len(rows), len(header))))

    def demonstrations(self, demos: Demonstrations) -> Writer:
        """A row for each decision, and one with no action wherever a trajectory stopped."""
        stops = ~demos.continues & (demos.next_state != NONE)
        # Before a gap of one step, such a row would read as a decision that lacks its action.
        resumes = np.append((np.diff(demos.trajectory) == 0) & (np.diff(demos.step) == 2), False)
        before_gap = stops & resumes
        stops = stops & ~resumes
        blanks = np.full(stops.sum(), NONE)
        trajectory = np.append(demos.trajectory, demos.trajectory[stops])
        step = np.append(demos.step, demos.step[stops] + 1)
        columns = {
            "trajectory": np.array([*map(escape, demos.names)], object)[trajectory],
            "step": step,
            "state": self.states[np.append(demos.state, demos.next_state[stops])],
            "action": self.actions[np.append(demos.action, blanks)],
        }
        if before_gap.any():
            columns["next_state"] = self.states[np.append(demos.next_state, blanks)]
        if (demos.goals != NONE).any():
            columns["goal"] = self.states[demos.goals[trajectory]]
        if demos.is_weighted:
            columns["count"] = _plain_numbers(demos.weights)[trajectory]
        if demos.clusters is not None:
            columns["cluster"] = np.array([*map(escape, demos.clusters)], object)[trajectory]
        order = np.lexsort((step, trajectory))
        return _columns({name: column[order] for name, column in columns.items()})

    def preferences(self, sides: dict[str, list[str]], counts: Array) -> Writer:
        columns = {side: np.array([*map(escape, names)], object) for side, names in sides.items()}
        return _columns(
            columns | ({"count": _plain_numbers(counts)} if (counts != 1).any() else {})
        )

    def _pairs(self, pairs: Array) -> dict[str, Array]:
        state, action = np.divmod(pairs, len(self.actions) - 1)
        return {"state": self.states[state], "action": self.actions[action]}


def frame_writer(frame: pd.DataFrame) -> Writer:
    """Any data frame, without its index, and with its text kept as text."""
    cells = frame.astype(object).where(frame.notna(), "")
    safe = cells.map(lambda cell: escape(cell) if isinstance(cell, str) else cell)
    return _columns({escape(str(name)): safe[name].to_numpy() for name in safe})


def _plain_numbers(numbers: Array) -> Array:
    """Whole numbers without their ".0"."""
    return np.array([repr(number).removesuffix(".0") for number in numbers.tolist()], object)


def _columns(columns: dict[str, Array]) -> Writer:
    size = len(next(iter(columns.values())))
    blocks = ([column[rows] for column in columns.values()] for rows in _blocks(size, len(columns)))
    return lambda stream: _write(stream, list(columns), blocks)


def _blocks(size: int, width: int) -> Iterator[slice]:
    """Slices of a table's rows, each of about _BLOCK cells."""
    length = 1 + _BLOCK // width
    return (slice(start, start + length) for start in range(0, size, length))


def _write(stream: TextIO, header: list[str], blocks: Iterable[list[Array]]) -> None:
    writer = csv.writer(stream)
    writer.writerow(header)
    for columns in blocks:
        writer.writerows(zip(*(column.tolist() for column in columns)))
