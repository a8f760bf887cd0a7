"""A panel's times, as whole numbers of periods.

The period is given, or is read from the rows' spacing where that has only one reading. pandas
counts the periods of the calendar.
"""

from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from cvxbirl.errors import InputError
from cvxbirl.files.cells import as_typed
from cvxbirl.files.sequences import Sequences
from cvxbirl.files.times import Dates, checked_dates, read_times
from cvxbirl.model.checks import positive
from cvxbirl.model.demonstrations import JITTER
from cvxbirl.numerics.arrays import EXACT_WHOLE, Array, first
from cvxbirl.numerics.thread_warnings import thread_warnings

CLOCK_CHANGE = 1.5 / 24  # days: more than summer time moves the clocks
MAX_DECIMALS = 6  # of times that are numbers
# If fewer of the rows than this follow their predecessor by one period, numbers show no period.
LEAST_CONSECUTIVE = 0.1
# A period after which numbers may start again: day numbers by the week, and codes such as 20104.
NUMBER_CYCLES = (7, 10, 100, 1000, 10_000)

_DAY = np.timedelta64(1, "D")
_FRIDAY = 1  # in days from 1 January 1970, modulo 7
_YEAR = r"(?:19|20)\d\d"
_UP_TO_31 = r"(?:0?[1-9]|[12]\d|3[01])"
_GIVE = "give period= (--period)"
_NUMBER_THEM = "number the periods 0, 1, 2 and so on"


@dataclass(frozen=True)
class _Unit:
    """What times are counted in. Within a year, month or day, the time of a row does not matter."""

    name: str
    frequency: str  # in pandas' words
    cycles: tuple[int, ...] = ()  # counts after which the calendar repeats
    least_days: float = 0  # dates whose usual spacing is at least this are counted in it


_YEARS = _Unit("year", "Y", (), 350)
_MONTHS = _Unit("month", "M", (12,), 27)
_DAYS = _Unit("day", "D", (7,), 0.8)


@dataclass(frozen=True)
class Periods:
    """Each row's period, and notes on how they were counted."""

    steps: Array
    notes: list[str]
    length: float  # of a period, if the times are numbers; else 1


def periods(people: Sequences, column: str, period: Any = None) -> Periods:
    """Numbers are divided by the period. Dates count from the earliest."""
    clock = _Clock(people, column)
    times = read_times(people.table, column)
    if isinstance(period, Real):
        if isinstance(times, Dates):
            raise InputError(
                f'period is {period}, but "{column}" holds dates. Give a pandas frequency, such as '
                '"D", "2W" or "M".'
            )
        return clock.by_number(times, positive(period, "period"))
    offset = None if period is None else _frequency(period)
    if not isinstance(times, Dates):
        times = _coded_dates(people, column, times, offset)
    if isinstance(times, Dates):
        return clock.read_dates(times) if offset is None else clock.by_frequency(times, period)
    if offset is not None:
        raise InputError(
            f'period is "{period}", but "{column}" holds numbers that are no dates. Give a number, '
            'or write dates with the year first, as in "1975-01".'
        )
    return clock.read_numbers(times)


def _frequency(period: Any) -> pd.DateOffset:
    """A frequency of periods, such as "Q", or of dates, such as "B" or "SMS"."""
    with thread_warnings("ignore"):  # of spellings that pandas will drop
        for parse in (to_offset, lambda name: pd.PeriodDtype(name).freq):
            with suppress(ValueError, TypeError, OverflowError):
                offset = parse(period)
                if offset.n > 0:
                    return offset
    raise InputError(
        f'period must be a positive number, or a pandas frequency such as "h", "D", "B", "W", '
        f'"M", "Q" or "2Y", not {period!r}.'
    )


