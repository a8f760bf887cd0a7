"""Check a cvxbirl certificate, with the standard library alone: python checker.py FILE

Exit status: 0 for a valid proof, 1 for an invalid one, 2 if the check could not be made.

Write Bx = R^π + γT^π x, for a vector x that is 0 at terminal states. B is monotone and its iterates
tend to V^π, so x <= Bx gives x <= V^π, and x >= Bx gives x >= V^π. If x >= R + γT·x for every
action, then x >= V*. (At discount 1, π must end.) Each claim follows from such vectors, and all
arithmetic is exact. Start reading at `check`. docs/certificates.md gives the file's format.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

VERDICTS = ("optimal", "near-optimal", "suboptimal", "undecided")
CLAIM = ("verdict", "regret_lower", "regret_upper", "tolerance", "radius", "witness")
VALID, INVALID, UNCHECKED = 0, 1, 2  # exit statuses
BELOW, EQUAL, ABOVE = -1, 0, 1  # where a vector lies, beside a policy's values

# A gain is rounding error if it is below this share of the terms that make it up, or too small
# for a float to hold with full precision.
ROUNDING, UNDERFLOW = Fraction(1, 10**13), Fraction(1, 10**290)

# These limits keep a small file from asking for an enormous computation.
MAX_BYTES = 4 * 2**30
MAX_BITS = 400_000
NUMBER = re.compile(r"-?[0-9]{1,1200}(/[0-9]{1,1200}|(\.[0-9]{1,400})?(e[-+]?[0-3]?[0-9]{1,2})?)")
HEX = re.compile(r"-?[0-9a-f]{1,100000}")


class Invalid(Exception):
    """The file was read, but does not prove its claim."""


class Unreadable(Exception):
    """The file is not a certificate."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Invalid(message)


# The claims


def check(file: dict[str, Any]) -> None:
    """Raise Invalid unless the file proves its claim."""
    proof, verdict = Proof(file), file["verdict"]
    require(verdict in VERDICTS, "unknown verdict")
    lower = number(file["regret_lower"])
    upper, tolerance, radius = (
        None if file[key] is None else number(file[key])
        for key in ("regret_upper", "tolerance", "radius")
    )
    require(lower > 0 or verdict != "suboptimal", "no regret is proved")
    require(radius is None or (verdict == "optimal" and radius > 0), "the radius is misplaced")
    if lower > 0:
        check_regret_lower(proof, lower)
    if file["witness"] is not None:
        check_witness(proof, *(typed(index, int) for index in file["witness"]))
    if verdict == "optimal":
        require(lower == upper == 0, "an optimal policy has no regret")
        check_optimal(proof, radius)
    elif upper is not None:
        check_regret_upper(proof, upper)
    if verdict == "near-optimal":
        require(upper is not None, "no bound on the regret is proved")
        if tolerance is None:
            check_gains_are_rounding(proof)
        else:
            require(upper is not None and 0 < tolerance >= upper, "the tolerance is not met")


def check_regret_lower(proof: Proof, lower: Fraction) -> None:
    """floor <= V^rival <= V* and V^π <= high, so the regret is at least floor - high."""
    rival = proof.model.chain(proof.part("rival"))
    proof.model.require_ending(rival)
    floor = proof.model.bound(proof.part("floor"), BELOW, rival)
    require(lower <= proof.gap(floor, proof.high), "regret_lower fails")


def check_regret_upper(proof: Proof, upper: Fraction) -> None:
    """V* <= ceiling and low <= V^π, so the regret is at most ceiling - low."""
    model = proof.model
    ceiling = model.vector(proof.part("ceiling"))
    for rows, here in zip(model.rows, ceiling.numerators):
        for row in rows.values():
            require(model.residual(row, ceiling, here)[0] <= 0, "ceiling fails")
    require(upper >= proof.gap(ceiling, proof.low), "regret_upper fails")


def check_witness(proof: Proof, state: int, action: int) -> None:
    """Q^π - V^π is positive at this pair, since it is at least R + γT·low - high."""
    model = proof.model
    require(0 <= state < model.size and action in model.rows[state], "the witness is no pair")
    gain, _ = model.residual(model.rows[state][action], proof.low, proof.high.numerators[state])
    require(gain > 0, "the witness fails")


