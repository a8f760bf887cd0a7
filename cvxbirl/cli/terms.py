"""A panel's features as text, for the command line. The text is parsed, and never executed.

    NAME = FACTOR * FACTOR ... [if CHOICE]

A factor is a number, a column, `column^power`, or `column=value`, which is 1 where that holds and
0 elsewhere. The product may start with a minus. Terms with the same name are added.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError
from cvxbirl.files.cells import key
from cvxbirl.files.tables import Vocabulary
from cvxbirl.model.labels import listing
from cvxbirl.numerics.arrays import Array

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_FORM = 'Write it like "upkeep = -0.001 * miles if keep".'


@dataclass(frozen=True)
class Term:
    """One product of factors, for one choice or, with None, for all."""

    text: str
    name: str
    sign: int
    factors: tuple[str, ...]
    choice: str | None

    @classmethod
    def parse(cls, text: str) -> "Term":
        """The term in a text of the form in the module's docstring."""
        name, _, formula = (part.strip() for part in text.partition("="))
        product, conditional, choice = (part.strip() for part in formula.partition(" if "))
        factors = tuple(factor.strip() for factor in product.removeprefix("-").split("*"))
        if not (name and all(factors)):
            raise InputError(f'The feature "{text}" cannot be read. {_FORM} For a power, use ^.')
        sign = -1 if product.startswith("-") else 1
        return cls(text, name, sign, factors, choice if conditional else None)

    def values(self, cells: pd.DataFrame) -> Array:
        """The product in each cell."""
        product = np.full(len(cells), float(self.sign))
        with np.errstate(all="ignore"):
            for factor in self.factors:
                product = product * self._factor(factor, cells)
        if not np.isfinite(product).all():
            raise InputError(f'The feature "{self.text}" is not finite in every state. Change it.')
        return product

    def _factor(self, factor: str, cells: pd.DataFrame) -> Array | float:
        """One factor's value in each cell, or its one value if it is a number."""
        if re.fullmatch(_NUMBER, factor):
            return float(factor)
        if "=" in factor:
            name, _, value = (part.strip() for part in factor.partition("="))
            return self._indicator(self._column(name, cells), value)
        name, raised, power = (part.strip() for part in factor.partition("^"))
        column = self._column(name, cells)
        if column.dtype != float:
            raise self._error(f'"{name}" holds text. Use one value, as in {name}={column[0]}.')
        if raised and not re.fullmatch(_NUMBER, power):
            raise self._error(f'the power "{power}" is not a number. {_FORM}')
        return column ** (float(power) if raised else 1)

    def _indicator(self, column: Array, value: str) -> Array:
        """The mask of the cells where the column has this value."""
        numeric = column.dtype == float and re.fullmatch(_NUMBER, value)
        holds = column == float(value) if numeric else column.astype(str) == value
        if not holds.any():
            known = listing([str(each) for each in pd.unique(column)])
            raise self._error(f'no state has the value "{value}". The column has {known}.')
        return holds

    def _column(self, name: str, cells: pd.DataFrame) -> Array:
        for column in cells:
            if key(column) == key(name) and not name.startswith("-"):
                return cells[column].to_numpy()
        known = listing(list(cells))
        raise self._error(f'"{name}" is not a number or a column of the state ({known}). {_FORM}')

    def _error(self, cause: str) -> InputError:
        return InputError(f'The feature "{self.text}": {cause}')


def feature_function(terms: Sequence[Term]) -> Callable[[pd.DataFrame, str], dict[str, Array]]:
    """The terms, as `from_panel` takes features."""

    def features(cells: pd.DataFrame, choice: str) -> dict[str, Array]:
        columns = {term.name: np.zeros(len(cells)) for term in terms}
        for term in terms:
            if term.choice in (None, choice):
                columns[term.name] += term.values(cells)
        return columns

    return features


def check_choices(terms: Sequence[Term], choices: Sequence[str]) -> None:
    """Refuse a term for a choice that the panel does not have."""
    for term in terms:
        if term.choice is not None and term.choice not in choices:
            unknown = Vocabulary(choices, "choice").unknown(term.choice)
            raise InputError(f'The feature "{term.text}": {unknown}')
