"""Several fits side by side, as a table for a paper."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model.labels import suggestion
from cvxbirl.results.fit import Fit
from cvxbirl.results.mixture import Mixture

if TYPE_CHECKING:
    import pandas as pd


_FOOTER = (
    "share",
    "share (s.e.)",
    "discount",
    "discount's interval",
    "N",
    "trajectories",
    "comparisons",
    "log-likelihood",
    "AIC",
    "BIC",
    "standard errors",
    "prior",
)


@dataclass(frozen=True)
class _Column:
    """The text of one fit: each weight with the remark under it, and the rows below those."""

    weights: dict[str, tuple[str, str]]
    footer: dict[str, str]


def fit_table(fits: object, digits: int, titles: list[str] | None) -> "pd.DataFrame":
    """A column for each fit or type, or for those with these titles. See `cvxbirl.table`."""
    from cvxbirl.results.paper_table import PaperTable

    titled = _titled_columns(fits, digits)
    if titles is not None:
        known = dict(titled)
        if missing := [title for title in titles if title not in known]:
            hint = suggestion(str(missing[0]), map(str, known))
            raise InputError(f'columns: no fit has the title "{missing[0]}". {hint}')
        titled = [(title, known[title]) for title in titles]
    columns = [column for _, column in titled]
    labels = []
    rows = []
    for name in dict.fromkeys(name for column in columns for name in column.weights):
        weights, errors = zip(*(column.weights.get(name, ("", "")) for column in columns))
        labels.append(name)
        rows.append(weights)
        if any(errors):
            labels.append(f"{name} (s.e.)")
            rows.append(errors)
    for label in _FOOTER:
        cells = tuple(column.footer.get(label, "") for column in columns)
        if any(cells):
            labels.append(label)
            rows.append(cells)
    return PaperTable(rows, labels, [title for title, _ in titled])


def _titled_columns(fits: object, digits: int) -> list[tuple[str, _Column]]:
    """A column for each fit, and for each type of a mixture."""
    if isinstance(fits, Mixture):
        return _type_columns(fits, digits, prefix="")
    results = fits.values() if isinstance(fits, Mapping) else ()
    if not (results and all(isinstance(result, Fit | Mixture) for result in results)):
        raise InputError(
            'table takes a dict of fits by title, such as {"linear": fit}, a mixture, or what '
            "compare or sweep returns."
        )
    assert isinstance(fits, Mapping)
    columns = []
    for title, result in fits.items():
        if isinstance(result, Mixture):
            columns += _type_columns(result, digits, prefix=f"{title}: ")
        else:
            columns.append((title, _Column(_weight_cells(result, digits), _footer(result))))
    return columns


def _type_columns(mixture: Mixture, digits: int, prefix: str) -> list[tuple[str, _Column]]:
    """A column for each type. Its N and trajectories are its expected part of the whole."""
    columns = []
    for index, fit in enumerate(mixture.fits):
        footer = _footer(fit) | {"log-likelihood": "", "AIC": ""}
        footer["share"] = _rounded(mixture.shares[index], digits)
        if mixture.share_errors[index] > 0:
            footer["share (s.e.)"] = f"({_rounded(mixture.share_errors[index], digits)})"
        if index == 0:
            footer["log-likelihood"] = f"{mixture.log_likelihood:.3f}"
            footer["BIC"] = f"{mixture.bic:.3f}"
        columns.append((f"{prefix}type {index}", _Column(_weight_cells(fit, digits), footer)))
    return columns


def _weight_cells(fit: Fit, digits: int) -> dict[str, tuple[str, str]]:
    """By feature, the weight and what stands under it: its error, or why it has none."""
    cells = {}
    for name, weight, error in fit.table()[["weight", "standard_error"]].itertuples():
        if name in fit.record.data.fixed:
            remark = "(fixed)"
        elif name in fit.undetermined:
            remark = "(undetermined)"
        else:
            remark = f"({_rounded(error, digits)})" if np.isfinite(error) else ""
        cells[name] = _rounded(weight, digits), remark
    return cells


def _rounded(number: float, digits: int) -> str:
    return f"{number:.0f}" if 10 ** (digits - 1) <= abs(number) < 1e9 else f"{number:#.{digits}g}"


def _footer(fit: Fit) -> dict[str, str]:
    """AIC needs a maximum of the likelihood itself, so a penalised fit has none."""
    data = fit.record.data
    comparisons = fit.record.preferences.comparisons if fit.record.preferences else 0
    footer = {
        "discount": f"{fit.discount:.4g}" if fit.discount_interval else f"{fit.discount:.12g}",
        "discount's interval": " to ".join(f"{end:.4g}" for end in fit.discount_interval or ()),
        "N": str(data.decisions + comparisons),
        "trajectories": str(data.trajectories or ""),
        "comparisons": str(comparisons or ""),
        "standard errors": fit.error_kind or "",
        "prior": fit.prior if data.penalised else "",
    }
    has_likelihood = data.is_probability
    if has_likelihood is None:  # the stored fit does not say
        has_likelihood = fit.standard_errors is not None
    if has_likelihood:
        footer["log-likelihood"] = f"{fit.log_likelihood:.3f}"
        if data.parameters is not None and not data.penalised:
            footer["AIC"] = f"{2 * (data.parameters - fit.log_likelihood):.3f}"
    return footer