def check_optimal(proof: Proof, radius: Fraction | None) -> None:
    """No action gains. With a radius, each loses more than such a change of rewards can make up."""
    model, margin = proof.model, Fraction(0)
    if radius and model.discount < 1:
        margin = 2 * radius / (1 - model.discount)
    elif radius:
        steps = model.bound(proof.part("steps"), ABOVE, paying(proof.chain, lambda _: Fraction(1)))
        margin = radius * (3 + 2 * Fraction(max(steps.numerators), steps.denominator))
    for state, row, taken, gain in proof.gains_above(-margin):
        require(gain <= -margin or twins(row, taken), f"an action may gain in state {state}")


def check_gains_are_rounding(proof: Proof) -> None:
    """Each gain is tiny beside |R| + γT·size + size, where size is at most the value of |R^π|."""
    model = proof.model
    size = model.bound(proof.part("size"), BELOW, paying(proof.chain, abs))
    for state, row, _, gain in proof.gains_above(Fraction(0)):
        terms = model.residual(row._replace(reward=abs(row.reward)), size, -size.numerators[state])
        limit = ROUNDING * Fraction(*terms) + UNDERFLOW
        require(gain <= limit, f"an action may gain in state {state}")


class Proof:
    """What every claim rests on: the model, the policy π, and low <= V^π <= high."""

    def __init__(self, file: dict[str, Any]) -> None:
        self.model = model = Model(file)
        self.parts = typed(file["proof"], dict)
        self.chain = model.chain(file["policy"])
        self.start = None if file["initial"] is None else counts(*typed(file["initial"], list))
        if self.start is not None:
            self.chain = self.completed(self.start)
        model.require_ending(self.chain)
        self.low = model.bound(self.part("low"), BELOW, self.chain)
        self.high = model.bound(self.part("high"), ABOVE, self.chain)
        same = self.low.denominator == self.high.denominator
        require(same, "low and high have different denominators")

    def part(self, name: str) -> Any:
        require(name in self.parts, f"the claim needs a part of the proof that is missing: {name}")
        return self.parts[name]

    def completed(self, start: tuple[int, ...]) -> list[Row | None]:
        """Any policy may stand in where π never goes, and the regret from the start is the same."""
        model = self.model
        require(len(start) == model.size and any(start), "the initial distribution is wrong")
        links = [row.successors if row and model.discount else () for row in self.chain]
        reached = closure([state for state, weight in enumerate(start) if weight], links)
        stand_in = model.chain(self.part("completion"))
        return [self.chain[s] if s in reached else stand_in[s] for s in range(model.size)]

    def gap(self, x: Vector, y: Vector) -> Fraction:
        """The largest entry of x - y, or its mean under the initial distribution."""
        gaps = [a * y.denominator - b * x.denominator for a, b in zip(x.numerators, y.numerators)]
        denominator = x.denominator * y.denominator
        if self.start is None:
            return Fraction(max(gaps), denominator)
        return Fraction(sum(map(mul, self.start, gaps)), sum(self.start) * denominator)

    def gains_above(self, level: Fraction) -> Iterator[tuple[int, Row, Row, Fraction]]:
        """(state, row, π's row, an upper bound on Q^π - V^π), wherever that may exceed `level`."""
        model, exact = self.model, None
        if self.parts.get("exact"):
            exact = model.bound(self.parts["exact"], EQUAL, self.chain)
        for state, taken in enumerate(self.chain):
            for row in model.rows[state].values():
                if taken is None or row is taken:
                    continue
                top, bottom = model.residual(row, self.high, self.low.numerators[state])
                if top * level.denominator > level.numerator * bottom:
                    gain = min(Fraction(top, bottom), self.cancelled_gain(row, taken, exact))
                    yield state, row, taken, gain

    def cancelled_gain(self, row: Row, taken: Row, exact: Vector | None) -> Fraction:
        """An upper bound on Q^π - V^π = R - R^π + γ(T - T^π)·V^π, where shared terms cancel."""
        change = dict.fromkeys(row.successors + taken.successors, 0)
        for one, factor in ((row, taken.total), (taken, -row.total)):
            for successor, weight in zip(one.successors, one.weights):
                change[successor] += weight * factor
        change = {successor: amount for successor, amount in change.items() if amount}
        low, high = self.low, self.high
        if exact and all(exact.numerators[successor] is not None for successor in change):
            low = high = exact
        top = sum(c * (high if c > 0 else low).numerators[t] for t, c in change.items())
        later = Fraction(top, row.total * taken.total * low.denominator)
        return row.reward - taken.reward + self.model.discount * later


