"""Preferences between trajectories."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.environment import model_episodes
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import first

SIDES = ("better", "worse")


@dataclass(frozen=True, eq=False, repr=False)
class Preferences:
    """Comparisons: trajectory i of `better` was preferred to trajectory i of `worse`."""

    better: Demonstrations
    worse: Demonstrations

    def __post_init__(self) -> None:
        if len(self.better) != len(self.worse):
            raise InputError(
                f"preferences: there are {len(self.better)} better trajectories and "
                f"{len(self.worse)} worse ones. Give one of each for every comparison."
            )

    def __len__(self) -> int:
        return len(self.better)

    def __repr__(self) -> str:
        return f"Preferences({len(self)} pairs)"

    def select(self, pairs: Any) -> "Preferences":
        """The comparisons with these indices, or under this mask."""
        return self.map(lambda side: side.select(pairs))

    def map(self, change: Callable[[Demonstrations], Demonstrations]) -> "Preferences":
        """The same comparisons with each side changed. An error says which side it is about."""
        return Preferences(*(_on_side(side, change, getattr(self, side)) for side in SIDES))


def as_preferences(mdp: MDP, pairs: Any, allow_impossible: bool) -> Preferences | None:
    """Validate `Preferences`, or a list of (better, worse) trajectories. No pairs give None."""

    def checked(side: Demonstrations) -> Demonstrations:
        side = model_episodes(mdp, side)
        side.check(mdp, allow_impossible)
        return side

    if pairs is not None and not isinstance(pairs, Preferences):
        pairs = _from_pairs(pairs)
    return None if pairs is None else pairs.map(checked)


def _from_pairs(pairs: Iterable[Any]) -> Preferences | None:
    try:
        columns = list(zip(*((better, worse) for better, worse in pairs)))
    except (TypeError, ValueError):
        raise InputError("preferences must be a list of (better, worse) trajectories.") from None
    if not columns:
        return None
    return Preferences(*(_on_side(side, _whole, column) for side, column in zip(SIDES, columns)))


def _whole(trajectories: tuple[Any, ...]) -> Demonstrations:
    """`Demonstrations` drops a trajectory with no decision, which would shift the later pairs."""
    side = Demonstrations(trajectories)
    empty = ~np.isin(np.arange(len(trajectories)), np.array(side.names, int))
    if empty.any():
        raise InputError(f"trajectory {first(empty)} holds no decision. Leave that pair out.")
    return side


def _on_side(side: str, make: Callable[[Any], Demonstrations], given: Any) -> Demonstrations:
    try:
        return make(given)
    except InputError as error:
        cause = str(error).removeprefix("demonstrations").lstrip(",: ")
        raise InputError(f"preferences, the {side} side: {cause}") from None
