"""Soft-optimal behaviour: V(s) = log Σ_a exp(R(s,a) + γ T(s,a)·V), by Newton's method.

The Jacobian of the right side is γT^π for the softmax policy π, so a Newton step is one solve with
that policy's resolvent. An earlier policy's serves for as long as the residual falls fast.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from cvxbirl import switches
from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, largest, row_maxima
from cvxbirl.planning.hard import optimise, q_values
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.width import backward_order

MAX_STEPS = 1e9  # at discount 1, longer episodes cannot be told from endless ones
STEPS_ACCURACY = 1e-6  # of the solve that counts those steps
# The limit on Newton steps, of which tens are usual. A discounted model is sure to converge, and
# gets one more for each state.
MAX_ITERATIONS = 200
# The values have settled once the residual is below the first of these, which is in log-odds, plus
# the second times the largest value, which allows for rounding.
ABSOLUTE_RESIDUAL = 1e-11
RELATIVE_RESIDUAL = 2e-14
# An earlier resolvent is kept while the residual is below NEARBY, falls by the factor FAST_DECREASE
# at each step, and has risen at most MAX_SETBACKS times.
NEARBY = 0.1
FAST_DECREASE = 4
MAX_SETBACKS = 2
# The range of the accuracy of a rough step's solve. Past the finest, a further step is cheaper than
# more digits.
FINEST = 1e-3
COARSEST = 0.03
# The horizon magnifies a rough step's error. So steps have this accuracy at discount 1, and once
# the residual has risen more than ROUGH_SETBACKS times. Such steps are policy iteration, which
# always converges.
EXACT = 1e-10
ROUGH_SETBACKS = 5


@dataclass(frozen=True, eq=False)
class SoftPlan:
    """Soft values, Q = R + γT·V, and the policy softmax(Q)."""

    values: Array  # (S,)
    q: Array  # (S, A)
    policy: Array  # (S, A)


def softmax(q: Array) -> tuple[Array, Array]:
    """Each row's softmax and log-sum-exp. Minus infinity has probability 0."""
    top = row_maxima(q)
    odds = np.exp(q - top[:, None])
    total = odds @ np.ones(q.shape[1])
    odds /= total[:, None]
    return odds, top + np.log(total)


def soft_plan(
    mdp: MDP, reward: Array, guess: Array | None = None, near: Resolvent | None = None
) -> SoftPlan:
    """Solve the soft Bellman equation at temperature 1, for an (S, A) reward.

    `near` belongs to a similar policy. The call may factor it, and changes it in no other way.
    """
    if near is not None:
        near = near.borrowed()
    if mdp.n_states > switches.SMALL_MODEL and (order := backward_order(mdp)) is not None:
        guess = _backward_induction(mdp, reward, order, guess)
    if mdp.discount < 1:
        return _newton(mdp, reward, np.zeros(mdp.n_states) if guess is None else guess, near)
    if guess is not None:
        with suppress(UnboundedError):  # a poor guess can give a policy that all but never ends
            return _newton(mdp, reward, guess, near)
    return _newton(mdp, reward, optimise(mdp, reward)[0], near)


def _backward_induction(mdp: MDP, reward: Array, order: Array, guess: Array | None) -> Array:
    """The soft values of an acyclic model. Only a state that can stay put relies on the guess."""
    from cvxbirl.numerics.compiling import raw
    from cvxbirl.planning.kernels import soft_sweep

    values = np.zeros(mdp.n_states) if guess is None else np.array(guess, float)
    reward = np.require(reward, float, ["C", "W"])
    soft_sweep(raw(mdp.transitions), reward, mdp.discount, order, values)
    return values


def _newton(mdp: MDP, reward: Array, values: Array, resolvent: Resolvent | None) -> SoftPlan:
    """The plan, by Newton steps from these values. `resolvent` is a similar policy's, if any."""
    undiscounted = mdp.discount == 1
    last_size = np.inf
    setbacks = 0
    limit = MAX_ITERATIONS if undiscounted else MAX_ITERATIONS + mdp.n_states
    for _ in range(limit):
        plan = _backup(mdp, reward, values)
        residual = plan.values - values
        size = largest(residual)
        tolerance = ABSOLUTE_RESIDUAL + RELATIVE_RESIDUAL * largest(values)
        if size > last_size:
            setbacks += 1
        slow = size > min(NEARBY, last_size / FAST_DECREASE) or setbacks > MAX_SETBACKS
        if resolvent is None or undiscounted or (slow and size > tolerance):
            resolvent = Resolvent(mdp, plan.policy, resolvent.factoriser if resolvent else None)
        if undiscounted:
            _require_finite(resolvent, values)
        if size <= tolerance:
            return plan
        exact = undiscounted or setbacks > ROUGH_SETBACKS
        accuracy = EXACT if exact else _accuracy(size, tolerance)
        values = values + resolvent.solve(residual, accuracy=accuracy)
        last_size = size
    raise SolverError("The soft values did not settle. Rescale the reward, or lower the discount.")


def _backup(mdp: MDP, reward: Array, values: Array) -> SoftPlan:
    """One soft Bellman backup of the values, with its Q-values and its policy."""
    q = q_values(mdp, reward, values)
    policy, backed_up = softmax(q)
    policy[mdp.terminal] = 0
    backed_up[mdp.terminal] = 0
    return SoftPlan(backed_up, q, policy)


def _accuracy(residual: float, tolerance: float) -> float:
    """The accuracy that a rough step's solve needs.

    A Newton step squares the residual at best, and the last need only pass the tolerance.
    """
    return max(min(COARSEST, residual), FINEST, tolerance / residual / 5)


def _require_finite(resolvent: Resolvent, values: Array) -> None:
    """Refuse a policy that all but never ends: some loop's entropy then outweighs its cost."""
    mdp = resolvent.mdp
    with suppress(SolverError):
        steps = resolvent.steps(STEPS_ACCURACY)
        if steps.min() > 0 and steps.max() < MAX_STEPS:
            return
        values = np.abs(steps)
    raise divergence(mdp, int(np.where(mdp.ends, -np.inf, values).argmax()))


def divergence(mdp: MDP, state: int) -> UnboundedError:
    """The error for soft values that diverge at this state."""
    return UnboundedError(
        f'With discount 1 the soft values diverge at state "{mdp.states[state]}": its loops cost '
        "less than the entropy that they earn. Raise the cost of a step, or use a discount below 1."
    )
