"""The rows of a log, a panel or a table of trips, put in order by who and when."""

from dataclasses import dataclass

import numpy as np

from cvxbirl.files.cells import in_order
from cvxbirl.files.spelling import RENAME, refuse_missing, refuse_slips, side_by_side, vocabulary
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.numerics.arrays import NONE, Array


@dataclass(frozen=True)
class Sequences:
    """One sequence of rows for each value of a column, such as "bus" or "trip"."""

    table: Table
    column: str
    names: tuple[str, ...]
    member: Array  # each row's sequence, in the table's order

    @classmethod
    def of(cls, table: Table, column: str, remedy: str | None = RENAME) -> "Sequences":
        """`remedy` is for a name that looks missing. With None, names are taken as written."""
        if remedy is None:
            names = Vocabulary(in_order(set(table.seen(column))), column)
        else:  # NA is a common code, as for Namibia
            refuse_missing(table, column, listed=["NA"], remedy=remedy)
            names = vocabulary(column, table.seen(column))
        return cls(table, column, tuple(names.labels), table.indices(column, names))

    def refuse_slips(self, steps: Array | None, remedy: str = RENAME) -> None:
        """Names that differ only in case are two sequences if they share a step."""
        evidence = None if steps is None else side_by_side(self.member, steps)
        names = Vocabulary(self.names, self.column)
        refuse_slips(self.table, names, self.member, evidence=evidence, remedy=remedy)

    def name(self, row: int) -> str:
        return f'{self.column} "{self.names[self.member[row]]}"'

    def order(self, times: Array, time_column: str, advice: str = "") -> Array:
        """The rows by sequence and time. Refuses two rows of one sequence at the same time."""
        table = self.table
        order = np.lexsort((times, self.member))
        before = self.previous(order)
        table.refuse(
            (before != NONE) & (times == times[before]),
            lambda row: (
                f'{self.name(row)} has two rows for the {time_column} "'
                f'{table.cell(row, time_column)}", which is repeated from '
                f"{table.where(before[row])}. Delete one, or correct it.{advice}"
            ),
        )
        return order

    def neighbours(self, order: Array) -> tuple[Array, Array]:
        """The rows that have a later one in their sequence, and the next such row for each."""
        same = np.diff(self.member[order]) == 0
        return order[:-1][same], order[1:][same]

    def previous(self, order: Array) -> Array:
        """For each row the one before it in its sequence, or NONE."""
        earlier, later = self.neighbours(order)
        rows = np.full(len(order), NONE)
        rows[later] = earlier
        return rows

    def counts(self, column: str | None = None) -> Array | None:
        """How many copies of each sequence there are. One of its rows is enough to say.

        By default they are in the column "count", and None if the table has nothing there.
        """
        column = column or self.table.filled("count")
        if column is None:
            return None
        given = ~self.table.blanks(column)
        given |= ~np.isin(self.member, self.member[given])  # so that it is refused
        return self.one_each(self.table.amounts(column, needed=given), given, column)

    def clusters(self, column: str | None, remedy: str | None = RENAME) -> Array | None:
        """Each sequence's label in this column, if one is named. `remedy` is as for `of`."""
        if column is None:
            return None
        self.table.require(column)
        clusters = Sequences.of(self.table, column, remedy)
        if remedy is not None:
            clusters.refuse_slips(None, remedy)
        own = self.one_each(clusters.member, np.ones(len(self.table), bool), column)
        return np.array(clusters.names, object)[own]

    def one_each(self, values: Array, given: Array, column: str) -> Array:
        """The one value that each sequence's rows give, or NONE."""
        result = np.full(len(self.names), NONE, values.dtype)
        result[self.member[given][::-1]] = values[given][::-1]  # the first row's is kept
        self.table.refuse(
            given & (values != result[self.member]),
            lambda row: f"{self.name(row)} has two different {column}s. Give it one.",
        )
        return result
