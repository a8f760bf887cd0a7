"""Models from other libraries. Each function returns an MDP and its reward."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats
from cvxbirl.model.mdp import MDP
from cvxbirl.model.rewards import checked_reward, mean_over_successors
from cvxbirl.numerics.arrays import Array, entry_rows, is_sparse


def from_gymnasium(env: Any, discount: float) -> tuple[MDP, Array]:
    """From an environment with a transition table `P`, keeping its state numbers.

    One terminal state, "end", is added, and every terminating transition goes there: the
    successor that the table lists often has ordinary moves. A time limit is not modelled.
    """
    core = getattr(env, "unwrapped", env)
    table = getattr(core, "P", None)
    if not isinstance(table, dict | list):
        raise InputError(
            f"{type(core).__name__} has no transition table `P`, so it is not a tabular model."
        )
    if getattr(core, "fickle_passenger", False):
        raise InputError(
            "Taxi's fickle passenger changes destination outside the transition table, so the "
            "table is not the model. Make the environment with fickle_passenger=False."
        )
    end = len(table)
    by_state = [
        table[s] if isinstance(table[s], dict) else dict(enumerate(table[s])) for s in range(end)
    ]
    rows = [
        (state, action, end if done else successor, chance, reward)
        for state, actions in enumerate(by_state)
        for action, outcomes in actions.items()
        for chance, successor, reward, done in outcomes
    ]
    state, action, successor, chance, paid = map(np.array, zip(*rows))
    shape = (end + 1, action.max() + 1)
    pair = state * shape[1] + action
    transitions = sp.csr_array((chance, (pair, successor)), shape=(shape[0] * shape[1], end + 1))
    start = getattr(core, "initial_state_distrib", None)
    initial = None if start is None else np.append(start, 0)
    mdp = MDP(transitions, discount, initial, [end], [*range(end), "end"])
    reward = np.bincount(pair, chance * paid, shape[0] * shape[1]).reshape(shape)
    return mdp, checked_reward(mdp, reward)


def from_mdptoolbox(
    transitions: Any, reward: Any, discount: float, **options: Any
) -> tuple[MDP, Array]:
    """From pymdptoolbox's layout: an (S, S) matrix for each action, dense or sparse.

    The reward is (S,), (S, A), or an (S, S) matrix for each action. Options go to `MDP`.
    """
    mdp = MDP(_interleave(transitions, "transitions"), discount, **options)
    if not is_sparse(reward) and np.ndim(reward[0]) == 2:
        table = _interleave(reward, "reward")
        if table.shape != mdp.transitions.shape:
            raise InputError(
                "reward must have one (S, S) matrix for each action, as the transitions do."
            )
        on_moves = table[entry_rows(mdp.transitions), mdp.transitions.indices]
        reward = mean_over_successors(mdp, on_moves).reshape(mdp.shape)
    return mdp, checked_reward(mdp, reward)


def from_quantecon(model: Any, **options: Any) -> tuple[MDP, Array]:
    """From a `DiscreteDP` in either form. A reward of minus infinity is an unavailable action."""
    paid = floats(model.R, "R").ravel()
    if getattr(model, "s_indices", None) is None:
        n_states, n_actions = np.shape(model.R)
        pairs, rows = np.arange(len(paid)), np.reshape(model.Q, (-1, n_states))
    else:
        n_states, n_actions = model.Q.shape[1], int(np.max(model.a_indices)) + 1
        pairs, rows = np.asarray(model.s_indices) * n_actions + model.a_indices, model.Q
    kept = np.flatnonzero(paid != -np.inf)
    place = sp.csr_array(
        (np.ones(len(kept)), (pairs[kept], kept)), shape=(n_states * n_actions, len(paid))
    )
    mdp = MDP(place @ sp.csr_array(rows), model.beta, **options)
    return mdp, checked_reward(mdp, (place @ paid).reshape(mdp.shape))


def _interleave(matrices: Any, name: str) -> Any:
    """A matrix for each action, as one with row s*A + a."""
    blocks = [matrix if is_sparse(matrix) else floats(matrix, name) for matrix in matrices]
    shapes = {block.shape for block in blocks}
    if len(shapes) != 1 or blocks[0].ndim != 2 or blocks[0].shape[0] != blocks[0].shape[1]:
        raise InputError(
            f"{name} must be one (S, S) matrix for each action, but has shapes {sorted(shapes)}."
        )
    stacked = sp.vstack([sp.csr_array(block) for block in blocks], format="csr")
    return stacked[np.arange(stacked.shape[0]).reshape(len(blocks), -1).T.ravel()]
