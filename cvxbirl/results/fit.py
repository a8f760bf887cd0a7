"""The result of a fit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from cvxbirl.agents.base import Agent
from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.labels import choice
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, frozen, top_indices
from cvxbirl.results import intervals, remarks, transfer
from cvxbirl.results.forecast import Forecast, forecast_of
from cvxbirl.results.preference_score import asks_for_preferences, preference_score
from cvxbirl.results.setting import Setting
from cvxbirl.results.starts import Start
from cvxbirl.results.uncertainty import Covariance, Uncertainty, multiplier
from cvxbirl.results.weights import columns

if TYPE_CHECKING:
    import pandas as pd

MAX_SHOWN = 20  # weights, when a fit is printed


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The mode of a posterior, with what is known about it.

    Attributes:
        method: its name, or its posterior written out.
        route: the optimiser that gave the answer.
        prior: the prior in words, with `Auto` replaced by what it settled on.
        feature_names: the K names.
        weights: (K,).
        reward: (S, A).
        policy: (S, A), the likelihood's own: optimal, mixed or a softmax. With goals, it is the
            policy when every terminal state is open.
        objective: the log posterior, without normalising constants.
        log_likelihood: its first part.
        guarantee: "global" or "stationary".
        gap: a duality gap for a convex program, and otherwise the gain that one more step promises.
        degenerate: the reward explains nothing: most choices tie, or zero weights do as well.
        ties: the share of demonstrated choices at which all actions tie. Forced moves, and choices
            among identical actions, do not count.
        scale_known: false if larger weights always fit better, as with a flawless expert.
        undetermined: the names of the weights that these data do not pin down.
        unidentified: (D, K). Adding any multiple of a row to the weights changes no behaviour, so
            no amount of demonstrations would tell. With preferences, it changes no comparison.
        standard_errors: (K,), with NaN where there is none, or None. `notes` has the reasons.
        iterations: the optimiser's steps.
        plans: how often it planned.
        cache_hits: how often a remembered optimality region saved a plan.
        details: further figures of the method, by name.
        notes: remarks on the data and the fit.
        provenance: the version, the options and a hash of the problem.
        path: (n, K), the weights that the optimiser passed through.
        discount_interval: from `fit_discount`, the discounts that the data do not reject.
        problem: the one that was fitted. A loaded fit has none.
    """

    method: str
    route: str | None  # None, like `ties`, if a stored fit does not say
    prior: str
    feature_names: tuple[str, ...]
    weights: Array
    reward: Array
    policy: Array
    objective: float
    log_likelihood: float
    guarantee: str
    gap: float
    degenerate: bool
    ties: float | None
    scale_known: bool
    undetermined: tuple[str, ...]
    unidentified: Array
    standard_errors: Array | None
    uncertainty: Uncertainty | None
    iterations: int
    plans: int
    cache_hits: int
    details: Mapping[str, float]
    notes: tuple[str, ...]
    provenance: Mapping[str, Any]
    agent: Agent  # how the likelihood turns a reward into behaviour
    states: tuple[str, ...]
    actions: tuple[str, ...]
    available: Array  # (S, A) mask
    unfolded_reward: Array  # in the features' shape, (S,) or (S, A)
    path: Array
    discount_interval: tuple[float, float] | None = None
    problem: Problem | None = None
    sample: Array | None = None  # (2, n): each trajectory's log-probability, and its copies

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                frozen(value)

    @property
    def discount(self) -> float:
        """The problem's, or the one that `fit_discount` found."""
        return self.provenance["discount"]

    @property
    def covariance(self) -> Array | None:
        """(K, K), or None. Where a weight has no standard error, its own entries mean nothing."""
        return self._whole.matrix if self._whole else None

    @property
    def error_kind(self) -> str | None:
        """The kind of the standard errors: "scores", "hessian" or "clustered"."""
        if self._whole:
            return self._whole.kind
        asked = self.provenance["errors"]
        return None if self.standard_errors is None or asked == "auto" else asked

    @needs_memory("finding standard errors", "features")
    def table(self, level: float = 0.95, features: Iterable[str] | None = None) -> "pd.DataFrame":
        """A row for each feature: weight, standard_error, and an interval from low to high.

        Args:
            level: the interval's confidence.
            features: the names of the rows wanted. With very many weights, standard errors are
                worked out only for these.
        """
        import pandas as pd

        names = [features] if isinstance(features, str) else features
        rows = (
            np.arange(len(self.weights))
            if names is None
            else columns(self.feature_names, names, "features")
        )
        errors, found = np.full(len(rows), np.nan), self._whole
        if self.standard_errors is not None:
            errors = self.standard_errors[rows]
        elif self.uncertainty and names is not None:
            found = self.uncertainty.of(1.0 * np.equal.outer(rows, np.arange(len(self.weights))))
            errors = np.sqrt(found.matrix.diagonal()) if found else errors
            errors[errors == 0] = np.nan  # held by the prior
        reach = multiplier(level, found.degrees if found else np.inf) * errors
        weights = self.weights[rows]
        return pd.DataFrame(
            {
                "weight": weights,
                "standard_error": errors,
                "low": weights - reach,
                "high": weights + reach,
            },
            pd.Index([self.feature_names[k] for k in rows], name="feature"),
        )

    @needs_memory("predicting", "states or transitions")
    def predict(self, model: MDP | Problem, goal: int | None = None) -> Array:
        """The (S, A) policy that the fitted agent would follow in another model.

        An `MDP` must have the same states and actions, and keeps the fitted reward. A `Problem`
        may differ in everything but its features' names, and gets the fitted weights.
        """
        return self.setting(model).behaviour(goal).policy

    def forecast(
        self,
        model: MDP | Problem | None = None,
        start: Start | None = None,
        weights: Array | Mapping[str, float] | None = None,
    ) -> Forecast:
        """What the fitted agent does, and what that is worth to it.

        Args:
            model: as for `predict`. By default the fitted one.
            start: (S,) counts or shares, or with goals `{(state, goal): count}`. It may also be a
                table with the columns `state`, `goal` (optional) and `count`. By default it is
                the shares of the demonstrations' starts and goals.
            weights: in place of the fitted ones, in order or by name. Those left out stay.
        """
        return forecast_of(self, model, start, weights)

    @needs_memory("finding an interval", "features or states")
    def interval(self, function: intervals.Function, level: float = 0.95) -> tuple[Array, Array]:
        """A confidence interval (low, high) for a smooth function of the (K,) weights.

        It uses the whole covariance, and bends as the function does. Weights that a constraint
        holds count as known.

        Args:
            function: gives a number or an array. Each entry gets an interval of its own.
            level: its confidence.

        Raises:
            InputError: if the fit has no standard errors, or the function depends on what the
                data cannot identify.
        """
        return intervals.interval(self, function, level)

    @overload
    def score(self, data: Demonstrations | Problem, by: None = None) -> float: ...

    @overload
    def score(self, data: Demonstrations | Problem, by: str) -> Array: ...

    @needs_memory("scoring", "states or trajectories")
    def score(self, data: Demonstrations | Problem, by: str | None = None) -> float | Array:
        """The mean log-probability of the demonstrated actions, per decision.

        It is minus infinity if the policy rules one out, as an optimal policy usually does.
        A fit with Bradley-Terry scores preferences, per comparison: give `problem.preferences`,
        or a problem with no demonstrations.

        Args:
            by: "trajectory" gives (n,), the total log-probability of one copy of each.
        """
        by = None if by is None else choice(by, ("trajectory",), "value of `by`")
        if asks_for_preferences(self, data):
            return preference_score(self, data, each=bool(by))
        if isinstance(data, Problem):
            setting, demos = self.setting(data), data.demos
        else:
            setting = self.setting()
            demos = transfer.checked_demonstrations(self, setting.mdp, data)
        if demos is None:
            raise InputError("The problem has no demonstrations to score.")
        logs = setting.log_probabilities(demos)
        return (
            np.bincount(demos.trajectory, logs)
            if by
            else float(np.average(logs, weights=demos.copies))
        )

    @property
    def answers_with_policy(self) -> bool:
        """Whether the answer is `policy` itself, as for `mwal`, rather than the reward."""
        return self.agent.in_another_model() is not self.agent

    def setting(self, model: MDP | Problem | None = None, weights: Array | None = None) -> Setting:
        """The fitted agent in a model, as for `predict`; by default the fitted one.

        Args:
            weights: (K,), in place of the fitted ones.
        """
        if model is None and weights is None:
            return Setting(self.agent, transfer.fitted_problem(self).mdp, self.reward)
        model = (
            transfer.fitted_problem(self) if model is None else transfer.with_discount(self, model)
        )
        mdp, reward = transfer.reward_on(self, model, weights)
        elsewhere = self.answers_with_policy and not transfer.is_fitted(self, model, reward)
        return Setting(self.agent.in_another_model() if elsewhere else self.agent, mdp, reward)

    def save(self, path: str | PathLike[str]) -> None:
        """Write fit.json, reward.csv and policy.csv to a folder, or the first to a .json path."""
        from cvxbirl.results.storage import save_fit

        save_fit(self, path)

    def summary(self) -> dict[str, Any]:
        """Everything but the tables over states, ready for JSON: what is not finite is None."""
        names = self.feature_names
        errors = self.standard_errors
        return {
            "method": self.method,
            "route": self.route,
            "prior": self.prior,
            "weights": dict(zip(names, self.weights.tolist())),
            "standard_errors": None if errors is None else dict(zip(names, map(finite, errors))),
            "error_kind": self.error_kind,
            "undetermined": list(self.undetermined),
            "unidentified": [
                {names[k]: float(row[k]) for k in np.flatnonzero(row)} for row in self.unidentified
            ],
            "objective": finite(self.objective),
            "log_likelihood": finite(self.log_likelihood),
            "gap": finite(self.gap),
            "guarantee": self.guarantee,
            "degenerate": self.degenerate,
            "discount": self.discount,
            "discount_interval": self.discount_interval and list(self.discount_interval),
            "ties": self.ties,
            "scale_known": self.scale_known,
            "iterations": self.iterations,
            "plans": self.plans,
            "cache_hits": self.cache_hits,
            "details": dict(self.details),
            "notes": list(self.notes),
            "provenance": dict(self.provenance),
        }

    def remarks(self) -> list[str]:
        """What the data leave undetermined, and the other notes, in words."""
        return [
            *remarks.unidentified(self.feature_names, self.unidentified, self.provenance),
            *self.notes,
        ]

    def __repr__(self) -> str:
        shown = top_indices(np.abs(self.weights), MAX_SHOWN)
        width = max(len(self.feature_names[k]) for k in shown)
        errors = (
            np.full(len(self.weights), np.nan)
            if self.standard_errors is None
            else self.standard_errors
        )
        lines = [
            f"{self.method}: objective {self.objective:.8g} ({self.guarantee}, gap {self.gap:.1e})"
        ]
        for k in shown:
            error = f"  ± {errors[k]:.4g}" if np.isfinite(errors[k]) else ""
            lines.append(f"  {self.feature_names[k]:<{width}} {self.weights[k]:>12.6g}{error}")
        if len(shown) < len(self.weights):
            lines.append(f"  ... and {len(self.weights) - len(shown)} smaller weights")
        if self.discount_interval:
            (low, high), level = self.discount_interval, self.provenance["level"]
            lines.append(
                f"discount: {self.discount:.6g} ({level:.0%} from {low:.4g} to {high:.4g})"
            )
        if self.error_kind and np.isfinite(errors).any():
            lines.append(
                remarks.error_kind(
                    self.error_kind, self._whole.degrees if self._whole else np.inf, self.provenance
                )
            )
        lines.append(
            f"prior: {self.prior}"
            + ", tuned to the data" * bool(self.provenance.get("auto_weight"))
        )
        lines += [f"{name.replace('_', ' ')}: {value:.6g}" for name, value in self.details.items()]
        return "\n".join([*lines, *self.remarks()])

    @property
    def _whole(self) -> Covariance | None:
        return self.uncertainty.whole if self.uncertainty else None


def finite(number: float) -> float | None:
    return float(number) if np.isfinite(number) else None
