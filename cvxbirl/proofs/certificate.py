"""What `certify` returns: a verdict with its proof, in numbers and in words."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cvxbirl.errors import needs_memory
from cvxbirl.files.atomic import PathLike, write_files
from cvxbirl.numerics.arrays import Array, frozen
from cvxbirl.proofs.evidence import Evidence
from cvxbirl.proofs.intervals import LEVEL
from cvxbirl.proofs.limits import Limit
from cvxbirl.proofs.mistakes import Mistake, Mistakes
from cvxbirl.proofs.wording import (
    PAID_BY_PAIR,
    between,
    fraction_text,
    mistake_in_words,
    outward,
    signed,
    statement,
    value_statement,
)
from cvxbirl.proofs.writing import write

ROUGH_DIGITS = 4  # of the bounds for the real process, which are wide


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """What `certify` proved.

    Attributes:
        verdict: "optimal", "near-optimal", "suboptimal" or "undecided".
        regret_lower: a bound on the regret, rounded down; infinite if the policy gets stuck.
        regret_upper: a bound on the regret, rounded up; infinite if none is proved.
        value_lower: a bound on the policy's mean value from `initial`, rounded down.
        value_upper: the same, rounded up. Both are minus infinity if it can get stuck from there.
        witness: of a suboptimal policy, the state and action that gain most over it.
        radius: of a strictly optimal policy, how far all rewards may move (identical actions
            together) with the policy still optimal.
        mistakes: of a suboptimal policy, the worst decisions, up to ten.
        limit: of a near-optimal or undecided verdict, what kept it from being sharper.
    """

    verdict: str
    regret_lower: float
    regret_upper: float
    value_lower: float
    value_upper: float
    witness: tuple[int, int] | None
    radius: float | None
    mistakes: tuple[Mistake, ...]
    limit: Limit | None
    _proof: Evidence
    _staying: frozenset[int]  # the states of the mistakes at which it is better to stay for ever
    _real: Callable[[], "Certificate | str"] | None = None  # gives `within`, or why there is none

    @cached_property
    def policy(self) -> Array:
        """The one given or found: (S,) actions, or (S, A) probabilities if it mixes."""
        table = self._proof.question.policy
        mixes = (np.count_nonzero(table, axis=1) > 1).any()
        return frozen(table.copy() if mixes else table.argmax(axis=1))

    @cached_property
    def exact_value(self) -> Fraction | None:
        """The policy's mean value from `initial`, or None where that is out of reach."""
        return self._proof.exact_value()

    @property
    def is_of_estimate(self) -> bool:
        """Whether the verdict is about an estimated model, and so not about the real process."""
        return self._real is not None

    @property
    def within(self) -> "Certificate | None":
        """For an estimated model, the certificate over the 95% intervals of its counts."""
        return self._for_real if isinstance(self._for_real, Certificate) else None

    @property
    def endless(self) -> str | None:
        """At discount 1, "forbidden" if the verdict is among policies that end, else "allowed"."""
        return self._proof.question.reading.endless

    @needs_memory("saving the certificate", "states or transitions")
    def save(self, path: PathLike) -> None:
        """Write one JSON file that holds the model, the claim and its proof."""
        tolerance = self._proof.question.tolerance
        exact = self.exact_value
        claim = {
            "verdict": self.verdict,
            "regret_lower": repr(self.regret_lower),
            "regret_upper": _text(self.regret_upper, unless=math.inf),
            "value_lower": _text(self.value_lower, unless=-math.inf),
            "value_upper": _text(self.value_upper, unless=math.inf),
            "exact_value": None if exact is None else [f"{n:x}" for n in exact.as_integer_ratio()],
            "tolerance": _text(tolerance.absolute),
            "relative_tolerance": _text(tolerance.relative),
            "radius": _text(self.radius),
            "witness": self.witness,
        }
        write_files({Path(path): lambda stream: write(stream, claim, self._proof)})

    def summary(self, sign: int = 1) -> dict[str, Any]:
        """The claim, by label and ready for JSON, with None for an infinite number.

        Args:
            sign: -1 negates the values, for a minimum that was posed as a maximum.
        """
        question = self._proof.question
        mdp = question.reading.mdp
        value_lower, value_upper = signed(self.value_lower, self.value_upper, sign)
        return {
            "verdict": self.verdict,
            "regret_lower": _finite(self.regret_lower),
            "regret_upper": _finite(self.regret_upper),
            "value_lower": _finite(value_lower),
            "value_upper": _finite(value_upper),
            "exact_value": fraction_text(self.exact_value and sign * self.exact_value),
            "witness": self.witness and [mdp.states[self.witness[0]], mdp.actions[self.witness[1]]],
            "radius": self.radius,
            "tolerance": _finite(question.tolerance.absolute),
            "relative_tolerance": _finite(question.tolerance.relative),
            "from_initial": question.from_initial,
            "endless": self.endless,
            "stuck": math.isinf(self.regret_lower),
            "limit": self.limit and self.limit._asdict(),
            "intervals": question.uncertain is not None,
            "estimated": self.is_of_estimate,
            "within": self.within and self.within.summary(sign),
            "mistakes": [self._labelled(mistake) for mistake in self.mistakes],
        }

    def describe(self, sign: int = 1) -> str:
        """What it prints as. A sign of -1 negates the values, as in `summary`."""
        question = self._proof.question
        intervals = question.uncertain is not None
        claim = self.verdict, self.regret_lower, self.regret_upper, self.radius
        lines = self._about_the_real_process(sign)
        lines.append(statement(*claim, question.from_initial, self.endless, intervals))
        lines.append(value_statement(self.value_lower, self.value_upper, self.exact_value, sign))
        if question.uncertain and question.uncertain.pays_by_pair:
            lines.append(PAID_BY_PAIR)
        if self.limit:
            lines.append(self.limit.text)
        lines += [mistake_in_words(self._labelled(each), intervals) for each in self.mistakes]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.describe()

    @cached_property
    def _for_real(self) -> "Certificate | str | None":
        return None if self._real is None else self._real()

    def _about_the_real_process(self, sign: int) -> list[str]:
        """The lines that lead the print for an estimated model."""
        real = self._for_real
        if real is None:
            return []
        opening = "For the real process"
        if isinstance(real, str):
            lead = f"{opening}, nothing is proved. {real}"
        elif real.limit and math.isinf(real.value_lower):
            lead = f"{opening}, nothing is proved at {LEVEL:.0%} confidence. {real.limit}"
        else:
            regret = between(real.regret_lower, real.regret_upper, ROUGH_DIGITS)
            if real.verdict == "optimal":
                regret = "exactly 0"
            value = between(*signed(real.value_lower, real.value_upper, sign), ROUGH_DIGITS)
            lead = (
                f"{opening}, at {LEVEL:.0%} confidence, the policy's regret is {regret}, and its "
                f"value from the initial distribution is {value}."
            )
        return [
            lead,
            "The model is an estimate, and the verdict below is about the estimate alone.",
        ]

    def _labelled(self, mistake: Mistake) -> dict[str, Any]:
        question = self._proof.question
        mdp = question.reading.mdp
        chances = question.policy[mistake.state].tolist()
        return {
            "state": mdp.states[mistake.state],
            "action": mdp.actions[mistake.action],
            "policy": {action: chance for action, chance in zip(mdp.actions, chances) if chance},
            "better": mdp.actions[mistake.better],
            "stays": mistake.state in self._staying,
            "gain": _finite(mistake.gain),
        }


