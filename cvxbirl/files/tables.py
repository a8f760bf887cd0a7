"""One table from a CSV file, a Parquet file or a data frame, with errors that name the row."""

import csv
import glob
import itertools
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError
from cvxbirl.files import cells
from cvxbirl.model.checks import unusable
from cvxbirl.model.labels import listing, suggestion
from cvxbirl.numerics.arrays import Array, first

MAX_BYTES = 8 * 2**30
MAX_COLUMNS = 20_000
HEADER_LINES = 50  # the header may follow this many lines of title
SAMPLE = 2000  # distinct cells of a column that are searched for its decimal mark
SEPARATORS = (",", ";", "\t", "|", " ")


def key(name: Any) -> str:
    """A column's name without case, spaces or punctuation: "Next State" is "nextstate"."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


class Table:
    """Columns are found by name. Each is held as its distinct cells and a code for each row."""

    def __init__(self, source: Any, role: str, required: Sequence[str]) -> None:
        self.separator: str | None = None
        self._marks: dict[int, str | None] = {}
        if isinstance(source, pd.DataFrame):
            self.name, self.unit, start = role, "row", 0
            named = [
                name for name in source.index.names if key(name) in _ROLES and name not in source
            ]
            frame = source.reset_index(named) if named else source
        else:
            frame, start = self._read(source, role, required)
        self.headers = [str(name).strip() for name in frame.columns]
        self._columns = [
            _encode(frame.iloc[:, place], self.separator is not None and key(header) not in _ROLES)
            for place, header in enumerate(self.headers)
        ]
        self._keep_data_rows(np.arange(len(frame)) + start)
        for name in required:
            self.require(name)
        if not len(self.lines):
            raise InputError(f"{self.name} has no rows. Fill it in, or remove it.")

    def __contains__(self, name: str) -> bool:
        return self.place(name) is not None

    def place(self, name: str) -> int | None:
        places = [
            at
            for at, header in enumerate(self.headers)
            if key(header) == key(name) and header[0] != "'"
        ]
        if len(places) > 1:
            raise InputError(f'{self.name} has the column "{name}" twice. Remove one.')
        return places[0] if places else None

    def require(self, name: str | int) -> int:
        place = name if isinstance(name, int) else self.place(name)
        if place is None:
            raise InputError(
                f'{self.name} has no column "{name}". It has {listing(self.headers, 12)}.'
            )
        return place

    def error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.name}, {self.unit} {self.lines[row]}: {message}")

    def is_empty(self, name: str | int) -> bool:
        return not any(self.labels(name, optional=True)[1])

    def labels(self, name: str | int, optional: bool = False) -> tuple[Array, list[str]]:
        """Each row's code, and the labels that the codes stand for."""
        codes, values = self._columns[self.require(name)]
        text = [
            cells.unescape(value) if isinstance(value, str) else _as_label(value)
            for value in values.tolist()
        ]
        if not optional and "" in text:
            raise self.error(
                first(np.array([not label for label in text])[codes]),
                f'"{name}" is empty. Fill it in.',
            )
        return codes, text

    def indices(
        self, name: str, known: "Vocabulary", optional: bool = False, strict: bool = True
    ) -> Array:
        """Each row's index among the known labels: -1 if empty or, unless `strict`, unknown."""
        codes, text = self.labels(name, optional)
        found = known.find(text)
        wrong = (found < 0) & np.array([bool(label) for label in text])
        if strict and wrong.any():
            row = first(wrong[codes])
            raise self.error(row, known.unknown(text[codes[row]]))
        return found[codes]

    def numbers(self, name: str | int) -> Array:
        codes, values = self.exact_numbers(name)
        return values.astype(float)[codes]

    def exact_numbers(self, name: str | int) -> tuple[Array, Array]:
        """Each row's code, and the numbers; as objects if any is a fraction."""
        place = self.require(name)
        codes, values = self._columns[place]
        numbers = None
        with suppress(ValueError, TypeError):
            if values.dtype != object or (self._has_points(place) and "_" not in "".join(values)):
                numbers = values.astype(float)
        if numbers is None:
            numbers = np.array(
                [self._number(place, code, cell) for code, cell in enumerate(values)]
            )
        wrong = unusable(numbers.astype(float))
        if wrong.any():
            row = first(wrong[codes])
            raise self.error(
                row,
                f'"{self.headers[place]}" is {numbers[codes[row]]}. Give a finite number within '
                "1e100, not an empty cell or NaN.",
            )
        return codes, numbers

    def has_numbers(self, place: int) -> bool:
        values = self._columns[place][1]
        if values.dtype != object:
            return not self.is_empty(place)
        return any(
            re.fullmatch(
                r"[-+−($€£' ]*[\d.,/ ]*\d[\d.,/ ]*([eE][-+]?\d+)?[%)€ ]*|true|false", cell, re.I
            )
            for cell in values
        )

    def _mark(self, place: int) -> str | None:
        """The decimal mark that this column's numbers show, or else the other columns'."""
        if place not in self._marks:
            samples = [
                values[:SAMPLE] if values.dtype == object and key(header) not in _LABELS else ()
                for header, (_, values) in zip(self.headers, self._columns)
            ]
            shown = cells.decimal_mark(samples[place])
            if shown is None and any("," in cell or "." in cell for cell in samples[place]):
                shown = cells.decimal_mark(itertools.chain(*samples))
            self._marks[place] = shown
        return self._marks[place]

    def _has_points(self, place: int) -> bool:
        """With no sign either way, a point is a decimal point, except beside semicolons."""
        return self._mark(place) == "." or (self._mark(place) is None and self.separator != ";")

    def _number(self, place: int, code: int, cell: Any) -> Any:
        cell = cell.strip()
        try:
            if not cell:
                raise ValueError("is empty. Fill in a number; write 0 for zero")
            if cell.lower() in ("true", "false"):
                return float(cell.lower() == "true")
            plain = "," not in cell and self._has_points(place)
            return cells.number(cell, "." if plain else self._mark(place))
        except ValueError as cause:
            shown = f'"{cell[:40]}" in ' if cell else ""
            row = first(self._columns[place][0] == code)
            raise self.error(row, f'{shown}"{self.headers[place]}" {cause}.') from None

    def _keep_data_rows(self, lines: Array) -> None:
        """Drop blank rows, and repeats of the header such as joining two files leaves."""
        blank, repeat = np.ones((2, len(lines)), bool)
        for header, (codes, values) in zip(self.headers, self._columns):
            text = values if values.dtype == object else np.where(pd.isna(values), "", "0")
            if blank.any():
                blank &= np.array([not cell.strip() for cell in text], bool)[codes]
            if repeat.any():
                repeat &= np.array([cell.strip() == header for cell in text], bool)[codes]
        kept = ~(blank | repeat)
        self.lines = lines[kept]
        if not kept.all():
            recoded = ((pd.factorize(codes[kept]), values) for codes, values in self._columns)
            self._columns = [(codes, values[used]) for (codes, used), values in recoded]

    def _read(self, source: Any, role: str, required: Sequence[str]) -> tuple[pd.DataFrame, int]:
        try:
            path = Path(source)
        except TypeError:
            raise InputError(
                f"{role} must be a data frame or a file's path, not {type(source).__name__}."
            ) from None
        self.name, self.unit = path.name, "line"
        if not path.is_file():
            raise InputError(f"{path} is not a file. Check the path.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{self.name} is past the limit of {MAX_BYTES // 2**30} GiB for one table."
            )
        if path.suffix.lower() == ".parquet":
            self.unit = "row"
            return _read_parquet(path), 1
        try:
            return self._read_text(path, required)
        except UnicodeDecodeError:
            raise InputError(f'{self.name} is not UTF-8 text. Save it as "CSV UTF-8".') from None
        except (OSError, csv.Error, pd.errors.ParserError, pd.errors.ParserWarning) as error:
            cause = str(error).split("C error:")[-1].strip()
            raise InputError(
                f"{self.name} cannot be read as a table ({cause}). Check its separators and quotes."
            ) from None

    def _read_text(self, path: Path, required: Sequence[str]) -> tuple[pd.DataFrame, int]:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            self.separator, headers, line = _find_header(stream, required, self.name)
            if len(headers) > MAX_COLUMNS:
                raise InputError(f"{self.name} is past the limit of {MAX_COLUMNS:,} columns.")
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
                frame = pd.read_csv(
                    stream,
                    sep=self.separator,
                    header=None,
                    names=range(len(headers) + 1),  # room for a separator at the end of a line
                    index_col=False,
                    dtype=object,
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                )
        extra = frame.pop(len(headers)).to_numpy() != ""
        if extra.any():
            raise InputError(
                f"{self.name}, line {first(extra) + line + 1}: the row has more cells than the "
                "header. Put quotes round a label or number that holds the separator."
            )
        return frame.set_axis(headers, axis=1), line + 1


