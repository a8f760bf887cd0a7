"""A model in which some states settle the outcome, so that what a policy does there is no matter.

A terminal state is worth 0. A state that must be worth something else, as a target of `reach` is,
instead earns that by any action and then ends. A policy for the model that it was made from may
have no action there, and need not know of a terminal state that was added.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.model.estimation import Estimation
from cvxbirl.model.mdp import END, MDP
from cvxbirl.numerics.arrays import Array, Sparse, entry_rows, frozen


class SettledMDP(MDP):
    """An MDP that remembers its settled states, whose moves are certain even in an estimate."""

    settled: Array  # (S,) mask
    # (S,) mask of the states that are terminal only since these chances give them no way on to a
    # target. Other chances, such as those within intervals, may.
    hopeless: Array
    own_states: int  # how many there were before a terminal state was added, if one was

    def replace(self, **changes: Any) -> MDP:
        changed = super().replace(**changes)
        if changed.shape != self.shape:
            return changed
        settled = self.settled & ~changed.ends
        return _remembering(changed, settled, self.hopeless & changed.ends, self.own_states)

    def completed(self, policy: Array) -> Array:
        """These actions or probabilities, with an action in each settled state that lacks one."""
        if policy.shape in ((self.own_states,), (self.own_states, self.n_actions)):
            added = np.zeros((self.n_states - self.own_states, *policy.shape[1:]))
            policy = np.concatenate([policy, added])
        states = np.flatnonzero(self.settled)
        offered = self.available[states]
        if policy.shape == (self.n_states,):
            known = (offered & (policy[states, None] == np.arange(self.n_actions))).any(axis=1)
            policy[states[~known]] = offered[~known].argmax(axis=1)
        elif policy.shape == self.shape:
            known = np.nan_to_num(policy[states]).any(axis=1)
            policy[states[~known]] = np.eye(self.n_actions)[offered[~known].argmax(axis=1)]
        return policy


@dataclass(frozen=True)
class SettledEstimation(Estimation):
    """The record of an estimate with settled states, which keeps the counts of the other states.

    Counts bound the model only for a reader who knows which states are settled or hopeless. A
    problem folder does not say, so the record is stored as that of a derived model, without them.
    """

    observed: Sparse | None = field(default=None, compare=False, repr=False)

    @classmethod
    def after(cls, estimation: Estimation, settled_pairs: Array) -> "SettledEstimation":
        """For the estimate whose masked pairs no longer have their estimated moves."""
        kept = np.flatnonzero(~settled_pairs)
        derived = estimation.carried(kept, kept, lambda _, successor: successor)
        return replace(cls(**vars(derived)), observed=estimation.counts)

    @property
    def counts(self) -> Sparse | None:
        return self.observed

    def carried(self, *arguments: Any, **options: Any) -> Estimation:
        return Estimation.carried(replace(self, observed=None), *arguments, **options)


def settled_model(
    moves: Sparse,
    settled: Array,
    ends: Array,
    start: Array,
    states: tuple[str, ...],
    hopeless: Array | None = None,
    **rest: Any,
) -> SettledMDP:
    """The model at discount 1 in which each action of a settled state leads to a terminal state.

    A state "end" is added only if no other is terminal. Where all are, the likeliest start is
    settled instead, since a model needs a decision.

    Args:
        moves: (S*A, S) chances or counts.
        settled, ends: (S,) masks, which share no state.
        start: (S,) probabilities of the first state.
        states: their labels.
        hopeless: (S,) mask; see `SettledMDP`.
        rest: further arguments of `MDP`.
    """
    size = len(states)
    n_actions = moves.shape[0] // size
    if ends.all():
        settled = np.arange(size) == start.argmax()
        ends = ~settled
    if not ends.any():
        label = END
        while label in states:
            label += "'"
        states = (*states, label)
        settled = np.append(settled, False)
        ends = np.append(ends, True)
        start = np.append(start, 0)
    if settled.any() or len(states) > size:
        end = int(np.flatnonzero(ends)[-1])
        moves = _ending(moves, settled[:size], end, (len(states) * n_actions, len(states)))
    mdp = MDP(moves, 1, start, ends, states, counts=True, **rest)
    doubtful = np.zeros(mdp.n_states, bool)
    if hopeless is not None:
        doubtful[:size] = hopeless
    return _remembering(mdp, settled, doubtful, size)


def _ending(moves: Sparse, settled: Array, end: int, shape: tuple[int, int]) -> Sparse:
    """The moves, with those of the masked states sent to `end`. One with no action gains all."""
    n_actions = moves.shape[0] // len(settled)
    states = np.flatnonzero(settled)
    pairs = states[:, None] * n_actions + np.arange(n_actions)
    offered = moves.indptr[pairs + 1] > moves.indptr[pairs]
    pairs = pairs[offered | ~offered.any(axis=1, keepdims=True)]
    rows = entry_rows(moves)
    kept = ~settled[rows // n_actions]
    data = np.append(moves.data[kept], np.ones(len(pairs)))
    columns = np.append(moves.indices[kept], np.full(len(pairs), end, np.int32))
    return sp.csr_array((data, (np.append(rows[kept], pairs.astype(np.int32)), columns)), shape)


def _remembering(mdp: MDP, settled: Array, hopeless: Array, own_states: int) -> SettledMDP:
    model = object.__new__(SettledMDP)
    vars(model).update(
        vars(mdp), settled=frozen(settled), hopeless=frozen(hopeless), own_states=own_states
    )
    return model
