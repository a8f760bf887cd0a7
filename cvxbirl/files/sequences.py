"""The rows of a panel or of a table of trips, put in order by who and when."""

from dataclasses import dataclass

import numpy as np

from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.numerics.arrays import Array, first


@dataclass(frozen=True)
class Sequences:
    """One sequence of rows for each value of a column, such as "bus" or "trip"."""

    table: Table
    column: str
    names: tuple[str, ...]
    member: Array  # each row's sequence, in the table's order

    @classmethod
    def of(cls, table: Table, column: str) -> "Sequences":
        names = Vocabulary.of(column, [], table.labels(column)[1])
        return cls(table, column, tuple(names.labels), table.indices(column, names))

    def name(self, row: int) -> str:
        return f'{self.column} "{self.names[self.member[row]]}"'

    def neighbours(self, times: Array) -> tuple[Array, Array]:
        """The rows that have a later one in their sequence, and the next such row for each."""
        order = np.lexsort((times, self.member))
        same = np.diff(self.member[order]) == 0
        return order[:-1][same], order[1:][same]

    def order(self, times: Array, time_column: str) -> Array:
        """The rows by sequence and time. Refuses two rows of one sequence at the same time."""
        table, (earlier, later) = self.table, self.neighbours(times)
        repeated = times[earlier] == times[later]
        if repeated.any():
            before, row = earlier[first(repeated)], later[first(repeated)]
            raise table.error(
                row,
                f'{self.name(row)} has two rows for the {time_column} "'
                f'{table.cell(row, time_column)}"; the other is {table.unit} '
                f"{table.lines[before]}. Delete one, or correct its {time_column}.",
            )
        return np.lexsort((times, self.member))

    def counts(self, column: str) -> Array:
        """How many copies of each sequence there are, from a column that all its rows agree on."""
        given, counts = self.table.numbers(column), np.zeros(len(self.names))
        counts[self.member[::-1]] = given[::-1]
        wrong = (given < 0) | (given != counts[self.member])
        if wrong.any():
            raise self.table.error(
                first(wrong),
                f'"{column}" is {given[first(wrong)]:g}. Give every row of '
                f"{self.name(first(wrong))} the same number of copies, which is zero or more.",
            )
        return counts
