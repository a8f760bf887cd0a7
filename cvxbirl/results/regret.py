"""A policy's regret under each draw, from starts that may have goals.

For weights w and starts α, the regret of π is α·V*(w) - α·V^π(w). A trip with a goal is held
against the best way to that goal, in the model with the other ends closed.
"""

from dataclasses import dataclass

import numpy as np

from cvxbirl.agents.demand import check_goals, check_routes
from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.features import Features
from cvxbirl.model.goals import arrivals, open_pairs
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, first, grouped, shares
from cvxbirl.regions.robust import regrets
from cvxbirl.results.goal_policies import Policies, policy_for_goal
from cvxbirl.results.starts import Demand


@dataclass(frozen=True, eq=False)
class _Rewards:
    weights: Array
    features: Features


def regrets_from(features: Features, weights: Array, policy: Policies, demand: Demand) -> Array:
    """(n,), the mean over the demand's trips. Each is held against the best way to its own goal."""
    mdp = features.mdp
    check_goals(mdp, demand.goals)
    total = np.zeros(len(weights))
    for goal, rows in zip(*grouped(demand.goals)):
        starts = demand.starts[rows]
        start = np.bincount(starts, shares(demand.counts)[rows], mdp.n_states)
        if goal == NONE:
            chances = policy_for_goal(mdp, policy, goal, mdp.ends)
            total += regrets(_Rewards(weights, features), chances, start)
            continue
        pairs = open_pairs(mdp, goal)
        has_route = arrivals(mdp, goal)[starts] | pairs[starts].any(axis=1)
        check_routes(mdp, starts, demand.goals[rows], has_route)
        bound = Features(mdp.restricted(pairs), features.matrix, False, features.names)
        chances = _within(bound.mdp, mdp, policy, start, goal)
        total += regrets(_Rewards(weights, bound), chances, start)
    return total


def _within(bound: MDP, mdp: MDP, policy: Policies, start: Array, goal: int) -> Array:
    """The policy on the model that is bound for the goal. It must keep to it wherever it goes."""
    chances = policy_for_goal(mdp, policy, goal, bound.ends)
    reached = graph.reached(bound.transitions, chances * bound.available, start > 0) & ~bound.ends
    astray = (chances > 0) & reached[:, None] & ~bound.available
    if astray.any():
        raise InputError(
            f'policy: after {mdp.name(first(astray))}, the goal "{mdp.states[goal]}" is no longer '
            "sure to be reached. Give a dict with a policy for each goal."
        )
    return np.where(reached[:, None], chances, bound.uniform_policy)
