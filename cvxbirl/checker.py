"""Check a cvxbirl certificate, with the standard library alone: python checker.py FILE

Exit status: 0 for a valid proof, 1 for an invalid one, 2 if the check could not be made.

Write Bx = R^π + γT^π x, for a vector x that is 0 at terminal states. B is monotone and its iterates
tend to V^π, so x <= Bx gives x <= V^π, and x >= Bx gives x >= V^π. If x >= R + γT·x for every
action, then x >= V*. Each claim follows from such vectors, and all arithmetic is exact.

At discount 1 that holds among policies that end. If going on for ever is allowed, a state from
which one can stay for ever for nothing gets one more action, STOP, that ends the episode. Every
other loop is shown to lose, so a policy that neither ends nor stays is worth minus infinity.

Within intervals, T·x is taken at its least or its most, so each inequality holds in every model.

The model is read a state at a time, and only the vectors and the policies' graphs are kept.

Start reading at `check`. docs/certificate-format.md gives the file's format.
"""

from __future__ import annotations

import json
import math
import re
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from itertools import chain, islice, takewhile
from operator import add, itemgetter, mul, sub
from pathlib import Path
from typing import Any, NamedTuple

VERDICTS = ("optimal", "near-optimal", "suboptimal", "undecided")
NUMBERS = ("regret_upper", "value_lower", "tolerance", "relative_tolerance", "radius")  # or null
CLAIM = ("verdict", "regret_lower", *NUMBERS, "value_upper", "exact_value", "witness", "endless")
MODEL = ("discount", "states", "actions", "initial", "start", "policy", "within", "pairs")
SINCE_VERSION_2 = ("value_lower", "value_upper", "exact_value", "relative_tolerance", "within")
INFINITE = "inf"  # the regret_lower of a policy that gets stuck
RUINOUS = "-inf"  # its value_upper, if it can get stuck from the start
OWN_LAYOUT = ('"states": ["', '"proof": {')  # lines before the pairs begin so, as cvxbirl writes
PAIRS_BEGIN = '"pairs": [\n'  # the line after which each line is a state's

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
PRINTED_BITS = 10_000  # a longer exact value is printed as the file has it

ZERO = Fraction(0)
ONE = Fraction(1)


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
    claim = {key: None if file[key] is None else number(file[key]) for key in NUMBERS}
    upper = claim["regret_upper"]
    radius = claim["radius"]
    require(radius is None or (verdict == "optimal" and radius > 0), "the radius is misplaced")
    proof = OneModel(file) if file["within"] is None else EveryModel(file)
    proof.check_states()
    check_values(proof, claim["value_lower"])
    if file["regret_lower"] == INFINITE:
        require(verdict == "suboptimal" and upper is None, "an infinite regret is misplaced")
        require(proof.trapped, "the policy does not get stuck")
        return verdict
    lower = number(file["regret_lower"])
    require(lower > 0 or verdict != "suboptimal", "no regret is proved")
    require(verdict != "optimal" or lower == upper == 0, "an optimal policy has no regret")
    if lower > 0:  # floor <= V^rival <= V* and V^π <= high
        least_lost = proof.vector("floor").minus(proof.vector("high"))
        require(lower <= proof.overall(least_lost), "regret_lower fails")
    if upper is not None and not proof.shows_no_gain:
        require(upper >= proof.overall(proof.most_lost()), "regret_upper fails")
    if verdict != "near-optimal":
        return verdict
    if upper is None:
        raise Invalid("no bound on the regret is proved")
    if claim["tolerance"] is not None or claim["relative_tolerance"] is not None:
        check_tolerance(proof, upper, claim["tolerance"] or ZERO, claim["relative_tolerance"])
        return verdict
    allowed = proof.allowance()
    if upper > allowed:  # version 1 did not ask this, so its bounds hold but its word does not
        require(file["version"] == 1, "the regret is more than rounding error")
        return "suboptimal" if lower > allowed else "undecided"
    return verdict


def check_values(proof: Proof, lower: Fraction | None) -> None:
    """The claims about π's mean value from the start."""
    upper = proof.file["value_upper"]
    exact = proof.file["exact_value"]
    if lower is not None:
        require(lower <= proof.vector("low").mean(proof.start), "value_lower fails")
    if upper == RUINOUS:
        require(proof.is_ruinous, "value_upper fails")
    elif upper is not None:
        require(number(upper) >= proof.vector("high").mean(proof.start), "value_upper fails")
    if exact is not None:
        value = Fraction(*map(hexadecimal, typed(exact, list)))
        holds = len(exact) == 2 and value == proof.vector("exact").mean(proof.start)
        require(holds, "exact_value fails")


