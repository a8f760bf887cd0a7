"""The columns that a table has beside those that are read, under the rule that all tables share.

Such a column is named in a note. If its name says that it would change the answer, it is refused.
"""

import re
from collections.abc import Iterable

from cvxbirl.errors import InputError
from cvxbirl.files.cells import key
from cvxbirl.files.tables import Table
from cvxbirl.model.labels import listing

# Each flag's name, then those that D4RL, d3rlpy, Minari and Stable-Baselines3 give it.
TERMINATED = ("terminated", "terminal", "terminals", "termination", "terminations")
TRUNCATED = ("truncated", "timeout", "timeouts", "truncation", "truncations")
DONE = ("done", "dones", "episode_terminals")  # terminated, unless another flag says otherwise
FLAGS = (*TERMINATED, *TRUNCATED, *DONE)
_OTHER_FLAGS = ("is_terminal", "is_last", "is_done", "episode_start", "episode_starts", "autoreset")
_TIES = ("tie", "ties", "tied", "is_tie", "draw", "draws", "equal", "indifferent")
_WEIGHTS = (
    *("count", "counts", "weight", "weights", "freq", "frequency", "fweight", "pweight"),
    *("sample_weight", "sampling_weight", "survey_weight"),
)
RENAME_COUNT = 'rename it "count"'  # the advice on weights, for a table that takes a count
NAMED_IN_A_NOTE = 50  # the most unread columns that the note lists

# What pandas, Dask, DuckDB, Spark and R call a saved index. The first kind is nothing else; the
# second is a column that had no name; the third could also be a feature's own name.
_ALWAYS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_UNNAMED = re.compile(r"|Unnamed: ?\d+(\.\d+)*|column0+|_c0|\.\.\.1", re.I)
_MAYBE_INDEX = re.compile(r"index|level_0|row[_. ]?(nr|names?|id)|(?-i:C0)", re.I)


def unread_notes(
    table: Table,
    read: Iterable[str | int],
    *,
    flags: str = "",
    ties: str = "",
    weights: str = "",
    harmless: Iterable[str] = (),
) -> list[str]:
    """A note on the columns that are not `read`, but for empty ones and a saved index.

    Args:
        read: the names or places of columns, which the table need not have.
        flags: how this table takes such a column, if it does, as advice for one that is refused.
        ties: likewise.
        weights: likewise.
        harmless: names that are not refused in this table.
    """
    places = {name if isinstance(name, int) else table.place(name) for name in read}
    unread = [
        place
        for place in range(len(table.headers))
        if place not in places and not table.is_empty(place) and not is_saved_index(table, place)
    ]
    keys = {key(table.headers[place]) for place in unread}.difference(map(key, harmless))
    for names, meaning, advice in (
        ((*FLAGS, *_OTHER_FLAGS), "mark where episodes end", flags),
        (_TIES, "mark ties", ties),
        (_WEIGHTS, "say how much a row counts", weights),
    ):
        name = next((name for name in names if key(name) in keys), None)
        if name:
            raise InputError(
                f'{table.name}: the column "{name}" is not read, but may {meaning}. If it does, '
                f"{advice or 'this table cannot take it'}. If not, drop it or give it another name."
            )
    headers = [table.headers[place] or f"column {place + 1}" for place in unread]
    if not headers:
        return []
    return [f"{table.name}: these columns are not read: {listing(headers, NAMED_IN_A_NOTE)}."]


def is_saved_index(table: Table, place: int) -> bool:
    """Whether the column holds row numbers and has no name of its own."""
    header = table.headers[place]
    if _ALWAYS_INDEX.fullmatch(header):
        return True
    if not _UNNAMED.fullmatch(header):
        return False
    return _holds_row_numbers(table, place)


def may_be_index(table: Table, place: int) -> bool:
    """Whether the column is a frame's index, or is named like one and numbers the rows."""
    if place < table.index_levels or is_saved_index(table, place):
        return True
    if not (_MAYBE_INDEX.fullmatch(table.headers[place]) and _holds_row_numbers(table, place)):
        return False
    codes, labels = table.labels(place, optional=True)
    return len(set(labels)) == len(codes)


def is_named_like_an_index(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_ALWAYS_INDEX, _UNNAMED, _MAYBE_INDEX))


def _holds_row_numbers(table: Table, place: int) -> bool:
    """`level_0` beside `level_1` is one of a series of features."""
    header = table.headers[place]
    if re.fullmatch(r"\w+0", header) and header[:-1] + "1" in table.headers:
        return False
    return table.holds_digits(place)
