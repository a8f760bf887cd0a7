"""A policy's regret under each draw, from starts that may have goals."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.agents.demand import check_goals, check_routes, rows_by_goal
from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.checks import floats
from cvxbirl.model.demonstrations import NONE
from cvxbirl.model.features import Features
from cvxbirl.model.goals import arrivals, open_pairs
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy
from cvxbirl.numerics.arrays import Array, first, shares
from cvxbirl.regions.robust import regrets
from cvxbirl.results.starts import Demand

Policies: TypeAlias = ArrayLike | Mapping[int | str | None, ArrayLike]


@dataclass(frozen=True, eq=False)
class _Rewards:
    weights: Array
    features: Features


def regrets_from(features: Features, weights: Array, policy: Policies, demand: Demand) -> Array:
    """(n,), the mean over the demand's trips. Each is held against the best way to its own goal."""
    mdp, total = features.mdp, np.zeros(len(weights))
    check_goals(mdp, demand.goals)
    for goal, rows in zip(*rows_by_goal(demand.goals)):
        starts, own, choices = demand.starts[rows], features, _for_goal(mdp, policy, goal)
        start = np.bincount(starts, shares(demand.counts)[rows], mdp.n_states)
        if goal != NONE:
            pairs = open_pairs(mdp, goal)
            has_route = arrivals(mdp, goal)[starts] | pairs[starts].any(axis=1)
            check_routes(mdp, starts, demand.goals[rows], has_route)
            own = Features(mdp.restricted(pairs), features.matrix, False, features.names)
            choices = _within(own.mdp, mdp, choices, start, goal)
        total += regrets(_Rewards(weights, own), choices, start)
    return total


def _for_goal(mdp: MDP, policy: Policies, goal: int) -> ArrayLike:
    """A dict may name a goal by its index or its label."""
    if not isinstance(policy, Mapping):
        return policy
    keys = (None, NONE) if goal == NONE else (goal, mdp.states[goal])
    for key in keys:
        if key in policy:
            return policy[key]
    name = "None, for the trips with no goal" if goal == NONE else f'the goal "{keys[1]}"'
    raise InputError(f"policy: the dict has no entry for {name}. Add one, or give `start`.")


def _within(bound: MDP, mdp: MDP, policy: ArrayLike, start: Array, goal: int) -> Array:
    """The policy on the model that is bound for the goal. It must keep to it wherever it goes."""
    given = floats(policy, "policy")
    # Where the goal is out of reach, a policy may hold any filler.
    if given.shape == (mdp.n_states,):
        given[bound.ends] = mdp.available.argmax(axis=1)[bound.ends]
    elif given.shape == mdp.shape:
        given[bound.ends] = mdp.uniform_policy[bound.ends]
    chances = checked_policy(mdp, given)
    reached = graph.reached(bound.transitions, chances * bound.available, start > 0) & ~bound.ends
    if (astray := (chances > 0) & reached[:, None] & ~bound.available).any():
        raise InputError(
            f'policy: after {mdp.name(first(astray))}, the goal "{mdp.states[goal]}" is no longer '
            "sure to be reached. Give a dict with a policy for each goal."
        )
    return np.where(reached[:, None], chances, bound.uniform_policy)
