"""`certify`: prove whether a policy is optimal, in exact arithmetic.

The verdicts are tried in turn. A policy that gets stuck is suboptimal at once. Otherwise it is
optimal if no action gains over it, and failing that its regret is bounded ever more closely until
it is known to lie on one side of the tolerance. Over intervals, within.py gives the verdict.
"""

import copy
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.checks import whole
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy, never_ending, visited
from cvxbirl.model.rewards import checked_reward
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.threads import one_thread
from cvxbirl.proofs import limits
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.certificate import Certificate, certificate_of
from cvxbirl.proofs.evidence import ProvedBounds, Question, Stuck
from cvxbirl.proofs.exact import ExactPolicy, ExactRows, exact_start
from cvxbirl.proofs.intervals import Intervals
from cvxbirl.proofs.mistakes import largest_gains, ways_out
from cvxbirl.proofs.optimality import Optimality, Rounding, prove_optimal
from cvxbirl.proofs.optimum import exact_optimum
from cvxbirl.proofs.rational import Budget
from cvxbirl.proofs.reading import Reading
from cvxbirl.proofs.regret import (
    AGREEMENT,
    Regret,
    best_policy,
    improved,
    narrow_regret,
    settled_regret,
)
from cvxbirl.proofs.tolerance import Tolerance
from cvxbirl.proofs.uncertain import UncertainRows
from cvxbirl.proofs.within import RealProcess, certify_within
from cvxbirl.proofs.wording import outward

BUDGET = 1100  # unknowns in one dense rational solve: a 33 x 33 grid, in a few seconds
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
    policy: Any = None,
    tolerance: float | None = None,
    *,
    relative_tolerance: float | None = None,
    within: Intervals | None = None,
    from_initial: bool = False,
    budget: int = BUDGET,
) -> Certificate:
    """Prove that a policy is "optimal", "near-optimal" or "suboptimal", or say "undecided".

    The claim is about the policy's regret, max_s V*(s) - V^π(s), and about its mean value from the
    model's `initial` distribution. The arithmetic is exact.

    At discount 1, the model's `endless` says which policies count, as for `plan`. A policy that
    may pay for ever, or that never ends where that is forbidden, has an infinite regret.

    Args:
        mdp: the model. Each float stands for a simple fraction that rounds to it, such as a third,
            or else for its shortest decimal.
        reward: (S,), (S, A) or (S, A, S).
        policy: (S,) action indices, or (S, A) probabilities. By default, one is found that is
            exactly optimal.
        tolerance: the regret that counts as near-optimal. By default no action may do better by
            more than rounding error, and the regret must be tiny beside the spread of the
            rewards. Zero rules that verdict out.
        relative_tolerance: the same as a share of |V*|, in each state or from `initial`. With both
            tolerances, the larger applies.
        within: make the verdict and the bounds hold for every model in these intervals.
        from_initial: measure regret from the model's initial distribution, so that states which
            the policy never reaches do not matter. By default it is the largest over all states.
        budget: ties need an exact solve. This is the most distinct values in one strongly
            connected block of it; the time grows as its cube.

    Returns:
        The verdict, with bounds on the regret and the value, and a proof that can be saved.
    """
    if not isinstance(mdp, MDP):
        raise InputError(
            f"certify takes an MDP, not {type(mdp).__name__}. A problem's is `problem.mdp`."
        )
    accepted = Tolerance.checked(tolerance, relative_tolerance)
    if whole(budget, "budget") > MAX_BUDGET:
        raise InputError(
            f"budget is limited to {MAX_BUDGET:,} distinct values, since an exact solve is dense."
        )
    effort = Budget(int(budget))
    given = None if policy is None else checked_policy(mdp, policy)
    stated = ExactRows(mdp, checked_reward(mdp, reward))
    uncertain = None if within is None else UncertainRows(mdp, reward, within)
    reading = Reading.of(stated, effort)
    optimum = None
    if given is None:
        optimum = exact_optimum(reading, effort)
        given = optimum.policy
    question = Question(reading, given, exact_start(mdp), from_initial, accepted, effort, uncertain)
    if uncertain:
        return certify_within(question, uncertain)
    if optimum is None:
        found = _of_given(question)
    elif optimum.evidence:
        found = _optimal(ProvedBounds(question, optimum.own), optimum.evidence)
    else:
        found = _not_optimal(ProvedBounds(question, optimum.own), Rounding(optimum.own))
    if mdp.estimation is None:
        return found
    return replace(found, _real=RealProcess(question, copy.deepcopy(reward)))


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


