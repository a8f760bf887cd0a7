"""Soft-optimal behaviour: V(s) = log Σ_a exp(R(s,a) + γ T(s,a)·V), by Newton's method."""

from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np

from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.factor import Factoriser
from cvxbirl.planning.hard import optimise, q_values
from cvxbirl.planning.linear import Resolvent

MAX_STEPS = 1e9  # at discount 1, longer episodes cannot be told from endless ones


@dataclass(frozen=True, eq=False)
class SoftPlan:
    values: Array  # (S,)
    q: Array  # (S, A)
    policy: Array  # (S, A)


def softmax(q: Array) -> tuple[Array, Array]:
    """Each row's softmax and log-sum-exp. Minus infinity has probability 0."""
    # numpy is slow to reduce along a short last axis.
    top = reduce(np.maximum, q.T) if q.shape[1] <= 16 else q.max(axis=1)
    odds = np.exp(q - top[:, None])
    total = odds @ np.ones(q.shape[1])
    odds /= total[:, None]
    return odds, top + np.log(total)


def soft_plan(
    mdp: MDP, reward: Array, guess: Array | None = None, near: Resolvent | None = None
) -> SoftPlan:
    """Solve the soft Bellman equation at temperature 1, for an (S, A) reward.

    `near` belongs to a similar policy. Its factors serve for as long as they converge fast.
    """
    if mdp.discount < 1:
        return _newton(mdp, reward, np.zeros(mdp.n_states) if guess is None else guess, near)
    if guess is not None:
        with suppress(UnboundedError):  # a poor guess can give a policy that all but never ends
            return _newton(mdp, reward, guess, near)
    return _newton(mdp, reward, optimise(mdp, reward)[0], near)


def _newton(mdp: MDP, reward: Array, values: Array, resolvent: Resolvent | None) -> SoftPlan:
    undiscounted, factoriser = (
        mdp.discount == 1,
        resolvent.factoriser if resolvent else Factoriser(),
    )
    before, setbacks = np.inf, 0
    for _ in range(200 if undiscounted else 200 + mdp.n_states):
        q = q_values(mdp, reward, values)
        policy, backed_up = softmax(q)
        policy[mdp.terminal] = backed_up[mdp.terminal] = 0
        residual = backed_up - values
        size = np.abs(residual).max()
        tolerance = 1e-11 + 2e-14 * np.abs(values).max()
        setbacks += size > before
        slow = size > tolerance and (size > min(0.1, before / 4) or setbacks > 2)
        if resolvent is None or undiscounted or slow:
            resolvent = Resolvent(mdp, policy, factoriser)
        if undiscounted:
            _require_finite(resolvent, values)
        if size <= tolerance:
            return SoftPlan(backed_up, q, policy)
        accuracy = 1e-10 if undiscounted else max(min(0.03, size), 0.2 * tolerance / size, 1e-3)
        values, before = values + resolvent.solve(residual, accuracy=accuracy), size
    raise SolverError("The soft values did not settle. Rescale the reward, or lower the discount.")


def _require_finite(resolvent: Resolvent, values: Array) -> None:
    mdp = resolvent.mdp
    with suppress(SolverError):
        steps = resolvent.solve(np.ones(mdp.n_states), accuracy=1e-6)
        if steps.min() > 0 and steps.max() < MAX_STEPS:
            return
        values = np.abs(steps)
    raise divergence(mdp, int(np.where(mdp.ends, -np.inf, values).argmax()))


def divergence(mdp: MDP, state: int) -> UnboundedError:
    return UnboundedError(
        f'With discount 1 the soft values diverge at state "{mdp.states[state]}": its loops cost '
        "less than the entropy that they earn. Raise the cost of a step, or use a discount below 1."
    )
