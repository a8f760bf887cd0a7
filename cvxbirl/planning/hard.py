"""Optimal values and policies: V*(s) = max_a R(s,a) + γ T(s,a)·V*.

Policy iteration, with Gauss-Seidel sweeps between evaluations. A large discounted model first
runs it with rough evaluations, which is enough when the caller gives a tolerance. At discount 1
V* is the best value among policies that end: iteration starts from one, and leaves an action
only for a strict gain, so a free loop never displaces the exit that it ties with.
"""

import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.model import graph
from cvxbirl.model.checks import positive
from cvxbirl.model.mdp import MDP
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import EPSILON, Array
from cvxbirl.numerics.threads import one_thread
from cvxbirl.planning.evaluation import UNDERFLOW, accurate_values
from cvxbirl.planning.linear import SMALL, Resolvent
from cvxbirl.planning.loops import keep_ending, tied_model

TIE = 1e-14  # gains below this share of a state's value are rounding; proofs allow ten times more
MAX_ITERATIONS = 100_000


@dataclass(frozen=True, eq=False)
class Plan:
    """An optimal policy and its values."""

    values: Array  # (S,)
    policy: Array  # (S,) actions; 0 at terminal states
    error_bound: float  # on |values - V*| in every state
    mdp: MDP = field(repr=False)
    reward: Array = field(repr=False)

    @cached_property
    def q(self) -> Array:
        """Q*, (S, A): minus infinity for an unavailable action, and 0 in a terminal state."""
        return q_values(self.mdp, self.reward, self.values)


@one_thread
def plan(mdp: MDP, reward: Any, tolerance: float | None = None) -> Plan:
    """Solve the model for an (S,), (S, A) or (S, A, S) reward.

    By default the policy is optimal to within rounding in every state. With a `tolerance`,
    planning stops once `error_bound` is that small.
    """
    reward = pair_reward(mdp, reward)
    tolerance = None if tolerance is None else positive(tolerance, "tolerance", or_zero=True)
    values, policy, bound = optimise(mdp, reward, tolerance)
    if mdp.discount == 1:
        bound = _undiscounted_bound(mdp, reward, values)
    if tolerance and bound > tolerance:
        warnings.warn(
            f"Double precision limits the error bound to {bound:.2g}, above the tolerance of "
            f"{tolerance:.2g}. `certify` gives exact bounds.",
            stacklevel=3,
        )
    return Plan(values, policy, float(bound), mdp, reward)


def q_values(mdp: MDP, reward: Array, values: Array) -> Array:
    q = reward + mdp.expected(values)
    q[~mdp.available] = -np.inf
    q[mdp.terminal] = 0
    return q


def optimise(
    mdp: MDP,
    reward: Array,
    tolerance: float | None = None,
    policy: Array | None = None,
    values: Array | None = None,
) -> tuple[Array, Array, float]:
    """Values, policy and (below discount 1) error bound, from an optional warm start."""
    bellman = _Bellman(mdp, reward)
    if mdp.discount == 1:
        if policy is None:
            policy = graph.towards(mdp.transitions, mdp.available, mdp.ends).clip(0)
        return *_iterate(bellman, policy.copy(), None), np.inf
    if policy is None:
        policy = np.where(mdp.available, reward, -np.inf).argmax(axis=1)
    policy, guess = policy.copy(), None
    if mdp.n_states > SMALL:
        guess, bound = _approach(bellman, values, policy, tolerance or 0)
        if tolerance and bound <= tolerance:
            return guess, policy, bound
    values, policy = _iterate(bellman, policy, guess)
    _, shift, bound = bellman.bracket(values, policy.copy())
    return values, policy, bound + abs(shift)


