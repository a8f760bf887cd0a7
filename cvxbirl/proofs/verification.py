"""`verify`: check a certificate file, and that it is about a given problem."""

import gc
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from cvxbirl import checker
from cvxbirl.errors import InputError, InvalidCertificateError, needs_memory
from cvxbirl.files.atomic import PathLike
from cvxbirl.files.folder import load
from cvxbirl.model.problem import Problem
from cvxbirl.proofs.certificate import statement
from cvxbirl.proofs.exact import ExactRows, exact_start
from cvxbirl.proofs.writing import pair_entries, policy_entries


@dataclass(frozen=True, repr=False)
class Claim:
    """What a valid certificate proves.

    `verdict`, `regret_lower`, `regret_upper`, `witness`, `radius` and `endless` are as on a
    `Certificate`.

    Attributes:
        tolerance: the regret that was accepted as near-optimal, if one was given.
        from_initial: whether the regret is measured from the initial distribution.
        witness_labels: the witness's state and action, by label.
    """

    verdict: str
    regret_lower: float
    regret_upper: float
    witness: tuple[int, int] | None
    radius: float | None
    tolerance: float | None
    from_initial: bool
    endless: str | None
    witness_labels: tuple[str, str] | None
    matches: tuple[str, ...]  # the parts of the given problem that it was compared with

    def __repr__(self) -> str:
        bounds = self.regret_lower, self.regret_upper
        lines = [statement(self.verdict, *bounds, self.radius, self.from_initial, self.endless)]
        if self.witness_labels:
            state, action = self.witness_labels
            better = f'"{action}"'
            if self.endless == "allowed" or math.isinf(self.regret_lower):
                better = f"a policy that takes {better}"  # taken only once, it may gain nothing
            lines.append(f'  In state "{state}", {better} does better than the policy.')
        if self.matches:
            lines.append(f"It is about the given problem's {', '.join(self.matches)}.")
        return "\n".join(lines)


@needs_memory("verifying the certificate", "states or transitions")
def verify(path: PathLike, problem: Problem | PathLike | None = None) -> Claim:
    """Check a certificate file in exact arithmetic, trusting nothing that the prover computed.

    Args:
        path: a file written by `Certificate.save`.
        problem: a problem or its folder. The certificate must then be about that model, and
            about its reward, its policy and its model's `endless` if it has them.

    Returns:
        The claim that the file proves.

    Raises:
        InvalidCertificateError: if the proof fails, or is about another problem.
    """
    file = _checked(path)
    matches = []
    if problem is not None:
        matches = _compare(file, problem if isinstance(problem, Problem) else load(problem), path)
    witness = file["witness"] and tuple(file["witness"])
    upper = _float(file["regret_upper"])
    return Claim(
        verdict=file["verdict"],
        regret_lower=_float(file["regret_lower"]) or 0.0,
        regret_upper=math.inf if upper is None else upper,
        witness=witness,
        radius=_float(file["radius"]),
        tolerance=_float(file["tolerance"]),
        from_initial=file["initial"] is not None,
        endless=file["endless"],
        witness_labels=witness and (file["states"][witness[0]], file["actions"][witness[1]]),
        matches=tuple(matches),
    )


def _checked(path: PathLike) -> dict[str, Any]:
    """The file's contents, once the checker has accepted them."""
    collecting = gc.isenabled()
    gc.disable()  # the file is millions of small lists with no cycle, scanned again and again
    try:
        return checker.check_file(Path(path))
    except checker.Invalid as error:
        raise InvalidCertificateError(f"{path} does not prove its claim: {error}.") from None
    except checker.Unreadable as error:
        message = f"{path} is not a readable certificate ({error}). Certify again."
        raise InputError(message) from None
    finally:
        if collecting:
            gc.enable()


def _float(text: str | None) -> float | None:
    if text == checker.INFINITE:
        return math.inf
    largest = Fraction(10**308)  # the file allows numbers that no float can hold
    return None if text is None else float(max(min(Fraction(text), largest), -largest))


def _compare(file: dict[str, Any], problem: Problem, path: PathLike) -> list[str]:
    """The parts of the problem that were compared: by label, so that order does not matter."""

    def require(same: bool, part: str) -> None:
        if not same:
            raise InvalidCertificateError(
                f"{path} is a valid proof, but about another problem: {part} differs."
            )

    mdp = problem.mdp
    states = file["states"]
    actions = file["actions"]
    require(Fraction(file["discount"]) == Fraction(repr(mdp.discount)), "the discount")
    if mdp.discount == 1 and mdp.endless:
        require(file["endless"] == mdp.endless, f'endless, which it takes as "{file["endless"]}",')
    require(set(states) == set(mdp.states), "the set of states")
    model = ExactRows(mdp, np.zeros(mdp.shape) if problem.reward is None else problem.reward)
    policy = policy_entries(model, mdp.uniform_policy if problem.policy is None else problem.policy)
    place = {label: at for at, label in enumerate(states)}
    parts = ["model"] + [
        name for name in ("reward", "policy") if getattr(problem, name) is not None
    ]
    for label, entries, weights in zip(mdp.states, pair_entries(model), policy):
        at = place[label]
        ours = _by_label(entries, weights, mdp.states, mdp.actions)
        theirs = _by_label(file["pairs"][at], file["policy"][at], states, actions)
        for part in parts:
            require(ours[part] == theirs[part], f'the {part} at state "{label}"')
    if file["initial"] is not None:
        start = _lowest_terms(mdp.states, exact_start(mdp))
        require(start == _lowest_terms(states, file["initial"]), "the initial distribution")
    return parts


def _by_label(
    entries: list[Any], policy: list[str], states: Sequence[str], actions: Sequence[str]
) -> dict[str, Any]:
    """One state's moves, rewards and policy, in a form that is equal if their meaning is."""
    moves = {}
    rewards = {}
    for action, reward, _, successors, weights in entries:
        moves[actions[action]] = _lowest_terms([states[t] for t in successors], weights)
        rewards[actions[action]] = checker.number(reward)
    return {"model": moves, "reward": rewards, "policy": _lowest_terms(moves, policy)}


def _lowest_terms(labels: Iterable[str], weights: Iterable[str | int]) -> dict[str, int]:
    counts = list(map(int, weights))
    divisor = math.gcd(*counts)
    return {label: count // divisor for label, count in zip(labels, counts) if count}
