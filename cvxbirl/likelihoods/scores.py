"""Scores: the gradients of the observations' log-probabilities, held without an (N, K) table.

Their outer products, summed over observations or over whole trajectories, are the middle of the
sandwich that gives robust and clustered standard errors.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.model.noise import FEWEST_CLUSTERS
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, Sparse, incidence
from cvxbirl.numerics.symmetric import Implicit, Product, Symmetric, row_blocks


@dataclass(frozen=True, eq=False)
class Units:
    """The independent parts of a sample: its clusters or else trajectories, then its comparisons.

    Attributes:
        members: (units, trajectories and comparisons), how many copies of each a unit holds. None
            if no clusters are named, so that each copy is a unit.
        copies: (units,), how many there are of each.
    """

    members: Sparse | None
    copies: Array

    @classmethod
    def of(cls, problem: Problem) -> "Units":
        """The problem's clusters, if it names enough of them, and otherwise its trajectories."""
        demos = problem.demos
        copies = problem.copies
        if demos is None or demos.clusters is None or demos.cluster.max() + 1 < FEWEST_CLUSTERS:
            return cls(None, copies)
        clusters = sp.csr_array((demos.weights, (demos.cluster, np.arange(len(demos)))))
        comparisons = copies[len(demos) :]
        members = sp.block_diag([clusters, sp.eye_array(len(comparisons))], format="csr")
        return cls(sp.csr_array(members), np.append(np.ones(clusters.shape[0]), comparisons))

    @property
    def are_named(self) -> bool:
        return self.members is not None

    def totals(self, each: Any) -> Any:
        """For one copy of each unit, the total of rows for each trajectory and comparison."""
        return each if self.members is None else self.members @ each


@dataclass(frozen=True, eq=False)
class Scores:
    """Each score is a sum of a few rows of one (m, K) table, such as a row for each pair.

    The table is given by its entries, and by its products for when K is too large for them.
    """

    entries: Callable[[], Array]
    push_forward: Product  # table @ (K, c)
    pull_back: Product  # tableᵀ @ (m, c)
    observations: Sparse  # (N, m): the rows that make up each distinct observation
    counts: Array  # (N,): how often each was seen
    trajectories: Sparse  # (n, m): likewise for one copy of each trajectory
    copies: Array  # (n,): the trajectories' weights

    @classmethod
    def of_table(
        cls, table: Array | Sparse, counts: Array, trajectories: Sparse, copies: Array
    ) -> "Scores":
        """From a table that is at hand, and has one row for each distinct observation."""
        return cls(
            lambda: table if isinstance(table, np.ndarray) else table.toarray(),
            lambda vectors: table @ vectors,
            lambda vectors: table.T @ vectors,
            sp.eye_array(table.shape[0], format="csr"),
            counts,
            trajectories,
            copies,
        )

    def among(self, units: Units) -> "Scores":
        """With each unit in the place of a trajectory."""
        if not units.are_named:
            return self
        trajectories = units.totals(self.trajectories)
        return replace(
            self, entries=lambda: self.table, trajectories=trajectories, copies=units.copies
        )

    @cached_property
    def table(self) -> Array:
        return self.entries()

    @property
    def by_trajectory(self) -> Array:
        """(n, K): the score of one copy of each trajectory."""
        return self.trajectories @ self.table

    @cached_property
    def outer_product(self) -> Symmetric:
        """Σ score·scoreᵀ over the observations."""
        return self._outer(self.observations, self.counts)

    @cached_property
    def clustered_outer_product(self) -> Symmetric:
        """Σ score·scoreᵀ over the trajectories."""
        return self._outer(self.trajectories, self.copies)

    def _outer(self, members: Sparse, counts: Array) -> Symmetric:
        """Σ count·score·scoreᵀ, where each row of `members` sums rows of the table to a score."""

        def product(vectors: Array) -> Array:
            along = members @ self.push_forward(vectors)
            return self.pull_back(members.T @ (counts[:, None] * along))

        def entries() -> Array:
            size = self.table.shape[1]
            total = np.zeros((size, size))
            for block in row_blocks(len(counts), size):
                scores = members[block] @ self.table
                total += scores.T @ (counts[block, None] * scores)
            return total

        return Implicit(product, entries)


def membership(group: Array, row: Array, n_rows: int) -> Sparse:
    """(groups, n_rows): how often each group holds each row."""
    return incidence(group, row, (group.max() + 1, n_rows))
