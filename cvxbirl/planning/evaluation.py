"""What one policy is worth, and where it spends its time.

    V^π = (I - γT^π)⁻¹ R^π,    visits = start·(I - γT^π)⁻¹.

One solve is accurate only beside the largest value. `accurate_values` refines it until each state's
value is accurate beside its own size, which policy iteration needs to tell a small gain from a tie.
"""

from typing import Any

import numpy as np

from cvxbirl.errors import SolverError, needs_memory
from cvxbirl.model import graph
from cvxbirl.model.checks import floats
from cvxbirl.model.endless import stopped, widened, with_stop
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy, ending_policy
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import EPSILON, Array, entry_rows, first, shares
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.long_run import long_run
from cvxbirl.planning.loops import CANCELS, cancelling_loop, gaining_loop

UNDERFLOW = 1e-295  # a residual below this has lost its relative accuracy
MAX_STEPS = 1e13  # in an episode; past it, rounding leaves a value fewer than three digits
STEPS_ACCURACY = 1e-3  # of the solve that counts those steps
CORRECTION = 1e-6  # the accuracy asked of each step of iterative refinement
MAX_CORRECTIONS = 60  # enough, at six digits each, for values that span all of a float's range
# Most steps of refinement correct only the residuals that are too large. One step in this many
# corrects them all.
FULL_CORRECTION = 4


@needs_memory("evaluating a policy", "states or transitions")
def evaluate(mdp: MDP, reward: Any, policy: Any) -> Array:
    """The expected discounted return of a policy from each state.

    Args:
        mdp: the model.
        reward: (S,), (S, A) or (S, A, S).
        policy: (S,) action indices, or (S, A) probabilities.

    Returns:
        V^π, (S,). Terminal states are worth 0. At discount 1 the policy must end, unless the
        model says `endless="allowed"`. It is then worth 0 where it will never earn again, and
        minus infinity where it may pay for ever.
    """
    reward = pair_reward(mdp, reward)
    if mdp.discount == 1 and mdp.endless == "allowed":
        return _totals(mdp, reward, shares(checked_policy(mdp, policy)))
    return _values(mdp, reward, ending_policy(mdp, policy))


def _values(mdp: MDP, reward: Array, policy: Array) -> Array:
    """V^π, for a policy that ends or is discounted."""
    resolvent = Resolvent(mdp, policy)
    return accurate_values(resolvent, resolvent.average(reward.ravel()))[0]


def _totals(mdp: MDP, reward: Array, policy: Array) -> Array:
    """The values at discount 1 of an (S, A) policy that need not end."""
    chain = graph.moves(mdp.transitions, policy)
    component, closed = graph.closed_classes(chain)
    looping = closed & ~mdp.ends
    if not looping.any():
        return _values(mdp, reward, policy)
    earned = reward * (policy > 0) * looping[:, None]
    if (earned > 0).any():
        earners = (earned > 0).any(axis=1)
        _require_losses(mdp, reward, long_run(mdp, policy, 1.0 * earners), component)
    paying = graph.reaching(chain, earned.any(axis=1))
    stops = looping | paying
    values = _values(with_stop(mdp, stops), widened(reward), stopped(policy, stops))
    return np.where(paying, -np.inf, values)


def _require_losses(mdp: MDP, reward: Array, time: Array, component: Array) -> None:
    """Refuse a loop that gains or cancels, given the (S, A) long-run time spent in the loops."""
    means = np.bincount(component, (time * reward).sum(axis=1))
    sizes = np.bincount(component, (time * np.abs(reward)).sum(axis=1))
    wrong = means > -CANCELS * sizes
    if not wrong.any():
        return
    loop = first(wrong)
    if means[loop] < CANCELS * sizes[loop]:
        raise cancelling_loop(mdp, first(component == loop))
    time = time * (component == loop)[:, None]
    raise gaining_loop(mdp, time / time.sum(), means[loop] / time.sum())


