"""Theorem 2 as one inequality on the weights: α·V*(w) - V^E(w) <= slack.

The left side is the expert's shortfall, which is convex. A solver gets it through
`value_upper_bound`, or as one plane for each policy that has been optimal so far. Planes take
many rounds, so they serve only large models whose factors would be dense.

Either way its multipliers are the visits of a mixed policy, x, and give the
cut (x - x^E)·Φw <= slack.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial

import numpy as np

from cvxbirl import switches
from cvxbirl.errors import UnboundedError
from cvxbirl.model.features import Features
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import solved
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.width import is_narrow
from cvxbirl.regions.optimality import slack_matrix, value_upper_bound
from cvxbirl.regions.program import FEASIBLE, VIOLATION, Cut, Extremum, Margins, multipliers
from cvxbirl.regions.search_space import SearchBox
from cvxbirl.regions.visits import replan


@dataclass(frozen=True, eq=False)
class PolicyCut(Cut):
    """A cut that comes from a mixed policy."""

    visits: Callable[[], Array]  # (S, A), in proportion to those of the cut's mixed policy


@dataclass(frozen=True, eq=False)
class Scale:
    """The sizes of which a solver's errors, and the checks' tolerances, are shares."""

    sizes: Array  # (K,), of the features
    horizon: float  # the discounted steps of an episode

    def reward(self, box: SearchBox) -> float:
        """The size of a reward within a box."""
        return float((self.sizes * box.span).max())

    def value(self, box: SearchBox) -> float:
        """The size of a value within a box."""
        return self.horizon * self.reward(box)


def outgrows_simplex(mdp: MDP) -> bool:
    """Whether a program with an inequality for each pair suits an interior point."""
    return bool(mdp.available.sum() > switches.SIMPLEX_PAIRS)


def shortfall(
    features: Features, start: Array, expert: Array, slack: float, scale: Scale
) -> Shortfall:
    """The inequality, in the form that suits the model."""
    mdp = features.mdp
    planes = (
        len(features) <= switches.FEW_WEIGHTS
        and mdp.n_states > switches.DENSE_PROGRAM_STATES
        and not is_narrow(mdp)
    )
    return (_Planes if planes else _ValueProgram)(features, start, expert, slack, scale)


class Shortfall(ABC):
    """The inequality, for α = `start` and V^E = `expert`·R. It is an `Inequalities`."""

    strict = np.ones(1, bool)
    is_large = False

    def __init__(
        self, features: Features, start: Array, expert: Array, slack: float, scale: Scale
    ) -> None:
        self.features = features
        self.start = start
        self.expert = expert
        self.slack = slack
        self.totals = features.totals(expert)
        self.scale = scale
        self._policy: Array | None = None  # the last optimal one, from which the next plan starts

    def with_no_slack(self) -> Shortfall:
        """A copy that shares whatever planes either of the two finds."""
        exact = copy(self)
        exact.slack = 0
        return exact

    def constraints(self, weights: cp.Expression) -> list[cp.Constraint]:
        """The set, in the user's own units."""
        values, bellman = value_upper_bound(self.features.mdp, self.features.reward(weights))
        return [*bellman, self.start @ values - self.totals @ weights <= self.slack]

    def least_at(self, answer: Extremum) -> float:
        """The least slack under which an answer's weights are in the set."""
        return self.at(answer.weights)

    def at(self, weights: Array) -> float:
        """α·V* - V^E, by planning.

        Raises:
            UnboundedError: at discount 1, if a loop gains.
        """
        features = self.features
        size = float(self.scale.sizes @ np.abs(weights))
        values, self._policy = replan(features.mdp, features.reward(weights), size, self._policy)
        return float(self.start @ values - self.totals @ weights)

    def lengths(self, box: SearchBox) -> Array:
        return np.array([self.scale.value(box) + self.slack])

    def violations(self, box: SearchBox, weights: Array, margins: Margins) -> Array:
        try:
            spare = self.slack - self.at(weights)
        except UnboundedError as error:
            self._met(error.loop)
            return np.array([np.inf])
        return solved(margins.margin) * margins.rates - spare / self.lengths(box)

    @abstractmethod
    def pose(
        self, box: SearchBox, step: cp.Variable, margins: Margins
    ) -> tuple[list[cp.Constraint], Callable[[], Cut | None]]: ...

    @abstractmethod
    def admit(self, violations: Array) -> bool: ...

    @abstractmethod
    def _met(self, loop: Array) -> None:
        """Take note of a loop that gained."""

    def _cut(
        self, box: SearchBox, multiplier: float, totals: Array, visits: Callable[[], Array]
    ) -> PolicyCut:
        """From the inequality's multiplier, and feature totals that are already scaled by it."""
        amount = multiplier / self.lengths(box)[0]
        terms = amount * self.scale.horizon * self.scale.sizes + np.abs(totals)
        slope = amount * self.totals - totals
        return PolicyCut(amount * self.slack, slope, terms, np.array([multiplier]), visits)