def check_tolerance(
    proof: Proof, upper: Fraction, amount: Fraction, share: Fraction | None
) -> None:
    """The regret is within the amount, or the share of |V*| >= max(low, floor, -ceiling)."""
    if 0 < amount >= upper:
        return
    if share is None or share <= 0:
        raise Invalid("the tolerance is not met")
    floor = proof.vector("low")
    if "floor" in proof.vectors:
        floor = floor.combined(proof.vectors["floor"], max)
    ceiling = proof.vectors.get("ceiling") or proof.vector("high").combined(proof.most_lost(), add)
    for lost, least, most in zip(*map(proof.counted, (proof.most_lost(), floor, ceiling))):
        require(lost <= max(amount, share * max(least, -most, ZERO)), "the tolerance is not met")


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


class Proof:
    """The claim's vectors, which `check_states` places beside the values that they stand for."""

    VECTORS: tuple[str, ...] = ()  # those that `check_state` checks wherever they are given
    trapped: Container[int] = ()  # the states that count, from which π never ends or stops
    is_ruinous = False  # whether such a state can follow the start
    shows_no_gain = False  # whether `check_state` shows that no action gains

    def __init__(self, file: dict[str, Any]) -> None:
        self.file = file
        self.discount = number(file["discount"])
        self.size = len(typed(file["states"], list))
        require(0 <= self.discount <= 1, "the discount is not between 0 and 1")
        for labels in (file["states"], typed(file["actions"], list)):
            require(len({typed(x, str) for x in labels}) == len(labels) > 0, "labels repeat")
        readings = ("allowed", "forbidden") if self.discount == 1 else (None,)
        require(file["endless"] in readings, "`endless` does not suit the discount")
        self.from_initial = file["initial"] is not None
        require(not self.from_initial or file["initial"] == file["start"], "`initial` is wrong")
        self.start = [counts(text)[0] for text in typed(file["start"], list)]
        require(len(self.start) == self.size and any(self.start), "`start` is wrong")
        parts = typed(file["proof"], dict)
        self.vectors = {n: Vector.read(parts[n], self.size) for n in self.VECTORS if parts.get(n)}
        for name, x in self.vectors.items():
            require(name == "exact" or None not in x.numerators, "a vector is incomplete")
        self.policies = {n: parts[n] for n in ("rival", "completion") if parts.get(n)}
        self.policies["policy"] = file["policy"]
        for policy in self.policies.values():
            require(len(typed(policy, list)) == self.size, "a policy has the wrong length")
        self.witness = None
        if file["witness"] is not None:
            state, action = (typed(index, int) for index in file["witness"])
            require(0 <= state < self.size and action >= 0, "the witness is no pair")
            self.witness = state, action

    def check_states(self) -> None:
        for state, rows in self.states():
            if self.witness and self.witness[0] == state:
                row = rows.get(self.witness[1])
                require(row and self.is_witness(state, row, rows), "the witness fails")
            if rows:
                self.check_state(state, rows)
            else:
                at_end = [x.numerators[state] for x in self.vectors.values()]
                require(all(value == 0 for value in at_end), "a terminal value is not 0")
                require(not self.file["policy"][state], "a policy acts in a terminal state")

    def states(self) -> Iterator[tuple[int, dict[int, Any]]]:
        """Each state, with the row of each of its actions. A terminal state has none."""
        actions = range(len(self.file["actions"]))
        for state, entries in zip(range(self.size), self.file["pairs"], strict=True):
            rows = {}
            for action, *entry in typed(entries, list):
                new = type(action) is int and action in actions and action not in rows
                require(new, "an action is unknown or repeated")
                rows[action] = self.row(*entry)
            yield state, rows

    def taken(self, name: str, state: int, rows: dict[int, Any]) -> list[tuple[int, Any]]:
        """The rows that a policy takes in a state, each with its share."""
        require(name in self.policies, f"the claim needs a part that is missing: {name}")
        shares = counts(*typed(self.policies[name][state], list))
        require(len(shares) == len(rows), "a policy is incomplete")
        return [(share, row) for share, row in zip(shares, rows.values()) if share]

    def vector(self, name: str) -> Vector:
        require(name in self.vectors, f"the claim needs a part that is missing: {name}")
        return self.vectors[name]

    def most_lost(self) -> Vector:
        """A bound on the regret in each state, since V* <= ceiling and low <= V^π."""
        return self.vector("ceiling").minus(self.vector("low"))

    def counted(self, x: Vector) -> Iterable[Fraction]:
        """Each entry or, for a claim from the initial distribution, their mean alone."""
        return [x.mean(self.start)] if self.from_initial else map(x.at, range(self.size))

    def overall(self, x: Vector) -> Fraction:
        """The largest of `counted`."""
        if self.from_initial:
            return x.mean(self.start)
        return Fraction(max(x.numerators), x.denominator)

    def allowance(self) -> Fraction:
        raise Invalid("this verdict needs a tolerance")

    # What each kind of proof supplies.
    row: Callable[..., Any]  # a row, from its entry in the file
    check_state: Callable[[int, dict[int, Any]], None]
    is_witness: Callable[[int, Any, dict[int, Any]], bool]


