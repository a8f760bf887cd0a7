"""Goals: for a trajectory bound for one terminal state, the others are closed.

A state *keeps* a goal if some policy reaches the goal from it with probability 1. A pair is open
for that goal if all its successors keep it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import (
    NONE,
    Array,
    Sparse,
    entry_rows,
    first,
    grouped,
    picking,
    scaled_rows,
    shares,
)


def arrivals(mdp: MDP, goal: int | Array) -> Array:
    """The (S,) mask of the states where a trajectory with this goal, or with NONE, may end.

    Of several goals, here and in `open_pairs`, any will do.
    """
    if np.any(goal == NONE):
        return mdp.ends
    ends = mdp.horizons.copy()
    ends[goal] = True
    return ends


def open_pairs(mdp: MDP, goal: int | Array) -> Array:
    """The pairs that keep the goal within reach, with no risk of ending elsewhere, (S, A)."""
    if np.any(goal == NONE):
        return mdp.available
    lost = _Moves.of(mdp).losing(np.flatnonzero(arrivals(mdp, goal)))
    return mdp.available & (mdp.transitions @ lost == 0).reshape(mdp.shape)


def has_route(mdp: MDP, starts: Array, goals: Array) -> Array:
    """For each trip, whether both its ends are open and some policy is sure to reach its goal."""
    possible = ~mdp.closed[starts] & ((goals == NONE) | ~mdp.closed[goals])
    bound = np.flatnonzero(possible & (goals != NONE))
    if len(bound):
        moves, group = _Moves.of(mdp).merged()
        for goal, rows in zip(*grouped(goals[bound])):
            lost = moves.losing(group[arrivals(mdp, goal)])
            possible[bound[rows]] = ~lost[group[starts[bound[rows]]]]
    return possible


def separate_parts(mdp: MDP, states: Array, goals: Array) -> Array:
    """(S,): a number for each part that no move joins to another, such as a group of `stack`.

    The model counts as one part if any of these states lies apart from its goal. A trip from there
    must not be served by the other goal that shares its copy.
    """
    steps = graph.moves(mdp.transitions, mdp.available)
    if mdp.horizons.any():  # they are open to every goal, so they join nothing
        steps = steps @ sp.diags_array(1.0 * ~mdp.horizons)
    parts = csgraph.connected_components(steps, connection="weak")[1]
    is_astray = (parts[states] != parts[goals]) & (goals != NONE)
    return np.zeros_like(parts) if is_astray.any() else parts


def shared_copies(mdp: MDP, demos: Demonstrations) -> Array:
    """For each trajectory, the number of its goal's copy, as `copy_numbers` gives it."""
    goals, which = np.unique(demos.goals, return_inverse=True)
    parts = separate_parts(mdp, demos.state, demos.goals[demos.trajectory])
    return copy_numbers(parts, goals)[which]


def copy_numbers(parts: Array, goals: Array) -> Array:
    """For each of some distinct goals, the copy of the states that serves it.

    `separate_parts` cannot affect each other, so copy c serves the c-th of the goals in every part.
    NONE has the first copy to itself.
    """
    bound = np.flatnonzero(goals != NONE)
    part = parts[goals[bound]]
    order = np.argsort(part, kind="stable")
    rank = np.arange(len(bound)) - np.searchsorted(part[order], part[order])
    numbers = np.zeros(len(goals), int)
    numbers[bound[order]] = rank + len(goals) - len(bound)
    return numbers


def check_terminal(mdp: MDP, goals: Array, place: Callable[[int], str]) -> None:
    """Refuse a goal that is not a terminal state. `place` says where the one at an index stands."""
    wrong = (goals != NONE) & ~mdp.ends[goals]
    if wrong.any():
        raise InputError(
            f'{place(first(wrong))}: "{mdp.states[goals[first(wrong)]]}" is not a terminal state. '
            "List it in `terminal`. If other trajectories pass through it, build the problem with "
            "from_network."
        )


def check_decisions(mdp: MDP, demos: Demonstrations) -> None:
    """Refuse a goal that is not terminal, and a decision that its goal closes."""
    goals = demos.goals[demos.trajectory]
    check_terminal(mdp, goals, lambda row: f"demonstrations, {demos.place(row)}, goal")
    wrong = _closed_decisions(mdp, demos)
    if wrong.any():
        row = first(wrong)
        raise InputError(
            f"demonstrations, {demos.place(row)}: after {mdp.name(demos.pairs(mdp)[row])}, the "
            f'goal "{mdp.states[goals[row]]}" is no longer sure to be reached. Correct the goal, '
            "or leave it empty."
        )


def stack(mdp: MDP, demos: Demonstrations, shared: bool = False) -> tuple[MDP, Demonstrations]:
    """One model with a copy of the states for each goal, and each trajectory in its copy.

    If `shared`, goals share copies as `shared_copies` says, and the model has no `initial`.
    """
    copy = shared_copies(mdp, demos) if shared else np.unique(demos.goals, return_inverse=True)[1]
    by_copy = [np.unique(demos.goals[own]) for own in grouped(copy)[1]]
    masks = [open_pairs(mdp, own) for own in by_copy]
    blocks = [scaled_rows(mdp.given, mask.ravel()) for mask in masks]
    suffixes = [_suffix(mdp, own) for own in by_copy]
    acting = np.array([mask.any(axis=1) for mask in masks])
    pairs = np.flatnonzero(masks)
    width = mdp.available.size
    estimation = mdp.estimation and mdp.estimation.carried(
        pairs % width, pairs, lambda pair, state: pair // width * mdp.n_states + state
    )
    stacked = MDP(
        sp.block_diag(blocks, format="csr"),
        mdp.discount,
        initial=None if shared else _stacked_initial(mdp, demos, acting),
        terminal=~acting.ravel(),
        states=[state + suffix for suffix in suffixes for state in mdp.states],
        actions=mdp.actions,
        counts=True,
        endless=mdp.endless,
        estimation=estimation,
    )
    offset = mdp.n_states * copy[demos.trajectory]
    return stacked, demos.replace(
        state=demos.state + offset,
        next_state=np.where(demos.next_state == NONE, NONE, demos.next_state + offset),
        goals=np.full(len(demos), NONE),
    )


