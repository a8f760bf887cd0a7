"""The programs of `ng-russell` and `max-margin`: make the demonstrated decisions' slack small.

V is a variable, and δ(s,a) = V(s) - R(s,a) - γ T(s,a)·V is an action's slack. Both programs put a
floor under the `lead`: the demonstrated actions' mean advantage under the uniformly random policy.
Without it, V could rise in unvisited states and meet the pin or the margin alone, with R = 0.

At discount 1, no margin can be asked of the pairs on a *free loop*. Around a loop V cancels, so its
mean slack is minus its mean reward. Where that is zero under all weights with finite values, δ >= 0
leaves each of its pairs a slack of exactly 0.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.errors import InputError, UnexplainedError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.convex_form import ZERO, ConvexForm, require_few_goals
from cvxbirl.likelihoods.objectives import Objective
from cvxbirl.model import graph
from cvxbirl.model.features import Features, without_offsets
from cvxbirl.model.policies import pooled
from cvxbirl.model.problem import Problem
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import SIMPLEX_FIRST, is_infeasible, solve, solved
from cvxbirl.planning.hard import optimise, q_values
from cvxbirl.planning.linear import Resolvent
from cvxbirl.regions.optimality import bellman_slack
from cvxbirl.regions.visits import random_policy

PINNED_LEAD = 0.5  # ng-russell's floor under the lead: half the slack that its pin asks for
# The pin alone puts the optimum where a demonstrated action ties with another, and rounding then
# picks the policy. So each action must also lose by this share of `max-margin`'s loss.
SLIVER = 0.1
PLAN_ACCURACY = 1e-9  # of the plan behind `mean_slack`, as a share of the largest reward

SOLVER_ERROR = 1e-4  # how far a solver may leave a slack that should be 0, or at least 1


@dataclass(frozen=True)
class DecisionGap(Likelihood):
    """Minus the summed slack of the demonstrated decisions: what they lose to the best action.

    Args:
        scale: what sets the reward's size. With "margin", an action's slack in a visited state is
            at least its loss, 1 - its count / the largest count. With "pin" it is at least a tenth
            of that, and a random action at the demonstrated decisions has a mean slack of at
            least 1, where no one action counts for more than a cap. At discount 1, a pair has no
            loss if it is on a loop that no weights can make cost anything.
    """

    scale: str = "pin"

    def __post_init__(self) -> None:
        if self.scale not in ("pin", "margin"):
            raise InputError(f'DecisionGap: scale must be "pin" or "margin", not {self.scale!r}.')

    def objective(self, problem: Problem) -> DecisionGapForm:
        return DecisionGapForm(problem, self.scale == "pin")


class DecisionGapForm(Objective, ConvexForm):
    """Either program, for one problem.

    Twins have one slack, so one pair stands for each group of them, with their pooled counts.

    Attributes:
        pinned: true for `ng-russell`, and false for `max-margin`.
        pairs: (S, A), the mask of the pairs that stand for the rest. The next five have an entry
            for each.
        counts: how often the expert took it.
        chance: how often a random expert would have, in the same states.
        n_actions: among how many actions that random expert picks.
        free: whether it lies on a free loop.
        loss: the least slack that `max-margin` allows it.
        lead: (K,), the lead for a unit of each weight. The program asks for lead·w >= floor.
    """

    loop_cost = 2.0  # the largest loss, and as much again

    def __init__(self, problem: Problem, pinned: bool) -> None:
        require_few_goals(problem)
        self.problem = problem
        self.pinned = pinned
        mdp = problem.stacked.mdp
        counts = problem.stacked.counts
        twins = problem.stacked.features.twins
        self.features = without_offsets(problem.stacked.features)
        self.pairs = mdp.available & (twins.ravel() == np.arange(twins.size)).reshape(mdp.shape)
        self.trimmed = self.features
        if problem.stacked.has_outliers:
            self.trimmed = without_offsets(problem.stacked.trimmed_features)
        random = random_policy(problem.stacked)
        chance = counts.sum(axis=1, keepdims=True) * random  # a random expert's counts
        self.counts = pooled(counts, twins)[self.pairs]
        self.chance = pooled(chance, twins)[self.pairs]
        states = np.nonzero(self.pairs)[0]
        self.n_actions = (random > 0).sum(axis=1)[states]
        most = pooled(counts, twins).max(axis=1)[states]
        self.free = free_pairs(self.features)[self.pairs]
        self.loss = (most - self.counts) / np.where(most > 0, most, 1)
        self.loss[self.free] = 0
        # The loss that the expert avoids at a mean decision, beside a random one.
        saved = (self.chance - self.counts) @ self.loss / counts.sum()
        self.floor = PINNED_LEAD if pinned else saved
        self.lead = _lead(self.trimmed, random, (counts - chance) / counts.sum())
        if not self.lead.any():
            raise UnexplainedError(
                "The features cannot explain the data: under any weights, the demonstrated actions "
                "do no better than random ones. Add a feature that tells them apart."
            )

    def program(self, weights: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
        reward = self.features.reward(weights)
        _, slack = bellman_slack(self.features.mdp, reward, self.pairs)
        objective, constraints = self.ng_russell(slack) if self.pinned else self.max_margin(slack)
        decisions = self.counts.sum()  # summed, not averaged: solvers lose accuracy on small shares
        return objective, [*constraints, decisions * self.lead @ weights >= decisions * self.floor]

    def ng_russell(self, slack: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
        """Minimise Σ count·δ, with δ >= loss/10 and a random action's mean min(δ, cap) >= 1.

        `capped` is at most both, so it stands for that minimum. The cap is twice what a state's
        other actions would need evenly. Without it, a few sure decisions would meet the pin, and
        the reward would be flat everywhere else. Pairs on free loops have no slack: if they put the
        pin out of reach, it asks for half of what the rest can give.
        """
        choices = (self.chance > 0) & (self.n_actions > 1)
        chance = self.chance[choices]
        n_actions = self.n_actions[choices]
        capped = cp.Variable(len(chance))
        cap = 2 * n_actions / (n_actions - 1)
        at_choices = sp.eye_array(len(choices), format="csr")[:, choices]
        least = SLIVER * self.loss[choices]  # on `capped`, so that δ needs no further rows
        reachable = chance @ np.where(self.free[choices], 0, cap)
        needed = chance.sum()
        if reachable <= (1 + rounding.OF_A_SOLVE) * needed:
            needed = reachable / 2
        pin = [capped >= least, capped <= cap, chance @ capped >= needed]
        return -self.counts @ slack, [slack >= at_choices @ capped, *pin]

    def max_margin(self, slack: cp.Expression) -> tuple[cp.Expression, list[cp.Constraint]]:
        """Minimise Σ count·(δ - loss), with δ >= loss."""
        return -self.counts @ (slack - self.loss), [slack >= self.loss]

    def scales(self, prior: LogDensity) -> tuple[Array, float]:
        """The reward must be large enough for the lead to reach its floor."""
        varies = np.bincount(self.features.matrix.indices, minlength=len(self.lead)) > 0
        sizes = np.where(varies, self.trimmed.sizes, self.problem.features.sizes)
        size = max(1, self.floor / np.abs(self.lead / sizes).sum())
        nearest_zero = np.clip(0, prior.support.low, prior.support.high)
        return np.maximum(size / sizes, np.abs(nearest_zero)), size

    def on(self, problem: Problem) -> DecisionGapForm:
        return DecisionGapForm(problem, self.pinned)

    def is_zero(self, weights: Array) -> bool:
        """Only twins' pooled counts can take the floor down to 0, and so allow a zero reward."""
        size = np.abs(self.features.reward(weights)).max()
        return bool(self.floor < rounding.OF_A_SOLVE and size < ZERO)

    def check_prior(self, prior: LogDensity) -> None:
        """Refuse a prior that keeps the lead below its floor, before a large program must."""
        support = prior.support
        corner = np.where(self.lead > 0, support.high, np.where(self.lead < 0, support.low, 0))
        falls_short = bool(self.lead @ corner < self.floor - rounding.OF_A_SOLVE)
        if not falls_short and not support.is_box:
            unit = self.scales(prior)[0]
            support.nearest(0 * unit, unit)  # an empty prior has a message of its own
            step = cp.Variable(len(unit))
            leads = (self.lead * unit) @ step >= self.floor
            falls_short = is_infeasible([leads, *support.step_constraints(0 * unit, unit, step)])
        if falls_short:
            raise UnexplainedError(
                "The features cannot explain the data with any weights that the prior allows: the "
                "demonstrated actions do not beat random ones by enough. Widen its bounds."
            )

    def details(self, weights: Array) -> dict[str, float]:
        """The mean slack under V*. The program is a relaxation, in which V may exceed V*."""
        mdp = self.features.mdp
        counts = self.problem.stacked.counts
        reward = self.features.reward(weights)
        values = optimise(mdp, reward, PLAN_ACCURACY * np.abs(reward).max())[0]
        slack = (values[:, None] - q_values(mdp, reward, values))[counts > 0].clip(0)
        return {"mean_slack": float(counts[counts > 0] @ slack / counts.sum())}


