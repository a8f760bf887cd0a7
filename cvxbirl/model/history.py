"""History, as a model whose states are short paths of the old one.

The first S states are the old ones, with nothing before them: a trajectory starts there, and a
terminal state stays there. The paths of one move follow, then those of two, and so on.
"""

from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model import graph
from cvxbirl.model.checks import whole
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.lifting import lifted, padded, pairs_of
from cvxbirl.model.mdp import MDP
from cvxbirl.model.sizes import TO_BUILD, Size
from cvxbirl.numerics.arrays import NONE, Array, Sparse, compressed, entry_rows, stored_at

if TYPE_CHECKING:
    from cvxbirl.model.problem import Problem

MAX_STEPS = 100  # a state's label lists its history, so the cost of each state grows with it


def with_history(problem: "Problem", steps: int) -> "Problem":
    """See `Problem.with_history`."""
    steps = whole(steps, "steps", 1)
    old = problem.mdp
    if steps > MAX_STEPS:
        raise InputError(f"steps is {steps}, but a history is limited to {MAX_STEPS}. Use fewer.")
    moves = compressed(
        graph.moves(old.transitions, old.available) @ sp.diags_array(1.0 * ~old.ends)
    )
    _check_size(problem, moves, steps)
    paths = _Paths(moves, steps)
    copied = pairs_of(paths.last, old.n_actions)
    rows = old.given[copied]

    def follow(pair: Array, state: Array) -> Array:
        return paths.advance(pair // old.n_actions, state)

    successor = follow(entry_rows(rows), rows.indices)
    size = len(paths.last)
    mdp = MDP(
        sp.csr_array((rows.data, successor, rows.indptr), shape=(rows.shape[0], size)),
        old.discount,
        initial=None if old.initial is None else padded(old.initial, size),
        terminal=old.terminal,
        states=paths.labels(old.states),
        actions=old.actions,
        counts=True,
        endless=old.endless,
        estimation=old.estimation
        and old.estimation.carried(copied, np.arange(len(copied)), follow),
    )
    return lifted(problem, mdp, paths.last, paths.follow)


class _Paths:
    """The paths of up to `steps` moves, numbered so that a path's extensions lie together.

    Attributes:
        last: each path's last state.
        parent: each path without its last state; NONE for a single state.
        kept: the part of each path that is remembered after one more move.
        children: the number of each path's first extension, for the paths that are not full.
    """

    def __init__(self, moves: Sparse, steps: int) -> None:
        self.steps = steps
        self.moves = moves
        self.n_states = moves.shape[0]
        level = np.arange(self.n_states)  # the paths of the greatest length so far
        self.last = level
        self.parent = np.full(self.n_states, NONE)
        self.children = np.zeros(0, int)
        tail: Array = level  # each path of the level without its first state
        for length in range(steps):
            extensions = moves[self.last[level]]
            size = len(self.last)
            parent = entry_rows(extensions)
            state = extensions.indices
            self.children = np.append(self.children, size + extensions.indptr[:-1])
            self.parent = np.append(self.parent, level[parent])
            self.last = np.append(self.last, state)
            tail = self._extend(tail[parent], state) if length else state
            level = np.arange(size, len(self.last))
        self.kept = np.append(np.arange(len(self.children)), tail)

    def advance(self, path: Array, state: Array) -> Array:
        """The path after a move to `state`. It starts afresh if the model has no such move."""
        return self._extend(self.kept[path], state)

    def follow(self, demos: Demonstrations) -> Demonstrations:
        """The trajectories with their histories. After a gap, none is known."""
        joined = np.flatnonzero(demos.continues)
        path = demos.state.copy()
        for _ in range(self.steps):
            path[joined + 1] = self.advance(path[joined], demos.state[joined + 1])
        seen = demos.next_state != NONE
        following = demos.next_state.copy()
        following[seen] = self.advance(path[seen], following[seen])
        return demos.replace(state=path, next_state=following)

    def labels(self, states: tuple[str, ...]) -> list[str]:
        """A label for each path, such as "c (after a; b)"."""
        labels = list(states)
        written = list(states)
        for parent, last in zip(*(a[len(states) :].tolist() for a in (self.parent, self.last))):
            labels.append(f"{states[last]} (after {written[parent]})")
            if len(written) < len(self.children):
                written.append(f"{written[parent]}; {states[last]}")
        return labels

    def _extend(self, path: Array, state: Array) -> Array:
        """Each path with one more state; or that state alone, if no move leads there."""
        entry = stored_at(self.moves, self.last[path], state)
        rank = entry - self.moves.indptr[self.last[path]]
        return np.where(entry != NONE, self.children[path] + rank, state)


def _check_size(problem: "Problem", moves: Sparse, steps: int) -> None:
    """Count the paths that end in each state, without listing them."""
    old = problem.mdp
    pattern = moves.sign()
    level = np.ones(old.n_states)
    paths = np.ones(old.n_states)
    entries = (np.diff(m.indptr[:: old.n_actions]) for m in (old.given, problem.features.matrix))
    per_state = np.column_stack([level, level * old.n_actions, *entries])
    for length in range(1, steps + 1):
        level = level @ pattern
        paths += level
        size = Size(*(paths @ per_state))
        size.check(TO_BUILD, f"A history of {length} steps", "Remember fewer steps.")