def _coded_dates(
    people: Sequences, column: str, numbers: Array, offset: pd.DateOffset | None
) -> Array | Dates:
    """The dates that digits such as 197501 or 19750131 stand for; or else the numbers.

    With a frequency, 1975 is a year too, and the digits after it may count quarters or weeks.
    """
    if not ((numbers >= 1000) & (numbers < 1e8) & (numbers == np.floor(numbers))).all():
        return numbers
    codes, distinct = pd.factorize(numbers.astype(np.int64))
    text = pd.Series(distinct).astype(str)

    def all_match(pattern: str) -> bool:
        return bool(text[:1].str.fullmatch(pattern).all() and text.str.fullmatch(pattern).all())

    if isinstance(offset, pd.offsets.QuarterEnd) and all_match(f"{_YEAR}0?[1-4]"):
        dates = pd.PeriodIndex(text.str[:4] + "Q" + text.str[-1], freq=offset.base).start_time
    elif isinstance(offset, pd.offsets.Week) and all_match(rf"{_YEAR}[0-5]\d"):
        dates = pd.to_datetime(text + "1", format="%G%V%u", errors="coerce")
    elif offset is not None and all_match(_YEAR):
        dates = pd.to_datetime(text, format="%Y")
    elif all_match(rf"{_YEAR}(?:0[1-9]|1[0-2])(?:[0-3]\d)?"):
        dates = pd.to_datetime((text + "01").str[:8], format="%Y%m%d", errors="coerce")
    else:
        year_last = all_match(f"{_UP_TO_31}{{1,2}}{_YEAR}") and text.str[:-4].nunique() > 1
        people.table.refuse(
            np.array([year_last]),
            f'the {column} "{people.table.cell(0, column)}" looks like a date with the year last, '
            'and those do not sort by time. Write dates with the year first, as in "1975-01-31". '
            f"If these are plain numbers, {_GIVE} as a number.",
        )
        return numbers
    return checked_dates(people.table, column, np.asarray(dates)[codes])


