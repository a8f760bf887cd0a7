"""The two sides of a regret: the best policy's value, and a given policy's or the expert's.

A policy's discounted visits x, (S, A), give its value under any reward: α·V^π = x·R. The expert's
are estimated in three ways, each from a problem without goals; with goals, pass `problem.stacked`.
"""

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy, ending_policy, never_ending, require_ending
from cvxbirl.model.problem import Problem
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


def sampled_occupancy(problem: Problem) -> Array:
    """The trajectories' mean discounted visits, as in the paper. A cut one misses its tail."""
    mdp = problem.mdp
    demos = problem.demos
    if demos is None:
        return completed_occupancy(problem)
    elapsed = demos.step - demos.step[demos.firsts][demos.trajectory]
    return demos.counts(mdp, mdp.discount**elapsed / demos.weights.sum())


def completed_occupancy(problem: Problem) -> Array:
    """The discounted visits of `completed_policy` from `problem.start`.

    They meet the flow equations, so V^E <= α·V* for every reward.
    """
    return Resolvent(problem.mdp, completed_policy(problem)).occupancy(problem.start).clip(0)


def completed_policy(problem: Problem) -> Array:
    """The demonstrated frequencies, (S, A), and `random_policy` in states with no decision.

    At discount 1 a record may stop inside a loop. Each state from which the frequencies would
    never end then gets one more decision, shared evenly among its actions.
    """
    mdp = problem.mdp
    counts = problem.counts
    if problem.demos is None:
        require_ending(mdp, counts)
    random = random_policy(problem)
    counts = counts + ~counts.any(axis=1, keepdims=True) * random
    return shares(counts + never_ending(mdp, counts)[:, None] * random)


def random_policy(problem: Problem) -> Array:
    """Uniform over the actions, less those that carry a feature's outlier, as if they were closed.

    Otherwise one such action, priced at 9999, would swamp any mean over random actions.
    """
    mdp = problem.mdp
    if not problem.has_outliers:
        return mdp.uniform_policy
    excess = abs(problem.features.matrix - problem.trimmed_features.matrix).sum(axis=1)
    ordinary = mdp.available & ((excess == 0).reshape(mdp.shape) | (problem.counts > 0))
    # A state needs some action and, at discount 1, a way to end.
    stuck = ~ordinary.any(axis=1)
    if mdp.discount == 1:
        stuck = ~graph.reaching(graph.moves(mdp.transitions, ordinary), mdp.ends)
    return shares(1.0 * np.where(stuck[:, None], mdp.available, ordinary))


def seen_occupancy(problem: Problem) -> tuple[Array, Array]:
    """The demonstrated frequencies' discounted visits, until they first leave what is known.

    The expert's choice is known where it was seen, and where there is only one action. At discount
    1 a record may stop inside a loop. The frequencies there would never end, so they are not known.

    Returns:
        The visits, (S, A), and the (S,) mask of the states that they stop in.
    """
    mdp = problem.mdp
    counts = problem.counts
    is_forced = mdp.available.sum(axis=1, keepdims=True) == 1
    policy = shares(counts + is_forced * mdp.available)
    unknown = ~policy.any(axis=1) & ~mdp.ends
    if mdp.discount == 1:
        lost = np.isinf(graph.steps_to(mdp.transitions, policy, mdp.ends | unknown))
        looping, _ = graph.end_components(mdp.transitions, (policy > 0) & lost[:, None])
        unknown |= looping.any(axis=1)
    policy[unknown] = 0
    stops = unknown & graph.reached(mdp.transitions, policy * mdp.discount, problem.start > 0)
    if not stops.any():
        return completed_occupancy(problem), stops
    if not policy.any():
        return policy, stops
    stopped = mdp.replace(terminal=mdp.ends | unknown)
    return Resolvent(stopped, policy).occupancy(problem.start).clip(0), stops
