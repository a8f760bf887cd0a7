"""The policy with the best CVaR (Brown, Niekum and Petrik 2020), as a game against the draws.

A policy's return under draw i is x·R_i, linear in its discounted visits x. Its CVaR, the mean of
its worst returns, is its least mean return under any chances q of the draws with no q_i above
1/tail. So each q gives a bound: no policy's objective exceeds the optimal value of Σ q_i R_i.

The search plans for one q after another, and mixes the policies that it finds. The next q lies
between the worst for that mixture and the best so far (Wentges, 1997). An answer is accepted once
its own objective, recomputed, meets a bound.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxbirl import switches
from cvxbirl.errors import InputError, SolverError, UnboundedError
from cvxbirl.model import graph
from cvxbirl.model.features import Features
from cvxbirl.model.policies import never_ending, one_hot
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.width import is_narrow
from cvxbirl.regions.optimality import slack_matrix
from cvxbirl.regions.program import DUST, FEASIBLE
from cvxbirl.regions.visits import or_else, replan, visits_of

if TYPE_CHECKING:
    from cvxbirl.optimise.game import Game

GAP = 1e-8  # of the size of a return's terms: the most by which an answer misses its bound
RARELY = 1e-9  # the share of random behaviour that leads a policy into a loop that it needs
BOLD_ROUNDS = 20  # most searches need no more, and caution would only slow them
CAUTION = 0.7  # after those, the share of the best chances so far in the next

# Draws that differ in hundreds of ways need thousands of policies. So if the gap does not fall by
# the factor PROGRESS in PATIENCE rounds, the whole linear program is solved, if it is in reach.
PATIENCE = 25
PROGRESS = 10
POSED_DRAWS = 500  # the worst so many reach that program, or twice the tail if that is more
WHOLE_GAP = GAP / 100  # to which it is solved


@dataclass(frozen=True)
class Risk:
    """The objective, as a function of the return under each draw."""

    n_draws: int
    tail: float  # how many draws the CVaR averages
    mean_share: float

    def __call__(self, returns: Array) -> float:
        return self.mean_share * float(returns.mean()) + (1 - self.mean_share) * self.cvar(returns)

    def cvar(self, returns: Array) -> float:
        """The mean of the `tail` worst returns, the last of which may count in part."""
        counted = np.clip(self.tail - np.arange(self.n_draws), 0, 1)
        return float(counted @ np.sort(returns) / self.tail)

    @property
    def least(self) -> float:
        """The least chance of a draw."""
        return self.mean_share / self.n_draws

    @property
    def most(self) -> float:
        """The greatest chance of a draw."""
        return self.least + (1 - self.mean_share) / self.tail

    def chances(self, solved: Array) -> Array:
        """A solver's chances, within those limits and with a sum of 1."""
        chances = solved.clip(self.least, self.most)
        missing = 1 - chances.sum()
        room = self.most - chances if missing > 0 else chances - self.least
        return chances + missing * shares(room)


class CheckedPolicy(NamedTuple):
    """A policy whose objective meets a bound on all policies."""

    policy: Array  # (S, A)
    returns: Array  # (n,): under each draw, less the baseline's
    gap: float  # no policy's objective is higher by more than this


@dataclass(frozen=True, eq=False)
class _Part:
    """A policy that a mixture may hold or, at discount 1, a loop that it may add any amount of."""

    choice: Array  # the policy, or the loop's share of time on each pair
    is_loop: bool
    returns: Array  # (n,); a policy's are less the baseline's
    size: float  # of the terms of a return


class _Bound(NamedTuple):
    """The best mean return under some chances of the draws, and a policy that earns it."""

    value: float
    chances: Array
    policy: Array


