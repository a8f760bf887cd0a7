"""The rewards under which an expert is nearly optimal: Theorem 2 put to work.

The weights with α·V*(w) - V^E(w) <= slack form a convex set, however noisy the data. On it, a
policy's regret α·V* - α·V^π is at most V^E - α·V^π + slack, which is linear in w. If the expert can
reach states where it was not seen, V^E is unknown, and partly_seen.py gives the set and the bound.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError, SolverError, UnboundedError, UnexplainedError
from cvxbirl.model.checks import floats, positive
from cvxbirl.model.endless import refuse_endless
from cvxbirl.model.policies import never_ending
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import NONE, Array
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import is_infeasible
from cvxbirl.priors import Prior
from cvxbirl.regions.optimality import value_upper_bound
from cvxbirl.regions.partly_seen import Regret, SeenShortfall, value_ceiling
from cvxbirl.regions.polyhedron import GAP, Polyhedron
from cvxbirl.regions.program import FEASIBLE, Extremum
from cvxbirl.regions.search_space import SearchSpace
from cvxbirl.regions.shortfall import PolicyCut, Scale, Shortfall, shortfall
from cvxbirl.regions.visits import (
    completed_occupancy,
    completed_policy,
    or_else,
    seen_occupancy,
    visits_of,
)
from cvxbirl.regions.weight_set import WeightSet, has_choices, only_ties, searches, support_of

ByGoal = Mapping[int | None, ArrayLike]

SMALL_SLACK = 1e-3  # of a value within the prior; a solver resolves a larger one without zooming in


class NearSet(WeightSet):
    """The weights under which the expert loses at most `slack`. `RewardSet.near` makes one.

    Attributes:
        is_partial: the expert can reach states where it was not seen. Nothing is assumed of it
            there, so the set and its bounds on regret are wider.
    """

    def __init__(self, problem: Problem, slack: float, prior: Prior) -> None:
        if not isinstance(problem, Problem):
            raise InputError(f"problem must be a cvxbirl.Problem, not {type(problem).__name__}.")
        self.problem = problem
        self.features = problem.features
        self.slack = positive(slack, "slack", or_zero=True)
        refuse_endless(problem.mdp, "A reward set")
        task = problem.stacked
        self._task = task
        # A huge cost that nobody pays must not widen the tolerances.
        ordinary = task.trimmed_features
        scale = Scale(ordinary.sizes, max(float(completed_occupancy(task).sum()), 1))
        space = SearchSpace.of(support_of(prior, self.features), scale.sizes)
        space.require_some()
        if not np.isfinite(space.outline).all():
            raise InputError(
                f"The prior must bound every weight, and {prior} does not: a slack is measured in "
                "reward, so it means nothing until the reward has a scale. Use Box or Simplex."
            )
        seen, stops = seen_occupancy(task)
        self.is_partial = bool(stops.any())
        self._shortfall: Shortfall | SeenShortfall
        if self.is_partial:
            ceiling = value_ceiling(task.features, space)
            self._shortfall = SeenShortfall(
                task.features, task.start, seen, ceiling, self.slack, scale
            )
        else:
            self._shortfall = shortfall(task.features, task.start, seen, self.slack, scale)
        # The set may be as small as the slack, and then the search must begin at that scale.
        effect = self.slack / scale.horizon
        if effect < SMALL_SLACK * scale.reward(space.boxes[0]):
            space = replace(space, scales=(effect,))
        self._set = Polyhedron(self._shortfall, space, np.ones(1, bool))

    @cached_property
    @searches
    def least_slack(self) -> float:
        """The smallest slack at which the set is not empty. It is 0 if the prior allows zero."""
        if self._set.space.surely_contains(np.zeros(len(self.features))):
            return 0.0
        least = self._shortfall.least_at(self._best_fit)
        return least if least > FEASIBLE * self._value_size(self._best_fit) else 0.0

    @searches
    def worst_regret(self, policy: ArrayLike | ByGoal) -> float:
        """A bound on what a policy loses against the best one, under any reward in the set.

        Unless the set `is_partial`, it exceeds the true worst regret by at most the slack. If it
        is, the bound allows each unseen state as much value as the prior and the data do. At
        discount 1 that can be infinite, if the prior lets a loop gain.

        Args:
            policy: (S,) actions or (S, A) probabilities; with goals, also {goal: policy}.

        Raises:
            UnexplainedError: if the set is empty, or if with no slack it holds only rewards
                under which all actions tie.
        """
        policy = self._stacked(policy)
        self._require_evidence()
        return max(self._regret(policy), 0.0)

    @searches
    def safest_policy(self) -> Array | dict[int | None, Array]:
        """The (S, A) policy with the least `worst_regret`.

        That is `slack - least_slack`, unless the set `is_partial`. By duality its visits are the
        multipliers of the program for that bound. Where it never goes, or if no bound is finite,
        it follows the expert, or else acts at random. With several goals the result is
        {goal: policy}.
        """
        self._require_evidence()
        task = self._task
        expert = completed_policy(task)
        policy = expert
        least, answer = self._least_bound()
        if answer is not None:
            assert isinstance(answer.cut, PolicyCut)
            visits = answer.cut.visits().clip(0)
            visits[visits < FEASIBLE * visits.sum() / visits.size] = 0
            policy = or_else(visits, expert)
            policy = np.where(never_ending(task.mdp, policy)[:, None], expert, policy)
            excess = self._regret(policy) - least
            if excess > GAP * (self._value_size(answer) + self.slack):
                raise SolverError(
                    f"The policy that the solver found is {excess:.3g} from the safest. Give the "
                    "prior bounds nearer to the weights that you expect."
                )
        by_goal = dict(zip(self._goals, np.split(policy, len(self._goals))))
        return by_goal if len(by_goal) > 1 else policy

    def __repr__(self) -> str:
        return f"RewardSet.near({self.problem}, slack={self.slack:g})"

    def _fitting(self, weights: cp.Expression) -> list[cp.Constraint]:
        return self._shortfall.constraints(weights)

    def _require_members(self) -> None:
        if self.least_slack - self.slack > FEASIBLE * self.slack or self._set.is_empty:
            raise UnexplainedError(
                f"No weights that the prior allows bring the expert within a slack of "
                f"{self.slack:g} of optimal. The least slack that fits is "
                f"{_rounded_up(self.least_slack):g}. Raise the slack, or widen the prior."
            )

    def _require_evidence(self) -> None:
        """Refuse an all-clear that holds even for acting at random."""
        self._require_members()
        if self._all_tie:
            raise only_ties()

    @cached_property
    def _all_tie(self) -> bool:
        """Whether there is no slack, and even acting at random has no regret on the set."""
        mdp = self._task.mdp
        if self.slack or not has_choices(mdp):
            return False
        return self._regret(mdp.uniform_policy) <= GAP * self._value_size(self._set.member)

    @cached_property
    def _best_fit(self) -> Extremum:
        """The weights under which the expert falls least short."""
        exact = self._shortfall.with_no_slack()
        space = replace(self._set.space, scales=())
        try:
            best = Polyhedron(exact, space, self._set.mask).widest()
        except SolverError:
            self._require_finite_values()
            raise
        assert best is not None  # the prior is bounded
        return best

    def _require_finite_values(self) -> None:
        """Refuse a prior under which it is proved that some loop always gains."""
        task = self._task
        step = cp.Variable(len(self.features))
        weights = cp.multiply(1 / task.features.sizes, step)
        _, bellman = value_upper_bound(task.mdp, task.features.reward(weights))
        if is_infeasible([*bellman, *self._set.space.support.constraints(weights)]):
            raise UnboundedError(
                "With discount 1, some loop gains for ever under all weights that the prior "
                "allows. Let the prior give every loop a cost, or use a discount below 1."
            ) from None

    def _regret(self, policy: ArrayLike) -> float:
        """The greatest α·V - α·V^π over the set."""
        task = self._task
        own = self._shortfall
        visits = visits_of(task.mdp, policy, task.start)
        if isinstance(own, Shortfall):
            return self._set.most(task.features.totals(own.expert - visits)) + self.slack
        return Regret(own, visits).greatest(self._set)[0] if own.bounds_values else np.inf

    def _least_bound(self) -> tuple[float, Extremum | None]:
        """The least `_regret` of any policy, with the answer that proves it.

        There is none if the bound is infinite, or if the expert's own policy has it.
        """
        own = self._shortfall
        if isinstance(own, Shortfall):
            return self.slack - self.least_slack, self._best_fit if self.least_slack else None
        return Regret(own, None).greatest(self._set) if own.bounds_values else (np.inf, None)

    def _value_size(self, answer: Extremum) -> float:
        """The size of a value in an answer's box, of which tolerances are shares."""
        scale = self._shortfall.scale
        return float(scale.horizon * (scale.sizes @ answer.box.span))

    @property
    def _goals(self) -> list[int | None]:
        return [None if goal == NONE else int(goal) for goal in self.problem.copy_goals]

    def _stacked(self, policy: ArrayLike | ByGoal) -> Array:
        """One policy for all the goals' copies of the states."""
        by_goal = policy if isinstance(policy, Mapping) else dict.fromkeys(self._goals, policy)
        if not set(self._goals) <= set(by_goal):
            raise InputError(f"policy must have an entry for each of the goals {self._goals}.")
        parts = [floats(by_goal[goal], "policy") for goal in self._goals]
        shape = self.problem.mdp.shape
        if {part.shape for part in parts} not in ({shape}, {shape[:1]}):
            raise InputError(
                f"policy must be ({shape[0]},) action indices or {shape} probabilities, and in "
                "the same form for every goal."
            )
        return np.concatenate(parts)


def _rounded_up(value: float) -> float:
    """To the six digits that a message shows, so that the figure can be used as it stands."""
    unit = 10.0 ** (np.floor(np.log10(value or 1)) - 5)
    return float(np.ceil(value / unit - FEASIBLE) * unit)
