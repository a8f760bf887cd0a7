"""How well a fit foretells preferences, such as some that were held out."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import log_expit

from cvxbirl.errors import InputError
from cvxbirl.likelihoods.base import Joint, Likelihood
from cvxbirl.likelihoods.bradley_terry import BradleyTerry
from cvxbirl.model.preferences import Preferences
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.results import transfer
from cvxbirl.results.weights import matching_order

if TYPE_CHECKING:
    from cvxbirl.results.fit import Fit


def preference_record(likelihood: Likelihood, data: Problem) -> dict[str, Any]:
    """What a fit's provenance keeps of the preferences, if it read any."""
    if data.preferences is None:
        return {}
    judge = likelihood.comparisons if isinstance(likelihood, Joint) else likelihood
    beta = judge.beta if isinstance(judge, BradleyTerry) else None
    return {"comparisons": round(data.preferences.counts.sum()), "comparisons_beta": beta}


def comparisons_beta(method: str, provenance: Mapping[str, Any]) -> float:
    """Bradley-Terry's β from that record, without which preferences cannot be scored."""
    if (beta := provenance.get("comparisons_beta")) is None:
        raise InputError(
            f"{method} says nothing of how trajectories are judged, so it cannot score "
            "preferences. Use a method with bradley-terry, or score demonstrations."
        )
    return beta


def asks_for_preferences(fit: "Fit", data: object) -> bool:
    """Of a problem with both, the demonstrations are scored, unless the fit read none."""
    if isinstance(data, Problem) and data.preferences is not None:
        return data.demos is None or not fit.provenance.get("decisions", True)
    return isinstance(data, Preferences)


def preference_score(fit: "Fit", data: Any, each: bool) -> float | Array:
    """The log-probability of each comparison, or their mean."""
    beta = comparisons_beta(fit.method, fit.provenance)
    if isinstance(data, Preferences):
        data = transfer.fitted_problem(fit).replace(preferences=data)
    weights = fit.weights[matching_order(fit.feature_names, data.feature_names, "fit")]
    logs = log_expit(beta * (data.preferences.differences(data.features) @ weights))
    return logs if each else float(np.average(logs, weights=data.preferences.counts))
