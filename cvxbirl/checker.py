"""Check a cvxbirl certificate, with the standard library alone: python checker.py FILE

Exit status: 0 for a valid proof, 1 for an invalid one, 2 if the check could not be made.

Write Bx = R^π + γT^π x, for a vector x that is 0 at terminal states. B is monotone and its iterates
tend to V^π, so x <= Bx gives x <= V^π, and x >= Bx gives x >= V^π. If x >= R + γT·x for every
action, then x >= V*. Each claim follows from such vectors, and all arithmetic is exact.

At discount 1 that holds among policies that end. If going on for ever is allowed, a state from
which one can stay for ever for nothing gets one more action, STOP, that ends the episode. Every
other loop is shown to lose, so a policy that neither ends nor stays is worth minus infinity.

Start reading at `check`. docs/certificate-format.md gives the file's format.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from itertools import compress
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

VERDICTS = ("optimal", "near-optimal", "suboptimal", "undecided")
CLAIM = ("verdict", "regret_lower", "regret_upper", "tolerance", "radius", "witness", "endless")
OTHER_KEYS = ("format", "version", "discount", "states", "actions", "initial", "policy", "pairs")
INFINITE = "inf"  # the regret_lower of a policy that gets stuck

# Exit statuses.
VALID = 0
INVALID = 1
UNCHECKED = 2

# Where a vector lies, beside a policy's values.
BELOW = -1
EQUAL = 0
ABOVE = 1

# A gain is rounding error if it is below this share of the terms that make it up, or too small
# for a float to hold with full precision.
ROUNDING = Fraction(1, 10**13)
UNDERFLOW = Fraction(1, 10**290)
SPREAD_SHARE = Fraction(1, 10**9)  # of the rewards' spread: the most that rounding loses in a step
LAST_BITS = Fraction(5, 10**16)  # rewards that agree to this share are one number, rounded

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


def check(file: dict[str, Any]) -> str:
    """The verdict that the file proves. Raises Invalid unless it proves its claim."""
    verdict = file["verdict"]
    require(verdict in VERDICTS, "unknown verdict")
    upper, tolerance, radius = (
        None if file[key] is None else number(file[key])
        for key in ("regret_upper", "tolerance", "radius")
    )
    require(radius is None or (verdict == "optimal" and radius > 0), "the radius is misplaced")
    question = Question(file)
    if file["endless"] == "allowed":
        check_loops_lose(question)
    if file["regret_lower"] == INFINITE:
        require(verdict == "suboptimal" and upper is None, "an infinite regret is misplaced")
        check_stuck(question)
        return verdict
    proof = Proof(question)
    lower = number(file["regret_lower"])
    require(lower > 0 or verdict != "suboptimal", "no regret is proved")
    if lower > 0:
        check_regret_lower(proof, lower)
    if question.witness:
        check_witness(proof, *question.witness)
    if verdict == "optimal":
        require(lower == upper == 0, "an optimal policy has no regret")
        check_optimal(proof, radius)
    elif upper is not None:
        check_regret_upper(proof, upper)
    if verdict != "near-optimal":
        return verdict
    if upper is None:
        raise Invalid("no bound on the regret is proved")
    if tolerance is not None:
        require(0 < tolerance >= upper, "the tolerance is not met")
        return verdict
    size = proof.model.bound(proof.part("size"), BELOW, paying(proof.chain, abs))
    check_gains_are_rounding(proof, size)
    allowed = proof.allowance(size)
    if upper > allowed:  # version 1 did not ask this, so its bounds hold but its word does not
        require(file["version"] == 1, "the regret is more than rounding error")
        return "suboptimal" if lower > allowed else "undecided"
    return verdict


def check_loops_lose(question: Question) -> None:
    """Every loop with a reward loses, as is plain if each positive reward may end the episode.

    A pair may lower the rank, or else must keep it. The states of least rank in a loop can do
    only the second, so they are the whole loop. There R + T·potential - potential <= 0, and
    its mean round the loop is the mean reward.
    """
    model = question.model
    if all(row.reward <= 0 or model.may_end(row) for _, row in model.pairs()):
        return
    rank = model.vector(question.part("rank")).numerators
    potential = model.vector(question.part("potential"))
    for state, row in model.pairs():
        ranks = [rank[successor] for successor in row.successors]
        if ranks and min(ranks) >= rank[state]:
            rise, _ = model.residual(row, potential, potential.numerators[state])
            loses = rise < 0 if row.reward else rise <= 0
            require(max(ranks) == rank[state] and loses, f"a loop may not lose in state {state}")


def check_stuck(question: Question) -> None:
    """π can come to a state from which it never ends or stops, and the rival always does."""
    model = question.model
    trapped = {state for state in model.never_ending(question.chain) if state in question.scope}
    require(trapped, "the policy does not get stuck")
    rival = model.ending(model.chain(question.part("rival")))
    if question.witness:
        state, action = question.witness
        row = model.rows[state][action]
        taken = rival[state] is row or (rival[state] is STOP and model.is_staying(row))
        differs = question.chain[state] is not row
        require(state in trapped and taken and differs, "the witness fails")


def check_regret_lower(proof: Proof, lower: Fraction) -> None:
    """floor <= V^rival <= V* and V^π <= high, so the regret is at least floor - high."""
    rival = proof.model.ending(proof.model.chain(proof.part("rival")))
    floor = proof.model.bound(proof.part("floor"), BELOW, rival)
    require(lower <= proof.gap(floor, proof.high), "regret_lower fails")


def check_regret_upper(proof: Proof, upper: Fraction) -> None:
    """V* <= ceiling and low <= V^π, so the regret is at most ceiling - low."""
    model = proof.model
    ceiling = model.vector(proof.part("ceiling"))
    for state, row in model.pairs():
        require(model.residual(row, ceiling, ceiling.numerators[state])[0] <= 0, "ceiling fails")
    require(upper >= proof.gap(ceiling, proof.low), "regret_upper fails")


def check_witness(proof: Proof, state: int, action: int) -> None:
    """Q^π - V^π >= R + γT·low - high > 0, or staying for ever from this pair beats high."""
    row = proof.model.rows[state][action]
    high = proof.high.numerators[state]
    gain, _ = proof.model.residual(row, proof.low, high)
    require(gain > 0 or (high < 0 and proof.model.is_staying(row)), "the witness fails")


def check_optimal(proof: Proof, radius: Fraction | None) -> None:
    """No action gains. With a radius, each loses more than such a change of rewards can make up."""
    model = proof.model
    margin = Fraction(0)
    if radius and model.discount < 1:
        margin = 2 * radius / (1 - model.discount)
    elif radius:
        steps = model.bound(proof.part("steps"), ABOVE, paying(proof.chain, one_a_step))
        margin = radius * (3 + 2 * Fraction(max(steps.numerators), steps.denominator))
    for state, row, taken, gain in proof.gains_above(-margin):
        require(gain <= -margin or twins(row, taken), f"an action may gain in state {state}")


def check_gains_are_rounding(proof: Proof, size: Vector) -> None:
    """Each gain is tiny beside |R| + γT·size + size, where size is at most the value of |R^π|."""
    model = proof.model
    for state, row, _, gain in proof.gains_above(Fraction(0)):
        terms = model.residual(row._replace(reward=abs(row.reward)), size, -size.numerators[state])
        limit = ROUNDING * Fraction(*terms) + UNDERFLOW
        require(gain <= limit, f"an action may gain in state {state}")


def allowance(rewards: list[Fraction], episodes_end: bool, steps: Fraction) -> Fraction:
    """The most regret that counts as rounding, over so many discounted steps."""
    least = min(rewards)
    most = max(rewards)
    if episodes_end:
        least = min(least, Fraction(0))
        most = max(most, Fraction(0))
    last_bits = LAST_BITS * max(most, -least)
    each_step = 2 * last_bits if most - least <= last_bits else SPREAD_SHARE * (most - least)
    return each_step * steps + UNDERFLOW


class Question:
    """What a claim is about: the model, the policy π, and the states that count."""

    def __init__(self, file: dict[str, Any]) -> None:
        self.model = model = Model(file)
        self.parts = typed(file["proof"], dict)
        self.chain = model.chain(file["policy"])
        require(all(row is not STOP for row in self.chain), "the policy is incomplete")
        self.start = None if file["initial"] is None else counts(*typed(file["initial"], list))
        self.scope: Container[int] = range(model.size)
        if self.start is not None:
            require(len(self.start) == model.size and any(self.start), "`initial` is wrong")
            links = [row.successors if row and model.discount else () for row in self.chain]
            self.scope = closure([s for s, weight in enumerate(self.start) if weight], links)
        for state in model.resting(file["policy"], self.chain):
            self.chain[state] = STOP
        self.witness = None
        if file["witness"] is not None:
            state, action = (typed(index, int) for index in file["witness"])
            known = state in self.scope and action >= 0 and action in model.rows[state]
            require(known, "the witness is no pair that counts")
            self.witness = state, action

    def part(self, name: str) -> Any:
        require(name in self.parts, f"the claim needs a part of the proof that is missing: {name}")
        return self.parts[name]


class Proof:
    """What every claim of a finite regret rests on: low <= V^π <= high."""

    def __init__(self, question: Question) -> None:
        self.model = model = question.model
        self.parts = question.parts
        self.part = question.part
        self.start = question.start
        chain = question.chain
        if self.start is not None:  # any policy may stand in where π never goes
            stand_in = model.chain(self.part("completion"))
            chain = [(chain if s in question.scope else stand_in)[s] for s in range(model.size)]
        self.chain = model.ending(chain)
        self.low = model.bound(self.part("low"), BELOW, self.chain)
        self.high = model.bound(self.part("high"), ABOVE, self.chain)
        same = self.low.denominator == self.high.denominator
        require(same, "low and high have different denominators")

    def allowance(self, size: Vector) -> Fraction:
        """At discount 1 it rests on a lower bound on π's steps, which `size` also gives."""
        model = self.model
        zero = Vector(1, [0] * self.model.size)
        rewards = [row.reward for _, row in model.pairs()]
        if model.discount < 1:
            steps = 1 / (1 - model.discount)
        elif "duration" in self.parts:
            counted = paying(self.chain, one_a_step)
            steps = self.gap(model.bound(self.part("duration"), BELOW, counted), zero)
        else:
            steps = self.gap(size, zero) / (max(map(abs, rewards)) or 1)
        return allowance(rewards, not all(model.rows), steps)

    def gap(self, x: Vector, y: Vector) -> Fraction:
        """The largest entry of x - y, or its mean under the initial distribution."""
        gaps = [a * y.denominator - b * x.denominator for a, b in zip(x.numerators, y.numerators)]
        denominator = x.denominator * y.denominator
        if self.start is None:
            return Fraction(max(gaps), denominator)
        return Fraction(sum(map(mul, self.start, gaps)), sum(self.start) * denominator)

    def gains_above(self, level: Fraction) -> Iterator[tuple[int, Row, Row, Fraction]]:
        """(state, row, π's row, an upper bound on Q^π - V^π), wherever that may exceed `level`."""
        model = self.model
        exact = None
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
        low = self.low
        high = self.high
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


