"""A verdict and bounds that hold for every model within intervals.

With low <= V^π <= high and floor <= V* <= ceiling in every model, the regret is at least
floor - high. It is at most ceiling - low, and also at most `losses`: the best value of the model
whose rewards are upper bounds on the gains, with 0 for an action that the policy takes for certain.
Neither of the two always wins. If no gain can be positive, the policy is optimal in every model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.numerics.arrays import Array
from cvxbirl.proofs import limits
from cvxbirl.proofs.certificate import Certificate, certificate_of
from cvxbirl.proofs.evidence import Part, Question, Vector
from cvxbirl.proofs.exact import overall
from cvxbirl.proofs.intervals import Intervals
from cvxbirl.proofs.mistakes import MAX_MISTAKES, Mistake, Mistakes
from cvxbirl.proofs.regret import best_in_each_state, best_policy
from cvxbirl.proofs.robust import Sought, bound_above, bound_below
from cvxbirl.proofs.tolerance import ByState
from cvxbirl.proofs.uncertain import LEAST, MOST, UncertainRows
from cvxbirl.proofs.wording import outward


@dataclass(eq=False)
class ProvedWithin:
    """The vectors that were found, by their names in the certificate, and what follows."""

    question: Question
    scale: int
    vectors: dict[str, Array] = field(default_factory=dict)
    rival: Array | None = None  # the policy whose values lie above `floor`

    def keep(self, name: str, vector: Array | None) -> bool:
        """Keep a vector, if one was found."""
        if vector is not None:
            self.vectors[name] = vector
        return vector is not None

    @property
    def lower(self) -> Fraction:
        if "floor" not in self.vectors:
            return Fraction(0)
        return max(self._overall(self.vectors["floor"] - self.vectors["high"]), Fraction(0))

    @property
    def upper(self) -> Fraction | None:
        most = self._most_lost()
        return None if most is None else self._overall(most)

    def by_state(self) -> ByState | None:
        vectors = self.vectors
        most = self._most_lost()
        if most is None:
            return None
        floor = np.maximum(vectors["low"], vectors.get("floor", vectors["low"]))
        ceiling = vectors.get("ceiling", vectors["high"] + most)
        bounds = ByState(floor - vectors["high"], most, floor, ceiling, self.scale)
        return bounds.averaged(self.question.start)

    def value_bounds(self) -> tuple[Fraction | float, Fraction | float]:
        if "low" not in self.vectors:
            return -np.inf, np.inf
        low, high = (Vector(self.vectors[name], self.scale) for name in ("low", "high"))
        return low.mean(self.question.initial), high.mean(self.question.initial)

    def exact_value(self) -> None:
        """Each model has its own."""

    def parts(self, claim: dict[str, Any]) -> Iterator[tuple[str, Part]]:
        for name, vector in self.vectors.items():
            yield name, Vector(vector, self.scale)
        if self.rival is not None:
            yield "rival", self.rival

    def _most_lost(self) -> Array | None:
        """In each state, the smaller of the bounds on the regret that there are."""
        vectors = self.vectors
        bounds = [vectors["losses"]] if "losses" in vectors else []
        if "ceiling" in vectors:
            bounds.append(vectors["ceiling"] - vectors["low"])
        return np.min(bounds, axis=0) if bounds else None

    def _overall(self, numbers: Array) -> Fraction:
        return overall(numbers, self.question.start) / self.scale


@dataclass(frozen=True, eq=False)
class RealProcess:
    """The same question about an estimated model, for the process that gave its counts."""

    question: Question
    reward: Any  # as given, since one on moves must stay on them

    def __call__(self) -> Certificate | str:
        """The certificate over the 95% intervals, or else why there is none."""
        mdp = self.question.reading.mdp
        intervals = Intervals.of_estimate(mdp)
        if isinstance(intervals, str):
            return intervals
        try:
            rows = UncertainRows(mdp, self.reward, intervals)
        except InputError as error:  # it must not keep the estimate's own verdict from printing
            return str(error)
        return certify_within(replace(self.question, uncertain=rows), rows)


def certify_within(question: Question, rows: UncertainRows) -> Certificate:
    """The first verdict that holds in every model."""
    proof = ProvedWithin(question, rows.scale)
    if not _bound_policy(proof, rows):
        nothing = ProvedWithin(question, rows.scale)
        limit = limits.ENDING if rows.discount == 1 else limits.PRECISION
        return certificate_of("undecided", Fraction(0), None, nothing, limit=limit)
    endless = question.reading.endless == "allowed"
    proof.keep("losses", _losses(proof, rows, endless))
    if proof.upper == 0:
        return certificate_of("optimal", Fraction(0), Fraction(0), proof)
    proof.keep("ceiling", bound_above(rows, Sought(rows.payoff(MOST), endless=endless)))
    _bound_rival(proof, rows)
    bounds = proof.lower, proof.upper
    if proof.upper == 0:
        return certificate_of("optimal", *bounds, proof)
    if question.tolerance.is_met(proof):
        return certificate_of("near-optimal", *bounds, proof)
    if question.tolerance.is_missed(proof) and outward(proof.lower, -1) > 0:
        return certificate_of("suboptimal", *bounds, proof, _sure_gains(proof, rows))
    return certificate_of("undecided", *bounds, proof, limit=limits.INTERVALS)


def _bound_policy(proof: ProvedWithin, rows: UncertainRows) -> bool:
    """Find low and high. False unless the policy ends in every model."""
    policy = proof.question.policy
    return (
        _ends(proof, rows, "steps", policy)
        and proof.keep("low", bound_below(rows, rows.payoff(LEAST), policy))
        and proof.keep("high", bound_above(rows, Sought(rows.payoff(MOST), policy)))
    )


def _ends(proof: ProvedWithin, rows: UncertainRows, name: str, policy: Array) -> bool:
    """At discount 1, a bound on a policy's steps shows that it ends in every model."""
    if rows.discount < 1:
        return True
    one_a_step = rows.paying(np.full(len(rows.pairs), rows.scale, object))
    return proof.keep(name, bound_above(rows, Sought(one_a_step, policy)))


