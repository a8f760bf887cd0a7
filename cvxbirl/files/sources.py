"""The cells of a table, from a file or a data frame."""

import bz2
import csv
import gzip
import lzma
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from cvxbirl.errors import InputError
from cvxbirl.files.cells import cell_text, key
from cvxbirl.files.sheets import read_sheet, sheet_names, visible_sheets
from cvxbirl.model.labels import listing
from cvxbirl.numerics.arrays import first
from cvxbirl.numerics.thread_warnings import thread_warnings

MAX_BYTES = 8 * 2**30  # of a table's file
MAX_COLUMNS = 20_000
MAX_LINE = 10_000_000  # characters of a header or title
TITLE_LINES = 50  # the most that may stand above the header
HEADER_LINES = 50  # the most that line breaks in quotes may spread the header over
SEPARATORS = (",", ";", "\t", "|")
WORKBOOK = ".xlsx"
STATA = ".dta"
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_DAMAGED_TEXT = (OSError, EOFError, zlib.error, lzma.LZMAError, csv.Error)
_UNKNOWN_TO_ARROW = ("Int128", "UInt128", "Object")  # types of Polars


@dataclass(frozen=True)
class RawTable:
    """A table's cells, and how a message refers to them: as `name`, `unit` `start`."""

    frame: pd.DataFrame
    name: str
    unit: str = "row"
    start: int = 0
    separator: str | None = None


class _Record(NamedTuple):
    separator: str
    cells: list[str]
    last_line: int


def read_source(source: Any, role: str, required: Sequence[str]) -> RawTable:
    """Read a data frame or a path. The header is the first row that names the required columns."""
    if isinstance(source, pd.DataFrame):
        return RawTable(source, role)
    if hasattr(source, "__arrow_c_stream__"):  # Polars, PyArrow and others
        with _decoding(role, "a data frame"):
            return RawTable(_from_arrow(source), role)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"{role} must be a data frame or a file's path, not {type(source).__name__}."
        )
    path = _checked(Path(source))
    if path.suffix.lower() == ".parquet":
        return RawTable(_read_parquet(path), path.name, start=1)
    if path.suffix.lower() == STATA:
        with _decoding(path.name, "a Stata file"):
            return RawTable(pd.read_stata(path), path.name, start=1)
    if path.suffix.lower() == WORKBOOK:
        return _read_sheet(path, role, required)
    return _read_text(path, required)


def missing_columns(name: str, missing: Sequence[str], headers: Sequence[str]) -> InputError:
    found = listing([header for header in headers if header], 12) or "none"
    return InputError(f"{name} has no column {listing(missing)}. Its columns are {found}.")


