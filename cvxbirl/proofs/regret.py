"""Bounds on the regret: a better policy's values from below, and V* from above."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.model import graph
from cvxbirl.model.policies import never_ending, one_hot
from cvxbirl.numerics.arrays import Array, first, row_maxima
from cvxbirl.planning.hard import optimise
from cvxbirl.planning.loops import tied_model
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.exact import ExactPolicy, ExactRows, overall, where_else_zero, whole_numbers
from cvxbirl.proofs.rational import Budget
from cvxbirl.proofs.tolerance import ByState

AGREEMENT = Fraction(1, 10**8)  # bounds this close agree to six digits, with two to spare
TIE_DIGITS = 60  # doubt that outlasts so many is almost surely a tie, which needs an exact solve
MAX_ROUNDS = 200  # past them the bounds still hold, and are reported as they stand
# A ceiling at discount 1 adds a bonus for each tied step. These multiples of the values' error are
# tried as the bonus, and an action is tied if it loses at most TIED_WITHIN bonuses. A wrong choice
# only fails the exact check.
BONUSES = (10, 10**4, 10**7)
TIED_WITHIN = 10**6


@dataclass(frozen=True, eq=False)
class Regret:
    """Bounds on max_s V* - V^π, or on its mean under `start`. `upper` is None if none is proved."""

    lower: Fraction
    upper: Fraction | None
    own: Bracket
    start: Array | None
    rival: Bracket  # a policy whose values lie below V*, and as near it as could be found
    ceiling: Array | None  # above V*, on the rival's scale

    @classmethod
    def between(cls, own: Bracket, rival: Bracket, start: Array | None) -> "Regret":
        """The bounds that follow from the policy's bracket and a rival's."""

        def gap(top: Array, bottom: Array) -> Fraction:
            gaps = top * own.scale - bottom * rival.scale
            return overall(gaps, start) / (own.scale * rival.scale)

        ceiling = _ceiling(rival)
        if ceiling is not None:
            ceiling = _without_false_hope(rival, ceiling)
        upper = None if ceiling is None else gap(ceiling, own.low)
        lower = max(gap(rival.low, own.high), Fraction(0))
        return cls(lower, upper, own, start, rival, ceiling)

    def by_state(self) -> ByState | None:
        if self.ceiling is None:
            return None
        floor = self.rival.low * self.own.scale
        ceiling = self.ceiling * self.own.scale
        least = floor - self.own.high * self.rival.scale
        most = ceiling - self.own.low * self.rival.scale
        scale = self.own.scale * self.rival.scale
        return ByState(least, most, floor, ceiling, scale).averaged(self.start)

    def is_within(self, tolerance: Fraction | None) -> bool:
        """Whether the regret is proved to be at most a positive tolerance."""
        if self.upper is None or tolerance is None:
            return False
        return tolerance > 0 and self.upper <= tolerance

    @property
    def is_tight(self) -> bool:
        return self.upper is not None and self.upper - self.lower <= AGREEMENT * self.lower


def best_policy(model: ExactRows) -> Array:
    """Optimal to within rounding, (S, A)."""
    return one_hot(model.mdp, optimise(model.mdp, model.on_pairs(model.rewards()))[1])


def settled_regret(
    own: Bracket, start: Array | None, budget: Budget, settled: Callable[[Regret], bool]
) -> Regret:
    """For a policy good enough that it may serve as its own rival, which saves planning."""
    regret = Regret.between(own, own, start)
    return regret if settled(regret) else narrow_regret(own, start, budget, settled)


def narrow_regret(
    own: Bracket, start: Array | None, budget: Budget, settled: Callable[[Regret], bool]
) -> Regret:
    """Improve a rival policy and refine both brackets, until the bounds settle the question."""
    rival = Bracket(ExactPolicy(own.policy.model, best_policy(own.policy.model)))
    for _ in range(MAX_ROUNDS):
        regret = Regret.between(own, rival, start)
        if settled(regret):
            return regret
        if (better := improved(rival)) is not None:
            rival = better
            continue
        # The lists make both brackets do the work, where `or` would stop at the first.
        tied = rival.error * 10**TIE_DIGITS < np.abs(rival.values).max()
        if tied and any([rival.solve_exactly(budget), own.solve_exactly(budget)]):
            continue
        if (tied and regret.upper is None) or not any([rival.refine(), own.refine()]):
            break
    return Regret.between(own, rival, start)


def improved(bracket: Bracket, where: Array | None = None) -> Bracket | None:
    """The policy with every proved gain taken (in the masked states), or None if there is none."""
    model = bracket.policy.model
    least = bracket.gains[0]
    gaining = least > 0
    if where is not None:
        gaining &= where[model.state]
    rows = np.flatnonzero(gaining)
    if not len(rows):
        return None
    rows = best_in_each_state(model, rows, least)
    policy = bracket.policy.given.copy()
    policy[model.state[rows]] = 0
    policy.ravel()[model.pairs[rows]] = 1
    if (lost := never_ending(model.mdp, policy)).any():
        raise UnboundedError(
            "With discount 1 the values are unbounded: from state "
            f'"{model.mdp.states[first(lost)]}", a loop gains a little for ever. '
            "Give every loop a cost, or use a discount below 1."
        )
    return bracket.switched(policy)


def best_in_each_state(model: ExactRows, rows: Array, gains: Array) -> Array:
    """Of these rows, each state's with the largest gain, the largest of all first."""
    rows = rows[np.argsort(-gains[rows], kind="stable")]
    return rows[np.sort(np.unique(model.state[rows], return_index=True)[1])]


