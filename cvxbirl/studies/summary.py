"""A sweep's results, summed up over the seeds."""

import numpy as np
import pandas as pd

from cvxbirl.studies.columns import DIFFERENCE, OWN_SCORE, SCORES
from cvxbirl.studies.intervals import paired_interval, t_quantile
from cvxbirl.studies.lineup import competes
from cvxbirl.studies.store import EXPERT_KEYS, KEYS


def summarise(results: pd.DataFrame) -> pd.DataFrame:
    """Each score's mean and 95% t interval, and each row's difference from the best method."""
    keys = [key for key in (*KEYS, *EXPERT_KEYS) if key in results and key != "seed"]
    scores = [score for score in (*SCORES, "seconds", OWN_SCORE) if score in results]
    groups = results.groupby(keys, sort=False, dropna=False)
    summary = pd.DataFrame({"runs": groups.size(), "failed": groups["error"].count()})
    for score in scores:
        mean = groups[score].mean()
        half = t_quantile(groups[score].count()) * groups[score].sem()
        summary[score] = mean
        summary[f"{score}_low"] = mean - half
        summary[f"{score}_high"] = mean + half
    if "origin" in results:  # format 1 has none
        runs = results.reset_index(drop=True)
        paired = runs.join(_differences(runs, keys)).groupby(keys, sort=False, dropna=False)
        for column in (*DIFFERENCE, "origin"):
            summary[column] = paired[column].first().to_numpy()
    return summary.reset_index()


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
