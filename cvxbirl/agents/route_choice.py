"""The soft agent when moves are certain and the discount is 1, for a block of goals at a time.

Then z = exp(V) solves a linear system, (I - M)z = e_goal with M(s,s') = Σ_a exp R(s,a), so one
factorisation serves every goal (Fosgerau, Frejinger and Karlström 2013).

On a long route z leaves the range of a float. The reward is then shaped by a potential φ near V,
R + φ(s') - φ(s), which changes no choice and makes z = exp(V - φ). Goals that lie close together
share one potential, and so one factorisation. Under very large weights no two can, and each has its
own system, which newton_block.py factors together with the others.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from cvxbirl.agents.goal_blocks import GoalBlock, Routes, dense_rows
from cvxbirl.agents.links import Batch, Links
from cvxbirl.agents.newton_block import NewtonBlock
from cvxbirl.errors import SolverError
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, Sparse, first, incidence
from cvxbirl.numerics.factor import superlu
from cvxbirl.planning.soft import MAX_STEPS, divergence, soft_plan
from cvxbirl.planning.table_systems import TableSystems

# Z is trusted while its positive entries lie within this ratio of each other. A path whose odds
# underflow in the factors, or are dropped as negligible, then has a probability under 1e-20.
RANGE = 1e260
NEGLIGIBLE = 1e-280  # a link's odds count as 0 below this
PARTS = 4  # into which a batch is cut if its goals lie too far apart for one potential


class RouteChoice(Routes):
    """The agent at one (S, A) reward. Raises `UnboundedError` if the values diverge.

    Attributes:
        is_open: `links.open_for` the goals that will be asked about. The other links get no odds,
            so a loop that all those goals close may gain without harm.
        unshaped: the system with no potential, which is tried first. None if it overflows.
    """

    def __init__(self, links: Links, reward: Array, is_open: Array) -> None:
        self.links = links
        self.is_open = is_open
        self.reward = reward.ravel()[links.pairs]
        self._refuse_free_loops()
        self.unshaped = self._system(np.zeros(links.mdp.n_states))

    @staticmethod
    def suits(mdp: MDP) -> bool:
        """Whether the discount is 1 and every move is certain."""
        return mdp.discount == 1 and mdp.transitions.nnz == mdp.available.sum()

    def blocks(self, batch: Batch) -> Iterator[GoalBlock]:
        block = self.unshaped.block(batch) if self.unshaped else None
        return iter([block]) if block else self._shaped_blocks(batch)

    def needs_near_goals(self, batch: Batch) -> bool:
        return not (self.unshaped and self.unshaped.block(batch))

    def _refuse_free_loops(self) -> None:
        """Refuse a loop with no costly link.

        Its values diverge so fast that the factors would overflow, and so prove nothing.
        """
        links = self.links
        free = (self.reward >= 0) & self.is_open
        source = links.source[free]
        target = links.target[free]
        moves = incidence(source, target, (links.mdp.n_states, links.mdp.n_states))
        component = csgraph.connected_components(moves, connection="strong")[1]
        looping = source[component[source] == component[target]]
        if len(looping):
            raise divergence(links.mdp, first(links.node == looping[0]))

    def _shaped_blocks(self, batch: Batch) -> Iterator[GoalBlock]:
        """The batch in parts, each solved under a potential of its own.

        A part whose goals lie too far apart for one potential is cut. Until some part has been
        solved, all the waiting ones are cut with it, since they would most likely fail too.
        """
        parts = [batch]
        any_solved = False
        while parts:
            part = parts[0]
            size = len(part.goals)
            block = self._shaped(part, self._best_routes(part.goals))
            if not block and 1 < size <= PARTS and self._has_tables:
                yield from self._apart(part if any_solved else batch)
                parts = parts[1:] if any_solved else []
                continue
            if not block and size > 1:
                too_wide = 1 if any_solved else len(parts)
                smaller = math.ceil(size / PARTS)
                pieces = [piece for wide in parts[:too_wide] for piece in wide.split(smaller)]
                parts = pieces + parts[too_wide:]
                continue
            if not block:  # so many routes compete that the best one's cost is far from V
                block = self._shaped(part, self._soft_values(part.goals[0]))
            if not block:
                raise SolverError("The soft values are too large for a double. Rescale the reward.")
            yield block
            parts = parts[1:]
            any_solved = True

    @property
    def _has_tables(self) -> bool:
        return self.links.is_large and TableSystems.suit(self.links.mdp)

    def _apart(self, batch: Batch) -> Iterator[GoalBlock]:
        """The batch, with a potential for each goal."""
        for part in batch.split(TableSystems.of(self.links.mdp).width):
            values = self._values_apart(part)
            if values is not None:
                yield NewtonBlock(self, part, values)
                continue
            for single in part.split(1):  # one of them needs a better potential, or diverges
                yield from self._shaped_blocks(single)

    def _values_apart(self, batch: Batch) -> Array | None:
        """V, (S, columns), by each goal's own linear system. None if any is out of range."""
        links = self.links
        systems = TableSystems.of(links.mdp)
        potentials = np.column_stack([self._best_routes([own]) for own in batch.goals])
        has_route = potentials > -np.inf
        with np.errstate(all="ignore"):
            shaped = self.reward[:, None] + potentials.take(links.target, axis=0)
            shaped -= np.where(has_route, potentials, 0).take(links.source, axis=0)
            factors = systems.factor(np.exp(shaped, out=shaped))
            returns = systems.inverse_pivots(factors)
            if not ((returns > 0) & (returns < MAX_STEPS)).all():
                return None
            z = np.zeros(potentials.shape)
            z[links.ends(batch.goals)] = 1
            values = potentials + np.log(systems.solve(factors, z))
        return values if z.max() < RANGE and np.isfinite(values[has_route]).all() else None

    def _shaped(self, batch: Batch, potential: Array) -> GoalBlock | None:
        system = self._system(potential)
        return system.block(batch) if system else None

    def _best_routes(self, goals: Sequence[Array]) -> Array:
        """Minus the cost of the cheapest route to any of the goals, with gains counted as 0."""
        ends = np.unique(self.links.ends(goals)[0])
        return -csgraph.dijkstra(self._costs_backwards, indices=ends, min_only=True)

    @cached_property
    def _costs_backwards(self) -> Sparse:
        return self.links.matrix(-self.reward.clip(max=0)).T.tocsr()

    def _soft_values(self, goals: Array) -> Array:
        """V at each node for one column, found in logs: the slow potential that always serves."""
        links = self.links
        own = links.mdp.restricted(links.on_pairs(links.open_for(goals)) > 0)
        values = soft_plan(own, links.on_pairs(self.reward) * own.available).values
        potential = np.empty(len(values))
        potential[links.node] = np.where(own.ends, -np.inf, values)
        potential[links.ends([goals])[0]] = 0
        return potential

    def _system(self, potential: Array) -> "RouteSystem | None":
        """The system under a potential, which is 0 at the goals and -∞ with no route.

        None if the odds or the factors overflow.
        """
        links = self.links
        with np.errstate(invalid="ignore", over="ignore"):
            shaped = self.reward + (potential.take(links.target) - potential.take(links.source))
            matters = (shaped > np.log(NEGLIGIBLE)) & self.is_open
            odds = np.exp(shaped, out=np.zeros(len(links)), where=matters)
        if odds.max() < RANGE:
            with suppress(SolverError):
                return RouteSystem(self, potential, odds)
        return None