STOP = Row(Fraction(0), 1, [], ())  # it pays nothing, and nothing follows
STOP_ACTION = -1  # its key among a state's rows


class Vector(NamedTuple):
    denominator: int
    numerators: list[Any]  # integers; in the part "exact", None where the value is not given


class Model:
    """The discount, and for each state the row of each of its actions."""

    def __init__(self, file: dict[str, Any]) -> None:
        self.discount = number(file["discount"])
        self.size = len(typed(file["states"], list))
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
        readings = ("allowed", "forbidden") if self.discount == 1 else (None,)
        require(file["endless"] in readings, "`endless` does not suit the discount")
        self.stays = self.can_stay() if file["endless"] == "allowed" else set()
        for state in self.stays:
            self.rows[state][STOP_ACTION] = STOP

    def row(self, reward: str, total: str, successors: list[int], weights: list[str]) -> Row:
        row = Row(number(reward), counts(total)[0], successors, counts(*typed(weights, list)))
        require(sum(row.weights) == row.total and all(row.weights), "a row does not sum to 1")
        known = {t for t in typed(successors, list) if type(t) is int and 0 <= t < self.size}
        require(len(known) == len(successors) == len(weights) > 0, "a successor is wrong")
        return row

    def pairs(self) -> Iterator[tuple[int, Row]]:
        return ((state, row) for state, rows in enumerate(self.rows) for row in rows.values())

    def may_end(self, row: Row) -> bool:
        return not all(self.rows[successor] for successor in row.successors)

    def is_staying(self, row: Row) -> bool:
        """Whether a policy that takes this row can go on to stay for ever for nothing."""
        return not row.reward and all(successor in self.stays for successor in row.successors)

    def can_stay(self) -> set[int]:
        """The largest set of states that each have a row with no reward and no way out of it."""
        free = [(state, row) for state, row in self.pairs() if not row.reward]
        entering = predecessors([row for _, row in free], self.size)
        left = Counter(state for state, _ in free)
        waiting = [state for state in range(self.size) if not left[state]]
        closed = set()
        while waiting:
            for pair in entering[waiting.pop()]:
                if pair not in closed:
                    closed.add(pair)
                    state = free[pair][0]
                    left[state] -= 1
                    if not left[state]:
                        waiting.append(state)
        return {state for state, count in left.items() if count}

    def chain(self, policy: list[list[str]]) -> list[Row | None]:
        """Weights that are all 0 stand for STOP."""
        require(len(typed(policy, list)) == self.size, "a policy has the wrong length")
        chain: list[Row | None] = []
        for rows, texts in zip(self.rows, policy):
            shares = counts(*typed(texts, list))
            stop = rows.get(STOP_ACTION)
            complete = any(shares) or stop or not rows
            require(complete and len(shares) == len(rows) - bool(stop), "a policy is incomplete")
            taken = [(share, row) for share, row in zip(shares, rows.values()) if share]
            chain.append(mixed(taken) if taken else stop)
        return chain

    def resting(self, policy: list[list[str]], chain: list[Row | None]) -> set[int]:
        """The states from which the policy takes only staying rows, for ever."""

        def stays(state: int) -> bool:
            taken = compress(self.rows[state].values(), counts(*policy[state]))
            return state in self.stays and all(map(self.is_staying, taken))

        if not self.stays:
            return set()
        leaving = [state for state in range(self.size) if not stays(state)]
        return self.stays - closure(leaving, predecessors(chain, self.size))

    def never_ending(self, chain: list[Row | None]) -> set[int]:
        """At discount 1, the states that can reach neither a terminal state nor STOP."""
        if self.discount < 1:
            return set()
        ends = [state for state, row in enumerate(chain) if row is None or row is STOP]
        return set(range(self.size)) - closure(ends, predecessors(chain, self.size))

    def ending(self, chain: list[Row | None]) -> list[Row | None]:
        require(not self.never_ending(chain), "a policy never ends")
        return chain

    def vector(self, entry: dict[str, Any], partial: bool = False) -> Vector:
        denominator = hexadecimal(entry["denominator"])
        texts = typed(entry["numerators"], list)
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


