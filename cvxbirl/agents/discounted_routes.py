"""The soft agent when moves are certain and the discount is below 1, a block of goals at a time.

V = log Σ exp(R + γV(target)) is then linear in nothing, and each goal needs Newton steps of its
own. A step solves with I - γP, where P holds the goal's policy. These matrices all have the
network's pattern, so they are factored together, and each operation serves the whole block.

Nothing is kept from one reward to the next, so the answers do not depend on what came before.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.sparse import csgraph

from cvxbirl import switches
from cvxbirl.agents.goal_blocks import GoalBlock, Routes, dense_rows
from cvxbirl.agents.links import Batch, Links
from cvxbirl.errors import SolverError
from cvxbirl.model.demonstrations import NONE
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, largest
from cvxbirl.planning.soft import ABSOLUTE_RESIDUAL, MAX_ITERATIONS, RELATIVE_RESIDUAL
from cvxbirl.planning.width import backward_order, is_narrow, once_per_model

BLOCK_GOALS = 16  # enough for vector operations; more only push the factors out of the cache
BLOCK_BYTES = 5e8  # on a larger network, a block has as many goals as fit in this
REFACTOR = 1e-3  # below this residual the policy has all but settled, and the last factors serve
FAST_DECREASE = 10  # for as long as each step cuts the residual by this factor
LINK_TABLES = 4  # the room that the rest of a block takes, in tables of links by goals


class DiscountedRoutes(Routes):
    """The agent at one (S, A) reward."""

    def __init__(self, links: Links, reward: Array) -> None:
        self.links = links
        self.reward = reward.ravel()[links.pairs]
        self.backwards = links.matrix(np.ones(len(links))).T.tocsr()

    @staticmethod
    def suits(mdp: MDP, goals: Array) -> bool:
        """Whether moves are certain, factors stay sparse, and there are enough goals to gain."""
        if not (0 < mdp.discount < 1 and mdp.transitions.nnz == mdp.available.sum()):
            return False
        count = len(np.unique(goals))
        is_large = count > 1 and count * mdp.n_states > switches.DISCOUNTED_CELLS
        return is_large and (is_narrow(mdp) or backward_order(mdp) is not None)

    def blocks(self, batch: Batch) -> Iterator[GoalBlock]:
        width = int(np.clip(BLOCK_BYTES // _bytes_a_goal(self.links), 1, BLOCK_GOALS))
        return (DiscountedBlock(self, part) for part in batch.split(width))

    @staticmethod
    def bytes_a_block(links: Links) -> float:
        return min(BLOCK_GOALS * _bytes_a_goal(links), max(BLOCK_BYTES, _bytes_a_goal(links)))


class DiscountedBlock(GoalBlock):
    """V for some goals, with their policies and the factors of I - γP."""

    def __init__(self, routes: DiscountedRoutes, batch: Batch) -> None:
        self.links = routes.links
        self.reward = routes.reward
        self.batch = batch
        self._discount = self.links.mdp.discount
        self._values = self._guess(routes)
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
        from cvxbirl.agents.table_kernels import shift_flows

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
            later = self._solve(self._factors, arrivals, transpose=True)
            rows.append(features @ (shifted + self._pooled(later)))
        return features @ self._pooled(visits), np.array(rows)

    def slopes(self, feature: Array, cells: Array) -> Array:
        return self._slopes(feature).take(cells)

    def _guess(self, routes: DiscountedRoutes) -> Array:
        """The values of the routes with the fewest links, if each link earned the same."""
        links = self.links
        ends, columns = links.ends(self.batch.goals)
        steps = np.column_stack(
            [
                csgraph.dijkstra(routes.backwards, indices=ends[columns == column], min_only=True)
                for column in range(len(self.batch.goals))
            ]
        )
        best = np.maximum.reduceat(self.reward, links.firsts[:-1][links.has_exit])
        values = best.mean() * (1 - self._discount**steps) / (1 - self._discount)
        may_go_on = np.array([NONE in own for own in self.batch.goals])  # with no goal, for ever
        return np.where((steps < np.inf) | may_go_on, values, -np.inf)

    def _settle(self) -> None:
        """Newton's method, which is policy iteration and so converges from any guess."""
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
                factors = self._factored()
            self._values += self._solve(factors, residual)
            last_size = size
        raise SolverError(
            "The soft values did not settle. Rescale the reward, or lower the discount."
        )

    def _back_up(self) -> Array:
        """Set the policy to that of the values, and return what a backup adds to them."""
        from cvxbirl.agents.table_kernels import log_odds, normalise

        network = self.links.network
        chances = self._chances
        best = log_odds(network, self.reward, self._discount, self._values, chances)
        np.exp(chances, out=chances)
        totals = normalise(network, chances)
        return best + np.log(totals)

    @cached_property
    def _factors(self) -> Array:
        """Those of the settled policy, which only derivatives need."""
        return self._factored()

    def _factored(self) -> Array:
        from cvxbirl.agents.table_kernels import factor

        links = self.links
        return factor(_pattern(links.mdp), links.network, self._discount, self._chances)

    def _solve(self, factors: Array, table: Array, transpose: bool = False) -> Array:
        """(I - γP)⁻¹ or its transpose, times each column of a table, which is overwritten."""
        from cvxbirl.agents.table_kernels import solve, solve_transposed

        (solve_transposed if transpose else solve)(_pattern(self.links.mdp), factors, table)
        return table

    def _visits(self, nodes: Array, columns: Array, trips: Array) -> Array:
        table = np.zeros(self._values.shape)
        np.add.at(table, (nodes, columns), trips)
        return self._solve(self._factors, table, transpose=True)

    def _pooled(self, visits: Array) -> Array:
        """The flow on each link over all the columns, from the visits to each cell."""
        return np.einsum("lg,lg->l", visits.take(self.links.source, axis=0), self._chances)

    def _slopes(self, feature: Array) -> Array:
        """The derivative of V in every cell."""
        links = self.links
        leaving = Sparse((feature, np.arange(len(links)), links.firsts))
        return self._solve(self._factors, leaving @ self._chances)


def _bytes_a_goal(links: Links) -> int:
    """Its factors twice, since new ones are made before the last go, and its tables."""
    return (2 * len(_pattern(links.mdp)[1]) + LINK_TABLES * len(links)) * np.dtype(float).itemsize


@once_per_model
def _pattern(mdp: MDP) -> tuple[Array, Array, Array]:
    """Where the factors of every I - γP may have entries."""
    from cvxbirl.agents.table_kernels import fill_in

    return fill_in(Links(mdp).network)
