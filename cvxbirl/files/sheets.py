"""The cells of an .xlsx workbook's sheets, as a spreadsheet shows them.

calamine reads the values. It gives a blank for a formula that was never calculated, and it holds a
sheet as a dense block, so the sheet's XML is searched for both dangers first.
"""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile
from zlib import error as CompressionError

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from cvxbirl.errors import InputError
from cvxbirl.files.cells import key

# A block of more cells than this, of which under LEAST_FILLED hold anything, has a stray cell.
LARGE_BLOCK = 2_000_000
LEAST_FILLED = 0.02

_DAMAGE = (CalamineError, OSError, BadZipFile, CompressionError, KeyError, ElementTree.ParseError)
_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
_FILLED_CELL = re.compile(rb' r="([A-Z]+)(\d+)"[^>]*+(?<!/)>')
# A cell's attributes, its formula, and any stored value.
_FORMULA = re.compile(
    rb"<(?:\w+:)?c ([^>]*+)>\s*<(?:\w+:)?f\b(?:[^>]*/>|[^>]*>[^<]*<[^>]*>)\s*(?:<[^/>]*v>([^<]*))?"
)
_FORMULA_END = re.compile(rb"</(?:\w+:)?f>")


@dataclass(frozen=True)
class Sheet:
    """A sheet's cells from A1, and its merged ranges as their first and last (row, column)."""

    rows: list[list[Any]]
    merged: list[tuple[tuple[int, int], tuple[int, int]]]

    def below(self, line: int, headers: list[str]) -> list[list[Any]]:
        """The rows after the header. A merged value stands in each named column that it covers.

        A row that holds nothing of its own only makes the row above it taller, and stays blank.
        """
        for (top, left), (bottom, right) in self.merged:
            named = [column for column in range(left, len(headers)) if headers[column]]
            for row in self.rows[top : bottom + 1] if top >= line else ():
                if any(cell != "" for cell in row):
                    for column in (column for column in named if column <= right):
                        row[column] = self.rows[top][left]
        return self.rows[line:]


def sheet_names(path: Path) -> dict[str, str]:
    """A workbook's sheets, under their keys."""
    with _workbook(path) as book:
        return {key(name): name for name in book.sheet_names}


def visible_sheets(path: Path) -> list[str]:
    with _workbook(path) as book:
        sheets = book.sheets_metadata
    return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]


def read_sheet(path: Path, name: str) -> Sheet:
    """An error such as #DIV/0! becomes its text, so that messages can show it."""
    place = f'{path.name}, sheet "{name}"'
    if name not in visible_sheets(path):
        raise InputError(
            f"{place} is hidden, so it may be out of use. Unhide it if it should be read, or else "
            "rename it."
        )
    with _workbook(path) as book:
        _check_xml(path, name, place)
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    cells = [[cell.value if isinstance(cell, CellError) else cell for cell in row] for row in rows]
    return Sheet(cells, sheet.merged_cell_ranges)


@contextmanager
def _workbook(path: Path) -> Iterator[CalamineWorkbook]:
    try:
        with CalamineWorkbook.from_path(path) as book:
            yield book
    except _DAMAGE as error:
        raise InputError(
            f"{path.name} cannot be read as a workbook ({error}). Check the path, or save it "
            "again as .xlsx."
        ) from None


def _check_xml(path: Path, name: str, place: str) -> None:
    """Refuse a sheet with either of the dangers in the module's docstring."""
    with ZipFile(path) as archive:
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        sheets = {sheet.get("name"): sheet for sheet in book.iterfind(".//{*}sheet")}
        link = next(value for tag, value in sheets[name].items() if tag.endswith("}id"))
        target = {each.attrib["Id"]: each.attrib["Target"] for each in links}[link]
        xml = archive.read(posixpath.join("/xl", target).lstrip("/"))
    _refuse_stray_cell(xml, place)
    # XlsxWriter stores 0 for every formula, and asks the spreadsheet to calculate on opening.
    zero_is_a_stand_in = book.find("{*}calcPr[@fullCalcOnLoad]") is not None
    _refuse_uncalculated(xml, place, zero_is_a_stand_in)


def _refuse_uncalculated(xml: bytes, place: str, zero_is_a_stand_in: bool) -> None:
    """Refuse a formula that has no stored value."""
    if not _FORMULA_END.search(xml):
        return
    for formula in _FORMULA.finditer(xml):
        attributes, value = formula.groups()
        is_blank = not value and b't="str"' not in attributes  # text may be calculated as ""
        if is_blank or (zero_is_a_stand_in and value == b"0"):
            cell = re.search(rb'\br="(\w+)"', attributes)
            raise InputError(
                f"{place}: the formula in {cell[1].decode() if cell else 'a cell'} has no stored "
                "value, as when a program wrote the workbook. Open it in a spreadsheet and save "
                "it, or write values in place of formulas."
            )


def _refuse_stray_cell(xml: bytes, place: str) -> None:
    """Refuse a sheet that one far cell would make too large to hold."""
    extent = _EXTENT.search(xml, endpos=10_000)
    # A filled cell takes under 100 bytes, so most sheets pass without a look at their cells.
    allowed = max(LARGE_BLOCK, len(xml) / 100 / LEAST_FILLED)
    if extent and _column_number(extent[1]) * int(extent[2]) <= allowed:
        return
    filled = _FILLED_CELL.findall(xml)
    if not filled:
        return
    widest = max(filled, key=lambda cell: (len(cell[0]), cell[0]))
    block = _column_number(widest[0]) * int(filled[-1][1])
    if block > max(LARGE_BLOCK, len(filled) / LEAST_FILLED):
        far = " and ".join(dict.fromkeys(b"".join(cell).decode() for cell in (widest, filled[-1])))
        raise InputError(
            f"{place} reaches as far as cell {far}, though nearly all of it is empty. Delete what "
            "lies outside the table; it may be only a space."
        )


def _column_number(letters: bytes) -> int:
    """A is 1, and AA is 27."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters[::-1]))
