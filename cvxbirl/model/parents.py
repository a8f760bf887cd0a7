"""Which variables each column of a panel's state depends on, as the panel shows it.

The *variables* of a move are numbered: the D columns now, then the choice, then the D columns next
period. A column's *parents* are among those before its own next value, so any law can be written
as a product over the columns.

A needless parent splits a column's table, and its noise reads as an incentive. A missing one is a
bias. So parents are added while a test finds that they matter, and then dropped if the later ones
explain them away (Tsamardinos, Aliferis and Statnikov 2003). A penalised likelihood would
charge for a whole table, and so overlook a small shift of its mean.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.labels import suggestion
from cvxbirl.numerics.arrays import NONE, Array
from cvxbirl.numerics.contingency import Contingency, combinations, representatives

Parents: TypeAlias = tuple[int, ...]

CHOICE = "choice"  # the name of that variable
# The chances that a variable which does not matter is taken for a parent, by each of two tests. A
# shift of the mean gets the larger, since values respond to it most.
SHIFT_LEVEL = 0.01
ASSOCIATION_LEVEL = 0.001
# The choice stays a parent unless each choice was made this often where another was made too.
# With fewer, the test would often miss a shift of half a standard deviation.
LEAST_OVERLAP = 25


@dataclass(frozen=True, eq=False)
class Moves:
    """The distinct moves from cell to cell that a panel shows.

    Attributes:
        levels: (2D + 1, n), the level of each variable.
        counts: (n,), how often each was seen.
        cluster: (n,), if the moves of different clusters are kept apart.
    """

    levels: Array
    counts: Array
    cluster: Array | None = None

    @classmethod
    def of(cls, log: Demonstrations, shape: tuple[int, ...]) -> tuple["Moves", Array]:
        """The steps that led to a cell of a grid of this shape; and each decision's, or NONE."""
        seen = (log.next_state != NONE) & (log.next_state < np.prod(shape)) & (log.copies > 0)
        keys = [log.state[seen], log.action[seen], log.next_state[seen]]
        if log.clusters is not None:
            keys.append(log.cluster[log.trajectory[seen]])
        move = np.full(len(seen), NONE)
        move[seen] = combinations(keys, seen.sum())
        rows = representatives(move[seen])
        state, action, following, *cluster = (key[rows] for key in keys)
        levels = [*np.unravel_index(state, shape), action, *np.unravel_index(following, shape)]
        return cls(np.array(levels), np.bincount(move[seen], log.copies[seen]), *cluster), move

    @property
    def choice(self) -> int:
        """The number of the variable that is the choice, which is also the number of columns."""
        return len(self.levels) // 2

    def variable(self, number: int) -> Array:
        """Its level in each move."""
        return self.levels[number]

    def following(self, column: int) -> Array:
        """The column's next level in each move."""
        return self.levels[self.choice + 1 + column]

    def never_changes(self, column: int) -> bool:
        return bool((self.levels[column] == self.following(column)).all())

    def strata(self, variables: Parents) -> Array:
        """A number for each move, which is the same where these variables are."""
        return combinations(map(self.variable, variables), len(self.counts))

    def is_certain(self, column: int, parents: Parents) -> bool:
        """Whether the column's next level was always the same for the same parents."""
        stratum = self.strata(parents)
        outcome = self.following(column)
        return bool((outcome == outcome[representatives(stratum)][stratum]).all())


def variable_names(columns: Sequence[str]) -> list[str]:
    """The name of each variable, as users write it."""
    return [*columns, CHOICE, *(f"next {column}" for column in columns)]


def given_parents(
    laws: Any, columns: Sequence[str], choice_column: str
) -> tuple[Parents | None, ...]:
    """Each column's parents as the user's `laws` set them, or None.

    The choice also goes by the name of its column, as it must if the state has a column "choice".
    """
    laws = {} if laws is None else laws
    if not isinstance(laws, Mapping):
        raise InputError(
            'laws must give what columns depend on next period, as in {"demand": ["demand"], '
            '"active": ["choice"]}.'
        )
    for name in laws:
        if name not in columns:
            raise InputError(
                f'laws: "{name}" is no column of the state. {suggestion(str(name), columns)}'
            )
    names = variable_names(columns)

    def number(parent: Any, column: int) -> int:
        place = f'laws: "{columns[column]}" cannot depend on "{parent}"'
        if parent not in (*names, choice_column):
            raise InputError(f"{place}, which is unknown. {suggestion(str(parent), names)}")
        found = names.index(parent) if parent in names else len(columns)
        if found > len(columns) + column:
            raise InputError(
                f"{place}, but only on the next values of the columns before it. Put that column "
                "earlier in the state."
            )
        return found

    def numbers(column: int, parents: Any) -> Parents | None:
        if parents is None:
            return None
        is_list = isinstance(parents, Iterable) and not isinstance(parents, str)
        listed = parents if is_list else [parents]
        return tuple(sorted({number(parent, column) for parent in listed}))

    return tuple(numbers(column, laws.get(name)) for column, name in enumerate(columns))


def choose_parents(
    moves: Moves, given: tuple[Parents | None, ...], choices: Array
) -> tuple[Parents, ...]:
    """Each column's parents.

    Args:
        given: for each column its parents, or None to choose them.
        choices: the indices of the choices after which an episode goes on.
    """
    varying = [c for c in range(moves.choice) if len(np.unique(moves.levels[c])) > 1]
    candidates = [moves.choice, *varying]  # in this order, the choice wins a tie
    chosen = []
    for column, parents in enumerate(given):
        if parents is None:
            parents = _parents_of(column, moves, candidates, choices)
        chosen.append(parents)
        if not moves.is_certain(column, parents):  # or it would tell no more than its parents do
            candidates.append(moves.choice + 1 + column)
    return tuple(chosen)


def _parents_of(column: int, moves: Moves, candidates: list[int], choices: Array) -> Parents:
    """A column is its own parent, unless the others fix its next level without it."""
    if moves.never_changes(column):
        return (column,)

    def table(parents: frozenset[int], causes: Parents) -> Contingency:
        strata = moves.strata(tuple(parents))
        cause = moves.strata(causes) if len(causes) > 1 else moves.levels[causes[0]]
        return Contingency(strata, cause, moves.following(column), moves.counts, moves.cluster)

    @cache
    def doubt(parents: frozenset[int], variable: int) -> float:
        """The smaller p-value over its test's level: below 1, the variable matters."""
        seen = table(parents, (variable,))
        shift = seen.shift() if variable == moves.choice else seen.trend()
        return min(shift / SHIFT_LEVEL, seen.association() / ASSOCIATION_LEVEL)

    parents = frozenset([column])
    while not moves.is_certain(column, tuple(parents)):
        others = tuple(variable for variable in candidates if variable not in parents)
        doubts = [doubt(parents, variable) for variable in others]
        if min(doubts, default=1) < 1:
            parents |= {others[np.argmin(doubts)]}
        elif len(others) > 1 and table(parents, others).association() < ASSOCIATION_LEVEL:
            parents = parents.union(others)  # some matter only together
        else:
            break
    for variable in sorted(parents - {column}, key=lambda v: (v == moves.choice, -v)):
        if doubt(parents - {variable}, variable) >= 1:
            parents -= {variable}
    if len(choices) > 1 and moves.choice not in parents:
        overlap = table(parents, (moves.choice,)).overlap()
        if choices.max() >= len(overlap) or overlap[choices].min() < LEAST_OVERLAP:
            parents |= {moves.choice}
    if moves.is_certain(column, tuple(parents - {column})):
        parents -= {column}
    return tuple(sorted(parents))
