"""The certificate file: the model, the claim and its proof. See docs/certificate-format.md."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any, TextIO

import numpy as np

from cvxbirl.numerics.arrays import Array
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.exact import Rows, decimals
from cvxbirl.proofs.regret import Regret

VERSION = 1
_compact = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(eq=False)
class Proof:
    """What the prover was asked, and what it found."""

    own: Bracket  # the policy's values; with `start`, those of its completion
    policy: Array  # as given
    start: Array | None  # whole numbers, if regret is measured from the initial distribution
    tolerance: Fraction | None
    exact: tuple[Array, int] | None = None  # the values that decided ties, and their scale
    regret: Regret | None = None  # unless the policy is optimal
    size: Bracket | None = None  # if every gain is rounding error


def write(stream: TextIO, claim: dict[str, Any], proof: Proof) -> None:
    """Write one JSON object, a state at a time so that the model is never all held as text."""
    model = proof.own.policy.model
    head = {
        "format": "cvxbirl-certificate",
        "version": VERSION,
        **claim,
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
    stream.write(f'\n],\n"proof": {_compact(_parts(claim, proof))}\n}}\n')


def _parts(claim: dict[str, Any], proof: Proof) -> dict[str, Any]:
    """Those parts of the proof that the claim needs."""
    own, regret, model = proof.own, proof.regret, proof.own.policy.model
    parts: dict[str, Any] = {
        "low": _vector(own.low, own.scale),
        "high": _vector(own.high, own.scale),
    }
    if proof.start is not None:
        parts["completion"] = policy_entries(model, own.policy.given)
    if proof.exact:
        parts["exact"] = _vector(*proof.exact)
    if claim["radius"] and model.discount == 1:
        parts["steps"] = _vector(own.steps, 1)
    if regret and regret.ceiling is not None:
        parts["ceiling"] = _vector(regret.ceiling, regret.rival.scale)
    if regret and float(claim["regret_lower"]) > 0:
        parts["rival"] = policy_entries(model, regret.rival.policy.given)
        parts["floor"] = _vector(regret.rival.low, regret.rival.scale)
    if proof.size:
        parts["size"] = _vector(proof.size.low, proof.size.scale)
    return parts


def pair_entries(model: Rows) -> Iterator[list[Any]]:
    """For each state, each pair's [action, reward, total, successors, weights] in lowest terms."""
    entries = _row_entries(model)
    return (list(islice(entries, count)) for count in model.mdp.available.sum(axis=1).tolist())


def _row_entries(model: Rows) -> Iterator[list[Any]]:
    starts, actions = model.starts.tolist(), (model.pairs % model.mdp.n_actions).tolist()
    divisors = np.gcd.reduceat(model.weights, model.starts[:-1])
    common = np.gcd(model.paid, model.denominators)
    tops, bottoms = model.paid // common, model.denominators // common
    for row, divisor in enumerate(divisors):
        moves = slice(starts[row], starts[row + 1])
        yield [
            actions[row],
            f"{tops[row]}/{bottoms[row]}".removesuffix("/1"),
            str(model.total[row] // divisor),
            model.successors[moves].tolist(),
            [str(weight // divisor) for weight in model.weights[moves]],
        ]


def policy_entries(model: Rows, policy: Array) -> list[list[str]]:
    """For each state, a whole weight for each of its pairs, in lowest terms."""
    weights, counts = decimals(policy.ravel()[model.pairs])[0], model.mdp.available.sum(axis=1)
    starts = np.cumsum(counts) - counts
    weights //= np.repeat(np.gcd.reduceat(weights, starts[counts > 0]), counts[counts > 0])
    texts = map(str, weights)
    return [list(islice(texts, count)) for count in counts.tolist()]


def _vector(numerators: Array, scale: int) -> dict[str, Any]:
    return {
        "denominator": f"{scale:x}",
        "numerators": [None if n is None else f"{n:x}" for n in numerators],
    }
