"""`certify`: prove whether a policy is optimal, in exact arithmetic."""

from fractions import Fraction
from typing import Any

import numpy as np

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.model.checks import positive, whole
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy, require_ending, visited
from cvxbirl.model.rewards import checked_reward
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.threads import one_thread
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.certificate import Certificate, Mistake, outward
from cvxbirl.proofs.exact import ExactPolicy, Rows, exact_start
from cvxbirl.proofs.optimality import Rounding, prove_optimal
from cvxbirl.proofs.regret import Regret, best_in_each_state, best_policy, improved, narrow_regret
from cvxbirl.proofs.writing import Proof

BUDGET = 1100  # states in one dense rational solve: a 33 x 33 grid, in a few seconds
MAX_BUDGET = 10_000  # the dense matrix of fractions then takes gigabytes
MAX_MISTAKES = 10  # as many as are worth printing
WITNESS_DIGITS = 10  # to which the largest gain is known before its pair is named
MAX_IMPROVEMENTS = 30  # of a policy that is optimal to within rounding; one or two are usual
# Where every gain is rounding, a bound on the regret is worth stating once it is this share of
# the values. The second number serves where the values are all 0.
NEGLIGIBLE_SHARE, NEGLIGIBLE = Fraction(1, 10**9), Fraction(1, 10**280)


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

    Args:
        mdp: the model. Each float stands for its shortest decimal.
        reward: (S,), (S, A) or (S, A, S).
        policy: (S,) action indices, or (S, A) probabilities.
        tolerance: the regret that counts as near-optimal. By default no action may do better by
            more than rounding error. Zero rules that verdict out.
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
    model = Rows(mdp, checked_reward(mdp, reward))
    scope = visited(mdp, given) if from_initial else ~mdp.ends
    own = _completed(model, given, scope) if from_initial else _bracket(model, given)
    proof = Proof(own, given, exact_start(mdp) if from_initial else None, limit)
    rounding = Rounding(own)
    if optimal := prove_optimal(own, rounding, budget):
        proof.exact = optimal.exact
        radius = outward(optimal.radius or Fraction(0), -1) or None
        return Certificate("optimal", 0.0, 0.0, None, radius, (), proof)
    if limit is None and rounding.explains_every_gain():
        proof.size, proof.regret = rounding.size, _negligible_regret(proof, budget)
    else:
        proof.regret = _decisive_regret(proof, scope, budget)
    return _judge(proof, proof.regret, scope)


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


def _bracket(model: Rows, policy: Array) -> Bracket:
    require_ending(model.mdp, policy)
    return Bracket(ExactPolicy(model, policy))


def _completed(model: Rows, given: Array, scope: Array) -> Bracket:
    """The policy, replaced by an optimal one wherever it never goes.

    That leaves its regret from the start as it was, and makes it optimal everywhere exactly when
    that regret is 0.
    """
    own = _bracket(model, np.where(scope[:, None], given, best_policy(model)))
    for _ in range(MAX_IMPROVEMENTS):
        refuted = (own.gains[0][scope[model.state]] > 0).any()
        if refuted or not (better := improved(own, ~scope)):
            break
        own = better
    return own


def _negligible_regret(proof: Proof, budget: int) -> Regret:
    """Bounds for a policy already known to be near-optimal, narrow enough to be worth stating."""
    own = proof.own
    enough = NEGLIGIBLE_SHARE * Fraction(np.abs(own.values).max(), own.scale) + NEGLIGIBLE

    def settled(regret: Regret) -> bool:
        return regret.is_within(enough) or regret.is_tight

    regret = Regret.between(own, own, proof.start)
    return regret if settled(regret) else narrow_regret(own, proof.start, budget, settled)


def _decisive_regret(proof: Proof, scope: Array, budget: int) -> Regret:
    """Bounds that meet the tolerance, or else lie above it, agree, and single out a witness."""
    own, tolerance = proof.own, proof.tolerance
    in_scope = scope[own.policy.model.state]

    def settled(regret: Regret) -> bool:
        if regret.is_within(tolerance):
            return True
        least, most = (bound[in_scope].max() for bound in own.gains)
        witness_known = (most - least) * 10**WITNESS_DIGITS < least
        return witness_known and regret.is_tight and regret.lower > (tolerance or 0)

    if not (own.gains[0] > 0).any():  # the policy may serve as its own rival, which saves planning
        regret = Regret.between(own, own, proof.start)
        if settled(regret):
            return regret
    return narrow_regret(own, proof.start, budget, settled)


def _judge(proof: Proof, regret: Regret, scope: Array) -> Certificate:
    """The first verdict that applies to a policy which is not proved optimal."""
    lower, upper, tolerance = outward(regret.lower, -1), outward(regret.upper, 1), proof.tolerance
    if regret.is_within(tolerance) or (proof.size and regret.upper is not None):
        upper = min(upper, float(tolerance or upper))
        return Certificate("near-optimal", lower, upper, None, None, (), proof)
    mistakes = _mistakes(proof.own, scope)
    # With a tolerance between the bounds, it is not known whether "near-optimal" applies.
    if mistakes and lower > 0 and regret.lower > (tolerance or 0):
        witness = mistakes[0].state, mistakes[0].better
        return Certificate("suboptimal", lower, upper, witness, None, mistakes, proof)
    return Certificate("undecided", lower, upper, None, None, (), proof)


def _mistakes(own: Bracket, scope: Array) -> tuple[Mistake, ...]:
    """The states with the largest proved gains, the largest first."""
    model, least = own.policy.model, own.gains[0]
    gaining = np.flatnonzero((least > 0) & scope[model.state])
    mistakes = []
    for row in best_in_each_state(model, gaining, least)[:MAX_MISTAKES]:
        state, better = divmod(int(model.pairs[row]), own.mdp.n_actions)
        action = _most_to_blame(own, row)
        mistakes.append(Mistake(state, action, better, least[row] / own.scale))
    return tuple(mistakes)


def _most_to_blame(own: Bracket, better: int) -> int:
    """The action with the largest term in the better row's gain, Σ_a π(a) (Q(better) - Q(a))."""
    model, least = own.policy.model, own.gains[0]
    state = model.state[better]
    rows = range(*np.searchsorted(model.state, [state, state + 1]))
    chances = own.policy.given.ravel()[model.pairs[rows]]
    terms = [Fraction(chance) * (least[better] - least[row]) for row, chance in zip(rows, chances)]
    return int(model.pairs[rows[terms.index(max(terms))]] % own.mdp.n_actions)
