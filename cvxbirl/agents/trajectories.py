"""The agent who picks a whole path: P(path) ∝ exp(Σ γ^h R) ΠT, up to a horizon.

In Lemma 5, γ is the model's discount. In Ziebart's own model it is 1.

Such an agent has no stationary policy, so forecasts use that of a path's first step. paths.py has
the distribution itself.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.special import entr

from cvxbirl.agents.base import Agent, Behaviour
from cvxbirl.agents.path_moves import Moves
from cvxbirl.agents.path_steps import tilted
from cvxbirl.agents.paths import Paths, PathStarts
from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, run_starts
from cvxbirl.numerics.symmetric import Implicit, Symmetric, row_blocks
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.soft import softmax

# The limit on the horizon times the states, since two tables of that size are held.
MAX_CELLS = 200_000_000


@dataclass(frozen=True)
class Trajectories(Agent):
    """Picks a whole path, luck included. Its policy is that of a path's first step."""

    horizon: int
    discounted: bool = True  # whether rewards along a path take the model's discount

    def act(self, mdp: MDP, reward: Array) -> Behaviour:
        check_horizon(self.horizon, mdp.n_states)
        column = sp.csr_array(np.where(mdp.available, reward, 0).reshape(-1, 1))
        moves = Moves.of(mdp, column, self.discounted)
        return FirstStep(mdp, moves, np.ones(1), self.horizon).behaviour


def check_horizon(horizon: int, states: int, goals: int = 1) -> None:
    """Refuse tables that would not fit in memory. Each goal has a copy of the states."""
    if horizon * states * goals > MAX_CELLS:
        copies = f" times {goals:,} goals" if goals > 1 else ""
        remedy = " fit fewer goals," if goals > 1 else ""
        raise InputError(
            f"maxent: {horizon:,} steps times {states:,} states{copies} is past the limit of "
            f"{MAX_CELLS:,}. Cut the trajectories into shorter ones,{remedy} or use causal-maxent."
        )


class FirstStep:
    """The first choice of a path from each state: Q(s,a) = R(s,a) + log Σ_s' T(s,a,s') Z_1(s').

    Attributes:
        rest: the paths that follow the first step, one step shorter, from every state.
        outcomes: (available pairs, S), the transitions tilted towards successors with a large Z.
    """

    def __init__(self, mdp: MDP, moves: Moves, weights: Array, horizon: int) -> None:
        self.mdp = mdp
        self.moves = moves
        self.pairs = np.flatnonzero(mdp.available)
        reward = moves.features @ weights
        everywhere = np.ones(mdp.n_states, int)
        second_states = PathStarts(
            moves, np.arange(mdp.n_states), (horizon - 1) * everywhere, everywhere
        )
        self.rest = Paths(second_states, moves.discount * reward)
        self.outcomes, later = tilted(mdp.transitions[self.pairs], self.rest.log_partitions)
        self.reward = np.zeros(mdp.shape)
        self.reward[mdp.available] = reward[moves.of_pair[self.pairs]]
        self.q = np.full(mdp.shape, -np.inf)
        self.q[mdp.available] = self.reward[mdp.available] + later
        self.q[mdp.terminal] = 0
        policy, self.log_partitions = softmax(self.q)
        self.policy = policy * mdp.available

    @cached_property
    def behaviour(self) -> Behaviour:
        """Its values are log Z, if paths are discounted as the model is.

        Otherwise log Z would grow with the horizon, which is only how long the expert was watched.
        The values are then the policy's discounted reward and entropy, as a soft agent's are.
        """
        values = self.log_partitions
        if self.moves.discount != self.mdp.discount:
            resolvent = Resolvent(self.mdp, self.policy)
            earned = self.policy * self.reward + entr(self.policy)
            values = resolvent.solve(earned.sum(axis=1))
        return Behaviour(values * ~self.mdp.ends, self.q, self.policy)

    @property
    def log_odds(self) -> Symmetric:
        """The mean of ∇A∇Aᵀ over the available pairs, for the advantage A = Q - log Z."""
        return Implicit(self._log_odds_times, self._log_odds_entries)

    def _log_odds_times(self, vectors: Array) -> Array:
        """`log_odds` times (K, c) vectors: forward to the advantages, and back by the transpose."""
        change = self.moves.features @ vectors
        later = self.rest.mean_returns(self.moves.discount * change)
        q = self._features @ vectors + self.outcomes @ later
        advantages = (q - (self._policy @ q)[self._state]) / len(q)
        totals = np.add.reduceat(advantages, run_starts(self._state))
        slopes = advantages - self._policy[~self.mdp.ends].T @ totals
        visits = self.rest.visits_from(self.moves.discount * (self.outcomes.T @ slopes))
        return self._features.T @ slopes + self.moves.features.T @ visits

    def _log_odds_entries(self) -> Array:
        """`log_odds` written out, a block of states at a time."""
        features = self.moves.features
        size = features.shape[1]
        later = np.empty((self.mdp.n_states, size))
        for block in self.rest.starts.wide_blocks(size):
            later[:, block] = self.rest.mean_returns(
                self.moves.discount * features[:, block].toarray()
            )
        total = np.zeros((size, size))
        for states in row_blocks(self.mdp.n_states, size, self.mdp.n_actions):
            pairs = slice(*np.searchsorted(self._state, [states.start, states.stop]))
            q = self._features[pairs] + self.outcomes[pairs] @ later
            q -= (self._policy[states, pairs] @ q)[self._state[pairs] - states.start]
            total += q.T @ q
        return total / len(self.pairs)

    @cached_property
    def _state(self) -> Array:
        """The state of each available pair."""
        return self.pairs // self.mdp.n_actions

    @cached_property
    def _features(self) -> Sparse:
        """Φ, (available pairs, K)."""
        return self.moves.features[self.moves.of_pair[self.pairs]]

    @cached_property
    def _policy(self) -> Sparse:
        """(S, available pairs): the matrix that takes means under the policy."""
        return graph.policy_matrix(self.policy)[:, self.pairs]
