"""The preferences table: a row for each comparison, which names its two trajectories.

A trajectory's steps are in the demonstrations or, if it is no demonstration, in the table
"compared", which has the same columns.
"""

from typing import Any

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.files.unread import RENAME_COUNT, unread_notes
from cvxbirl.model.demonstrations import DECISION_COLUMNS, Demonstrations, concatenated, picked
from cvxbirl.model.labels import listing, suggestion
from cvxbirl.model.preferences import SIDES, Preferences
from cvxbirl.numerics.arrays import Array


def read_preferences(source: Any, *logs: Demonstrations | None) -> tuple[Preferences, list[str]]:
    """The comparisons between the trajectories of these logs, and notes on the table."""
    names = {name for log in logs if log for name in log.names}
    table = Table(source, "preferences", SIDES, joined=not names.issuperset(SIDES))
    ties = "write each tie as two rows, one in each order, with half its count"
    notes = unread_notes(table, [*SIDES, "count"], ties=ties, weights=RENAME_COUNT)
    if not any(logs):
        raise InputError(
            f"{table.name} names trajectories, but no table gives their steps. Add compared.csv, "
            "with the columns trajectory, step, state and action."
        )
    pool = concatenated([log for log in logs if log])
    firsts, twice = _by_name(pool)
    better, worse = (_named(table, side, firsts, twice) for side in SIDES)
    table.refuse(better == worse, "a trajectory is compared with itself.")
    counts = table.amounts("count") if table.filled("count") else np.ones(len(table))
    if not counts.any():
        raise InputError(f"{table.name}: every count is 0. Fill them in, or remove the table.")
    made = counts > 0
    sides = (picked(pool, side[made]).replace(weights=counts[made]) for side in (better, worse))
    return Preferences(*sides), notes


def unused_note(preferences: Preferences, compared: Demonstrations | None) -> list[str]:
    """A slip in a trajectory's name splits it in two, and this is the only sign."""
    used = {*preferences.better.names, *preferences.worse.names}
    unused = [name for name in (compared.names if compared else ()) if name not in used]
    note = f"No preference names these compared trajectories: {listing(unused)}. Check their names."
    return [note] if unused else []


def named_trajectories(
    preferences: Preferences, demos: Demonstrations | None
) -> tuple[dict[str, list[str]], Demonstrations | None]:
    """Each side's names, and the trajectories that are no demonstrations, each once.

    A trajectory keeps its name unless another one has it, and then gets its side's after it.
    """
    known = dict(zip(demos.names, _contents(demos))) if demos else {}
    pool = concatenated([preferences.better, preferences.worse])
    count = len(preferences)
    names: list[str] = []
    new: dict[str, int] = {}
    for number, (name, content) in enumerate(zip(pool.names, _contents(pool))):
        rival = names[number - count] if number >= count else None
        while known.get(name, content) != content or name == rival:
            name += f" {SIDES[number // count]}"
        if name not in known:
            known[name] = content
            new[name] = number
        names.append(name)
    sides = dict(zip(SIDES, (names[:count], names[count:])))
    if not new:
        return sides, None
    compared = picked(pool, np.array([*new.values()]))
    return sides, compared.replace(names=tuple(new), weights=np.ones(len(new)))


def _by_name(pool: Demonstrations) -> tuple[dict[str, int], list[int]]:
    """Each name's first trajectory, and those of them whose name a different one also has."""
    firsts: dict[str, int] = {}
    contents = _contents(pool)
    twice = []
    for number, name in enumerate(pool.names):
        if contents[firsts.setdefault(name, number)] != contents[number]:
            twice.append(firsts[name])
    return firsts, twice


def _named(table: Table, side: str, firsts: dict[str, int], twice: list[int]) -> Array:
    """The index in the pool of each row's trajectory."""

    def why_unknown(name: str) -> str:
        return (
            f'no trajectory "{name}" is among the demonstrations or in compared.csv. Add it, or '
            f"correct this. {suggestion(name, firsts)}"
        )

    found = table.indices(side, Vocabulary([*firsts], "trajectory"), why_unknown=why_unknown)
    found = np.array([*firsts.values()])[found]
    table.refuse(
        np.isin(found, twice),
        lambda row: (
            f'"{table.cell(row, side)}" names both a demonstration and a different '
            "trajectory in compared.csv. Rename one."
        ),
    )
    return found


def _contents(log: Demonstrations) -> list[tuple[int, bytes]]:
    """For each trajectory, a value that equals another's only if they are the same."""
    rows = np.column_stack([getattr(log, name) for name in DECISION_COLUMNS]).astype(np.int64)
    return list(zip(log.goals.tolist(), map(np.ndarray.tobytes, np.split(rows, log.firsts[1:]))))