# For each vector about π: its side, and what it makes of each reward, if anything.
OWN_BOUNDS: dict[str, tuple[int, Callable[[Fraction], Fraction] | None]] = {
    "low": (BELOW, None),
    "high": (ABOVE, None),
    "exact": (EQUAL, None),
    "size": (BELOW, abs),
    "steps": (ABOVE, lambda _: ONE),
    "duration": (BELOW, lambda _: ONE),
}


class OneModel(Proof):
    """A proof about one model."""

    VECTORS = (*OWN_BOUNDS, "floor", "ceiling", "rank", "potential")

    def __init__(self, file: dict[str, Any]) -> None:
        super().__init__(file)
        vectors = self.vectors
        if "exact" in vectors and "low" not in vectors:  # then it must be complete
            require(None not in vectors["exact"].numerators, "a vector is incomplete")
            vectors["low"] = vectors["high"] = vectors["exact"]
        self.is_stuck = file["regret_lower"] == INFINITE
        self.has_values = not self.is_stuck or any(name in vectors for name in OWN_BOUNDS)
        if self.has_values:
            same = self.vector("low").denominator == self.vector("high").denominator
            require(same, "low and high have different denominators")
        self.own_bounds = [(vectors[n], *OWN_BOUNDS[n]) for n in OWN_BOUNDS if n in vectors]
        if self.has_values and vectors["low"] is vectors.get("exact"):
            del self.own_bounds[:2]  # the check of `exact` serves for `low` and `high`
        self.shows_no_gain = file["verdict"] == "optimal"
        self.margin = self.margin_for(number(file["radius"])) if file["radius"] else ZERO
        tolerances = file["tolerance"], file["relative_tolerance"]
        self.is_rounding = file["verdict"] == "near-optimal" and tolerances == (None, None)
        self.in_play: list[Fraction] = []  # the least and the most reward behind `allowance`
        self.graph = Graph(self)
        self.trapped = self.graph.trapped
        self.is_ruinous = any(state in self.graph.reached for state in self.graph.trapped)

    def margin_for(self, radius: Fraction) -> Fraction:
        """The most that moving the rewards by the radius can add to a gain."""
        if self.discount < 1:
            return 2 * radius / (1 - self.discount)
        steps = self.vector("steps")
        return radius * (3 + 2 * Fraction(max(steps.numerators), steps.denominator))

    def row(self, reward: str, total: str, successors: list[int], weights: list[str]) -> Row:
        row = Row(number(reward), counts(total)[0], successors, counts(*typed(weights, list)))
        require(sum(row.weights) == row.total and all(row.weights), "a row does not sum to 1")
        known = {t for t in typed(successors, list) if type(t) is int and 0 <= t < self.size}
        require(len(known) == len(successors) == len(weights) > 0, "a successor is wrong")
        return row

    def chosen(self, name: str, state: int, rows: dict[int, Row]) -> Row:
        """A policy's mean row. Shares that are all 0 stand for STOP."""
        taken = self.taken(name, state, rows)
        may_stop = name != "policy" and state in self.graph.stays
        require(taken or may_stop, "a policy is incomplete")
        rests = name == "policy" and state in self.graph.resting
        return mixed(taken) if taken and not rests else STOP

    def check_state(self, state: int, rows: dict[int, Row]) -> None:
        vectors = self.vectors
        options = [*rows.values(), STOP] if state in self.graph.stays else list(rows.values())
        own = self.chosen("policy", state, rows)
        if self.file["endless"] == "allowed":
            self.check_loops_lose(state, rows.values())
        if "rival" in self.policies or "floor" in vectors or self.is_stuck:
            rival = self.chosen("rival", state, rows)
            if "floor" in vectors:
                self.check_bound(vectors["floor"], BELOW, state, rival)
        if "ceiling" in vectors:
            for row in options:
                self.check_bound(vectors["ceiling"], ABOVE, state, row)
        if not self.has_values:
            return
        if state not in self.graph.reached:  # any policy may stand in where π never goes
            own = self.chosen("completion", state, rows)
        for x, side, pay in self.own_bounds:
            self.check_bound(x, side, state, own._replace(reward=pay(own.reward)) if pay else own)
        if self.shows_no_gain:
            for row, gain in self.gains_above(-self.margin, state, options, own):
                loses = gain <= -self.margin or twins(row, own)
                require(loses, f"an action may gain in state {state}")
        elif self.is_rounding:
            self.check_gains_are_rounding(state, options, own)

    def check_bound(self, x: Vector, side: int, state: int, row: Row) -> None:
        """x lies BELOW its backup by this row, ABOVE it, or is EQUAL to it where it is given."""
        here = x.numerators[state]
        if here is not None:
            rise, _ = self.residual(row, x, here)  # has the sign of Bx - x
            require(rise == 0 if side == EQUAL else side * rise <= 0, "a bound on values fails")

    def check_loops_lose(self, state: int, rows: Iterable[Row]) -> None:
        """Every loop with a reward loses, as is plain if each positive reward may end the episode.

        A pair may lower the rank, or else must keep it. The states of least rank in a loop can do
        only the second, so they are the whole loop. There R + T·potential - potential <= 0, and
        its mean round the loop is the mean reward.
        """
        if not self.graph.may_pay_for_ever:
            return
        rank = self.vector("rank").numerators
        potential = self.vector("potential")
        for row in rows:
            ranks = [rank[successor] for successor in row.successors]
            if min(ranks) >= rank[state]:
                rise, _ = self.residual(row, potential, potential.numerators[state])
                loses = rise < 0 if row.reward else rise <= 0
                level = max(ranks) == rank[state]
                require(level and loses, f"a loop may not lose in state {state}")

    def check_gains_are_rounding(self, state: int, options: list[Row], own: Row) -> None:
        """Each gain is tiny beside |R| + γT·size + size. Size is at most the value of |R^π|."""
        size = self.vector("size")
        rewards = [row.reward for row in (options if self.file["version"] == 1 else [own])]
        for row, gain in self.gains_above(ZERO, state, options, own):
            unsigned = row._replace(reward=abs(row.reward))
            terms = Fraction(*self.residual(unsigned, size, -size.numerators[state]))
            require(gain <= ROUNDING * terms + UNDERFLOW, f"an action may gain in state {state}")
            if gain > 0:
                rewards.append(row.reward)
        self.in_play = [min(self.in_play + rewards), max(self.in_play + rewards)]

    def is_witness(self, state: int, row: Row, rows: dict[int, Row]) -> bool:
        """Q^π - V^π >= R + γT·low - high > 0, or staying for ever from this pair beats high.

        Where π is trapped, it is a row that the rival takes and π does not.
        """
        staying = not row.reward and all(t in self.graph.stays for t in row.successors)
        if self.is_stuck:
            rival = self.chosen("rival", state, rows)
            taken = rival is row or (rival is STOP and staying)
            return state in self.trapped and taken and self.chosen("policy", state, rows) is not row
        high = self.vector("high").numerators[state]
        gain, _ = self.residual(row, self.vector("low"), high)
        return state in self.graph.reached and (gain > 0 or (high < 0 and staying))

    def allowance(self) -> Fraction:
        """At discount 1 it rests on a lower bound on π's steps, which `size` also gives."""
        require(self.in_play, "every state is terminal")
        if self.discount < 1:
            steps = 1 / (1 - self.discount)
        elif "duration" in self.vectors:
            steps = self.overall(self.vectors["duration"])
        else:
            steps = self.overall(self.vector("size")) / (max(map(abs, self.in_play)) or 1)
        return allowance(self.in_play, [] in self.file["policy"], steps)

    def gains_above(
        self, level: Fraction, state: int, options: list[Row], own: Row
    ) -> Iterator[tuple[Row, Fraction]]:
        """Each row with an upper bound on its Q^π - V^π, wherever that may exceed `level`."""
        low = self.vectors["low"].numerators[state]
        for row in options:
            if row is not own:
                top, bottom = self.residual(row, self.vectors["high"], low)
                if top * level.denominator > level.numerator * bottom:
                    yield row, min(Fraction(top, bottom), self.cancelled_gain(row, own))

    def cancelled_gain(self, row: Row, own: Row) -> Fraction:
        """An upper bound on Q^π - V^π = R - R^π + γ(T - T^π)·V^π, where shared terms cancel."""
        change = dict.fromkeys(row.successors + own.successors, 0)
        for one, factor in ((row, own.total), (own, -row.total)):
            for successor, weight in zip(one.successors, one.weights):
                change[successor] += weight * factor
        change = {successor: amount for successor, amount in change.items() if amount}
        low = self.vectors["low"]
        high = self.vectors["high"]
        exact = self.vectors.get("exact")
        if exact and all(exact.numerators[successor] is not None for successor in change):
            low = high = exact
        top = sum(c * (high if c > 0 else low).numerators[t] for t, c in change.items())
        later = Fraction(top, row.total * own.total * low.denominator)
        return row.reward - own.reward + self.discount * later

    def residual(self, row: Row, x: Vector, here: int) -> tuple[int, int]:
        """R + γT·x - here / x.denominator, as a numerator and a positive denominator.

        This runs once for each pair, and plain integers are many times faster than fractions.
        """
        top, bottom = row.reward.as_integer_ratio()
        later = sum(map(mul, row.weights, map(x.numerators.__getitem__, row.successors)))
        scale = self.discount.denominator * row.total
        rest = self.discount.numerator * later - scale * here
        return top * scale * x.denominator + bottom * rest, bottom * scale * x.denominator


