"""The result of a fit, and its file.

A `Fit` is an `Expert` with one vector of weights, and what is known of their error. fit.json holds
its summary for people, then its tables over the states, and then its model.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from scipy.linalg import null_space

from cvxbirl.agents.base import Agent
from cvxbirl.agents.optimal import Mixed
from cvxbirl.errors import needs_memory
from cvxbirl.files.atomic import PathLike, Writer, write_files
from cvxbirl.files.stored import Record, StoredFormat
from cvxbirl.model.notes import of_kind
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import NONE, Array, frozen, top_indices
from cvxbirl.results import intervals, remarks, storage
from cvxbirl.results.doubts import OpenDirections
from cvxbirl.results.effect import Effect, effect_of
from cvxbirl.results.expert import Data, Expert, FittedReward, Model
from cvxbirl.results.forecast import Forecast
from cvxbirl.results.record import FitRecord
from cvxbirl.results.setting import Setting
from cvxbirl.results.starts import Start
from cvxbirl.results.storage import array_from, array_record, finite
from cvxbirl.results.uncertainty import Covariance, Uncertainty, multiplier
from cvxbirl.results.weights import Weights, columns

if TYPE_CHECKING:
    import pandas as pd

MAX_SHOWN = 20  # weights, when a fit is printed

FIT_FORMAT = StoredFormat(
    "fit",
    "fit.json",
    version=2,
    remedy="load_fit reads a fit, and load_mixture a mixture. If it is damaged, fit again.",
    companions=("reward.csv", "policy.csv"),
)
# The fields that the file holds among its tables.
_ARRAYS = {
    "reward": float,
    "policy": float,
    "unfolded_reward": float,
    "available": bool,
    "path": float,
}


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
        path: (n, K), the weights that the optimiser passed through.
        discount_interval: from `fit_discount`, the discounts that the data do not reject.
        problem: the one that was fitted. A loaded fit has none, since its file holds the model
            and the features but not the demonstrations.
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
    record: FitRecord
    agent: Agent  # how the likelihood turns a reward into behaviour
    states: tuple[str, ...]
    actions: tuple[str, ...]
    available: Array  # (S, A) mask
    unfolded_reward: Array  # in the features' shape, (S,) or (S, A)
    path: Array
    discount_interval: tuple[float, float] | None = None
    problem: Problem | None = None
    sample: Array | None = None  # (2, n): each independent unit's log-probability, and its copies
    departures: Problem | None = None  # a loaded fit's model, with where its trajectories set out

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                frozen(value)

    @property
    def discount(self) -> float:
        """The problem's, or the one that `fit_discount` found."""
        return self.record.discount

    @property
    def provenance(self) -> Mapping[str, Any]:
        """The version, the options and a hash of the problem."""
        return self.record.provenance()

    @cached_property
    def expert(self) -> Expert:
        """What turns weights into this fit's forecasts and scores."""
        record = self.record
        return Expert(
            method=self.method,
            agent=self.agent,
            feature_names=self.feature_names,
            states=self.states,
            actions=self.actions,
            discount=record.discount,
            problem=self.problem or self.departures,
            directions=self._open_directions(),
            caveats=of_kind(self.notes, *remarks.CAVEATS),
            reads_demonstrations=record.reads_demonstrations,
            preferences=record.preferences,
            estimated_discount=record.estimated_discount,
            fitted=FittedReward(
                self.weights,
                self.reward,
                self.unfolded_reward,
                record.model_sha256,
                record.problem_sha256,
                record.data.has_goals,
            ),
        )

    @property
    def covariance(self) -> Array | None:
        """(K, K), or None. Where a weight has no standard error, its own entries mean nothing."""
        return self._whole.matrix if self._whole else None

    @property
    def error_kind(self) -> str | None:
        """The kind of the standard errors: "scores", "hessian" or "clustered"."""
        if self._whole:
            return self._whole.kind
        asked = self.record.errors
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
        errors = np.full(len(rows), np.nan)
        found = self._whole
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
    def predict(self, model: Model, goal: int | None = None) -> Array:
        """The (S, A) policy that the fitted agent would follow in another model.

        An `MDP` must have the same states and actions, and keeps the fitted reward. A `Problem`
        may differ in everything but its features' names, and gets the fitted weights.
        """
        return self.setting(model).behaviour(goal).policy

    def forecast(
        self,
        model: Model | None = None,
        start: Start | None = None,
        weights: Weights | None = None,
        *,
        stranded: str | None = None,
    ) -> Forecast:
        """What the fitted agent does, and what that is worth to it.

        Args:
            model: as for `predict`. By default the fitted one.
            start: (S,) counts or shares, or with goals `{(state, goal): count}`. It may also be a
                table with the columns `state`, `goal` (optional) and `count`. By default it is
                the shares of the demonstrations' starts and goals.
            weights: in place of the fitted ones, in order or by name. Those left out stay.
            stranded: "drop" goes on without the trips that have no route, and lists them in the
                forecast's `stranded` and notes. By default they are refused.
        """
        start = self.expert.routable(model, start, stranded)
        return self.expert.forecast(self.weights, model, start, weights)

    def effect(
        self,
        model: Model | None = None,
        start: Start | None = None,
        weights: Weights | None = None,
        level: float = 0.95,
        *,
        scale: Mapping[str, float] | None = None,
        baseline: tuple[Model, Start | None] | bool = True,
        stranded: str | None = None,
    ) -> Effect:
        """What another model or other weights would change, with intervals.

        Args:
            model: as for `forecast`.
            start: likewise, before and after the change. By default the fitted trips.
            weights: to set, in order or by name. A weight that is set has no error.
            level: the intervals' confidence.
            scale: factors on weights, by name. A weight that is scaled keeps its error.
            baseline: a pair (model, start) to compare with, in place of the fitted model.
                False compares with nothing.
            stranded: "drop" leaves out, both before and after the change, the trips that have no
                route in either.
        """
        return effect_of(self._estimate, model, start, weights, scale, level, baseline, stranded)

    @needs_memory("finding an interval", "features or states")
    def interval(self, function: intervals.Function, level: float = 0.95) -> tuple[Array, Array]:
        """A confidence interval (low, high) for a smooth function of the (K,) weights.

        It uses the whole covariance, and bends as the function does. Weights that a constraint
        holds count as known. Estimated transitions vary together with the weights, in every
        forecast that the function makes from this fit.

        Args:
            function: gives a number or an array. Each entry gets an interval of its own.
            level: its confidence.

        Raises:
            InputError: if the fit has no standard errors, or the function depends on what the
                data cannot identify.
        """
        return intervals.interval(self._estimate, function, level)

    @overload
    def score(self, data: Data, by: None = None) -> float: ...

    @overload
    def score(self, data: Data, by: str) -> Array: ...

    @needs_memory("scoring", "states or trajectories")
    def score(self, data: Data, by: str | None = None) -> float | Array:
        """The mean log-probability of the demonstrated actions, per decision.

        It is minus infinity if the policy rules one out, as an optimal policy usually does.
        A fit with Bradley-Terry scores preferences, per comparison: give `problem.preferences`,
        or a problem with no demonstrations.

        Args:
            by: "trajectory" gives (n,), the total log-probability of one copy of each.
        """
        return self.expert.score(self.weights[None], data, by)

    @property
    def answers_with_policy(self) -> bool:
        """Whether the answer is `policy` itself, as for `mwal`, rather than the reward."""
        return self.expert.answers_with_policy

    def setting(self, model: Model | None = None, weights: Array | None = None) -> Setting:
        """The fitted agent in a model, as for `predict`; by default the fitted one.

        Args:
            weights: (K,), in place of the fitted ones.
        """
        return self.expert.setting(self.weights if weights is None else weights, model)

    @needs_memory("saving the fit", "features or states")
    def save(self, path: PathLike) -> None:
        """Write fit.json, reward.csv and policy.csv to a folder, or the first to a .json path.

        The file holds the model and the features. Of the demonstrations it holds each distinct
        start and goal with a count and a first action, and each trajectory's log-probability.
        An estimated model comes with the counts of moves that give its error.
        """
        path = Path(path)
        if path.suffix == ".json":
            write_files({path: _file_text(self)})
        else:
            save_folder(self, path)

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
            "provenance": self.provenance,
        }

    def remarks(self) -> list[str]:
        """What the data leave undetermined, and the other notes, in words."""
        return [
            *remarks.unidentified(self.feature_names, self.unidentified, self.record),
            *remarks.in_short(self.notes),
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
        if self.discount_interval and self.record.estimated_discount:
            low, high = self.discount_interval
            level = self.record.estimated_discount.level
            lines.append(
                f"discount: {self.discount:.6g} ({level:.0%} from {low:.4g} to {high:.4g})"
            )
        if self.error_kind and np.isfinite(errors).any():
            degrees = self._whole.degrees if self._whole else np.inf
            lines.append(remarks.error_kind(self.error_kind, degrees, self.record))
        if self.uncertainty and self.record.data.model_is_estimated:
            lines.append(remarks.ALLOWS_FOR_MODEL)
        tuning = ", tuned to the data" if self.record.auto_weight else ""
        lines.append(f"prior: {self.prior}{tuning}")
        lines += [f"{name.replace('_', ' ')}: {value:.6g}" for name, value in self.details.items()]
        return "\n".join([*lines, *self.remarks()])

    @property
    def _whole(self) -> Covariance | None:
        return self.uncertainty.whole if self.uncertainty else None

    @property
    def _estimate(self) -> intervals.Estimate:
        return intervals.Estimate(self.expert, self.weights, self.uncertainty, self.notes)

    def _open_directions(self) -> OpenDirections:
        """The moves of the weights that these data cannot tell, and that the prior allows."""
        unidentified = self.unidentified
        on_fixed = unidentified[:, columns(self.feature_names, self.record.data.fixed, "fixed")]
        if on_fixed.any():  # only the mixtures that leave the fixed weights alone are allowed
            unidentified = null_space(on_fixed.T).T @ unidentified
        uninformed = np.zeros((0, len(self.weights)))
        if self.uncertainty:
            uninformed = self.uncertainty.uninformed.T / self.uncertainty.spread
        return OpenDirections(unidentified, uninformed)


def folder_format() -> StoredFormat:
    """That of a fit, which keeps out of a problem folder: it has tables of the same names."""
    from cvxbirl.files.folder import PROBLEM  # here, so that fitting does not load pandas

    return replace(FIT_FORMAT, rivals=(PROBLEM,))


def save_folder(fit: Fit, folder: Path) -> None:
    """Write fit.json, and the reward and the policy as tables for other programs."""
    from cvxbirl.files.writing import TableWriters

    sheets = TableWriters(fit.states, fit.actions)
    contents: dict[str, Writer | str] = {
        FIT_FORMAT.head: _file_text(fit),
        "reward.csv": sheets.reward(fit.reward, fit.available),
        "policy.csv": sheets.policy(fit.policy),
    }
    folder_format().write_folder(folder, contents)


def _file_text(fit: Fit) -> str:
    record = {"format": FIT_FORMAT.version, **fit_record(fit)}
    if fit.expert.problem is not None:
        record["model"] = storage.model_record(fit.expert.problem)
    return storage.json_text(record)


@needs_memory("loading the fit", "features or states")
def load_fit(path: PathLike) -> Fit:
    """Read a fit.json, or the folder that holds it."""

    def build(record: Record) -> Fit:
        model = storage.model_from_record(record["model"], record) if "model" in record else None
        return fit_from_record(record, model)

    return FIT_FORMAT.read_json(path, build)


def fit_record(fit: Fit) -> Record:
    """All of a fit but its model, as plain data. `fit_from_record` reads it."""
    tables: Record = {
        **{name: array_record(getattr(fit, name)) for name in _ARRAYS},
        "states": fit.states,
        "actions": fit.actions,
        "notes": storage.note_records(fit.notes),
    }
    if fit.sample is not None:
        tables["sample"] = array_record(fit.sample)
    if fit.uncertainty:
        tables["uncertainty"] = storage.uncertainty_record(fit.uncertainty)
    if isinstance(fit.agent, Mixed):
        by_goal = {goal: policy for goal, policy in fit.agent.policies.items() if goal != NONE}
        tables["goal_policies"] = {fit.states[goal]: array_record(p) for goal, p in by_goal.items()}
    if fit.expert.problem is not None:
        departures = storage.departure_arrays(fit.expert.problem)
        tables |= {name: array.tolist() for name, array in departures.items()}
    return {**fit.summary(), "behaviour": storage.agent_record(fit.agent), "tables": tables}


def fit_from_record(record: Record, model: Problem | None) -> Fit:
    """The fit in a record of any format, with the model if its file holds one."""
    tables = record["tables"]
    names = tuple(record["weights"])
    states = tuple(tables["states"])
    actions = tuple(tables["actions"])
    facts = FitRecord.from_provenance(record["provenance"])
    uncertainty = tables.get("uncertainty")
    arrays = {name: array_from(tables[name], kind) for name, kind in _ARRAYS.items()}
    shapes = {arrays[name].shape for name in ("reward", "policy", "available")}
    if shapes != {(len(states), len(actions))}:
        raise ValueError("its tables do not match its labels")
    errors = record["standard_errors"]
    rows = [[row.get(name, 0) for name in names] for row in record["unidentified"]]
    return Fit(
        method=record["method"],
        route=record.get("route"),
        prior=record.get("prior") or facts.posterior.partition(" * ")[2],
        feature_names=names,
        weights=np.array(list(record["weights"].values()), float),
        reward=arrays["reward"],
        policy=arrays["policy"],
        objective=record["objective"],
        log_likelihood=record["log_likelihood"],
        guarantee=record["guarantee"],
        gap=record["gap"],
        degenerate=record["degenerate"],
        ties=record.get("ties"),
        undetermined=tuple(record.get("undetermined", ())),
        uncertainty=storage.uncertainty_from_record(uncertainty) if uncertainty else None,
        scale_known=record["scale_known"],
        standard_errors=None if errors is None else np.array([errors[n] for n in names], float),
        unidentified=np.array(rows, float).reshape(-1, len(names)),
        iterations=record["iterations"],
        plans=record["plans"],
        cache_hits=record["cache_hits"],
        details=record["details"],
        notes=storage.notes_from(tables.get("notes", record["notes"])),
        record=facts,
        agent=storage.agent_from_record(record["behaviour"], tables),
        states=states,
        actions=actions,
        available=arrays["available"],
        unfolded_reward=arrays["unfolded_reward"],
        path=arrays["path"],
        discount_interval=tuple(record.get("discount_interval") or ()) or None,
        sample=array_from(tables["sample"]).reshape(2, -1) if "sample" in tables else None,
        departures=None if model is None else storage.with_departures(model, tables),
    )
