"""An estimated discount as one more weight, so that an interval varies it too.

The user's function takes only the weights, and makes its forecasts from the fit. While it runs at
a trial discount, those forecasts use that discount in place of the estimate.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError
from cvxbirl.numerics.arrays import Array
from cvxbirl.results.uncertainty import Uncertainty

if TYPE_CHECKING:
    from cvxbirl.results.fit import Fit

HIGHEST = 0.9999  # discount that is ever estimated
JUST_PAST = 1e-3  # an edge: that is a finite difference, which should be taken the other way

Function = Callable[[Array], ArrayLike]
_trial: ContextVar[tuple["Fit", float] | None] = ContextVar("trial", default=None)


def current_discount(fit: "Fit") -> float:
    trial = _trial.get()
    return trial[1] if trial and trial[0] is fit else fit.discount


def with_discount_as_a_weight(fit: "Fit", function: Function) -> tuple["Fit", Function]:
    """Both with the discount last among the weights, if `fit_discount` gave its covariance."""
    known, column = fit.uncertainty, fit.provenance.get("discount_covariance")
    if column is None or known is None or known.whole is None:
        return fit, function

    following = np.array(column[:-1]) / (column[-1] or 1)  # the weights' slope in the discount

    def at(unknowns: Array) -> ArrayLike:
        discount = float(np.clip(unknowns[-1], 0, HIGHEST))
        if 0 < abs(unknowns[-1] - discount) < JUST_PAST:
            raise InputError(f"The discount must lie from 0 to {HIGHEST}.")
        token = _trial.set((fit, discount))
        try:
            # Past an edge, the weights stop following the discount too.
            return function(unknowns[:-1] + (discount - unknowns[-1]) * following)
        finally:
            _trial.reset(token)

    matrix = np.pad(known.whole.matrix, (0, 1))
    matrix[-1] = matrix[:, -1] = column
    spread = np.append(known.spread, 1 / (1 - fit.discount))
    joint = Uncertainty(
        spread, np.pad(known.uninformed, ((0, 1), (0, 0))), replace(known.whole, matrix=matrix)
    )
    weights, names = np.append(fit.weights, fit.discount), (*fit.feature_names, "the discount")
    return replace(fit, weights=weights, feature_names=names, uncertainty=joint), at
