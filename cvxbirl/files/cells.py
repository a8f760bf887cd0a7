"""Single cells: labels that stay text in a spreadsheet, and numbers as people write them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction

import numpy as np

from cvxbirl.numerics.arrays import Array

# How R, Stata, Python, databases and spreadsheets write a cell that has no value. "None" is not
# among them, since it is more often the name of a choice.
MISSING = frozenset(
    {"", "NA", ".", "NaN", "nan", "NAN", "NaT", "<NA>", "NULL", "null", "Null", "\\N", "N/A", "n/a"}
    | {"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
)
TYPED_DIGITS = 12  # a number with more significant digits was computed
ROUNDED_DIGITS = 3  # a number with fewer significant digits is taken as exact

_PLAIN_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_RISKY_START = re.compile(r"'*[=+\-@\s\ufeff]")  # a formula, or what reading would strip
_RISKY_END = re.compile(r"\s'*\Z")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_GROUPS = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([.,]\d*)?") for mark in ".,"}
_DECIMAL = {mark: re.compile(rf"[+-]?\d*\{mark}\d+([eE][+-]?\d+)?\s?%?") for mark in ".,"}
_FRACTION = re.compile(r"([+-]?\d{1,100})\s*/\s*(\d{1,100})")


def key(name: object) -> str:
    """A name without case, spaces or punctuation: "Next State" is "nextstate"."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def cell_text(cell: object) -> str:
    """A cell as text. Workbooks, and pandas columns with a gap, hold whole numbers as floats."""
    if isinstance(cell, Decimal):
        return re.sub(r"\.0+\Z", "", f"{cell:f}")
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def escape(label: str) -> str:
    """Add an apostrophe where a spreadsheet would see a formula, or a reader would trim space."""
    if _RISKY_START.match(label) and not _PLAIN_NUMBER.fullmatch(label):
        label = "'" + label
    return label + "'" if _RISKY_END.search(label) else label


def unescape(cell: str) -> str:
    """The label that `escape` wrote as this cell."""
    cell = cell.strip()
    if cell.endswith("'") and _RISKY_END.search(cell):
        cell = cell[:-1]
    return cell[1:] if cell.startswith("'") and _RISKY_START.match(cell) else cell


def normal_form(label: str) -> str:
    """A label without what saving tends to change: case, accents' encoding, and a float's ".0"."""
    if label.isascii() and "." not in label and "," not in label:
        return label.lower()
    return re.sub(r"\A(-?\d+)[.,]0+\Z", r"\1", unicodedata.normalize("NFKC", label).casefold())


def coarse_form(label: str) -> str:
    """A label without what typing tends to add as well: spaces, and punctuation at its end."""
    if label.isascii() and label.isalnum():
        return label.lower()
    return " ".join(normal_form(label).split()).rstrip(".,;:")


def lookalikes(
    labels: Sequence[str], spelling: Callable[[str], str] = coarse_form
) -> list[list[str]]:
    """The groups of labels that have one `spelling`."""
    spellings = [*map(spelling, labels)]
    if len(set(spellings)) == len(spellings):
        return []
    groups = defaultdict(list)
    for label, spelt in zip(labels, spellings):
        groups[spelt].append(label)
    return [group for group in groups.values() if len(group) > 1]


def in_order(labels: Iterable[str]) -> list[str]:
    """Sorted with numbers by value, so that neither 10 precedes 9 nor the rows' order matters."""
    labels = sorted(labels)
    try:
        return sorted(labels, key=int)
    except ValueError:
        return sorted(
            labels, key=lambda label: re.sub(r"\d+", lambda digits: digits[0].zfill(24), label)
        )


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that these numbers show, if they agree. 1,234 and 1.234 show none."""
    shown = set()
    for cell in map(str.strip, cells):
        for mark, other in (".,", ",."):
            if not _GROUPED.fullmatch(cell) and (
                _GROUPS[other].fullmatch(cell) or _DECIMAL[mark].fullmatch(cell)
            ):
                shown.add(mark)
    return shown.pop() if len(shown) == 1 else None


def number(cell: str, mark: str | None, points: bool = False) -> Fraction | float:
    """Read 0.25, 0,25, 25%, 1/4 (exactly), 1,000.5 or true. Raises ValueError with the cause.

    Args:
        mark: the decimal mark of the cell's column, if it shows one.
        points: with no such mark, take 1.234 for a decimal.
    """
    text = cell.strip().replace("−", "-").removeprefix("'")
    if not text:
        raise ValueError("is empty. Fill in a number; write 0 for zero")
    if text.lower() in ("true", "false"):
        return float(text.lower() == "true")
    fraction = _FRACTION.fullmatch(text)
    if fraction:
        if not int(fraction[2]):
            raise ValueError("divides by zero")
        return Fraction(int(fraction[1]), int(fraction[2]))
    text = _plain(text, "." if mark is None and points and "," not in text else mark)
    try:
        return float(text.replace("_", "?"))  # Python alone reads 1_0 as ten
    except ValueError:
        raise ValueError("is not a number. Write it like 0.25 or 1/4") from None


def rounding(cell: str) -> float:
    """The most that rounding can have moved a probability: half a unit in its last digit."""
    try:
        _, digits, exponent = Decimal(_plain(cell.strip(), "," if "," in cell else ".")).as_tuple()
        return 0.5 * 10.0 ** int(exponent) if len(digits) >= ROUNDED_DIGITS else 0.0
    except ArithmeticError:  # a fraction is exact
        return 0.0


def _plain(text: str, mark: str | None) -> str:
    """A number in Python's spelling: with a point, and no groups or percent sign."""
    text = re.sub(r"(?<=\d)[\s'’](?=\d{3}(\D|$))|\s+(?=%)", "", text)
    if mark is None and _GROUPED.fullmatch(text):
        raise ValueError(
            "is ambiguous: the mark could be for decimals or for thousands. Add a 0, or drop the "
            "mark"
        )
    thousands = "." if mark == "," else ","
    if _GROUPS[thousands].fullmatch(text):
        text = text.replace(thousands, "")
    return re.sub(r"%\Z", "e-2", text.replace(",", "."))


def as_typed(numbers: Array) -> Array:
    """The numbers, with 0.7 in place of the 0.699999988079071 that single precision makes of it."""
    with np.errstate(over="ignore"):
        single = (numbers == numbers.astype(np.float32)) & (numbers != np.floor(numbers))
    distinct, which = np.unique(numbers[single], return_inverse=True)
    typed = [
        value if float(f"{value:.{TYPED_DIGITS}g}") == value else float(str(np.float32(value)))
        for value in distinct.tolist()
    ]
    numbers = numbers.copy()
    numbers[single] = np.array(typed)[which]
    return numbers
