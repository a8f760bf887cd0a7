"""`certify`: prove whether a policy is optimal, in exact arithmetic.

The verdicts are tried in turn. A policy that gets stuck is suboptimal at once. Otherwise it is
optimal if no action gains over it, and failing that its regret is bounded ever more closely until
it is known to lie on one side of the tolerance.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.checks import positive, whole
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy, never_ending, visited
from cvxbirl.model.rewards import checked_reward
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.threads import one_thread
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.certificate import Certificate, certificate_of, outward
from cvxbirl.proofs.exact import ExactPolicy, ExactRows, exact_start
from cvxbirl.proofs.mistakes import largest_gains, ways_out
from cvxbirl.proofs.optimality import Rounding, prove_optimal
from cvxbirl.proofs.reading import Reading
from cvxbirl.proofs.regret import (
    AGREEMENT,
    Regret,
    best_policy,
    improved,
    narrow_regret,
    settled_regret,
)
from cvxbirl.proofs.writing import ProvedBounds, Question, Stuck

BUDGET = 1100  # states in one dense rational solve: a 33 x 33 grid, in a few seconds
MAX_BUDGET = 10_000  # the dense matrix of fractions then takes gigabytes
WITNESS_DIGITS = 10  # to which the largest gain is known before its pair is named
MAX_IMPROVEMENTS = 30  # of a policy that is optimal to within rounding; one or two are usual
# Where every gain is rounding, a bound on the regret is worth stating once it is below this share
# of the values plus NEGLIGIBLE, which serves where the values are all 0.
NEGLIGIBLE_SHARE = Fraction(1, 10**9)
NEGLIGIBLE = Fraction(1, 10**280)


@one_thread
@needs_memory("certifying", "states or transitions")
def certify(
    mdp: MDP,
    reward: Any,
    policy: Any,
    tolerance: float | None = None,
    *,
    from_initial: bool = False,
    budget: int = BUDGET,
) -> Certificate:
    """Prove that a policy is "optimal", "near-optimal" or "suboptimal", or say "undecided".

    The claim is about the policy's regret, max_s V*(s) - V^π(s), and the arithmetic is exact.
    At discount 1, the model's `endless` says which policies count, as for `plan`. A policy that
    may pay for ever, or that never ends where that is forbidden, has an infinite regret.

    Args:
        mdp: the model. Each float stands for its shortest decimal.
        reward: (S,), (S, A) or (S, A, S).
        policy: (S,) action indices, or (S, A) probabilities.
        tolerance: the regret that counts as near-optimal. By default no action may do better by
            more than rounding error, and the regret must be tiny beside the spread of the
            rewards. Zero rules that verdict out.
        from_initial: measure regret from the model's initial distribution, so that states which
            the policy never reaches do not matter. By default it is the largest over all states.
        budget: ties need an exact solve. This is the most states in one strongly connected
            block of it; the time grows as its cube.

    Returns:
        The verdict, with bounds on the regret and a proof that can be saved.
    """
    if not isinstance(mdp, MDP):
        raise InputError(
            f"certify takes an MDP, not {type(mdp).__name__}. A problem's is `problem.mdp`."
        )
    limit = None
    if tolerance is not None:
        limit = Fraction(repr(positive(tolerance, "tolerance", or_zero=True)))
    if whole(budget, "budget") > MAX_BUDGET:
        raise InputError(
            f"budget is limited to {MAX_BUDGET:,} states, since an exact solve is dense."
        )
    given = checked_policy(mdp, policy)
    reading = Reading.of(ExactRows(mdp, checked_reward(mdp, reward)), budget)
    question = Question(reading, given, exact_start(mdp) if from_initial else None, limit)
    scope = visited(mdp, given) if from_initial else ~mdp.ends
    model = reading.model
    stopping = reading.policy(given)
    trapped = never_ending(model.mdp, stopping) & scope
    if trapped.any():
        best = best_policy(model)
        mistakes = ways_out(reading, given, trapped, best)
        return certificate_of("suboptimal", math.inf, math.inf, Stuck(question, best), mistakes)
    if from_initial:
        own = _completed(model, stopping, scope)
    else:
        own = Bracket(ExactPolicy(model, stopping))
    return _decide(ProvedBounds(question, own), scope, budget)


def assert_optimal(
    mdp: MDP, reward: Any, policy: Any, tolerance: float | None = None, **options: Any
) -> Certificate:
    """`certify` for test suites. It takes the same arguments.

    Raises:
        AssertionError: with the worst decisions, unless the policy is optimal or near-optimal.
    """
    __tracebackhide__ = True
    certificate = certify(mdp, reward, policy, tolerance, **options)
    if certificate.verdict not in ("optimal", "near-optimal"):
        raise AssertionError(str(certificate))
    return certificate


def _decide(proof: ProvedBounds, scope: Array, budget: int) -> Certificate:
    """The first verdict that applies to a policy whose values are finite."""
    rounding = Rounding(proof.own)
    tolerance = proof.question.tolerance
    if optimal := prove_optimal(proof.own, rounding, budget):
        proof.exact = optimal.exact
        radius = outward(optimal.radius or Fraction(0), -1) or None
        return certificate_of("optimal", 0.0, 0.0, proof, radius=radius)
    if tolerance is None and rounding.explains_every_gain():
        # Less a little, since the bound is rounded up to a float before it is checked.
        tolerance = rounding.allowance(proof.question.start) * (1 - AGREEMENT)
        proof.regret = _negligible_regret(proof, tolerance, budget)
        proof.rounding = rounding
        if proof.regret.is_within(tolerance):
            return _judge(proof, proof.regret, tolerance, scope)
    proof.regret = _decisive_regret(proof, tolerance, scope, budget)
    return _judge(proof, proof.regret, tolerance, scope)


def _completed(model: ExactRows, given: Array, scope: Array) -> Bracket:
    """The policy, replaced by an optimal one wherever it never goes.

    That leaves its regret from the start as it was, and makes it optimal everywhere exactly when
    that regret is 0.
    """
    own = Bracket(ExactPolicy(model, np.where(scope[:, None], given, best_policy(model))))
    for _ in range(MAX_IMPROVEMENTS):
        refuted = (own.gains[0][scope[model.state]] > 0).any()
        better = None if refuted else improved(own, ~scope)
        if better is None:
            break
        own = better
    return own


def _negligible_regret(proof: ProvedBounds, allowance: Fraction, budget: int) -> Regret:
    """Where every gain is rounding: bounds on one side of the allowance, and worth stating."""
    own = proof.own
    enough = NEGLIGIBLE_SHARE * Fraction(np.abs(own.values).max(), own.scale) + NEGLIGIBLE

    def settled(regret: Regret) -> bool:
        if not regret.is_within(allowance):
            return regret.lower > allowance
        return regret.is_within(enough) or regret.is_tight

    return settled_regret(own, proof.question.start, budget, settled)


def _decisive_regret(
    proof: ProvedBounds, tolerance: Fraction | None, scope: Array, budget: int
) -> Regret:
    """Bounds that meet the tolerance, or else lie above it, agree, and single out a witness."""
    own = proof.own
    in_scope = scope[own.policy.model.state]

    def settled(regret: Regret) -> bool:
        if regret.is_within(tolerance):
            return True
        least, most = (bound[in_scope].max() for bound in own.gains)
        witness_known = (most - least) * 10**WITNESS_DIGITS < least
        return witness_known and regret.is_tight and regret.lower > (tolerance or 0)

    narrow = narrow_regret if (own.gains[0] > 0).any() else settled_regret
    return narrow(own, proof.question.start, budget, settled)


def _judge(
    proof: ProvedBounds, regret: Regret, tolerance: Fraction | None, scope: Array
) -> Certificate:
    """The verdict on a policy which is not proved optimal."""
    lower = outward(regret.lower, -1)
    upper = outward(regret.upper, 1)
    if regret.is_within(tolerance):
        upper = min(upper, float(proof.question.tolerance or upper))
        return certificate_of("near-optimal", lower, upper, proof)
    mistakes = largest_gains(proof.question.reading, proof.question.policy, proof.own, scope)
    # With a tolerance between the bounds, it is not known whether "near-optimal" applies.
    if mistakes.worst and lower > 0 and regret.lower > (tolerance or 0):
        return certificate_of("suboptimal", lower, upper, proof, mistakes)
    return certificate_of("undecided", lower, upper, proof)