# The model. A chain holds a policy's row for each state, or None where the state is terminal.


class Row(NamedTuple):
    """An action, or a mixture of actions. It moves to a successor with chance weight / total."""

    reward: Fraction
    total: int
    successors: list[int]
    weights: tuple[int, ...]


class Vector(NamedTuple):
    denominator: int
    numerators: list[Any]  # integers; in the part "exact", None where the value is not given


class Model:
    """The discount, and for each state the row of each of its actions."""

    def __init__(self, file: dict[str, Any]) -> None:
        self.discount, self.size = number(file["discount"]), len(typed(file["states"], list))
        require(0 <= self.discount <= 1, "the discount is not between 0 and 1")
        for labels in (file["states"], typed(file["actions"], list)):
            require(len({typed(x, str) for x in labels}) == len(labels) > 0, "labels repeat")
        require(len(typed(file["pairs"], list)) == self.size, "states and pairs differ in length")
        self.rows: list[dict[int, Row]] = [{} for _ in range(self.size)]
        for rows, entries in zip(self.rows, file["pairs"]):
            for action, reward, total, successors, weights in typed(entries, list):
                new = 0 <= typed(action, int) < len(file["actions"]) and action not in rows
                require(new, "an action is unknown or repeated")
                rows[action] = self.row(reward, total, successors, weights)

    def row(self, reward: str, total: str, successors: list[int], weights: list[str]) -> Row:
        row = Row(number(reward), counts(total)[0], successors, counts(*typed(weights, list)))
        require(sum(row.weights) == row.total and all(row.weights), "a row does not sum to 1")
        known = {t for t in typed(successors, list) if type(t) is int and 0 <= t < self.size}
        require(len(known) == len(successors) == len(weights) > 0, "a successor is wrong")
        return row

    def chain(self, policy: list[list[str]]) -> list[Row | None]:
        require(len(typed(policy, list)) == self.size, "a policy has the wrong length")
        chain: list[Row | None] = []
        for rows, texts in zip(self.rows, policy):
            shares = counts(*typed(texts, list))
            complete = len(shares) == len(rows) and any(shares) == bool(rows)
            require(complete, "a policy is incomplete")
            taken = [(share, row) for share, row in zip(shares, rows.values()) if share]
            chain.append(mixed(taken) if taken else None)
        return chain

    def require_ending(self, chain: list[Row | None]) -> None:
        """At discount 1, every state must be able to reach a terminal one."""
        if self.discount < 1:
            return
        predecessors: list[list[int]] = [[] for _ in chain]
        for state, row in enumerate(chain):
            for successor in row.successors if row else ():
                predecessors[successor].append(state)
        terminal = [state for state, row in enumerate(chain) if not row]
        require(len(closure(terminal, predecessors)) == self.size, "a policy never ends")

    def vector(self, entry: dict[str, Any], partial: bool = False) -> Vector:
        denominator, texts = hexadecimal(entry["denominator"]), typed(entry["numerators"], list)
        x = [None if partial and text is None else hexadecimal(text) for text in texts]
        require(denominator > 0 and len(x) == self.size, "a vector has the wrong shape")
        at_ends = [value for value, rows in zip(x, self.rows) if not rows]
        require(all(value == 0 for value in at_ends), "a terminal value is not 0")
        return Vector(denominator, x)

    def residual(self, row: Row, x: Vector, here: int) -> tuple[int, int]:
        """R + γT·x - here / x.denominator, as a numerator and a positive denominator.

        This runs once for each pair, and plain integers are many times faster than fractions.
        """
        top, bottom = row.reward.as_integer_ratio()
        later = sum(map(mul, row.weights, map(x.numerators.__getitem__, row.successors)))
        scale = self.discount.denominator * row.total
        rest = self.discount.numerator * later - scale * here
        return top * scale * x.denominator + bottom * rest, bottom * scale * x.denominator

    def bound(self, entry: dict[str, Any], side: int, chain: list[Row | None]) -> Vector:
        """A vector checked to lie BELOW the chain's values, ABOVE them, or EQUAL where given."""
        x = self.vector(entry, partial=side == EQUAL)
        for row, here in zip(chain, x.numerators):
            if row and here is not None:
                rise, _ = self.residual(row, x, here)  # has the sign of Bx - x
                holds = rise == 0 if side == EQUAL else side * rise <= 0
                require(holds, "a bound on values fails")
        return x


