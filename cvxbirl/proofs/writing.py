"""The certificate file: the model, the claim and its proof. See docs/certificate-format.md."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.exact import ExactRows, decimals
from cvxbirl.proofs.optimality import Rounding
from cvxbirl.proofs.reading import Reading
from cvxbirl.proofs.regret import Regret

VERSION = 2
_compact = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True, eq=False)
class Question:
    """What the prover was asked."""

    reading: Reading
    policy: Array  # as given
    start: Array | None  # whole numbers, if regret is measured from the initial distribution
    tolerance: Fraction | None

    def entries(self, policy: Array) -> list[list[str]]:
        """A policy as the file holds it. Where it takes the action stop, every weight is 0."""
        return policy_entries(self.reading.stated, policy[:, : self.reading.mdp.n_actions])


@dataclass(eq=False)
class ProvedBounds:
    """What the prover found about a policy whose values are finite."""

    question: Question
    own: Bracket  # the policy's values; with `start`, those of its completion
    exact: tuple[Array, int] | None = None  # the values that decided ties, and their scale
    regret: Regret | None = None  # unless the policy is optimal
    rounding: Rounding | None = None  # if every gain is rounding error

    def parts(self, claim: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Those that the claim needs, by name."""
        own = self.own
        regret = self.regret
        undiscounted = self.own.mdp.discount == 1
        yield "low", _vector(own.low, own.scale)
        yield "high", _vector(own.high, own.scale)
        if self.question.start is not None:
            yield "completion", self.question.entries(own.policy.given)
        if self.exact:
            yield "exact", _vector(*self.exact)
        if claim["radius"] and undiscounted:
            yield "steps", _vector(own.steps, 1)
        if regret and regret.ceiling is not None:
            yield "ceiling", _vector(regret.ceiling, regret.rival.scale)
        if regret and float(claim["regret_lower"]) > 0:
            yield "rival", self.question.entries(regret.rival.policy.given)
            yield "floor", _vector(regret.rival.low, regret.rival.scale)
        if self.rounding and claim["verdict"] == "near-optimal":
            yield "size", _vector(self.rounding.size.low, self.rounding.size.scale)
            if undiscounted:
                duration = self.rounding.duration
                yield "duration", _vector(duration.low, duration.scale)


@dataclass(frozen=True, eq=False)
class Stuck:
    """The proof that a policy which gets stuck loses without limit: a rival that does not."""

    question: Question
    rival: Array

    def parts(self, claim: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        yield "rival", self.question.entries(self.rival)


def write(stream: TextIO, claim: dict[str, Any], proof: ProvedBounds | Stuck) -> None:
    """Write one JSON object, with the pairs last and a line for each state's.

    So neither the writer nor a reader need hold the whole model as text.
    """
    question = proof.question
    reading = question.reading
    head = {
        "format": "cvxbirl-certificate",
        "version": VERSION,
        **claim,
        "discount": str(reading.stated.discount),
        "endless": reading.endless,
        "states": reading.mdp.states,
        "actions": reading.mdp.actions,
        "initial": None if question.start is None else list(map(str, question.start)),
        "policy": question.entries(question.policy),
    }
    stream.write("{\n")
    for name, value in head.items():
        stream.write(f'"{name}": {_compact(value)},\n')
    parts = chain(proof.parts(claim), _loop_parts(reading))
    stream.write('"proof": {')
    _write_lines(stream, (f'"{name}": {_compact(part)}' for name, part in parts))
    stream.write('},\n"pairs": [')
    _write_lines(stream, map(_compact, pair_entries(reading.stated)))
    stream.write("]\n}\n")


def _write_lines(stream: TextIO, members: Iterable[str]) -> None:
    for at, member in enumerate(members):
        stream.write(("," if at else "") + "\n" + member)
    stream.write("\n")


def _loop_parts(reading: Reading) -> Iterator[tuple[str, Any]]:
    if reading.loops:
        yield "rank", _vector(reading.loops.rank, 1)
        yield "potential", _vector(*reading.loops.potential)


def pair_entries(model: ExactRows) -> Iterator[list[Any]]:
    """For each state, each pair's [action, reward, total, successors, weights] in lowest terms."""
    entries = _row_entries(model)
    return (list(islice(entries, count)) for count in model.mdp.available.sum(axis=1).tolist())


def _row_entries(model: ExactRows) -> Iterator[list[Any]]:
    starts = model.starts.tolist()
    actions = (model.pairs % model.mdp.n_actions).tolist()
    divisors = np.gcd.reduceat(model.weights, model.starts[:-1])
    common = np.gcd(model.paid, model.denominators)
    tops = model.paid // common
    bottoms = model.denominators // common
    for row, divisor in enumerate(divisors):
        moves = slice(starts[row], starts[row + 1])
        yield [
            actions[row],
            f"{tops[row]}/{bottoms[row]}".removesuffix("/1"),
            str(model.total[row] // divisor),
            model.successors[moves].tolist(),
            [str(weight // divisor) for weight in model.weights[moves]],
        ]


def policy_entries(model: ExactRows, policy: Array) -> list[list[str]]:
    """For each state, a whole weight for each of its pairs, in lowest terms."""
    weights = decimals(policy.ravel()[model.pairs])[0]
    counts = model.mdp.available.sum(axis=1)
    starts = np.cumsum(counts) - counts
    divisors = np.maximum(np.gcd.reduceat(weights, starts[counts > 0]), 1)
    weights //= np.repeat(divisors, counts[counts > 0])
    texts = map(str, weights)
    return [list(islice(texts, count)) for count in counts.tolist()]


def _vector(numerators: Array, scale: int) -> dict[str, Any]:
    return {
        "denominator": f"{scale:x}",
        "numerators": [None if n is None else f"{n:x}" for n in numerators],
    }
