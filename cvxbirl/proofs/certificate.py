"""A verdict with its proof, and the file that holds both. docs/certificates.md gives the format."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from cvxbirl.files.atomic import PathLike, write_files
from cvxbirl.numerics.arrays import Array
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.exact import Rows, decimals
from cvxbirl.proofs.regret import Regret

VERSION = 1


class Mistake(NamedTuple):
    state: int
    action: int  # the policy's likeliest
    better: int
    gain: float  # Q^π - V^π of the better action


@dataclass(eq=False)
class Proof:
    """What the prover found, from which the file is written."""

    own: Bracket
    policy: Array
    start: Array | None
    tolerance: Fraction | None
    optimal: bool = False
    strict: bool = False
    exact: tuple[Array, int] | None = None
    regret: Regret | None = None
    size: Bracket | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """What `certify` proved. The bounds are rounded outwards."""

    verdict: str
    regret_lower: float
    regret_upper: float  # infinite if no bound is proved
    witness: tuple[int, int] | None  # the state and action with the largest gain
    radius: (
        float | None
    )  # how far all rewards may move, twins together, with the policy still optimal
    mistakes: tuple[Mistake, ...]  # the worst decisions, up to ten
    _proof: Proof

    def save(self, path: PathLike) -> None:
        """Write one JSON file that holds the model, the claim and its proof."""
        write_files({Path(path): self._write})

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
            "mistakes": [
                {
                    "state": mdp.states[s],
                    "action": mdp.actions[a],
                    "better": mdp.actions[b],
                    "gain": gain,
                }
                for s, a, b, gain in self.mistakes
            ],
        }

    def __repr__(self) -> str:
        summary = self.summary()
        lines = [statement(self, summary["from_initial"])]
        wording = '  In state "{state}", "{better}" gains {gain:.6g} over the policy\'s "{action}".'
        lines += [wording.format(**mistake) for mistake in summary["mistakes"]]
        return "\n".join(lines)

    def _write(self, stream: TextIO) -> None:
        proof, model = self._proof, self._proof.own.policy.model
        head = {
            "format": "cvxbirl-certificate",
            "version": VERSION,
            "verdict": self.verdict,
            "regret_lower": repr(self.regret_lower),
            "regret_upper": repr(self.regret_upper) if math.isfinite(self.regret_upper) else None,
            "tolerance": None if proof.tolerance is None else str(proof.tolerance),
            "radius": self.radius and repr(self.radius),
            "witness": self.witness,
            "discount": str(model.discount),
            "states": model.mdp.states,
            "actions": model.mdp.actions,
            "initial": None if proof.start is None else list(map(str, proof.start)),
            "policy": policy_entries(model, proof.policy),
        }
        stream.write("{\n")
        for name, value in head.items():
            stream.write(f'"{name}": {_compact(value)},\n')
        stream.write('"pairs": [')
        for state, entries in enumerate(pair_entries(model)):
            stream.write(("," if state else "") + "\n" + _compact(entries))
        stream.write(f'\n],\n"proof": {_compact(self._evidence())}\n}}\n')

    def _evidence(self) -> dict[str, Any]:
        proof, own, regret = self._proof, self._proof.own, self._proof.regret
        model = own.policy.model
        evidence: dict[str, Any] = {
            "low": _vector(own.low, own.scale),
            "high": _vector(own.high, own.scale),
        }
        if proof.start is not None:
            evidence["completion"] = policy_entries(model, own.policy.given)
        if proof.optimal and proof.exact:
            evidence["exact"] = _vector(*proof.exact)
        if self.radius and model.discount == 1:
            evidence["steps"] = _vector(own.steps, 1)
        if regret and regret.ceiling is not None:
            evidence["ceiling"] = _vector(regret.ceiling, regret.rival.scale)
        if regret and self.regret_lower > 0:
            evidence["rival"] = policy_entries(model, regret.rival.policy.given)
            evidence["floor"] = _vector(regret.rival.low, regret.rival.scale)
        if proof.size:
            evidence["size"] = _vector(proof.size.low, proof.size.scale)
        return evidence


def statement(claim: Any, from_initial: bool) -> str:
    """A verdict and its bounds, in words."""
    scope = "from the initial distribution" if from_initial else "in every state"
    if claim.verdict == "optimal":
        radius = (
            f" It stays optimal if no reward moves by more than {claim.radius:.3g}."
            if claim.radius
            else ""
        )
        return f"optimal: the policy's regret is exactly 0 {scope}.{radius}"
    if claim.verdict == "near-optimal":
        return f"near-optimal: the policy's regret is at most {claim.regret_upper:.3g} {scope}."
    scope = scope if from_initial else "in its worst state"
    return (
        f"{claim.verdict}: the policy's regret {scope} is between {claim.regret_lower:.9g} and "
        f"{claim.regret_upper:.9g}."
    )


def outward(bound: Fraction | None, side: int) -> float:
    """A float on the given side of the bound, whether read in binary or as its shortest decimal."""
    if bound is None:
        return math.inf
    result = float(bound)
    while side * (Fraction(result) - bound) < 0 or side * (Fraction(repr(result)) - bound) < 0:
        result = math.nextafter(result, side * math.inf)
    return result


def pair_entries(model: Rows) -> Iterator[list[Any]]:
    """For each state, each pair's [action, reward, total, successors, weights] in lowest terms."""
    divisor = np.gcd.reduceat(model.weights, model.starts[:-1])
    bottom = model.total * (model.unit * model.discount.denominator)
    common = np.gcd(model.paid, bottom)
    rewards = (
        f"{top}/{under}".removesuffix("/1")
        for top, under in zip(model.paid // common, bottom // common)
    )
    starts, actions = model.starts.tolist(), (model.pairs % model.mdp.n_actions).tolist()
    rows = (
        [
            actions[row],
            reward,
            str(model.total[row] // divisor[row]),
            model.successors[starts[row] : starts[row + 1]].tolist(),
            [
                str(weight // divisor[row])
                for weight in model.weights[starts[row] : starts[row + 1]]
            ],
        ]
        for row, reward in enumerate(rewards)
    )
    return (
        [next(rows) for _ in range(count)] for count in model.mdp.available.sum(axis=1).tolist()
    )


def policy_entries(model: Rows, policy: Array) -> list[list[str]]:
    """For each state, a whole weight for each of its pairs, in lowest terms."""
    weights, counts = decimals(policy.ravel()[model.pairs])[0], model.mdp.available.sum(axis=1)
    starts = np.cumsum(counts) - counts
    weights //= np.repeat(np.gcd.reduceat(weights, starts[counts > 0]), counts[counts > 0])
    texts = list(map(str, weights))
    return [texts[start : start + count] for start, count in zip(starts.tolist(), counts.tolist())]


def _vector(numerators: Array, scale: int) -> dict[str, Any]:
    return {
        "denominator": f"{scale:x}",
        "numerators": [None if n is None else f"{n:x}" for n in numerators],
    }


_compact = json.JSONEncoder(separators=(",", ":")).encode
