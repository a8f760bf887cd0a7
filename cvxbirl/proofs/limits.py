"""Why a proof stopped short of a sharper verdict."""

from typing import NamedTuple


class Limit(NamedTuple):
    """What stood between a `near-optimal` or `undecided` verdict and a sharper one.

    Attributes:
        kind: "rounding", "budget", "classes", "digits", "rounds", "intervals" or "ending".
        text: the limit in words, with its remedy.
    """

    kind: str
    text: str

    def __str__(self) -> str:
        return self.text


class OutOfReach(Exception):
    """An exact solve would pass a limit."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.limit = Limit(kind, text)


ROUNDING = Limit(
    "rounding",
    "Some action does better, by no more than rounding error. Leave the policy out to get one "
    "that is exactly optimal.",
)
PRECISION = Limit(
    "digits", "The bounds could not be narrowed further from double precision. Give a tolerance."
)
ROUNDS = Limit(
    "rounds",
    "The search for an exactly optimal policy met its limit of rounds, with tiny gains still left.",
)
INTERVALS = Limit(
    "intervals", "The intervals are too wide to settle it. Narrow them, or give a tolerance."
)
ENDING = Limit(
    "ending",
    "With discount 1 the policy must end in every model of the intervals, and that could not be "
    "proved. Raise the least chance of the moves that lead to an end, or use a discount below 1.",
)
