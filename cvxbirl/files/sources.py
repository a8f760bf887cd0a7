"""The cells of a table, from a text file, a Parquet file, a workbook or a data frame."""

import csv
import glob
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, CellError

from cvxbirl.errors import InputError
from cvxbirl.files.cells import cell_text
from cvxbirl.model.labels import listing
from cvxbirl.numerics.arrays import first

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation

MAX_BYTES = 8 * 2**30
MAX_COLUMNS = 20_000
MAX_LINE = 10_000_000  # characters of a header or title
TITLE_LINES = 50  # the most that may stand above the header
HEADER_LINES = 50  # the most that line breaks in quotes may spread the header over
SEPARATORS = (",", ";", "\t", "|")
WORKBOOK = ".xlsx"


@dataclass(frozen=True)
class Source:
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


def key(name: object) -> str:
    """A name without case, spaces or punctuation: "Next State" is "nextstate"."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def read_source(source: Any, role: str, required: Sequence[str]) -> Source:
    """Read a data frame or a path. The header is the first row that names the required columns."""
    if isinstance(source, pd.DataFrame):
        return Source(source, role)
    if hasattr(source, "__arrow_c_stream__"):  # Polars, PyArrow and others
        with _database(f"{role} cannot be read as a data frame") as database:
            return Source(_exact_frame(database.from_arrow(source.__arrow_c_stream__())), role)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"{role} must be a data frame or a file's path, not {type(source).__name__}."
        )
    path = _checked(Path(source))
    if path.suffix.lower() == ".parquet":
        return Source(_read_parquet(path), path.name, start=1)
    if path.suffix.lower() == WORKBOOK:
        return _read_sheet(path, role, required)
    return _read_text(path, required)


def missing_columns(name: str, missing: Sequence[str], headers: Sequence[str]) -> InputError:
    found = listing([header for header in headers if header], 12) or "none"
    return InputError(f"{name} has no column {listing(missing)}. Its columns are {found}.")


def sheet_names(path: Path) -> dict[str, str]:
    """A workbook's sheets, under their keys."""
    with _workbook(path) as book:
        return {key(name): name for name in book.sheet_names}


def sheet_rows(path: Path, sheet: str) -> list[list[Any]]:
    """A sheet's cells from A1. An error such as #N/A is text, so that it is not taken as blank."""
    with _workbook(path) as book:
        cells = book.get_sheet_by_name(sheet, load_merged_cells=False)
        rows = cells.to_python(skip_empty_area=False, preserve_errors=True)
    return [[cell.value if isinstance(cell, CellError) else cell for cell in row] for row in rows]


def _checked(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path.name} is past the limit of {MAX_BYTES // 2**30} GiB for a table.")
    return path


def _lacks(row: Sequence[str], required: Sequence[str]) -> list[str]:
    keys = set(map(key, row))
    return [column for column in required if key(column) not in keys]


def _header(records: Iterable[_Record], required: Sequence[str], name: str) -> _Record:
    """The first record that names the required columns. Else an error describes the nearest."""
    rows = []
    for record in records:
        if sum(map(bool, record.cells)) > 1 and not _lacks(record.cells, required):
            if len(record.cells) > MAX_COLUMNS:
                raise InputError(f"{name} is past the limit of {MAX_COLUMNS:,} columns.")
            return record
        rows.append(record.cells)
    nearest = min(
        rows, key=lambda row: (len(_lacks(row, required)), -sum(map(bool, row))), default=[]
    )
    if missing := _lacks(nearest, required):
        raise missing_columns(name, missing, nearest)
    raise InputError(f"{name} has only the column {listing(required)}. Add the values beside it.")


def _read_text(path: Path, required: Sequence[str]) -> Source:
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            lines = [stream.readline(MAX_LINE) for _ in range(TITLE_LINES + HEADER_LINES)]
            records = chain(_records(lines, SEPARATORS), _spaced_records(lines, required))
            separator, headers, line = _header(records, required, path.name)
            stream.seek(0)
            stream.read(sum(map(len, lines[:line])))
            with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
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
        raise InputError(f'{path.name} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except (OSError, csv.Error, pd.errors.ParserError, pd.errors.ParserWarning) as error:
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
    return Source(frame.set_axis(headers, axis=1), path.name, "line", line + 1, separator)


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


@contextmanager
def _workbook(path: Path) -> Iterator[CalamineWorkbook]:
    try:
        with CalamineWorkbook.from_path(_checked(path)) as book:
            yield book
    except (CalamineError, OSError) as error:
        raise InputError(
            f"{path.name} cannot be read as a workbook ({error}). Save it again as .xlsx."
        ) from None


def _read_sheet(path: Path, role: str, required: Sequence[str]) -> Source:
    """The sheet that is named after the table, or the only one."""
    sheets = sheet_names(path)
    if key(role) not in sheets and len(sheets) != 1:
        raise InputError(
            f'{path.name} has no sheet "{role}". It has {listing([*sheets.values()])}.'
        )
    sheet = sheets.get(key(role)) or next(iter(sheets.values()))
    name, rows = f'{path.name}, sheet "{sheet}"', sheet_rows(path, sheet)
    top = enumerate(rows[: TITLE_LINES + 1], 1)
    records = (_Record("", [*map(cell_text, row)], line) for line, row in top)
    _, headers, line = _header(records, required, name)
    return Source(pd.DataFrame(rows[line:], columns=headers, dtype=object), name, start=line + 1)


@contextmanager
def _database(failure: str) -> Iterator["DuckDBPyConnection"]:
    import duckdb  # slow to load, and most tables do not need it

    try:
        with duckdb.connect() as connection:
            yield connection
    except duckdb.OutOfMemoryException as error:
        raise MemoryError from error
    except duckdb.Error as error:
        raise InputError(f"{failure}: {error}") from None


def _read_parquet(path: Path) -> pd.DataFrame:
    """The frame, with the index that pandas saved, which may be no more than a range."""
    pattern = glob.escape(str(path.resolve()))
    with _database(f"{path.name} cannot be read as Parquet") as database:
        frame = _exact_frame(database.read_parquet(pattern, hive_partitioning=False))
        query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'pandas'"
        metadata = database.execute(query, [pattern]).fetchone()
    levels = json.loads(metadata[0]).get("index_columns", []) if metadata else []
    for level in levels:
        if isinstance(level, dict):
            index = pd.RangeIndex(level["start"], level["stop"], level["step"], name=level["name"])
            return frame.set_axis(index) if len(index) == len(frame) else frame
    stored = [level for level in levels if level in frame and not level.startswith("__")]
    return frame.set_index(stored) if stored else frame


def _exact_frame(relation: "DuckDBPyRelation") -> pd.DataFrame:
    """Decimals and 128-bit integers come as text, since pandas would round them to floats."""
    columns = [
        rf"regexp_replace(#{number}::VARCHAR, '\.0+$', '')"
        if kind.id in ("decimal", "hugeint", "uhugeint")
        else f"#{number}"
        for number, kind in enumerate(relation.types, 1)
    ]
    return relation.project(", ".join(columns)).df().set_axis(relation.columns, axis=1)