class Graph:
    """What follows from the pattern of the moves alone. It takes a pass of its own.

    It requires that each policy whose values are bounded can end or stop from every state.
    """

    def __init__(self, proof: OneModel) -> None:
        self.reached: Container[int] = range(proof.size)  # where π's own values are claimed
        self.stays: set[int] = set()  # where one can stay for ever for nothing, if that counts
        self.resting: set[int] = set()  # where π does so
        self.trapped: set[int] = set()
        self.may_pay_for_ever = False  # whether some pair with a positive reward cannot end
        if proof.discount < 1 and not proof.from_initial:
            return
        links = self.survey(proof)
        own = links["policy"]
        if proof.from_initial or proof.is_stuck:
            starts = [state for state, weight in enumerate(proof.start) if weight]
            self.reached = closure(starts, own) if proof.discount else set(starts)
        if proof.discount < 1:
            return
        for state in self.resting:
            own[state] = ()
        if proof.is_stuck:
            self.trapped = never_ending(own)
            if proof.from_initial:
                self.trapped = {state for state in self.trapped if state in self.reached}
        if proof.has_values:
            others = links.get("completion", own)
            completed = [(own if s in self.reached else others)[s] for s in range(proof.size)]
            require(not never_ending(completed), "a policy never ends")
        require(not never_ending(links.get("rival", [])), "a policy never ends")

    def survey(self, proof: OneModel) -> dict[str, list[Sequence[int]]]:
        """Each policy's successors in each state, and what depends on every pair."""
        links: dict[str, list[Sequence[int]]] = {name: [] for name in proof.policies}
        endless = proof.file["endless"] == "allowed"
        ends = [not shares for shares in proof.file["policy"]]
        free: list[tuple[int, Sequence[int]]] = []  # the pairs with no reward
        earning = []  # the states where π takes another
        for state, rows in proof.states():
            for name, successors in links.items():
                taken = proof.taken(name, state, rows)
                successors.append(array("i", chain(*(row.successors for _, row in taken))))
                if name == "policy" and any(row.reward for _, row in taken):
                    earning.append(state)
            for row in rows.values() if endless else ():
                if not row.reward:
                    free.append((state, array("i", row.successors)))
                elif row.reward > 0 and not any(ends[t] for t in row.successors):
                    self.may_pay_for_ever = True
        self.stays = can_stay(free, proof.size)
        if self.stays:
            leaving = earning + [state for state in range(proof.size) if state not in self.stays]
            self.resting = self.stays - closure(leaving, predecessors(links["policy"], proof.size))
        return links


