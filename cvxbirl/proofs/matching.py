"""Whether a valid certificate is about a given problem. Labels are compared, so order is free."""

import math
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from cvxbirl import checker
from cvxbirl.errors import InvalidCertificateError
from cvxbirl.files.atomic import PathLike
from cvxbirl.model.problem import Problem
from cvxbirl.proofs.exact import ExactRows, exact_start
from cvxbirl.proofs.intervals import Intervals
from cvxbirl.proofs.uncertain import UncertainRows
from cvxbirl.proofs.writing import pair_entries, policy_entries


def compare(file: dict[str, Any], problem: Problem, path: PathLike) -> list[str]:
    """The parts of the problem that were compared. Raises InvalidCertificateError if one differs.

    A proof within intervals is about a problem whose model and reward lie in them, or whose counts
    give them.
    """
    parts = ["model"]
    parts += [name for name in ("reward", "policy") if getattr(problem, name) is not None]
    for difference in _differences(file, problem, parts):
        raise InvalidCertificateError(
            f"{path} is a valid proof, but about another problem: {difference} differs."
        )
    return parts


def _differences(file: dict[str, Any], problem: Problem, parts: list[str]) -> Iterator[str]:
    mdp = problem.mdp
    decimal = file["version"] == 1  # it read each float as its shortest decimal
    reward = np.zeros(mdp.shape) if problem.reward is None else problem.reward
    model = ExactRows(mdp, reward, decimal)
    if Fraction(file["discount"]) != model.discount:
        yield "the discount"
    if mdp.discount == 1 and mdp.endless not in (None, file["endless"]):
        yield f'endless, which it takes as "{file["endless"]}",'
    states = file["states"]
    if set(states) != set(mdp.states):
        yield "the set of states"
    given = mdp.uniform_policy if problem.policy is None else problem.policy
    policy = policy_entries(model, given, decimal)
    place = {label: at for at, label in enumerate(mdp.states)}
    order = np.array([place[label] for label in states])
    intervals = file["within"] and _Within(file, problem)
    for at, (theirs, ours) in enumerate(zip(file["pairs"], pair_entries(model, order))):
        taken = _shares([mdp.actions[entry[0]] for entry in ours], policy[order[at]])
        claimed = _shares([file["actions"][entry[0]] for entry in theirs], file["policy"][at])
        pairs = _by_label(ours, mdp.states, mdp.actions)
        if intervals:
            same = intervals.hold(states[at], theirs, pairs)
        else:
            stated = _by_label(theirs, states, file["actions"])
            same = {part: pairs[part] == stated[part] for part in pairs}
        same["policy"] = taken == claimed
        yield from (f'the {part} at state "{states[at]}"' for part in parts if not same[part])
    # Values are from the start in any case, but a problem may leave the start unsaid.
    has_start = file["initial"] is not None or (file["version"] > 1 and mdp.initial is not None)
    start = _shares(mdp.states, exact_start(mdp, decimal))
    if has_start and start != _shares(states, file["start"]):
        yield "the initial distribution"


def _by_label(entries: list[Any], states: Sequence[str], actions: Sequence[str]) -> dict[str, Any]:
    """One state's moves and rewards, in a form that is equal if their meaning is."""
    moves = {}
    rewards = {}
    for action, reward, _, successors, weights in entries:
        moves[actions[action]] = _shares([states[t] for t in successors], weights)
        rewards[actions[action]] = checker.number(reward)
    return {"model": moves, "reward": rewards}


def _shares(labels: Iterable[str], weights: Iterable[str | int]) -> dict[str, int]:
    """The positive weights by label, in lowest terms."""
    counts = list(map(int, weights))
    divisor = math.gcd(*counts)
    return {label: count // divisor for label, count in zip(labels, counts) if count}


class _Within:
    """A certificate's intervals, beside a problem."""

    # A reward on moves reaches a problem as its mean in floats, which may be off by this share.
    ROUNDING = Fraction(1, 10**14)

    def __init__(self, file: dict[str, Any], problem: Problem) -> None:
        self.file = file
        self.discount = Fraction(file["discount"])
        self.arrival = {
            file["states"][state]: tuple(map(Fraction, bounds))
            for state, *bounds in file["within"]["arrival"]
        }
        mdp = problem.mdp
        self.counted = {}  # an estimate need not lie within the intervals of its own counts
        if isinstance(intervals := Intervals.of_estimate(mdp), Intervals):
            entries = UncertainRows(mdp, np.zeros(mdp.shape), intervals).pair_entries()
            for label, pairs in zip(mdp.states, entries):
                self.counted[label] = _chances(_moves(pairs, mdp.states, mdp.actions))

    def hold(self, state: str, entries: list[Any], pairs: dict[str, Any]) -> dict[str, bool]:
        """Whether they hold one state's model, and its rewards."""
        moves = _moves(entries, self.file["states"], self.file["actions"])
        if moves.keys() != pairs["model"].keys():
            return {"model": False, "reward": False}
        inside = []
        paid = []
        for action, weights in pairs["model"].items():
            total = sum(weights.values())
            chances = {label: Fraction(weight, total) for label, weight in weights.items()}
            inside.append(_contains(moves[action], chances))
            paid.append(self._pays(moves[action], chances, pairs["reward"][action]))
        return {
            "model": all(inside) or self.counted.get(state) == _chances(moves),
            "reward": all(paid),
        }

    def _pays(self, moves: "_Moves", chances: dict[str, Fraction], reward: Fraction) -> bool:
        """Whether a pair's mean reward under these chances can be this one."""
        least = most = size = Fraction(0)
        for label, chance in chances.items():
            move = moves.get(label) or moves.get(None)
            if move is None:
                return False
            arrival = self.arrival.get(label, (0, 0))
            least += chance * (move.least_reward + self.discount * arrival[0])
            most += chance * (move.most_reward + self.discount * arrival[1])
            size = max(size, abs(move.least_reward), abs(move.most_reward))
        return least - self.ROUNDING * size <= reward <= most + self.ROUNDING * size


_Moves = dict[str | None, checker.Move]  # a pair's, by their successors' labels


def _moves(entries: list[Any], states: Sequence[str], actions: Sequence[str]) -> dict[str, _Moves]:
    return {
        actions[action]: {
            None if at is None else states[at]: checker.Move(at, *map(checker.number, texts))
            for at, *texts in moves
        }
        for action, moves in entries
    }


def _chances(pairs: dict[str, _Moves]) -> dict[Any, tuple[Fraction, Fraction]]:
    return {
        (action, label): (move.low, move.high)
        for action, moves in pairs.items()
        for label, move in moves.items()
    }


def _contains(moves: _Moves, chances: dict[str, Fraction]) -> bool:
    """Whether a pair's intervals allow these chances."""
    listed = {label: move for label, move in moves.items() if label is not None}
    if any(chances.get(label, 0) < move.low for label, move in listed.items()):
        return False
    room = {label: move.high for label, move in listed.items()}
    excesses = (chance - room.get(label, 0) for label, chance in chances.items())
    beyond = sum(excess for excess in excesses if excess > 0)
    return beyond <= (moves[None].high if None in moves else 0)
