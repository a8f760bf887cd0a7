"""The demonstrations as maximum margin planning reads them: each a start, a goal and a loss.

A trajectory is compared with rivals that run to the end, so it must be whole too. It is split at
any gap, and a piece that stops short is made whole in one of two ways.

- On a network, where moves are certain and the discount is 1, a piece of a best route is a best
  route to where it stops. So that state is its goal.
- Elsewhere it goes on by the demonstrated frequencies.

Otherwise every rival would be charged for the steps that were not seen, and a reward that is
negative everywhere would do best.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.agents.route_choice import RouteChoice
from cvxbirl.errors import InputError
from cvxbirl.likelihoods.decision_gap import free_pairs
from cvxbirl.model.checks import floats, unusable
from cvxbirl.model.goals import open_pairs
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import (
    NONE,
    Array,
    Sparse,
    compressed,
    first,
    incidence,
    is_sparse,
    shares,
)
from cvxbirl.planning.linear import Resolvent
from cvxbirl.regions.visits import completed_occupancy, completed_policy


@dataclass(frozen=True, eq=False)
class Lessons:
    """n lessons, each a whole piece of a trajectory with its equal copies, in the order of goals.

    A lesson's loss is `ceiling` less its row of `relief`. The usual loss is the same for all but
    on their own few pairs, so the relief is sparse.

    Attributes:
        starts: sparse (n, S), each lesson's share of the trajectories at its first state.
        goals: (n,), the state that each is bound for, or NONE. It need not be terminal.
        ceiling: (S, A), at least the loss of every lesson.
        relief: sparse (n, S*A).
        visits: (S, A), the expert's discounted visits in a mean trajectory.
    """

    mdp: MDP
    starts: Sparse
    goals: Array
    ceiling: Array
    relief: Sparse
    visits: Array

    @classmethod
    def of(cls, problem: Problem, loss: Any) -> Lessons:
        """From the demonstrations, or from a policy, which is one lesson. See `MarginPlanning`."""
        demos = problem.demos
        if demos is None:
            ceiling, relief = _losses(problem, loss, compressed(problem.counts.reshape(1, -1)))
            starts = compressed(problem.start[None])
            visits = completed_occupancy(problem)
            return cls(problem.mdp, starts, np.array([NONE]), ceiling, relief, visits)
        mdp = problem.mdp
        taken = incidence(demos.trajectory, demos.pairs(mdp), (len(demos), mdp.available.size))
        ceiling, relief = _losses(problem, loss, taken)
        firsts, goals, visits = _pieces(problem)
        owners = demos.trajectory[firsts]
        states = demos.state[firsts]
        kinds = np.column_stack([goals, states, _row_kinds(relief)[owners]])
        _, kept, lesson = np.unique(kinds, axis=0, return_index=True, return_inverse=True)
        share = shares(demos.weights)[owners]
        starts = sp.csr_array((share, (lesson.ravel(), states)), shape=(len(kept), mdp.n_states))
        return cls(mdp, starts, goals[kept], ceiling, relief[owners[kept]], visits)

    def __len__(self) -> int:
        return len(self.goals)

    def open_pairs(self, goal: int) -> Array:
        """(S, A): the pairs that a rival bound for this goal may take."""
        if goal == NONE:
            return self.mdp.available
        pairs = open_pairs(self.mdp, goal)
        pairs[goal] = False
        return pairs


def _pieces(problem: Problem) -> tuple[Array, Array, Array]:
    """Each piece's first row and its goal, and the mean visits of the pieces once made whole."""
    mdp = problem.mdp
    demos = problem.demos
    assert demos is not None
    lasts = np.flatnonzero(~demos.continues)
    lengths = np.diff(lasts, prepend=-1)
    firsts = lasts + 1 - lengths
    elapsed = np.arange(len(demos.state)) - np.repeat(firsts, lengths)
    amounts = mdp.discount**elapsed / demos.weights.sum()
    visits = demos.counts(mdp, amounts)
    goals = demos.goals[demos.trajectory[lasts]]
    outcomes = mdp.transitions[demos.pairs(mdp)[lasts]]
    was_seen_to_end = (demos.next_state[lasts] != NONE) & mdp.ends[demos.next_state[lasts]]
    is_cut = (outcomes @ ~mdp.ends > 0) & ~was_seen_to_end
    if RouteChoice.suits(mdp) and not mdp.horizons.any():
        goals = np.where(is_cut, outcomes.indices, goals)
    elif is_cut.any():
        going_on = np.zeros(len(amounts))
        going_on[lasts[is_cut]] = (amounts * demos.copies)[lasts[is_cut]]
        for copies, rows in _without_goals(problem):
            visits += _tails(copies, going_on[rows]).reshape(-1, *mdp.shape).sum(axis=0)
    return firsts, goals, visits


