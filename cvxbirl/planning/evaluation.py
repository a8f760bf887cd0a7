"""What one policy is worth, and where it spends its time."""

from typing import Any

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.model import graph
from cvxbirl.model.checks import floats
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import ending_policy
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import EPSILON, Array, entry_rows
from cvxbirl.planning.linear import SMALL, Resolvent
from cvxbirl.planning.width import is_narrow

UNDERFLOW = 1e-295
MAX_STEPS = 1e13


def evaluate(mdp: MDP, reward: Any, policy: Any) -> Array:
    """V^π, (S,): the expected discounted return from each state. Terminal states are worth 0."""
    resolvent = Resolvent(mdp, ending_policy(mdp, policy))
    return accurate_values(resolvent, resolvent.average(pair_reward(mdp, reward).ravel()))[0]


def occupancy(mdp: MDP, policy: Any, start: Any = None) -> Array:
    """Expected discounted visits to each pair, (S, A), from `start` or the model's `initial`."""
    start = mdp.start if start is None else mdp.replace(initial=floats(start, "start")).start
    return np.maximum(Resolvent(mdp, ending_policy(mdp, policy)).occupancy(start), 0)


def advantages(resolvent: Resolvent, reward: Array) -> Array:
    """Q^π - V^π, (S, A), with zeros at unavailable pairs."""
    mdp, values = resolvent.mdp, resolvent.values(reward)
    return (reward + mdp.expected(values) - values[:, None]) * mdp.available


def stakes(mdp: MDP, reward: Array) -> Array:
    """Advantages under the uniform policy; all zero if actions tie within a solver's error."""
    gains = advantages(Resolvent(mdp, mdp.uniform_policy), reward)
    return 0 * gains if np.abs(gains).max() <= 1e-7 * np.abs(reward).max() else gains


def accurate_values(
    resolvent: Resolvent, reward: Array, guess: Array | None = None
) -> tuple[Array, Array]:
    """V^π for a reward on states, and its size: the value of |reward|.

    Each value is accurate relative to its own size, however small beside the others.
    """
    mdp = resolvent.mdp
    if mdp.discount == 1:  # a small residual means little once episodes are astronomically long
        steps = resolvent.solve(np.ones(mdp.n_states), accuracy=1e-3)
        if not 0 < steps.min() <= steps.max() < MAX_STEPS:
            raise _too_long(mdp, int(np.abs(steps).argmax()))
    paid = reward != 0
    earning = np.ones(len(paid), bool)
    if mdp.n_states > SMALL and not paid.all():  # iterations never reach an exact zero
        earning = np.isfinite(graph.distances(resolvent.chain.T, paid))
    size = _refine(resolvent, np.abs(reward), resolvent.solve(np.abs(reward)), None, earning)
    values = resolvent.solve(reward) if guess is None else guess
    return _refine(resolvent, reward, values, size, earning), size


def _refine(
    resolvent: Resolvent, reward: Array, values: Array, size: Array | None, earning: Array
) -> Array:
    mdp, chain = resolvent.mdp, resolvent.chain
    rows = entry_rows(chain)
    noise = EPSILON * (8 + np.diff(chain.indptr))
    values = values * earning
    for attempt in range(60):
        # Written in differences, the residual ignores the rounding of each row's sum, which a
        # discount near 1 would magnify.
        rise = np.bincount(rows, chain.data * (values[chain.indices] - values[rows]), len(values))
        residual = reward + mdp.discount * rise - np.where(mdp.ends, 1, 1 - mdp.discount) * values
        wrong = ~(np.abs(residual) <= noise * np.abs(values if size is None else size) + UNDERFLOW)
        if not wrong.any() and (attempt or size is None):
            return values
        if attempt == 3 and is_narrow(mdp):
            resolvent.factor()
        # Leaving out residuals that are already rounding lets the next solve see smaller ones.
        step = resolvent.solve(residual * wrong if attempt % 4 else residual, accuracy=1e-6)
        values = (values + step) * earning * ~mdp.ends
    raise _too_long(mdp, int(wrong.argmax()))


def _too_long(mdp: MDP, state: int) -> SolverError:
    return SolverError(
        f'The value of state "{mdp.states[state]}" cannot be found in double precision: '
        "episodes last too long. Use a discount further below 1."
    )
