"""V* and its gradient as functions of the weights, region by region (Theorem 3).

Within the region where one policy is optimal, V* is that policy's value: linear in the weights.
"""

from functools import cached_property

import numpy as np

from cvxbirl.model.features import Features
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.factor import Factoriser
from cvxbirl.planning.hard import optimise, q_values
from cvxbirl.planning.linear import SMALL, Resolvent

CACHE_SIZE = 4
_BLOCK = 250_000  # numbers of ∇Q held at a time


class Region:
    """One policy, with the solves that give its gradients."""

    def __init__(
        self, features: Features, policy: Array, factoriser: Factoriser | None = None
    ) -> None:
        self.features, self.policy = features, policy
        self.resolvent = Resolvent(features.mdp, policy, factoriser)

    @cached_property
    def jacobian(self) -> Array:
        """∇V^π, (S, K)."""
        return np.ascontiguousarray(self.resolvent.jacobian(self.features.matrix))

    def q_change(self, states: Array, direction: Array | None = None) -> Array:
        """∇Q^π at these states, (n, A, K), or its product with one direction, (n, A, 1)."""
        features, mdp = self.features, self.features.mdp
        if direction is not None:
            reward = features.reward(direction)
            return (reward + mdp.expected(self.resolvent.values(reward)))[states, :, None]
        whole = mdp.available.size * len(features) <= _BLOCK  # cheaper than picking rows out
        pairs = (states[:, None] * mdp.n_actions + np.arange(mdp.n_actions)).ravel()
        change = (mdp.transitions if whole else mdp.transitions[pairs]) @ self.jacobian
        change *= mdp.discount
        change += (features.matrix if whole else features.matrix[pairs]).toarray()
        change = change.reshape(-1, mdp.n_actions, len(features))
        return change[states] if whole else change

    def advantage_change(self, states: Array) -> Array:
        """∇(Q^π - V^π) at these states, (n*A, K)."""
        change = self.q_change(states)
        change -= self.jacobian[states, None]
        return change.reshape(-1, len(self.features))

    def advantage_gram(self, weights: Array, states: Array) -> Array:
        """Σ weights·∇A∇Aᵀ over these states' pairs, (K, K), for the advantage A = Q^π - V^π."""
        size = len(self.features)
        total = np.zeros((size, size))
        per_block = 1 + max(_BLOCK // size, 4 * size) // self.features.mdp.n_actions
        for start in range(0, len(states), per_block):
            block = states[start : start + per_block]
            change = self.advantage_change(block)
            total += change.T @ (weights[block].reshape(-1, 1) * change)
        return total


class Planner:
    """Plans for one reward after another. It remembers the last few regions, and starts warm."""

    def __init__(self, features: Features, cache: bool = True) -> None:
        self.features, self.plans, self.cache_hits = features, 0, 0
        # On a large model a region's test costs as much as a warm plan, and almost never passes.
        self._capacity = CACHE_SIZE if cache and features.mdp.n_states <= SMALL else 0
        self._regions: list[Region] = []
        self._policy: Array | None = None
        self._values: Array | None = None
        self._factoriser = Factoriser()

    def __call__(
        self, reward: Array, guess: Array | None = None, slack: float = 0
    ) -> tuple[Array, Region]:
        """V* and an optimal region, for an (S, A) reward. Its policy may lose up to `slack`."""
        mdp = self.features.mdp
        size = np.abs(reward).max()
        for region in self._regions:
            values = region.resolvent.values(reward)
            gain = q_values(mdp, reward, values) - values[:, None]
            if gain.max() <= 1e-14 * (size + np.abs(values).max()):  # Corollary 1
                self.cache_hits += 1
                self._regions.remove(region)
                break
        else:
            self.plans += 1
            tolerance = max(slack / 2, 1e-10 * size / max(1 - mdp.discount, 1e-9) ** 1.5)
            guess = self._values if guess is None else guess
            values, policy, _ = optimise(mdp, reward, tolerance, self._policy, guess)
            region = Region(self.features, policy, self._factoriser)
        self._regions = [region, *self._regions][: self._capacity]
        self._policy, self._values = region.policy, values
        return values, region
