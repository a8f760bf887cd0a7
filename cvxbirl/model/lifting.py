"""What the builders share: a problem carried onto a model whose states refine the old ones."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.features import Features, joined
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, Sparse, scaled_rows

if TYPE_CHECKING:
    from cvxbirl.model.problem import Problem


def lifted(
    problem: "Problem",
    mdp: MDP,
    old_state: Array,
    move: Callable[[Demonstrations], Demonstrations],
    **changes: Any,
) -> "Problem":
    """The problem on a model with the same actions, and with the same weights.

    Args:
        old_state: for each new state, the old one that it stands for, or NONE for a new ending.
        move: puts trajectories into the new states.
        changes: parts of the result that the builder has made itself.
    """
    parts: dict[str, Any] = {"mdp": mdp, "feature_names": problem.feature_names}
    if "features" not in changes:
        parts["features"] = _features(problem.features, mdp, old_state)
    if problem.reward is not None:
        parts["reward"] = problem.reward[old_state]
        parts["reward"][old_state == NONE] = 0
    if problem.policy is not None:
        parts["policy"] = problem.policy[old_state]
    if problem.demos is not None:
        parts["demos"] = move(problem.demos)
    if problem.preferences is not None:
        parts["preferences"] = problem.preferences.map(move)
    return problem.replace(**parts | changes)


def _features(old: Features, mdp: MDP, old_state: Array) -> Sparse:
    """In the form that they had, so that a terminal state's still count on arrival."""
    if old.per_state:
        return scaled_rows(old.given[old_state], old_state != NONE)
    on_decision = scaled_rows(
        old.on_decision[pairs_of(old_state, mdp.n_actions)], mdp.available.ravel()
    )
    return joined(on_decision, scaled_rows(old.on_arrival[old_state], old_state != NONE))


def pairs_of(states: Array, n_actions: int) -> Array:
    """The rows of these states in an (S*A, ·) matrix."""
    return (n_actions * states[:, None] + np.arange(n_actions)).ravel()


def padded(initial: Array, size: int) -> Array:
    """Probabilities for the first states, and zeros for the rest."""
    return np.pad(initial, (0, size - len(initial)))
