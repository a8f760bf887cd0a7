"""A data frame whose LaTeX compiles."""

from typing import Any

import pandas as pd


class PaperTable(pd.DataFrame):
    """pandas leaves labels as LaTeX source by default, where a name like `u_turn` is an error."""

    @property
    def _constructor(self) -> type["PaperTable"]:
        return PaperTable

    def to_latex(self, *arguments: Any, **options: Any) -> Any:
        """As pandas does, but with text escaped, and no label beside a standard error."""
        labels = ["" if str(label).endswith(" (s.e.)") else label for label in self.index]
        defaults = {"escape": True, "column_format": "l" + "c" * self.shape[1]}
        plain = pd.DataFrame(self).set_axis(labels)
        return plain.to_latex(*arguments, **defaults | options)
