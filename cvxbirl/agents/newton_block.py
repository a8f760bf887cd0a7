"""A block of goals that share no factors, solved by Newton's method in logs.

A step solves with I - γP, where P holds the goal's policy, and so do the derivatives. The systems
of all the goals are factored together.
"""

from functools import cached_property

import numpy as np
import scipy.sparse as sp

from cvxbirl.agents.goal_blocks import GoalBlock, Routes, dense_rows
from cvxbirl.agents.links import Batch
from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array, Sparse, largest
from cvxbirl.planning.soft import ABSOLUTE_RESIDUAL, MAX_ITERATIONS, RELATIVE_RESIDUAL
from cvxbirl.planning.table_systems import TableSystems

REFACTOR = 1e-3  # below this residual the policy has all but settled, and the last factors serve
FAST_DECREASE = 10  # for as long as each step cuts the residual by this factor


class NewtonBlock(GoalBlock):
    """V for some goals, with their policies.

    Args:
        guess: (S, columns), minus infinity exactly in the cells with no route. It is overwritten.
            At discount 1 it must be close.
    """

    def __init__(self, routes: Routes, batch: Batch, guess: Array) -> None:
        self.links = routes.links
        self.reward = routes.reward
        self.batch = batch
        self._systems = TableSystems.of(self.links.mdp)
        self._discount = self.links.mdp.discount
        self._values = guess
        self._chances = np.empty((len(self.links), len(batch.goals)))
        self._settle()

    @cached_property
    def has_route(self) -> Array:
        return self._values > -np.inf

    def values(self, nodes: Array, columns: Array | int) -> Array:
        return self._values[nodes, columns]

    def policy(self, column: int) -> Array:
        return self._chances[:, column].copy()

    def flows(self, nodes: Array, columns: Array, trips: Array) -> Array:
        return self._pooled(self._visits(nodes, columns, trips))

    def moments(
        self, nodes: Array, columns: Array, trips: Array, features: Sparse
    ) -> tuple[Array, Array]:
        """A policy moves by its chance times the slope of its advantage, and its flows with it."""
        from cvxbirl.planning.table_kernels import shift_flows

        visits = self._visits(nodes, columns, trips)
        rows = []
        for feature in dense_rows(features):
            shifted, arrivals = shift_flows(
                self.links.network,
                self._discount,
                self._chances,
                visits,
                feature,
                self._slopes(feature),
            )
            later = self._systems.solve(self._factors, arrivals, transpose=True)
            rows.append(features @ (shifted + self._pooled(later)))
        return features @ self._pooled(visits), np.array(rows)

    def slopes(self, feature: Array, cells: Array) -> Array:
        return self._slopes(feature).take(cells)

    def _settle(self) -> None:
        """Newton's method, which is policy iteration. With a discount, any guess will do."""
        factors = None
        last_size = np.inf
        for _ in range(MAX_ITERATIONS + self.links.mdp.n_states):
            residual = self._back_up()
            size = largest(residual)
            scale = largest(self._values[self.has_route])
            if size <= ABSOLUTE_RESIDUAL + RELATIVE_RESIDUAL * scale:
                return
            if not np.isfinite(size):
                break
            if factors is None or size > min(REFACTOR, last_size / FAST_DECREASE):
                factors = self._systems.factor(self._chances)
            self._values += self._systems.solve(factors, residual)
            last_size = size
        raise SolverError(
            "The soft values did not settle. Rescale the reward, or lower the discount."
        )

    def _back_up(self) -> Array:
        """Set the policy to that of the values, and return what a backup adds to them."""
        from cvxbirl.planning.table_kernels import log_odds, normalise

        network = self.links.network
        chances = self._chances
        best = log_odds(network, self.reward, self._discount, self._values, chances)
        np.exp(chances, out=chances)
        totals = normalise(network, chances)
        return best + np.log(totals)

    @cached_property
    def _factors(self) -> Array:
        """Those of the settled policy, which only derivatives need."""
        return self._systems.factor(self._chances)

    def _visits(self, nodes: Array, columns: Array, trips: Array) -> Array:
        table = np.zeros(self._values.shape)
        np.add.at(table, (nodes, columns), trips)
        return self._systems.solve(self._factors, table, transpose=True)

    def _pooled(self, visits: Array) -> Array:
        """The flow on each link over all the columns, from the visits to each cell."""
        return np.einsum("lg,lg->l", visits.take(self.links.source, axis=0), self._chances)

    def _slopes(self, feature: Array) -> Array:
        """The derivative of V in every cell."""
        links = self.links
        leaving: Sparse = sp.csr_array((feature, np.arange(len(links)), links.firsts))
        return self._systems.solve(self._factors, leaving @ self._chances)
