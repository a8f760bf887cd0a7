"""Theorem 3 of Choi and Kim (2011): the gradients of V* and Q*, region by region.

Within the region where π is optimal, V* = V^π is linear in the reward:

    ∇V = (I - γT^π)⁻¹ E^π Φ,    ∇Q = Φ + γ T ∇V.

The inverse is applied by solves. The same formulas hold for soft values, with the soft policy.

A `Region` gives these derivatives for one policy. A `Valuation` is the values at some weights with
their region, and a `Planner` finds the region for one reward after another.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.model.features import Features
from cvxbirl.model.lifting import pairs_of
from cvxbirl.model.policies import one_hot
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import Array, Sparse
from cvxbirl.numerics.factor import Factoriser
from cvxbirl.planning.hard import optimise, q_values
from cvxbirl.planning.linear import Resolvent

CACHE_SIZE = 4  # the regions that a planner remembers; an older one is seldom met again
HESSIAN_ACCURACY = 1e-6  # of the solves behind a Hessian, which cost half as much as exact ones
# A plan's tolerance as a share of the largest reward, before the horizon's factor.
PLAN_ACCURACY = 1e-10

LEAST_STOPPING = 1e-9  # stands in for 1 - γ at discount 1, where no tolerance is used
GUESS_ACCURACY = 1e-4  # of the solve that guesses the values for a nearby reward


class StateRows:
    """The rows of T and Φ for the pairs of some states, or by default of all."""

    def __init__(self, features: Features, states: Array | None = None) -> None:
        mdp = features.mdp
        self.states = np.arange(mdp.n_states) if states is None else states
        self.shape = len(self.states), mdp.n_actions
        self.transitions = mdp.transitions
        self.features = features.matrix
        if len(self.states) < mdp.n_states:
            pairs = pairs_of(self.states, mdp.n_actions)
            self.transitions = self.transitions[pairs]
            self.features = self.features[pairs]

    @cached_property
    def transitions_transposed(self) -> sp.csc_array:
        """A view, which on a small model takes longer to make than to multiply by."""
        return self.transitions.T

    @cached_property
    def features_transposed(self) -> sp.csc_array:
        """Likewise."""
        return self.features.T


class Region:
    """One policy, with the solves that give its gradients in the weights."""

    def __init__(
        self, features: Features, policy: Array, factoriser: Factoriser | None = None
    ) -> None:
        self.features = features
        self.policy = policy
        self.resolvent = Resolvent(features.mdp, policy, factoriser)

    @cached_property
    def jacobian(self) -> Array:
        """∇V, (S, K)."""
        return np.ascontiguousarray(self.resolvent.solve(self.earned.toarray()))

    @cached_property
    def _rough_jacobian(self) -> Array:
        """∇V, with only the digits that a Hessian needs."""
        earned = self.earned.toarray()
        return np.ascontiguousarray(self.resolvent.solve(earned, accuracy=HESSIAN_ACCURACY))

    @cached_property
    def earned(self) -> Sparse:
        """E^π Φ, (S, K)."""
        return self.resolvent.average(self.features.matrix)

    @cached_property
    def system(self) -> tuple[Sparse, Sparse]:
        """I - γT^π, and its transpose."""
        mdp = self.features.mdp
        matrix = sp.eye_array(mdp.n_states, format="csr") - mdp.discount * self.resolvent.chain
        return matrix, matrix.T.tocsr()

    def prepare(self) -> None:
        """Factor the policy's system if that pays, at about one solve for each weight."""
        self.resolvent.prepare(len(self.features), HESSIAN_ACCURACY)

    def q_gradient(self, rows: StateRows) -> Array:
        """∇Q at these states, (n, A, K), with the digits that a Hessian needs."""
        return self._backed_up(rows, self._rough_jacobian)

    def _backed_up(self, rows: StateRows, jacobian: Array) -> Array:
        """∇Q = Φ + γT∇V at these states, (n, A, K)."""
        gradient = rows.transitions @ jacobian
        gradient *= self.features.mdp.discount  # here, since the rows may be a small block of many
        gradient += rows.features.toarray()
        return gradient.reshape(*rows.shape, -1)

    def advantage_change(self, states: Array) -> Array:
        """∇(Q - V) at these states, (n*A, K)."""
        gradient = self._backed_up(StateRows(self.features, states), self.jacobian)
        gradient -= self.jacobian[states, None]
        return gradient.reshape(-1, len(self.features))

    def push_forward(self, row_sets: list[StateRows], directions: Array) -> list[Array]:
        """∇Q·directions at each set of states, (n, A, m), by one solve with m columns."""
        later = self.features.mdp.discount * self.resolvent.solve(self.earned @ directions)
        return [
            (rows.features @ directions + rows.transitions @ later).reshape(*rows.shape, -1)
            for rows in row_sets
        ]

    def pull_back(self, row_sets: list[StateRows], slopes: list[Array]) -> Array:
        """The transpose of `push_forward`: Σ ∇Qᵀ·slopes, (K, m)."""
        flat = [slope.reshape(-1, slope.shape[2]) for slope in slopes]
        arrivals = sum(rows.transitions_transposed @ slope for rows, slope in zip(row_sets, flat))
        visits = self.resolvent.solve(
            self.features.mdp.discount * np.asarray(arrivals), transpose=True
        )
        gradient = self.earned.T @ visits
        for rows, slope in zip(row_sets, flat):
            gradient = gradient + rows.features_transposed @ slope
        return gradient