def mixed(taken: list[tuple[int, Row]]) -> Row:
    """The mean of the rows, each in proportion to its share."""
    if len(taken) == 1:
        return taken[0][1]
    common = 1
    for _, row in taken:
        common = math.lcm(common, row.total, row.reward.denominator)
        require(common.bit_length() < MAX_BITS, "a mixed row is too large")
    weights: dict[int, int] = {}
    for share, row in taken:
        for successor, weight in zip(row.successors, row.weights):
            weights[successor] = weights.get(successor, 0) + share * weight * (common // row.total)
    shares = sum(share for share, _ in taken)
    reward = sum((share * row.reward for share, row in taken), Fraction()) / shares
    return Row(reward, shares * common, list(weights), tuple(weights.values()))


def paying(chain: list[Row | None], change: Callable[[Fraction], Fraction]) -> list[Row | None]:
    """The same moves, with each reward changed."""
    return [row._replace(reward=change(row.reward)) if row else None for row in chain]


def twins(one: Row, other: Row) -> bool:
    """Whether two rows have the same reward and the same moves."""

    def moves(row: Row) -> dict[int, Fraction]:
        return {t: Fraction(weight, row.total) for t, weight in zip(row.successors, row.weights)}

    return one.reward == other.reward and moves(one) == moves(other)


def closure(sources: list[int], links: Sequence[Sequence[int]]) -> set[int]:
    """The sources, and every state that links lead to from them."""
    seen, waiting = set(sources), list(sources)
    while waiting:
        fresh = [other for other in links[waiting.pop()] if other not in seen]
        seen.update(fresh)
        waiting += fresh
    return seen


# Reading the file


def typed(value: Any, kind: type, pattern: re.Pattern[str] | None = None) -> Any:
    if type(value) is not kind or (pattern and not pattern.fullmatch(str(value))):
        raise ValueError(f"a malformed or oversized entry where a {kind.__name__} belongs")
    return value


@lru_cache(maxsize=4096)
def number(text: str) -> Fraction:
    return Fraction(typed(text, str, NUMBER))


@lru_cache(maxsize=4096)
def counts(*texts: str) -> tuple[int, ...]:
    require(all(typed(text, str, NUMBER).isdigit() for text in texts), "a weight is not a count")
    return tuple(map(int, texts))


def hexadecimal(text: str) -> int:
    return int(typed(text, str, HEX), 16)


def distinct_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated key could show a reader one claim, and the checker another."""
    if len(dict(items)) < len(items):
        raise ValueError("a key is repeated")
    return dict(items)


def check_file(path: Path) -> dict[str, Any]:
    """The contents of a valid certificate. Raises Invalid or Unreadable otherwise."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise ValueError("it is missing, or larger than 4 GiB")
        file = json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=distinct_keys)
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
        scope = "in every state" if file["initial"] is None else "from the initial distribution"
        print("valid,", scope, json.dumps({key: file[key] for key in CLAIM}), flush=True)
        return VALID
    except Invalid as error:
        status, message = INVALID, f"invalid: {error}"
    except Unreadable as error:
        status, message = UNCHECKED, f"unreadable: {error}"
    except MemoryError:
        status, message = UNCHECKED, "unchecked: there is not enough memory"
    except Exception as error:  # left to Python, a closed pipe or a crash would exit with 1
        status, message = UNCHECKED, f"unchecked: {error!r}"
    with suppress(OSError):
        print(message, file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
