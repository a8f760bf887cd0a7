"""What `certify` returns: a verdict with its proof, in numbers and in words."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from fractions import Fraction
from pathlib import Path
from typing import Any

from cvxbirl.errors import needs_memory
from cvxbirl.files.atomic import PathLike, write_files
from cvxbirl.proofs.mistakes import Mistake, Mistakes
from cvxbirl.proofs.writing import ProvedBounds, Stuck, write

NAMED_ACTIONS = 3  # of a mixed policy, so that a mistake fits on a line


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """What `certify` proved.

    Attributes:
        verdict: "optimal", "near-optimal", "suboptimal" or "undecided".
        regret_lower: a bound on the regret, rounded down; infinite if the policy gets stuck.
        regret_upper: a bound on the regret, rounded up; infinite if none is proved.
        witness: of a suboptimal policy, the state and action that gain most over it.
        radius: of a strictly optimal policy, how far all rewards may move (identical actions
            together) with the policy still optimal.
        mistakes: of a suboptimal policy, the worst decisions, up to ten.
    """

    verdict: str
    regret_lower: float
    regret_upper: float
    witness: tuple[int, int] | None
    radius: float | None
    mistakes: tuple[Mistake, ...]
    _proof: ProvedBounds | Stuck
    _staying: frozenset[int]  # the states of the mistakes at which it is better to stay for ever

    @property
    def endless(self) -> str | None:
        """At discount 1, "forbidden" if the verdict is among policies that end, else "allowed"."""
        return self._proof.question.reading.endless

    @needs_memory("saving the certificate", "states or transitions")
    def save(self, path: PathLike) -> None:
        """Write one JSON file that holds the model, the claim and its proof."""
        tolerance = self._proof.question.tolerance
        claim = {
            "verdict": self.verdict,
            "regret_lower": repr(self.regret_lower),
            "regret_upper": repr(self.regret_upper) if math.isfinite(self.regret_upper) else None,
            "tolerance": None if tolerance is None else str(tolerance),
            "radius": self.radius and repr(self.radius),
            "witness": self.witness,
        }
        write_files({Path(path): lambda stream: write(stream, claim, self._proof)})

    def summary(self) -> dict[str, Any]:
        """The claim, by label and ready for JSON, with None for an infinite number."""
        question = self._proof.question
        mdp = question.reading.mdp
        tolerance = question.tolerance
        return {
            "verdict": self.verdict,
            "regret_lower": _finite(self.regret_lower),
            "regret_upper": _finite(self.regret_upper),
            "witness": self.witness and [mdp.states[self.witness[0]], mdp.actions[self.witness[1]]],
            "radius": self.radius,
            "tolerance": None if tolerance is None else float(tolerance),
            "from_initial": question.start is not None,
            "endless": self.endless,
            "stuck": math.isinf(self.regret_lower),
            "mistakes": [self._labelled(mistake) for mistake in self.mistakes],
        }

    def __repr__(self) -> str:
        claim = self.verdict, self.regret_lower, self.regret_upper, self.radius
        lines = [statement(*claim, self._proof.question.start is not None, self.endless)]
        return "\n".join(lines + [_in_words(self._labelled(each)) for each in self.mistakes])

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
    lower: float,
    upper: float,
    proof: ProvedBounds | Stuck,
    mistakes: Mistakes | None = None,
    radius: float | None = None,
) -> Certificate:
    """A certificate whose witness is the worst of the mistakes."""
    worst, staying = mistakes or Mistakes()
    witness = (worst[0].state, worst[0].better) if worst else None
    return Certificate(verdict, lower, upper, witness, radius, worst, proof, staying)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _in_words(mistake: dict[str, Any]) -> str:
    place = f'  In state "{mistake["state"]}"'
    taken = _choice(mistake["policy"])
    better = f'"{mistake["better"]}"'
    if mistake["stays"]:
        better = f"staying for ever, by way of {better},"
    if mistake["gain"] is None:
        return f"{place}, the policy's {taken} is part of its loop, and {better} is best."
    return f"{place}, {better} gains {mistake['gain']:.6g} over the policy's {taken}."


def _choice(chances: dict[str, float]) -> str:
    """What a policy does in one state, in words: its action, or the likeliest of its actions."""
    likeliest = sorted(chances, key=chances.__getitem__, reverse=True)[:NAMED_ACTIONS]
    if len(chances) == 1:
        return f'"{likeliest[0]}"'
    named = [f'"{action}" ({100 * chances[action]:.4g}%)' for action in likeliest]
    if len(chances) > NAMED_ACTIONS:
        named.append(f"{len(chances) - NAMED_ACTIONS} more")
    return f"mix of {', '.join(named[:-1])} and {named[-1]}"


def statement(
    verdict: str,
    lower: float,
    upper: float,
    radius: float | None,
    from_initial: bool,
    endless: str | None,
) -> str:
    """A verdict and its bounds on the regret, in words."""
    scope = "from the initial distribution" if from_initial else "in every state"
    among = ", among policies that end" if endless == "forbidden" else ""
    if verdict == "optimal":
        text = f"optimal: the policy's regret is exactly 0 {scope}{among}."
        if radius:
            move = _three_digits(radius, ROUND_FLOOR)
            text += f" It stays optimal if no reward moves by more than {move}."
        return text
    if verdict == "near-optimal":
        most = _three_digits(upper, ROUND_CEILING)
        return f"near-optimal: the policy's regret is at most {most} {scope}{among}."
    scope = scope if from_initial else "in its worst state"
    if math.isinf(lower):
        fate = "never ends, and only policies that end count" if among else "pays for ever"
        return (
            f"suboptimal: the policy's regret {scope} is infinite. It can get stuck in a loop "
            f"that {fate}."
        )
    return f"{verdict}: the policy's regret {scope} is between {lower:.9g} and {upper:.9g}{among}."


def _three_digits(bound: float, rounding: str) -> str:
    """Rounded in the direction that keeps the sentence true."""
    return f"{float(Context(3, rounding).create_decimal(repr(bound))):.3g}"


def outward(bound: Fraction | None, side: int) -> float:
    """A float on the given side of the bound, whether read in binary or as its shortest decimal."""
    if bound is None:
        return math.inf
    result = float(bound)
    while side * (Fraction(result) - bound) < 0 or side * (Fraction(repr(result)) - bound) < 0:
        result = math.nextafter(result, side * math.inf)
    return result
