"""The linear program for the policy with the best CVaR (Brown, Niekum and Petrik 2020).

A policy's return under draw i is x·R_i, linear in its discounted visits x. Its CVaR is the mean
of the worst 1 - level of those returns, which is max_σ σ - mean((σ - x·R_i)₊) / (1 - level). So
the best policy solves a linear program. Only the draws near the tail reach the solver.

The multipliers weigh the draws into one reward, and no policy's objective exceeds the optimal
value of that reward. An answer is accepted once its own objective, recomputed, meets that bound.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.errors import InputError, SolverError, UnboundedError
from cvxbirl.model import graph
from cvxbirl.model.features import Features
from cvxbirl.model.policies import never_ending, one_hot
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.solvers import (
    INTERIOR_FIRST,
    SIMPLEX_FIRST,
    Extended,
    Relaxation,
    constraint_generation,
    solve,
    solved,
)
from cvxbirl.planning.linear import Resolvent
from cvxbirl.regions.optimality import slack_matrix
from cvxbirl.regions.polyhedron import FEASIBLE, multipliers
from cvxbirl.regions.visits import or_else, replan, visits_of

GAP = 1e-8  # of the size of a return's terms: the most by which an answer misses its bound
TAILS = 2  # the solver starts with this many times the draws that the tail holds
RARELY = 1e-9  # the share of random behaviour that leads a policy into a loop that it needs


@dataclass(frozen=True)
class Risk:
    """The objective, as a function of the return under each draw."""

    tail: float  # how many draws the CVaR averages
    mean_share: float

    def __call__(self, returns: Array) -> float:
        return self.mean_share * float(returns.mean()) + (1 - self.mean_share) * self.cvar(returns)

    def cvar(self, returns: Array) -> float:
        """The mean of the `tail` worst returns, the last of which may count in part."""
        counted = np.clip(self.tail - np.arange(len(returns)), 0, 1)
        return float(counted @ np.sort(returns) / self.tail)

    def chances(self, duals: Array) -> Array:
        """A distribution on the draws whose mean return is never below the objective."""
        total = 1 - self.mean_share
        duals = np.minimum(duals, total / self.tail)
        spare = total / self.tail - duals
        missing = total - duals.sum()
        duals = duals + missing * shares(spare if missing > 0 else duals)
        return duals + self.mean_share / len(duals)


class _Visits(Protocol):
    """The policies that a solver may choose from."""

    def pose(self) -> tuple[cp.Expression, list[cp.Constraint]]:
        """Their feature totals Φᵀx, each over its feature's size."""

    def chosen(self) -> Iterator[Array]:
        """Candidates for the visits x that were solved for, (S, A)."""

    def offer(self, policy: Array) -> bool:
        """Add a policy to the choice. False if it was already there."""


class _Flows:
    """Every policy: x >= 0 that meets the flow equations Bᵀx = α."""

    def __init__(self, features: Features, start: Array) -> None:
        self.features = features
        self.start = start
        mdp = features.mdp
        pairs = np.flatnonzero(mdp.available)
        self.flows = cp.Variable(len(pairs), nonneg=True)
        self.balance = slack_matrix(mdp)[pairs].T.tocsr()
        self.totals = (features.matrix[pairs] @ sp.diags_array(1 / features.sizes)).T.tocsr()

    def pose(self) -> tuple[cp.Expression, list[cp.Constraint]]:
        sources = self.start[~self.features.mdp.ends]
        return self.totals @ self.flows, [self.balance @ self.flows == sources]

    def chosen(self) -> Iterator[Array]:
        mdp = self.features.mdp
        visits = np.zeros(mdp.shape)
        visits[mdp.available] = solved(self.flows).clip(0)
        yield np.where(visits > FEASIBLE * visits.mean(), visits, 0)
        if mdp.discount == 1:  # flows can go round a loop that they never enter
            yield visits + RARELY * visits_of(mdp, mdp.uniform_policy, self.start)

    def offer(self, policy: Array) -> bool:
        return False


