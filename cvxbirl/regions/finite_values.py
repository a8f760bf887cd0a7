"""Discount 1: the weights under which no loop gains for ever, so that values are finite.

Only pairs that a policy can repeat for ever matter. Say that each step of a loop is given a bonus
ε. Values are still finite exactly when some V has, on those pairs,

    δ(s,a) >= ε                          for an optimal agent, and
    Σ_a exp(ε - δ(s,a)) <= 1             for a soft one, which also earns its entropy.

Both are convex in the weights. The largest such ε is the weights' `room`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from scipy.sparse.linalg import lsqr

from cvxbirl import switches
from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.model import graph
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.concave import OutsideDomain, Plane
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import checked_answers, dual_bound, solved
from cvxbirl.planning.hard import optimise
from cvxbirl.planning.linear import Resolvent
from cvxbirl.regions.optimality import bellman_slack

T = TypeVar("T")

EXACT = 1e-10  # the accuracy of a least-squares guess
DOUBLINGS = 6  # of that guess, before a solver is asked
RIDGE = 1e-6  # prefers small weights among those with enough room
PROOF_REACH = 100  # a proof of no room covers this many times the solver's own weights
LEAST_ROOM = 1e-6  # with less, the soft agent loops a million times before it ends
CUT_ROOM = 3e-8  # a cut is drawn this share of the way inside, to leave room for rounding
NUDGES = (1e-12, 1e-10, 1e-9, 1e-8, 1e-7)  # shares of the way inside; the last costs accuracy
PROJECTIONS = 30  # the most loops, each gaining only by rounding, that a repair sets to zero
ENTRY = 1e-8  # the share of visits that is spent on entering loops


@dataclass(frozen=True, eq=False)
class FiniteValues:
    """Below discount 1, and in a model with no loops, all weights qualify.

    Attributes:
        loop_cost: the room that a start should have, or 0 if the likelihood needs none.
        soft: whether the agent earns its entropy.
    """

    problem: Problem
    prior: LogDensity
    loop_cost: float
    soft: bool = False

    def starts(self) -> Iterator[Array]:
        """Candidates for weights with finite values, the cheapest to find first."""
        if self.problem.mdp.discount < 1 or not self.loop_cost:
            return
        for loops in self._loops():
            yield from loops.guesses(self.loop_cost)
            yield from loops.costly(self.loop_cost)
            yield from loops.roomiest(soft=False)
            yield from loops.roomiest(soft=True)

    def first_finite(self, evaluate: Callable[[Array], T], fallback: Array) -> tuple[Array, T]:
        """A point of the prior to start from, and the result of evaluating it.

        Raises:
            UnboundedError: if it is proved that there is none.
            SolverError: if none was found, but there may be one.
        """
        for weights in self.starts():
            with suppress(UnboundedError):
                return weights, evaluate(weights)
        try:
            return fallback, evaluate(fallback)
        except UnboundedError as error:
            # Where every move may slip there is no loop, yet an agent can put the end off for ages.
            steps = _Loops(self.problem, self.prior, False, self.problem.mdp.available)
            for weights in steps.guesses(self.loop_cost):
                with suppress(UnboundedError):
                    return weights, evaluate(weights)
            if any(loops.is_exact and loops.has_no_room(self.soft) for loops in self._loops()):
                raise no_finite_values(str(error)) from None
            raise SolverError(
                "No weights with finite values were found within the prior, though there may be "
                f"some. {error} Widen the prior, or add a feature that is -1 at every step."
            ) from None

    def cut(self, loop: Array) -> Plane:
        """The feasibility cut of a gaining loop, given as its share of time on each pair."""
        gain = Plane(0, self.problem.stacked.features.totals(loop))
        room = 0 if self._inside is None else max(-gain(self._inside), 0)
        return Plane(CUT_ROOM * room, gain.slope)

    def repair(self, weights: Array, also: Callable[[Array], object] | None = None) -> Array | None:
        """An optimum often leaves a loop free, and a solver's error then makes it gain.

        Weights very near these with finite values, or None. They are moved inside even if they
        pass, since another plan may round the other way.

        Args:
            also: a likelihood's oracle, which may ask more of a loop, and may need no copies of
                the model. It raises `OutsideDomain` where values are not finite.
        """
        problem = self.problem
        if problem.mdp.discount < 1:
            return weights
        inside = self._inside

        def plan(weights: Array) -> None:
            if also is None or self._has_few_copies or problem.n_goals == 1:
                features = problem.stacked.features
                try:
                    optimise(features.mdp, features.reward(weights))
                except UnboundedError as error:
                    raise OutsideDomain(Plane(0, features.totals(error.loop)), error) from None
            if also:
                also(weights)

        if inside is not None:
            for share in NUDGES:
                nudged = weights + share * (inside - weights)
                with suppress(UnboundedError):
                    plan(nudged)
                    return nudged
        return self._onto_loops(weights, plan)

    def _onto_loops(self, weights: Array, plan: Callable[[Array], object]) -> Array | None:
        """For loops that no weights give any room: make the gain of each exactly zero."""
        sizes = self.problem.features.sizes
        cuts = []
        for _ in range(PROJECTIONS):
            try:
                plan(weights)
                return weights
            except OutsideDomain as outside:
                assert outside.cut is not None
                cuts.append(outside.cut)
            slopes = np.array([cut.slope / sizes for cut in cuts])
            scaled = weights * sizes
            free = (self.prior.support.low < weights) & (weights < self.prior.support.high)
            scaled -= np.linalg.lstsq(slopes * free, [cut(weights) for cut in cuts])[0]
            scaled[np.abs(scaled) < NUDGES[0] * max(np.abs(scaled).max(), 1)] = 0
            weights = scaled / sizes
        return None

    @cached_property
    def _inside(self) -> Array | None:
        """Weights under which as many loops as possible have a cost."""
        return next(self.starts(), None)

    def _loops(self) -> Iterator[_Loops]:
        """The model's loops, and then those that the goals leave open, which may be fewer."""
        problem = self.problem
        yield _Loops(problem, self.prior, is_exact=not problem.has_goals)
        if problem.has_goals and self._has_few_copies:
            yield _Loops(problem.stacked, self.prior, is_exact=True)

    @property
    def _has_few_copies(self) -> bool:
        transitions = self.problem.n_goals * self.problem.mdp.transitions.nnz
        return transitions <= switches.FINITE_VALUE_TRANSITIONS


