"""Draws from a posterior, what they say, and their file.

`Draws` are an `Expert` with many vectors of weights. A probability or a forecast is the mean over
them, and an interval is a pair of quantiles. If the model was estimated, each draw has its own
variant of the transitions, under which all that is made from it is worked out.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.agents.base import Agent
from cvxbirl.errors import InputError, needs_memory
from cvxbirl.files.atomic import PathLike, Writer, write_files
from cvxbirl.files.stored import Record, StoredFormat, arrays_writer
from cvxbirl.model.checks import check_level, floats, whole
from cvxbirl.model.features import Features
from cvxbirl.model.noise import REPLICATES, Variant
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, frozen, top_indices
from cvxbirl.numerics.threads import one_thread
from cvxbirl.regions.robust import bound_of, checked_share
from cvxbirl.results import remarks, storage
from cvxbirl.results.averages import PosteriorForecast, central
from cvxbirl.results.bias import bias_of_draws, extended
from cvxbirl.results.doubts import OpenDirections
from cvxbirl.results.expert import Data, Expert, Model, Trial, varied
from cvxbirl.results.fit import MAX_SHOWN
from cvxbirl.results.forecast import Forecast
from cvxbirl.results.goal_policies import Policies
from cvxbirl.results.record import DrawsRecord
from cvxbirl.results.regret import hidden_regret, regrets_from
from cvxbirl.results.starts import Demand, Start, as_demand
from cvxbirl.results.storage import finite
from cvxbirl.results.weights import Weights

if TYPE_CHECKING:
    import pandas as pd
    from xarray import DataTree

T = TypeVar("T")

DRAWS_FORMAT = StoredFormat(
    "draws", "draws.npz", version=2, remedy="Give one that `Draws.save` wrote, or sample again."
)
# The fields that JSON holds as they are.
_PLAIN = "method", "prior", "chains", "divergences", "gradients"


@dataclass(frozen=True, eq=False, repr=False)
class Draws:
    """Draws of the weights from their posterior.

    Attributes:
        method: its name, or its posterior written out.
        prior: the prior in words, with `Auto` replaced by its tuned Gaussian.
        weights: (chains * draws, K), one chain after another.
        chains: how many there are.
        ess: (K,), the number of independent draws that these are worth.
        rhat: (K,), the spread of all chains over that within one. It is near 1 if they agree.
        divergences: trajectories that the sampler could not follow.
        gradients: evaluations of the posterior, with those for the mode and the warm-up.
        notes: remarks on the data and the draws.
        variants: for an estimated model, a row for each draw that says how its transitions differ.
        moves: then also (K, REPLICATES), by which each draw was moved for its variant.
    """

    method: str
    prior: str
    weights: Array
    chains: int
    ess: Array
    rhat: Array
    divergences: int
    gradients: int
    notes: tuple[str, ...]
    record: DrawsRecord
    agent: Agent  # how the likelihood turns a reward into behaviour
    departures: Problem  # the model and features, with where the demonstrations set out
    directions: OpenDirections | None  # what the data leave open, unless a stored file does not say
    caveats: tuple[str, ...]  # the notes on that, which forecasts repeat
    variants: Array | None = None
    moves: Array | None = None

    def __post_init__(self) -> None:
        for array in (self.weights, self.ess, self.rhat):
            frozen(array)

    @property
    def provenance(self) -> Mapping[str, Any]:
        """The version, the seed and a hash of the problem."""
        return self.record.provenance()

    @cached_property
    def expert(self) -> Expert:
        """What turns each draw into forecasts and scores."""
        mdp = self.departures.mdp
        return Expert(
            method=self.method,
            agent=self.agent,
            feature_names=self.feature_names,
            states=mdp.states,
            actions=mdp.actions,
            discount=mdp.discount,
            problem=self.departures,
            directions=self.directions,
            caveats=self.caveats,
            reads_demonstrations=self.record.reads_demonstrations,
            preferences=self.record.preferences,
        )

    @property
    def features(self) -> Features:
        return self.departures.features

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.features.names

    @cached_property
    def policy(self) -> Array:
        """(S, A): the expert's action probabilities, averaged over the draws.

        With goals, it is the policy when every terminal state is open.
        """
        return frozen(self.predict(self.departures))

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """A row for each feature: mean, sd, an interval from low to high, ess and rhat.

        Args:
            level: the posterior probability of the interval, whose two tails are equal.
        """
        import pandas as pd

        low, high = central(self.weights, level)
        moments = {"mean": self.weights.mean(axis=0), "sd": self.weights.std(axis=0, ddof=1)}
        return pd.DataFrame(
            moments | {"low": low, "high": high, "ess": self.ess, "rhat": self.rhat},
            pd.Index(self.feature_names, name="feature"),
        )

    @needs_memory("finding an interval", "draws")
    @one_thread
    def interval(
        self, function: Callable[[Array], ArrayLike], level: float = 0.95
    ) -> tuple[Array | float, Array | float]:
        """The ends of a central interval for a function of the weights, in its result's shape.

        If the function reads estimated transitions, it is extended past their bias; see bias.py.
        """
        check_level(level)
        if not callable(function):
            raise InputError("interval takes a function of the weights, such as lambda w: w[0].")
        values = floats(list(self._each(function)), "interval: the function's value")
        undefined = np.argwhere(np.isnan(values))
        if len(undefined):
            raise InputError(
                f"interval: the function is NaN for draw {undefined[0, 0]}. It must be defined "
                "for all weights that the prior allows."
            )
        if self.variants is None:
            return central(values, level)
        bias = bias_of_draws(partial(_under, self.expert, function, self._mean))
        return extended(*central(values, level), bias)

    @needs_memory("predicting", "states or transitions")
    @one_thread
    def predict(self, model: Model, goal: int | None = None) -> Array:
        """The (S, A) policy in another model, as for `Fit.predict`, averaged over the draws."""
        policies = self._each(lambda w: self.expert.setting(w, model).behaviour(goal).policy)
        return sum(policies, np.zeros(1)) / len(self.weights)

    @overload
    def forecast(
        self,
        model: Model | None = None,
        start: Start | None = None,
        weights: None = None,
        *,
        stranded: str | None = None,
    ) -> PosteriorForecast: ...

    @overload
    def forecast(
        self,
        model: Model | None = None,
        start: Start | None = None,
        *,
        weights: Weights,
        stranded: str | None = None,
    ) -> Forecast: ...

    def forecast(
        self,
        model: Model | None = None,
        start: Start | None = None,
        weights: Weights | None = None,
        *,
        stranded: str | None = None,
    ) -> PosteriorForecast | Forecast:
        """What the expert does and what that is worth to it, averaged over the draws.

        Args:
            model: as for `Fit.forecast`.
            start: likewise.
            weights: forecast for these alone, as in a function for `interval`. Those left out of
                a dict are at their means.
            stranded: as for `Fit.forecast`.
        """
        start = self.expert.routable(model, start, stranded)
        if weights is not None:
            return self.expert.forecast(self._mean, model, start, weights)
        self.expert.setting(self.weights[0], model)  # which refuses a wrong model now
        demand = self.expert.demand(self.expert.model(model), start)
        # No closure, so that the result can be pickled.
        of_draw = partial(self.expert.forecast, model=model, start=demand)
        return PosteriorForecast(partial(_under, self.expert, of_draw), self.weights, self.variants)

    @overload
    def score(self, data: Data, by: None = None) -> float: ...

    @overload
    def score(self, data: Data, by: str) -> Array: ...

    @needs_memory("scoring", "states or trajectories")
    def score(self, data: Data, by: str | None = None) -> float | Array:
        """The log of each demonstrated action's mean probability over the draws, per decision.

        Draws with Bradley-Terry score preferences, per comparison: give `problem.preferences`, or
        a problem with no demonstrations.

        Args:
            by: "trajectory" gives (n,), the log of each whole trajectory's mean probability.
        """
        return self.expert.score(self.weights, data, by, self.variants)

    @needs_memory("finding regrets", "states or transitions")
    @one_thread
    def regrets(self, policy: Policies, start: Start | None = None) -> Array:
        """(n,): the expected discounted reward that a policy loses against each draw's optimum.

        Args:
            policy: (S,) actions or (S, A) probabilities. With goals, a dict of them by
                goal, or a function from a goal's index to one.
            start: as for `forecast`, and taken as shares. By default it is the model's initial
                distribution or, with goals, the demonstrations' starts and goals.
        """
        demand = self._demand(start)
        with demand.naming_the_row():
            if self.variants is None:
                return regrets_from(self.features, self.weights, policy, demand)
            regrets = np.empty(len(self.weights))
            distinct, kind = np.unique(self.variants, axis=0, return_inverse=True)
            for index, variant in enumerate(distinct):
                own = kind.ravel() == index
                features = varied(self.departures, variant).features
                regrets[own] = regrets_from(features, self.weights[own], policy, demand)
            return regrets

    def regret_bound(
        self, policy: Policies, level: float = 0.95, start: Start | None = None
    ) -> float:
        """The regret that a policy stays under with this posterior probability. See `regrets`.

        Noise in estimated transitions hides some of what the choices show, and so lowers the
        regret. A variant adds more noise, and lowers it again. So a variant's effect on a draw's
        regret counts against the policy, whichever its sign. The bound also adds what the policy
        may lose by moves that the log hardly shows; see `hidden_regret`.
        """
        level = checked_share(level, "level")
        regrets = self.regrets(policy, start)
        if self.variants is not None and self.moves is not None:
            unmoved = self.weights - self.variants @ self.moves.T
            plain = replace(self, weights=unmoved, variants=None).regrets(policy, start)
            hidden = hidden_regret(self.features, self._mean, policy, self._demand(start))
            regrets = plain + np.abs(regrets - plain) + hidden
        return bound_of(regrets, level)

    def thin(self, step: int) -> "Draws":
        """Every `step`-th draw of each chain. A forecast or a regret costs a plan for each draw."""
        by_chain = np.arange(len(self.weights)).reshape(self.chains, -1)
        kept = by_chain[:, :: whole(step, "step", 1)].ravel()
        return replace(
            self,
            weights=self.weights[kept],
            variants=None if self.variants is None else self.variants[kept],
            ess=np.minimum(self.ess, len(kept)),
        )

    def to_arviz(self) -> "DataTree":
        """For ArviZ: the variable `weights`, by chain, draw and feature."""
        try:
            from arviz_base import from_dict
        except ImportError:
            raise InputError(
                'to_arviz needs ArviZ. Install the extra: pip install ".[arviz]"'
            ) from None
        return from_dict(
            {"posterior": {"weights": self._by_chain.copy()}},
            coords={"feature": list(self.feature_names)},
            dims={"weights": ["feature"]},
        )

    @needs_memory("saving the draws", "draws or states")
    def save(self, path: PathLike) -> None:
        """Write one file with the draws, the model and the features, for `load_draws`.

        Given a folder that exists, the file is draws.npz in it.
        """
        path = Path(path)
        write_files({path / DRAWS_FORMAT.head if path.is_dir() else path: draws_writer(self)})

    def summary(self) -> dict[str, Any]:
        """The table and the diagnostics, ready for JSON: what is not finite is None."""
        table = self.table().to_dict("index")
        return {
            "method": self.method,
            "prior": self.prior,
            "weights": {k: {c: finite(x) for c, x in row.items()} for k, row in table.items()},
            "chains": self.chains,
            "draws": len(self.weights) // self.chains,
            "divergences": self.divergences,
            "gradients": self.gradients,
            "notes": list(self.notes),
            "provenance": self.provenance,
        }

    def __repr__(self) -> str:
        shown = top_indices(np.abs(self._mean), MAX_SHOWN)
        names = self.feature_names
        width = max(len(names[k]) for k in shown)
        spread = self.weights.std(axis=0, ddof=1)
        low, high = central(self.weights, 0.95)
        figures = np.column_stack([self._mean, spread, low, high])
        lines = [
            f"{self.method}: {len(self.weights):,} draws in {self.chains} chains, worth at least "
            f"{self.ess.min():,.0f} independent ones; R-hat at most {self.rhat.max():.3f}",
            " " * (width + 2) + "".join(f"{t:>12}" for t in ("mean", "sd", "2.5%", "97.5%")),
            *(f"  {names[k]:<{width}}" + "".join(f"{x:>12.4g}" for x in figures[k]) for k in shown),
        ]
        if len(shown) < len(names):
            lines.append(f"  ... and {len(names) - len(shown)} smaller weights")
        tuning = ", tuned to the data" if self.record.tuned else ""
        lines.append(f"prior: {self.prior}{tuning}")
        return "\n".join([*lines, *remarks.in_short(self.notes)])

    def _demand(self, start: Start | None) -> Demand:
        """The starts of a regret."""
        mdp = self.features.mdp
        start = mdp.start if start is None and not self.departures.has_goals else start
        return as_demand(mdp, start, self.departures)

    def _each(self, function: Callable[[Array], T]) -> Iterator[T]:
        """The function of each draw, with the expert on trial under that draw's variant."""
        variants = repeat(None) if self.variants is None else self.variants
        return map(partial(_under, self.expert, function), self.weights, variants)

    @cached_property
    def _mean(self) -> Array:
        return self.weights.mean(axis=0)

    @property
    def _by_chain(self) -> Array:
        return self.weights.reshape(self.chains, -1, self.weights.shape[1])


