"""Rewards and weights on one scale, so that different methods' can be read side by side.

Two things differ between methods without a difference in behaviour: the size of the reward, and
whatever no behaviour can reveal, such as a constant added where nothing ends.
"""

import numpy as np

from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import Array
from cvxbirl.results.fit import Fit


def normalised_reward(mdp: MDP, reward: Array) -> Array:
    """An (S, A) reward with a root mean square of 1, and a mean of 0 if nothing ends."""
    shown = reward if mdp.ends.any() else (reward - reward[mdp.available].mean()) * mdp.available
    size = _size(mdp, shown)
    return shown / size if size > rounding.OF_AN_OPTIMUM * _size(mdp, reward) else 0 * shown


def normalised_weights(problem: Problem, fit: Fit) -> tuple[Array, Array]:
    """The weights and their standard errors, in units of the reward's size.

    Of all weights that give the fit's behaviour, these have the smallest reward, or among
    features that repeat each other the smallest weights. NaN stands for no standard error.
    """
    features = problem.features
    directions = fit.unidentified.T
    weights = fit.weights
    if directions.size:
        ridge = rounding.OF_AN_OPTIMUM * features.sizes
        moved = np.vstack([features.matrix @ directions, ridge[:, None] * directions])
        current = np.append(features.matrix @ weights, ridge * weights)
        weights = weights - directions @ np.linalg.lstsq(moved, current)[0]
    reward = features.reward(weights)
    unit = normalised_reward(problem.mdp, reward)
    errors = np.full(len(weights), np.nan)
    if not unit.any() or _size(problem.mdp, reward) <= rounding.OF_AN_OPTIMUM * _size(
        problem.mdp, fit.reward
    ):
        return np.zeros(len(weights)), errors
    if fit.standard_errors is not None:
        errors = np.where(directions.any(axis=1), np.nan, fit.standard_errors)
    size = np.vdot(unit, reward) / np.vdot(unit, unit)
    return weights / size, errors / size


def _size(mdp: MDP, reward: Array) -> float:
    return float(np.sqrt(np.mean(reward[mdp.available] ** 2)))
