"""A column of times: numbers, dates, or durations.

Dates and durations are read from their text, which is the same whatever file or frame held them,
and keeps each row's own offset from UTC. The machine's time zone plays no part.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from cvxbirl.files.tables import Table
from cvxbirl.numerics.arrays import Array

_OFFSET = r"(\d:\d\d[\d:.]*)\s*(?:Z|UTC|[+-]\d\d(?::?\d\d)?)$"
_DURATION = r"-?\d+ days?|-?P[\dT]|\d+:\d\d:\d\d"
# Text that pandas does not take for a date, and the same as it does.
_SPELLINGS = {
    r"^(\d{4})[- ]?[Qq]([1-4])$": lambda date: f"{date[1]}-{3 * int(date[2]):02}",
    r"^(\d{4})[Mm](\d\d?)$": lambda date: f"{date[1]}-{date[2]}",
    r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$": lambda week: week[1],
}


@dataclass(frozen=True)
class Dates:
    """Each row's time, as its local clock showed it and in UTC. Durations count from 1970."""

    local: Array
    utc: Array


def read_times(table: Table, column: str) -> Array | Dates:
    """Each row's number or, if most cells hold none, its date."""
    if table.share_of_numbers(column) > 1 / 2:
        return table.numbers(column)
    codes, labels = table.labels(column)
    text = pd.Series(labels)
    if text.str.match(_DURATION).all():
        local = (pd.Timestamp(0, unit="s") + pd.to_timedelta(text, errors="coerce")).to_numpy()
        return checked_dates(table, column, local[codes])
    for pattern, date in _SPELLINGS.items():
        fits = text.str.match(pattern)
        if fits.any():
            text = text.str.replace(pattern, date, regex=True)
    bare = text.str.replace(_OFFSET, r"\1", regex=True)
    dates = checked_dates(table, column, _parsed(bare)[codes])
    zoned = (bare != text).to_numpy()[codes]
    if not zoned.any():
        return dates
    table.refuse(
        ~zoned,
        lambda row: (
            f'the {column} "{table.cell(row, column)}" has no time zone, but other rows have. '
            "Give every row one, or none."
        ),
    )
    utc = _parsed(text.str.replace(r"\s*UTC$", "Z", regex=True))[codes]
    return Dates(dates.local, checked_dates(table, column, utc).utc)


def in_time_order(table: Table, column: str) -> Array:
    """For each row, a value that rises with its time."""
    times = read_times(table, column)
    return times.utc if isinstance(times, Dates) else times


def checked_dates(table: Table, column: str, dates: Array) -> Dates:
    """Dates without a zone. Only year-first text gives one, since 01/02/1975 has two meanings."""
    table.refuse(
        np.isnat(dates),
        lambda row: (
            f'the {column} "{table.cell(row, column)}" is not a number or a date. '
            'Write dates with the year first, as in "1975-01" or "1975-01-31".'
        ),
    )
    return Dates(dates, dates)


def _parsed(text: pd.Series) -> Array:
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
    return np.asarray(dates.dt.tz_localize(None))
