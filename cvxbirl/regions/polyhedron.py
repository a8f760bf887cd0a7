"""Checked programs over the weights that meet some inequalities, slack(w) >= 0, and a prior.

A solver only proposes. Its weights are checked by recomputing the slacks. Its multipliers give
a cut, an inequality that every weight of the set meets, and so a bound on the optimum over the
prior's whole support. The search moves to a wider frame until the two agree. The set is called
empty only on such a bound, and a value infinite only on a checked ray.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import attempts, solved
from cvxbirl.regions.support import SearchBox, Support

# All are shares of the size of the terms in question.
FEASIBLE = 1e-9  # ten times what the solvers are asked for; a thinner margin is a tie
VIOLATION = 1e-8  # the most by which an accepted answer misses an inequality
GAP = 1e-7  # the most by which it misses its bound
RAY_GAIN = 1e-6  # a direction that gains less may owe that to its violations
DUST = 1e-11  # a solver's zero
EDGE = 0.99  # of a frame: beyond it, the frame may be what holds an answer back


@dataclass(frozen=True, eq=False)
class Cut:
    """The inequality height + slope·w >= 0, as a sum of others with these `multipliers`."""

    height: float
    slope: Array
    terms: Array  # (K,): the size of what was summed into each slope, which sets its rounding
    multipliers: Array


class Inequalities(Protocol):
    """n concave slacks that zero weights meet. A solver sees each divided by its length."""

    strict: Array  # (n,) mask of those that can be above zero; the others are halves of equations
    solvers: tuple[str, ...]  # in the order that suits the program

    def lengths(self, frame: SearchBox) -> Array:
        """The size of each slack within a frame."""

    def pose(
        self, frame: SearchBox, step: cp.Variable, floors: Margins
    ) -> tuple[list[cp.Constraint], Callable[[], Cut | None]]:
        """Constraints that keep slacks above the floors, and the cut once they are solved."""

    def violations(self, frame: SearchBox, weights: Array, floors: Margins) -> Array:
        """By how much each slack, over its length, falls below its solved floor."""

    def admit(self, violations: Array) -> bool:
        """Pose the worst violated inequalities from now on. False if they already were."""


@dataclass(frozen=True, eq=False)
class Margins:
    """slack / length >= rates·margin, for the inequalities under `mask`."""

    mask: Array
    rates: Array
    margin: cp.Variable
    lenient: bool  # each slack may fall short by its own rounding


@dataclass(frozen=True, eq=False)
class Extremum:
    weights: Array
    margin: float
    frame: SearchBox
    cut: Cut | None  # None if the solver's multipliers give none
    rates: Array  # of the floors that it met


_Goal = Callable[["cp.Variable"], "cp.Expression"]


@dataclass(frozen=True, eq=False)
class Polyhedron:
    """The weights in `support` that meet the inequalities under `mask`."""

    inequalities: Inequalities
    support: Support
    mask: Array

    @cached_property
    def member(self) -> Extremum:
        """Weights in the set, from the first frame that has any; or the proof that none has.

        They come from the widest margin on every inequality, a program that is always feasible.
        """
        zero = 0 * self.support.spread
        if self.support.surely_contains(zero):
            return Extremum(zero, 0, self.support.frames[0], None, 0.0 * self.mask)
        for answer in self._search(None, lambda frame: 1.0 * self.mask, lenient=True):
            if answer.margin >= -FEASIBLE or self._margin_bound(answer) < -FEASIBLE:
                return answer
        raise self._failure()

    @cached_property
    def centre(self) -> Extremum:
        """The deepest weights in the first frame with an interior; or the proof that none has."""
        if self.is_empty:
            return self.member
        strict = self.inequalities.strict
        for answer in self._search(None, lambda frame: 1.0 * strict, self.member.frame):
            if answer.margin > FEASIBLE or self._margin_bound(answer) <= 2 * FEASIBLE:
                return answer
        raise self._failure()

    @property
    def is_empty(self) -> bool:
        return self.member.margin < -FEASIBLE

    @property
    def has_interior(self) -> bool:
        """Whether some weights leave room in every strict inequality."""
        return self.centre.margin > FEASIBLE

    def centre_of(self, frame: SearchBox) -> Extremum:
        """Deep weights at the scale of one frame, or failing that the set's own centre."""
        floors = Margins(self.mask, 1.0 * self.inequalities.strict, cp.Variable(), lenient=False)
        if frame is self.centre.frame:
            return self.centre
        return next(self._answers(frame, None, floors), self.centre)

    def most(self, slope: Array) -> float:
        """The greatest slope·w over a set that is not empty; infinite if it has a rising ray."""
        free = slope * ~self.support.is_fixed
        if not free.any():
            return float(slope @ self.member.weights)

        def size(frame: SearchBox) -> float:
            return np.abs(free * frame.unit).max()

        def goal(frame: SearchBox) -> _Goal:
            return lambda step: free * frame.unit / size(frame) @ step

        for count, answer in enumerate(self._search(goal, None, self.member.frame)):
            scaled = free / size(answer.frame)
            allowed = GAP * np.abs(scaled) @ np.abs(answer.weights) + FEASIBLE
            if self._gap(answer, scaled) <= allowed:
                return float(slope @ answer.weights)
            if not count and self._has_rising_ray(free, answer.weights):
                return np.inf
        raise self._failure()

    def widest(self, first: SearchBox | None = None) -> Extremum | None:
        """The weights whose least strict slack is greatest. None if that grows for ever.

        Args:
            first: the narrowest frame worth searching, if it is known.
        """
        strict = self.inequalities.strict

        def rates(frame: SearchBox) -> Array:
            # A slack is at most √K lengths, or a few times that where lengths are estimates.
            lengths = self.inequalities.lengths(frame)
            return strict * 10 * np.sqrt(len(frame.unit)) * lengths[strict].min() / lengths

        for count, answer in enumerate(self._search(None, rates, first)):
            if self._margin_bound(answer) - answer.margin <= GAP * abs(answer.margin) + FEASIBLE:
                return answer
            rays = None if count else self._rays(answer.weights)
            if rays and rays.has_interior:
                return None
        raise self._failure()

    def towards(self, target: Array) -> Iterator[Extremum]:
        """Each frame's nearest weights to a target, until it is proved that none are nearer."""

        def size(frame: SearchBox) -> float:
            unit = frame.unit * ~self.support.is_fixed
            return (unit * (unit + np.abs(target - frame.centre))).max() or 1

        def goal(frame: SearchBox) -> _Goal:
            unit = frame.unit * ~self.support.is_fixed
            pull = unit * (target - frame.centre) / size(frame)
            return lambda step: pull @ step - unit**2 / size(frame) @ cp.square(step) / 2

        for answer in self._search(goal, None, self.member.frame):
            yield answer
            away = (target - answer.weights) * ~self.support.is_fixed
            if self._distance_gap(answer, away, size(answer.frame)) <= (
                GAP * away @ away + FEASIBLE * size(answer.frame)
            ):
                return
        raise self._failure()

    def _search(
        self,
        goal: Callable[[SearchBox], _Goal] | None,
        rates: Callable[[SearchBox], Array] | None,
        first: SearchBox | None = None,
        lenient: bool = False,
    ) -> Iterator[Extremum]:
        """Feasible answers, frame by frame, for as long as the caller is not satisfied."""
        frames = self.support.frames
        for frame in frames[frames.index(first) if first else 0 :]:
            shares = rates(frame) if rates else np.zeros(len(self.mask))
            floors = Margins(self.mask, shares, cp.Variable(), lenient or not rates)
            for answer in self._answers(frame, goal(frame) if goal else None, floors):
                yield answer
                at_edge = np.abs(answer.weights - frame.centre) > EDGE * frame.unit
                if (at_edge & frame.crops).any():
                    break  # a wider frame is likelier to help than another solver

    def _answers(self, frame: SearchBox, goal: _Goal | None, floors: Margins) -> Iterator[Extremum]:
        """Each solver's answer within a frame, if it is feasible. No goal means the margin."""
        support, inequalities = self.support, self.inequalities
        step = cp.Variable(len(frame.unit))
        prior, prior_cut = _pose_support(support, frame, step)
        prior.append(floors.margin == 0 if goal else floors.margin <= 1)
        objective = goal(step) if goal else floors.margin
        while True:
            constraints, read_cut = inequalities.pose(frame, step, floors)
            for _, outcome in attempts(objective, [*prior, *constraints], inequalities.solvers):
                if outcome != "solved":
                    continue
                moves = np.where(np.abs(solved(step)) > DUST, solved(step), 0)
                weights = support.project(frame.centre + frame.unit * moves)
                violations = inequalities.violations(frame, weights, floors)
                if inequalities.admit(violations):
                    break
                missed = support.rows.violations(weights) / support.rows.lengths(frame)
                worst = max(violations.max(initial=0), missed.max(initial=0))
                if worst <= VIOLATION and support.rest.contains(weights):
                    cut = read_cut()
                    margin = float(solved(floors.margin))
                    yield Extremum(weights, margin, frame, cut and prior_cut(cut), floors.rates)
            else:
                return

    def _reduced(self, cut: Cut, slope: Array) -> Array:
        """The slope of the Lagrangian, slope + cut.slope, less what is only rounding."""
        reduced = slope + cut.slope
        cancelled = (slope == 0) | (np.abs(reduced) <= RAY_GAIN * np.abs(slope))
        return np.where(cancelled & (np.abs(reduced) <= FEASIBLE * cut.terms), 0, reduced)

    def _gap(self, answer: Extremum, slope: Array) -> float:
        """By weak duality, the most that any weights of the set add to the answer's slope·w."""
        cut, weights = answer.cut, answer.weights
        if cut is None:
            return np.inf
        spare = cut.height + cut.slope @ weights
        return spare + self.support.rise(self._reduced(cut, slope), weights)

    def _margin_bound(self, answer: Extremum) -> float:
        """No weights that the prior allows have a wider margin."""
        share = answer.cut.multipliers @ answer.rates if answer.cut else 0
        return self._gap(answer, 0 * answer.weights) / share if share > DUST else np.inf

    def _distance_gap(self, answer: Extremum, away: Array, size: float) -> float:
        """The most that any weights of the set take off half the squared distance to a target."""
        cut, weights, box = answer.cut, answer.weights, self.support.rest
        if cut is None:
            return np.inf
        reduced = size * self._reduced(cut, away / size)
        move = np.clip(weights + reduced, box.low, box.high) - weights
        in_box = size * (cut.height + cut.slope @ weights) + move @ (reduced - move / 2)
        return min(in_box, size * self._gap(answer, away / size), away @ away / 2)

    def _rays(self, origin: Array) -> Polyhedron | None:
        """The directions in which a cone's weights go on for ever; None if the prior has none."""
        rays = self.support.rays(origin)
        return None if rays.is_fixed.all() else Polyhedron(self.inequalities, rays, self.mask)

    def _has_rising_ray(self, slope: Array, origin: Array) -> bool:
        rays = self._rays(origin)
        if rays is None:
            return False
        frame, slope = rays.support.frames[-1], slope * ~rays.support.is_fixed
        slope = slope / (np.abs(slope * frame.unit).max() or 1)
        floors = Margins(self.mask, 0.0 * self.mask, cp.Variable(), lenient=True)
        answers = rays._answers(frame, lambda step: slope * frame.unit @ step, floors)
        return next((float(slope @ answer.weights) > RAY_GAIN for answer in answers), False)

    def _failure(self) -> SolverError:
        self.support.require_some()
        return SolverError(
            "No solver gave an answer about the set of rewards that passed its check. Give the "
            "prior simpler constraints, or bounds nearer to the weights that you expect."
        )