@needs_memory("counting a policy's visits", "states or transitions")
def occupancy(mdp: MDP, policy: Any, start: Any = None) -> Array:
    """The expected discounted visits of a policy to each state and action.

    Args:
        mdp: the model.
        policy: (S,) action indices, or (S, A) probabilities.
        start: (S,) probabilities of the first state. By default, the model's `initial`.

    Returns:
        The visits, (S, A).
    """
    start = mdp.start if start is None else mdp.replace(initial=floats(start, "start")).start
    return np.maximum(Resolvent(mdp, ending_policy(mdp, policy)).occupancy(start), 0)


def advantages(resolvent: Resolvent, reward: Array) -> Array:
    """Q^π - V^π, (S, A), with zeros at unavailable pairs."""
    mdp = resolvent.mdp
    values = resolvent.values(reward)
    return (reward + mdp.expected(values) - values[:, None]) * mdp.available


def uniform_advantages(mdp: MDP, reward: Array) -> Array:
    """Advantages under the uniform policy; all zero if actions tie within a solver's error."""
    gains = advantages(Resolvent(mdp, mdp.uniform_policy), reward)
    if np.abs(gains).max() <= rounding.OF_AN_OPTIMUM * np.abs(reward).max():
        return np.zeros(gains.shape)
    return gains


def accurate_values(
    resolvent: Resolvent, reward: Array, guess: Array | None = None
) -> tuple[Array, Array]:
    """V^π for a reward on states, and its size: the value of |reward|.

    Each value is accurate relative to its own size, however small beside the others.
    """
    mdp = resolvent.mdp
    if mdp.discount == 1:  # a small residual means little once episodes are astronomically long
        steps = resolvent.steps(STEPS_ACCURACY)
        if not 0 < steps.min() <= steps.max() < MAX_STEPS:
            raise _too_long(mdp, int(np.abs(steps).argmax()))
    if resolvent.is_direct:
        guess = None
        earning = np.ones(mdp.n_states, bool)
    else:  # iterations never reach the exact zero of a state that can earn nothing
        earning = graph.reaching(resolvent.chain, reward != 0)
    refinement = _Refinement(resolvent, earning & ~mdp.ends)
    size = refinement.refine(np.abs(reward), resolvent.solve(np.abs(reward)))
    values = resolvent.solve(reward) if guess is None else guess
    return refinement.refine(reward, values, size), size


class _Refinement:
    """Iterative refinement, until the residual in each state is rounding beside its own size."""

    def __init__(self, resolvent: Resolvent, earning: Array) -> None:
        self.resolvent = resolvent
        self.earning = earning
        self.rows = entry_rows(resolvent.chain)
        # One rounding for each successor, and a few for the other terms and the solve.
        self.rounding = EPSILON * (8 + np.diff(resolvent.chain.indptr))

    def refine(self, reward: Array, values: Array, size: Array | None = None) -> Array:
        """The values, corrected until each is accurate beside its `size`.

        With no `size`, the reward is not negative and the values are their own size.
        """
        resolvent = self.resolvent
        values = values * self.earning
        for step in range(MAX_CORRECTIONS):
            residual = self._residual(reward, values)
            allowed = self.rounding * np.abs(values if size is None else size) + UNDERFLOW
            wrong = ~(np.abs(residual) <= allowed)
            # Values get one correction in any case: the horizon magnifies even a tiny residual.
            if not wrong.any() and (step > 0 or size is None):
                return values
            if resolvent.should_factor_after(step):
                resolvent.factor()
            if step % FULL_CORRECTION != 0:
                residual *= wrong  # so that the solve can see residuals far below the others
            values = (values + resolvent.solve(residual, accuracy=CORRECTION)) * self.earning
        raise _too_long(resolvent.mdp, first(wrong))

    def _residual(self, reward: Array, values: Array) -> Array:
        """R + γT^π V - V, written in differences of V.

        That ignores the rounding of each row's sum, which a discount near 1 would magnify.
        """
        mdp = self.resolvent.mdp
        chain = self.resolvent.chain
        differences = values[chain.indices] - values[self.rows]
        rise = np.bincount(self.rows, chain.data * differences, len(values))
        return reward + mdp.discount * rise - np.where(mdp.ends, 1, 1 - mdp.discount) * values


def _too_long(mdp: MDP, state: int) -> SolverError:
    return SolverError(
        f'The value of state "{mdp.states[state]}" cannot be found in double precision: '
        "episodes last too long. Use a discount further below 1."
    )