# Within intervals: a vector, its side, its policy, and the bound on that policy's steps.
POLICY_BOUNDS = (
    ("low", BELOW, "policy", "steps"),
    ("high", ABOVE, "policy", "steps"),
    ("floor", BELOW, "rival", "rival_steps"),
)


class EveryModel(Proof):
    """A proof about every model within intervals. A row is a list of `Move`s."""

    VECTORS = ("low", "high", "floor", "ceiling", "losses", "steps", "rival_steps")

    def __init__(self, file: dict[str, Any]) -> None:
        super().__init__(file)
        require(file["radius"] is None and set(file["within"]) == {"arrival"}, "`within` is wrong")
        self.arrival = {BELOW: [ZERO] * self.size, ABOVE: [ZERO] * self.size}
        for state, least, most in typed(file["within"]["arrival"], list):
            require(typed(state, int) >= 0 and not file["policy"][state], "an arrival does not end")
            self.arrival[BELOW][state] = number(least)
            self.arrival[ABOVE][state] = number(most)
            require(number(least) <= number(most), "an interval is empty")
        self.aheads: dict[tuple[str, int, bool], dict[int | None, Fraction]] = {}
        for name in self.vectors.keys() & {"steps", "rival_steps", "losses"}:
            require(min(self.vectors[name].numerators) >= 0, "a bound is negative")
        # Where a policy may go on for ever, staying for nothing could beat a negative value. It
        # cannot, among rows that fall strictly short of their bound.
        self.endless = file["endless"] == "allowed"
        low = self.vectors.get("low")
        self.must_lose = self.endless and (low is None or min(low.numerators) < 0)

    def row(self, entries: list[Any]) -> list[Move]:
        moves = [Move(successor, *map(number, texts)) for successor, *texts in typed(entries, list)]
        for move in moves:
            known = move.successor is None or 0 <= typed(move.successor, int) < self.size
            ordered = 0 <= move.low <= move.high and move.least_reward <= move.most_reward
            require(known and ordered, "a move is wrong")
        feasible = sum(move.low for move in moves) <= 1 <= sum(move.high for move in moves)
        require(feasible, "a row cannot sum to 1")
        return moves

    def check_state(self, state: int, rows: dict[int, list[Move]]) -> None:
        vectors = self.vectors
        own = self.taken("policy", state, rows)
        require(own, "a policy is incomplete")
        for name, side, policy, steps in POLICY_BOUNDS:
            if name in vectors:
                taken = self.taken(policy, state, rows)
                self.check_bound(name, side, state, taken)
                if self.discount == 1:  # steps >= 1 + T·steps, so the policy ends in every model
                    self.check_bound(steps, ABOVE, state, taken, ONE)
        for row in rows.values():
            if "ceiling" in vectors:
                ceiling = vectors["ceiling"].at(state)
                room = ceiling - self.backup(row, "ceiling", ABOVE)
                require(room > 0 if self.endless and ceiling < 0 else room >= 0, "ceiling fails")
            if "losses" in vectors:
                self.check_losses(state, row, all(same_outcome(row, other) for _, other in own))

    def check_losses(self, state: int, row: list[Move], is_certain: bool) -> None:
        """losses >= gain + γT·losses, where what π does for certain gains 0."""
        gain = ZERO
        if not is_certain:
            gain = self.backup(row, "high", ABOVE) - self.vector("low").at(state)
        room = self.vector("losses").at(state) - self.backup(row, "losses", ABOVE, gain)
        require(room > 0 if self.must_lose and not is_certain else room >= 0, "losses fails")

    def check_bound(
        self,
        name: str,
        side: int,
        state: int,
        taken: list[tuple[int, Any]],
        paid: Fraction | None = None,
    ) -> None:
        """A vector lies BELOW the least that a policy's backup can be, or ABOVE the most."""
        here = self.vector(name).at(state)
        rise = sum(share * (self.backup(row, name, side, paid) - here) for share, row in taken)
        require(taken and side * rise <= 0, "a bound on values fails")

    def is_witness(self, state: int, row: list[Move], rows: dict[int, list[Move]]) -> bool:
        """In every model, Q^π - V^π >= R + γT·low - high > 0."""
        return self.backup(row, "low", BELOW) > self.vector("high").at(state)

    def most_lost(self) -> Vector:
        """`losses` bounds the sum of any policy's gains over π, which is what π loses to it."""
        self.vector("low")  # whose check shows that π ends
        if "ceiling" not in self.vectors:
            return self.vector("losses")
        gap = super().most_lost()
        return gap.combined(self.vectors.get("losses", gap), min)

    def backup(
        self, row: list[Move], name: str, side: int, paid: Fraction | None = None
    ) -> Fraction:
        """The least (BELOW) or the most (ABOVE) of R + γT·x, with `paid` in place of any reward.

        Each move gets its least chance, and the spare probability goes to them in order of worth.
        """
        ahead = self.ahead(name, side, arrives=paid is None)
        worths = []
        for move in row:
            reward = move.most_reward if side == ABOVE else move.least_reward
            worths.append(((reward if paid is None else paid) + ahead[move.successor], move))
        spare = ONE - sum(move.low for move in row)
        mean = ZERO
        for worth, move in sorted(worths, key=itemgetter(0), reverse=side == ABOVE):
            extra = min(spare, move.high - move.low)
            spare -= extra
            mean += (move.low + extra) * worth
        return mean

    def ahead(self, name: str, side: int, arrives: bool) -> dict[int | None, Fraction]:
        """γx by successor, with what arriving pays. None, for any state, gets the extreme."""
        if (name, side, arrives) not in self.aheads:
            x = self.vector(name)
            worths: dict[int | None, Fraction] = {
                state: self.discount * (x.at(state) + (arrival if arrives else 0))
                for state, arrival in enumerate(self.arrival[side])
            }
            worths[None] = (max if side == ABOVE else min)(worths.values())
            self.aheads[name, side, arrives] = worths
        return self.aheads[name, side, arrives]