class _Loops:
    """Searches for weights with room. `is_exact` says that every one of these loops needs it."""

    def __init__(
        self, problem: Problem, prior: LogDensity, is_exact: bool, pairs: Array | None = None
    ) -> None:
        self.features = problem.features
        self.trimmed = problem.trimmed_features
        self.prior = prior
        self.is_exact = is_exact
        if pairs is None:
            pairs = graph.end_components(problem.mdp.transitions, problem.mdp.available)[0]
        self.pairs = pairs
        self.unit = 1 / self.trimmed.sizes

    def guesses(self, cost: float) -> Iterator[Array]:
        """By least squares, weights that charge each step `cost`, and multiples of them."""
        if self.pairs.any() and not self.prior.support.needs_solver:
            rows = self.trimmed.matrix[self.pairs.ravel()].multiply(self.unit).tocsr()
            guess = lsqr(rows, np.full(rows.shape[0], -cost), atol=EXACT, btol=EXACT)[0]
            if (rows @ guess).max() < -LEAST_ROOM * cost:
                multiples = (self.unit * guess * 2**power for power in range(DOUBLINGS))
                yield from filter(self.prior.support.contains, multiples)

    def costly(self, cost: float) -> Iterator[Array]:
        """Weights that bring every pair's slack as near to `cost` as they can."""
        if self.pairs.any():
            step, slack, support = self._slack()
            yield from self._solutions(
                cp.sum(cp.minimum(slack, cost)), [slack >= 0, *support], step
            )

    def roomiest(self, soft: bool) -> Iterator[Array]:
        """Weights with the most room, up to 1."""
        if self.pairs.any():
            yield from self._solutions(*self._room(soft))

    def has_no_room(self, soft: bool) -> bool:
        """Whether a dual bound proves that no weights of the prior give finite values."""
        if not self.pairs.any():
            return False
        room, constraints, _ = self._room(soft)
        return dual_bound(room, constraints, PROOF_REACH) < (LEAST_ROOM if soft else 0)

    def _room(self, soft: bool) -> tuple[cp.Expression, list[cp.Constraint], cp.Variable]:
        """The room, the constraints that define it, and the weights in their units."""
        step, slack, support = self._slack()
        room = cp.Variable()
        states = np.flatnonzero(self.pairs.any(axis=1))
        by_state = graph.policy_matrix(self.pairs)[states][:, self.pairs.ravel()]
        finite = by_state @ cp.exp(room - slack) <= 1 if soft else slack >= room
        return room, [finite, room <= 1, *support], step

    def _slack(self) -> tuple[cp.Variable, cp.Expression, list[cp.Constraint]]:
        """The weights in their units, the slacks on the loops, and the prior's constraints."""
        step = cp.Variable(len(self.unit))
        reward = self.features.reward(cp.multiply(self.unit, step))
        _, slack = bellman_slack(self.features.mdp, reward, self.pairs)
        return step, slack, self.prior.support.step_constraints(0 * self.unit, self.unit, step)

    def _solutions(
        self, goal: cp.Expression, constraints: list[cp.Constraint], step: cp.Variable
    ) -> Iterator[Array]:
        """Each solver's weights for this goal, if they are in the prior's support."""
        support = self.prior.support

        def check() -> Array | None:
            weights = support.project(self.unit * solved(step))
            return weights if support.contains(weights) else None

        return checked_answers(goal - RIDGE * cp.sum_squares(step), constraints, check)


def no_finite_values(example: str = "") -> UnboundedError:
    """The error for a caller that has proved that the prior allows no finite values."""
    example = example or "With discount 1, some loop gains for ever under each of them."
    return UnboundedError(
        f"No weights that the prior allows give finite values. {example} A feature that is -1 at "
        "every step can carry a loop's cost."
    )


def entering_loops(mdp: MDP, start: Array, visits: Array) -> Array:
    """Visits that one policy can make, from any that meet the flow equations.

    At discount 1 those equations allow a loop that nothing enters. A policy matches it by entering
    rarely and staying long, so a trace of random actions is mixed in.
    """
    if mdp.discount < 1 or not graph.end_components(mdp.transitions, visits > 0)[0].any():
        return visits
    random = Resolvent(mdp, mdp.uniform_policy)
    share = ENTRY * min(1, visits.sum() / random.occupancy(start).sum())
    visits = (
        (1 - share) * visits * graph.reached(mdp.transitions, mdp.available, start > 0)[:, None]
    )
    missing = start + visits.ravel() @ mdp.transitions - visits.sum(axis=1)
    return (visits + random.occupancy(missing)).clip(0)
