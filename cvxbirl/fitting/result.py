"""The result of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, overload

import numpy as np

from cvxbirl.agents.base import Agent
from cvxbirl.errors import InputError
from cvxbirl.fitting.prediction import Setting
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.fingerprint import fingerprint, model_fingerprint
from cvxbirl.model.labels import choice, listing
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import Array, frozen


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The mode of a posterior, with what is known about it."""

    method: str
    route: str | None  # the optimiser that gave the answer; None if a stored fit does not say
    feature_names: tuple[str, ...]
    weights: Array  # (K,)
    reward: Array  # (S, A)
    policy: Array  # (S, A); with goals, the policy when every terminal state is open
    objective: float  # the log posterior without normalising constants
    log_likelihood: float
    guarantee: str  # "global" or "stationary"
    gap: float  # a duality gap for the convex programs, else the gain that one more step promises
    degenerate: bool  # all actions tie, or zero weights do as well
    scale_known: bool  # false if the likelihood has no maximum, as with a flawless expert
    standard_errors: Array | None  # (K,), NaN where there is none
    unidentified: Array  # (D, K): adding any multiple of a row changes no behaviour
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
    path: Array  # (n, K): the weights that the optimiser passed through
    problem: Problem | None = None  # a loaded fit has none

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                frozen(value)

    def predict(self, model: MDP | Problem, goal: int | None = None) -> Array:
        """The (S, A) policy that the fitted agent would follow in another model.

        An `MDP` must have the same states and actions, and keeps the fitted reward. A `Problem`
        may differ in everything but its features' names, and gets the fitted weights.
        """
        return self.setting(model).behaviour(goal).policy

    @overload
    def score(self, data: Demonstrations | Problem, by: None = None) -> float: ...

    @overload
    def score(self, data: Demonstrations | Problem, by: str) -> Array: ...

    def score(self, data: Demonstrations | Problem, by: str | None = None) -> float | Array:
        """The mean log-probability of the demonstrated actions, per decision.

        It is minus infinity if the policy rules one out, as an optimal policy usually does.

        Args:
            by: "trajectory" gives (n,), the total log-probability of one copy of each.
        """
        by = None if by is None else choice(by, ("trajectory",), "value of `by`")
        if isinstance(data, Problem):
            setting, demos = self.setting(data), data.demos
        else:
            setting = self.setting()
            demos = Problem(setting.mdp, data).demos  # checked against the model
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

    def setting(self, model: MDP | Problem | None = None) -> Setting:
        """The fitted agent in a model, as for `predict`; by default the fitted one."""
        if model is None:
            if self.problem is None:
                raise InputError("A loaded fit holds no model. Give a Problem, which has one.")
            return Setting(self.agent, self.problem.mdp, self.reward)
        mdp, reward = self._reward_on(model)
        elsewhere = self.answers_with_policy and not self._is_fitted(model, mdp, reward)
        return Setting(self.agent.in_another_model() if elsewhere else self.agent, mdp, reward)

    def save(self, path: str | PathLike[str]) -> None:
        """Write fit.json, reward.csv and policy.csv to a folder, or the first to a .json path."""
        from cvxbirl.fitting.storage import save_fit

        save_fit(self, path)

    def summary(self) -> dict[str, Any]:
        """Everything but the tables over states, ready for JSON: what is not finite is None."""
        names = self.feature_names
        errors = self.standard_errors
        return {
            "method": self.method,
            "route": self.route,
            "weights": dict(zip(names, self.weights.tolist())),
            "standard_errors": None if errors is None else dict(zip(names, map(finite, errors))),
            "unidentified": [
                {names[k]: float(row[k]) for k in np.flatnonzero(row)} for row in self.unidentified
            ],
            "objective": finite(self.objective),
            "log_likelihood": finite(self.log_likelihood),
            "gap": finite(self.gap),
            "guarantee": self.guarantee,
            "degenerate": self.degenerate,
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
        lines = []
        for row in self.unidentified[:5]:
            used = np.flatnonzero(row)
            names = [self.feature_names[k] for k in used]
            if len(used) == 1:
                change = f"the weight of {listing(names)}"
            elif np.ptp(row[used]) < 1e-6:
                change = f"adding one constant to the weights of {listing(names)}"
            else:
                terms = " ".join(f'{row[k]:+.4g} "{self.feature_names[k]}"' for k in used[:6])
                change = f"moving the weights along {terms}{' ...' * (len(used) > 6)}"
            lines.append(f"Unidentified: {change} changes no behaviour.")
        if len(self.unidentified) > 5:
            lines.append(f"{len(self.unidentified) - 5} more directions are unidentified.")
        return [*lines, *self.notes]

    def __repr__(self) -> str:
        shown = np.sort(np.argsort(-np.abs(self.weights), kind="stable")[:20])
        width = max(len(self.feature_names[k]) for k in shown)
        lines = [
            f"{self.method}: objective {self.objective:.8g} ({self.guarantee}, gap {self.gap:.1e})"
        ]
        for k in shown:
            error = np.nan if self.standard_errors is None else self.standard_errors[k]
            spread = f"  ± {error:.4g}" if np.isfinite(error) else ""
            lines.append(f"  {self.feature_names[k]:<{width}} {self.weights[k]:>12.6g}{spread}")
        if len(shown) < len(self.weights):
            lines.append(f"  ... and {len(self.weights) - len(shown)} smaller weights")
        lines += [f"{name.replace('_', ' ')}: {value:.6g}" for name, value in self.details.items()]
        return "\n".join([*lines, *self.remarks()])

    def _is_fitted(self, model: MDP | Problem, mdp: MDP, reward: Array) -> bool:
        """Whether this is the fitted model and reward, or an equal copy."""
        if isinstance(model, Problem) and fingerprint(model) == self.provenance["problem_sha256"]:
            return True
        same = model_fingerprint(mdp) == self.provenance.get("model_sha256")
        return same and np.allclose(reward, self.reward, 1e-9, 1e-12 * np.abs(reward).max())

    def _reward_on(self, model: MDP | Problem) -> tuple[MDP, Array]:
        if isinstance(model, Problem):
            weights = dict(zip(self.feature_names, self.weights))
            odd = sorted(set(weights) ^ set(model.feature_names))
            if odd:
                raise InputError(
                    "The fit and the problem must have the same features, but only one has "
                    f"{listing(odd)}."
                )
            return model.mdp, model.features.reward(
                np.array([weights[n] for n in model.feature_names])
            )
        if not isinstance(model, MDP) or (model.states, model.actions) != (
            self.states,
            self.actions,
        ):
            raise InputError(
                "The model must have the fit's states and actions, in the same order. For any "
                "other, pass a Problem with its features."
            )
        return model, pair_reward(model, self.unfolded_reward)


def finite(number: float) -> float | None:
    return float(number) if np.isfinite(number) else None
