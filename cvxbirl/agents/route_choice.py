"""The soft agent when moves are certain and the discount is 1, for many goals at once.

Then z = exp(V) solves a linear system, (I - M)z = e_goal with M(s,s') = Σ_a exp R(s,a), so one
factorisation serves every goal (Fosgerau, Frejinger and Karlström 2013).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from cvxbirl.agents.base import Behaviour
from cvxbirl.errors import SolverError
from cvxbirl.model.goals import arrivals
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, first
from cvxbirl.numerics.factor import Factoriser, Solve
from cvxbirl.planning.soft import divergence, softmax

# Outside these limits exp(V) loses digits, and the values must be found in logs.
LARGEST_REWARD = 30.0
SMALLEST, LARGEST = 1e-250, 1e50


class RouteChoice:
    """A model's available pairs, as links from `source` to `target`."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp, self.pairs = mdp, np.flatnonzero(mdp.available)
        self.source, self.target = self.pairs // mdp.n_actions, mdp.transitions.indices
        self._factoriser = Factoriser()

    @staticmethod
    def suits(mdp: MDP) -> bool:
        return mdp.discount == 1 and mdp.transitions.nnz == mdp.available.sum()

    def matrix(self, on_links: Array) -> Sparse:
        """(S, S), with these amounts on the links."""
        return sp.csr_array((on_links, (self.source, self.target)), shape=(self.mdp.n_states,) * 2)

    def respond(self, reward: Array) -> "Routes":
        """Factor I - M for an (S, A) reward. Raises `UnboundedError` if the values diverge."""
        on_links = reward.ravel()[self.pairs]
        odds = np.exp(on_links.clip(max=LARGEST_REWARD))  # if these diverge, so do the true ones
        try:
            solve = self._factoriser(
                sp.eye_array(self.mdp.n_states, format="csr") - self.matrix(odds)
            )
        except SolverError:  # a zero pivot, which convergent values never give
            raise divergence(self.mdp, int(self.source[odds.argmax()])) from None
        # I - M is an M-matrix, and the values finite, exactly when this solution is positive.
        diverging = ~(solve(np.ones(self.mdp.n_states)) > 0)
        if diverging.any():
            raise divergence(self.mdp, first(diverging))
        return Routes(self, on_links, odds, solve)


@dataclass(frozen=True, eq=False)
class Routes:
    """The agent at one reward."""

    links: RouteChoice
    reward: Array  # on the links
    odds: Array  # exp(reward)
    solve: Solve  # with I - M

    def exp_values(self, goals: Array) -> Array:
        """z, (S, goals)."""
        return self.solve(1.0 * np.array([arrivals(self.links.mdp, goal) for goal in goals]).T)

    def is_accurate(self, needed: Array) -> bool:
        """Whether these entries of z, none of which should be 0, keep their digits."""
        within = needed.min() > SMALLEST and needed.max() < LARGEST
        return bool(within and self.reward.max() < LARGEST_REWARD)

    def behaviours(self, goals: Array) -> Iterator[Behaviour | None]:
        """For each goal; None where z is not accurate."""
        links, mdp = self.links, self.links.mdp
        for z in np.ascontiguousarray(self.exp_values(goals).T):
            reaches = z > 0
            vanished = reaches[links.target] & ~reaches[links.source]
            if vanished.any() or not self.is_accurate(z[reaches]):
                yield None
                continue
            with np.errstate(divide="ignore"):
                logs = np.log(z)
            q = np.full(mdp.shape, -np.inf)
            q.ravel()[links.pairs] = self.reward + logs[links.target]
            acts = reaches & ~mdp.ends
            q[~acts] = 0
            yield Behaviour(np.where(acts, logs, 0), q, softmax(q)[0] * acts[:, None])