def first_states(mdp: MDP, demos: Demonstrations) -> Array:
    """The share of the trajectories that start in each state, (S,)."""
    return shares(np.bincount(demos.state[demos.firsts], demos.weights, mdp.n_states))


def _suffix(mdp: MDP, goals: Array) -> str:
    """What the labels of one copy end in."""
    if goals[0] == NONE:
        return ""
    return f" (bound for {mdp.states[goals[0]]}{' or another' if len(goals) > 1 else ''})"


def _stacked_initial(mdp: MDP, demos: Demonstrations, acting: Array) -> Array | None:
    """Each goal's share of the trajectories, spread by `initial` over the states that keep it.

    None leaves it to the trajectories, which also know which start goes with which goal.
    """
    if mdp.initial is None or np.allclose(mdp.initial, first_states(mdp, demos), atol=0):
        return None
    goals, copy = np.unique(demos.goals, return_inverse=True)
    starts = mdp.initial * (acting | [arrivals(mdp, goal) for goal in goals])
    stranded = starts.sum(axis=1) == 0
    if stranded.any():
        raise InputError(
            f'initial: none of its states is sure to reach the goal "'
            f'{mdp.states[goals[first(stranded)]]}". Add the states where those trajectories '
            "start, or leave `initial` out."
        )
    return (shares(np.bincount(copy, demos.weights))[:, None] * shares(starts)).ravel()


def _closed_decisions(mdp: MDP, demos: Demonstrations) -> Array:
    """For each decision, whether its goal closes it."""
    goals = demos.goals[demos.trajectory]
    pairs = demos.pairs(mdp)
    closed = np.zeros(len(pairs), bool)
    doubtful = np.flatnonzero(goals != NONE)
    if len(doubtful):
        doubtful = doubtful[~_shown_open(mdp, demos)[doubtful]]
    if not len(doubtful):
        return closed
    moves, group = _Moves.of(mdp).merged()
    for own in grouped(shared_copies(mdp, demos)[demos.trajectory[doubtful]])[1]:
        rows = doubtful[own]
        lost = moves.losing(group[arrivals(mdp, goals[rows])])
        outcomes = mdp.transitions[pairs[rows]]
        closed[rows[entry_rows(outcomes)[lost[group[outcomes.indices]]]]] = True
    return closed


def _shown_open(mdp: MDP, demos: Demonstrations) -> Array:
    """The decisions from which the trajectory itself goes on to its goal by certain moves."""
    moves = mdp.transitions
    pairs = demos.pairs(mdp)
    certain = np.diff(moves.indptr)[pairs] == 1
    successor = moves.indices[moves.indptr[pairs]]
    arrives = certain & ((successor == demos.goals[demos.trajectory]) | mdp.horizons[successor])
    lasts = np.flatnonzero(~(certain & demos.continues & (successor == demos.next_state)))
    return np.repeat(arrives[lasts], np.diff(lasts, prepend=-1))


@dataclass(frozen=True)
class _Moves:
    """The pattern of the transitions, with a row for each available pair."""

    source: Array  # (P,) the state of each pair
    outcomes: Sparse  # (P, S)

    @classmethod
    def of(cls, mdp: MDP) -> "_Moves":
        pairs = np.flatnonzero(mdp.available)
        return cls(pairs // mdp.n_actions, mdp.transitions[pairs])

    def losing(self, targets: Array) -> Array:
        """The mask of the states from which no policy is sure to reach one of the targets."""
        arrived = np.zeros(self.outcomes.shape[1], bool)
        arrived[targets] = True
        safe = np.ones(len(self.source), bool)
        while True:
            lost = np.isinf(graph.distances(self._steps(safe).T, arrived))
            risky = safe & (self.outcomes @ lost > 0)
            safe &= ~risky
            # A pair with no successor but lost ones was on no path, so closing it loses no more.
            if not (self.outcomes @ ~lost)[risky].any():
                return lost

    def merged(self) -> tuple["_Moves", Array]:
        """The same moves between groups of states, and each state's group.

        States that reach each other by certain moves keep the same goals, so they make one
        group. A road network shrinks to little more than its goals.
        """
        certain = np.diff(self.outcomes.indptr) == 1
        size, group = csgraph.connected_components(self._steps(certain), connection="strong")
        source = group[self.source]
        outcomes = self.outcomes @ picking(group, size)
        # Of the certain moves between two groups, one is enough.
        routes = source.astype(np.int64) * size + outcomes.indices[outcomes.indptr[:-1]]
        distinct = np.flatnonzero(certain)[np.unique(routes[certain], return_index=True)[1]]
        kept = np.append(distinct, np.flatnonzero(~certain))
        return _Moves(source[kept], outcomes[kept]), group

    def _steps(self, pairs: Array) -> Sparse:
        """The (S, S) graph of single steps under the masked pairs."""
        owners = picking(self.source[pairs], self.outcomes.shape[1])
        return owners.T.tocsr() @ self.outcomes[np.flatnonzero(pairs)]
