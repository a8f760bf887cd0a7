"""The expert's shortfall, with nothing assumed in the states where it was not seen.

Let d be its visits until it first enters such a state. Its regret is the sum of its visits times
the slacks δ(s,a) = V(s) - R(s,a) - γ T(s,a)·V at V = V*, and d is a part of those visits. So every
reward under which it loses at most `slack` has values V with

    δ >= 0,    d·δ <= slack,    V <= the ceiling,

where the ceiling is the most that the prior lets V* be. Any such V is at least V*, so the
greatest α·V - α·V^π over them bounds the regret of a policy π.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cvxbirl.errors import InputError, SolverError, UnboundedError
from cvxbirl.model.features import Features
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import FAR, is_infeasible, solved
from cvxbirl.planning.hard import optimise
from cvxbirl.planning.width import is_narrow
from cvxbirl.regions.optimality import slack_matrix
from cvxbirl.regions.polyhedron import Polyhedron
from cvxbirl.regions.program import VIOLATION, Cut, Extremum, Margins, multipliers
from cvxbirl.regions.search_space import SearchBox, SearchSpace
from cvxbirl.regions.shortfall import PolicyCut, Scale, outgrows_simplex
from cvxbirl.regions.visits import replan

MAX_WIDE_STATES = 10_000  # the factors of a program on a wide model are dense in the states
# A search finds a regret of up to some tens of units, a unit being an ordinary value at first. A
# huge reward in an unseen state can put it further, and the unit then grows.
UNIT_GROWTH = 1e3
LARGEST_UNIT = 1e9
CEILING_ROOM = 1e-11  # of the ceiling: where V* reaches it, rounding must not put it below


def value_ceiling(features: Features, space: SearchSpace) -> Array:
    """(S,): the values if each pair had the greatest reward that a bounded prior allows it.

    They are infinite if, at discount 1, a loop would then gain, or an episode last so long that
    its value is beyond double precision.
    """
    mdp = features.mdp
    matrix = features.matrix
    low, high = space.outline
    greatest = matrix.maximum(0) @ high + matrix.minimum(0) @ low
    if space.support.limits_sum:
        corners = matrix if space.support.sums_to_one else abs(matrix)
        greatest = np.minimum(greatest, corners.max(axis=1).toarray().ravel())
    try:
        values = optimise(mdp, greatest.reshape(mdp.shape))[0]
    except (UnboundedError, SolverError):
        return np.full(mdp.n_states, np.inf)
    return values + CEILING_ROOM * np.abs(values).max()


class SeenShortfall:
    """The inequality d·δ <= slack on the weights, with V a variable of each program.

    A solver's V is the evidence for its weights, and is checked with them.

    Args:
        start: α, (S,).
        seen: d, (S, A).
        scale: the size of a reward and of a value, within a box.
    """

    strict = np.ones(1, bool)

    def __init__(
        self,
        features: Features,
        start: Array,
        seen: Array,
        ceiling: Array,
        slack: float,
        scale: Scale,
    ) -> None:
        mdp = features.mdp
        if mdp.n_states > MAX_WIDE_STATES and not is_narrow(mdp):
            raise InputError(
                f"The expert is not seen in every state that it can reach, and a reward set for "
                f"that is limited to {MAX_WIDE_STATES:,} states unless the model is like a grid or "
                f"a chain. This one has {mdp.n_states:,}. Merge states, or give the expert as a "
                "policy with no demonstrations."
            )
        self.features = features
        self.slack = slack
        self.scale = scale
        self.is_large = outgrows_simplex(mdp)
        # From here on, arrays cover the available pairs and the states that are not terminal.
        pairs = np.flatnonzero(mdp.available)
        self.bellman = slack_matrix(mdp)[pairs]
        self.rewards = features.matrix[pairs]
        self.seen = seen.ravel()[pairs]
        self.start = start[~mdp.ends]
        self.ceiling = ceiling[~mdp.ends]

    @cached_property
    def values(self) -> cp.Variable:
        """V, in units of the box's reward. The checks read it after each solve."""
        return cp.Variable(len(self.start))

    def __getstate__(self) -> dict[str, object]:
        """cvxpy knows a variable by a number, which in another process may be another's."""
        return {name: value for name, value in vars(self).items() if name != "values"}

    def with_no_slack(self) -> SeenShortfall:
        """A copy whose slack is 0."""
        exact = copy(self)
        exact.slack = 0
        return exact

    def least_at(self, answer: Extremum) -> float:
        """The least d·δ under the weights of the widest margin that `with_no_slack` has."""
        return float(-answer.margin * answer.rates[0] * self.scale.value(answer.box))

    def constraints(self, weights: cp.Expression) -> list[cp.Constraint]:
        """The set, in the user's own units."""
        values = cp.Variable(len(self.start))
        slacks = self.bellman @ values - self.rewards @ weights
        capped = np.flatnonzero(np.isfinite(self.ceiling))
        constraints = [slacks >= 0, self.seen @ slacks <= self.slack]
        if len(capped):
            constraints.append(values[capped] <= self.ceiling[capped])
        return constraints

    @cached_property
    def bounds_values(self) -> bool:
        """Whether α·V is known to have a limit. With no ceiling, V may rise at no cost in d·δ."""
        if np.isfinite(self.ceiling).all():
            return True
        rise = cp.Variable(len(self.start))
        slacks = self.bellman @ rise
        return is_infeasible([slacks >= 0, self.seen @ slacks <= 0, self.start @ rise >= 1])

    def lengths(self, box: SearchBox) -> Array:
        return np.array([self.scale.value(box) + self.slack])

    def pose(
        self, box: SearchBox, step: cp.Variable, margins: Margins
    ) -> tuple[list[cp.Constraint], Callable[[], Cut | None]]:
        constraints, read = self.pose_values(box, step, margins)
        return constraints, lambda: self.cut(box, read())

    def pose_values(
        self, box: SearchBox, step: cp.Variable, margins: Margins
    ) -> tuple[list[cp.Constraint], Callable[[], _Sum]]:
        """The constraints, in units of the box's reward, and their sum once they are solved."""
        size = self.scale.reward(box)
        slacks = self.bellman @ self.values - self.rewards @ (box.weights(step) / size)
        required = margins.margin * margins.rates[0] * self.lengths(box)[0]
        optimal = slacks >= 0
        within = (self.slack - required) / size - self.seen @ slacks >= 0
        # A solver can tell nothing about a ceiling far beyond the box.
        capped = np.flatnonzero(self.ceiling < FAR * self.scale.value(box))
        below: list[cp.Constraint] = []
        if len(capped):
            below.append(self.values[capped] <= self.ceiling[capped] / size)

        def read() -> _Sum:
            mass = multipliers(within)[0]
            flows = multipliers(optimal)
            prices = np.zeros(len(self.start))
            if below:
                prices[capped] = multipliers(below[0])
            return _Sum(
                height=mass * self.slack + prices[capped] @ self.ceiling[capped],
                on_rewards=mass * self.seen - flows,
                on_values=(flows - mass * self.seen) @ self.bellman - prices,
                flows=flows + mass * self.seen,
                multipliers=mass * self.lengths(box),
            )

        return [optimal, within, *below], read

    def cut(self, box: SearchBox, total: _Sum) -> Cut | None:
        """The sum as an inequality on the weights alone; None unless V has dropped out of it."""
        if np.abs(total.on_values).sum() > VIOLATION * max(total.flows.sum(), 1):
            return None
        size = self.scale.reward(box)
        slope = total.on_rewards @ self.rewards / size
        terms = total.flows @ abs(self.rewards) / size
        return Cut(total.height / size, slope, terms, total.multipliers / size)

    def violations(self, box: SearchBox, weights: Array, margins: Margins) -> Array:
        size = self.scale.reward(box)
        values = size * solved(self.values)
        slacks = self.bellman @ values - self.rewards @ weights
        spare = self.slack - self.seen @ slacks.clip(0)
        short = solved(margins.margin) * margins.rates[0] - spare / self.lengths(box)[0]
        too_high = (values - self.ceiling).max() / self.scale.value(box)
        return np.array([max(short, too_high, -slacks.min() / size)])

    def admit(self, violations: Array) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class _Sum:
    """Solved constraints times their multipliers: height + on_rewards·R + on_values·V >= 0."""

    height: float
    on_rewards: Array
    on_values: Array
    flows: Array  # the size of the terms on each pair
    multipliers: Array  # of the inequalities, each divided by its length