def _lead(features: Features, random: Array, excess: Array) -> Array:
    """The gradient of Σ excess·Q under the random policy."""
    slope = Resolvent(features.mdp, random).pull_back(excess)
    lead = features.totals(slope)
    error = rounding.OF_A_SOLVE * (1 + np.abs(slope).sum()) * features.sizes
    return np.where(np.abs(lead) > error, lead, 0)


def free_pairs(features: Features) -> Array:
    """(S, A): the pairs on a loop that no weights can make cost anything.

    Most such loops have no features at all, and a graph search finds them. On the others, features
    of both signs cancel, as a climb and its descent do.
    """
    mdp = features.mdp
    if mdp.discount < 1:
        return np.zeros(mdp.shape, bool)
    loops = graph.end_components(mdp.transitions, mdp.available)[0]
    rows = features.matrix[loops.ravel()]
    has_both_signs = ((rows > 0).sum(axis=0) > 0) & ((rows < 0).sum(axis=0) > 0)
    has_features = abs(rows).sum(axis=1) > 0
    can_be_charged = abs(rows) @ (1.0 * ~has_both_signs) > 0
    may_cancel = (has_features & ~can_be_charged).any()
    if may_cancel and mdp.transitions.nnz <= switches.FREE_LOOP_TRANSITIONS:
        free = _free_by_program(features, loops)
        if free is not None:
            return free
    featureless = loops.copy()
    featureless[loops] = ~has_features
    return graph.end_components(mdp.transitions, featureless)[0]


def _free_by_program(features: Features, loops: Array) -> Array | None:
    """Maximise Σ min(δ, 1) with δ >= 0, or give None if no solver can.

    Slacks can be added and scaled, so at the maximum each is at least 1 or can only be 0.
    """
    weights = cp.multiply(1 / features.sizes, cp.Variable(len(features)))
    _, slack = bellman_slack(features.mdp, features.reward(weights), loops)

    def check() -> Array | None:
        found = solved(slack)
        is_zero = np.abs(found) < SOLVER_ERROR
        if not (is_zero | (found > 1 - SOLVER_ERROR)).all():
            return None
        free = loops.copy()
        free[loops] = is_zero
        return free

    return solve(cp.sum(cp.minimum(slack, 1)), [slack >= 0], check, SIMPLEX_FIRST)