def _bound_rival(proof: ProvedWithin, rows: UncertainRows) -> None:
    """Find a floor, from the policy that is best in the model as stated."""
    reading = proof.question.reading
    rival = reading.without_stop(best_policy(reading.model))
    if np.array_equal(rival, proof.question.policy):
        return
    if _ends(proof, rows, "rival_steps", rival):
        proof.rival = rival
        proof.keep("floor", bound_below(rows, rows.payoff(LEAST), rival))


def _losses(proof: ProvedWithin, rows: UncertainRows, endless: bool) -> Array | None:
    """A bound on the regret in each state, as the most that gains can add up to."""
    policy = proof.question.policy
    low = proof.vectors["low"]
    # To stay for ever may beat a negative value, so there each departure must lose strictly.
    strict = endless and bool((low < 0).any())
    gains = rows.backup(rows.payoff(MOST), proof.vectors["high"], strict) - low[rows.state]
    gains[_taken_for_certain(rows, policy)] = 0
    if (gains <= 0).all():
        return np.zeros(len(low), object)
    losses = bound_above(rows, Sought(rows.paying(gains)))
    return None if losses is None or (losses < 0).any() else losses


def _taken_for_certain(rows: UncertainRows, policy: Array) -> Array:
    """The mask of the rows that are, in every model, all that the policy does in their state."""
    keys = rows.twin_keys()
    taken = policy.ravel()[rows.pairs] > 0
    own = np.zeros(rows.mdp.n_states, keys.dtype)
    own[rows.state[taken]] = keys[taken]
    alike = keys == own[rows.state]
    mixes = np.bincount(rows.state, taken & ~alike, rows.mdp.n_states) > 0
    return alike & ~mixes[rows.state]


def _sure_gains(proof: ProvedWithin, rows: UncertainRows) -> Mistakes:
    """The states with the largest gains that hold in every model."""
    question = proof.question
    least_backup = -rows.backup(-rows.payoff(LEAST), -proof.vectors["low"])
    gains = least_backup - proof.vectors["high"][rows.state]
    gaining = np.flatnonzero((gains > 0) & question.scope[rows.state])
    worst = []
    for row in best_in_each_state(question.reading.stated, gaining, gains)[:MAX_MISTAKES]:
        state, better = divmod(int(rows.pairs[row]), rows.mdp.n_actions)
        others = question.policy[state] * (np.arange(rows.mdp.n_actions) != better)
        gain = outward(Fraction(gains[row], rows.scale), -1)
        worst.append(Mistake(state, int(others.argmax()), better, gain))
    return Mistakes(tuple(worst))