class _Bellman:
    def __init__(self, mdp: MDP, reward: Array) -> None:
        from cvxbirl.planning import kernels  # loading the compiler takes a moment

        self.mdp, self.reward = mdp, np.require(reward, float, ["C", "W"])
        self._improve, self._moves = kernels.improve, kernels.raw(mdp.transitions)
        self._no_margin = np.zeros(mdp.n_states)
        self.noise = EPSILON * (4 + np.diff(mdp.transitions.indptr).max())

    def relax(self, values: Array, policy: Array, margin: Array | None = None) -> None:
        """Gauss-Seidel sweeps in both directions, which carry good news across the model."""
        discount = self.mdp.discount
        margin = self._no_margin if margin is None else margin
        for back in (False, True, False, True):
            self._improve(self._moves, self.reward, discount, values, values, policy, margin, back)

    def bracket(self, values: Array, policy: Array) -> tuple[Array, float, float]:
        """The Bellman residual, and a shift and bound with |values + shift - V*| <= bound."""
        discount, low, high = self.mdp.discount, values.min(), values.max()
        # Centred values round less. Rows sum to 1, so the centre comes back in closed form.
        centre = (low + high) / 2
        centred, residual, margin = values - centre, np.empty(len(values)), self._no_margin
        self._improve(self._moves, self.reward, discount, centred, residual, policy, margin, False)
        residual -= centred
        residual -= (1 - discount) * centre
        residual[self.mdp.terminal] = 0
        least, most, size = residual.min(), residual.max(), max(high, -low)
        rounding = self.noise * (high - low + (1 - discount) * size + max(most, -least))
        rounding += EPSILON / 4 * size  # the discount's own
        horizon = 1 / (1 - discount)
        bound = ((most - least) / 2 + rounding) * horizon + EPSILON * size
        return residual, (most + least) / 2 * horizon, bound


def _approach(
    bellman: _Bellman, values: Array | None, policy: Array, tolerance: float
) -> tuple[Array, float]:
    """Policy iteration with rough evaluations, until the tolerance is met or progress stops."""
    mdp, mixes = bellman.mdp, True
    if values is None:
        resolvent = Resolvent(mdp, policy)
        earned = resolvent.average(bellman.reward.ravel())
        values = resolvent.extrapolate(earned, 0.03 * np.ptp(earned))
        if values is None:
            # Where states mix slowly, a fair guess is that each keeps earning what it earns now.
            mixes, values = False, earned / (1 - mdp.discount)
            bellman.relax(values, policy)
    values, best, stalls = values.copy(), np.inf, 0
    while True:
        residual, shift, bound = bellman.bracket(values, policy)
        floor = 4 * bellman.noise * np.abs(values).max() / (1 - mdp.discount)
        # The faster the bound falls, the likelier that the policy is final and worth solving well.
        accuracy = min(0.03, (bound / best) ** 2) if mixes and best < np.inf else 0.03
        best, stalls = (bound, 0) if bound < 0.9 * best else (best, stalls + 1)
        if bound <= max(tolerance, floor / 100) or stalls > (20 if bound > floor else 0):
            return (values + shift) * ~mdp.ends, bound
        accuracy = max(accuracy, min(0.3, 0.5 * max(tolerance, floor / 100) / bound))
        resolvent = Resolvent(mdp, policy)
        step = resolvent.extrapolate(residual, accuracy * np.ptp(residual)) if mixes else None
        resolvent.mixes = mixes = step is not None
        values += resolvent.solve(residual, accuracy=accuracy) if step is None else step
        if not mixes:
            values[mdp.terminal] = 0
            bellman.relax(values, policy)


def _iterate(bellman: _Bellman, policy: Array, guess: Array | None) -> tuple[Array, Array]:
    """Policy iteration with accurate evaluations, until no gain is above rounding."""
    mdp, seen = bellman.mdp, set()
    for _ in range(MAX_ITERATIONS):
        resolvent = Resolvent(mdp, policy)
        guess = guess if mdp.n_states > SMALL else None
        values, size = accurate_values(resolvent, resolvent.average(bellman.reward.ravel()), guess)
        better, guess = policy.copy(), values.copy()
        bellman.relax(guess, better, TIE * size + 100 * UNDERFLOW)
        if mdp.discount == 1:
            keep_ending(mdp, bellman.reward, better, policy)
        seen.add(hash(policy.tobytes()))
        if hash(better.tobytes()) in seen:
            return values, policy
        policy = better
    raise SolverError(f"Policy iteration did not settle in {MAX_ITERATIONS:,} steps.")


def _undiscounted_bound(mdp: MDP, reward: Array, values: Array) -> float:
    """The largest residual times the longest run of tied actions, free loops not counted."""
    gain = q_values(mdp, reward, values) - values[:, None]
    noise = EPSILON * (4 + np.diff(mdp.transitions.indptr).max()) * np.abs(values).max()
    residual = np.abs(gain.max(axis=1)).max() + noise
    threshold = 1e3 * residual
    while True:
        tied, cost, free = tied_model(mdp, gain >= -threshold)
        try:
            steps = optimise(tied, cost)[0].max() + (mdp.n_states if free.any() else 0)
        except SolverError:  # tied actions can put the end off all but for ever
            return np.inf
        if residual * steps <= threshold:  # so no other action can gain either
            return 1.01 * residual * steps
        threshold = 4 * residual * steps
