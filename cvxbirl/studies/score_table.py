"""The scores of a comparison or a sweep as text, with intervals and the best marked."""

import math

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError
from cvxbirl.model.labels import choice
from cvxbirl.results.paper_table import Best, PaperTable
from cvxbirl.studies.columns import HIGHER_IS_BETTER, RANKED, cell
from cvxbirl.studies.lineup import competes
from cvxbirl.studies.summary import setting_keys, summarise

MAIN_SCORES = ("log_likelihood", "difference", "regret", "transfer_regret")
HUGE = 1e7  # a larger number is shown with an exponent


def score_table(results: pd.DataFrame, digits: int, names: list[str] | None) -> PaperTable:
    """A row for each method, and in a sweep for each setting.

    Args:
        results: a comparison, a sweep's runs, or their summary.
        digits: decimals.
        names: the columns. By default the main scores that have any value.
    """
    rows, keys = _rows(results)
    if names is None:
        names = [name for name in MAIN_SCORES if name in rows and rows[name].notna().any()]
        names = names or [name for name in ("guarantee", "seconds") if name in rows]
        if "failed" in rows and rows["failed"].any():
            names.append("failed")
    offered = [name for name in rows if isinstance(name, str) and name not in keys]
    chosen = [choice(name.replace(" ", "_"), offered, "column") for name in map(str, names)]
    cells = {name.replace("_", " "): _column(rows, keys, name, digits) for name in chosen}
    labels = {key: [cell(key, value) for value in rows[key]] for key in keys}
    index = pd.DataFrame(labels).set_index(keys).index
    return PaperTable(cells, index, dtype=object)


def _rows(results: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """The table's rows, with each setting's together, and the columns that label them."""
    rows = results.reset_index(drop=results.index.names == [None])
    if "method" not in rows or rows.empty:
        raise InputError(
            "table takes a data frame as compare or sweep returns it, with at least one row and "
            "its `method`."
        )
    if "seed" in rows:
        rows = summarise(rows)
    outer = rows.columns[: rows.columns.get_loc("method")]  # as when comparisons are concatenated
    settings = setting_keys(rows) if "runs" in rows else list(outer)
    if settings:
        order = rows.groupby(settings, sort=False, dropna=False).ngroup()
        rows = rows.iloc[np.argsort(order, kind="stable")].reset_index(drop=True)
    return rows, [*settings, "method"]


def _column(rows: pd.DataFrame, keys: list[str], name: str, digits: int) -> list[str]:
    """One column's cells. A score has its interval, if there is one."""
    values = rows[name]
    if not pd.api.types.is_float_dtype(values):
        return [cell(name, value) for value in values]
    if name == "value_difference":
        digits += _leading_zeros(values)
    shown = [_number(value, digits) for value in values]
    best = np.zeros(len(rows), bool)
    if name in RANKED:
        best = _is_best(rows, keys, name, pd.Series([float(text or "nan") for text in shown]))
    if f"{name}_high" in rows:
        for row, reach in enumerate(rows[f"{name}_high"] - values):
            if 0 < reach < np.inf:
                shown[row] += f" ± {_number(reach, digits)}"
    return [Best(text) if bold else text for text, bold in zip(shown, best)]


def _is_best(rows: pd.DataFrame, keys: list[str], name: str, printed: pd.Series) -> np.ndarray:
    """The mask of the best methods in each setting. Those that print the same are all the best.

    A mean over fewer seeds is not comparable, so only the methods that failed least take part.
    """
    merit = printed if name in HIGHER_IS_BETTER else -printed
    merit = merit.where(np.isfinite(merit))
    if "origin" in rows:
        merit = merit.where(rows["origin"].map(competes))
    setting = [rows[key] for key in keys[:-1]] or np.zeros(len(rows))
    if "failed" in rows:
        failed = rows["failed"].where(merit.notna())
        merit = merit.where(failed == failed.groupby(setting, dropna=False).transform("min"))
    return np.asarray(merit == merit.groupby(setting, dropna=False).transform("max"))


def _number(value: float, decimals: int) -> str:
    if np.isnan(value):
        return ""
    return f"{value:.1e}" if abs(value) >= HUGE else f"{value:z.{decimals}f}"


def _leading_zeros(values: pd.Series) -> int:
    """The zeros after the point in the largest value, which a reward in small units needs."""
    largest = values[np.isfinite(values)].abs().max()
    return max(0, -math.floor(math.log10(largest)) - 1) if largest > 0 else 0
