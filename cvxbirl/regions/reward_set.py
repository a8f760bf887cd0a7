"""Everything that a policy reveals about its reward: Corollary 1 put to work.

A policy π is optimal in every state exactly when δ^π(s,a) = V^π(s) - Q^π(s,a) >= 0 for every
pair. Each slack is linear in the weights, so the weights that explain π form a cone, and each
question about it is a linear or quadratic program.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError, UnexplainedError, needs_memory
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.features import Features, as_features
from cvxbirl.model.mdp import MDP
from cvxbirl.model.outliers import trimmed
from cvxbirl.model.policies import ending_policy
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.support import LinearRows, Support
from cvxbirl.planning.evaluation import advantages
from cvxbirl.priors import Box, Prior
from cvxbirl.regions.near import NearSet
from cvxbirl.regions.optimality import optimality_region
from cvxbirl.regions.policy_slacks import CLEAR, SlackMatrix, policy_slacks
from cvxbirl.regions.polyhedron import RAY_GAIN, Polyhedron
from cvxbirl.regions.program import FEASIBLE, Extremum
from cvxbirl.regions.search_space import SearchSpace
from cvxbirl.regions.visits import visits_of
from cvxbirl.regions.weight_set import (
    MAX_RANGES,
    WeightSet,
    has_choices,
    only_ties,
    ranges_in,
    searches,
    support_of,
)

MAX_MATRIX = 100_000_000  # pairs times features, for relative ranges: 800 MB
SHORT_MOVES = 10.0 ** np.arange(-12, -2)  # shares of the way to a centre that spoil no answer
LONG_MOVES = (0.01, 0.1, 1)  # only for an answer that is still outside
ZOOM = 100  # `nearest` searches again if its answer is this much nearer than it knew
ZOOMS = 4  # the most such searches; by then the distance is rounding
_UNIT_BOX = Box(-1, 1)


class RewardSet(WeightSet):
    """The weights, within a prior's support, under which a policy is optimal in every state.

    Wherever the set has an interior, returned weights lie strictly inside it: a solver's answer
    on the boundary would fail an exact proof. For noisy or partial data, see `RewardSet.near`.

    Args:
        policy: (S,) actions or (S, A) probabilities. Actions that it mixes must tie.
        features: as for `Problem`; None is a weight per state.
        prior: the weights to consider. Only its support counts, so `Gaussian` or `Auto` allows
            all weights.
    """

    @needs_memory("building the reward set", "features or states")
    def __init__(
        self,
        mdp: MDP,
        policy: ArrayLike,
        features: Any = None,
        prior: Prior = _UNIT_BOX,
        feature_names: Iterable[Any] | None = None,
    ) -> None:
        refuse_endless(mdp, "A reward set")
        self.mdp = mdp
        self.policy = ending_policy(mdp, policy)
        self.features = as_features(mdp, features, feature_names)
        support = support_of(prior, self.features)
        self._slacks = policy_slacks(self.features, self.policy)
        self._set = self._within(SearchSpace.of(support, self._slacks.spread))

    @staticmethod
    @needs_memory("building the reward set", "features or states")
    def near(problem: Problem, slack: float, prior: Prior) -> NearSet:
        """The weights under which noisy or partial demonstrations are nearly optimal.

        The set is α·V*(w) - V^E(w) <= slack. The expert behind V^E takes each action as often as
        the demonstrations do. Nothing is assumed in states that they never show: only what it
        loses before entering one counts. α is the model's `initial` if it has one, and otherwise
        the trajectories' first states.

        Args:
            problem: its demonstrations, or failing those its policy, stand for the expert.
            slack: the most that the expert loses against the best policy, in discounted reward.
            prior: the weights to consider. Only its support counts, which must be bounded.

        Returns:
            A set with `ranges`, `range_of`, `worst_regret`, `safest_policy`, `least_slack` and
            `constraints`.
        """
        return NearSet(problem, slack, prior)

    @searches
    def relative_ranges(self) -> Array:
        """Each weight's least and greatest value, (K, 2), with what no policy reveals set aside.

        A policy cannot reveal the reward's scale, so that is fixed: on average, the actions that
        it does not take lose 1. Nor can it reveal a change that leaves every advantage as it is,
        such as adding a constant; of the weights that differ only so, the smallest are used.
        The prior plays no part, and an action that a huge cost rules out has none in the average.

        Raises:
            UnexplainedError: if all actions tie under every reward that makes the policy optimal.
        """
        slacks = self._slacks
        size = len(self.features)
        worked_out = isinstance(slacks, SlackMatrix)
        if size > MAX_RANGES or not (worked_out or size * self.mdp.available.size <= MAX_MATRIX):
            raise InputError(
                f"relative_ranges is limited to {MAX_RANGES:,} weights, and to {MAX_MATRIX:,} "
                "pairs times weights. Fix the scale with a prior, and ask `range_of`."
            )
        if not isinstance(slacks, SlackMatrix):
            slacks = SlackMatrix(self.features, self.policy)
        ordinary = trimmed(self.features, [], self.policy)
        rivals = _ordinary_rivals(slacks, ordinary)
        n_rivals = rivals.sum() + len(slacks.always_tied)
        mean_slack = slacks.total(rivals / max(n_rivals, 1))
        if not mean_slack.any():
            raise only_ties()
        # Smallest is meant in units of each feature's size, so that its own units do not matter.
        invisible = slacks.invisible() * ordinary.sizes**2
        scale = LinearRows.equations(mean_slack[None], np.ones(1))
        origin = LinearRows.equations(invisible, np.zeros(len(invisible)))
        space = SearchSpace.of(Support.of(size, rows=scale + origin), slacks.spread)
        section = Polyhedron(slacks, space, np.ones(len(slacks.pairs), bool))
        if section.is_empty:
            raise only_ties()
        return ranges_in(section)

    @searches
    def nearest(self, weights: ArrayLike) -> Array:
        """The weights in the set that are nearest to a guess, (K,)."""
        guess = self._checked(weights, "weights")
        if self._set.space.surely_contains(guess) and self._slacks.are_clear(guess):
            return guess
        self._require_members()

        def distance(weights: Array) -> float:
            return float(np.linalg.norm(weights - guess))

        space = self._set.space
        best = self._step_inside(self._set.centre)
        reach = distance(0 * guess if space.surely_contains(0 * guess) else best)
        # A solver's error is a share of the box that it searches, so the box closes in.
        for _ in range(ZOOMS):
            nearby = self._within(space.around(guess, 2 * reach or distance(best)))
            best = min(best, *map(self._step_inside, nearby.towards(guess)), key=distance)
            if distance(best) > reach / ZOOM:
                break
            reach = distance(best)
        return best

    @searches
    def widest_margin(self) -> tuple[Array, float]:
        """The weights that give the policy the widest lead over every other action, and that lead.

        This is Ng and Russell's finite-state program. Twins of a taken action are exempt. The
        lead is negative if the set is empty.
        """
        slacks = self._slacks
        polyhedron = self._set
        if polyhedron.is_empty and replace(polyhedron, mask=~slacks.strict).is_empty:
            self._require_members()  # not even the actions that the policy mixes can tie
        if len(slacks.always_tied) and not polyhedron.is_empty:
            return self._step_inside(polyhedron.centre), 0.0
        if not slacks.strict.any():
            return polyhedron.centre.weights, np.inf
        best = polyhedron.widest()
        if best is None:
            raise InputError(
                "The margin grows with the weights. Bound them with a Box or Simplex prior."
            )
        weights = self._step_inside(best)
        return weights, float(slacks.slacks(weights)[slacks.strict].min()) + 0.0

    @searches
    def worst_regret(self, other_policy: ArrayLike) -> float:
        """The most that another policy loses from the initial distribution, over the whole set.

        Its regret is the sum of the slacks δ^π of its actions, weighted by its discounted visits.

        Raises:
            UnexplainedError: if the set is empty, or `all_tie`.
        """
        visits = visits_of(self.mdp, other_policy, self.mdp.start)
        self._require_members()
        if self.all_tie:
            raise only_ties()
        rivals = visits.ravel()[self._slacks.pairs] * self._slacks.strict
        return max(self._set.most(self._slacks.total(rivals)), 0.0)

    @cached_property
    @searches
    def all_tie(self) -> bool:
        """Whether the set holds rewards, but only ones under which every action is optimal."""
        slacks = self._slacks
        polyhedron = self._set
        if polyhedron.is_empty or not has_choices(self.mdp):
            return False
        if slacks.strict.any() and polyhedron.has_interior:
            return False
        each_alike = slacks.strict / slacks.lengths(polyhedron.member.box)
        return polyhedron.most(slacks.total(each_alike)) <= RAY_GAIN

    @searches
    def conflict(self) -> list[tuple[int, int]]:
        """Decisions that no weights make strictly best together; empty if there are none.

        The set is irreducible: without any one state's decisions, the rest can be met. Each is
        judged with the policy followed everywhere afterwards.
        """
        if self._set.has_interior:
            states = self._slacks.always_tied[:1] // self.mdp.n_actions
        else:
            states = self._irreducible(self._suspects())
        return [(int(s), int(a)) for s in states for a in np.flatnonzero(self.policy[s])]

    def __repr__(self) -> str:
        return f"RewardSet({self.mdp}, {len(self.features)} features)"

    def _fitting(self, weights: cp.Expression) -> list[cp.Constraint]:
        return optimality_region(self.mdp, self.policy, self.features.reward(weights))

    def _require_members(self) -> None:
        if self._set.is_empty:
            raise UnexplainedError(
                "No weights that the prior allows make the policy optimal. `conflict` names the "
                "decisions at fault."
            )

    def _within(self, space: SearchSpace) -> Polyhedron:
        """The weights of a space under which the policy is optimal."""
        return Polyhedron(self._slacks, space, np.ones(len(self._slacks.pairs), bool))

    def _step_inside(self, answer: Extremum) -> Array:
        """Move an answer towards a centre of the set, just until it is clear of rounding.

        Where the reward's own rounding is wider than a short move, being inside has to do.
        """
        polyhedron = self._set
        weights = answer.weights
        if not polyhedron.has_interior:
            return weights
        centres = polyhedron.centre_of(answer.box).weights, polyhedron.centre.weights
        moves = [*product((CLEAR, 0), SHORT_MOVES, centres), *product([0], LONG_MOVES, centres)]
        for room, share, centre in moves:
            inside = polyhedron.space.project(weights + share * (centre - weights))
            if self._slacks.are_clear(inside, room):
                return inside
        return weights

    def _suspects(self) -> Array:
        """States in conflict: those that the proof of it uses, if they suffice, or else all."""
        states = self._slacks.pairs // self.mdp.n_actions
        cut = self._set.centre.cut
        assert cut is not None  # a proof has one
        used = np.unique(states[cut.multipliers > FEASIBLE * cut.multipliers.max()])
        return used if self._contradict(used) else np.unique(states)

    def _irreducible(self, states: Array) -> Array:
        """Drop halves, then quarters, and at last single states, while the rest still conflict."""
        chunk = len(states)
        while chunk > 1:
            chunk = (chunk + 1) // 2
            for block in np.split(states, range(chunk, len(states), chunk)):
                rest = np.setdiff1d(states, block)
                if len(rest) and self._contradict(rest):
                    states = rest
        return states

    def _contradict(self, states: Array) -> bool:
        """Whether no weights make the decisions in these states strictly best together."""
        mask = np.isin(self._slacks.pairs // self.mdp.n_actions, states)
        return not replace(self._set, mask=mask).has_interior


def _ordinary_rivals(slacks: SlackMatrix, ordinary: Features) -> Array:
    """The mask of the rivals that meet no outlier of the features; of all, if every one does."""
    features = slacks.features
    if ordinary is features:
        return slacks.strict
    # In these units, no ordinary value of a feature exceeds 1.
    excess = abs(features.matrix - ordinary.matrix) @ (1 / ordinary.sizes)
    effect = advantages(slacks.region.resolvent, excess.reshape(features.mdp.shape))
    rivals = slacks.strict & (np.abs(effect.ravel()[slacks.pairs]) <= 1)
    return rivals if rivals.any() else slacks.strict
