"""A policy for each goal, in any form that users give.

A trip that is bound for one goal needs that goal's own policy. Users give one table for all goals,
a dict by goal, or a function of the goal. Inside the package there is one form: a dict from a
goal's index, or NONE, to (S, A) probabilities, as the agent `Mixed` holds it.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy
from cvxbirl.numerics.arrays import NONE, Array

Policies: TypeAlias = (
    ArrayLike | Mapping[int | str | None, ArrayLike] | Callable[[int | None], ArrayLike]
)


def policy_for_goal(mdp: MDP, policies: Policies, goal: int, stranded: Array) -> Array:
    """The checked (S, A) probabilities for one goal, or for NONE.

    Args:
        policies: (S,) actions or (S, A) probabilities; a dict of them by a goal's index or label;
            or a function of its index. In the last two, None stands for no goal.
        stranded: (S,), the states that cannot reach the goal. A table may hold any filler there.
    """
    table = floats(_table(mdp, policies, goal), "policy (Python takes action indices, not labels)")
    if table.shape == (mdp.n_states,):
        table[stranded] = mdp.available.argmax(axis=1)[stranded]
    elif table.shape == mdp.shape:
        table = np.where(stranded[:, None], mdp.uniform_policy, table)
    return checked_policy(mdp, table)


def _table(mdp: MDP, policies: Policies, goal: int) -> ArrayLike:
    """The user's own table for this goal, not yet checked."""
    if callable(policies):
        return policies(None if goal == NONE else goal)
    if not isinstance(policies, Mapping):
        return policies
    keys = (None, NONE) if goal == NONE else (goal, mdp.states[goal])
    for key in keys:
        if key in policies:
            return policies[key]
    name = "None, for the trips with no goal" if goal == NONE else f'the goal "{keys[1]}"'
    raise InputError(f"policy: the dict has no entry for {name}. Add one.")