_LABELS = ("state", "action", "nextstate", "trajectory", "goal")
_ROLES = (*_LABELS, "step")


class Vocabulary:
    """The labels of the states or of the actions."""

    def __init__(self, labels: Sequence[str], kind: str) -> None:
        self.labels, self.kind = labels, kind
        self._exact = {label: index for index, label in enumerate(labels)}

    @cached_property
    def _loose(self) -> Mapping[str, int]:
        found: dict[str, int] = {}
        for index, label in enumerate(map(cells.loose, self.labels)):
            found[label] = -1 if label in found else index
        return found

    def find(self, labels: Iterable[str]) -> Array:
        """Each label's index, or -1. A loose spelling counts if it fits just one label."""
        exact = self._exact
        found = [
            exact[label] if label in exact else self._loose.get(cells.loose(label), -1)
            for label in labels
        ]
        return np.array(found, np.int64)

    def unknown(self, label: str) -> str:
        return f'the model has no {self.kind} "{label}". {suggestion(label, self.labels)}'


def _find_header(stream: Any, required: Sequence[str], name: str) -> tuple[str, list[str], int]:
    """Read up to the first line that names the required columns, under whichever separator."""
    wanted, nearest, most = {key(column) for column in required}, [], 0
    for line in range(1, HEADER_LINES + 2):
        text = stream.readline(10_000_000)
        if "\0" in text:
            raise InputError(f'{name} is not UTF-8 text. Save it as "CSV UTF-8".')
        for separator in SEPARATORS:
            headers = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            found = len(wanted & set(map(key, headers)))
            # A title's words can look like a header split at spaces, so that needs more evidence.
            if found == len(wanted) and len(headers) > 1 and (separator != " " or found > 2):
                return separator, headers, line
            if found > most and separator != " ":
                nearest, most = headers, found
    missing = [column for column in required if key(column) not in map(key, nearest)]
    seen = f" The nearest line has {listing(nearest, 12)}." if nearest else ""
    raise InputError(
        f"{name} has no column {listing(missing or required)}. Its header must name "
        f"{listing(required)} and the values.{seen}"
    )