def _under(
    expert: Expert, function: Callable[[Array], T], weights: Array, variant: Variant | None
) -> T:
    """The function of one draw, with the expert on trial under this variant."""
    if variant is None:
        return function(weights.copy())
    with expert.trying(Trial(variant=variant)):
        return function(weights.copy())


def draws_writer(draws: Draws) -> Writer:
    """A writer of draws.npz: plain arrays and a JSON header."""
    header, arrays = storage.model_parts(draws.departures)
    header |= {name: getattr(draws, name) for name in _PLAIN}
    header |= {
        "format": DRAWS_FORMAT.version,
        "notes": storage.note_records(draws.notes),
        "caveats": storage.note_records(draws.caveats),
        "provenance": draws.provenance,
        "behaviour": storage.agent_record(draws.agent),
        "states": draws.expert.states,
        "actions": draws.expert.actions,
        "features": draws.feature_names,
    }
    arrays |= {"weights": draws.weights, "ess": draws.ess, "rhat": draws.rhat}
    arrays |= storage.departure_arrays(draws.departures)
    if draws.variants is not None and draws.moves is not None:
        arrays |= {"variants": draws.variants, "moves": draws.moves}
    if draws.directions:
        arrays |= vars(draws.directions)
    return arrays_writer(header, arrays)


