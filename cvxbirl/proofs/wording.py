"""Claims in words and in floats, with bounds rounded in the direction that keeps them true."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from fractions import Fraction
from typing import Any

import flint

NAMED_ACTIONS = 3  # of a mixed policy, so that a mistake fits on a line
BOUND_DIGITS = 9
SHORT_FRACTION = 10**20  # a fraction is printed if its numerator and denominator are below this
PAID_BY_PAIR = (
    "Each action's reward is taken to be the same whatever follows it. If it is a mean over "
    "outcomes, give it by move, as (S, A, S), or ask for a chance with `reach`."
)


def outward(bound: Fraction | float | None, side: int) -> float:
    """A float on the given side of the bound, whether read in binary or as its shortest decimal.

    None is infinite, and so is a float.
    """
    if bound is None:
        return math.inf
    if isinstance(bound, float):
        return bound
    result = float(bound)
    while side * (Fraction(result) - bound) < 0 or side * (Fraction(repr(result)) - bound) < 0:
        result = math.nextafter(result, side * math.inf)
    return result


def fraction_text(number: Fraction | None) -> str | None:
    """Such as "14/17". Python's own `str` refuses more than 4,300 digits."""
    return None if number is None else str(flint.fmpq(*number.as_integer_ratio()))


def statement(
    verdict: str,
    lower: float,
    upper: float,
    radius: float | None,
    from_initial: bool,
    endless: str | None,
    within: bool,
) -> str:
    """A verdict and its bounds on the regret."""
    scope = "from the initial distribution" if from_initial else "in every state"
    among = ", among policies that end" if endless == "forbidden" else ""
    subject = "in every model of the intervals, the" if within else "the"
    opening = f"{verdict}: {subject} policy's regret"
    if verdict == "optimal":
        text = f"{opening} is exactly 0 {scope}{among}."
        if radius:
            move = _rounded(radius, 3, ROUND_FLOOR)
            text += f" It stays optimal if no reward moves by more than {move}."
        return text
    if verdict == "near-optimal":
        return f"{opening} is at most {_rounded(upper, 3, ROUND_CEILING)} {scope}{among}."
    scope = scope if from_initial else "in its worst state"
    if math.isinf(lower):
        fate = "never ends, and only policies that end count" if among else "pays for ever"
        return f"{opening} {scope} is infinite. It can get stuck in a loop that {fate}."
    # For one model the two bounds agree, and rounding them apart would hide that.
    bounds = between(lower, upper) if within else f"between {lower:.9g} and {upper:.9g}"
    return f"{opening} {scope} is {bounds}{among}."


def value_statement(lower: float, upper: float, exact: Fraction | None, sign: int = 1) -> str:
    """The policy's value. With a sign of -1, that of the opposite rewards."""
    opening = "Its value from the initial distribution is"
    if lower == upper == -math.inf:
        return f"{opening} {'minus ' if sign > 0 else ''}infinity."
    if exact is None or max(abs(exact.numerator), exact.denominator) >= SHORT_FRACTION:
        return f"{opening} {between(*signed(lower, upper, sign))}."
    value = sign * exact
    decimal = "" if value.denominator == 1 else f" ({float(value):.{BOUND_DIGITS}g})"
    return f"{opening} exactly {value}{decimal}."


def signed(lower: float, upper: float, sign: int) -> tuple[float, float]:
    """Bounds on a number, as bounds on it times the sign."""
    return (lower, upper) if sign > 0 else (0 - upper, 0 - lower)  # a negation would leave -0


def between(lower: float, upper: float, digits: int = BOUND_DIGITS) -> str:
    least = _rounded(lower, digits, ROUND_FLOOR)
    return f"between {least} and {_rounded(upper, digits, ROUND_CEILING)}"


def mistake_in_words(mistake: dict[str, Any], within: bool) -> str:
    """A line for a mistake as `Certificate.summary` lists it."""
    place = f'  In state "{mistake["state"]}"'
    taken = _choice(mistake["policy"])
    better = f'"{mistake["better"]}"'
    if mistake["stays"]:
        better = f"staying for ever, by way of {better},"
    if mistake["gain"] is None:
        return f"{place}, the policy's {taken} is part of its loop, and {better} is best."
    gain = f"{mistake['gain']:.6g}"
    if within:
        gain = f"at least {_rounded(mistake['gain'], 6, ROUND_FLOOR)}"
    return f"{place}, {better} gains {gain} over the policy's {taken}."


def _choice(chances: dict[str, float]) -> str:
    """What a policy does in one state, in words: its action, or the likeliest of its actions."""
    likeliest = sorted(chances, key=chances.__getitem__, reverse=True)[:NAMED_ACTIONS]
    if len(chances) == 1:
        return f'"{likeliest[0]}"'
    named = [f'"{action}" ({100 * chances[action]:.4g}%)' for action in likeliest]
    if len(chances) > NAMED_ACTIONS:
        named.append(f"{len(chances) - NAMED_ACTIONS} more")
    return f"mix of {', '.join(named[:-1])} and {named[-1]}"


def _rounded(bound: float, digits: int, rounding: str) -> str:
    return f"{float(Context(digits, rounding).create_decimal(repr(bound))):.{digits}g}"
