"""The change that `cvxbirl forecast` is asked about, and its figures with their intervals."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cvxbirl.errors import InputError, SolverError
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.files.unread import unread_notes
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.results.fit import Fit
from cvxbirl.results.forecast import Forecast
from cvxbirl.results.intervals import UndeterminedError, interval
from cvxbirl.results.starts import Demand
from cvxbirl.results.weights import columns

MAX_ROWS = 10  # of states or actions, in the summary
NO_INTERVAL = "A figure with no interval depends on what the data cannot identify."


def closed(problem: Problem, labels: Sequence[str] = (), source: Path | None = None) -> Problem:
    """The model and its features, without these states and those of a table of closures.

    Its notes are those on that table.
    """
    mdp = problem.mdp
    notes: list[str] = []
    states, pairs = Vocabulary(mdp.states, "state"), np.zeros((0, 2), int)
    if unknown := states.lacking(labels):
        raise InputError(f"--close: {states.unknown(unknown[0])}")
    whole = states.find(labels)
    if source:
        table = Table(source, "closures", ("state",))
        notes = unread_notes(table, ("state", "action"))
        state, action = table.indices("state", states), np.full(len(table), -1)
        if "action" in table:
            action = table.indices("action", Vocabulary(mdp.actions, "action"), optional=True)
        whole = np.append(whole, state[action < 0])
        pairs = np.column_stack([state, action])[action >= 0]
    if labels or source:
        mdp = mdp.without(whole, pairs)
    return Problem(mdp, None, problem.features, notes=notes)


def weight_changes(
    names: Sequence[str], texts: Sequence[str], source: Path | None
) -> tuple[Array, Array, list[str]]:
    """(K,) factors and offsets, and notes, from a table and texts like "toll=2" or "fee*=0.5"."""
    notes: list[str] = []
    factors, offsets = np.ones(len(names)), np.zeros(len(names))
    if source:
        table = Table(source, "weights", ("feature", "weight"))
        notes = unread_notes(table, ("feature", "weight"))
        rows = table.indices("feature", Vocabulary(names, "feature"))
        if (repeats := pd.Index(rows).duplicated()).any():
            raise table.error(int(repeats.argmax()), "this feature is listed twice. Remove one.")
        factors[rows], offsets[rows] = 0, table.numbers("weight")
    for text in texts:
        name, _, number = (part.strip() for part in text.rpartition("="))
        value = np.nan
        with suppress(ValueError):
            value = float(number)
        if not (name and np.isfinite(value)):
            raise InputError(f'--weight: cannot read "{text}". Write NAME=2.5, or NAME*=0.5.')
        scales = name.endswith("*") and name not in names
        [k] = columns(names, [name[:-1].strip() if scales else name], "--weight")
        factors[k], offsets[k] = (factors[k] * value, offsets[k] * value) if scales else (0, value)
    return factors, offsets, notes


@dataclass(frozen=True, eq=False)
class Scenario:
    """A model and a demand, with each weight w replaced by factor·w + offset."""

    fit: Fit
    model: Problem
    demand: Demand
    factors: Array | float = 1
    offsets: Array | float = 0

    def at(self, weights: Array) -> Forecast:
        return self.fit.forecast(self.model, self.demand, self.factors * weights + self.offsets)

    def forecast(self) -> Forecast:
        """At the fitted weights. It knows which of them were changed."""
        fit = self.fit
        weights = self.factors * fit.weights + self.offsets
        changed = np.flatnonzero(np.broadcast_to(self.factors != 1, len(weights)))
        named = {fit.feature_names[k]: weights[k] for k in changed}
        return fit.forecast(self.model, self.demand, named or None)


class Figures:
    """A scenario's results with their intervals, and its change from a baseline."""

    def __init__(self, scenario: Scenario, baseline: Scenario | None, level: float) -> None:
        self.scenario, self.baseline, self.level = scenario, baseline, level
        self.forecast = scenario.forecast()
        self.notes = list(self.forecast.notes)
        self.has_long_run = False
        try:
            self.has_long_run = bool(self.forecast.stationary.any())
        except SolverError as error:
            self.notes.append(str(error))

    def summary(self) -> pd.DataFrame:
        """A row for each figure: estimate, low and high, and the same of its change."""
        before = self.baseline.forecast() if self.baseline else None
        kind = "state" if self.forecast.has_goals else "action"
        sizes = _totals(self.forecast, self.forecast.flows, kind)
        if before:
            sizes = sizes.sub(_totals(before, before.flows, kind), fill_value=0).abs()
        shown = sizes.nlargest(MAX_ROWS).index

        def figures(forecast: Forecast) -> pd.Series:
            parts = {"welfare": pd.Series({"": forecast.welfare})}
            parts["flow"] = _totals(forecast, forecast.flows, kind).reindex(shown, fill_value=0)
            if self.has_long_run:
                shares = _totals(forecast, forecast.stationary, kind)
                parts["stationary"] = shares.reindex(shown, fill_value=0)
            return pd.concat(parts, names=["figure", "of"])

        def with_change(weights: Array) -> Array:
            now = figures(self.scenario.at(weights))
            return np.array(
                [now, now - figures(self.baseline.at(weights))] if self.baseline else [now]
            )

        frame = figures(self.forecast).to_frame("estimate")
        low, high = self._interval(with_change, (2, len(frame)))
        frame["low"], frame["high"] = low[0], high[0]
        if before:
            frame["change"] = frame["estimate"] - figures(before)
            frame["change_low"], frame["change_high"] = low[1], high[1]
        return frame.reset_index()

    def table(self) -> pd.DataFrame:
        """The forecast's own table, with an interval on each probability, flow and share."""
        frame, available = self.forecast.table(self.has_long_run), self.scenario.model.mdp.available
        sources = {"probability": "policy", "flow": "flows", "stationary": "stationary"}
        names = [name for name in sources if name in frame]

        def entries(weights: Array) -> Array:
            forecast = self.scenario.at(weights)
            return np.array([getattr(forecast, sources[name])[available] for name in names])

        for name, low, high in zip(names, *self._interval(entries, (len(names), len(frame)))):
            frame.insert(frame.columns.get_loc(name) + 1, f"{name}_low", low)
            frame.insert(frame.columns.get_loc(name) + 2, f"{name}_high", high)
        return frame.reset_index()

    def _interval(
        self, function: Callable[[Array], Array], shape: tuple[int, int]
    ) -> tuple[Array, Array]:
        """NaN, with a note that says why, where there is none."""
        try:
            low, high = interval(self.scenario.fit, function, self.level, partly=True)
            self.notes += [NO_INTERVAL] * bool(np.isnan(low).any())
        except UndeterminedError as error:
            low = high = np.full(shape, np.nan)
            self.notes.append(str(error))
        return low, high


def _totals(forecast: Forecast, amounts: Array, kind: str) -> pd.Series:
    mdp = forecast.setting.mdp
    if kind == "state":
        return pd.Series(amounts.sum(axis=1), mdp.states)
    return pd.Series(amounts.sum(axis=0), mdp.actions)