def _ceiling(bracket: Bracket) -> Array | None:
    """A vector with no positive Bellman residual, and so above V*; None if none is found."""
    model = bracket.policy.model
    worst = max(bracket.residuals[1].max(), 0)
    if not worst:
        return bracket.values
    if model.discount < 1:
        lift = math.ceil(worst / (1 - model.discount))
        return bracket.values + where_else_zero(~model.mdp.ends, lift)
    for multiple in BONUSES:
        try:
            ceiling = _with_bonus(bracket, multiple * (worst + bracket.error + 1))
        except SolverError:  # tied actions can put the end off all but for ever
            return None
        if model.residuals(ceiling, bracket.scale)[0].max() <= 0:
            return ceiling
    return None


def _without_false_hope(bracket: Bracket, ceiling: Array) -> Array:
    """At most 0 where no positive reward can follow, since a share of V* = 0 allows no error."""
    model = bracket.policy.model
    mdp = bracket.mdp
    if not ((bracket.values == 0) & (ceiling > 0)).any():
        return ceiling
    paying = row_maxima(model.on_pairs(model.paid > 0))
    hopeful = graph.reaching(graph.moves(mdp.transitions, mdp.available), paying)
    return np.where(hopeful, ceiling, np.minimum(ceiling, 0))


def _with_bonus(bracket: Bracket, bonus: int) -> Array:
    """A candidate ceiling at discount 1: the values, and a bonus for each tied step still to come.

    Each tied step then has a residual of minus a bonus or less, except along a loop that pays
    nothing. There the candidate is made level, so that the residual is exactly 0.
    """
    model = bracket.policy.model
    mdp = bracket.mdp
    tied = model.on_pairs(bracket.residuals[1] >= -bonus * TIED_WITHIN)
    tied |= bracket.policy.given > 0
    steps = optimise(*tied_model(mdp, tied)[:2])[0]
    # In quarter steps, so that rounding up cannot cancel a whole step's bonus.
    ceiling = bracket.values + bonus * whole_numbers(np.ceil(4 * steps))
    tied.ravel()[model.pairs[model.paid != 0]] = False
    _, loop = graph.end_components(mdp.transitions, tied)
    level = np.full(loop.max() + 1, ceiling.min(), object)
    np.maximum.at(level, loop, ceiling)
    return level[loop]
