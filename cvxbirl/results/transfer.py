"""A fit's reward, carried to another model or to other weights."""

from typing import TYPE_CHECKING, cast

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.features import Features, as_features
from cvxbirl.model.fingerprint import fingerprint, model_fingerprint
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import Array, first
from cvxbirl.results.trial_discount import current_discount
from cvxbirl.results.weights import matching_order

if TYPE_CHECKING:
    from cvxbirl.results.fit import Fit


def fitted_problem(fit: "Fit") -> Problem:
    if fit.problem is None:
        raise InputError("A loaded fit holds no model. Give a Problem, which has one.")
    return cast(Problem, with_discount(fit, fit.problem))


def checked_demonstrations(fit: "Fit", mdp: MDP, demos: Demonstrations) -> Demonstrations | None:
    """Demonstrations to score in the fitted model, held to the same checks as the fitted ones."""
    checked = Problem(mdp, demos, allow_impossible=True).demos
    if checked is None or (fit.problem is not None and fit.problem.allow_impossible):
        return checked
    if (wrong := checked.chances(mdp) == 0).any():
        raise InputError(
            f"demonstrations: {wrong.sum()} steps are impossible in the fitted model, the first "
            f"at {checked.place(first(wrong))}. If that was built by with_horizon, with_history "
            "or stack, build their problem in the same way, and score that. If it was estimated "
            "without them, score fit.problem.replace(demos=..., allow_impossible=True)."
        )
    return checked


def reward_on(fit: "Fit", model: MDP | Problem, weights: Array | None) -> tuple[MDP, Array]:
    """The model's MDP and its (S, A) reward, for the fitted weights or these."""
    if isinstance(model, Problem):
        refuse_endless(model.mdp, "A forecast")
        order = matching_order(fit.feature_names, model.feature_names, "fit")
        own = (fit.weights if weights is None else weights)[order]
        return model.mdp, model.features.reward(own)
    if not isinstance(model, MDP) or (model.states, model.actions) != (fit.states, fit.actions):
        raise InputError(
            "The model must have the fit's states and actions, in the same order. For any "
            "other, pass a Problem with its features."
        )
    refuse_endless(model, "A forecast")
    if weights is None:
        return model, pair_reward(model, fit.unfolded_reward)
    features = features_on(fit, model)
    if features is None:
        raise InputError(
            "A loaded fit holds no features, so it cannot take other weights. Give a Problem, "
            "which has them."
        )
    return model, pair_reward(model, features.unfolded_reward(weights))


def features_on(fit: "Fit", model: MDP | Problem) -> Features | None:
    """The features whose `unfolded_reward` holds in the model. A loaded fit may not know them."""
    if isinstance(model, Problem):
        return model.features
    if fit.problem is not None:
        return fit.problem.features
    one_per_state = np.array_equal(fit.unfolded_reward, fit.weights)
    return as_features(model, None) if one_per_state and fit.feature_names == fit.states else None


def is_fitted(fit: "Fit", model: MDP | Problem, reward: Array) -> bool:
    """Whether this is the fitted model and reward, or an equal copy."""
    if isinstance(model, Problem):
        same = fingerprint(model) == fit.provenance["problem_sha256"]
        same = same or model_fingerprint(model.mdp) == fit.provenance.get("model_sha256")
    else:
        same = model_fingerprint(model) == fit.provenance.get("model_sha256")
    return same and np.allclose(reward, fit.reward, 1e-9, 1e-12 * np.abs(reward).max())


def with_discount(fit: "Fit", model: MDP | Problem) -> MDP | Problem:
    """After `fit_discount`, a model follows the fit's discount, unless the caller set another."""
    mdp, discount = model.mdp if isinstance(model, Problem) else model, current_discount(fit)
    if fit.discount_interval is None or not isinstance(mdp, MDP) or mdp.discount == discount:
        return model
    is_given = mdp.discount == fit.provenance["given_discount"]
    was_set = mdp.discount_changes > fit.provenance.get("discount_changes", np.inf)
    if mdp.discount != fit.discount and (was_set or not is_given):
        return model
    mdp = mdp.replace(discount=discount)
    return model.replace(mdp=mdp) if isinstance(model, Problem) else mdp