class Regret:
    """The set's inequality, and beside it α·V less a policy's value, for a search to raise.

    Args:
        visits: the policy's, (S, A). With None, the best policy under each reward stands in. By
            duality that gives the least bound of any policy, and the cut has that policy's visits.
    """

    strict = np.array([False, True])

    def __init__(self, shortfall: SeenShortfall, visits: Array | None) -> None:
        self.shortfall = shortfall
        self.is_large = shortfall.is_large
        self._mdp = shortfall.features.mdp
        self._visits = None if visits is None else visits[self._mdp.available]
        self._unit = 1.0

    def greatest(self, rewards: Polyhedron) -> tuple[float, Extremum]:
        """The bound over a set that is not empty, and the weights that reach it."""
        program = Polyhedron(self, rewards.space, np.ones(2, bool))
        while True:
            try:
                best = program.widest(rewards.member.box)
            except SolverError:
                if self._unit >= LARGEST_UNIT:
                    raise
                self._unit *= UNIT_GROWTH
                continue
            assert best is not None  # the prior is bounded
            return float(best.margin * best.rates[1] * self.lengths(best.box)[1]), best

    def lengths(self, box: SearchBox) -> Array:
        own = self.shortfall
        taken = 0 if self._visits is None else self._visits @ (abs(own.rewards) @ box.span)
        return np.append(own.lengths(box), self._unit * own.scale.value(box) + taken)

    def pose(
        self, box: SearchBox, step: cp.Variable, margins: Margins
    ) -> tuple[list[cp.Constraint], Callable[[], Cut | None]]:
        own = self.shortfall
        length = self.lengths(box)[1]
        constraints, read = own.pose_values(box, step, margins)
        size = own.scale.reward(box)
        rewards = own.rewards @ (box.weights(step) / size)
        if self._visits is None:
            best = cp.Variable(len(own.start))
            optimal = own.bellman @ best - rewards >= 0
            constraints.append(optimal)
            earned = own.start @ best
        else:
            earned = self._visits @ rewards
        above = own.start @ own.values - earned >= margins.margin * margins.rates[1] * length / size

        def cut() -> Cut | None:
            total = read()
            mass = multipliers(above)[0]
            flows = multipliers(optimal) if self._visits is None else mass * self._visits
            leaks = flows @ own.bellman - mass * own.start
            total = _Sum(
                height=total.height,
                on_rewards=total.on_rewards - flows,
                on_values=np.append(total.on_values + mass * own.start, leaks),
                flows=total.flows + flows,
                multipliers=np.append(total.multipliers, mass * length),
            )
            found = own.cut(box, total)
            visits = np.zeros(self._mdp.shape)
            visits[self._mdp.available] = flows
            return found and PolicyCut(**vars(found), visits=visits.copy)

        return [*constraints, above], cut

    def violations(self, box: SearchBox, weights: Array, margins: Margins) -> Array:
        own = self.shortfall
        size = own.scale.reward(box)
        if self._visits is not None:
            earned = self._visits @ (own.rewards @ weights)
        else:
            try:
                values, _ = replan(self._mdp, own.features.reward(weights), size, None)
            except UnboundedError:
                return np.full(2, np.inf)
            earned = own.start @ values[~self._mdp.ends]
        regret = size * own.start @ solved(own.values) - earned
        short = solved(margins.margin) * margins.rates[1] - regret / self.lengths(box)[1]
        return np.append(own.violations(box, weights, margins), short)

    def admit(self, violations: Array) -> bool:
        return False
