"""A panel's times, as whole numbers of periods. The period is read from the rows' spacing."""

import numpy as np
import pandas as pd

from cvxbirl.files.sequences import Sequences
from cvxbirl.files.tables import Table
from cvxbirl.numerics.arrays import Array, first

# Calendar units, each with the least spacing in days at which rows are counted in it. Within a
# unit the date does not matter: readings on 3 May and 27 June are one month apart.
UNITS = (("Y", "year", 350), ("M", "month", 27), ("D", "day", 0.8), ("s", "second", 0))
# If fewer of the rows than this follow their predecessor by one period, there is no period.
LEAST_CONSECUTIVE = 0.1
_DIGITS_OF_A_DATE = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)?$"  # 197501 or 19750131
_TIME_ZONE = r"(?<=\d\d:\d\d)([\d:.]*)\s*(?:Z|[+-]\d\d(?::?\d\d)?)$"
_QUARTER = r"^(\d{4})[- ]?[Qq]([1-4])$"


def periods(people: Sequences, column: str) -> tuple[Array, list[str]]:
    """Each row's period, and notes on how they were counted.

    Whole numbers keep their values if they rise in ones. Dates count from the earliest.
    """
    table = people.table
    codes, labels = table.labels(column)
    text = pd.Series(labels)
    is_number = pd.to_numeric(text, errors="coerce").notna().to_numpy()[codes]
    if is_number.mean() > 1 / 2 and not text.str.match(_DIGITS_OF_A_DATE).all():
        ticks, unit = table.steps(column), "unit"
    else:
        ticks, unit = _calendar_ticks(people, _dates(table, column, text, codes))
    earlier, later = people.neighbours(ticks)
    people.order(ticks, column)
    spacing = ticks[later] - ticks[earlier]
    period = max(int(np.gcd.reduce(spacing)), 1)
    skips = spacing > period
    if len(skips) and 1 - skips.mean() < LEAST_CONSECUTIVE:
        usual = int(np.median(spacing))
        odd = first(spacing % usual != 0)
        raise table.error(
            later[odd],
            f"the times are not evenly spaced: this row is {_span(spacing[odd], unit)} after the "
            f"last of {people.name(later[odd])}, and the median is {usual}. Correct it, or number "
            "the periods 0, 1, 2, ...",
        )
    notes = [f"One step is {_span(period, unit)}."] if (period, unit) != (1, "unit") else []
    if skips.any():
        notes.append(
            f"{table.name}: periods are skipped in {skips.sum():,} places, as before "
            f"{table.where(later[first(skips)])}. No transition is counted across them."
        )
    return ticks // period, notes


def _span(count: int, unit: str) -> str:
    return f"{count} {unit}{'s' * int(count != 1)}"


def _dates(table: Table, column: str, text: pd.Series, codes: Array) -> Array:
    """Local dates and times. Only year-first text is taken: 01/02/1975 has two meanings."""
    text = (
        text.str.replace(_DIGITS_OF_A_DATE, lambda d: f"{d[1]}-{d[2]}-{d[3] or '01'}", regex=True)
        .str.replace(_QUARTER, lambda d: f"{d[1]}-{3 * int(d[2]):02}", regex=True)
        .str.replace(_TIME_ZONE, lambda d: d[1], regex=True)
    )
    dates = pd.to_datetime(text, format="ISO8601", errors="coerce").to_numpy()[codes]
    table.refuse(
        np.isnat(dates),
        lambda row: (
            f'the {column} "{table.cell(row, column)}" is not a whole number or a date. '
            'Write dates with the year first, as in "1975-01" or "1975-01-31".'
        ),
    )
    return dates


def _calendar_ticks(people: Sequences, dates: Array) -> tuple[Array, str]:
    """The dates in the largest unit that their usual spacing allows, and its name."""
    earlier, later = people.neighbours(dates)
    spacing = np.sort(dates[later] - dates[earlier]) / np.timedelta64(1, "D")
    spacing = spacing[spacing > 0]
    days = spacing[(len(spacing) - 1) // 2] if len(spacing) else 1.0
    drifts = pd.DatetimeIndex(dates).day.nunique() > 1
    if drifts and not (spacing % days).any():  # every 28 or 30 days is not every month
        days = min(days, 1.0)
    code, name = next((code, name) for code, name, least in UNITS if days >= least)
    ticks = dates.astype(f"datetime64[{code}]").astype(np.int64)
    return ticks - ticks.min(), name