def _read_parquet(path: Path) -> pd.DataFrame:
    import duckdb  # slow to load, and only Parquet needs it

    try:
        with duckdb.connect() as connection:
            return connection.read_parquet(
                glob.escape(str(path.resolve())), hive_partitioning=False
            ).df()
    except duckdb.Error as error:
        raise InputError(f"{path.name} cannot be read as Parquet: {error}") from None


def _encode(column: pd.Series, numeric_text: bool) -> tuple[Array, Array]:
    """Codes, and the values that they stand for: either all text, or a numeric array."""
    if numeric_text and len(column) > SAMPLE and column[:SAMPLE].nunique() > SAMPLE / 2:
        return np.arange(len(column)), column.to_numpy()  # too few repeats to be worth finding
    try:
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
    except TypeError:  # lists and the like, in a column that is not needed
        codes, distinct = pd.factorize(column.astype(str))
    values = np.asarray(distinct)
    if (
        values.dtype.kind not in "iufb"
        and pd.api.types.infer_dtype(values, skipna=False) != "string"
    ):
        values = np.array(
            [value if isinstance(value, str) else _as_label(value) for value in distinct], object
        )
    return codes.astype(np.int32), values


def _as_label(value: Any) -> str:
    """pandas turns a column of whole numbers into floats as soon as one is missing."""
    if pd.isna(value):
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
