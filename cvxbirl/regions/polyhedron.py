"""Checked programs over the weights that meet some inequalities, slack(w) >= 0, and a prior.

A solver only proposes. Its weights are checked by recomputing the slacks. Its multipliers give
a cut, an inequality that every weight of the set meets, and so a bound on the optimum over the
prior's whole support. The search moves to a wider box until the two agree. The set is called
empty only on such a bound, and a value infinite only on a checked ray.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import Extended, Relaxation, constraint_generation, solved
from cvxbirl.regions.search_space import SearchBox, SearchSpace

# All are shares of the size of the terms in question.
FEASIBLE = 1e-9  # ten times what the solvers are asked for; a thinner margin is a tie
VIOLATION = 1e-8  # the most by which an accepted answer misses an inequality
GAP = 1e-7  # the most by which it misses its bound
RAY_GAIN = 1e-6  # a direction that gains less may owe that to its violations
DUST = 1e-11  # a solver's zero
EDGE = 0.99  # of a box: beyond it, the box may be what holds an answer back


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

    def lengths(self, box: SearchBox) -> Array:
        """The size of each slack within a box."""

    def pose(
        self, box: SearchBox, step: cp.Variable, margins: Margins
    ) -> tuple[list[cp.Constraint], Callable[[], Cut | None]]:
        """Constraints that keep each slack above its margin, and the cut once they are solved."""

    def violations(self, box: SearchBox, weights: Array, margins: Margins) -> Array:
        """By how much each slack, over its length, falls below its solved margin."""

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
    """A solver's answer that has passed its check, with the box in which it was found."""

    weights: Array
    margin: float
    box: SearchBox
    cut: Cut | None  # None if the solver's multipliers give none
    rates: Array  # those of its `Margins`


_Goal = Callable[["cp.Variable"], "cp.Expression"]