def _pose_support(
    support: Support, frame: SearchBox, step: cp.Variable
) -> tuple[list[cp.Constraint], Callable[[Cut], Cut]]:
    """The prior within a frame, and a function that adds its solved rows to a cut."""
    constraints = [step >= -1, step <= 1, *support.rest.constraints(frame.centre, frame.unit, step)]
    rows = support.rows
    if not len(rows.offset):
        return constraints, lambda cut: cut
    lengths = rows.lengths(frame)
    matrix, offset = sp.diags_array(1 / lengths) @ rows.matrix, rows.offset / lengths
    values = matrix @ frame.weights(step) + offset
    # An equation is two inequalities, so that every solver signs its multipliers alike.
    above, below = values >= 0, cp.multiply(rows.equal, values) <= 0

    def added(cut: Cut) -> Cut:
        duals = multipliers(above) - rows.equal * multipliers(below)
        terms = cut.terms + np.abs(duals) @ abs(matrix)
        height, slope = cut.height + duals @ offset, cut.slope + duals @ matrix
        return replace(cut, height=height, slope=slope, terms=terms)

    return [*constraints, above, below], added


def multipliers(constraint: cp.Constraint) -> Array:
    """Of a solved inequality."""
    return np.maximum(np.ravel(np.asarray(constraint.dual_value, float)), 0)