def _checked(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path.name} is past the limit of {MAX_BYTES // 2**30} GiB for a table.")
    return path


def _lacks(row: Sequence[str], required: Sequence[str]) -> list[str]:
    """The required columns that a row does not name."""
    keys = set(map(key, row))
    return [column for column in required if key(column) not in keys]


def _header(records: Iterable[_Record], required: Sequence[str], name: str) -> _Record:
    """The first record that names the required columns. Else an error describes the nearest."""
    rows = []
    for record in records:
        if not _lacks(record.cells, required):
            if len(record.cells) > MAX_COLUMNS:
                raise InputError(f"{name} is past the limit of {MAX_COLUMNS:,} columns.")
            return record
        rows.append(record.cells)
    nearest = min(
        rows, key=lambda row: (len(_lacks(row, required)), -sum(map(bool, row))), default=[]
    )
    raise missing_columns(name, _lacks(nearest, required), nearest)


def _lone_cells_last(records: Iterable[_Record]) -> Iterator[_Record]:
    """A line of one cell is a title, unless the table has no wider header."""
    lone = []
    for record in records:
        if sum(map(bool, record.cells)) > 1:
            yield record
        else:
            lone.append(record)
    yield from lone


def _read_text(path: Path, required: Sequence[str]) -> RawTable:
    """The cells below a text file's header, split by the separator that the header shows."""
    opener = COMPRESSED.get(path.suffix.lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as stream:
            lines = [stream.readline(MAX_LINE) for _ in range(TITLE_LINES + HEADER_LINES)]
            separated = _lone_cells_last(_records(lines, SEPARATORS))
            records = chain(separated, _spaced_records(lines, required))
            separator, headers, line = _header(records, required, path.name)
            stream.seek(0)
            stream.read(sum(map(len, lines[:line])))
            with thread_warnings("error", pd.errors.ParserWarning):
                frame = pd.read_csv(
                    stream,
                    sep=separator,
                    header=None,
                    names=range(len(headers) + 1),  # room for a separator at the end of a line
                    index_col=False,
                    dtype=object,
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=True,
                )
    except UnicodeError:
        raise InputError(
            f'{path.name} is not UTF-8 text. Save it as "CSV UTF-8". The other formats are '
            ".csv.gz, .parquet, .xlsx and Stata's .dta."
        ) from None
    except (*_DAMAGED_TEXT, pd.errors.ParserError, pd.errors.ParserWarning) as error:
        cause = str(error).split("C error:")[-1].strip()
        if cause == "out of memory":
            raise MemoryError from error
        raise InputError(
            f"{path.name} cannot be read as a table ({cause}). Check its separators and quotes."
        ) from None
    extra = frame.pop(len(headers)).to_numpy() != ""
    if extra.any():
        raise InputError(
            f"{path.name}, line {first(extra) + line + 1}: the row has more cells than the "
            "header. Put quotes round a label or number that holds the separator."
        )
    return RawTable(frame.set_axis(headers, axis=1), path.name, "line", line + 1, separator)


def _records(lines: list[str], separators: Sequence[str]) -> Iterator[_Record]:
    """The record that starts on each line where a header may, under each separator."""
    for start, separator in product(range(TITLE_LINES + 1), separators):
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):  # under the wrong separator, a cell may be too long
            yield _Record(separator, next(reader), start + reader.line_num)


def _spaced_records(lines: list[str], required: Sequence[str]) -> Iterator[_Record]:
    """A title splits at spaces too. A header is as wide as the row below, which is no header."""
    rows = [record for record in _records(lines, " ") if record.cells]
    for record, below in pairwise(rows):
        width = sum(map(bool, record.cells))
        if width == sum(map(bool, below.cells)) and _lacks(below.cells, required):
            yield record


def _read_sheet(path: Path, role: str, required: Sequence[str]) -> RawTable:
    """The sheet that is named after the table, or the only one that is not hidden."""
    sheets = sheet_names(path)
    visible = visible_sheets(path)
    if key(role) not in sheets and len(visible) != 1:
        raise InputError(f'{path.name} has no sheet "{role}". It has {listing(visible)}.')
    title = sheets.get(key(role)) or visible[0]
    name = f'{path.name}, sheet "{title}"'
    sheet = read_sheet(path, title)
    top = enumerate(sheet.rows[: TITLE_LINES + 1], 1)
    records = (_Record("", [*map(cell_text, row)], line) for line, row in top)
    _, headers, line = _header(_lone_cells_last(records), required, name)
    frame = pd.DataFrame(sheet.below(line, headers), columns=headers, dtype=object)
    return RawTable(frame, name, start=line + 1)


@contextmanager
def _decoding(name: str, form: str) -> Iterator[None]:
    """Explain the errors with which Arrow and pandas meet damaged data, or types they lack."""
    try:
        yield
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        NotImplementedError,
        RecursionError,
        struct.error,
    ) as error:
        raise InputError(f"{name} cannot be read as {form} ({error}). Save it as CSV.") from None


def _read_parquet(path: Path) -> pd.DataFrame:
    """With nullable types, whole numbers keep every digit beside a blank."""
    with _decoding(path.name, "Parquet"), path.open("rb") as stream:
        return pd.read_parquet(stream, engine="pyarrow", dtype_backend="numpy_nullable")


def _from_arrow(source: Any) -> pd.DataFrame:
    """The frame with its own names and time zones, and every digit of its whole numbers."""
    import pyarrow  # slow to load, and most tables do not need it

    exact = {"integer_object_nulls": True, "date_as_object": False}
    if not hasattr(source, "get_columns"):
        return pyarrow.table(source).to_pandas(**exact)
    columns = {
        column.name: (
            pd.Series(column.to_list(), dtype=object)
            if str(column.dtype) in _UNKNOWN_TO_ARROW
            else column.to_arrow().to_pandas(**exact)
        )
        for column in source.get_columns()
    }
    return pd.DataFrame(columns)