@needs_memory("loading the draws", "draws or states")
def load_draws(path: PathLike) -> Draws:
    """Read what `Draws.save` wrote, or a folder that holds a draws.npz."""
    return DRAWS_FORMAT.read_arrays(path, _rebuild)


def _rebuild(header: Record, arrays: Mapping[str, Array]) -> Draws:
    """The draws in a file of any format. Raises ValueError if its parts disagree."""
    names = header["features"]
    model = storage.model_from_parts(header, arrays, header["states"], header["actions"], names)
    weights, ess, rhat = (np.array(arrays[name], float) for name in ("weights", "ess", "rhat"))
    shapes = {weights.shape[1:], ess.shape, rhat.shape}
    directions = None
    if "unidentified" in arrays:
        directions = OpenDirections(arrays["unidentified"], arrays["uninformed"])
        shapes |= {directions.unidentified.shape[1:], directions.uninformed.shape[1:]}
    if shapes != {(len(names),)}:
        raise ValueError("its draws do not match its features")
    if not (header["chains"] > 0 and weights.size) or len(weights) % header["chains"]:
        raise ValueError("its draws do not fill its chains")
    variants = arrays.get("variants")
    moves = None if variants is None else arrays["moves"].reshape(len(names), REPLICATES)
    if variants is not None and variants.shape != (len(weights), REPLICATES):
        raise ValueError("its variants of the transitions do not match its draws")
    return Draws(
        **{name: header[name] for name in _PLAIN},
        weights=weights,
        ess=ess,
        rhat=rhat,
        notes=storage.notes_from(header["notes"]),
        record=DrawsRecord.from_provenance(header["provenance"]),
        agent=storage.agent_from_record(header["behaviour"], {}),
        departures=storage.with_departures(model, arrays),
        directions=directions,
        caveats=storage.notes_from(header.get("caveats", ())),
        variants=variants,
        moves=moves,
    )
