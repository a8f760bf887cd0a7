"""A model of an environment whose episodes end on a move, not in a state.

The model has the environment's states and one more, "end", where every ending move leads. What
the environment itself records knows nothing of that state, and is translated here.
"""

from typing import Any

import numpy as np

from cvxbirl.errors import InputError
from cvxbirl.model.checks import unusable
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.mdp import END, MDP
from cvxbirl.numerics.arrays import NONE, Array, Sparse, first

_ROUGHLY_ONE = 0.02  # probabilities written to two digits miss 1 by about this much


class EnvironmentMDP(MDP):
    """An MDP that remembers which state the environment shows after each ending move."""

    final_states: Sparse  # (S*A, S), positive where a pair can end the episode in that state

    def replace(self, **changes: Any) -> MDP:
        changed = super().replace(**changes)
        same_shape = changed.shape == self.shape
        return with_final_states(changed, self.final_states) if same_shape else changed


def with_final_states(mdp: MDP, final_states: Sparse) -> EnvironmentMDP:
    model = object.__new__(EnvironmentMDP)
    vars(model).update(vars(mdp), final_states=final_states)
    return model


def has_added_end(mdp: MDP) -> bool:
    """Judged by the labels, so that it also holds of a model that was saved and loaded."""
    return mdp.states[-2:] == (str(mdp.n_states - 2), END) and bool(mdp.ends[-1])


def model_episodes(mdp: MDP, demos: Demonstrations) -> Demonstrations:
    """The demonstrations, with "end" in place of the final state that the environment showed."""
    if not isinstance(mdp, EnvironmentMDP):
        return demos
    states = np.maximum(demos.state, demos.next_state)
    if states.max() >= mdp.n_states or demos.action.max() >= mdp.n_actions:
        return demos  # `Demonstrations.check` says which is out of range
    can_end = mdp.final_states[demos.pairs(mdp), np.maximum(demos.next_state, 0)] > 0
    ended = can_end & (demos.next_state != NONE) & (demos.chances(mdp) == 0)
    if (ended & demos.continues).any():
        row = first(ended & demos.continues)
        raise InputError(
            f"demonstrations, {demos.place(row)}: the episode ends with this move, but the "
            f"trajectory acts again. Make its last row ({demos.next_state[row]}, None), and start "
            "a new trajectory after each reset."
        )
    return demos.replace(next_state=np.where(ended, mdp.n_states - 1, demos.next_state))


def model_policy(mdp: MDP, table: Array) -> Array:
    """A policy for the model, from actions, probabilities or Q-values of the environment's size."""
    if table.ndim == 2 and not _holds_probabilities(table):
        table = _greedy(mdp, table)
    return np.concatenate([table, np.zeros_like(table[:1])])


def _holds_probabilities(table: Array) -> bool:
    """Half of the filled rows decide, so a policy with a slip is not taken for a Q-table."""
    rows = table[np.nan_to_num(table).any(axis=1)]
    distributions = (rows >= 0).all(axis=1) & (np.abs(rows.clip(0).sum(axis=1) - 1) <= _ROUGHLY_ONE)
    return bool(distributions.any() and distributions.mean() >= 1 / 2)


def _greedy(mdp: MDP, q: Array) -> Array:
    """The first best action of each state, as `argmax` gives it to the agent."""
    available = mdp.available[:-1]
    wrong = available & unusable(q) & (q != -np.inf)
    if wrong.any():
        raise InputError(
            f"policy: {mdp.name(first(wrong))} has the Q-value {q.flat[first(wrong)]}. Give a "
            "finite one."
        )
    return np.where(available, q, -np.inf).argmax(axis=1)
