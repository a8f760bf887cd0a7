"""A table's columns as labels or numbers, with errors that name the row.

`Table` is the one way in from a path or a data frame. A cell is judged by itself and by its own
column, never by another.
"""

import re
import unicodedata
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError
from cvxbirl.files import cells
from cvxbirl.files.cells import key
from cvxbirl.files.columns import SAMPLE, Column
from cvxbirl.files.sources import missing_columns, read_source
from cvxbirl.model.checks import SUM_TOLERANCE, unusable
from cvxbirl.model.labels import suggestion
from cvxbirl.numerics.arrays import EXACT_WHOLE, Array, first

MAX_ROUNDING = 0.005  # the most by which rounded probabilities may miss a sum of 1
SUM_ERROR = 1e-12  # of adding them in floating point
_NUMBER_LIKE = re.compile(r"[-+−($€£' ]*[\d.,/ ]*\d[\d.,/ ]*(e[-+]?\d+)?[%)€ ]*|true|false", re.I)


class Vocabulary:
    """The labels of the states or of the actions."""

    def __init__(self, labels: Sequence[str], kind: str) -> None:
        self.labels = labels
        self.kind = kind
        self._exact = {label: index for index, label in enumerate(labels)}

    @classmethod
    def of(cls, kind: str, listed: Sequence[str], seen: Iterable[str]) -> "Vocabulary":
        """The listed labels, then the others sorted. An accent's two encodings are one label."""
        others = set(seen) - {"", *listed}
        twins = [label for label in others if not unicodedata.is_normalized("NFC", label)]
        if twins:
            known = others.union(listed)
            others -= {twin for twin in twins if unicodedata.normalize("NFC", twin) in known}
        return cls([*listed, *cells.in_order(others)], kind)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def _by_normal_form(self) -> Mapping[str, int]:
        """The index of the label with each normal form, or -1 if several have it."""
        found: dict[str, int] = {}
        for index, label in enumerate(map(cells.normal_form, self.labels)):
            found[label] = -1 if label in found else index
        return found

    def find(self, labels: Iterable[str]) -> Array:
        """Each label's index, or -1. Another spelling counts if one label has its normal form."""
        exact = self._exact
        found = [
            exact[label]
            if label in exact
            else self._by_normal_form.get(cells.normal_form(label), -1)
            for label in labels
        ]
        return np.array(found, np.int64)

    def lacking(self, labels: Sequence[str]) -> list[str]:
        """Those of these labels that `find` does not find."""
        return [label for label, index in zip(labels, self.find(labels)) if index < 0]

    def unknown(self, label: str) -> str:
        return f'the model has no {self.kind} "{label}". {suggestion(label, self.labels)}'


