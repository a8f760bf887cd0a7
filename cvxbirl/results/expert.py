"""How weights become behaviour, in the fitted model or any other.

An `Expert` holds all of a result but its weights: the agent that the likelihood assumes, the model
with its features Φ, where the demonstrations set out, and what the data leave open. For weights w
the reward is Φw, and the agent turns that into a policy. A `Fit` is an expert and one vector of
weights; `Draws` are one and many vectors; a `Mixture` is a few fits with shares.

Another model is given in one of two ways. A `Problem` brings its own features, which are matched
to the weights by name. An `MDP` must have the same states and actions, and keeps the features.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np
from scipy.special import log_expit

from cvxbirl.agents.base import Agent
from cvxbirl.errors import InputError
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.features import Features, as_features
from cvxbirl.model.fingerprint import fingerprint, model_fingerprint
from cvxbirl.model.labels import choice
from cvxbirl.model.mdp import MDP
from cvxbirl.model.noise import Variant
from cvxbirl.model.preferences import Preferences
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import Array, first
from cvxbirl.results.doubts import (
    LEVEL,
    UNCHECKED,
    UNRECORDED,
    Doubts,
    OpenDirections,
    doubts_about,
)
from cvxbirl.results.forecast import Forecast
from cvxbirl.results.record import DiscountRecord, PreferenceRecord
from cvxbirl.results.setting import Setting
from cvxbirl.results.starts import Demand, Start, as_demand
from cvxbirl.results.stranded import drops, stranded_trips, without
from cvxbirl.results.weights import Weights, checked_weights, matching_order

Model: TypeAlias = MDP | Problem
Data: TypeAlias = Demonstrations | Preferences | Problem

# Two rewards are equal if each entry differs by less than the first share of itself, or the
# second share of the largest.
SAME_ENTRY = 1e-9
SAME_BESIDE_LARGEST = 1e-12

ESTIMATED_DISCOUNT = (
    "The discount is the fit's estimate, {:g}. For another, set it with mdp.replace(discount=...)."
)
NO_MODEL = "This fit was stored by an earlier version, without its model. Give a Problem."
NO_FEATURES = (
    "This fit was stored by an earlier version, without its features, so it cannot take other "
    "weights. Give a Problem, which has them."
)

# For each expert that is on trial in this thread, the one that stands in for it.
_trials: ContextVar[Mapping["Expert", "Expert"]] = ContextVar("trials")


@dataclass(frozen=True, eq=False)
class FittedReward:
    """A fit's own reward, and enough of its problem to know that again.

    It tells whether a policy that was fitted with the reward still holds. For a fit that was
    stored without its model, it also stands in for the features.
    """

    weights: Array
    reward: Array  # (S, A)
    unfolded_reward: Array  # in the features' shape, so that it holds for any transitions
    model_sha256: str | None
    problem_sha256: str
    had_goals: bool


@dataclass(frozen=True, eq=False)
class Trial:
    """What to use in place of the estimates. None leaves either alone.

    Attributes:
        discount: in place of the fitted one.
        variant: of the transitions of every estimated model; see `Variation`.
    """

    discount: float | None = None
    variant: Variant | None = None


def _mdp_of(model: Model) -> MDP:
    return model.mdp if isinstance(model, Problem) else model


def varied(model: Problem, variant: Variant) -> Problem:
    """The problem under this variant of its transitions, if they are estimated."""
    mdp = model.mdp.varied(variant)
    if mdp is model.mdp:
        return model
    # The same moves are possible, so the data need no new check. What was cached is left behind.
    changed = copy.copy(model)
    vars(changed).clear()
    vars(changed).update({name: getattr(model, name) for name in model.__dataclass_fields__})
    vars(changed).update(mdp=mdp, features=replace(model.features, mdp=mdp))
    return changed


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Expert:
    """All that turns weights into forecasts and scores.

    Attributes:
        method: the name of the method, for messages.
        agent: how its likelihood turns a reward into behaviour.
        feature_names: the K names, in the order of the weights.
        states: the fitted model's labels.
        actions: likewise.
        discount: the fitted model's.
        problem: the model, the features and the demonstrations' starts. None if a stored fit
            lacks them.
        directions: what the data leave open. None if stored draws do not say.
        caveats: the notes that bear on anything made from the weights.
        reads_demonstrations: false for a method of preferences alone.
        preferences: those that the method read, if any.
        estimated_discount: if `fit_discount` found the discount.
        fitted: a fit's own reward. Draws have none.
        trial: see `trying`.
    """

    method: str
    agent: Agent
    feature_names: tuple[str, ...]
    states: tuple[str, ...]
    actions: tuple[str, ...]
    discount: float
    problem: Problem | None
    directions: OpenDirections | None
    caveats: tuple[str, ...]
    reads_demonstrations: bool
    preferences: PreferenceRecord | None
    estimated_discount: DiscountRecord | None = None
    fitted: FittedReward | None = None
    trial: Trial | None = None

    # Models

    @contextmanager
    def trying(self, trial: Trial) -> Iterator[None]:
        """Within this scope, act as if the trial's discount and transitions had been fitted.

        An interval hands the user's function only the weights, and that function makes its
        forecasts from the result. This is how the rest of what was estimated varies with them.
        """
        token = _trials.set({**_trials.get({}), self: replace(self, trial=trial)})
        try:
            yield
        finally:
            _trials.reset(token)

    def model(self, given: Model | None = None) -> Model:
        """The model to act in: the fitted problem, or the given one with what was estimated."""
        current = _trials.get({}).get(self, self)
        return current._default_model if given is None else current._with_estimates(given)

    @cached_property
    def _default_model(self) -> Model:
        if self.problem is None:
            raise InputError(NO_MODEL)
        return self._with_estimates(self.problem)

    def _with_estimates(self, model: Model) -> Model:
        """The model, with the estimated or trial value of each part that the caller left alone."""
        mdp = _mdp_of(model)
        if not isinstance(mdp, MDP):
            raise InputError(f"The model must be an MDP or a Problem, not {type(model).__name__}.")
        trial = self.trial or Trial()
        discount = self.discount if trial.discount is None else trial.discount
        if mdp.discount != discount and self._follows_the_discount(mdp):
            mdp = mdp.replace(discount=discount)
            model = model.replace(mdp=mdp) if isinstance(model, Problem) else mdp
        if trial.variant is None:
            return model
        if isinstance(model, Problem):
            return varied(model, trial.variant)
        return model.varied(trial.variant)

    def _follows_the_discount(self, mdp: MDP) -> bool:
        """Whether the model has the fitted discount, or the one that held an estimate's place."""
        estimate = self.estimated_discount
        if mdp.discount == self.discount:
            return True
        if estimate is None or mdp.discount != estimate.given_discount:
            return False
        changes = estimate.discount_changes
        return changes is None or mdp.discount_changes <= changes

    # Behaviour

    @property
    def answers_with_policy(self) -> bool:
        """Whether the agent was fitted together with its policy, which no plan recovers."""
        return self.agent.in_another_model() is not self.agent

    def setting(self, weights: Array, model: Model | None = None) -> Setting:
        """The agent with these (K,) weights, in a model; by default the fitted one."""
        return self._setting_in(self.model(model), weights)

    def forecast(
        self,
        weights: Array,
        model: Model | None = None,
        start: Start | None = None,
        changes: Weights | None = None,
    ) -> Forecast:
        """The forecast of these (K,) weights, with its doubts. See `Fit.forecast`.

        Args:
            changes: the caller's weights, in place of those. One that is set by name is known, so
                it does not move with the weights that fit equally well.
        """
        set_by_name = np.zeros(len(weights), bool)
        if changes is not None:
            changed = checked_weights(self.feature_names, changes, "weights", weights)
            if hasattr(changes, "keys"):
                set_by_name = changed != weights
            weights = changed
        used = self.model(model)
        caveats = self.caveats
        if self.estimated_discount and model is not None and used is not model:
            caveats += (ESTIMATED_DISCOUNT.format(self.discount),)
        setting = self._setting_in(used, weights)
        demand = self.demand(used, start)
        find_doubts = partial(self._doubts, used, setting, demand, set_by_name)
        return Forecast(setting, demand, find_doubts, caveats)

    def demand(self, model: Model, start: Start | None = None) -> Demand:
        """`start`, checked. By default the trips of the model's demonstrations, or the fitted."""
        had_goals = self.fitted is not None and self.fitted.had_goals
        if isinstance(model, Problem):
            return as_demand(model.mdp, start, model, self.problem, had_goals=had_goals)
        return as_demand(model, start, self.problem, had_goals=had_goals)

    def routable(
        self, model: Model | None, start: Start | None, stranded: str | None
    ) -> Start | None:
        """`start`, less its trips that have no route in the model if `stranded` is "drop"."""
        if not drops(stranded):
            return start
        used = self.model(model)
        mdp = _mdp_of(used)
        demand = self.demand(used, start)
        return without(mdp, demand, stranded_trips(mdp, demand))

    def _setting_in(self, model: Model, weights: Array) -> Setting:
        mdp = _mdp_of(model)
        refuse_endless(mdp, "A forecast")
        reward = self._reward(model, weights)
        if self.answers_with_policy and not self._is_fitted(model, reward):
            return Setting(self.agent.in_another_model(), mdp, reward)
        return Setting(self.agent, mdp, reward)

    def _reward(self, model: Model, weights: Array) -> Array:
        """The (S, A) reward of the weights in the model."""
        if isinstance(model, Problem):
            return model.features.reward(weights[self._order(model.features)])
        if (model.states, model.actions) != (self.states, self.actions):
            raise InputError(
                "The model must have the fitted states and actions, in the same order. For any "
                "other, pass a Problem with its features."
            )
        features = self._features(model)
        if features is not None:
            return pair_reward(model, features.unfolded_reward(weights))
        if self.fitted is None or not np.array_equal(weights, self.fitted.weights):
            raise InputError(NO_FEATURES)
        return pair_reward(model, self.fitted.unfolded_reward)

    def _features(self, model: Model) -> Features | None:
        """The features whose `unfolded_reward` holds in the model, if they are known."""
        if isinstance(model, Problem):
            return model.features
        if self.problem is not None:
            return self.problem.features
        assert self.fitted is not None
        is_by_state = np.array_equal(self.fitted.unfolded_reward, self.fitted.weights)
        return (
            as_features(model, None) if is_by_state and self.feature_names == self.states else None
        )

    def _order(self, features: Features) -> list[int] | slice:
        """The index among the weights of each of these features."""
        return matching_order(self.feature_names, features.names, "fit" if self.fitted else "draws")

    def _is_fitted(self, model: Model, reward: Array) -> bool:
        """Whether this is a fit's own model and reward, or an equal copy."""
        fitted = self.fitted
        if fitted is None:
            return False
        if isinstance(model, Problem):
            same = (
                model is self.problem
                or model_fingerprint(model.mdp) == fitted.model_sha256
                or fingerprint(model) == fitted.problem_sha256
            )
        else:
            same = model_fingerprint(model) == fitted.model_sha256
        floor = SAME_BESIDE_LARGEST * np.abs(reward).max()
        return same and np.allclose(reward, fitted.reward, SAME_ENTRY, floor)

    def _doubts(self, model: Model, setting: Setting, demand: Demand, known: Array) -> Doubts:
        """Of a forecast in this model. The masked weights are known, and do not move."""
        directions = self.directions
        if directions is None:
            is_home = self.problem is not None and setting.mdp is self.problem.mdp
            if is_home and self.reads_demonstrations:
                return Doubts(welfare=UNRECORDED)
            return Doubts(UNRECORDED)
        if not (directions.unidentified.size or directions.uninformed.size):
            return Doubts()
        features = self._features(model)
        if features is None:
            # Preferences alone may leave behaviour open even in the fitted model.
            if self.reads_demonstrations and self._is_fitted(model, setting.reward):
                return Doubts(welfare=LEVEL)
            return Doubts(UNCHECKED)
        order = self._order(features)

        def unit_reward(rows: Array) -> Array:
            """Of a mixture of the rows, scaled so that its terms add up to at most 1 in size."""
            rows = rows * ~known
            sizes = np.abs(rows[:, order]) @ features.sizes
            amounts = np.random.default_rng(0).uniform(1, 2, len(rows))
            mixed = (amounts / np.where(sizes > 0, sizes, 1)) @ rows
            size = (abs(features.given) @ np.abs(mixed[order])).max()
            return self._reward(model, mixed / (size or 1))

        return doubts_about(setting, demand, directions, unit_reward)

    # Scores

    def score(
        self, weights: Array, data: Data, by: str | None = None, variants: Array | None = None
    ) -> float | Array:
        """The log of each observation's mean probability over these (n, K) weights.

        An observation is a decision or a comparison, and the result is the mean over them. With
        `by="trajectory"` it is a whole trajectory or a comparison, and the result has each.
        `variants` has one of the transitions for each row of weights.
        """
        gives_each = by is not None and bool(choice(by, ("trajectory",), "value of `by`"))
        problem = self._holding(data)
        demos = problem.demos
        judged = problem.preferences
        if judged is not None and (demos is None or not self.reads_demonstrations):
            logs = self._comparison_logs(weights, judged, problem.features)
            counts = judged.counts
        elif demos is not None:
            logs = self._decision_logs(weights, demos, problem, gives_each, variants)
            counts = demos.copies
        else:
            raise InputError("The problem has no demonstrations to score.")
        total = next(logs)
        for own in logs:
            total = np.logaddexp(total, own)
        means = total - np.log(len(weights))
        return means if gives_each else float(np.average(means, weights=counts))

    def _holding(self, data: Data) -> Problem:
        """The data as a problem. Those that come alone are checked against the fitted model."""
        model = self.model(data if isinstance(data, Problem) else None)
        assert isinstance(model, Problem)
        if isinstance(data, Problem):
            return model
        if isinstance(data, Preferences):
            return model.replace(demos=None, preferences=data)
        problem = Problem(model.mdp, data, model.features, allow_impossible=True)
        demos = problem.demos
        if demos is None or model.allow_impossible:
            return problem
        impossible = demos.chances(model.mdp) == 0
        if impossible.any():
            raise InputError(
                f"demonstrations: {impossible.sum()} steps are impossible in the fitted model, the "
                f"first at {demos.place(first(impossible))}. If that was built by with_horizon, "
                "with_history or stack, build their problem in the same way, and score that. If "
                "it was estimated without them, score problem.replace(demos=..., "
                "allow_impossible=True)."
            )
        return problem

    def _decision_logs(
        self,
        weights: Array,
        demos: Demonstrations,
        problem: Problem,
        by_trajectory: bool,
        variants: Array | None,
    ) -> Iterator[Array]:
        """For each row of weights, the log-probability of each decision or trajectory."""
        for index, own in enumerate(weights):
            model = problem if variants is None else varied(problem, variants[index])
            logs = self._setting_in(model, own).log_probabilities(demos)
            yield np.bincount(demos.trajectory, logs) if by_trajectory else logs

    def _comparison_logs(
        self, weights: Array, judged: Preferences, features: Features
    ) -> Iterator[Array]:
        """For each row of weights, log σ(β·(better return - worse return)) of each comparison."""
        beta = self.preferences.comparisons_beta if self.preferences else None
        if beta is None:
            raise InputError(
                f"{self.method} says nothing of how trajectories are judged, so it cannot score "
                "preferences. Use a method with bradley-terry, or score demonstrations."
            )
        order = self._order(features)
        differences = judged.differences(features)
        return (log_expit(beta * (differences @ own[order])) for own in weights)
