"""What a change of the model or the weights does to a fit's forecast, with intervals.

A scenario replaces each weight w by factor·w + offset, and forecasts in its model. The effect on a
figure f is f(scenario) - f(baseline), with both at the same w. Its interval is that of this one
function of w, so whatever error the two forecasts share cancels.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from cvxbirl.errors import InputError, SolverError
from cvxbirl.model.checks import check_level
from cvxbirl.numerics.arrays import Array
from cvxbirl.results import remarks
from cvxbirl.results.expert import Model
from cvxbirl.results.forecast import Forecast
from cvxbirl.results.intervals import Estimate, UndeterminedError, interval
from cvxbirl.results.starts import Demand, Start, as_demand
from cvxbirl.results.stranded import drops, stranded_trips, without
from cvxbirl.results.weights import Weights, checked_weights

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS = 10  # of states or actions, for each figure of the summary
NO_INTERVAL = "A figure with no interval depends on what the data cannot identify."
_TITLES = {"welfare": "welfare", "flow": "flow of ", "stationary": "long-run share of "}
_BY_STATE = {"probability": "policy", "flow": "flows", "stationary": "stationary"}


@dataclass(frozen=True, eq=False)
class Scenario:
    """A model and a demand, with each weight w replaced by factor·w + offset."""

    estimate: Estimate
    model: Model | None
    demand: Demand
    factors: Array | float = 1
    offsets: Array | float = 0

    def at(self, weights: Array) -> Forecast:
        """The forecast, had these been the fitted weights."""
        changed = self.factors * weights + self.offsets
        return self.estimate.expert.forecast(changed, self.model, self.demand)

    @cached_property
    def forecast(self) -> Forecast:
        """At the fitted weights. It knows which of them were changed."""
        expert = self.estimate.expert
        fitted = self.estimate.weights
        changed = self.factors * fitted + self.offsets
        by_name = {expert.feature_names[k]: changed[k] for k in np.flatnonzero(changed != fitted)}
        return expert.forecast(fitted, self.model, self.demand, by_name)


@dataclass(frozen=True, eq=False)
class _Rows:
    """A table with intervals, and the reasons for any that are missing."""

    frame: "pd.DataFrame"
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Effect:
    """A forecast, and its change from a baseline. Each figure is worked out when first read.

    Attributes:
        level: the intervals' confidence.
    """

    scenario: Scenario
    baseline: Scenario | None  # None if there is nothing to compare with, or it has no forecast
    level: float
    no_baseline: str | None = None  # why it has none

    @property
    def forecast(self) -> Forecast:
        """The forecast after the change."""
        return self.scenario.forecast

    @property
    def welfare(self) -> float:
        """The change in welfare."""
        if self.no_baseline:
            raise InputError(self.no_baseline)
        return self.forecast.welfare - (self.baseline or self.scenario).forecast.welfare

    @property
    def welfare_interval(self) -> tuple[float, float]:
        """The interval of that change. Its ends are NaN if there is none; `notes` says why."""
        if self.baseline is None:
            return self.welfare, self.welfare
        row = self._summary.frame.iloc[0]
        return float(row["change_low"]), float(row["change_high"])

    @property
    def notes(self) -> tuple[str, ...]:
        """What the figures leave in doubt, in words."""
        notes = [self.no_baseline, *self.forecast.notes, self._long_run[1], *self._summary.notes]
        if not self._summary.frame["low"].isna().all():
            notes += remarks.on_the_model(self.forecast.setting.mdp)
        if "_by_state" in vars(self):
            notes += self._by_state.notes
        return tuple(dict.fromkeys(filter(None, notes)))

    def table(self) -> "pd.DataFrame":
        """A row for welfare, and for each of the flows and long-run shares that change most.

        `figure` and `of` name the row. Flows and shares are of an action or, with goals, of a
        state. `estimate`, `low` and `high` are the figure after the change. If anything was
        changed, `change`, `change_low` and `change_high` follow.
        """
        return self._summary.frame.copy()

    def by_state(self) -> "pd.DataFrame":
        """`forecast.table()`, with an interval on each probability, flow and share."""
        return self._by_state.frame.copy()

    def cells(self) -> list[list[str]]:
        """`table()` as text, under a row of titles."""
        title = f"{100 * self.level:g}% interval"
        rows = [["figure", "forecast", title]]
        if self.baseline:
            rows[0] += ["change", title]
        for figure, of, *numbers in self._summary.frame.itertuples(index=False):
            row = [_TITLES[figure] + of]
            for estimate, low, high in np.reshape(numbers, (-1, 3)):
                row += [f"{estimate:.5g}", "none" if np.isnan(low) else f"{low:.5g} to {high:.5g}"]
            rows.append(row)
        return rows

    def __repr__(self) -> str:
        rows = self.cells()
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self.notes])

    @cached_property
    def _long_run(self) -> tuple[bool, str | None]:
        """Whether there are long-run shares to show, and the reason if they could not be found."""
        try:
            return bool(self.forecast.stationary.any()), None
        except SolverError as error:
            return False, str(error)

    @cached_property
    def _summary(self) -> _Rows:
        """The rows of `table`. One interval serves them all, so they share its forecasts."""
        import pandas as pd

        baseline = self.baseline
        kinds = ["flow", "stationary"] if self._long_run[0] else ["flow"]
        shown = self._changed_most()
        after = _figures(self.forecast, kinds, shown, self.forecast.has_goals)
        before = baseline and _figures(baseline.forecast, kinds, shown, self.forecast.has_goals)

        def with_change(weights: Array) -> Array:
            figures = after(self.scenario.at(weights))
            if not (baseline and before):
                return figures[None]
            return np.array([figures, figures - before(baseline.at(weights))])

        names = [("welfare", ""), *product(kinds, shown)]
        frame = pd.DataFrame(names, columns=["figure", "of"])
        frame["estimate"] = after(self.forecast)
        low, high, notes = self._interval(with_change, (2, len(frame)))
        frame["low"] = low[0]
        frame["high"] = high[0]
        if baseline and before:
            frame["change"] = frame["estimate"] - before(baseline.forecast)
            frame["change_low"] = low[1]
            frame["change_high"] = high[1]
        return _Rows(frame, notes)

    def _changed_most(self) -> "pd.Index":
        """The labels of the flows that differ most from the baseline's, or else the largest."""
        import pandas as pd

        def totals(forecast: Forecast) -> pd.Series:
            labels, axis = _labels(forecast, self.forecast.has_goals)
            return pd.Series(forecast.flows.sum(axis), labels)

        sizes = totals(self.forecast)
        if self.baseline:
            sizes = sizes.sub(totals(self.baseline.forecast), fill_value=0).abs()
        return sizes.nlargest(MAX_ROWS).index

    @cached_property
    def _by_state(self) -> _Rows:
        """The rows of `by_state`."""
        frame = self.forecast.table(stationary=self._long_run[0])
        available = self.forecast.setting.mdp.available
        names = [name for name in _BY_STATE if name in frame]

        def entries(weights: Array) -> Array:
            forecast = self.scenario.at(weights)
            return np.array([getattr(forecast, _BY_STATE[name])[available] for name in names])

        lows, highs, notes = self._interval(entries, (len(names), len(frame)))
        for name, low, high in zip(names, lows, highs):
            frame.insert(frame.columns.get_loc(name) + 1, f"{name}_low", low)
            frame.insert(frame.columns.get_loc(name) + 2, f"{name}_high", high)
        return _Rows(frame.reset_index(), notes)

    def _interval(
        self, function: Callable[[Array], Array], shape: tuple[int, int]
    ) -> tuple[Array, Array, tuple[str, ...]]:
        """The low and high ends, which are NaN where there is no interval, and notes on those."""
        try:
            low, high = interval(self.scenario.estimate, function, self.level, partly=True)
        except UndeterminedError as error:
            return np.full(shape, np.nan), np.full(shape, np.nan), (str(error),)
        return low, high, (NO_INTERVAL,) if np.isnan(low).any() else ()


