"""Preferences between trajectories.

A trajectory's return is linear in the weights: Σ_t γ^t φ(s_t, a_t)·w. So all that a likelihood
needs of a comparison is one vector, the difference between the two discounted sums of features.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import unusable
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.environment import model_episodes
from cvxbirl.model.features import Features
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import NONE, Array, Sparse, first, picking, scaled_rows

SIDES = ("better", "worse")


@dataclass(frozen=True, eq=False, repr=False)
class Preferences:
    """Comparisons: trajectory i of `better` was preferred to trajectory i of `worse`.

    The trajectories' weights, the same on both sides, say how often each judgement was made.
    """

    better: Demonstrations
    worse: Demonstrations

    def __post_init__(self) -> None:
        if len(self.better) != len(self.worse):
            raise InputError(
                f"preferences: there are {len(self.better)} better trajectories and "
                f"{len(self.worse)} worse ones. Give one of each for every comparison."
            )
        differs = self.better.weights != self.worse.weights
        if differs.any():
            raise InputError(
                f"preferences: the two trajectories of pair {first(differs)} have different "
                "weights. Give both the number of times that the judgement was made."
            )

    def __len__(self) -> int:
        return len(self.better)

    def __repr__(self) -> str:
        return f"Preferences({len(self)} pairs)"

    @property
    def counts(self) -> Array:
        return self.better.weights

    def differences(self, features: Features) -> Sparse:
        """(n, K): times the weights, each better trajectory's return less the worse one's."""
        better, worse = (_visits(features, side) for side in (self.better, self.worse))
        differences = (better - worse) @ features.given
        terms = (better + worse) @ abs(features.given)
        return sp.csr_array(differences.multiply(abs(differences) > rounding.OF_A_SUM * terms))

    def select(self, pairs: Any) -> "Preferences":
        """The comparisons under this mask, or with these indices, in order and with repeats."""
        return self.map(lambda side: side.select(pairs))

    def map(self, change: Callable[[Demonstrations], Demonstrations]) -> "Preferences":
        """The same comparisons with each side changed. An error says which side it is about."""
        return Preferences(*(_on_side(side, change, getattr(self, side)) for side in SIDES))


def _visits(features: Features, side: Demonstrations) -> Sparse:
    """Each trajectory's discounted visits to the rows of the features as they were given.

    Time runs from a trajectory's first step, through any gap. A terminal state's reward counts if
    it was reached, or by its chance if the last outcome was not seen.
    """
    mdp = features.mdp
    rows = np.arange(len(side.state))
    time = side.step - side.step[side.firsts][side.trajectory]
    discounts = sp.csr_array((mdp.discount**time, (side.trajectory, rows)))

    decisions = picking(side.pairs(mdp), mdp.available.size)
    if not (features.per_state or features.is_joined):
        return discounts @ decisions
    unseen = (side.next_state == NONE) & (np.diff(side.trajectory, append=-1) != 0)
    expected = scaled_rows(mdp.transitions[side.pairs(mdp)], unseen)
    arrivals = picking(side.next_state, mdp.n_states) + expected
    arrivals = arrivals @ sp.diags_array(mdp.discount * mdp.ends)
    if features.per_state:
        return discounts @ (picking(side.state, mdp.n_states) + arrivals)
    return discounts @ sp.hstack([decisions, arrivals], format="csr")


def as_preferences(mdp: MDP, pairs: Any, allow_impossible: bool) -> Preferences | None:
    """Validate `Preferences`, or a list of (better, worse) or (better, worse, count).

    No pairs give None.
    """

    def checked(side: Demonstrations) -> Demonstrations:
        side = model_episodes(mdp, side)
        side.check(mdp, allow_impossible)
        return side

    if pairs is not None and not isinstance(pairs, Preferences):
        pairs = _from_pairs(pairs)
    return None if pairs is None else pairs.map(checked)


def _from_pairs(pairs: Iterable[Any]) -> Preferences | None:
    """The comparisons in a list of (better, worse[, count]); None if none has a count."""
    try:
        rows = [(better, worse, *(count or [1])) for better, worse, *count in pairs]
        if not rows:
            return None
        better, worse, given = zip(*rows, strict=True)
        counts = np.array(given, float).reshape(len(rows))
    except (TypeError, ValueError):
        raise InputError(
            "preferences must be a list of (better, worse) trajectories, or (better, worse, count)."
        ) from None
    wrong = unusable(counts) | (counts < 0)
    if wrong.any():
        raise InputError(
            f"preferences: pair {first(wrong)} has a count of {counts[first(wrong)]:g}. Give the "
            "number of times that the judgement was made."
        )
    sides = (_on_side(side, _whole, column) for side, column in zip(SIDES, (better, worse)))
    preferences = Preferences(*(side.replace(weights=counts) for side in sides))
    return preferences.select(counts > 0) if counts.any() else None


def _whole(trajectories: tuple[Any, ...]) -> Demonstrations:
    """`Demonstrations` drops a trajectory with no decision, which would shift the later pairs."""
    side = Demonstrations(trajectories)
    empty = ~np.isin(np.arange(len(trajectories)), np.array(side.names, int))
    if empty.any():
        raise InputError(f"trajectory {first(empty)} holds no decision. Leave that pair out.")
    return side


def _on_side(side: str, make: Callable[[Any], Demonstrations], given: Any) -> Demonstrations:
    """`make(given)`, with any error saying which side it is about."""
    try:
        return make(given)
    except InputError as error:
        cause = str(error).removeprefix("demonstrations").lstrip(",: ")
        raise InputError(f"preferences, the {side} side: {cause}") from None
