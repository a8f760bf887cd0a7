"""What one block of goals adds to the likelihood of trips, and to its derivatives.

A decision has the log-probability R + γV(next state) - V(state). So the log-likelihood is
counts·R - Σ departures·V, where a cell's departures are the decisions that leave it less γ times
those that enter it. At discount 1 they cancel along a trip.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import scipy.sparse as sp

from cvxbirl.agents.base import EVEN_ODDS
from cvxbirl.agents.goal_blocks import GoalBlock, Routes, dense_rows
from cvxbirl.agents.links import Batch, Links
from cvxbirl.agents.route_trips import routes_at
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, run_starts

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class DecisionScores:
    """What standard errors need to know of the distinct decisions in `rows`."""

    rows: Array
    scores: Array  # (n, K): the gradient of the log-probability of each
    ties: Array  # (n,): whether it had a choice, and all its open links tie
    fisher: Array  # (K, K), summed over them


class Decisions:
    """The distinct demonstrated decisions, each a link and a goal: all that a worker needs.

    Derivatives are in weights times `sizes`, so that a feature's unit takes none of z's range.

    Attributes:
        taken, counts: each distinct decision's link, and how often it was made.
        row: for each demonstrated decision, its index among the distinct ones.
        batches: the distinct decisions, by their goals.
    """

    def __init__(self, problem: Problem) -> None:
        demos = problem.demos
        mdp = problem.mdp
        assert demos is not None
        self.links = Links(mdp)
        self.sizes = problem.features.sizes
        on_links = problem.features.matrix[self.links.pairs]
        self.features = (on_links @ sp.diags_array(1 / self.sizes)).T.tocsr()  # (K, links)
        taken = self.links.of_pairs(demos.pairs(mdp))
        keys = demos.goals[demos.trajectory] * len(self.links) + taken
        keys, self.row = np.unique(keys, return_inverse=True)  # of each demonstrated decision
        goals, self.taken = np.divmod(keys, len(self.links))
        self.counts = np.bincount(self.row, demos.copies)
        self.batches = self.links.batches(self.links.pairs[self.taken] // mdp.n_actions, goals)
        self.is_open = self.links.open_for(demos.goals)
        self._last: tuple[Array, Routes] | None = None

    def __getstate__(self) -> dict[str, object]:
        """Factors cannot travel, so each worker makes its own."""
        return vars(self) | {"_last": None}

    def routes(self, weights: Array) -> Routes:
        """The agent at these weights. The last is kept, for other batches and derivatives."""
        last = self._last
        if last is None or not np.array_equal(last[0], weights):
            reward = self.links.on_pairs((weights * self.sizes) @ self.features)
            last = weights, routes_at(self.links, reward, self.is_open)
            self._last = last
        return last[1]

    def on_batch(
        self, number: int, work: Callable[["Decisions", GoalBlock], T], weights: Array
    ) -> list[T]:
        """One of the methods below, on each block of the batch with this number."""
        return [work(self, block) for block in self.routes(weights).blocks(self.batches[number])]

    def log_probabilities(self, block: GoalBlock) -> tuple[Array, Array]:
        """The block's rows among the decisions, and their log-probabilities."""
        rows = block.batch.rows
        return rows, block.log_probabilities(self.taken[rows], block.batch.columns)

    def expected(self, block: GoalBlock) -> Array:
        """(K,): the gradient of Σ departures·V, which is the features' expected total."""
        return self.features @ block.flows(*self._departures(block.batch))

    def moments(self, block: GoalBlock) -> tuple[Array, Array]:
        """The same, and its Hessian."""
        return block.moments(*self._departures(block.batch), self.features)

    def with_moments(self, block: GoalBlock) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """`log_probabilities` and `moments`, for the price of one solve for V."""
        return self.log_probabilities(block), self.moments(block)

    def scores(self, block: GoalBlock) -> DecisionScores:
        """The scores of the block's decisions, from all the links that were open at each."""
        batch = block.batch
        width = len(batch.goals)
        taken = self.taken[batch.rows]
        cells = self.links.source[taken].astype(int) * width + batch.columns
        cells, cell = np.unique(cells, return_inverse=True)
        options, owner, columns = self._open_links(block, *np.divmod(cells, width))
        logs = block.log_probabilities(options, columns)
        firsts = run_starts(owner)
        lead = np.maximum.reduceat(logs, firsts) - np.minimum.reduceat(logs, firsts)
        ties = (lead <= EVEN_ODDS) & (np.bincount(owner) > 1)
        slopes = self._advantage_slopes(block, options, columns)
        chosen = np.searchsorted(owner * len(self.links) + options, cell * len(self.links) + taken)
        expected = np.bincount(cell, self.counts[batch.rows])[owner] * np.exp(logs)
        return DecisionScores(
            batch.rows, slopes[:, chosen].T, ties[cell], (slopes * expected) @ slopes.T
        )

    def log_odds(self, block: GoalBlock) -> tuple[Array, int]:
        """Σ (∇Q less its mean in the state)² over all open links, and their number."""
        options, owner, columns = self._open_links(block, *np.nonzero(block.has_route))
        slopes = self._advantage_slopes(block, options, columns)
        exits = np.bincount(owner)[owner]
        for slope in slopes:
            slope -= np.bincount(owner, slope)[owner] / exits
        return slopes @ slopes.T, len(options)

    def _departures(self, batch: Batch) -> tuple[Array, Array, Array]:
        """The nodes and columns of the cells with net departures, and how many each has."""
        taken = self.taken[batch.rows]
        counts = self.counts[batch.rows]
        size = self.links.mdp.n_states
        cells = batch.columns * size + [self.links.source[taken], self.links.target[taken]]
        net = np.bincount(cells.ravel(), np.append(counts, -self.links.mdp.discount * counts))
        cells = np.flatnonzero(net != 0)
        return cells % size, cells // size, net[cells]

    def _open_links(
        self, block: GoalBlock, nodes: Array, columns: Array
    ) -> tuple[Array, Array, Array]:
        """The links with a route that leave these cells, and each one's cell and column."""
        options, owner = self.links.leaving(nodes)
        is_open = block.has_route[self.links.target[options], columns[owner]]
        return options[is_open], owner[is_open], columns[owner[is_open]]

    def _advantage_slopes(self, block: GoalBlock, options: Array, columns: Array) -> Array:
        """(K, n): the gradient of R + γV(target) - V(source) on these open links."""
        ends = np.stack([self.links.source[options], self.links.target[options]])
        cells = np.ravel_multi_index((ends, columns), block.has_route.shape)
        slopes = np.empty((len(self.sizes), len(options)))
        for k, feature in enumerate(dense_rows(self.features)):
            before, after = block.slopes(feature, cells)
            slopes[k] = feature[options] + (self.links.mdp.discount * after - before)
        return slopes