def _of_given(question: Question) -> Certificate:
    """The first verdict that applies to the caller's policy."""
    reading = question.reading
    model = reading.model
    stopping = reading.policy(question.policy)
    trapped = never_ending(model.mdp, stopping) & question.scope
    if trapped.any():
        return _stuck(question, stopping, trapped)
    if question.from_initial:
        own = _completed(model, stopping, question.scope)
    else:
        own = Bracket(ExactPolicy(model, stopping))
    proof = ProvedBounds(question, own)
    rounding = Rounding(own)
    if evidence := prove_optimal(own, question.budget, rounding):
        return _optimal(proof, evidence)
    return _not_optimal(proof, rounding)


def _stuck(question: Question, stopping: Array, trapped: Array) -> Certificate:
    """The regret is infinite. The value is still finite if no trap can follow the start."""
    model = question.reading.model
    best = best_policy(model)
    reached = visited(question.reading.mdp, question.policy)
    bounds = None
    if not (trapped & reached).any():
        own = Bracket(ExactPolicy(model, np.where(reached[:, None], stopping, best)))
        bounds = ProvedBounds(question, own)
    mistakes = ways_out(question.reading, question.policy, trapped, best)
    return certificate_of("suboptimal", None, None, Stuck(question, best, bounds), mistakes)


def _optimal(proof: ProvedBounds, evidence: Optimality) -> Certificate:
    proof.ties = evidence.exact
    return certificate_of("optimal", Fraction(0), Fraction(0), proof, radius=evidence.radius)


def _not_optimal(proof: ProvedBounds, rounding: Rounding) -> Certificate:
    """The verdict on a policy whose values are finite, and which is not proved optimal."""
    question = proof.question
    if not question.tolerance.is_given and rounding.explains_every_gain():
        # Less a little, since the bound is rounded up to a float before it is checked.
        allowance = rounding.allowance(question.start) * (1 - AGREEMENT)
        proof.regret = _negligible_regret(proof, allowance)
        proof.rounding = rounding
        # Narrowing may have proved more gains, and so put more rewards in play.
        allowance = rounding.allowance(question.start) * (1 - AGREEMENT)
        tolerance = Tolerance(allowance)
        if tolerance.is_met(proof.regret):
            return _judge(proof, proof.regret, tolerance)
    else:
        tolerance = question.tolerance
    proof.regret = _decisive_regret(proof, tolerance)
    return _judge(proof, proof.regret, tolerance)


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


def _negligible_regret(proof: ProvedBounds, allowance: Fraction) -> Regret:
    """Where every gain is rounding: bounds on one side of the allowance, and worth stating."""
    own = proof.own
    enough = NEGLIGIBLE_SHARE * Fraction(np.abs(own.values).max(), own.scale) + NEGLIGIBLE

    def settled(regret: Regret) -> bool:
        if not regret.is_within(allowance):
            return regret.lower > allowance
        return regret.is_within(enough) or regret.is_tight

    return settled_regret(own, proof.question.start, proof.question.budget, settled)


def _decisive_regret(proof: ProvedBounds, tolerance: Tolerance) -> Regret:
    """Bounds that meet the tolerance, or else lie above it, agree, and single out a witness."""
    own = proof.own
    in_scope = proof.question.scope[own.policy.model.state]

    def settled(regret: Regret) -> bool:
        if tolerance.is_met(regret):
            return True
        least, most = (bound[in_scope].max() for bound in own.gains)
        witness_known = (most - least) * 10**WITNESS_DIGITS < least
        return witness_known and regret.is_tight and tolerance.is_missed(regret)

    narrow = narrow_regret if (own.gains[0] > 0).any() else settled_regret
    return narrow(own, proof.question.start, proof.question.budget, settled)


def _judge(proof: ProvedBounds, regret: Regret, tolerance: Tolerance) -> Certificate:
    """The verdict that these bounds give, with the limit that kept it from being sharper."""
    question = proof.question
    own = proof.own
    bounds = regret.lower, regret.upper
    limit = own.limit or regret.rival.limit
    if tolerance.is_met(regret):
        if own.limit is not limits.ROUNDS and (regret.lower > 0 or (own.gains[0] > 0).any()):
            limit = None if question.tolerance.is_given else limits.ROUNDING
        elif not limit and not question.tolerance.is_given:
            limit = limits.ROUNDING  # exact values showed a gain that is too small for the bounds
        return certificate_of("near-optimal", *bounds, proof, limit=limit)
    mistakes = largest_gains(question.reading, question.policy, own, question.scope)
    # With a tolerance between the bounds, it is not known whether "near-optimal" applies.
    if mistakes.worst and outward(regret.lower, -1) > 0 and tolerance.is_missed(regret):
        return certificate_of("suboptimal", *bounds, proof, mistakes)
    return certificate_of("undecided", *bounds, proof, limit=limit or limits.PRECISION)