class Table:
    """A table whose columns are found by name, whatever its case and spacing, or by position.

    Args:
        source: a pandas or Polars data frame, or the path of a text, Parquet or .xlsx file.
        role: the table's name in messages about a frame, and its sheet's in a workbook.
        required: the columns that it must have.
        joined: a row that repeats the header is left from joining two files, and is passed over.
    """

    def __init__(
        self, source: Any, role: str, required: Sequence[str], joined: bool = True
    ) -> None:
        read = read_source(source, role, required)
        frame = read.frame
        self.name = read.name
        self.unit = read.unit
        self._separator = read.separator
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        frame = frame.reset_index(levels) if levels else frame
        self.index_levels = len(levels)  # so many of the first columns were a frame's index
        self.headers = [re.sub(r"\s*[\r\n]\s*", " ", str(name).strip()) for name in frame.columns]
        self._columns = [
            Column.of(column, read.separator is not None and key(name) not in map(key, required))
            for name, column in frame.items()
        ]
        for name in required:
            self.require(name)
        kept = self._data_rows(len(frame), joined and len(self.headers) > 1)
        if not kept.any():
            raise InputError(f"{self.name} has no rows. Fill it in, or remove it.")
        self._row_numbers = np.flatnonzero(kept) + read.start
        if not kept.all():
            self._columns = [column.where(kept) for column in self._columns]

    def __len__(self) -> int:
        return len(self._row_numbers)

    def __contains__(self, name: str) -> bool:
        return self.place(name) is not None

    @cached_property
    def lines(self) -> Array:
        """The number that messages give each row: in a text file, the line where it starts."""
        breaks = np.zeros(len(self), int)
        for column in self._columns if self._separator else ():
            breaks += np.array([cell.count("\n") for cell in column.values])[column.codes]
        return self._row_numbers + np.cumsum(breaks) - breaks

    def place(self, name: str) -> int | None:
        """The position of the column with this name, or None."""
        places = [
            at
            for at, header in enumerate(self.headers)
            if key(header) == key(name) and not header.startswith("'")
        ]
        if len(places) > 1:
            raise InputError(f'{self.name} has the column "{name}" twice. Remove one.')
        return places[0] if places else None

    def require(self, name: str | int) -> int:
        """The position of a column, by name or position. An absent one is refused."""
        place = name if isinstance(name, int) else self.place(name)
        if place is None:
            raise missing_columns(self.name, [str(name)], self.headers)
        return place

    def filled(self, *names: str) -> str | None:
        """The first of these columns that the table has, with something in it."""
        return next((name for name in names if name in self and not self.is_empty(name)), None)

    def where(self, row: int) -> str:
        """A row as messages name it, such as "line 14"."""
        return f"{self.unit} {self.lines[row]}"

    def error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.name}, {self.where(row)}: {message}")

    def refuse(self, wrong: Array, cause: str | Callable[[int], str]) -> None:
        """Raise an error at the first row under this mask. The cause may depend on the row."""
        if wrong.any():
            row = first(wrong)
            raise self.error(row, cause if isinstance(cause, str) else cause(row))

    def refuse_repeats(self, identities: Array, kind: str, advice: str = "") -> None:
        """Refuse two rows with the same number in `identities`, which stands for one `kind`."""

        def cause(row: int) -> str:
            earlier = first(identities == identities[row])
            return f"this {kind} is also at {self.where(earlier)}. Keep one row.{advice}"

        self.refuse(pd.Index(identities).duplicated(), cause)

    def renamed(self, error: InputError, argument: str) -> InputError:
        """An error that opens with the name of an argument, with this table's name in its place."""
        message = str(error)
        if message.startswith(argument):
            message = self.name + message.removeprefix(argument)
        return InputError(message)

    def cell(self, row: int, name: str | int) -> str:
        column = self._column(name)
        return column.texts[column.codes[row]]

    def blanks(self, name: str | int, listed: Iterable[str] = ()) -> Array:
        """The mask of the rows that any tool's word for missing fills, unless it is `listed`."""
        return self._column(name).holds(cells.MISSING.difference(listed))

    def is_empty(self, name: str | int) -> bool:
        values = self._column(name).values
        return all(isinstance(cell, str) and not cell.strip() for cell in values)

    def has_numbers(self, name: str | int) -> bool:
        values = self._column(name).values
        return any(not isinstance(cell, str) or _NUMBER_LIKE.fullmatch(cell) for cell in values)

    def share_of_numbers(self, name: str) -> float:
        """The share of the column's first few distinct cells that are numbers."""
        values = self._column(name).values[:SAMPLE]
        numbers = Column(np.arange(len(values)), values).numbers(points=True)
        return float(np.mean([isinstance(each, float) and not np.isnan(each) for each in numbers]))

    def holds_digits(self, name: str | int) -> bool:
        """Whether every cell that is not empty is a whole number of at least 0."""
        values = self._column(name).values
        if values.dtype != object:
            return bool(((values >= 0) & (values == np.floor(values))).all())
        return "".join(map(cells.cell_text, values)).replace(" ", "").isdigit()

    def labels(self, name: str | int, optional: bool = False) -> tuple[Array, list[str]]:
        """Each row's code, and the labels that the codes stand for."""
        column = self._column(name)
        if not optional:
            self.refuse(self.holds(name, [""]), f'"{name}" is empty. Fill it in.')
        rounded = [isinstance(v, float) and abs(v) >= EXACT_WHOLE for v in column.values.tolist()]
        self.refuse(
            np.array(rounded)[column.codes],
            f'"{name}" is a float too large to keep all the digits of a label. Store the column '
            "as text or as integers (Int64).",
        )
        return column.codes, list(column.texts)

    def holds(self, name: str | int, labels: Container[str]) -> Array:
        """The mask of the rows that have one of these labels."""
        column = self._column(name)
        return np.array([text in labels for text in column.texts])[column.codes]

    def seen(self, name: str, rows: Array | slice = slice(None)) -> list[str]:
        """The labels in these rows, without the empty one. A column that is absent has none."""
        if name not in self:
            return []
        codes, labels = self.labels(name, optional=True)
        return [labels[code] for code in pd.unique(codes[rows]) if labels[code]]

    def vocabulary(self, name: str, listed: Sequence[str] = ()) -> Vocabulary:
        """The listed labels, and then the column's others."""
        return Vocabulary.of(name, listed, self.seen(name))

    def indices(
        self,
        name: str,
        known: Vocabulary,
        optional: bool = False,
        strict: bool = True,
        why_unknown: Callable[[str], str] | None = None,
    ) -> Array:
        """Each row's index among the known labels.

        Args:
            optional: a missing label gives -1, and no error.
            strict: an unknown label is refused. Otherwise it gives -1.
            why_unknown: the message for such a label, if the labels are not the model's.
        """
        codes, labels = self.labels(name, optional)
        found = known.find(labels)[codes]
        if strict:
            cause = why_unknown or known.unknown
            wrong = (found < 0) & ~self.holds(name, cells.MISSING if optional else ())
            self.refuse(wrong, lambda row: cause(self.cell(row, name)))
        return found

    def amounts(self, name: str, needed: Array | bool = True) -> Array:
        """Numbers that cannot be negative, such as counts."""
        numbers = self.numbers(name, needed)
        self.refuse(numbers < 0, f"the {name} is negative.")
        return numbers

    def steps(self, name: str) -> Array:
        """Each row's whole number."""
        numbers = self.numbers(name)
        self.refuse(
            (numbers != np.floor(numbers)) | (np.abs(numbers) >= EXACT_WHOLE),
            lambda row: (
                f'the {name} "{self.cell(row, name)}" is not a whole number of up to 15 '
                "digits. Number them 0, 1, 2, ..."
            ),
        )
        return numbers.astype(np.int64)

    def numbers(self, name: str | int, needed: Array | bool = True, advice: str = "") -> Array:
        """Each row's number. In a row that is not `needed`, anything else counts as 0.

        `advice` is added to the message about a cell that holds none.
        """
        codes, values = self.exact_numbers(name, needed, advice)
        return values.astype(float)[codes]

    def exact_numbers(
        self, name: str | int, needed: Array | bool = True, advice: str = ""
    ) -> tuple[Array, Array]:
        """Each row's code, and the numbers; as objects if any is a fraction."""
        column = self._column(name)
        # Semicolons come from places where a point may group thousands.
        points = self._separator != ";"
        header = self.headers[self.require(name)]
        numbers = column.numbers(points)
        wrong = unusable(numbers.astype(float))
        self.refuse(
            wrong[column.codes] & needed, lambda row: column.fault(row, header, points) + advice
        )
        return column.codes, np.where(wrong, 0.0, numbers)

    def misses_one(self, name: str, groups: Array, sums: Array) -> Array:
        """The rows whose group's sum is further from 1 than its written digits explain."""
        miss = np.abs(sums - 1) - SUM_ERROR
        rows = np.flatnonzero(miss > SUM_TOLERANCE)
        column = self._column(name).where(rows)
        rounding = np.array([cells.rounding(str(cell)) for cell in column.values])[column.codes]
        explained = np.bincount(groups[rows], rounding, groups.max() + 1)[groups]
        return miss > np.clip(explained, SUM_TOLERANCE, MAX_ROUNDING)

    def _column(self, name: str | int) -> Column:
        return self._columns[self.require(name)]

    def _data_rows(self, size: int, joined: bool) -> Array:
        """All but blank rows and, if `joined`, repeats of the header."""
        blank = np.ones(size, bool)
        repeat = np.full(size, joined)
        for header, column in zip(self.headers, self._columns):
            if blank.any():
                blank &= column.holds({""})
            if repeat.any():
                repeat &= column.holds({header})
        return ~(blank | repeat)