@dataclass(frozen=True, eq=False)
class Polyhedron:
    """The weights in `space` that meet the inequalities under `mask`."""

    inequalities: Inequalities
    space: SearchSpace
    mask: Array

    @cached_property
    def member(self) -> Extremum:
        """Weights in the set, from the first box that has any; or the proof that none has.

        They come from the widest margin on every inequality, a program that is always feasible.
        """
        zero = 0 * self.space.spread
        if self.space.surely_contains(zero):
            return Extremum(zero, 0, self.space.boxes[0], None, 0.0 * self.mask)
        for answer in self._search(None, lambda box: 1.0 * self.mask, lenient=True):
            if answer.margin >= -FEASIBLE or self._margin_bound(answer) < -FEASIBLE:
                return answer
        raise self._failure()

    @cached_property
    def centre(self) -> Extremum:
        """The deepest weights in the first box with an interior; or the proof that none has."""
        if self.is_empty:
            return self.member
        strict = self.inequalities.strict
        for answer in self._search(None, lambda box: 1.0 * strict, self.member.box):
            if answer.margin > FEASIBLE or self._margin_bound(answer) <= 2 * FEASIBLE:
                return answer
        raise self._failure()

    @property
    def is_empty(self) -> bool:
        """Whether a dual bound proves that no weights meet the inequalities."""
        return self.member.margin < -FEASIBLE

    @property
    def has_interior(self) -> bool:
        """Whether some weights leave room in every strict inequality."""
        return self.centre.margin > FEASIBLE

    def centre_of(self, box: SearchBox) -> Extremum:
        """Deep weights at the scale of one box, or failing that the set's own centre."""
        margins = Margins(self.mask, 1.0 * self.inequalities.strict, cp.Variable(), lenient=False)
        if box is self.centre.box:
            return self.centre
        return next(self._answers(box, None, margins), self.centre)

    def most(self, slope: Array) -> float:
        """The greatest slope·w over a set that is not empty; infinite if it has a rising ray."""
        free = slope * ~self.space.is_fixed
        if not free.any():
            return float(slope @ self.member.weights)

        def size(box: SearchBox) -> float:
            return np.abs(free * box.unit).max()

        def goal(box: SearchBox) -> _Goal:
            return lambda step: free * box.unit / size(box) @ step

        for count, answer in enumerate(self._search(goal, None, self.member.box)):
            scaled = free / size(answer.box)
            allowed = GAP * np.abs(scaled) @ np.abs(answer.weights) + FEASIBLE
            if self._gap(answer, scaled) <= allowed:
                return float(slope @ answer.weights)
            if count == 0 and self._has_rising_ray(free, answer.weights):
                return np.inf
        raise self._failure()

    def widest(self, first: SearchBox | None = None) -> Extremum | None:
        """The weights whose least strict slack is greatest. None if that grows for ever.

        Args:
            first: the narrowest box worth searching, if it is known.
        """
        strict = self.inequalities.strict

        def rates(box: SearchBox) -> Array:
            # A slack is at most √K lengths, or a few times that where lengths are estimates.
            lengths = self.inequalities.lengths(box)
            return strict * 10 * np.sqrt(len(box.unit)) * lengths[strict].min() / lengths

        for count, answer in enumerate(self._search(None, rates, first)):
            if self._margin_bound(answer) - answer.margin <= GAP * abs(answer.margin) + FEASIBLE:
                return answer
            if count == 0:
                rays = self._rays(answer.weights)
                if rays and rays.has_interior:
                    return None
        raise self._failure()

    def towards(self, target: Array) -> Iterator[Extremum]:
        """Each box's nearest weights to a target, until it is proved that none are nearer."""

        def size(box: SearchBox) -> float:
            unit = box.unit * ~self.space.is_fixed
            return (unit * (unit + np.abs(target - box.centre))).max() or 1

        def goal(box: SearchBox) -> _Goal:
            unit = box.unit * ~self.space.is_fixed
            pull = unit * (target - box.centre) / size(box)
            return lambda step: pull @ step - unit**2 / size(box) @ cp.square(step) / 2

        for answer in self._search(goal, None, self.member.box):
            yield answer
            away = (target - answer.weights) * ~self.space.is_fixed
            if self._distance_gap(answer, away, size(answer.box)) <= (
                GAP * away @ away + FEASIBLE * size(answer.box)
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
        """Feasible answers, box by box, for as long as the caller is not satisfied."""
        boxes = self.space.boxes
        for box in boxes[boxes.index(first) if first else 0 :]:
            shares = rates(box) if rates else np.zeros(len(self.mask))
            margins = Margins(self.mask, shares, cp.Variable(), lenient or not rates)
            for answer in self._answers(box, goal(box) if goal else None, margins):
                yield answer
                at_edge = np.abs(answer.weights - box.centre) > EDGE * box.unit
                if (at_edge & box.crops).any():
                    break  # a wider box is likelier to help than another solver

    def _answers(self, box: SearchBox, goal: _Goal | None, margins: Margins) -> Iterator[Extremum]:
        """Each solver's answer within a box, if it is feasible. No goal means the margin."""
        space = self.space
        inequalities = self.inequalities
        step = cp.Variable(len(box.unit))
        prior, prior_cut = _pose_support(space, box, step)
        prior.append(margins.margin == 0 if goal else margins.margin <= 1)
        objective = goal(step) if goal else margins.margin

        def check(read_cut: Callable[[], Cut | None]) -> Extremum | None:
            moves = np.where(np.abs(solved(step)) > DUST, solved(step), 0)
            weights = space.project(box.centre + box.unit * moves)
            violations = inequalities.violations(box, weights, margins)
            if inequalities.admit(violations):
                raise Extended
            missed = space.rows.violations(weights) / space.rows.lengths(box.span)
            worst = max(violations.max(initial=0), missed.max(initial=0))
            if not (worst <= VIOLATION and space.rest.contains(weights)):
                return None
            cut = read_cut()
            margin = float(solved(margins.margin))
            return Extremum(weights, margin, box, cut and prior_cut(cut), margins.rates)

        def pose() -> Relaxation[Extremum]:
            constraints, read_cut = inequalities.pose(box, step, margins)
            return Relaxation(
                objective, [*prior, *constraints], partial(check, read_cut), inequalities.solvers
            )

        return constraint_generation(pose)

    def _reduced(self, cut: Cut, slope: Array) -> Array:
        """The slope of the Lagrangian, slope + cut.slope, less what is only rounding."""
        reduced = slope + cut.slope
        cancelled = (slope == 0) | (np.abs(reduced) <= RAY_GAIN * np.abs(slope))
        return np.where(cancelled & (np.abs(reduced) <= FEASIBLE * cut.terms), 0, reduced)

    def _gap(self, answer: Extremum, slope: Array) -> float:
        """By weak duality, the most that any weights of the set add to the answer's slope·w."""
        cut = answer.cut
        weights = answer.weights
        if cut is None:
            return np.inf
        spare = cut.height + cut.slope @ weights
        return spare + self.space.rise(self._reduced(cut, slope), weights)

    def _margin_bound(self, answer: Extremum) -> float:
        """No weights that the prior allows have a wider margin."""
        share = answer.cut.multipliers @ answer.rates if answer.cut else 0
        return self._gap(answer, 0 * answer.weights) / share if share > DUST else np.inf

    def _distance_gap(self, answer: Extremum, away: Array, size: float) -> float:
        """The most that any weights of the set take off half the squared distance to a target."""
        cut = answer.cut
        weights = answer.weights
        rest = self.space.rest
        if cut is None:
            return np.inf
        reduced = size * self._reduced(cut, away / size)
        move = np.clip(weights + reduced, rest.low, rest.high) - weights
        in_box = size * (cut.height + cut.slope @ weights) + move @ (reduced - move / 2)
        return min(in_box, size * self._gap(answer, away / size), away @ away / 2)

    def _rays(self, origin: Array) -> Polyhedron | None:
        """The directions in which a cone's weights go on for ever; None if the prior has none."""
        rays = self.space.rays(origin)
        return None if rays.is_fixed.all() else Polyhedron(self.inequalities, rays, self.mask)

    def _has_rising_ray(self, slope: Array, origin: Array) -> bool:
        """Whether a checked direction raises slope·w for ever, without leaving the set."""
        rays = self._rays(origin)
        if rays is None:
            return False
        box = rays.space.boxes[-1]
        slope = slope * ~rays.space.is_fixed
        slope = slope / (np.abs(slope * box.unit).max() or 1)
        margins = Margins(self.mask, 0.0 * self.mask, cp.Variable(), lenient=True)
        answers = rays._answers(box, lambda step: slope * box.unit @ step, margins)
        return next((float(slope @ answer.weights) > RAY_GAIN for answer in answers), False)

    def _failure(self) -> SolverError:
        """The error for a search that ran out of boxes, unless the prior itself is empty."""
        self.space.require_some()
        return SolverError(
            "No solver gave an answer about the set of rewards that passed its check. Give the "
            "prior simpler constraints, or bounds nearer to the weights that you expect."
        )


def _pose_support(
    space: SearchSpace, box: SearchBox, step: cp.Variable
) -> tuple[list[cp.Constraint], Callable[[Cut], Cut]]:
    """The prior within a box, and a function that adds its solved rows to a cut."""
    constraints = [step >= -1, step <= 1, *space.rest.step_constraints(box.centre, box.unit, step)]
    rows = space.rows
    if not rows:
        return constraints, lambda cut: cut
    lengths = rows.lengths(box.span)
    matrix = sp.diags_array(1 / lengths) @ rows.matrix
    offset = rows.offset / lengths
    values = matrix @ box.weights(step) + offset
    # An equation is two inequalities, so that every solver signs its multipliers alike.
    above = values >= 0
    below = cp.multiply(rows.equal, values) <= 0

    def added(cut: Cut) -> Cut:
        duals = multipliers(above) - rows.equal * multipliers(below)
        terms = cut.terms + np.abs(duals) @ abs(matrix)
        height = cut.height + duals @ offset
        slope = cut.slope + duals @ matrix
        return replace(cut, height=height, slope=slope, terms=terms)

    return [*constraints, above, below], added


def multipliers(constraint: cp.Constraint) -> Array:
    """The multipliers of a solved inequality, as a vector with nothing negative."""
    return np.maximum(np.ravel(np.asarray(constraint.dual_value, float)), 0)
