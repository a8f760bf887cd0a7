"""Some inequalities on the weights, and a prior, as one program within one box.

A solver only proposes. Its weights are checked by recomputing the slacks. Its multipliers give
a cut, an inequality that every weight of the set meets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

import numpy as np
import scipy.sparse as sp

from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import INTERIOR_FIRST, SIMPLEX_FIRST, Extended, Relaxation, solved
from cvxbirl.regions.search_space import SearchBox, SearchSpace

if TYPE_CHECKING:
    from cvxbirl.optimise.linear_programs import CompiledPrograms

Goal = Callable[["cp.Variable"], "cp.Expression"]  # of the step within a box

# All are shares of the size of the terms in question.
FEASIBLE = 1e-9  # ten times what the solvers are asked for; a thinner margin is a tie
VIOLATION = 1e-8  # the most by which an accepted answer misses an inequality
DUST = 1e-11  # a solver's zero
GOAL_GAP = 1e-8  # where the interior point first offers an answer; for a margin it goes on to DUST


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


class Program:
    """The constraints within a box, posed in cvxpy. With no goal, a solver widens the margin.

    Args:
        for_goals: whether it will be given goals, for which the margin is held at zero.
    """

    def __init__(
        self,
        inequalities: Inequalities,
        space: SearchSpace,
        box: SearchBox,
        margins: Margins,
        for_goals: bool,
    ) -> None:
        self.inequalities = inequalities
        self.space = space
        self.box = box
        self.margins = margins
        self.step = cp.Variable(len(box.unit))
        prior, self._with_prior = _pose_support(space, box, self.step)
        prior.append(margins.margin == 0 if for_goals else margins.margin <= 1)
        own, self._read_cut = inequalities.pose(box, self.step, margins)
        self.constraints = [*prior, *own]

    def relaxation(self, goal: Goal | None) -> Relaxation[Extremum]:
        """The program for cvxpy's solvers."""
        solvers = INTERIOR_FIRST if self.inequalities.is_large else SIMPLEX_FIRST
        return Relaxation(self._objective(goal), self.constraints, self._check, solvers)

    def interior_answers(self, goal: Goal | None) -> Iterator[Extremum]:
        """The feasible answers of the package's own interior point, for a linear goal."""
        objective = self._objective(goal)
        for _ in self._compiled.candidates(objective, GOAL_GAP if goal else DUST, goal is not None):
            if answer := self._check():
                yield answer

    @cached_property
    def _compiled(self) -> CompiledPrograms:
        from cvxbirl.optimise.linear_programs import CompiledPrograms  # it loads the compiler

        return CompiledPrograms(self.constraints)

    def _objective(self, goal: Goal | None) -> cp.Expression:
        return goal(self.step) if goal else self.margins.margin

    def _check(self) -> Extremum | None:
        """The solved weights, if they are feasible.

        Raises:
            Extended: if they violate inequalities that the program lacked.
        """
        space = self.space
        box = self.box
        step = solved(self.step)
        weights = space.project(box.centre + box.unit * np.where(np.abs(step) > DUST, step, 0))
        violations = self.inequalities.violations(box, weights, self.margins)
        if self.inequalities.admit(violations):
            raise Extended
        missed = space.rows.violations(weights) / space.rows.lengths(box.span)
        worst = max(violations.max(initial=0), missed.max(initial=0))
        if not (worst <= VIOLATION and space.rest.contains(weights)):
            return None
        cut = self._read_cut()
        margin = float(solved(self.margins.margin))
        return Extremum(weights, margin, box, cut and self._with_prior(cut), self.margins.rates)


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
