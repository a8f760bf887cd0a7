"""An exactly optimal policy: plan in floats, then take every gain that exact arithmetic finds."""

from typing import NamedTuple

import numpy as np

from cvxbirl.model.policies import one_hot
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.hard import optimise
from cvxbirl.proofs import limits
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.exact import ExactPolicy
from cvxbirl.proofs.optimality import Optimality, prove_optimal
from cvxbirl.proofs.rational import Budget
from cvxbirl.proofs.reading import Reading
from cvxbirl.proofs.regret import improved

MAX_ROUNDS = 100  # of exact policy iteration; a slippery grid takes a few dozen
# Refinements before each improvement. Gains span many orders, and a round takes only those that
# stand out from the error.
DEEPER = 2


class Optimum(NamedTuple):
    policy: Array  # (S, A), in the model as stated
    own: Bracket  # its values
    evidence: Optimality | None  # None if a limit was met, which `own.limit` names


def exact_optimum(reading: Reading, budget: Budget) -> Optimum:
    """The best policy that can be found within the budget."""
    model = reading.model
    values, actions, _ = optimise(model.mdp, model.on_pairs(model.rewards()))
    policy = reading.without_stop(one_hot(model.mdp, actions))
    first = Bracket.from_floats(ExactPolicy(model, reading.policy(policy)), values, budget)
    own, evidence = _iterate(first, budget)
    policy = reading.without_stop(own.policy.given)
    stopping = reading.policy(policy)
    if not np.array_equal(stopping, own.policy.given):  # to stay is worth what to stop was
        own = own.switched(stopping)
        evidence = prove_optimal(own, budget)
    return Optimum(policy, own, evidence)


def _iterate(own: Bracket, budget: Budget) -> tuple[Bracket, Optimality | None]:
    """Policy iteration, until no action gains or a limit is met."""
    for _ in range(MAX_ROUNDS):
        if evidence := prove_optimal(own, budget):
            return own, evidence
        for _ in range(DEEPER):
            own.refine()
        better = improved(own)
        # What looked like a tie may be a gain that is too small to show as yet.
        while better is None and (own.solve_exactly(budget) or own.refine()):
            better = improved(own)
        if better is None:
            return own, prove_optimal(own, budget)
        own = better
    own.limit = limits.ROUNDS
    return own, None