def certificate_of(
    verdict: str,
    lower: Fraction | None,
    upper: Fraction | None,
    proof: Evidence,
    mistakes: Mistakes | None = None,
    radius: Fraction | None = None,
    limit: Limit | None = None,
) -> Certificate:
    """A certificate in floats, from exact bounds on the regret. A bound of None is infinite.

    Its witness is the worst of the mistakes.
    """
    worst, staying = mistakes or Mistakes()
    regret_upper = outward(upper, 1)
    accepted = proof.question.tolerance.absolute
    if accepted and upper is not None and upper <= accepted:  # rounding up must not pass it
        regret_upper = min(regret_upper, float(accepted))
    value_lower, value_upper = proof.value_bounds()
    return Certificate(
        verdict=verdict,
        regret_lower=outward(lower, -1),
        regret_upper=regret_upper,
        value_lower=outward(value_lower, -1),
        value_upper=outward(value_upper, 1),
        witness=(worst[0].state, worst[0].better) if worst else None,
        radius=outward(radius or Fraction(0), -1) or None,
        mistakes=worst,
        limit=limit,
        _proof=proof,
        _staying=staying,
    )


def _finite(number: Fraction | float | None) -> float | None:
    return None if number is None or math.isinf(number) else float(number)


def _text(number: Fraction | float | None, unless: float | None = None) -> str | None:
    return None if number is None or number == unless else str(number)
