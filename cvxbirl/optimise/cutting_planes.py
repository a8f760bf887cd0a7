"""Kelley's cutting planes, for a concave f that is known only through an oracle.

Each evaluation gives a plane above f, or a feasibility cut. The master problem maximises the
target with the lowest plane in f's place, which bounds the maximum and says where to look next.
Its answer leaps between corners, so the next point lies only part of the way to it from the best
one so far (the in-out rule of Ben-Ameur and Neto, 2007).
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.optimize import nnls

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.concave import BoundedMaximum, Concave, Oracle, OutsideDomain, Plane, widening
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import solve, solved

ROUGHNESS = 0.002  # an evaluation may be off by this share of the present gap
FIRST_CAUTION = 0.5  # the best point's share of the next one
CAUTION_CHANGE = 0.1  # down after a success; after a failure, up by this share of what is left
MOST_CAUTION = 0.95  # the most that it rises to
CLOSE_UP = 1e-4  # the share of the first box in which an answer that falls short is refined
USEFUL_CUT = 0.01  # a plane must lower the master's answer by this share of the gap


def maximise(
    target: Concave, oracle: Oracle, start: Array, guess: Array | None = None
) -> BoundedMaximum:
    """The maximum, from a start in the prior's support and f's domain.

    A guess need only be in the support.
    """
    search = _Search(target, oracle, start)
    radius = 2 * np.maximum(target.unit, np.abs(start))
    search.evaluate(start, 0)
    if guess is not None:
        share = 1 / max(1, 2 * np.abs((guess - start) / radius).max())
        search.evaluate(start + share * (guess - start), 0)
    answer = widening(target, search.within, start, radius)
    assert answer is not None
    if answer.converged or target.trace.reached_limit:
        return answer
    # Where f is steep, the master's rounding spoils the weights. It shrinks with the box.
    search.centre = search.best
    with suppress(SolverError):
        close = search.within(CLOSE_UP * radius)
        if close.value > answer.value:
            return target.answer(close.weights, close.value, answer.bound, answer.multipliers)
    return answer


@dataclass(frozen=True, eq=False)
class _Proposal:
    """The master's answer, with a multiplier for each plane and then for each cut."""

    weights: Array
    value: float
    multipliers: Array


@dataclass(eq=False)
class _Search:
    """The planes and feasibility cuts found so far, and the best point with its value."""

    target: Concave
    oracle: Oracle
    centre: Array
    planes: list[Plane] = field(default_factory=list)
    cuts: list[Plane] = field(default_factory=list)
    value: float = -np.inf
    best: Array = field(init=False)

    def within(self, radius: Array) -> BoundedMaximum:
        """Iterate until the gap in this box is half the tolerance, or the limit is reached."""
        target = self.target
        caution = FIRST_CAUTION
        for _ in target.trace.allowance():
            proposal = self.master(radius)
            gap = proposal.value - self.value
            enough = target.tolerance(self.value) / 2
            target.trace.tick(self.value, gap)
            if gap <= enough:
                return self.answer(proposal, radius)
            before = self.value
            weights = caution * self.best + (1 - caution) * proposal.weights
            plane = self.evaluate(weights, ROUGHNESS * gap)
            if plane is None:
                caution = max(caution, CAUTION_CHANGE)
            elif self.value > before:
                caution = max(caution - CAUTION_CHANGE, 0)
            else:
                caution = min(caution + CAUTION_CHANGE * (1 - caution), MOST_CAUTION)
                lowered = proposal.value - target.value(plane(proposal.weights), proposal.weights)
                if lowered <= USEFUL_CUT * gap:  # the point was too near the best one
                    caution /= 2
        return self.answer(self.master(radius), radius)

    def evaluate(self, weights: Array, accuracy: float) -> Plane | None:
        """Add the plane at these weights and return it, or else add a feasibility cut."""
        target = self.target
        link = target.link
        try:
            f, plane = self.oracle(weights, accuracy / link.beta if link.power == 1 else 0)
        except OutsideDomain as outside:
            assert outside.cut is not None
            self.cuts.append(outside.cut)
            return None
        self.planes.append(plane)
        if target.value(f, weights) > self.value:
            self.best = weights
            self.value = target.value(f, weights)
            target.trace.path.append(weights)
        return plane

    def master(self, radius: Array) -> _Proposal:
        """Solved for the step from the centre in units of the radius, with rows of size 1."""
        target = self.target
        prior = target.prior
        link = target.link
        centre = self.centre
        size = target.size(self.value)
        n_planes = len(self.planes)
        f_size = (size / link.beta) ** (1 / link.power)
        rows = np.array([[p(centre), *p.slope * radius, 0] for p in self.planes + self.cuts])
        if link.power == 1:  # a constant in f then moves no maximum
            rows[:n_planes, 0] -= rows[:n_planes, 0].min()
        rows[:n_planes, -1] = -f_size
        rows[n_planes:] = -rows[n_planes:]
        spans = np.abs(rows).max(axis=1)
        step = cp.Variable(len(centre))
        f = cp.Variable(1)
        below = rows / spans[:, None] @ cp.hstack([np.ones(1), step, f]) >= 0
        goal = link.expression(f[0], f_size) + prior.change(centre, radius, step)
        constraints = [
            below,
            step <= 1,
            step >= -1,
            *prior.support.step_constraints(centre, radius, step),
        ]

        def check() -> _Proposal | None:
            weights = prior.support.project(centre + radius * solved(step))
            if not prior.support.contains(weights):
                return None
            value = target.value(min(plane(weights) for plane in self.planes), weights)
            return _Proposal(weights, value, size * np.ravel(below.dual_value).clip(0) / spans)

        proposal = solve(goal / size, constraints, check)
        if proposal is None:
            raise SolverError(
                "No solver could take a step within the prior. Simplify its constraints."
            )
        return proposal

    def answer(self, proposal: _Proposal, radius: Array) -> BoundedMaximum:
        """The master only proposes multipliers. The bound that they imply is worked out here."""
        target = self.target
        link = target.link
        n_planes = len(self.planes)
        shares = proposal.multipliers.copy()
        rate = proposal.multipliers[:n_planes].sum()
        if link.power == 1:
            shares = shares * link.beta / rate
            rate = link.beta
        table = np.array([[p.height, *p.slope, 1] for p in self.planes + self.cuts])
        table[n_planes:, :-1] = -table[n_planes:, :-1]
        table[n_planes:, -1] = 0
        height, *slope, _ = shares @ table
        mixture = Plane(height + link.intercept(rate), np.array(slope))
        bound = target.bound(mixture, proposal.weights, self.centre, radius)
        weights = target.repair(self.best)
        if weights is None:
            raise SolverError("The best weights found lie on the very edge of the finite values.")
        value = target.value(self.oracle(weights)[0], weights)
        multipliers = partial(_mixed_multipliers, self.planes + self.cuts, table, shares)
        return target.answer(weights, value, bound, multipliers)


def _mixed_multipliers(planes: list[Plane], table: Array, shares: Array) -> Array:
    """Each plane's multipliers are dear, and K + 2 planes make the same mixture (Carathéodory)."""
    sizes = np.abs(table).max(axis=0)
    columns = (table / np.where(sizes > 0, sizes, 1)).T
    few = nnls(columns, columns @ shares, maxiter=100 * len(planes))[0]
    return np.sum([s * p.multipliers() for p, s in zip(planes, few) if s and p.multipliers], axis=0)
