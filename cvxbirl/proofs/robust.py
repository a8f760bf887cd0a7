"""Vectors that bound values in every model within intervals. Floats propose; integers check.

Let Hx be the most that r + γT·x can be over the intervals, averaged over a policy's actions or
maximised over all. If x >= Hx, then x lies above those values in every model. A bound from below
is one from above for the opposite rewards.

The floats come from policy iteration in which the model is chosen too. A small bonus for each step
gives x >= Hx room for their error.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, SolverError
from cvxbirl.model.policies import never_ending
from cvxbirl.numerics.arrays import Array, largest, run_starts, shares
from cvxbirl.planning.evaluation import accurate_values
from cvxbirl.planning.hard import best_total, optimise
from cvxbirl.planning.linear import Resolvent
from cvxbirl.proofs.exact import divide_up, over_runs, whole_numbers
from cvxbirl.proofs.uncertain import Payoff, UncertainRows

BONUSES = (1e-13, 1e-10, 1e-7)  # shares of the largest value, tried in turn
TIE = 1e-14  # a row keeps its chances unless others gain more than this share of the largest value
MAX_CHANGES = 200  # of the model; a handful are usual, and the exact check judges the last
# Where a loop pays nothing a bonus would pay for ever. The values are then rounded to this share of
# the largest, and raised until x >= Hx. That takes a few sweeps for each step of an episode.
GRAIN = 2.0**-40
MAX_SWEEPS = 5000
MAX_SWEPT_MOVES = 20_000_000  # in all those sweeps


class Sought(NamedTuple):
    """The values to be bounded from above.

    Attributes:
        policy: (S, A). With None, the best of all policies.
        endless: whether those that never end count. Then each pair must fall strictly short of a
            negative bound, so that no policy can stay there for nothing.
    """

    payoff: Payoff
    policy: Array | None = None
    endless: bool = False


def bound_above(rows: UncertainRows, sought: Sought) -> Array | None:
    """Whole numbers over `rows.scale` with x >= Hx. None if none are found."""
    search = _Search(rows, sought)
    values = search.solve(0.0)
    if values is None:
        return None
    plain = whole_numbers(np.ceil(values * rows.scale))
    if _lies_above(rows, sought, plain):  # the floats happen to be exact
        return plain
    size = largest(values) or 1 / rows.scale
    for share in BONUSES:
        raised = search.solve(share * size)
        if raised is None:
            break
        bound = whole_numbers(np.ceil(raised * rows.scale))
        # A state worth 0 seldom needs the bonus, and a chance of exactly 0 is worth proving.
        for candidate in (np.where(values == 0, 0, bound), bound):
            if _lies_above(rows, sought, candidate):
                return candidate
    return _swept(rows, sought, values, size)


def bound_below(rows: UncertainRows, payoff: Payoff, policy: Array) -> Array | None:
    """Whole numbers below the policy's values in every model."""
    opposite = bound_above(rows, Sought(-payoff, policy))
    return None if opposite is None else -opposite


def _lies_above(rows: UncertainRows, sought: Sought, bound: Array) -> bool:
    """Whether x >= Hx, exactly."""
    return bool((_backup(rows, sought, bound) <= bound).all())


def _backup(rows: UncertainRows, sought: Sought, values: Array) -> Array:
    """Whole numbers at or above Hx, and 0 at the terminal states."""
    firsts = run_starts(rows.state)
    most = rows.backup(sought.payoff, values)
    if sought.endless and (values < 0).any():
        strictly = rows.backup(sought.payoff, values, strict=True)
        most = np.where(values[rows.state] < 0, strictly, most)
    result = np.zeros(len(values), object)
    if sought.policy is None:
        result[rows.state[firsts]] = np.maximum.reduceat(most, firsts)
    else:
        weights = over_runs(sought.policy.ravel()[rows.pairs], firsts)[0]
        sums = (np.add.reduceat(terms, firsts) for terms in (weights * most, weights))
        result[rows.state[firsts]] = divide_up(*sums)
    return result


def _swept(rows: UncertainRows, sought: Sought, values: Array, size: float) -> Array | None:
    """The least vector on a coarse grid, from the values up, with x >= Hx."""
    grain = 1 << int(size * GRAIN * rows.scale).bit_length()
    bound = whole_numbers(np.rint(values * rows.scale / grain)) * grain
    for _ in range(min(MAX_SWEEPS, 1 + MAX_SWEPT_MOVES // len(rows.row))):
        needed = _backup(rows, sought, bound)
        if (needed <= bound).all():
            return bound
        bound = np.maximum(bound, divide_up(needed, grain) * grain)
    return None


class _Search:
    """The model within the intervals that makes the sought values greatest, in floats."""

    def __init__(self, rows: UncertainRows, sought: Sought) -> None:
        self.rows = rows
        self.sought = sought
        self.on_moves = rows.floats(sought.payoff.on_moves)
        self.on_arrival = rows.floats(sought.payoff.on_arrival)
        self.targets = np.where(rows.successors == rows.anywhere, 0, rows.successors)
        self.chances = rows.best_chances(self._worth(self.on_arrival, self.targets))[0]

    def solve(self, bonus: float) -> Array | None:
        """The values with a bonus for each step. None if in some model they are not finite."""
        for _ in range(MAX_CHANGES):
            try:
                values = self._values(bonus)
            except (InputError, SolverError):  # no way to end, or a loop that gains or cancels
                return None
            if values is None or not self._improve(values):
                break
        return values

    def _values(self, bonus: float) -> Array | None:
        rows = self.rows
        entries = self.chances, (rows.pairs[rows.row], self.targets)
        moves = sp.csr_array(entries, shape=rows.mdp.transitions.shape)
        endless = "allowed" if self.sought.endless else "forbidden"
        mdp = rows.mdp.replace(transitions=moves, counts=True, endless=endless)
        reward = np.zeros(mdp.shape)
        earned = rows.sums(self.chances * self._worth(self.on_arrival, self.targets))
        reward.ravel()[rows.pairs] = earned + bonus
        policy = self.sought.policy
        if policy is None:
            return (best_total if mdp.discount == 1 else optimise)(mdp, reward)[0]
        if never_ending(mdp, policy).any():
            return None
        resolvent = Resolvent(mdp, shares(policy))
        return accurate_values(resolvent, resolvent.average(reward.ravel()), None)[0]

    def _improve(self, values: Array) -> bool:
        """Give each row its best chances, where they gain. False if none does."""
        rows = self.rows
        ahead = values + self.on_arrival
        targets = np.where(rows.successors == rows.anywhere, ahead.argmax(), rows.successors)
        worth = self._worth(ahead, targets)
        chances = rows.best_chances(worth)[0]
        gains = rows.sums(chances * worth - self.chances * self._worth(ahead, self.targets))
        # Keep the chances on a tie, or a row could trade its way out for a loop.
        gaining = gains > TIE * np.maximum(largest(ahead), rows.sums(np.abs(self.on_moves)))
        if self.sought.policy is not None:
            gaining &= self.sought.policy.ravel()[rows.pairs] > 0
        self.chances = np.where(gaining[rows.row], chances, self.chances)
        self.targets = np.where(gaining[rows.row], targets, self.targets)
        return bool(gaining.any())

    def _worth(self, ahead: Array, targets: Array) -> Array:
        return self.on_moves + self.rows.mdp.discount * ahead[targets]
