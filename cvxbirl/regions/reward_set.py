"""Everything that a policy reveals about its reward (Corollary 1 put to work)."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from cvxbirl.errors import InputError, UnexplainedError
from cvxbirl.model.checks import floats, unusable
from cvxbirl.model.features import as_features
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy, ending_policy, visited
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.optimise.master import Master
from cvxbirl.planning.linear import Resolvent
from cvxbirl.priors import Box, Prior
from cvxbirl.regions.polyhedron import FEASIBLE, Optimum, Polyhedron

MAX_RANGES = 2000  # each takes two linear programs
_UNIT_BOX = Box(-1, 1)


class RewardSet:
    """The weights, within a prior's support, under which a policy is optimal in every state.

    Wherever the set has an interior, returned weights lie strictly inside it: a solver's answer
    on the boundary would fail an exact proof.
    """

    def __init__(
        self,
        mdp: MDP,
        policy: Any,
        features: Any = None,
        prior: Prior = _UNIT_BOX,
        feature_names: Iterable[Any] | None = None,
    ) -> None:
        if not isinstance(prior, Prior):
            raise InputError(f"prior must be one of cvxbirl.priors, not {prior!r}.")
        self.mdp, self.policy = mdp, ending_policy(mdp, policy)
        self.features = as_features(mdp, features, feature_names)
        self._support = prior.density(self.features).support
        self._set = Polyhedron(self.features, self.policy, self._support)
        unit = self._set.unit
        self._radius = max(
            1, 2 * np.abs(Master(self._support).nearest(0 * unit, unit) / unit).max()
        )
        self._bounded = self._support.is_bounded

    def ranges(self) -> Array:
        """The least and greatest value of each weight, (K, 2)."""
        size = len(self.features)
        if size > MAX_RANGES:
            raise InputError(
                f"ranges is limited to {MAX_RANGES:,} weights. Ask `range_of` for those that "
                "matter."
            )
        return np.array([self.range_of(direction) for direction in np.eye(size)])

    def range_of(self, direction: Any) -> tuple[float, float]:
        """The least and greatest value of direction·w. Infinite if the prior lets it be."""
        direction = self._weights(direction, "direction")
        return -self._most(-direction) + 0.0, self._most(direction) + 0.0

    def nearest(self, weights: Any) -> Array:
        """The weights in the set that are nearest to a guess, (K,)."""
        weights = self._weights(weights, "weights")
        target = weights / self._set.unit
        if self._support.contains(weights, 0) and self._is_inside(target):
            return weights
        radius = (
            self._radius
            if self._bounded
            else 2 * (self._radius + np.linalg.norm(weights) / self._set.unit.min())
        )
        return self._step_inside(self._set.maximise(radius, target=target).point)

    def widest_margin(self) -> tuple[Array, float]:
        """The weights that give the policy the widest lead over every other action, and that lead.

        This is Ng and Russell's finite-state program. Twins of a taken action are exempt.
        """
        polyhedron = self._set
        lengths = polyhedron.lengths[polyhedron.rival]
        if len(polyhedron.always_tied) and self._depth() > -FEASIBLE:
            return self._step_inside(self._centre.point), 0.0
        if not len(lengths):
            return polyhedron.unit * self._centre.point, np.inf
        # A slack of length l is at most l·√K·radius, which keeps the margin within the radius.
        margins = (
            polyhedron.rival * lengths.min() * np.sqrt(len(self.features)) * 10 / polyhedron.lengths
        )
        best = self._extreme(lambda optimum: optimum.margin, margins=margins)
        if best is None:
            raise InputError(
                "The margin grows with the weights. Bound them with a Box or Simplex prior."
            )
        weights = self._step_inside(best.point)
        slacks = polyhedron.slacks(weights / polyhedron.unit) * polyhedron.lengths
        return weights, float(slacks[polyhedron.rival].min()) + 0.0

    def worst_regret(self, other_policy: Any) -> float:
        """The most that another policy loses from the initial distribution, over the whole set."""
        mdp = self.mdp
        visits = [
            Resolvent(mdp, p).occupancy(mdp.start)
            for p in (self.policy, self._completed(other_policy))
        ]
        return max(self._most(self.features.totals(visits[0] - visits[1])), 0.0)

    def conflict(self) -> list[tuple[int, int]]:
        """Decisions that no weights make strictly best together; empty if there are none.

        The set is irreducible: without any one state's decisions, the rest can be met. Each is
        judged with the policy followed everywhere afterwards.
        """
        polyhedron, states = self._set, self._set.pairs // self.mdp.n_actions
        if self._depth() > FEASIBLE:
            suspects = polyhedron.always_tied[:1] // self.mdp.n_actions
        else:
            suspects = np.unique(states)
            if np.isfinite(self._depth()):
                binding = np.unique(states[self._centre.duals > 1e-9 * self._centre.duals.max()])
                suspects = (
                    binding if self._depth(np.isin(states, binding)) <= FEASIBLE else suspects
                )
            chunk = len(suspects)
            while chunk > 1:  # drop halves, then quarters, and at last single states
                chunk = (chunk + 1) // 2
                for block in np.split(suspects, range(chunk, len(suspects), chunk)):
                    rest = np.setdiff1d(suspects, block)
                    if len(rest) and self._depth(np.isin(states, rest)) <= FEASIBLE:
                        suspects = rest
        return [(int(s), int(a)) for s in suspects for a in np.flatnonzero(self.policy[s])]

    def __repr__(self) -> str:
        return f"RewardSet({self.mdp}, {len(self.features)} features)"

    @cached_property
    def _centre(self) -> Optimum:
        return self._set.maximise(self._radius, margins=1.0 * self._set.rival)

    def _depth(self, rows: Array | None = None) -> float:
        """The radius of the largest ball that the masked constraints leave."""
        try:
            if rows is None:
                return self._centre.margin
            return self._set.maximise(self._radius, margins=1.0 * self._set.rival, rows=rows).margin
        except UnexplainedError:
            return -np.inf

    def _is_inside(self, point: Array) -> bool:
        """Clear of rounding. A row that is mostly rounding itself need only not be violated."""
        noise = self._set.noise
        floors = np.where(self._set.rival & (noise < 1e-9), 30 * noise, -noise)
        return bool((self._set.slacks(point) >= floors * np.abs(point).max()).all())

    def _step_inside(self, point: Array) -> Array:
        if self._depth() <= FEASIBLE:
            return self._set.unit * np.where(np.abs(point) > 100 * FEASIBLE, point, 0)
        for share in 10.0 ** np.arange(-10, 1):
            inside = point + share * (self._centre.point - point)
            if self._is_inside(inside):
                break
        return self._support.project(self._set.unit * inside)

    def _most(self, direction: Array) -> float:
        slope = direction * self._set.unit
        scaled = slope / (np.abs(slope).max() or 1)
        best = self._extreme(lambda optimum: scaled @ optimum.point, slope=scaled)
        return (
            np.inf
            if best is None
            else float(slope @ np.where(np.abs(best.point) > FEASIBLE, best.point, 0))
        )

    def _extreme(self, value: Any, **goal: Any) -> Optimum | None:
        """None if the value keeps growing as the weights are allowed to."""
        if self._bounded:
            return self._set.maximise(self._radius, **goal)
        near = self._set.maximise(self._radius, **goal)
        for reach in (30, 1e3, 3e4):
            far = self._set.maximise(self._radius * reach, **goal)
            if value(far) - value(near) <= 1e-8 * self._radius * reach:
                return near
            near = far
        return None

    def _completed(self, policy: Any) -> Array:
        """Where another policy never goes, it need not end."""
        policy = shares(checked_policy(self.mdp, policy))
        reached = visited(self.mdp, policy)
        return ending_policy(self.mdp, np.where(reached[:, None], policy, self.policy))

    def _weights(self, value: Any, name: str) -> Array:
        value = floats(value, name)
        if value.shape != (len(self.features),) or unusable(value).any():
            raise InputError(
                f"{name} must be {len(self.features)} finite numbers, one for each feature."
            )
        return value