class Search:
    """The policies and loops that are known so far, and the least bound.

    Args:
        start: (S,), the probabilities of the first state.
        weights: (n, K), the draws.
        size: of the largest term of any draw's reward.
        offsets: (n,), the baseline's returns.
    """

    def __init__(
        self,
        features: Features,
        start: Array,
        weights: Array,
        size: float,
        offsets: Array,
        risk: Risk,
    ) -> None:
        self.features = features
        self.mdp = mdp = features.mdp
        self.start = start
        self.weights = weights
        self.offsets = offsets
        self.risk = risk
        self._size = size
        self._game = self._new_game()
        self._parts: list[_Part] = []
        self._last: Array | None = None  # the last plan's policy, from which the next starts
        self._posed: Array = np.empty(0, int)  # the draws of the last whole program
        even = np.full(risk.n_draws, 1 / risk.n_draws)
        self._best = _Bound(np.inf, even, mdp.uniform_policy.argmax(axis=1))
        self._plan(even)
        if self._last is None:  # a loop gains, and a mixture needs some policy that ends
            self._add(graph.towards(mdp.transitions, mdp.available, mdp.ends).clip(0))

    def run(self) -> CheckedPolicy:
        """The best policy, its returns, and the gap to its bound."""
        earlier_gap = np.inf
        for rounds in count():
            chances, amounts = self._solve()
            returns = amounts @ [part.returns for part in self._parts]
            allowed = GAP * max(float(amounts @ [part.size for part in self._parts]), self._size)
            gap = self._best.value - self.risk(returns)
            if gap <= allowed and (answer := self._checked(amounts, 2 * allowed)):
                return answer
            known = len(self._parts)
            bound = self._best.value
            if rounds % PATIENCE == 0:
                if gap > earlier_gap / PROGRESS:
                    self._solve_whole(returns)
                earlier_gap = gap
            if rounds >= BOLD_ROUNDS:
                self._plan(CAUTION * self._best.chances + (1 - CAUTION) * chances)
            if not any(self._beats(part, chances, returns) for part in self._parts[known:]):
                self._plan(chances)
            if len(self._parts) == known and self._best.value == bound:
                break
        raise self._failure()

    def _new_game(self) -> Game:
        """The game against the draws, with no policy in it yet."""
        from cvxbirl.optimise.game import Game  # it loads a solver

        return Game(self.risk.n_draws, self.risk.least, self.risk.most)

    def _solve(self) -> tuple[Array, Array]:
        """The worst chances for the best mixture of the known parts, and its amount of each."""
        solved = self._game.solve()
        if solved is None:
            raise self._failure()
        chances, amounts = solved
        total = amounts @ [not part.is_loop for part in self._parts]
        return self.risk.chances(chances), amounts / total

    def _beats(self, part: _Part, chances: Array, returns: Array) -> bool:
        """Whether a part would improve on a mixture with these returns, under these chances."""
        gain = chances @ (part.returns if part.is_loop else part.returns - returns)
        return bool(gain > FEASIBLE * part.size)

    def _plan(self, chances: Array) -> None:
        """Add the best policy under these chances, with its bound; or else a loop that gains."""
        reward = self.features.reward(chances @ self.weights)
        try:
            values, self._last = replan(self.mdp, reward, self._size, self._last)
        except UnboundedError as error:
            self._add(error.loop.reshape(self.mdp.shape), is_loop=True)
            return
        value = float(self.start @ values - chances @ self.offsets)
        if value < self._best.value:
            self._best = _Bound(value, chances, self._last)
        self._add(self._last)

    def _add(self, choice: Array, is_loop: bool = False) -> None:
        """Add a part if it is new. A known one would make the search cycle."""
        if any(np.array_equal(choice, part.choice) for part in self._parts):
            return
        totals = self.features.totals(choice if is_loop else self._visits(choice))
        size = self._size * max(np.abs(totals / self.features.sizes).max(), 1)
        returns = self.weights @ totals - (0 if is_loop else self.offsets)
        self._parts.append(_Part(choice, is_loop, returns, size))
        # A constant in every policy's returns changes no mixture, but costs the solver digits.
        policies = (part for part in self._parts if not part.is_loop)
        level = 0 if is_loop else next(policies).returns.mean()
        self._game.add((returns - level) / self._parts[0].size, is_loop)

    def _visits(self, policy: Array) -> Array:
        """A policy's discounted visits, (S, A)."""
        return Resolvent(self.mdp, policy).occupancy(self.start).clip(0)

    def _checked(self, amounts: Array, allowed: float) -> CheckedPolicy | None:
        """The policy of a mixture, if its own returns, worked out afresh, come near the bound."""
        visits = np.zeros(self.mdp.shape)
        for part, amount in zip(self._parts, amounts):
            if amount > DUST:
                visits += amount * (part.choice if part.is_loop else self._visits(part.choice))
        for policy in self._policies(visits):
            returns = self.weights @ self.features.totals(self._visits(policy)) - self.offsets
            gap = self._best.value - self.risk(returns)
            if gap <= allowed:
                return CheckedPolicy(policy, returns, max(gap, 0))
        return None

    def _policies(self, visits: Array) -> Iterator[Array]:
        """Policies that end, and have about these visits. Elsewhere they follow the bound's."""
        mdp = self.mdp
        candidates = [visits]
        if mdp.discount == 1:  # visits can go round a loop that they never enter
            candidates.append(visits + RARELY * visits_of(mdp, mdp.uniform_policy, self.start))
        for each in candidates:
            policy = or_else(each, one_hot(mdp, self._best.policy))
            if not never_ending(mdp, policy).any():
                yield policy

    def _solve_whole(self, returns: Array) -> None:
        """Add the policy and the bound of the whole program on the draws with the worst returns."""
        mdp = self.mdp
        posed = np.sort(np.argsort(returns)[: max(POSED_DRAWS, int(2 * self.risk.tail))])
        if np.array_equal(posed, self._posed):
            return
        self._posed = posed
        fills_in = mdp.n_states > switches.DENSE_PROGRAM_STATES and not is_narrow(mdp)
        if fills_in or mdp.available.sum() * len(posed) > switches.DENSE_PROGRAM_ENTRIES:
            return
        if solved := next(self._whole_program(posed), None):
            chances, visits = solved
            self._plan(self.risk.chances(chances))
            for policy in self._policies(visits):
                self._add(policy)

    def _whole_program(self, posed: Array) -> Iterator[tuple[Array, Array]]:
        """Candidates for the worst chances, and the visits that are their multipliers.

        The program minimises α·V - q·offsets, with δ >= 0 under the reward Σ q_i R_i. Its unknowns
        are V and, for each posed draw but the last, the share u of its room that its chance takes.
        The last takes the rest, tail - Σu, and draws that are not posed have the least chance.
        """
        from cvxbirl.optimise.linear_programs import LinearPrograms  # it loads the compiler

        mdp = self.mdp
        risk = self.risk
        room = risk.most - risk.least
        others = posed[:-1]
        last = posed[-1]
        base = np.full(risk.n_draws, risk.least)  # the chances at u = 0
        base[last] += room * risk.tail
        pairs = np.flatnonzero(mdp.available)
        features = self.features.matrix[pairs] / self._size
        losses = sp.csr_array(features @ (room * (self.weights[last] - self.weights[others])).T)
        # Each share, the last included, is from 0 to 1.
        slopes = sp.csr_array(np.vstack([np.eye(len(others)), -np.ones(len(others))]))
        at_zero = np.append(np.zeros(len(others)), risk.tail)
        bellman = slack_matrix(mdp)[pairs]
        no_values = sp.csr_array((len(posed), bellman.shape[1]))  # with None, scipy would use COO
        blocks = [[bellman, losses], [no_values, slopes], [no_values, -slopes]]
        right = np.concatenate([features @ (base @ self.weights), -at_zero, at_zero - 1])
        programs = LinearPrograms(sp.block_array(blocks, format="csr"), right, len(others))
        del blocks, losses  # they are as large as the draws
        gains = room * (self.offsets[others] - self.offsets[last]) / self._size
        goal = np.append(-self.start[~mdp.ends], gains)
        for solution, multipliers in programs.candidates(goal, WHOLE_GAP):
            chances = np.full(risk.n_draws, risk.least)
            chances[posed] += room * (at_zero + slopes @ solution[-len(others) :])
            visits = np.zeros(mdp.shape)
            visits[mdp.available] = multipliers[: len(pairs)]
            yield chances, np.where(visits > FEASIBLE * visits.mean(), visits, 0)

    def _failure(self) -> InputError | SolverError:
        """The error for a search with no answer: unbounded only if a gaining loop is checked."""
        loop = self._gaining_loop()
        if loop is None:
            return SolverError(
                "No solver found a robust policy that passed its check. If the rewards share a "
                "large constant, take it off."
            )
        return UnboundedError(
            f"With discount 1 the objective is unbounded: a loop through "
            f"{self.mdp.name(int(loop.argmax()))} gains for ever, even in the worst "
            "draws. Give every loop a cost, or use a discount below 1.",
            loop.ravel(),
        )

    def _gaining_loop(self) -> Array | None:
        """The best mixture of the known loops, if it raises the objective; or None."""
        loops = [part for part in self._parts if part.is_loop]
        game = self._new_game()
        for part in loops:
            game.add(part.returns / self._size)
        solved = game.solve() if loops else None
        if solved is None:
            return None
        loop = np.tensordot(solved[1], [part.choice for part in loops], 1)
        gain = self.risk(self.weights @ self.features.totals(loop))
        return loop if gain > GAP * self._size else None
