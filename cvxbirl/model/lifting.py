"""What the builders share: a problem carried onto a model whose states refine the old ones."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import Array

if TYPE_CHECKING:
    from cvxbirl.model.problem import Problem


def lifted(
    problem: "Problem",
    mdp: MDP,
    origin: Array,
    move: Callable[[Demonstrations], Demonstrations],
    **changes: Any,
) -> "Problem":
    """The problem on a model with the same actions, and with the same weights.

    Args:
        origin: for each new state, the old one that it stands for. Any will do if it is terminal.
        move: puts trajectories into the new states.
        changes: parts of the result that the builder has made itself.
    """
    old = problem.mdp
    parts: dict[str, Any] = {"mdp": mdp, "feature_names": problem.feature_names}
    if "features" not in changes:
        rows = problem.features.matrix[pairs_of(origin, old.n_actions)]
        parts["features"] = sp.diags_array(1.0 * mdp.available.ravel()) @ rows
    if problem.reward is not None:
        parts["reward"] = pair_reward(old, problem.reward)[origin]
    if problem.policy is not None:
        parts["policy"] = problem.policy[origin]
    if problem.demos is not None:
        parts["demos"] = move(problem.demos)
    if problem.preferences is not None:
        parts["preferences"] = problem.preferences.map(move)
    return problem.replace(**parts | changes)


def pairs_of(states: Array, n_actions: int) -> Array:
    """The rows of these states in an (S*A, ·) matrix."""
    return (n_actions * states[:, None] + np.arange(n_actions)).ravel()


def padded(initial: Array, size: int) -> Array:
    """Probabilities for the first states, and zeros for the rest."""
    return np.pad(initial, (0, size - len(initial)))
