"""One column of a table, as text or as numbers."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
import pandas as pd

from cvxbirl.files import cells
from cvxbirl.numerics.arrays import Array

SAMPLE = 2000  # cells that show whether a column has repeats worth finding
SHOWN_CHARACTERS = 40  # of a faulty cell, in a message


@dataclass(frozen=True)
class Column:
    """Row i holds `values[codes[i]]`, so a cell that repeats is read once."""

    codes: Array
    values: Array  # numbers, or objects: text, with "" for a blank, and perhaps numbers among it

    @classmethod
    def of(cls, column: pd.Series, is_text: bool) -> "Column":
        """A frame's column. Text with few repeats gets a code for each row, which is quicker."""
        if is_text and len(column) > SAMPLE and len(set(column[:SAMPLE])) > SAMPLE / 2:
            return cls(np.arange(len(column)), column.to_numpy())
        try:
            codes, distinct = pd.factorize(column)
        except TypeError:  # lists and the like, in a column that is not needed
            codes, distinct = pd.factorize(column.map(str, na_action="ignore"))
        is_time = isinstance(distinct, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex)
        values = np.asarray(distinct.astype(str) if is_time else distinct)
        if values.dtype.kind not in "iufb" and pd.api.types.infer_dtype(values) != "string":
            values = np.array([*map(_number_or_text, distinct)], object)
        if (codes < 0).any():  # as objects, large whole numbers stay exact beside a blank
            values = np.append(values.astype(object), "")
        return cls(np.where(codes < 0, len(values) - 1, codes).astype(np.int32), values)

    @cached_property
    def texts(self) -> list[str]:
        """Each of `values` as a label."""
        return [
            cells.unescape(cell) if isinstance(cell, str) else cells.cell_text(cell)
            for cell in self.values.tolist()
        ]

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark that the column's text shows."""
        return cells.decimal_mark(cell for cell in self.values if isinstance(cell, str))

    def holds(self, texts: Container[str]) -> Array:
        """The mask of the rows that hold one of these texts."""
        if self.values.dtype != object:
            return np.zeros(len(self.codes), bool)
        held = [isinstance(cell, str) and cell.strip() in texts for cell in self.values]
        return np.array(held, bool)[self.codes]

    def where(self, rows: Array) -> "Column":
        codes, used = pd.factorize(self.codes[rows])
        return Column(codes, self.values[used])

    def numbers(self, points: bool) -> Array:
        """The values as numbers, with NaN for any that is none. See `cells.number` for `points`."""
        if self.values.dtype != object:
            return self.values.astype(float)
        with suppress(ValueError, OverflowError):  # most columns are in Python's own spelling
            numbers = self.values.astype(float)
            if (points or self.mark == ".") and "_" not in "".join(map(str, self.values)):
                return numbers
        numbers = np.full(len(self.values), np.nan, object)
        for code, cell in enumerate(self.values):
            with suppress(ValueError, OverflowError):
                numbers[code] = self._number(cell, points)
        return numbers if Fraction in map(type, numbers) else numbers.astype(float)

    def fault(self, row: int, header: str, points: bool) -> str:
        """Why this row holds no usable number."""
        cell = self.values[self.codes[row]]
        cause = "must be a finite number within 1e100"
        try:
            self._number(cell, points)
        except ValueError as error:
            cause = str(error)
        except OverflowError:
            pass
        if isinstance(cell, str) and cell.strip() and cell.strip() in cells.MISSING:
            cause = "means missing. Fill in a number"
        text = str(cell).strip()[:SHOWN_CHARACTERS]
        shown = f'"{text}" in ' if text else ""
        return f'{shown}"{header}" {cause}.'

    def _number(self, cell: str | float, points: bool) -> Fraction | float:
        return cells.number(cell, self.mark, points) if isinstance(cell, str) else float(cell)


def _number_or_text(cell: object) -> object:
    return cell if isinstance(cell, int | float) else cells.cell_text(cell)