def _without_goals(problem: Problem) -> Iterator[tuple[Problem, Array | slice]]:
    """The goals' copies of the problem, in blocks if need be, each with its rows of decisions."""
    if problem.can_stack:
        yield problem.stacked, slice(None)
        return
    assert problem.demos is not None
    for trajectories in problem.goal_blocks():
        yield problem.block(trajectories), np.isin(problem.demos.trajectory, trajectories)


def _tails(problem: Problem, amounts: Array) -> Array:
    """(S, A): the visits of the demonstrated frequencies after this amount of each decision."""
    mdp = problem.mdp
    demos = problem.demos
    assert demos is not None
    seen = demos.next_state != NONE
    entering = amounts[~seen] @ mdp.transitions[demos.pairs(mdp)[~seen]]
    entering += np.bincount(demos.next_state[seen], amounts[seen], mdp.n_states)
    return Resolvent(mdp, completed_policy(problem)).occupancy(mdp.discount * entering).clip(0)


def _losses(problem: Problem, loss: Any, taken: Sparse) -> tuple[Array, Sparse]:
    """The ceiling, and each trajectory's relief, given the (n, S*A) pairs that each takes."""
    mdp = problem.mdp
    if isinstance(loss, Real):
        return _off_trajectory(problem, float(loss) * mdp.available, taken)
    if callable(loss):
        if problem.demos is None:
            raise InputError(
                "mmp: a loss that is a function needs trajectories, and the expert is a policy. "
                "Give a number or an (S, A) array."
            )
        trajectories = problem.demos.trajectories
        return _own_losses(problem, lambda number: loss(trajectories[number]), len(trajectories))
    if not (is_sparse(loss) or isinstance(loss, Sequence)):
        loss = floats(loss, "mmp: loss", copy=False)
    if is_sparse(loss) or getattr(loss, "ndim", None) == 0 or not len(loss) or np.ndim(loss[0]) < 2:
        return _off_trajectory(problem, _checked_loss(mdp, loss, "loss"), taken)
    if len(loss) != taken.shape[0]:
        raise InputError(
            f"mmp: loss has {len(loss)} arrays for {taken.shape[0]} trajectories. Give one for "
            "each. Where the trajectories vary, as in `compare`, give a function of a trajectory."
        )
    return _own_losses(problem, loss.__getitem__, len(loss))


def _off_trajectory(problem: Problem, price: Array, taken: Sparse) -> tuple[Array, Sparse]:
    """The loss that is `price`, but for 0 where no weights could meet a margin.

    That is on a trajectory's own pairs and their twins, and on free loops.
    """
    ceiling = price * ~free_pairs(problem.features)
    groups = problem.features.twins.ravel()
    members = incidence(np.arange(len(groups)), groups, (len(groups), len(groups)))
    own = (taken @ members) @ members.T > 0
    return ceiling, compressed(own @ sp.diags_array(ceiling.ravel()))


def _own_losses(problem: Problem, loss: Callable[[int], Any], count: int) -> tuple[Array, Sparse]:
    """From each trajectory's table. Each is read twice, so that they are never all held."""
    mdp = problem.mdp

    def table(number: int) -> Array:
        name = number if problem.demos is None else problem.demos.names[number]
        return _checked_loss(mdp, loss(number), f'the loss of trajectory "{name}"')

    ceiling = np.zeros(mdp.shape)
    for number in range(count):
        np.maximum(ceiling, table(number), out=ceiling)
    rows = [compressed((ceiling - table(number)).reshape(1, -1)) for number in range(count)]
    return ceiling, sp.vstack(rows, format="csr")


def _checked_loss(mdp: MDP, loss: Any, name: str) -> Array:
    """An (S, A) loss, with zeros where there is no action."""
    table = floats(loss, f"mmp: {name}")
    if table.shape != mdp.shape:
        raise InputError(f"mmp: {name} has shape {table.shape}, but must be (S, A) = {mdp.shape}.")
    table[~mdp.available] = 0
    wrong = unusable(table) | (table < 0)
    if wrong.any():
        raise InputError(
            f"mmp: {name} is {table.flat[first(wrong)]} at {mdp.name(first(wrong))}. A loss must "
            "be finite, and zero or more."
        )
    return table


def _row_kinds(matrix: Sparse) -> Array:
    """A number for each row, which equal rows share."""
    kinds: dict[bytes, int] = {}
    rows = zip(*(np.split(part, matrix.indptr[1:-1]) for part in (matrix.indices, matrix.data)))
    keys = (columns.tobytes() + entries.tobytes() for columns, entries in rows)
    return np.array([kinds.setdefault(key, len(kinds)) for key in keys])
