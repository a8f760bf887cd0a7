"""`verify`: check a certificate file, and that it is about a given problem."""

import gc
import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from cvxbirl import checker
from cvxbirl.errors import InputError, InvalidCertificateError
from cvxbirl.files.atomic import PathLike
from cvxbirl.files.folder import load
from cvxbirl.model.problem import Problem
from cvxbirl.proofs.certificate import pair_entries, policy_entries, statement
from cvxbirl.proofs.exact import Rows, exact_start


@dataclass(frozen=True, repr=False)
class Claim:
    """What a valid certificate proves."""

    verdict: str
    regret_lower: float
    regret_upper: float
    witness: tuple[int, int] | None
    radius: float | None
    tolerance: float | None
    from_initial: bool
    witness_labels: tuple[str, str] | None
    matches: tuple[str, ...]  # the parts of the given problem that it was compared with

    def __repr__(self) -> str:
        lines = [statement(self, self.from_initial)]
        if self.witness_labels:
            lines.append(
                '  In state "{}", "{}" does better than the policy.'.format(*self.witness_labels)
            )
        if self.matches:
            lines.append(f"It is about the given problem's {', '.join(self.matches)}.")
        return "\n".join(lines)


def verify(path: PathLike, problem: Problem | PathLike | None = None) -> Claim:
    """The claim that a certificate file proves. Raises `InvalidCertificateError` if it does not.

    With a problem or its folder, the certificate must also be about that model, and about its
    reward and policy if it has them.
    """
    collecting = gc.isenabled()
    gc.disable()  # the file is millions of small lists with no cycle, scanned again and again
    try:
        file = checker.check_file(Path(path))
    except checker.Invalid as error:
        raise InvalidCertificateError(f"{path} does not prove its claim: {error}.") from None
    except checker.Unreadable as error:
        raise InputError(
            f"{path} is not a readable certificate ({error}). Certify again."
        ) from None
    finally:
        if collecting:
            gc.enable()
    matches: list[str] = []
    if problem is not None:
        matches = _compare(file, problem if isinstance(problem, Problem) else load(problem), path)
    lower, upper, tolerance, radius = (_float(file[name]) for name in checker.CLAIM[1:5])
    witness = file["witness"] and tuple(file["witness"])
    return Claim(
        file["verdict"],
        lower or 0.0,
        math.inf if upper is None else upper,
        witness,
        radius,
        tolerance,
        file["initial"] is not None,
        witness and (file["states"][witness[0]], file["actions"][witness[1]]),
        tuple(matches),
    )


def _float(text: str | None) -> float | None:
    limit = Fraction(10**308)
    return None if text is None else float(max(min(Fraction(text), limit), -limit))


def _compare(file: dict[str, Any], problem: Problem, path: PathLike) -> list[str]:
    """By label, so that the order of states and actions does not matter."""

    def require(same: bool, part: str) -> None:
        if not same:
            raise InvalidCertificateError(
                f"{path} is a valid proof, but about another problem: {part} differs."
            )

    mdp = problem.mdp
    require(Fraction(file["discount"]) == Fraction(repr(mdp.discount)), "the discount")
    require(set(file["states"]) == set(mdp.states), "the set of states")
    model = Rows(mdp, np.zeros(mdp.shape) if problem.reward is None else problem.reward)
    policy = policy_entries(model, mdp.uniform_policy if problem.policy is None else problem.policy)
    place = {label: state for state, label in enumerate(file["states"])}
    parts = [
        "model",
        *(name for name in ("reward", "policy") if getattr(problem, name) is not None),
    ]
    for label, entries, weights in zip(mdp.states, pair_entries(model), policy):
        ours = _state(entries, weights, mdp.states, mdp.actions)
        theirs = _state(
            file["pairs"][place[label]],
            file["policy"][place[label]],
            file["states"],
            file["actions"],
        )
        for part in parts:
            require(ours[part] == theirs[part], f'the {part} at state "{label}"')
    if file["initial"] is not None:
        start = exact_start(mdp)
        require(
            _lowest(mdp.states, start) == _lowest(file["states"], file["initial"]),
            "the initial distribution",
        )
    return parts


def _state(entries: list[Any], policy: list[str], states: Any, actions: Any) -> dict[str, Any]:
    names = [actions[entry[0]] for entry in entries]
    return {
        "model": {
            name: _lowest([states[t] for t in entry[3]], entry[4])
            for name, entry in zip(names, entries)
        },
        "reward": {name: checker.number(entry[1]) for name, entry in zip(names, entries)},
        "policy": _lowest(names, policy),
    }


def _lowest(labels: Iterable[str], weights: Iterable[Any]) -> dict[str, int]:
    counts = list(map(int, weights))
    divisor = math.gcd(*counts)
    return {label: count // divisor for label, count in zip(labels, counts) if count}
