"""Check a cvxbirl certificate, with the standard library alone: python checker.py FILE

Exit status: 0 for a valid proof, 1 for an invalid one, 2 for a file that cannot be read.

A vector x that is 0 at terminal states lies below V^π if x <= R^π + γT^π x, and above it if
x >= R^π + γT^π x; it lies above V* if that holds for every action. (At discount 1, π must end.)
Each claim follows from such vectors, and all arithmetic is exact.
"""

import json
import math
import re
import sys
from fractions import Fraction
from functools import lru_cache
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

MAX_BYTES = 4 * 2**30
NUMBER = re.compile(r"-?[0-9]{1,1200}(/[0-9]{1,1200}|(\.[0-9]{1,400})?(e[-+]?[0-3]?[0-9]{1,2})?)")
HEX = re.compile(r"-?[0-9a-f]{1,100000}")
CLAIM = ("verdict", "regret_lower", "regret_upper", "tolerance", "radius", "witness")


class Invalid(Exception):
    """The file was read, but does not prove its claim."""


class Unreadable(Exception):
    """The file is not a certificate."""


class Proof(dict[str, Any]):
    def __missing__(self, part: str) -> None:
        raise Invalid(f"the claim needs a part of the proof that is missing: {part}")


class Row(NamedTuple):
    reward: Fraction
    total: int
    successors: list[int]
    weights: tuple[int, ...]


class Vector(NamedTuple):
    denominator: int
    numerators: list[Any]


def require(condition: object, message: str) -> None:
    if not condition:
        raise Invalid(message)


def typed(value: Any, kind: Any, pattern: re.Pattern[str] | None = None) -> Any:
    if (pattern and not pattern.fullmatch(value)) or type(value) is not kind:
        raise ValueError(f"a malformed or oversized entry where a {kind.__name__} belongs")
    return value


@lru_cache(maxsize=4096)
def number(text: str) -> Fraction:
    return Fraction(typed(text, str, NUMBER))


@lru_cache(maxsize=4096)
def counts(*texts: str) -> tuple[int, ...]:
    require(all(typed(text, str, NUMBER).isdigit() for text in texts), "a weight is not a count")
    return tuple(map(int, texts))