class _Mixtures:
    """Mixtures of the policies that have been optimal so far, for a large discounted model."""

    def __init__(self, features: Features, start: Array) -> None:
        self.features = features
        self.start = start
        self.policies: list[Array] = []
        self.totals: list[Array] = []

    def pose(self) -> tuple[cp.Expression, list[cp.Constraint]]:
        self.mix = cp.Variable(len(self.policies), nonneg=True)
        return np.transpose(self.totals) @ self.mix, [cp.sum(self.mix) == 1]

    def chosen(self) -> Iterator[Array]:
        mix = solved(self.mix)
        used = np.flatnonzero(mix > FEASIBLE)
        yield np.sum([mix[at] * self._visits(self.policies[at]) for at in used], axis=0).clip(0)

    def offer(self, policy: Array) -> bool:
        if any(np.array_equal(policy, known) for known in self.policies):
            return False
        self.policies.append(policy)
        self.totals.append(self.features.totals(self._visits(policy)) / self.features.sizes)
        return True

    def _visits(self, policy: Array) -> Array:
        return Resolvent(self.features.mdp, policy).occupancy(self.start)


class CheckedPolicy(NamedTuple):
    """A policy whose objective meets a bound on all policies."""

    policy: Array  # (S, A)
    returns: Array  # (n,): under each draw, less the baseline's
    gap: float  # no policy's objective is higher by more than this


