"""The Bellman operator (BV)(s) = max_a R(s,a) + γ T(s,a)·V, in numpy or in compiled loops.

Each sweep also improves a policy in place. An action is left only for a gain above a margin, or
rounding would make policy iteration cycle.
"""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from cvxbirl import switches
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import EPSILON, Array, largest, row_maxima
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.width import backward_order, once_per_model

MAX_SWEEPS = 15  # in one `relax` of a small model; they cost about as much as an evaluation
# A backup picks out the states whose best action may have changed, if they are at most this share
# of all. With more, sweeping every state is quicker.
FEW_STATES = 0.4


class Bounds(NamedTuple):
    """What one sweep shows of some values: |values + shift - V*| <= error in every state."""

    residual: Array  # BV - V
    shift: float
    error: float


@once_per_model
def backup_rounding(mdp: MDP) -> float:
    """The relative error of one backup: a rounding for each successor, and four for the rest."""
    return EPSILON * (4 + int(np.diff(mdp.transitions.indptr).max()))


@once_per_model
def unavailable_pairs(mdp: MDP) -> Array:
    """The flat indices of those pairs, which are quicker to assign to than a mask."""
    return np.flatnonzero(~mdp.available)


def bellman_operator(mdp: MDP, reward: Array) -> "Bellman":
    """The operator for an (S, A) reward, in the form that is quickest at this model's size."""
    if mdp.n_states <= switches.SMALL_MODEL:
        return Bellman(mdp, reward)
    return CompiledBellman(mdp, reward)


class Bellman:
    """The operator for an (S, A) reward, in array operations."""

    def __init__(self, mdp: MDP, reward: Array) -> None:
        self.mdp = mdp
        self.reward = reward
        paid = np.where(mdp.available, reward, -np.inf)
        paid[mdp.terminal] = 0
        self._paid = paid.ravel()
        self._first_pairs = np.arange(0, reward.size, mdp.n_actions)

    def relax(self, values: Array, policy: Array, margin: Array | float = 0) -> None:
        """Sweep in place for as long as the policy changes, to carry good news across the model."""
        for _ in range(MAX_SWEEPS):
            values[:], changed = self._sweep(values, policy, margin)
            if not changed:
                break

    def bounds(self, values: Array, policy: Array, own: Resolvent | None = None) -> Bounds:
        """MacQueen's bounds, min(BV - V) <= (1 - γ)(V* - V) <= max(BV - V), widened for rounding.

        `policy` becomes greedy for the values. Its resolvent, as `own`, can save work.
        """
        discount = self.mdp.discount
        low = values.min()
        high = values.max()
        # Centred values round less. Rows sum to 1, so the centre comes back in closed form.
        centre = (low + high) / 2
        centred = values - centre
        residual = self._backup(centred, policy, own)
        residual -= centred
        residual -= (1 - discount) * centre
        residual[self.mdp.terminal] = 0
        least = residual.min()
        most = residual.max()
        size = max(high, -low)
        terms = high - low + (1 - discount) * size + max(most, -least)
        rounding = backup_rounding(self.mdp) * terms + EPSILON / 4 * size  # the last is γ's own
        horizon = 1 / (1 - discount)
        error = ((most - least) / 2 + rounding) * horizon + EPSILON * size
        return Bounds(residual, (most + least) / 2 * horizon, error)

    def _backup(self, values: Array, policy: Array, own: Resolvent | None) -> Array:
        """BV. `policy` becomes greedy for the values."""
        return self._sweep(values, policy, 0)[0]

    def _sweep(self, values: Array, policy: Array, margin: Array | float) -> tuple[Array, bool]:
        """The Q-values of the improved policy's actions, and whether any action changed."""
        q = self.mdp.transitions @ (self.mdp.discount * values)
        q += self._paid
        kept = q[self._first_pairs + policy]
        gaining = np.flatnonzero(row_maxima(q.reshape(self.mdp.shape)) > kept + margin)
        if len(gaining):
            policy[gaining] = q.reshape(self.mdp.shape)[gaining].argmax(axis=1)
            kept = q[self._first_pairs + policy]
        return kept, len(gaining) > 0


class CompiledBellman(Bellman):
    """For a large model: Gauss-Seidel sweeps, and no second look at actions that are far behind."""

    def __init__(self, mdp: MDP, reward: Array) -> None:
        from cvxbirl.numerics.compiling import raw
        from cvxbirl.planning import kernels

        self.mdp = mdp
        self.reward = np.require(reward, float, ["C", "W"])
        self._kernel = partial(kernels.sweep, raw(mdp.transitions), self.reward, mdp.discount)
        self._states = np.arange(mdp.n_states, dtype=kernels.Index)
        self._no_margin = np.zeros(mdp.n_states)
        # Lower bounds on how far the policy's actions are ahead of the rest, at the last values.
        self._gaps = np.empty(mdp.n_states)
        self._last_values: Array | None = None

    def relax(self, values: Array, policy: Array, margin: Array | float = 0) -> None:
        """Sweep in place in both directions, to carry good news across the model."""
        order = backward_order(self.mdp)
        margin = self._no_margin + margin
        for states in (self._states, self._reversed) if order is None else (order,):
            self._kernel(states, values, values, policy, margin, None)
        self._last_values = None

    def _backup(self, values: Array, policy: Array, own: Resolvent | None) -> Array:
        """BV, with the other actions looked at only in states where one may have caught up.

        If V moves by d, a gap between two actions closes by at most γ span(d).
        """
        states = self._states
        out = np.empty(len(values))
        if own is not None and self._last_values is not None:
            rounding = 4 * backup_rounding(self.mdp) * (largest(values) + self._largest_reward)
            self._gaps -= self.mdp.discount * np.ptp(values - self._last_values) + rounding
            contested = self._gaps <= 0
            if np.count_nonzero(contested) <= FEW_STATES * len(values):
                states = states[contested]
                out = own.chain @ values
                out *= self.mdp.discount
                out += own.average(self.reward.ravel())
        self._kernel(states, values, out, policy, self._no_margin, self._gaps)
        self._last_values = values
        return out

    @cached_property
    def _reversed(self) -> Array:
        return self._states[::-1].copy()

    @cached_property
    def _largest_reward(self) -> float:
        return largest(self.reward)
