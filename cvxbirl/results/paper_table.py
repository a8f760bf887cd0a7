"""A data frame of text, whose LaTeX compiles and whose best cells are bold."""

import html
from collections.abc import Callable
from typing import Any

import pandas as pd

from cvxbirl.results.latex import escape


class Best(str):
    """The text of a cell that is set in bold. The mark follows it when the table is rearranged."""


class PaperTable(pd.DataFrame):
    """pandas leaves labels as LaTeX source by default, where a name like `u_turn` is an error."""

    @property
    def _constructor(self) -> type["PaperTable"]:
        return PaperTable

    def to_latex(self, *arguments: Any, **options: Any) -> Any:
        """As pandas does, but with text escaped, and no label beside a standard error.

        It needs the package booktabs. With `escape=False`, labels are taken as LaTeX source.
        """
        columns = options.pop("columns", None)
        shown = self if columns is None else self[list(columns)]
        shown = shown.rename(index=lambda row: "" if str(row).endswith(" (s.e.)") else row)
        text = escape if options.pop("escape", True) else _as_source
        labels = shown.index.nlevels if options.get("index", True) else 0
        defaults = {"column_format": "l" * labels + "c" * shown.shape[1], "multirow": False}
        written = _written(shown, text, r"\textbf{{{}}}")
        has_plain_header = shown.columns.nlevels == 1 and "header" not in options
        if labels and all(shown.index.names) and has_plain_header:
            written = _with_labels_as_columns(written)  # or their names would take a row
            options["index"] = False
        return written.to_latex(*arguments, escape=False, **defaults | options)

    def _repr_html_(self) -> str:
        return str(_written(self, html.escape, "<b>{}</b>").to_html(escape=False, notebook=True))


def _as_source(text: str) -> str:
    """The text as it stands, but for the one sign that the package itself puts in cells."""
    return text.replace("±", escape("±"))


def _written(table: pd.DataFrame, text: Callable[[str], str], bold: str) -> pd.DataFrame:
    """A plain frame with every label and cell in a markup language. Numbers are left to pandas."""

    def write(value: Any) -> Any:
        if isinstance(value, Best):
            return bold.format(text(value))
        return text(value) if isinstance(value, str) else value

    written = pd.DataFrame(table).map(write).rename(index=write, columns=write)
    written.index = written.index.set_names([write(name) for name in table.index.names])
    written.columns = written.columns.set_names([write(name) for name in table.columns.names])
    return written


def _with_labels_as_columns(table: pd.DataFrame) -> pd.DataFrame:
    """The index as the first columns. An outer label is shown where its group of rows begins."""
    labels = table.index.to_frame(index=False).astype(object)
    repeated = (labels == labels.shift()).cumprod(axis=1).astype(bool)
    repeated.iloc[:, -1] = False
    return pd.concat([labels.mask(repeated, ""), table.reset_index(drop=True)], axis=1)
