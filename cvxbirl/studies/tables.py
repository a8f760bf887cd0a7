"""`table`: fits, a comparison or a sweep's results, as a table for a paper."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from cvxbirl.errors import InputError
from cvxbirl.model.checks import whole
from cvxbirl.results.fit import Fit
from cvxbirl.results.mixture import Mixture
from cvxbirl.results.reporting import fit_table

if TYPE_CHECKING:
    import pandas as pd


def table(
    fits: "Mapping[str, Fit | Mixture] | Mixture | pd.DataFrame",
    digits: int = 4,
    *,
    columns: Iterable[str] | None = None,
) -> "pd.DataFrame":
    """Fits side by side, or the scores of methods. The cells are text; `to_latex()` escapes it.

    Fits have a column each: weights over their standard errors, then N, likelihood and AIC. A
    mixture has a column for each type, with its share. The log-likelihood and BIC of the whole
    mixture stand under the first.

    A comparison has a row for each method. A sweep has one for each method in each setting, with
    means over the seeds ± their 95% intervals. In LaTeX and in a notebook the best are in bold.

    Args:
        fits: fits or mixtures by column title; one mixture; or what `compare` or `sweep` returns.
        digits: the significant digits of a weight or an error, or the decimals of a score.
        columns: those to show, in order. By default every fit, or the main scores.
    """
    import pandas as pd

    from cvxbirl.studies.score_table import score_table

    digits = whole(digits, "digits", 1)
    names = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
    if names == []:
        raise InputError("columns is empty. Name at least one, or leave it out.")
    if isinstance(fits, pd.DataFrame):
        return score_table(fits, digits, names)
    return fit_table(fits, digits, names)
