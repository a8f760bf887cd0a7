"""Bounds on the regret: a better policy's values from below, and V* from above."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.model import graph
from cvxbirl.model.policies import never_ending, one_hot
from cvxbirl.numerics.arrays import Array, first
from cvxbirl.planning.hard import optimise
from cvxbirl.planning.loops import tied_model
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.exact import ExactPolicy, Rows, whole_numbers

AGREEMENT = Fraction(1, 10**8)
MAX_ROUNDS = 200


@dataclass(frozen=True, eq=False)
class Regret:
    """Bounds on max_s V* - V^π, or on its mean under `start`. `upper` is None if none is proved."""

    lower: Fraction
    upper: Fraction | None
    rival: Bracket
    ceiling: Array | None  # above V*, on the rival's scale

    @classmethod
    def between(cls, own: Bracket, rival: Bracket, start: Array | None) -> "Regret":
        def measure(top: Array, bottom: Array) -> Fraction:
            gaps = top * own.scale - bottom * rival.scale
            size = Fraction(gaps.max()) if start is None else Fraction(start @ gaps, start.sum())
            return size / (own.scale * rival.scale)

        ceiling = _ceiling(rival)
        upper = None if ceiling is None else measure(ceiling, own.low)
        return cls(max(measure(rival.low, own.high), Fraction(0)), upper, rival, ceiling)

    @property
    def is_tight(self) -> bool:
        return self.upper is not None and self.upper - self.lower <= AGREEMENT * self.lower


def best_policy(model: Rows) -> Array:
    """Optimal to within rounding, (S, A)."""
    reward = np.zeros(model.mdp.shape)
    reward.ravel()[model.pairs] = model.rewards()
    return one_hot(model.mdp, optimise(model.mdp, reward)[1])


def narrow_regret(
    own: Bracket, start: Array | None, budget: int, settled: Callable[[Regret], bool]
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
        # Past sixty digits, what is left is almost surely a tie, which only an exact solve decides.
        tied = rival.error * 10**60 < np.abs(rival.values).max()
        if tied and any([rival.solve_exactly(budget), own.solve_exactly(budget)]):
            continue
        if (tied and regret.upper is None) or not any([rival.refine(), own.refine()]):
            break
    return Regret.between(own, rival, start)


def improved(bracket: Bracket, where: Array | None = None) -> Bracket | None:
    """The policy with every proved gain taken (in the masked states), or None if there is none."""
    model, least = bracket.policy.model, bracket.gains[0]
    rows = np.flatnonzero((least > 0) & (True if where is None else where[model.state]))
    if not len(rows):
        return None
    rows = best_in_each_state(model, rows, least)
    policy = bracket.policy.given.copy()
    policy[model.state[rows]] = 0
    policy.ravel()[model.pairs[rows]] = 1
    if (lost := never_ending(model.mdp, policy)).any():
        raise UnboundedError(
            "With discount 1 the values are unbounded: from state "
            f'"{model.mdp.states[first(lost)]}", '
            "a loop gains a little for ever. Give every loop a cost, or use a discount below 1."
        )
    return Bracket(ExactPolicy(model, policy))


def best_in_each_state(model: Rows, rows: Array, gains: Array) -> Array:
    """Of these rows, each state's with the largest gain, the largest of all first."""
    rows = rows[np.argsort(-gains[rows], kind="stable")]
    return rows[np.sort(np.unique(model.state[rows], return_index=True)[1])]


def _ceiling(bracket: Bracket) -> Array | None:
    """A vector with no positive Bellman residual, checked exactly; None if none is found."""
    model, mdp = bracket.policy.model, bracket.mdp
    worst = max(bracket.excess[1].max(), 0)
    if not worst:
        return bracket.values
    if model.discount < 1:
        return bracket.values + np.where(
            mdp.ends, 0, np.array(math.ceil(worst / (1 - model.discount)), object)
        )
    # Pay a small bonus for each tied step, and make values level along loops that are free.
    for bonus in (worst + bracket.error + 1) * np.array([10, 10**4, 10**7], object):
        tied = np.zeros(mdp.shape, bool)
        tied.ravel()[model.pairs] = bracket.excess[1] >= -bonus * 10**6
        tied |= bracket.policy.given > 0
        try:
            steps = optimise(*tied_model(mdp, tied)[:2])[0]
        except SolverError:  # tied actions can put the end off all but for ever
            return None
        ceiling = bracket.values + bonus * whole_numbers(np.ceil(4 * steps))
        tied.ravel()[model.pairs[model.paid != 0]] = False
        component = graph.end_components(mdp.transitions, tied)[1]
        level = np.full(component.max() + 1, ceiling.min(), object)
        np.maximum.at(level, component, ceiling)
        if model.excess(level[component], bracket.scale)[0].max() <= 0:
            return level[component]
    return None
