"""Checked programs over the weights that meet some inequalities, slack(w) >= 0, and a prior.

Each `Program` gives checked weights within one box, and a cut, which bounds the optimum over the
prior's whole support. The search moves to a wider box until the two agree. The set is called
empty only on such a bound, and a value infinite only on a checked ray.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from cvxbirl.errors import SolverError
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import constraint_generation
from cvxbirl.regions.program import (
    DUST,
    FEASIBLE,
    Cut,
    Extremum,
    Goal,
    Inequalities,
    Margins,
    Program,
)
from cvxbirl.regions.search_space import SearchBox, SearchSpace

# The first two are shares of the size of the terms in question.
GAP = 1e-7  # the most by which an accepted answer misses its bound
RAY_GAIN = 1e-6  # a direction that gains less may owe that to its violations
EDGE = 0.99  # of a box: beyond it, the box may be what holds an answer back
LONGEST = 10  # times √K: the most lengths in a slack, with room for lengths that are estimates
REMEMBERED = 100  # answers; one that lies on a bound of the prior settles that end of a range


@dataclass(frozen=True, eq=False)
class Polyhedron:
    """The weights in `space` that meet the inequalities under `mask`."""

    inequalities: Inequalities
    space: SearchSpace
    mask: Array
    _programs: dict[SearchBox, Program] = field(default_factory=dict, init=False, repr=False)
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

        def goal(box: SearchBox) -> Goal:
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
            unit = size(answer.box)
            gap = unit * self._gap(answer, free / unit)
            if gap <= allowed(answer):
                return float(slope @ answer.weights + (gap if gap > DUST * unit else 0))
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
            lengths = self.inequalities.lengths(box)
            return strict * LONGEST * np.sqrt(len(box.unit)) * lengths[strict].min() / lengths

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

        def goal(box: SearchBox) -> Goal:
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
        goal: Callable[[SearchBox], Goal] | None,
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

    def _answers(self, box: SearchBox, goal: Goal | None, margins: Margins) -> Iterator[Extremum]:
        """Each solver's answer within a box, if it is feasible. No goal means the margin."""
        pose = partial(Program, self.inequalities, self.space, box, margins, goal is not None)
        if self.inequalities.is_large and not self.space.rest.custom:
            if goal and box not in self._programs:  # all goals in a box share one
                self._programs[box] = pose()
            yield from (self._programs[box] if goal else pose()).interior_answers(goal)
        yield from constraint_generation(lambda: pose().relaxation(goal))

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
