"""Forecasts averaged over posterior draws, with intervals."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cvxbirl.errors import InputError, UnboundedError
from cvxbirl.model.checks import check_level
from cvxbirl.model.labels import choice
from cvxbirl.numerics.arrays import Array, frozen
from cvxbirl.numerics.threads import one_thread
from cvxbirl.results.forecast import Forecast

if TYPE_CHECKING:
    import pandas as pd

FIGURES = "policy", "values", "welfare", "flows", "stationary"
MAX_NUMBERS = 100_000_000  # held for an interval; 0.8 GB


def central(values: Array, level: float) -> tuple[Array, Array]:
    """The ends of the interval with equal tails, over the first axis."""
    check_level(level)
    tails = (1 - level) / 2, (1 + level) / 2
    method = "linear" if np.isfinite(values).all() else "nearest"
    low, high = np.quantile(values, tails, axis=0, method=method)  # type: ignore[call-overload]
    return low, high


@dataclass(frozen=True, eq=False, repr=False)
class PosteriorForecast:
    """The mean of each figure of a `Forecast` over the draws. Each costs a plan for every draw."""

    forecast: Callable[[Array], Forecast]
    weights: Array  # (n, K)

    @cached_property
    def policy(self) -> Array:
        """(S, A) action probabilities."""
        return self._mean("policy")

    @cached_property
    def values(self) -> Array:
        """(S,), the agent's own."""
        return self._mean("values")

    @property
    def welfare(self) -> float:
        """The sum of each start's count times its value, in units of reward."""
        return float(self._welfares.mean())

    @cached_property
    def flows(self) -> Array:
        """(S, A) expected discounted visits from the starts."""
        return self._mean("flows")

    @cached_property
    def stationary(self) -> Array:
        """(S, A) long-run shares of time."""
        return self._mean("stationary")

    @one_thread
    def interval(self, figure: str, level: float = 0.95) -> tuple[Array, Array]:
        """A central interval for "policy", "values", "welfare", "flows" or "stationary"."""
        figure = choice(figure, FIGURES, "figure")
        check_level(level)
        if figure == "welfare":
            return central(self._welfares, level)
        if len(self.weights) * next(self._each(figure)).size > MAX_NUMBERS:
            raise InputError(
                f"The {figure} of {len(self.weights):,} draws would not fit in memory. Use fewer "
                "(`draws.thin`), or give `draws.interval` a function that picks the entries wanted."
            )
        return central(np.array(list(self._each(figure))), level)

    @one_thread
    def table(self) -> "pd.DataFrame":
        """The mean of `Forecast.table`: a row for each available state and action, by label."""
        tables = (self.forecast(weights).table() for weights in self.weights)
        total = next(tables)
        for table in tables:
            total = total.add(table, fill_value=0)
        return total / len(self.weights)

    def __repr__(self) -> str:
        low, high = self.interval("welfare")
        return (
            f"Forecast over {len(self.weights):,} draws: welfare {self.welfare:.6g}, and from "
            f"{low:.6g} to {high:.6g} with probability 95%"
        )

    @cached_property
    def _welfares(self) -> Array:
        return np.array(list(self._each("welfare")))

    @one_thread
    def _mean(self, figure: str) -> Array:
        return frozen(sum(self._each(figure), np.zeros(1)) / len(self.weights))

    def _each(self, figure: str) -> Iterator[Array]:
        for index, weights in enumerate(self.weights):
            try:
                yield getattr(self.forecast(weights), figure)
            except UnboundedError as error:
                raise UnboundedError(f"Under draw {index} there is no forecast. {error}") from None
