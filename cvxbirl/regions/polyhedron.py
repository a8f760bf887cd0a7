"""Optimisation over the weights that make a policy optimal.

Under a fixed policy each action's slack V^π - Q^π is linear in the weights. With few features
those rows are worked out, and given to the solver only once they are violated. With many, the
solver gets the sparse form with V as a variable. Weights are in units of `unit`, and each row
is divided by its length.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import SolverError, UnexplainedError
from cvxbirl.model.features import Features
from cvxbirl.model.policies import pooled
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import SIMPLEX_FIRST, attempts, solved
from cvxbirl.planning.evaluation import advantages
from cvxbirl.planning.width import is_narrow
from cvxbirl.regions.gradients import Region
from cvxbirl.regions.optimality import slack_matrix

FEASIBLE = 1e-9


@dataclass(frozen=True, eq=False)
class Optimum:
    point: Array
    margin: float
    duals: Array  # one for each row


class Polyhedron:
    def __init__(self, features: Features, policy: Array, support: LogDensity) -> None:
        self.features, self.support, mdp = features, support, features.mdp
        self.unit = support.extent(1 / features.sizes)
        self.region = Region(features, policy)
        resolvent, factored = self.region.resolvent, is_narrow(mdp)
        if factored:
            resolvent.factor()
        rival = mdp.available & (pooled(policy, features.twins) == 0)
        pairs = np.flatnonzero(rival | ((policy > 0) & (policy < 1)))
        size = (abs(features.matrix) @ self.unit).reshape(mdp.shape)
        worth = resolvent.values(size)
        size = (size + mdp.expected(worth) + worth[:, None]).ravel()[pairs]
        self._matrix: Array | None = None
        if len(features) <= 64 or len(pairs) * len(features) <= 2_000_000:
            self._matrix = -self.region.advantage_change(np.arange(mdp.n_states))[pairs]
            self._matrix *= self.unit
            lengths = np.linalg.norm(self._matrix, axis=1)
        else:
            probes = np.random.default_rng(0).standard_normal((8, len(features)))
            lengths = np.sqrt(np.mean([self._slack(probe)[pairs] ** 2 for probe in probes], axis=0))
        # Only factors make each value accurate to its own size.
        noise = (
            2e-15 * size
            if factored and self._matrix is not None
            else np.full(len(pairs), 1e-14 * size.max(initial=0))
        )
        visible = lengths > 1000 * noise + 1e-290
        self.always_tied = pairs[~visible & rival.ravel()[pairs]]
        self.pairs, self.lengths = pairs[visible], lengths[visible]
        self.rival = rival.ravel()[self.pairs]  # the other rows are mixed actions, which must tie
        self.noise = noise[visible] / self.lengths
        self._active = np.full(len(self.pairs), self._matrix is None)
        if self._matrix is not None:
            self._matrix = self._matrix[visible] / self.lengths[:, None]

    def slacks(self, point: Array) -> Array:
        if self._matrix is not None:
            return self._matrix @ point
        return self._slack(point)[self.pairs] / self.lengths

    def maximise(
        self,
        radius: float,
        slope: Array | None = None,
        target: Array | None = None,
        margins: Array | None = None,
        rows: Array | None = None,
    ) -> Optimum:
        """Within |point| <= radius, maximise one of: slope·point; nearness to a target; t <= radius
        with slack >= t·margins. `rows` masks the constraints to respect."""
        rows = np.ones(len(self.pairs), bool) if rows is None else rows
        margins = np.zeros(len(self.pairs)) if margins is None else margins
        while True:
            best = self._solve(radius, slope, target, margins, np.flatnonzero(self._active & rows))
            short = best.margin * margins - self._leeway(margins) - self.slacks(best.point)
            short[self._active | ~rows] = 0
            worst = np.argsort(-short)[: 10 * len(self.unit)]
            worst = worst[short[worst] > 0.1 * FEASIBLE * max(1, np.abs(best.point).max())]
            if not len(worst):
                return best
            self._active[worst] = True

    def _leeway(self, margins: Array) -> Array:
        """A row that rounding blurs must not cut off weights that are really inside."""
        return np.where(margins > 0, 0, self.noise)

    def _slack(self, point: Array) -> Array:
        return -advantages(self.region.resolvent, self.features.reward(self.unit * point)).ravel()

    def _expression(self, point: Any, rows: Array) -> tuple[Any, list[Any]]:
        if self._matrix is not None:
            return self._matrix[rows] @ point, []
        mdp, size = self.features.mdp, (self.features.sizes * self.unit).max()
        both = sp.hstack(
            [slack_matrix(mdp) * size, -self.features.matrix.multiply(self.unit)], format="csr"
        )
        x = cp.hstack([cp.Variable(int((~mdp.ends).sum())), point])
        followed = self.region.resolvent.average(both)[~mdp.ends] / size
        return sp.diags_array(1 / self.lengths[rows]) @ both[self.pairs[rows]] @ x, [
            followed @ x == 0
        ]

    def _solve(
        self, radius: float, slope: Array | None, target: Array | None, margins: Array, rows: Array
    ) -> Optimum:
        point, margin = cp.Variable(len(self.unit)), cp.Variable()
        metric = (self.unit / self.unit.max()) ** 2
        goal = margin if slope is None else slope @ point
        goal = goal if target is None else -metric @ cp.square(point - target) / 2
        constraints = [point <= radius, point >= -radius, margin <= radius]
        constraints += [] if slope is None and target is None else [margin == 0]
        constraints += self.support.constraints(0 * self.unit, self.unit, point)
        floors = -self._leeway(margins)[rows]
        if len(rows):
            slack, ties = self._expression(point, rows)
            constraints += [*ties, slack >= margin * margins[rows] + floors]
        outcomes = set()
        for _, outcome in attempts(goal, constraints, SIMPLEX_FIRST):
            outcomes.add(outcome)
            if outcome != "solved":
                continue
            found = self.support.project(self.unit * solved(point)) / self.unit
            duals = np.zeros(len(self.pairs))
            duals[rows] = np.maximum(constraints[-1].dual_value, 0) if len(rows) else 0
            room = self.slacks(found)[rows] - solved(margin) * margins[rows] - floors
            rise = (
                metric * (target - found)
                if target is not None
                else 0 * found
                if slope is None
                else slope
            )
            size = max(1, np.abs(found).max())
            feasible = room.min(initial=0) >= -10 * FEASIBLE * size and self.support.contains(
                self.unit * found
            )
            spare = (
                (radius - float(solved(margin))) * max(0, 1 - duals @ margins)
                if goal is margin
                else 0
            )
            if (
                feasible
                and self._gap(found, rise, duals, radius) + duals[rows] @ room + spare
                <= 1e-7 * radius * size
            ):
                return Optimum(found, float(solved(margin)), duals)
        if "infeasible" in outcomes and "solved" not in outcomes:
            raise UnexplainedError(
                "No weights that the prior allows make the policy optimal. `conflict` names the "
                "decisions at fault."
            )
        raise SolverError("No solver gave an answer that passed its check. Rescale the features.")

    def _gap(self, point: Array, rise: Array, duals: Array, radius: float) -> float:
        """By weak duality, the most that any weights could gain on this point."""
        if self.support.custom:  # no closed form
            return 0
        mdp, weights = self.features.mdp, self.unit * point
        if self._matrix is not None:
            pull = duals @ self._matrix
        else:
            on_pairs = np.bincount(self.pairs, duals / self.lengths, mdp.available.size).reshape(
                mdp.shape
            )
            on_pairs = on_pairs.sum(axis=1, keepdims=True) * self.region.policy - on_pairs
            pull = self.features.totals(self.region.resolvent.pull_back(on_pairs)) * self.unit
        return self.support.linear_gain(
            (rise + pull) / self.unit, weights, -radius * self.unit, radius * self.unit
        )