def one_a_step(_: Fraction) -> Fraction:
    return Fraction(1)


def twins(one: Row, other: Row) -> bool:
    """Whether two rows have the same reward and the same moves."""

    def moves(row: Row) -> dict[int, Fraction]:
        return {t: Fraction(weight, row.total) for t, weight in zip(row.successors, row.weights)}

    return one.reward == other.reward and moves(one) == moves(other)


def predecessors(rows: Sequence[Row | None], size: int) -> list[list[int]]:
    """For each state, the places in the list of the rows that lead to it."""
    entering: list[list[int]] = [[] for _ in range(size)]
    for place, row in enumerate(rows):
        for successor in row.successors if row else ():
            entering[successor].append(place)
    return entering


def closure(sources: list[int], links: Sequence[Sequence[int]]) -> set[int]:
    """The sources, and every state that links lead to from them."""
    seen = set(sources)
    waiting = list(sources)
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
    """The contents of a valid certificate, as of version 2. Raises Invalid or Unreadable."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise ValueError("it is missing, or larger than 4 GiB")
        file = json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=distinct_keys)
        if file["format"] != "cvxbirl-certificate" or typed(file["version"], int) not in (1, 2):
            raise ValueError("it is not version 1 or 2 of the format")
        if file["version"] == 1:
            file["endless"] = "forbidden" if number(file["discount"]) == 1 else None
        elif set(file) != {*CLAIM, *OTHER_KEYS, "proof"}:  # or a claim could pass unchecked
            raise ValueError("a key is missing or unknown")
        file["verdict"] = check(file)
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise Unreadable(f"{type(error).__name__}: {str(error)[:200]}") from None
    return file


def main(arguments: list[str]) -> int:
    try:
        if len(arguments) != 1:
            raise Unreadable("usage: python checker.py FILE")
        file = check_file(Path(arguments[0]))
        scope = "in every state" if file["initial"] is None else "from the initial distribution"
        if file["endless"] == "forbidden":
            scope += ", among policies that end"
        print("valid,", scope, json.dumps({key: file[key] for key in CLAIM}), flush=True)
        return VALID
    except Invalid as error:
        status = INVALID
        message = f"invalid: {error}"
    except Unreadable as error:
        status = UNCHECKED
        message = f"unreadable: {error}"
    except MemoryError:
        status = UNCHECKED
        message = "unchecked: there is not enough memory"
    except Exception as error:  # left to Python, a closed pipe or a crash would exit with 1
        status = UNCHECKED
        message = f"unchecked: {error!r}"
    with suppress(OSError):
        print(message, file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