class Planner:
    """Plans for one reward after another, and only when Corollary 1 says that it must.

    It keeps the last few regions. If one of their policies is still optimal, V* is its value.
    Otherwise policy iteration starts from the last policy.

    Attributes:
        capacity: how many regions it keeps. At 0 it plans every time.
        plans, cache_hits: how often it has planned, and how often a kept region served instead.
        policy: the last (S,) actions, from which the next plan starts.
    """

    def __init__(self, features: Features) -> None:
        self.features = features
        self.plans = 0
        self.cache_hits = 0
        self.factoriser = Factoriser()
        # On a large model a region's test costs as much as a warm plan, and almost never passes.
        self.capacity = CACHE_SIZE if features.mdp.n_states <= switches.SMALL_MODEL else 0
        self._regions: list[Region] = []
        self.policy: Array | None = None
        self._values: Array | None = None

    def __call__(
        self, reward: Array, guess: Array | None = None, allowed_loss: float = 0
    ) -> tuple[Array, Region]:
        """V* and an optimal region, for an (S, A) reward.

        `guess` is near V*, and the region's policy may lose up to `allowed_loss`.
        """
        values, region = self._known(reward) or self._plan(reward, guess, allowed_loss)
        others = [other for other in self._regions if other is not region]
        self._regions = [region, *others][: self.capacity]
        self.policy = region.policy
        self._values = values
        return values, region

    def _known(self, reward: Array) -> tuple[Array, Region] | None:
        """V* and its region, if a kept policy leaves no action a negative slack; else None."""
        for region in self._regions:
            values = region.resolvent.values(reward)
            slack = values[:, None] - q_values(self.features.mdp, reward, values)
            if slack.min() >= -rounding.OF_A_BACKUP * (np.abs(reward).max() + np.abs(values).max()):
                self.cache_hits += 1
                return values, region
        return None

    def _plan(
        self, reward: Array, guess: Array | None, allowed_loss: float
    ) -> tuple[Array, Region]:
        """V* and its region, by policy iteration from the last policy and values."""
        mdp = self.features.mdp
        self.plans += 1
        horizon = 1 / max(1 - mdp.discount, LEAST_STOPPING)
        tolerance = max(allowed_loss / 2, PLAN_ACCURACY * np.abs(reward).max() * horizon**1.5)
        if not reward.any():  # from other values, zero would be approached digit by digit
            guess = np.zeros(mdp.n_states)
        elif guess is None:
            guess = self._values
        values, policy, _ = optimise(mdp, reward, tolerance, self.policy, guess)
        return values, Region(self.features, policy, self.factoriser)


@dataclass(frozen=True, eq=False)
class Valuation:
    """V = τ log Σ_a exp(Q/τ) at temperature τ, and max_a Q at τ = 0.

    The first derivatives are those of Theorem 3, in `region`. The second derivative of V solves
    the same linear system, with Cov_π[∇Q]/τ in place of the reward; at τ = 0 it vanishes.
    """

    reward: Array  # (S, A)
    values: Array  # (S,)
    q: Array  # (S, A)
    region: Region
    temperature: float = 0

    @property
    def policy(self) -> Array:
        """(S, A): the policy whose values these are."""
        policy = self.region.policy
        return policy if policy.ndim == 2 else one_hot(self.region.features.mdp, policy)

    def values_near(self, reward: Array) -> Array:
        """The values for another reward, to first order."""
        resolvent = self.region.resolvent
        change = resolvent.average((reward - self.reward).ravel())
        return self.values + resolvent.solve(change, accuracy=GUESS_ACCURACY)

    def second_derivative(self, carried: Array) -> Array:
        """The amounts for which Σ amounts·∇A∇Aᵀ is minus Σ slope·∇²Q, with A = Q - V.

        Args:
            carried: (S, A), the visits that follow from a slope in Q, its own pairs left out.
        """
        return -carried / self.temperature if self.temperature else np.zeros(carried.shape)
