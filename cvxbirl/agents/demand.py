"""Trips that are wanted, each from a start state to a goal, and what an agent makes of them.

A demand is three arrays of one length: `starts`, `goals` and `counts`. A goal of NONE lets a trip
end at any terminal state.
"""

from dataclasses import dataclass

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.goals import check_terminal
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import NONE, Array, first, shares

DRAWN = -1  # in place of a start state, it asks for one to be drawn


class NoRouteError(InputError):
    """Trips from `start` to `goal` cannot be made. None stands for every start, or every goal."""

    def __init__(self, message: str, start: int | None = None, goal: int | None = None) -> None:
        super().__init__(message)
        self.start = start
        self.goal = goal


@dataclass(frozen=True, eq=False)
class Assignment:
    """A demand, spread over the model."""

    values: Array  # (n,): the agent's value of one trip of each entry
    flows: Array  # (S, A): expected discounted visits, summed over all trips


def check_goals(mdp: MDP, goals: Array) -> None:
    """Refuse a goal that is not a terminal state, or that this model has closed."""
    check_terminal(mdp, goals, lambda _: "goal")
    wrong = (goals != NONE) & mdp.closed[goals]
    if wrong.any():
        goal = goals[first(wrong)]
        raise NoRouteError(
            f'goal: there is no route to "{mdp.states[goal]}", which is closed or cut off. Open a '
            "way to it, or leave that goal out.",
            goal=goal,
        )


def check_routes(mdp: MDP, starts: Array, goals: Array, has_route: Array) -> None:
    """Refuse the trips that have no route, and those that start in a closed state."""
    wrong = ~has_route | mdp.closed[starts]
    if wrong.any():
        start = starts[first(wrong)]
        goal = goals[first(wrong)]
        end = "any end" if goal == NONE else f'the goal "{mdp.states[goal]}"'
        raise NoRouteError(
            f'No route from "{mdp.states[start]}" is sure to reach {end} in this model. Take '
            "that trip out of the demand, or open a route for it.",
            start,
            goal,
        )


def drawn_starts(
    mdp: MDP, goal: int, acts: Array, count: int, generator: np.random.Generator
) -> Array:
    """So many of the states under the mask `acts`, drawn by `initial` or else uniformly."""
    states = np.flatnonzero(acts if mdp.initial is None else acts & (mdp.initial > 0))
    if not len(states):
        end = "an end" if goal == NONE else f'the goal "{mdp.states[goal]}"'
        raise InputError(f"initial: none of its states has a step to take towards {end}.")
    if mdp.initial is None:  # the same draws as below, without a table of equal chances
        return states[(generator.random(count) * len(states)).astype(int)]
    return generator.choice(states, count, p=shares(mdp.initial[states]))


def no_steps() -> InputError:
    """The error for a simulation with nothing in it."""
    return InputError("Every trip starts where it ends, so none has a step.")


def joined(parts: list[tuple[Array, Demonstrations]], goals: Array) -> Demonstrations:
    """One log, in the order of `goals`, from logs that each come with their trips' numbers."""
    if not parts:
        raise no_steps()
    number = np.concatenate([numbers[log.trajectory] for numbers, log in parts])
    order = np.argsort(number, kind="stable")
    columns = {
        name: np.concatenate([getattr(log, name) for _, log in parts])[order]
        for name in ("step", "state", "action", "next_state")
    }
    kept, trajectory = np.unique(number, return_inverse=True)
    return parts[0][1].replace(
        trajectory=trajectory[order],
        goals=goals[kept],
        names=tuple(map(str, kept)),
        weights=np.ones(len(kept)),
        **columns,
    )