class _ValueProgram(Shortfall):
    """With V as a variable, so that one program holds every policy."""

    def __init__(
        self, features: Features, start: Array, expert: Array, slack: float, scale: Scale
    ) -> None:
        super().__init__(features, start, expert, slack, scale)
        self.is_large = outgrows_simplex(features.mdp)

    def pose(
        self, box: SearchBox, step: cp.Variable, margins: Margins
    ) -> tuple[list[cp.Constraint], Callable[[], Cut | None]]:
        features = self.features
        mdp = self.features.mdp
        size = self.scale.reward(box)
        length = self.lengths(box)[0]
        weights = box.weights(step) / size
        values, (bellman,) = value_upper_bound(mdp, features.reward(weights))
        spare = self.slack / size - (self.start @ values - self.totals @ weights)
        within = spare >= margins.margin * margins.rates[0] * length / size

        def cut() -> Cut | None:
            mass = multipliers(within)[0]
            flows = np.zeros(mdp.shape)
            flows[mdp.available] = multipliers(bellman)
            visits = self._conserved(flows, mass)
            if visits is None:
                return None
            totals = features.totals(visits) / size
            return self._cut(box, mass * length / size, totals, visits.copy)

        return [bellman, within], cut

    def admit(self, violations: Array) -> bool:
        return False

    def _met(self, loop: Array) -> None:
        """The program already rules every such loop out."""

    def _conserved(self, flows: Array, mass: float) -> Array | None:
        """A solver's flows, made to meet the flow equations for starts of mass·α."""
        mdp = self.features.mdp
        if mdp.discount < 1:
            policy = shares(np.where(flows.any(axis=1, keepdims=True), flows, mdp.available))
            return mass * Resolvent(mdp, policy).occupancy(self.start)
        # Flows may also go round loops, which no policy would reproduce, so they are only checked.
        leaks = flows.ravel() @ slack_matrix(mdp) - mass * self.start[~mdp.ends]
        return flows if np.abs(leaks).sum() <= VIOLATION * max(flows.sum(), 1) else None


class _Planes(Shortfall):
    """With a plane for each policy that planning has found, and a cut for each gaining loop."""

    def __init__(
        self, features: Features, start: Array, expert: Array, slack: float, scale: Scale
    ) -> None:
        super().__init__(features, start, expert, slack, scale)
        self._policies: list[Array | None] = [None]  # None is the expert's
        self._totals = [self.totals]
        self._loops: list[Array] = []
        self._loop: Array | None = None

    def pose(
        self, box: SearchBox, step: cp.Variable, margins: Margins
    ) -> tuple[list[cp.Constraint], Callable[[], Cut | None]]:
        length = self.lengths(box)[0]
        count = len(self._totals)
        totals = np.array(self._totals + self._loops)
        is_policy = np.arange(len(totals)) < count
        rows = (np.outer(is_policy, self.totals) - totals) / length
        spare = rows * box.unit @ step + rows @ box.centre + is_policy * self.slack / length
        within = spare >= margins.margin * margins.rates[0] * is_policy

        def cut() -> Cut:
            duals = multipliers(within)
            mix = duals[:count]
            return self._cut(box, mix.sum(), duals @ totals / length, partial(self._mixed, mix))

        return [within], cut

    def admit(self, violations: Array) -> bool:
        if violations[0] <= FEASIBLE:
            return False
        if np.isinf(violations[0]):
            return _append_new(self._loops, self._loop)
        new = _append_new(self._totals, self.features.totals(self._visits(self._policy)))
        if new:
            self._policies.append(self._policy)
        return new

    def _met(self, loop: Array) -> None:
        self._loop = self.scale.horizon * self.features.totals(loop)

    def _visits(self, policy: Array | None) -> Array:
        """The (S, A) visits of a policy, or with None the expert's."""
        if policy is None:
            return self.expert
        return Resolvent(self.features.mdp, policy).occupancy(self.start)

    def _mixed(self, mix: Array) -> Array:
        """The (S, A) visits of the planes' policies, in these amounts."""
        used = np.flatnonzero(mix > FEASIBLE * mix.sum())
        return sum((mix[at] * self._visits(self._policies[at]) for at in used), 0 * self.expert)


def _append_new(planes: list[Array], plane: Array | None) -> bool:
    """Add a plane if it is new, and say whether it was. A known one would make a search cycle."""
    if plane is None or any(np.array_equal(plane, known) for known in planes):
        return False
    planes.append(plane)
    return True