class _Clock:
    """Counts one column's times. *Ticks* are whole numbers of some unit, one for each row."""

    def __init__(self, people: Sequences, column: str) -> None:
        self.people = people
        self.table = people.table
        self.column = column

    def by_number(self, times: Array, period: float) -> Periods:
        """Count times that are numbers, in a given period."""
        self._pair_rows(times)
        lengths = times / period
        self._refuse_uneven(
            self._off_beat(lengths), f"by a period of {period:g}. Correct it, or give another"
        )
        return self._counted(self._on_beat(lengths), f"{period:g}", period)

    def by_frequency(self, dates: Dates, period: Any) -> Periods:
        """Count dates, in a given pandas frequency."""
        self._pair_rows(dates.utc)
        offset = _frequency(period)
        name = f'period "{period if isinstance(period, str) else offset.freqstr}"'
        if isinstance(offset, pd.offsets.Tick) and not isinstance(offset, pd.offsets.Day):
            length = pd.Timedelta(offset).to_timedelta64()
            lengths = (dates.utc - dates.utc.min()) / length
            calendar = (dates.utc - dates.local.min().astype("datetime64[D]")) // length
        else:
            ticks = self._calendar_ticks(dates.local, offset.base, name)
            lengths = (ticks - ticks.min()) / offset.n
            calendar = ticks // offset.n
        steps = calendar if self._off_beat(lengths).any() else self._on_beat(lengths)
        self._refuse_shared(steps, name)
        return self._counted(steps - steps.min(), f"one {name}")

    def read_numbers(self, times: Array) -> Periods:
        """Count times that are numbers, in the period that their spacing shows."""
        self._pair_rows(times)
        times = as_typed(times)
        for decimals in range(MAX_DECIMALS + 1):
            ticks = np.rint(times * 10**decimals)
            if np.abs(ticks / 10**decimals - times).max() < 10.0 ** -(MAX_DECIMALS + 3):
                break
        self.table.refuse(
            np.abs(ticks) >= EXACT_WHOLE,
            f"the {self.column} has over 15 digits. Write it as a date, or {_NUMBER_THEM}.",
        )
        ticks = ticks.astype(np.int64)
        self._refuse_shared(ticks, "millionth")
        length = self._spacing(ticks, NUMBER_CYCLES, strict=decimals > 0)
        self._refuse_year_code(ticks, length)
        unit = length / 10**decimals
        steps = (ticks + int(JITTER * length)) // length
        return self._counted(steps, None if unit == 1 else f"{unit:.15g} units", unit)

    def read_dates(self, dates: Dates) -> Periods:
        """Count dates, in the period that their spacing shows."""
        self._pair_rows(dates.utc)
        unit = self._calendar_unit(dates.local)
        if unit is None:
            return self._read_clock_times(dates)
        ticks = self._calendar_ticks(dates.local, _frequency(unit.frequency), unit.name)
        self._refuse_shared(ticks, unit.name)
        if unit == _DAYS:
            self._refuse_working_days(ticks)
        if unit == _MONTHS and (ticks % 12 < 4).all():
            self._refuse_year_code((1970 + ticks // 12) * 100 + ticks % 12 + 1, 1)
        length = self._spacing(ticks, unit.cycles)
        span = f"1 {unit.name}" if length == 1 else f"{length} {unit.name}s"
        return self._counted((ticks - ticks.min()) // length, span)

    def _read_clock_times(self, dates: Dates) -> Periods:
        """Hourly rows are even in UTC when the clocks change, and shifts by the local clock."""
        local = np.unique(self._gaps(dates.local) / _DAY)
        is_more_even = local[0] > 0 and len(local) < len(np.unique(self._gaps(dates.utc)))
        times = dates.local if is_more_even else dates.utc
        tick = np.ones((), (times - times).dtype)  # the finest time that the dates can hold
        ticks = (times - times.min()) // tick
        length = self._spacing(ticks, (int(_DAY / tick), int(7 * _DAY / tick)))
        seconds = length * tick / np.timedelta64(1, "s")
        return self._counted(
            ticks // length, "1 second" if seconds == 1 else f"{seconds:g} seconds"
        )

    def _pair_rows(self, times: Array) -> None:
        """Find each row's successor in its sequence."""
        is_date = times.dtype.kind == "M"
        advice = " If the clocks went back, give the times their zone instead." if is_date else ""
        self.order = self.people.order(times, self.column, advice)
        self.earlier, self.later = self.people.neighbours(self.order)

    def _gaps(self, times: Array) -> Array:
        """The time from each row to the next of its sequence."""
        return times[self.later] - times[self.earlier]

    def _calendar_unit(self, dates: Array) -> _Unit | None:
        """The largest that the dates' usual spacing allows."""
        gaps = np.sort(self._gaps(_on_days(dates)) / _DAY)
        usual = gaps[(len(gaps) - 1) // 2] if len(gaps) else 1.0
        drifts = pd.DatetimeIndex(dates).day.nunique() > 1
        if usual > 1 and drifts and not (gaps % usual).any():  # every 30 days is not every month
            return _DAYS
        return next((unit for unit in (_YEARS, _MONTHS, _DAYS) if usual >= unit.least_days), None)

    def _calendar_ticks(self, dates: Array, offset: pd.DateOffset, name: str) -> Array:
        """The number of the period that holds each day; or of the day, among the offset's own."""
        index = pd.DatetimeIndex(_on_days(dates)).normalize()
        kinds = pd.offsets
        if isinstance(offset, kinds.Day | kinds.MonthEnd | kinds.QuarterEnd | kinds.YearEnd) or (
            isinstance(offset, kinds.Week) and offset.weekday is not None
        ):
            return np.asarray(index.to_period(offset).asi8)
        grid = pd.date_range(index.min(), index.max(), freq=offset)
        ticks = grid.get_indexer(index)
        self.table.refuse(
            ticks < 0,
            lambda row: (
                f'the {self.column} "{self.table.cell(row, self.column)}" is no day of the {name}. '
                'Correct it, or give a period that holds every day, such as "D", "W" or "M".'
            ),
        )
        return np.asarray(ticks)

    def _off_beat(self, lengths: Array) -> Array:
        """For each pair of rows, whether they are not a whole number of periods apart."""
        gaps = self._gaps(lengths)
        return (np.abs(gaps - np.rint(gaps)) >= JITTER) | (np.rint(gaps) < 1)

    def _on_beat(self, lengths: Array) -> Array:
        """Steps from times in periods. Each sequence keeps its own beat, so none can drift."""
        self.table.refuse(
            np.abs(lengths) >= EXACT_WHOLE, "the period is too short for this time. Lengthen it."
        )
        rises = np.floor(lengths + JITTER).astype(np.int64)
        rises[self.later] = np.rint(self._gaps(lengths))
        steps = np.empty_like(rises)
        in_order = pd.Series(rises[self.order])
        steps[self.order] = in_order.groupby(self.people.member[self.order]).cumsum()
        return steps

    def _spacing(self, ticks: Array, cycles: tuple[int, ...], strict: bool = True) -> int:
        """The period in ticks: the largest that divides every gap.

        If `strict` it must be the commonest gap, since dates have no unit of their own.
        """
        gaps = self._gaps(ticks)
        if not len(gaps):
            return 1
        length = int(np.gcd.reduce(gaps))
        sizes, counts = np.unique(gaps, return_counts=True)
        consecutive = counts[sizes == length].sum()
        if consecutive < (counts.max() if strict else LEAST_CONSECUTIVE * len(gaps)):
            usual = sizes[counts.argmax()]
            cause = "and the gap is not a whole number of the usual ones"
            self._refuse_uneven(
                gaps % usual != 0, f"{cause}. Correct it, {_GIVE}, or {_NUMBER_THEM}"
            )
        skips = gaps > length
        for cycle in cycles if skips.any() else ():
            self._refuse_recurring_skip(ticks, skips, length, cycle)
        return length

    def _refuse_recurring_skip(self, ticks: Array, skips: Array, length: int, cycle: int) -> None:
        """A time of the cycle that is skipped again, and that no row has, may not exist."""
        skipped = ticks[self.earlier] + length
        never = skips & ~np.isin(skipped % cycle, pd.unique(ticks % cycle))
        phases = pd.Series(np.unique(skipped[never]) % cycle)
        recurring = never & np.isin(skipped % cycle, phases[phases.duplicated()])
        self._refuse_pair(
            recurring,
            "and the same stretch is skipped again and again, as nights or holidays are. If that "
            f"is one step, {_NUMBER_THEM}. If it is a gap, {_GIVE}",
        )

    def _refuse_working_days(self, days: Array) -> None:
        """Refuse days with no weekend, where Friday to Monday may be one step or three."""
        weekday = (days - _FRIDAY) % 7
        if not np.isin(weekday, (1, 2)).any():
            self._refuse_pair(
                (weekday[self.earlier] == 0) & (self._gaps(days) == 3),
                f'and no row is on a weekend. For working days, {_GIVE} as "B". If each weekend '
                'is a gap, give "D"',
            )

    def _refuse_year_code(self, ticks: Array, length: int) -> None:
        """Digits such as 20104 or 201052, whose count starts again with each year."""
        cycle = 10 ** max(len(str(ticks.max())) - 4, 0)
        year, count = np.divmod(ticks, cycle)
        if cycle > 1 and year.min() >= 1900 and year.max() < 2100 and count.min() > 0:
            last = count.max() - 1  # a year has 52 weeks or 53
            turns = self._gaps(year) == 1
            restarts = (count[self.earlier] >= last) & (count[self.later] == count.min())
            self._refuse_pair(
                turns & restarts & (self._gaps(ticks) > length),
                f'so each year may end there. For quarters or weeks, {_GIVE} as "Q" or "W". If it '
                'is a gap, give "M" for months, or a number',
            )

    def _refuse_shared(self, ticks: Array, unit: str) -> None:
        """Refuse two rows of one sequence in the same tick."""
        self._refuse_pair(
            self._gaps(ticks) <= 0,
            f"which puts two rows in the same {unit}. If the period is another, {_GIVE}, such as "
            f'"28D", or "Y-AUG" for years that end in August. Or {_NUMBER_THEM}',
        )

    def _refuse_uneven(self, wrong: Array, cause: str) -> None:
        self._refuse_pair(wrong, f"so the times are not evenly spaced, {cause}")

    def _refuse_pair(self, wrong: Array, cause: str) -> None:
        """Raise an error about the first pair of rows under this mask."""
        if wrong.any():
            before = self.earlier[first(wrong)]
            row = self.later[first(wrong)]
            start, end = (self.table.cell(each, self.column) for each in (before, row))
            raise self.table.error(
                row,
                f'the {self.column} of {self.people.name(row)} goes from "{start}" '
                f'({self.table.where(before)}) to "{end}", {cause}.',
            )

    def _counted(self, steps: Array, span: str | None, length: float = 1.0) -> Periods:
        """The result, with notes on the period, which is `span` in words, and on any gaps."""
        notes = [] if span is None else [f"One step is {span}."]
        skips = self._gaps(steps) > 1
        if skips.any():
            notes.append(
                f"{self.table.name}: periods are skipped in {skips.sum():,} places, as before "
                f"{self.table.where(self.later[first(skips)])}. No transition is counted across "
                "them."
            )
        return Periods(steps, notes, length)


def _on_days(times: Array) -> Array:
    """The times; or their days, if all are near one time of day, as local midnight is in UTC."""
    elapsed = (times - times.min()) / _DAY
    days = np.rint(elapsed).astype(np.int64)
    if np.abs(elapsed - days).max() > CLOCK_CHANGE:
        return times
    return times.min().astype("datetime64[D]") + days