class RouteSystem:
    """The factors of I - M, under one potential.

    Attributes:
        potential: φ at each node.
        odds: exp(R + φ(target) - φ(source)) on each link. They are the entries of M.
    """

    def __init__(self, routes: RouteChoice, potential: Array, odds: Array) -> None:
        self.links = routes.links
        self.reward = routes.reward
        self.potential = potential
        self.odds = odds
        # The transpose is factored, since its columns are the rows that substitution reads.
        identity = sp.eye_array(len(potential), format="csr")
        self._factors = superlu((identity - self.links.matrix(odds)).T, "NATURAL")
        # The values are finite exactly when I - M is an M-matrix, whose pivots are all positive.
        # One over a pivot counts the returns to its node.
        pivots = self._factors.U.diagonal()
        wrong = ~(pivots > 1 / MAX_STEPS)
        if wrong.any() and np.isfinite(pivots[first(wrong)]):
            raise divergence(self.links.mdp, first(self.links.node == first(wrong)))
        if wrong.any():
            raise SolverError("The factors overflow.")

    def block(self, batch: Batch) -> GoalBlock | None:
        """The solution z for these goals, or None if it is out of a float's range."""
        z = np.zeros((len(self.potential), len(batch.goals)))
        z[self.links.ends(batch.goals)] = 1
        z = self.solve(z)
        return LinearBlock(self, batch, z) if self._is_in_range(z) else None

    def _is_in_range(self, z: Array) -> bool:
        """Whether no entry has overflowed or underflowed.

        A node with a link to a positive entry has a route, so its own entry must not be tiny.
        """
        links = self.links
        top = z.max()
        small = (z < top / RANGE) & links.has_exit[:, None]
        lost = small.any() and (small & (links.sums(np.ones(len(links)), z) > 0)).any()
        return top < RANGE and not lost

    def solve(self, table: Array, transpose: bool = False) -> Array:
        """(I - M)⁻¹ or its transpose, times an (S, goals) table that may be overwritten."""
        if not self.links.is_large or table.shape[1] == 1:
            return self._factors.solve(table, "N" if transpose else "T")
        from cvxbirl.agents.link_kernels import substitute
        from cvxbirl.numerics.compiling import raw

        lower, upper = self._by_rows if transpose else (self._factors.U, self._factors.L)
        substitute(raw(lower), table, False)
        substitute(raw(upper), table, True)
        return table

    @cached_property
    def _by_rows(self) -> tuple[Sparse, Sparse]:
        return self._factors.L.tocsr(), self._factors.U.tocsr()


