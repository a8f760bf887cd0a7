"""What a comparison shows, in a few sentences."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from cvxbirl.results.fit import Fit
from cvxbirl.studies.comparison import Comparison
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
        sentences = [*_forecasts(rivals, best), *_against_references(table, best)]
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


def _forecasts(rivals: pd.DataFrame, best: str) -> list[str]:
    """Sentences on the best method's score, and on whether its lead could be chance."""
    others = rivals.drop(index=best).sort_values("log_likelihood", ascending=False)
    score = f"a log-likelihood of {rivals.loc[best, 'log_likelihood']:.3f} per held-out decision"
    if others.empty:
        return [f"{_names([best])} forecasts with {score}."]
    sentences = [f"{_names([best])} forecasts best, with {score}."]
    if others["difference_high"].isna().any():
        return [*sentences, "Too little is held out to say whether its lead is beyond chance."]
    behind = others["difference_high"] < 0
    if not behind.all():
        sentences.append(f"Its lead over {_names(others.index[~behind])} could be chance.")
    if behind.any():
        sentences.append(f"Its lead over {_names(others.index[behind])} is beyond chance.")
    return sentences


def _against_references(table: pd.DataFrame, best: str) -> list[str]:
    """The last two rows are random actions and the frequencies."""
    random = table.iloc[-2]
    frequencies = table.iloc[-1]
    if frequencies["difference_low"] > 0:
        return [
            "But the demonstrated frequencies forecast better still, so the features or the "
            "model miss something in the expert's behaviour."
        ]
    if not random["difference_high"] < 0:
        return ["It is not shown to forecast better than random actions."]
    if frequencies["difference_high"] < 0:
        return ["It also beats the demonstrated frequencies."]
    return ["It is not shown to beat the demonstrated frequencies."]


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
