"""Corollary 1 as inequalities on the weights: δ^π(s,a) = V^π(s) - Q^π(s,a) >= 0.

Under a fixed policy each slack is linear in the weights. With few features those rows are worked
out, and a solver gets one only once it is violated. With many, it gets `bellman_slack`, in which
V is a variable.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
import scipy.linalg

from cvxbirl import switches
from cvxbirl.model import graph
from cvxbirl.model.features import Features
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import solved
from cvxbirl.planning.evaluation import advantages
from cvxbirl.planning.gradients import Region
from cvxbirl.planning.width import is_narrow
from cvxbirl.regions.optimality import bellman_slack, rival_pairs
from cvxbirl.regions.program import FEASIBLE, Cut, Margins, multipliers
from cvxbirl.regions.search_space import SearchBox

FACTORED_ROUNDING = 2e-15  # of a slack's own terms: factors make each value accurate to its size
ITERATED_ROUNDING = 1e-14  # of the largest terms of any slack
VISIBLE = 1000  # a slack that no weights lift this far above its rounding is a tie
CLEAR = 30  # times its rounding: a slack that an exact proof will find positive
CANCELLED = 1e-13  # of its terms: a sum that is only rounding
INVISIBLE = 1e-9  # of the largest singular value: a direction that changes no slack
TOLERATED = FEASIBLE / 10  # of a slack's length: what a solver lets it miss by anyway
UNDERFLOW = 1e-290  # a row no longer than this is zero
PROBES = 8  # random weights, which give the length of a row to within a factor of about 2
ROWS_PER_WEIGHT = 10  # admitted at a time; one for each weight binds at a vertex


def policy_slacks(features: Features, policy: Array) -> PolicySlacks:
    """The slacks of an (S, A) policy, in the form that suits the number of features."""
    size = len(features)
    few = (
        size <= switches.FEW_WEIGHTS or size * features.mdp.available.sum() <= switches.SMALL_MATRIX
    )
    return (SlackMatrix if few else _SlackProgram)(features, policy)


class PolicySlacks(ABC):
    """The slacks of a policy's rivals, and of the actions that it mixes, which must tie.

    Attributes:
        pairs: (n,) the pair of each slack.
        strict: (n,) mask of the rivals.
        always_tied: rivals that no weights tell from the policy's action, which are left out.
        spread: (K,) how far a unit of each weight moves the slacks.
    """

    spread: Array
    is_large = False

    def __init__(self, features: Features, policy: Array) -> None:
        self.features = features
        self.policy = policy
        rivals = rival_pairs(features.mdp, policy > 0, features.twins).ravel()
        self.pairs = np.flatnonzero(rivals | ((policy > 0) & (policy < 1)).ravel())
        self._factored = is_narrow(features.mdp)
        rounding = self._prepare()
        lengths = self._lengths(1 / features.sizes)
        visible = lengths > VISIBLE * rounding + UNDERFLOW
        self.always_tied = self.pairs[~visible & rivals[self.pairs]]
        self._keep(visible)
        self.strict = rivals[self.pairs]
        self._rounding = rounding[visible]  # when the largest term of the reward is 1
        self._leeway = rounding[visible] / lengths[visible]
        used = np.bincount(features.matrix.indices, minlength=len(features)) > 0
        self._sizes = features.sizes * used  # a feature that is zero adds no rounding
        self._lengths_by_box: dict[SearchBox, Array] = {}

    @cached_property
    def region(self) -> Region:
        """The policy, with its linear solves."""
        region = Region(self.features, self.policy)
        if self._factored:
            region.resolvent.factor()
        return region

    def __getstate__(self) -> dict[str, object]:
        """Factors cannot be pickled, so a copy makes its own."""
        return {name: value for name, value in vars(self).items() if name != "region"}

    @abstractmethod
    def slacks(self, weights: Array) -> Array:
        """δ^π under these weights, (n,)."""

    @abstractmethod
    def gradient(self, amounts: Array) -> Array:
        """The gradient of amounts·slacks in the weights, (K,)."""

    @abstractmethod
    def admit(self, violations: Array) -> bool:
        """Pose the worst violated rows from now on. False if they already were."""

    @abstractmethod
    def _prepare(self) -> Array:
        """Set `spread`, and return each slack's rounding."""

    @abstractmethod
    def _lengths(self, span: Array) -> Array:
        """The norm of each row, with the weights in units of `span`."""

    @abstractmethod
    def _posed(
        self, box: SearchBox, step: cp.Variable, mask: Array
    ) -> tuple[Array, cp.Expression, list[cp.Constraint]]:
        """The rows to give a solver, their slacks over their lengths, and what defines those."""

    def lengths(self, box: SearchBox) -> Array:
        """The size of each slack within a box, (n,). This and the next two are `Inequalities`."""
        if box not in self._lengths_by_box:
            self._lengths_by_box[box] = self._lengths(box.span)
        return self._lengths_by_box[box]

    def pose(
        self, box: SearchBox, step: cp.Variable, margins: Margins
    ) -> tuple[list[cp.Constraint], Callable[[], Cut]]:
        rows, slacks, definitions = self._posed(box, step, margins.mask)
        if not len(rows):
            return [], lambda: Cut(0, 0 * self.spread, 0 * self.spread, np.zeros(len(self.pairs)))
        above = slacks >= margins.margin * margins.rates[rows] - self._allowance(margins)[rows]

        def cut() -> Cut:
            duals = np.zeros(len(self.pairs))
            duals[rows] = multipliers(above)
            amounts = duals / self.lengths(box)
            return Cut(0, self.gradient(amounts), self._summed(amounts), duals)

        return [*definitions, above], cut

    def violations(self, box: SearchBox, weights: Array, margins: Margins) -> Array:
        least = solved(margins.margin) * margins.rates - self._allowance(margins)
        return (least - self.slacks(weights) / self.lengths(box)) * margins.mask

    def total(self, amounts: Array) -> Array:
        """The gradient of amounts·slacks, with zeros where its terms cancel."""
        gradient = self.gradient(amounts)
        return np.where(np.abs(gradient) > CANCELLED * self._summed(amounts), gradient, 0)

    def are_clear(self, weights: Array, by: float = CLEAR) -> bool:
        """Whether rivals lose by so many times their rounding. One that is mostly so need not."""
        rounding = self._rounding * np.abs(self._sizes * weights).max()
        sharp = self.strict & (self._leeway < FEASIBLE)
        return bool((self.slacks(weights) >= np.where(sharp, by, -1) * rounding).all())

    def _summed(self, amounts: Array) -> Array:
        """The size of the terms in each entry of the gradient of amounts·slacks."""
        return amounts @ self.lengths(self._natural) * self.spread

    def _allowance(self, margins: Margins) -> Array:
        """A row's rounding must not cut off weights that are really inside."""
        needed = (self._leeway > FEASIBLE) & (margins.lenient | ~self.strict)
        return np.where(needed, self._leeway, 0)

    def _keep(self, rows: Array) -> None:
        """Drop every slack but those under this mask."""
        self.pairs = self.pairs[rows]
        self._natural = SearchBox(0 * self.spread, 1 / self.spread, np.ones(len(self.spread), bool))

    def _terms(self) -> Array:
        """The size of the terms of each slack, when each feature's largest is 1."""
        mdp = self.features.mdp
        reward = (abs(self.features.matrix) @ (1 / self.features.sizes)).reshape(mdp.shape)
        values = self.region.resolvent.values(reward)
        return (reward + mdp.expected(values) + values[:, None]).ravel()[self.pairs]


