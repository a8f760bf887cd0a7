"""How often a fitted reward has nothing to say about a choice that the expert made.

A choice is a tie if all open actions have the same Q, to within the agent's resolution. Twins,
which are actions with the same features and transitions, tie under any weights, and count as one.
"""

from dataclasses import replace

import numpy as np

from cvxbirl.agents.base import Behaviour
from cvxbirl.agents.optimal import SOLVER_NOISE
from cvxbirl.likelihoods.objectives import Point
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.results.setting import Setting


def share_of_ties(
    problem: Problem, setting: Setting, behaviour: Behaviour, point: Point | None, weights: Array
) -> float:
    """Of the demonstrated choices, forced moves and twins aside, at which all actions tie.

    `behaviour` is the setting's with every terminal state open.
    """
    demos = problem.demos
    if demos is None and problem.policy is None:  # only preferences
        return 0.0
    coarsest = np.inf
    if problem.has_outliers:  # an agent's own resolution follows its widest lead, which they set
        coarsest = SOLVER_NOISE * np.abs(problem.trimmed_features.reward(weights)).max()
    if demos is None or not problem.has_goals:
        counts = problem.counts @ np.ones(problem.mdp.n_actions)
        states = np.flatnonzero(counts)
        counts = counts[states]
        tied = _tied(problem, behaviour, states, coarsest)
    else:
        states = demos.state
        counts = demos.copies
        at_hand = point.ties if point else None
        if at_hand is not None:
            tied = at_hand
        else:
            tied = np.empty(len(states), bool)
            for rows, bound in setting.by_goal(demos):
                tied[rows] = _tied(problem, bound, states[rows], coarsest)
    if not tied.any():
        return 0.0
    choices = counts * _has_choice(problem, states, problem.mdp.available[states])
    return float(choices @ tied / choices.sum()) if choices.any() else 0.0


def _tied(problem: Problem, behaviour: Behaviour, states: Array, coarsest: float) -> Array:
    """The mask of these states that have a real choice, at which all open actions tie."""
    behaviour = replace(behaviour, resolution=min(behaviour.resolution, coarsest))
    is_open = behaviour.q[states] > -np.inf
    tied = behaviour.ties(states) & (is_open.sum(axis=1) > 1)
    return tied & _has_choice(problem, states, is_open) if tied.any() else tied


def _has_choice(problem: Problem, states: Array, is_open: Array) -> Array:
    """The mask of these states whose open actions are not all twins."""
    groups = problem.features.twins[states]
    return np.where(is_open, groups, -1).max(axis=1) > np.where(is_open, groups, np.inf).min(axis=1)
