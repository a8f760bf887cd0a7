"""The result of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from cvxbirl.agents.behaviour import Behaviour
from cvxbirl.errors import InputError
from cvxbirl.model.checks import indices
from cvxbirl.model.demonstrations import NONE, Demonstrations
from cvxbirl.model.goals import open_pairs
from cvxbirl.model.labels import listing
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
    behaviour: Behaviour
    states: tuple[str, ...]
    actions: tuple[str, ...]
    available: Array  # (S, A) mask
    unfolded_reward: Array  # in the features' shape, (S,) or (S, A)
    path: Array  # (n, K): the weights that the optimiser passed through
    mdp: MDP | None = None  # a loaded fit has none

    def __post_init__(self) -> None:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                frozen(value)

    def predict(self, model: MDP | Problem, goal: int | None = None) -> Array:
        """The (S, A) policy that the fitted agent would follow in another model.

        An `MDP` must have the same states and actions, and keeps the fitted reward. A `Problem`
        may differ in everything but its features' names, and gets the fitted weights.
        """
        mdp, reward = self._reward_on(model)
        if goal is not None:
            if not mdp.ends[indices(goal, mdp.n_states, "goal")]:
                raise InputError(f'goal: "{mdp.states[goal]}" is not a terminal state.')
            mdp = mdp.restricted(open_pairs(mdp, goal))
        return self.behaviour.policy(mdp, reward * mdp.available)

    def score(self, data: Demonstrations | Problem) -> float:
        """The mean log-probability of the demonstrated actions, per decision.

        It is minus infinity if the policy rules one out, as an optimal policy usually does.
        """
        if not isinstance(data, Problem) and self.mdp is None:
            raise InputError("A loaded fit holds no model. Score a Problem, which has one.")
        problem = data if isinstance(data, Problem) else Problem(self.mdp, data)  # type: ignore[arg-type]
        demos, model = problem.demos, data if isinstance(data, Problem) else problem.mdp
        if demos is None:
            raise InputError("The problem has no demonstrations to score.")
        mdp, reward = self._reward_on(model)
        same = mdp is self.mdp and np.array_equal(reward, self.reward)
        goals, chances = demos.goals[demos.trajectory], np.empty(len(demos.state))
        for goal in np.unique(goals):
            policy = (
                self.policy
                if same and goal == NONE
                else self.predict(model, None if goal == NONE else goal)
            )
            chances[goals == goal] = policy[demos.state, demos.action][goals == goal]
        with np.errstate(divide="ignore"):
            return float(np.log(chances).mean())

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