class SlackMatrix(PolicySlacks):
    """The paper's matrix, times the features."""

    def invisible(self) -> Array:
        """A basis of the directions that change no slack, (D, K)."""
        triangle = np.linalg.qr(self._rows / self.spread, mode="r")
        basis = scipy.linalg.null_space(triangle, INVISIBLE).T
        return np.where(np.abs(basis) > INVISIBLE, basis, 0) / self.spread

    def slacks(self, weights: Array) -> Array:
        return self._rows @ weights

    def gradient(self, amounts: Array) -> Array:
        return amounts @ self._rows

    def admit(self, violations: Array) -> bool:
        new = np.flatnonzero((violations > TOLERATED) & ~self._admitted)
        worst = np.argsort(-violations[new])[: ROWS_PER_WEIGHT * len(self.spread)]
        self._admitted[new[worst]] = True
        return bool(len(new))

    def _prepare(self) -> Array:
        terms = self._terms()
        sizes = self.features.sizes
        rounding = FACTORED_ROUNDING * terms
        if not self._factored:
            rounding[:] = ITERATED_ROUNDING * terms.max(initial=0)
        states = np.arange(self.features.mdp.n_states)
        self._rows = -self.region.advantage_change(states)[self.pairs]
        # A large weight would turn the rounding in an entry that should be zero into a slack.
        spread = np.zeros(len(sizes))
        for index, column in enumerate(self._rows.T):
            magnitude = np.abs(column) / sizes[index]
            if (magnitude > VISIBLE * rounding).any():
                spread[index] = magnitude.max() * sizes[index]
            column[(magnitude <= rounding) | (spread[index] == 0)] = 0
        self.spread = np.where(spread > 0, spread, sizes)
        return rounding

    def _keep(self, rows: Array) -> None:
        super()._keep(rows)
        self._rows = self._rows[rows]
        self._admitted = np.zeros(len(self.pairs), bool)

    def _lengths(self, span: Array) -> Array:
        return np.sqrt(np.einsum("ik,ik,k->i", self._rows, self._rows, span**2))

    def _posed(
        self, box: SearchBox, step: cp.Variable, mask: Array
    ) -> tuple[Array, cp.Expression, list[cp.Constraint]]:
        rows = np.flatnonzero(self._admitted & mask)
        if not len(rows):
            return rows, cp.Constant(0), []
        matrix = self._rows[rows] / self.lengths(box)[rows, None]
        return rows, matrix * box.unit @ step + matrix @ box.centre, []


