"""Means of scores with their confidence intervals, and a sweep's results summed up over the seeds.

Methods are scored on the same data, so they are compared by paired differences. The intervals are
Student's t, with Bonferroni's correction where several must hold at once.
"""

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from cvxbirl.errors import InputError
from cvxbirl.numerics.arrays import Array
from cvxbirl.studies.columns import ALL_SCORES, DIFFERENCE
from cvxbirl.studies.lineup import competes
from cvxbirl.studies.store import EXPERT_KEYS, KEYS

LEVEL = 0.95  # the confidence of every interval in a comparison or a sweep


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """Each score's mean and 95% t interval, and each row's difference from the best method."""
    needed = [*KEYS, "error"]
    if not isinstance(results, pd.DataFrame) or not set(needed) <= set(results):
        raise InputError(
            f"A sweep's results need the columns {', '.join(needed)}. Give what sweep or "
            "load_sweep returns, or some of its rows."
        )
    keys = [key for key in (*KEYS, *EXPERT_KEYS) if key in results and key != "seed"]
    scores = [score for score in ALL_SCORES if score in results]
    groups = results.groupby(keys, sort=False, dropna=False)
    summary = pd.DataFrame({"runs": groups.size(), "failed": groups["error"].count()})
    for score in scores:
        mean = groups[score].mean()
        half = t_quantile(groups[score].count()) * groups[score].sem()
        summary[score] = mean
        summary[f"{score}_low"] = mean - half
        summary[f"{score}_high"] = mean + half
    if {"origin", "log_likelihood"} <= set(results):  # format 1 has no origin
        runs = results.reset_index(drop=True)
        paired = runs.join(_differences(runs, keys)).groupby(keys, sort=False, dropna=False)
        for column in (*DIFFERENCE, "origin"):
            summary[column] = paired[column].first().to_numpy()
    return summary.reset_index()


def setting_keys(rows: pd.DataFrame) -> list[str]:
    """The columns that tell a sweep's settings apart. The expert's count only if they vary."""
    varied = [key for key in EXPERT_KEYS if key in rows and rows[key].nunique() > 1]
    return [key for key in ("world", *varied, "trajectories") if key in rows]


def paired_with(scores: pd.DataFrame, base: str, comparisons: int) -> pd.DataFrame:
    """Each column's mean difference from `base` and its interval, over the seeds that both have.

    Args:
        scores: a row for each seed, and a column for each method.
        comparisons: how many intervals must hold at once.
    """
    rows = {}
    for method in scores:
        differences = (scores[method] - scores[base]).dropna().to_numpy()
        if len(differences):
            ones = np.ones(len(differences))
            rows[method] = paired_interval(differences, ones, ones, comparisons)
    return pd.DataFrame.from_dict(rows, "index", columns=list(DIFFERENCE)).rename_axis("method")


def _differences(results: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """For each run, its method's paired difference from the best one in the same setting.

    The best has the highest mean among those that failed least.
    """
    found = pd.DataFrame(np.nan, results.index, list(DIFFERENCE))
    setting = [key for key in keys if key != "method"]
    for _, rows in results.dropna(subset="log_likelihood").groupby(setting, dropna=False):
        rivals = rows[rows["origin"].map(competes)].groupby("method")["log_likelihood"]
        if len(rivals):
            best = rivals.agg(["count", "mean"]).sort_values(["count", "mean"]).index[-1]
            scores = rows.pivot_table("log_likelihood", "seed", "method")
            paired = paired_with(scores, best, scores.shape[1] - 1)
            found.loc[rows.index] = paired.reindex(rows["method"]).to_numpy()
    return found


def t_quantile(units: Array | float, comparisons: int = 1) -> Array:
    """Standard errors on either side of a mean, so that so many intervals all hold at LEVEL."""
    return stdtrit(np.maximum(units - 1, 1), 1 - (1 - LEVEL) / 2 / max(comparisons, 1))


def paired_interval(
    differences: Array, lengths: Array, copies: Array, comparisons: int
) -> tuple[float, float, float]:
    """The mean difference per decision, and its interval, from independent units.

    A unit, such as a trajectory, has a total difference d, n decisions and w copies. The mean is
    the ratio m = Σwd / Σwn, whose variance is about Σw(d - mn)² / (Σwn)². With fewer than two
    units there is no interval.
    """
    units = copies.sum()
    decisions = copies @ lengths
    mean = float(copies @ differences / decisions)
    if units < 2:
        return mean, np.nan, np.nan
    spread = np.sqrt(units / (units - 1) * copies @ (differences - mean * lengths) ** 2)
    half = float(t_quantile(units, comparisons) * spread / decisions)
    return mean, mean - half, mean + half
