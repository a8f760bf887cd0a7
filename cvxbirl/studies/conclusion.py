"""What a comparison shows, in a few sentences."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from cvxbirl.results.fit import Fit
from cvxbirl.studies.comparison import TIE, Comparison
from cvxbirl.studies.lineup import REFERENCE, competes

MAX_NAMED = 6  # a longer list is cut short
REGRETS = {"regret": "Under the known reward", "transfer_regret": "Carried to the other problem,"}


def conclusion(comparison: Comparison) -> list[str]:
    """Which methods forecast best, whether the gaps are beyond chance, and what is undetermined."""
    table = comparison.table
    best = comparison.best
    methods = table[table["origin"] != REFERENCE]
    rivals = table[table["origin"].map(competes) & table["error"].isna()]
    if best is not None:
        sentences = [*_forecasts(rivals, comparison.leaders), *_against_references(comparison)]
    elif not comparison.held_out:
        sentences = ["No trajectory is held out, so forecasts cannot be compared."]
    else:
        sentences = []
    for score, place in REGRETS.items():
        if score in rivals and np.isfinite(rivals[score]).any():
            regrets = rivals[score].dropna().round(3)
            sentences.append(
                f"{place} the lowest regret is {regrets.min():.3f}, by "
                f"{_names(regrets.index[regrets == regrets.min()])} (0 is optimal, 1 is random)."
            )
    sentences.append(_undetermined(comparison))
    degenerate = methods["degenerate"].eq(True)
    if degenerate.any():
        sentences.append(
            f"The reward found by {_names(methods.index[degenerate])} is degenerate: it explains "
            "little or nothing."
        )
    failed = methods["error"].notna()
    if failed.any():
        sentences.append(f"There is no result for {_names(methods.index[failed])}.")
    return list(filter(None, [*sentences, *comparison.caveats]))


def _forecasts(rivals: pd.DataFrame, leaders: list[str]) -> list[str]:
    """Sentences on the best score, who ties for it, and whether their lead could be chance."""
    others = rivals.drop(index=leaders).sort_values("log_likelihood", ascending=False)
    score = f"a log-likelihood of {rivals['log_likelihood'].max():z.3f} per held-out decision"
    if len(leaders) > 1:
        place = "" if others.empty else " for the best forecast"
        sentences = [f"{_names(leaders)} tie{place}, with {score}."]
    else:
        place = "" if others.empty else " best,"
        sentences = [f"{_names(leaders)} forecasts{place} with {score}."]
    if others.empty:
        return sentences
    whose = "Their" if len(leaders) > 1 else "Its"
    if others["difference_high"].isna().any():
        unknown = f"Too little is held out to say whether {whose.lower()} lead is beyond chance."
        return [*sentences, unknown]
    behind = others["difference_high"] < 0
    if not behind.all():
        sentences.append(f"{whose} lead over {_names(others.index[~behind])} could be chance.")
    if behind.any():
        sentences.append(f"{whose} lead over {_names(others.index[behind])} is beyond chance.")
    return sentences


def _against_references(comparison: Comparison) -> list[str]:
    """The last two rows are random actions and the frequencies."""
    random = comparison.table.iloc[-2]
    frequencies = comparison.table.iloc[-1]
    are_several = len(comparison.leaders) > 1
    subject = "They are" if are_several else "It is"
    if frequencies["difference_low"] > 0 and frequencies["difference"] >= TIE:
        return [
            "But the demonstrated frequencies forecast better still, so the features or the "
            "model miss something in the expert's behaviour."
        ]
    if not _is_beaten(random):
        return [f"{subject} not shown to forecast better than random actions."]
    if _is_beaten(frequencies):
        beats = "They also beat" if are_several else "It also beats"
        return [f"{beats} the demonstrated frequencies."]
    return [f"{subject} not shown to beat the demonstrated frequencies."]


def _is_beaten(row: pd.Series) -> bool:
    """Whether a row trails the best method by more than a tie, and beyond chance."""
    return bool(row["difference_high"] < 0 and row["difference"] <= -TIE)


def _undetermined(comparison: Comparison) -> str:
    """By the best method's fit, or else the first."""
    fits = comparison.fits
    if not fits:
        return ""
    label = comparison.best if comparison.best in fits else next(iter(fits))
    fit = fits[label]
    sentences = [_unidentified(fit)] if len(fit.unidentified) else []
    if fit.undetermined:
        sentences.append(f"These data do not pin down the weight of {_names(fit.undetermined)}.")
    return " ".join(sentences) or f"The fit by {_names([label])} reports no weight as undetermined."


def _unidentified(fit: Fit) -> str:
    """A sentence on the changes of the weights that change no behaviour."""
    directions = fit.unidentified
    names = [fit.feature_names[k] for k in np.flatnonzero(directions.any(axis=0))]
    if len(names) == 1:
        return f"The weight of {_names(names)} changes no behaviour, so no data can determine it."
    which = "the weights" + ("" if len(names) == len(fit.weights) else f" of {_names(names)}")
    entries = directions[directions != 0]
    if len(directions) == 1 and np.allclose(entries, entries[0]):
        return f"Only the differences between {which} are determined, not their level."
    ways = "one direction" if len(directions) == 1 else f"{len(directions)} directions"
    return f"No data can determine {which}: they can move in {ways} and change no behaviour."


def _names(labels: Iterable[str]) -> str:
    """The labels as a list in words: "a", "b" and "c"."""
    quoted = [f'"{label}"' for label in labels]
    if len(quoted) > MAX_NAMED:
        quoted[MAX_NAMED - 1 :] = [f"{len(quoted) - MAX_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), quoted[-1]]))