def _labels(forecast: Forecast, by_state: bool) -> tuple[tuple[str, ...], int]:
    """The labels of its totals, and the axis of an (S, A) figure that those add up."""
    mdp = forecast.setting.mdp
    return (mdp.states, 1) if by_state else (mdp.actions, 0)


def _figures(
    like: Forecast, kinds: list[str], shown: "pd.Index", by_state: bool
) -> Callable[[Forecast], Array]:
    """A reader of forecasts with these labels: welfare, and then each kind's shown totals."""
    import pandas as pd

    labels, axis = _labels(like, by_state)
    places = pd.Index(labels).get_indexer(shown)  # -1 if this model lacks the label

    def read(forecast: Forecast) -> Array:
        totals = (getattr(forecast, _BY_STATE[kind]).sum(axis)[places] for kind in kinds)
        return np.concatenate([[forecast.welfare], *(own * (places >= 0) for own in totals)])

    return read


def effect_of(
    estimate: Estimate,
    model: Model | None,
    start: Start | None,
    weights: Weights | None,
    scale: Mapping[str, float] | None,
    level: float,
    baseline: tuple[Model, Start | None] | bool,
    stranded: str | None = None,
) -> Effect:
    """See `Fit.effect`."""
    check_level(level)
    expert = estimate.expert
    mdp = expert.setting(estimate.weights, model).mdp
    if model is not None and start is None and _has_trips(estimate):
        # A change of model leaves the trips as they were, even if it has demonstrations of its own.
        demand = as_demand(mdp, None, expert.problem)
    else:
        demand = expert.demand(expert.model(model), start)
    is_dropping = drops(stranded)
    if is_dropping:
        demand = without(mdp, demand, stranded_trips(mdp, demand))
    scenario = Scenario(estimate, model, demand, *_factors_and_offsets(estimate, weights, scale))
    _ = scenario.forecast  # which refuses a bad model or demand now
    is_unchanged = model is None and weights is None and scale is None
    if not baseline or (baseline is True and is_unchanged):
        return Effect(scenario, None, level)
    old_model, old_start = baseline if isinstance(baseline, tuple) else (None, start)
    resolved = expert.model(old_model)
    try:
        old_demand = expert.demand(resolved, old_start)
        if is_dropping:  # from both sides, or losing a costly trip would count as a gain
            old_mdp = expert.setting(estimate.weights, old_model).mdp
            lost = {*demand.stranded, *stranded_trips(old_mdp, old_demand)}
            old_demand = without(old_mdp, old_demand, lost)
            if len(lost) > len(demand.stranded):
                scenario = replace(scenario, demand=without(mdp, demand, lost))
        before = Scenario(estimate, old_model, old_demand)
        _ = before.forecast
    except InputError as error:
        return Effect(scenario, None, level, f"No change is shown, since before it: {error}")
    return Effect(scenario, before, level)


def _has_trips(estimate: Estimate) -> bool:
    problem = estimate.expert.problem
    return problem is not None and problem.demos is not None


def _factors_and_offsets(
    estimate: Estimate, weights: Weights | None, scale: Mapping[str, float] | None
) -> tuple[Array, Array]:
    """Each (K,). A weight that is set has the factor 0, so none of its error is left."""
    names = estimate.expert.feature_names
    factors = checked_weights(names, {} if scale is None else scale, "scale", 1)
    if weights is None:
        return factors, np.zeros(len(names))
    values = checked_weights(names, weights, "weights", estimate.weights)
    if hasattr(weights, "keys"):
        # Only a weight that is left out depends on what fills the gaps.
        is_set = checked_weights(names, weights, "weights", 0) == checked_weights(
            names, weights, "weights", 1
        )
    else:
        is_set = values != estimate.weights
    return np.where(is_set, 0, factors), np.where(is_set, factors * values, 0)
