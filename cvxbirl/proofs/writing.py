"""The certificate file: the model, the claim and its proof. See docs/certificate-format.md."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TextIO

import numpy as np
import pandas as pd

from cvxbirl.numerics.arrays import Array, ranges, run_starts
from cvxbirl.proofs.evidence import Evidence, Part, Vector
from cvxbirl.proofs.exact import ExactRows, over_runs

VERSION = 2
FEW_STATES = 100  # up to here a vector is written out in full, which is easier to read
_BLOCK = 10_000  # states put in lowest terms at a time, to bound the memory
_compact = json.JSONEncoder(separators=(",", ":")).encode


def write(stream: TextIO, claim: dict[str, Any], proof: Evidence) -> None:
    """Write one JSON object, with the pairs last and a line for each state's.

    So neither the writer nor a reader need hold the whole model as text.
    """
    question = proof.question
    reading = question.reading
    uncertain = question.uncertain
    head = {
        "format": "cvxbirl-certificate",
        "version": VERSION,
        **claim,
        "discount": str(reading.stated.discount),
        "endless": reading.endless,
        "states": reading.mdp.states,
        "actions": reading.mdp.actions,
        "initial": None if question.start is None else list(map(str, question.start)),
        "start": list(map(str, question.initial)),
        "policy": policy_entries(reading.stated, question.policy),
        "within": uncertain and uncertain.arrival_entries(),
    }
    stream.write("{\n")
    for name, value in head.items():
        stream.write(f'"{name}": {_compact(value)},\n')
    parts = ((name, _part(part, reading.stated)) for name, part in proof.parts(claim))
    stream.write('"proof": {')
    _write_lines(stream, (f'"{name}": {_compact(part)}' for name, part in parts))
    stream.write('},\n"pairs": [')
    pairs = uncertain.pair_entries() if uncertain else pair_entries(reading.stated)
    _write_lines(stream, map(_compact, pairs))
    stream.write("]\n}\n")


def _write_lines(stream: TextIO, members: Iterable[str]) -> None:
    for at, member in enumerate(members):
        stream.write(("," if at else "") + "\n" + member)
    stream.write("\n")


def pair_entries(model: ExactRows, states: Array | None = None) -> Iterator[list[Any]]:
    """For each state, each pair's [action, reward, total, successors, weights] in lowest terms.

    Args:
        states: all of them, in another order than the model's.
    """
    counts = model.mdp.available.sum(axis=1)
    firsts = np.cumsum(counts) - counts
    order = np.arange(len(counts)) if states is None else states
    for begin in range(0, len(order), _BLOCK):
        block = order[begin : begin + _BLOCK]
        entries = _row_entries(model.select(ranges(firsts[block], counts[block])))
        yield from (list(islice(entries, count)) for count in counts[block].tolist())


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


def policy_entries(model: ExactRows, policy: Array, decimal: bool = False) -> list[list[str]]:
    """For each state, a whole weight for each of its pairs, in lowest terms."""
    firsts = run_starts(model.state)
    weights = over_runs(policy.ravel()[model.pairs], firsts, decimal)[0]
    counts = model.mdp.available.sum(axis=1)
    weights //= np.repeat(np.maximum(np.gcd.reduceat(weights, firsts), 1), counts[counts > 0])
    texts = map(str, weights)
    return [list(islice(texts, count)) for count in counts.tolist()]


def _part(part: Part, stated: ExactRows) -> Any:
    """A vector, or a policy. Where that takes the action stop, every weight is 0."""
    if isinstance(part, Vector):
        return _vector(part)
    return policy_entries(stated, part[:, : stated.mdp.n_actions])


def _vector(vector: Vector) -> dict[str, Any]:
    """Where many states share their numbers, each number is written once."""
    numerators, scale = vector
    classes, distinct = pd.factorize(numerators)
    entry: dict[str, Any] = {"denominator": f"{scale:x}"}
    if len(numerators) > max(FEW_STATES, 2 * len(distinct)):
        entry["classes"] = np.where(classes < 0, len(distinct), classes).tolist()
        numerators = np.append(distinct, np.full(int((classes < 0).any()), None))
    return entry | {"numerators": [None if n is None else f"{n:x}" for n in numerators]}
