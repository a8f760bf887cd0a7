"""What `certify` returns: a verdict with its proof, in numbers and in words."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from cvxbirl.errors import needs_memory
from cvxbirl.files.atomic import PathLike, write_files
from cvxbirl.proofs.writing import Proof, write

NAMED_ACTIONS = 3  # of a mixed policy, so that a mistake fits on a line


class Mistake(NamedTuple):
    """A state in which another action does better than the policy.

    Attributes:
        state: its index.
        action: the policy's; of a mixed policy's, the one that accounts for most of the gain.
        better: the action that does better.
        gain: what it wins if taken once, Q^π - V^π.
    """

    state: int
    action: int
    better: int
    gain: float


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """What `certify` proved.

    Attributes:
        verdict: "optimal", "near-optimal", "suboptimal" or "undecided".
        regret_lower: a bound on the regret, rounded down.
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
    _proof: Proof

    @needs_memory("saving the certificate", "states or transitions")
    def save(self, path: PathLike) -> None:
        """Write one JSON file that holds the model, the claim and its proof."""
        tolerance = self._proof.tolerance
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
        """The claim, by label and ready for JSON."""
        mdp, tolerance = self._proof.own.mdp, self._proof.tolerance
        return {
            "verdict": self.verdict,
            "regret_lower": self.regret_lower,
            "regret_upper": self.regret_upper if math.isfinite(self.regret_upper) else None,
            "witness": self.witness and [mdp.states[self.witness[0]], mdp.actions[self.witness[1]]],
            "radius": self.radius,
            "tolerance": None if tolerance is None else float(tolerance),
            "from_initial": self._proof.start is not None,
            "mistakes": [self._labelled(mistake) for mistake in self.mistakes],
        }

    def __repr__(self) -> str:
        claim = self.verdict, self.regret_lower, self.regret_upper, self.radius
        lines = [statement(*claim, from_initial=self._proof.start is not None)]
        for mistake in map(self._labelled, self.mistakes):
            lines.append(
                f'  In state "{mistake["state"]}", "{mistake["better"]}" gains '
                f"{mistake['gain']:.6g} over the policy's {_choice(mistake['policy'])}."
            )
        return "\n".join(lines)

    def _labelled(self, mistake: Mistake) -> dict[str, Any]:
        mdp, chances = self._proof.own.mdp, self._proof.policy[mistake.state].tolist()
        return {
            "state": mdp.states[mistake.state],
            "action": mdp.actions[mistake.action],
            "policy": {action: chance for action, chance in zip(mdp.actions, chances) if chance},
            "better": mdp.actions[mistake.better],
            "gain": mistake.gain,
        }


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
    verdict: str, lower: float, upper: float, radius: float | None, from_initial: bool
) -> str:
    """A verdict and its bounds on the regret, in words."""
    scope = "from the initial distribution" if from_initial else "in every state"
    if verdict == "optimal":
        text = f"optimal: the policy's regret is exactly 0 {scope}."
        if radius:
            move = _three_digits(radius, ROUND_FLOOR)
            text += f" It stays optimal if no reward moves by more than {move}."
        return text
    if verdict == "near-optimal":
        most = _three_digits(upper, ROUND_CEILING)
        return f"near-optimal: the policy's regret is at most {most} {scope}."
    scope = scope if from_initial else "in its worst state"
    return f"{verdict}: the policy's regret {scope} is between {lower:.9g} and {upper:.9g}."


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
