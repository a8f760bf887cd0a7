"""The columns of a comparison, and their cells as text."""

import numpy as np
import pandas as pd

HELD_OUT_SCORES = ("agreement", "log_likelihood")
TRUTH_SCORES = ("regret", "disagreement", "reward_distance")
SCORES = (*HELD_OUT_SCORES, *TRUTH_SCORES)
OWN_SCORE = "own_log_likelihood"
DIFFERENCE = ("difference", "difference_low", "difference_high")
BASIC = (*SCORES, "guarantee", "degenerate", "seconds", "error")
COLUMNS = (*BASIC, OWN_SCORE, "origin")
VALUE_SCORES = ("value_difference", "transfer_regret")  # sweeps have them from format 3
ALL_SCORES = (*SCORES, "seconds", OWN_SCORE, *VALUE_SCORES)
RANKED = (*ALL_SCORES, "difference")
HIGHER_IS_BETTER = (*HELD_OUT_SCORES, OWN_SCORE, "difference")
# What is shown, as two tables that each fit a page.
FORECAST_TABLE = ["method", *HELD_OUT_SCORES, OWN_SCORE, "difference"]
FIT_TABLE = ["method", "origin", *TRUTH_SCORES, *VALUE_SCORES, "guarantee", "degenerate", "seconds"]

_FORMATS = {
    "seconds": ".2f",
    "log_likelihood": "z.4f",
    OWN_SCORE: "z.4f",
    "value_difference": ".3g",  # in the reward's own units, which may be of any size
    "noise": "g",
}
_HUGE = 1e4  # a wildly overconfident score is shown with an exponent


def display(table: pd.DataFrame, columns: list[str]) -> list[list[str]]:
    """Rows of text, the header first. Columns that are absent or empty are left out."""
    table = table.reset_index(drop=table.index.name is None)
    cells = {
        name.replace("_", " "): [cell(name, value) for value in table[name]]
        for name in columns
        if name in table and table[name].notna().any()
    }
    if "difference" in cells:
        cells["difference"] = [_difference(*row) for row in table[list(DIFFERENCE)].to_numpy()]
    return [list(cells), *map(list, zip(*cells.values()))]


def cell(column: str, value: object) -> str:
    """One value as text, in its column's format."""
    if pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float):
        return format(value, ".1e" if abs(value) >= _HUGE else _FORMATS.get(column, ".3f"))
    return str(value)


def _difference(mean: float, low: float, high: float) -> str:
    """A paired difference as text, such as "-0.0120 ± 0.0040"."""
    if np.isnan(mean):
        return ""
    if mean == 0 and not high > 0:
        return "0"
    return f"{mean:+z.4f}" + (f" ± {(high - low) / 2:.4f}" if np.isfinite(low) else "")
