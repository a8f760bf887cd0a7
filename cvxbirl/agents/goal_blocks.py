"""The soft agent on a network, solved for a block of goals: what is asked of it, at any discount.

A *cell* is a node and a column of the block. With certain moves a link's log-probability is its
advantage, R + γV(target) - V(source). route_choice.py finds V at discount 1, and
discounted_routes.py below it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from cvxbirl.agents.links import Batch, Links
from cvxbirl.numerics.arrays import Array, Sparse


class GoalBlock(ABC):
    """The agent's values and their derivatives, for some goals.

    Where a method takes `trips`, so many set out from each of its cells, which all have a route.
    A number may be negative.

    Attributes:
        reward: on each link.
    """

    links: Links
    reward: Array
    batch: Batch

    @property
    @abstractmethod
    def has_route(self) -> Array:
        """The (S, columns) mask of the cells from which the goal can be reached."""

    @abstractmethod
    def values(self, nodes: Array, columns: Array | int) -> Array:
        """V in these cells; minus infinity with no route."""

    @abstractmethod
    def policy(self, column: int) -> Array:
        """Each link's probability, for one column."""

    @abstractmethod
    def flows(self, nodes: Array, columns: Array, trips: Array) -> Array:
        """The discounted visits to each link over all columns: the gradient of Σ trips·V in R."""

    @abstractmethod
    def moments(
        self, nodes: Array, columns: Array, trips: Array, features: Sparse
    ) -> tuple[Array, Array]:
        """The gradient and the Hessian of Σ trips·V, in the weights of (K, links) features."""

    @abstractmethod
    def slopes(self, feature: Array, cells: Array) -> Array:
        """The derivative of V in these flat cells, as the reward moves by a feature on links."""

    def log_probabilities(self, taken: Array, columns: Array) -> Array:
        """The log-probability of taking each of these links."""
        links = self.links
        after = links.mdp.discount * self.values(links.target[taken], columns)
        before = np.where(after > -np.inf, self.values(links.source[taken], columns), 0)
        return self.reward[taken] + (after - before)


class Routes(ABC):
    """The agent at one reward.

    Attributes:
        reward: on each link.
    """

    links: Links
    reward: Array

    @abstractmethod
    def blocks(self, batch: Batch) -> Iterator[GoalBlock]:
        """The batch, solved whole or in parts. The columns keep their order."""

    def needs_near_goals(self, batch: Batch) -> bool:
        """Whether this batch would be solved sooner if its goals lay close together."""
        return False


def dense_rows(matrix: Sparse) -> Iterator[Array]:
    """Each row as a dense vector, such as each feature on every link."""
    for begin, end in zip(matrix.indptr, matrix.indptr[1:]):
        row = np.zeros(matrix.shape[1])
        row[matrix.indices[begin:end]] = matrix.data[begin:end]
        yield row
