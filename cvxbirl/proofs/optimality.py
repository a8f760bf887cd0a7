"""Whether any action gains over a policy, and if so, whether by more than rounding error.

A pair's gain is Q^π - V^π. The policy is optimal exactly when no gain is positive.
"""

from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cvxbirl import checker
from cvxbirl.numerics.arrays import Array
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.classes import are_few
from cvxbirl.proofs.exact import Gain, overall
from cvxbirl.proofs.rational import Budget, Solved

TIE = 1e-50  # a gain still in doubt at this share of its terms is handed to an exact solve
FEW_PAIRS = 1000  # so many can be tested for twins, one by one, at every refinement
MANY_TIES = 100  # so many point to a symmetry, and are tried by classes before any refinement
# Shares of the checker's limit on rounding. A gain below the first is safely within it, and one
# above the second counts as past it. The two overlap, so refining soon settles one or the other.
WITHIN = 0.999
PAST = 0.99


class Optimality(NamedTuple):
    """The evidence that no gain is positive."""

    radius: Fraction | None  # how far rewards may move; None if an action ties, twins aside
    exact: Solved | None  # the values that decided the ties, unless the bracket is exact


class Rounding:
    """What counts as rounding error.

    Each gain is measured against its terms: |R|, and the value of |R^π| before and after. Those
    grow with a constant in the reward and with the horizon, so the regret is also measured
    against the spread of the rewards that are in play: the policy's, and those of pairs that gain.
    """

    def __init__(self, own: Bracket) -> None:
        self.own = own

    @cached_property
    def size(self) -> Bracket:
        """The value of |R^π|."""
        return self.own.paying(np.abs(self.own.rows.paid))

    @cached_property
    def duration(self) -> Bracket:
        """The expected number of steps."""
        return self.own.paying(self.own.rows.denominators)

    def allowance(self, start: Array | None) -> Fraction:
        """The most regret that counts as rounding, in the worst state or from `start`."""
        model = self.own.policy.model
        exact: list[Fraction] = []
        for rows in (self.own.rows, model.select(np.flatnonzero(self.own.gains[0] > 0))):
            rewards = rows.rewards()
            if len(rewards):
                extremes = rows.select(np.array([rewards.argmin(), rewards.argmax()]))
                exact += map(Fraction, extremes.paid, extremes.denominators)
        if model.discount < 1:
            steps = 1 / (1 - model.discount)
        else:
            steps = overall(self.duration.low, start) / self.duration.scale
        return checker.allowance(exact, bool(model.mdp.ends.any()), steps)

    def terms(self, rows: Array, bound: Array) -> Array:
        """|R| + γT·size + size for these rows, from the low or the high bound on the size."""
        model = self.own.policy.model
        size = self.size.floats(bound)
        later = self.own.mdp.expected(size).ravel()[model.pairs[rows]]
        return np.abs(model.select(rows).rewards()) + later + size[model.state[rows]]

    def explains_every_gain(self) -> bool:
        """Whether no action does better by more than rounding error."""
        own = self.own
        while len(rows := np.flatnonzero(own.gains[1] > 0)):
            least, most = (own.floats(bound[rows]) for bound in own.gains)
            if (most <= WITHIN * self._limit(rows, self.size.low)).all():
                break
            if (least > PAST * self._limit(rows, self.size.high)).any():
                return False
            if not any([own.refine(), self.size.refine()]):
                return False
        return True

    def _limit(self, rows: Array, bound: Array) -> Array:
        return float(checker.ROUNDING) * self.terms(rows, bound) + float(checker.UNDERFLOW)


def prove_optimal(
    own: Bracket, budget: Budget, rounding: Rounding | None = None
) -> Optimality | None:
    """Refine until each gain's sign is known or it looks like a tie, then decide ties exactly.

    None if an action gains, or if the ties are past the budget.
    """
    policy = own.policy
    rounding = rounding or Rounding(own)
    tried_classes = False
    while True:
        least, most = own.gains
        if (least > 0).any():
            return None
        rivals: Array = np.flatnonzero((most >= 0) & ~policy.certain)  # not yet known to lose
        if len(rivals) <= FEW_PAIRS and not own.is_exact:
            rivals = rivals[[not policy.gain(row).vanishes for row in rivals]]
        doubtful = rivals[most[rivals] > 0]
        if not len(doubtful):
            strict = all(policy.gain(row).vanishes for row in rivals)
            return Optimality(_radius(own) if strict else None, None)
        if len(doubtful) > MANY_TIES and not tried_classes:
            tried_classes = True
            if are_few(own.guess_classes()) and own.solve_exactly(budget):
                continue
        tiny = own.floats(most[doubtful]) <= TIE * rounding.terms(doubtful, rounding.size.high)
        if (tiny.all() and rounding.explains_every_gain()) or not own.refine():
            ties = [gain for gain in map(policy.gain, rivals) if not gain.vanishes]
            return _decide_ties(own, ties, budget)


def _decide_ties(own: Bracket, ties: list[Gain], budget: Budget) -> Optimality | None:
    """The evidence, from exact values. None if a tie gains, or they are past the budget."""
    needed = np.zeros(own.mdp.n_states, bool)
    needed[[state for tie in ties for state in tie.coefficients]] = True
    exact = own.exact_on(needed, budget)
    if exact is None:
        return None
    values = exact.values
    if any(tie.at(values, exact.scale) > 0 for tie in ties):
        return None
    return Optimality(None if ties else _radius(own), exact)


def _radius(own: Bracket) -> Fraction | None:
    """Moving rewards by ρ moves a gain by at most 2ρ/(1 - γ), or ρ(3 + 2·steps) at discount 1."""
    most = own.gains[1]
    discount = own.policy.model.discount
    losses = -most[most < 0]
    if not len(losses):
        return None
    sensitivity = 2 / (1 - discount) if discount < 1 else 3 + 2 * own.steps.max()
    return Fraction(losses.min(), own.scale) / sensitivity