@dataclass(eq=False)
class Search:
    """Solve, then give the solver the draws and the policy that it lacked, until none is left."""

    features: Features
    start: Array
    weights: Array  # (n, K)
    offsets: Array  # (n,): the baseline's returns
    risk: Risk
    _optimal: Array | None = None  # the last plan's policy
    _visits: _Visits = field(init=False)  # the policies that the solver may choose from
    _posed: Array = field(init=False)  # the (n,) mask of the draws that it sees

    def run(self) -> CheckedPolicy:
        """The best policy, its returns, and the gap to its bound."""
        self._visits, self._posed = self._first_guess()
        best = next(constraint_generation(self._pose), None)
        if best is None and self.features.mdp.discount == 1 and not self._posed.all():
            self._posed[:] = True  # a loop may gain under the posed draws alone
            best = next(constraint_generation(self._pose), None)
        if best is None:
            raise self._failure()
        return best

    def _pose(self) -> Relaxation[CheckedPolicy]:
        """The program on the draws and policies that are known so far."""
        totals, constraints = self._visits.pose()
        goal, (link, in_tail) = self._program(totals, self._posed, self.offsets)
        check = partial(self._check, totals, in_tail)
        return Relaxation(goal, [*constraints, link, in_tail], check, self._solvers(self._posed))

    def _check(self, totals: cp.Expression, in_tail: cp.Constraint) -> CheckedPolicy | None:
        """The solved policy, if its objective meets the bound that the multipliers give.

        Raises:
            Extended: if it does not, and the solver lacked a draw of the tail or a better policy.
        """
        returns = self._returns(solved(totals) * self.features.sizes)
        duals = np.zeros(len(self._posed))
        duals[self._posed] = multipliers(in_tail)
        bound, optimal = self._bound(self.risk.chances(duals))
        allowed = GAP * self._size * max(np.abs(solved(totals)).max(), 1)
        if bound - self.risk(returns) <= allowed:
            for policy, earned in self._policies(self._visits, optimal):
                gap = bound - self.risk(earned)
                if gap <= 2 * allowed:
                    return CheckedPolicy(policy, earned, max(gap, 0))
        new_draws = self._worst(returns, tails=1) & ~self._posed
        is_new_policy = self._visits.offer(optimal)
        if is_new_policy or new_draws.any():
            self._posed |= new_draws
            raise Extended
        return None

    @cached_property
    def _size(self) -> float:
        """The size of the largest term of any reward."""
        return float((np.abs(self.weights).max(axis=0) * self.features.sizes).max()) or 1

    def _first_guess(self) -> tuple[_Visits, Array]:
        """The choice of policies, and the worst draws for the best policy on average."""
        features = self.features
        mdp = self.features.mdp
        count = len(self.weights)
        large = (
            mdp.n_states > switches.ONE_PROGRAM_STATES
            and len(features) <= switches.FEW_WEIGHTS
            and mdp.discount < 1
        )
        visits: _Visits = (_Mixtures if large else _Flows)(features, self.start)
        _, policy = self._bound(np.full(count, 1 / count))
        visits.offer(policy)
        totals = features.totals(Resolvent(mdp, policy).occupancy(self.start))
        return visits, self._worst(self._returns(totals), TAILS)

    def _program(
        self, totals: cp.Expression, posed: Array, offsets: Array
    ) -> tuple[cp.Expression, list[cp.Constraint]]:
        """The objective over the posed draws, and its constraints, in units of `_size`."""
        scale = self.features.sizes / self._size
        share = self.risk.mean_share
        # With the totals as variables of their own, a draw's row has K entries and not S·A.
        own = cp.Variable(len(scale))
        threshold = cp.Variable()
        below = cp.Variable(int(posed.sum()), nonneg=True)
        returns = self.weights[posed] * scale @ own - offsets[posed] / self._size
        cvar = threshold - cp.sum(below) / self.risk.tail
        goal = share * self.weights.mean(axis=0) * scale @ own + (1 - share) * cvar
        return goal, [own == totals, below >= threshold - returns]

    def _solvers(self, posed: Array) -> tuple[str, ...]:
        """The solvers, in the order that suits the program's size."""
        entries = posed.sum() * len(self.features) + self.features.mdp.transitions.nnz
        return SIMPLEX_FIRST if entries <= switches.SIMPLEX_ENTRIES else INTERIOR_FIRST

    def _returns(self, totals: Array) -> Array:
        """The (n,) returns of a policy with these feature totals, less the baseline's."""
        return self.weights @ totals - self.offsets

    def _worst(self, returns: Array, tails: int) -> Array:
        """A mask of the draws in so many tails, and one more, which may set the threshold."""
        worst = np.zeros(len(returns), bool)
        worst[np.argsort(returns, kind="stable")[: tails * math.ceil(self.risk.tail) + 1]] = True
        return worst

    def _bound(self, chances: Array) -> tuple[float, Array]:
        """The best mean return under these chances of the draws, and a policy that earns it."""
        mdp = self.features.mdp
        reward = self.features.reward(chances @ self.weights)
        try:
            values, self._optimal = replan(mdp, reward, self._size, self._optimal)
        except UnboundedError:
            return np.inf, graph.towards(mdp.transitions, mdp.available, mdp.ends).clip(0)
        return float(self.start @ values - chances @ self.offsets), self._optimal

    def _policies(self, visits: _Visits, elsewhere: Array) -> Iterator[tuple[Array, Array]]:
        """Policies with the solved visits, and their returns as worked out afresh."""
        mdp = self.features.mdp
        for flows in visits.chosen():
            policy = or_else(flows, one_hot(mdp, elsewhere))
            if not never_ending(mdp, policy).any():
                earned = self.features.totals(Resolvent(mdp, policy).occupancy(self.start))
                yield policy, self._returns(earned)

    def _failure(self) -> InputError | SolverError:
        """The error for a search with no answer: unbounded only if a gaining loop is checked."""
        loop = self._gaining_loop() if self.features.mdp.discount == 1 else None
        if loop is None:
            return SolverError(
                "No solver found a robust policy that passed its check. If the rewards share a "
                "large constant, take it off."
            )
        return UnboundedError(
            f"With discount 1 the objective is unbounded: a loop through "
            f"{self.features.mdp.name(int(loop.argmax()))} gains for ever, even in the worst "
            "draws. Give every loop a cost, or use a discount below 1.",
            loop.ravel(),
        )

    def _gaining_loop(self) -> Array | None:
        """Flows that go round for ever and raise the objective, as checked here; or None."""
        loops = _Flows(self.features, 0 * self.start)
        posed = np.ones(len(self.weights), bool)
        totals, balanced = loops.pose()
        goal, constraints = self._program(totals, posed, 0 * self.offsets)
        constraints += [*balanced, cp.sum(loops.flows) == 1]

        def check() -> Array | None:
            loop = next(loops.chosen())
            leak = np.abs(loops.balance @ loop[self.features.mdp.available]).sum()
            gain = self.risk(self.weights @ self.features.totals(loop))
            return loop if leak <= FEASIBLE and gain > GAP * self._size else None

        return solve(goal, constraints, check, self._solvers(posed))
