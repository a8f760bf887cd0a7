"""The two sides of a regret: a given policy's discounted visits, and the best policy's value."""

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy, ending_policy
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.planning.hard import optimise
from cvxbirl.planning.linear import Resolvent

STEP_COST = 1e-10  # of the reward's size: at discount 1, a solver leaves a loop gaining this much


def visits_of(mdp: MDP, policy: ArrayLike, start: Array) -> Array:
    """(S, A), from these first states. At discount 1, the policy need only end where it goes."""
    chances = shares(checked_policy(mdp, policy))
    if mdp.discount == 1:
        reached = graph.reached(mdp.transitions, chances, start > 0)
        chances = ending_policy(mdp, np.where(reached[:, None], chances, mdp.uniform_policy))
    return np.maximum(Resolvent(mdp, chances).occupancy(start), 0)


def or_else(visits: Array, fallback: Array) -> Array:
    """The policy with these (S, A) visits, and the fallback's choice in states that have none."""
    return np.where(visits.any(axis=1, keepdims=True), shares(visits), fallback)


def replan(mdp: MDP, reward: Array, size: float, last: Array | None) -> tuple[Array, Array]:
    """V* and an optimal policy, starting from the last one, for a reward with terms of this size.

    Raises:
        UnboundedError: at discount 1, if a loop gains more than a solver's error.
    """
    if mdp.discount < 1:
        return optimise(mdp, reward, None, last)[:2]
    _, policy, _ = optimise(mdp, reward - STEP_COST * size * mdp.available, None, last)
    return Resolvent(mdp, policy).values(reward), policy
