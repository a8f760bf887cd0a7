"""The expert's occupancy x, (S, A), which gives its value under any reward: V^E = x·R.

Each function takes a problem without goals; for one with goals, pass `problem.stacked`.
"""

from cvxbirl.model.policies import never_ending, require_ending
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.planning.linear import Resolvent


def sampled_occupancy(problem: Problem) -> Array:
    """The trajectories' mean discounted visits, as in the paper. A cut one misses its tail."""
    mdp, demos = problem.mdp, problem.demos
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
    """The demonstrated frequencies, (S, A), and a uniform choice in states with no decision.

    At discount 1 a record may stop inside a loop. Each state from which the frequencies would
    never end then gets one more decision, shared evenly among its actions.
    """
    mdp, counts = problem.mdp, problem.counts
    if problem.demos is None:
        require_ending(mdp, counts)
    counts = counts + ~counts.any(axis=1, keepdims=True) * mdp.uniform_policy
    return shares(counts + never_ending(mdp, counts)[:, None] * mdp.uniform_policy)