class LinearBlock(GoalBlock):
    """z for a batch of goals. It is 0 exactly in the cells with no route."""

    def __init__(self, system: RouteSystem, batch: Batch, z: Array) -> None:
        self.system = system
        self.links = system.links
        self.reward = system.reward
        self.batch = batch
        self.z = z

    @cached_property
    def has_route(self) -> Array:
        return self.z > 0

    def values(self, nodes: Array, columns: Array | int) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.z[nodes, columns]) + self.system.potential[nodes]

    def policy(self, column: int) -> Array:
        z = np.ascontiguousarray(self.z[:, column])
        before = np.where(z > 0, z, 1).take(self.links.source)
        return self.system.odds * z.take(self.links.target) / before

    def flows(self, nodes: Array, columns: Array, trips: Array) -> Array:
        return self._flows(self._adjoint(nodes, columns, trips), self.z)

    def moments(
        self, nodes: Array, columns: Array, trips: Array, features: Sparse
    ) -> tuple[Array, Array]:
        """With z' the derivative of z, V'' = z''/z - (z'/z)²."""
        adjoint = self._adjoint(nodes, columns, trips)
        flows = self._flows(adjoint, self.z)
        size = features.shape[0]
        half = np.empty((size, size))
        slopes = np.empty((size, len(nodes)))
        for k, feature in enumerate(dense_rows(features)):
            change = self._change(feature)
            half[k] = features @ (flows * feature / 2 + self._flows(adjoint, change))
            slopes[k] = change[nodes, columns] / self.z[nodes, columns]
        return features @ flows, half + half.T - (slopes * trips) @ slopes.T

    def slopes(self, feature: Array, cells: Array) -> Array:
        return self._change(feature).take(cells) / self.z.take(cells)

    def _adjoint(self, nodes: Array, columns: Array, trips: Array) -> Array:
        """The visits to each cell over its z, when so many trips set out from these cells."""
        table = np.zeros(self.z.shape)
        np.add.at(table, (nodes, columns), trips / self.z[nodes, columns])
        return self.system.solve(table, transpose=True)

    def _flows(self, adjoint: Array, z: Array) -> Array:
        """The visits to each link over all the goals, Σ adjoint(source)·odds·z(target).

        They are linear in z, so with its derivative as `z` this gives a term of theirs.
        """
        with np.errstate(over="ignore", invalid="ignore"):  # only where the odds are negligible
            products = self.links.products(adjoint, z)
        return self.system.odds * np.where(self.system.odds > 0, products, 0)

    def _change(self, feature: Array) -> Array:
        """The derivative of z when the reward moves by a feature on links."""
        return self.system.solve(self.links.sums(self.system.odds * feature, self.z))
