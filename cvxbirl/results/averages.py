"""Forecasts that average others: over posterior draws, or over a population's hidden types.

Each figure is Σ_i share_i · figure_i. That is the forecast for an agent who is drawn once and then
keeps its weights, and not the forecast of the mean weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from cvxbirl.agents.demand import joined
from cvxbirl.errors import InputError, UnboundedError
from cvxbirl.model.checks import check_level, whole
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.labels import choice
from cvxbirl.model.noise import Variant
from cvxbirl.model.notes import NoteKind, as_notes
from cvxbirl.numerics.arrays import Array, Seed, frozen
from cvxbirl.numerics.threads import one_thread
from cvxbirl.planning.sampling import check_sample_size
from cvxbirl.results.bias import bias_of_draws, extended
from cvxbirl.results.forecast import Forecast, pair_table
from cvxbirl.results.starts import Ends, Trips
from cvxbirl.results.stranded import dropped_notes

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


class AverageForecast(ABC):
    """The weighted mean of each figure of some forecasts. Each is worked out when first read."""

    shares: Array  # (n,), which add up to 1

    @abstractmethod
    def _each(self, read: Callable[[Forecast], object]) -> Iterator:
        """What `read` gives for each of the forecasts in turn."""

    @property
    @abstractmethod
    def _judged(self) -> tuple[Forecast, ...]:
        """The forecasts whose doubts are this one's."""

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
        return float(self.shares @ self._welfares)

    @cached_property
    def flows(self) -> Array:
        """(S, A) expected discounted visits from the starts."""
        return self._mean("flows")

    @cached_property
    def stationary(self) -> Array:
        """(S, A) long-run shares of time."""
        return self._mean("stationary")

    @property
    def determined(self) -> bool:
        """False if weights that fit equally well would behave otherwise here."""
        return all(forecast.determined for forecast in self._judged)

    @property
    def welfare_determined(self) -> bool:
        """False also if they would only shift the values."""
        return all(forecast.welfare_determined for forecast in self._judged)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the forecast leaves in doubt, in words."""
        return tuple(dict.fromkeys(note for forecast in self._judged for note in forecast.notes))

    @one_thread
    def table(self) -> "pd.DataFrame":
        """The mean of `Forecast.table`: a row for each available state and action, by label."""
        totals: dict[str, Array] = {}
        for share, columns in zip(self.shares, self._each(Forecast.table_columns)):
            for name, column in columns.items():
                totals[name] = totals.get(name, 0) + share * column
        return pair_table(self._judged[0].setting.mdp, totals)

    @cached_property
    def _welfares(self) -> Array:
        return np.array(list(self._figures("welfare")))

    @one_thread
    def _mean(self, figure: str) -> Array:
        terms = (share * own for share, own in zip(self.shares, self._figures(figure)))
        return frozen(sum(terms, np.zeros(1)))

    def _figures(self, figure: str) -> Iterator[Array]:
        return self._each(lambda forecast: getattr(forecast, figure))


@dataclass(frozen=True, eq=False, repr=False)
class PosteriorForecast(AverageForecast):
    """The mean of each figure of a `Forecast` over the draws. Each costs a plan for every draw."""

    forecast: Callable[[Array, Variant | None], Forecast]  # of weights, under a variant
    weights: Array  # (n, K)
    variants: Array | None  # of estimated transitions, a row for each draw

    def __post_init__(self) -> None:
        vars(self)["shares"] = np.full(len(self.weights), 1 / len(self.weights))

    @property
    def stranded(self) -> Trips:
        """As `Forecast.stranded`."""
        return self._judged[0].stranded

    @one_thread
    def interval(self, figure: str, level: float = 0.95) -> tuple[Array, Array]:
        """A central interval for "policy", "values", "welfare", "flows" or "stationary".

        In an estimated model it is extended past the figure's bias; see bias.py.
        """
        figure = choice(figure, FIGURES, "figure")
        check_level(level)
        if figure == "welfare":
            return self._interval(figure, self._welfares, level)
        if len(self.weights) * next(self._figures(figure)).size > MAX_NUMBERS:
            raise InputError(
                f"The {figure} of {len(self.weights):,} draws would not fit in memory. Use fewer "
                "(`draws.thin`), or give `draws.interval` a function that picks the entries wanted."
            )
        return self._interval(figure, np.array(list(self._figures(figure))), level)

    def __repr__(self) -> str:
        low, high = self.interval("welfare")
        head = (
            f"Forecast over {len(self.weights):,} draws: welfare {self.welfare:.6g}, and from "
            f"{low:.6g} to {high:.6g} with probability 95%"
        )
        return "\n".join([head, *self.notes])

    def _interval(self, figure: str, values: Array, level: float) -> tuple[Array, Array]:
        if self.variants is None:
            return central(values, level)
        mean = self.weights.mean(axis=0)
        bias = bias_of_draws(lambda variant: getattr(self.forecast(mean, variant), figure))
        return extended(*central(values, level), bias)

    @cached_property
    def _judged(self) -> tuple[Forecast, ...]:
        return (self.forecast(self.weights.mean(axis=0), None),)

    def _each(self, read: Callable[[Forecast], object]) -> Iterator:
        for index, weights in enumerate(self.weights):
            try:
                variant = None if self.variants is None else self.variants[index]
                yield read(self.forecast(weights, variant))
            except UnboundedError as error:
                raise UnboundedError(f"Under draw {index} there is no forecast. {error}") from None


@dataclass(frozen=True, eq=False, repr=False)
class PopulationForecast(AverageForecast):
    """The mean of each figure of a `Forecast` over hidden types.

    `policy` and `values` are those of a member who is drawn at random and put in the state. Types
    reach a state at different rates, so the choices seen there are in `flows` and `stationary`.

    Attributes:
        types: each type's own forecast.
        shares: (types,), of the population.
        remarks: the mixture's notes.
    """

    types: tuple[Forecast, ...]
    shares: Array
    remarks: tuple[str, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        """What the forecast leaves in doubt, in words."""
        common = [note for note in as_notes(super().notes) if note.kind != NoteKind.STRANDED]
        remaining = self.shares @ [own.demand.counts.sum() for own in self.types]
        return *common, *dropped_notes(self.stranded, remaining), *self.remarks

    @property
    def stranded(self) -> Trips:
        """As `Forecast.stranded`, over all the types."""
        counts: dict[Ends, float] = {}
        for share, own in zip(self.shares.tolist(), self.types):
            for ends, count in own.stranded.items():
                counts[ends] = counts.get(ends, 0) + share * count
        return counts

    def sample(self, count: int, horizon: int, rng: Seed = 0) -> Demonstrations:
        """`count` trajectories of at most `horizon` decisions, each of a type drawn for it."""
        count = whole(count, "count", 1)
        check_sample_size(self.types[0].setting.mdp, count, whole(horizon, "horizon", 1))
        generator = np.random.default_rng(rng)
        drawn = generator.choice(len(self.types), count, p=self.shares)
        goals = np.empty(count, np.int64)
        parts = []
        for index in np.unique(drawn):
            members = np.flatnonzero(drawn == index)
            log = self.types[index].sample(len(members), horizon, generator)
            goals[members] = log.goals
            parts.append((members, log))
        return joined(parts, goals)

    def __repr__(self) -> str:
        lines = [f"Forecast of the population: welfare {self.welfare:.6g}"]
        for index, (share, welfare) in enumerate(zip(self.shares, self._welfares)):
            lines.append(f"  type {index}: share {share:.3f}, welfare {welfare:.6g}")
        return "\n".join([*lines, *self.notes])

    @property
    def _judged(self) -> tuple[Forecast, ...]:
        return self.types

    def _each(self, read: Callable[[Forecast], object]) -> Iterator:
        return map(read, self.types)
