"""Draws from a posterior, and what they say."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from os import PathLike
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_expit

from cvxbirl.agents.base import Agent
from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.checks import check_level, floats, whole
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.features import Features
from cvxbirl.model.labels import choice
from cvxbirl.model.mdp import MDP
from cvxbirl.model.preferences import Preferences
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import Array, frozen, top_indices
from cvxbirl.numerics.threads import one_thread
from cvxbirl.regions.robust import bound_of, checked_share
from cvxbirl.results.averages import PosteriorForecast, central
from cvxbirl.results.fit import MAX_SHOWN, finite
from cvxbirl.results.forecast import Forecast
from cvxbirl.results.preference_score import comparisons_beta
from cvxbirl.results.regret import Policies, regrets_from
from cvxbirl.results.setting import Setting
from cvxbirl.results.starts import Start, as_demand
from cvxbirl.results.weights import checked_weights, matching_order

if TYPE_CHECKING:
    import pandas as pd
    from xarray import DataTree

Data = Demonstrations | Preferences | Problem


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
        provenance: the version, the seed and a hash of the problem.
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
    provenance: Mapping[str, Any]
    agent: Agent  # how the likelihood turns a reward into behaviour
    departures: Problem  # the model and features, with where the demonstrations set out

    def __post_init__(self) -> None:
        for array in (self.weights, self.ess, self.rhat):
            frozen(array)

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
        return frozen(self.predict(self.features.mdp))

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
        """The ends of a central interval for a function of the weights, in its result's shape."""
        check_level(level)
        if not callable(function):
            raise InputError("interval takes a function of the weights, such as lambda w: w[0].")
        values = floats(
            [function(w.copy()) for w in self.weights], "interval: the function's value"
        )
        if len(undefined := np.argwhere(np.isnan(values))):
            raise InputError(
                f"interval: the function is NaN for draw {undefined[0, 0]}. It must be defined "
                "for all weights that the prior allows."
            )
        return central(values, level)

    @needs_memory("predicting", "states or transitions")
    @one_thread
    def predict(self, model: MDP | Problem, goal: int | None = None) -> Array:
        """The (S, A) policy in another model, as for `Fit.predict`, averaged over the draws."""
        policies = (setting.behaviour(goal).policy for setting in self._settings(model))
        return sum(policies, np.zeros(1)) / len(self.weights)

    @overload
    def forecast(
        self, model: MDP | Problem | None = None, start: Start | None = None, weights: None = None
    ) -> PosteriorForecast: ...

    @overload
    def forecast(
        self,
        model: MDP | Problem | None = None,
        start: Start | None = None,
        *,
        weights: Array | Mapping[str, float],
    ) -> Forecast: ...

    def forecast(
        self,
        model: MDP | Problem | None = None,
        start: Start | None = None,
        weights: Array | Mapping[str, float] | None = None,
    ) -> PosteriorForecast | Forecast:
        """What the expert does and what that is worth to it, averaged over the draws.

        Args:
            model: as for `Fit.forecast`.
            start: likewise.
            weights: forecast for these alone, as in a function for `interval`. Those left out of
                a dict are at their means.
        """
        model = self.features.mdp if model is None else model
        setting, own = self._setting_in(model), model if isinstance(model, Problem) else None
        demand = as_demand(setting(self.weights[0]).mdp, start, own, self.departures)
        if weights is None:
            return PosteriorForecast(lambda w: Forecast(setting(w), demand), self.weights)
        weights = checked_weights(self.feature_names, weights, "weights", self._mean)
        return Forecast(setting(weights), demand)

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
        by = None if by is None else choice(by, ("trajectory",), "value of `by`")
        if isinstance(data, Preferences):
            data = self.departures.replace(demos=None, preferences=data)
        problem = data if isinstance(data, Problem) else self.departures.replace(demos=data)
        demos, judged = problem.demos, problem.preferences
        if judged is not None and (demos is None or not self.provenance["reads_demonstrations"]):
            each, counts = self._judgement_logs(problem, judged), judged.counts
        elif demos is not None:
            logs = (setting.log_probabilities(demos) for setting in self._settings(problem))
            each = (np.bincount(demos.trajectory, own) if by else own for own in logs)
            counts = demos.copies
        else:
            raise InputError("The problem has no demonstrations to score.")
        means = reduce(np.logaddexp, each) - np.log(len(self.weights))
        return means if by else float(np.average(means, weights=counts))

    @needs_memory("finding regrets", "states or transitions")
    @one_thread
    def regrets(self, policy: Policies, start: Start | None = None) -> Array:
        """(n,): the expected discounted reward that a policy loses against each draw's optimum.

        Args:
            policy: (S,) actions or (S, A) probabilities. With goals, a dict of them by goal.
            start: as for `forecast`, and taken as shares. By default it is the model's initial
                distribution or, with goals, the demonstrations' starts and goals.
        """
        mdp = self.features.mdp
        start = mdp.start if start is None and not self.departures.has_goals else start
        demand = as_demand(mdp, start, self.departures)
        with demand.naming_the_row():
            return regrets_from(self.features, self.weights, policy, demand)

    def regret_bound(
        self, policy: Policies, level: float = 0.95, start: Start | None = None
    ) -> float:
        """The regret that a policy stays under with this posterior probability. See `regrets`."""
        level = checked_share(level, "level")
        return bound_of(self.regrets(policy, start), level)

    def thin(self, step: int) -> "Draws":
        """Every `step`-th draw of each chain. A forecast or a regret costs a plan for each draw."""
        weights = np.concatenate(self._by_chain[:, :: whole(step, "step", 1)])
        return replace(self, weights=weights, ess=np.minimum(self.ess, len(weights)))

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
    def save(self, path: str | PathLike[str]) -> None:
        """Write one file with the draws, the model and the features, for `load_draws`.

        Given a folder that exists, the file is draws.npz in it.
        """
        from cvxbirl.results.draws_storage import save_draws

        save_draws(self, path)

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
            "provenance": dict(self.provenance),
        }

    def __repr__(self) -> str:
        shown = top_indices(np.abs(self._mean), MAX_SHOWN)
        width, names = max(len(self.feature_names[k]) for k in shown), self.feature_names
        spread, (low, high) = self.weights.std(axis=0, ddof=1), central(self.weights, 0.95)
        figures = np.column_stack([self._mean, spread, low, high])
        lines = [
            f"{self.method}: {len(self.weights):,} draws in {self.chains} chains, worth at least "
            f"{self.ess.min():,.0f} independent ones; R-hat at most {self.rhat.max():.3f}",
            " " * (width + 2) + "".join(f"{t:>12}" for t in ("mean", "sd", "2.5%", "97.5%")),
            *(f"  {names[k]:<{width}}" + "".join(f"{x:>12.4g}" for x in figures[k]) for k in shown),
        ]
        if len(shown) < len(names):
            lines.append(f"  ... and {len(names) - len(shown)} smaller weights")
        lines.append(f"prior: {self.prior}" + ", tuned to the data" * self.provenance["tuned"])
        return "\n".join([*lines, *self.notes])

    @cached_property
    def _mean(self) -> Array:
        return self.weights.mean(axis=0)

    @property
    def _by_chain(self) -> Array:
        return self.weights.reshape(self.chains, -1, self.weights.shape[1])

    def _judgement_logs(self, problem: Problem, judged: Preferences) -> Iterator[Array]:
        """Under each draw, the log-probability of each comparison."""
        beta = comparisons_beta(self.method, self.provenance)
        order = matching_order(self.feature_names, problem.feature_names, "draws")
        differences = judged.differences(problem.features)
        return (log_expit(beta * (differences @ weights[order])) for weights in self.weights)

    def _settings(self, model: MDP | Problem) -> Iterator[Setting]:
        return map(self._setting_in(model), self.weights)

    def _setting_in(self, model: MDP | Problem) -> Callable[[Array], Setting]:
        """The agent in this model, for any weights."""
        own, agent = self.features, self.agent
        if isinstance(model, Problem):
            order = matching_order(self.feature_names, model.feature_names, "draws")
            return lambda w: Setting(agent, model.mdp, model.features.reward(w[order]))
        labels = own.mdp.states, own.mdp.actions
        if not isinstance(model, MDP) or (model.states, model.actions) != labels:
            raise InputError(
                "The model must have the states and actions of the draws, in the same order. For "
                "any other, pass a Problem with its features."
            )
        if model is own.mdp:
            return lambda w: Setting(agent, model, own.reward(w))
        return lambda w: Setting(agent, model, pair_reward(model, own.unfolded_reward(w)))


def departures(problem: Problem) -> Problem:
    """The problem with, of its data, only how many trajectories had each start and goal.

    That is all that a forecast needs of them, so a saved file gives no more away.
    """
    if (demos := problem.demos) is None:
        return Problem(problem.mdp, None, problem.features)
    trips = np.column_stack([demos.state[demos.firsts], demos.goals])
    trips, one, kind = np.unique(trips, axis=0, return_index=True, return_inverse=True)
    rows = np.column_stack([trips, demos.action[demos.firsts[one]]])
    return with_departures(problem.features, rows, np.bincount(kind.ravel(), demos.weights))


def with_departures(features: Features, rows: Array, counts: Array) -> Problem:
    """For rows of start, goal, and an action that is open there."""
    steps = [[(start, action)] for start, _, action in rows.tolist()]
    goals = [None if goal == NONE else goal for goal in rows[:, 1].tolist()]
    return Problem(features.mdp, Demonstrations(steps, goals, weights=counts), features)
