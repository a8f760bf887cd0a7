"""A policy's regret under each draw, from starts that may have goals.

For weights w and starts α, the regret of π is α·V*(w) - α·V^π(w). A trip with a goal is held
against the best way to that goal, in the model with the other ends closed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cvxbirl.agents.demand import check_goals, check_routes
from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.features import Features
from cvxbirl.model.goals import arrivals, open_pairs
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, first, grouped, shares
from cvxbirl.planning.evaluation import evaluate
from cvxbirl.regions.robust import regrets
from cvxbirl.regions.visits import or_else, visits_of
from cvxbirl.results.goal_policies import Policies, policy_for_goal
from cvxbirl.results.starts import Demand


@dataclass(frozen=True, eq=False)
class _Rewards:
    weights: Array
    features: Features


def regrets_from(features: Features, weights: Array, policy: Policies, demand: Demand) -> Array:
    """(n,), the mean over the demand's trips. Each is held against the best way to its own goal."""
    parts = _by_goal(features, policy, demand)
    each = (regrets(_Rewards(weights, own), chances, start) for own, chances, start in parts)
    return sum(each, np.zeros(len(weights)))


def hidden_regret(features: Features, weights: Array, policy: Policies, demand: Demand) -> float:
    """What the policy may also lose, under (K,) weights, by moves that the log hardly shows.

    An expert avoids such a move because it is worse than its estimate, so their errors add up.
    With U the worth of arriving in a state under the policy, σ the error of a pair's T·U and τ the
    spread of U over the policy's arrivals, each visit counts σ·min(1, σ/τ). That is a whole error
    for a pair of which nothing is known, and falls as 1/n for one that was seen n times.
    """
    total = 0.0
    for own, chances, start in _by_goal(features, policy, demand):
        mdp = own.mdp
        visits = visits_of(mdp, chances, start)
        if mdp.variation is None or not visits.any():
            continue
        values = evaluate(mdp, own.reward(weights), or_else(visits, mdp.uniform_policy))
        worth = mdp.discount * (values + features.on_arrival @ weights)
        errors = np.linalg.norm(mdp.variation.expectations(worth), axis=1)
        spread = np.sqrt(np.cov(worth, aweights=visits.ravel() @ mdp.transitions, ddof=0))
        total += visits.ravel() @ (errors * np.minimum(1, errors / (spread or 1)))
    return float(total)


def _by_goal(
    features: Features, policy: Policies, demand: Demand
) -> Iterator[tuple[Features, Array, Array]]:
    """For each goal: the features on the model bound for it, the policy, and the trips' shares."""
    mdp = features.mdp
    check_goals(mdp, demand.goals)
    for goal, rows in zip(*grouped(demand.goals)):
        starts = demand.starts[rows]
        start = np.bincount(starts, shares(demand.counts)[rows], mdp.n_states)
        if goal == NONE:
            yield features, policy_for_goal(mdp, policy, goal, mdp.ends), start
            continue
        pairs = open_pairs(mdp, goal)
        has_route = arrivals(mdp, goal)[starts] | pairs[starts].any(axis=1)
        check_routes(mdp, starts, demand.goals[rows], has_route)
        bound = Features(mdp.restricted(pairs), features.matrix, False, features.names)
        yield bound, _within(bound.mdp, mdp, policy, start, goal), start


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
