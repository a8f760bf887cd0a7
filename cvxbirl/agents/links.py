"""A model with certain moves as a network, and its goals in blocks.

Each available pair has one successor, so it is a *link* from one node to another. Route choice
works on *tables*, with a row for each node and a column for each goal of a batch. Goals that lie
close together go in one batch, since they can then share a factorisation. Goals in separate parts
of the model, such as the groups of `stack`, share a column.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from cvxbirl import switches
from cvxbirl.model import graph
from cvxbirl.model.goals import copy_numbers, separate_parts
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, Sparse, grouped, ranges
from cvxbirl.numerics.threads import one_thread
from cvxbirl.planning.width import Network, node_numbers

# The columns in one batch. It is fixed, so that no sum depends on how many cores there are.
GOALS_AT_A_TIME = 64
# A goal's distances from a few far-flung goals, the landmarks, serve as its coordinates. There are
# this many landmarks, and one more for every GOALS_A_LANDMARK goals.
LEAST_LANDMARKS = 4
GOALS_A_LANDMARK = 50


@dataclass(frozen=True, eq=False)
class Batch:
    """A few goals, and the rows bound for them in some list of decisions or trips."""

    goals: Sequence[Array]  # of each column
    rows: Array
    columns: Array  # of each row, in rising order

    @classmethod
    def of(cls, goals: Array | Sequence[Array]) -> "Batch":
        """With one row for each column, from the goal or the goals of each."""
        numbers = np.arange(len(goals))
        return cls([np.atleast_1d(own) for own in goals], numbers, numbers)

    def split(self, size: int) -> list["Batch"]:
        """Into batches of so many columns."""
        firsts = np.arange(0, len(self.goals), size)
        cuts = np.searchsorted(self.columns, firsts)[1:]
        parts = zip(firsts.tolist(), np.split(self.rows, cuts), np.split(self.columns, cuts))
        return [Batch(self.goals[n : n + size], rows, columns - n) for n, rows, columns in parts]


class Links:
    """A model's available pairs, as links from `source` to `target`.

    States are renumbered so that factors stay sparse: state s is the *node* `node[s]`. Links are
    sorted by their source, and then by action.

    Attributes:
        node: (S,), each state's node.
        pairs, source, target: for each link, its flat pair and its two nodes.
        firsts: (S + 1,), where each node's links begin, as in a CSR matrix.
        has_exit: (S,), the mask of the nodes that some link leaves.
        is_large: whether compiled loops are worth loading.
    """

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.node = node_numbers(mdp)
        self.is_large = mdp.n_states > switches.SMALL_MODEL
        pairs = np.flatnonzero(mdp.available)
        source = self.node[pairs // mdp.n_actions]
        order = np.argsort(source, kind="stable")
        self.pairs = pairs[order]
        self.source = source[order]
        self.target = self.node[mdp.transitions.indices[order]]
        self.firsts = np.searchsorted(self.source, np.arange(mdp.n_states + 1)).astype(np.int32)
        self.has_exit = np.diff(self.firsts) > 0
        self._horizons = np.flatnonzero(mdp.horizons)

    @property
    def network(self) -> Network:
        return self.firsts.view(np.uint32), self.source.view(np.uint32), self.target.view(np.uint32)

    def __len__(self) -> int:
        return len(self.pairs)

    def of_pairs(self, pairs: Array) -> Array:
        """The links of these available pairs."""
        links = np.empty(self.mdp.available.size, np.int32)
        links[self.pairs] = np.arange(len(self))
        return links[pairs]

    def on_pairs(self, on_links: Array, elsewhere: float = 0) -> Array:
        """(S, A), from an amount on each link."""
        table = np.full(self.mdp.shape, float(elsewhere))
        table.ravel()[self.pairs] = on_links
        return table

    def matrix(self, on_links: Array) -> Sparse:
        """From node to node, with these amounts on the links. Parallel links stay apart."""
        return sp.csr_array((on_links, self.target, self.firsts), shape=(self.mdp.n_states,) * 2)

    def leaving(self, nodes: Array) -> tuple[Array, Array]:
        """The links that leave these nodes, and for each its node's index among them."""
        exits = self.firsts[nodes + 1] - self.firsts[nodes]
        owner = np.repeat(np.arange(len(nodes)), exits)
        return ranges(self.firsts[nodes], exits), owner

    def ends(self, goals: Array | Sequence[Array]) -> tuple[Array, Array]:
        """The nodes where a trip may end, each with its column, from the goals of each column."""
        ends = [
            self.mdp.terminal if np.any(own == NONE) else np.append(own, self._horizons)
            for own in goals
        ]
        columns = np.repeat(np.arange(len(ends)), list(map(len, ends)))
        return self.node[np.concatenate(ends)], columns

    def open_for(self, goals: Array) -> Array:
        """The mask of the links that a trip to at least one of these goals may take."""
        if (goals == NONE).any():
            return np.ones(len(self), bool)
        arrived = np.zeros(self.mdp.n_states, bool)
        arrived[self.node[goals]] = True
        arrived[self.node[self._horizons]] = True
        return graph.reaching(self.matrix(np.ones(len(self))), arrived)[self.target]

    def sums(self, on_links: Array, table: Array) -> Array:
        """Σ amount·table[target] over each node's links, for an (S, goals) table."""
        if not self.is_large:
            return self.matrix(on_links) @ table
        from cvxbirl.agents.link_kernels import multiply

        firsts, _, target = self.network
        return multiply((firsts, target, on_links), table)

    def products(self, left: Array, right: Array) -> Array:
        """left[source]·right[target] for each link, from two (S, goals) tables."""
        if not self.is_large:
            return np.einsum("lg,lg->l", left[self.source], right[self.target])
        from cvxbirl.agents.link_kernels import link_products

        _, source, target = self.network
        return link_products(source, target, left, right)

    def batches(self, states: Array, goals: Array) -> list[Batch]:
        """The rows of a list with a state and a goal in each, cut into batches.

        Goals that lie close together share a batch, and those in separate parts share a column.
        """
        distinct, which = np.unique(goals, return_inverse=True)
        parts = separate_parts(self.mdp, states, goals)
        column = copy_numbers(parts, distinct)
        if column.max(initial=0) >= LEAST_LANDMARKS:
            order = self._by_nearness(distinct)
            column[order] = copy_numbers(parts, distinct[order])
        return _batches(distinct, column, which)

    def goal_by_goal(self, goals: Array, by_nearness: bool) -> list[Batch]:
        """As `batches`, with a column for each goal. Without `by_nearness` they rise."""
        distinct, which = np.unique(goals, return_inverse=True)
        order = self._by_nearness(distinct) if by_nearness else np.arange(len(distinct))
        return _batches(distinct, np.argsort(order), which)

    @one_thread  # so that rounding, and with it the order, is the same on any number of cores
    def _by_nearness(self, goals: Array) -> Array:
        """An order in which each aligned run of 2, 4, 8, ... goals lies close together."""
        if len(goals) <= LEAST_LANDMARKS:
            return np.arange(len(goals))
        one_way = self.matrix(np.ones(len(self)))
        streets = one_way + one_way.T
        nodes = self.node[goals]
        steps = np.empty((0, len(goals)))
        landmark = 0
        for _ in range(LEAST_LANDMARKS + len(goals) // GOALS_A_LANDMARK):
            away = csgraph.dijkstra(streets, indices=nodes[landmark], unweighted=True)[nodes]
            steps = np.vstack([steps, away.clip(max=len(self))])
            landmark = int(steps.min(axis=0).argmax())
        return _bisected(steps, np.arange(len(goals)))


def _batches(goals: Array, column: Array, which: Array) -> list[Batch]:
    """From distinct goals with the column of each, and each row's index among them."""
    rows = np.argsort(column[which], kind="stable")
    by_column = [goals[own] for own in grouped(column)[1]]
    return Batch(by_column, rows, column[which[rows]]).split(GOALS_AT_A_TIME)


def _bisected(coordinates: Array, points: Array) -> Array:
    """The points, in an order that keeps close ones together.

    They are sorted along their principal axis and cut at a power of two, and so on for each side.
    """
    if len(points) <= LEAST_LANDMARKS:
        return points
    own = coordinates[:, points] - coordinates[:, points].mean(axis=1, keepdims=True)
    along = np.linalg.svd(own, full_matrices=False)[2][0]
    points = points[np.argsort(along, kind="stable")]
    cut = 2 ** ((len(points) - 1).bit_length() - 1)  # the largest power of two below their number
    return np.concatenate([_bisected(coordinates, side) for side in np.split(points, [cut])])
