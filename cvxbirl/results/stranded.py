"""Trips that a model leaves with no route, as after a closure.

They are refused, all at once. With `stranded="drop"` they are taken out of the demand instead. The
other trips keep their counts, so welfare and flows are those of the trips that remain.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model.goals import has_route
from cvxbirl.model.labels import choice
from cvxbirl.model.mdp import MDP
from cvxbirl.model.notes import Note, NoteKind
from cvxbirl.numerics.arrays import NONE, Array
from cvxbirl.results.starts import Demand, Ends, Trips

MAX_LISTED = 500  # in a message; a forecast's `stranded` has every one


def drops(stranded: str | None) -> bool:
    """Whether this value of the option asks to go on without stranded trips."""
    return stranded is not None and bool(choice(stranded, ("drop",), "value of stranded"))


def stranded_trips(mdp: MDP, demand: Demand) -> Trips:
    """The trips that have no route in this model."""
    return _added_up(mdp, demand, ~has_route(mdp, demand.starts, demand.goals))


def without(mdp: MDP, demand: Demand, ends: Collection[Ends]) -> Demand:
    """The demand, less the trips between these ends, which it remembers as `stranded`."""
    if not ends:
        return demand
    lost = np.array([each in ends for each in _ends(mdp, demand.starts, demand.goals)])
    if lost.all():
        raise InputError("No trip has a route in this model, so none is left. Close less.")
    return replace(
        demand,
        starts=demand.starts[~lost],
        goals=demand.goals[~lost],
        counts=demand.counts[~lost],
        lines=None if demand.lines is None else demand.lines[~lost],
        stranded={**demand.stranded, **_added_up(mdp, demand, lost)},
    )


def refusal(mdp: MDP, demand: Demand) -> str:
    """What a refusal of one trip adds: all the others, and the way to go on."""
    trips = stranded_trips(mdp, demand)
    listed = f" All the trips with no route: {_listed(trips)}." if len(trips) > 1 else ""
    return f'{listed} To go on without such trips, pass stranded="drop" (--stranded drop).'


def dropped_notes(trips: Trips, remaining: float) -> list[Note]:
    """A note on the trips that were dropped, if any were, given the count of the others."""
    lost = sum(trips.values())
    if not lost:
        return []
    summary = f"Trips with no route are left out, {lost / (lost + remaining):.1%} of the demand"
    return [Note(f"{summary}: {_listed(trips)}.", NoteKind.STRANDED, f"{summary}.")]


def _ends(mdp: MDP, starts: Array, goals: Array) -> Iterable[Ends]:
    for start, goal in zip(starts.tolist(), goals.tolist()):
        yield mdp.states[start], None if goal == NONE else mdp.states[goal]


def _added_up(mdp: MDP, demand: Demand, rows: Array) -> Trips:
    """The count of the masked trips between each two ends."""
    counts: dict[Ends, float] = {}
    for ends, count in zip(
        _ends(mdp, demand.starts[rows], demand.goals[rows]), demand.counts[rows]
    ):
        counts[ends] = counts.get(ends, 0) + float(count)
    return counts


def _listed(trips: Trips) -> str:
    words = [f'from "{state}"' + (f' to "{goal}"' if goal else "") for state, goal in trips]
    if len(words) > MAX_LISTED:
        words[MAX_LISTED:] = [f"and {len(trips) - MAX_LISTED:,} more, in a forecast's `stranded`"]
    return ", ".join(words)