class Model:
    def __init__(self, file: dict[str, Any]) -> None:
        self.discount, self.size = number(file["discount"]), len(typed(file["states"], list))
        require(0 <= self.discount <= 1, "the discount is not between 0 and 1")
        for labels in (file["states"], typed(file["actions"], list)):
            require(len({typed(x, str) for x in labels}) == len(labels) > 0, "labels repeat")
        require(len(typed(file["pairs"], list)) == self.size, "states and pairs differ in length")
        self.rows: list[dict[int, Row]] = [{} for _ in range(self.size)]
        for rows, entries in zip(self.rows, file["pairs"]):
            for action, reward, total, successors, weights in typed(entries, list):
                row = Row(
                    number(reward), counts(total)[0], successors, counts(*typed(weights, list))
                )
                new = 0 <= typed(action, int) < len(file["actions"]) and action not in rows
                require(new, "an action is unknown or repeated")
                require(
                    sum(row.weights) == row.total and all(row.weights), "a row does not sum to 1"
                )
                known = {
                    t for t in typed(successors, list) if type(t) is int and 0 <= t < self.size
                }
                require(len(known) == len(successors) == len(weights) > 0, "a successor is wrong")
                rows[action] = row

    def chain(self, policy: list[Any]) -> list[Row | None]:
        """One row for each state: its actions' rows mixed by the policy; None if it is terminal."""
        require(len(typed(policy, list)) == self.size, "a policy has the wrong length")
        chain: list[Row | None] = []
        for rows, weights in zip(self.rows, policy):
            shares = counts(*typed(weights, list))
            require(
                len(shares) == len(rows) and any(shares) == bool(rows), "a policy is incomplete"
            )
            taken = [(share, row) for share, row in zip(shares, rows.values()) if share]
            chain.append(None if not taken else taken[0][1] if len(taken) == 1 else blend(taken))
        return chain

    def require_ending(self, chain: list[Row | None]) -> None:
        if self.discount == 1:
            sources: list[list[int]] = [[] for _ in chain]
            for state, row in enumerate(chain):
                for successor in row.successors if row else ():
                    sources[successor].append(state)
            ending = closure([s for s, row in enumerate(chain) if not row], sources)
            require(len(ending) == self.size, "a policy never ends")

    def vector(self, entry: Any, partial: bool = False) -> Vector:
        texts = [entry["denominator"], *typed(entry["numerators"], list)]
        scale, *x = [None if partial and t is None else int(typed(t, str, HEX), 16) for t in texts]
        require(typed(scale, int) > 0 and len(x) == self.size, "a vector has the wrong shape")
        require(
            all(v == 0 for v, rows in zip(x, self.rows) if not rows), "a terminal value is not 0"
        )
        return Vector(typed(scale, int), x)

    def excess(self, row: Row, x: Vector, own: int, reward: Any = None) -> tuple[int, int]:
        """R + γT·x - own, as a numerator and a positive denominator."""
        top, bottom = (row.reward if reward is None else reward).as_integer_ratio()
        later = sum(map(mul, row.weights, map(x.numerators.__getitem__, row.successors)))
        scale = self.discount.denominator * row.total
        rest = self.discount.numerator * later - scale * own
        return top * scale * x.denominator + bottom * rest, bottom * scale * x.denominator

    def bound(self, entry: Any, chain: list[Row | None], side: int, pay: Any = None) -> Vector:
        """A vector below the chain's values (side -1), above them (1), or equal where given (0)."""
        x = self.vector(entry, partial=side == 0)
        for row, own in zip(chain, x.numerators):
            if row and own is not None:
                excess = self.excess(row, x, own, pay and pay(row.reward))[0]
                require(side * excess <= 0 if side else excess == 0, "a bound on values fails")
        return x

    def gain(self, row: Row, taken: Row, low: Vector, high: Vector, exact: Any) -> Fraction:
        """An upper bound on Q^π - V^π, in which what the two rows share cancels."""
        change = dict.fromkeys(row.successors + taken.successors, 0)
        for one, scale in ((row, taken.total), (taken, -row.total)):
            for successor, weight in zip(one.successors, one.weights):
                change[successor] += weight * scale
        if exact and all(exact.numerators[t] is not None for t in change if change[t]):
            low = high = exact
        later = sum(c * (high if c > 0 else low).numerators[t] for t, c in change.items() if c)
        later = Fraction(later, row.total * taken.total * low.denominator)
        return row.reward - taken.reward + self.discount * later


