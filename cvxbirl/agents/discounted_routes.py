"""The soft agent when moves are certain and the discount is below 1, a block of goals at a time.

V = log Σ exp(R + γV(target)) is then linear in nothing, so each goal takes Newton steps of its own.
Nothing is kept from one reward to the next, so the answers do not depend on what came before.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csgraph

from cvxbirl import switches
from cvxbirl.agents.goal_blocks import GoalBlock, Routes
from cvxbirl.agents.links import Batch, Links
from cvxbirl.agents.newton_block import NewtonBlock
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array
from cvxbirl.planning.table_systems import TableSystems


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
        return is_large and TableSystems.suit(mdp)

    def blocks(self, batch: Batch) -> Iterator[GoalBlock]:
        parts = batch.split(TableSystems.of(self.links.mdp).width)
        return (NewtonBlock(self, part, self._guess(part)) for part in parts)

    def _guess(self, batch: Batch) -> Array:
        """The values of the routes with the fewest links, if each link earned the same."""
        links = self.links
        discount = links.mdp.discount
        ends, columns = links.ends(batch.goals)
        steps = np.column_stack(
            [
                csgraph.dijkstra(self.backwards, indices=ends[columns == column], min_only=True)
                for column in range(len(batch.goals))
            ]
        )
        best = np.maximum.reduceat(self.reward, links.firsts[:-1][links.has_exit])
        values = best.mean() * (1 - discount**steps) / (1 - discount)
        may_go_on = np.array([NONE in own for own in batch.goals])  # with no goal, for ever
        return np.where((steps < np.inf) | may_go_on, values, -np.inf)
