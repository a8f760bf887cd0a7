"""Optimal values and policies: V*(s) = max_a R(s,a) + γ T(s,a)·V*.

Policy iteration, with Bellman sweeps between evaluations. A discounted model first runs it with
rough evaluations, which is enough when the caller gives a tolerance.

At discount 1, `optimise` finds the best of the policies that end: iteration starts from one, and
leaves an action only for a strict gain, so a free loop never displaces the exit that it ties
with. `best_total` also considers those that stay for ever, as the model's `endless` says. A
large model is first tried block by block, as in `blocks`.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from cvxbirl import switches
from cvxbirl.errors import InputError, SolverError, UnboundedError, needs_memory
from cvxbirl.model import graph
from cvxbirl.model.checks import positive
from cvxbirl.model.endless import HOW_TO_SAY, may_stay, staying_pairs, widened, with_stop
from cvxbirl.model.mdp import MDP
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import Array, first, largest, row_maxima
from cvxbirl.numerics.threads import one_thread
from cvxbirl.planning.bellman import Bellman, backup_rounding, bellman_operator, unavailable_pairs
from cvxbirl.planning.blocks import blocks_of, solve_by_blocks
from cvxbirl.planning.evaluation import UNDERFLOW, accurate_values
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.loops import CANCELS, cancelling_loop, keep_ending, tied_model
from cvxbirl.planning.width import backward_order, is_narrow

# An action replaces the policy's only if it gains more than this share of the state's value, since
# less may be rounding. Proofs allow ten times as much.
TIE = 1e-14
LEAST_GAIN = 100 * UNDERFLOW  # added to that margin; well above the error of an underflow
MAX_ITERATIONS = 100_000  # of policy iteration: a guard against a fault, since tens are usual
USUAL_STEPS = 1000  # the error bound's first guess at an episode's length, raised if need be
# A constant in the reward is set aside before planning if it is more than this many times the
# spread of the states' best rewards.
LARGE_CONSTANT = 100
# A loop whose rewards cancel is sought among the pairs that lose less than this share of V*.
LOOP_TIE = 1e-9
STEPS_ERROR = 0.01  # an error bound is widened by this share, for the error in counting steps

# The accuracy of the solves in inexact policy iteration: ROUGH for a usual step, and never coarser
# than ROUGHEST.
ROUGH = 0.03
ROUGHEST = 0.3
# Where states mix fast, the accuracy is instead this many times the share of the actions that
# changed. Anything from 3 to 30 does about as well.
ERROR_PER_CHANGE = 10
PROGRESS = 0.9  # an error bound counts as better if it is below this share of the best so far
MAX_STALLS = 20  # steps with no progress, after which accurate evaluations take over
BELOW_FLOOR = 0.01  # bounds often beat the worst case of rounding, so aim at this share of it

# From a policy's resolvent, its reward on states and a guess, this gives its values and the size
# that their error is relative to.
Evaluation = Callable[[Resolvent, Array, Array | None], tuple[Array, Array | float]]


@dataclass(frozen=True, eq=False)
class Plan:
    """An optimal policy and its values.

    Attributes:
        values: V*, (S,).
        policy: (S,) actions; 0 at terminal states.
        error_bound: on the distance of `values` from V*, in every state. At discount 1 it treats
            a loop that gains only rounding error as free, and is infinite if tied actions can put
            the end off for 1e13 steps.
    """

    values: Array
    policy: Array
    error_bound: float
    mdp: MDP = field(repr=False)
    reward: Array = field(repr=False)

    @cached_property
    def q(self) -> Array:
        """Q*, (S, A): minus infinity for an unavailable action, and 0 in a terminal state."""
        return q_values(self.mdp, self.reward, self.values)


@one_thread
@needs_memory("planning", "states or transitions")
def plan(mdp: MDP, reward: Any, tolerance: float | None = None) -> Plan:
    """Find an optimal policy and its values.

    Args:
        mdp: the model.
        reward: (S,), (S, A) or (S, A, S).
        tolerance: stop once `error_bound` is this small. By default the policy is optimal to
            within rounding in every state.

    Raises:
        InputError: at discount 1, if the answer depends on the model's `endless` and it has none,
            or if a loop's rewards cancel and going on for ever is not forbidden.
        UnboundedError: at discount 1, if a loop gains for ever.
    """
    reward = pair_reward(mdp, reward)
    tolerance = None if tolerance is None else positive(tolerance, "tolerance", or_zero=True)
    if mdp.discount == 1:
        values, policy, planned = best_total(mdp, reward)
        bound = _undiscounted_bound(*planned, values)
    else:
        values, policy, bound = _without_constant(mdp, reward, tolerance)
    if tolerance and bound > tolerance:
        warnings.warn(
            f"Double precision limits the error bound to {bound:.2g}, above the tolerance of "
            f"{tolerance:.2g}. `certify` gives exact bounds.",
            stacklevel=3,
        )
    return Plan(values, policy, float(bound), mdp, reward)


def _without_constant(
    mdp: MDP, reward: Array, tolerance: float | None
) -> tuple[Array, Array, float]:
    """`optimise`, with a large constant set aside: beside it, real gains would look like ties.

    Where no episode ends, a constant adds the same to every value.
    """
    best = row_maxima(np.where(mdp.available, reward, -np.inf))
    if len(mdp.terminal) or abs(best[0]) <= LARGE_CONSTANT * np.ptp(best):
        return optimise(mdp, reward, tolerance)
    shift = best[0] / (1 - mdp.discount)
    rounding = backup_rounding(mdp) * abs(shift)
    if tolerance:
        tolerance = max(tolerance - rounding, 0)
    values, policy, bound = optimise(mdp, (reward - best[0]) * mdp.available, tolerance)
    return values + shift, policy, bound + rounding


def best_total(mdp: MDP, reward: Array) -> tuple[Array, Array, tuple[MDP, Array]]:
    """V* at discount 1, its policy, and a model and reward in which a policy that ends earns it."""
    if not may_stay(mdp) or _has_no_loop(mdp):
        values, policy, _ = optimise(mdp, reward)
        return values, policy, (mdp, reward)
    staying = np.zeros(mdp.shape, bool)
    if mdp.endless and (reward < 0).any():
        staying = staying_pairs(mdp, reward == 0)
    planned = mdp, reward
    if staying.any():
        planned = with_stop(mdp, row_maxima(staying)), widened(reward)
    values, policy, _ = optimise(*planned)
    _refuse_cancelling(mdp, reward, values)
    if not mdp.endless:
        _refuse_two_readings(mdp, reward, values, policy)
    return values, np.where(policy == mdp.n_actions, staying.argmax(axis=1), policy), planned


def _refuse_two_readings(mdp: MDP, reward: Array, values: Array, policy: Array) -> None:
    """Given the best policy that ends, refuse if staying for ever beats it beyond rounding."""
    free = (reward == 0) & (values < 0)[:, None]
    if not free.any():
        return
    staying = staying_pairs(mdp, free)
    if not staying.any():
        return
    stopping = with_stop(mdp, row_maxima(staying))
    stays = optimise(stopping, widened(reward), policy=policy)[1] == mdp.n_actions
    if stays.any():
        state = first(stays)
        raise InputError(
            f"With discount 1 the answer depends on whether a policy may go on for ever. From "
            f"{mdp.name(state * mdp.n_actions + first(staying[state]))}, one can stay for ever "
            f"for nothing, and the best that ends is worth {values[state]:.6g}. Say "
            'endless="allowed" if staying counts, as for the least chance of a crash, or '
            f'endless="forbidden" if only policies that end do, as for a route. {HOW_TO_SAY} '
            "`cvxbirl certify` also takes --endless."
        )


def _refuse_cancelling(mdp: MDP, reward: Array, values: Array) -> None:
    """Refuse a loop whose rewards cancel. Its pairs tie, and it gains once each pays a little."""
    if not (reward > 0).any() or not (reward < 0).any():
        return
    gains = q_values(mdp, reward, values) - values[:, None]
    tied = mdp.available & (gains >= -LOOP_TIE * (largest(values) + np.abs(reward)))
    tied &= (mdp.transitions @ mdp.ends == 0).reshape(mdp.shape)
    if not (reward[tied] > 0).any():
        return
    loops, _ = graph.end_components(mdp.transitions, tied)
    if not (reward[loops] > 0).any():
        return
    try:
        optimise(with_stop(mdp, ~mdp.ends, loops), widened(reward + CANCELS * np.abs(reward)))
    except UnboundedError as error:
        raise cancelling_loop(mdp, error.loop.argmax() // (mdp.n_actions + 1)) from None


def q_values(mdp: MDP, reward: Array, values: Array) -> Array:
    """R + γT·V, (S, A): minus infinity for an unavailable action, and 0 in a terminal state."""
    q = reward + mdp.expected(values)
    q.put(unavailable_pairs(mdp), -np.inf)
    q[mdp.terminal] = 0
    return q


def optimise(
    mdp: MDP,
    reward: Array,
    tolerance: float | None = None,
    policy: Array | None = None,
    values: Array | None = None,
) -> tuple[Array, Array, float]:
    """V*, an optimal (S,) policy and a bound on the error of the values, for an (S, A) reward.

    It checks no input, and at discount 1 its bound is infinite. A model is first solved by the
    quickest method for its size and shape. Unless that settles it, policy iteration with accurate
    values finishes the job.

    Args:
        tolerance: the error that will do. With none, the policy is optimal to within rounding.
        policy, values: a warm start, which is left unchanged.
    """
    if (
        policy is None
        and _is_large_at_discount_1(mdp)
        and blocks_of(mdp).largest > mdp.n_states / 2
    ):
        policy = _first_policy(mdp, reward)  # across a wide block, the fewest steps start it well
    if solved := _by_blocks(mdp, reward, policy):
        return *solved, np.inf
    bellman = bellman_operator(mdp, reward)
    policy = _first_policy(mdp, reward) if policy is None else policy.copy()
    if mdp.discount == 1:
        values, policy = _policy_iteration(bellman, policy, None, accurate_values)
        return values, policy, np.inf
    if mdp.n_states > switches.SMALL_MODEL and backward_order(mdp) is not None:
        values = _backward_induction(bellman, policy)
        error = _error(bellman, values, policy)
    elif _is_quick_to_factor(mdp):
        values, policy = _policy_iteration(bellman, policy, None, _plain_values)
        error = _error(bellman, values, policy) if tolerance else np.inf
    else:
        values, error = _inexact_policy_iteration(bellman, values, policy, tolerance or 0)
    if tolerance and error <= tolerance:
        return values, policy, error
    values, policy = _policy_iteration(bellman, policy, values, accurate_values)
    return values, policy, _error(bellman, values, policy)


def _is_quick_to_factor(mdp: MDP) -> bool:
    """Whether exact evaluations cost so little that rough ones would save nothing."""
    if mdp.n_states <= switches.TINY_MODEL:
        return True
    return mdp.n_states <= switches.SMALL_MODEL and is_narrow(mdp)


def _first_policy(mdp: MDP, reward: Array) -> Array:
    """The best paid actions, or at discount 1 a policy that ends."""
    if mdp.discount == 1:
        return graph.towards(mdp.transitions, mdp.available, mdp.ends).clip(0)
    paid = np.where(mdp.available, reward, -np.inf) if len(unavailable_pairs(mdp)) else reward
    return paid.argmax(axis=1)


def _is_large_at_discount_1(mdp: MDP) -> bool:
    return mdp.discount == 1 and mdp.n_states > switches.SMALL_MODEL


def _by_blocks(mdp: MDP, reward: Array, policy: Array | None = None) -> tuple[Array, Array] | None:
    """V* and its policy, for a large model at discount 1 whose blocks are quick to solve."""
    if not _is_large_at_discount_1(mdp):
        return None
    return solve_by_blocks(mdp, reward, policy, (TIE, LEAST_GAIN))


def _has_no_loop(mdp: MDP) -> bool:
    """Whether a large model is acyclic, so that every policy ends."""
    return _is_large_at_discount_1(mdp) and blocks_of(mdp).acyclic


def _backward_induction(bellman: Bellman, policy: Array) -> Array:
    """One sweep of a large acyclic model, which gives V* unless some state can stay put."""
    values = np.zeros(len(policy))
    bellman.relax(values, policy)
    return values


def _error(bellman: Bellman, values: Array, policy: Array) -> float:
    """A bound on |values - V*| in every state, from one sweep."""
    bounds = bellman.bounds(values, policy.copy())
    return bounds.error + abs(bounds.shift)


def _plain_values(resolvent: Resolvent, reward: Array, _: Array | None) -> tuple[Array, float]:
    """One direct solve, whose error grows with the largest value and the horizon."""
    values = resolvent.solve(reward)
    return values, largest(values) / (1 - resolvent.mdp.discount)


def _policy_iteration(
    bellman: Bellman, policy: Array, guess: Array | None, evaluate: Evaluation
) -> tuple[Array, Array]:
    """The values and the policy, once no action improves on it by more than rounding.

    It also stops if a policy comes round again, which only rounding can cause.
    """
    mdp = bellman.mdp
    seen = set()
    resolvent = Resolvent(mdp, policy)
    for _ in range(MAX_ITERATIONS):
        values, size = evaluate(resolvent, resolvent.average(bellman.reward.ravel()), guess)
        better = policy.copy()
        guess = values.copy()
        margin = TIE * size + LEAST_GAIN
        bellman.relax(guess, better, margin)
        if np.array_equal(better, policy):
            return values, policy
        bellman.relax(guess, better, margin)  # sweeps cost much less than evaluations
        if mdp.discount == 1:
            keep_ending(mdp, bellman.reward, better, policy)
        seen.add(hash(policy.tobytes()))
        if hash(better.tobytes()) in seen:
            return values, policy
        policy = better
        resolvent = resolvent.switched(policy)
    raise SolverError(f"Policy iteration did not settle in {MAX_ITERATIONS:,} steps.")


def _undiscounted_bound(mdp: MDP, reward: Array, values: Array) -> float:
    """A bound on |values - V*| at discount 1.

    It is the largest residual times the longest run of tied actions, free loops not counted. An
    action counts as tied if it loses less than a threshold. The bound holds once it is below that
    threshold, since no other action can then make up its loss.
    """
    gains = q_values(mdp, reward, values) - values[:, None]
    residual = largest(row_maxima(gains)) + backup_rounding(mdp) * largest(values)
    if _has_no_loop(mdp):  # then the longest run of any actions will do
        return residual * optimise(mdp, 1.0 * mdp.available)[0].max() * (1 + STEPS_ERROR)
    threshold = USUAL_STEPS * residual
    while True:
        try:
            steps = _longest_run(mdp, gains >= -threshold)
        except SolverError:  # tied actions can put the end off all but for ever
            return np.inf
        if residual * steps <= threshold:
            return residual * steps * (1 + STEPS_ERROR)
        threshold = 4 * residual * steps  # with room for the steps that further ties will add


def _longest_run(mdp: MDP, pairs: Array) -> float:
    """The most steps that a policy of the masked pairs can expect to take, free loops aside."""
    if solved := _by_blocks(mdp, np.where(pairs, 1.0, -np.inf)):  # it gives up at a free loop
        return solved[0].max()
    tied, cost, free = tied_model(mdp, pairs)
    steps = optimise(tied, cost)[0].max()
    # Steps within loops were not counted, so allow one for each state.
    return steps + mdp.n_states if free.any() else steps


def _inexact_policy_iteration(
    bellman: Bellman, values: Array | None, policy: Array, tolerance: float
) -> tuple[Array, float]:
    """Values and their error bound, once that meets the tolerance or stops falling.

    Policy iteration is Newton's method on BV = V. While the policy is still changing, a rough solve
    for each step is as good as an exact one. `policy` is improved in place.
    """
    mdp = bellman.mdp
    resolvent = Resolvent(mdp, policy.copy())
    values = _first_values(bellman, resolvent, policy) if values is None else values.copy()
    best = np.inf
    stalls = 0
    while True:
        residual, shift, error = bellman.bounds(values, policy, resolvent)
        # Rounding alone may keep the error bound at this floor, so no stall below it is waited out.
        floor = 4 * backup_rounding(mdp) * largest(values) / (1 - mdp.discount)
        target = max(tolerance, BELOW_FLOOR * floor)
        if error < PROGRESS * best:
            best = error
            stalls = 0
        else:
            stalls += 1
        patience = MAX_STALLS if error > floor else 0
        if error <= target or stalls > patience:
            return (values + shift) * ~mdp.ends, error
        accuracy = ROUGH
        if resolvent.mixes:  # the fewer actions change, the more a step is worth solving well
            accuracy = ERROR_PER_CHANGE * np.count_nonzero(policy != resolvent.policy) / len(policy)
        accuracy = min(ROUGHEST, max(accuracy, target / error / 2))
        resolvent = resolvent.switched(policy)
        step = resolvent.extrapolate(residual, accuracy * np.ptp(residual))
        values += resolvent.solve(residual, accuracy=accuracy) if step is None else step
        if not resolvent.mixes:
            values[mdp.terminal] = 0
            bellman.relax(values, policy)


def _first_values(bellman: Bellman, resolvent: Resolvent, policy: Array) -> Array:
    """Rough values to start from: the policy's own, if its states mix fast."""
    earned = resolvent.average(bellman.reward.ravel())
    values = resolvent.extrapolate(earned, ROUGH * np.ptp(earned))
    if values is None:
        # Where states mix slowly, a fair guess is that each keeps earning what it earns now.
        values = earned / (1 - bellman.mdp.discount)
        bellman.relax(values, policy)
    return values
