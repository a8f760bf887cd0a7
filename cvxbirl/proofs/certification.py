"""`certify`: prove whether a policy is optimal, in exact arithmetic."""

from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model.checks import positive, whole
from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import checked_policy, require_ending, visited
from cvxbirl.model.rewards import checked_reward
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.threads import one_thread
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.certificate import Certificate, Mistake, Proof, outward
from cvxbirl.proofs.exact import ExactPolicy, Rows, exact_start
from cvxbirl.proofs.rational import exact_values
from cvxbirl.proofs.regret import Regret, best_in_each_state, best_policy, improved, narrow_regret

BUDGET = 1100  # states in one dense rational solve
MAX_BUDGET = 10_000
ROUNDING, UNDERFLOW = 1e-13, 1e-290  # the checker has the same two
TIE = 1e-50  # a gain still in doubt at this share of the values is handed to an exact solve


@one_thread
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

    Args:
        tolerance: the regret that counts as near-optimal, in place of gains that are only
            rounding. Zero rules that verdict out.
        from_initial: measure regret from the model's initial distribution, so that states which
            the policy never reaches do not matter. By default it is the largest over all states.
        budget: ties need an exact solve. This is the most states in one strongly connected
            block of it; the time grows as its cube.
    """
    if not isinstance(mdp, MDP):
        raise InputError(
            f"certify takes an MDP, not {type(mdp).__name__}. A problem's is `problem.mdp`."
        )
    limit = (
        None
        if tolerance is None
        else Fraction(repr(positive(tolerance, "tolerance", or_zero=True)))
    )
    if whole(budget, "budget") > MAX_BUDGET:
        raise InputError(
            f"budget is limited to {MAX_BUDGET:,} states, since an exact solve is dense."
        )
    given = checked_policy(mdp, policy)
    model = Rows(mdp, checked_reward(mdp, reward))
    own, start, scope = _bracket(model, given, from_initial)
    size = _Size(own)
    proof = _prove_optimal(Proof(own, given, start, limit), size, budget)
    if proof.optimal:
        return Certificate("optimal", 0.0, 0.0, None, _radius(proof), (), proof)
    rounding = limit is None and size.all_rounding()

    small = limit or -1
    if rounding:  # the verdict is known, and only needs a bound worth stating
        small = Fraction(np.abs(own.values).max(), own.scale * 10**9) + Fraction(1, 10**280)

    def settled(regret: Regret) -> bool:
        if regret.upper is not None and regret.upper <= small:
            return True
        if rounding:
            return regret.is_tight
        least, most = (bound[scope[model.state]].max() for bound in own.gains)
        return regret.is_tight and regret.lower > (limit or 0) and (most - least) * 10**10 < least

    regret = Regret.between(own, own, start) if rounding or not (own.gains[0] > 0).any() else None
    if regret is None or not settled(regret):
        regret = narrow_regret(own, start, budget, settled)
    proof.regret, proof.size = regret, size.bracket if rounding else None
    lower, upper = outward(regret.lower, -1), outward(regret.upper, 1)
    if regret.upper is not None and (rounding or (limit and regret.upper <= limit)):
        return Certificate(
            "near-optimal", lower, min(upper, float(limit or upper)), None, None, (), proof
        )
    mistakes = _mistakes(own, scope)
    # With a tolerance between the bounds, the first verdict that applies is not known.
    if not (mistakes and lower > 0 and regret.lower > (limit or 0)):
        return Certificate("undecided", lower, upper, None, None, (), proof)
    return Certificate(
        "suboptimal", lower, upper, (mistakes[0].state, mistakes[0].better), None, mistakes, proof
    )


def assert_optimal(
    mdp: MDP, reward: Any, policy: Any, tolerance: float | None = None, **options: Any
) -> Certificate:
    """For test suites: fail, with the worst decisions, unless optimal or near-optimal."""
    __tracebackhide__ = True
    certificate = certify(mdp, reward, policy, tolerance, **options)
    if certificate.verdict not in ("optimal", "near-optimal"):
        raise AssertionError(str(certificate))
    return certificate


def _bracket(model: Rows, given: Array, from_initial: bool) -> tuple[Bracket, Array | None, Array]:
    """The policy's values, the exact start, and the states that matter.

    From the start alone, the policy is replaced by an optimal one wherever it never goes. That
    leaves its regret as it was, and makes it optimal everywhere exactly when that regret is 0.
    """
    mdp = model.mdp
    if not from_initial:
        require_ending(mdp, given)
        return Bracket(ExactPolicy(model, given)), None, ~mdp.ends
    start = exact_start(mdp)
    scope = visited(mdp, given)
    completed = np.where(scope[:, None], given, best_policy(model))
    require_ending(mdp, completed)
    own = Bracket(ExactPolicy(model, completed))
    for _ in range(30):
        if (own.gains[0][scope[model.state]] > 0).any() or not (better := improved(own, ~scope)):
            break
        own = better
    return own, start, scope


class _Size:
    """What a gain is measured against: |R| and the values of |R^π|, at the state and after it."""

    def __init__(self, own: Bracket) -> None:
        self.own = own

    @cached_property
    def bracket(self) -> Bracket:
        return Bracket(self.own.policy, like=self.own)

    def around(self, rows: Array, side: str) -> Array:
        model, mdp = self.own.policy.model, self.own.mdp
        size = self.bracket.floats(getattr(self.bracket, side))
        later = mdp.expected(size).ravel()[model.pairs[rows]]
        return np.abs(model.select(rows).rewards()) + later + size[model.state[rows]]

    def all_rounding(self) -> bool:
        """Whether every gain on offer is rounding. The two tests overlap, so one soon passes."""
        own = self.own
        while len(rows := np.flatnonzero(own.gains[1] > 0)):
            least, most = (own.floats(bound[rows]) for bound in own.gains)
            if (most <= 0.999 * (ROUNDING * self.around(rows, "low") + UNDERFLOW)).all():
                break
            if (least > 0.99 * (ROUNDING * self.around(rows, "high") + UNDERFLOW)).any():
                return False
            if not any([own.refine(), self.bracket.refine()]):
                return False
        return True


def _prove_optimal(proof: Proof, size: _Size, budget: int) -> Proof:
    """Refine until each gain's sign is known or it looks like a tie, then decide ties exactly."""
    own, policy = proof.own, proof.own.policy
    while True:
        least, most = own.gains
        if (least > 0).any():
            return proof
        rows = np.flatnonzero((most >= 0) & ~policy.sole)
        # A twin of the action taken needs no values: its gain is identically zero.
        rows = rows[[any(policy.difference(row)) for row in rows]] if len(rows) <= 1000 else rows
        doubts = rows[most[rows] > 0]
        if not len(doubts):
            proof.optimal, proof.strict = True, not any(any(policy.difference(row)) for row in rows)
            return proof
        if (
            own.floats(most[doubts]) <= TIE * size.around(doubts, "high")
        ).all() and size.all_rounding():
            break
        if not own.refine():
            break
    ties = [tie for tie in map(policy.difference, rows) if any(tie)]
    needed = np.zeros(own.mdp.n_states, bool)
    needed[[state for _, change in ties for state in change]] = True
    if solved := exact_values(policy, needed, budget):
        values, scale = proof.exact = solved
        gains = (
            constant * scale + sum(c * values[s] for s, c in change.items())
            for constant, change in ties
        )
        proof.optimal, proof.strict = all(gain <= 0 for gain in gains), not ties
    return proof


def _radius(proof: Proof) -> float | None:
    """Moving rewards by ρ moves a gain by at most 2ρ/(1 - γ), or ρ(3 + 2·steps) at discount 1."""
    own = proof.own
    losses = -own.gains[1][own.gains[1] < 0]
    if not proof.strict or not len(losses):
        return None
    discount = own.policy.model.discount
    reach = 2 / (1 - discount) if discount < 1 else 3 + 2 * own.steps.max()
    return outward(Fraction(losses.min(), own.scale) / reach, -1) or None


def _mistakes(own: Bracket, scope: Array) -> tuple[Mistake, ...]:
    model, least = own.policy.model, own.gains[0]
    rows = best_in_each_state(model, np.flatnonzero((least > 0) & scope[model.state]), least)[:10]
    return tuple(
        Mistake(
            int(state),
            int(own.policy.given[state].argmax()),
            int(pair % own.mdp.n_actions),
            gain / own.scale,
        )
        for state, pair, gain in zip(model.state[rows], model.pairs[rows], least[rows])
    )