# Rows, vectors and graphs


class Row(NamedTuple):
    """An action, or a mixture of actions. It moves to a successor with chance weight / total."""

    reward: Fraction
    total: int
    successors: list[int]
    weights: tuple[int, ...]


STOP = Row(ZERO, 1, [], ())  # it pays nothing, and nothing follows


class Move(NamedTuple):
    """One outcome of an action within intervals."""

    successor: int | None  # None stands for any states at all
    low: Fraction
    high: Fraction
    least_reward: Fraction
    most_reward: Fraction


class Vector(NamedTuple):
    denominator: int
    numerators: list[Any]  # integers; in the part "exact", None where the value is not given

    @classmethod
    def read(cls, entry: dict[str, Any], size: int) -> Vector:
        x = [
            None if text is None else hexadecimal(text) for text in typed(entry["numerators"], list)
        ]
        if "classes" in entry:
            by_class = dict(enumerate(x))
            x = [by_class[typed(index, int)] for index in typed(entry["classes"], list)]
        denominator = hexadecimal(entry["denominator"])
        require(denominator > 0 and len(x) == size, "a vector has the wrong shape")
        return cls(denominator, x)

    def at(self, state: int) -> Fraction:
        return Fraction(self.numerators[state], self.denominator)

    def mean(self, weights: list[int]) -> Fraction:
        total = sum(weight * x for weight, x in zip(weights, self.numerators) if weight)
        return Fraction(total, sum(weights) * self.denominator)

    def minus(self, other: Vector) -> Vector:
        return self.combined(other, sub)

    def combined(self, other: Vector, operation: Callable[[int, int], int]) -> Vector:
        """The sum, difference, minimum or maximum of two vectors, entry by entry."""
        common = math.lcm(self.denominator, other.denominator)
        one, two = (map((common // x.denominator).__mul__, x.numerators) for x in (self, other))
        return Vector(common, list(map(operation, one, two)))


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


def twins(one: Row, other: Row) -> bool:
    """Whether two rows have the same reward and the same moves."""

    def moves(row: Row) -> dict[int, Fraction]:
        return {t: Fraction(weight, row.total) for t, weight in zip(row.successors, row.weights)}

    return one.reward == other.reward and moves(one) == moves(other)


def same_outcome(one: list[Move], other: list[Move]) -> bool:
    """Whether two rows are alike in every model: they are one, or have the same sure move."""
    (successor, *rewards), *others = {
        (m.successor, m.least_reward, m.most_reward) for m in one + other
    }
    return one is other or (not others and successor is not None and rewards[0] == rewards[1])


def can_stay(free: list[tuple[int, Sequence[int]]], size: int) -> set[int]:
    """The largest set of states that each have one of these pairs with no way out of the set."""
    entering = predecessors([successors for _, successors in free], size)
    left = Counter(state for state, _ in free)
    waiting = [state for state in range(size) if not left[state]]
    closed = bytearray(len(free))
    while waiting:
        for pair in entering[waiting.pop()]:
            if not closed[pair]:
                closed[pair] = True
                state = free[pair][0]
                left[state] -= 1
                if not left[state]:
                    waiting.append(state)
    return {state for state, count in left.items() if count}


def never_ending(links: Sequence[Sequence[int]]) -> set[int]:
    """The states that can reach none without a successor: neither a terminal state nor STOP."""
    ends = [state for state, successors in enumerate(links) if not successors]
    return set(range(len(links))) - closure(ends, predecessors(links, len(links)))


def predecessors(links: Sequence[Sequence[int]], size: int) -> list[list[int]]:
    """For each state, the places in the list whose successors it is among."""
    entering: list[list[int]] = [[] for _ in range(size)]
    for place, successors in enumerate(links):
        for successor in successors:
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
    top, slash, bottom = typed(text, str, NUMBER).partition("/")
    return Fraction(int(top), int(bottom)) if slash else Fraction(text)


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


class PairLines:
    """The pairs of a file that has a line for each state. Each pass reads them afresh."""

    def __init__(self, path: Path, skipped: int) -> None:
        self.path = path
        self.skipped = skipped

    def __iter__(self) -> Iterator[Any]:
        with self.path.open(encoding="utf-8-sig") as stream:
            for line in islice(stream, self.skipped, None):
                yield json.loads(line.removesuffix(",\n"))
                if not line.endswith(",\n"):
                    break
            if stream.read().split() != ["]", "}"]:
                raise ValueError("the file does not end with its pairs")


def read(path: Path) -> dict[str, Any]:
    """The file's JSON object. If its pairs come last, a state to a line, they stay on the disk."""
    with path.open(encoding="utf-8-sig") as stream:
        head = list(takewhile(PAIRS_BEGIN.__ne__, stream))
        has_pairs = bool(stream.read(1))
    if has_pairs and all(any(line.startswith(sign) for line in head) for sign in OWN_LAYOUT):
        skipped = len(head) + 1
        file = json.loads("".join([*head, '"pairs": null}']), object_pairs_hook=distinct_keys)
        return file | {"pairs": PairLines(path, skipped)}
    del head
    return json.loads(path.read_text(encoding="utf-8-sig"), object_pairs_hook=distinct_keys)


def check_file(path: Path) -> dict[str, Any]:
    """The contents of a valid certificate, as of version 2. Raises Invalid or Unreadable."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise ValueError("it is missing, or larger than 4 GiB")
        file = read(path)
        if file["format"] != "cvxbirl-certificate" or typed(file["version"], int) not in (1, 2):
            raise ValueError("it is not version 1 or 2 of the format")
        if file["version"] == 1:
            file["endless"] = "forbidden" if number(file["discount"]) == 1 else None
            file["start"] = file["initial"] or ["1"] * len(file["states"])
            file |= dict.fromkeys(SINCE_VERSION_2)
        elif set(file) != {"format", "version", *CLAIM, *MODEL, "proof"}:
            raise ValueError("a key is missing or unknown")  # or a claim could pass unchecked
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
        if file["within"] is not None:
            scope += ", in every model of the intervals"
        claim = {key: file[key] for key in CLAIM}
        exact = [hexadecimal(text) for text in file["exact_value"] or ()]
        if exact and max(map(int.bit_length, exact)) < PRINTED_BITS:
            claim["exact_value"] = str(Fraction(*exact))
        print("valid,", scope, json.dumps(claim), flush=True)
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
