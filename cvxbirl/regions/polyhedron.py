"""Checked programs over the weights that meet some inequalities, slack(w) >= 0, and a prior.

A solver only proposes. Its weights are checked by recomputing the slacks. Its multipliers give
a cut, an inequality that every weight of the set meets, and so a bound on the optimum over the
prior's whole support. The search moves to a wider box until the two agree. The set is called
empty only on such a bound, and a value infinite only on a checked ray.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Protocol

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import (
    INTERIOR_FIRST,
    SIMPLEX_FIRST,
    Extended,
    Relaxation,
    constraint_generation,
    solved,
)
from cvxbirl.regions.search_space import SearchBox, SearchSpace

if TYPE_CHECKING:
    from cvxbirl.optimise.linear_programs import CompiledPrograms

# All are shares of the size of the terms in question.
FEASIBLE = 1e-9  # ten times what the solvers are asked for; a thinner margin is a tie
VIOLATION = 1e-8  # the most by which an accepted answer misses an inequality
GAP = 1e-7  # the most by which it misses its bound
GOAL_GAP = 1e-8  # where an interior point first offers an answer for a goal
RAY_GAIN = 1e-6  # a direction that gains less may owe that to its violations
DUST = 1e-11  # a solver's zero
EDGE = 0.99  # of a box: beyond it, the box may be what holds an answer back
REMEMBERED = 100  # answers; one that lies on a bound of the prior settles that end of a range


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
    is_large: bool  # all are posed at once, in a linear program that suits a sparse interior point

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
class _Program:
    """The inequalities and the prior within a box, posed in cvxpy."""

    box: SearchBox
    step: cp.Variable
    margins: Margins
    constraints: list[cp.Constraint]
    cut: Callable[[], Cut | None]  # from their multipliers, once they are solved

    def objective(self, goal: _Goal | None) -> cp.Expression:
        """The goal in this program's variables. No goal means the margin."""
        return goal(self.step) if goal else self.margins.margin

    @cached_property
    def linear(self) -> CompiledPrograms:
        """The constraints, compiled for the package's own interior point."""
        from cvxbirl.optimise.linear_programs import CompiledPrograms  # it loads the compiler

        return CompiledPrograms(self.constraints)


@dataclass(frozen=True, eq=False)
class Polyhedron:
    """The weights in `space` that meet the inequalities under `mask`."""

    inequalities: Inequalities
    space: SearchSpace
    mask: Array
    _programs: dict[SearchBox, _Program] = field(default_factory=dict, init=False, repr=False)
    _found: deque[Extremum] = field(default_factory=partial(deque, maxlen=REMEMBERED), init=False)

    def __getstate__(self) -> dict[str, object]:
        """cvxpy knows a variable by a number, which in another process may be another's."""
        return vars(self) | {"_programs": {}}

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
        """The greatest slope·w over a set that is not empty; infinite if it has a rising ray.

        The figure is an upper bound, the prior's or a cut's, that checked weights all but reach.
        """
        free = slope * ~self.space.is_fixed
        if not free.any():
            return float(slope @ self.member.weights)

        def size(box: SearchBox) -> float:
            return np.abs(free * box.unit).max()

        def goal(box: SearchBox) -> _Goal:
            return lambda step: free * box.unit / size(box) @ step

        def allowed(answer: Extremum) -> float:
            return GAP * np.abs(free) @ np.abs(answer.weights) + FEASIBLE * size(answer.box)

        corner = self.space.corner(free, self.member.weights)

        def is_cornered(answer: Extremum) -> bool:
            return bool(free @ (corner - answer.weights) <= allowed(answer))

        if any(map(is_cornered, self._found)):
            return float(slope @ corner)
        for count, answer in enumerate(self._search(goal, None, self.member.box)):
            self._found.append(replace(answer, cut=None))
            if is_cornered(answer):
                return float(slope @ corner)
            gap = self._gap(answer, free / size(answer.box))
            if gap * size(answer.box) <= allowed(answer):
                return float(slope @ answer.weights + (gap * size(answer.box) if gap > DUST else 0))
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
        if self.inequalities.is_large and not self.space.rest.custom:
            yield from self._interior_answers(box, goal, margins)

        def pose() -> Relaxation[Extremum]:
            program = self._pose(box, margins, at_zero=goal is not None)
            check = partial(self._check, program)
            solvers = INTERIOR_FIRST if self.inequalities.is_large else SIMPLEX_FIRST
            return Relaxation(program.objective(goal), program.constraints, check, solvers)

        yield from constraint_generation(pose)

    def _interior_answers(
        self, box: SearchBox, goal: _Goal | None, margins: Margins
    ) -> Iterator[Extremum]:
        """Those of the package's own interior point. All goals in a box share one program."""
        if goal is None:
            program = self._pose(box, margins, at_zero=False)
        elif box in self._programs:
            program = self._programs[box]
        else:
            program = self._programs[box] = self._pose(box, margins, at_zero=True)
        gap = GOAL_GAP if goal else DUST
        for _ in program.linear.candidates(program.objective(goal), gap, goal is not None):
            if answer := self._check(program):
                yield answer

    def _pose(self, box: SearchBox, margins: Margins, at_zero: bool) -> _Program:
        """The program in a box, with the margin held at zero or else free to rise to 1."""
        step = cp.Variable(len(box.unit))
        prior, with_prior = _pose_support(self.space, box, step)
        prior.append(margins.margin == 0 if at_zero else margins.margin <= 1)
        constraints, read_cut = self.inequalities.pose(box, step, margins)

        def cut() -> Cut | None:
            found = read_cut()
            return found and with_prior(found)

        return _Program(box, step, margins, [*prior, *constraints], cut)

    def _check(self, program: _Program) -> Extremum | None:
        """The solved weights, if they are feasible.

        Raises:
            Extended: if they violate inequalities that the program lacked.
        """
        space = self.space
        box = program.box
        margins = program.margins
        step = solved(program.step)
        weights = space.project(box.centre + box.unit * np.where(np.abs(step) > DUST, step, 0))
        violations = self.inequalities.violations(box, weights, margins)
        if self.inequalities.admit(violations):
            raise Extended
        missed = space.rows.violations(weights) / space.rows.lengths(box.span)
        worst = max(violations.max(initial=0), missed.max(initial=0))
        if not (worst <= VIOLATION and space.rest.contains(weights)):
            return None
        return Extremum(weights, float(solved(margins.margin)), box, program.cut(), margins.rates)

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