class _SlackProgram(PolicySlacks):
    """The sparse form, in which a product with the matrix is one solve."""

    def slacks(self, weights: Array) -> Array:
        gains = advantages(self.region.resolvent, self.features.reward(weights))
        return -gains.ravel()[self.pairs]

    def gradient(self, amounts: Array) -> Array:
        mdp = self.features.mdp
        on_pairs = np.bincount(self.pairs, amounts, mdp.available.size).reshape(mdp.shape)
        in_q = on_pairs.sum(axis=1, keepdims=True) * self.policy - on_pairs
        return self.features.totals(self.region.resolvent.pull_back(in_q))

    def admit(self, violations: Array) -> bool:
        return False

    def _prepare(self) -> Array:
        self.spread = self.features.sizes
        return np.full(len(self.pairs), ITERATED_ROUNDING * self._terms().max(initial=0))

    def _lengths(self, span: Array) -> Array:
        probes = np.random.default_rng(0).standard_normal((PROBES, len(span)))
        return np.sqrt(np.mean([self.slacks(span * probe) ** 2 for probe in probes], axis=0))

    def _posed(
        self, box: SearchBox, step: cp.Variable, mask: Array
    ) -> tuple[Array, cp.Expression, list[cp.Constraint]]:
        features = self.features
        rows = np.flatnonzero(mask)
        mdp = features.mdp
        size = (features.sizes * box.span).max()
        _, slack = bellman_slack(mdp, features.reward(box.weights(step) / size))
        # V is the policy's value when the slack of the policy's own actions averages zero.
        pairs = np.flatnonzero(mdp.available)
        followed = graph.policy_matrix(self.policy)[~mdp.ends][:, pairs] @ slack == 0
        chosen = slack[np.searchsorted(pairs, self.pairs[rows])]
        return rows, cp.multiply(size / self.lengths(box)[rows], chosen), [followed]
