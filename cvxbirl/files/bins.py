"""One column of a panel's state, as a list of levels: its bins, or its distinct values."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.files.cells import as_typed
from cvxbirl.files.spelling import observed, refuse_missing
from cvxbirl.files.tables import Table
from cvxbirl.model.checks import floats
from cvxbirl.numerics.arrays import Array, first

# A column of numbers is taken for a measurement that was never binned if its values have fewer
# than MIN_ROWS rows each, unless they are whole numbers, and are few or close together.
MIN_ROWS = 3
FEW_LEVELS = 5  # the most values that count as few
NARROW_RANGE = 500  # the widest range that counts as close together
# An edge that was computed, as by np.linspace, may be off by this share of its bins' width.
EDGE_ERROR = 1e-10
EDGE_DIGITS = 6  # beyond the first digit of that width, to which such an edge is rounded


@dataclass(frozen=True)
class Levels:
    """The levels of one column."""

    labels: list[str]
    values: Array  # what features see: the bins' midpoints, numbers, or text
    of_row: Array  # each row's level


def levels(table: Table, column: str, edges: Any) -> Levels:
    """Bin a column or, if `edges` is None, list its values in order."""
    return _discrete(table, column) if edges is None else _binned(table, column, edges)


def _binned(table: Table, column: str, edges: Any) -> Levels:
    """A bin holds its lower edge, and the last also its upper one."""
    edges = floats(edges, f'state: the edges of "{column}"')
    if edges.ndim != 1 or np.isfinite(edges).sum() < 2 or not (edges[1:] > edges[:-1]).all():
        raise InputError(
            f'state: the edges of "{column}" must be two or more finite numbers, rising, as in '
            "[0, 5000, 10000]. For a column that is already discrete, give None."
        )
    edges, slack = _decimal_edges(edges)
    values = table.numbers(column)
    with np.errstate(over="ignore"):
        on_edge = np.isin(values, edges.astype(np.float32))
    values[on_edge] = as_typed(values[on_edge])
    table.refuse(
        (values < edges[0] - slack[0]) | (values > edges[-1] + slack[-1]),
        lambda row: (
            f'"{column}" is {_text(values[row])}, outside the bins, which run from '
            f"{_text(edges[0])} to {_text(edges[-1])}. Widen the edges to cover "
            f"{_text(values.min())} to {_text(values.max())}, or correct the row."
        ),
    )
    labels = [f"{_text(low)} to {_text(high)}" for low, high in pairwise(edges.tolist())]
    of_row = np.searchsorted((edges - slack)[1:-1], values, side="right")
    return Levels(labels, _midpoints(edges), of_row)


def _decimal_edges(edges: Array) -> tuple[Array, Array]:
    """The edges, with 0.3 for 0.30000000000000004, and how far rounding may have moved each."""
    edges = as_typed(edges)
    finite = np.isfinite(edges)
    known = edges[finite]
    widths = np.diff(known)
    width = np.minimum(np.append(widths, np.inf), np.append(np.inf, widths))
    slack = np.zeros(len(edges))
    slack[finite] = EDGE_ERROR * width + 4 * np.spacing(np.abs(known))
    decimals = EDGE_DIGITS - np.floor(np.log10(width)).astype(int)
    rounded = np.array([*map(round, known.tolist(), decimals.tolist())]) + 0.0  # no -0
    edges[finite] = np.where(np.abs(rounded - known) <= slack[finite], rounded, known)
    return edges, slack


def _midpoints(edges: Array) -> Array:
    """A bin with an infinite edge counts as wide as its neighbour."""
    edges = edges.copy()
    for outer, inner, next_inner in ((0, 1, 2), (-1, -2, -3)):
        if np.isinf(edges[outer]):
            edges[outer] = 2 * edges[inner] - edges[next_inner]
    return (edges[:-1] + edges[1:]) / 2


def _discrete(table: Table, column: str) -> Levels:
    """A level for each distinct value. A measurement that was never binned is refused."""
    refuse_missing(table, column)
    numbers = None
    with suppress(InputError):
        numbers = table.numbers(column)
    if numbers is None:
        known, of_row = observed(table, column)
        return Levels(list(known.labels), np.array(known.labels), of_row)
    values, of_row = np.unique(as_typed(numbers), return_inverse=True)
    compact = len(values) <= FEW_LEVELS or np.ptp(values) <= NARROW_RANGE
    codes = compact and (values == np.floor(values)).all()
    if MIN_ROWS * len(values) > len(numbers) and not codes:
        row = first(np.bincount(of_row)[of_row] < MIN_ROWS)
        raise table.error(
            row,
            f'"{column}" is {table.cell(row, column)}, one of {len(values):,} different values in '
            f"{len(numbers):,} rows, so it is not discrete. Give its bin edges, from "
            f"{_text(values[0])} to {_text(values[-1])}, in place of None.",
        )
    return Levels([_text(value) for value in values.tolist()], values, of_row)


def _text(number: float) -> str:
    return f"{number:.15g}"