def blend(taken: list[tuple[int, Row]]) -> Row:
    common, whole, weights = 1, sum(share for share, _ in taken), dict[int, int]()
    for _, row in taken:
        common = math.lcm(common, row.total, row.reward.denominator)
        require(common.bit_length() < 400_000, "a mixed row is too large")
    for share, row in taken:
        for successor, weight in zip(row.successors, row.weights):
            weights[successor] = weights.get(successor, 0) + share * weight * (common // row.total)
    reward = sum((share * row.reward for share, row in taken), Fraction()) / whole
    return Row(reward, whole * common, list(weights), tuple(weights.values()))


def closure(queue: list[int], links: list[Any]) -> set[int]:
    seen = set(queue)
    for state in queue:
        queue += (fresh := [other for other in links[state] if other not in seen])
        seen.update(fresh)
    return seen


def check(file: dict[str, Any]) -> None:
    """Raise Invalid unless the file proves its claim."""
    model, proof, verdict = Model(file), Proof(typed(file["proof"], dict)), file["verdict"]
    require(verdict in ("optimal", "near-optimal", "suboptimal", "undecided"), "unknown verdict")
    lower = number(file["regret_lower"])
    upper, tolerance, radius = (None if file[k] is None else number(file[k]) for k in CLAIM[2:5])
    chain, start = model.chain(file["policy"]), None
    if file["initial"] is not None:  # then any other policy may stand in where this one never goes
        start, stand_in = counts(*typed(file["initial"], list)), model.chain(proof["completion"])
        require(len(start) == model.size and any(start), "the initial distribution is wrong")
        links = [row.successors if row and model.discount else () for row in chain]
        reached = closure([s for s, weight in enumerate(start) if weight], links)
        chain = [chain[s] if s in reached else stand_in[s] for s in range(model.size)]
    model.require_ending(chain)
    low, high = model.bound(proof["low"], chain, -1), model.bound(proof["high"], chain, 1)
    require(low.denominator == high.denominator, "low and high have different denominators")

    def regret(x: Vector, y: Vector) -> Fraction:
        gaps = [a * y.denominator - b * x.denominator for a, b in zip(x.numerators, y.numerators)]
        top = Fraction(sum(map(mul, start, gaps)), sum(start)) if start else Fraction(max(gaps))
        return top / (x.denominator * y.denominator)

    def require_gains(limit: Any, floor: Fraction) -> None:
        """Each gain is at most `floor` or, failing that quick test, at most its `limit`."""
        exact = proof.get("exact") and model.bound(proof["exact"], chain, 0)
        for state, taken in enumerate(chain):
            for row in model.rows[state].values():
                top, bottom = model.excess(row, high, low.numerators[state])
                if (
                    taken
                    and row is not taken
                    and top * floor.denominator > floor.numerator * bottom
                ):
                    gain = min(Fraction(top, bottom), model.gain(row, taken, low, high, exact))
                    require(
                        gain <= limit(state, row, taken), f"an action may gain in state {state}"
                    )

    if lower > 0:
        rival = model.chain(proof["rival"])
        model.require_ending(rival)
        require(lower <= regret(model.bound(proof["floor"], rival, -1), high), "regret_lower fails")
    require(lower > 0 or verdict != "suboptimal", "no regret is proved")
    if file["witness"] is not None:
        state, action = (typed(index, int) for index in file["witness"])
        row = model.rows[state].get(action) if 0 <= state < model.size else None
        require(row and model.excess(row, low, high.numerators[state])[0] > 0, "the witness fails")
    require(radius is None or (verdict == "optimal" and radius > 0), "the radius is misplaced")
    if verdict == "optimal":
        require(lower == upper == 0, "an optimal policy has no regret")
        margin = Fraction(0)
        if radius and model.discount < 1:
            margin = 2 * radius / (1 - model.discount)
        elif radius:
            steps = model.bound(proof["steps"], chain, 1, lambda reward: 1)
            margin = radius * (3 + Fraction(2 * max(steps.numerators), steps.denominator))
        require_gains(lambda state, row, taken: 0 if twins(row, taken) else -margin, -margin)
    elif upper is not None:
        ceiling = model.vector(proof["ceiling"])
        for rows, own in zip(model.rows, ceiling.numerators):
            require(
                all(model.excess(r, ceiling, own)[0] <= 0 for r in rows.values()), "ceiling fails"
            )
        require(upper >= regret(ceiling, low), "regret_upper fails")
    if verdict == "near-optimal" and tolerance is not None:
        require(upper is not None and 0 < tolerance >= upper, "the tolerance is not met")
    elif verdict == "near-optimal":
        require(upper is not None, "no bound on the regret is proved")
        size = model.bound(proof["size"], chain, -1, abs)

        def rounding(state: int, row: Row, taken: Row) -> Fraction:
            both = model.excess(row, size, -size.numerators[state], abs(row.reward))
            return Fraction(*both) / 10**13 + Fraction(1, 10**290)

        require_gains(rounding, Fraction(0))


def twins(one: Row, other: Row) -> bool:
    moves = [
        {t: Fraction(w, r.total) for t, w in zip(r.successors, r.weights)} for r in (one, other)
    ]
    return one.reward == other.reward and moves[0] == moves[1]


def distinct(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(items)) < len(items):
        raise ValueError("a key is repeated")
    return dict(items)


def check_file(path: Path) -> dict[str, Any]:
    """The contents of a valid certificate. Raises Invalid or Unreadable otherwise."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise ValueError("it is missing, or larger than 4 GiB")
        file = json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=distinct)
        if file["format"] != "cvxbirl-certificate" or typed(file["version"], int) != 1:
            raise ValueError("it is not version 1 of the format")
        check(file)
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise Unreadable(f"{type(error).__name__}: {str(error)[:200]}") from None
    return file


def main(arguments: list[str]) -> int:
    try:
        if len(arguments) != 1:
            raise Unreadable("usage: python checker.py FILE")
        file = check_file(Path(arguments[0]))
    except (Invalid, Unreadable) as error:
        print(f"{type(error).__name__.lower()}: {error}", file=sys.stderr)
        return 1 if isinstance(error, Invalid) else 2
    scope = "in every state" if file["initial"] is None else "from the initial distribution"
    print("valid,", scope, json.dumps({key: file[key] for key in CLAIM}))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
